//! The vision tower of SmolVLM and Idefics3. It sees a picture as square tiles, and then whole in one more.

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, Weights};
use pewter_graph::Tensor;
use pewter_media::picture::{self, Filter, Picture};

use super::{Defaults, Vision, siglip};
use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, Span, Tower, TowerFiles, TowerKind};

const DEFAULTS: Defaults = Defaults { layers: 12, width: 1152, ffn_width: 3072, heads: 16, patch: 32 };
const FENCE: &str = "<fake_token_around_image>";
/// The processor's own limit, whatever its settings.
const MAX_SIDE: usize = 4096;
/// Along a picture's side. SmolVLM has 4.
const MAX_TILES: usize = 64;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "idefics3",
    layers: "vision_model.encoder.layers",
    in_layer: siglip::IN_LAYER,
    outside_layers: &[
        ("vision_model.embeddings.patch_embedding", "v.patch_embd"),
        ("vision_model.embeddings.position_embedding", "v.position_embd"),
        ("vision_model.post_layernorm", "v.post_ln"),
        ("connector.modality_projection.proj", "mm.model.fc"),
    ],
    ollama: None,
    from_json: Idefics::from_json,
    from_mmproj: Idefics::from_mmproj,
};

#[derive(Debug)]
struct Idefics {
    vision: Vision,
    /// The side of a tile, in pixels.
    tile: usize,
    /// What a picture's longer side is first resized to.
    longest_side: usize,
    splits: bool,
}

impl Idefics {
    fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
        let merge = files.checkpoint.config()?.get_or("scale_factor", 2)?;
        let vision = Vision::from_json(files, json, DEFAULTS, merge)?;
        Self::with_processor(vision, json.get_or("image_size", 224)?, 4 * 364)
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
        let merge = metadata.require("clip.vision.projector.scale_factor")?;
        let tile = metadata.require("clip.vision.image_size")?;
        let longest_side = metadata.get("clip.vision.preproc_image_size")?.unwrap_or(tile);
        Self::with_processor(Vision::from_mmproj(files, metadata, merge)?, tile, longest_side)
    }

    fn with_processor(mut vision: Vision, tile: usize, longest_side: usize) -> Result<Box<dyn Tower>> {
        vision.filter = Filter::TorchvisionLanczos;
        let file = vision.read_processor(&["Idefics3", "SmolVLM"], true)?;
        let (processor, &Vision { patch, merge, .. }) = (file.fields()?, &vision);
        if processor.get_in("max_image_size", "longest_edge")?.is_some_and(|side: usize| side != tile) {
            return Err(processor.wrong("max_image_size", format!("the tower takes tiles of {tile}")));
        }
        let longest_side = processor.get_in("size", "longest_edge")?.unwrap_or(longest_side);
        let tower =
            Self { vision, tile, longest_side, splits: processor.get_or("do_image_splitting", true)? };
        tower.vision.check(&tower, &[longest_side], || {
            (patch..=MAX_SIDE).contains(&tile)
                && (tile / patch).is_multiple_of(merge)
                && longest_side <= MAX_TILES * tile
        })?;
        Ok(Box::new(tower))
    }

    /// The patches along a tile's side.
    fn side(&self) -> usize {
        self.tile / self.vision.patch
    }

    fn tile_rows(&self) -> usize {
        self.side().pow(2) / self.vision.merged()
    }

    fn first_size(&self, size: [usize; 2]) -> [usize; 2] {
        let mut size = with_longer_side(size, self.longest_side, |short| short.next_multiple_of(2).max(1));
        if size[0].max(size[1]) > MAX_SIDE {
            size = with_longer_side(size, MAX_SIDE, |short| short.max(1));
        }
        size
    }

    /// How many tiles high and wide a picture of `size` is stretched to.
    fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        if !self.splits {
            return [1, 1];
        }
        let size = self.first_size(size);
        let longer = size[0].max(size[1]).next_multiple_of(self.tile);
        with_longer_side(size, longer, |short| short.max(1)).map(|side| side.div_ceil(self.tile))
    }
}

/// The row and column of each. A picture of one tile is seen only whole.
fn tiles([rows, columns]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    (0..rows * columns).filter(move |_| rows * columns > 1).map(move |tile| [tile / columns, tile % columns])
}

/// The shorter side keeps the proportion, rounded down in the processor's arithmetic and then adjusted.
fn with_longer_side([height, width]: [usize; 2], longer: usize, adjust: fn(usize) -> usize) -> [usize; 2] {
    let proportion = width as f64 / height as f64;
    match width >= height {
        true => [adjust((longer as f64 / proportion) as usize), longer],
        false => [longer, adjust((longer as f64 * proportion) as usize)],
    }
}

/// An attachment's size is its grid of tiles.
impl Tower for Idefics {
    fn placeholder(&self) -> &'static str {
        "<image>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.grid(picture::size(name, bytes)?);
        let (tile, mut spans) = (Span::Rows { count: self.tile_rows(), grid: None }, Vec::new());
        for [row, column] in tiles(size) {
            let line_break = if row > 0 && column == 0 { "\n" } else { "" };
            let label = format!("{line_break}{FENCE}<row_{}_col_{}>", row + 1, column + 1);
            spans.extend([Span::Text(label), tile.clone()]);
        }
        let gap = if spans.is_empty() { "" } else { "\n\n" };
        spans.extend([Span::Text(format!("{gap}{FENCE}<global-img>")), tile, Span::Text(FENCE.into())]);
        Ok(Layout { spans, size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        let [high, wide] = self.grid([1, 1]);
        [1, (rows / self.tile_rows()).clamp(1, high * wide)]
    }

    fn weights(&self) -> Weights<'_> {
        self.vision.files.weights()
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Vec<Tensor>> {
        let vision @ &Vision { width, ref files, .. } = &self.vision;
        siglip::record(vision, g, "vision_model", [tiles(grid).count() + 1, self.side()], |g, normed| {
            let rows = g.reshape(normed, &[width * vision.merged()])?;
            g.project("connector.modality_projection.proj", rows, files.text_width, false)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let (&Self { ref vision, tile, .. }, picture) = (self, Picture::decode(name, bytes)?);
        let (size, grid) = (self.first_size(picture.size()), self.grid(picture.size()));
        let picture =
            picture.resized(size, vision.filter).resized(grid.map(|tiles| tiles * tile), vision.filter);
        let corners = Vec::from_iter(tiles(grid).map(|place| place.map(|at| at * tile)));
        let mut pixels = vision.patches(&picture, &corners, [self.side(); 2]);
        let whole = vision.patches(&picture.resized([tile; 2], vision.filter), &[[0, 0]], [self.side(); 2]);
        pixels.reserve_exact(whole.len());
        pixels.extend(whole);
        Ok(pixels)
    }
}
