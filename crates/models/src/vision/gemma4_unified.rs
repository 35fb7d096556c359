//! How Gemma 4 12B takes a picture. It has no encoder: each square of pixels is projected straight to a row.

use pewter_formats::gguf::Metadata;
use pewter_formats::settings::is_positive;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Norm, Tensor};
use pewter_media::picture::{self, Picture};

use super::gemma4::{MAX_ROWS, rows_of, spans};
use super::{Defaults, MAX_PIXELS, Vision};
use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, Tower, TowerFiles, TowerKind};

const DEFAULTS: Defaults = Defaults { layers: 0, width: 3840, ffn_width: 0, heads: 0, patch: 16 };
/// PyTorch's default.
const LAYER_NORM_EPS: f32 = 1e-5;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "gemma4uv",
    layers: "vision_embedder.layers",
    in_layer: &[],
    outside_layers: &[
        ("vision_embedder.patch_ln1", "v.patch_norm.1"),
        ("vision_embedder.patch_dense", "v.patch_embd"),
        ("vision_embedder.patch_ln2", "v.patch_norm.2"),
        ("vision_embedder.pos_embedding", "v.position_embd.weight"),
        ("vision_embedder.pos_norm", "v.patch_norm.3"),
        ("embed_vision.embedding_projection", "mm.input_projection"),
    ],
    ollama: None,
    from_json,
    from_mmproj,
};

#[derive(Debug)]
struct Embedder {
    vision: Vision,
    /// The length of the table of positions along each axis.
    positions: usize,
    max_rows: usize,
}

fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
    let vision = Vision::from_json(files, json, DEFAULTS, json.get_or("pooling_kernel_size", 3)?)?;
    let (width, eps) =
        (json.get_or("mm_embed_dim", DEFAULTS.width)?, json.get_or("rms_norm_eps", vision.eps)?);
    with_processor(Vision { width, eps, ..vision }, json.get_or("mm_posemb_size", 1120)?)
}

fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
    let merge = metadata.get("clip.vision.projector.scale_factor")?.unwrap_or(3);
    with_processor(Vision::from_mmproj(files, metadata, merge)?, super::positions_in_mmproj(files))
}

fn with_processor(mut vision: Vision, positions: usize) -> Result<Box<dyn Tower>> {
    let max_rows =
        vision.read_processor(&["Gemma4"], false)?.fields()?.get_or("max_soft_tokens", MAX_ROWS)?;
    let tower = Embedder { vision, positions, max_rows };
    let vision @ &Vision { width, patch, merge, eps, .. } = &tower.vision;
    let is_sound =
        || is_positive(eps) && vision.row_side() <= 1024 && max_rows * vision.row_side().pow(2) <= MAX_PIXELS;
    vision.files.check(&tower, &[width, patch, merge, positions, max_rows], is_sound)?;
    Ok(Box::new(tower))
}

impl Embedder {
    fn grid(&self, name: &str, size: [usize; 2]) -> pewter_media::Result<[usize; 2]> {
        rows_of(name, size, self.vision.row_side(), [self.max_rows, self.positions])
    }
}

/// An attachment's size is its grid of rows.
impl Tower for Embedder {
    fn placeholder(&self) -> &'static str {
        "<|image|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.grid(name, picture::size(name, bytes)?)?;
        Ok(Layout { spans: spans(size[0] * size[1]), size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        [1, rows.clamp(1, self.max_rows.min(self.positions))]
    }

    fn weights(&self) -> Weights<'_> {
        self.vision.files.weights()
    }

    fn record(&self, g: &mut Recorder, [lines, columns]: [usize; 2]) -> Result<Vec<Tensor>> {
        let (&Vision { width, eps, ref files, .. }, positions) = (&self.vision, self.positions);
        let (count, area) = (lines * columns, self.vision.row_side().pow(2));
        let mut pixels = g.argument(&[count, 3 * area]);
        // llama.cpp's converter puts a pixel's channels, and the table's two axes, before all else.
        let (dims, strides) = match files.is_mmproj() {
            true => ([2, positions, width], [positions, 1]),
            false => ([positions, 2, width], [1, 2]),
        };
        if files.is_mmproj() {
            let by_channel = g.strided(pixels, 0, &[count, 3, area], &[3 * area, 1, 3])?;
            pixels = g.reshape_all(by_channel, &[count, 3 * area])?;
        }
        let own = &mut g.scope("vision_embedder");
        let x = own.layer_norm("patch_ln1", pixels, LAYER_NORM_EPS)?;
        let x = own.project("patch_dense", x, width, true)?;
        let mut x = own.layer_norm("patch_ln2", x, LAYER_NORM_EPS)?;
        let table = own.weight(own.weights.get("pos_embedding", &dims)?.reshaped(&[2 * positions, width])?);
        for axis in 0..2 {
            let id = |row: usize| axis * strides[0] + [row % columns, row / columns][axis] * strides[1];
            let entries = own.look_up(table, (0..count).map(id))?;
            x = own.add(x, entries)?;
        }
        let x = own.layer_norm("pos_norm", x, LAYER_NORM_EPS)?;
        let normed = g.norm(x, Norm::rms(None, eps))?;
        Ok(vec![g.project("embed_vision.embedding_projection", normed, files.text_width, false)?])
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let (picture, side) = (Picture::decode(name, bytes)?, self.vision.row_side());
        let grid @ [lines, columns] = self.grid(name, picture.size())?;
        let corners =
            Vec::from_iter((0..lines * columns).map(|row| [row / columns * side, row % columns * side]));
        Ok(picture.resized(grid.map(|rows| rows * side), self.vision.filter).squares(
            &corners,
            side,
            self.vision.levels,
        ))
    }
}
