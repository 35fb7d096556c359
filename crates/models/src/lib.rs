//! Model architectures, each a function that records a graph. None names a device or a file format.

mod decoder;
pub mod eager;
mod gemma4;
pub mod image;
mod layers;
mod qwen3_5;
mod rope;
pub mod towers;
pub mod whisper;

use std::path::Path;

use pewter_formats::{Checkpoint, DecoderConfig, Extras, Gemma4Config};
pub use pewter_formats::{Error, Result};
use pewter_graph::{Builder, Function, Graph, Rows, Shape, Tensor};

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
    /// Of a model that takes pictures or sound.
    pub media_embeddings: Option<MediaInputs>,
    pub config: DecoderConfig,
    /// The context that the model's files ask for.
    pub preferred_context: Option<usize>,
}

/// The inputs through which a tower's rows take the place of embeddings. The first layer gets
/// `rows + embeddings * factors`.
#[derive(Debug, Clone, Copy)]
pub struct MediaInputs {
    /// `[tokens, width]`.
    pub rows: Tensor,
    pub width: usize,
    /// `[tokens, 1]`, and what it holds for a token of text.
    pub factors: Tensor,
    pub factor: f32,
    /// The token that a step must have in such a place, if it matters.
    pub stand_in: Option<u32>,
}

/// Opens a model of language or speech. A model of images is refused with the command that runs it.
pub fn open(path: &Path) -> Result<Checkpoint> {
    let opened = Checkpoint::open(path);
    let kind = match &opened {
        Ok(checkpoint) => image::files::Content::of(checkpoint.tensors().entries()).kind(),
        Err(_) => image::files::kind_of(path).ok().flatten(),
    };
    kind.map_or(opened, |kind| Err(kind.misused(path)))
}

/// Records the checkpoint's model. Matrices stay in their files unless they are quantised at load.
pub fn build(checkpoint: &Checkpoint) -> Result<TextGraph> {
    let config = checkpoint.config()?;
    let weights = checkpoint.weights();
    let mut builder = Builder::new();
    let (g, table_dims) = (&mut builder, [config.vocabulary, config.width]);
    let table = g.weight(weights.get("embed_tokens.weight", &table_dims)?);
    let (x, media_embeddings) = embed(g, &config, table, checkpoint.takes_media())?;
    let hidden = match &config.extras {
        Extras::None => decoder::layers(g, &config, &weights, x)?,
        Extras::Qwen3_5(own) => qwen3_5::layers(g, &config, own, &weights, x)?,
        Extras::Gemma4(own) => gemma4::layers(g, &config, own, &weights, x)?,
    };

    let normed = layers::rms_norm(g, &weights.scope("norm"), hidden, config.norm_eps)?;
    // A fine-tune may have trained its head apart while its config still says that it is tied.
    let tied = config.tied_embeddings && !weights.differs("lm_head.weight", "embed_tokens.weight")?;
    let head = if tied { table } else { g.weight(weights.get("lm_head.weight", &table_dims)?) };
    let mut logits = g.linear(normed, head, None)?;
    if let Extras::Gemma4(Gemma4Config { logit_cap: Some(cap), .. }) = config.extras {
        logits = gemma4::cap_logits(g, logits, cap)?;
    }
    weights.finish()?;
    let sampled = g.sample(logits)?;
    let (logits, sampled, hidden) = (g.output(logits)?, g.output(sampled)?, g.output(hidden)?);
    let preferred_context = checkpoint.preferred_context()?;
    Ok(TextGraph {
        graph: builder.finish(),
        logits,
        sampled,
        hidden,
        media_embeddings,
        config,
        preferred_context,
    })
}

fn embed(
    g: &mut Builder,
    config: &DecoderConfig,
    table: Tensor,
    takes_media: bool,
) -> Result<(Tensor, Option<MediaInputs>)> {
    let (x, width) = (g.embed(table)?, config.width);
    let (factor, stand_in) = match &config.extras {
        Extras::Gemma4(own) => ((width as f32).sqrt(), Some(own.pad_token)),
        _ => (1.0, None),
    };
    if !takes_media {
        return Ok((if factor == 1.0 { x } else { g.map(Function::Scale(factor), &[x])? }, None));
    }
    let [rows, factors] = [width, 1].map(|columns| g.input(Shape::new(Rows::Tokens, &[columns])));
    let inputs = MediaInputs { rows, width, factors, factor, stand_in };
    Ok((g.map(Function::AddProduct, &[rows, x, factors])?, Some(inputs)))
}
