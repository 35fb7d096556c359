//! Ops on heads: attention and RoPE.

use super::Ops;
use crate::Result;
use crate::tensor::call::Outcome;
use crate::tensor::failure::require;
use crate::tensor::{RopeTable, Tensor};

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
        require!(rank == 3 || rank == 4, "{role} is {:?}, not [{form}] or [batch, {form}]", x.dims());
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
                require!(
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
        require!(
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
