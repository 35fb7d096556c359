//! The ops, as the caller sees them.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use pewter_graph::{Function, Norm, View, Window, ensure};

use super::call::Outcome;
use super::device::Shared;
use super::failure::invalid;
use super::storage::Constant;
use super::{DType, Device, RopeTable, Tensor};
use crate::Result;

/// Up to this many rows, a weight is read by the kernels that decode a language model.
const FEW_ROWS: usize = 4;

/// The ops of a device, and where their results go. A [`Device`] has them all.
///
/// Operands may be any views, and may mix F32, F16 and BF16. Sums are always f32, and a result is rounded
/// once. It is a new, contiguous tensor with the type of the first operand, unless [`Ops::output`] or
/// [`Ops::output_type`] says otherwise.
///
/// "Broadcast" is NumPy's rule: shapes are matched from their last dimension, and one that is missing or
/// is 1 repeats.
#[derive(Clone)]
pub struct Ops {
    pub(super) shared: Arc<Shared>,
    pub(super) destination: Destination,
}

#[derive(Debug, Clone)]
pub(super) enum Destination {
    New,
    Typed(DType),
    Given(Tensor),
}

/// A function of one element.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU with the error function.
    Gelu,
    /// GELU as approximated with `tanh`.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x`, times this slope where it is negative. A slope of 0 is ReLU.
    LeakyRelu(f32),
}

impl Activation {
    fn inner(self) -> pewter_graph::Activation {
        use pewter_graph::Activation::*;
        match self {
            Self::Silu => Silu,
            Self::Gelu => Gelu,
            Self::GeluTanh => GeluTanh,
            Self::Sigmoid => Sigmoid,
            Self::Tanh => Tanh,
            Self::LeakyRelu(slope) => LeakyRelu(slope),
        }
    }
}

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

/// The order of a tensor's last three dimensions. A batch may come before them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeadLayout {
    /// `[tokens, heads, size]`, as a linear layer's result is once reshaped.
    #[default]
    TokensFirst,
    /// `[heads, tokens, size]`, as PyTorch's attention takes.
    HeadsFirst,
}

/// Which two elements of a head form pair `i`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RopePairs {
    /// `i` and `i` plus the number of pairs, as in Llama and Qwen.
    Halves,
    /// `2i` and `2i + 1`, as in Flux.
    Adjacent,
}

/// The choices of [`Ops::attention`]. By default every query sees every key.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct AttentionOptions {
    layout: HeadLayout,
    scale: Option<f32>,
    causal: bool,
    mask: Option<Mask>,
}

#[derive(Debug, Clone)]
enum Mask {
    Padding(Tensor),
    Scores(Tensor),
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The layout of q, k, v and the result.
    pub fn layout(self, layout: HeadLayout) -> Self {
        Self { layout, ..self }
    }

    /// What scores are multiplied by. The default is one over the square root of the head size.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides later keys. The last query lines up with the last key, so that a few new queries can
    /// attend to a longer cache.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Hides the keys where `mask`, of `[keys]` or `[batch, keys]`, is 0. It replaces any other mask.
    pub fn padding_mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(Mask::Padding(mask.clone())), ..self }
    }

    /// Hides a key from a query where `mask`, broadcast to `[batch, heads, queries, keys]`, is 0. It
    /// replaces any other mask.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(Mask::Scores(mask.clone())), ..self }
    }
}

impl HeadLayout {
    /// The axes of `x` that hold its tokens and its heads.
    fn axes(self, role: &str, x: &Tensor) -> Result<(usize, usize)> {
        let (rank, tokens_first) = (x.dims().len(), self == Self::TokensFirst);
        let form = if tokens_first { "tokens, heads, size" } else { "heads, tokens, size" };
        ensure!(rank == 3 || rank == 4, "{role} is {:?}, not [{form}] or [batch, {form}]", x.dims());
        Ok(if tokens_first { (rank - 3, rank - 2) } else { (rank - 2, rank - 3) })
    }

    /// `x` as `[batch, heads, tokens, size]`.
    fn arrange(self, role: &str, x: &Tensor) -> Result<Tensor> {
        let (tokens, _) = self.axes(role, x)?;
        let x = x.transpose(tokens, x.dims().len() - 2)?;
        if x.dims().len() == 3 { x.reshape(&[&[1], x.dims()].concat()) } else { Ok(x) }
    }
}

impl Ops {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, destination: Destination::New }
    }

    /// Ops that write into `out`, in its type, and return it. It may be any view, and must have the
    /// result's shape.
    ///
    /// It may share memory with an operand. Element-wise ops, norms, softmax and RoPE then work in place
    /// if it is the very same view, as does the addend of [`Ops::gemm`]; any other case goes through a
    /// temporary tensor, so the result is always as if the operands had been read first.
    #[must_use]
    pub fn output(&self, out: &Tensor) -> Self {
        Self { shared: self.shared.clone(), destination: Destination::Given(out.clone()) }
    }

    /// Ops that give a new tensor of this type. It costs no conversion afterwards.
    #[must_use]
    pub fn output_type(&self, dtype: DType) -> Self {
        Self { shared: self.shared.clone(), destination: Destination::Typed(dtype) }
    }

    fn device(&self) -> Device {
        Device::new(self.shared.clone())
    }

    /// `x`, copied if its elements have gaps or another order.
    fn contiguous<'a>(&self, role: &str, x: &'a Tensor) -> Result<Cow<'a, Tensor>> {
        x.check_operand(role, &self.shared)?;
        Ok(if x.is_contiguous() { Cow::Borrowed(x) } else { Cow::Owned(self.device().copy(x)?) })
    }

    /// `x` with other dimensions, copied if no view has them.
    fn reshaped(&self, role: &str, x: &Tensor, dims: &[usize]) -> Result<Tensor> {
        x.check_operand(role, &self.shared)?;
        match x.view.reshape(dims)? {
            Some(view) => x.viewed(view),
            None => self.contiguous(role, x)?.reshape(dims),
        }
    }

    /// A copy of `x`. From one slice to another as the [`output`](Ops::output), it copies a region.
    pub fn copy(&self, x: &Tensor) -> Result<Tensor> {
        self.map(Function::Copy, &[("x", x)])
    }

    /// `a + b`, broadcast.
    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.map(Function::Add, &[("a", a), ("b", b)])
    }

    /// `a * b`, broadcast.
    pub fn mul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.map(Function::Mul, &[("a", a), ("b", b)])
    }

    /// `factor * x`.
    pub fn scale(&self, x: &Tensor, factor: f32) -> Result<Tensor> {
        self.map(Function::Scale(factor), &[("x", x)])
    }

    /// `a + factor * b`, broadcast.
    pub fn add_scaled(&self, a: &Tensor, b: &Tensor, factor: f32) -> Result<Tensor> {
        self.map(Function::AddScaled(factor), &[("a", a), ("b", b)])
    }

    /// `x + gate * update`, broadcast: the residual of a diffusion block.
    pub fn add_gated(&self, x: &Tensor, gate: &Tensor, update: &Tensor) -> Result<Tensor> {
        self.map(Function::AddProduct, &[("x", x), ("the gate", gate), ("the update", update)])
    }

    /// `activation(x)`.
    pub fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        self.map(Function::Activate(activation.inner()), &[("x", x)])
    }

    /// `activation(gate) * up`, broadcast: SwiGLU with [`Activation::Silu`].
    pub fn gated(&self, gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
        self.map(Function::Gate(activation.inner()), &[("the gate", gate), ("up", up)])
    }

    /// `parts` one after another along `axis`. Their other dimensions must be equal.
    pub fn concat(&self, parts: &[&Tensor], axis: usize) -> Result<Tensor> {
        ensure!(!parts.is_empty(), "there is nothing to concatenate; give at least one tensor");
        let first = parts[0];
        let mut dims = first.dims().to_vec();
        let sizes: Vec<usize> =
            parts.iter().map(|part| part.view.size(axis)).collect::<pewter_graph::Result<_>>()?;
        for (part, &size) in parts.iter().zip(&sizes) {
            // Every part is found usable before the first is written.
            part.check_operand("a part", &self.shared)?;
            dims[axis] = size;
            ensure!(
                part.dims() == dims,
                "cannot concatenate {:?} and {:?} along axis {axis}; their other dimensions must be equal",
                first.dims(),
                part.dims()
            );
        }
        dims[axis] = sizes.iter().sum();
        let (device, dtype) = (self.device(), self.result_type(&dims, first.dtype)?);
        let given = self.given();
        let direct = given.filter(|out| !parts.iter().any(|part| part.storage.shares_memory(&out.storage)));
        let batch = device.batch();
        let whole = direct.cloned().map_or_else(|| device.empty(dtype, &dims), Ok)?;
        for (part, place) in parts.iter().zip(whole.split(axis, &sizes)?) {
            device.output(&place).copy(part)?;
        }
        let result = if given.is_some() && direct.is_none() { self.copy(&whole)? } else { whole };
        batch.end().map(|()| result)
    }

    /// Doubles the last two dimensions by repeating each element: nearest-neighbour upsampling.
    pub fn upsample_2x(&self, x: &Tensor) -> Result<Tensor> {
        let flat = || invalid(format_args!("cannot upsample {:?}; it must be [.., height, width]", x.dims()));
        let (outer, &[height, width]) = x.dims().split_last_chunk().ok_or_else(flat)?;
        let planes = self.reshaped("x", x, &[outer.iter().product(), height, width])?;
        let &[plane, row, column] = planes.strides() else { return Err(flat()) };
        let (dims, strides) = (vec![planes.dims()[0], height, 2, width, 2], vec![plane, row, 0, column, 0]);
        let repeated = planes.viewed(View { dims, strides, offset: planes.view.offset })?;
        self.run(|call| {
            let x = call.operand("x", &repeated)?;
            let dims = Some([outer, &[2 * height, 2 * width]].concat());
            Ok(Outcome { dims, ..call.graph.copy(x)?.into() })
        })
    }

    fn map(&self, function: Function, operands: &[(&str, &Tensor)]) -> Result<Tensor> {
        self.run(|call| {
            let operands: Vec<_> =
                operands.iter().map(|(role, x)| call.operand(role, x)).collect::<Result<_>>()?;
            Ok(call.graph.map(function, &operands)?)
        })
    }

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
        ensure!(c.is_some() || beta == 0.0, "beta is {beta}, but there is no c; give c, or make beta 0");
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
        ensure!(
            weight.dims() == [n, k],
            "linear cannot take x of {:?} and a weight of {:?}; the weight must be [outputs, {k}]",
            x.dims(),
            weight.dims()
        );
        if let Some(dims) = bias.map(Tensor::dims) {
            ensure!(dims == [n], "the bias is {dims:?}, but a weight of {:?} needs [{n}]", weight.dims());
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
        let constant = matrix.storage.constant()?;
        let whole = matrix.dims() == constant.host.dims() && matrix.is_contiguous();
        let split = self.shared.largest_piece.is_some_and(|largest| matrix.bytes() > largest);
        (whole && (preferred || split || !matrix.dtype.is_dense())).then_some(constant)
    }

    /// Softmax over the last dimension. Minus infinity gives 0, even where the whole vector is that.
    pub fn softmax(&self, x: &Tensor) -> Result<Tensor> {
        self.run(|call| {
            let x = call.operand("x", x)?;
            Ok(call.graph.softmax(x)?)
        })
    }

    /// `x / sqrt(mean(x²) + eps) * weight` over the last dimension, with `weight` broadcast.
    ///
    /// On `[tokens, heads, size]` it is the per-head norm of queries and keys, with a weight of `[size]`,
    /// or of `[heads, size]` for one of each head's own.
    pub fn rms_norm(&self, x: &Tensor, weight: Option<&Tensor>, eps: f32) -> Result<Tensor> {
        self.norm(x, weight, None, Norm::rms(None, eps))
    }

    /// `(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimension, with `weight` and
    /// `bias` broadcast.
    pub fn layer_norm(
        &self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f32,
    ) -> Result<Tensor> {
        self.norm(x, weight, bias, centred(eps))
    }

    /// AdaLN: a layer norm without weights, times `1 + scale`, plus `shift`, both broadcast.
    pub fn ada_layer_norm(
        &self,
        x: &Tensor,
        scale: &Tensor,
        shift: Option<&Tensor>,
        eps: f32,
    ) -> Result<Tensor> {
        self.norm(x, Some(scale), shift, Norm { scale_offset: 1.0, ..centred(eps) })
    }

    /// Normalises `x`, `[batch, channels, ..]`, over each of `groups` runs of channels, and applies a
    /// `weight` and a `bias` of `[channels]`.
    pub fn group_norm(
        &self,
        x: &Tensor,
        groups: usize,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
        eps: f32,
    ) -> Result<Tensor> {
        let dims = x.dims();
        ensure!(dims.len() >= 2, "a group norm's input is {dims:?}, not [batch, channels, ..]");
        let planes = self.reshaped("x", x, &[dims[0], dims[1], dims[2..].iter().product()])?;
        self.run(|call| {
            let x = call.operand("x", &planes)?;
            let (scale, shift) = (call.optional("the weight", weight)?, call.optional("the bias", bias)?);
            let value = call.graph.group_norm(x, groups, Norm { scale, shift, ..centred(eps) })?;
            Ok(Outcome { dims: Some(dims.to_vec()), ..value.into() })
        })
    }

    fn norm(&self, x: &Tensor, scale: Option<&Tensor>, shift: Option<&Tensor>, norm: Norm) -> Result<Tensor> {
        self.run(|call| {
            let x = call.operand("x", x)?;
            let (scale, shift) = (call.optional("the scale", scale)?, call.optional("the shift", shift)?);
            Ok(call.graph.norm(x, Norm { scale, shift, ..norm })?)
        })
    }

    /// `softmax(scale * q · kᵀ) · v` for each head, without ever storing the scores.
    ///
    /// `k` and `v` may have more or fewer tokens than `q`, and fewer heads: consecutive query heads then
    /// share one. The heads of `v` may have another size. A query that sees no key gives zeros, and
    /// hidden values must be finite too.
    ///
    /// Unless all three are F32, a GPU with matrix units rounds them and the softmax to F16's 11 significant
    /// bits, after scaling each vector so that nothing overflows.
    pub fn attention(
        &self,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        let AttentionOptions { layout, scale, causal, ref mask } = *options;
        let [queries, keys, values] =
            [layout.arrange("q", q)?, layout.arrange("k", k)?, layout.arrange("v", v)?];
        let mask = match mask {
            Some(Mask::Padding(mask)) => {
                let (batch, len) = (keys.dims()[0], keys.dims()[2]);
                ensure!(
                    [&[len][..], &[1, len], &[batch, len]].contains(&mask.dims()),
                    "the padding mask is {:?}, but k of {:?} needs [{len}] or [{batch}, {len}]",
                    mask.dims(),
                    k.dims()
                );
                Some(mask.reshape(&[mask.len() / len, 1, 1, len])?)
            }
            Some(Mask::Scores(mask)) => Some(mask.clone()),
            None => None,
        };
        let scale = scale.unwrap_or_else(|| (queries.dims()[3] as f32).sqrt().recip());
        let (rank, (tokens, _)) = (q.dims().len(), layout.axes("q", q)?);
        let dims = Some([&q.dims()[..rank - 1], &values.dims()[3..]].concat());
        self.run(|call| {
            let operands =
                [call.operand("q", &queries)?, call.operand("k", &keys)?, call.operand("v", &values)?];
            let mask = call.optional("the mask", mask.as_ref())?;
            let value = call.graph.attend(operands, mask, scale, causal).map_err(|cause| {
                let shapes = format!("q is {:?}, k is {:?} and v is {:?}", q.dims(), k.dims(), v.dims());
                pewter_graph::Error::Invalid(format!("{cause} ({shapes}, as {layout:?})"))
            })?;
            Ok(Outcome { value, dims, swapped: Some((tokens, rank - 2)) })
        })
    }

    /// Turns each pair `(a, b)` of each head into `(a cos - b sin, a sin + b cos)`, with its token's row
    /// of `table`. Elements past the table's pairs are left as they are.
    pub fn rope(
        &self,
        x: &Tensor,
        table: &RopeTable,
        pairs: RopePairs,
        layout: HeadLayout,
    ) -> Result<Tensor> {
        let (tokens, heads) = layout.axes("x", x)?;
        ensure!(
            x.dims()[tokens] == table.tokens(),
            "x is {:?} and so has {} tokens, but the table has {}; slice the table",
            x.dims(),
            x.dims()[tokens],
            table.tokens()
        );
        let (len, count) = (table.tokens(), table.pairs());
        let dims = if tokens < heads { [len, 1, count] } else { [1, len, count] };
        let part = |index: usize| table.0.slice(0, index..=index)?.reshape(&dims);
        let (cos, sin) = (part(0)?, part(1)?);
        let pairs = match pairs {
            RopePairs::Halves => pewter_graph::RopePairs::Halves,
            RopePairs::Adjacent => pewter_graph::RopePairs::Adjacent,
        };
        self.run(|call| {
            let x = call.operand("x", x)?;
            let (cos, sin) = (call.operand("the table", &cos)?, call.operand("the table", &sin)?);
            Ok(call.graph.rotate(x, cos, sin, pairs)?)
        })
    }
}

impl fmt::Debug for Ops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ops({}, {:?})", self.shared, self.destination)
    }
}

impl Tensor {
    /// A copy in another type, rounded to the nearest. Beyond 65504, F16 is infinite.
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        self.device().output_type(dtype).copy(self)
    }
}

fn centred(eps: f32) -> Norm {
    Norm { centred: true, ..Norm::rms(None, eps) }
}
