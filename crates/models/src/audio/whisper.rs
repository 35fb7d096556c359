//! Whisper: an encoder of 30 s of sound, and a decoder that attends to it as it writes.

use std::ops::Range;

use pewter_formats::settings::unsupported;
use pewter_formats::{Fields, Result, Weights};
use pewter_graph::{
    Activation, Attention, CacheKind, DType, Graph, Keys, Rows, Shape, StateId, Tensor, Window,
};
use pewter_media::sound::WHISPER_FRAMES;

use crate::nn::{Recorder, Recording};

pub const ARCHITECTURE: &str = "whisper";
/// What the encoder makes of a window.
const SOUND_ROWS: usize = WHISPER_FRAMES / 2;
const EPS: f32 = 1e-5;

#[derive(Debug, Clone, Copy)]
pub struct Config {
    pub bins: usize,
    pub width: usize,
    pub encoder: Stack,
    pub decoder: Stack,
    pub vocabulary: usize,
    /// The most tokens for one window, with its prompt.
    pub context: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Stack {
    pub layers: usize,
    pub heads: usize,
    pub ffn_width: usize,
    /// What attention's scores are multiplied by.
    scale: f32,
}

impl Config {
    pub fn new(config: Fields) -> Result<Self> {
        let refusal = |what: &str| Err(unsupported(config.file(), what, "such as openai/whisper-small"));
        if config.value("n_audio_state").is_some() {
            return refusal("a Whisper that was converted for another program");
        }
        if config.value("quantization_config").is_some() {
            return refusal("a Whisper with quantised weights");
        }
        config.expect("activation_function", "gelu")?;
        config.expect("scale_embedding", false)?;
        if config.require::<usize>("max_source_positions")? != SOUND_ROWS {
            return refusal("a Whisper with another length of window");
        }
        let size = |key: &str, range: Range<usize>| match config.require(key)? {
            size if range.contains(&size) => Ok(size),
            size => Err(config.wrong(key, format!("{size} is not in {range:?}"))),
        };
        let width = size("d_model", 1..1 << 16)?;
        let stack = |name: &str| {
            let key = format!("{name}_attention_heads");
            let heads = size(&key, 1..1 << 16)?;
            if !width.is_multiple_of(heads) {
                return Err(config.wrong(&key, format!("{heads} heads cannot share a width of {width}")));
            }
            let layers = size(&format!("{name}_layers"), 1..1 << 10)?;
            let ffn_width = size(&format!("{name}_ffn_dim"), 1..1 << 20)?;
            Ok(Stack { layers, heads, ffn_width, scale: ((width / heads) as f32).sqrt().recip() })
        };
        Ok(Self {
            bins: size("num_mel_bins", 1..1 << 10)?,
            width,
            encoder: stack("encoder")?,
            decoder: stack("decoder")?,
            vocabulary: size("vocab_size", 1..1 << 24)?,
            context: size("max_target_positions", 16..1 << 16)?,
        })
    }
}

/// A graph of fixed shapes, whose one output is the decoder's source.
pub struct Encoder {
    pub graph: Graph,
    /// An input for a window's `[bins, WHISPER_FRAMES]`.
    pub features: Tensor,
}

/// A graph over a step's tokens.
pub struct Decoder {
    pub graph: Graph,
    /// An input for what the encoder has made of a window.
    pub source: Tensor,
    /// An output of `[outputs, vocabulary]`.
    pub logits: Tensor,
}

/// `weights` have the names of the file.
pub fn record(config: &Config, weights: Weights) -> Result<(Encoder, Decoder)> {
    let Recording { graph, inputs, .. } = Recorder::record(&weights, usize::MAX, |g| encoder(g, config))?;
    let encoder = Encoder { graph, features: inputs[0] };
    let graph = Recorder::record(&weights, usize::MAX, |g| decoder(g, config))?.graph;
    weights.finish()?;
    Ok((encoder, Decoder { source: graph.inputs()[0], logits: graph.outputs()[0], graph }))
}

fn encoder(g: &mut Recorder, &Config { bins, width, encoder: stack, .. }: &Config) -> Result<Vec<Tensor>> {
    let g = &mut g.scope("model.encoder");
    let mut x = g.argument(&[1, bins, 1, WHISPER_FRAMES]);
    for (name, stride) in [("conv1", 1), ("conv2", 2)] {
        let window = Window { stride: [1, stride], before: [0, 1], after: [0, 1] };
        x = g.convolve(name, x, [width, 1, 3], window)?;
        x = g.activate(x, Activation::Gelu)?;
    }
    let by_channel = g.reshape_all(x, &[width, SOUND_ROWS])?;
    let by_time = g.transpose(by_channel, 0, 1)?;
    let positions = g.weight_of("embed_positions", &[SOUND_ROWS, width])?;
    x = g.add(by_time, positions)?;
    for index in 0..stack.layers {
        let g = &mut g.scope(format_args!("layers.{index}"));
        g.next_layer();
        x = stack.attention(g, "self_attn", x, |g, normed, q| {
            // Whisper was trained in this type, and matrix units take it.
            let [k, v] = stack.keys_and_values(g, normed, Some(DType::F16))?;
            Ok(g.attend_rows([q, k, v], None, stack.scale, false)?)
        })?;
        x = stack.feed_forward(g, x)?;
    }
    Ok(vec![g.layer_norm("layer_norm", x, EPS)?])
}

fn decoder(g: &mut Recorder, config: &Config) -> Result<Vec<Tensor>> {
    let &Config { width, decoder: stack, vocabulary, context, .. } = config;
    let own_head = g.weights.get_optional("proj_out.weight", &[vocabulary, width])?;
    let (g, head_dim) = (&mut g.scope("model.decoder"), width / stack.heads);
    let source = g.input(Shape::new(Rows::Source(SOUND_ROWS), &[width]));
    let table = g.weight_of("embed_tokens", &[vocabulary, width])?;
    let positions = g.weight_of("embed_positions", &[context, width])?;
    let (tokens, positions) = (g.embed(table)?, g.embed_positions(positions)?);
    let x = g.add(tokens, positions)?;
    let store = |g: &mut Recorder, x: Tensor, state: StateId| -> Result<()> {
        let [k, v] = stack.keys_and_values(g, x, None)?;
        Ok(g.cache_write(k, v, state)?)
    };
    let x = g.stack("layers", stack.layers, x, |g, _, x| {
        let text = g.kv_state(stack.heads, head_dim)?;
        let sound = g.cache_state(stack.heads, [head_dim; 2], CacheKind::Source { len: SOUND_ROWS })?;
        let x = stack.attention(g, "self_attn", x, |g, normed, q| {
            store(g, normed, text)?;
            Ok(g.attention(q, text, stack.scale, None)?)
        })?;
        store(&mut g.scope("encoder_attn"), source, sound)?;
        let x = stack.attention(g, "encoder_attn", x, |g, _, q| {
            Ok(g.attention_with(Attention::new(q, Keys::Cached(sound), stack.scale))?)
        })?;
        stack.feed_forward(g, x)
    })?;
    let x = g.select_outputs(x)?;
    let x = g.layer_norm("layer_norm", x, EPS)?;
    let head = own_head.map_or(table, |own| g.weight(own));
    Ok(vec![g.linear(x, head, None)?])
}

impl Stack {
    /// Adds a block of attention to `x`. `attend` records in its scope, given its normalised input and its queries.
    fn attention(
        self,
        g: &mut Recorder,
        name: &str,
        x: Tensor,
        attend: impl FnOnce(&mut Recorder, Tensor, Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (width, normed) = (g.shape(x).last(), g.layer_norm(&format!("{name}_layer_norm"), x, EPS)?);
        let g = &mut g.scope(name);
        let q = g.heads("q_proj", normed, [self.heads, width / self.heads], true)?;
        let attended = attend(g, normed, q)?;
        let attended = g.reshape(attended, &[width])?;
        let update = g.project("out_proj", attended, width, true)?;
        Ok(g.add(x, update)?)
    }

    fn keys_and_values(self, g: &mut Recorder, x: Tensor, dtype: Option<DType>) -> Result<[Tensor; 2]> {
        let width = g.shape(x).last();
        let mut project = |name: &str, bias: bool| -> Result<Tensor> {
            let flat = g.project(name, x, width, bias)?;
            dtype.map(|dtype| g.retype(flat, dtype)).transpose()?;
            Ok(g.reshape(flat, &[self.heads, width / self.heads])?)
        };
        Ok([project("k_proj", false)?, project("v_proj", true)?])
    }

    /// Adds the block to `x`.
    fn feed_forward(self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let normed = g.layer_norm("final_layer_norm", x, EPS)?;
        let update =
            g.mlp([("fc1", self.ffn_width), ("fc2", g.shape(x).last())], normed, Activation::Gelu)?;
        Ok(g.add(x, update)?)
    }
}
