//! Gemma 4's vision tower. A picture is resized to fill a fixed number of rows, each the mean of a square of
//! patches.

use std::ops::Range;

use pewter_formats::gguf::Metadata;
use pewter_formats::settings::is_positive;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Function, Norm, RopePairs, Tensor};
use pewter_media::picture::{self, Picture};

use super::{Block, Defaults, MAX_PIXELS, Rope, VALUES, Vision};
use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, OllamaForm, Span, Tower, TowerFiles, TowerKind, unsupported};

const DEFAULTS: Defaults = Defaults { layers: 16, width: 768, ffn_width: 3072, heads: 12, patch: 16 };
/// The published model's settings, which an mmproj file does not record.
pub(super) const MAX_ROWS: usize = 280;
const ROPE_THETA: f32 = 100.0;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "gemma4v",
    layers: "vision_tower.encoder.layers",
    in_layer: &[
        ("input_layernorm", "ln1"),
        ("post_attention_layernorm", "attn_post_norm"),
        ("pre_feedforward_layernorm", "ln2"),
        ("post_feedforward_layernorm", "ffn_post_norm"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.o_proj", "attn_out"),
        ("self_attn.q_norm", "attn_q_norm"),
        ("self_attn.k_norm", "attn_k_norm"),
        ("mlp.gate_proj", "ffn_gate"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
    ],
    outside_layers: &[
        ("vision_tower.patch_embedder.input_proj", "v.patch_embd"),
        ("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
        ("vision_tower.std_bias", "v.std_bias"),
        ("vision_tower.std_scale", "v.std_scale"),
        ("embed_vision.embedding_projection", "mm.input_projection"),
    ],
    ollama: Some(OllamaForm {
        in_layer: &[],
        outside_layers: &[],
        implied: |tensors| super::implied_by_ollama(tensors, 0.0, 1.0),
    }),
    from_json: Gemma::from_json,
    from_mmproj: Gemma::from_mmproj,
};

#[derive(Debug)]
struct Gemma {
    vision: Vision,
    /// The length of the table of positions along each axis.
    positions: usize,
    rope_theta: f32,
    clips: bool,
    standardizes: bool,
    max_rows: usize,
}

impl Gemma {
    /// Adds the processor's settings, and checks them all.
    fn with_processor(mut self) -> Result<Box<dyn Tower>> {
        let processor = self.vision.read_processor(&["Gemma4"], false)?;
        self.max_rows = processor.fields()?.get_or("max_soft_tokens", MAX_ROWS)?;
        // The network takes levels from -1 to 1, where its processor gives them from 0 to 1.
        self.vision.levels = self.vision.levels.map(|[by, plus]| [2.0 * by, 2.0 * plus - 1.0]);
        let Self { ref vision, positions, rope_theta, max_rows, .. } = self;
        vision.check(&self, &[positions, max_rows], || {
            is_positive(rope_theta)
                && vision.head_dim % 4 == 0
                && max_rows * vision.row_side().pow(2) <= MAX_PIXELS
        })?;
        Ok(Box::new(self))
    }

    fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
        let vision = Vision::from_json(files, json, DEFAULTS, json.get_or("pooling_kernel_size", 3)?)?;
        if json.get_or("num_key_value_heads", DEFAULTS.heads)? != vision.heads {
            return Err(unsupported(json.file(), "whose heads share their keys"));
        }
        json.expect("attention_bias", false)?;
        let eps = json.get_or("rms_norm_eps", vision.eps)?;
        Self {
            vision: Vision { head_dim: json.get_or("head_dim", 64)?, eps, ..vision },
            positions: json.get_or("position_embedding_size", 10_240)?,
            rope_theta: json.object("rope_parameters")?.unwrap_or(json).get_or("rope_theta", ROPE_THETA)?,
            clips: json.flag("use_clipped_linears")?,
            standardizes: json.flag("standardize")?,
            max_rows: MAX_ROWS,
        }
        .with_processor()
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
        let merge = metadata.get("clip.vision.projector.scale_factor")?.unwrap_or(3);
        Self {
            vision: Vision::from_mmproj(files, metadata, merge)?,
            positions: super::positions_in_mmproj(files),
            rope_theta: ROPE_THETA,
            clips: files.has("v.blk.0.attn_q.input_min"),
            standardizes: files.has("v.std_bias"),
            max_rows: MAX_ROWS,
        }
        .with_processor()
    }

    /// How many patches high and wide a picture of `size` becomes.
    fn grid(&self, name: &str, size: [usize; 2]) -> pewter_media::Result<[usize; 2]> {
        let Vision { merge, .. } = self.vision;
        Ok(rows_of(name, size, self.vision.row_side(), [self.max_rows, self.positions / merge])?
            .map(|count| count * merge))
    }
}

/// How many rows high and wide a picture of `size` becomes, if each is a square of `side` pixels. There may be so many in
/// all, and so many along an edge.
pub(super) fn rows_of(
    name: &str,
    size @ [height, width]: [usize; 2],
    side: usize,
    [most, longest]: [usize; 2],
) -> pewter_media::Result<[usize; 2]> {
    let factor = ((most * side.pow(2)) as f64 / (height * width) as f64).sqrt();
    let rows = match size.map(|len| (factor * len as f64 / side as f64) as usize) {
        [0, _] => [1, (width / height).clamp(1, most)],
        [_, 0] => [(height / width).clamp(1, most), 1],
        rows => rows,
    };
    if rows[0].max(rows[1]) > longest {
        return Err(pewter_media::Error(format!(
            "{name} has {width}x{height} pixels, which is too long and narrow for this model; crop it"
        )));
    }
    Ok(rows)
}

/// What takes the place of a picture of so many rows.
pub(super) fn spans(count: usize) -> Vec<Span> {
    vec![Span::Text("<|image>".into()), Span::Rows { count, grid: None }, Span::Text("<image|>".into())]
}

/// An attachment's size is its grid of patches.
impl Tower for Gemma {
    fn placeholder(&self) -> &'static str {
        "<|image|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.grid(name, picture::size(name, bytes)?)?;
        Ok(Layout { spans: spans(size[0] * size[1] / self.vision.merged()), size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        [1, rows.clamp(1, self.max_rows)].map(|side| side * self.vision.merge)
    }

    fn weights(&self) -> Weights<'_> {
        self.vision.files.weights()
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Vec<Tensor>> {
        let (vision @ &Vision { width, head_dim, eps, .. }, positions) = (&self.vision, self.positions);
        // Here a patch's column comes before its row.
        let places = Vec::from_iter(vision.places(grid).into_iter().map(|[row, column]| [column, row]));
        // The table has a half for each axis, and no picture reaches far into them.
        let table =
            g.weights.get("vision_tower.patch_embedder.position_embedding_table", &[2, positions, width])?;
        let reach = positions.min(self.max_rows * vision.merge);
        let embed = |g: &mut Recorder, pixels: Tensor, chunk: Range<usize>| {
            let g = &mut g.scope("vision_tower.patch_embedder.input_proj");
            let mut x = vision.embed(g, "weight", 1, pixels, false)?;
            for (axis, first) in [0, positions].into_iter().enumerate() {
                let half = g.weight(table.slice_rows(first..first + reach)?);
                let entries = g.look_up(half, places[chunk.clone()].iter().map(|place| place[axis]))?;
                x = g.add(x, entries)?;
            }
            Ok(x)
        };
        let rope = Rope(g.rope_table(self.rope_theta, &[head_dim / 2; 2], &places), RopePairs::Halves);
        vision.record(g, [1, places.len()], embed, &GemmaBlock { tower: self, rope }, |g, x, _| {
            let mut rows = vision.pooled(g, x, (width as f32).sqrt())?;
            if self.standardizes {
                let bias = g.tensor("vision_tower.std_bias", &[width])?;
                let scale = g.tensor("vision_tower.std_scale", &[width])?;
                let centred = g.map(Function::AddScaled(-1.0), &[rows, bias])?;
                rows = g.map(Function::Mul, &[centred, scale])?;
            }
            let normed = g.norm(rows, Norm::rms(None, eps))?;
            g.project("embed_vision.embedding_projection", normed, vision.files.text_width, false)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let picture = Picture::decode(name, bytes)?;
        let grid = self.grid(name, picture.size())?;
        Ok(self.vision.all_patches(picture, grid))
    }
}

struct GemmaBlock<'a> {
    tower: &'a Gemma,
    rope: Rope,
}

impl Block for GemmaBlock<'_> {
    const SCALE: Option<f32> = Some(1.0);

    fn attention_norm(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        g.normalize("input_layernorm", x, self.tower.vision.eps)
    }

    fn project(&self, g: &mut Recorder, which: usize, x: Tensor, patches: Range<usize>) -> Result<Tensor> {
        let Gemma { vision: Vision { heads, head_dim, eps, .. }, clips, .. } = *self.tower;
        let name = ["self_attn.q", "self_attn.k", "self_attn.v"][which];
        let x = clipped_linear(g, &format!("{name}_proj"), x, heads * head_dim, clips)?;
        let x = g.reshape(x, &[heads, head_dim])?;
        if which == VALUES {
            return Ok(g.norm(x, Norm::rms(None, eps))?);
        }
        let x = g.normalize(&format!("{name}_norm"), x, eps)?;
        // The first half of a head turns with the column, and the second with the row.
        self.rope.rotate(g, x, patches, 2)
    }

    fn finish(&self, g: &mut Recorder, x: Tensor, attended: Tensor) -> Result<Tensor> {
        let Gemma { vision: Vision { width, ffn_width, eps, .. }, clips, .. } = *self.tower;
        let update = clipped_linear(g, "self_attn.o_proj", attended, width, clips)?;
        let update = g.normalize("post_attention_layernorm", update, eps)?;
        let x = g.add(x, update)?;
        let normed = g.normalize("pre_feedforward_layernorm", x, eps)?;
        let gate = clipped_linear(g, "mlp.gate_proj", normed, ffn_width, clips)?;
        let up = clipped_linear(g, "mlp.up_proj", normed, ffn_width, clips)?;
        let hidden = g.gated(gate, up, self.tower.vision.activation)?;
        let update = clipped_linear(g, "mlp.down_proj", hidden, width, clips)?;
        let update = g.normalize("post_feedforward_layernorm", update, eps)?;
        Ok(g.add(x, update)?)
    }
}

/// A linear module of Gemma's towers, which has no bias. If it `clips`, it has bounds for its input and its result.
pub fn clipped_linear(g: &mut Recorder, name: &str, x: Tensor, width: usize, clips: bool) -> Result<Tensor> {
    let g = &mut g.scope(name);
    let clip = |g: &mut Recorder, x: Tensor, [least, most]: [&str; 2]| -> Result<Tensor> {
        if !clips {
            return Ok(x);
        }
        let (least, most) = (g.tensor(least, &[1])?, g.tensor(most, &[1])?);
        Ok(g.map(Function::Clamp, &[x, least, most])?)
    };
    let x = clip(g, x, ["input_min", "input_max"])?;
    let y = g.project("linear", x, width, false)?;
    clip(g, y, ["output_min", "output_max"])
}
