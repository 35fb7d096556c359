//! HEIC, as phones save it, behind the interface of the other decoders.

use hpvcd::{CleanAperture, Decoder, ImageBuffer, ImageInfo, Orientation, SampleBuf};
use image::error::{DecodingError, ImageFormatHint};
use image::{ColorType, ImageDecoder, ImageError, ImageResult};

use super::{MAX_PIXELS, MAX_SIDE};

pub(super) struct Heic<'a> {
    bytes: &'a [u8],
    info: ImageInfo,
    /// The left and top, and the width and height, of the part that is shown. Encoders pad a picture.
    corner: [u32; 2],
    size: [u32; 2],
}

impl<'a> Heic<'a> {
    pub fn new(bytes: &'a [u8]) -> ImageResult<Self> {
        // The caller has its own limits, and a message for them.
        let limits =
            hpvcd::ParseLimits { max_dimension: u32::MAX, max_pixels: u64::MAX, ..Default::default() };
        let info = hpvcd::read_heic_info_with_limits(bytes, &limits).map_err(fault)?;
        let shown = info.clean_aperture.and_then(|aperture| shown_part(&info, aperture));
        let (corner, size) = shown.unwrap_or(([0; 2], [info.width, info.height]));
        Ok(Self { bytes, info, corner, size })
    }
}

/// The aperture is stated for the picture as it is stored, and the decoder gives the picture upright.
fn shown_part(info: &ImageInfo, aperture: CleanAperture) -> Option<([u32; 2], [u32; 2])> {
    use Orientation::*;
    let margins = |whole: u32, side: u32, offset: i32, unit: u32| {
        let spare = whole.checked_sub(side).filter(|_| side > 0)?;
        let before = ((f64::from(spare) / 2.0 + f64::from(offset) / f64::from(unit)) as u32).min(spare);
        Some([before, spare - before])
    };
    let (width, height) = (aperture.width_pixels()?, aperture.height_pixels()?);
    let [left, right] = margins(info.coded_width, width, aperture.horiz_off_n, aperture.horiz_off_d)?;
    let [top, bottom] = margins(info.coded_height, height, aperture.vert_off_n, aperture.vert_off_d)?;
    Some(match info.orientation {
        Normal => ([left, top], [width, height]),
        FlipH => ([right, top], [width, height]),
        Rotate180 => ([right, bottom], [width, height]),
        FlipV => ([left, bottom], [width, height]),
        Transpose => ([top, left], [height, width]),
        Rotate90 => ([bottom, left], [height, width]),
        Transverse => ([bottom, right], [height, width]),
        Rotate270 => ([top, right], [height, width]),
    })
}

impl ImageDecoder for Heic<'_> {
    fn dimensions(&self) -> (u32, u32) {
        self.size.into()
    }

    fn color_type(&self) -> ColorType {
        if self.info.has_alpha { ColorType::Rgba8 } else { ColorType::Rgb8 }
    }

    fn read_image(self, out: &mut [u8]) -> ImageResult<()> {
        let decoder = Decoder::new().with_max_dimension(MAX_SIDE).with_max_pixels(MAX_PIXELS);
        let image = decoder.with_decode_gain_map(false).decode(self.bytes).map_err(fault)?;
        let (channels, shift) = (image.pixels.channels(), image.bit_depth.bits() - 8);
        let narrow = |levels: Vec<u16>| Vec::from_iter(levels.iter().map(|level| (level >> shift) as u8));
        let colours = match image.pixels {
            ImageBuffer::Luma8(levels) | ImageBuffer::Rgb8(levels) => levels,
            ImageBuffer::Luma16(levels) | ImageBuffer::Rgb16(levels) => narrow(levels),
        };
        let alpha = match image.alpha {
            Some(SampleBuf::U8(levels)) => levels,
            Some(SampleBuf::U16(levels)) => narrow(levels),
            None => Vec::new(),
        };
        let [width, height] = [self.info.width, self.info.height].map(|side| side as usize);
        if image.width != self.info.width || colours.len() != width * height * channels {
            return Err(fault("its pixels are not of the size that it states"));
        }
        let ([left, top], shown) = (self.corner.map(|edge| edge as usize), self.size[0] as usize);
        let places = (top..).flat_map(|row| row * width + left..row * width + left + shown);
        let pixel_bytes = 3 + usize::from(self.info.has_alpha);
        for (pixel, at) in out.chunks_exact_mut(pixel_bytes).zip(places) {
            let [red, green, blue] = [0, 1, 2].map(|channel| colours[at * channels + channel % channels]);
            pixel.copy_from_slice(
                &[red, green, blue, alpha.get(at).copied().unwrap_or(u8::MAX)][..pixel.len()],
            );
        }
        // The decoder mirrors about the other axis than libheif does, and not at all if the picture is turned too.
        if let Some(mirror) = self.bytes.windows(9).find(|bytes| bytes.starts_with(b"\0\0\0\x09imir")) {
            let (is_sideways, was_mirrored) =
                (mirror[8] & 1 == 1, self.info.orientation.imir_axis().is_some());
            let reverse = |pixels: &mut [u8]| {
                pixels.reverse();
                pixels.chunks_exact_mut(pixel_bytes).for_each(<[u8]>::reverse);
            };
            if was_mirrored || !is_sideways {
                reverse(out);
            }
            if !was_mirrored {
                out.chunks_exact_mut(shown * pixel_bytes).for_each(reverse);
            }
        }
        Ok(())
    }

    fn read_image_boxed(self: Box<Self>, out: &mut [u8]) -> ImageResult<()> {
        (*self).read_image(out)
    }
}

fn fault(cause: impl ToString) -> ImageError {
    ImageError::Decoding(DecodingError::new(ImageFormatHint::Name("HEIC".into()), cause.to_string()))
}
