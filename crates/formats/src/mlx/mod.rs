//! Folders that mlx-lm and mlx-vlm wrote. Their tensors are presented as they were before, so that nothing
//! else needs to know of MLX.

mod layout;
mod quantization;

use std::path::Path;
use std::sync::Arc;

use pewter_graph::Weight;
use serde_json::Value;

pub use self::layout::MlxLayout;
pub(crate) use self::quantization::Quantization;
use crate::tensors::Tensors;
use crate::{Fields, Result};

/// What MLX made of a tensor.
#[derive(Debug)]
pub(crate) enum Stored {
    /// Codes, scales and biases, as one weight.
    Quantized(Weight),
    /// A convolution's kernel with its input channels last, not second.
    ChannelsLast(Weight),
    /// A norm's weight with the 1 that its model adds.
    PlusOne(Weight),
}

impl Stored {
    pub fn original(&self) -> Result<Weight> {
        match self {
            Self::Quantized(weight) => Ok(weight.clone()),
            Self::ChannelsLast(weight) => channels_second(weight),
            Self::PlusOne(weight) => {
                let values = Vec::from_iter(weight.to_f32()?.into_iter().map(|value| value - 1.0));
                Ok(Weight::from_f32(weight.name(), weight.dims(), &values)?)
            }
        }
    }
}

/// Joins the parts of quantised matrices. It changes nothing in a folder that is not MLX's, nor in one whose config alone shows that it cannot run.
pub(crate) fn restore(config_path: &Path, config: &Value, tensors: &mut Tensors) -> Result<()> {
    let file = config_path.display().to_string();
    let model = config_path.parent().unwrap_or(config_path).display().to_string();
    let Ok(config) = Fields::new(&file, config) else { return Ok(()) };
    match Quantization::of(config) {
        Ok(Some(quantization)) => quantization.join_parts(&model, tensors),
        Ok(None) => quantization::refuse_undeclared(config, tensors),
        Err(_) => Ok(()),
    }
}

fn channels_second(weight: &Weight) -> Result<Weight> {
    let (size, channels) = (weight.dtype().bytes(1), weight.columns());
    let mut stored = vec![0; weight.byte_len()];
    weight.read_rows(0, &mut stored)?;
    let mut bytes = Vec::with_capacity(stored.len());
    for kernel in stored.chunks_exact(stored.len() / weight.dims()[0]) {
        for channel in 0..channels {
            bytes.extend(kernel.chunks_exact(size).skip(channel).step_by(channels).flatten());
        }
    }
    let mut dims = weight.dims().to_vec();
    dims[1..].rotate_right(1);
    Ok(Weight::new(weight.name(), weight.dtype(), &dims, Arc::new(bytes), 0)?)
}
