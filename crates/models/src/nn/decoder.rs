//! The pre-norm decoder of Llama and its relatives, and the parts that other architectures build their layers of.
//!
//! The GPU fuses neighbouring ops, so the order in which they are recorded matters for speed.

use pewter_formats::settings::{MAX_SIZE, check_above, check_size};
use pewter_graph::{Activation, CacheKind, Function, Keys, Rope, RopePairs, Tensor};

use super::{Mixture, Recorder, RopeConfig};
use crate::{Error, Model, Result};

/// The settings that every language model has, whichever format they were read from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TextConfig {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    /// The longest sequence that the model is meant for.
    pub context: usize,
    pub norm_eps: f32,
    /// Whether the embedding table is also the output head.
    pub tied_embeddings: bool,
}

/// Which projections add a bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

impl Biases {
    pub const NONE: Self = Self { qkv: false, attention_output: false, mlp: false };
}

/// A flag for each of `count` layers, which is set in all but every `interval`th.
pub fn all_but_every(interval: usize, count: usize) -> Vec<bool> {
    (1..=count).map(|number| !number.is_multiple_of(interval)).collect()
}

/// Layers of attention and a SiLU-gated MLP, or experts.
#[derive(Debug, Clone, PartialEq)]
pub struct Decoder {
    pub config: TextConfig,
    pub rope: RopeConfig,
    /// How many tokens each layer sees, the current one included. `None` is all.
    pub windows: Vec<Option<usize>>,
    pub biases: Biases,
    /// Whether each head of q and k is normalised.
    pub qk_norm: bool,
    pub experts: Option<Mixture>,
}

impl Model for Decoder {
    fn decoder(&self) -> &Decoder {
        self
    }

    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let rope = self.rope.load(&g.weights)?;
        g.stack("layers", self.config.layers, x, |g, index, x| {
            self.layer(g, AttentionMode::Cached(Some(&rope)), index, x)
        })
    }
}

impl Decoder {
    /// With full attention, and without biases, norms of heads or experts.
    pub fn new(config: TextConfig, rope: RopeConfig) -> Self {
        Self {
            config,
            rope,
            windows: vec![None; config.layers],
            biases: Biases::NONE,
            qk_norm: false,
            experts: None,
        }
    }

    pub(crate) fn check_settings(&self, file: &str) -> Result<()> {
        let config @ TextConfig { heads, kv_heads, .. } = self.config;
        check_size(file, "vocabulary", config.vocabulary, MAX_SIZE)?;
        check_size(file, "width", config.width, MAX_SIZE)?;
        check_size(file, "feed-forward width", config.ffn_width, MAX_SIZE)?;
        check_size(file, "number of heads", heads, MAX_SIZE)?;
        check_size(file, "number of KV heads", kv_heads, heads)?;
        check_size(file, "context length", config.context, u32::MAX as usize)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::damaged(file, format!("{heads} heads cannot share {kv_heads} KV heads")));
        }
        check_above(file, "norm epsilon", config.norm_eps, 0.0)?;
        for &window in self.windows.iter().flatten() {
            check_size(file, "sliding window", window, u32::MAX as usize)?;
        }
        self.experts.iter().try_for_each(|experts| experts.check(file, config.width))?;
        self.rope.check(file, config.head_dim)
    }

    /// Records one layer, within its scope.
    pub fn layer(&self, g: &mut Recorder, mode: AttentionMode, index: usize, x: Tensor) -> Result<Tensor> {
        let mut block = Block::new(&self.config, index);
        block.outputs_only &= matches!(mode, AttentionMode::Cached(_));
        block.record(g, &self.attention(index, mode), self, x)
    }

    pub fn attention<'a>(&self, index: usize, mode: AttentionMode<'a>) -> Attention<'a> {
        let Self { config, biases, qk_norm, .. } = *self;
        let scale = 1.0 / (config.head_dim as f32).sqrt();
        Attention {
            config,
            mode,
            scale,
            window: self.windows[index],
            biases,
            qk_norm,
            sinks: false,
            keeps_only_window: false,
            two_way: false,
        }
    }
}

impl FeedForward for Decoder {
    fn add_to(&self, g: &mut Recorder, block: &Block, x: Tensor) -> Result<Tensor> {
        if let Some(experts) = self.experts.filter(|experts| block.index >= experts.dense_layers) {
            return experts.add_to(g, block, x);
        }
        let mlp = Mlp { width: self.config.ffn_width, activation: Activation::Silu, bias: self.biases.mlp };
        let normed = block.normed(g, x)?;
        let update = mlp.record(g, normed)?;
        block.add(g, x, update)
    }
}

/// The half of a layer in which tokens meet, such as attention. Both halves record in the layer's scope.
pub trait Mixer {
    /// Records all that comes before the output projection.
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor>;

    /// The name of the output projection, and whether it has a bias.
    fn projection(&self) -> (&'static str, bool);
}

/// The half of a layer that takes each token alone, such as an MLP or a mixture of experts.
pub trait FeedForward {
    /// Gives `x` plus what it makes of [`Block::normed`].
    fn add_to(&self, g: &mut Recorder, block: &Block, x: Tensor) -> Result<Tensor>;
}

/// A layer of two halves, each of which reads the normalised residual stream and adds to it.
#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub index: usize,
    pub norm_eps: f32,
    /// What each half's result is multiplied by.
    pub residual_scale: f32,
    /// In a model's last layer, only the output rows are needed once the tokens have met.
    pub outputs_only: bool,
}

impl Block {
    pub fn new(config: &TextConfig, index: usize) -> Self {
        Self {
            index,
            norm_eps: config.norm_eps,
            residual_scale: 1.0,
            outputs_only: index + 1 == config.layers,
        }
    }

    pub fn record(
        &self,
        g: &mut Recorder,
        mixer: &dyn Mixer,
        feed_forward: &dyn FeedForward,
        x: Tensor,
    ) -> Result<Tensor> {
        let x = self.mix(g, mixer, x)?;
        feed_forward.add_to(g, self, x)
    }

    /// Only the first half.
    pub fn mix(&self, g: &mut Recorder, mixer: &dyn Mixer, mut x: Tensor) -> Result<Tensor> {
        let normed = g.decoder_norm("input_layernorm", x, self.norm_eps)?;
        let mut mixed = mixer.mix(g, normed)?;
        if self.outputs_only {
            (mixed, x) = (g.select_outputs(mixed)?, g.select_outputs(x)?);
        }
        let ((projection, bias), width) = (mixer.projection(), g.shape(x).last());
        let update = g.project(projection, mixed, width, bias)?;
        self.add(g, x, update)
    }

    /// The input of the second half.
    pub fn normed(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        g.decoder_norm("post_attention_layernorm", x, self.norm_eps)
    }

    pub fn add(&self, g: &mut Recorder, x: Tensor, update: Tensor) -> Result<Tensor> {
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

impl Mlp {
    pub fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let gate = g.project("mlp.gate_proj", x, self.width, self.bias)?;
        let up = g.project("mlp.up_proj", x, self.width, self.bias)?;
        let hidden = g.gated(gate, up, self.activation)?;
        g.project("mlp.down_proj", hidden, g.shape(x).last(), self.bias)
    }
}

/// How the tokens of a layer find one another.
#[derive(Clone, Copy)]
pub enum AttentionMode<'a> {
    /// Through the cache, at the positions that a step gives them. Without a RoPE, only their order counts.
    Cached(Option<&'a Rope>),
    /// They are one whole sequence, with a row of cosines and of sines each. Those where `mask` is 0 are padding, which
    /// no token sees.
    Masked { table: [Tensor; 2], pairs: RopePairs, mask: Tensor },
}

/// Causal attention with grouped queries.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub config: TextConfig,
    pub mode: AttentionMode<'a>,
    /// What the scores are multiplied by.
    pub scale: f32,
    pub window: Option<usize>,
    pub biases: Biases,
    pub qk_norm: bool,
    /// Whether each head has a score of its own that takes a share of every softmax.
    pub sinks: bool,
    /// That saves memory, but a cached prefix then serves only where it has a snapshot.
    pub keeps_only_window: bool,
    /// Whether the tokens of a picture see one another.
    pub two_way: bool,
}

impl Mixer for Attention<'_> {
    fn mix(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let qkv = self.project(g, x)?;
        self.attend(g, qkv)
    }

    fn projection(&self) -> (&'static str, bool) {
        ("self_attn.o_proj", self.biases.attention_output)
    }
}

impl Attention<'_> {
    /// The heads of q, k and v.
    pub fn project(&self, g: &mut Recorder, x: Tensor) -> Result<[Tensor; 3]> {
        let TextConfig { heads, kv_heads, head_dim, .. } = self.config;
        let q = g.heads("self_attn.q_proj", x, [heads, head_dim], self.biases.qkv)?;
        let k = g.heads("self_attn.k_proj", x, [kv_heads, head_dim], self.biases.qkv)?;
        Ok([q, k, g.heads("self_attn.v_proj", x, [kv_heads, head_dim], self.biases.qkv)?])
    }

    /// From the projected heads to `[tokens, heads * head_dim]`.
    pub fn attend(&self, g: &mut Recorder, [mut q, mut k, v]: [Tensor; 3]) -> Result<Tensor> {
        let TextConfig { heads, kv_heads, head_dim, norm_eps, .. } = self.config;
        if self.qk_norm {
            q = g.decoder_norm("self_attn.q_norm", q, norm_eps)?;
            k = g.decoder_norm("self_attn.k_norm", k, norm_eps)?;
        }
        let attended = match self.mode {
            AttentionMode::Cached(rope) => {
                if let Some(rope) = rope {
                    (q, k) = (g.rope(q, rope)?, g.rope(k, rope)?);
                }
                let ring =
                    self.window.filter(|_| self.keeps_only_window).map(|window| CacheKind::Ring { window });
                let state = g.cache_state(kv_heads, [head_dim; 2], ring.unwrap_or(CacheKind::Pages))?;
                g.cache_write(k, v, state)?;
                let sinks = self.sinks.then(|| g.tensor("self_attn.sinks", &[heads])).transpose()?;
                let plain = pewter_graph::Attention::new(q, Keys::Cached(state), self.scale);
                g.attention_with(pewter_graph::Attention {
                    causal: true,
                    two_way: self.two_way,
                    window: self.window,
                    sinks,
                    ..plain
                })?
            }
            AttentionMode::Masked { table: [cos, sin], pairs, mask } => {
                let (q, k) = (g.rotate(q, cos, sin, pairs)?, g.rotate(k, cos, sin, pairs)?);
                g.attend_rows([q, k, v], Some(mask), self.scale, true)?
            }
        };
        Ok(g.reshape(attended, &[heads * head_dim])?)
    }
}
