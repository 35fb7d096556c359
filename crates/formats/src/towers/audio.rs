//! The settings and tensors of Gemma 4's audio tower, whichever converter renamed or reordered them.

use pewter_graph::Weight;
use serde_json::Value;

use super::{TowerFiles, are_sane, is_positive, mmproj_name};
use crate::gguf::Metadata;
use crate::{Error, Fields, Result, Weights};

const EPS: f32 = 1e-6;

/// The feature extractor's settings, as every published model has them. Absence counts as these.
const EXTRACTOR: [(&str, f64); 11] = [
    ("feature_size", 128.0),
    ("sampling_rate", 16_000.0),
    ("frame_length", 320.0),
    ("hop_length", 160.0),
    ("fft_length", 512.0),
    ("min_frequency", 0.0),
    ("max_frequency", 8000.0),
    ("preemphasis", 0.0),
    ("dither", 0.0),
    ("input_scale_factor", 1.0),
    ("mel_floor", 0.001),
];

/// The same for the tower. An mmproj file records none of these.
const TOWER: [(&str, f64); 6] = [
    ("attention_chunk_size", 12.0),
    ("attention_context_left", 13.0),
    ("attention_context_right", 0.0),
    ("attention_logit_cap", 50.0),
    ("residual_weight", 0.5),
    ("gradient_clipping", 1e10),
];

/// How a name starts in a published model, and in an mmproj file.
const OUTSIDE_LAYERS: [(&str, &str); 7] = [
    ("audio_tower.subsample_conv_projection.layer0.conv.", "a.conv1d.0."),
    ("audio_tower.subsample_conv_projection.layer0.norm.", "a.conv1d.0.norm."),
    ("audio_tower.subsample_conv_projection.layer1.conv.", "a.conv1d.1."),
    ("audio_tower.subsample_conv_projection.layer1.norm.", "a.conv1d.1.norm."),
    ("audio_tower.subsample_conv_projection.input_proj_linear.", "a.input_projection."),
    ("audio_tower.output_proj.", "a.pre_encode.out."),
    ("embed_audio.embedding_projection.", "mm.a.input_projection."),
];

/// The same, within a layer.
const IN_LAYER: [(&str, &str); 22] = [
    ("feed_forward1.pre_layer_norm.", "ffn_norm."),
    ("feed_forward1.ffw_layer_1.", "ffn_up."),
    ("feed_forward1.ffw_layer_2.", "ffn_down."),
    ("feed_forward1.post_layer_norm.", "ffn_post_norm."),
    ("norm_pre_attn.", "attn_pre_norm."),
    ("self_attn.q_proj.", "attn_q."),
    ("self_attn.k_proj.", "attn_k."),
    ("self_attn.v_proj.", "attn_v."),
    ("self_attn.relative_k_proj.", "attn_k_rel."),
    ("self_attn.per_dim_scale", "per_dim_scale.weight"),
    ("self_attn.post.", "attn_out."),
    ("norm_post_attn.", "attn_post_norm."),
    // The converter does give this one's name to the next norm, and the other way round.
    ("lconv1d.pre_layer_norm.", "conv_norm."),
    ("lconv1d.conv_norm.", "norm_conv."),
    ("lconv1d.linear_start.", "conv_pw1."),
    ("lconv1d.depthwise_conv1d.", "conv_dw."),
    ("lconv1d.linear_end.", "conv_pw2."),
    ("feed_forward2.pre_layer_norm.", "ffn_norm_1."),
    ("feed_forward2.ffw_layer_1.", "ffn_up_1."),
    ("feed_forward2.ffw_layer_2.", "ffn_down_1."),
    ("feed_forward2.post_layer_norm.", "ffn_post_norm_1."),
    ("norm_out.", "ln2."),
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AudioConfig {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    /// Of the two convolutions that come first.
    pub channels: [usize; 2],
    /// The length of each layer's convolution over time.
    pub kernel_size: usize,
    /// Before the projection to the language model's width.
    pub out_width: usize,
    pub eps: f32,
    pub clamps: bool,
}

impl TowerFiles {
    /// `None` if there is no audio tower.
    pub fn audio(&self) -> Result<Option<AudioConfig>> {
        let config = match (self.metadata(), self.0.json()) {
            (Some(metadata), _) => self.audio_in_mmproj(metadata)?,
            (None, Some(json)) if json["model_type"] == "gemma4" && self.holds("audio_tower") => {
                let file = self.0.path().join("config.json").display().to_string();
                Fields::new(&file, json)?.object("audio_config")?.map(audio_in_folder).transpose()?
            }
            _ => None,
        };
        let Some(config @ AudioConfig { layers, width, heads, channels, kernel_size, out_width, eps, .. }) =
            config
        else {
            return Ok(None);
        };
        let is_gemmas =
            |(_, json): &(String, Value)| json["feature_extractor_type"] == "Gemma4AudioFeatureExtractor";
        if let Some((file, json)) = self.processor("feature_extractor")?.filter(is_gemmas) {
            let extractor = Fields::new(&file, &json)?;
            require_usual(extractor, &EXTRACTOR)?;
            if extractor.value("per_bin_mean").or(extractor.value("per_bin_stddev")).is_some() {
                return Err(unsupported(&file, "whose features are standardised"));
            }
        }
        let sizes = [layers, width, heads, channels[0], channels[1], kernel_size, out_width];
        if !(are_sane(&sizes) && width % (2 * heads) == 0 && is_positive(eps)) {
            let name = self.0.path().display().to_string();
            return Err(Error::damaged(
                &name,
                format!("its audio tower's settings make no sense ({config:?})"),
            ));
        }
        Ok(Some(config))
    }

    pub fn audio_weights(&self) -> Weights<'_> {
        self.weights(in_mmproj)
    }

    /// The `weight` of a 3x3 convolution, as `[outputs, inputs, 3, 3]`. MLX keeps the inputs last.
    pub fn audio_filters(&self, convolution: &Weights, [inputs, outputs]: [usize; 2]) -> Result<Weight> {
        let dims = [outputs, inputs, 3, 3];
        convolution.get("weight", &dims).or_else(|error| {
            let stored = convolution.get("weight", &[outputs, 3, 3, inputs]).map_err(|_| error)?.to_f32()?;
            let filters = stored.chunks(9 * inputs);
            let values =
                filters.flat_map(|filter| (0..9 * inputs).map(|at| filter[at % 9 * inputs + at / 9]));
            Ok(Weight::from_f32("weight", &dims, &Vec::from_iter(values))?)
        })
    }

    /// What each element of a query is multiplied by: a softplus, which an mmproj file has taken already.
    pub fn audio_query_scales(&self, attention: &Weights, head_dim: usize) -> Result<Vec<f32>> {
        let stored = attention.get("per_dim_scale", &[head_dim])?.to_f32()?;
        let softplus = |x: f32| x.max(0.0) + (-x.abs()).exp().ln_1p();
        Ok(if self.metadata().is_some() { stored } else { stored.into_iter().map(softplus).collect() })
    }

    fn audio_in_mmproj(&self, metadata: &Metadata) -> Result<Option<AudioConfig>> {
        if metadata.get("clip.has_audio_encoder")? != Some(true) {
            return Ok(None);
        }
        let projector =
            metadata.get::<&str>("clip.audio.projector_type")?.or(metadata.get("clip.projector_type")?);
        if projector != Some("gemma4a") {
            return Err(unsupported(
                metadata.file(),
                &format!("of the kind {:?}", projector.unwrap_or_default()),
            ));
        }
        if let Some(bins) = metadata.get::<usize>("clip.audio.num_mel_bins")?.filter(|&bins| bins != 128) {
            return Err(unsupported(metadata.file(), &format!("with {bins} mel bins")));
        }
        let tensors = self.0.tensors();
        let dims =
            |name: &str| tensors.entries().find(|entry| entry.name == name).map(|entry| &entry.dims[..]);
        let rows = |name: &str| dims(name).and_then(<[usize]>::first).copied().unwrap_or(0);
        let layers = metadata.require("clip.audio.block_count")?;
        self.refuse_unknown("a", layers, &IN_LAYER, &OUTSIDE_LAYERS)?;
        Ok(Some(AudioConfig {
            layers,
            width: metadata.require("clip.audio.embedding_length")?,
            heads: metadata.require("clip.audio.attention.head_count")?,
            channels: [rows("a.conv1d.0.weight"), rows("a.conv1d.1.weight")],
            kernel_size: dims("a.blk.0.conv_dw.weight").and_then(<[usize]>::last).copied().unwrap_or(0),
            out_width: rows("a.pre_encode.out.weight"),
            // Until May 2026 llama.cpp's converter wrote Gemma 3n's 1e-5 here, whatever the config said.
            eps: metadata
                .get("clip.audio.attention.layer_norm_epsilon")?
                .filter(|&eps| eps != 1e-5)
                .unwrap_or(EPS),
            clamps: tensors.contains("a.blk.0.attn_q.input_min"),
        }))
    }
}

fn audio_in_folder(audio: Fields) -> Result<AudioConfig> {
    require_usual(audio, &TOWER)?;
    if let Some(other) = audio.get::<&str>("hidden_act")?.filter(|&activation| activation != "silu") {
        return Err(unsupported(audio.file(), &format!("with the activation {other:?}")));
    }
    let size = |key: &str, usual: usize| audio.get(key).map(|size| size.unwrap_or(usual));
    Ok(AudioConfig {
        layers: size("num_hidden_layers", 12)?,
        width: size("hidden_size", 1024)?,
        heads: size("num_attention_heads", 8)?,
        channels: audio.get("subsampling_conv_channels")?.unwrap_or([128, 32]),
        kernel_size: size("conv_kernel_size", 5)?,
        out_width: size("output_proj_dims", 1536)?,
        eps: audio.get("rms_norm_eps")?.unwrap_or(EPS),
        clamps: audio.get("use_clipped_linears")?.unwrap_or(true),
    })
}

fn require_usual(settings: Fields, usual: &[(&str, f64)]) -> Result<()> {
    for &(key, usual) in usual {
        if let Some(other) = settings.get::<f64>(key)?.filter(|&value| value != usual) {
            return Err(unsupported(settings.file(), &format!("whose {key} is {other} and not {usual}")));
        }
    }
    Ok(())
}

fn in_mmproj(name: &str) -> String {
    mmproj_name(name, "a", &["audio_tower.layers."], &IN_LAYER, &OUTSIDE_LAYERS)
}

fn unsupported(file: &str, what: &str) -> Error {
    Error::Unsupported(format!(
        "{file} has an audio tower {what}, which is not supported; use that of Gemma 4"
    ))
}
