//! Nemotron-H and Nemotron 3. A layer is only one of these: Mamba-2, attention without RoPE, an MLP or experts. The last
//! two have a squared ReLU and no gate.

use pewter_formats::Tensors;
use pewter_formats::settings::{MAX_SIZE, check_size, expect_activation, unsupported};
use pewter_graph::RopePairs::Halves;
use pewter_graph::{Activation, Gating, ScanSizes, Scoring, Tensor};

use crate::nn::{
    AttentionMode, Block, Decoder, Defaults, GgufConfig, JsonConfig, Mamba, Mixture, ROPE_THETA, Recorder,
    RopeConfig, TextConfig, current_layer_type,
};
use crate::{Architecture, Exceptions, Model, Result, RopeOrder};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["nemotron_h"],
    gguf_names: &["nemotron_h", "nemotron_h_moe"],
    rope_order: RopeOrder { safetensors: Halves, gguf: Halves },
    from_json,
    from_gguf,
    towers: &[],
    exceptions: Exceptions {
        gguf_in_layer: &[
            ("mlp.fc1_latent_proj", "ffn_latent_down"),
            ("mlp.fc2_latent_proj", "ffn_latent_up"),
        ],
        folder_in_layer: &[
            ("input_layernorm", "norm"),
            ("mamba", "mixer"),
            ("self_attn", "mixer"),
            ("mlp.shared_expert", "mixer.shared_experts"),
            ("mlp", "mixer"),
        ],
        gguf_draft_layers: true,
        has_mamba: true,
        other_parts: &["mtp."],
        rearrange,
        ..Exceptions::NONE
    },
};

const DEFAULTS: Defaults =
    Defaults { kv_heads: Some(8), head_dim: Some(128), context: 4096, ..Defaults::LLAMA };

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layer {
    Mamba(Mamba),
    Attention,
    Mlp,
    Experts,
}

#[derive(Debug)]
struct Nemotron {
    decoder: Decoder,
    layers: Vec<Layer>,
    /// The width that the experts take and give, if not the model's.
    latent_width: Option<usize>,
}

fn rearrange(model: &str, tensors: &mut Tensors) -> Result<()> {
    let usual = [("backbone.", "model."), (".embeddings.", ".embed_tokens."), (".norm_f.", ".norm.")];
    tensors.rename(model, |name| {
        usual.iter().fold(name.to_owned(), |name, (own, usual)| name.replacen(own, usual, 1))
    })
}

fn model(
    config: TextConfig,
    layers: Vec<Layer>,
    experts: Option<Mixture>,
    latent_width: Option<usize>,
) -> Box<dyn Model> {
    let gating = Gating::Plain(Activation::ReluSquared);
    let experts = experts.map(|experts| Mixture { gating, has_gate: false, ..experts });
    let decoder =
        Decoder { experts, ..Decoder::new(config, RopeConfig::plain(ROPE_THETA, config.head_dim, Halves)) };
    Box::new(Nemotron { decoder, layers, latent_width })
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    expect_activation(json.file(), json.get("mlp_hidden_act")?, &["relu2"])?;
    expect_activation(json.file(), json.get("mamba_hidden_act")?, &["silu"])?;
    ["attention_bias", "mlp_bias", "use_bias"].into_iter().try_for_each(|key| json.expect(key, false))?;
    Mamba::expect_free_steps(json)?;
    let mamba = Mamba {
        sizes: ScanSizes {
            heads: json.get_or("mamba_num_heads", 128)?,
            head_dim: json.get_or("mamba_head_dim", 64)?,
            groups: json.get_or("n_groups", 8)?,
            state_size: json.get_or("ssm_state_size", 128)?,
        },
        kernel_size: json.get_or("conv_kernel", 4)?,
        conv_bias: json.get_or("use_conv_bias", true)?,
        projection_bias: false,
        norm_eps: json.get_or("layer_norm_epsilon", 1e-5)?,
    };
    let kinds: Vec<&str> = match json.get("layers_block_type")? {
        Some(kinds) => kinds,
        None => json.require::<&str>("hybrid_override_pattern")?.split_inclusive(|_| true).collect(),
    };
    let layer = |kind: &&str| match current_layer_type(kind) {
        "M" | "linear_attention" => Ok(Layer::Mamba(mamba)),
        "*" | "full_attention" => Ok(Layer::Attention),
        "-" | "mlp" => Ok(Layer::Mlp),
        "E" | "moe" => Ok(Layer::Experts),
        other => Err(unsupported(
            json.file(),
            format!("layers of {other:?}"),
            "with Mamba, attention, MLPs and experts",
        )),
    };
    let layers = kinds.iter().map(layer).collect::<Result<Vec<_>>>()?;
    let config = json.text_config(&Defaults { layers: Some(layers.len()), ..DEFAULTS })?;
    let experts = layers.contains(&Layer::Experts).then(|| {
        let shared_width = Some(json.require("moe_shared_expert_intermediate_size")?);
        Result::Ok(Mixture {
            shared_width,
            ..Mixture::from_deepseeks_json(json, Mixture::new(8, 2, 7688).by_sigmoid())?
        })
    });
    Ok(model(
        TextConfig { norm_eps: mamba.norm_eps, ..config },
        layers,
        experts.transpose()?,
        json.get("moe_latent_size")?,
    ))
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let config = gguf.text_config(&[])?;
    let experts = gguf.nonzero::<usize>("expert_count")?.map(|_| {
        let shared_width = Some(gguf.require("expert_shared_feed_forward_length")?);
        Result::Ok(Mixture { shared_width, ..Mixture::from_deepseeks_gguf(gguf, Scoring::Sigmoid)? })
    });
    let (experts, widths) = (experts.transpose()?, gguf.each_layer("feed_forward_length", config.layers)?);
    let layer = |(index, attends): (usize, bool)| match widths[index] {
        0 if attends => Ok(Layer::Attention),
        0 => Mamba::from_gguf(gguf, index, config.norm_eps).map(Layer::Mamba),
        _ => Ok(if experts.is_some() { Layer::Experts } else { Layer::Mlp }),
    };
    let layers =
        gguf.attending_layers(config.layers)?.into_iter().enumerate().map(layer).collect::<Result<_>>()?;
    Ok(model(config, layers, experts, gguf.nonzero("moe_latent_size")?))
}

impl Model for Nemotron {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        check_size(file, "experts' latent width", self.latent_width.unwrap_or(1), MAX_SIZE)?;
        self.layers
            .iter()
            .try_for_each(|layer| if let Layer::Mamba(mamba) = layer { mamba.check(file) } else { Ok(()) })
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let Decoder { config, experts, .. } = self.decoder;
        g.stack("layers", config.layers, x, |g, index, mut x| {
            let block = Block::new(&config, index);
            match self.layers[index] {
                Layer::Mamba(mamba) => return block.mix(g, &mamba, x),
                Layer::Attention => {
                    return block.mix(g, &self.decoder.attention(index, AttentionMode::Cached(None)), x);
                }
                _ if block.outputs_only => x = g.select_outputs(x)?,
                _ => {}
            }
            match experts.filter(|_| self.layers[index] == Layer::Experts) {
                Some(experts) => self.add_experts(g, &experts, x),
                None => self.add_mlp(g, "mlp", config.ffn_width, x),
            }
        })
    }
}

impl Nemotron {
    /// As in [`Mixture`], each part normalises `x` for itself.
    fn normed(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        g.decoder_norm("input_layernorm", x, self.decoder.config.norm_eps)
    }

    fn add_mlp(&self, g: &mut Recorder, name: &str, width: usize, x: Tensor) -> Result<Tensor> {
        let (normed, g) = (self.normed(g, x)?, &mut g.scope(name));
        let hidden = g.project("up_proj", normed, width, false)?;
        let hidden = g.activate(hidden, Activation::ReluSquared)?;
        let update = g.project("down_proj", hidden, self.decoder.config.width, false)?;
        Ok(g.add(x, update)?)
    }

    fn add_experts(&self, g: &mut Recorder, experts: &Mixture, x: Tensor) -> Result<Tensor> {
        let sum =
            experts.shared_width.map_or(Ok(x), |width| self.add_mlp(g, "mlp.shared_expert", width, x))?;
        let normed = self.normed(g, x)?;
        let logits = experts.logits(g, normed)?;
        let (routes, normed) = (experts.route(g, logits, None, 1.0)?, self.normed(g, x)?);
        let input = self
            .latent_width
            .map_or(Ok(normed), |width| g.project("mlp.fc1_latent_proj", normed, width, false))?;
        let mut update = experts.experts(g, input, routes)?;
        if self.latent_width.is_some() {
            update = g.project("mlp.fc2_latent_proj", update, self.decoder.config.width, false)?;
        }
        Ok(g.add(sum, update)?)
    }
}
