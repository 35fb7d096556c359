//! What the files of a model of images say, without loading it.

use std::path::Path;

use pewter_formats::Summary;
use pewter_models::image::{Kind, Outline, Parts, Pipeline, Sizes, UpscalerFile};

use crate::Result;

#[derive(Debug)]
#[non_exhaustive]
pub struct ImageDescription {
    pub kind: Kind,
    pub architecture: String,
    /// It counts every part, or only the main one if the model cannot run.
    pub summary: Summary,
    /// What it is made of, or why it cannot run.
    pub details: std::result::Result<ImageDetails, String>,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct ImageDetails {
    /// Such as `layers` and `width`, of the transformer or the upscaler.
    pub sizes: Vec<(&'static str, usize)>,
    /// `None` for an upscaler.
    pub distilled: Option<bool>,
    /// `transformer`, `text_encoder` and `vae`. Empty for an upscaler.
    pub parts: Vec<(&'static str, Summary)>,
}

/// `None` for a model of language or speech, which [`describe`](crate::describe) takes.
pub fn describe_image(path: &Path, parts: &Parts) -> Result<Option<ImageDescription>> {
    let Some(Outline { kind, architecture, summary, .. }) = Outline::of(path)? else { return Ok(None) };
    let opened = match kind {
        Kind::Generator => Pipeline::open(path, parts).map(|files| (files.summary(), of_generator(&files))),
        Kind::Upscaler => UpscalerFile::open(path).map(|file| (file.summary(), of_upscaler(&file))),
    };
    let (summary, details) = match opened {
        Ok((summary, details)) => (summary, Ok(details)),
        Err(error) => (summary, Err(error.to_string())),
    };
    Ok(Some(ImageDescription { kind, architecture, summary, details }))
}

fn of_generator(pipeline: &Pipeline) -> ImageDetails {
    let Sizes { layers, width, ffn_width, heads, .. } = pipeline.denoiser.sizes();
    ImageDetails {
        sizes: vec![
            ("layers", layers),
            ("width", width),
            ("feed_forward", ffn_width),
            ("heads", heads),
            ("head_size", width / heads),
        ],
        distilled: Some(pipeline.distilled),
        parts: ["transformer", "text_encoder", "vae"].into_iter().zip(pipeline.summaries()).collect(),
    }
}

fn of_upscaler(file: &UpscalerFile) -> ImageDetails {
    let config = file.config;
    let sizes = vec![("layers", config.blocks), ("width", config.features), ("scale", config.scale)];
    ImageDetails { sizes, distilled: None, parts: Vec::new() }
}
