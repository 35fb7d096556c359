//! Options that several commands share.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Arg, Args};
use pewter_engine::image::{self, Variant};
use pewter_engine::store::{self, Parts};
use pewter_engine::{Bytes, DType, LoadOptions, ModelKind, Speculation, TextOptions};
use pewter_runtime::{DeviceChoice, Options, Profile};

use super::failure::{Failure, Result};
use super::progress;

/// Takes the name of one of the `choices`, and gives its value.
pub fn one_of<T: Copy + Send + Sync>(choices: &'static [(&str, T)]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(choices.iter().map(|(name, _)| name))
        .map(|given| chosen(choices, &given).expect("no other name passes"))
}

pub fn chosen<T: Copy>(choices: &[(&str, T)], given: &str) -> Option<T> {
    choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(given)).map(|&(_, value)| value)
}

#[derive(Args)]
pub struct ModelOption {
    /// A folder, a GGUF file, org/name, org/name:Q8_0 or ollama:name
    #[arg(short, long, value_name = "M", env = "PEWTER_MODEL", hide_env = true)]
    pub model: OsString,
}

impl ModelOption {
    /// A model that is meant for another kind is not downloaded.
    pub fn fetch(&self, kind: ModelKind) -> Result<PathBuf> {
        fetch_for(&self.model, kind)
    }
}

/// A hub id, or else the name of the file or folder.
pub fn public_name(model: &OsStr) -> String {
    file_name(Path::new(model)).unwrap_or_else(|| model.display().to_string())
}

/// The model's folder or file, after any download.
pub fn fetch(name: &OsStr, parts: Parts) -> Result<PathBuf> {
    Ok(store::resolve_with(name, parts, true, &mut progress::download(name))?)
}

pub fn fetch_for(name: &OsStr, kind: ModelKind) -> Result<PathBuf> {
    Ok(store::resolve_for(name, kind, &mut progress::download(name))?)
}

/// A name that says nothing of where a model is kept. `None` if there is no such file or folder.
pub fn file_name(path: &Path) -> Option<String> {
    let place = path.canonicalize().ok()?;
    Some(path.file_name().or(place.file_name())?.display().to_string())
}

/// Refuses what follows a prompt, with better advice than clap's "unexpected argument".
#[derive(Args)]
pub struct StrayWords {
    #[arg(hide = true, value_name = "PROMPT", value_parser = stray_word)]
    stray: Vec<String>,
}

fn stray_word(_: &str) -> std::result::Result<String, &'static str> {
    Err("a prompt is one argument; put it in quotes, and the model after -m")
}

/// A help without clap's headings, for a command that would not fit a screen with them. The `rare` options are to be
/// hidden, and share its last line.
pub fn short_help(rare: &[&str]) -> String {
    let others = rare.first().map(|_| format!("\nAs in `pewter chat -h`: --{}", rare.join(", --")));
    format!(
        "{{about}}\n{{usage-heading}} {{usage}}\n{{positionals}}\n{{options}}{}",
        others.unwrap_or_default()
    )
}

pub fn hide(rare: &[&str]) -> impl Fn(Arg) -> Arg {
    |option| {
        if option.get_long().is_some_and(|long| rare.contains(&long)) { option.hide(true) } else { option }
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
pub struct DeviceLimits {
    /// Act as firepro-d500, radeon-5500m, intel-uhd630 or apple-m1
    #[arg(long, value_name = "P")]
    gpu_profile: Option<Profile>,
    /// The most memory to take on each GPU, such as 512MiB
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<Bytes>,
    /// The most host memory for weights and caches [default: by RAM]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
}

impl DeviceLimits {
    pub fn options(&self) -> Options {
        let &Self { gpu_profile: profile, gpu_memory, memory } = self;
        Options { profile, gpu_memory, memory, ..Options::default() }
    }
}

#[derive(Args)]
pub struct DeviceOptions {
    /// auto, cpu, gpu, gpu:N, part of a name, or a list
    #[arg(long, value_name = "D", default_value = "auto")]
    device: DeviceChoice,
    /// CPU threads [default: one for each performance core]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    #[command(flatten)]
    limits: DeviceLimits,
    /// Precompiled kernels; their source is the fallback
    #[arg(long, value_name = "F")]
    shader_library: Option<PathBuf>,
}

impl DeviceOptions {
    pub fn load_options(&self) -> LoadOptions {
        let (device, shader_library) = (self.device.clone(), self.shader_library.clone());
        let runtime = Options { device, threads: self.threads, shader_library, ..self.limits.options() };
        LoadOptions { runtime, ..LoadOptions::default() }
    }
}

#[derive(Args)]
pub struct CacheOption {
    /// Keep keys and values as f16 (the default) or q8_0
    #[arg(long, value_name = "T", ignore_case = true, hide_possible_values = true)]
    #[arg(value_parser = one_of(&[("f16", DType::F16), ("q8_0", DType::Q8_0)]))]
    pub kv_cache: Option<DType>,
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
    #[arg(value_parser = one_of(&[("q8_0", DType::Q8_0), ("q4_0", DType::Q4_0)]))]
    pub quantize: Option<DType>,
}

impl RunOptions {
    pub fn load_options(&self, context: Option<NonZeroUsize>) -> LoadOptions {
        let (quantize, kv_cache, mmproj) =
            (self.quantize.quantize, self.cache.kv_cache, self.towers.mmproj.clone());
        LoadOptions { quantize, kv_cache, context, mmproj, ..self.devices.load_options() }
    }
}

/// The options of a command in which a language model writes.
#[derive(Args)]
pub struct WriterOptions {
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    pub run: RunOptions,
    /// Write faster where the reply repeats earlier text
    #[arg(long)]
    lookup: bool,
    /// Write faster by checking this smaller model's guesses
    #[arg(long, value_name = "M", conflicts_with = "lookup")]
    pub draft: Option<OsString>,
    #[command(flatten)]
    pub text: TextFiles,
}

impl WriterOptions {
    /// A draft model is downloaded if it is not on disk.
    pub fn load_options(&self) -> Result<LoadOptions> {
        let speculation = match &self.draft {
            Some(name) => Speculation::Draft(fetch_for(name, ModelKind::Text)?),
            None if self.lookup => Speculation::Lookup,
            None => Speculation::Off,
        };
        Ok(LoadOptions { speculation, ..self.run.load_options(self.context.context) })
    }
}

#[derive(Args)]
pub struct TokenizerOption {
    /// A tokenizer.json to use in place of the model's
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
}

impl TokenizerOption {
    pub fn options(&self) -> TextOptions {
        TextOptions { tokenizer: self.tokenizer.clone(), chat_template: None }
    }
}

#[derive(Args)]
pub struct TextFiles {
    #[command(flatten)]
    tokenizer: TokenizerOption,
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
}

impl TextFiles {
    pub fn options(&self) -> TextOptions {
        TextOptions { chat_template: self.chat_template.clone(), ..self.tokenizer.options() }
    }
}

/// The networks of an image model that is kept in single files.
#[derive(Args)]
pub struct ImageNetworks {
    /// An image model's text encoder [default: beside it]
    #[arg(long, value_name = "M")]
    pub text_encoder: Option<OsString>,
    /// An image model's VAE [default: beside it]
    #[arg(long, value_name = "M")]
    pub vae: Option<OsString>,
    /// base or distilled, for an image model whose name does not tell
    #[arg(long, value_name = "V", ignore_case = true, hide_possible_values = true)]
    #[arg(value_parser = one_of(&[("base", Variant::Base), ("distilled", Variant::Distilled)]))]
    variant: Option<Variant>,
}

impl ImageNetworks {
    pub fn fetch(&self, tokenizer: Option<PathBuf>) -> Result<image::Parts> {
        let fetch = |name: &Option<OsString>, parts| name.as_ref().map(|name| fetch(name, parts)).transpose();
        let (text_encoder, vae) =
            (fetch(&self.text_encoder, Parts::TextEncoder)?, fetch(&self.vae, Parts::Vae)?);
        Ok(image::Parts { text_encoder, vae, tokenizer, variant: self.variant })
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
    pub fn given(&self) -> [(&'static str, bool); 4] {
        [
            ("--text-encoder", self.networks.text_encoder.is_some()),
            ("--vae", self.networks.vae.is_some()),
            ("--variant", self.networks.variant.is_some()),
            ("--tokenizer", self.tokenizer.is_some()),
        ]
    }

    pub fn fetch(&self) -> Result<image::Parts> {
        self.networks.fetch(self.tokenizer.clone())
    }
}
