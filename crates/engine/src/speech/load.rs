//! Tells speech models from language models, and puts one on a device.

use std::fs::File;
use std::io::Read;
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
    refuse_ggml(path)?;
    Ok(path.is_dir() && recognizes(&Checkpoint::open(path)?))
}

/// Refuses a file of whisper.cpp, naming the same model in the form that runs.
fn refuse_ggml(path: &Path) -> Result<()> {
    let mut head = [[0; 4]; 11];
    let read = path.is_file().then(|| File::open(path)?.read_exact(head.as_flattened_mut()));
    let [_, tokens, sound_rows, _, _, layers, _, _, _, text_layers, bins] = head.map(u32::from_le_bytes);
    if !matches!(read, Some(Ok(()))) || &head[0] != b"lmgg" || sound_rows != 1500 {
        return Ok(());
    }
    let size = match (layers, text_layers, bins) {
        (4, ..) => "tiny",
        (6, ..) => "base",
        (12, ..) => "small",
        (24, ..) => "medium",
        (_, ..32, _) => "large-v3-turbo",
        (.., 80) => "large-v2",
        _ => "large-v3",
    };
    let english = if tokens == 51_864 && layers < 32 { ".en" } else { "" };
    Err(pewter_formats::Error::Unsupported(format!(
        "{} is in whisper.cpp's own format, which is not supported; use `-m openai/whisper-{size}{english}`",
        path.display()
    ))
    .into())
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
        refuse_ggml(path)?;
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
        let vocabulary = Vocabulary::read(folder, tokenizer, fields, &config)?;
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
