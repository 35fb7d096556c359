//! Enlarges a picture of any size, in tiles.

use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use pewter_media::picture::MAX_PIXELS;
use pewter_models::eager::Loader;
use pewter_models::image::Rrdb;
use pewter_models::image::files::UpscalerFile;
use pewter_runtime::tensor::Device;
use pewter_runtime::tensor::internal::begin_turn;

use super::pixels::{self, UNIT};
use super::progress::Meter;
use super::{Picture, Raster, Stage, Watch};
use crate::{Error, LoadOptions, Result, tensor_device};

/// The pixels around a tile that are computed and thrown away, so that its edges do not show.
const MARGIN: usize = 32;
const MIN_TILE: usize = 16;
/// In places of the network. A larger tile would save little on margins.
const MAX_TILE: usize = 768;

/// Real-ESRGAN.
pub struct Upscaler {
    network: Rrdb,
    /// Multiplications for each pixel that is read.
    pixel_work: f64,
    /// The pace of [`Meter`]. Pictures take turns at it.
    rate: Mutex<f64>,
    pub(crate) device: Device,
    label: String,
}

/// A tile's rows or its columns.
#[derive(Clone)]
struct Span {
    kept: Range<usize>,
    seen: Range<usize>,
}

impl Upscaler {
    /// Loads a safetensors file, or a folder with one.
    pub fn load(path: &Path, options: &LoadOptions) -> Result<Self> {
        let file = UpscalerFile::open(path)?;
        if options.quantize.is_some() {
            tracing::warn!("{} is an upscaler, whose weights are not quantised", path.display());
        }
        let device = tensor_device::open(&options.runtime, 0)?;
        let root = Loader { device: &device, weights: file.weights() };
        let network = Rrdb::load(&file.config, &root)?;
        root.weights.finish()?;
        let pixel_work = file.summary().parameters as f64 / network.packing().pow(2) as f64;
        Ok(Self { network, pixel_work, rate: Mutex::default(), label: tensor_device::label(&device), device })
    }

    pub fn scale(&self) -> usize {
        self.network.scale()
    }

    pub fn device(&self) -> &str {
        &self.label
    }

    /// `tile` is the most pixels on a side that are enlarged at once, by default as many as the device has room
    /// for. Alpha is enlarged with a Lanczos filter.
    pub fn upscale(&self, raster: &Raster, tile: Option<usize>, watch: Watch) -> Result<Raster> {
        let (size @ [height, width], scale) = (raster.colours.size(), self.scale());
        if (height * width * scale * scale) as u64 > 4 * MAX_PIXELS {
            return Err(Error::Invalid(format!(
                "a picture of {width}x{height} would grow past {} million pixels; scale it down or cut it up",
                4 * MAX_PIXELS / 1_000_000
            )));
        }
        let large = size.map(|side| side * scale);
        let colours = self.enlarge(&raster.colours, self.checked_tile(tile)?, watch)?;
        let alpha = raster.alpha.as_ref().map(|alpha| Picture::from_grey(size, alpha)).transpose()?;
        Ok(Raster { colours, alpha: alpha.map(|alpha| pixels::stretched(&alpha, large).grey()) })
    }

    fn checked_tile(&self, tile: Option<usize>) -> Result<usize> {
        let roomy = self.network.most_side().saturating_sub(2 * MARGIN);
        match tile {
            None => Ok(roomy.clamp(MIN_TILE, MAX_TILE * self.network.packing())),
            Some(tile @ MIN_TILE..) => Ok(tile),
            Some(tile) => {
                Err(Error::Invalid(format!("a tile of {tile} is too small; use at least {MIN_TILE}")))
            }
        }
    }

    fn enlarge(&self, picture: &Picture, tile: usize, watch: Watch) -> Result<Picture> {
        let ([height, width], scale, grain) = (picture.size(), self.scale(), self.network.packing());
        let (rows, columns) = (spans(height, tile, grain), spans(width, tile, grain));
        let tiles = || rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns)));
        let work =
            |(rows, columns): (&Span, &Span)| (rows.seen.len() * columns.seen.len()) as f64 * self.pixel_work;
        let rate = &mut *self.rate.lock().unwrap_or_else(PoisonError::into_inner);
        let mut meter =
            Meter { device: &self.device, watch, total: tiles().map(work).sum(), done: 0.0, rate };
        begin_turn(&self.device)?;
        self.device.clear_pool()?;

        let mut out = vec![[0; 3]; height * width * scale * scale];
        for (rows, columns) in tiles() {
            let small = pixels::planes(&cut(picture, rows.seen.clone(), columns.seen.clone())?, UNIT);
            let work = (Stage::Upscale, work((rows, columns)));
            let large = meter.run(work, |tick| self.network.upscale(&small, tick), |large| &large.values)?;
            let large = pixels::picture(&large, UNIT)?;
            let (left, len) = ((columns.kept.start - columns.seen.start) * scale, columns.kept.len() * scale);
            for row in rows.kept.start * scale..rows.kept.end * scale {
                let from = (row - rows.seen.start * scale) * large.size()[1] + left;
                let to = (row * width + columns.kept.start) * scale;
                out[to..to + len].copy_from_slice(&large.levels().as_chunks().0[from..from + len]);
            }
        }
        Ok(Picture::from_levels([height * scale, width * scale], out.into_flattened())?)
    }
}

/// Even tiles along a side of `len`. What each sees is a multiple of `grain`, and so may pass the end.
fn spans(len: usize, tile: usize, grain: usize) -> Vec<Span> {
    let each = len.div_ceil(len.div_ceil(tile)).next_multiple_of(grain);
    let span = |start: usize| Span {
        kept: start..len.min(start + each),
        seen: start.saturating_sub(MARGIN)..len.min(start + each + MARGIN).next_multiple_of(grain),
    };
    (0..len).step_by(each).map(span).collect()
}

/// Past its end, the picture is mirrored.
fn cut(picture: &Picture, rows: Range<usize>, columns: Range<usize>) -> Result<Picture> {
    let ([height, width], pixels) = (picture.size(), picture.levels().as_chunks::<3>().0);
    let within = |at: usize, len: usize| at.min((2 * len - 2).saturating_sub(at));
    let row = |row: usize| {
        columns.clone().flat_map(move |column| pixels[within(row, height) * width + within(column, width)])
    };
    Ok(Picture::from_levels([rows.len(), columns.len()], rows.flat_map(row).collect())?)
}
