//! The vision tower of Qwen3-VL and Qwen3.5. A picture keeps about its own size, and each square of patches becomes a row.

use std::ops::Range;

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Activation, Function, RopePairs, Tensor};
use pewter_media::picture::{self, Picture};

use super::{Defaults, MAX_PIXELS, PlainBlock, Rope, Vision};
use crate::nn::Recorder;
use crate::nn::names::NameTable;
use crate::tower::{Layout, Modality, OllamaForm, Span, Tower, TowerFiles, TowerKind};
use crate::{Error, Result};

const DEFAULTS: Defaults = Defaults { layers: 27, width: 1152, ffn_width: 4304, heads: 16, patch: 16 };
const ROPE_THETA: f32 = 10_000.0;
const MAX_ELONGATION: usize = 200;
/// The published model's range, which an mmproj file seldom records.
const PIXELS: [usize; 2] = [1 << 16, 1 << 24];

const IN_LAYER: NameTable = &[
    ("norm1", "ln1"),
    ("norm2", "ln2"),
    ("attn.qkv", "attn_qkv"),
    // Ollama's converter stores the three apart.
    ("attn.q", "attn_q"),
    ("attn.k", "attn_k"),
    ("attn.v", "attn_v"),
    ("attn.proj", "attn_out"),
    ("mlp.linear_fc1", "ffn_up"),
    ("mlp.linear_fc2", "ffn_down"),
];

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "qwen3vl_merger",
    layers: "visual.blocks",
    in_layer: IN_LAYER,
    outside_layers: &[
        ("visual.patch_embed.proj", "v.patch_embd"),
        ("visual.pos_embed", "v.position_embd"),
        ("visual.merger.norm", "v.post_ln"),
        ("visual.merger.linear_fc1", "mm.0"),
        ("visual.merger.linear_fc2", "mm.2"),
        ("visual.deepstack_merger_list", "v.deepstack"),
    ],
    ollama: Some(OllamaForm {
        in_layer: IN_LAYER,
        outside_layers: &[
            ("v.patch_embed", "v.patch_embd"),
            ("v.pos_embed", "v.position_embd"),
            ("v.merger.norm", "v.post_ln"),
            ("v.merger.linear_fc1", "mm.0"),
            ("v.merger.linear_fc2", "mm.2"),
        ],
        implied: |tensors| super::implied_by_ollama(tensors, 0.5, 0.5),
    }),
    from_json: Qwen::from_json,
    from_mmproj: Qwen::from_mmproj,
};

#[derive(Debug)]
struct Qwen {
    vision: Vision,
    /// The side of the square table of positions.
    positions: usize,
    /// How many frames a patch spans. A picture is that many copies of itself.
    frames: usize,
    /// The least and the most in a resized picture.
    pixels: [usize; 2],
}

impl Qwen {
    /// Adds the processor's settings, and checks them all.
    fn with_processor(mut self) -> Result<Box<dyn Tower>> {
        let file = self.vision.read_processor(&["Qwen"], true)?;
        let (processor, [least, most]) = (file.fields()?, self.pixels);
        self.pixels = [
            processor.get_or("min_pixels", processor.get_in("size", "shortest_edge")?.unwrap_or(least))?,
            processor.get_or("max_pixels", processor.get_in("size", "longest_edge")?.unwrap_or(most))?,
        ];
        let Self { ref vision, positions, frames, pixels: [least, most] } = self;
        let is_sound = || vision.head_dim % 4 == 0 && least <= most && most <= MAX_PIXELS;
        let (own, wanted) = (&vision.deepstack, vision.files.deepstack_layers);
        if own.len() != wanted || !own.iter().chain([&vision.layers]).is_sorted_by(|a, b| a < b) {
            let cause = format!(
                "its tower passes on the layers {own:?} of {}, and its model takes {wanted}",
                vision.layers
            );
            return Err(Error::damaged(&vision.files.path().display().to_string(), cause));
        }
        vision.check(&self, &[positions, frames], is_sound)?;
        Ok(Box::new(self))
    }

    fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
        json.object("rope_parameters")?.unwrap_or(json).expect("rope_theta", ROPE_THETA)?;
        let vision = Vision::from_json(files, json, DEFAULTS, json.get_or("spatial_merge_size", 2)?)?;
        Self {
            vision: Vision { deepstack: deepstack_in_json(json)?, ..vision },
            positions: json.get_or::<usize>("num_position_embeddings", 2304)?.isqrt(),
            frames: json.get_or("temporal_patch_size", 2)?,
            pixels: PIXELS,
        }
        .with_processor()
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
        let flags = metadata.get::<&[bool]>("clip.vision.is_deepstack_layers")?.unwrap_or_default();
        let deepstack = (0..flags.len()).filter(|&layer| flags[layer]).collect();
        let size = |key: &str| metadata.get::<usize>(&format!("clip.vision.{key}"));
        let limit = |key: &str, ollamas_key: &str, usual: usize| -> Result<usize> {
            Ok(size(key)?.or(size(ollamas_key)?).filter(|&pixels| pixels > 0).unwrap_or(usual))
        };
        Self {
            vision: Vision {
                deepstack,
                ..Vision::from_mmproj(files, metadata, size("spatial_merge_size")?.unwrap_or(2))?
            },
            positions: super::positions_in_mmproj(files).isqrt(),
            frames: size("temporal_patch_size")?.unwrap_or(2),
            pixels: [
                limit("image_min_pixels", "shortest_edge", PIXELS[0])?,
                limit("image_max_pixels", "longest_edge", PIXELS[1])?,
            ],
        }
        .with_processor()
    }

    /// How many patches high and wide a picture of `size` becomes.
    fn grid(&self, name: &str, size @ [height, width]: [usize; 2]) -> pewter_media::Result<[usize; 2]> {
        if height.max(width) > MAX_ELONGATION * height.min(width) {
            return Err(pewter_media::Error(format!(
                "{name} has {width}x{height} pixels, but this model takes no picture that is over {MAX_ELONGATION} \
                 times as long as it is wide; crop it"
            )));
        }
        let (side, area) = (self.vision.row_side() as f64, (height * width) as f64);
        let (size, [least, most]) = (size.map(|len| len as f64), self.pixels.map(|count| count as f64));
        let nearest = size.map(|len| (len / side).round_ties_even());
        let rows = match nearest[0] * nearest[1] * side * side {
            pixels if pixels > most => size.map(|len| (len / (area / most).sqrt() / side).floor()),
            pixels if pixels < least => size.map(|len| (len * (least / area).sqrt() / side).ceil()),
            _ => nearest,
        };
        Ok(rows.map(|count| (count as usize).max(1) * self.vision.merge))
    }
}

pub(crate) fn deepstack_in_json(json: Fields) -> Result<Vec<usize>> {
    json.list("deepstack_visual_indexes", "a layer")
}

/// An attachment's size is its grid of patches.
impl Tower for Qwen {
    fn placeholder(&self) -> &'static str {
        "<|image_pad|>"
    }

    fn marker(&self) -> &'static str {
        "<|vision_start|><|image_pad|><|vision_end|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.grid(name, picture::size(name, bytes)?)?;
        let grid = size.map(|side| side / self.vision.merge);
        Ok(Layout { spans: vec![Span::Rows { count: grid[0] * grid[1], grid: Some(grid) }], size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        let Self { vision, pixels: [_, most], .. } = self;
        let rows = rows.min(most.div_ceil(vision.row_side().pow(2))).max(1);
        [rows.isqrt(), rows.div_ceil(rows.isqrt())].map(|side| side * vision.merge)
    }

    fn weights(&self) -> Weights<'_> {
        self.vision.files.weights()
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Vec<Tensor>> {
        let vision @ &Vision { width, head_dim, eps, ref files, .. } = &self.vision;
        let places = vision.places(grid);
        let embed = |g: &mut Recorder, pixels: Tensor, chunk: Range<usize>| {
            let x = self.convolve(&mut g.scope("visual.patch_embed.proj"), pixels)?;
            self.add_positions(g, x, grid, &places[chunk])
        };
        let block = PlainBlock {
            vision,
            rope: Some(Rope(g.rope_table(ROPE_THETA, &[head_dim / 2; 2], &places), RopePairs::Halves)),
            norms: ["norm1", "norm2"],
            attention: ["attn.q", "attn.k", "attn.v", "attn.proj"],
            fused: (!files.has("v.blk.0.attn_q.weight")).then_some("attn.qkv"),
            mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
        };
        let merged = width * vision.merged();
        vision.record(g, [1, places.len()], embed, &block, |g, x, which| {
            // An mmproj file numbers the other mergers by their layers. Those normalise a whole row at once.
            let (module, [up, down]) = match which {
                0 => ("merger".into(), ["linear_fc1", "linear_fc2"]),
                _ if files.is_mmproj() => {
                    (format!("deepstack_merger_list.{}", vision.deepstack[which - 1]), ["fc1", "fc2"])
                }
                _ => (format!("deepstack_merger_list.{}", which - 1), ["linear_fc1", "linear_fc2"]),
            };
            let (x, g) = (
                if which == 0 { x } else { g.reshape(x, &[merged])? },
                &mut g.scope(format!("visual.{module}")),
            );
            let normed = g.layer_norm("norm", x, eps)?;
            let rows = g.reshape(normed, &[merged])?;
            g.mlp([(up, merged), (down, files.text_width)], rows, Activation::Gelu)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let picture = Picture::decode(name, bytes)?;
        let grid = self.grid(name, picture.size())?;
        Ok(self.vision.all_patches(picture, grid))
    }
}

impl Qwen {
    fn convolve(&self, g: &mut Recorder, pixels: Tensor) -> Result<Tensor> {
        if !self.vision.files.has("v.patch_embd.weight.1") {
            return self.vision.embed(g, "weight", self.frames, pixels, true);
        }
        // llama.cpp's converter stores a convolution for each of the two frames.
        let first = self.vision.embed(g, "weight", 1, pixels, true)?;
        let second = self.vision.embed(g, "weight.1", 1, pixels, false)?;
        Ok(g.add(first, second)?)
    }

    /// The learned table is stretched over the `grid`, corner to corner, and read between its entries.
    fn add_positions(
        &self,
        g: &mut Recorder,
        mut x: Tensor,
        grid: [usize; 2],
        places: &[[usize; 2]],
    ) -> Result<Tensor> {
        let side = self.positions;
        let table = g.weight_of("visual.pos_embed", &[side * side, self.vision.width])?;
        let neighbour = |place: &[usize; 2], axis: usize, step: usize| {
            let exact = (place[axis] * (side - 1)) as f32 / (grid[axis] - 1).max(1) as f32;
            let near = exact as usize + step;
            (near.min(side - 1), 1.0 - (exact - near as f32).abs())
        };
        for [down, across] in [[0, 0], [0, 1], [1, 0], [1, 1]] {
            let entry = |place| {
                let ((row, a), (column, b)) = (neighbour(place, 0, down), neighbour(place, 1, across));
                (row * side + column, a * b)
            };
            let (ids, shares): (Vec<usize>, Vec<f32>) = places.iter().map(entry).unzip();
            let (shares, entries) = (g.table(&[places.len(), 1], shares), g.look_up(table, ids)?);
            x = g.map(Function::AddProduct, &[x, shares, entries])?;
        }
        Ok(x)
    }
}
