//! The layers of the VAE, over maps in bands.

use std::ops::Range;

use pewter_runtime::tensor::{Activation, Conv2dOptions, DType, Tensor};

use super::bands::Bands;
use crate::eager::{Loader, Result};
use crate::image::layers::{Conv, Projection};
use crate::image::room::{piece_len, runs};

const EPS: f32 = 1e-6;
/// More attention scores at a time would be no faster.
const MAX_SCORES: usize = 1 << 26;

/// Called after each band, so that the work can be cancelled.
pub type Pause<'a> = &'a mut dyn FnMut() -> Result<()>;

pub enum Layer {
    Conv(Conv),
    /// After a norm and SiLU.
    Last(GroupNorm, Conv),
    Residual {
        halves: Box<[(GroupNorm, Conv); 2]>,
        shortcut: Option<Conv>,
    },
    /// One head over all places. The projections are q, k, v and the output's.
    Attention(GroupNorm, Box<[Projection; 4]>),
    /// Doubles the size before the convolution.
    Up(Conv),
    /// Has a stride of 2.
    Down(Conv),
}

pub struct GroupNorm {
    groups: usize,
    weight: Tensor,
    bias: Tensor,
}

impl GroupNorm {
    pub fn load(root: &Loader, name: &str, channels: usize, groups: usize) -> Result<Self> {
        let scope = root.scope(name);
        Ok(Self {
            groups,
            weight: scope.tensor("weight", &[channels])?,
            bias: scope.tensor("bias", &[channels])?,
        })
    }

    /// A function that gives normalised rows of `x`.
    fn over<'a>(&'a self, x: &'a Bands) -> Result<impl Fn(Range<usize>) -> Result<Tensor> + 'a> {
        let (device, column) = (&x.device, [x.dims[0], 1, 1]);
        let moments = if x.is_whole() {
            None
        } else {
            let [means, factors] =
                x.group_moments(self.groups, EPS).map(|values| device.tensor(&values, &column));
            Some((means?, device.mul(&factors?, &self.weight.reshape(&column)?)?))
        };
        Ok(move |rows: Range<usize>| match &moments {
            None => {
                let all = x.rows(0..x.dims[1])?;
                Ok(device
                    .group_norm(&all, self.groups, Some(&self.weight), Some(&self.bias), EPS)?
                    .slice(2, rows)?)
            }
            Some((means, factors)) => {
                let centred = device.add_scaled(&x.rows(rows)?, means, -1.0)?;
                Ok(device.output_type(DType::F32).add_gated(
                    &self.bias.reshape(&column)?,
                    factors,
                    &centred,
                )?)
            }
        })
    }

    /// The same, followed by SiLU.
    fn activated<'a>(&'a self, x: &'a Bands) -> Result<impl Fn(Range<usize>) -> Result<Tensor> + 'a> {
        let normed = self.over(x)?;
        Ok(move |rows| {
            let normed = normed(rows)?;
            Ok(x.device.output(&normed).activate(&normed, Activation::Silu)?)
        })
    }
}

impl Layer {
    pub fn apply(&self, x: &Bands, pause: Pause) -> Result<Bands> {
        let (device, [channels, height, width]) = (&x.device, x.dims);
        let plain = |rows| x.rows(rows);
        let as_it_is = |_, out| Ok(out);
        match self {
            Self::Conv(conv) => convolve(x, conv, 1, x.dims, plain, as_it_is, pause),
            Self::Down(conv) => convolve(x, conv, 2, x.dims, plain, as_it_is, pause),
            Self::Last(norm, conv) => convolve(x, conv, 1, x.dims, norm.activated(x)?, as_it_is, pause),
            Self::Up(conv) => {
                let doubled = |rows: Range<usize>| {
                    let first = rows.start % 2;
                    let even = device.upsample_2x(&x.rows(rows.start / 2..rows.end.div_ceil(2))?)?;
                    Ok(even.slice(2, first..first + rows.len())?)
                };
                convolve(x, conv, 1, [channels, 2 * height, 2 * width], doubled, as_it_is, pause)
            }
            Self::Residual { halves, shortcut } => {
                let [first, second] = &**halves;
                let hidden = convolve(x, &first.1, 1, x.dims, first.0.activated(x)?, as_it_is, pause)?;
                let add_x = |rows, out: Tensor| {
                    let x = x.rows(rows)?;
                    let x = shortcut.as_ref().map_or(Ok(x.clone()), |shortcut| shortcut.apply(device, &x))?;
                    Ok(device.output(&out).add(&out, &x)?)
                };
                let widest = [channels.max(hidden.dims[0]), height, width];
                convolve(x, &second.1, 1, widest, second.0.activated(&hidden)?, add_x, pause)
            }
            Self::Attention(norm, projections) => attend(x, norm, projections, pause),
        }
    }
}

/// Convolves the map of `dims` whose rows `input` gives, and passes each band through `finish`.
fn convolve(
    x: &Bands,
    conv: &Conv,
    stride: usize,
    [channels, height, width]: [usize; 3],
    input: impl Fn(Range<usize>) -> Result<Tensor>,
    finish: impl Fn(Range<usize>, Tensor) -> Result<Tensor>,
    pause: Pause,
) -> Result<Bands> {
    // A stride has its zeros only at the bottom and the right.
    let (before, after) = if stride == 1 { (conv.side() / 2, conv.side() / 2) } else { (0, 1) };
    let dims = [conv.outputs(), height / stride, width / stride];
    Bands::new(&x.device, dims, stride * channels * width, |rows| {
        let (top, bottom) = (rows.start * stride, (rows.end - 1) * stride + conv.side() - before);
        let padding = [before.saturating_sub(top), bottom.saturating_sub(height)];
        let options = Conv2dOptions::new().stride(stride, stride).uneven_padding(padding, [before, after]);
        let out =
            conv.apply_with(&x.device, &input(top.saturating_sub(before)..bottom.min(height))?, options)?;
        let band = finish(rows, out)?;
        pause().map(|()| band)
    })
}

/// Its head is too large for flash attention to be quick, so scores are stored, for a run of queries at a time.
fn attend(x: &Bands, norm: &GroupNorm, [q, k, v, out]: &[Projection; 4], pause: Pause) -> Result<Bands> {
    let (device, [channels, height, width]) = (&x.device, x.dims);
    let places = height * width;
    let normed = device.copy(&norm.over(x)?(0..height)?.reshape(&[channels, places])?.transpose(0, 1)?)?;
    let (q, keys, v) =
        (q.apply(device, &normed)?, k.apply(device, &normed)?.transpose(0, 1)?, v.apply(device, &normed)?);
    let attended = normed;
    for rows in runs(0..places, piece_len(device).min(MAX_SCORES) / places) {
        let scores =
            device.gemm((channels as f32).sqrt().recip(), &q.slice(0, rows.clone())?, &keys, 0.0, None)?;
        device.output(&attended.slice(0, rows)?).matmul(&device.softmax(&scores)?, &v)?;
        pause()?;
    }
    let update = out.apply(device, &attended)?.transpose(0, 1)?.reshape(&[1, channels, height, width])?;
    Bands::new(device, x.dims, 0, |rows| Ok(device.add(&x.rows(rows.clone())?, &update.slice(2, rows)?)?))
}
