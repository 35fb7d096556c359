//! Makes and edits pictures.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use pewter::{ImageModel, ImageRequest};

use crate::arguments::{
    Builder, array, c_string, create, given, optional_text, product, setting, text, unless_zero,
};
use crate::image::{optional_pixels, pewter_image, pewter_pixels};
use crate::model::{pewter_model_options, start_load};
use crate::progress::{PEWTER_STAGE_GENERATE, pewter_watch_fn, tell};
use crate::sized::{self, Blank, Extensible};
use crate::status::{Result, call, free, pewter_status, require};
use crate::tensor::PEWTER_MAX_DIMS;

/// A Flux.2 klein or Z-Image model on a device. Calls from several threads take turns.
pub struct pewter_image_model {
    model: ImageModel,
    device: CString,
}

/// What a loaded image model is.
#[repr(C)]
pub struct pewter_image_model_info {
    pub size: usize,
    /// The name of the device that runs it. The text lives as long as the model.
    pub device: *const c_char,
}

/// How to make a picture. What is not given is left to the model, and what it cannot take is an error.
/// Pictures with alpha are laid over white.
#[repr(C)]
pub struct pewter_image_options {
    pub size: usize,
    /// A multiple of 16, up to 4096. Give both sides or neither. The default follows `init`, or else the first
    /// reference, and is 1024 with neither.
    pub width: usize,
    /// Likewise.
    pub height: usize,
    /// The steps from pure noise to a picture, up to 1000.
    pub steps: usize,
    /// How hard to steer towards the prompt and away from the negative one, for a model that is not distilled.
    pub guidance: *const f32,
    /// What guidance steers away from. It is empty by default, and an error without guidance.
    pub negative_prompt: *const c_char,
    /// One seed gives the same noise on every device. By default it is drawn: see pewter_image_get_seed().
    pub seed: *const u64,
    /// Pictures for a Flux.2 model to edit or to draw on.
    pub references: *const pewter_pixels,
    /// How many there are, up to 10.
    pub reference_count: usize,
    /// A picture to start from, in place of pure noise.
    pub init: *const pewter_pixels,
    /// The share of the steps to run from `init`, up to 1. The less it is, the more of that picture stays.
    pub strength: *const f32,
    /// Repaints `init` where this is white, and keeps it where this is black.
    pub mask: *const pewter_pixels,
    /// Normal noise to use in place of the seed's, such as another program's.
    pub noise: *const f32,
    /// Its dimensions: {1, 128, height / 16, width / 16} for Flux.2, {1, 16, height / 8, width / 8} for Z-Image.
    pub noise_dims: *const usize,
    /// How many those are.
    pub noise_rank: usize,
    /// Called between the parts of the work, several times in a step.
    pub watch: pewter_watch_fn,
    /// Passed to `watch`.
    pub watch_user: *mut c_void,
}

// SAFETY: numbers and nullable pointers after a size, with no padding.
unsafe impl Extensible for pewter_image_model_info {}
// SAFETY: as above.
unsafe impl Extensible for pewter_image_options {}

impl pewter_image_options {
    /// # Safety
    /// Its pointers keep the header's rules.
    unsafe fn request(&self, prompt: &str) -> Result<ImageRequest> {
        let Self { width, height, .. } = *self;
        require!(
            (width == 0) == (height == 0),
            "`width` is {width} and `height` {height}; give both or neither"
        );
        // SAFETY: the caller vouches for them.
        unsafe {
            let copy = |name: &str, pixels: pewter_pixels| pixels.copy(name);
            let references = sized::read_each("references", self.references, self.reference_count, copy)?;
            let mut request = references.into_iter().fold(ImageRequest::new(prompt), ImageRequest::reference);
            if !self.noise.is_null() || !self.noise_dims.is_null() || self.noise_rank != 0 {
                let rank = self.noise_rank;
                require!((1..=PEWTER_MAX_DIMS).contains(&rank), "`noise_rank` is {rank}; count `noise_dims`");
                let dims = array("noise_dims", self.noise_dims, rank)?;
                request = request.noise(array("noise", self.noise, product("noise", dims)?)?, dims);
            }
            Ok(request
                .with(unless_zero(width), |request, width| request.size(width, height))
                .with(unless_zero(self.steps), ImageRequest::steps)
                .with(setting(self.guidance), ImageRequest::guidance)
                .with(optional_text("negative_prompt", self.negative_prompt)?, ImageRequest::negative_prompt)
                .with(setting(self.seed), ImageRequest::seed)
                .with(optional_pixels("init", self.init)?, ImageRequest::init)
                .with(setting(self.strength), ImageRequest::strength)
                .with(optional_pixels("mask", self.mask)?, ImageRequest::mask))
        }
    }
}

/// Loads an image model: a diffusers folder, a Hugging Face id, or the transformer's own safetensors or GGUF
/// file, whose other parts lie beside it or are named in `options`. It downloads as pewter_model_load() does,
/// and has no use for `context`, `chat_template` and `kv_cache`. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_image_model_load(
    name: *const c_char,
    options: *const pewter_model_options,
    out: Option<&mut MaybeUninit<Box<pewter_image_model>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        let (name, options, for_rust) = start_load("name", name, options)?;
        let model = for_rust.load_image_model_with(name, |progress| options.report(progress))?;
        Ok(pewter_image_model { device: c_string(model.device()), model })
    })
}

/// Frees an image model and its memory. Its images stay.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_image_model_free(model: Option<Box<pewter_image_model>>) {
    free(model);
}

/// Its device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_image_model_get_info(
    model: Option<&pewter_image_model>,
    out: *mut pewter_image_model_info,
) -> pewter_status {
    call(|| {
        let (device, size) = (given("model", model)?.device.as_ptr(), size_of::<pewter_image_model_info>());
        // SAFETY: the header's rules.
        unsafe { Blank::new("out", out) }?.fill(pewter_image_model_info { size, device })
    })
}

/// Makes one picture, in RGB, from a prompt of at most 512 tokens. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_image_model_generate(
    model: Option<&pewter_image_model>,
    prompt: *const c_char,
    options: *const pewter_image_options,
    out: Option<&mut MaybeUninit<Box<pewter_image>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        let (model, options) = (&given("model", model)?.model, sized::read("options", options)?);
        let pixels = model.generate_with(&options.request(text("prompt", prompt)?)?, |progress| {
            tell(options.watch, options.watch_user, PEWTER_STAGE_GENERATE, progress)
        })?;
        Ok(pixels.into())
    })
}
