//! Puts a speech model on a device.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Mutex;

use pewter_formats::{Checkpoint, Fields};
use pewter_graph::{Capacity, Graph, MemoryPlan};
use pewter_models::audio::whisper::{self, Config};
use pewter_models::registry::is_speech;
use pewter_runtime::{Gpu, Network, Options, Requirements, Runtime};
use pewter_text::Tokenizer;

use super::Transcriber;
use super::vocabulary::Vocabulary;
use crate::scheduler::Layout;
use crate::{Error, LoadOptions, MediaKind, Needs, Result, Sizes, engine};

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
struct Recorded {
    config: Config,
    vocabulary: Vocabulary,
    encoder: whisper::Encoder,
    decoder: whisper::Decoder,
}

impl Recorded {
    fn new(checkpoint: &Checkpoint, tokenizer: Option<&Path>) -> Result<Self> {
        let Some(json) = checkpoint.json().filter(|json| is_speech(json)) else {
            let fault = "is not a Whisper model in safetensors; use one such as openai/whisper-small, or give \
                         the recording to a language model that hears with `pewter generate --audio`";
            return Err(unsupported(checkpoint, fault));
        };
        let (folder, file) = (checkpoint.path(), checkpoint.path().join("config.json").display().to_string());
        let fields = Fields::new(&file, json)?;
        let config = Config::new(fields)?;
        let tokenizer = tokenizer.map_or_else(|| Tokenizer::from_folder(folder), Tokenizer::from_file)?;
        let vocabulary = Vocabulary::read(folder, tokenizer, fields, &config)?;
        let (encoder, decoder) = whisper::record(&config, checkpoint.weights_as_named())?;
        Ok(Self { config, vocabulary, encoder, decoder })
    }

    fn requirements(&self) -> Requirements {
        Requirements::new(self.config.context, self.config.context)
    }
}

/// Fails where loading would, but reads no matrices.
pub(crate) fn needs(checkpoint: &Checkpoint, options: &Options) -> Result<Needs> {
    let model = Recorded::new(checkpoint, None)?;
    let Config { width, encoder, decoder, vocabulary, context, .. } = model.config;
    let (graphs, capacity) =
        ([&model.encoder.graph, &model.decoder.graph], model.requirements().capacity(context));
    let total =
        |bytes: fn(&Graph, Capacity) -> usize| graphs.iter().map(|graph| bytes(graph, capacity) as u64).sum();
    let leave_free = Network::working_bytes(None, graphs[0])?;
    let requirements = Requirements { leave_free, ..model.requirements() };
    Ok(Needs {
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
        weight_bytes: total(|graph, _| graph.weight_bytes()),
        cache_bytes: total(Graph::state_bytes),
        working_bytes: total(|graph, capacity| MemoryPlan::for_graph(graph).buffer_bytes(capacity).sum()),
        takes_text: false,
        media: vec![MediaKind::Sound],
        tower_bytes: 0,
        fits: pewter_runtime::fits(graphs[1], &requirements, options)?,
        refusal: Runtime::open(options)?.refusal(graphs[1], &requirements),
    })
}

impl Transcriber {
    /// Loads a folder; [`crate::store::resolve`] finds one by name. `tokenizer` replaces its own.
    pub fn load(path: &Path, options: &LoadOptions, tokenizer: Option<&Path>) -> Result<Self> {
        refuse_ggml(path)?;
        let model = Recorded::new(&pewter_models::open(path)?, tokenizer)?;
        if options.quantize.is_some() {
            tracing::warn!("{} is a Whisper model, whose weights are not quantised", path.display());
        }
        let network = Network::open(&options.runtime)?;
        let leave_free = Network::working_bytes(network.gpu().map(Gpu::target), &model.encoder.graph)?;
        let whisper::Decoder { ref graph, source, logits } = model.decoder;
        // Only logits are ever read.
        let layout =
            Layout { logits, sampled: logits, hidden: logits, media_embeddings: None, source: Some(source) };
        let decoder =
            engine::start(graph, layout, &Requirements { leave_free, ..model.requirements() }, options)?;
        // So that its kernels are compiled and checked now, and not for the first recording.
        network.compile(&model.encoder.graph)?;
        let mut device = decoder.device;
        if !device.contains(network.name()) {
            device = format!("{} + {device}", network.name());
        }
        Ok(Self {
            config: model.config,
            encoder: model.encoder,
            network: Mutex::new(network),
            decoder: decoder.scheduler,
            vocabulary: model.vocabulary.into(),
            device,
        })
    }
}

fn unsupported(checkpoint: &Checkpoint, fault: &str) -> Error {
    pewter_formats::Error::Unsupported(format!("{} {fault}", checkpoint.path().display())).into()
}
