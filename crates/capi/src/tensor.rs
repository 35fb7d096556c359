//! The tensor handle: making tensors, views and weights, asking about them, and moving values in and out.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Mutex;

use pewter::tensor::{DType, Element, Tensor, Weight, bf16, f16};

use crate::arguments::{array, array_mut, create, give, given, optional_path, per_axis};
use crate::device::{opened, pewter_device};
use crate::dtype::{self, pewter_dtype};
use crate::sized::{Blank, Extensible};
use crate::status::{Result, call, free, invalid, lock, pewter_status, require};

/// The most dimensions that a tensor has.
pub const PEWTER_MAX_DIMS: usize = 8;

/// A handle to elements on a device, in row-major order unless it is a view that says otherwise. It has 1
/// to PEWTER_MAX_DIMS dimensions, none of them 0, and under 2^31 elements. A weight is one too.
///
/// `const` says that a call leaves the elements as they are. Another view of them may still change them.
pub struct pewter_tensor {
    pub(crate) tensor: Tensor,
    /// The same tensor, if it was made as a weight.
    pub(crate) weight: Option<Weight>,
    /// A `Mapped` of the tensor's own type.
    mapping: Mutex<Option<Box<dyn Send>>>,
}

impl From<Tensor> for pewter_tensor {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, weight: None, mapping: Mutex::default() }
    }
}

impl From<Weight> for pewter_tensor {
    fn from(weight: Weight) -> Self {
        Self { tensor: Tensor::clone(&weight), weight: Some(weight), mapping: Mutex::default() }
    }
}

pub(crate) fn operand<'a>(name: &str, handle: Option<&'a pewter_tensor>) -> Result<&'a Tensor> {
    given(name, optional(handle))
}

pub(crate) fn optional(handle: Option<&pewter_tensor>) -> Option<&Tensor> {
    handle.map(|handle| &handle.tensor)
}

/// They are not `const` in the header, since C would then need a cast from an array of handles.
///
/// # Safety
/// As for [`array`], and each is null or a live handle.
pub(crate) unsafe fn operands<'a>(
    name: &str,
    handles: *const *mut pewter_tensor,
    count: usize,
) -> Result<Vec<&'a Tensor>> {
    // SAFETY: the caller vouches for it.
    let handles = unsafe { array(name, handles.cast::<Option<&pewter_tensor>>(), count) }?.iter().enumerate();
    handles.map(|(index, &handle)| operand(&format!("{name}[{index}]"), handle)).collect()
}

/// What a tensor is.
#[repr(C)]
pub struct pewter_tensor_info {
    pub size: usize,
    /// The number of its dimensions.
    pub rank: usize,
    /// The size of each, the outermost first, and then zeros.
    pub dims: [usize; PEWTER_MAX_DIMS],
    /// For each, the elements from one index to the next.
    pub strides: [usize; PEWTER_MAX_DIMS],
    /// The number of its elements.
    pub elements: usize,
    /// The bytes of its elements.
    pub bytes: usize,
    /// The type of its elements.
    pub dtype: pewter_dtype,
    /// Whether they lie in row-major order without gaps.
    pub is_contiguous: c_int,
}

// SAFETY: numbers after a size, with no padding.
unsafe impl Extensible for pewter_tensor_info {}

/// Evaluates `$body` with `$element` as the host's type for `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            DType::F32 => {
                type $element = f32;
                $body
            }
            DType::F16 => {
                type $element = f16;
                $body
            }
            DType::BF16 => {
                type $element = bf16;
                $body
            }
            other => Err(invalid(format_args!(
                "this call takes F32, F16 or BF16, not {other}; only pewter_weight_* take a block type"
            ))),
        }
    };
}

/// The elements in `bytes`.
fn count<T: Element>(bytes: usize) -> Result<usize> {
    let each = size_of::<T>();
    require!(bytes.is_multiple_of(each), "`bytes` is {bytes}, but each {} takes {each}", T::DTYPE);
    Ok(bytes / each)
}

/// A tensor with a copy of `data`, which holds its elements in `dtype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_create(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    data: *const c_void,
    bytes: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        let (device, dims) = (opened(device)?, per_axis("dims", dims, rank)?);
        with_element!(dtype::from_number(dtype)?, T => {
            Ok(device.tensor(array("data", data.cast::<T>(), count::<T>(bytes)?)?, dims)?.into())
        })
    })
}

/// A tensor of zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_zeros(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        Ok(opened(device)?.zeros(dtype::from_number(dtype)?, per_axis("dims", dims, rank)?)?.into())
    })
}

/// A tensor that holds whatever its memory last held, for a write or an op to fill.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_empty(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        Ok(opened(device)?.empty(dtype::from_number(dtype)?, per_axis("dims", dims, rank)?)?.into())
    })
}

/// A new tensor with the same values in another type, rounded to the nearest.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_tensor_convert(
    tensor: Option<&pewter_tensor>,
    dtype: pewter_dtype,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || Ok(operand("tensor", tensor)?.convert(dtype::from_number(dtype)?)?.into()))
}

/// Frees a handle to a tensor, a view or a weight, and ends its mapping. With the last handle to some
/// elements, their memory goes to the device's pool.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_tensor_free(tensor: Option<Box<pewter_tensor>>) {
    free(tensor);
}

/// Its type, shape and size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_get_info(
    tensor: Option<&pewter_tensor>,
    out: *mut pewter_tensor_info,
) -> pewter_status {
    call(|| {
        let tensor = operand("tensor", tensor)?;
        let padded = |values: &[usize]| std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(0));
        // SAFETY: the header's rules.
        unsafe { Blank::new("out", out) }?.fill(pewter_tensor_info {
            size: size_of::<pewter_tensor_info>(),
            rank: tensor.dims().len(),
            dims: padded(tensor.dims()),
            strides: padded(tensor.strides()),
            elements: tensor.len(),
            bytes: tensor.bytes(),
            dtype: dtype::to_number(tensor.dtype())?,
            is_contiguous: tensor.is_contiguous().into(),
        })
    })
}

/// Sets all its elements, in row-major order, from `data` in `dtype`, converting to the tensor's type. It
/// is queued like an op, and `data` is free again at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_write(
    tensor: *mut pewter_tensor,
    dtype: pewter_dtype,
    data: *const c_void,
    bytes: usize,
) -> pewter_status {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let tensor = operand("tensor", tensor.as_ref())?;
        with_element!(dtype::from_number(dtype)?, T => {
            Ok(tensor.write(array("data", data.cast::<T>(), count::<T>(bytes)?)?)?)
        })
    })
}

/// Waits for the ops before it and copies all its elements to `data`, in row-major order, converting to
/// `dtype`. If the device fails, `data` may be partly written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_read(
    tensor: Option<&pewter_tensor>,
    dtype: pewter_dtype,
    data: *mut c_void,
    bytes: usize,
) -> pewter_status {
    // SAFETY: the header's rules.
    call(|| unsafe {
        let tensor = operand("tensor", tensor)?;
        with_element!(dtype::from_number(dtype)?, T => {
            Ok(tensor.read(array_mut("data", data.cast::<T>(), count::<T>(bytes)?)?)?)
        })
    })
}

/// Waits for the device and gives the elements of a contiguous tensor in place, to read or change. Without
/// pewter_device_info's `unified_memory` it is PEWTER_ERROR_UNSUPPORTED.
///
/// Until this handle is unmapped or freed, any use of the elements through Pewter is an error. If you also
/// want pewter_tensor_get_buffer(), map first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_map(
    tensor: *mut pewter_tensor,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let (handle, out) = (given("tensor", unsafe { tensor.as_ref() })?, given("out", out)?);
        with_element!(handle.tensor.dtype(), T => {
            let mut mapped = handle.tensor.map::<T>()?;
            out.write(mapped.as_mut_ptr().cast());
            *lock(&handle.mapping) = Some(Box::new(mapped));
            Ok(())
        })
    })
}

/// Ends the mapping that was made through this handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_unmap(tensor: *mut pewter_tensor) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let mapping = lock(&given("tensor", unsafe { tensor.as_ref() })?.mapping).take();
        mapping.map(drop).ok_or_else(|| invalid("this handle is not mapped; call pewter_tensor_map first"))
    })
}

/// Keeps its memory out of the pool, so that it is given back as soon as the last handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_tensor_persist(tensor: Option<&pewter_tensor>) -> pewter_status {
    call(|| operand("tensor", tensor).map(Tensor::persist))
}

/// A view of the indices from `start` up to but not including `end` along `axis`. Like every view, it
/// shares the tensor's elements, and is a handle of its own to free.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_tensor_slice(
    tensor: Option<&pewter_tensor>,
    axis: usize,
    start: usize,
    end: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || Ok(operand("tensor", tensor)?.slice(axis, start..end)?.into()))
}

/// Views that divide it along `axis` into `count` parts of these sizes. `out` is an array of `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_split(
    tensor: Option<&pewter_tensor>,
    axis: usize,
    sizes: *const usize,
    count: usize,
    out: *mut MaybeUninit<Box<pewter_tensor>>,
) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let (sizes, out) = unsafe { (array("sizes", sizes, count)?, array_mut("out", out, count)?) };
        for (place, part) in out.iter_mut().zip(operand("tensor", tensor)?.split(axis, sizes)?) {
            place.write(Box::new(part.into()));
        }
        Ok(())
    })
}

/// A view with two axes swapped, as between [tokens, heads, size] and [heads, tokens, size].
#[unsafe(no_mangle)]
pub extern "C" fn pewter_tensor_transpose(
    tensor: Option<&pewter_tensor>,
    a: usize,
    b: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || Ok(operand("tensor", tensor)?.transpose(a, b)?.into()))
}

/// A view whose axis i is the tensor's axis axes[i].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_permute(
    tensor: Option<&pewter_tensor>,
    axes: *const usize,
    rank: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe { Ok(operand("tensor", tensor)?.permute(per_axis("axes", axes, rank)?)?.into()) })
}

/// A view of the same elements, in the same order, with other dimensions. It never copies, so some views,
/// such as a transpose that is to be flattened, need pewter_copy() first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_reshape(
    tensor: Option<&pewter_tensor>,
    dims: *const usize,
    rank: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe { Ok(operand("tensor", tensor)?.reshape(per_axis("dims", dims, rank)?)?.into()) })
}

/// Any view of a contiguous tensor: the element at an index lies `offset` plus the index times `strides`
/// elements from the tensor's first. That gives a matrix a leading dimension and a batch its stride. A
/// stride of 0 repeats, and a view in which elements repeat cannot be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_strided(
    tensor: Option<&pewter_tensor>,
    offset: usize,
    dims: *const usize,
    strides: *const usize,
    rank: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || {
        // SAFETY: the header's rules.
        let (dims, strides) = unsafe { (per_axis("dims", dims, rank)?, per_axis("strides", strides, rank)?) };
        Ok(operand("tensor", tensor)?.strided(offset, dims, strides)?.into())
    })
}

fn constant(handle: Option<&pewter_tensor>) -> Result<&Weight> {
    let pewter_tensor { tensor, weight, .. } = given("weight", handle)?;
    weight.as_ref().ok_or_else(|| {
        invalid(format_args!("`weight` is a tensor or a view, {tensor}; pass a handle from pewter_weight_*"))
    })
}

/// A weight: a constant tensor that goes to the device once, at its first use or in
/// pewter_weight_upload(). It keeps a copy of `data`, which lies as in a GGUF or safetensors file.
///
/// It serves as any op's operand, and pewter_tensor_free() frees it. One of a block type is a matrix whose
/// rows are whole blocks; it serves in pewter_linear() and pewter_embedding(), and stays in that type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_weight_create(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    data: *const c_void,
    bytes: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || {
        // SAFETY: the header's rules.
        let (dims, data) = unsafe { (per_axis("dims", dims, rank)?, array("data", data.cast(), bytes)?) };
        Ok(opened(device)?.weight_from_bytes(data, dtype::from_number(dtype)?, dims)?.into())
    })
}

/// A weight whose bytes start `offset` bytes into a file. The file is mapped, not read, so it must not be
/// changed or cut short while the weight or a view of it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_weight_from_file(
    device: Option<&pewter_device>,
    dtype: pewter_dtype,
    dims: *const usize,
    rank: usize,
    path: *const c_char,
    offset: u64,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || {
        // SAFETY: the header's rules.
        let (dims, path) = unsafe { (per_axis("dims", dims, rank)?, optional_path("path", path)?) };
        let (path, dtype) = (given("path", path)?, dtype::from_number(dtype)?);
        Ok(opened(device)?.weight_from_file(path, offset, dtype, dims)?.into())
    })
}

/// A new weight with this matrix's values in PEWTER_Q8_0 or PEWTER_Q4_0.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_weight_quantize(
    weight: Option<&pewter_tensor>,
    dtype: pewter_dtype,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    create(out, || Ok(constant(weight)?.quantize(dtype::from_number(dtype)?)?.into()))
}

/// Puts a weight on the device now, unless it is there.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_weight_upload(weight: Option<&pewter_tensor>) -> pewter_status {
    call(|| Ok(constant(weight)?.upload()?))
}

/// Whether a weight is on the device.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_weight_is_uploaded(
    weight: Option<&pewter_tensor>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> pewter_status {
    give(out, || Ok(constant(weight)?.is_uploaded().into()))
}
