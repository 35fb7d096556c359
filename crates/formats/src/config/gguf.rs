//! A decoder's settings in a GGUF: the keys under its architecture's name, and what its tensors show.

use pewter_graph::RopePairs;

use super::{
    Architecture, Biases, DecoderConfig, Extras, LayerConfig, MAX_LAYERS, ROPE_THETA, RopeConfig,
    RopeScaling, YARN_BETA_FAST, YARN_BETA_SLOW, check_size, gemma4, qwen3_5, unsupported, unsupported_rope,
    yarn_attention_factor,
};
use crate::gguf::{FromValue, Header, Metadata, Strings, Value};
use crate::names::{Naming, is_known_in_gguf};
use crate::weights::unused_tensors;
use crate::{Error, Naming as _, Result, TensorEntry};

/// Keys that change what other architectures compute. Writers put 0, or 1 for a factor, where one is off.
const FOREIGN_TERMS: [&str; 7] = [
    "attn_logit_softcapping",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "attention.temperature_scale",
    "use_parallel_residual",
    "rope.scaling.alpha",
    "swin_norm",
];
const FOREIGN_FACTORS: [&str; 6] = [
    "logit_scale",
    "embedding_scale",
    "residual_scale",
    "attention.output_scale",
    "attention.value_scale",
    "num_loops",
];

pub(super) struct Keys<'a> {
    pub metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn value(&self, key: &str) -> Option<&'a Value> {
        self.metadata.value(&format!("{}.{key}", self.architecture))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&format!("{}.{key}", self.architecture))
    }

    /// A size that is given once, or for each of `count` layers.
    pub fn each_layer(&self, key: &str, count: usize) -> Result<Vec<usize>> {
        match self.value(key) {
            Some(Value::Integers(sizes)) if sizes.len() == count => {
                Ok(sizes.iter().map(|&size| size as usize).collect())
            }
            _ => Ok(vec![self.require(key)?; count]),
        }
    }

    /// One that is the same in every layer that has it. Ollama gives linear attention 0 KV heads.
    fn uniform(&self, key: &str, count: usize) -> Result<usize> {
        let mut sizes = self.each_layer(key, count)?;
        if self.architecture == "qwen35" && sizes.iter().any(|&size| size != 0) {
            sizes.retain(|&size| size != 0);
        }
        let differs =
            || unsupported(self.metadata.file(), format!("a {key} for each layer"), "whose layers share it");
        sizes.iter().all(|&size| size == sizes[0]).then_some(sizes[0]).ok_or_else(differs)
    }

    /// Writers put 0 for a setting that is off.
    pub fn nonzero<T: FromValue<'a> + Default + PartialEq>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.get(key)?.filter(|value| *value != T::default()))
    }
}

impl DecoderConfig {
    /// Reads the header of a GGUF, the first if it is split; an error says why the model cannot run.
    pub fn from_gguf_header(header: &Header) -> Result<Self> {
        Self::from_gguf(&header.metadata, &Vec::from_iter(&header.tensors))
    }

    pub(crate) fn from_gguf(metadata: &Metadata, tensors: &[&TensorEntry]) -> Result<Self> {
        let file = metadata.file();
        let keys = Keys { metadata, architecture: metadata.require("general.architecture")? };
        let architecture = Architecture::from_name(file, keys.architecture)?;
        refuse_variants(&keys, architecture)?;
        check_types(metadata, tensors)?;

        let find = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        let vocabulary = match find("token_embd.weight").and_then(|table| table.dims.first()) {
            Some(&rows) => rows,
            None if metadata.value("tokenizer.ggml.tokens").is_none() => keys.require("vocab_size")?,
            None => metadata.require::<&Strings>("tokenizer.ggml.tokens")?.len(),
        };
        let width: usize = keys.require("embedding_length")?;
        let heads: usize = keys.require("attention.head_count")?;
        let head_dim = keys.get("attention.key_length")?.unwrap_or(width / heads.max(1));
        if keys.get("attention.value_length")?.is_some_and(|value_dim: usize| value_dim != head_dim) {
            return Err(unsupported(file, "keys and values of different sizes", "in which they are equal"));
        }
        let context = keys.require("context_length")?;
        let layers = layers(&keys)?;
        let ffn_width = match architecture {
            Architecture::Gemma4 => keys.each_layer("feed_forward_length", layers.len())?[0],
            _ => keys.uniform("feed_forward_length", layers.len())?,
        };
        let kv_heads = "attention.head_count_kv";
        let mut decoder = Self {
            architecture,
            vocabulary,
            width,
            ffn_width,
            heads,
            kv_heads: keys.value(kv_heads).map_or(Ok(heads), |_| keys.uniform(kv_heads, layers.len()))?,
            head_dim,
            layers,
            context,
            norm_eps: keys.require("attention.layer_norm_rms_epsilon")?,
            rope: rope(&keys, architecture, head_dim, context as f64)?,
            biases: Biases {
                qkv: find("blk.0.attn_q.bias").is_some(),
                attention_output: find("blk.0.attn_output.bias").is_some(),
                mlp: find("blk.0.ffn_up.bias").is_some(),
            },
            tied_embeddings: find("output.weight").is_none(),
            extras: Extras::None,
        };
        // Converters, Ollama's among them, have derived this from the width although the heads have their own size.
        if architecture == Architecture::Llama && decoder.rope.dims == width / heads.max(1) {
            decoder.rope.dims = head_dim;
        }
        let usual_scale =
            if architecture == Architecture::Gemma4 { 1.0 } else { (head_dim as f64).powf(-0.5) };
        if keys.nonzero("attention.scale")?.is_some_and(|scale: f64| (scale / usual_scale - 1.0).abs() > 1e-6)
        {
            return Err(unsupported(file, "its own attention.scale", "without it"));
        }
        match architecture {
            Architecture::Qwen3_5 => qwen3_5::add_gguf(&mut decoder, &keys)?,
            Architecture::Gemma4 => gemma4::add_gguf(&mut decoder, &keys)?,
            _ => {}
        }
        let naming = Naming::Gguf { architecture, layers: decoder.layers.len() };
        let names = tensors.iter().map(|tensor| tensor.name.as_str());
        unused_tensors(
            file,
            names.filter(|name| !is_known_in_gguf(architecture, name) && !naming.is_redundant(name)),
        )?;
        decoder.validated(file)
    }
}

fn refuse_variants(keys: &Keys, architecture: Architecture) -> Result<()> {
    let file = keys.metadata.file();
    if let Some(kind @ "adapter") = keys.metadata.get("general.type")? {
        return Err(Error::Unsupported(format!("{file} is an {kind}, not a model; merge it into its model")));
    }
    if let Some(experts) = keys.nonzero::<usize>("expert_count")? {
        return Err(unsupported(file, format!("a mixture of {experts} experts"), "without experts"));
    }
    if keys.get("attention.causal")? == Some(false) {
        return Err(unsupported(file, "attention in both directions", "that generates text"));
    }
    let is_on = |key: &&str| match keys.value(key) {
        Some(Value::Integer(number)) => *number != 0,
        Some(Value::Float(number)) => *number != 0.0,
        Some(Value::Bool(flag)) => *flag,
        other => other.is_some(),
    };
    let is_not_one = |key: &&str| !matches!(keys.value(key), Some(Value::Integer(1) | Value::Float(1.0)));
    let cap = (architecture != Architecture::Gemma4).then_some("final_logit_softcapping");
    let factors = FOREIGN_FACTORS.into_iter().filter(is_not_one);
    if let Some(key) = FOREIGN_TERMS.into_iter().chain(cap).chain(factors).find(is_on) {
        return Err(unsupported(file, key, "without it"));
    }
    let activations: &[&str] = match architecture {
        Architecture::Gemma4 => &["gelu_pytorch_tanh", "gelu", "geglu"],
        _ => &["silu", "swish", "swiglu"],
    };
    if let Some(other) = keys.get::<&str>("hidden_activation")?.filter(|name| !activations.contains(name)) {
        return Err(unsupported(
            file,
            format!("the activation {other:?}"),
            &format!("with {}", activations[0]),
        ));
    }
    if let Some(Value::Bools(rotates)) = keys.value("attention.rope_pattern")
        && rotates.contains(&false)
    {
        return Err(unsupported(file, "layers without RoPE", "whose layers all have it"));
    }
    Ok(())
}

fn check_types(metadata: &Metadata, tensors: &[&TensorEntry]) -> Result<()> {
    let file = metadata.file();
    // The first file of a split model may hold nothing but metadata.
    if tensors.is_empty() && metadata.get::<usize>("split.tensors.count")?.unwrap_or(0) == 0 {
        return Err(Error::Invalid(format!("{file} holds a vocabulary but no weights; name a model's file")));
    }
    tensors.iter().try_for_each(|tensor| tensor.dtype(file).map(drop))
}

fn layers(keys: &Keys) -> Result<Vec<LayerConfig>> {
    let file = keys.metadata.file();
    let count = check_size(file, "number of layers", keys.require("block_count")?, MAX_LAYERS)?;
    let window = keys.nonzero("attention.sliding_window")?;
    match keys.value("attention.sliding_window_pattern") {
        None => Ok(vec![LayerConfig { window }; count]),
        Some(Value::Bools(slides)) if slides.len() == count => {
            Ok(slides.iter().map(|&slides| LayerConfig { window: window.filter(|_| slides) }).collect())
        }
        Some(_) => Err(unsupported(file, "this sliding_window_pattern", "that has a flag for each layer")),
    }
}

fn rope(keys: &Keys, architecture: Architecture, head_dim: usize, context: f64) -> Result<RopeConfig> {
    let file = keys.metadata.file();
    let factor = keys.nonzero("rope.scaling.factor")?.or(keys.nonzero("rope.scale_linear")?);
    let (scaling, attention_factor) = match (keys.get("rope.scaling.type")?, factor) {
        (Some("none"), _) | (None | Some("linear"), None) => (RopeScaling::None, 1.0),
        (None | Some("linear"), Some(factor)) => (RopeScaling::Linear { factor }, 1.0),
        (Some("yarn"), _) => yarn(keys, context)?,
        (Some(other), _) => return Err(unsupported_rope(file, other)),
    };
    Ok(RopeConfig {
        theta: keys.get("rope.freq_base")?.unwrap_or(ROPE_THETA),
        dims: keys.get("rope.dimension_count")?.unwrap_or(head_dim),
        pairs: match architecture {
            // The converter interleaves the two halves of each head of q and k.
            Architecture::Llama | Architecture::Mistral => RopePairs::Adjacent,
            _ => RopePairs::Halves,
        },
        scaling,
        attention_factor: attention_factor * keys.get("rope.scaling.attn_factor")?.unwrap_or(1.0),
    })
}

fn yarn(keys: &Keys, context: f64) -> Result<(RopeScaling, f64)> {
    // llama.cpp writes -1 for its default, which is 1.
    if keys.get("rope.scaling.yarn_ext_factor")?.is_some_and(|mix: f64| mix >= 0.0 && mix != 1.0) {
        return Err(unsupported(keys.metadata.file(), "a yarn_ext_factor other than 1", "with plain YaRN"));
    }
    let factor = keys.require("rope.scaling.factor")?;
    let scaling = RopeScaling::Yarn {
        factor,
        original_context: keys.nonzero("rope.scaling.original_context_length")?.unwrap_or(context),
        beta_fast: keys.nonzero("rope.scaling.yarn_beta_fast")?.unwrap_or(YARN_BETA_FAST),
        beta_slow: keys.nonzero("rope.scaling.yarn_beta_slow")?.unwrap_or(YARN_BETA_SLOW),
        truncate: keys.get("rope.scaling.yarn_truncate")?.unwrap_or(true),
    };
    let mscale_all_dim = keys.get("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
    let fitted = yarn_attention_factor(factor, 1.0) / yarn_attention_factor(factor, mscale_all_dim);
    // The converter copies either of two settings to this key. transformers takes `attention_factor`, which is
    // above 1, in place of the fitted factor. It ignores `attn_factor`, which is 1 or damps that factor.
    let stated = keys.get("rope.scaling.yarn_attn_factor")?.filter(|&stated: &f64| stated > 1.0);
    Ok((scaling, stated.unwrap_or(fitted)))
}
