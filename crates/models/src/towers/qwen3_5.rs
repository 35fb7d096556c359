//! Qwen3.5's vision tower. A picture keeps about its own size, and each square of patches becomes a row.

use pewter_formats::towers::VisionConfig;
use pewter_media::picture::{self, Picture};
use pewter_runtime::tensor::{Activation, Device, RopeTable, Tensor, internal};

use super::patches::Vision;
use super::vit::Block;
use super::{Span, Tower};
use crate::eager::{Linear, Loader, Result};

const ROPE_THETA: f32 = 10_000.0;
const MAX_ELONGATION: usize = 200;

pub struct Qwen {
    pub vision: Vision,
    /// The side of the square table of positions.
    pub positions: usize,
    /// The least and the most in a resized picture.
    pub pixels: [usize; 2],
}

impl Tower for Qwen {
    fn placeholder(&self) -> &'static str {
        "<|image_pad|>"
    }

    fn marker(&self) -> &'static str {
        "<|vision_start|><|image_pad|><|vision_end|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> Result<Vec<Span>> {
        let grid = self.grid(name, picture::size(name, bytes)?)?;
        Ok(vec![Span::Rows { count: grid[0] * grid[1], grid: Some(grid) }])
    }

    fn encode(&self, device: &Device, name: &str, bytes: &[u8]) -> Result<Vec<f32>> {
        let (vision, picture) = (&self.vision, Picture::decode(name, bytes)?);
        let VisionConfig { width, head_dim, eps, merge, .. } = vision.config;
        let grid = self.grid(name, picture.size())?.map(|side| side * merge);
        let root = vision.loader(device);
        let (load, layer) =
            (root.scope("visual"), vision.patch_layer(&root, "visual.patch_embed.proj", true)?);
        let (x, places) = vision.embed_whole(layer, picture, grid)?;
        self.add_positions(&load, &x, grid, &places)?;
        let positions = Vec::from_iter(places.as_flattened().iter().map(|&at| at as f32));
        let rope = device.rope_table(ROPE_THETA, &[head_dim / 2; 2], &positions)?;
        vision.run(device, std::slice::from_ref(&x), |index| {
            self.block(&load.scope("blocks").scope(index), &rope)
        })?;

        let (merger, merged) = (load.scope("merger"), width * vision.merged());
        let norm = merger.layer_norm("norm", width, eps)?;
        let up = merger.linear("linear_fc1", [merged, merged], true)?;
        let down = merger.linear("linear_fc2", [merged, vision.out_width], true)?;
        vision.rows(&x, |x| {
            let hidden = up.apply(device, &norm.apply(device, x)?.reshape(&[x.dims()[0], merged])?)?;
            down.apply(device, &device.activate(&hidden, Activation::Gelu)?)
        })
    }

    fn most_rows(&self) -> usize {
        self.pixels[1].div_ceil(self.row_side().pow(2))
    }

    fn working_bytes(&self, rows: usize) -> usize {
        let (width, merged) = (self.vision.config.width, self.vision.config.width * self.vision.merged());
        let outer = (merged * (merged + self.vision.out_width)).max(self.positions.pow(2) * width);
        self.vision.working_bytes(rows, outer)
    }
}

impl Qwen {
    /// The side of the square of pixels that becomes a row.
    fn row_side(&self) -> usize {
        self.vision.config.patch * self.vision.config.merge
    }

    /// How many rows high and wide a picture of `size` becomes.
    fn grid(&self, name: &str, size @ [height, width]: [usize; 2]) -> Result<[usize; 2]> {
        if height.max(width) > MAX_ELONGATION * height.min(width) {
            return Err(pewter_media::Error(format!(
                "{name} has {width}x{height} pixels, but this model takes no picture that is over {MAX_ELONGATION} \
                 times as long as it is wide; crop it"
            ))
            .into());
        }
        let (side, area) = (self.row_side() as f64, (height * width) as f64);
        let (size, [least, most]) = (size.map(|len| len as f64), self.pixels.map(|count| count as f64));
        let nearest = size.map(|len| (len / side).round_ties_even());
        let grid = match nearest[0] * nearest[1] * side * side {
            pixels if pixels > most => size.map(|len| (len / (area / most).sqrt() / side).floor()),
            pixels if pixels < least => size.map(|len| (len * (least / area).sqrt() / side).ceil()),
            _ => nearest,
        };
        Ok(grid.map(|count| (count as usize).max(1)))
    }

    /// The learned table is stretched over the picture, corner to corner, and read between its entries.
    fn add_positions(
        &self,
        load: &Loader,
        x: &Tensor,
        grid: [usize; 2],
        places: &[[usize; 2]],
    ) -> Result<()> {
        let (device, side) = (load.device, self.positions);
        let table = load.tensor("pos_embed.weight", &[side * side, self.vision.config.width])?;
        let neighbour = |place: &[usize; 2], axis: usize, step: usize| {
            let exact = (place[axis] * (side - 1)) as f32 / (grid[axis] - 1).max(1) as f32;
            let near = exact as usize + step;
            (near.min(side - 1), 1.0 - (exact - near as f32).abs())
        };
        for chunk in self.vision.chunks(places.len()) {
            let x = x.slice(0, chunk.clone())?;
            for [down, across] in [[0, 0], [0, 1], [1, 0], [1, 1]] {
                let entry = |place| {
                    let ((row, a), (column, b)) = (neighbour(place, 0, down), neighbour(place, 1, across));
                    ((row * side + column) as u32, a * b)
                };
                let (ids, shares): (Vec<u32>, Vec<f32>) = places[chunk.clone()].iter().map(entry).unzip();
                let shares = device.tensor(&shares, &[ids.len(), 1])?;
                device.output(&x).add_gated(&x, &shares, &device.embedding(&table, &ids)?)?;
            }
        }
        Ok(())
    }

    fn block<'a>(&self, load: &Loader<'a>, rope: &'a RopeTable) -> Result<Block<'a>> {
        let VisionConfig { width, ffn_width, heads, eps, .. } = self.vision.config;
        let fused = match load.weights.get_optional("attn.qkv.weight", &[3 * width, width])? {
            Some(weight) => Some((weight, load.tensor("attn.qkv.bias", &[3 * width])?)),
            None => None,
        };
        let third = |index: usize| -> Result<Linear> {
            // Ollama's converter stores the three apart.
            let Some((weight, bias)) = &fused else {
                return load.linear(
                    &format!("self_attn.{}_proj", ["q", "k", "v"][index]),
                    [width, width],
                    true,
                );
            };
            let rows = index * width..(index + 1) * width;
            let weight = weight.slice_rows(rows.clone()).map_err(pewter_formats::Error::from)?;
            Ok(Linear { weight: internal::constant(load.device, weight)?, bias: Some(bias.slice(0, rows)?) })
        };
        Ok(Block {
            device: load.device,
            heads,
            rope: Some(rope),
            attention_norm: load.layer_norm("norm1", width, eps)?,
            qkv: [third(0)?, third(1)?, third(2)?],
            out: load.linear("attn.proj", [width, width], true)?,
            mlp_norm: load.layer_norm("norm2", width, eps)?,
            up: load.linear("mlp.linear_fc1", [width, ffn_width], true)?,
            down: load.linear("mlp.linear_fc2", [ffn_width, width], true)?,
        })
    }
}
