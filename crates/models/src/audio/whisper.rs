//! Whisper: an encoder of 30 s of sound, and a decoder that attends to it as it writes.

use std::ops::Range;

use pewter_formats::{Error, Fields, Result, Weights};
use pewter_graph::{
    Activation, Attention, CacheKind, DType, Graph, Keys, Rows, Shape, StateId, Tensor, Window,
};
use pewter_media::sound::WHISPER_FRAMES;

use crate::nn::Recorder;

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
        let unsupported = |what: &str| {
            Err(Error::Unsupported(format!(
                "{} is of a Whisper model {what}, which is not supported; use one such as openai/whisper-small",
                config.file()
            )))
        };
        if config.value("n_audio_state").is_some() {
            return unsupported("that was converted for another program");
        }
        if config.value("quantization_config").is_some() {
            return unsupported("with quantised weights");
        }
        config.expect("activation_function", "gelu")?;
        config.expect("scale_embedding", false)?;
        if config.require::<usize>("max_source_positions")? != SOUND_ROWS {
            return unsupported("with another length of window");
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
    let graphs = (encoder(config, &weights.scope("model.encoder"))?, decoder(config, &weights)?);
    weights.finish().map(|()| graphs)
}

fn encoder(&Config { bins, width, encoder: stack, .. }: &Config, weights: &Weights) -> Result<Encoder> {
    let mut g = Recorder::default();
    let features = g.argument(&[1, bins, 1, WHISPER_FRAMES]);
    let mut x = features;
    for (name, stride) in [("conv1", 1), ("conv2", 2)] {
        let window = Window { stride: [1, stride], before: [0, 1], after: [0, 1] };
        x = g.convolve(weights, name, x, [width, 1, 3], window)?;
        x = g.activate(x, Activation::Gelu)?;
    }
    let by_channel = g.reshape_all(x, &[width, SOUND_ROWS])?;
    let by_time = g.transpose(by_channel, 0, 1)?;
    let positions = g.weight_of(weights, "embed_positions", &[SOUND_ROWS, width])?;
    x = g.add(by_time, positions)?;
    for index in 0..stack.layers {
        g.next_layer();
        let layer = weights.scope("layers").scope(index);
        x = attention(&mut g, &layer, "self_attn", stack, x, |g, weights, normed, q| {
            // Whisper was trained in this type, and matrix units take it.
            let [k, v] = keys_and_values(g, weights, stack, normed, Some(DType::F16))?;
            Ok(g.attend_rows([q, k, v], None, stack.scale, false)?)
        })?;
        x = feed_forward(&mut g, &layer, stack, x)?;
    }
    let x = g.layer_norm(weights, "layer_norm", x, EPS)?;
    g.output(x)?;
    Ok(Encoder { graph: g.finish().graph, features })
}

fn decoder(config: &Config, root: &Weights) -> Result<Decoder> {
    let &Config { width, decoder: stack, vocabulary, context, .. } = config;
    let (mut g, weights, head_dim) = (Recorder::default(), &root.scope("model.decoder"), width / stack.heads);
    let source = g.input(Shape::new(Rows::Source(SOUND_ROWS), &[width]));
    let table = g.weight_of(weights, "embed_tokens", &[vocabulary, width])?;
    let positions = g.weight_of(weights, "embed_positions", &[context, width])?;
    let (tokens, positions) = (g.embed(table)?, g.embed_positions(positions)?);
    let x = g.add(tokens, positions)?;
    let store = |g: &mut Recorder, weights: &Weights, x: Tensor, state: StateId| -> Result<()> {
        let [k, v] = keys_and_values(g, weights, stack, x, None)?;
        Ok(g.cache_write(k, v, state)?)
    };
    let x = g.stack(&weights.scope("layers"), stack.layers, x, |g, layer, _, x| {
        let text = g.kv_state(stack.heads, head_dim)?;
        let sound = g.cache_state(stack.heads, [head_dim; 2], CacheKind::Source { len: SOUND_ROWS })?;
        let x = attention(g, layer, "self_attn", stack, x, |g, weights, normed, q| {
            store(g, weights, normed, text)?;
            Ok(g.attention(q, text, stack.scale, None)?)
        })?;
        store(g, &layer.scope("encoder_attn"), source, sound)?;
        let x = attention(g, layer, "encoder_attn", stack, x, |g, _, _, q| {
            Ok(g.attention_with(Attention::new(q, Keys::Cached(sound), stack.scale))?)
        })?;
        feed_forward(g, layer, stack, x)
    })?;
    let x = g.select_outputs(x)?;
    let x = g.layer_norm(weights, "layer_norm", x, EPS)?;
    let head = root.get_optional("proj_out.weight", &[vocabulary, width])?.map_or(table, |own| g.weight(own));
    let logits = g.linear(x, head, None)?;
    let logits = g.output(logits)?;
    Ok(Decoder { graph: g.finish().graph, source, logits })
}

/// Adds a block of attention to `x`. `attend` is given the block's weights, its normalised input and its queries.
fn attention(
    g: &mut Recorder,
    layer: &Weights,
    name: &str,
    stack: Stack,
    x: Tensor,
    attend: impl FnOnce(&mut Recorder, &Weights, Tensor, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (weights, width) = (&layer.scope(name), g.shape(x).last());
    let normed = g.layer_norm(layer, &format!("{name}_layer_norm"), x, EPS)?;
    let q = g.project(weights, "q_proj", normed, width, true)?;
    let q = g.reshape(q, &[stack.heads, width / stack.heads])?;
    let attended = attend(g, weights, normed, q)?;
    let attended = g.reshape(attended, &[width])?;
    let update = g.project(weights, "out_proj", attended, width, true)?;
    Ok(g.add(x, update)?)
}

fn keys_and_values(
    g: &mut Recorder,
    weights: &Weights,
    stack: Stack,
    x: Tensor,
    dtype: Option<DType>,
) -> Result<[Tensor; 2]> {
    let width = g.shape(x).last();
    let mut project = |name: &str, bias: bool| -> Result<Tensor> {
        let flat = g.project(weights, name, x, width, bias)?;
        dtype.map(|dtype| g.retype(flat, dtype)).transpose()?;
        Ok(g.reshape(flat, &[stack.heads, width / stack.heads])?)
    };
    Ok([project("k_proj", false)?, project("v_proj", true)?])
}

/// Adds the block to `x`.
fn feed_forward(g: &mut Recorder, layer: &Weights, stack: Stack, x: Tensor) -> Result<Tensor> {
    let normed = g.layer_norm(layer, "final_layer_norm", x, EPS)?;
    let update =
        g.mlp(layer, [("fc1", stack.ffn_width), ("fc2", g.shape(x).last())], normed, Activation::Gelu)?;
    Ok(g.add(x, update)?)
}
