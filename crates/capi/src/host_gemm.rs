//! BLAS's GEMM on host arrays.

use std::ffi::c_int;

use pewter::tensor::{Device, Element, Tensor, bf16};

use crate::arguments::{array, array_mut, check_array};
use crate::device::{opened, pewter_device};
use crate::status::{Result, call, invalid, pewter_status, require};
use crate::tensor::{operand, pewter_tensor};

/// Row-major matrices on the host. Only their rows are ever touched: the gaps between them may be
/// uninitialised, or in use by another thread.
struct Matrices<T> {
    name: &'static str,
    start: *mut T,
    /// How many there are, and the rows and columns of each, as stored.
    dims: [usize; 3],
    /// The elements from one matrix to the next, and from one row to the next.
    strides: [usize; 2],
    transposed: bool,
}

impl<T: Element> Matrices<T> {
    /// `shape` is the one in the product, after any transposition.
    fn new(
        name: &'static str,
        start: *const T,
        shape: [usize; 2],
        leading: usize,
        transposed: c_int,
    ) -> Self {
        let transposed = transposed != 0;
        let [rows, columns] = if transposed { [shape[1], shape[0]] } else { shape };
        Self { name, start: start.cast_mut(), dims: [1, rows, columns], strides: [0, leading], transposed }
    }

    fn repeated(mut self, count: usize, stride: usize) -> Self {
        (self.dims[0], self.strides[0]) = (count, stride);
        self
    }

    fn check(&self) -> Result {
        let (name, [count, rows, columns], [stride, leading]) = (self.name, self.dims, self.strides);
        require!(
            !self.dims.contains(&0),
            "`{name}` is {count} of {rows} by {columns}; every size is at least 1"
        );
        require!(
            leading >= columns,
            "`ld{name}` is {leading}, but the rows of `{name}` have {columns} elements"
        );
        let last_row = (count - 1).saturating_mul(stride).saturating_add((rows - 1).saturating_mul(leading));
        check_array(name, self.start, last_row.saturating_add(columns))
    }

    /// As `check`, and no element is in two of them. Their rows may alternate, as those of heads do.
    fn check_writable(&self) -> Result {
        self.check()?;
        let ([count, rows, columns], [stride, leading]) = (self.dims, self.strides);
        let follow = stride >= (rows - 1) * leading + columns;
        let alternate = stride >= columns && leading >= (count - 1) * stride + columns;
        require!(
            count == 1 || follow || alternate,
            "`stride_c` is {stride}, so matrices of {rows} by {columns} with `ldc` {leading} may overlap"
        );
        Ok(())
    }

    /// Where each run of elements without a gap starts, and their one length.
    fn runs(&self) -> (impl Iterator<Item = *mut T>, usize) {
        let ([count, rows, columns], [stride, leading]) = (self.dims, self.strides);
        let (count, rows, len) = match (rows == 1 || leading == columns, rows * columns) {
            (true, matrix) if count == 1 || stride == matrix => (1, 1, count * matrix),
            (true, matrix) => (count, 1, matrix),
            (false, _) => (count, rows, columns),
        };
        let offsets = (0..count * rows).map(move |run| run / rows * stride + run % rows * leading);
        (offsets.map(|offset| self.start.wrapping_add(offset)), len)
    }

    /// # Safety
    /// Its rows can be read.
    unsafe fn upload(&self, device: &Device) -> Result<Tensor> {
        self.check()?;
        // With a stride of 0 there is one matrix, which the product broadcasts.
        let stored = Self {
            dims: [if self.strides[0] == 0 { 1 } else { self.dims[0] }, self.dims[1], self.dims[2]],
            ..*self
        };
        let tensor = device.empty(T::DTYPE, &stored.dims)?;
        let (starts, len) = stored.runs();
        // SAFETY: the caller vouches for the rows.
        let runs: Vec<&[T]> =
            starts.map(|start| unsafe { array(self.name, start, len) }).collect::<Result<_>>()?;
        match runs[..] {
            [whole] => tensor.write(whole)?,
            _ => tensor.write(&runs.concat())?,
        }
        Ok(if self.transposed { tensor.transpose(1, 2)? } else { tensor })
    }

    /// # Safety
    /// Its rows can be written.
    unsafe fn download(&self, tensor: &Tensor) -> Result {
        let (starts, len) = self.runs();
        if len == tensor.len() {
            // SAFETY: the caller vouches for the rows, which have no gaps.
            return Ok(tensor.read(unsafe { array_mut(self.name, self.start, len) }?)?);
        }
        for (start, values) in starts.zip(tensor.to_vec::<T>()?.chunks(len)) {
            // SAFETY: the caller vouches for the rows.
            unsafe { array_mut(self.name, start, len) }?.copy_from_slice(values);
        }
        Ok(())
    }
}

/// Gives `product` the values of `a` and, unless `beta` is 0, of `c`, and stores its result in `c`.
///
/// # Safety
/// The rows of `a` can be read, and those of `c` read and written.
unsafe fn multiply(
    device: &Device,
    (a, beta, c): (Matrices<f32>, f32, Matrices<f32>),
    product: impl FnOnce(&Tensor, Option<&Tensor>) -> Result<Tensor>,
) -> Result {
    c.check_writable()?;
    let batch = device.batch();
    // SAFETY: the caller vouches for the rows.
    let (a, addend) = unsafe { (a.upload(device)?, (beta != 0.0).then(|| c.upload(device)).transpose()?) };
    // It repeats for each matrix of `c` even where the other operands are single too.
    let a = if a.dims()[0] == c.dims[0] { a } else { repeat(&a, c.dims[0])? };
    let result = product(&a, addend.as_ref())?;
    // SAFETY: as above.
    unsafe { c.download(&result) }?;
    Ok(batch.end()?)
}

/// A view in which one matrix, which may be the transpose of a contiguous one, appears `count` times.
fn repeat(matrix: &Tensor, count: usize) -> Result<Tensor> {
    let stored = if matrix.is_contiguous() { matrix.clone() } else { matrix.transpose(1, 2)? };
    let (dims, strides) = (matrix.dims(), matrix.strides());
    Ok(stored.strided(0, &[count, dims[1], dims[2]], &[0, strides[1], strides[2]])?)
}

/// # Safety
/// As for [`multiply`], and the rows of `b` can be read.
unsafe fn gemm<T: Element>(
    device: Option<&pewter_device>,
    (alpha, a, b): (f32, Matrices<f32>, Matrices<T>),
    (beta, c): (f32, Matrices<f32>),
) -> pewter_status {
    // SAFETY: the caller vouches for the rows.
    call(|| unsafe {
        let device = opened(device)?;
        multiply(device, (a, beta, c), |a, c| Ok(device.gemm(alpha, a, &b.upload(device)?, beta, c)?))
    })
}

/// C = alpha * op(A) op(B) + beta * C on row-major host arrays, as cblas_sgemm(CblasRowMajor, ...).
///
/// op(A) is m by k, op(B) is k by n, and C is m by n. A is stored k by m if `transpose_a`, and B n by k if
/// `transpose_b`. A leading dimension is the elements from one stored row to the next; the gaps between
/// rows are neither read nor written. When beta is 0, C is not read.
///
/// This and the other pewter_host_* functions upload their inputs, run one op, wait, and read the result.
/// Every size is at least 1. The output may be an input too. If the device fails, it may be partly written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_gemm(
    device: Option<&pewter_device>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: usize,
    n: usize,
    k: usize,
    alpha: f32,
    a: *const f32,
    lda: usize,
    b: *const f32,
    ldb: usize,
    beta: f32,
    c: *mut f32,
    ldc: usize,
) -> pewter_status {
    let (a, b) =
        (Matrices::new("a", a, [m, k], lda, transpose_a), Matrices::new("b", b, [k, n], ldb, transpose_b));
    // SAFETY: the header's rules.
    unsafe { gemm(device, (alpha, a, b), (beta, Matrices::new("c", c, [m, n], ldc, 0))) }
}

/// As pewter_host_gemm(), with B in BF16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_gemm_bf16(
    device: Option<&pewter_device>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: usize,
    n: usize,
    k: usize,
    alpha: f32,
    a: *const f32,
    lda: usize,
    b: *const u16,
    ldb: usize,
    beta: f32,
    c: *mut f32,
    ldc: usize,
) -> pewter_status {
    let a = Matrices::new("a", a, [m, k], lda, transpose_a);
    let b = Matrices::new("b", b.cast::<bf16>(), [k, n], ldb, transpose_b);
    // SAFETY: the header's rules.
    unsafe { gemm(device, (alpha, a, b), (beta, Matrices::new("c", c, [m, n], ldc, 0))) }
}

/// As pewter_host_gemm(), with B a weight or a tensor that stays on its device between calls. One of a
/// block type is [n, k], and so needs `transpose_b`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_gemm_weight(
    transpose_a: c_int,
    transpose_b: c_int,
    m: usize,
    n: usize,
    k: usize,
    alpha: f32,
    a: *const f32,
    lda: usize,
    b: Option<&pewter_tensor>,
    beta: f32,
    c: *mut f32,
    ldc: usize,
) -> pewter_status {
    let (a, c) = (Matrices::new("a", a, [m, k], lda, transpose_a), Matrices::new("c", c, [m, n], ldc, 0));
    call(|| {
        let (b, stored) = (operand("b", b)?, if transpose_b != 0 { [n, k] } else { [k, n] });
        if b.dims() != stored {
            return Err(invalid(format_args!(
                "`b` is {b}, but `n`, `k` and `transpose_b` make it {stored:?}"
            )));
        }
        let device = b.device();
        let product = |a: &Tensor, c: Option<&Tensor>| {
            if transpose_b == 0 {
                return Ok(device.gemm(alpha, a, b, beta, c)?);
            }
            // Only `linear` takes block types, and weights that are larger than a buffer.
            let result = device.linear(a, b, None)?;
            let in_place = device.output(&result);
            if alpha != 1.0 {
                in_place.scale(&result, alpha)?;
            }
            Ok(c.map_or_else(|| Ok(result.clone()), |c| in_place.add_scaled(&result, c, beta))?)
        };
        // SAFETY: the header's rules.
        unsafe { multiply(&device, (a, beta, c), product) }
    })
}

/// pewter_host_gemm() on `count` sets of matrices. A stride is the elements from one matrix to the next; that
/// of A or B may be 0, to use one matrix for all. Those of C must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_host_gemm_batched(
    device: Option<&pewter_device>,
    transpose_a: c_int,
    transpose_b: c_int,
    m: usize,
    n: usize,
    k: usize,
    alpha: f32,
    a: *const f32,
    lda: usize,
    stride_a: usize,
    b: *const f32,
    ldb: usize,
    stride_b: usize,
    beta: f32,
    c: *mut f32,
    ldc: usize,
    stride_c: usize,
    count: usize,
) -> pewter_status {
    let a = Matrices::new("a", a, [m, k], lda, transpose_a).repeated(count, stride_a);
    let b = Matrices::new("b", b, [k, n], ldb, transpose_b).repeated(count, stride_b);
    let c = Matrices::new("c", c, [m, n], ldc, 0).repeated(count, stride_c);
    // SAFETY: the header's rules.
    unsafe { gemm(device, (alpha, a, b), (beta, c)) }
}
