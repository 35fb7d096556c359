//! Granite 4: Mamba-2 in most layers, attention that may have no RoPE, and an MLP with or without experts beside it.

use pewter_formats::Tensors;
use pewter_graph::ScanSizes;

use super::granite;
use super::granite_moe::experts_in_gguf;
use crate::nn::{Biases, Decoder, Defaults, GgufConfig, JsonConfig, Mamba, Mixture};
use crate::{Architecture, Exceptions, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["granitemoehybrid"],
    gguf_names: &["granitehybrid"],
    from_json,
    from_gguf,
    exceptions: Exceptions {
        folder_in_layer: &[
            ("mlp.shared_expert", "shared_mlp"),
            ("mlp.gate", "block_sparse_moe.router.layer"),
            ("mlp.gate", "block_sparse_moe.router"),
            ("mlp", "block_sparse_moe"),
            ("mlp", "shared_mlp"),
        ],
        has_mamba: true,
        rearrange,
        ..Exceptions::NONE
    },
    ..granite::ARCHITECTURE
};

/// Parts the MLP's gate from its `up`.
fn rearrange(model: &str, tensors: &mut Tensors) -> Result<()> {
    const BOTH: &str = "shared_mlp.input_linear.weight";
    for layer in Vec::from_iter(tensors.names().filter_map(|name| name.strip_suffix(BOTH)).map(str::to_owned))
    {
        let Some(both) = tensors.weight(&format!("{layer}{BOTH}"))? else { continue };
        let half = both.rows() / 2;
        tensors.remove(&format!("{layer}{BOTH}"));
        tensors.put(&format!("{layer}shared_mlp.gate_proj.weight"), &both.slice_rows(0..half)?)?;
        tensors.put(&format!("{layer}shared_mlp.up_proj.weight"), &both.slice_rows(half..both.rows())?)?;
    }
    tensors.rename(model, |name| name.replace("shared_mlp.output_linear.", "shared_mlp.down_proj."))
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    Mamba::expect_free_steps(json)?;
    let shared_width = json.get_or("shared_intermediate_size", 1024)?;
    let experts = Mixture {
        shared_width: Some(shared_width),
        ..Mixture::from_json(json, [8, 2], json.require("intermediate_size")?)?
    };
    let decoder = Decoder {
        biases: Biases { mlp: false, ..json.biases()? },
        experts: Some(experts).filter(|experts| experts.count > 0),
        ..json.plain_decoder(&Defaults { ffn_width: Some(shared_width), ..Defaults::LLAMA }, 1.0)?
    };
    let (config, heads) = (decoder.config, json.get_or::<usize>("mamba_n_heads", 128)?);
    let head_dim = config.width.saturating_mul(json.get_or("mamba_expand", 2)?) / heads.max(1);
    let (groups, state_size) = (json.get_or("mamba_n_groups", 1)?, json.get_or("mamba_d_state", 256)?);
    let mamba = Mamba {
        sizes: ScanSizes { heads, head_dim, groups, state_size },
        kernel_size: json.get_or("mamba_d_conv", 4)?,
        conv_bias: json.get_or("mamba_conv_bias", true)?,
        projection_bias: json.flag("mamba_proj_bias")?,
        norm_eps: config.norm_eps,
    };
    let scans = json.layers_of_kind("linear_attention", config.layers)?.unwrap_or(vec![true; config.layers]);
    let mut granite = granite::from_json(json, decoder)?;
    granite.has_rope = json.get("position_embedding_type")? == Some("rope");
    granite.mambas = scans.into_iter().map(|scans| scans.then_some(mamba)).collect();
    Ok(Box::new(granite))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let mut granite = granite::from_gguf(gguf, experts_in_gguf(gguf)?)?;
    let config = granite.decoder.config;
    let mamba = |(index, attends): (usize, bool)| {
        (!attends).then(|| Mamba::from_gguf(gguf, index, config.norm_eps)).transpose()
    };
    granite.mambas =
        gguf.attending_layers(config.layers)?.into_iter().enumerate().map(mamba).collect::<Result<_>>()?;
    Ok(Box::new(granite))
}
