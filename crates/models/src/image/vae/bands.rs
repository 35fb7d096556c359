//! A feature map in bands of whole rows, so that no tensor is larger than a device can take.
//!
//! Layers run one after another over all bands, each band with the rows that border it, and norms use the moments
//! of the whole map. So the result is that of the uncut map.

use std::ops::Range;

use pewter_runtime::tensor::{DType, Device, Tensor};

use crate::eager::Result;
use crate::image::Planes;
use crate::image::room::pieces;

/// A residual block has three maps alive. One that takes over this share of a GPU's memory waits on the host.
const RESIDENT_SHARE: u64 = 6;

pub struct Bands {
    /// Channels, height and width.
    pub dims: [usize; 3],
    bands: Vec<(Range<usize>, Band)>,
    /// Of each row of each channel, unless there is one band.
    moments: Vec<Vec<Moments>>,
    pub device: Device,
}

/// `[1, channels, rows, width]`.
enum Band {
    Device(Tensor),
    Host(Vec<f32>),
}

#[derive(Clone, Copy)]
struct Moments {
    mean: f64,
    variance: f64,
}

impl Bands {
    /// `make` gives any run of rows, and works on `row_len` values for each.
    pub fn new(
        device: &Device,
        dims @ [channels, height, width]: [usize; 3],
        row_len: usize,
        mut make: impl FnMut(Range<usize>) -> Result<Tensor>,
    ) -> Result<Self> {
        let bytes = 4 * (channels * height * width) as u64;
        let resident = device.info().memory_limit.is_none_or(|limit| bytes <= limit / RESIDENT_SHARE);
        let mut map =
            Self { dims, bands: Vec::new(), moments: vec![Vec::new(); channels], device: device.clone() };
        for rows in pieces(device, 0..height, row_len.max(channels * width)) {
            let band = make(rows.clone())?;
            if rows.len() < height {
                map.note_moments(&band)?;
            }
            map.bands.push((rows, if resident { Band::Device(band) } else { Band::Host(band.to_vec()?) }));
        }
        Ok(map)
    }

    pub fn upload(device: &Device, Planes { dims, values }: &Planes) -> Result<Self> {
        Self::new(device, *dims, 0, |rows| upload_rows(device, values, *dims, rows))
    }

    pub fn download(&self) -> Result<Planes> {
        let [channels, height, width] = self.dims;
        let mut values = vec![0.0; channels * height * width];
        for (rows, _) in &self.bands {
            let band: Vec<f32> = self.rows(rows.clone())?.to_vec()?;
            for (plane, part) in values.chunks_mut(height * width).zip(band.chunks(rows.len() * width)) {
                plane[rows.start * width..rows.end * width].copy_from_slice(part);
            }
        }
        Ok(Planes { dims: self.dims, values })
    }

    pub fn is_whole(&self) -> bool {
        self.bands.len() == 1
    }

    /// `[1, channels, rows, width]`, which must not be written.
    pub fn rows(&self, wanted: Range<usize>) -> Result<Tensor> {
        let ([channels, _, width], mut parts) = (self.dims, Vec::new());
        for (rows, band) in
            self.bands.iter().filter(|(rows, _)| rows.start < wanted.end && wanted.start < rows.end)
        {
            let within = wanted.start.max(rows.start) - rows.start..wanted.end.min(rows.end) - rows.start;
            parts.push(match band {
                Band::Device(band) => band.slice(2, within)?,
                Band::Host(values) => {
                    upload_rows(&self.device, values, [channels, rows.len(), width], within)?
                }
            });
        }
        match &parts[..] {
            [only] => Ok(only.clone()),
            _ => Ok(self.device.concat(&Vec::from_iter(&parts), 2)?),
        }
    }

    /// For each channel of a map that is not whole: the mean of its group, and one over the group's deviation.
    pub fn group_moments(&self, groups: usize, eps: f32) -> [Vec<f32>; 2] {
        let (mut means, mut factors) = (Vec::new(), Vec::new());
        for group in self.moments.chunks(self.dims[0] / groups) {
            let (rows, count) = (group.iter().flatten(), (group.len() * self.dims[1]) as f64);
            let mean = rows.clone().map(|row| row.mean).sum::<f64>() / count;
            let variance = rows.map(|row| row.variance + (row.mean - mean).powi(2)).sum::<f64>() / count;
            means.extend(group.iter().map(|_| mean as f32));
            factors.extend(group.iter().map(|_| (variance + f64::from(eps)).sqrt().recip() as f32));
        }
        [means, factors]
    }

    /// In two passes, since one would cancel when the mean is large.
    fn note_moments(&mut self, band: &Tensor) -> Result<()> {
        let (device, width) = (&self.device, self.dims[2]);
        let rows = band.reshape(&[band.len() / width, width])?;
        let shares = device.tensor(&vec![1.0 / width as f32; width], &[1, width])?;
        let mean_of_each = |rows: &Tensor| device.matmul(&shares, &rows.transpose(0, 1)?);
        let means = mean_of_each(&rows)?;
        let centred = device.add_scaled(&rows, &means.transpose(0, 1)?, -1.0)?;
        let variances = mean_of_each(&device.mul(&centred, &centred)?)?;
        let (means, variances): (Vec<f32>, Vec<f32>) = (means.to_vec()?, variances.to_vec()?);
        for (index, (mean, variance)) in means.into_iter().zip(variances).enumerate() {
            self.moments[index / band.dims()[2]]
                .push(Moments { mean: mean.into(), variance: variance.into() });
        }
        Ok(())
    }
}

fn upload_rows(
    device: &Device,
    values: &[f32],
    [channels, height, width]: [usize; 3],
    rows: Range<usize>,
) -> Result<Tensor> {
    let band = device.empty(DType::F32, &[1, channels, rows.len(), width])?;
    if rows.len() == height {
        band.write(values)?;
    } else {
        let planes = values.chunks(height * width).map(|plane| &plane[rows.start * width..rows.end * width]);
        band.write(&Vec::from_iter(planes).concat())?;
    }
    Ok(band)
}
