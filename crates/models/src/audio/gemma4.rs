//! Gemma 4's audio tower: two convolutions leave a row for each 40 ms, and conformer layers follow.

use std::f32::consts::{E, LN_2};

use pewter_formats::gguf::Metadata;
use pewter_formats::settings::{expect_activation, is_positive};
use pewter_formats::{Fields, Weights};
use pewter_graph::{Activation, DType, Function, Norm, Tensor, Window};
use pewter_media::sound::{GEMMA4_BINS, RATE, Sound, gemma4_features, gemma4_frames};
use serde_json::Value;

use crate::Result;
use crate::nn::Recorder;
use crate::tower::{Layout, Modality, OllamaForm, Span, Tower, TowerFiles, TowerKind, unsupported};
use crate::vision::gemma4::clipped_linear;

const MAX_SECONDS: usize = 30;
pub(super) const MAX_SAMPLES: usize = MAX_SECONDS * RATE as usize;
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
    layers: "audio_tower.layers",
    in_layer: &[
        ("feed_forward1.pre_layer_norm", "ffn_norm"),
        ("feed_forward1.ffw_layer_1", "ffn_up"),
        ("feed_forward1.ffw_layer_2", "ffn_down"),
        ("feed_forward1.post_layer_norm", "ffn_post_norm"),
        ("norm_pre_attn", "attn_pre_norm"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.relative_k_proj", "attn_k_rel"),
        ("self_attn.per_dim_scale", "per_dim_scale.weight"),
        ("self_attn.post", "attn_out"),
        ("norm_post_attn", "attn_post_norm"),
        // The converter does give this one's name to the next norm, and the other way round.
        ("lconv1d.pre_layer_norm", "conv_norm"),
        ("lconv1d.conv_norm", "norm_conv"),
        ("lconv1d.linear_start", "conv_pw1"),
        ("lconv1d.depthwise_conv1d", "conv_dw"),
        ("lconv1d.linear_end", "conv_pw2"),
        ("feed_forward2.pre_layer_norm", "ffn_norm_1"),
        ("feed_forward2.ffw_layer_1", "ffn_up_1"),
        ("feed_forward2.ffw_layer_2", "ffn_down_1"),
        ("feed_forward2.post_layer_norm", "ffn_post_norm_1"),
        ("norm_out", "ln2"),
    ],
    outside_layers: &[
        ("audio_tower.subsample_conv_projection.layer0.conv", "a.conv1d.0"),
        ("audio_tower.subsample_conv_projection.layer0.norm", "a.conv1d.0.norm"),
        ("audio_tower.subsample_conv_projection.layer1.conv", "a.conv1d.1"),
        ("audio_tower.subsample_conv_projection.layer1.norm", "a.conv1d.1.norm"),
        ("audio_tower.subsample_conv_projection.input_proj_linear", "a.input_projection"),
        ("audio_tower.output_proj", "a.pre_encode.out"),
        ("embed_audio.embedding_projection", "mm.a.input_projection"),
    ],
    ollama: Some(OllamaForm {
        in_layer: &[
            ("ln1", "attn_pre_norm"),
            ("ln2", "attn_post_norm"),
            ("layer_pre_norm", "ln2"),
            ("linear_pos", "attn_k_rel"),
        ],
        outside_layers: &[("a.pre_encode.out", "a.input_projection"), ("mm.a.fc", "a.pre_encode.out")],
        implied: |_| Vec::new(),
    }),
    from_json: Conformer::from_json,
    from_mmproj: Conformer::from_mmproj,
};

#[derive(Debug)]
struct Conformer {
    files: TowerFiles,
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

impl Conformer {
    fn validated(self) -> Result<Box<dyn Tower>> {
        if let Some(file) = self.files.processor("feature_extractor")?
            && file.value["feature_extractor_type"] == "Gemma4AudioFeatureExtractor"
        {
            let extractor = file.fields()?;
            EXTRACTOR.into_iter().try_for_each(|(key, usual)| extractor.expect(key, usual))?;
            extractor.expect("per_bin_mean", Value::Null)?;
            extractor.expect("per_bin_stddev", Value::Null)?;
        }
        let Self { layers, width, heads, channels, kernel_size, out_width, eps, .. } = self;
        let sizes = [layers, width, heads, channels[0], channels[1], kernel_size, out_width];
        self.files.check(&self, &sizes, || width % (2 * heads) == 0 && is_positive(eps))?;
        Ok(Box::new(self))
    }

    fn from_json(files: &TowerFiles, json: Fields) -> Result<Box<dyn Tower>> {
        NETWORK.into_iter().try_for_each(|(key, usual)| json.expect(key, usual))?;
        expect_activation(json.file(), json.get("hidden_act")?, &["silu"])?;
        Self {
            files: files.clone(),
            layers: json.get_or("num_hidden_layers", 12)?,
            width: json.get_or("hidden_size", 1024)?,
            heads: json.get_or("num_attention_heads", 8)?,
            channels: json.get_or("subsampling_conv_channels", [128, 32])?,
            kernel_size: json.get_or("conv_kernel_size", 5)?,
            out_width: json.get_or("output_proj_dims", 1536)?,
            eps: json.get_or("rms_norm_eps", EPS)?,
            clips: json.get_or("use_clipped_linears", true)?,
        }
        .validated()
    }

    fn from_mmproj(files: &TowerFiles, metadata: &Metadata) -> Result<Box<dyn Tower>> {
        let bins = metadata.get("clip.audio.num_mel_bins")?.unwrap_or(GEMMA4_BINS);
        if bins != GEMMA4_BINS {
            return Err(unsupported(metadata.file(), format!("with {bins} mel bins")));
        }
        let rows = |name: &str| files.dims(name).first().copied().unwrap_or(0);
        let layers = metadata.require("clip.audio.block_count")?;
        files.refuse_unknown_tensors(layers)?;
        let eps = metadata.get("clip.audio.attention.layer_norm_epsilon")?;
        Self {
            files: files.clone(),
            layers,
            width: metadata.require("clip.audio.embedding_length")?,
            heads: metadata.require("clip.audio.attention.head_count")?,
            channels: [rows("a.conv1d.0.weight"), rows("a.conv1d.1.weight")],
            kernel_size: files.dims("a.blk.0.conv_dw.weight").last().copied().unwrap_or(0),
            out_width: rows("a.pre_encode.out.weight"),
            // Until May 2026 llama.cpp's converter wrote Gemma 3n's 1e-5 here, whatever the config said.
            eps: eps.filter(|&eps| eps != 1e-5).unwrap_or(EPS),
            clips: files.has("a.blk.0.attn_q.input_min"),
        }
        .validated()
    }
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
        Ok(Layout { spans: spans(frames.div_ceil(FRAMES_PER_ROW)), size: [frames, GEMMA4_BINS] })
    }

    fn size_for(&self, rows: usize) -> [usize; 2] {
        [(rows * FRAMES_PER_ROW).clamp(1, gemma4_frames(MAX_SAMPLES)), GEMMA4_BINS]
    }

    fn weights(&self) -> Weights<'_> {
        self.files.weights()
    }

    fn record(&self, g: &mut Recorder, [frames, bins]: [usize; 2]) -> Result<Vec<Tensor>> {
        let spectrum = g.argument(&[1, 1, frames, bins]);
        let x = self.subsample(&mut g.scope("audio_tower.subsample_conv_projection"), spectrum)?;
        let tables = Tables::new(g, frames.div_ceil(FRAMES_PER_ROW), self.width);
        g.next_layer();
        let x = g.stack(TOWER.layers, self.layers, x, |g, _, x| {
            let x = self.feed_forward(&mut g.scope("feed_forward1"), x)?;
            let x = self.attend(g, x, tables)?;
            let x = self.convolve(&mut g.scope("lconv1d"), x, tables)?;
            let x = self.feed_forward(&mut g.scope("feed_forward2"), x)?;
            g.normalize("norm_out", x, EPS)
        })?;
        let x = g.project("audio_tower.output_proj", x, self.out_width, true)?;
        let x = g.norm(x, Norm::rms(None, self.eps))?;
        Ok(vec![g.project("embed_audio.embedding_projection", x, self.files.text_width, false)?])
    }

    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
        Ok(gemma4_features(&samples(name, bytes)?))
    }
}

/// What takes the place of a recording of so many rows.
pub(super) fn spans(count: usize) -> Vec<Span> {
    vec![Span::Text("<|audio>".into()), Span::Rows { count, grid: None }, Span::Text("<audio|>".into())]
}

impl Conformer {
    /// From `[1, channels, time, frequency]` to the rows.
    fn subsample(&self, g: &mut Recorder, mut planes: Tensor) -> Result<Tensor> {
        let Self { width, channels: [first, second], eps, .. } = *self;
        let (window, mut x) = (Window { stride: [2; 2], before: [1; 2], after: [1; 2] }, planes);
        for (name, [inputs, outputs]) in [("layer0", [1, first]), ("layer1", [first, second])] {
            let filters = filters(&mut g.scope(name), [inputs, outputs])?;
            let convolved = g.conv2d(planes, filters, None, window)?;
            let [_, _, time, frequency] = g.dims(convolved)?;
            // The norm is over the channels of each place, so those are made neighbours.
            let by_place =
                g.strided(convolved, 0, &[time, frequency, outputs], &[frequency, 1, time * frequency])?;
            let by_place = g.copy(by_place)?;
            let scale = g.scope(name).weight_of("norm", &[outputs])?;
            let normed = g.norm(by_place, Norm { centred: true, ..Norm::rms(Some(scale), eps) })?;
            x = g.activate(normed, Activation::LeakyRelu(0.0))?;
            planes =
                g.strided(x, 0, &[1, outputs, time, frequency], &[0, 1, frequency * outputs, outputs])?;
        }
        let columns = g.shape(x).row_len();
        let rows = g.reshape(x, &[columns])?;
        g.project("input_proj_linear", rows, width, false)
    }

    fn feed_forward(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let normed = g.normalize("pre_layer_norm", x, EPS)?;
        let hidden = clipped_linear(g, "ffw_layer_1", normed, FFN_FACTOR * self.width, self.clips)?;
        let hidden = g.activate(hidden, Activation::Silu)?;
        let update = clipped_linear(g, "ffw_layer_2", hidden, self.width, self.clips)?;
        let update = g.normalize("post_layer_norm", update, EPS)?;
        Ok(g.map(Function::AddScaled(0.5), &[x, update])?)
    }

    /// Each row's query is a matrix of its own, and meets its window of keys in a view whose windows overlap.
    fn attend(&self, g: &mut Recorder, x: Tensor, tables: Tables) -> Result<Tensor> {
        let (heads, [rows, width]) = (self.heads, g.dims(x)?);
        let (size, normed) = (width / heads, g.normalize("norm_pre_attn", x, EPS)?);
        let windows = |g: &mut Recorder, name: &str| -> Result<Tensor> {
            let projected = clipped_linear(g, name, normed, width, self.clips)?;
            let padded = tables.after_zeros(g, WINDOW - 1, projected)?;
            Ok(g.strided(padded, 0, &[heads, rows, WINDOW, size], &[size, width, width, 1])?)
        };
        let q = clipped_linear(g, "self_attn.q_proj", normed, width, self.clips)?;
        let q = g.strided(q, 0, &[heads, rows, size], &[size, width, 1])?;
        let scales = g.weight(self.query_scales(&g.weights.scope("self_attn"), size)?);
        let q = g.map(Function::Mul, &[q, scales])?;

        let places = g.project("self_attn.relative_k_proj", tables.distances, width, false)?;
        let places = g.strided(places, 0, &[heads, size, WINDOW], &[size, 1, width])?;
        let by_place = g.matmul(q, places, 1.0, None)?;
        let (q, by_place) = (g.reshape(q, &[rows, 1, size])?, g.reshape(by_place, &[rows, 1, WINDOW])?);
        let (scale, key_scale) = (1.0 / ((size as f32).sqrt() * LN_2 * SCORE_CAP), (1.0 + E).log2());
        let keys = windows(g, "self_attn.k_proj")?;
        let keys = g.transpose(keys, 2, 3)?;
        let scores = g.matmul(q, keys, scale * key_scale, Some((by_place, scale)))?;
        let scores = g.activate(scores, Activation::Tanh)?;
        let capped = g.map(Function::AddScaled(SCORE_CAP), &[tables.mask, scores])?;
        let (shares, values) = (g.softmax(capped)?, windows(g, "self_attn.v_proj")?);
        let by_head = g.matmul(shares, values, 1.0, None)?;

        let attended = g.transpose(by_head, 0, 1)?;
        let attended = g.reshape_all(attended, &[rows, width])?;
        let update = clipped_linear(g, "self_attn.post", attended, width, self.clips)?;
        let update = g.normalize("norm_post_attn", update, EPS)?;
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
    fn convolve(&self, g: &mut Recorder, x: Tensor, tables: Tables) -> Result<Tensor> {
        let (&Self { kernel_size, eps, .. }, [rows, width]) = (self, g.dims(x)?);
        let normed = g.normalize("pre_layer_norm", x, eps)?;
        let both = clipped_linear(g, "linear_start", normed, 2 * width, self.clips)?;
        let (gate, up) = (g.slice(both, 1, width..2 * width)?, g.slice(both, 1, 0..width)?);
        let gated = g.gated(gate, up, Activation::Sigmoid)?;
        let padded = tables.after_zeros(g, kernel_size - 1, gated)?;
        let kernel = g.weight_of("depthwise_conv1d", &[width, kernel_size])?;
        let mut sum = tables.zeros;
        for tap in 0..kernel_size {
            let (earlier, factors) =
                (g.slice(padded, 0, tap..tap + rows)?, g.strided(kernel, tap, &[width], &[kernel_size])?);
            sum = g.map(Function::AddProduct, &[sum, earlier, factors])?;
        }
        let normed = g.normalize("conv_norm", sum, eps)?;
        let hidden = g.activate(normed, Activation::Silu)?;
        let update = clipped_linear(g, "linear_end", hidden, width, self.clips)?;
        Ok(g.add(x, update)?)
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
    fn after_zeros(&self, g: &mut Recorder, count: usize, x: Tensor) -> Result<Tensor> {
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

/// The weight of the 3x3 convolution `conv`, as `[outputs, inputs, 3, 3]`. MLX keeps the inputs last.
fn filters(g: &mut Recorder, [inputs, outputs]: [usize; 2]) -> Result<Tensor> {
    let dims = [outputs, inputs, 3, 3];
    g.weight_of("conv", &dims).or_else(|error| {
        let stored = g.weight_of("conv", &[outputs, 3, 3, inputs]).map_err(|_| error)?;
        Ok(g.strided(stored, 0, &dims, &[9 * inputs, 1, 3 * inputs, inputs])?)
    })
}

pub(super) fn samples(name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>> {
    let mut samples = Sound::from_bytes(name, bytes).samples(MAX_SECONDS as f64)?;
    // What little is over the limit counts as an encoder's padding.
    samples.truncate(MAX_SAMPLES);
    if gemma4_frames(samples.len()) == 0 {
        return Err(pewter_media::Error(format!("{name} lasts only 10 ms or less; use a longer recording")));
    }
    Ok(samples)
}
