//! The options that say what a picture is drawn from, and how.

use std::path::{Path, PathBuf};

use clap::Args;
use pewter_engine::image::{ImageRequest, Picture, Size, read_noise};

use crate::cli::failure::Result;
use crate::cli::media;

#[derive(Args)]
pub struct RequestOptions {
    /// In multiples of 16 [default: an input's, or 1024x1024]
    #[arg(long, value_name = "WxH")]
    size: Option<Size>,
    /// Denoising steps [default: the model's]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// Repeat a picture [default: drawn at random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How strongly to follow the prompt [default: the model's]
    #[arg(long, value_name = "G")]
    guidance: Option<f32>,
    /// What guidance steers away from
    #[arg(long, value_name = "TEXT")]
    negative_prompt: Option<String>,
    /// A reference picture to edit or draw from; may be repeated
    #[arg(long = "image", value_name = "FILE")]
    references: Vec<PathBuf>,
    /// A picture to start from
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// How much of --init to change, up to 1
    #[arg(long, value_name = "S", requires = "init")]
    strength: Option<f32>,
    /// Repaint --init only where this is white, or transparent
    #[arg(long, value_name = "FILE", requires = "init")]
    mask: Option<PathBuf>,
    /// The initial noise, as the tensor `latents` of a safetensors file
    #[arg(long, value_name = "FILE")]
    latents: Option<PathBuf>,
}

impl RequestOptions {
    pub fn read(&self, prompt: String) -> Result<ImageRequest> {
        Ok(ImageRequest {
            prompt,
            negative_prompt: self.negative_prompt.clone(),
            size: self.size,
            steps: self.steps,
            guidance: self.guidance,
            seed: self.seed,
            references: self.references.iter().map(|path| read_picture(path)).collect::<Result<_>>()?,
            init: self.init.as_deref().map(read_picture).transpose()?,
            strength: self.strength,
            mask: self.mask.as_deref().map(read_mask).transpose()?,
            noise: self.latents.as_deref().map(read_noise).transpose().map_err(pewter_engine::Error::from)?,
        })
    }

    pub fn pictures(&self) -> Vec<&PathBuf> {
        self.references.iter().chain(&self.init).chain(&self.mask).collect()
    }
}

pub fn read_picture(path: &Path) -> Result<Picture> {
    Ok(media::read_raster(path)?.over_white())
}

pub fn read_mask(path: &Path) -> Result<Picture> {
    Ok(media::read_raster(path)?.into_mask())
}
