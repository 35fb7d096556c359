use std::sync::Arc;

use crate::{StateId, Tensor};

/// One coarse operation. Activations are f32, and results are dense.
///
/// Except in [`Op::Copy`], an input activation has dense rows but any offset and row stride.
#[derive(Debug, Clone)]
pub enum Op {
    /// The row of the weight `table` for each of the step's tokens: `[tokens, columns]`.
    Embed { table: Tensor },
    /// The rows of `x` that [`crate::Step::outputs`] names: `[tokens, ..]` to `[outputs, ..]`.
    SelectOutputs { x: Tensor },
    /// A dense copy of a view with any strides.
    Copy { x: Tensor },
    /// `x / sqrt(mean(x²) + eps) * weight` over the innermost dimension. `weight` is an F32 weight.
    RmsNorm { x: Tensor, weight: Tensor, eps: f32 },
    /// `x · weightᵀ + bias`, for `x` of `[rows, k]`, a weight of `[n, k]` and an F32 bias of `[n]`.
    Linear { x: Tensor, weight: Tensor, bias: Option<Tensor> },
    /// `activation(gate) * up`.
    Gated { gate: Tensor, up: Tensor, activation: Activation },
    /// Element by element, on equal shapes.
    Binary { op: BinaryOp, a: Tensor, b: Tensor },
    /// Rotates each head of `x`, `[tokens, heads, head_dim]`, by its token's position.
    Rope { x: Tensor, rope: Rope },
    /// Stores `k` and `v`, `[tokens, kv_heads, head_dim]`, at their tokens' places in the pages of
    /// `state`, as f16 clamped to ±65504. It has no result.
    CacheWrite { k: Tensor, v: Tensor, state: StateId },
    /// Causal attention of `q`, `[tokens, heads, head_dim]`, over what `state` holds for its sequence.
    /// A token at position `p` sees the positions in `(p - window, p]`. Query head `h` reads KV head
    /// `h / (heads / kv_heads)`.
    Attention { q: Tensor, state: StateId, scale: f32, window: Option<usize> },
    /// Draws a token from each row of `logits`, `[outputs, vocabulary]`, as [`crate::Sampling`] says.
    /// The result is U32 `[outputs, 2]`, a [`crate::Sampled`] for each row. It does not run in a step
    /// without sampling.
    Sample { logits: Tensor },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    Silu,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Mul,
}

/// Rotary position embedding. Pair `i` turns by `position * frequencies[i]` radians and is multiplied
/// by `scale`. Elements past `2 * frequencies.len()` are left as they are.
#[derive(Debug, Clone, PartialEq)]
pub struct Rope {
    pub frequencies: Arc<[f32]>,
    pub pairs: RopePairs,
    pub scale: f32,
}

/// Which two elements of a head form pair `i`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RopePairs {
    /// `i` and `i + frequencies.len()`.
    Halves,
    /// `2i` and `2i + 1`.
    Adjacent,
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::SelectOutputs { .. } => "select_outputs",
            Self::Copy { .. } => "copy",
            Self::RmsNorm { .. } => "rms_norm",
            Self::Linear { .. } => "linear",
            Self::Gated { .. } => "gated",
            Self::Binary { .. } => "binary",
            Self::Rope { .. } => "rope",
            Self::CacheWrite { .. } => "cache_write",
            Self::Attention { .. } => "attention",
            Self::Sample { .. } => "sample",
        }
    }

    /// The tensors that it reads, weights included.
    pub fn inputs(&self) -> Vec<Tensor> {
        match *self {
            Self::Embed { table: x }
            | Self::SelectOutputs { x }
            | Self::Copy { x }
            | Self::Rope { x, .. }
            | Self::Attention { q: x, .. }
            | Self::Sample { logits: x } => vec![x],
            Self::RmsNorm { x: a, weight: b, .. }
            | Self::Gated { gate: a, up: b, .. }
            | Self::Binary { a, b, .. }
            | Self::CacheWrite { k: a, v: b, .. } => vec![a, b],
            Self::Linear { x, weight, bias } => [x, weight].into_iter().chain(bias).collect(),
        }
    }

    /// The state that it reads or writes.
    pub fn state(&self) -> Option<StateId> {
        match *self {
            Self::CacheWrite { state, .. } | Self::Attention { state, .. } => Some(state),
            _ => None,
        }
    }
}
