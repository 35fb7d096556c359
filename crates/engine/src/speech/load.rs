//! Puts a speech model on a device.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use pewter_formats::{Checkpoint, Fields};
use pewter_models::TextConfig;
use pewter_models::audio::whisper::{self, Config};
use pewter_models::registry::is_speech;
use pewter_runtime::{Gpu, Network, Requirements};
use pewter_text::Tokenizer;

use super::Transcriber;
use super::vocabulary::Vocabulary;
use crate::scheduler::Layout;
use crate::{Engine, LoadOptions, Result};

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

/// A model as its files describe it.
pub(crate) struct Recorded {
    config: Config,
    vocabulary: Vocabulary,
    pub encoder: whisper::Encoder,
    pub decoder: whisper::Decoder,
}

impl Recorded {
    /// Fails where loading would, but reads no matrices.
    pub fn new(checkpoint: &Checkpoint, tokenizer: Option<&Path>) -> Result<Self> {
        let (folder, file) = (checkpoint.path(), checkpoint.path().join("config.json").display().to_string());
        let Some(json) = checkpoint.json().filter(|json| is_speech(json)) else {
            let fault = "is not a Whisper model in safetensors; use one such as openai/whisper-small, or give \
                         the recording to a language model that hears with `pewter generate --audio`";
            return Err(pewter_formats::Error::Unsupported(format!("{} {fault}", folder.display())).into());
        };
        let fields = Fields::new(&file, json)?;
        let config = Config::new(fields)?;
        let tokenizer = tokenizer.map_or_else(|| Tokenizer::from_folder(folder), Tokenizer::from_file)?;
        let vocabulary = Vocabulary::read(folder, tokenizer, fields, &config)?;
        let (encoder, decoder) = whisper::record(&config, checkpoint.weights_as_named())?;
        Ok(Self { config, vocabulary, encoder, decoder })
    }

    /// The decoder's requirements, which leave room for the encoder on the `gpu`, or else on the CPU.
    pub fn requirements(&self, gpu: Option<&Gpu>) -> Result<Requirements> {
        let leave_free = Network::working_bytes(gpu.map(Gpu::target), &self.encoder.graph)?;
        Ok(Requirements { leave_free, ..Requirements::new(self.config.context, self.config.context) })
    }

    /// The decoder's sizes, but with the layers of both halves.
    pub fn sizes(&self) -> TextConfig {
        let Config { width, encoder, decoder, vocabulary, context, .. } = self.config;
        TextConfig {
            layers: encoder.layers + decoder.layers,
            width,
            ffn_width: decoder.ffn_width,
            heads: decoder.heads,
            kv_heads: decoder.heads,
            head_dim: width / decoder.heads,
            vocabulary,
            context,
            norm_eps: 1e-5,
            tied_embeddings: true,
        }
    }
}

impl Transcriber {
    /// Loads a folder; [`crate::store::resolve_with`] finds one by name. `tokenizer` replaces its own.
    pub fn load(path: &Path, options: &LoadOptions, tokenizer: Option<&Path>) -> Result<Self> {
        refuse_ggml(path)?;
        let model = Recorded::new(&pewter_models::open(path)?, tokenizer)?;
        if options.quantize.is_some() {
            tracing::warn!("{} is a Whisper model, whose weights are not quantised", path.display());
        }
        let network = Network::open(&options.runtime)?;

        // Tuning the decoder would lengthen a first run, and makes no later one faster.
        let mut options = options.clone();
        options.runtime.tuning_time = Some(options.runtime.asked_tuning_time()?.unwrap_or_default());
        let whisper::Decoder { ref graph, source, logits } = model.decoder;
        // Only logits are ever read.
        let layout =
            Layout { logits, sampled: logits, hidden: logits, media_embeddings: None, source: Some(source) };
        let decoder =
            Engine::start(graph, layout, model.sizes(), &model.requirements(network.gpu())?, &options)?;
        // So that its kernels are compiled and checked now, and not for the first recording.
        network.compile(&model.encoder.graph)?;
        let mut device = decoder.device().to_owned();
        if !device.contains(network.name()) {
            device = format!("{} + {device}", network.name());
        }
        let Recorded { config, encoder, vocabulary, .. } = model;
        Ok(Self { config, encoder, network: network.into(), decoder, vocabulary: vocabulary.into(), device })
    }
}
