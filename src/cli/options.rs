//! Options that several commands share.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use pewter_engine::image;
use pewter_engine::store::{self, Parts};
use pewter_engine::{Bytes, DType, LoadOptions, Speculation, TextOptions};
use pewter_runtime::{DeviceChoice, Options, Profile};

use super::failure::{Failure, Result};
use super::progress;

#[derive(Args)]
pub struct ModelOption {
    /// A folder, a GGUF file, org/name, org/name:Q8_0 or ollama:name
    #[arg(short, long, value_name = "M", env = "PEWTER_MODEL", hide_env = true)]
    model: OsString,
}

impl ModelOption {
    pub fn fetch(&self) -> Result<PathBuf> {
        self.fetch_parts(Parts::All)
    }

    pub fn fetch_parts(&self, parts: Parts) -> Result<PathBuf> {
        Ok(store::resolve(&self.model, parts, &mut progress::download(&self.model))?)
    }

    /// A hub id, or else the name of the file or folder, which says nothing of where it is kept.
    pub fn public_name(&self) -> String {
        let path = Path::new(&self.model);
        let Ok(place) = path.canonicalize() else { return self.model.display().to_string() };
        path.file_name().or(place.file_name()).unwrap_or_default().display().to_string()
    }
}

/// The model of a command that is about nothing else.
#[derive(Args)]
pub struct ModelArgument {
    /// The model, such as org/name or org/name:Q8_0
    #[arg(value_name = "M")]
    name: Option<OsString>,
    #[arg(short, long, hide = true, conflicts_with = "name")]
    model: Option<OsString>,
}

impl ModelArgument {
    pub fn named(self) -> Result<OsString> {
        let missing = || Failure::Usage("name a model; `pewter list` shows those on disk".into());
        self.name.or(self.model).ok_or_else(missing)
    }

    pub fn named_or_default(self) -> Result<OsString> {
        self.named().or_else(|missing| std::env::var_os("PEWTER_MODEL").ok_or(missing))
    }
}

#[derive(Args)]
pub struct ContextOption {
    /// Context length [default: the model's, up to 32768]
    #[arg(short, long, value_name = "N")]
    pub context: Option<NonZeroUsize>,
}

#[derive(Args)]
pub struct GpuLimits {
    /// Act as firepro-d500, radeon-5500m, intel-uhd630 or apple-m1
    #[arg(long, value_name = "P")]
    gpu_profile: Option<Profile>,
    /// The most memory to take on each GPU, such as 512MiB
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Bytes>,
}

impl GpuLimits {
    pub fn options(&self) -> Options {
        Options { profile: self.gpu_profile, gpu_memory: self.gpu_memory, ..Options::default() }
    }
}

#[derive(Args)]
pub struct DeviceOptions {
    /// auto, cpu, gpu, gpu:N, part of a name, or a list
    #[arg(long, value_name = "D", default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads [default: one for each core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    limits: GpuLimits,
    /// Precompiled kernels; their source is the fallback
    #[arg(long, value_name = "F")]
    shader_library: Option<PathBuf>,
}

impl DeviceOptions {
    pub fn options(&self) -> Options {
        let (device, shader_library) = (self.device.clone(), self.shader_library.clone());
        Options { device, threads: self.threads, shader_library, ..self.limits.options() }
    }
}

#[derive(Args)]
pub struct CacheOption {
    /// Keep keys and values as f16 (the default) or q8_0
    #[arg(long, value_name = "T", ignore_case = true, hide_possible_values = true)]
    kv_cache: Option<KvCache>,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvCache {
    F16,
    #[value(name = "q8_0")]
    Q8,
}

impl CacheOption {
    pub fn dtype(&self) -> Option<DType> {
        self.kv_cache.map(|cache| match cache {
            KvCache::F16 => DType::F16,
            KvCache::Q8 => DType::Q8_0,
        })
    }
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    devices: DeviceOptions,
    #[command(flatten)]
    quantize: QuantizeOption,
    #[command(flatten)]
    cache: CacheOption,
    #[command(flatten)]
    towers: TowerOption,
}

#[derive(Args)]
pub struct TowerOption {
    /// A GGUF model's towers for pictures and sound [default: beside it]
    #[arg(long, value_name = "F")]
    pub mmproj: Option<PathBuf>,
}

#[derive(Args)]
pub struct QuantizeOption {
    /// Quantise dense weights while loading: q8_0 or q4_0
    #[arg(long, value_name = "T", ignore_case = true, hide_possible_values = true)]
    quantize: Option<Quantize>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Quantize {
    #[value(name = "q8_0")]
    Q8,
    #[value(name = "q4_0")]
    Q4,
}

impl QuantizeOption {
    pub fn dtype(&self) -> Option<DType> {
        self.quantize.map(|quantize| match quantize {
            Quantize::Q8 => DType::Q8_0,
            Quantize::Q4 => DType::Q4_0,
        })
    }
}

impl RunOptions {
    pub fn load_options(&self, context: Option<NonZeroUsize>) -> LoadOptions {
        let (runtime, kv_cache) = (self.devices.options(), self.cache.dtype());
        LoadOptions {
            runtime,
            quantize: self.quantize.dtype(),
            kv_cache,
            context,
            mmproj: self.towers.mmproj.clone(),
            ..Default::default()
        }
    }
}

#[derive(Args)]
pub struct SpeculationOptions {
    /// Write faster where the reply repeats earlier text
    #[arg(long)]
    lookup: bool,
    /// Write faster by checking this smaller model's guesses
    #[arg(long, value_name = "M", conflicts_with = "lookup")]
    pub draft: Option<OsString>,
}

impl SpeculationOptions {
    pub fn fetch(&self) -> Result<Speculation> {
        Ok(match &self.draft {
            Some(name) => {
                Speculation::Draft(store::resolve(name, Parts::All, &mut progress::download(name))?)
            }
            None if self.lookup => Speculation::Lookup,
            None => Speculation::Off,
        })
    }
}

#[derive(Args)]
pub struct TextFiles {
    /// A tokenizer.json to use in place of the model's
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl TextFiles {
    pub fn options(&self) -> TextOptions {
        TextOptions { tokenizer: self.tokenizer.clone(), chat_template: self.chat_template.clone() }
    }
}

/// The networks of an image model that is kept in single files.
#[derive(Args)]
pub struct ImageNetworks {
    /// An image model's text encoder [default: beside it]
    #[arg(long, value_name = "M")]
    text_encoder: Option<OsString>,
    /// An image model's VAE [default: beside it]
    #[arg(long, value_name = "M")]
    vae: Option<OsString>,
}

impl ImageNetworks {
    pub fn fetch(&self, tokenizer: Option<PathBuf>) -> Result<image::Parts> {
        let fetch = |name: &Option<OsString>, parts| {
            name.as_ref().map(|name| store::resolve(name, parts, &mut progress::download(name))).transpose()
        };
        Ok(image::Parts {
            text_encoder: fetch(&self.text_encoder, Parts::TextEncoder)?,
            vae: fetch(&self.vae, Parts::Vae)?,
            tokenizer,
        })
    }
}

#[derive(Args)]
pub struct ImageFiles {
    #[command(flatten)]
    networks: ImageNetworks,
    /// An image model's tokenizer.json [default: beside it]
    #[arg(long, value_name = "F")]
    tokenizer: Option<PathBuf>,
}

impl ImageFiles {
    /// Each option, and whether it was given.
    pub fn given(&self) -> [(&'static str, bool); 3] {
        [
            ("--text-encoder", self.networks.text_encoder.is_some()),
            ("--vae", self.networks.vae.is_some()),
            ("--tokenizer", self.tokenizer.is_some()),
        ]
    }

    pub fn fetch(&self) -> Result<image::Parts> {
        self.networks.fetch(self.tokenizer.clone())
    }
}
