//! Gemma 3's vision tower. Every picture is stretched to one square, and a row is the mean of a square of patches.

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Norm, Tensor};
use pewter_media::picture::{self, Filter, Picture};

use super::{Defaults, MAX_PIXELS, Vision, siglip};
use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, Span, Tower, TowerFiles, TowerKind};

const DEFAULTS: Defaults = Defaults { layers: 12, width: 768, ffn_width: 3072, heads: 12, patch: 16 };

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "gemma3",
    layers: "vision_tower.vision_model.encoder.layers",
    in_layer: siglip::IN_LAYER,
    outside_layers: &[
        ("vision_tower.vision_model.embeddings.patch_embedding", "v.patch_embd"),
        ("vision_tower.vision_model.embeddings.position_embedding", "v.position_embd"),
        ("vision_tower.vision_model.post_layernorm", "v.post_ln"),
        ("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"),
        ("multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight"),
    ],
    ollama: None,
    from_json,
    from_mmproj,
};

#[derive(Debug)]
struct Gemma {
    vision: Vision,
    /// The patches along the square's side.
    side: usize,
}

fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
    let (vision, pixels) =
        (Vision::from_json(files, json, DEFAULTS, 1)?, json.get_or::<usize>("image_size", 224)?);
    let rows: usize = files.checkpoint.config()?.get_or("mm_tokens_per_image", 256)?;
    with_processor(Vision { merge: pixels / vision.patch.max(1) / rows.isqrt().max(1), ..vision }, pixels)
}

fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
    let merge = metadata.get("clip.vision.projector.scale_factor")?.unwrap_or(4);
    with_processor(Vision::from_mmproj(files, metadata, merge)?, metadata.require("clip.vision.image_size")?)
}

fn with_processor(mut vision: Vision, pixels: usize) -> Result<Box<dyn Tower>> {
    vision.filter = Filter::Bilinear;
    let file = vision.read_processor(&["Gemma3"], true)?;
    file.fields()?.expect("do_pan_and_scan", false)?;
    let tower = Gemma { side: pixels / vision.patch.max(1), vision };
    tower.vision.check(&tower, &[pixels], || {
        pixels.is_multiple_of(tower.vision.row_side()) && pixels.pow(2) <= MAX_PIXELS
    })?;
    Ok(Box::new(tower))
}

impl Tower for Gemma {
    fn placeholder(&self) -> &'static str {
        "<start_of_image>"
    }

    fn row_token(&self) -> &'static str {
        "<image_soft_token>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        picture::size(name, bytes)?;
        let rows = Span::Rows { count: self.side.pow(2) / self.vision.merged(), grid: None };
        let spans =
            vec![Span::Text("\n\n<start_of_image>".into()), rows, Span::Text("<end_of_image>\n\n".into())];
        Ok(Layout { spans, size: [self.side; 2] })
    }

    fn size_for(&self, _: usize) -> [usize; 2] {
        [self.side; 2]
    }

    fn weights(&self) -> Weights<'_> {
        self.vision.files.weights()
    }

    fn record(&self, g: &mut Recorder, _: [usize; 2]) -> Result<Vec<Tensor>> {
        let vision @ &Vision { width, eps, ref files, .. } = &self.vision;
        siglip::record(vision, g, "vision_tower.vision_model", [1, self.side], |g, x| {
            let (pooled, g) = (vision.pooled(g, x, 1.0)?, &mut g.scope("multi_modal_projector"));
            // llama.cpp's converter has added the 1.
            let (scale, scale_offset) =
                (g.weight_of("mm_soft_emb_norm", &[width])?, f32::from(!files.is_mmproj()));
            let normed = g.norm(pooled, Norm { scale_offset, ..Norm::rms(Some(scale), eps) })?;
            let projection = g.tensor("mm_input_projection_weight", &[width, files.text_width])?;
            Ok(g.matmul(normed, projection, 1.0, None)?)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        Ok(self.vision.all_patches(Picture::decode(name, bytes)?, [self.side; 2]))
    }
}
