use std::fmt;
use std::path::Path;

use pewter_engine::image::{Image, Raster};

use crate::Result;
use crate::error::{from_engine, invalid};

/// A picture in memory: rows from the top with no gap between them, and one byte for each channel of a pixel.
///
/// It has 1 channel (grey), 3 (RGB) or 4 (RGBA, where alpha is not multiplied into the colours).
///
/// ```
/// let pixels = pewter::Pixels::new(2, 1, 3, [255, 0, 0, 0, 0, 255])?;
/// assert_eq!(pewter::Pixels::decode(pixels.to_png()?)?.bytes(), pixels.bytes());
/// # Ok::<(), pewter::Error>(())
/// ```
#[derive(Clone)]
pub struct Pixels {
    width: usize,
    height: usize,
    channels: usize,
    bytes: Vec<u8>,
    seed: Option<u64>,
    /// The text chunks of its PNG.
    metadata: Vec<(&'static str, String)>,
}

impl Pixels {
    /// Takes `width * height * channels` bytes.
    pub fn new(width: usize, height: usize, channels: usize, bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        if ![1, 3, 4].contains(&channels) {
            return Err(invalid(format!(
                "a picture has {channels} channels; give 1 for grey, 3 for RGB or 4 for RGBA"
            )));
        }
        if width == 0 || height == 0 {
            return Err(invalid(format!("a picture is {width}x{height}; make each side at least 1")));
        }
        if width.checked_mul(height).and_then(|count| count.checked_mul(channels)) != Some(bytes.len()) {
            return Err(invalid(format!(
                "a picture of {width}x{height} with {channels} channels has {} bytes; \
                 give width * height * channels, with no gap between rows",
                bytes.len()
            )));
        }
        Ok(Self { width, height, channels, bytes, seed: None, metadata: Vec::new() })
    }

    /// Reads a PNG, JPEG, WebP, GIF, HEIC, TIFF or BMP file, turned as its EXIF data says. The result is
    /// RGB, or RGBA if the file has alpha.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let file = std::fs::read(path).map_err(|cause| invalid(format!("cannot read {name}: {cause}")))?;
        Self::decode_as(&name, &file)
    }

    /// As [`Pixels::from_file`], for the contents of a file.
    pub fn decode(file: impl AsRef<[u8]>) -> Result<Self> {
        Self::decode_as("the file", file.as_ref())
    }

    fn decode_as(name: &str, file: &[u8]) -> Result<Self> {
        Raster::decode(name, file).map(Self::from_raster).map_err(|error| from_engine(error.into()))
    }

    pub(crate) fn from_raster(raster: Raster) -> Self {
        let ([height, width], channels) = (raster.colours.size(), 3 + usize::from(raster.alpha.is_some()));
        Self { width, height, channels, bytes: raster.interleaved(), seed: None, metadata: Vec::new() }
    }

    pub(crate) fn generated(image: Image, prompt: &str, model: &str) -> Self {
        let (seed, metadata) = (Some(image.settings.seed), image.metadata(prompt, model));
        Self { seed, metadata, ..Self::from_raster(image.picture.into()) }
    }

    pub(crate) fn raster(&self) -> Raster {
        let raster = Raster::from_interleaved([self.height, self.width], self.channels, &self.bytes);
        raster.expect("its size was checked when it was made")
    }

    /// The pixels in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The bytes in a pixel: 1, 3 or 4.
    pub fn channels(&self) -> usize {
        self.channels
    }

    /// All of its rows.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The [seed](crate::ImageRequest::seed), given or drawn, if [`ImageModel`](crate::ImageModel) made it.
    pub fn seed(&self) -> Option<u64> {
        self.seed
    }

    /// The contents of a PNG file. If [`ImageModel`](crate::ImageModel) made the picture, the file's text
    /// chunks hold the prompt, the seed and the model's name.
    pub fn to_png(&self) -> Result<Vec<u8>> {
        self.raster().to_png(&self.metadata).map_err(|error| from_engine(error.into()))
    }
}

impl fmt::Debug for Pixels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Pixels").field("width", &self.width).field("height", &self.height))
            .field("channels", &self.channels)
            .finish_non_exhaustive()
    }
}
