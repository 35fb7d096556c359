//! Whisper: an encoder of 30 s of sound, and a decoder that attends to it as it writes.

use std::ops::Range;

use pewter_formats::{Error, Fields};
use pewter_media::sound::WHISPER_FRAMES;
use pewter_runtime::tensor::{Activation, AttentionOptions, Conv2dOptions, DType, Device, Tensor, internal};

use crate::eager::{LayerNorm, Linear, Loader, Result};

pub const ARCHITECTURE: &str = "whisper";
/// What the encoder makes of a window.
const SOUND_ROWS: usize = WHISPER_FRAMES / 2;
const EPS: f32 = 1e-5;
/// Keys and values are kept in this type, in which Whisper was trained.
const CACHE: DType = DType::F16;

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
}

impl Config {
    pub fn new(config: Fields) -> pewter_formats::Result<Self> {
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
        if config.get("activation_function")?.unwrap_or("gelu") != "gelu"
            || config.get("scale_embedding")? == Some(true)
            || config.require::<usize>("max_source_positions")? != SOUND_ROWS
        {
            return unsupported("with another activation, scale or length of window");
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
            Ok(Stack { layers, heads, ffn_width: size(&format!("{name}_ffn_dim"), 1..1 << 20)? })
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

    /// The keys and values of one window.
    pub fn cache_bytes(&self) -> usize {
        2 * self.decoder.layers * (SOUND_ROWS + self.context) * self.width * CACHE.block_bytes()
    }

    /// The encoder's activations.
    pub fn working_bytes(&self) -> usize {
        SOUND_ROWS * (12 * self.width + self.encoder.ffn_width) * size_of::<f32>()
    }
}

pub struct Whisper {
    pub config: Config,
    device: Device,
    convolutions: [Linear; 2],
    sound_positions: Tensor,
    encoder: Vec<(Attention, FeedForward)>,
    encoder_norm: LayerNorm,
    embeddings: Tensor,
    text_positions: Tensor,
    /// Each layer attends to the text, and then to the sound.
    decoder: Vec<(Attention, Attention, FeedForward)>,
    decoder_norm: LayerNorm,
    head: Tensor,
}

impl Whisper {
    pub fn load(config: Config, root: &Loader) -> Result<Self> {
        let Config { bins, width, vocabulary, context, .. } = config;
        let (encoder, decoder) = (root.scope("model.encoder"), root.scope("model.decoder"));
        let convolution = |name: &str, inputs: usize| -> Result<Linear> {
            let load = encoder.scope(name);
            let weight = load.tensor("weight", &[width, inputs, 3])?.reshape(&[width, inputs, 1, 3])?;
            Ok(Linear { weight, bias: Some(load.tensor("bias", &[width])?) })
        };
        let encoder_layer = |index: usize| {
            let (load, stack) = (encoder.scope("layers").scope(index), config.encoder);
            Ok((Attention::load(&load, "self_attn", width, stack)?, FeedForward::load(&load, width, stack)?))
        };
        let decoder_layer = |index: usize| {
            let (load, stack) = (decoder.scope("layers").scope(index), config.decoder);
            let attention = |name: &str| Attention::load(&load, name, width, stack);
            Ok((attention("self_attn")?, attention("encoder_attn")?, FeedForward::load(&load, width, stack)?))
        };
        let embeddings = decoder.tensor("embed_tokens.weight", &[vocabulary, width])?;
        Ok(Self {
            config,
            device: root.device.clone(),
            convolutions: [convolution("conv1", bins)?, convolution("conv2", width)?],
            sound_positions: encoder.tensor("embed_positions.weight", &[SOUND_ROWS, width])?,
            encoder: (0..config.encoder.layers).map(encoder_layer).collect::<Result<_>>()?,
            encoder_norm: encoder.layer_norm("layer_norm", width, EPS)?,
            text_positions: decoder.tensor("embed_positions.weight", &[context, width])?,
            decoder: (0..config.decoder.layers).map(decoder_layer).collect::<Result<_>>()?,
            decoder_norm: decoder.layer_norm("layer_norm", width, EPS)?,
            head: match root.weights.get_optional("proj_out.weight", &[vocabulary, width])? {
                Some(own) => internal::constant(root.device, own)?,
                None => embeddings.clone(),
            },
            embeddings,
        })
    }

    /// Encodes a window of `[bins, WHISPER_FRAMES]`. `None` if `cancelled`, which is asked before each layer.
    pub fn listen(
        &self,
        features: &[f32],
        cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Window<'_>>> {
        let (ops, Config { bins, width, context, decoder, .. }) = (&self.device, self.config);
        let batch = ops.batch();
        let mut x = ops.tensor(features, &[1, bins, 1, WHISPER_FRAMES])?;
        for (Linear { weight, bias }, stride) in self.convolutions.iter().zip([1, 2]) {
            x =
                ops.conv2d(&x, weight, bias.as_ref(), &Conv2dOptions::new().stride(1, stride).padding(0, 1))?;
            ops.output(&x).activate(&x, Activation::Gelu)?;
        }
        let x = ops.add(&x.reshape(&[width, SOUND_ROWS])?.transpose(0, 1)?, &self.sound_positions)?;
        for (attention, feed_forward) in &self.encoder {
            if cancelled() {
                return Ok(None);
            }
            let normed = attention.norm.apply(ops, &x)?;
            attention.add_to(ops, &x, &normed, &attention.keys_and_values(ops, &normed)?, false)?;
            feed_forward.add_to(ops, &x)?;
        }
        let x = self.encoder_norm.apply(ops, &x)?;
        let sound = self.decoder.iter().map(|(_, attention, _)| attention.keys_and_values(ops, &x));
        let empty = || ops.zeros(CACHE, &[context, width]);
        let text = (0..decoder.layers).map(|_| Ok([empty()?, empty()?]));
        let (sound, text) = (sound.collect::<Result<_>>()?, text.collect::<Result<_>>()?);
        batch.end()?;
        Ok(Some(Window { model: self, sound, text, len: 0 }))
    }
}

/// A window that has been heard, and what has been written of it: the keys and values of each layer.
pub struct Window<'a> {
    model: &'a Whisper,
    sound: Vec<[Tensor; 2]>,
    text: Vec<[Tensor; 2]>,
    len: usize,
}

impl Window<'_> {
    /// Forgets the text.
    pub fn rewind(&mut self) {
        self.len = 0;
    }

    /// Adds `tokens` to the text, and returns the logits of the next one. That takes one submission.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (model, ops, new) = (self.model, &self.model.device, self.len..self.len + tokens.len());
        let _batch = ops.batch();
        let x = ops.output_type(DType::F32).embedding(&model.embeddings, tokens)?;
        ops.output(&x).add(&x, &model.text_positions.slice(0, new.clone())?)?;
        for ((own, across, feed_forward), ([keys, values], sound)) in
            model.decoder.iter().zip(self.text.iter().zip(&self.sound))
        {
            let normed = own.norm.apply(ops, &x)?;
            own.k.apply(&ops.output(&keys.slice(0, new.clone())?), &normed)?;
            own.v.apply(&ops.output(&values.slice(0, new.clone())?), &normed)?;
            own.add_to(ops, &x, &normed, &[keys.slice(0, ..new.end)?, values.slice(0, ..new.end)?], true)?;
            across.add_to(ops, &x, &across.norm.apply(ops, &x)?, sound, false)?;
            feed_forward.add_to(ops, &x)?;
        }
        self.len = new.end;
        let last = model.decoder_norm.apply(ops, &x.slice(0, tokens.len() - 1..)?)?;
        Ok(ops.linear(&last, &model.head, None)?.to_vec()?)
    }
}

struct Attention {
    norm: LayerNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    heads: usize,
}

impl Attention {
    fn load(layer: &Loader, name: &str, width: usize, Stack { heads, .. }: Stack) -> Result<Self> {
        let linear = |part: &str, bias: bool| layer.scope(name).linear(part, [width; 2], bias);
        Ok(Self {
            norm: layer.layer_norm(&format!("{name}_layer_norm"), width, EPS)?,
            q: linear("q_proj", true)?,
            k: linear("k_proj", false)?,
            v: linear("v_proj", true)?,
            out: linear("out_proj", true)?,
            heads,
        })
    }

    fn keys_and_values(&self, ops: &Device, x: &Tensor) -> Result<[Tensor; 2]> {
        let ops = ops.output_type(CACHE);
        Ok([self.k.apply(&ops, x)?, self.v.apply(&ops, x)?])
    }

    fn add_to(
        &self,
        ops: &Device,
        x: &Tensor,
        normed: &Tensor,
        [k, v]: &[Tensor; 2],
        causal: bool,
    ) -> Result<()> {
        let heads = |x: &Tensor| x.reshape(&[x.dims()[0], self.heads, x.dims()[1] / self.heads]);
        let (q, options) = (self.q.apply(ops, normed)?, AttentionOptions::new().causal(causal));
        let attended = ops.attention(&heads(&q)?, &heads(k)?, &heads(v)?, &options)?;
        ops.output(x).add(x, &self.out.apply(ops, &attended.reshape(x.dims())?)?)?;
        Ok(())
    }
}

struct FeedForward {
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl FeedForward {
    fn load(layer: &Loader, width: usize, Stack { ffn_width, .. }: Stack) -> Result<Self> {
        Ok(Self {
            norm: layer.layer_norm("final_layer_norm", width, EPS)?,
            up: layer.linear("fc1", [width, ffn_width], true)?,
            down: layer.linear("fc2", [ffn_width, width], true)?,
        })
    }

    fn add_to(&self, ops: &Device, x: &Tensor) -> Result<()> {
        let hidden = self.up.apply(ops, &self.norm.apply(ops, x)?)?;
        ops.output(&hidden).activate(&hidden, Activation::Gelu)?;
        ops.output(x).add(x, &self.down.apply(ops, &hidden)?)?;
        Ok(())
    }
}
