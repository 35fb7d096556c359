//! Loads language models, with the options that every kind of model takes.

use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;

use pewter::{DownloadProgress, KvCache, LoadOptions, Model, Quantization, Variant};

use crate::arguments::{Builder, c_string, choose, create, given, optional_path, optional_text, unless_zero};
use crate::dtype::{PEWTER_F16, PEWTER_Q4_0, PEWTER_Q8_0, pewter_dtype};
use crate::progress::{
    PEWTER_STAGE_DOWNLOAD, is_cancelled, pewter_cancel_fn, pewter_progress, pewter_progress_fn,
};
use crate::sized::{self, Blank, Extensible};
use crate::status::{Failure, PEWTER_ERROR_CANCELLED, Result, call, free, pewter_status, require};

/// A language model on a device. Any number of threads can have it write replies at once.
pub struct pewter_model {
    pub(crate) model: Model,
    device: CString,
}

/// How to load a model.
#[repr(C)]
pub struct pewter_model_options {
    pub size: usize,
    /// As in pewter_device_options, or a list such as "gpu:0,gpu:1,cpu" to fill with layers in that order.
    pub device: *const c_char,
    /// The threads that the CPU uses. The default is one for each performance core.
    pub threads: usize,
    /// The most bytes to take on each GPU. The default leaves room for the display.
    pub gpu_memory: u64,
    /// The most tokens in a prompt and its reply together. The default is the model's own limit, up to a
    /// cap and to what fits the memory. Memory is taken only as the context fills.
    pub context: usize,
    /// PEWTER_Q8_0 or PEWTER_Q4_0 quantises dense weights while loading. The default leaves them as they are.
    pub quantize: pewter_dtype,
    /// Allows downloading a Hugging Face model that is not in the cache. By default the network is not used.
    pub download: c_int,
    /// The path of a tokenizer.json to use in place of the model's.
    pub tokenizer: *const c_char,
    /// The path of a Jinja chat template to use in place of the model's.
    pub chat_template: *const c_char,
    /// The path of kernels that `pewter shaders export` wrote, to try before compiling their source.
    pub shader_library: *const c_char,
    /// Called as the bytes of a download arrive.
    pub progress: pewter_progress_fn,
    /// Passed to `progress`.
    pub progress_user: *mut c_void,
    /// Asked at the start and as the bytes of a download arrive. The next download resumes a cancelled one.
    pub cancel: pewter_cancel_fn,
    /// Passed to `cancel`.
    pub cancel_user: *mut c_void,
    /// PEWTER_Q8_0 keeps keys and values in 8.5 bits, so that a longer context fits. The default is PEWTER_F16.
    pub kv_cache: pewter_dtype,
    /// Must be 0.
    pub reserved: u32,
    /// The Qwen3 model that reads an image model's prompts, named as for pewter_model_load().
    pub text_encoder: *const c_char,
    /// The path of an image model's VAE, as a file or a folder.
    pub vae: *const c_char,
    /// "base" or "distilled", for an image model whose configs and published name do not tell which it is.
    pub variant: *const c_char,
    /// The most bytes of the host's memory for weights, keys and values, and caches. The default follows the
    /// machine's RAM and the process's cgroup. Models that are loaded with the same limit share it.
    pub memory: u64,
}

/// What a loaded model is.
#[repr(C)]
pub struct pewter_model_info {
    pub size: usize,
    /// The name of the device that runs it. The text lives as long as the model.
    pub device: *const c_char,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// 1 if it takes PEWTER_MEDIA_IMAGE, or else 0.
    pub takes_images: c_int,
    /// Likewise for PEWTER_MEDIA_AUDIO.
    pub takes_audio: c_int,
}

// SAFETY: numbers and nullable pointers after a size, with no padding.
unsafe impl Extensible for pewter_model_options {}
// SAFETY: as above.
unsafe impl Extensible for pewter_model_info {}

impl pewter_model_options {
    /// # Safety
    /// Its texts keep the header's rules.
    unsafe fn for_rust(&self) -> Result<LoadOptions> {
        let types =
            [(0, None), (PEWTER_Q8_0, Some(Quantization::Q8_0)), (PEWTER_Q4_0, Some(Quantization::Q4_0))];
        let quantize = choose("quantize", self.quantize, &types, "PEWTER_Q8_0, PEWTER_Q4_0 or 0")?;
        let caches = [(0, KvCache::F16), (PEWTER_F16, KvCache::F16), (PEWTER_Q8_0, KvCache::Q8_0)];
        let kv_cache = choose("kv_cache", self.kv_cache, &caches, "PEWTER_F16, PEWTER_Q8_0 or 0")?;
        let variants = [("base", Variant::Base), ("distilled", Variant::Distilled)];
        let variant = |name| choose("variant", name, &variants, "\"base\", \"distilled\" or NULL");
        require!(self.reserved == 0, "`reserved` is {}; zero it, or use a later library", self.reserved);
        // SAFETY: the caller vouches for them.
        unsafe {
            Ok(LoadOptions::new()
                .with(optional_text("variant", self.variant)?.map(variant).transpose()?, LoadOptions::variant)
                .kv_cache(kv_cache)
                .download(self.download != 0)
                .with(optional_text("device", self.device)?, LoadOptions::device)
                .with(unless_zero(self.threads), LoadOptions::threads)
                .with(unless_zero(self.gpu_memory), LoadOptions::gpu_memory)
                .with(unless_zero(self.memory), LoadOptions::memory)
                .with(unless_zero(self.context), LoadOptions::context)
                .with(quantize, LoadOptions::quantize)
                .with(optional_path("text_encoder", self.text_encoder)?, LoadOptions::text_encoder)
                .with(optional_path("vae", self.vae)?, LoadOptions::vae)
                .with(optional_path("tokenizer", self.tokenizer)?, LoadOptions::tokenizer)
                .with(optional_path("chat_template", self.chat_template)?, LoadOptions::chat_template)
                .with(optional_path("shader_library", self.shader_library)?, LoadOptions::shader_library))
        }
    }

    /// # Safety
    /// Its callbacks can be called.
    pub(crate) unsafe fn report(&self, download: DownloadProgress) -> ControlFlow<()> {
        let DownloadProgress { file, done, total, .. } = download;
        let (size, stage, file) = (size_of::<pewter_progress>(), PEWTER_STAGE_DOWNLOAD, c_string(file));
        let progress = pewter_progress { size, stage, reserved: 0, item: file.as_ptr(), done, total };
        // SAFETY: the caller vouches for them.
        let cancelled = unsafe {
            self.progress.inspect(|report| report(self.progress_user, &progress));
            is_cancelled(self.cancel, self.cancel_user)
        };
        if cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

/// Reads the arguments of a load, and asks once whether to cancel it. `argument` is what the header calls `name`.
///
/// # Safety
/// They keep the header's rules, and `name` stays as it is for `'a`.
pub(crate) unsafe fn start_load<'a>(
    argument: &str,
    name: *const c_char,
    options: *const pewter_model_options,
) -> Result<(&'a OsStr, pewter_model_options, LoadOptions)> {
    // SAFETY: the caller vouches for them.
    unsafe {
        let name = given(argument, optional_path(argument, name)?)?;
        let options = sized::read("options", options)?;
        let for_rust = options.for_rust()?;
        if is_cancelled(options.cancel, options.cancel_user) {
            return Err(Failure { status: PEWTER_ERROR_CANCELLED, message: "the load was cancelled".into() });
        }
        Ok((name, options, for_rust))
    }
}

/// Loads a model. `name` is the path of a folder of safetensors or of a GGUF file, a Hugging Face id
/// "org/name", "org/name:Q8_0" for one GGUF of a repository, or "ollama:name". `options` may be NULL.
///
/// A Hugging Face model that is not in the standard cache is PEWTER_ERROR_MODEL, unless `download` is set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_model_load(
    name: *const c_char,
    options: *const pewter_model_options,
    out: Option<&mut MaybeUninit<Box<pewter_model>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        let (name, options, for_rust) = start_load("name", name, options)?;
        let model = for_rust.load_with(name, |progress| options.report(progress))?;
        Ok(pewter_model { device: c_string(model.device()), model })
    })
}

/// Frees a model and its memory.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_model_free(model: Option<Box<pewter_model>>) {
    free(model);
}

/// Its device, its context and the media that it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_model_get_info(
    model: Option<&pewter_model>,
    out: *mut pewter_model_info,
) -> pewter_status {
    call(|| {
        let (pewter_model { model, device }, size) = (given("model", model)?, size_of::<pewter_model_info>());
        // SAFETY: the header's rules.
        let out = unsafe { Blank::new("out", out) }?;
        out.fill(pewter_model_info {
            size,
            device: device.as_ptr(),
            context: model.context(),
            takes_images: model.takes_images().into(),
            takes_audio: model.takes_audio().into(),
        })
    })
}
