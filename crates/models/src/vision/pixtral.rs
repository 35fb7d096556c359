//! Pixtral, the vision tower of Mistral 3. A picture keeps its size up to a limit, and a token ends each line of its rows.

use std::ops::Range;

use pewter_formats::gguf::Metadata;
use pewter_formats::settings::{expect_activation, is_positive};
use pewter_formats::{Fields, Weights};
use pewter_graph::{Activation, RopePairs, Tensor};
use pewter_media::picture::{self, Picture};

use super::{Block, Defaults, MAX_PIXELS, Rope, VALUES, Vision};
use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, Span, Tower, TowerFiles, TowerKind};

const DEFAULTS: Defaults = Defaults { layers: 24, width: 1024, ffn_width: 4096, heads: 16, patch: 16 };
const EPS: f32 = 1e-5;
const ROPE_THETA: f32 = 10_000.0;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "pixtral",
    layers: "vision_tower.transformer.layers",
    in_layer: &[
        ("attention_norm", "ln1"),
        ("ffn_norm", "ln2"),
        ("attention.q_proj", "attn_q"),
        ("attention.k_proj", "attn_k"),
        ("attention.v_proj", "attn_v"),
        ("attention.o_proj", "attn_out"),
        ("feed_forward.gate_proj", "ffn_gate"),
        ("feed_forward.up_proj", "ffn_up"),
        ("feed_forward.down_proj", "ffn_down"),
    ],
    outside_layers: &[
        ("vision_tower.patch_conv", "v.patch_embd"),
        ("vision_tower.ln_pre", "v.pre_ln"),
        ("multi_modal_projector.norm", "mm.input_norm"),
        ("multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger"),
        ("multi_modal_projector.linear_1", "mm.1"),
        ("multi_modal_projector.linear_2", "mm.2"),
        // A copy of one of the language model's embeddings.
        ("image_break", "v.token_embd.img_break"),
    ],
    ollama: None,
    from_json,
    from_mmproj,
};

#[derive(Debug)]
struct Pixtral {
    vision: Vision,
    rope_theta: f32,
    /// In pixels.
    longest_side: usize,
}

fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
    let model = files.checkpoint.config()?;
    model.expect("vision_feature_layer", -1)?;
    expect_activation(model.file(), model.get("projector_hidden_act")?, &["gelu"])?;
    let vision = Vision {
        eps: EPS,
        ..Vision::from_json(files, json, DEFAULTS, model.get_or("spatial_merge_size", 2)?)?
    };
    let rope_theta = json.object("rope_parameters")?.unwrap_or(json).get_or("rope_theta", ROPE_THETA)?;
    with_processor(vision, rope_theta, 1024)
}

fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
    let vision = Vision::from_mmproj(files, metadata, metadata.require("clip.vision.spatial_merge_size")?)?;
    with_processor(vision, ROPE_THETA, metadata.require("clip.vision.image_size")?)
}

fn with_processor(mut vision: Vision, rope_theta: f32, longest_side: usize) -> Result<Box<dyn Tower>> {
    let file = vision.read_processor(&["Pixtral"], true)?;
    let longest_side = file.fields()?.get_in("size", "longest_edge")?.unwrap_or(longest_side);
    let tower = Pixtral { vision, rope_theta, longest_side };
    let is_sound = || {
        is_positive(rope_theta)
            && tower.vision.head_dim.is_multiple_of(4)
            && longest_side.pow(2) <= MAX_PIXELS
    };
    tower.vision.check(&tower, &[longest_side], is_sound)?;
    Ok(Box::new(tower))
}

impl Pixtral {
    /// How many patches high and wide a picture of `size` becomes.
    fn grid(&self, size: [usize; 2]) -> [usize; 2] {
        let excess = (size[0].max(size[1]) as f64 / self.longest_side as f64).max(1.0);
        size.map(|len| {
            ((len as f64 / excess) as usize).max(1).div_ceil(self.vision.row_side()) * self.vision.merge
        })
    }
}

/// An attachment's size is its grid of patches.
impl Tower for Pixtral {
    fn placeholder(&self) -> &'static str {
        "[IMG]"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.grid(picture::size(name, bytes)?);
        let [lines, count] = size.map(|side| side / self.vision.merge);
        let end = |line: usize| Span::Text(if line < lines { "[IMG_BREAK]" } else { "[IMG_END]" }.into());
        Ok(Layout {
            spans: (1..=lines).flat_map(|line| [Span::Rows { count, grid: None }, end(line)]).collect(),
            size,
        })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        self.grid([(rows.isqrt() + 1) * self.vision.row_side(); 2])
    }

    fn weights(&self) -> Weights<'_> {
        self.vision.files.weights()
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Vec<Tensor>> {
        let (vision @ &Vision { width, head_dim, eps, ref files, .. }, places) =
            (&self.vision, self.vision.places(grid));
        let embed = |g: &mut Recorder, pixels: Tensor, _: Range<usize>| {
            let x = vision.embed(&mut g.scope("vision_tower.patch_conv"), "weight", 1, pixels, false)?;
            g.normalize("vision_tower.ln_pre", x, eps)
        };
        // Rows and columns take the usual rates in turn.
        let rate = |pair: usize| f64::from(self.rope_theta).powf(-2.0 * pair as f64 / head_dim as f64);
        let rates = [0, 1].map(|first| Vec::from_iter((first..head_dim / 2).step_by(2).map(rate)));
        let pairs = if files.is_mmproj() { RopePairs::Adjacent } else { RopePairs::Halves };
        let block = PixtralBlock { vision, rope: Rope(g.rope_table_at(&rates, &places), pairs) };
        vision.record(g, [1, places.len()], embed, &block, |g, x, _| {
            let g = &mut g.scope("multi_modal_projector");
            let normed = g.normalize("norm", x, eps)?;
            let by_channel = g.transpose(normed, 1, 2)?;
            let rows = g.reshape(by_channel, &[width * vision.merged()])?;
            let rows = g.project("patch_merger.merging_layer", rows, width, false)?;
            let bias = g.weights.contains("linear_1.bias");
            let hidden = g.project("linear_1", rows, files.text_width, bias)?;
            let hidden = g.activate(hidden, Activation::Gelu)?;
            g.project("linear_2", hidden, files.text_width, bias)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let picture = Picture::decode(name, bytes)?;
        let grid = self.grid(picture.size());
        Ok(self.vision.all_patches(picture, grid))
    }
}

struct PixtralBlock<'a> {
    vision: &'a Vision,
    rope: Rope,
}

impl Block for PixtralBlock<'_> {
    fn attention_norm(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        g.normalize("attention_norm", x, self.vision.eps)
    }

    fn project(&self, g: &mut Recorder, which: usize, x: Tensor, patches: Range<usize>) -> Result<Tensor> {
        let name = ["attention.q_proj", "attention.k_proj", "attention.v_proj"][which];
        let x = g.project(name, x, self.vision.width, false)?;
        if which == VALUES { Ok(x) } else { self.rope.rotate(g, x, patches, 1) }
    }

    fn finish(&self, g: &mut Recorder, x: Tensor, attended: Tensor) -> Result<Tensor> {
        let &Vision { width, ffn_width, eps, activation, .. } = self.vision;
        let update = g.project("attention.o_proj", attended, width, false)?;
        let x = g.add(x, update)?;
        let (normed, g) = (g.normalize("ffn_norm", x, eps)?, &mut g.scope("feed_forward"));
        let (gate, up) = (
            g.project("gate_proj", normed, ffn_width, false)?,
            g.project("up_proj", normed, ffn_width, false)?,
        );
        let hidden = g.gated(gate, up, activation)?;
        let update = g.project("down_proj", hidden, width, false)?;
        Ok(g.add(x, update)?)
    }
}
