use std::ffi::{OsStr, OsString};
use std::fmt;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pewter_engine::store::{self, Parts};
use pewter_engine::{Bytes, DType, Speculation, TextModel, TextOptions, image, speech};

use crate::error::{from_engine, invalid};
use crate::{ImageModel, Reply, Request, Result, Transcriber, Upscaler, Variant};

/// A language model on a device.
///
/// It is `Send` and `Sync`, and its clones share one set of weights. Any number of replies can be under
/// way at once, on one thread or on many.
#[derive(Clone)]
pub struct Model(Arc<TextModel>);

impl Model {
    /// Loads a model on the best GPU, or else on the CPU. [`LoadOptions`] has the other choices.
    ///
    /// `name` is a folder of safetensors, a GGUF file, a Hugging Face id `org/name`, `org/name:Q8_0` for
    /// one GGUF of a repository, or `ollama:name`. A Hugging Face model that is not in the standard cache
    /// is downloaded into it.
    pub fn load(name: impl AsRef<OsStr>) -> Result<Self> {
        LoadOptions::new().load(name)
    }

    /// Starts a reply. The model runs as the reply is read, and dropping it stops the work.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        self.generate_unless(request, || false)
    }

    /// As [`Model::generate`], which encodes a request's pictures and recordings before it returns. Meanwhile this
    /// asks `cancelled` between the encoder's layers, and fails with [`Cancelled`](crate::ErrorKind::Cancelled) if it
    /// says so.
    pub fn generate_unless(&self, request: &Request, mut cancelled: impl FnMut() -> bool) -> Result<Reply> {
        self.0.generate_unless(&request.checked()?, &mut cancelled).map(Reply).map_err(from_engine)
    }

    /// Whether a request may hold [pictures](Request::image).
    pub fn takes_images(&self) -> bool {
        self.0.capabilities().pictures
    }

    /// Whether a request may hold [recordings](Request::audio).
    pub fn takes_audio(&self) -> bool {
        self.0.capabilities().sound
    }

    /// The name of the device that runs it.
    pub fn device(&self) -> &str {
        self.0.engine().device()
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn context(&self) -> usize {
        self.0.engine().context()
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("device", &self.device()).field("context", &self.context()).finish()
    }
}

/// A smaller form that dense weights can be given while they load.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits for each weight.
    Q8_0,
    /// 4.5 bits for each weight.
    Q4_0,
}

/// How the keys and values of a context are kept.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvCache {
    /// 16 bits for each.
    #[default]
    F16,
    /// 8.5 bits for each. The model's head size must be a multiple of 32.
    Q8_0,
}

/// How far a download has come, over all of its files: see [`LoadOptions::load_with`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct DownloadProgress<'a> {
    /// The file being fetched.
    pub file: &'a str,
    /// The bytes on disk, with those that an interrupted download left.
    pub done: u64,
    /// The bytes of all the files that the cache lacked.
    pub total: u64,
}

/// How to load a [`Model`], a [`Transcriber`], an [`ImageModel`] or an [`Upscaler`].
///
/// ```no_run
/// let model = pewter::LoadOptions::new().device("cpu").context(2048).load("model.gguf")?;
/// # Ok::<(), pewter::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct LoadOptions {
    device: Option<String>,
    threads: Option<usize>,
    gpu_memory: Option<u64>,
    memory: Option<u64>,
    shader_library: Option<PathBuf>,
    context: Option<usize>,
    quantize: Option<Quantization>,
    kv_cache: KvCache,
    lookup: bool,
    draft: Option<OsString>,
    mmproj: Option<PathBuf>,
    text_encoder: Option<OsString>,
    vae: Option<OsString>,
    variant: Option<Variant>,
    download: Option<bool>,
    text: TextOptions,
}

impl LoadOptions {
    /// The options of [`Model::load`].
    pub fn new() -> Self {
        Self::default()
    }

    /// `auto` (the default), `cpu`, `gpu`, `gpu:N`, part of a GPU's name, or a list such as
    /// `gpu:0,gpu:1,cpu` to fill with layers in that order. A named GPU that is too small is an error.
    pub fn device(self, device: impl Into<String>) -> Self {
        Self { device: Some(device.into()), ..self }
    }

    /// The most memory to take on each GPU. The default leaves room for the display. Models that are
    /// loaded with the same limit share it.
    pub fn gpu_memory(self, bytes: u64) -> Self {
        Self { gpu_memory: Some(bytes), ..self }
    }

    /// The most host memory for weights, keys and values, and caches, a GPU's unified memory included. The
    /// default follows the machine's RAM and the process's cgroup. Models that are loaded with the same limit share it.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Kernels that `pewter shaders export` wrote, to try before compiling their source.
    pub fn shader_library(self, path: impl Into<PathBuf>) -> Self {
        Self { shader_library: Some(path.into()), ..self }
    }

    /// The threads that the CPU uses. The default is one for each performance core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The most tokens that a prompt and its reply can have together. The default is the model's own
    /// limit, up to a cap and to what fits the memory. Memory is taken only as the context fills.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: Some(tokens), ..self }
    }

    /// Quantises dense weights while loading.
    pub fn quantize(self, quantization: Quantization) -> Self {
        Self { quantize: Some(quantization), ..self }
    }

    /// How keys and values are kept. A smaller form lets a longer context fit.
    pub fn kv_cache(self, kv_cache: KvCache) -> Self {
        Self { kv_cache, ..self }
    }

    /// Whether a reply that runs alone guesses that it repeats earlier text, and checks several tokens in one
    /// step. It is off by default. It changes the speed, and never the reply.
    pub fn lookup(self, lookup: bool) -> Self {
        Self { lookup, ..self }
    }

    /// In place of [`LoadOptions::lookup`], a smaller model with the same vocabulary makes the guesses. It is
    /// named as for [`Model::load`], and both models share the device and its memory.
    pub fn draft(self, name: impl AsRef<OsStr>) -> Self {
        Self { draft: Some(name.as_ref().into()), ..self }
    }

    /// The GGUF file that holds a model's towers for pictures and sound. By default it is looked for beside a
    /// GGUF model.
    pub fn mmproj(self, file: impl Into<PathBuf>) -> Self {
        Self { mmproj: Some(file.into()), ..self }
    }

    /// The Qwen3 model that reads an [`ImageModel`]'s prompts, named as for [`Model::load`]. By default it is the
    /// folder's own, or is looked for beside a single file.
    pub fn text_encoder(self, name: impl AsRef<OsStr>) -> Self {
        Self { text_encoder: Some(name.as_ref().into()), ..self }
    }

    /// An [`ImageModel`]'s VAE, which is named and by default found as the text encoder is.
    pub fn vae(self, name: impl AsRef<OsStr>) -> Self {
        Self { vae: Some(name.as_ref().into()), ..self }
    }

    /// Whether an image model is distilled. A model needs this unless its configs or its published name tell.
    pub fn variant(self, variant: Variant) -> Self {
        Self { variant: Some(variant), ..self }
    }

    /// A `tokenizer.json` to use in place of the model's.
    pub fn tokenizer(mut self, file: impl Into<PathBuf>) -> Self {
        self.text.tokenizer = Some(file.into());
        self
    }

    /// A file with a Jinja chat template to use in place of the model's.
    pub fn chat_template(mut self, file: impl Into<PathBuf>) -> Self {
        self.text.chat_template = Some(file.into());
        self
    }

    /// Whether the network may be used, as it may by default. If not, a Hugging Face model that is not in
    /// the cache is an error.
    pub fn download(self, download: bool) -> Self {
        Self { download: Some(download), ..self }
    }

    /// Loads a model, named as for [`Model::load`].
    pub fn load(&self, name: impl AsRef<OsStr>) -> Result<Model> {
        self.load_with(name, |_| ControlFlow::Continue(()))
    }

    /// As [`LoadOptions::load`], and calls `watch` as the bytes of a download arrive. If it breaks, the
    /// error is [`Cancelled`](crate::ErrorKind::Cancelled), and the next download resumes this one.
    ///
    /// ```no_run
    /// let model = pewter::LoadOptions::new().load_with("HuggingFaceTB/SmolLM2-135M-Instruct", |progress| {
    ///     eprint!("\r{} of {} bytes", progress.done, progress.total);
    ///     std::ops::ControlFlow::Continue(())
    /// })?;
    /// # Ok::<(), pewter::Error>(())
    /// ```
    pub fn load_with(
        &self,
        name: impl AsRef<OsStr>,
        mut watch: impl FnMut(DownloadProgress<'_>) -> ControlFlow<()>,
    ) -> Result<Model> {
        if self.lookup && self.draft.is_some() {
            return Err(invalid("both prompt lookup and a draft model are asked for; choose one"));
        }
        let mut options = pewter_engine::LoadOptions {
            runtime: self.runtime()?,
            quantize: self.quantized_type(),
            kv_cache: Some(match self.kv_cache {
                KvCache::F16 => DType::F16,
                KvCache::Q8_0 => DType::Q8_0,
            }),
            context: positive("the context", self.context)?,
            mmproj: self.mmproj.clone(),
            ..Default::default()
        };
        let path = self.resolve(name.as_ref(), Parts::All, &mut watch)?;
        options.speculation = match &self.draft {
            Some(name) => Speculation::Draft(self.resolve(name, Parts::All, &mut watch)?),
            None if self.lookup => Speculation::Lookup,
            None => Speculation::Off,
        };
        let model = TextModel::load(&path, &options, &self.text);
        model.map(|model| Model(Arc::new(model))).map_err(from_engine)
    }

    /// Loads a Whisper model. It takes the options for the device, the tokenizer and downloads.
    pub fn load_transcriber(&self, name: impl AsRef<OsStr>) -> Result<Transcriber> {
        let options = pewter_engine::LoadOptions { runtime: self.runtime()?, ..Default::default() };
        let path = self.resolve(name.as_ref(), Parts::All, |_| ControlFlow::Continue(()))?;
        let model = speech::Transcriber::load(&path, &options, self.text.tokenizer.as_deref());
        model.map(|model| Transcriber(Arc::new(model))).map_err(from_engine)
    }

    /// Loads an image model: a diffusers folder, a Hugging Face id, or the transformer's own safetensors or GGUF
    /// file. It takes the options for the device, quantisation, the text encoder, the VAE, the tokenizer, the
    /// variant and downloads.
    ///
    /// ```no_run
    /// let options = pewter::LoadOptions::new().text_encoder("Qwen3-4B-Q8_0.gguf").vae("vae.safetensors");
    /// let model = options.load_image_model("flux-2-klein-4b-Q8_0.gguf")?;
    /// # Ok::<(), pewter::Error>(())
    /// ```
    pub fn load_image_model(&self, name: impl AsRef<OsStr>) -> Result<ImageModel> {
        self.load_image_model_with(name, |_| ControlFlow::Continue(()))
    }

    /// As [`LoadOptions::load_image_model`], and calls `watch` as [`LoadOptions::load_with`] does.
    pub fn load_image_model_with(
        &self,
        name: impl AsRef<OsStr>,
        mut watch: impl FnMut(DownloadProgress<'_>) -> ControlFlow<()>,
    ) -> Result<ImageModel> {
        let (name, runtime, quantize) = (name.as_ref(), self.runtime()?, self.quantized_type());
        let options = pewter_engine::LoadOptions { runtime, quantize, ..Default::default() };
        let path = self.resolve(name, Parts::All, &mut watch)?;
        let mut part = |name: &Option<OsString>, parts| {
            name.as_ref().map(|name| self.resolve(name, parts, &mut watch)).transpose()
        };
        let parts = image::Parts {
            text_encoder: part(&self.text_encoder, Parts::TextEncoder)?,
            vae: part(&self.vae, Parts::Vae)?,
            tokenizer: self.text.tokenizer.clone(),
            variant: self.variant.map(|variant| match variant {
                Variant::Base => image::Variant::Base,
                Variant::Distilled => image::Variant::Distilled,
            }),
        };
        let model = image::ImageModel::load(&path, &options, &parts).map_err(from_engine)?;
        // Pictures get passed on, and should not tell what folders their maker has.
        let name = path.file_name().filter(|_| path == Path::new(name)).unwrap_or(name);
        Ok(ImageModel { model: Arc::new(model), name: name.to_string_lossy().into() })
    }

    /// Loads an upscaler from a safetensors or `.pth` file. It takes the options for the device.
    pub fn load_upscaler(&self, path: impl AsRef<Path>) -> Result<Upscaler> {
        let options = pewter_engine::LoadOptions { runtime: self.runtime()?, ..Default::default() };
        let model = image::Upscaler::load(path.as_ref(), &options).map_err(from_engine)?;
        Ok(Upscaler { model: Arc::new(model), tile: None })
    }

    fn resolve(
        &self,
        name: &OsStr,
        parts: Parts,
        mut watch: impl FnMut(DownloadProgress<'_>) -> ControlFlow<()>,
    ) -> Result<PathBuf> {
        let mut report = |store::Progress { file, done, total, .. }: store::Progress| {
            watch(DownloadProgress { file, done, total })
        };
        store::resolve_with(name, parts, self.download.unwrap_or(true), &mut report).map_err(from_engine)
    }

    fn quantized_type(&self) -> Option<DType> {
        self.quantize.map(|quantization| match quantization {
            Quantization::Q8_0 => DType::Q8_0,
            Quantization::Q4_0 => DType::Q4_0,
        })
    }

    fn runtime(&self) -> Result<pewter_runtime::Options> {
        Ok(pewter_runtime::Options {
            device: self.device.as_deref().unwrap_or("auto").parse().map_err(invalid)?,
            threads: positive("the number of threads", self.threads)?,
            gpu_memory: self.gpu_memory.map(Bytes),
            memory: self.memory.map(Bytes),
            shader_library: self.shader_library.clone(),
            ..Default::default()
        })
    }
}

fn positive(what: &str, value: Option<usize>) -> Result<Option<NonZeroUsize>> {
    let zero = || invalid(format!("{what} is 0; make it at least 1"));
    value.map(|value| NonZeroUsize::new(value).ok_or_else(zero)).transpose()
}
