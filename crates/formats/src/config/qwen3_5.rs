//! What Qwen3.5 adds to a decoder's settings.

use super::gguf::Keys;
use super::{DecoderConfig, Extras, MAX_SIZE, check_size, json, unsupported};
use crate::{Error, Fields, Result};

const FULL_INTERVAL: usize = 4;
const ROPE_SECTIONS: [usize; 3] = [11, 11, 10];
const MAX_KERNEL_SIZE: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct Qwen3_5Config {
    /// Which layers have linear attention.
    pub linear: Vec<bool>,
    /// Of those layers.
    pub key_heads: usize,
    pub value_heads: usize,
    pub head_dim: usize,
    pub kernel_size: usize,
    /// The value heads go through the key heads again and again, as llama.cpp's converter orders them.
    pub tiled_heads: bool,
    /// How many of RoPE's pairs follow a token's time, row and column.
    pub rope_sections: [usize; 3],
}

pub(super) fn add_json(decoder: &mut DecoderConfig, config: Fields) -> Result<()> {
    let (file, count) = (config.file(), decoder.layers.len());
    let interval = config.get("full_attention_interval")?.unwrap_or(FULL_INTERVAL);
    let linear = json::layers_of_kind(config, "linear_attention", count, interval)?;
    if config.get("attn_output_gate")? == Some(false) {
        return Err(unsupported(file, "attention without a gate", "with attn_output_gate"));
    }
    if json::rope_setting(config, "mrope_interleaved")? == Some(false) {
        return Err(unsupported(file, "RoPE axes that do not interleave", "with mrope_interleaved"));
    }
    let size = |key: &str, default: usize| Ok::<_, Error>(config.get(key)?.unwrap_or(default));
    let own = Qwen3_5Config {
        linear,
        key_heads: size("linear_num_key_heads", 16)?,
        value_heads: size("linear_num_value_heads", 32)?,
        head_dim: size("linear_key_head_dim", 128)?,
        kernel_size: size("linear_conv_kernel_dim", 4)?,
        tiled_heads: false,
        rope_sections: json::rope_setting(config, "mrope_section")?.unwrap_or(ROPE_SECTIONS),
    };
    let values = size("linear_value_head_dim", 128)?.saturating_mul(own.value_heads);
    decoder.extras = own.validated(file, values)?;
    Ok(())
}

pub(super) fn add_gguf(decoder: &mut DecoderConfig, keys: &Keys) -> Result<()> {
    let file = keys.metadata.file();
    if keys.get("rope.mrope_interleaved")? == Some(false) {
        return Err(unsupported(file, "RoPE axes that do not interleave", "with mrope_interleaved"));
    }
    if let Some(order) = keys.get::<&str>("rope.section_order")?.filter(|&order| order != "tyxz") {
        return Err(unsupported(file, format!("RoPE axes in the order {order:?}"), "with time first"));
    }
    let kv_heads = "attention.head_count_kv";
    let kv_heads =
        keys.value(kv_heads).map(|_| keys.each_layer(kv_heads, decoder.layers.len())).transpose()?;
    let drafting = keys.get("nextn_predict_layers")?.unwrap_or(0);
    let count =
        check_size(file, "number of layers", decoder.layers.len().saturating_sub(drafting), MAX_SIZE)?;
    decoder.layers.truncate(count);
    let interval = keys.get("full_attention_interval")?.unwrap_or(FULL_INTERVAL);
    let linear = match (keys.get::<&[bool]>("attention.recurrent_layers")?, kv_heads) {
        // Ollama marks the linear layers so.
        (None, Some(heads)) if heads.contains(&0) => heads[..count].iter().map(|&heads| heads == 0).collect(),
        (Some(flags), _) => {
            flags.get(..count).ok_or_else(|| Error::damaged(file, "it lists too few layers"))?.to_vec()
        }
        (None, _) => (1..=count).map(|number| !number.is_multiple_of(interval)).collect(),
    };
    let rope_sections = match keys.get::<&[i64]>("rope.dimension_sections")? {
        Some(&[time, rows, columns, ..]) if time.min(rows).min(columns) >= 0 => {
            [time, rows, columns].map(|pairs| pairs as usize)
        }
        Some(_) => return Err(Error::damaged(file, "its RoPE sections are not three counts")),
        None => ROPE_SECTIONS,
    };
    let own = Qwen3_5Config {
        linear,
        key_heads: keys.require("ssm.group_count")?,
        value_heads: keys.require("ssm.time_step_rank")?,
        head_dim: keys.require("ssm.state_size")?,
        kernel_size: keys.require("ssm.conv_kernel")?,
        tiled_heads: keys.get("ssm.v_head_reordered")?.unwrap_or(true),
        rope_sections,
    };
    decoder.extras = own.validated(file, keys.require("ssm.inner_size")?)?;
    Ok(())
}

impl Qwen3_5Config {
    /// `values` is the width of all value heads.
    fn validated(self, file: &str, values: usize) -> Result<Extras> {
        let Self { key_heads, value_heads, head_dim, .. } = self;
        check_size(file, "number of value heads", value_heads, MAX_SIZE)?;
        check_size(file, "convolution's length", self.kernel_size, MAX_KERNEL_SIZE)?;
        if !value_heads.is_multiple_of(key_heads) {
            return Err(Error::damaged(
                file,
                format!("{value_heads} value heads cannot share {key_heads} key heads"),
            ));
        }
        if ![32, 64, 96, 128].contains(&head_dim) || values != value_heads * head_dim {
            let what =
                format!("linear attention with keys of {head_dim} and values of {}", values / value_heads);
            return Err(unsupported(file, what, "in which both are 32, 64, 96 or 128"));
        }
        Ok(Extras::Qwen3_5(self))
    }
}
