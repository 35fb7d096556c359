//! Enlarges a picture of any size, in tiles.

use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;

use pewter_media::picture::MAX_PIXELS;
use pewter_models::image::{Recording, UpscalerFile};
use pewter_runtime::Network;

use super::pixels::{self, Planes, UNIT};
use super::progress::Meter;
use super::{Picture, Profile, Raster, Stage, Watch, open_network};
use crate::cache::Cache;
use crate::{Error, LoadOptions, Result, lock};

/// The pixels around a tile that are computed and thrown away, so that its edges do not show.
const MARGIN: usize = 32;
const MIN_TILE: usize = 16;
/// It counts places of the network. A larger tile would save little on margins.
const MAX_TILE: usize = 768;

/// Real-ESRGAN.
pub struct Upscaler {
    file: UpscalerFile,
    /// The latest, by the size of what a tile sees. Pictures take turns at this.
    recordings: Mutex<Cache<[usize; 2], Recording>>,
    network: Network,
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
        // Recording finds any tensor that is missing, misshapen or left over.
        file.record([MIN_TILE; 2], usize::MAX)?;
        let network = open_network(&options.runtime, |_| Ok(()))?;
        Ok(Self { file, recordings: Cache::new(1, |_| 1).into(), network })
    }

    pub fn scale(&self) -> usize {
        self.file.config.scale
    }

    pub fn device(&self) -> &str {
        self.network.name()
    }

    /// `tile` is the most pixels on a side that are enlarged at once, by default as many as the device has room
    /// for. Alpha is enlarged with a Lanczos filter.
    pub fn upscale(&self, raster: &Raster, tile: Option<usize>, watch: Watch) -> Result<Raster> {
        self.make(raster, tile, Meter::new(&self.network, watch))
    }

    /// Enlarges a picture for the time that its kernels take.
    pub fn profile(&self, raster: &Raster) -> Result<Profile> {
        Profile::of(&self.network, |meter| self.make(raster, None, meter))
    }

    fn make(&self, raster: &Raster, tile: Option<usize>, meter: Meter) -> Result<Raster> {
        let (size @ [height, width], scale) = (raster.colours.size(), self.scale());
        require!(
            (height * width * scale * scale) as u64 <= 4 * MAX_PIXELS,
            "a picture of {width}x{height} would grow past {} million pixels; scale it down or cut it up",
            4 * MAX_PIXELS / 1_000_000
        );
        if let Some(tile @ ..MIN_TILE) = tile {
            return Err(Error::Invalid(format!("a tile of {tile} is too small; use at least {MIN_TILE}")));
        }
        let roomy = self.file.config.most_side(self.network.piece_len()).saturating_sub(2 * MARGIN);
        let tile = tile.unwrap_or(roomy.clamp(MIN_TILE, MAX_TILE * self.file.config.packing()));
        let large = size.map(|side| side * scale);
        let colours = self.enlarge(&raster.colours, tile, meter)?;
        let alpha = raster.alpha.as_ref().map(|alpha| Picture::from_grey(size, alpha)).transpose()?;
        Ok(Raster { colours, alpha: alpha.map(|alpha| pixels::stretched(&alpha, large).grey()) })
    }

    fn enlarge(&self, picture: &Picture, tile: usize, mut meter: Meter) -> Result<Picture> {
        let ([height, width], scale, grain) = (picture.size(), self.scale(), self.file.config.packing());
        let (rows, columns) = (spans(height, tile, grain), spans(width, tile, grain));
        let seen = [rows[0].seen.len(), columns[0].seen.len()];
        let mut recordings = lock(&self.recordings);
        let recording =
            recordings.get_or_make(&seen, || Ok(self.file.record(seen, self.network.piece_len())?))?;
        // Every tile is the same work.
        meter.total = (rows.len() * columns.len()) as f64;
        let mut compiled = meter.compile(Stage::Upscale, &recording)?;

        let mut out = vec![[0; 3]; height * width * scale * scale];
        for (rows, columns) in rows.iter().flat_map(|rows| columns.iter().map(move |columns| (rows, columns)))
        {
            let small = pixels::planes(&cut(picture, rows.seen.clone(), columns.seen.clone())?, UNIT);
            let values = meter.run((Stage::Upscale, 1.0), &mut compiled, &[&small.values])?.swap_remove(0);
            let large = Planes { size: seen.map(|side| side * scale), values };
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

/// Even tiles along a side of `len`. They all see as much, so that one graph serves them: the margin that an end of
/// the side leaves no room for goes to the tile's other end. It is a multiple of `grain`, and so may pass the end.
fn spans(len: usize, tile: usize, grain: usize) -> Vec<Span> {
    let (each, end) = (len.div_ceil(len.div_ceil(tile)).next_multiple_of(grain), len.next_multiple_of(grain));
    let needed = |start: usize| start.saturating_sub(MARGIN)..end.min(start + each + MARGIN);
    let seen = (0..len).step_by(each).map(|start| needed(start).len()).max().unwrap_or(end);
    let span = |start: usize| {
        let first = needed(start).start.min(end - seen);
        Span { kept: start..len.min(start + each), seen: first..first + seen }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_a_side_and_all_see_as_much() {
        for (len, tile, grain) in (1..300).flat_map(|len| [(len, 16, 1), (len, 33, 2), (len, 100, 4)]) {
            let (spans, end) = (spans(len, tile, grain), len.next_multiple_of(grain));
            assert!(spans.iter().flat_map(|span| span.kept.clone()).eq(0..len));
            for Span { kept, seen } in &spans {
                assert_eq!((seen.len(), seen.start % grain, seen.end % grain), (spans[0].seen.len(), 0, 0));
                assert!(seen.start <= kept.start.saturating_sub(MARGIN), "{len}: {kept:?} in {seen:?}");
                assert!(
                    (end.min(kept.end + MARGIN)..=end).contains(&seen.end),
                    "{len}: {kept:?} in {seen:?}"
                );
            }
        }
    }
}
