//! Other handles to a tensor's elements.

use std::mem::MaybeUninit;

use crate::arguments::{array, array_mut, create, per_axis};
use crate::status::{call, pewter_status};
use crate::tensor::{operand, pewter_tensor};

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
    call(|| create(out, || Ok(operand("tensor", tensor)?.slice(axis, start..end)?.into())))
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
    call(|| create(out, || Ok(operand("tensor", tensor)?.transpose(a, b)?.into())))
}

/// A view whose axis i is the tensor's axis axes[i].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_tensor_permute(
    tensor: Option<&pewter_tensor>,
    axes: *const usize,
    rank: usize,
    out: Option<&mut MaybeUninit<Box<pewter_tensor>>>,
) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let axes = unsafe { per_axis("axes", axes, rank) }?;
        create(out, || Ok(operand("tensor", tensor)?.permute(axes)?.into()))
    })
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
    call(|| {
        // SAFETY: the header's rules.
        let dims = unsafe { per_axis("dims", dims, rank) }?;
        create(out, || Ok(operand("tensor", tensor)?.reshape(dims)?.into()))
    })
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
    call(|| {
        // SAFETY: the header's rules.
        let (dims, strides) = unsafe { (per_axis("dims", dims, rank)?, per_axis("strides", strides, rank)?) };
        create(out, || Ok(operand("tensor", tensor)?.strided(offset, dims, strides)?.into()))
    })
}
