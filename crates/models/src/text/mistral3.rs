//! Mistral Small 3, Ministral 3 and Devstral: a Mistral that takes pictures, and whose queries may grow with their position.

use pewter_formats::settings::{check_above, check_size};
use pewter_graph::{Function, Tensor, Weight};

use super::{llama, mistral};
use crate::nn::{
    Attention, AttentionMode, Biases, Block, Decoder, Defaults, GgufConfig, JsonConfig, Mixer, Recorder,
    has_token,
};
use crate::{Architecture, Exceptions, Model, Result};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["mistral3", "ministral3"],
    gguf_names: &["mistral3", "llama"],
    from_json,
    from_gguf,
    towers: &[&crate::vision::pixtral::TOWER],
    exceptions: Exceptions {
        // Mistral Small 3.1 and 3.2 were converted as Llamas.
        gguf_mark: Some(|metadata| {
            matches!(metadata.get("general.architecture"), Ok(Some("mistral3")))
                || has_token(metadata, "[IMG_BREAK]")
        }),
        other_parts: &["vision_tower.", "multi_modal_projector."],
        ..Exceptions::NONE
    },
    ..mistral::ARCHITECTURE
};

const DEFAULTS: Defaults = Defaults {
    kv_heads: Some(8),
    head_dim: Some(128),
    context: 262_144,
    norm_eps: 1e-5,
    rope_theta: 1e6,
    ..Defaults::LLAMA
};
/// Past this position the queries grow no more.
const MAX_POSITIONS: usize = 1 << 21;

/// A query is multiplied by `1 + beta * ln(1 + the whole periods before it)`.
#[derive(Debug)]
struct Mistral3 {
    decoder: Decoder,
    beta: f32,
    period: usize,
}

fn model(
    decoder: Decoder,
    beta: Option<f32>,
    period: impl FnOnce() -> Result<usize>,
) -> Result<Box<dyn Model>> {
    Ok(match beta {
        Some(beta) => Box::new(Mistral3 { decoder, beta, period: period()? }),
        None => Box::new(decoder),
    })
}

fn from_json(json: &JsonConfig) -> Result<Box<dyn Model>> {
    const PERIOD: &str = "original_max_position_embeddings";
    let decoder = json.decoder(&DEFAULTS, Biases::NONE, json.value("sliding_window").map(|_| 0))?;
    let period = || json.rope_setting(PERIOD)?.ok_or_else(|| json.wrong(PERIOD, "it is missing"));
    model(decoder, json.rope_setting("llama_4_scaling_beta")?.filter(|&beta| beta != 0.0), period)
}

fn from_gguf(gguf: &GgufConfig) -> Result<Box<dyn Model>> {
    let period = || gguf.require("rope.scaling.original_context_length");
    model(llama::from_gguf(gguf)?, gguf.nonzero("attention.temperature_scale")?, period)
}

impl Model for Mistral3 {
    fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn check(&self, file: &str) -> Result<()> {
        check_size(file, "original context length", self.period, u32::MAX as usize)?;
        check_above(file, "llama_4_scaling_beta", self.beta, 0.0)
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let (decoder, rope) = (&self.decoder, self.decoder.rope.load(&g.weights)?);
        let positions = 0..decoder.config.context.max(g.context.unwrap_or(0)).min(MAX_POSITIONS);
        let factors =
            Vec::from_iter(positions.map(|at| 1.0 + self.beta * ((at / self.period) as f32).ln_1p()));
        let table = g.weight(Weight::from_f32("queries' factors", &[factors.len(), 1], &factors)?);
        let factors = g.embed_positions(table)?;
        g.stack("layers", decoder.config.layers, x, |g, index, x| {
            let attention = Growing(decoder.attention(index, AttentionMode::Cached(Some(&rope))), factors);
            Block::new(&decoder.config, index).record(g, &attention, decoder, x)
        })
    }
}

/// With a factor for each token's queries.
struct Growing<'a>(Attention<'a>, Tensor);

impl Mixer for Growing<'_> {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let [q, k, v] = self.0.project(g, x)?;
        let factors = g.reshape(self.1, &[1, 1])?;
        let q = g.map(Function::Mul, &[q, factors])?;
        self.0.attend(g, [q, k, v])
    }

    fn projection(&self) -> (&'static str, bool) {
        self.0.projection()
    }
}
