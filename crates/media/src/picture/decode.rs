//! Reads PNG, JPEG, WebP, GIF, HEIC, TIFF and BMP, known by their first bytes.

use std::fmt::Display;
use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, ImageResult, Limits};
use tiff::tags::Tag;

use super::heic::Heic;
use super::{Picture, Raster};
use crate::{Error, Result};

/// Above the 108 million of the larger cameras in phones.
pub const MAX_PIXELS: u64 = 120_000_000;
pub const MAX_SIDE: u32 = 65_535;
/// For a decoder's own use: the largest picture with four channels of 16 bits.
const MAX_BYTES: u64 = 8 * MAX_PIXELS;
const START_OF_SCAN: u8 = 0xda;
const JPEG_END: [u8; 2] = [0xff, 0xd9];
const CONVERT: &str = "convert it with `magick IN OUT.png`";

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
        let image = match bytes.starts_with(&[0xff, 0xd8]) && !jpeg_ends(bytes) {
            true => unended_jpeg(name, bytes)?,
            false => upright(name, bytes)?,
        };
        let size = [image.height() as usize, image.width() as usize];
        if image.color().has_alpha() {
            Ok(Self::from_rgba(size, image.into_rgba8().into_raw()))
        } else {
            Ok(Picture { size, levels: image.into_rgb8().into_raw() }.into())
        }
    }
}

fn upright(name: &str, bytes: &[u8]) -> Result<DynamicImage> {
    let (decoder, orientation) = open(name, bytes)?;
    check_memory(name, &decoder)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(|cause| unreadable(name, cause))?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// Some cameras leave out a JPEG's end marker. Its decoder would also take a file that lacks more, and make the
/// missing part grey, so the picture is whole only if it is the same whatever follows the file.
fn unended_jpeg(name: &str, bytes: &[u8]) -> Result<DynamicImage> {
    let bytes = bytes.strip_suffix(&JPEG_END[..1]).unwrap_or(bytes);
    let followed_by = |more: &[u8]| upright(name, &[bytes, more, &JPEG_END].concat());
    let image = followed_by(&[])?;
    let noise = |step: u8| Vec::from_iter((1..=u8::MAX).map(|at| at.wrapping_mul(step).min(0xfe)));
    let is_same = |step: u8| followed_by(&noise(step)).is_ok_and(|other| other == image);
    let is_whole = ends_in_a_last_scan(bytes) && is_same(37) && is_same(171);
    if is_whole { Ok(image) } else { Err(damaged(name, "it is cut short")) }
}

/// A progressive JPEG that was cut between two scans is whole, but coarse. A last scan reaches the highest frequency
/// and the lowest bit.
fn ends_in_a_last_scan(bytes: &[u8]) -> bool {
    let marker = bytes.windows(2).rposition(|pair| pair[0] == 0xff && !matches!(pair[1], 0 | 0xd0..=0xd7));
    let Some(scan @ [0xff, START_OF_SCAN, 0, length, ..]) = marker.map(|at| &bytes[at..]) else {
        return false;
    };
    matches!(scan.get(usize::from(*length)..), Some([63, bits, ..]) if bits & 0xf == 0)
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
    let decoder: ImageResult<Box<dyn ImageDecoder + 'a>> = match format(name, bytes)? {
        None => Heic::new(bytes).map(|decoder| Box::new(decoder) as _),
        Some(format) => {
            let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
            let mut limits = Limits::no_limits();
            limits.max_alloc = Some(MAX_BYTES);
            reader.limits(limits);
            reader.into_decoder().map(|decoder| Box::new(decoder) as _)
        }
    };
    let mut decoder = decoder.map_err(|cause| unreadable(name, cause))?;
    let (width, height) = decoder.dimensions();
    if width.max(height) > MAX_SIDE || u64::from(width) * u64::from(height) > MAX_PIXELS {
        return Err(Error(format!(
            "{name} has {width}x{height} pixels, but a picture may have {} million, and {MAX_SIDE} on a side; \
             scale it down",
            MAX_PIXELS / 1_000_000
        )));
    }
    if width == 0 || height == 0 {
        return Err(damaged(name, "it has no pixels"));
    }
    let orientation = decoder.orientation().map_err(|cause| damaged(name, cause))?;
    Ok((decoder, orientation))
}

/// `None` is HEIC.
fn format(name: &str, bytes: &[u8]) -> Result<Option<ImageFormat>> {
    use ImageFormat::*;
    let brands = match bytes {
        [0, 0, 0, len, b'f', b't', b'y', b'p', ..] => bytes.get(8..usize::from(*len)).unwrap_or(&bytes[8..]),
        _ => &[],
    };
    let has_brand = |wanted: &[&[u8; 4]]| brands.as_chunks().0.iter().any(|brand| wanted.contains(&brand));
    let fault = match image::guess_format(bytes) {
        Ok(format @ (Png | Jpeg | WebP | Gif | Bmp)) => return Ok(Some(format)),
        Ok(Tiff) => return check_tiff(name, bytes).map(|()| Some(Tiff)),
        _ if has_brand(&[b"avif", b"avis"]) => {
            format!("is an AVIF picture, which cannot be decoded; {CONVERT}")
        }
        _ if has_brand(&[b"heic", b"heix", b"mif1"]) => return Ok(None),
        _ if bytes.is_empty() => "is empty; save or download it again".into(),
        _ => "is not a picture of a known format; give a PNG, JPEG, WebP, GIF, HEIC, TIFF or BMP file".into(),
    };
    Err(Error(format!("{name} {fault}")))
}

/// Only a TIFF's first picture is decoded, which must not stand in silently for a document or a camera's raw file.
fn check_tiff(name: &str, bytes: &[u8]) -> Result<()> {
    let Ok(mut file) = tiff::decoder::Decoder::new(Cursor::new(bytes)) else { return Ok(()) };
    let is_preview = |file: &mut tiff::decoder::Decoder<_>| {
        file.get_tag_u32(Tag::NewSubfileType).is_ok_and(|kind| kind & 0b101 != 0)
    };
    let fault = if is_preview(&mut file) || bytes.get(8..10) == Some(b"CR") {
        "is a camera's raw file, or starts with a preview; export it as a JPEG or a PNG"
    } else if file.more_images() && file.next_image().is_ok() && !is_preview(&mut file) {
        "has several pages; make a picture of each with `magick IN page-%d.png`"
    } else {
        return Ok(());
    };
    Err(Error(format!("{name} {fault}")))
}

/// Whether the end marker comes after the first scan. A thumbnail before that has one of its own.
fn jpeg_ends(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    while let &[0xff, marker, high, low, ..] = rest {
        let length = match marker {
            START_OF_SCAN => break,
            0xff => 1,
            _ => 2 + usize::from(u16::from_be_bytes([high, low])),
        };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|marker| marker == JPEG_END)
}

fn unreadable(name: &str, cause: ImageError) -> Error {
    match cause {
        ImageError::Unsupported(cause) => Error(format!("{name} cannot be decoded: {cause}; {CONVERT}")),
        cause => damaged(name, cause),
    }
}

fn damaged(name: &str, cause: impl Display) -> Error {
    Error(format!("{name} is a damaged picture: {}; save or download it again", cause.to_string().trim()))
}
