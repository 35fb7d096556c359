//! Matrix products, convolution and embedding.

use pewter_graph::Window;

use super::Ops;
use crate::Result;
use crate::tensor::Tensor;
use crate::tensor::call::Outcome;
use crate::tensor::failure::{invalid, require};
use crate::tensor::storage::{Constant, Storage};

/// Up to this many rows, a weight is read by the kernels that decode a language model.
const FEW_ROWS: usize = 4;

/// How [`Ops::conv2d`] moves over its input. By default the stride is 1 and there is no padding.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Conv2dOptions(Window);

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self(Window { stride: [1; 2], before: [0; 2], after: [0; 2] })
    }
}

impl Conv2dOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The steps along the height and the width.
    pub fn stride(self, down: usize, across: usize) -> Self {
        Self(Window { stride: [down, across], ..self.0 })
    }

    /// Rows of zeros above and below, and columns of them left and right.
    pub fn padding(self, rows: usize, columns: usize) -> Self {
        self.uneven_padding([rows; 2], [columns; 2])
    }

    /// Zeros at `[top, bottom]` and at `[left, right]`, as a VAE's downsampler has.
    pub fn uneven_padding(self, [top, bottom]: [usize; 2], [left, right]: [usize; 2]) -> Self {
        Self(Window { before: [top, left], after: [bottom, right], ..self.0 })
    }
}

impl Ops {
    /// `a · b`, for `[.., m, k]` and `[.., k, n]`. Leading dimensions are a batch, and are broadcast.
    ///
    /// [`Tensor::transpose`] and [`Tensor::strided`] give transposes, leading dimensions and batch strides
    /// without a copy.
    ///
    /// Two F32 operands are multiplied in f32. Otherwise a GPU with matrix units rounds both to F16's 11
    /// significant bits, after scaling each tile so that nothing overflows; values below about 2⁻²⁵ of
    /// their tile's largest then lose precision. The same holds for [`Ops::linear`] and [`Ops::conv2d`].
    pub fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.gemm(1.0, a, b, 0.0, None)
    }

    /// `alpha * a · b + beta * c`, as [`Ops::matmul`] and with `c` broadcast. When `beta` is 0, `c` is not
    /// read. For BLAS's form, make `c` the [`output`](Ops::output) too.
    pub fn gemm(&self, alpha: f32, a: &Tensor, b: &Tensor, beta: f32, c: Option<&Tensor>) -> Result<Tensor> {
        require!(c.is_some() || beta == 0.0, "beta is {beta}, but there is no c; give c, or make beta 0");
        self.run(|call| {
            let (a, b) = (call.operand("a", a)?, call.operand("b", b)?);
            let c = call.optional("c", c.filter(|_| beta != 0.0))?;
            Ok(call.graph.matmul(a, b, alpha, c.map(|c| (c, beta)))?)
        })
    }

    /// `x · weightᵀ + bias`, for `x` of `[.., k]`, a weight of `[n, k]` and a bias of `[n]`.
    ///
    /// With a weight of a block type, `x` may be rounded to 8 bits, with a scale for each 32 or fewer.
    pub fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (outer, k) = (&x.dims()[..x.dims().len() - 1], x.dims()[x.dims().len() - 1]);
        let n = weight.dims()[0];
        require!(
            weight.dims() == [n, k],
            "linear cannot take x of {:?} and a weight of {:?}; the weight must be [outputs, {k}]",
            x.dims(),
            weight.dims()
        );
        if let Some(dims) = bias.map(Tensor::dims) {
            require!(dims == [n], "the bias is {dims:?}, but a weight of {:?} needs [{n}]", weight.dims());
        }
        let (rows, dims) = (x.len() / k, Some([outer, &[n]].concat()));
        let x = self.reshaped("x", x, &[rows, k])?;
        let Some(constant) = self.whole_matrix(weight, rows <= FEW_ROWS) else {
            let weight = weight.transpose(0, 1)?;
            return self.run(|call| {
                let (x, weight) = (call.operand("x", &x)?, call.operand("the weight", &weight)?);
                let bias = call.optional("the bias", bias)?.map(|bias| (bias, 1.0));
                Ok(Outcome { dims, ..call.graph.matmul(x, weight, 1.0, bias)?.into() })
            });
        };
        let x = if k == 1 || x.strides()[1] == 1 { x } else { self.device().copy(&x)? };
        let bias = bias.map(|bias| self.contiguous("the bias", bias)).transpose()?;
        self.run(|call| {
            let (x, weight) = (call.operand("x", &x)?, call.matrix("the weight", weight, constant)?);
            let bias = call.optional("the bias", bias.as_deref())?;
            Ok(Outcome { dims, ..call.graph.linear(x, weight, bias)?.into() })
        })
    }

    /// The rows of `table` that `ids` names: `[ids, width]`. From a block type they are F32.
    pub fn embedding(&self, table: &Tensor, ids: &[u32]) -> Result<Tensor> {
        let &[rows, _] = table.dims() else {
            return Err(invalid(format_args!("an embedding table is {:?}, not [rows, width]", table.dims())));
        };
        if let Some(id) = ids.iter().find(|&&id| id as usize >= rows) {
            return Err(invalid(format_args!("the id {id} is outside a table of {:?}", table.dims())));
        }
        let ids = self.device().tensor(bytemuck::cast_slice::<u32, f32>(ids), &[ids.len()])?;
        self.run(|call| {
            let table = match self.whole_matrix(table, false) {
                Some(constant) => call.matrix("the table", table, constant)?,
                None => call.operand("the table", table)?,
            };
            let ids = call.typed("the ids", &ids, pewter_graph::DType::U32)?;
            Ok(call.graph.gather(table, ids)?)
        })
    }

    /// Convolves `x`, `[batch, in, height, width]`, with `weight`, `[out, in, rows, columns]`, and adds a
    /// bias of `[out]`, as PyTorch's `conv2d` does. It needs no memory beyond its result.
    pub fn conv2d(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: &Conv2dOptions,
    ) -> Result<Tensor> {
        let (x, weight) = (self.contiguous("x", x)?, self.contiguous("the weight", weight)?);
        self.run(|call| {
            let (x, weight) = (call.operand("x", &x)?, call.operand("the weight", &weight)?);
            let bias = call.optional("the bias", bias)?;
            Ok(call.graph.conv2d(x, weight, bias, options.0)?)
        })
    }

    /// The weight that `matrix` is all of, if it is `preferred` in that form or has no other.
    fn whole_matrix<'a>(&self, matrix: &'a Tensor, preferred: bool) -> Option<&'a Constant> {
        let Storage::Constant(constant) = &*matrix.storage else { return None };
        let whole = matrix.dims() == constant.host.dims() && matrix.is_contiguous();
        let split = self.shared.largest_piece.is_some_and(|largest| matrix.bytes() > largest);
        (whole && (preferred || split || !matrix.dtype.is_dense())).then_some(constant)
    }
}
