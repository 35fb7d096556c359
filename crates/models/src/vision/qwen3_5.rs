//! Qwen3.5's vision tower. A picture keeps about its own size, and each square of patches becomes a row.

use pewter_formats::gguf::{self, Metadata};
use pewter_formats::{Fields, Weights};
use pewter_graph::{Activation, Builder, Function, Tensor};
use pewter_media::picture::{self, Picture};

use super::{MAX_PIXELS, PatchEmbedding, PlainBlock, Rope, Vision, edge};
use crate::nn::{Linear, Norm};
use crate::tower::{
    Layout, Modality, OllamaForm, Recorder, Settings, Span, Tower, TowerFiles, TowerKind, size_or,
    unsupported,
};
use crate::{Error, Result};

const ROPE_THETA: f32 = 10_000.0;
const MAX_ELONGATION: usize = 200;
/// The published model's range, which an mmproj file seldom records.
const PIXELS: [usize; 2] = [1 << 16, 1 << 24];

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "qwen3vl_merger",
    layers: "visual.blocks.",
    in_layer: &[
        ("norm1.", "ln1."),
        ("norm2.", "ln2."),
        ("attn.qkv.", "attn_qkv."),
        // Ollama's converter stores the three apart.
        ("attn.q.", "attn_q."),
        ("attn.k.", "attn_k."),
        ("attn.v.", "attn_v."),
        ("attn.proj.", "attn_out."),
        ("mlp.linear_fc1.", "ffn_up."),
        ("mlp.linear_fc2.", "ffn_down."),
    ],
    outside_layers: &[
        ("visual.patch_embed.proj.", "v.patch_embd."),
        ("visual.pos_embed.", "v.position_embd."),
        ("visual.merger.norm.", "v.post_ln."),
        ("visual.merger.linear_fc1.", "mm.0."),
        ("visual.merger.linear_fc2.", "mm.2."),
    ],
    ollama: Some(OllamaForm {
        in_layer: &[
            ("norm1.", "ln1."),
            ("norm2.", "ln2."),
            ("mlp.linear_fc1.", "ffn_up."),
            ("mlp.linear_fc2.", "ffn_down."),
        ],
        outside_layers: &[
            ("v.patch_embed.", "v.patch_embd."),
            ("v.pos_embed.", "v.position_embd."),
            ("v.merger.norm.", "v.post_ln."),
            ("v.merger.linear_fc1.", "mm.0."),
            ("v.merger.linear_fc2.", "mm.2."),
        ],
        implied: |tensors| super::implied_by_ollama(tensors, 0.5, 0.5),
    }),
    open: |files| Ok(Box::new(Qwen { config: Config::read(&files)?, files })),
};

#[derive(Debug, Clone, Copy)]
struct Config {
    vision: Vision,
    /// The side of the square table of positions.
    positions: usize,
    /// How many frames a patch spans. A picture is that many copies of itself.
    frames: usize,
    /// The least and the most in a resized picture.
    pixels: [usize; 2],
}

impl Config {
    fn read(files: &TowerFiles) -> Result<Self> {
        let mut config = match files.settings()? {
            Settings::Json { own, .. } => Self::from_json(own)?,
            Settings::Mmproj(metadata) => Self::from_mmproj(files, metadata)?,
        };
        if let Some((file, json)) = super::processor(files, &["Qwen"])? {
            let (processor, [least, most]) = (Fields::new(&file, &json)?, config.pixels);
            config.vision.read_processor(processor, true)?;
            config.pixels = [
                processor.get("min_pixels")?.or(edge(processor, "size", "shortest_edge")?).unwrap_or(least),
                processor.get("max_pixels")?.or(edge(processor, "size", "longest_edge")?).unwrap_or(most),
            ];
        }
        let Self { vision, positions, frames, pixels: [least, most] } = config;
        let is_sound = || vision.head_dim % 4 == 0 && least <= most && most <= MAX_PIXELS;
        vision.check(files, &config, &[positions, frames], is_sound).map(|()| config)
    }

    fn from_json(json: Fields) -> Result<Self> {
        if json.get::<Vec<usize>>("deepstack_visual_indexes")?.is_some_and(|layers| !layers.is_empty()) {
            return Err(deepstack(json.file()));
        }
        let rope = json.object("rope_parameters")?.unwrap_or(json);
        if let Some(theta) = rope.get::<f32>("rope_theta")?.filter(|&theta| theta != ROPE_THETA) {
            return Err(unsupported(json.file(), format!("with a rope_theta of {theta}")));
        }
        super::require_gelu_tanh(json, "hidden_act")?;
        let size = |key: &str, usual: usize| size_or(json, key, usual);
        let (layers, heads) = (size("depth", 27)?, size("num_heads", 16)?);
        let sizes = [layers, size("hidden_size", 1152)?, size("intermediate_size", 4304)?, heads];
        Ok(Self {
            vision: Vision::new(sizes, size("patch_size", 16)?, size("spatial_merge_size", 2)?),
            positions: size("num_position_embeddings", 2304)?.isqrt(),
            frames: size("temporal_patch_size", 2)?,
            pixels: PIXELS,
        })
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Self> {
        let deep = metadata.get::<&[bool]>("clip.vision.is_deepstack_layers")?;
        let listed = metadata.value("clip.vision.deepstack_visual_indexes");
        if deep.is_some_and(|layers| layers.contains(&true))
            || matches!(listed, Some(gguf::Value::Integers(layers)) if !layers.is_empty())
        {
            return Err(deepstack(metadata.file()));
        }
        let size = |key: &str| metadata.get::<usize>(&format!("clip.vision.{key}"));
        let limit = |key: &str, ollamas_key: &str, usual: usize| -> Result<usize> {
            Ok(size(key)?.or(size(ollamas_key)?).filter(|&pixels| pixels > 0).unwrap_or(usual))
        };
        Ok(Self {
            vision: Vision::from_mmproj(files, metadata, size("spatial_merge_size")?.unwrap_or(2))?,
            positions: super::positions_in_mmproj(files).isqrt(),
            frames: size("temporal_patch_size")?.unwrap_or(2),
            pixels: [
                limit("image_min_pixels", "shortest_edge", PIXELS[0])?,
                limit("image_max_pixels", "longest_edge", PIXELS[1])?,
            ],
        })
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

fn deepstack(file: &str) -> Error {
    unsupported(file, "that feeds several of the model's layers (DeepStack)")
}

struct Qwen {
    files: TowerFiles,
    config: Config,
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
        let size = self.config.grid(name, picture::size(name, bytes)?)?;
        let grid = size.map(|side| side / self.config.vision.merge);
        Ok(Layout { spans: vec![Span::Rows { count: grid[0] * grid[1], grid: Some(grid) }], size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        let Config { vision, pixels: [_, most], .. } = self.config;
        let rows = rows.min(most.div_ceil(vision.row_side().pow(2))).max(1);
        [rows.isqrt(), rows.div_ceil(rows.isqrt())].map(|side| side * vision.merge)
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Tensor> {
        let (Config { vision, positions, .. }, weights) = (self.config, self.files.weights().scope("visual"));
        let (Vision { width, eps, .. }, places) = (vision, vision.places(grid));
        let (convolution, second_frame) = self.convolution(g, &weights.scope("patch_embed.proj"))?;
        let table = g.weight(weights.get("pos_embed.weight", &[positions * positions, width])?);
        let mut patches = vision.embed(g, [1, places.len()], |g, pixels, chunk| {
            let mut x = convolution.apply(g, pixels)?;
            if let Some(convolution) = &second_frame {
                let other = convolution.apply(g, pixels)?;
                x = g.add(x, other)?;
            }
            self.add_positions(g, x, table, grid, &places[chunk])
        })?;
        let rope = Rope::new(g, ROPE_THETA, vision.head_dim, &places);
        patches.transform(g, |g, index| self.block(g, &weights.scope("blocks").scope(index), rope))?;

        let (merger, merged) = (weights.scope("merger"), width * vision.merged());
        let norm = Norm::layer(g, &merger.scope("norm"), width, eps)?;
        let up = Linear::load(g, &merger.scope("linear_fc1"), [merged, merged], true)?;
        let down = Linear::load(g, &merger.scope("linear_fc2"), [merged, self.files.text_width], true)?;
        patches.into_rows(g, |g, x| {
            let normed = norm.apply(g, x)?;
            let rows = g.reshape(normed, &[merged])?;
            let hidden = up.apply(g, rows)?;
            let hidden = g.map(Function::Activate(Activation::Gelu), &[hidden])?;
            down.apply(g, hidden)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let picture = Picture::decode(name, bytes)?;
        let grid = self.config.grid(name, picture.size())?;
        Ok(self.config.vision.all_patches(picture, grid))
    }
}

impl Qwen {
    /// llama.cpp's converter stores one for each of the two frames.
    fn convolution(
        &self,
        g: &mut Builder,
        weights: &Weights,
    ) -> Result<(PatchEmbedding, Option<PatchEmbedding>)> {
        let (vision, is_split) = (&self.config.vision, self.files.has("v.patch_embd.weight.1"));
        let second = is_split.then(|| PatchEmbedding::load(g, vision, weights, "weight.1", 1)).transpose()?;
        let frames = if is_split { 1 } else { self.config.frames };
        Ok((
            PatchEmbedding::load(g, vision, weights, "weight", frames)?.with_bias(g, vision, weights)?,
            second,
        ))
    }

    /// The learned `table` is stretched over the `grid`, corner to corner, and read between its entries.
    fn add_positions(
        &self,
        g: &mut Recorder,
        mut x: Tensor,
        table: Tensor,
        grid: [usize; 2],
        places: &[[usize; 2]],
    ) -> Result<Tensor> {
        let side = self.config.positions;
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
            let (shares, entries) = (g.table(&[places.len(), 1], shares), g.look_up(table, ids.into_iter())?);
            x = g.map(Function::AddProduct, &[x, shares, entries])?;
        }
        Ok(x)
    }

    fn block(&self, g: &mut Builder, weights: &Weights, rope: Rope) -> Result<PlainBlock> {
        let (Vision { width, ffn_width, eps, .. }, attention) = (self.config.vision, weights.scope("attn"));
        let mut third = |index: usize, name: &str| -> Result<Linear> {
            let Some(fused) = attention.get_optional("qkv.weight", &[3 * width, width])? else {
                return Linear::load(g, &attention.scope(name), [width, width], true);
            };
            let biases = attention.get("qkv.bias", &[3 * width])?.reshaped(&[3, width])?;
            Ok(Linear {
                weight: g.weight(fused.slice_rows(index * width..(index + 1) * width)?),
                bias: Some(g.weight(biases.slice_rows(index..index + 1)?.reshaped(&[width])?)),
            })
        };
        Ok(PlainBlock {
            rope: Some(rope),
            qkv: [third(0, "q")?, third(1, "k")?, third(2, "v")?],
            attention_norm: Norm::layer(g, &weights.scope("norm1"), width, eps)?,
            out: Linear::load(g, &attention.scope("proj"), [width, width], true)?,
            mlp_norm: Norm::layer(g, &weights.scope("norm2"), width, eps)?,
            up: Linear::load(g, &weights.scope("mlp.linear_fc1"), [width, ffn_width], true)?,
            down: Linear::load(g, &weights.scope("mlp.linear_fc2"), [ffn_width, width], true)?,
        })
    }
}
