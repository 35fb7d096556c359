//! The pre-norm decoder of Llama and its relatives, and the parts that other architectures build their layers of.
//!
//! The GPU fuses neighbouring ops, so the order in which they are recorded matters for speed.

use pewter_formats::Weights;
use pewter_graph::{Activation, Builder, Function, Rope, RopePairs, Tensor};

use super::{Biases, RopeConfig, TextConfig, check_windows, gated_mlp, linear, rms_norm};
use crate::{Model, Result};

/// Layers of attention and a SiLU-gated MLP.
#[derive(Debug, Clone, PartialEq)]
pub struct Decoder {
    pub config: TextConfig,
    pub rope: RopeConfig,
    /// How many tokens each layer sees, the current one included. `None` is all.
    pub windows: Vec<Option<usize>>,
    pub biases: Biases,
    /// Whether each head of q and k is normalised.
    pub qk_norm: bool,
}

impl Model for Decoder {
    fn config(&self) -> &TextConfig {
        &self.config
    }

    fn check(&self, file: &str) -> Result<()> {
        check_windows(file, &self.windows)?;
        self.rope.check(file, self.config.head_dim)
    }

    fn record(&self, g: &mut Builder, weights: &Weights, x: Tensor) -> Result<Tensor> {
        let rope = self.rope.load(weights)?;
        stack(g, &self.config, weights, x, |g, weights, index, x| {
            self.layer(g, weights, AttentionMode::Cached(Some(&rope)), index, x)
        })
    }
}

impl Decoder {
    /// Records one layer, whose scope is `weights`.
    pub fn layer(
        &self,
        g: &mut Builder,
        weights: &Weights,
        mode: AttentionMode,
        index: usize,
        x: Tensor,
    ) -> Result<Tensor> {
        let mut block = Block::new(&self.config, index);
        block.outputs_only &= matches!(mode, AttentionMode::Cached(_));
        block.record(g, weights, &self.attention(index, mode), &self.mlp(), x)
    }

    pub fn attention<'a>(&self, index: usize, mode: AttentionMode<'a>) -> Attention<'a> {
        let Self { config, biases, qk_norm, .. } = *self;
        let scale = 1.0 / (config.head_dim as f32).sqrt();
        Attention {
            config,
            mode,
            pairs: self.rope.pairs,
            scale,
            window: self.windows[index],
            biases,
            qk_norm,
        }
    }

    pub fn mlp(&self) -> Mlp {
        Mlp { width: self.config.ffn_width, activation: Activation::Silu, bias: self.biases.mlp }
    }
}

/// Passes `x` through each of a model's layers. `layer` records one, given its scope and its index.
pub fn stack(
    g: &mut Builder,
    config: &TextConfig,
    weights: &Weights,
    mut x: Tensor,
    mut layer: impl FnMut(&mut Builder, &Weights, usize, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    for index in 0..config.layers {
        x = layer(g, &weights.scope("layers").scope(index), index, x)?;
        g.next_layer();
    }
    Ok(x)
}

/// The half of a layer in which tokens meet, such as attention. `layer` is the layer's scope.
pub trait Mixer {
    /// Records all that comes before the output projection.
    fn mix(&self, g: &mut Builder, layer: &Weights, x: Tensor) -> Result<Tensor>;

    /// The name of the output projection, and whether it has a bias.
    fn projection(&self) -> (&'static str, bool);
}

/// The half of a layer that takes each token alone, such as an MLP or a mixture of experts.
pub trait FeedForward {
    fn record(&self, g: &mut Builder, layer: &Weights, x: Tensor) -> Result<Tensor>;
}

/// A layer of two halves, each of which reads the normalised residual stream and adds to it.
#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub norm_eps: f32,
    /// What each half's result is multiplied by.
    pub residual_scale: f32,
    /// In a model's last layer, only the output rows are needed once the tokens have met.
    pub outputs_only: bool,
}

impl Block {
    pub fn new(config: &TextConfig, index: usize) -> Self {
        Self { norm_eps: config.norm_eps, residual_scale: 1.0, outputs_only: index + 1 == config.layers }
    }

    pub fn record(
        &self,
        g: &mut Builder,
        layer: &Weights,
        mixer: &dyn Mixer,
        feed_forward: &dyn FeedForward,
        mut x: Tensor,
    ) -> Result<Tensor> {
        let normed = rms_norm(g, &layer.scope("input_layernorm"), x, self.norm_eps)?;
        let mut mixed = mixer.mix(g, layer, normed)?;
        if self.outputs_only {
            (mixed, x) = (g.select_outputs(mixed)?, g.select_outputs(x)?);
        }
        let ((projection, bias), width) = (mixer.projection(), g.shape(x).last());
        let update = linear(g, &layer.scope(projection), mixed, width, bias)?;
        let x = self.add(g, x, update)?;

        let normed = rms_norm(g, &layer.scope("post_attention_layernorm"), x, self.norm_eps)?;
        let update = feed_forward.record(g, layer, normed)?;
        self.add(g, x, update)
    }

    fn add(&self, g: &mut Builder, x: Tensor, update: Tensor) -> Result<Tensor> {
        Ok(match self.residual_scale {
            1.0 => g.add(x, update)?,
            scale => g.map(Function::AddScaled(scale), &[x, update])?,
        })
    }
}

/// A gated MLP, `width` wide inside.
#[derive(Debug, Clone, Copy)]
pub struct Mlp {
    pub width: usize,
    pub activation: Activation,
    pub bias: bool,
}

impl FeedForward for Mlp {
    fn record(&self, g: &mut Builder, layer: &Weights, x: Tensor) -> Result<Tensor> {
        gated_mlp(g, &layer.scope("mlp"), x, self.width, self.activation, self.bias)
    }
}

/// How the tokens of a layer find one another.
#[derive(Clone, Copy)]
pub enum AttentionMode<'a> {
    /// Through the cache, at the positions that a step gives them. Without a RoPE, only their order counts.
    Cached(Option<&'a Rope>),
    /// They are one whole sequence, with a row of `cos` and `sin` each. Those where `mask` is 0 are padding, which
    /// no token sees.
    Masked { cos: Tensor, sin: Tensor, mask: Tensor },
}

/// Causal attention with grouped queries.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub config: TextConfig,
    pub mode: AttentionMode<'a>,
    /// For [`AttentionMode::Masked`], which has no [`Rope`] to say so.
    pub pairs: RopePairs,
    /// What the scores are multiplied by.
    pub scale: f32,
    pub window: Option<usize>,
    pub biases: Biases,
    pub qk_norm: bool,
}

impl Mixer for Attention<'_> {
    fn mix(&self, g: &mut Builder, layer: &Weights, x: Tensor) -> Result<Tensor> {
        let (TextConfig { heads, kv_heads, head_dim, .. }, weights) = (self.config, layer.scope("self_attn"));
        let mut project = |name: &str, heads: usize| -> Result<Tensor> {
            let flat = linear(g, &weights.scope(name), x, heads * head_dim, self.biases.qkv)?;
            Ok(g.reshape(flat, &[heads, head_dim])?)
        };
        let qkv = [project("q_proj", heads)?, project("k_proj", kv_heads)?, project("v_proj", kv_heads)?];
        self.attend(g, &weights, qkv)
    }

    fn projection(&self) -> (&'static str, bool) {
        ("self_attn.o_proj", self.biases.attention_output)
    }
}

impl Attention<'_> {
    /// From the projected heads to `[tokens, heads * head_dim]`. `weights` is the scope `self_attn`.
    pub fn attend(
        &self,
        g: &mut Builder,
        weights: &Weights,
        [mut q, mut k, v]: [Tensor; 3],
    ) -> Result<Tensor> {
        let TextConfig { heads, kv_heads, head_dim, norm_eps, .. } = self.config;
        if self.qk_norm {
            q = rms_norm(g, &weights.scope("q_norm"), q, norm_eps)?;
            k = rms_norm(g, &weights.scope("k_norm"), k, norm_eps)?;
        }
        let attended = match self.mode {
            AttentionMode::Cached(rope) => {
                if let Some(rope) = rope {
                    (q, k) = (g.rope(q, rope)?, g.rope(k, rope)?);
                }
                let state = g.kv_state(kv_heads, head_dim)?;
                g.cache_write(k, v, state)?;
                g.attention(q, state, self.scale, self.window)?
            }
            AttentionMode::Masked { cos, sin, mask } => {
                let (q, k) = (g.rotate(q, cos, sin, self.pairs)?, g.rotate(k, cos, sin, self.pairs)?);
                g.attend_rows([q, k, v], Some(mask), self.scale, true)?
            }
        };
        Ok(g.reshape(attended, &[heads * head_dim])?)
    }
}
