//! Tells speech models from language models, and puts one on a device.

use std::path::Path;
use std::sync::Mutex;

use pewter_formats::{Checkpoint, Fields};
use pewter_models::eager::Loader;
use pewter_models::whisper::{ARCHITECTURE, Config, Whisper};
use pewter_runtime::{DeviceChoice, Options};
use pewter_text::Tokenizer;
use serde_json::Value;

use super::Transcriber;
use super::vocabulary::Vocabulary;
use crate::{Error, LoadOptions, MediaKind, Needs, Result, Sizes, tensor_device};

/// Whether the files at `path` are for a [`Transcriber`].
pub fn is_speech_model(path: &Path) -> Result<bool> {
    Ok(path.is_dir() && recognizes(&Checkpoint::open(path)?))
}

pub(crate) fn recognizes(checkpoint: &Checkpoint) -> bool {
    checkpoint.json().is_some_and(names_whisper)
}

fn names_whisper(config: &Value) -> bool {
    config["model_type"] == ARCHITECTURE
}

/// Whether a speech model with this config can run. `None` if it is of another kind of model.
pub(crate) fn check_config(file: &str, config: &Value) -> Option<pewter_formats::Result<()>> {
    names_whisper(config).then(|| Config::new(Fields::new(file, config)?).map(drop))
}

pub(crate) fn refuse_to_generate(checkpoint: &Checkpoint) -> Result<()> {
    if !recognizes(checkpoint) {
        return Ok(());
    }
    Err(unsupported(checkpoint, "is a Whisper model, which only writes down speech; use `pewter transcribe`"))
}

/// Fails where loading would, but reads no weights.
pub(crate) fn needs(checkpoint: &Checkpoint) -> Result<Needs> {
    let runtime = Options { device: DeviceChoice::Cpu, threads: 1.try_into().ok(), ..Options::default() };
    let transcriber = Transcriber::new(checkpoint, &runtime, None)?;
    Ok(needs_of(checkpoint, transcriber.network.config))
}

fn needs_of(checkpoint: &Checkpoint, config: Config) -> Needs {
    let Config { width, encoder, decoder, vocabulary, context, .. } = config;
    Needs {
        sizes: Sizes {
            layers: encoder.layers + decoder.layers,
            width,
            ffn_width: decoder.ffn_width,
            heads: decoder.heads,
            kv_heads: decoder.heads,
            head_dim: width / decoder.heads,
            vocabulary,
            context,
        },
        context,
        weight_bytes: checkpoint.summary().bytes_by_type.iter().map(|(_, bytes)| bytes).sum(),
        cache_bytes: config.cache_bytes() as u64,
        working_bytes: config.working_bytes() as u64,
        takes_text: false,
        media: vec![MediaKind::Sound],
        tower_bytes: 0,
        gpus: Vec::new(),
    }
}

impl Transcriber {
    /// Loads a folder; [`crate::store::resolve`] finds one by name. `tokenizer` replaces its own.
    pub fn load(path: &Path, options: &LoadOptions, tokenizer: Option<&Path>) -> Result<Self> {
        let transcriber = Self::new(&Checkpoint::open(path)?, &options.runtime, tokenizer)?;
        if options.quantize.is_some() {
            tracing::warn!("{} is a Whisper model, whose weights are not quantised", path.display());
        }
        Ok(transcriber)
    }

    fn new(checkpoint: &Checkpoint, options: &Options, tokenizer: Option<&Path>) -> Result<Self> {
        let Some(json) = checkpoint.json().filter(|json| names_whisper(json)) else {
            let fault = "is not a Whisper model in safetensors; use one such as openai/whisper-small, or give \
                         the recording to a language model that hears with `pewter generate --audio`";
            return Err(unsupported(checkpoint, fault));
        };
        let (folder, file) = (checkpoint.path(), checkpoint.path().join("config.json").display().to_string());
        let fields = Fields::new(&file, json)?;
        let config = Config::new(fields)?;
        let tokenizer = tokenizer.map_or_else(|| Tokenizer::from_folder(folder), Tokenizer::from_file)?;
        let vocabulary = Vocabulary::read(folder, tokenizer, fields, config.vocabulary)?;
        let device = tensor_device::open(options, needs_of(checkpoint, config).total_bytes())?;
        let root = Loader { device: &device, weights: checkpoint.weights_as_named() };
        let network = Whisper::load(config, &root)?;
        root.weights.finish()?;
        let device = tensor_device::label(&device);
        Ok(Self { network, vocabulary, device, turn: Mutex::default() })
    }
}

fn unsupported(checkpoint: &Checkpoint, fault: &str) -> Error {
    pewter_formats::Error::Unsupported(format!("{} {fault}", checkpoint.path().display())).into()
}
