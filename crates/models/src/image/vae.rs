//! The autoencoder between pictures, with values from -1 to 1, and the latents that a denoiser works on.

use std::ops::Range;

use pewter_formats::Fields;
use pewter_formats::component::Component;
use pewter_formats::settings::{MAX_LAYERS, MAX_SIZE, check_above, check_size, unsupported};
use pewter_graph::{Activation, DType, Function, Norm, Tensor, Window};
use serde_json::Value;

use super::{COLOURS, Denoiser, Family, PATCH, PATCH_AREA, Recorder, runs};
use crate::nn::names::{split_layer, translated};
use crate::{Error, Result};

/// Each but the last halves the picture's sides.
const LEVELS: usize = 4;
/// An integer that only training reads.
pub(super) const BATCH_COUNT: &str = "bn.num_batches_tracked";
const GROUPS: usize = 32;
const EPS: f32 = 1e-6;
/// More attention scores at a time would be no faster.
const MAX_SCORES: usize = 1 << 26;
/// The most rows that a band is read with beyond its own, which is when it is doubled.
const BORDER_ROWS: usize = 4;
const BATCH_NORM_EPS: f32 = 1e-4;
/// Flux.1's VAE has this, and is also Z-Image's.
const FLUX1_SCALING: LatentScaling = LatentScaling::Affine { factor: 0.3611, shift: 0.1159 };

/// Within the encoder or the decoder, as LDM and as diffusers name it.
const MODULES: [(&str, &str); 8] = [
    ("norm_out", "conv_norm_out"),
    ("mid.block_1", "mid_block.resnets.0"),
    ("mid.block_2", "mid_block.resnets.1"),
    ("mid.attn_1.norm", "mid_block.attentions.0.group_norm"),
    ("mid.attn_1.q", "mid_block.attentions.0.to_q"),
    ("mid.attn_1.k", "mid_block.attentions.0.to_k"),
    ("mid.attn_1.v", "mid_block.attentions.0.to_v"),
    ("mid.attn_1.proj_out", "mid_block.attentions.0.to_out.0"),
];

const IN_LEVEL: [(&str, &str); 3] =
    [("block", "resnets"), ("downsample", "downsamplers.0"), ("upsample", "upsamplers.0")];

#[derive(Debug, Clone, PartialEq)]
pub struct Vae {
    pub latent_channels: usize,
    /// The channels of the encoder's four levels, from the picture's side.
    pub widths: Vec<usize>,
    /// In the same order.
    pub decoder_widths: Vec<usize>,
    /// Residual blocks in a level of the encoder. The decoder has one more.
    pub layers_per_block: usize,
    pub groups: usize,
    /// Whether a 1x1 convolution follows the encoder.
    pub quant_conv: bool,
    /// Whether one precedes the decoder.
    pub post_quant_conv: bool,
    pub has_encoder: bool,
    pub scaling: LatentScaling,
}

/// How the VAE's latents become the transformer's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LatentScaling {
    /// By `bn.running_mean` and `bn.running_var`, over the channels of a token.
    BatchNorm { eps: f32 },
    /// `(latent - shift) * factor`.
    Affine { factor: f32, shift: f32 },
}

/// Reads the VAE that `files` hold, if it fits the denoiser.
pub fn open(mut files: Component, family: &Family, denoiser: &dyn Denoiser) -> Result<(Vae, Component)> {
    let file = files.name();
    files.tensors.remove(BATCH_COUNT);
    files.restore()?;
    files.tensors.rename(&file, in_diffusers)?;
    let has_encoder = files.has("encoder.conv_in.weight");
    files.tensors.retain(|name| has_encoder || !name.starts_with("quant_conv."));
    let config = match &files.config {
        Some(config) => Vae::from_json(config.fields()?, has_encoder)?,
        None => Vae::from_shapes(&files, has_encoder)?,
    };
    config.check_fit(&file, family, denoiser)?;
    Ok((config, files))
}

impl Vae {
    /// Defaults are those of diffusers.
    pub(super) fn from_json(config: Fields, has_encoder: bool) -> Result<Self> {
        let (scaling, latent_channels, layers_per_block) = match config.require("_class_name")? {
            "AutoencoderKLFlux2" => {
                let eps = config.get_or("batch_norm_eps", BATCH_NORM_EPS)?;
                (LatentScaling::BatchNorm { eps }, 32, 2)
            }
            "AutoencoderKL" => {
                let factor = config.get_or("scaling_factor", 0.18215)?;
                (LatentScaling::Affine { factor, shift: config.get_or("shift_factor", 0.0)? }, 4, 1)
            }
            other => {
                let instead = "with AutoencoderKL or AutoencoderKLFlux2";
                return Err(unsupported(config.file(), format!("the VAE {other:?}"), instead));
            }
        };
        config.expect("in_channels", COLOURS)?;
        config.expect("out_channels", COLOURS)?;
        config.expect("act_fn", "silu")?;
        config.expect("down_block_types", ["DownEncoderBlock2D"; LEVELS])?;
        config.expect("up_block_types", ["UpDecoderBlock2D"; LEVELS])?;
        config.expect("mid_block_add_attention", true)?;
        config.expect("patch_size", [PATCH; 2])?;
        for key in ["latents_mean", "latents_std", "quantization_config"] {
            config.expect(key, Value::Null)?;
        }
        let widths: Vec<usize> = config.require("block_out_channels")?;
        Self {
            latent_channels: config.get_or("latent_channels", latent_channels)?,
            decoder_widths: config.get("decoder_block_out_channels")?.unwrap_or_else(|| widths.clone()),
            widths,
            layers_per_block: config.get_or("layers_per_block", layers_per_block)?,
            groups: config.get_or("norm_num_groups", GROUPS)?,
            quant_conv: has_encoder && config.get_or("use_quant_conv", true)?,
            post_quant_conv: config.get_or("use_post_quant_conv", true)?,
            has_encoder,
            scaling,
        }
        .validated(config.file())
    }

    fn from_shapes(shapes: &Component, has_encoder: bool) -> Result<Self> {
        let widths_of = |list: &str| {
            let width = |level| shapes.size(&format!("{list}.{level}.resnets.0.conv1.weight"), 0);
            (0..shapes.count(list)?).map(width).collect::<Result<Vec<_>>>()
        };
        let mut decoder_widths = widths_of("decoder.up_blocks")?;
        decoder_widths.reverse();
        let config = Self {
            latent_channels: shapes.size("decoder.conv_in.weight", 1)?,
            widths: if has_encoder { widths_of("encoder.down_blocks")? } else { decoder_widths.clone() },
            decoder_widths,
            layers_per_block: shapes.count("decoder.up_blocks.0.resnets")? - 1,
            groups: GROUPS,
            quant_conv: shapes.has("quant_conv.weight"),
            post_quant_conv: shapes.has("post_quant_conv.weight"),
            has_encoder,
            scaling: match shapes.has("bn.running_mean") {
                true => LatentScaling::BatchNorm { eps: BATCH_NORM_EPS },
                false => FLUX1_SCALING,
            },
        };
        config.validated(&shapes.name())
    }

    fn validated(self, file: &str) -> Result<Self> {
        check_size(file, "number of latent channels", self.latent_channels, MAX_SIZE)?;
        check_size(file, "number of layers in a block", self.layers_per_block, MAX_LAYERS)?;
        let groups = check_size(file, "number of groups", self.groups, MAX_SIZE)?;
        for widths in [&self.widths, &self.decoder_widths] {
            if widths.len() != LEVELS {
                let what = format!("a VAE of {} levels", widths.len());
                return Err(unsupported(file, what, &format!("whose VAE has {LEVELS}")));
            }
            for &width in widths {
                if !check_size(file, "width", width, MAX_SIZE)?.is_multiple_of(groups) {
                    let cause = format!("{groups} groups cannot share {width} channels");
                    return Err(Error::damaged(file, cause));
                }
            }
        }
        match self.scaling {
            LatentScaling::BatchNorm { eps } => check_above(file, "batch norm epsilon", eps, 0.0)?,
            LatentScaling::Affine { shift, .. } if !shift.is_finite() => {
                return Err(Error::damaged(file, format!("its shift factor is {shift}")));
            }
            LatentScaling::Affine { factor, .. } => check_above(file, "scaling factor", factor, 0.0)?,
        }
        Ok(self)
    }

    pub(super) fn check_fit(&self, file: &str, family: &Family, denoiser: &dyn Denoiser) -> Result<()> {
        let (channels, owner) = (denoiser.sizes().token_len, family.vae_of);
        let fault = if self.latent_channels * PATCH_AREA != channels {
            let wanted = channels as f64 / PATCH_AREA as f64;
            format!("has {} latent channels, but the model needs {wanted}", self.latent_channels)
        } else if matches!(self.scaling, LatentScaling::BatchNorm { .. }) != family.packs_latents {
            "scales its latents in another way than the model needs".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("{file} {fault}; name the VAE of {owner} with --vae")))
    }
}

/// From LDM's names, which Black Forest Labs keep. Those of diffusers stay as they are.
fn in_diffusers(name: &str) -> String {
    let Some((half @ ("encoder" | "decoder"), rest)) = name.split_once('.') else { return name.to_owned() };
    if rest.starts_with("quant_conv.") || rest.starts_with("post_quant_conv.") {
        return rest.to_owned();
    }
    let rest = rest.replace(".nin_shortcut.", ".conv_shortcut.");
    let in_level = |list: &str| {
        let (level, rest) = split_layer(&rest, list)?;
        let level: usize = level.parse().ok()?;
        // LDM numbers the decoder's levels from the picture's side, and diffusers as they run.
        let level = if list == "up" && level < LEVELS { LEVELS - 1 - level } else { level };
        Some(format!("{list}_blocks.{level}.{}", translated(&IN_LEVEL, rest)))
    };
    format!("{half}.{}", in_level("down").or(in_level("up")).unwrap_or_else(|| translated(&MODULES, &rest)))
}

impl Vae {
    /// The side of the squares whose values become channels of the latents.
    fn packing(&self) -> usize {
        if matches!(self.scaling, LatentScaling::BatchNorm { .. }) { PATCH } else { 1 }
    }

    /// For a picture whose sides are multiples of 16.
    pub fn latent_dims(&self, [height, width]: [usize; 2]) -> [usize; 3] {
        let side = self.packing() << (LEVELS - 1);
        [self.latent_channels * self.packing().pow(2), height / side, width / side]
    }

    /// Multiplications to decode a pixel. A level has about ten convolutions of 3x3, and a quarter of the places of
    /// the one before.
    pub fn pixel_work(&self) -> f64 {
        let levels = self.decoder_widths.iter().zip(0..);
        levels.map(|(&width, level)| 90.0 * (width * width) as f64 / 4f64.powi(level)).sum()
    }

    /// `offset + factor * x`, where `affine` gives those two from a channel's mean and deviation.
    fn rescale(&self, g: &mut Recorder, x: Tensor, affine: fn(f32, f32) -> (f32, f32)) -> Result<Tensor> {
        let (offsets, factors): (Vec<f32>, Vec<f32>) = match self.scaling {
            LatentScaling::Affine { factor, shift } => {
                (0..self.latent_channels).map(|_| affine(shift, factor.recip())).unzip()
            }
            LatentScaling::BatchNorm { eps } => {
                let read = |name| g.weights.scope("bn").get(name, &[PATCH_AREA * self.latent_channels]);
                let moments = read("running_mean")?.to_f32()?.into_iter().zip(read("running_var")?.to_f32()?);
                moments.map(|(mean, variance)| affine(mean, (variance + eps).sqrt())).unzip()
            }
        };
        let dims = [self.latent_channels, self.packing(), self.packing(), 1, 1];
        let (offsets, factors) = (g.table(&dims, offsets), g.table(&dims, factors));
        Ok(g.map(Function::AddProduct, &[offsets, factors, x])?)
    }

    /// From a picture, with values from -1 to 1, to its likeliest latents.
    pub(super) fn record_encoder(&self, g: &mut Recorder, [height, width]: [usize; 2]) -> Result<Tensor> {
        let picture = g.argument(&[1, COLOURS, height, width]);
        let (net, picture) = (Layers::new(g, self.groups), Map::whole(g, picture)?);
        let mut x = net.conv(g, "encoder.conv_in", &picture, [self.widths[0], 3, 1])?;
        for (level, &channels) in self.widths.iter().enumerate() {
            let g = &mut g.scope(format_args!("encoder.down_blocks.{level}"));
            for index in 0..self.layers_per_block {
                x = net.residual(g, index, &x, channels)?;
            }
            if level + 1 < LEVELS {
                x = net.conv(g, "downsamplers.0.conv", &x, [channels, 3, 2])?;
            }
        }
        x = net.middle(&mut g.scope("encoder.mid_block"), &x)?;
        // It gives means, and then variances.
        x = net.last(&mut g.scope("encoder"), &x, 2 * self.latent_channels)?;
        if self.quant_conv {
            x = net.conv(g, "quant_conv", &x, [x.dims[0], 1, 1])?;
        }
        let moments = x.rows(g, 0..x.dims[1])?;
        let means = g.squares(moments, self.latent_channels, self.packing())?;
        self.rescale(g, means, |mean, deviation| (-mean / deviation, deviation.recip()))
    }

    /// From latents to a picture of this size.
    pub(super) fn record_decoder(&self, g: &mut Recorder, size: [usize; 2]) -> Result<Tensor> {
        let ([_, down, across], channels, side) =
            (self.latent_dims(size), self.latent_channels, self.packing());
        let latents = g.argument(&[channels, side, side, down, across]);
        let latents = self.rescale(g, latents, |mean, deviation| (mean, deviation))?;
        let unpacked = g.empty(DType::F32, &[1, channels, side * down, side * across])?;
        let place = g.squares(unpacked, channels, side)?;
        g.store(latents, place)?;

        let (mut x, net) = (Map::whole(g, unpacked)?, Layers::new(g, self.groups));
        if self.post_quant_conv {
            x = net.conv(g, "post_quant_conv", &x, [channels, 1, 1])?;
        }
        let g = &mut g.scope("decoder");
        x = net.conv(g, "conv_in", &x, [self.decoder_widths[LEVELS - 1], 3, 1])?;
        x = net.middle(&mut g.scope("mid_block"), &x)?;
        for (level, &channels) in self.decoder_widths.iter().rev().enumerate() {
            let g = &mut g.scope(format_args!("up_blocks.{level}"));
            for index in 0..=self.layers_per_block {
                x = net.residual(g, index, &x, channels)?;
            }
            if level + 1 < LEVELS {
                x = net.conv(g, "upsamplers.0.conv", &x.doubled(), [channels, 3, 1])?;
            }
        }
        net.last(g, &x, COLOURS)?.rows(g, 0..size[0])
    }
}

/// A convolution's output channels, the side of its window, and its stride.
type Kernel = [usize; 3];

/// A feature map in bands of whole rows, so that no tensor is larger than a piece.
///
/// A layer runs over all bands before the next one starts, each band with the rows that border it, and norms use the
/// moments of the whole map. So the result is that of the uncut map.
#[derive(Clone)]
struct Map {
    /// Channels, height and width.
    dims: [usize; 3],
    bands: Vec<Band>,
    reading: Reading,
}

#[derive(Clone)]
struct Band {
    rows: Range<usize>,
    /// `[1, channels, rows, width]`.
    values: Tensor,
    /// `None` if the band is the whole map.
    digest: Option<Digest>,
}

/// What the work on other bands needs of a band, which itself may be waiting on the host.
#[derive(Clone, Copy)]
struct Digest {
    /// Its first row and its last.
    edges: Tensor,
    /// The mean and the variance of each row of each channel, both `[channels, rows]`.
    moments: [Tensor; 2],
}

/// What is done to a map's rows as they are read, so that the outcome is never stored whole.
#[derive(Clone, Copy)]
enum Reading {
    /// They are as they were stored.
    Plain,
    /// Each value is repeated down and across.
    Doubled,
    /// `(x - mean) * factor + bias` for each channel, and then perhaps SiLU.
    Normed { means: Tensor, factors: Tensor, biases: Tensor, silu: bool },
}

impl Map {
    fn whole(g: &Recorder, values: Tensor) -> Result<Self> {
        let [_, dims @ ..] = g.dims::<4>(values)?;
        let band = Band { rows: 0..dims[1], values, digest: None };
        Ok(Self { dims, bands: vec![band], reading: Reading::Plain })
    }

    fn doubled(self) -> Self {
        let [channels, height, width] = self.dims;
        Self { dims: [channels, 2 * height, 2 * width], reading: Reading::Doubled, ..self }
    }

    /// The bands of a map of `height` that is made from this one, with `row_len` values for each row. Each lies within
    /// one of this map's, so that it needs only the edges of the others.
    fn cut(&self, g: &Recorder, height: usize, row_len: usize) -> Vec<Range<usize>> {
        let most = g.piece_rows(row_len);
        if height <= most {
            return Vec::from_iter(runs(0..height, height));
        }
        let stored: usize = self.bands.iter().map(|band| band.rows.len()).sum();
        let scaled = |row: usize| (row * height).div_ceil(stored);
        let cut = |Band { rows, .. }: &Band| {
            runs(scaled(rows.start)..scaled(rows.end), most.saturating_sub(BORDER_ROWS))
        };
        self.bands.iter().flat_map(cut).collect()
    }

    /// `[1, channels, rows, width]`.
    fn rows(&self, g: &mut Recorder, wanted: Range<usize>) -> Result<Tensor> {
        match self.reading {
            Reading::Plain => self.stored_rows(g, wanted),
            Reading::Doubled => {
                let halved = self.stored_rows(g, wanted.start / 2..wanted.end.div_ceil(2))?;
                let (doubled, first) = (g.upsample(halved)?, wanted.start % 2);
                Ok(g.slice(doubled, 2, first..first + wanted.len())?)
            }
            Reading::Normed { means, factors, biases, silu } => {
                let x = self.stored_rows(g, wanted)?;
                let centred = g.map(Function::AddScaled(-1.0), &[x, means])?;
                let normed = g.map(Function::AddProduct, &[biases, factors, centred])?;
                g.retype(normed, DType::F32)?;
                if silu { g.activate(normed, Activation::Silu) } else { Ok(normed) }
            }
        }
    }

    /// Some rows of its convolution by the module `name`.
    fn convolve(&self, g: &mut Recorder, name: &str, kernel: Kernel, rows: Range<usize>) -> Result<Tensor> {
        let ([outputs, side, stride], height) = (kernel, self.dims[1]);
        // A stride has its zeros only at the bottom and the right.
        let (before, after) = if stride == 1 { (side / 2, side / 2) } else { (0, 1) };
        let (top, bottom) = (rows.start * stride, (rows.end - 1) * stride + side - before);
        let window = Window {
            stride: [stride; 2],
            before: [before.saturating_sub(top), before],
            after: [bottom.saturating_sub(height), after],
        };
        let seen = self.rows(g, top.saturating_sub(before)..bottom.min(height))?;
        g.convolve(name, seen, [outputs, side, side], window)
    }

    fn stored_rows(&self, g: &mut Recorder, wanted: Range<usize>) -> Result<Tensor> {
        let mut parts = Vec::new();
        for &Band { ref rows, values, digest } in &self.bands {
            let within =
                wanted.start.saturating_sub(rows.start)..wanted.end.min(rows.end).saturating_sub(rows.start);
            parts.push(match digest {
                _ if within.is_empty() => continue,
                _ if within.len() == rows.len() => values,
                Some(Digest { edges, .. }) if within.end == 1 => g.slice(edges, 2, 0..1)?,
                Some(Digest { edges, .. }) if within.start + 1 == rows.len() => g.slice(edges, 2, 1..2)?,
                _ => g.slice(values, 2, within)?,
            });
        }
        Ok(g.concat(&parts, 2)?)
    }
}

/// Records the layers of the encoder or the decoder, with a layer of the graph for each band.
struct Layers {
    groups: usize,
    /// The number 1, repeated to make the vector by which a product sums.
    one: Tensor,
}

impl Layers {
    fn new(g: &mut Recorder, groups: usize) -> Self {
        Self { one: g.table(&[1], [1.0]), groups }
    }

    fn bands(
        &self,
        g: &mut Recorder,
        dims @ [channels, height, width]: [usize; 3],
        cuts: &[Range<usize>],
        mut make: impl FnMut(&mut Recorder, Range<usize>) -> Result<Tensor>,
    ) -> Result<Map> {
        let mut bands = Vec::new();
        for rows in cuts {
            let (values, count, mut digest) = (make(g, rows.clone())?, rows.len(), None);
            if count < height {
                let strides = [0, count * width, (count - 1) * width, 1];
                let ends = g.strided(values, 0, &[1, channels, 2, width], &strides)?;
                let by_row = g.reshape_all(values, &[channels * count, width])?;
                let [means, variances] =
                    self.moments(g, by_row)?.map(|each| g.reshape_all(each, &[channels, count]));
                digest = Some(Digest { edges: g.copy(ends)?, moments: [means?, variances?] });
            }
            bands.push(Band { rows: rows.clone(), values, digest });
            g.next_layer();
        }
        Ok(Map { dims, bands, reading: Reading::Plain })
    }

    /// The mean of each row of a matrix, as a column.
    fn means(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor> {
        let [rows, len] = g.dims(x)?;
        let (ones, columns) = (g.strided(self.one, 0, &[1, len], &[0, 0])?, g.transpose(x, 0, 1)?);
        let means = g.matmul(ones, columns, (len as f32).recip(), None)?;
        Ok(g.reshape_all(means, &[rows, 1])?)
    }

    /// The same and the variances. They take two passes, since one would cancel when a mean is large.
    fn moments(&self, g: &mut Recorder, x: Tensor) -> Result<[Tensor; 2]> {
        let means = self.means(g, x)?;
        let centred = g.map(Function::AddScaled(-1.0), &[x, means])?;
        let squares = g.map(Function::Mul, &[centred, centred])?;
        Ok([means, self.means(g, squares)?])
    }

    fn group_norm(&self, g: &mut Recorder, name: &str, x: &Map, silu: bool) -> Result<Map> {
        let ([channels, height, width], groups) = (x.dims, self.groups);
        let (scale, shift) = (g.weight_of(name, &[channels])?, g.bias_of(name, channels)?);
        if let [Band { values, .. }] = x.bands[..] {
            let planes = g.reshape_all(values, &[1, channels, height * width])?;
            let norm = Norm { centred: true, shift: Some(shift), ..Norm::rms(Some(scale), EPS) };
            let normed = g.group_norm(planes, groups, norm)?;
            let normed = if silu { g.activate(normed, Activation::Silu)? } else { normed };
            let normed = g.reshape_all(normed, &[1, channels, height, width])?;
            return Map::whole(g, normed);
        }
        let [row_means, row_variances] = [0, 1].map(|moment| {
            let parts = Vec::from_iter(x.bands.iter().filter_map(|band| Some(band.digest?.moments[moment])));
            let all = g.concat(&parts, 1)?;
            g.reshape_all(all, &[groups, channels / groups * height])
        });
        // A group's variance is that within its rows plus that between them.
        let ([means, between], within) = (self.moments(g, row_means?)?, self.means(g, row_variances?)?);
        let variances = g.add(within, between)?;
        let inverse_deviations = g.map(Function::Rsqrt(EPS), &[variances])?;
        let scale = g.reshape_all(scale, &[groups, channels / groups])?;
        let factors = g.map(Function::Mul, &[inverse_deviations, scale])?;
        let means = g.strided(means, 0, &[groups, channels / groups], &[1, 0])?;
        let [means, factors, biases] =
            [means, factors, shift].map(|each| g.reshape_all(each, &[channels, 1, 1]));
        let reading = Reading::Normed { means: means?, factors: factors?, biases: biases?, silu };
        Ok(Map { reading, ..x.clone() })
    }

    fn conv(&self, g: &mut Recorder, name: &str, x: &Map, kernel: Kernel) -> Result<Map> {
        let ([channels, height, width], [outputs, _, stride]) = (x.dims, kernel);
        let dims = [outputs, height / stride, width / stride];
        let cuts = x.cut(g, dims[1], (stride * channels * width).max(outputs * dims[2]));
        self.bands(g, dims, &cuts, |g, rows| x.convolve(g, name, kernel, rows))
    }

    fn residual(&self, g: &mut Recorder, index: usize, x: &Map, outputs: usize) -> Result<Map> {
        let ([channels, height, width], g) = (x.dims, &mut g.scope(format_args!("resnets.{index}")));
        let (dims, cuts) = ([outputs, height, width], x.cut(g, height, channels.max(outputs) * width));
        let normed = self.group_norm(g, "norm1", x, true)?;
        let hidden =
            self.bands(g, dims, &cuts, |g, rows| normed.convolve(g, "conv1", [outputs, 3, 1], rows))?;
        let normed = self.group_norm(g, "norm2", &hidden, true)?;
        self.bands(g, dims, &cuts, |g, rows| {
            let update = normed.convolve(g, "conv2", [outputs, 3, 1], rows.clone())?;
            let shortcut = match channels == outputs {
                true => x.rows(g, rows)?,
                false => x.convolve(g, "conv_shortcut", [outputs, 1, 1], rows)?,
            };
            Ok(g.add(update, shortcut)?)
        })
    }

    /// One head over all places. It is too large for flash attention to be quick, so scores are stored, for a run of
    /// queries at a time.
    fn attention(&self, g: &mut Recorder, x: &Map) -> Result<Map> {
        let [channels, height, width] = x.dims;
        let (places, normed) = (height * width, self.group_norm(g, "group_norm", x, false)?);
        let planes = normed.rows(g, 0..height)?;
        let tokens = g.strided(planes, 0, &[places, channels], &[1, places])?;
        let tokens = g.copy(tokens)?;
        let [q, k, v] = ["to_q", "to_k", "to_v"].map(|name| g.project(name, tokens, channels, true));
        let (q, keys, v) = (q?, g.transpose(k?, 0, 1)?, v?);
        let attended = g.in_pieces(0..places, g.piece_rows(places).min(MAX_SCORES / places), |g, rows| {
            g.next_layer();
            let q = g.slice(q, 0, rows)?;
            let scores = g.matmul(q, keys, (channels as f32).sqrt().recip(), None)?;
            let shares = g.softmax(scores)?;
            Ok(g.matmul(shares, v, 1.0, None)?)
        })?;
        g.next_layer();
        let update = g.project("to_out.0", attended, channels, true)?;
        let update =
            g.strided(update, 0, &[1, channels, height, width], &[0, 1, width * channels, channels])?;
        let cuts = x.cut(g, height, channels * width);
        self.bands(g, x.dims, &cuts, |g, rows| {
            let (x, update) = (x.rows(g, rows.clone())?, g.slice(update, 2, rows)?);
            Ok(g.add(x, update)?)
        })
    }

    fn middle(&self, g: &mut Recorder, x: &Map) -> Result<Map> {
        let x = self.residual(g, 0, x, x.dims[0])?;
        let x = self.attention(&mut g.scope("attentions.0"), &x)?;
        self.residual(g, 1, &x, x.dims[0])
    }

    fn last(&self, g: &mut Recorder, x: &Map, outputs: usize) -> Result<Map> {
        let normed = self.group_norm(g, "conv_norm_out", x, true)?;
        self.conv(g, "conv_out", &normed, [outputs, 3, 1])
    }
}
