//! Gemma 4's audio tower: two convolutions leave a row for each 40 ms, and conformer layers follow.

use std::f32::consts::{E, LN_2};

use pewter_formats::gguf::Metadata;
use pewter_formats::{Fields, Weights};
use pewter_graph::{Activation, Builder, DType, Function, Shape, Tensor, Window};
use pewter_media::sound::{GEMMA4_BINS, RATE, Sound, gemma4_features, gemma4_frames};

use crate::Result;
use crate::nn::{ClippedLinear, Linear, Norm};
use crate::tower::{
    Layout, Modality, OllamaForm, Recorder, Settings, Span, Tower, TowerFiles, TowerKind, is_positive,
    size_or, unsupported,
};

const MAX_SECONDS: usize = 30;
const MAX_SAMPLES: usize = MAX_SECONDS * RATE as usize;
const FRAMES_PER_ROW: usize = 4;
/// The rows that attention sees, the current one included.
const WINDOW: usize = 12;
const SCORE_CAP: f32 = 50.0;
/// Added to the score of a place before the first row.
const HIDDEN: f32 = -1e9;
const FFN_FACTOR: usize = 4;
/// The config's default, and what the norms have for which it has no say.
const EPS: f32 = 1e-6;

/// The feature extractor's settings, as every published model has them. Absence counts as these.
const EXTRACTOR: [(&str, f64); 11] = [
    ("feature_size", 128.0),
    ("sampling_rate", 16_000.0),
    ("frame_length", 320.0),
    ("hop_length", 160.0),
    ("fft_length", 512.0),
    ("min_frequency", 0.0),
    ("max_frequency", 8000.0),
    ("preemphasis", 0.0),
    ("dither", 0.0),
    ("input_scale_factor", 1.0),
    ("mel_floor", 0.001),
];

/// The same for the network. An mmproj file records none of these.
const NETWORK: [(&str, f64); 6] = [
    ("attention_chunk_size", 12.0),
    ("attention_context_left", 13.0),
    ("attention_context_right", 0.0),
    ("attention_logit_cap", 50.0),
    ("residual_weight", 0.5),
    ("gradient_clipping", 1e10),
];

pub const TOWER: TowerKind = TowerKind {
    modality: Modality::Audio,
    projector: "gemma4a",
    layers: "audio_tower.layers.",
    in_layer: &[
        ("feed_forward1.pre_layer_norm.", "ffn_norm."),
        ("feed_forward1.ffw_layer_1.", "ffn_up."),
        ("feed_forward1.ffw_layer_2.", "ffn_down."),
        ("feed_forward1.post_layer_norm.", "ffn_post_norm."),
        ("norm_pre_attn.", "attn_pre_norm."),
        ("self_attn.q_proj.", "attn_q."),
        ("self_attn.k_proj.", "attn_k."),
        ("self_attn.v_proj.", "attn_v."),
        ("self_attn.relative_k_proj.", "attn_k_rel."),
        ("self_attn.per_dim_scale", "per_dim_scale.weight"),
        ("self_attn.post.", "attn_out."),
        ("norm_post_attn.", "attn_post_norm."),
        // The converter does give this one's name to the next norm, and the other way round.
        ("lconv1d.pre_layer_norm.", "conv_norm."),
        ("lconv1d.conv_norm.", "norm_conv."),
        ("lconv1d.linear_start.", "conv_pw1."),
        ("lconv1d.depthwise_conv1d.", "conv_dw."),
        ("lconv1d.linear_end.", "conv_pw2."),
        ("feed_forward2.pre_layer_norm.", "ffn_norm_1."),
        ("feed_forward2.ffw_layer_1.", "ffn_up_1."),
        ("feed_forward2.ffw_layer_2.", "ffn_down_1."),
        ("feed_forward2.post_layer_norm.", "ffn_post_norm_1."),
        ("norm_out.", "ln2."),
    ],
    outside_layers: &[
        ("audio_tower.subsample_conv_projection.layer0.conv.", "a.conv1d.0."),
        ("audio_tower.subsample_conv_projection.layer0.norm.", "a.conv1d.0.norm."),
        ("audio_tower.subsample_conv_projection.layer1.conv.", "a.conv1d.1."),
        ("audio_tower.subsample_conv_projection.layer1.norm.", "a.conv1d.1.norm."),
        ("audio_tower.subsample_conv_projection.input_proj_linear.", "a.input_projection."),
        ("audio_tower.output_proj.", "a.pre_encode.out."),
        ("embed_audio.embedding_projection.", "mm.a.input_projection."),
    ],
    ollama: Some(OllamaForm {
        in_layer: &[
            ("ln1.", "attn_pre_norm."),
            ("ln2.", "attn_post_norm."),
            ("layer_pre_norm.", "ln2."),
            ("linear_pos.", "attn_k_rel."),
        ],
        outside_layers: &[("a.pre_encode.out.", "a.input_projection."), ("mm.a.fc.", "a.pre_encode.out.")],
        implied: |_| Vec::new(),
    }),
    open: |files| Ok(Box::new(Conformer { config: Config::read(&files)?, files })),
};

#[derive(Debug, Clone, Copy)]
struct Config {
    layers: usize,
    width: usize,
    heads: usize,
    /// What the two convolutions that come first give.
    channels: [usize; 2],
    /// The length of each layer's convolution over time.
    kernel_size: usize,
    /// Before the projection to the language model's width.
    out_width: usize,
    eps: f32,
    clips: bool,
}

impl Config {
    fn read(files: &TowerFiles) -> Result<Self> {
        let config = match files.settings()? {
            Settings::Json { own, .. } => Self::from_json(own)?,
            Settings::Mmproj(metadata) => Self::from_mmproj(files, metadata)?,
        };
        if let Some((file, json)) = files.processor("feature_extractor")?
            && json["feature_extractor_type"] == "Gemma4AudioFeatureExtractor"
        {
            let extractor = Fields::new(&file, &json)?;
            require_usual(extractor, &EXTRACTOR)?;
            if extractor.value("per_bin_mean").or(extractor.value("per_bin_stddev")).is_some() {
                return Err(unsupported(&file, "whose features are standardised"));
            }
        }
        let Self { layers, width, heads, channels, kernel_size, out_width, eps, .. } = config;
        let sizes = [layers, width, heads, channels[0], channels[1], kernel_size, out_width];
        files.check(&config, &sizes, || width % (2 * heads) == 0 && is_positive(eps)).map(|()| config)
    }

    fn from_json(json: Fields) -> Result<Self> {
        require_usual(json, &NETWORK)?;
        if let Some(other) = json.get::<&str>("hidden_act")?.filter(|&activation| activation != "silu") {
            return Err(unsupported(json.file(), format!("with the activation {other:?}")));
        }
        Ok(Self {
            layers: size_or(json, "num_hidden_layers", 12)?,
            width: size_or(json, "hidden_size", 1024)?,
            heads: size_or(json, "num_attention_heads", 8)?,
            channels: json.get("subsampling_conv_channels")?.unwrap_or([128, 32]),
            kernel_size: size_or(json, "conv_kernel_size", 5)?,
            out_width: size_or(json, "output_proj_dims", 1536)?,
            eps: json.get("rms_norm_eps")?.unwrap_or(EPS),
            clips: json.get("use_clipped_linears")?.unwrap_or(true),
        })
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Self> {
        if let Some(bins) =
            metadata.get::<usize>("clip.audio.num_mel_bins")?.filter(|&bins| bins != GEMMA4_BINS)
        {
            return Err(unsupported(metadata.file(), format!("with {bins} mel bins")));
        }
        let rows = |name: &str| files.dims(name).first().copied().unwrap_or(0);
        let layers = metadata.require("clip.audio.block_count")?;
        files.refuse_unknown_tensors(layers)?;
        Ok(Self {
            layers,
            width: metadata.require("clip.audio.embedding_length")?,
            heads: metadata.require("clip.audio.attention.head_count")?,
            channels: [rows("a.conv1d.0.weight"), rows("a.conv1d.1.weight")],
            kernel_size: files.dims("a.blk.0.conv_dw.weight").last().copied().unwrap_or(0),
            out_width: rows("a.pre_encode.out.weight"),
            // Until May 2026 llama.cpp's converter wrote Gemma 3n's 1e-5 here, whatever the config said.
            eps: metadata
                .get("clip.audio.attention.layer_norm_epsilon")?
                .filter(|&eps| eps != 1e-5)
                .unwrap_or(EPS),
            clips: files.has("a.blk.0.attn_q.input_min"),
        })
    }
}

fn require_usual(settings: Fields, usual: &[(&str, f64)]) -> Result<()> {
    for &(key, usual) in usual {
        if let Some(other) = settings.get::<f64>(key)?.filter(|&value| value != usual) {
            return Err(unsupported(settings.file(), format!("whose {key} is {other} and not {usual}")));
        }
    }
    Ok(())
}

struct Conformer {
    files: TowerFiles,
    config: Config,
}

/// The inputs that every layer reads.
#[derive(Clone, Copy)]
struct Tables {
    /// Sines and then cosines of how far back each place in a window is.
    distances: Tensor,
    /// What is added to each row's scores.
    mask: Tensor,
    /// One row of them.
    zeros: Tensor,
}

/// An attachment's size is the frames and bins of its spectrum.
impl Tower for Conformer {
    fn placeholder(&self) -> &'static str {
        "<|audio|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout> {
        let frames = gemma4_frames(samples(name, bytes)?.len());
        let rows = Span::Rows { count: frames.div_ceil(FRAMES_PER_ROW), grid: None };
        let spans = vec![Span::Text("<|audio>".into()), rows, Span::Text("<audio|>".into())];
        Ok(Layout { spans, size: [frames, GEMMA4_BINS] })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        [(rows * FRAMES_PER_ROW).clamp(1, gemma4_frames(MAX_SAMPLES)), GEMMA4_BINS]
    }

    fn record(&self, g: &mut Recorder, [frames, bins]: [usize; 2]) -> Result<Tensor> {
        let (Config { layers, width, out_width, eps, .. }, root) = (self.config, self.files.weights());
        let (weights, spectrum) = (root.scope("audio_tower"), g.input(Shape::fixed(&[1, 1, frames, bins])));
        let mut x = self.subsample(g, &weights.scope("subsample_conv_projection"), spectrum)?;
        let tables = Tables::new(g, frames.div_ceil(FRAMES_PER_ROW), width);
        g.layers(layers, |g, index| {
            let layer = weights.scope("layers").scope(index);
            x = self.feed_forward(g, &layer.scope("feed_forward1"), x)?;
            x = self.attend(g, &layer, x, tables)?;
            x = self.convolve(g, &layer.scope("lconv1d"), x, tables)?;
            x = self.feed_forward(g, &layer.scope("feed_forward2"), x)?;
            x = norm(g, &layer.scope("norm_out"), x, EPS)?;
            Ok(())
        })?;
        let x = Linear::load(g, &weights.scope("output_proj"), [width, out_width], true)?.apply(g, x)?;
        let (x, out) = (Norm::unscaled(eps).apply(g, x)?, root.scope("embed_audio.embedding_projection"));
        let rows = Linear::load(g, &out, [out_width, self.files.text_width], false)?.apply(g, x)?;
        g.output(rows)?;
        Ok(spectrum)
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        Ok(gemma4_features(&samples(name, bytes)?))
    }
}

impl Conformer {
    /// From `[1, channels, time, frequency]` to the rows.
    fn subsample(&self, g: &mut Builder, weights: &Weights, mut planes: Tensor) -> Result<Tensor> {
        let Config { width, channels: [first, second], eps, .. } = self.config;
        let (window, mut x) = (Window { stride: [2; 2], before: [1; 2], after: [1; 2] }, planes);
        for (name, [inputs, outputs]) in [("layer0", [1, first]), ("layer1", [first, second])] {
            let filters = filters(g, &weights.scope(name).scope("conv"), [inputs, outputs])?;
            let convolved = g.conv2d(planes, filters, None, window)?;
            let [_, _, time, frequency] = g.dims(convolved)?;
            // The norm is over the channels of each place, so those are made neighbours.
            let by_place =
                g.strided(convolved, 0, &[time, frequency, outputs], &[frequency, 1, time * frequency])?;
            let by_place = g.copy(by_place)?;
            let Norm(scaled) = Norm::rms(g, &weights.scope(name).scope("norm"), outputs, eps)?;
            let normed = g.norm(by_place, pewter_graph::Norm { centred: true, ..scaled })?;
            x = g.map(Function::Activate(Activation::LeakyRelu(0.0)), &[normed])?;
            planes =
                g.strided(x, 0, &[1, outputs, time, frequency], &[0, 1, frequency * outputs, outputs])?;
        }
        let columns = g.shape(x).row_len();
        let rows = g.reshape(x, &[columns])?;
        Linear::load(g, &weights.scope("input_proj_linear"), [columns, width], false)?.apply(g, rows)
    }

    fn feed_forward(&self, g: &mut Builder, weights: &Weights, x: Tensor) -> Result<Tensor> {
        let normed = norm(g, &weights.scope("pre_layer_norm"), x, EPS)?;
        let hidden = self.linear(g, &weights.scope("ffw_layer_1"), normed, FFN_FACTOR * self.config.width)?;
        let hidden = g.map(Function::Activate(Activation::Silu), &[hidden])?;
        let update = self.linear(g, &weights.scope("ffw_layer_2"), hidden, self.config.width)?;
        let update = norm(g, &weights.scope("post_layer_norm"), update, EPS)?;
        Ok(g.map(Function::AddScaled(0.5), &[x, update])?)
    }

    /// Each row's query is a matrix of its own, and meets its window of keys in a view whose windows overlap.
    fn attend(&self, g: &mut Builder, layer: &Weights, x: Tensor, tables: Tables) -> Result<Tensor> {
        let (weights, heads, [rows, width]) = (layer.scope("self_attn"), self.config.heads, g.dims(x)?);
        let (size, normed) = (width / heads, norm(g, &layer.scope("norm_pre_attn"), x, EPS)?);
        let windows = |g: &mut Builder, name: &str| -> Result<Tensor> {
            let projected = self.linear(g, &weights.scope(name), normed, width)?;
            let padded = tables.after_zeros(g, WINDOW - 1, projected)?;
            Ok(g.strided(padded, 0, &[heads, rows, WINDOW, size], &[size, width, width, 1])?)
        };
        let q = self.linear(g, &weights.scope("q_proj"), normed, width)?;
        let q = g.strided(q, 0, &[heads, rows, size], &[size, width, 1])?;
        let scales = g.weight(self.query_scales(&weights, size)?);
        let q = g.map(Function::Mul, &[q, scales])?;

        let places = Linear::load(g, &weights.scope("relative_k_proj"), [width; 2], false)?
            .apply(g, tables.distances)?;
        let places = g.strided(places, 0, &[heads, size, WINDOW], &[size, 1, width])?;
        let by_place = g.matmul(q, places, 1.0, None)?;
        let (q, by_place) = (g.reshape(q, &[rows, 1, size])?, g.reshape(by_place, &[rows, 1, WINDOW])?);
        let (scale, key_scale) = (1.0 / ((size as f32).sqrt() * LN_2 * SCORE_CAP), (1.0 + E).log2());
        let keys = windows(g, "k_proj")?;
        let keys = g.transpose(keys, 2, 3)?;
        let scores = g.matmul(q, keys, scale * key_scale, Some((by_place, scale)))?;
        let scores = g.map(Function::Activate(Activation::Tanh), &[scores])?;
        let capped = g.map(Function::AddScaled(SCORE_CAP), &[tables.mask, scores])?;
        let (shares, values) = (g.softmax(capped)?, windows(g, "v_proj")?);
        let by_head = g.matmul(shares, values, 1.0, None)?;

        let attended = g.transpose(by_head, 0, 1)?;
        let attended = g.reshape_all(attended, &[rows, width])?;
        let update = self.linear(g, &weights.scope("post"), attended, width)?;
        let update = norm(g, &layer.scope("norm_post_attn"), update, EPS)?;
        Ok(g.add(x, update)?)
    }

    /// What each element of a query is multiplied by: a softplus, which an mmproj file has taken already.
    fn query_scales(&self, attention: &Weights, size: usize) -> Result<pewter_graph::Weight> {
        let stored = attention.get("per_dim_scale", &[size])?;
        if self.files.is_mmproj() {
            return Ok(stored);
        }
        attention.derived("softplus", || Ok(stored.map(|x| x.max(0.0) + (-x.abs()).exp().ln_1p())?))
    }

    /// Each channel by itself, over the rows up to the current one.
    fn convolve(&self, g: &mut Builder, weights: &Weights, x: Tensor, tables: Tables) -> Result<Tensor> {
        let (Config { kernel_size, eps, .. }, [rows, width]) = (self.config, g.dims(x)?);
        let normed = norm(g, &weights.scope("pre_layer_norm"), x, eps)?;
        let both = self.linear(g, &weights.scope("linear_start"), normed, 2 * width)?;
        let (gate, up) = (g.slice(both, 1, width..2 * width)?, g.slice(both, 1, 0..width)?);
        let gated = g.gated(gate, up, Activation::Sigmoid)?;
        let padded = tables.after_zeros(g, kernel_size - 1, gated)?;
        let kernel = g.weight(weights.get("depthwise_conv1d.weight", &[width, kernel_size])?);
        let mut sum = tables.zeros;
        for tap in 0..kernel_size {
            let (earlier, factors) =
                (g.slice(padded, 0, tap..tap + rows)?, g.strided(kernel, tap, &[width], &[kernel_size])?);
            sum = g.map(Function::AddProduct, &[sum, earlier, factors])?;
        }
        let normed = norm(g, &weights.scope("conv_norm"), sum, eps)?;
        let hidden = g.map(Function::Activate(Activation::Silu), &[normed])?;
        let update = self.linear(g, &weights.scope("linear_end"), hidden, width)?;
        Ok(g.add(x, update)?)
    }

    fn linear(&self, g: &mut Builder, weights: &Weights, x: Tensor, outputs: usize) -> Result<Tensor> {
        let shape = [g.shape(x).last(), outputs];
        ClippedLinear::load(g, weights, shape, self.config.clips)?.apply(g, x)
    }
}

impl Tables {
    fn new(g: &mut Recorder, rows: usize, width: usize) -> Self {
        let half = width / 2;
        let waves = |distance: usize| {
            let angles =
                (0..half).map(move |at| distance as f64 * 1e-4f64.powf(at as f64 / (half - 1).max(1) as f64));
            angles.clone().map(f64::sin).chain(angles.map(f64::cos)).map(|value| value as f32)
        };
        let mask =
            |row: usize| (0..WINDOW).rev().map(move |distance| if distance > row { HIDDEN } else { 0.0 });
        Self {
            distances: g.table(&[WINDOW, width], (0..WINDOW).rev().flat_map(waves)),
            mask: g.table(&[rows, 1, WINDOW], (0..rows).flat_map(mask)),
            zeros: g.table(&[width], vec![0.0; width]),
        }
    }

    /// The rows of `x`, after `count` of zeros.
    fn after_zeros(&self, g: &mut Builder, count: usize, x: Tensor) -> Result<Tensor> {
        if count == 0 {
            return Ok(x);
        }
        let [rows, width] = g.dims(x)?;
        let padded = g.empty(DType::F32, &[count + rows, width])?;
        let zeros = g.strided(self.zeros, 0, &[count, width], &[0, 1])?;
        // The latest result comes first, since it can then be written in its place.
        for (part, rows) in [(x, count..count + rows), (zeros, 0..count)] {
            let target = g.slice(padded, 0, rows)?;
            g.store(part, target)?;
        }
        Ok(padded)
    }
}

/// The weight of a 3x3 convolution, as `[outputs, inputs, 3, 3]`. MLX keeps the inputs last.
fn filters(g: &mut Builder, convolution: &Weights, [inputs, outputs]: [usize; 2]) -> Result<Tensor> {
    let dims = [outputs, inputs, 3, 3];
    convolution.get("weight", &dims).map(|filters| g.weight(filters)).or_else(|error| {
        let stored = g.weight(convolution.get("weight", &[outputs, 3, 3, inputs]).map_err(|_| error)?);
        Ok(g.strided(stored, 0, &dims, &[9 * inputs, 1, 3 * inputs, inputs])?)
    })
}

fn norm(g: &mut Builder, weights: &Weights, x: Tensor, eps: f32) -> Result<Tensor> {
    let width = g.shape(x).last();
    Norm::rms(g, weights, width, eps)?.apply(g, x)
}

fn samples(name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
    let mut samples = Sound::from_bytes(name, bytes).samples(MAX_SECONDS as f64)?;
    // What little is over the limit counts as an encoder's padding.
    samples.truncate(MAX_SAMPLES);
    if gemma4_frames(samples.len()) == 0 {
        return Err(pewter_media::Error(format!("{name} lasts only 10 ms or less; use a longer recording")));
    }
    Ok(samples)
}
