//! The layer of a plain vision transformer, as Qwen3.5 and SmolVLM have.

use std::ops::Range;

use pewter_runtime::tensor::{Activation, Device, HeadLayout, RopePairs, RopeTable, Tensor};

use super::patches::Layer;
use crate::eager::{LayerNorm, Linear, Result};

pub struct Block<'a> {
    pub device: &'a Device,
    pub heads: usize,
    pub rope: Option<&'a RopeTable>,
    pub attention_norm: LayerNorm,
    pub qkv: [Linear; 3],
    pub out: Linear,
    pub mlp_norm: LayerNorm,
    pub up: Linear,
    pub down: Linear,
}

impl Block<'_> {
    fn in_heads(&self, projection: &Linear, normed: &Tensor) -> Result<Tensor> {
        let x = projection.apply(self.device, normed)?;
        Ok(x.reshape(&[x.dims()[0], self.heads, x.dims()[1] / self.heads])?)
    }

    fn rotated(&self, x: Tensor, chunk: Range<usize>) -> Result<Tensor> {
        let Some(table) = self.rope else { return Ok(x) };
        Ok(self.device.rope(&x, &table.slice(chunk)?, RopePairs::Halves, HeadLayout::TokensFirst)?)
    }
}

impl Layer for Block<'_> {
    fn keys_and_values(&self, x: &Tensor, chunk: Range<usize>) -> Result<[Tensor; 2]> {
        let (normed, [_, k, v]) = (self.attention_norm.apply(self.device, x)?, &self.qkv);
        Ok([self.rotated(self.in_heads(k, &normed)?, chunk)?, self.in_heads(v, &normed)?])
    }

    fn queries(&self, x: &Tensor, chunk: Range<usize>) -> Result<Tensor> {
        let normed = self.attention_norm.apply(self.device, x)?;
        self.rotated(self.in_heads(&self.qkv[0], &normed)?, chunk)
    }

    fn update(&self, x: &Tensor, attended: &Tensor) -> Result<()> {
        let ops = self.device;
        ops.output(x).add(x, &self.out.apply(ops, attended)?)?;
        let hidden = self.up.apply(ops, &self.mlp_norm.apply(ops, x)?)?;
        ops.output(&hidden).activate(&hidden, Activation::GeluTanh)?;
        ops.output(x).add(x, &self.down.apply(ops, &hidden)?)?;
        Ok(())
    }
}
