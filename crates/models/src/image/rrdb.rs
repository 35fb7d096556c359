//! Real-ESRGAN's network: dense blocks, three to a residual one, and then two doublings of the size.

use crate::image::files::RrdbConfig;
use pewter_runtime::tensor::{Activation, DType, Device, Tensor};

use super::layers::Conv;
use super::room::{piece_len, pieces};
use super::{Planes, Tick};
use crate::eager::{Loader, Result};

const COLOURS: usize = 3;
const LEAK: Activation = Activation::LeakyRelu(0.2);
const RESIDUAL_SCALE: f32 = 0.2;
/// Convolutions of a dense block whose results the later ones also read.
const GROWING: usize = 4;
/// Of the two doublings.
const GAIN: usize = 4;
/// The rows on either side that reach a row through the doublings and the convolutions after them.
const REACH: usize = 2;

pub struct Rrdb {
    config: RrdbConfig,
    first: Conv,
    /// The convolutions of each dense block.
    blocks: Vec<Vec<Conv>>,
    body: Conv,
    doublings: [Conv; 2],
    fine: Conv,
    last: Conv,
    device: Device,
}

impl Rrdb {
    pub fn load(config: &RrdbConfig, root: &Loader) -> Result<Self> {
        let RrdbConfig { features, growth, scale, .. } = *config;
        let even = |name: &str| Conv::load(root, name, [features; 2], 3);
        let block = |index: usize| -> Result<Vec<Conv>> {
            let block = root.scope(format_args!("body.{}.rdb{}", index / 3, index % 3 + 1));
            let shape =
                |step: usize| [features + step * growth, if step < GROWING { growth } else { features }];
            (0..=GROWING)
                .map(|step| Conv::load(&block, &format!("conv{}", step + 1), shape(step), 3))
                .collect()
        };
        Ok(Self {
            config: *config,
            first: Conv::load(root, "conv_first", [COLOURS * (GAIN / scale).pow(2), features], 3)?,
            blocks: (0..3 * config.blocks).map(block).collect::<Result<_>>()?,
            body: even("conv_body")?,
            doublings: [even("conv_up1")?, even("conv_up2")?],
            fine: even("conv_hr")?,
            last: Conv::load(root, "conv_last", [features, COLOURS], 3)?,
            device: root.device.clone(),
        })
    }

    pub fn scale(&self) -> usize {
        self.config.scale
    }

    /// The side of the squares of pixels that become channels. It must divide a picture's sides.
    pub fn packing(&self) -> usize {
        GAIN / self.config.scale
    }

    /// The side of the largest square that the device has room for.
    pub fn most_side(&self) -> usize {
        (piece_len(&self.device) / self.dense_width()).isqrt() * self.packing()
    }

    fn dense_width(&self) -> usize {
        self.config.features + GROWING * self.config.growth
    }

    /// For values from 0 to 1.
    pub fn upscale(&self, picture: &Planes, tick: Tick) -> Result<Planes> {
        let (device, side) = (&self.device, self.packing());
        let (height, width) = (picture.dims[1] / side, picture.dims[2] / side);
        let pixels = device.tensor(&picture.values, &[COLOURS, height, side, width, side])?;
        let packed = device.copy(&pixels.permute(&[0, 2, 4, 1, 3])?)?;
        let first = self.first.apply(device, &packed.reshape(&[1, COLOURS * side * side, height, width])?)?;
        // The doublings take about as long as this many blocks.
        let (mut x, steps) = (first.clone(), self.blocks.len() as f64 + 6.0);
        for (index, three) in self.blocks.chunks(3).enumerate() {
            let update = three.iter().try_fold(x.clone(), |x, convs| self.dense_block(convs, &x))?;
            x = device.add_scaled(&x, &update, RESIDUAL_SCALE)?;
            tick(3.0 * (index + 1) as f64 / steps)?;
        }
        let x = device.add(&first, &self.body.apply(device, &x)?)?;

        let out = device.empty(DType::F32, &[1, COLOURS, GAIN * height, GAIN * width])?;
        for rows in pieces(device, 0..height, 2 * GAIN * GAIN * self.config.features * width) {
            let seen = rows.start.saturating_sub(REACH)..height.min(rows.end + REACH);
            let large = self.enlarge(&x.slice(2, seen.clone())?)?;
            let kept = large.slice(2, GAIN * (rows.start - seen.start)..GAIN * (rows.end - seen.start))?;
            device.output(&out.slice(2, GAIN * rows.start..GAIN * rows.end)?).copy(&kept)?;
            tick(
                1.0 - (1.0 - self.blocks.len() as f64 / steps) * (height - rows.end) as f64 / height as f64,
            )?;
        }
        Ok(Planes { dims: [COLOURS, GAIN * height, GAIN * width], values: out.to_vec()? })
    }

    fn dense_block(&self, convs: &[Conv], x: &Tensor) -> Result<Tensor> {
        let (device, mut filled) = (&self.device, self.config.features);
        let all = device.empty(DType::F32, &[1, self.dense_width(), x.dims()[2], x.dims()[3]])?;
        device.output(&all.slice(1, ..filled)?).copy(x)?;
        for conv in &convs[..GROWING] {
            let grown = conv.apply(device, &all.slice(1, ..filled)?)?;
            device.output(&all.slice(1, filled..filled + conv.outputs())?).activate(&grown, LEAK)?;
            filled += conv.outputs();
        }
        Ok(device.add_scaled(x, &convs[GROWING].apply(device, &all)?, RESIDUAL_SCALE)?)
    }

    fn enlarge(&self, x: &Tensor) -> Result<Tensor> {
        let (device, mut x) = (&self.device, x.clone());
        for conv in &self.doublings {
            x = device.activate(&conv.apply(device, &device.upsample_2x(&x)?)?, LEAK)?;
        }
        self.last.apply(device, &device.activate(&self.fine.apply(device, &x)?, LEAK)?)
    }
}
