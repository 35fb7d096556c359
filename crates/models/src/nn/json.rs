//! Reads `config.json`, as model makers publish it and as transformers saves it.

use std::ops::Deref;

use pewter_formats::Fields;
use pewter_formats::settings::{MAX_LAYERS, check_size, expect_activation, refuse_quantization, unsupported};
use pewter_graph::RopePairs;
use serde::Deserialize;

use super::rope::{YARN_BETA_FAST, YARN_BETA_SLOW, yarn_attention_factor};
use super::{Biases, Decoder, RopeConfig, RopeScaling, TextConfig, unsupported_rope};
use crate::{Architecture, Error, Result};

/// What an architecture's config class in transformers has for the keys that a file leaves out.
#[derive(Debug, Clone, Copy)]
pub struct Defaults {
    /// Only a `text_config` may leave it out, as it leaves out all that equals the default.
    pub heads: usize,
    /// `None` is as many as there are heads.
    pub kv_heads: Option<usize>,
    /// Where published files leave it out.
    pub vocabulary: Option<usize>,
    /// Where they have them under other keys.
    pub layers: Option<usize>,
    pub ffn_width: Option<usize>,
    /// `None` is the width over the number of heads.
    pub head_dim: Option<usize>,
    pub context: usize,
    pub norm_eps: f32,
    pub rope_theta: f64,
    pub tied_embeddings: bool,
}

impl Defaults {
    pub const LLAMA: Self = Self {
        heads: 32,
        kv_heads: None,
        vocabulary: None,
        layers: None,
        ffn_width: None,
        head_dim: None,
        context: 2048,
        norm_eps: 1e-6,
        rope_theta: 1e4,
        tied_embeddings: false,
    };
}

/// A decoder's keys: the whole of `config.json`, or its `text_config`.
pub struct JsonConfig<'a> {
    whole: Fields<'a>,
    inner: Option<Fields<'a>>,
    /// The settings of RoPE for one kind of layer.
    own_rope: Option<Fields<'a>>,
    pub pairs: RopePairs,
}

impl<'a> Deref for JsonConfig<'a> {
    type Target = Fields<'a>;

    fn deref(&self) -> &Fields<'a> {
        self.inner.as_ref().unwrap_or(&self.whole)
    }
}

impl<'a> JsonConfig<'a> {
    /// Refuses what no architecture supports.
    pub(crate) fn new(whole: Fields<'a>, inner: Option<Fields<'a>>, decoder: &Architecture) -> Result<Self> {
        let json = Self { whole, inner, own_rope: None, pairs: decoder.rope_order.safetensors };
        let own = decoder.exceptions.quant_method;
        if own.is_none() || whole.get_in("quantization_config", "quant_method")? != own {
            refuse_quantization(whole)?;
        }
        refuse_other_heads(whole)?;
        if json.get("is_causal")? == Some(false)
            || json
                .value("use_bidirectional_attention")
                .is_some_and(|kind| *kind != false && *kind != "vision")
        {
            let instead = "whose tokens see only earlier ones, such as Qwen3 or Gemma 4 E4B";
            return Err(unsupported(json.file(), "attention in both directions", instead));
        }
        Ok(json)
    }

    /// With any towers' settings.
    pub fn whole(&self) -> Fields<'a> {
        self.whole
    }

    /// Llama's decoder. The layers from `first_sliding` on have a window, unless `layer_types` lists them.
    pub fn decoder(&self, usual: &Defaults, biases: Biases, first_sliding: Option<usize>) -> Result<Decoder> {
        self.expect_silu()?;
        if self.rope_setting("partial_rotary_factor")?.is_some_and(|share: f64| share != 1.0) {
            return Err(unsupported(self.file(), "a partial_rotary_factor", "that rotates whole heads"));
        }
        let mut config = self.text_config(usual)?;
        let rope = self.rope(&mut config, usual.rope_theta)?;
        let windows = self.windows(config.layers, first_sliding)?;
        Ok(Decoder { config, rope, windows, biases, qk_norm: false, experts: None })
    }

    /// [`Decoder::new`], with RoPE over so much of each head unless the file says otherwise.
    pub fn plain_decoder(&self, usual: &Defaults, rotated: f64) -> Result<Decoder> {
        self.expect_silu()?;
        let mut config = self.text_config(usual)?;
        let rope = self.rope(&mut config, usual.rope_theta)?;
        let dims =
            (rope.dims as f64 * self.rope_setting("partial_rotary_factor")?.unwrap_or(rotated)) as usize;
        Ok(Decoder::new(config, RopeConfig { dims, ..rope }))
    }

    pub fn text_config(&self, defaults: &Defaults) -> Result<TextConfig> {
        let width: usize = self.require("hidden_size")?;
        let heads: usize = match self.inner {
            Some(_) => self.get_or("num_attention_heads", defaults.heads)?,
            None => self.require("num_attention_heads")?,
        };
        let tied = self.whole.get("tie_word_embeddings")?.or(self.get("tie_word_embeddings")?);
        let layers = defaults.layers.map_or_else(|| self.require("num_hidden_layers"), Ok)?;
        Ok(TextConfig {
            layers: check_size(self.file(), "number of layers", layers, MAX_LAYERS)?,
            width,
            ffn_width: match (self.get::<usize>("intermediate_size")?, self.get("moe_intermediate_size")?) {
                (None, Some(of_experts)) => of_experts,
                _ => defaults.ffn_width.map_or_else(|| self.require("intermediate_size"), Ok)?,
            },
            heads,
            kv_heads: self.get_or("num_key_value_heads", defaults.kv_heads.unwrap_or(heads))?,
            head_dim: self.get_or("head_dim", defaults.head_dim.unwrap_or(width / heads.max(1)))?,
            vocabulary: self
                .get("vocab_size")?
                .or(defaults.vocabulary)
                .map_or_else(|| self.require("vocab_size"), Ok)?,
            context: self.get_or("max_position_embeddings", defaults.context)?,
            norm_eps: self.get_or("rms_norm_eps", defaults.norm_eps)?,
            tied_embeddings: tied.unwrap_or(defaults.tied_embeddings),
        })
    }

    pub fn expect_silu(&self) -> Result<()> {
        expect_activation(self.file(), self.get("hidden_act")?, &["silu", "swish"])
    }

    /// By Llama's two keys.
    pub fn biases(&self) -> Result<Biases> {
        let attention = self.flag("attention_bias")?;
        Ok(Biases { qkv: attention, attention_output: attention, mlp: self.flag("mlp_bias")? })
    }

    fn windows(&self, count: usize, first_sliding: Option<usize>) -> Result<Vec<Option<usize>>> {
        // Here `null` switches the window off, while leaving the key out does not.
        let is_on = first_sliding.is_some() && !self.is_null("sliding_window");
        let window = is_on.then(|| self.get_or("sliding_window", 4096)).transpose()?;
        let slides = match self.layers_of_kind("sliding_attention", count)? {
            Some(slides) if slides.contains(&true) && !is_on => {
                return Err(self.wrong("layer_types", "it has sliding layers, but no window is on"));
            }
            Some(slides) => slides,
            None => (0..count).map(|index| first_sliding.is_some_and(|first| index >= first)).collect(),
        };
        Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// Which of `count` layers are of `kind`, where the others have full attention, if `layer_types` lists them.
    pub fn layers_of_kind(&self, kind: &str, count: usize) -> Result<Option<Vec<bool>>> {
        let Some(kinds) = self.get::<Vec<&str>>("layer_types")? else { return Ok(None) };
        let kinds = Vec::from_iter(kinds.into_iter().map(current_layer_type));
        if kinds.len() != count {
            return Err(self.wrong("layer_types", format!("it lists {} layers of {count}", kinds.len())));
        }
        if let Some(other) = kinds.iter().find(|other| ![kind, "full_attention"].contains(other)) {
            let instead = format!("with full_attention and {kind}");
            return Err(unsupported(self.file(), format!("layers of {other:?}"), &instead));
        }
        Ok(Some(kinds.into_iter().map(|other| other == kind).collect()))
    }

    /// The same for one kind of layer, if that has settings of RoPE of its own.
    pub fn of_kind(&self, kind: &str) -> Result<Option<Self>> {
        let own_rope = self.object("rope_parameters")?.map(|all| all.object(kind)).transpose()?.flatten();
        Ok(own_rope.map(|_| Self { own_rope, ..*self }))
    }

    /// Someone who adds `rope_scaling` to a newer config means it, so it comes first.
    fn rope_places(&self) -> Result<[Option<Fields<'a>>; 3]> {
        if self.own_rope.is_some() {
            return Ok([self.own_rope, None, None]);
        }
        Ok([self.object("rope_scaling")?, self.object("rope_parameters")?, Some(**self)])
    }

    /// A key of RoPE, wherever it is.
    pub fn rope_setting<T: Deserialize<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.rope_places()?.iter().flatten().find_map(|place| place.get(key).transpose()).transpose()
    }

    /// The RoPE that all layers share, over whole heads. YaRN raises the context of `config`.
    pub fn rope(&self, config: &mut TextConfig, default_theta: f64) -> Result<RopeConfig> {
        let (places, context) = (self.rope_places()?, config.context as f64);
        let (scaling, attention_factor) = match places[..2].iter().flatten().find(|place| !place.is_empty()) {
            Some(&settings) => {
                let original_context =
                    self.rope_setting("original_max_position_embeddings")?.unwrap_or(context);
                scaling(settings, original_context, context)?
            }
            None => (RopeScaling::None, 1.0),
        };
        let theta = self.rope_setting("rope_theta")?.unwrap_or(default_theta);
        let rope = RopeConfig { theta, dims: config.head_dim, pairs: self.pairs, scaling, attention_factor };
        rope.extend_context(config);
        Ok(rope)
    }
}

/// transformers has renamed two kinds of layer.
pub fn current_layer_type(name: &str) -> &str {
    match name {
        "mamba" => "linear_attention",
        "attention" => "full_attention",
        other => other,
    }
}

fn refuse_other_heads(config: Fields) -> Result<()> {
    let classes: Vec<&str> = config.get("architectures")?.unwrap_or_default();
    let generates = |head: &str| ["CausalLM", "ConditionalGeneration"].contains(&head);
    match classes.iter().find(|class| class.split_once("For").is_some_and(|(_, head)| !generates(head))) {
        Some(class) => Err(unsupported(config.file(), format!("the class {class}"), "that generates text")),
        None => Ok(()),
    }
}

/// The scaling and its attention factor.
fn scaling(settings: Fields, original_context: f64, context: f64) -> Result<(RopeScaling, f64)> {
    let file = settings.file();
    if settings.value("full_attention").or(settings.value("sliding_attention")).is_some() {
        return Err(unsupported(file, "RoPE settings for each kind of layer", "whose layers share them"));
    }
    let scaling = match settings.get("rope_type")?.or(settings.get("type")?) {
        None if settings.value("factor").is_some() => {
            return Err(Error::Invalid(format!(
                "{file} gives a RoPE factor without its kind; add \"rope_type\""
            )));
        }
        None | Some("default") => RopeScaling::None,
        Some("linear") => RopeScaling::Linear { factor: settings.require("factor")? },
        Some("llama3") => RopeScaling::Llama3 {
            factor: settings.require("factor")?,
            original_context,
            low_freq_factor: settings.require("low_freq_factor")?,
            high_freq_factor: settings.require("high_freq_factor")?,
        },
        Some("yarn") => return yarn(settings, original_context, context),
        Some(other) => return Err(unsupported_rope(file, other)),
    };
    Ok((scaling, 1.0))
}

fn yarn(settings: Fields, original_context: f64, context: f64) -> Result<(RopeScaling, f64)> {
    // transformers takes 0 for absent in these.
    let nonzero = |key: &str| Ok::<_, Error>(settings.get::<f64>(key)?.filter(|&value| value != 0.0));
    let factor = settings.get_or("factor", context / original_context)?;
    let fitted = match nonzero("mscale")?.zip(nonzero("mscale_all_dim")?) {
        Some((above, below)) => yarn_attention_factor(factor, above) / yarn_attention_factor(factor, below),
        None => yarn_attention_factor(factor, 1.0),
    };
    let scaling = RopeScaling::Yarn {
        factor,
        original_context,
        beta_fast: nonzero("beta_fast")?.unwrap_or(YARN_BETA_FAST),
        beta_slow: nonzero("beta_slow")?.unwrap_or(YARN_BETA_SLOW),
        truncate: settings.get_or("truncate", true)?,
    };
    Ok((scaling, settings.get_or("attention_factor", fitted)?))
}
