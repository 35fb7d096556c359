use std::ops::Range;
use std::sync::Arc;

use crate::{CausalConv, Delta, Experts, Route, Scan, Segment, StateId, Tensor};

/// One coarse operation. Its arithmetic is f32 whatever the types of its tensors, and a result is
/// rounded to its type once.
///
/// Operands and results have any offset and strides, and any of F32, F16 and BF16, unless an op says
/// otherwise. "Broadcast" is NumPy's rule: see [`crate::Graph::strides_as`]. The ops that depend on a
/// step take F32 with dense rows, and give a dense result.
#[derive(Debug, Clone)]
pub enum Op {
    /// A row of the matrix `table` for each of the step's tokens: `[tokens, columns]`. With `ids`, a
    /// dense U32 vector of valid rows, it is a row for each of those, and `table` need not be a weight.
    /// The result has dense rows.
    Embed { table: Tensor, ids: Option<Tensor> },
    /// The same for the step's tokens, from a table too large to hold: the host reads each row as it is needed.
    /// So the tokens must be ids.
    HostRows { table: Tensor },
    /// A row of the weight `table` for each of the step's tokens, by its position. Past the table's end it is the last.
    EmbedPositions { table: Tensor },
    /// The rows of `x` that [`crate::Step::outputs`] names: `[tokens, ..]` to `[outputs, ..]`.
    SelectOutputs { x: Tensor },
    /// A function of each element of `operands`, which are broadcast.
    Map { function: Function, operands: Vec<Tensor> },
    /// Normalises over the innermost dimension.
    Norm { x: Tensor, norm: Norm },
    /// Normalises `x`, `[batch, channels, places]`, over each of `groups` runs of channels and all
    /// places. The norm is centred, and its scale and shift are vectors of `[channels]`.
    GroupNorm { x: Tensor, groups: usize, norm: Norm },
    /// Over the innermost dimension. A value of -1e38 or less counts as hidden and gives 0, even where
    /// all are.
    Softmax { x: Tensor },
    /// `x · weightᵀ + bias`, for `x` of `[rows, k]`, a weight of `[n, k]` and a dense bias of `[n]`. `x` and
    /// the result have dense rows. `options` are further operands.
    Linear { x: Tensor, weight: Tensor, bias: Option<Tensor>, options: LinearOptions },
    /// Multiplies each head of `x`, `[tokens or outputs, heads, k]`, by its own matrix of `weight`, `[heads, n, k]`. Here
    /// and in the next, heads may lie apart.
    HeadLinear { x: Tensor, weight: Tensor },
    /// Each head of `a` and then the same head of `b`.
    JoinHeads { a: Tensor, b: Tensor },
    /// `alpha * a · b + beta * addend`, for `[.., m, k]` and `[.., k, n]`. The leading dimensions and
    /// `addend` are broadcast.
    Matmul { a: Tensor, b: Tensor, alpha: f32, addend: Option<Tensor>, beta: f32 },
    /// Cross-correlation of `x`, `[batch, in, height, width]`, with `weight`, `[out, in, rows, columns]`,
    /// plus a bias of `[out]`. `x`, `weight` and the result are dense.
    Conv2d { x: Tensor, weight: Tensor, bias: Option<Tensor>, window: Window },
    /// Turns pair `i` of each innermost vector, `(a, b)`, into `(a cos - b sin, a sin + b cos)`. `cos` and
    /// `sin` have one shape, `[.., pairs]`, whose leading dimensions are broadcast to those of `x`.
    /// Elements past `2 * pairs` are left as they are.
    Rotate { x: Tensor, cos: Tensor, sin: Tensor, pairs: RopePairs },
    /// Rotates each head of `x`, `[tokens or outputs, heads, head_dim]`, by its token's position.
    Rope { x: Tensor, rope: Rope },
    /// Stores `k` and `v`, `[tokens, kv_heads, their size]`, at their tokens' places in the pages of
    /// `state`, clamped to ±65504 and then rounded to its type. It has no result. For a source's state, the rows are
    /// those of the step's source. A latent cache takes no `v`.
    ///
    /// For Q8_0, each run of 32 in a head becomes a block: its step is its largest magnitude over 127, a
    /// code is the nearest whole number of steps, and the step is then kept as f16. A NaN makes its whole
    /// block NaN.
    CacheWrite { k: Tensor, v: Option<Tensor>, state: StateId },
    /// Attention over a cache or over tensors.
    Attention(Attention),
    /// A short convolution along each sequence.
    CausalConv(CausalConv),
    /// Linear attention, which gives `[tokens, heads * size]`.
    GatedDelta(Delta),
    /// Mamba-2's recurrence, which gives `[tokens, heads * head_dim]`.
    SelectiveScan(Scan),
    /// Chooses each row's experts.
    Route(Route),
    /// The weighted sum of what the chosen experts make of each row.
    Experts(Experts),
    /// Draws a token from each row of `logits`, `[outputs, vocabulary]`, as [`crate::Sampling`] says.
    /// The result is U32 `[outputs, 2]`, a [`crate::Sampled`] for each row. It does not run in a step
    /// without sampling.
    Sample { logits: Tensor },
}

/// Each query's mean of the values that it sees, weighted by the softmax of its scores.
///
/// A score is `scale * q · k`, or `logit_cap * tanh(that / logit_cap)`. Query head `h` reads KV head
/// `h / (heads / kv_heads)`. The result is like `q`, but with the size of a value. A query that sees no key gives zeros.
#[derive(Debug, Clone, Copy)]
pub struct Attention {
    pub q: Tensor,
    pub keys: Keys,
    pub scale: f32,
    /// A query sees no key past its own position.
    pub causal: bool,
    /// But within one of [`Segment::two_way`], it sees on to the end of that, whatever its window.
    pub two_way: bool,
    /// A query sees only the keys that are less than this far from its position.
    pub window: Option<usize>,
    pub logit_cap: Option<f32>,
    /// A weight of `[heads]`: one more score in each query's softmax, neither scaled nor capped, whose value is zeros.
    pub sinks: Option<Tensor>,
}

/// Where attention finds its keys and values.
#[derive(Debug, Clone, Copy)]
pub enum Keys {
    /// `q` is `[tokens or outputs, heads, key size]`, and is not rounded, whatever the type of the cache. The keys are
    /// those of its sequence up to the end of its segment, or all of its source.
    Cached(StateId),
    /// `q` is `[batch, heads, queries, size]`, `k` `[batch, kv_heads, keys, size]` and `v` `[batch, kv_heads, keys, value
    /// size]`. Query `i` has the position `i + keys - queries`. A key is also hidden where `mask`, broadcast to
    /// `[batch, heads, queries, keys]`, is 0.
    Tensors { k: Tensor, v: Tensor, mask: Option<Tensor> },
}

impl Attention {
    /// Every query sees every key.
    pub fn new(q: Tensor, keys: Keys, scale: f32) -> Self {
        Self { q, keys, scale, causal: false, two_way: false, window: None, logit_cap: None, sinks: None }
    }

    /// The keys that any of the queries at `positions` of a segment sees, in a cache that has so many `keys` for it.
    pub fn seen_in(&self, segment: &Segment, positions: Range<usize>, keys: usize) -> Range<usize> {
        let seen = self.seen(positions.start as isize..positions.end as isize, keys);
        if self.two_way { seen.start..segment.last_seen(positions.end - 1) + 1 } else { seen }
    }

    /// Which of so many `keys` any of the queries at `positions` sees, but for a mask.
    pub fn seen(&self, positions: Range<isize>, keys: usize) -> Range<usize> {
        let far = self.window.map_or(isize::MAX / 2, |window| window as isize - 1);
        let within = |key: isize| key.clamp(0, keys as isize) as usize;
        within(positions.start - far)..within(positions.end + if self.causal { 0 } else { far })
    }
}

/// Its operands are `a`, `b` and `c`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Function {
    /// `a`. Between tensors of one type it keeps every bit.
    Copy,
    /// `amount * a`.
    Scale(f32),
    /// `activation(a)`.
    Activate(Activation),
    /// `activation(a) * b`.
    Gate(Activation),
    Add,
    Mul,
    /// `a + amount * b`.
    AddScaled(f32),
    /// `a + b * c`.
    AddProduct,
    /// `a`, but at least `b` and at most `c`. A NaN in `a` stays.
    Clamp,
    /// `1 / sqrt(|a| + amount)`, as from a variance and an epsilon.
    Rsqrt(f32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Silu,
    /// With the error function.
    Gelu,
    /// `x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 x³)))`.
    GeluTanh,
    Sigmoid,
    Tanh,
    /// With its slope below zero.
    LeakyRelu(f32),
    /// `max(x, 0)²`.
    ReluSquared,
}

/// `d / sqrt(mean(d²) + eps) * (scale_offset + scale) + shift`, where `d` is `x`, less its mean if
/// `centred`. `scale` and `shift` are broadcast to `x`; without `scale`, the factor is 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Norm {
    pub centred: bool,
    pub eps: f32,
    pub scale: Option<Tensor>,
    pub scale_offset: f32,
    pub shift: Option<Tensor>,
}

/// What an [`Op::Linear`] may take beside its input, its weight and its bias.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LinearOptions {
    pub scales: Option<Scales>,
    pub adapter: Option<Adapter>,
}

/// Multiplies element `[i, j]` of the matrix by element `[i / block[0], j / block[1]]` of its plane.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scales {
    /// A dense matrix with a scale for each block, ragged ones included.
    pub plane: Tensor,
    /// A block's rows and columns. The latter are all that there are, or a multiple of [`Scales::COLUMNS`].
    pub block: [usize; 2],
}

/// Adds `scale * x · downᵀ · upᵀ` to a product, for dense weights of `[rank, k]` and `[n, rank]`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Adapter {
    pub down: Tensor,
    pub up: Tensor,
    pub scale: f32,
}

impl LinearOptions {
    pub fn weights(&self) -> [Option<Tensor>; 3] {
        let Self { scales, adapter, .. } = *self;
        [
            scales.map(|scales| scales.plane),
            adapter.map(|adapter| adapter.down),
            adapter.map(|adapter| adapter.up),
        ]
    }
}

impl Scales {
    /// The elements that a kernel decodes together lie within this many columns.
    pub const COLUMNS: usize = 128;

    /// Scales one row of the matrix. `plane` has the values of [`Scales::plane`].
    pub fn apply(&self, plane: &[f32], row: usize, values: &mut [f32]) {
        let [down, across] = self.block;
        let first = row / down * values.len().div_ceil(across);
        for (block, scale) in values.chunks_mut(across).zip(&plane[first..]) {
            block.iter_mut().for_each(|value| *value *= scale);
        }
    }
}

/// How a convolution moves over its input. Each pair is along the height and then the width.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub stride: [usize; 2],
    /// Zeros at the top and the left.
    pub before: [usize; 2],
    /// Zeros at the bottom and the right.
    pub after: [usize; 2],
}

/// Rotary position embedding. Pair `i` turns by `position * frequencies[i]` radians and is multiplied
/// by `scale`. The pairs are a run of a head's elements, and the others are left as they are.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    /// Where that run starts: a multiple of 8.
    pub first: usize,
    pub frequencies: Arc<[f32]>,
    pub pairs: RopePairs,
    pub scale: f32,
    /// For each pair, which of a token's three [`crate::Segment::mrope_positions`] stands for its position.
    pub axes: Option<Arc<[u8]>>,
}

impl Rope {
    /// From a head's first element on, by each token's position.
    pub fn new(frequencies: Arc<[f32]>, pairs: RopePairs, scale: f32) -> Self {
        Self { first: 0, frequencies, pairs, scale, axes: None }
    }

    /// What `pair` turns by, in the token at `index` of `segment`.
    pub fn position(&self, pair: usize, segment: &Segment, index: usize) -> usize {
        match &self.axes {
            Some(axes) => segment.mrope_position(index)[usize::from(axes[pair])] as usize,
            None => segment.position + index,
        }
    }
}

/// Which two elements of a head form pair `i`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopePairs {
    /// `i` and `i` plus the number of pairs.
    Halves,
    /// `2i` and `2i + 1`.
    Adjacent,
}

impl Function {
    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::Scale(_) => "scale",
            Self::Activate(_) => "activate",
            Self::Gate(_) => "gate",
            Self::Add => "add",
            Self::Mul => "mul",
            Self::AddScaled(_) => "add_scaled",
            Self::AddProduct => "add_product",
            Self::Clamp => "clamp",
            Self::Rsqrt(_) => "rsqrt",
        }
    }

    pub fn operand_count(self) -> usize {
        match self {
            Self::Copy | Self::Scale(_) | Self::Activate(_) | Self::Rsqrt(_) => 1,
            Self::Gate(_) | Self::Add | Self::Mul | Self::AddScaled(_) => 2,
            Self::AddProduct | Self::Clamp => 3,
        }
    }

    pub fn activation(self) -> Option<Activation> {
        match self {
            Self::Activate(activation) | Self::Gate(activation) => Some(activation),
            _ => None,
        }
    }

    /// The number that it or its activation carries.
    pub fn amount(self) -> Option<f32> {
        match (self, self.activation()) {
            (Self::Scale(amount) | Self::AddScaled(amount) | Self::Rsqrt(amount), _)
            | (_, Some(Activation::LeakyRelu(amount))) => Some(amount),
            _ => None,
        }
    }
}

impl Activation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
            Self::LeakyRelu(_) => "leaky_relu",
            Self::ReluSquared => "relu_squared",
        }
    }
}

impl Norm {
    pub fn rms(scale: Option<Tensor>, eps: f32) -> Self {
        Self { centred: false, eps, scale, scale_offset: 0.0, shift: None }
    }
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::HostRows { .. } => "host_rows",
            Self::EmbedPositions { .. } => "embed_positions",
            Self::SelectOutputs { .. } => "select_outputs",
            Self::Map { function, .. } => function.name(),
            Self::Norm { norm: Norm { centred: false, .. }, .. } => "rms_norm",
            Self::Norm { .. } => "layer_norm",
            Self::GroupNorm { .. } => "group_norm",
            Self::Softmax { .. } => "softmax",
            Self::Linear { .. } => "linear",
            Self::HeadLinear { .. } => "head_linear",
            Self::JoinHeads { .. } => "join_heads",
            Self::Matmul { .. } => "matmul",
            Self::Conv2d { .. } => "conv2d",
            Self::Attention(Attention { keys: Keys::Tensors { .. }, .. }) => "attend",
            Self::Rotate { .. } => "rotate",
            Self::Rope { .. } => "rope",
            Self::CacheWrite { .. } => "cache_write",
            Self::Attention(_) => "attention",
            Self::CausalConv(_) => "causal_conv",
            Self::GatedDelta(_) => "gated_delta",
            Self::SelectiveScan(_) => "selective_scan",
            Self::Route(_) => "route",
            Self::Experts(_) => "experts",
            Self::Sample { .. } => "sample",
        }
    }

    /// The tensors that it reads, weights included.
    pub fn inputs(&self) -> Vec<Tensor> {
        let present = |tensors: &[Option<Tensor>]| tensors.iter().flatten().copied().collect();
        match *self {
            Self::SelectOutputs { x }
            | Self::HostRows { table: x }
            | Self::EmbedPositions { table: x }
            | Self::Softmax { x }
            | Self::Rope { x, .. }
            | Self::Sample { logits: x } => vec![x],
            Self::Embed { table, ids } => present(&[Some(table), ids]),
            Self::Map { ref operands, .. } => operands.clone(),
            Self::Norm { x, norm } | Self::GroupNorm { x, norm, .. } => {
                present(&[Some(x), norm.scale, norm.shift])
            }
            Self::Linear { x, weight, bias, options } => {
                [Some(x), Some(weight), bias].into_iter().chain(options.weights()).flatten().collect()
            }
            Self::Conv2d { x: a, weight: b, bias: c, .. } | Self::Matmul { a, b, addend: c, .. } => {
                present(&[Some(a), Some(b), c])
            }
            Self::Attention(Attention { q, keys: Keys::Cached(_), sinks, .. }) => present(&[Some(q), sinks]),
            Self::Attention(Attention { q, keys: Keys::Tensors { k, v, mask }, sinks, .. }) => {
                present(&[Some(q), Some(k), Some(v), mask, sinks])
            }
            Self::CausalConv(CausalConv { x, weight, bias, .. }) => present(&[Some(x), Some(weight), bias]),
            Self::Route(Route { logits, bias, scales, .. }) => present(&[Some(logits), bias, Some(scales)]),
            Self::Experts(ref op) => {
                let weights = op.stacks().into_iter().flat_map(|stack| [Some(stack.weight), stack.bias]);
                [op.x, op.routes].into_iter().chain(weights.flatten()).collect()
            }
            Self::Rotate { x, cos, sin, .. } => vec![x, cos, sin],
            Self::CacheWrite { k, v, .. } => present(&[Some(k), v]),
            Self::HeadLinear { x: a, weight: b } | Self::JoinHeads { a, b } => vec![a, b],
            Self::SelectiveScan(Scan { xbc, z, dt, rate, dt_bias, skip, .. }) => {
                vec![xbc, z, dt, rate, dt_bias, skip]
            }
            Self::GatedDelta(Delta { qkv, z, a, b, rate, a_bias, norm, .. }) => {
                vec![qkv, z, a, b, rate, a_bias, norm]
            }
        }
    }

    /// The weights that it multiplies its input by.
    pub fn matrices(&self) -> Vec<Tensor> {
        match self {
            Self::Linear { weight, .. } | Self::HeadLinear { weight, .. } => vec![*weight],
            Self::Experts(op) => op.stacks().iter().map(|stack| stack.weight).collect(),
            _ => Vec::new(),
        }
    }

    /// Whether the result may take the place of `input`, given that they are the very same elements.
    pub fn may_overwrite(&self, input: Tensor) -> bool {
        match *self {
            Self::Map { .. } => true,
            Self::Norm { x, .. }
            | Self::GroupNorm { x, .. }
            | Self::Softmax { x }
            | Self::Rotate { x, .. } => input == x,
            Self::Matmul { a, b, .. } => input != a && input != b,
            _ => false,
        }
    }

    pub fn depends_on_step(&self) -> bool {
        use Op::*;
        matches!(self, Embed { ids: None, .. } | HostRows { .. } | SelectOutputs { .. } | Sample { .. })
            || matches!(self, Route(_) | Experts(_) | HeadLinear { .. } | JoinHeads { .. })
            || self.depends_on_position()
    }

    /// Whether equal rows may give different results, by their places in their sequences.
    pub fn depends_on_position(&self) -> bool {
        matches!(self, Self::Rope { .. } | Self::EmbedPositions { .. }) || self.state().is_some()
    }

    /// The state that it reads or writes.
    pub fn state(&self) -> Option<StateId> {
        match *self {
            Self::CacheWrite { state, .. }
            | Self::Attention(Attention { keys: Keys::Cached(state), .. })
            | Self::CausalConv(CausalConv { state, .. })
            | Self::SelectiveScan(Scan { state, .. })
            | Self::GatedDelta(Delta { state, .. }) => Some(state),
            _ => None,
        }
    }
}
