//! Ops that reduce over a vector or a group of them.

use pewter_graph::Norm;

use super::Ops;
use crate::Result;
use crate::tensor::Tensor;
use crate::tensor::call::Outcome;
use crate::tensor::failure::require;

impl Ops {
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
        require!(dims.len() >= 2, "a group norm's input is {dims:?}, not [batch, channels, ..]");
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
}

fn centred(eps: f32) -> Norm {
    Norm { centred: true, ..Norm::rms(None, eps) }
}
