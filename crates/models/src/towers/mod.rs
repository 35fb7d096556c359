//! Networks that turn a picture or a recording into rows for a language model.
//!
//! A tower keeps nothing on a device. It takes each layer's weights from the files as it reaches that layer,
//! so it needs room for one layer and its activations.

mod gemma4_audio;
mod gemma4_vision;
mod idefics3;
mod patches;
mod qwen3_5;
mod vit;

use pewter_formats::towers::{TowerFiles, VisionFamily};
use pewter_runtime::tensor::Device;

use crate::eager::Result;

/// A part of what takes the place of an attachment's placeholder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Span {
    /// Such as a token that begins or ends it. The spelling of a control token is that token.
    Text(String),
    /// A run of placeholders, whose embeddings are the tower's next rows.
    Rows {
        count: usize,
        /// Their rows and columns, for a model whose positions have a height and a width.
        grid: Option<[usize; 2]>,
    },
}

/// `name` is what errors call the file whose contents are `bytes`.
pub trait Tower: Send + Sync {
    /// The token that stands for an attachment in a prompt, and then for each of its rows.
    fn placeholder(&self) -> &'static str;

    /// What the model's own chat template writes for an attachment.
    fn marker(&self) -> &'static str {
        self.placeholder()
    }

    /// What the model's own processor makes of the placeholder. No network runs.
    fn layout(&self, name: &str, bytes: &[u8]) -> Result<Vec<Span>>;

    /// The rows of all the layout's spans, each as wide as the language model.
    fn encode(&self, device: &Device, name: &str, bytes: &[u8]) -> Result<Vec<f32>>;

    /// The most rows that one attachment can have.
    fn most_rows(&self) -> usize;

    /// The most device memory that [`Tower::encode`] holds at once for an attachment of `rows`.
    fn working_bytes(&self, rows: usize) -> usize;
}

/// The tower for pictures, if the files have one. `width` is the language model's.
pub fn for_pictures(files: &TowerFiles, width: usize) -> Result<Option<Box<dyn Tower>>> {
    let Some(config) = files.vision()? else { return Ok(None) };
    let mut vision = patches::Vision::new(files, config, width)?;
    Ok(Some(match vision.config.family {
        VisionFamily::Qwen3_5 { positions, pixels, .. } => {
            Box::new(qwen3_5::Qwen { vision, positions, pixels })
        }
        VisionFamily::Gemma4 { positions, rope_theta, clamps, standardizes, most_rows } => {
            // It takes levels from -1 to 1, where its processor gives them from 0 to 1.
            vision.config.levels = vision.config.levels.map(|[by, plus]| [2.0 * by, 2.0 * plus - 1.0]);
            Box::new(gemma4_vision::Gemma { vision, positions, rope_theta, clamps, standardizes, most_rows })
        }
        VisionFamily::Idefics3 { tile, longest_side, splits } => {
            Box::new(idefics3::Idefics { vision, tile, longest_side, splits })
        }
    }))
}

/// As [`for_pictures`], for sound.
pub fn for_sound(files: &TowerFiles, width: usize) -> Result<Option<Box<dyn Tower>>> {
    let Some(config) = files.audio()? else { return Ok(None) };
    Ok(Some(Box::new(gemma4_audio::Conformer { files: files.clone(), config, text_width: width })))
}
