//! The autoencoder between pictures and latents: its settings, and its tensors as diffusers names them.

use serde_json::{Value, json};

use super::Transformer;
use super::settings::expect;
use super::transformer::PATCH_AREA;
use super::transformer_names::translated;
use pewter_formats::component::Component;
use pewter_formats::component::Shapes;
use pewter_formats::settings::{MAX_LAYERS, MAX_SIZE, check_above, check_size, unsupported};
use pewter_formats::{Error, Fields, Result};

/// Each but the last halves the picture's sides.
const LEVELS: usize = 4;
/// An integer that only training reads.
pub(super) const BATCH_COUNT: &str = "bn.num_batches_tracked";
const GROUPS: usize = 32;
const BATCH_NORM_EPS: f32 = 1e-4;
/// Of Flux.1's VAE, which is also Z-Image's.
const FLUX1_SCALING: LatentScaling = LatentScaling::Affine { factor: 0.3611, shift: 0.1159 };

/// Within the encoder or the decoder, as LDM and as diffusers name it.
const MODULES: [(&str, &str); 8] = [
    ("norm_out", "conv_norm_out"),
    ("mid.block_1", "mid_block.resnets.0"),
    ("mid.block_2", "mid_block.resnets.1"),
    ("mid.attn_1.norm", "mid_block.attentions.0.group_norm"),
    ("mid.attn_1.q", "mid_block.attentions.0.to_q"),
    ("mid.attn_1.k", "mid_block.attentions.0.to_k"),
    ("mid.attn_1.v", "mid_block.attentions.0.to_v"),
    ("mid.attn_1.proj_out", "mid_block.attentions.0.to_out.0"),
];

const IN_LEVEL: [(&str, &str); 3] =
    [("block", "resnets"), ("downsample", "downsamplers.0"), ("upsample", "upsamplers.0")];

#[derive(Debug, Clone, PartialEq)]
pub struct VaeConfig {
    pub latent_channels: usize,
    /// Of the encoder's four levels, from the picture's side.
    pub widths: Vec<usize>,
    /// In the same order.
    pub decoder_widths: Vec<usize>,
    /// Residual blocks in a level of the encoder. The decoder has one more.
    pub layers_per_block: usize,
    pub groups: usize,
    /// Whether a 1x1 convolution follows the encoder.
    pub quant_conv: bool,
    /// Whether one precedes the decoder.
    pub post_quant_conv: bool,
    pub has_encoder: bool,
    pub scaling: LatentScaling,
}

/// How the VAE's latents become the transformer's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LatentScaling {
    /// By `bn.running_mean` and `bn.running_var`, over the channels of a token.
    BatchNorm { eps: f32 },
    /// `(latent - shift) * factor`.
    Affine { factor: f32, shift: f32 },
}

/// Reads the VAE that `files` hold, if it fits `transformer`.
pub(super) fn open(mut files: Component, transformer: &Transformer) -> Result<(VaeConfig, Component)> {
    let file = files.name();
    files.tensors.remove(BATCH_COUNT);
    files.restore()?;
    files.tensors.rename(&file, in_diffusers)?;
    if !files.tensors.contains("encoder.conv_in.weight") {
        files.tensors.retain(|name| !name.starts_with("quant_conv."));
    }
    let shapes = Shapes::of(&file, files.tensors.entries());
    let config = match &files.config {
        Some((name, json)) => VaeConfig::from_json(name, json, shapes.has("encoder.conv_in.weight"))?,
        None => VaeConfig::from_shapes(&shapes)?,
    };
    config.check_fit(&file, transformer)?;
    Ok((config, files))
}

impl VaeConfig {
    /// Defaults are those of diffusers.
    pub(super) fn from_json(file: &str, json: &Value, has_encoder: bool) -> Result<Self> {
        let config = Fields::new(file, json)?;
        let (scaling, latent_channels, layers_per_block) = match config.require("_class_name")? {
            "AutoencoderKLFlux2" => {
                let eps = config.get("batch_norm_eps")?.unwrap_or(BATCH_NORM_EPS);
                (LatentScaling::BatchNorm { eps }, 32, 2)
            }
            "AutoencoderKL" => {
                let factor = config.get("scaling_factor")?.unwrap_or(0.18215);
                (LatentScaling::Affine { factor, shift: config.get("shift_factor")?.unwrap_or(0.0) }, 4, 1)
            }
            other => {
                let instead = "with AutoencoderKL or AutoencoderKLFlux2";
                return Err(unsupported(file, format!("the VAE {other:?}"), instead));
            }
        };
        expect(
            config,
            &[
                ("in_channels", json!(3)),
                ("out_channels", json!(3)),
                ("act_fn", json!("silu")),
                ("down_block_types", json!(vec!["DownEncoderBlock2D"; LEVELS])),
                ("up_block_types", json!(vec!["UpDecoderBlock2D"; LEVELS])),
                ("mid_block_add_attention", json!(true)),
                ("patch_size", json!([2, 2])),
                ("latents_mean", Value::Null),
                ("latents_std", Value::Null),
                ("quantization_config", Value::Null),
            ],
        )?;
        let widths: Vec<usize> = config.require("block_out_channels")?;
        let config = Self {
            latent_channels: config.get("latent_channels")?.unwrap_or(latent_channels),
            decoder_widths: config.get("decoder_block_out_channels")?.unwrap_or_else(|| widths.clone()),
            widths,
            layers_per_block: config.get("layers_per_block")?.unwrap_or(layers_per_block),
            groups: config.get("norm_num_groups")?.unwrap_or(GROUPS),
            quant_conv: has_encoder && config.get("use_quant_conv")? != Some(false),
            post_quant_conv: config.get("use_post_quant_conv")? != Some(false),
            has_encoder,
            scaling,
        };
        config.validated(file)
    }

    fn from_shapes(shapes: &Shapes) -> Result<Self> {
        let widths_of = |list: &str| {
            let width = |level| shapes.size(&format!("{list}.{level}.resnets.0.conv1.weight"), 0);
            (0..shapes.count(list)?).map(width).collect::<Result<Vec<_>>>()
        };
        let has_encoder = shapes.has("encoder.conv_in.weight");
        let mut decoder_widths = widths_of("decoder.up_blocks")?;
        decoder_widths.reverse();
        let config = Self {
            latent_channels: shapes.size("decoder.conv_in.weight", 1)?,
            widths: if has_encoder { widths_of("encoder.down_blocks")? } else { decoder_widths.clone() },
            decoder_widths,
            layers_per_block: shapes.count("decoder.up_blocks.0.resnets")? - 1,
            groups: GROUPS,
            quant_conv: shapes.has("quant_conv.weight"),
            post_quant_conv: shapes.has("post_quant_conv.weight"),
            has_encoder,
            scaling: match shapes.has("bn.running_mean") {
                true => LatentScaling::BatchNorm { eps: BATCH_NORM_EPS },
                false => FLUX1_SCALING,
            },
        };
        config.validated(&shapes.file)
    }

    fn validated(self, file: &str) -> Result<Self> {
        check_size(file, "number of latent channels", self.latent_channels, MAX_SIZE)?;
        check_size(file, "number of layers in a block", self.layers_per_block, MAX_LAYERS)?;
        let groups = check_size(file, "number of groups", self.groups, MAX_SIZE)?;
        for widths in [&self.widths, &self.decoder_widths] {
            if widths.len() != LEVELS {
                let what = format!("a VAE of {} levels", widths.len());
                return Err(unsupported(file, what, &format!("whose VAE has {LEVELS}")));
            }
            for &width in widths {
                if !check_size(file, "width", width, MAX_SIZE)?.is_multiple_of(groups) {
                    return Err(Error::damaged(
                        file,
                        format!("{groups} groups cannot share {width} channels"),
                    ));
                }
            }
        }
        match self.scaling {
            LatentScaling::BatchNorm { eps } => check_above(file, ("batch norm epsilon", eps.into(), 0.0))?,
            LatentScaling::Affine { shift, .. } if !shift.is_finite() => {
                return Err(Error::damaged(file, format!("its shift factor is {shift}")));
            }
            LatentScaling::Affine { factor, .. } => {
                check_above(file, ("scaling factor", factor.into(), 0.0))?
            }
        }
        Ok(self)
    }

    pub(super) fn check_fit(&self, file: &str, transformer: &Transformer) -> Result<()> {
        let (channels, has_batch_norm, owner) = match transformer {
            Transformer::Flux2(config) => (config.channels, true, "Flux.2"),
            Transformer::ZImage(config) => (config.channels * PATCH_AREA, false, "Z-Image or Flux.1"),
        };
        let fault = if self.latent_channels * PATCH_AREA != channels {
            let wanted = channels as f64 / PATCH_AREA as f64;
            format!("has {} latent channels, but the model needs {wanted}", self.latent_channels)
        } else if matches!(self.scaling, LatentScaling::BatchNorm { .. }) != has_batch_norm {
            "scales its latents in another way than the model needs".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("{file} {fault}; name the VAE of {owner} with --vae")))
    }
}

/// From LDM's names, which Black Forest Labs keep. Those of diffusers stay as they are.
fn in_diffusers(name: &str) -> String {
    let Some((half @ ("encoder" | "decoder"), rest)) = name.split_once('.') else { return name.to_owned() };
    if rest.starts_with("quant_conv.") || rest.starts_with("post_quant_conv.") {
        return rest.to_owned();
    }
    let rest = rest.replace(".nin_shortcut.", ".conv_shortcut.");
    let in_level = || {
        let (list, rest) = rest.split_once('.')?;
        let (level, rest) = rest.split_once('.')?;
        let level: usize = level.parse().ok()?;
        // LDM numbers the decoder's levels from the picture's side, and diffusers as they run.
        let level = match list {
            "down" => level,
            "up" => (LEVELS - 1).checked_sub(level).unwrap_or(level),
            _ => return None,
        };
        Some(format!("{list}_blocks.{level}.{}", translated(&IN_LEVEL, rest)))
    };
    format!("{half}.{}", in_level().unwrap_or_else(|| translated(&MODULES, &rest)))
}
