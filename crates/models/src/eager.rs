//! Layers of the networks that run op by op on the tensor library, since their shapes change with each input.

use std::fmt::Display;

use pewter_formats::Weights;
use pewter_runtime::tensor::{Device, Ops, Tensor, internal};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Files(#[from] pewter_formats::Error),
    #[error(transparent)]
    Media(#[from] pewter_media::Error),
    #[error(transparent)]
    Tensor(#[from] pewter_runtime::Error),
    #[error("the work was cancelled")]
    Cancelled,
}

impl From<pewter_graph::Error> for Error {
    fn from(error: pewter_graph::Error) -> Self {
        Self::Tensor(error.into())
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Weights under a name prefix, and the device that they are for. Each goes there at its first use.
#[derive(Clone)]
pub struct Loader<'a> {
    pub device: &'a Device,
    pub weights: Weights<'a>,
}

impl Loader<'_> {
    pub fn scope(&self, name: impl Display) -> Self {
        Self { device: self.device, weights: self.weights.scope(name) }
    }

    pub fn tensor(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        Ok(internal::constant(self.device, self.weights.get(name, dims)?)?)
    }

    /// From `inputs` columns to `outputs`.
    pub fn linear(&self, name: &str, [inputs, outputs]: [usize; 2], bias: bool) -> Result<Linear> {
        let scope = self.scope(name);
        let bias = bias.then(|| scope.tensor("bias", &[outputs])).transpose()?;
        Ok(Linear { weight: scope.tensor("weight", &[outputs, inputs])?, bias })
    }

    pub fn layer_norm(&self, name: &str, width: usize, eps: f32) -> Result<LayerNorm> {
        let scope = self.scope(name);
        Ok(LayerNorm {
            weight: scope.tensor("weight", &[width])?,
            bias: scope.tensor("bias", &[width])?,
            eps,
        })
    }
}

pub struct Linear {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Linear {
    pub fn apply(&self, ops: &Ops, x: &Tensor) -> Result<Tensor> {
        Ok(ops.linear(x, &self.weight, self.bias.as_ref())?)
    }
}

pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f32,
}

impl LayerNorm {
    pub fn apply(&self, ops: &Ops, x: &Tensor) -> Result<Tensor> {
        Ok(ops.layer_norm(x, Some(&self.weight), Some(&self.bias), self.eps)?)
    }
}
