//! The vision tower of SmolVLM and Idefics3. It sees a picture as square tiles, and then whole in one more.

use pewter_formats::towers::VisionConfig;
use pewter_media::picture::{self, Picture};
use pewter_runtime::tensor::{Device, Tensor};

use super::patches::Vision;
use super::vit::Block;
use super::{Span, Tower};
use crate::eager::{Loader, Result};

const FENCE: &str = "<fake_token_around_image>";
/// The processor's own limit, whatever its settings.
const LONGEST_SIDE: usize = 4096;

pub struct Idefics {
    pub vision: Vision,
    /// The side of a tile, in pixels.
    pub tile: usize,
    /// What a picture's longer side is first resized to.
    pub longest_side: usize,
    pub splits: bool,
}

impl Tower for Idefics {
    fn placeholder(&self) -> &'static str {
        "<image>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> Result<Vec<Span>> {
        let grid = self.grid(self.first_size(picture::size(name, bytes)?));
        let (tile, mut spans) = (Span::Rows { count: self.tile_rows(), grid: None }, Vec::new());
        for [row, column] in tiles(grid) {
            let line_break = if row > 0 && column == 0 { "\n" } else { "" };
            let label = format!("{line_break}{FENCE}<row_{}_col_{}>", row + 1, column + 1);
            spans.extend([Span::Text(label), tile.clone()]);
        }
        let gap = if spans.is_empty() { "" } else { "\n\n" };
        spans.extend([Span::Text(format!("{gap}{FENCE}<global-img>")), tile, Span::Text(FENCE.into())]);
        Ok(spans)
    }

    fn encode(&self, device: &Device, name: &str, bytes: &[u8]) -> Result<Vec<f32>> {
        let (vision, root) = (&self.vision, self.vision.loader(device));
        let (load, VisionConfig { width, eps, .. }) = (root.scope("vision_model"), vision.config.clone());
        let tiles = self.embed(&root, Picture::decode(name, bytes)?)?;
        vision.run(device, &tiles, |index| self.block(&load.scope("encoder.layers").scope(index)))?;

        let (norm, merged) = (load.layer_norm("post_layernorm", width, eps)?, width * vision.merged());
        let connector =
            root.linear("connector.modality_projection.proj", [merged, vision.out_width], false)?;
        let project =
            |x: &Tensor| connector.apply(device, &norm.apply(device, x)?.reshape(&[x.dims()[0], merged])?);
        Ok(tiles.iter().map(|x| vision.rows(x, project)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn most_rows(&self) -> usize {
        (tiles(self.grid(self.first_size([1, 1]))).count() + 1) * self.tile_rows()
    }

    fn working_bytes(&self, rows: usize) -> usize {
        let outer =
            self.vision.config.width * self.vision.merged() * self.vision.out_width.max(self.tile_rows());
        self.vision.working_bytes(rows, outer)
    }
}

impl Idefics {
    fn tile_rows(&self) -> usize {
        (self.tile / self.vision.config.patch).pow(2) / self.vision.merged()
    }

    fn first_size(&self, size: [usize; 2]) -> [usize; 2] {
        let mut size = with_longer_side(size, self.longest_side, |short| short.next_multiple_of(2).max(1));
        if size[0].max(size[1]) > LONGEST_SIDE {
            size = with_longer_side(size, LONGEST_SIDE, |short| short.max(1));
        }
        size
    }

    /// How many tiles high and wide a picture is stretched to.
    fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        if !self.splits {
            return [1, 1];
        }
        let longer = size[0].max(size[1]).next_multiple_of(self.tile);
        with_longer_side(size, longer, |short| short.max(1)).map(|side| side.div_ceil(self.tile))
    }

    /// A residual for each tile.
    fn embed(&self, root: &Loader, picture: Picture) -> Result<Vec<Tensor>> {
        let (vision, device, size) = (&self.vision, root.device, self.first_size(picture.size()));
        let (grid, side) = (self.grid(size), self.tile / vision.config.patch);
        let picture =
            picture.resized(size, vision.filter).resized(grid.map(|tiles| tiles * self.tile), vision.filter);

        let places = vision.places([side, side]);
        let layer = vision.patch_layer(root, "vision_model.embeddings.patch_embedding", true)?;
        let table = root.tensor(
            "vision_model.embeddings.position_embedding.weight",
            &[side * side, vision.config.width],
        )?;
        let ids = Vec::from_iter(places.iter().map(|[row, column]| (row * side + column) as u32));
        let positions = device.embedding(&table, &ids)?;
        let embed = |picture: &Picture, tile: [usize; 2]| -> Result<Tensor> {
            let x = vision.embed(&layer, picture, tile.map(|at| at * self.tile), &places)?;
            Ok(device.output(&x).add(&x, &positions)?)
        };
        let mut residuals = tiles(grid).map(|tile| embed(&picture, tile)).collect::<Result<Vec<_>>>()?;
        residuals.push(embed(&picture.resized([self.tile; 2], vision.filter), [0, 0])?);
        Ok(residuals)
    }

    fn block<'a>(&self, load: &Loader<'a>) -> Result<Block<'a>> {
        let VisionConfig { width, ffn_width, heads, eps, .. } = self.vision.config;
        let square = |name: &str| load.scope("self_attn").linear(name, [width, width], true);
        Ok(Block {
            device: load.device,
            heads,
            rope: None,
            attention_norm: load.layer_norm("layer_norm1", width, eps)?,
            qkv: [square("q_proj")?, square("k_proj")?, square("v_proj")?],
            out: square("out_proj")?,
            mlp_norm: load.layer_norm("layer_norm2", width, eps)?,
            up: load.linear("mlp.fc1", [width, ffn_width], true)?,
            down: load.linear("mlp.fc2", [ffn_width, width], true)?,
        })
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
