//! The autoencoder between pictures, with values from -1 to 1, and the latents that a transformer works on.

mod bands;
mod layers;

use crate::image::files::{LatentScaling, VaeConfig};
use pewter_runtime::tensor::Device;

use self::bands::Bands;
use self::layers::{GroupNorm, Layer};
use super::layers::{Conv, Projection};
use super::{Planes, Tick};
use crate::eager::{Loader, Result};

const COLOURS: usize = 3;

pub struct Vae {
    /// Empty if the file has only a decoder.
    encoder: Vec<Layer>,
    decoder: Vec<Layer>,
    /// The side of the squares whose values become channels of the latents.
    packing: usize,
    /// For each channel of the latents.
    means_and_deviations: Vec<(f32, f32)>,
    device: Device,
}

/// Layers in the making, and the channels that the last one gives.
struct Stack {
    layers: Vec<Layer>,
    channels: usize,
    groups: usize,
}

impl Stack {
    fn conv(&mut self, root: &Loader, name: &str, outputs: usize, side: usize) -> Result<Conv> {
        Conv::load(root, name, [std::mem::replace(&mut self.channels, outputs), outputs], side)
    }

    fn push_conv(
        &mut self,
        kind: fn(Conv) -> Layer,
        root: &Loader,
        name: &str,
        [outputs, side]: [usize; 2],
    ) -> Result<()> {
        let conv = self.conv(root, name, outputs, side)?;
        self.layers.push(kind(conv));
        Ok(())
    }

    fn norm(&self, root: &Loader, name: &str) -> Result<GroupNorm> {
        GroupNorm::load(root, name, self.channels, self.groups)
    }

    fn residual(&mut self, block: &Loader, index: usize, outputs: usize) -> Result<()> {
        let (root, inputs) = (block.scope("resnets").scope(index), self.channels);
        let shortcut = (inputs != outputs).then(|| Conv::load(&root, "conv_shortcut", [inputs, outputs], 1));
        let halves = [
            (self.norm(&root, "norm1")?, self.conv(&root, "conv1", outputs, 3)?),
            (self.norm(&root, "norm2")?, self.conv(&root, "conv2", outputs, 3)?),
        ];
        self.layers.push(Layer::Residual { halves: halves.into(), shortcut: shortcut.transpose()? });
        Ok(())
    }

    fn middle(&mut self, half: &Loader) -> Result<()> {
        let (block, channels) = (half.scope("mid_block"), self.channels);
        self.residual(&block, 0, channels)?;
        let attention = block.scope("attentions.0");
        let square = |name: &str| Projection::load(&attention, name, [channels; 2], true);
        let projections = [square("to_q")?, square("to_k")?, square("to_v")?, square("to_out.0")?];
        self.layers.push(Layer::Attention(self.norm(&attention, "group_norm")?, projections.into()));
        self.residual(&block, 1, channels)
    }

    fn last(&mut self, half: &Loader, outputs: usize) -> Result<()> {
        let layer = Layer::Last(self.norm(half, "conv_norm_out")?, self.conv(half, "conv_out", outputs, 3)?);
        self.layers.push(layer);
        Ok(())
    }
}

fn encoder(config: &VaeConfig, root: &Loader) -> Result<Vec<Layer>> {
    let (mut stack, half) =
        (Stack { layers: Vec::new(), channels: COLOURS, groups: config.groups }, root.scope("encoder"));
    stack.push_conv(Layer::Conv, &half, "conv_in", [config.widths[0], 3])?;
    for (level, &width) in config.widths.iter().enumerate() {
        let block = half.scope("down_blocks").scope(level);
        (0..config.layers_per_block).try_for_each(|index| stack.residual(&block, index, width))?;
        if level + 1 < config.widths.len() {
            stack.push_conv(Layer::Down, &block, "downsamplers.0.conv", [width, 3])?;
        }
    }
    stack.middle(&half)?;
    // Means, and then variances.
    stack.last(&half, 2 * config.latent_channels)?;
    if config.quant_conv {
        stack.push_conv(Layer::Conv, root, "quant_conv", [stack.channels, 1])?;
    }
    Ok(stack.layers)
}

fn decoder(config: &VaeConfig, root: &Loader) -> Result<Vec<Layer>> {
    let mut stack = Stack { layers: Vec::new(), channels: config.latent_channels, groups: config.groups };
    let (half, widths) = (root.scope("decoder"), Vec::from_iter(config.decoder_widths.iter().copied().rev()));
    if config.post_quant_conv {
        stack.push_conv(Layer::Conv, root, "post_quant_conv", [stack.channels, 1])?;
    }
    stack.push_conv(Layer::Conv, &half, "conv_in", [widths[0], 3])?;
    stack.middle(&half)?;
    for (level, &width) in widths.iter().enumerate() {
        let block = half.scope("up_blocks").scope(level);
        (0..=config.layers_per_block).try_for_each(|index| stack.residual(&block, index, width))?;
        if level + 1 < widths.len() {
            stack.push_conv(Layer::Up, &block, "upsamplers.0.conv", [width, 3])?;
        }
    }
    stack.last(&half, COLOURS)?;
    Ok(stack.layers)
}

impl Vae {
    /// Pixels on a side of one of the autoencoder's own places.
    const REDUCTION: usize = 8;

    pub fn load(config: &VaeConfig, root: &Loader) -> Result<Self> {
        let (packing, means_and_deviations) = match config.scaling {
            LatentScaling::Affine { factor, shift } => {
                (1, vec![(shift, factor.recip()); config.latent_channels])
            }
            LatentScaling::BatchNorm { eps } => {
                let read = |name: &str| -> Result<Vec<f32>> {
                    Ok(root.weights.scope("bn").get(name, &[4 * config.latent_channels])?.to_f32()?)
                };
                let deviations = read("running_var")?.into_iter().map(|variance| (variance + eps).sqrt());
                (2, read("running_mean")?.into_iter().zip(deviations).collect())
            }
        };
        Ok(Self {
            encoder: if config.has_encoder { encoder(config, root)? } else { Vec::new() },
            decoder: decoder(config, root)?,
            packing,
            means_and_deviations,
            device: root.device.clone(),
        })
    }

    pub fn can_encode(&self) -> bool {
        !self.encoder.is_empty()
    }

    /// For a picture whose sides are multiples of 16.
    pub fn latent_dims(&self, [height, width]: [usize; 2]) -> [usize; 3] {
        let side = Self::REDUCTION * self.packing;
        [self.means_and_deviations.len(), height / side, width / side]
    }

    /// The likeliest latents.
    pub fn encode(&self, picture: &Planes, tick: Tick) -> Result<Planes> {
        let (own, dims) =
            (self.run(&self.encoder, picture, tick)?, self.latent_dims([picture.dims[1], picture.dims[2]]));
        let values = self.places(dims).map(|(at, (mean, deviation))| (own.values[at] - mean) / deviation);
        Ok(Planes { dims, values: values.collect() })
    }

    pub fn decode(&self, latents: &Planes, tick: Tick) -> Result<Planes> {
        let ([channels, height, width], side) = (latents.dims, self.packing);
        let dims = [channels / (side * side), height * side, width * side];
        let mut own = Planes { dims, values: vec![0.0; latents.values.len()] };
        for ((at, (mean, deviation)), value) in self.places(latents.dims).zip(&latents.values) {
            own.values[at] = value * deviation + mean;
        }
        self.run(&self.decoder, &own, tick)
    }

    /// For each value of latents of `dims`: where the autoencoder has it, and its channel's scaling.
    fn places(&self, [_, height, width]: [usize; 3]) -> impl Iterator<Item = (usize, (f32, f32))> {
        let side = self.packing;
        self.means_and_deviations.iter().enumerate().flat_map(move |(channel, &scaling)| {
            let (plane, down, across) = (channel / (side * side), channel / side % side, channel % side);
            (0..height).flat_map(move |row| {
                let start = ((plane * height + row) * side + down) * width * side + across;
                (0..width).map(move |column| (start + column * side, scaling))
            })
        })
    }

    fn run(&self, layers: &[Layer], input: &Planes, tick: Tick) -> Result<Planes> {
        let mut x = Bands::upload(&self.device, input)?;
        for (index, layer) in layers.iter().enumerate() {
            x = layer.apply(&x, &mut || tick(index as f64 / layers.len() as f64))?;
        }
        x.download()
    }
}
