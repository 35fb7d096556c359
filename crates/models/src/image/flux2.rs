//! Flux.2 klein. Text, picture and references are rows of one sequence. A double block has weights for the text
//! and others for the rest; a single block has one set, and runs attention and feed-forward side by side. All
//! blocks of a kind share one modulation.

use std::ops::Range;
use std::sync::Arc;

use pewter_formats::Fields;
use pewter_formats::component::Component;
use pewter_formats::settings::{MAX_LAYERS, MAX_SIZE, check_above, check_size};
use pewter_graph::{Activation, Function, Tensor, Weight};

use super::denoiser::{Heads, sinusoids};
use super::{
    Content, Denoiser, DynamicShift, Family, Inpainting, Kind, MAX_TOKENS, Name, Release, Schedule, Sizes,
    StepInputs, Variant,
};
use crate::nn::names::{NameTable, translated_in};
use crate::nn::{Recorder, try_array};
use crate::{Error, Result};

pub const FAMILY: Family = Family {
    name: "flux2-klein",
    title: "Flux.2 klein",
    class: "Flux2Transformer2DModel",
    pipelines: &["Flux2KleinPipeline", "Flux2KleinInpaintPipeline"],
    signs: &["single_stream_modulation.lin.weight", "single_stream_modulation.linear.weight"],
    lookalikes: &[
        (DEV, &["single_stream_modulation.lin.weight", "guidance_in.in_layer.weight"]),
        (DEV, &["time_guidance_embed.guidance_embedder.linear_1.weight"]),
    ],
    from_json: Flux2::from_json,
    from_shapes: Flux2::from_shapes,
    in_diffusers: |name| translated_in(MODULES, &LISTS, name),
    rearrange,
    base: Release {
        title: "Flux.2 klein base",
        names: &["flux2kleinbase", "flux2kleinbase4b", "flux2kleinbase9b"],
        steps: 50,
        schedule: SCHEDULE,
    },
    distilled: Release {
        title: "Flux.2 klein",
        names: &["flux2klein", "flux2klein4b", "flux2klein9b", "flux2klein9bkv"],
        steps: 4,
        schedule: SCHEDULE,
    },
    variant_of_folder,
    hidden_states: |_| vec![9, 18, 27],
    reads_padding: true,
    thinks: false,
    vae_of: "Flux.2",
    packs_latents: true,
    log_shift: Some(log_shift),
    neutral_guidance: 1.0,
    refuses_references: |name| name.has("kv").then_some(KV_REFUSAL),
    inpainting: Inpainting { strength: 0.8, refers_to_picture: true, mask_offsets: &[7, 8] },
};

const DEV: &str = "Flux.2 dev";
const SCHEDULE: Schedule = Schedule { shift: 3.0, dynamic: Some(DynamicShift::USUAL) };
/// Its reference pictures attend only to themselves.
const KV_REFUSAL: &str = "Flux.2 klein KV reads reference pictures in a way of its own, which is not supported; edit and \
                          inpaint with another klein";
/// How far apart reference pictures lie on RoPE's first axis.
const REFERENCE_SPACING: usize = 10;

const MODULES: NameTable = &[
    ("img_in", "x_embedder"),
    ("txt_in", "context_embedder"),
    ("time_in.in_layer", "time_guidance_embed.timestep_embedder.linear_1"),
    ("time_in.out_layer", "time_guidance_embed.timestep_embedder.linear_2"),
    ("double_stream_modulation_img.lin", "double_stream_modulation_img.linear"),
    ("double_stream_modulation_txt.lin", "double_stream_modulation_txt.linear"),
    ("single_stream_modulation.lin", "single_stream_modulation.linear"),
    ("final_layer.linear", "proj_out"),
];

const IN_DOUBLE_BLOCK: NameTable = &[
    ("img_attn.qkv", "attn.qkv"),
    ("img_attn.norm.query_norm", "attn.norm_q"),
    ("img_attn.norm.key_norm", "attn.norm_k"),
    ("img_attn.proj", "attn.to_out.0"),
    ("img_mlp.0", "ff.linear_in"),
    ("img_mlp.2", "ff.linear_out"),
    ("txt_attn.qkv", "attn.added_qkv"),
    ("txt_attn.norm.query_norm", "attn.norm_added_q"),
    ("txt_attn.norm.key_norm", "attn.norm_added_k"),
    ("txt_attn.proj", "attn.to_add_out"),
    ("txt_mlp.0", "ff_context.linear_in"),
    ("txt_mlp.2", "ff_context.linear_out"),
];

const IN_SINGLE_BLOCK: NameTable = &[
    ("linear1", "attn.to_qkv_mlp_proj"),
    ("linear2", "attn.to_out"),
    ("norm.query_norm", "attn.norm_q"),
    ("norm.key_norm", "attn.norm_k"),
];

const LISTS: [(&str, &str, NameTable); 2] = [
    ("double_blocks", "transformer_blocks", IN_DOUBLE_BLOCK),
    ("single_blocks", "single_transformer_blocks", IN_SINGLE_BLOCK),
];

fn rearrange(files: &mut Component) -> Result<()> {
    let [text, picture] = STREAMS;
    files.unfuse("added_qkv", &text.projections)?;
    files.unfuse("qkv", &picture.projections)?;
    // The makers' last modulation gives the shift and then the scale, and that of diffusers the scale first.
    if let [shift, scale] = &files.take_in_parts("final_layer.adaLN_modulation.1.weight", 2)?[..] {
        let mut bytes = vec![0; 2 * shift.byte_len()];
        let (first, second) = bytes.split_at_mut(shift.byte_len());
        scale.read_rows(0, first)?;
        shift.read_rows(0, second)?;
        let dims = [2 * shift.rows(), shift.columns()];
        let swapped = Weight::new(shift.name(), shift.dtype(), &dims, Arc::new(bytes), 0)?;
        files.tensors.put("norm_out.linear.weight", &swapped)?;
    }
    Ok(())
}

/// The base model's index leaves `is_distilled` out.
fn variant_of_folder(is_distilled: Option<bool>, _: &Schedule, name: &Name) -> Option<Variant> {
    match is_distilled {
        Some(true) => Some(Variant::Distilled),
        Some(false) => Some(Variant::Base),
        None => name.published(&FAMILY).or(Some(Variant::Base)),
    }
}

/// Black Forest Labs' fit: a line in the tokens for 10 steps, and another for 200.
fn log_shift(steps: usize, tokens: f64) -> f64 {
    let (at_10, at_200) = (8.738_095_24e-5 * tokens + 1.898_333_33, 1.6927e-4 * tokens + 0.456_666_66);
    if tokens > 4300.0 { at_200 } else { at_200 + (at_200 - at_10) * (steps as f64 - 200.0) / 190.0 }
}

/// The denoiser's settings. Defaults are those of diffusers.
#[derive(Debug, Clone, PartialEq)]
pub struct Flux2 {
    /// A token has four times the VAE's channels.
    pub channels: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub ffn_width: usize,
    pub double_blocks: usize,
    pub single_blocks: usize,
    /// Three of the text encoder's hidden states, side by side.
    pub text_width: usize,
    /// The number of sinusoids that stand for the time.
    pub time_width: usize,
    /// The elements of a head that each of the four coordinates rotates.
    pub axes: Vec<usize>,
    pub theta: f32,
    pub eps: f32,
}

impl Flux2 {
    const THETA: f32 = 2000.0;
    const EPS: f32 = 1e-6;

    fn from_json(config: Fields) -> Result<Box<dyn Denoiser>> {
        let channels: usize = config.get_or("in_channels", 128)?;
        config.expect("patch_size", 1)?;
        config.expect("out_channels", channels)?;
        if config.get("guidance_embeds")? != Some(false) {
            return Err(Content::OtherGenerator(DEV).refusal(config.file(), Kind::Generator));
        }
        let heads: usize = config.get_or("num_attention_heads", 48)?;
        let head_dim = config.get_or("attention_head_dim", 128)?;
        let ratio: f64 = config.get_or("mlp_ratio", 3.0)?;
        Self {
            channels,
            heads,
            head_dim,
            ffn_width: (heads.saturating_mul(head_dim) as f64 * ratio) as usize,
            double_blocks: config.get_or("num_layers", 8)?,
            single_blocks: config.get_or("num_single_layers", 48)?,
            text_width: config.get_or("joint_attention_dim", 15360)?,
            time_width: config.get_or("timestep_guidance_channels", 256)?,
            axes: config.get_or("axes_dims_rope", vec![32; 4])?,
            theta: config.get_or("rope_theta", Self::THETA)?,
            eps: config.get_or("eps", Self::EPS)?,
        }
        .validated(config.file())
    }

    fn from_shapes(shapes: &Component) -> Result<Box<dyn Denoiser>> {
        let head_dim = shapes.size("transformer_blocks.0.attn.norm_q.weight", 0)?;
        Self {
            channels: shapes.size("x_embedder.weight", 1)?,
            heads: shapes.parts("x_embedder.weight", 0, head_dim)?,
            head_dim,
            ffn_width: shapes.size("transformer_blocks.0.ff.linear_out.weight", 1)?,
            double_blocks: shapes.count("transformer_blocks")?,
            single_blocks: shapes.count("single_transformer_blocks")?,
            text_width: shapes.size("context_embedder.weight", 1)?,
            time_width: shapes.size("time_guidance_embed.timestep_embedder.linear_1.weight", 1)?,
            axes: vec![head_dim / 4; 4],
            theta: Self::THETA,
            eps: Self::EPS,
        }
        .validated(&shapes.name())
    }

    fn validated(self, file: &str) -> Result<Box<dyn Denoiser>> {
        check_size(file, "number of double blocks", self.double_blocks, MAX_LAYERS)?;
        check_size(file, "number of single blocks", self.single_blocks, MAX_LAYERS)?;
        if !check_size(file, "time width", self.time_width, MAX_SIZE)?.is_multiple_of(2) {
            return Err(Error::damaged(file, "its time width is odd"));
        }
        self.sizes().check(file, &self.axes, 4, self.theta)?;
        check_above(file, "norm epsilon", self.eps, 0.0)?;
        Ok(Box::new(self))
    }
}

/// What the time makes of one norm and one residual.
#[derive(Clone, Copy)]
struct Modulation {
    shift: Tensor,
    scale: Tensor,
    gate: Tensor,
    eps: f32,
}

impl Modulation {
    fn norm(self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        g.ada_norm(x, self.scale, Some(self.shift), self.eps)
    }

    fn add(self, g: &mut Recorder, x: Tensor, update: Tensor) -> Result<Tensor> {
        Ok(g.map(Function::AddProduct, &[x, self.gate, update])?)
    }
}

/// What all the blocks of a step read.
struct Step {
    /// Each stream has a modulation for attention and one for feed-forward.
    double: [[Modulation; 2]; 2],
    single: Modulation,
    table: [Tensor; 2],
}

/// The modules of one of a double block's two streams.
struct Stream {
    projections: [&'static str; 3],
    norms: [&'static str; 2],
    out: &'static str,
    feed_forward: &'static str,
    /// It lies outside the blocks, which all share it.
    modulation: &'static str,
}

/// The text's, and then that of the picture and its references.
const STREAMS: [Stream; 2] = [
    Stream {
        projections: ["add_q_proj", "add_k_proj", "add_v_proj"],
        norms: ["norm_added_q", "norm_added_k"],
        out: "to_add_out",
        feed_forward: "ff_context",
        modulation: "double_stream_modulation_txt.linear",
    },
    Stream {
        projections: ["to_q", "to_k", "to_v"],
        norms: ["norm_q", "norm_k"],
        out: "to_out.0",
        feed_forward: "ff",
        modulation: "double_stream_modulation_img.linear",
    },
];

impl Denoiser for Flux2 {
    fn sizes(&self) -> Sizes {
        let Self { channels, heads, ffn_width, text_width, .. } = *self;
        let layers = self.double_blocks + self.single_blocks;
        Sizes { layers, width: self.width(), ffn_width, heads, token_len: channels, text_width }
    }

    fn time(&self, sigma: f32) -> Vec<f32> {
        sinusoids(1000.0 * sigma, self.time_width)
    }

    fn text_dims(&self, _: usize) -> [usize; 2] {
        [MAX_TOKENS, self.text_width]
    }

    fn record_step(&self, g: &mut Recorder, inputs: &StepInputs) -> Result<Tensor> {
        let (width, mut time) = (self.width(), inputs.time);
        for module in ["linear_1", "linear_2"] {
            time = g.scope("time_guidance_embed.timestep_embedder").project(module, time, width, false)?;
            time = g.activate(time, Activation::Silu)?;
        }
        let double = try_array(|index| self.modulations(g, STREAMS[index].modulation, time))?;
        let [single] = self.modulations(g, "single_stream_modulation.linear", time)?;
        g.next_layer();

        let (mut positions, mut pictures) =
            (Vec::from_iter((0..MAX_TOKENS).map(|at| [0, 0, 0, at])), Vec::new());
        for (index, &planes) in [&inputs.latents].into_iter().chain(inputs.references).enumerate() {
            let [channels, down, across] = g.dims(planes)?;
            let position = |at: usize| [REFERENCE_SPACING * index, at / across, at % across, 0];
            positions.extend((0..down * across).map(position));
            let tokens = g.strided(planes, 0, &[down * across, channels], &[1, down * across])?;
            pictures.push(g.project("x_embedder", tokens, width, false)?);
        }
        let step = Step { double, single, table: g.rope_table(self.theta, &self.axes, &positions) };
        let own = MAX_TOKENS..MAX_TOKENS + g.dims::<2>(pictures[0])?[0];
        let text = g.project("context_embedder", inputs.text, width, false)?;
        let mut streams = [text, g.concat(&pictures, 0)?];

        for index in 0..self.double_blocks {
            streams = self.double_block(&mut g.scope("transformer_blocks").scope(index), &step, streams)?;
        }
        let mut x = g.concat(&streams, 0)?;
        for index in 0..self.single_blocks {
            let wanted = if index + 1 == self.single_blocks { own.clone() } else { 0..positions.len() };
            let g = &mut g.scope(format_args!("single_transformer_blocks.{index}.attn"));
            x = self.single_block(g, &step, x, wanted)?;
        }

        g.next_layer();
        let last = g.project("norm_out.linear", time, 2 * width, false)?;
        let [scale, shift] = g.split(last)?;
        let normed = g.ada_norm(x, scale, Some(shift), self.eps)?;
        let tokens = g.project("proj_out", normed, self.channels, false)?;
        let planes = g.transpose(tokens, 0, 1)?;
        Ok(g.copy(planes)?)
    }
}

impl Flux2 {
    fn width(&self) -> usize {
        self.heads.saturating_mul(self.head_dim)
    }

    fn modulations<const N: usize>(
        &self,
        g: &mut Recorder,
        name: &str,
        time: Tensor,
    ) -> Result<[Modulation; N]> {
        let all = g.project(name, time, 3 * N * self.width(), false)?;
        let parts = g.split::<N>(all)?;
        try_array(|index| {
            let [shift, scale, gate] = g.split(parts[index])?;
            Ok(Modulation { shift, scale, gate, eps: self.eps })
        })
    }

    fn double_block(&self, g: &mut Recorder, step: &Step, mut streams: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let (width, mut normed) = (self.width(), Vec::new());
        g.next_layer();
        for ((modules, x), [modulation, _]) in STREAMS.iter().zip(streams).zip(step.double) {
            let projections = g.scope("attn").weights_of(modules.projections, &[width; 2])?;
            let norms = g.scope("attn").weights_of(modules.norms, &[self.head_dim])?;
            normed.push(Heads { x: modulation.norm(g, x)?, projections, norms, eps: self.eps });
        }
        let qkv = g.project_heads(&normed, step.table)?;
        let [tokens, _, _] = g.dims(qkv[0])?;
        let all = g.attend_all(qkv, 0..tokens, 0)?;

        for (index, rows) in [0..MAX_TOKENS, MAX_TOKENS..tokens].into_iter().enumerate() {
            g.next_layer();
            let (modules, [first, second], x) = (&STREAMS[index], step.double[index], streams[index]);
            let attended = g.slice(all, 0, rows.clone())?;
            let gate_and_up =
                g.scope(modules.feed_forward).matrices("linear_in", [self.ffn_width; 2], width)?;
            streams[index] = g.in_pieces(0..rows.len(), g.piece_rows(self.ffn_width), |g, rows| {
                let (x, attended) = (g.slice(x, 0, rows.clone())?, g.slice(attended, 0, rows)?);
                let update = g.scope("attn").project(modules.out, attended, width, false)?;
                let x = first.add(g, x, update)?;
                let normed = second.norm(g, x)?;
                let hidden = g.swiglu(normed, gate_and_up)?;
                let update = g.scope(modules.feed_forward).project("linear_out", hidden, width, false)?;
                second.add(g, x, update)
            })?;
        }
        Ok(streams)
    }

    /// Gives only the `wanted` rows.
    fn single_block(&self, g: &mut Recorder, step: &Step, x: Tensor, wanted: Range<usize>) -> Result<Tensor> {
        let (width, ffn_width) = (self.width(), self.ffn_width);
        let [q, k, v, gate, up] =
            g.matrices("to_qkv_mlp_proj", [width, width, width, ffn_width, ffn_width], width)?;
        g.next_layer();
        let norms = g.weights_of(["norm_q", "norm_k"], &[self.head_dim])?;
        let normed = step.single.norm(g, x)?;
        let heads = Heads { x: normed, projections: [q, k, v], norms, eps: self.eps };
        let qkv = g.project_heads(&[heads], step.table)?;
        g.next_layer();
        g.in_pieces(wanted, g.piece_rows(width + ffn_width), |g, rows| {
            let (x, normed) = (g.slice(x, 0, rows.clone())?, g.slice(normed, 0, rows.clone())?);
            let both = g.attend_all(qkv, rows, ffn_width)?;
            let (hidden, place) =
                (g.swiglu(normed, [gate, up])?, g.slice(both, 1, width..width + ffn_width)?);
            g.store(hidden, place)?;
            let update = g.project("to_out", both, width, false)?;
            step.single.add(g, x, update)
        })
    }
}
