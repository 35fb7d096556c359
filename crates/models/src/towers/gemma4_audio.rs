//! Gemma 4's audio tower: two convolutions leave a row for each 40 ms, and conformer layers follow.

use std::f32::consts::{E, LN_2};

use pewter_formats::towers::{AudioConfig, TowerFiles};
use pewter_media::sound::{GEMMA4_BINS, RATE, Sound, gemma4_features, gemma4_frames};
use pewter_runtime::tensor::{Activation, Conv2dOptions, DType, Device, Tensor, internal};

use super::{Span, Tower};
use crate::eager::{Loader, Result};

const MAX_SECONDS: usize = 30;
const MAX_SAMPLES: usize = MAX_SECONDS * RATE as usize;
const FRAMES_PER_ROW: usize = 4;
/// The rows that attention sees, the current one included.
const WINDOW: usize = 12;
const SCORE_CAP: f32 = 50.0;
/// Added to the score of a place before the first row.
const HIDDEN: f32 = -1e9;
const FFN_FACTOR: usize = 4;
/// Of the norms for which the config has no say.
const EPS: f32 = 1e-6;

pub struct Conformer {
    pub files: TowerFiles,
    pub config: AudioConfig,
    /// That of the language model.
    pub text_width: usize,
}

impl Tower for Conformer {
    fn placeholder(&self) -> &'static str {
        "<|audio|>"
    }

    fn layout(&self, name: &str, bytes: &[u8]) -> Result<Vec<Span>> {
        let count = gemma4_frames(samples(name, bytes)?.len()).div_ceil(FRAMES_PER_ROW);
        Ok(vec![
            Span::Text("<|audio>".into()),
            Span::Rows { count, grid: None },
            Span::Text("<audio|>".into()),
        ])
    }

    fn encode(&self, device: &Device, name: &str, bytes: &[u8]) -> Result<Vec<f32>> {
        let AudioConfig { layers, width, out_width, eps, .. } = self.config;
        let root = Loader { device, weights: self.files.audio_weights() };
        let load = root.scope("audio_tower");
        let features = gemma4_features(&samples(name, bytes)?);
        let x = self.subsample(&load.scope("subsample_conv_projection"), &features)?;
        let (distances, mask) = (distances(device, width)?, mask(device, x.dims()[0])?);
        for index in 0..layers {
            // The weights of the layer before go only once the device has finished with them.
            device.clear_pool()?;
            let (batch, load) = (device.batch(), load.scope("layers").scope(index));
            self.feed_forward(&load.scope("feed_forward1"), &x)?;
            self.attend(&load, &x, &distances, &mask)?;
            self.convolve(&load.scope("lconv1d"), &x)?;
            self.feed_forward(&load.scope("feed_forward2"), &x)?;
            device.output(&x).copy(&norm(&load, "norm_out", &x, EPS)?)?;
            batch.end()?;
        }
        device.clear_pool()?;
        let x = load.linear("output_proj", [width, out_width], true)?.apply(device, &x)?;
        let projection =
            root.linear("embed_audio.embedding_projection", [out_width, self.text_width], false)?;
        Ok(projection.apply(device, &device.rms_norm(&x, None, eps)?)?.to_vec()?)
    }

    fn most_rows(&self) -> usize {
        gemma4_frames(MAX_SAMPLES).div_ceil(FRAMES_PER_ROW)
    }

    fn working_bytes(&self, rows: usize) -> usize {
        let AudioConfig { width, channels: [first, second], out_width, .. } = self.config;
        let subsampling =
            rows * GEMMA4_BINS * (3 * first + second + 8) + second * (9 * first + GEMMA4_BINS * width);
        let layer = (4 * FFN_FACTOR + 8) * width * width + (rows + WINDOW) * width * (2 * FFN_FACTOR + 16);
        let projections = (out_width + rows) * (width + self.text_width) + 2 * rows * out_width;
        subsampling.max(layer).max(projections) * size_of::<f32>() * 9 / 8
    }
}

impl Conformer {
    fn subsample(&self, load: &Loader, features: &[f32]) -> Result<Tensor> {
        let (ops, AudioConfig { width, channels: [first, second], eps, .. }) = (load.device, self.config);
        // As [batch, time, frequency, channels].
        let mut x = ops.tensor(features, &[1, features.len() / GEMMA4_BINS, GEMMA4_BINS, 1])?;
        for (name, shape) in [("layer0", [1, first]), ("layer1", [first, second])] {
            let (load, options) = (load.scope(name), Conv2dOptions::new().stride(2, 2).padding(1, 1));
            let filters =
                internal::constant(ops, self.files.audio_filters(&load.weights.scope("conv"), shape)?)?;
            let planes = ops.conv2d(&x.permute(&[0, 3, 1, 2])?, &filters, None, &options)?;
            x = ops.copy(&planes.permute(&[0, 2, 3, 1])?)?;
            ops.output(&x).layer_norm(&x, Some(&load.tensor("norm.weight", &[shape[1]])?), None, eps)?;
            ops.output(&x).activate(&x, Activation::LeakyRelu(0.0))?;
        }
        let (rows, columns) = (x.dims()[1], x.dims()[2] * second);
        load.linear("input_proj_linear", [columns, width], false)?.apply(ops, &x.reshape(&[rows, columns])?)
    }

    fn feed_forward(&self, load: &Loader, x: &Tensor) -> Result<()> {
        let (ops, width) = (load.device, self.config.width);
        let hidden =
            self.linear(load, "ffw_layer_1", &norm(load, "pre_layer_norm", x, EPS)?, FFN_FACTOR * width)?;
        ops.output(&hidden).activate(&hidden, Activation::Silu)?;
        let update = norm(load, "post_layer_norm", &self.linear(load, "ffw_layer_2", &hidden, width)?, EPS)?;
        ops.output(x).add_scaled(x, &update, 0.5)?;
        Ok(())
    }

    /// Each row's query is a matrix of its own, and meets its window of keys in a view whose windows overlap.
    fn attend(&self, layer: &Loader, x: &Tensor, distances: &Tensor, mask: &Tensor) -> Result<()> {
        let (ops, load, AudioConfig { width, heads, .. }) =
            (layer.device, layer.scope("self_attn"), self.config);
        let (rows, size) = (x.dims()[0], width / heads);
        let normed = norm(layer, "norm_pre_attn", x, EPS)?;
        let windows = |name: &str| -> Result<Tensor> {
            let padded = after_zeros(WINDOW - 1, &self.linear(&load, name, &normed, width)?)?;
            Ok(padded.strided(0, &[heads, rows, WINDOW, size], &[size, width, width, 1])?)
        };
        let scales = ops.tensor(&self.files.audio_query_scales(&load.weights, size)?, &[size])?;
        let q = self.linear(&load, "q_proj", &normed, width)?.reshape(&[rows, heads, size])?;
        let q = ops.mul(&q.transpose(0, 1)?, &scales)?;

        let places = load.linear("relative_k_proj", [width; 2], false)?.apply(ops, distances)?;
        let by_place = ops.matmul(&q, &places.reshape(&[WINDOW, heads, size])?.permute(&[1, 2, 0])?)?;
        let (q, by_place) =
            (q.reshape(&[heads, rows, 1, size])?, by_place.reshape(&[heads, rows, 1, WINDOW])?);
        let (scale, key_scale) = (1.0 / ((size as f32).sqrt() * LN_2 * SCORE_CAP), (1.0 + E).log2());
        let scores =
            ops.gemm(scale * key_scale, &q, &windows("k_proj")?.transpose(2, 3)?, scale, Some(&by_place))?;
        let capped = ops.add_scaled(mask, &ops.activate(&scores, Activation::Tanh)?, SCORE_CAP)?;
        let attended = ops.matmul(&ops.softmax(&capped)?, &windows("v_proj")?)?;

        let attended = ops.copy(&attended.transpose(0, 1)?)?.reshape(&[rows, width])?;
        let update = self.linear(&load, "post", &attended, width)?;
        ops.output(x).add(x, &norm(layer, "norm_post_attn", &update, EPS)?)?;
        Ok(())
    }

    /// Each channel by itself, over the rows up to the current one.
    fn convolve(&self, load: &Loader, x: &Tensor) -> Result<()> {
        let (ops, rows, AudioConfig { width, kernel_size, eps, .. }) =
            (load.device, x.dims()[0], self.config);
        let both = self.linear(load, "linear_start", &norm(load, "pre_layer_norm", x, eps)?, 2 * width)?;
        let gated = ops.gated(&both.slice(1, width..)?, &both.slice(1, ..width)?, Activation::Sigmoid)?;
        let (padded, sum) = (after_zeros(kernel_size - 1, &gated)?, ops.zeros(DType::F32, x.dims())?);
        let weights = load.tensor("depthwise_conv1d.weight", &[width, kernel_size])?.transpose(0, 1)?;
        for tap in 0..kernel_size {
            ops.output(&sum).add_gated(
                &sum,
                &weights.slice(0, tap..=tap)?,
                &padded.slice(0, tap..tap + rows)?,
            )?;
        }
        let hidden = ops.activate(&norm(load, "conv_norm", &sum, eps)?, Activation::Silu)?;
        ops.output(x).add(x, &self.linear(load, "linear_end", &hidden, width)?)?;
        Ok(())
    }

    fn linear(&self, load: &Loader, name: &str, x: &Tensor, outputs: usize) -> Result<Tensor> {
        load.clamped_linear(name, [x.dims()[1], outputs], self.config.clamps)?.apply(load.device, x)
    }
}

fn samples(name: &str, bytes: &[u8]) -> Result<Vec<f32>> {
    let mut samples = Sound::from_bytes(name, bytes).samples(MAX_SECONDS as f64)?;
    // What little is over the limit counts as an encoder's padding.
    samples.truncate(MAX_SAMPLES);
    if gemma4_frames(samples.len()) == 0 {
        return Err(
            pewter_media::Error(format!("{name} lasts only 10 ms or less; use a longer recording")).into()
        );
    }
    Ok(samples)
}

fn norm(load: &Loader, name: &str, x: &Tensor, eps: f32) -> Result<Tensor> {
    Ok(load.device.rms_norm(x, Some(&load.scope(name).tensor("weight", &x.dims()[1..])?), eps)?)
}

fn after_zeros(count: usize, x: &Tensor) -> Result<Tensor> {
    let ops = x.device();
    let padded = ops.zeros(DType::F32, &[count + x.dims()[0], x.dims()[1]])?;
    ops.output(&padded.slice(0, count..)?).copy(x)?;
    Ok(padded)
}

/// Sines and then cosines of how far back each place in a window is.
fn distances(device: &Device, width: usize) -> Result<Tensor> {
    let half = width / 2;
    let row = |distance: usize| {
        let angles =
            (0..half).map(move |at| distance as f64 * 1e-4f64.powf(at as f64 / (half - 1).max(1) as f64));
        angles.clone().map(f64::sin).chain(angles.map(f64::cos)).map(|value| value as f32)
    };
    Ok(device.tensor(&Vec::from_iter((0..WINDOW).rev().flat_map(row)), &[WINDOW, width])?)
}

fn mask(device: &Device, rows: usize) -> Result<Tensor> {
    let row = |row: usize| (0..WINDOW).rev().map(move |distance| if distance > row { HIDDEN } else { 0.0 });
    Ok(device.tensor(&Vec::from_iter((0..rows).flat_map(row)), &[rows, 1, WINDOW])?)
}
