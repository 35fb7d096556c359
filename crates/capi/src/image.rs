//! Pictures: the caller's buffers, and the ones that Pewter owns.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use pewter::Pixels;

use crate::arguments::{array, check_array, create, give, given, product, unless_zero};
use crate::sized::{self, Blank, Extensible};
use crate::status::{Result, call, free, invalid, pewter_status, require};

/// A picture that Pewter has made or decoded. It never changes.
pub struct pewter_image {
    pixels: Pixels,
    png: OnceLock<Vec<u8>>,
}

/// Where a picture lies in memory: rows from the top, and one byte for each channel of a pixel. In an array,
/// each has the same `size`.
#[repr(C)]
pub struct pewter_pixels {
    pub size: usize,
    /// The pixels in a row.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
    /// 1 for grey, 3 for RGB, or 4 for RGBA, where alpha is not multiplied into the colours.
    pub channels: usize,
    /// The bytes from the start of a row to that of the next. The default is width * channels. The gaps
    /// between rows are never read.
    pub stride: usize,
    /// The top left pixel.
    pub bytes: *const u8,
    /// How many bytes there are from there: at least (height - 1) * stride + width * channels.
    pub length: usize,
}

// SAFETY: numbers and nullable pointers after a size, with no padding.
unsafe impl Extensible for pewter_pixels {}

impl From<Pixels> for pewter_image {
    fn from(pixels: Pixels) -> Self {
        Self { pixels, png: OnceLock::new() }
    }
}

impl pewter_pixels {
    /// # Safety
    /// Its rows keep the header's rules.
    pub(crate) unsafe fn copy(&self, name: &str) -> Result<Pixels> {
        let Self { width, height, channels, length, .. } = *self;
        require!([1, 3, 4].contains(&channels), "`{name}.channels` is {channels}; use 1, 3 or 4");
        require!(width > 0 && height > 0, "`{name}` is {width}x{height}; make each side at least 1");
        let row = product(name, &[width, channels])?;
        let stride = unless_zero(self.stride).unwrap_or(row);
        require!(stride >= row, "`{name}.stride` is {stride}; make it at least width * channels, {row}");
        let last_row = product(name, &[height - 1, stride])?;
        require!(
            length.checked_sub(row).is_some_and(|rest| rest >= last_row),
            "`{name}.length` is {length}, too little for {height} rows of {row} bytes that are {stride} apart"
        );
        check_array(&format!("{name}.bytes"), self.bytes, last_row + row)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(height * row).map_err(|_| {
            invalid(format_args!("`{name}` is {width}x{height}, which is more than memory holds"))
        })?;
        for start in (0..=last_row).step_by(stride) {
            // SAFETY: just checked, and the caller vouches for the rest. No slice spans a gap, which may be
            // uninitialised or in another thread's use.
            bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(self.bytes.add(start), row) });
        }
        Ok(Pixels::new(width, height, channels, bytes)?)
    }
}

/// # Safety
/// Unless it is null, `start` keeps the header's rules.
pub(crate) unsafe fn optional_pixels(name: &str, start: *const pewter_pixels) -> Result<Option<Pixels>> {
    // SAFETY: the caller vouches for it.
    (!start.is_null()).then(|| unsafe { sized::read(name, start)?.copy(name) }).transpose()
}

/// Reads the `length` bytes of a PNG, JPEG, WebP, GIF, HEIC, TIFF or BMP file, turned as its EXIF data
/// says. The result is RGB, or RGBA if the file has alpha.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_image_decode(
    file: *const c_void,
    length: usize,
    out: Option<&mut MaybeUninit<Box<pewter_image>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || Ok(Pixels::decode(unsafe { array("file", file.cast::<u8>(), length) }?)?.into()))
}

/// Frees an image, with its pixels and its PNG.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_image_free(image: Option<Box<pewter_image>>) {
    free(image);
}

/// Its pixels, which live as long as the image and have no gap between rows. They can be another call's input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_image_get_pixels(
    image: Option<&pewter_image>,
    out: *mut pewter_pixels,
) -> pewter_status {
    call(|| {
        let pixels = &given("image", image)?.pixels;
        // SAFETY: the header's rules.
        let out = unsafe { Blank::new("out", out) }?;
        out.fill(pewter_pixels {
            size: size_of::<pewter_pixels>(),
            width: pixels.width(),
            height: pixels.height(),
            channels: pixels.channels(),
            stride: pixels.width() * pixels.channels(),
            bytes: pixels.bytes().as_ptr(),
            length: pixels.bytes().len(),
        })
    })
}

/// The bytes of a PNG file, which are made at the first call and live as long as the image. That of a
/// generated image has the prompt, the seed and the model's name in its text chunks.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_image_get_png(
    image: Option<&pewter_image>,
    out: Option<&mut MaybeUninit<*const c_void>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> pewter_status {
    call(|| {
        let (image, out, length) = (given("image", image)?, given("out", out)?, given("length", length)?);
        let png = match image.png.get() {
            Some(png) => png,
            None => image.pixels.to_png().map(|png| image.png.get_or_init(|| png))?,
        };
        out.write(png.as_ptr().cast());
        length.write(png.len());
        Ok(())
    })
}

/// The seed, given or drawn, of an image from pewter_image_model_generate(). For any other it is an error.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_image_get_seed(
    image: Option<&pewter_image>,
    out: Option<&mut MaybeUninit<u64>>,
) -> pewter_status {
    let unseeded = || invalid("`image` was decoded or upscaled; only a generated one has a seed");
    give(out, || given("image", image)?.pixels.seed().ok_or_else(unseeded))
}
