//! What all language models share: an entry in the registry, and the graph around their layers.

use std::any::Any;
use std::fmt::Debug;

use pewter_formats::gguf::{Header, Metadata};
use pewter_formats::ollama::Modelfile;
use pewter_formats::{Checkpoint, Fields, MlxLayout, Naming, Pooling, Tensors, Weights, unused_tensors};
use pewter_graph::{Function, Graph, RopePairs, Rows, Shape, Tensor, Weight};
use serde_json::Value;

use crate::nn::names::{FolderNaming, GgufNaming, NameTable, folder_prefix, found_in};
use crate::nn::{Decoder, GgufConfig, JsonConfig, Recorder, TextConfig};
use crate::{Result, registry};

/// A family of language models. Each file of `text/` has one, as its `ARCHITECTURE`.
#[derive(Debug)]
pub struct Architecture {
    /// Its `model_type` in `config.json`, and then any aliases.
    pub model_types: &'static [&'static str],
    /// Its `general.architecture` in a GGUF.
    pub gguf_names: &'static [&'static str],
    pub rope_order: RopeOrder,
    pub from_json: fn(&JsonConfig) -> Result<Box<dyn Model>>,
    pub from_gguf: fn(&GgufConfig) -> Result<Box<dyn Model>>,
    /// Those that it can take rows from. If there are any, its decoder's settings are under `text_config`.
    pub towers: &'static [&'static crate::tower::TowerKind],
    pub exceptions: Exceptions,
}

/// Which elements of a head rotate together, in each format. No file says so, and the wrong order gives fluent
/// nonsense: llama.cpp's converter permutes the rows of q and k for some architectures only.
#[derive(Debug, Clone, Copy)]
pub struct RopeOrder {
    pub safetensors: RopePairs,
    pub gguf: RopePairs,
}

/// How an architecture's files differ from the usual ones.
#[derive(Debug)]
pub struct Exceptions {
    /// Names in the model and in a GGUF, outside the layers and within one. They prevail over the usual ones.
    pub gguf_globals: NameTable,
    pub gguf_in_layer: NameTable,
    /// The same within a layer of a folder.
    pub folder_in_layer: NameTable,
    /// What tells its GGUF from that of another architecture with the same name.
    pub gguf_mark: Option<fn(&Metadata) -> bool>,
    /// Whether a GGUF may have layers after the model's own, which predict further tokens.
    pub gguf_draft_layers: bool,
    /// Whether a GGUF may have the tensors of a [`crate::nn::Mamba`].
    pub has_mamba: bool,
    /// How the names of tensors start that are not its decoder's, after any `model.`.
    pub other_parts: &'static [&'static str],
    /// Whether a tensor in safetensors holds a norm's weight less one.
    pub is_less_one: fn(&str) -> bool,
    pub mlx_layout: Option<MlxLayout>,
    /// The `quant_method` of its published folders, and what makes the usual tensors of theirs, given the model's name.
    pub quant_method: Option<&'static str>,
    pub rearrange: fn(&str, &mut Tensors) -> Result<()>,
    pub pooling: fn(&Checkpoint) -> Result<Option<Pooling>>,
}

impl Exceptions {
    pub const NONE: Self = Self {
        gguf_globals: &[],
        gguf_in_layer: &[],
        folder_in_layer: &[],
        gguf_mark: None,
        gguf_draft_layers: false,
        has_mamba: false,
        other_parts: &[],
        is_less_one: |_| false,
        mlx_layout: None,
        quant_method: None,
        rearrange: |_, _| Ok(()),
        pooling: Checkpoint::pooling,
    };
}

impl Architecture {
    pub fn name(&self) -> &'static str {
        self.model_types[0]
    }
}

/// An architecture's settings, and the layers that they describe.
pub trait Model: Any + Debug + Send + Sync {
    /// The settings that it shares with Llama.
    fn decoder(&self) -> &Decoder;

    /// Refuses its other settings if they are damaged or cannot run. `file` is for errors.
    fn check(&self, _file: &str) -> Result<()> {
        Ok(())
    }

    /// Records the layers, from the tokens' embeddings to the output rows before the final norm.
    fn record(&self, g: &mut Recorder, x: Tensor) -> Result<Tensor>;

    /// Its default context, if a longer [`Recorder::context`] changes what it computes at every position.
    fn short_context(&self) -> Option<usize> {
        None
    }

    /// What the embeddings of text are multiplied by.
    fn embedding_scale(&self) -> f32 {
        1.0
    }

    /// See [`MediaInputs::stand_in`].
    fn media_stand_in(&self) -> Option<u32> {
        None
    }

    /// See [`MediaInputs::two_way`].
    fn sees_pictures_whole(&self) -> bool {
        false
    }

    /// After how many of its first layers it adds more of a tower's rows.
    fn deepstack_layers(&self) -> usize {
        0
    }

    /// Records what follows the output head.
    fn adjust_logits(&self, _g: &mut Recorder, logits: Tensor) -> Result<Tensor> {
        Ok(logits)
    }
}

/// A language model's settings. Having one means that they are all supported.
#[derive(Debug)]
pub struct LanguageModel {
    pub architecture: &'static Architecture,
    pub config: TextConfig,
    /// A model with towers may have another architecture's decoder.
    decoder: &'static Architecture,
    model: Box<dyn Model>,
}

impl LanguageModel {
    /// Reads a checkpoint's settings. An error says why the model cannot run.
    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        if let Some(gguf) = checkpoint.gguf() {
            gguf.modelfile().map_or(Ok(()), Modelfile::check)?;
            return Self::from_gguf(gguf.metadata(), &gguf.tensors);
        }
        // This names the right command for a model of another kind.
        registry::architecture_of(checkpoint)?;
        let mut model =
            Self::from_json(checkpoint.config()?.file(), checkpoint.json().unwrap_or(&Value::Null))?;
        // Such a model's config is that of the one it was tuned from, whose head may have been its own.
        model.config.tied_embeddings |= only_embeds(checkpoint);
        Ok(model)
    }

    /// The same from a `config.json` alone. `file` is for errors.
    pub fn from_json(file: &str, json: &Value) -> Result<Self> {
        let whole = Fields::new(file, json)?;
        let architecture = registry::by_json(whole)?;
        let inner = whole
            .object("text_config")?
            .filter(|_| !architecture.towers.is_empty() || whole.value("hidden_size").is_none());
        let named = inner.filter(|inner| inner.value("model_type").is_some());
        let decoder = named.map_or(Ok(architecture), registry::by_json)?;
        let json = JsonConfig::new(whole, inner, decoder)?;
        let model = (decoder.from_json)(&json)?;
        Self { architecture, config: model.decoder().config, decoder, model }.checked(file)
    }

    /// The same from the header of a GGUF, the first if it is split.
    pub fn from_gguf_header(header: &Header) -> Result<Self> {
        Self::from_gguf(&header.metadata, &Tensors::of_header(header.tensors.clone()))
    }

    fn from_gguf(metadata: &Metadata, tensors: &Tensors) -> Result<Self> {
        let architecture = registry::by_gguf(metadata)?;
        let gguf = GgufConfig::new(metadata, tensors, architecture.rope_order.gguf)?;
        let model = (architecture.from_gguf)(&gguf)?;
        let config = model.decoder().config;
        gguf.refuse_unread_keys(&config)?;
        let naming = GgufNaming { exceptions: &architecture.exceptions, layers: config.layers };
        let is_unused = |name: &&str| !naming.is_known(name) && !naming.is_redundant(name);
        unused_tensors(gguf.file(), tensors.names().filter(is_unused))?;
        Self { architecture, config, decoder: architecture, model }.checked(gguf.file())
    }

    fn checked(self, file: &str) -> Result<Self> {
        self.model.decoder().check_settings(file)?;
        self.model.check(file).map(|()| self)
    }

    /// The architecture's own settings, if they are of this type.
    pub fn settings<T: Model>(&self) -> Option<&T> {
        (&*self.model as &dyn Any).downcast_ref()
    }

    /// The decoder's root scope. Its names are those of transformers without the leading `model.`, whatever the
    /// format: `layers.0.self_attn.q_proj.weight`.
    pub fn weights<'a>(&self, checkpoint: &'a Checkpoint) -> Weights<'a> {
        let (exceptions, layers) = (&self.architecture.exceptions, self.config.layers);
        let drafts =
            checkpoint.json().and_then(|json| json["num_nextn_predict_layers"].as_u64()).unwrap_or(0);
        match checkpoint.gguf() {
            Some(_) => checkpoint.weights(GgufNaming { exceptions, layers }),
            None => checkpoint.weights(FolderNaming {
                prefix: folder_prefix(checkpoint.tensors()),
                in_layer: found_in(checkpoint.tensors(), self.decoder.exceptions.folder_in_layer),
                other_parts: exceptions.other_parts,
                is_less_one: self.decoder.exceptions.is_less_one,
                draft_layers: layers..layers.saturating_add(drafts as usize),
            }),
        }
    }

    pub(crate) fn deepstack_layers(&self) -> usize {
        self.model.deepstack_layers()
    }

    /// Whether its decoder was trained to take rows from towers. Those of a GGUF may be in another file.
    fn takes_media(&self, checkpoint: &Checkpoint) -> bool {
        let names_towers =
            |json: &Value| ["vision_config", "audio_config"].iter().any(|key| json[key].is_object());
        !self.architecture.towers.is_empty() && checkpoint.json().is_none_or(names_towers)
    }
}

/// The pooling that a model's files ask for, or why it cannot be done.
pub fn pooling(checkpoint: &Checkpoint) -> Result<Option<Pooling>> {
    match registry::architecture_of(checkpoint) {
        Ok(architecture) => (architecture.exceptions.pooling)(checkpoint),
        Err(_) => checkpoint.pooling(),
    }
}

/// Whether it is an embedding model without an output head, whose logits therefore mean nothing.
pub fn only_embeds(checkpoint: &Checkpoint) -> bool {
    !has_head(checkpoint) && !matches!(pooling(checkpoint), Ok(None))
}

pub(crate) fn has_head(checkpoint: &Checkpoint) -> bool {
    ["lm_head.weight", "language_model.lm_head.weight", "output.weight"]
        .iter()
        .any(|name| checkpoint.tensors().contains(name))
}

/// A language model, from a step's tokens to the next ones.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TextGraph {
    /// It has a layer for each of the model's, the embedding being part of the first, and a last one
    /// for the output head.
    pub graph: Graph,
    /// An output of `[outputs, vocabulary]`.
    pub logits: Tensor,
    /// An output with a [`pewter_graph::Sampled`] for each row of `logits`.
    pub sampled: Tensor,
    /// An output of `[outputs, width]`: the residual stream before the final norm.
    pub hidden: Tensor,
    /// Only a model that takes pictures or sound has these.
    pub media_embeddings: Option<MediaInputs>,
    pub config: TextConfig,
    /// The context that the model's files ask for.
    pub preferred_context: Option<usize>,
}

/// The inputs through which a tower's rows take the place of embeddings. The first layer gets
/// `rows + embeddings * factors`.
#[derive(Debug, Clone, Copy)]
pub struct MediaInputs {
    /// `[tokens, width]`. Past the model's own width, it has what [`Model::deepstack_layers`] add.
    pub rows: Tensor,
    pub width: usize,
    /// `[tokens, 1]`, and what it holds for a token of text.
    pub factors: Tensor,
    pub factor: f32,
    /// The token that a step must have in such a place, if it matters.
    pub stand_in: Option<u32>,
    /// Whether a picture's tokens see one another, as a run of [`pewter_graph::Segment::two_way`].
    pub two_way: bool,
}

/// Records the checkpoint's model. Matrices stay in their files unless they are quantised at load.
pub fn build(checkpoint: &Checkpoint) -> Result<TextGraph> {
    build_for(checkpoint, None)
}

/// The same for a context that was asked for.
pub fn build_for(checkpoint: &Checkpoint, context: Option<usize>) -> Result<TextGraph> {
    let read = LanguageModel::read(checkpoint)?;
    let (model, config, weights) = (&*read.model, read.config, read.weights(checkpoint));
    let (mut media_embeddings, preferred_context) =
        (None, checkpoint.preferred_context()?.or(model.short_context()));
    let recording = Recorder::record(&weights, usize::MAX, |g| {
        g.context = context.or(preferred_context);
        let (dims, factor) = ([config.vocabulary, config.width], model.embedding_scale());
        let table = g.weight_of("embed_tokens", &dims)?;
        let mut x = g.embed(table)?;
        if read.takes_media(checkpoint) {
            let (width, stand_in) = (config.width * (1 + model.deepstack_layers()), model.media_stand_in());
            let [rows, factors] = [width, 1].map(|columns| g.input(Shape::new(Rows::Tokens, &[columns])));
            media_embeddings = Some(MediaInputs {
                rows,
                width,
                factors,
                factor,
                stand_in,
                two_way: model.sees_pictures_whole(),
            });
            g.media_rows = Some(rows);
            let first = g.slice(rows, 1, 0..config.width)?;
            x = g.map(Function::AddProduct, &[first, x, factors])?;
        } else if factor != 1.0 {
            x = g.map(Function::Scale(factor), &[x])?;
        }
        let hidden = model.record(g, x)?;

        let normed = g.decoder_norm("norm", hidden, config.norm_eps)?;
        // A fine-tune may have trained its head apart while its config still says that it is tied.
        let tied = config.tied_embeddings && !weights.differs("lm_head.weight", "embed_tokens.weight")?;
        let head = if tied { table } else { g.weight_of("lm_head", &dims)? };
        let logits = g.linear(normed, head, None)?;
        let logits = model.adjust_logits(g, logits)?;
        Ok(vec![logits, g.sample(logits)?, hidden])
    });
    let graph = recording?.graph;
    weights.finish()?;
    let [logits, sampled, hidden] = [0, 1, 2].map(|index| graph.outputs()[index]);
    Ok(TextGraph { graph, logits, sampled, hidden, media_embeddings, config, preferred_context })
}

/// The weight and the epsilon of the norm that [`TextGraph::hidden`] has yet to go through.
pub fn final_norm(checkpoint: &Checkpoint) -> Result<(Weight, f32)> {
    let model = LanguageModel::read(checkpoint)?;
    Ok((model.weights(checkpoint).get("norm.weight", &[model.config.width])?, model.config.norm_eps))
}
