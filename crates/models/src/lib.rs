//! Model architectures, each a function that records a graph. None names a device or a file format.

mod decoder;
pub mod eager;
mod layers;
mod rope;
pub mod whisper;

use pewter_formats::{Architecture, Checkpoint, DecoderConfig};
pub use pewter_formats::{Error, Result};
use pewter_graph::{Builder, Graph, Tensor};

/// A language model, from a step's tokens to the next ones.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TextGraph {
    /// It has a layer for each of the model's, the embedding being part of the first, and a last one
    /// for the output head.
    pub graph: Graph,
    /// An output of `[outputs, vocabulary]`.
    pub logits: Tensor,
    /// An output with a [`pewter_graph::Sampled`] for each row of `logits`.
    pub sampled: Tensor,
    /// An output of `[outputs, width]`: the residual stream before the final norm.
    pub hidden: Tensor,
    pub config: DecoderConfig,
}

/// Records the checkpoint's model. Matrices stay in their files unless they are quantised at load.
pub fn build(checkpoint: &Checkpoint) -> Result<TextGraph> {
    let config = checkpoint.config()?;
    let weights = checkpoint.weights();
    let mut g = Builder::new();
    let [hidden, logits] = match config.architecture {
        Architecture::Llama | Architecture::Mistral | Architecture::Qwen2 | Architecture::Qwen3 => {
            decoder::logits(&mut g, &config, &weights)?
        }
    };
    weights.finish()?;
    let sampled = g.sample(logits)?;
    let (logits, sampled, hidden) = (g.output(logits)?, g.output(sampled)?, g.output(hidden)?);
    Ok(TextGraph { graph: g.finish(), logits, sampled, hidden, config })
}
