//! Z-Image. The picture and the caption each pass through a few blocks of their own, and then through the rest as
//! one sequence. Each block has a norm before and after both of its halves.

use pewter_formats::Fields;
use pewter_formats::component::Component;
use pewter_formats::settings::{MAX_LAYERS, check_above, check_size};
use pewter_graph::{Activation, DType, Function, Norm, Tensor};
use serde_json::Value;

use super::denoiser::{Heads, sinusoids};
use super::{
    Denoiser, Family, Inpainting, Name, PATCH, PATCH_AREA, Release, Schedule, Sizes, StepInputs, Variant,
};
use crate::Result;
use crate::nn::Recorder;
use crate::nn::names::{NameTable, translated_in};

pub const FAMILY: Family = Family {
    name: "z-image",
    title: "Z-Image",
    class: "ZImageTransformer2DModel",
    pipelines: &["ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline"],
    signs: &["cap_pad_token"],
    lookalikes: &[("Z-Image Omni", &["cap_pad_token", "siglip_pad_token"])],
    from_json: ZImage::from_json,
    from_shapes: ZImage::from_shapes,
    in_diffusers: |name| translated_in(MODULES, &LISTS.map(|list| (list, list, IN_BLOCK)), name),
    rearrange,
    base: Release {
        title: "Z-Image",
        names: &["zimage", "zimagebase"],
        steps: 50,
        schedule: Schedule { shift: BASE_SHIFT, dynamic: None },
    },
    distilled: Release {
        title: "Z-Image Turbo",
        names: &["zimageturbo"],
        steps: 8,
        schedule: Schedule { shift: TURBO_SHIFT, dynamic: None },
    },
    variant_of_folder,
    hidden_states: |layers| vec![layers.max(2) - 1],
    reads_padding: false,
    thinks: true,
    vae_of: "Z-Image or Flux.1",
    packs_latents: false,
    log_shift: None,
    neutral_guidance: 0.0,
    refuses_references: |_| {
        Some("Z-Image takes no reference pictures; start from the picture (--init), or use Flux.2 klein")
    },
    inpainting: Inpainting { strength: 1.0, refers_to_picture: false, mask_offsets: &[0] },
};

const BASE_SHIFT: f64 = 6.0;
const TURBO_SHIFT: f64 = 3.0;
/// The picture and the caption are each padded to a multiple of this, with a learned token.
const ROW_MULTIPLE: usize = 32;
const TIME_WIDTH: usize = 256;
const TIME_HIDDEN_WIDTH: usize = 1024;
const HEAD_EPS: f32 = 1e-5;
const LAST_EPS: f32 = 1e-6;

const MODULES: NameTable = &[("x_embedder", "all_x_embedder.2-1"), ("final_layer", "all_final_layer.2-1")];

const IN_BLOCK: NameTable = &[
    ("attention.out", "attention.to_out.0"),
    ("attention.q_norm", "attention.norm_q"),
    ("attention.k_norm", "attention.norm_k"),
];

const LISTS: [&str; 3] = ["layers", "noise_refiner", "context_refiner"];

fn rearrange(files: &mut Component) -> Result<()> {
    // Some files keep this from Lumina, and no implementation applies it.
    files.tensors.remove("norm_final.weight");
    files.unfuse("qkv", &["to_q", "to_k", "to_v"])
}

/// The configs have no key for it, but each of the two models has its own shift. A fine-tune may keep the other's, so
/// that counts only if the name does not speak against it.
fn variant_of_folder(_: Option<bool>, schedule: &Schedule, name: &Name) -> Option<Variant> {
    let is_turbo = name.has("turbo") && !name.has("de");
    let is_base = name.has("base") || name.has("deturbo") || name.has("turbo") && !is_turbo;
    match schedule.shift {
        BASE_SHIFT if !is_turbo => Some(Variant::Base),
        TURBO_SHIFT if !is_base => Some(Variant::Distilled),
        _ => None,
    }
}

/// The denoiser's settings. Defaults are those of diffusers.
#[derive(Debug, Clone, PartialEq)]
pub struct ZImage {
    /// The VAE's. A token has four times as many.
    pub channels: usize,
    pub width: usize,
    pub heads: usize,
    pub ffn_width: usize,
    pub layers: usize,
    /// For the image, and as many for the text.
    pub refiner_layers: usize,
    pub text_width: usize,
    /// The elements of a head that each of the three coordinates rotates.
    pub axes: Vec<usize>,
    pub theta: f32,
    pub eps: f32,
    pub time_scale: f32,
}

impl ZImage {
    const THETA: f32 = 256.0;
    const EPS: f32 = 1e-5;
    const TIME_SCALE: f32 = 1000.0;

    fn from_json(config: Fields) -> Result<Box<dyn Denoiser>> {
        config.expect("all_patch_size", [2])?;
        config.expect("all_f_patch_size", [1])?;
        config.expect("qk_norm", true)?;
        config.expect("siglip_feat_dim", Value::Null)?;
        let width: usize = config.get_or("dim", 3840)?;
        Self {
            channels: config.get_or("in_channels", 16)?,
            width,
            heads: config.get_or("n_heads", 30)?,
            ffn_width: (width as f64 / 3.0 * 8.0) as usize,
            layers: config.get_or("n_layers", 30)?,
            refiner_layers: config.get_or("n_refiner_layers", 2)?,
            text_width: config.get_or("cap_feat_dim", 2560)?,
            axes: config.get_or("axes_dims", vec![32, 48, 48])?,
            theta: config.get_or("rope_theta", Self::THETA)?,
            eps: config.get_or("norm_eps", Self::EPS)?,
            time_scale: config.get_or("t_scale", Self::TIME_SCALE)?,
        }
        .validated(config.file())
    }

    fn from_shapes(shapes: &Component) -> Result<Box<dyn Denoiser>> {
        let head_dim = shapes.size("layers.0.attention.norm_q.weight", 0)?;
        let embedder = "all_x_embedder.2-1.weight";
        Self {
            channels: shapes.parts(embedder, 1, PATCH_AREA)?,
            width: shapes.size(embedder, 0)?,
            heads: shapes.parts(embedder, 0, head_dim)?,
            ffn_width: shapes.size("layers.0.feed_forward.w1.weight", 0)?,
            layers: shapes.count("layers")?,
            refiner_layers: shapes.count("noise_refiner")?,
            text_width: shapes.size("cap_embedder.1.weight", 1)?,
            axes: [2, 3, 3].map(|eighths| head_dim / 8 * eighths).into(),
            theta: Self::THETA,
            eps: Self::EPS,
            time_scale: Self::TIME_SCALE,
        }
        .validated(&shapes.name())
    }

    fn validated(self, file: &str) -> Result<Box<dyn Denoiser>> {
        check_size(file, "number of layers", self.layers, MAX_LAYERS)?;
        check_size(file, "number of refiner layers", self.refiner_layers, MAX_LAYERS)?;
        self.sizes().check(file, &self.axes, 3, self.theta)?;
        check_above(file, "norm epsilon", self.eps, 0.0)?;
        check_above(file, "time scale", self.time_scale, 0.0)?;
        Ok(Box::new(self))
    }
}

impl Denoiser for ZImage {
    fn sizes(&self) -> Sizes {
        let Self { width, ffn_width, heads, text_width, .. } = *self;
        let (layers, token_len) =
            (self.layers + 2 * self.refiner_layers, self.channels.saturating_mul(PATCH_AREA));
        Sizes { layers, width, ffn_width, heads, token_len, text_width }
    }

    fn time(&self, sigma: f32) -> Vec<f32> {
        // Its time runs from noise to the picture.
        sinusoids((1.0 - sigma) * self.time_scale, TIME_WIDTH)
    }

    fn text_dims(&self, tokens: usize) -> [usize; 2] {
        [tokens.next_multiple_of(ROW_MULTIPLE), self.width]
    }

    fn record_text(&self, g: &mut Recorder, text: Tensor) -> Result<Option<Tensor>> {
        let normed = g.normalize("cap_embedder.0", text, self.eps)?;
        let mut x = self.embed(g, "cap_embedder.1", "cap_pad_token", normed)?;
        let [rows, _] = g.dims(x)?;
        let table = g.rope_table(self.theta, &self.axes, &Vec::from_iter(caption_positions(rows)));
        for index in 0..self.refiner_layers {
            x = self.block(&mut g.scope("context_refiner").scope(index), None, table, x, rows)?;
        }
        Ok(Some(x))
    }

    fn record_step(&self, g: &mut Recorder, inputs: &StepInputs) -> Result<Tensor> {
        let ([channels, height, width], [caption_rows, _]) = (g.dims(inputs.latents)?, g.dims(inputs.text)?);
        let (down, across, token_len) = (height / PATCH, width / PATCH, PATCH_AREA * channels);
        let (patches, picture_rows) = (down * across, (down * across).next_multiple_of(ROW_MULTIPLE));
        let in_picture =
            |at: usize| if at < patches { [caption_rows + 1, at / across, at % across] } else { [0; 3] };
        let positions =
            Vec::from_iter((0..picture_rows).map(in_picture).chain(caption_positions(caption_rows)));
        let table = g.rope_table(self.theta, &self.axes, &positions);

        let modules = [("mlp.0", TIME_HIDDEN_WIDTH), ("mlp.2", self.width.min(TIME_WIDTH))];
        let time = g.scope("t_embedder").mlp(modules, inputs.time, Activation::Silu)?;

        // The same elements in the order of tokens: patch by patch, and place by place within one.
        let dims = [down, across, PATCH, PATCH, channels];
        let strides = [PATCH * width, PATCH, width, 1, height * width];
        let tokens = g.strided(inputs.latents, 0, &dims, &strides)?;
        let tokens = g.reshape_all(tokens, &[patches, token_len])?;
        let mut x = self.embed(g, "all_x_embedder.2-1", "x_pad_token", tokens)?;
        for index in 0..self.refiner_layers {
            x = self.block(&mut g.scope("noise_refiner").scope(index), Some(time), table, x, picture_rows)?;
        }
        x = g.concat(&[x, inputs.text], 0)?;
        for index in 0..self.layers {
            let wanted = if index + 1 == self.layers { patches } else { positions.len() };
            x = self.block(&mut g.scope("layers").scope(index), Some(time), table, x, wanted)?;
        }

        let g = &mut g.scope("all_final_layer.2-1");
        let time = g.activate(time, Activation::Silu)?;
        let scale = g.project("adaLN_modulation.1", time, self.width, true)?;
        let normed = g.ada_norm(x, scale, None, LAST_EPS)?;
        let tokens = g.project("linear", normed, token_len, true)?;
        let tokens = g.reshape_all(tokens, &dims)?;
        let (negated, velocity) =
            (g.map(Function::Scale(-1.0), &[tokens])?, g.empty(DType::F32, &[channels, height, width])?);
        let place = g.strided(velocity, 0, &dims, &strides)?;
        g.store(negated, place)?;
        Ok(velocity)
    }
}

fn caption_positions(rows: usize) -> impl Iterator<Item = [usize; 3]> {
    (1..=rows).map(|at| [at, 0, 0])
}

impl ZImage {
    /// Projects `tokens` with a module, and pads them with a learned token.
    fn embed(&self, g: &mut Recorder, module: &str, padding: &str, tokens: Tensor) -> Result<Tensor> {
        let (padding, [count, _]) = (g.tensor(padding, &[self.width])?, g.dims(tokens)?);
        let mut parts = vec![g.project(module, tokens, self.width, true)?];
        if !count.is_multiple_of(ROW_MULTIPLE) {
            parts.push(g.strided(padding, 0, &[ROW_MULTIPLE - count % ROW_MULTIPLE, self.width], &[0, 1])?);
        }
        Ok(g.concat(&parts, 0)?)
    }

    /// A block's norms before and after attention, and then the same for feed-forward. A `time` multiplies the weight
    /// of the one by `1 + scale`, and that of the other by `tanh(gate)`.
    fn norms(&self, g: &mut Recorder, time: Option<Tensor>) -> Result<Vec<Norm>> {
        let modulate = |time| g.project("adaLN_modulation.0", time, 4 * self.width, true);
        let parts = time.map(modulate).transpose()?.map(|all| g.split::<4>(all)).transpose()?;
        let norm = |(index, name): (usize, &str)| {
            let mut scale = g.weight_of(name, &[self.width])?;
            if let Some(parts) = parts {
                scale = match index % 2 {
                    0 => g.map(Function::AddProduct, &[scale, scale, parts[index]])?,
                    _ => g.gated(parts[index], scale, Activation::Tanh)?,
                };
                g.retype(scale, DType::F32)?;
            }
            Ok(Norm::rms(Some(scale), self.eps))
        };
        let names = ["attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"];
        names.into_iter().enumerate().map(norm).collect()
    }

    /// Gives only the first `wanted` rows.
    fn block(
        &self,
        g: &mut Recorder,
        time: Option<Tensor>,
        table: [Tensor; 2],
        x: Tensor,
        wanted: usize,
    ) -> Result<Tensor> {
        let Self { width, ffn_width, .. } = *self;
        g.next_layer();
        let norms = self.norms(g, time)?;
        let projections = g.scope("attention").weights_of(["to_q", "to_k", "to_v"], &[width; 2])?;
        let head_norms = g.scope("attention").weights_of(["norm_q", "norm_k"], &[width / self.heads])?;
        let normed = g.norm(x, norms[0])?;
        let qkv =
            g.project_heads(&[Heads { x: normed, projections, norms: head_norms, eps: HEAD_EPS }], table)?;
        let attended = g.attend_all(qkv, 0..wanted, 0)?;

        g.next_layer();
        let gate_and_up = g.scope("feed_forward").weights_of(["w1", "w3"], &[ffn_width, width])?;
        g.in_pieces(0..wanted, g.piece_rows(ffn_width), |g, rows| {
            let (x, attended) = (g.slice(x, 0, rows.clone())?, g.slice(attended, 0, rows)?);
            let update = g.project("attention.to_out.0", attended, width, false)?;
            let update = g.norm(update, norms[1])?;
            let x = g.add(x, update)?;
            let normed = g.norm(x, norms[2])?;
            let hidden = g.swiglu(normed, gate_and_up)?;
            let update = g.project("feed_forward.w2", hidden, width, false)?;
            let update = g.norm(update, norms[3])?;
            Ok(g.add(x, update)?)
        })
    }
}
