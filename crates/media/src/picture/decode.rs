//! Reads PNG, JPEG, WebP and GIF, known by their first bytes.

use std::fmt::Display;
use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::{Picture, Raster};
use crate::{Error, Result};

/// Above the 108 million of the larger cameras in phones.
pub const MOST_PIXELS: u64 = 120_000_000;
pub const MOST_SIDE: u32 = 65_535;
/// For a decoder's own use: the largest picture with four channels of 16 bits.
const MOST_BYTES: u64 = 8 * MOST_PIXELS;

/// The height and width that [`Picture::decode`] gives, from the header alone.
pub fn size(name: &str, bytes: &[u8]) -> Result<[usize; 2]> {
    use Orientation::*;
    let (decoder, orientation) = open(name, bytes)?;
    let (width, height) = decoder.dimensions();
    let lies_on_its_side = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(if lies_on_its_side { [width, height] } else { [height, width] }.map(|side| side as usize))
}

impl Picture {
    /// The file's picture or first frame, turned as its EXIF data says, over white where it is transparent.
    /// `name` is what errors call it.
    pub fn decode(name: &str, bytes: &[u8]) -> Result<Self> {
        Raster::decode(name, bytes).map(Raster::into_opaque)
    }
}

impl Raster {
    /// The file's picture or first frame, turned as its EXIF data says. `name` is what errors call it.
    pub fn decode(name: &str, bytes: &[u8]) -> Result<Self> {
        let (decoder, orientation) = open(name, bytes)?;
        check_memory(name, &decoder)?;
        let mut image = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(name, cause))?;
        image.apply_orientation(orientation);
        let size = [image.height() as usize, image.width() as usize];
        if image.color().has_alpha() {
            Ok(Self::from_rgba(size, image.into_rgba8().into_raw()))
        } else {
            Ok(Picture { size, levels: image.into_rgb8().into_raw() }.into())
        }
    }
}

/// A decoder ends the process if it cannot allocate, so the memory is tried first: for its pixels, and for the
/// copy that turns or converts them.
fn check_memory(name: &str, decoder: &impl ImageDecoder) -> Result<()> {
    let ((width, height), mut trial) = (decoder.dimensions(), Vec::<u8>::new());
    let bytes = decoder.total_bytes() + decoder.total_bytes().max(3 * u64::from(width) * u64::from(height));
    let reserved = trial.try_reserve_exact(bytes as usize);
    std::hint::black_box(trial);
    reserved.map_err(|_| {
        Error(format!(
            "{name} has {width}x{height} pixels, and the {} MiB to decode them are not free; scale it down",
            bytes >> 20
        ))
    })
}

fn open<'a>(name: &str, bytes: &'a [u8]) -> Result<(impl ImageDecoder + use<'a>, Orientation)> {
    let format = format(name, bytes)?;
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(MOST_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(|cause| damaged(name, cause))?;
    let (width, height) = decoder.dimensions();
    if width.max(height) > MOST_SIDE || u64::from(width) * u64::from(height) > MOST_PIXELS {
        return Err(Error(format!(
            "{name} has {width}x{height} pixels, but a picture may have {} million, and {MOST_SIDE} on a side; \
             scale it down",
            MOST_PIXELS / 1_000_000
        )));
    }
    if width == 0 || height == 0 {
        return Err(damaged(name, "it has no pixels"));
    }
    // Its decoder would make the missing part grey.
    if format == ImageFormat::Jpeg && !jpeg_ends(bytes) {
        return Err(damaged(name, "it is cut short"));
    }
    let orientation = decoder.orientation().map_err(|cause| damaged(name, cause))?;
    Ok((decoder, orientation))
}

fn format(name: &str, bytes: &[u8]) -> Result<ImageFormat> {
    use ImageFormat::*;
    let what = match image::guess_format(bytes) {
        Ok(format @ (Png | Jpeg | WebP | Gif)) => return Ok(format),
        _ if bytes.is_empty() => "is empty",
        _ if matches!(bytes.get(4..12), Some(b"ftypheic" | b"ftypheix" | b"ftypmif1")) => "is a HEIC picture",
        Ok(Avif) => "is an AVIF picture",
        Ok(Tiff) => "is a TIFF picture",
        Ok(Bmp) => "is a BMP picture",
        _ => "is not a picture of a known format",
    };
    Err(Error(format!("{name} {what}; give a PNG, JPEG, WebP or GIF file")))
}

/// Whether the end marker comes after the first scan. A thumbnail before that has one of its own.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = &bytes[2..];
    while let &[0xff, marker, high, low, ..] = rest {
        let length = match marker {
            START_OF_SCAN => break,
            0xff => 1,
            _ => 2 + usize::from(u16::from_be_bytes([high, low])),
        };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|marker| marker == [0xff, 0xd9])
}

fn damaged(name: &str, cause: impl Display) -> Error {
    Error(format!("{name} is a damaged picture: {}; save or download it again", cause.to_string().trim()))
}
