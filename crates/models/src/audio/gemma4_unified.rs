//! How Gemma 4 12B takes a recording. It has no encoder: each run of samples is projected straight to a row.

use pewter_formats::Weights;
use pewter_formats::settings::is_positive;
use pewter_graph::{Norm, Tensor};

use super::gemma4::{MAX_SAMPLES, samples, spans};
use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, Tower, TowerFiles, TowerKind};

const EPS: f32 = 1e-6;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Audio,
    projector: "gemma4ua",
    layers: "embed_audio.layers",
    in_layer: &[],
    outside_layers: &[("embed_audio.embedding_projection", "mm.a.input_projection")],
    ollama: None,
    from_json: |files, json| {
        json.expect("model_type", "gemma4_unified_audio")?;
        open(files, json.get_or("audio_embed_dim", 640)?, json.get_or("rms_norm_eps", EPS)?)
    },
    from_mmproj: |files, metadata| {
        files.refuse_unknown_tensors(0)?;
        open(files, metadata.require("clip.audio.embedding_length")?, EPS)
    },
};

#[derive(Debug)]
struct Embedder {
    files: TowerFiles,
    /// The samples in a row.
    frame: usize,
    eps: f32,
}

fn open(files: &TowerFiles, frame: usize, eps: f32) -> Result<Box<dyn Tower>> {
    let tower = Embedder { files: files.clone(), frame, eps };
    files.check(&tower, &[frame], || is_positive(eps))?;
    Ok(Box::new(tower))
}

/// An attachment's size is its rows, and the samples in each.
impl Tower for Embedder {
    fn placeholder(&self) -> &'static str {
        "<|audio|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let rows = samples(name, bytes)?.len().div_ceil(self.frame);
        Ok(Layout { spans: spans(rows), size: [rows, self.frame] })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        [rows.clamp(1, MAX_SAMPLES.div_ceil(self.frame)), self.frame]
    }

    fn weights(&self) -> Weights<'_> {
        self.files.weights()
    }

    fn record(&self, g: &mut Recorder, size: [usize; 2]) -> Result<Vec<Tensor>> {
        let frames = g.argument(&size);
        let normed = g.norm(frames, Norm::rms(None, self.eps))?;
        Ok(vec![g.project("embed_audio.embedding_projection", normed, self.files.text_width, false)?])
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let mut samples = samples(name, bytes)?;
        samples.resize(samples.len().next_multiple_of(self.frame), 0.0);
        Ok(samples)
    }
}
