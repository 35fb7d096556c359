//! Layers that take their weights once and can then be applied to any number of tensors, such as the chunks of a
//! picture. Their vectors stay as the file has them, so a device knows them again in the next graph.

use pewter_formats::Weights;
use pewter_graph::{Builder, Function, Tensor};

use crate::Result;

#[derive(Debug, Clone, Copy)]
pub struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Linear {
    pub fn load(
        g: &mut Builder,
        weights: &Weights,
        [inputs, outputs]: [usize; 2],
        bias: bool,
    ) -> Result<Self> {
        let bias = bias.then(|| weights.get("bias", &[outputs])).transpose()?.map(|bias| g.weight(bias));
        Ok(Self { weight: g.weight(weights.get("weight", &[outputs, inputs])?), bias })
    }

    pub fn apply(&self, g: &mut Builder, x: Tensor) -> Result<Tensor> {
        Ok(g.linear(x, self.weight, self.bias)?)
    }
}

/// A linear layer without a bias whose input and result may be clamped, as in Gemma's towers.
#[derive(Debug, Clone, Copy)]
pub struct ClippedLinear {
    linear: Linear,
    /// The least and the most for the input, and then for the result.
    bounds: Option<[[Tensor; 2]; 2]>,
}

impl ClippedLinear {
    pub fn load(g: &mut Builder, weights: &Weights, shape: [usize; 2], clips: bool) -> Result<Self> {
        let linear = Linear::load(g, &weights.scope("linear"), shape, false)?;
        if !clips {
            return Ok(Self { linear, bounds: None });
        }
        let mut bound = |name: &str| weights.get(name, &[1]).map(|bound| g.weight(bound));
        let bounds =
            [[bound("input_min")?, bound("input_max")?], [bound("output_min")?, bound("output_max")?]];
        Ok(Self { linear, bounds: Some(bounds) })
    }

    pub fn apply(&self, g: &mut Builder, x: Tensor) -> Result<Tensor> {
        let Some([input, output]) = self.bounds else { return self.linear.apply(g, x) };
        let x = g.map(Function::Clamp, &[x, input[0], input[1]])?;
        let y = self.linear.apply(g, x)?;
        Ok(g.map(Function::Clamp, &[y, output[0], output[1]])?)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Norm(pub pewter_graph::Norm);

impl Norm {
    pub fn rms(g: &mut Builder, weights: &Weights, width: usize, eps: f32) -> Result<Self> {
        Ok(Self(pewter_graph::Norm::rms(Some(g.weight(weights.get("weight", &[width])?)), eps)))
    }

    /// A layer norm, with a bias.
    pub fn layer(g: &mut Builder, weights: &Weights, width: usize, eps: f32) -> Result<Self> {
        let shift = Some(g.weight(weights.get("bias", &[width])?));
        Ok(Self(pewter_graph::Norm { centred: true, shift, ..Self::rms(g, weights, width, eps)?.0 }))
    }

    /// An RMS norm without a weight.
    pub fn unscaled(eps: f32) -> Self {
        Self(pewter_graph::Norm::rms(None, eps))
    }

    pub fn apply(&self, g: &mut Builder, x: Tensor) -> Result<Tensor> {
        Ok(g.norm(x, self.0)?)
    }
}
