//! Gemma 4's vision tower. A picture is resized to fill a fixed number of rows, each the mean of a square of
//! patches.

use std::ops::Range;

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Activation, Builder, Function, Tensor};
use pewter_media::picture::{self, Picture};

use super::{Block, MAX_PIXELS, PatchEmbedding, Rope, VALUES, Vision};
use crate::Result;
use crate::nn::{ClippedLinear, Linear, Norm};
use crate::tower::{
    Layout, Modality, OllamaForm, Recorder, Settings, Span, Tower, TowerFiles, TowerKind, is_positive,
    size_or, unsupported,
};

/// The published model's settings, which an mmproj file does not record.
const MAX_ROWS: usize = 280;
const ROPE_THETA: f32 = 100.0;

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Vision,
    projector: "gemma4v",
    layers: "vision_tower.encoder.layers.",
    in_layer: &[
        ("input_layernorm.", "ln1."),
        ("post_attention_layernorm.", "attn_post_norm."),
        ("pre_feedforward_layernorm.", "ln2."),
        ("post_feedforward_layernorm.", "ffn_post_norm."),
        ("self_attn.q_proj.", "attn_q."),
        ("self_attn.k_proj.", "attn_k."),
        ("self_attn.v_proj.", "attn_v."),
        ("self_attn.o_proj.", "attn_out."),
        ("self_attn.q_norm.", "attn_q_norm."),
        ("self_attn.k_norm.", "attn_k_norm."),
        ("mlp.gate_proj.", "ffn_gate."),
        ("mlp.up_proj.", "ffn_up."),
        ("mlp.down_proj.", "ffn_down."),
    ],
    outside_layers: &[
        ("vision_tower.patch_embedder.input_proj.", "v.patch_embd."),
        ("vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"),
        ("vision_tower.std_bias", "v.std_bias"),
        ("vision_tower.std_scale", "v.std_scale"),
        ("embed_vision.embedding_projection.", "mm.input_projection."),
    ],
    ollama: Some(OllamaForm {
        in_layer: &[],
        outside_layers: &[],
        implied: |tensors| super::implied_by_ollama(tensors, 0.0, 1.0),
    }),
    open: |files| Ok(Box::new(Gemma { config: Config::read(&files)?, files })),
};

#[derive(Debug, Clone, Copy)]
struct Config {
    vision: Vision,
    /// The length of the table of positions along each axis.
    positions: usize,
    rope_theta: f32,
    clips: bool,
    standardizes: bool,
    max_rows: usize,
}

impl Config {
    fn read(files: &TowerFiles) -> Result<Self> {
        let mut config = match files.settings()? {
            Settings::Json { own, .. } => Self::from_json(own)?,
            Settings::Mmproj(metadata) => Self::from_mmproj(files, metadata)?,
        };
        if let Some((file, json)) = super::processor(files, &["Gemma4"])? {
            let processor = Fields::new(&file, &json)?;
            config.vision.read_processor(processor, false)?;
            config.max_rows = size_or(processor, "max_soft_tokens", MAX_ROWS)?;
        }
        // The network takes levels from -1 to 1, where its processor gives them from 0 to 1.
        config.vision.levels = config.vision.levels.map(|[by, plus]| [2.0 * by, 2.0 * plus - 1.0]);
        let Self { vision, positions, rope_theta, max_rows, .. } = config;
        let is_sound = || {
            is_positive(rope_theta)
                && vision.head_dim % 4 == 0
                && max_rows * vision.row_side().pow(2) <= MAX_PIXELS
        };
        vision.check(files, &config, &[positions, max_rows], is_sound).map(|()| config)
    }

    fn from_json(json: Fields) -> Result<Self> {
        let size = |key: &str, usual: usize| size_or(json, key, usual);
        let (layers, heads) = (size("num_hidden_layers", 16)?, size("num_attention_heads", 12)?);
        if size("num_key_value_heads", 12)? != heads {
            return Err(unsupported(json.file(), "whose heads share their keys"));
        }
        if json.get("attention_bias")? == Some(true) {
            return Err(unsupported(json.file(), "with attention_bias"));
        }
        super::require_gelu_tanh(json, "hidden_activation")?;
        let sizes = [layers, size("hidden_size", 768)?, size("intermediate_size", 3072)?, heads];
        let vision = Vision::new(sizes, size("patch_size", 16)?, size("pooling_kernel_size", 3)?);
        let eps = json.get("rms_norm_eps")?.unwrap_or(vision.eps);
        Ok(Self {
            vision: Vision { head_dim: size("head_dim", 64)?, eps, ..vision },
            positions: size("position_embedding_size", 10_240)?,
            rope_theta: json
                .object("rope_parameters")?
                .unwrap_or(json)
                .get("rope_theta")?
                .unwrap_or(ROPE_THETA),
            clips: json.get("use_clipped_linears")?.unwrap_or(false),
            standardizes: json.get("standardize")?.unwrap_or(false),
            max_rows: MAX_ROWS,
        })
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Self> {
        let merge = metadata.get("clip.vision.projector.scale_factor")?.unwrap_or(3);
        Ok(Self {
            vision: Vision::from_mmproj(files, metadata, merge)?,
            positions: super::positions_in_mmproj(files),
            rope_theta: ROPE_THETA,
            clips: files.has("v.blk.0.attn_q.input_min"),
            standardizes: files.has("v.std_bias"),
            max_rows: MAX_ROWS,
        })
    }

    /// How many patches high and wide a picture of `size` becomes.
    fn grid(&self, name: &str, size @ [height, width]: [usize; 2]) -> pewter_media::Result<[usize; 2]> {
        let side = self.vision.row_side();
        let factor = ((self.max_rows * side.pow(2)) as f64 / (height * width) as f64).sqrt();
        let rows = match size.map(|len| (factor * len as f64 / side as f64) as usize) {
            [0, _] => [1, (width / height).clamp(1, self.max_rows)],
            [_, 0] => [(height / width).clamp(1, self.max_rows), 1],
            rows => rows,
        };
        if rows[0].max(rows[1]) * self.vision.merge > self.positions {
            return Err(pewter_media::Error(format!(
                "{name} has {width}x{height} pixels, which is too long and narrow for this model; crop it"
            )));
        }
        Ok(rows.map(|count| count * self.vision.merge))
    }
}

struct Gemma {
    files: TowerFiles,
    config: Config,
}

/// An attachment's size is its grid of patches.
impl Tower for Gemma {
    fn placeholder(&self) -> &'static str {
        "<|image|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let size = self.config.grid(name, picture::size(name, bytes)?)?;
        let rows = Span::Rows { count: size[0] * size[1] / self.config.vision.merged(), grid: None };
        Ok(Layout { spans: vec![Span::Text("<|image>".into()), rows, Span::Text("<image|>".into())], size })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        [1, rows.clamp(1, self.config.max_rows)].map(|side| side * self.config.vision.merge)
    }

    fn record(&self, g: &mut Recorder, grid: [usize; 2]) -> Result<Tensor> {
        let (Config { vision, positions, max_rows, .. }, root) = (self.config, self.files.weights());
        let (Vision { width, eps, .. }, weights) = (vision, root.scope("vision_tower"));
        // Here a patch's column comes before its row.
        let places = Vec::from_iter(vision.places(grid).into_iter().map(|[row, column]| [column, row]));
        let embedder = weights.scope("patch_embedder");
        let projection = PatchEmbedding::load(g, &vision, &embedder.scope("input_proj"), "weight", 1)?;
        // The table has a half for each axis, and no picture reaches far into them.
        let table = embedder.get("position_embedding_table", &[2, positions, width])?;
        let reach = positions.min(max_rows * vision.merge);
        let mut half = |first: usize| table.slice_rows(first..first + reach).map(|half| g.weight(half));
        let halves = [half(0)?, half(positions)?];
        let mut patches = vision.embed(g, [1, places.len()], |g, pixels, chunk| {
            let mut x = projection.apply(g, pixels)?;
            for (axis, half) in halves.into_iter().enumerate() {
                let entries = g.look_up(half, places[chunk.clone()].iter().map(|place| place[axis]))?;
                x = g.add(x, entries)?;
            }
            Ok(x)
        })?;
        let rope = Rope::new(g, self.config.rope_theta, vision.head_dim, &places);
        patches
            .transform(g, |g, index| self.block(g, &weights.scope("encoder.layers").scope(index), rope))?;

        let merged = vision.merged();
        let pooling = g.table(&[1, merged], vec![(width as f32).sqrt() / merged as f32; merged]);
        let mut vector = |name: &str| weights.get(name, &[width]).map(|vector| g.weight(vector));
        let standard =
            if self.config.standardizes { Some((vector("std_bias")?, vector("std_scale")?)) } else { None };
        let out = root.scope("embed_vision.embedding_projection");
        let out = Linear::load(g, &out, [width, self.files.text_width], false)?;
        patches.into_rows(g, |g, x| {
            let pooled = g.matmul(pooling, x, 1.0, None)?;
            let mut rows = g.reshape(pooled, &[width])?;
            if let Some((bias, scale)) = standard {
                let centred = g.map(Function::AddScaled(-1.0), &[rows, bias])?;
                rows = g.map(Function::Mul, &[centred, scale])?;
            }
            let normed = Norm::unscaled(eps).apply(g, rows)?;
            out.apply(g, normed)
        })
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        let picture = Picture::decode(name, bytes)?;
        let grid = self.config.grid(name, picture.size())?;
        Ok(self.config.vision.all_patches(picture, grid))
    }
}

impl Gemma {
    fn block(&self, g: &mut Builder, weights: &Weights, rope: Rope) -> Result<GemmaBlock> {
        let Vision { width, ffn_width, heads, head_dim, eps, .. } = self.config.vision;
        let norm = |g: &mut Builder, name: &str, len: usize| Norm::rms(g, &weights.scope(name), len, eps);
        let linear = |g: &mut Builder, name: &str, shape: [usize; 2]| {
            ClippedLinear::load(g, &weights.scope(name), shape, self.config.clips)
        };
        let inner = heads * head_dim;
        Ok(GemmaBlock {
            head_shape: [heads, head_dim],
            rope,
            before_attention: norm(g, "input_layernorm", width)?,
            qkv: [
                (linear(g, "self_attn.q_proj", [width, inner])?, norm(g, "self_attn.q_norm", head_dim)?),
                (linear(g, "self_attn.k_proj", [width, inner])?, norm(g, "self_attn.k_norm", head_dim)?),
                (linear(g, "self_attn.v_proj", [width, inner])?, Norm::unscaled(eps)),
            ],
            out: linear(g, "self_attn.o_proj", [inner, width])?,
            after_attention: norm(g, "post_attention_layernorm", width)?,
            before_mlp: norm(g, "pre_feedforward_layernorm", width)?,
            gate: linear(g, "mlp.gate_proj", [width, ffn_width])?,
            up: linear(g, "mlp.up_proj", [width, ffn_width])?,
            down: linear(g, "mlp.down_proj", [ffn_width, width])?,
            after_mlp: norm(g, "post_feedforward_layernorm", width)?,
        })
    }
}

struct GemmaBlock {
    head_shape: [usize; 2],
    rope: Rope,
    before_attention: Norm,
    /// Each with the norm of its heads.
    qkv: [(ClippedLinear, Norm); 3],
    out: ClippedLinear,
    after_attention: Norm,
    before_mlp: Norm,
    gate: ClippedLinear,
    up: ClippedLinear,
    down: ClippedLinear,
    after_mlp: Norm,
}

impl Block for GemmaBlock {
    const SCALE: Option<f32> = Some(1.0);

    fn attention_norm(&self) -> Norm {
        self.before_attention
    }

    fn project(
        &self,
        g: &mut Builder,
        which: usize,
        normed: Tensor,
        patches: Range<usize>,
    ) -> Result<Tensor> {
        let (linear, norm) = self.qkv[which];
        let x = linear.apply(g, normed)?;
        let heads = g.reshape(x, &self.head_shape)?;
        let heads = norm.apply(g, heads)?;
        // The first half of a head turns with the column, and the second with the row.
        if which == VALUES { Ok(heads) } else { self.rope.apply(g, heads, patches, 2) }
    }

    fn finish(&self, g: &mut Builder, x: Tensor, attended: Tensor) -> Result<Tensor> {
        let update = self.out.apply(g, attended)?;
        let update = self.after_attention.apply(g, update)?;
        let x = g.add(x, update)?;
        let normed = self.before_mlp.apply(g, x)?;
        let (gate, up) = (self.gate.apply(g, normed)?, self.up.apply(g, normed)?);
        let hidden = g.gated(gate, up, Activation::GeluTanh)?;
        let update = self.down.apply(g, hidden)?;
        let update = self.after_mlp.apply(g, update)?;
        Ok(g.add(x, update)?)
    }
}
