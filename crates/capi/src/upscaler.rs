//! Enlarges pictures.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use pewter::Upscaler;

use crate::arguments::{Builder, c_string, create, given, unless_zero};
use crate::image::{optional_pixels, pewter_image, pewter_pixels};
use crate::model::{pewter_model_options, start_load};
use crate::progress::{PEWTER_STAGE_UPSCALE, pewter_watch_fn, tell};
use crate::sized::{self, Blank, Extensible};
use crate::status::{call, free, pewter_status};

/// A Real-ESRGAN model on a device.
pub struct pewter_upscaler {
    upscaler: Upscaler,
    device: CString,
}

/// What a loaded upscaler is.
#[repr(C)]
pub struct pewter_upscaler_info {
    pub size: usize,
    /// The name of the device that runs it. The text lives as long as the upscaler.
    pub device: *const c_char,
    /// How many times as long it makes each side.
    pub scale: usize,
}

/// How to enlarge a picture.
#[repr(C)]
pub struct pewter_upscale_options {
    pub size: usize,
    /// Works on squares of this many input pixels on a side, at least 16. By default the device's memory sets
    /// their size.
    pub tile: usize,
    /// Called between the parts of the work.
    pub watch: pewter_watch_fn,
    /// Passed to `watch`.
    pub watch_user: *mut c_void,
}

// SAFETY: numbers and nullable pointers after a size, with no padding.
unsafe impl Extensible for pewter_upscaler_info {}
// SAFETY: as above.
unsafe impl Extensible for pewter_upscale_options {}

/// Loads an upscaler from a safetensors file. Of `options`, which may be NULL, it takes `device`, `threads`,
/// `gpu_memory`, `shader_library` and `cancel`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_upscaler_load(
    path: *const c_char,
    options: *const pewter_model_options,
    out: Option<&mut MaybeUninit<Box<pewter_upscaler>>>,
) -> pewter_status {
    create(out, || {
        // SAFETY: the header's rules.
        let (path, _, for_rust) = unsafe { start_load("path", path, options) }?;
        let upscaler = for_rust.load_upscaler(path)?;
        Ok(pewter_upscaler { device: c_string(upscaler.device()), upscaler })
    })
}

/// Frees an upscaler and its memory. Its images stay.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_upscaler_free(upscaler: Option<Box<pewter_upscaler>>) {
    free(upscaler);
}

/// Its device and its scale.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_upscaler_get_info(
    upscaler: Option<&pewter_upscaler>,
    out: *mut pewter_upscaler_info,
) -> pewter_status {
    call(|| {
        let pewter_upscaler { upscaler, device } = given("upscaler", upscaler)?;
        // SAFETY: the header's rules.
        let out = unsafe { Blank::new("out", out) }?;
        out.fill(pewter_upscaler_info {
            size: size_of::<pewter_upscaler_info>(),
            device: device.as_ptr(),
            scale: upscaler.scale(),
        })
    })
}

/// Enlarges a picture. The result is RGBA if `pixels` is, and else RGB. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_upscaler_upscale(
    upscaler: Option<&pewter_upscaler>,
    pixels: *const pewter_pixels,
    options: *const pewter_upscale_options,
    out: Option<&mut MaybeUninit<Box<pewter_image>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        let (upscaler, options) = (&given("upscaler", upscaler)?.upscaler, sized::read("options", options)?);
        let pixels = given("pixels", optional_pixels("pixels", pixels)?)?;
        let upscaler = upscaler.clone().with(unless_zero(options.tile), Upscaler::tile);
        let large = upscaler.upscale_with(&pixels, |progress| {
            tell(options.watch, options.watch_user, PEWTER_STAGE_UPSCALE, progress)
        })?;
        Ok(large.into())
    })
}
