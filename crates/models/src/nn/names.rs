//! Translates the names of tensors from one format to another.
//!
//! Language models name them as transformers does, without its leading `model.`.

use std::ops::Range;

use pewter_formats::{Naming, Tensors};

use crate::Exceptions;

/// Modules or tensors under one naming and under another.
pub type NameTable = Names<'static>;
type Names<'a> = &'a [(&'a str, &'a str)];

/// `name`, with the module that it starts with replaced by the first row of `table` that has it.
pub fn translated(table: Names, name: &str) -> String {
    let found = table.iter().find_map(|(from, to)| Some(format!("{to}{}", after_module(name, from)?)));
    found.unwrap_or_else(|| name.to_owned())
}

/// The same for a model with `lists` of layers, each under both names and with the table for one layer.
pub fn translated_in(table: Names, lists: &[(&str, &str, Names)], name: &str) -> String {
    let in_layer = lists.iter().find_map(|&(from, to, table)| {
        let (index, rest) = split_layer(name, from)?;
        Some(format!("{to}.{index}.{}", translated(table, rest)))
    });
    in_layer.unwrap_or_else(|| translated(table, name))
}

/// What follows `module` in the name of a tensor within it.
pub fn after_module<'a>(name: &'a str, module: &str) -> Option<&'a str> {
    name.strip_prefix(module).filter(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// The number of the layer of `list` that a tensor is in, and its name within that layer.
pub fn split_layer<'a>(name: &'a str, list: &str) -> Option<(&'a str, &'a str)> {
    name.strip_prefix(list)?.strip_prefix('.')?.split_once('.')
}

const GLOBALS: NameTable = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    // Only GGUF has it: what each RoPE frequency is divided by.
    ("rope_divisors", "rope_freqs"),
];

/// Under `layers.N` in a model and under `blk.N` in a GGUF.
const IN_LAYER: NameTable = &[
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
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
];

/// What comes before a decoder's tensors in a folder: alone, or beside towers.
const PREFIXES: [&str; 5] =
    ["model.", "", "model.language_model.", "model.text_model.", "language_model.model."];

pub struct FolderNaming {
    /// It comes before everything but the output head, which lies beside any `model` that it ends with.
    pub prefix: &'static str,
    pub in_layer: Vec<(&'static str, &'static str)>,
    pub other_parts: &'static [&'static str],
    pub is_less_one: fn(&str) -> bool,
    /// Those that predict further tokens.
    pub draft_layers: Range<usize>,
}

pub fn folder_prefix(tensors: &Tensors) -> &'static str {
    let has_table = |prefix: &&str| tensors.contains(&format!("{prefix}embed_tokens.weight"));
    PREFIXES.into_iter().find(has_table).unwrap_or(PREFIXES[0])
}

/// The rows of `table` whose module the folder has. transformers has saved some under more than one name.
pub fn found_in(tensors: &Tensors, table: NameTable) -> Vec<(&'static str, &'static str)> {
    let is_found = |(_, module): &(&str, &str)| {
        let (module, tensor) = (format!(".{module}."), format!(".{module}"));
        tensors.names().any(|name| name.contains(&module) || name.ends_with(&tensor))
    };
    table.iter().copied().filter(is_found).collect()
}

impl Naming for FolderNaming {
    fn name_in_file(&self, name: &str) -> String {
        let name = translated_in(&[], &[("layers", "layers", &self.in_layer)], name);
        let of_head = if self.prefix.ends_with(".model.") { "language_model." } else { "" };
        format!("{}{name}", if name.starts_with("lm_head.") { of_head } else { self.prefix })
    }

    fn is_redundant(&self, name: &str) -> bool {
        let layer =
            name.strip_prefix(self.prefix).and_then(|name| split_layer(name, "layers")?.0.parse().ok());
        layer.is_some_and(|layer| self.draft_layers.contains(&layer))
            || name.ends_with(".rotary_emb.inv_freq")
            || is_in(self.other_parts, name)
    }

    fn is_less_one(&self, name: &str) -> bool {
        (self.is_less_one)(name)
    }
}

pub struct GgufNaming {
    pub exceptions: &'static Exceptions,
    pub layers: usize,
}

impl GgufNaming {
    /// Whether a model of this architecture could ask for the tensor.
    pub fn is_known(&self, name: &str) -> bool {
        let (in_layer, name) = split_layer(name, "blk").map_or((false, name), |(_, name)| (true, name));
        let mut parts = self.names(in_layer).filter_map(|(_, known)| name.strip_prefix(known));
        parts.any(|part| ["", ".weight", ".bias"].contains(&part))
    }

    /// The architecture's own, and the usual ones that those do not replace.
    fn names(&self, in_layer: bool) -> impl Iterator<Item = &(&'static str, &'static str)> {
        let Exceptions { gguf_globals, gguf_in_layer, .. } = *self.exceptions;
        let (own, usual) = if in_layer { (gguf_in_layer, IN_LAYER) } else { (gguf_globals, GLOBALS) };
        let of_mamba = if in_layer && self.exceptions.has_mamba { super::Mamba::IN_GGUF } else { &[] };
        own.iter()
            .chain(of_mamba)
            .chain(usual.iter().filter(move |(name, _)| own.iter().all(|(other, _)| other != name)))
    }
}

impl Naming for GgufNaming {
    fn name_in_file(&self, name: &str) -> String {
        let table = |in_layer: bool| Vec::from_iter(self.names(in_layer).copied());
        translated_in(&table(false), &[("layers", "blk", &table(true))], name)
    }

    fn is_redundant(&self, name: &str) -> bool {
        let layer = split_layer(name, "blk").and_then(|(layer, _)| layer.parse().ok());
        let is_draft = self.exceptions.gguf_draft_layers && layer.is_some_and(|at: usize| at >= self.layers);
        // Early converters copied `rotary_emb.inv_freq`.
        let is_rope_table = name.trim_end_matches(".weight").ends_with(".attn_rot_embd");
        is_draft || is_rope_table || is_in(self.exceptions.other_parts, name)
    }
}

fn is_in(parts: &[&str], name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    parts.iter().any(|part| name.starts_with(part))
}
