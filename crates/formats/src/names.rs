//! Models name tensors as transformers does, without its leading `model.`; this finds them in a file.

/// The name in a model and in a GGUF.
const GLOBAL: [(&str, &str); 4] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    // Only GGUF has it: what each RoPE frequency is divided by.
    ("rope_divisors", "rope_freqs"),
];

/// The name under `layers.N` in a model and under `blk.N` in a GGUF.
const IN_LAYER: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

#[derive(Debug, Clone, Copy)]
pub(crate) enum Naming {
    Gguf,
    /// `prefix` comes before everything but the output head.
    Transformers {
        prefix: &'static str,
    },
}

impl Naming {
    pub fn name_in_file(self, name: &str) -> String {
        match self {
            Self::Gguf => gguf_name(name).unwrap_or_else(|| name.to_owned()),
            Self::Transformers { .. } if name.starts_with("lm_head.") => name.to_owned(),
            Self::Transformers { prefix } => format!("{prefix}{name}"),
        }
    }

    /// Whether a tensor is a cached table that the reference implementation computes anew.
    pub fn is_redundant(self, name_in_file: &str) -> bool {
        matches!(self, Self::Transformers { .. }) && name_in_file.ends_with(".rotary_emb.inv_freq")
    }

    /// Whether some model could ask for this tensor.
    pub fn is_known_in_gguf(name: &str) -> bool {
        let Some((module, "weight" | "bias")) = name.rsplit_once('.') else { return false };
        let (table, module) = match split_layer(module, "blk.") {
            Some((_, module)) => (&IN_LAYER[..], module),
            None => (&GLOBAL[..], module),
        };
        table.iter().any(|&(_, known)| known == module)
    }
}

fn gguf_name(name: &str) -> Option<String> {
    let translate = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|(known, _)| *known == module).map(|&(_, translated)| translated)
    };
    let (module, part) = name.rsplit_once('.')?;
    Some(match split_layer(module, "layers.") {
        Some((layer, module)) => format!("blk.{layer}.{}.{part}", translate(&IN_LAYER, module)?),
        None => format!("{}.{part}", translate(&GLOBAL, module)?),
    })
}

fn split_layer<'a>(name: &'a str, prefix: &str) -> Option<(&'a str, &'a str)> {
    name.strip_prefix(prefix)?.split_once('.')
}
