//! A diffusion transformer's settings, from its config or its tensors. Defaults are those of diffusers.

use serde_json::{Value, json};

use super::content::TRANSFORMER_PREFIX;
use super::settings::expect;
use super::{Content, Kind, transformer_names};
use pewter_formats::component::{Component, check_types};
use pewter_formats::component::{Shapes, original_dims};
use pewter_formats::gguf::Metadata;
use pewter_formats::settings::{MAX_HEAD_DIM, MAX_LAYERS, MAX_SIZE, check_above, check_size, unsupported};
use pewter_formats::{Error, Fields, Result, TensorEntry};

/// The latent pixels in one token.
pub(super) const PATCH_AREA: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Flux2,
    ZImage,
}

impl Family {
    /// Of its transformer, in diffusers.
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Flux2 => "Flux2Transformer2DModel",
            Self::ZImage => "ZImageTransformer2DModel",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Transformer {
    Flux2(Flux2Config),
    ZImage(ZImageConfig),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Flux2Config {
    /// Of a token: four times the VAE's.
    pub channels: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub ffn_width: usize,
    pub double_blocks: usize,
    pub single_blocks: usize,
    /// Three of the text encoder's hidden states, side by side.
    pub text_width: usize,
    /// Of the sinusoids of the time.
    pub time_width: usize,
    /// The elements of a head that each of the four coordinates rotates.
    pub axes: Vec<usize>,
    pub theta: f32,
    pub eps: f32,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ZImageConfig {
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

impl Transformer {
    pub(super) fn read(files: &Component) -> Result<Self> {
        let entries = Vec::from_iter(files.tensors.entries());
        match (&files.config, Content::in_files(files)) {
            (Some((file, json)), Content::Transformer(family)) => Self::from_json(file, json, family),
            _ => Self::from_tensors(&files.name(), &entries, files.metadata.as_ref()),
        }
    }

    pub(super) fn from_json(file: &str, json: &Value, family: Family) -> Result<Self> {
        let config = Fields::new(file, json)?;
        expect(config, &[("_class_name", json!(family.class())), ("quantization_config", Value::Null)])?;
        match family {
            Family::Flux2 => Flux2Config::from_json(config)?.validated(file),
            Family::ZImage => ZImageConfig::from_json(config)?.validated(file),
        }
    }

    pub(super) fn from_tensors(
        file: &str,
        entries: &[&TensorEntry],
        metadata: Option<&Metadata>,
    ) -> Result<Self> {
        let content = Content::of(entries.iter().copied());
        let Content::Transformer(family) = content else {
            return Err(content.refusal(file, Kind::Generator));
        };
        check_types(file, entries.iter().copied())?;
        refuse_bundle(file, entries)?;
        let shape = |entry: &&TensorEntry| {
            let original = metadata.map(|metadata| original_dims(metadata, entry)).transpose()?.flatten();
            let dims = original.unwrap_or_else(|| entry.dims.clone());
            Ok((transformer_names::in_diffusers(family, &entry.name), dims))
        };
        let shapes = Shapes::new(file, entries.iter().map(shape).collect::<Result<Vec<_>>>()?);
        match family {
            Family::Flux2 => Flux2Config::from_shapes(&shapes)?.validated(file),
            Family::ZImage => ZImageConfig::from_shapes(&shapes)?.validated(file),
        }
    }

    pub(super) fn family(&self) -> Family {
        match self {
            Self::Flux2(_) => Family::Flux2,
            Self::ZImage(_) => Family::ZImage,
        }
    }
}

impl Flux2Config {
    const THETA: f32 = 2000.0;
    const EPS: f32 = 1e-6;

    fn from_json(config: Fields) -> Result<Self> {
        let channels: usize = config.get("in_channels")?.unwrap_or(128);
        expect(config, &[("patch_size", json!(1)), ("out_channels", json!(channels))])?;
        if config.get("guidance_embeds")? != Some(false) {
            return Err(Content::OtherGenerator("Flux.2 dev").refusal(config.file(), Kind::Generator));
        }
        let heads: usize = config.get("num_attention_heads")?.unwrap_or(48);
        let head_dim = config.get("attention_head_dim")?.unwrap_or(128);
        let ratio: f64 = config.get("mlp_ratio")?.unwrap_or(3.0);
        Ok(Self {
            channels,
            heads,
            head_dim,
            ffn_width: (heads.saturating_mul(head_dim) as f64 * ratio) as usize,
            double_blocks: config.get("num_layers")?.unwrap_or(8),
            single_blocks: config.get("num_single_layers")?.unwrap_or(48),
            text_width: config.get("joint_attention_dim")?.unwrap_or(15360),
            time_width: config.get("timestep_guidance_channels")?.unwrap_or(256),
            axes: config.get("axes_dims_rope")?.unwrap_or(vec![32; 4]),
            theta: config.get("rope_theta")?.unwrap_or(Self::THETA),
            eps: config.get("eps")?.unwrap_or(Self::EPS),
        })
    }

    fn from_shapes(shapes: &Shapes) -> Result<Self> {
        let head_dim = shapes.size("transformer_blocks.0.attn.norm_q.weight", 0)?;
        Ok(Self {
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
        })
    }

    fn validated(self, file: &str) -> Result<Transformer> {
        check_size(file, "number of double blocks", self.double_blocks, MAX_LAYERS)?;
        check_size(file, "number of single blocks", self.single_blocks, MAX_LAYERS)?;
        check_size(file, "number of channels", self.channels, MAX_SIZE)?;
        check_size(file, "feed-forward width", self.ffn_width, MAX_SIZE)?;
        check_size(file, "text width", self.text_width, MAX_SIZE)?;
        if !check_size(file, "time width", self.time_width, MAX_SIZE)?.is_multiple_of(2) {
            return Err(Error::damaged(file, "its time width is odd"));
        }
        check_heads(file, self.heads, self.head_dim, &self.axes, 4)?;
        check_above(file, ("RoPE base", self.theta.into(), 1.0))?;
        check_above(file, ("norm epsilon", self.eps.into(), 0.0))?;
        Ok(Transformer::Flux2(self))
    }
}

impl ZImageConfig {
    const THETA: f32 = 256.0;
    const EPS: f32 = 1e-5;
    const TIME_SCALE: f32 = 1000.0;

    fn from_json(config: Fields) -> Result<Self> {
        let heads: usize = config.get("n_heads")?.unwrap_or(30);
        expect(
            config,
            &[
                ("all_patch_size", json!([2])),
                ("all_f_patch_size", json!([1])),
                ("qk_norm", json!(true)),
                ("siglip_feat_dim", Value::Null),
            ],
        )?;
        let width: usize = config.get("dim")?.unwrap_or(3840);
        Ok(Self {
            channels: config.get("in_channels")?.unwrap_or(16),
            width,
            heads,
            ffn_width: (width as f64 / 3.0 * 8.0) as usize,
            layers: config.get("n_layers")?.unwrap_or(30),
            refiner_layers: config.get("n_refiner_layers")?.unwrap_or(2),
            text_width: config.get("cap_feat_dim")?.unwrap_or(2560),
            axes: config.get("axes_dims")?.unwrap_or(vec![32, 48, 48]),
            theta: config.get("rope_theta")?.unwrap_or(Self::THETA),
            eps: config.get("norm_eps")?.unwrap_or(Self::EPS),
            time_scale: config.get("t_scale")?.unwrap_or(Self::TIME_SCALE),
        })
    }

    fn from_shapes(shapes: &Shapes) -> Result<Self> {
        let head_dim = shapes.size("layers.0.attention.norm_q.weight", 0)?;
        let embedder = "all_x_embedder.2-1.weight";
        Ok(Self {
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
        })
    }

    fn validated(self, file: &str) -> Result<Transformer> {
        let Self { width, heads, .. } = self;
        check_size(file, "number of layers", self.layers, MAX_LAYERS)?;
        check_size(file, "number of refiner layers", self.refiner_layers, MAX_LAYERS)?;
        check_size(file, "number of channels", self.channels, MAX_SIZE)?;
        check_size(file, "feed-forward width", self.ffn_width, MAX_SIZE)?;
        check_size(file, "text width", self.text_width, MAX_SIZE)?;
        if !width.is_multiple_of(heads) {
            return Err(Error::damaged(file, format!("{heads} heads cannot share a width of {width}")));
        }
        check_heads(file, heads, width / heads.max(1), &self.axes, 3)?;
        check_above(file, ("RoPE base", self.theta.into(), 1.0))?;
        check_above(file, ("norm epsilon", self.eps.into(), 0.0))?;
        check_above(file, ("time scale", self.time_scale.into(), 0.0))?;
        Ok(Transformer::ZImage(self))
    }
}

fn check_heads(file: &str, heads: usize, head_dim: usize, axes: &[usize], count: usize) -> Result<()> {
    check_size(file, "head size", head_dim, MAX_HEAD_DIM)?;
    check_size(file, "number of heads", heads, MAX_SIZE / head_dim)?;
    if !head_dim.is_multiple_of(8) {
        return Err(unsupported(file, format!("heads of {head_dim}"), "whose head size is a multiple of 8"));
    }
    let are_pairs = axes.iter().all(|axis| (2..=head_dim).contains(axis) && axis.is_multiple_of(2));
    if axes.len() == count && are_pairs && axes.iter().sum::<usize>() == head_dim {
        return Ok(());
    }
    let cause =
        format!("its RoPE axes are not {count} even numbers that add up to its head size, {head_dim}");
    Err(Error::damaged(file, cause))
}

/// ComfyUI's "all in one" checkpoints.
fn refuse_bundle(file: &str, entries: &[&TensorEntry]) -> Result<()> {
    let has = |prefix: &str| entries.iter().any(|entry| entry.name.starts_with(prefix));
    if has(TRANSFORMER_PREFIX) && ["vae.", "first_stage_model.", "text_encoders."].into_iter().any(has) {
        return Err(Error::Unsupported(format!(
            "{file} bundles a transformer with a text encoder or VAE, which is not supported; use a version \
             of the model with a file for each"
        )));
    }
    Ok(())
}
