//! What all towers share. A tower turns a picture or a recording into rows for a language model, and its files are
//! the model's own folder, an mmproj file, or Ollama's GGUF file. Each tower is one file in `vision/` or `audio/`.

use std::fmt::{self, Debug, Display};
use std::path::Path;
use std::sync::Arc;

use pewter_formats::gguf::{self, Gguf, Metadata};
use pewter_formats::{Checkpoint, Fields, JsonFile, Tensors, Weights, mmproj, settings, unused_tensors};
use pewter_graph::{Graph, Tensor};

use crate::nn::names::{NameTable, after_module, translated_in};
use crate::nn::{Recorder, Recording};
use crate::registry::architecture_of;
use crate::{Error, Result};

const PROCESSOR: &str = "processor_config.json";
const PREPROCESSOR: &str = "preprocessor_config.json";
/// No size or count of a real tower comes near this, and with it no product of a few can overflow.
const MAX_SIZE: usize = 1 << 16;

/// `name` is what errors call the file whose contents are `bytes`.
pub trait Tower: Send + Sync {
    /// The token that stands for an attachment in a prompt.
    fn placeholder(&self) -> &'static str;

    /// The token that then stands for each of its rows.
    fn row_token(&self) -> &'static str {
        self.placeholder()
    }

    /// What the model's own chat template writes for an attachment.
    fn marker(&self) -> &'static str {
        self.placeholder()
    }

    /// What the model's own processor makes of the placeholder. A picture is not decoded for this.
    fn layout(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Layout>;

    /// The [`Layout::size`] of the largest attachment that has about `rows`, or fewer if none can have so many.
    fn size_for(&self, rows: usize) -> [usize; 2];

    /// The root scope of its files.
    fn weights(&self) -> Weights<'_>;

    /// Records the network for an attachment of `size`, whose one argument is its [`Tower::content`]. Gives the rows
    /// of all the layout's spans in order, each [`crate::MediaInputs::width`] wide.
    fn record(&self, g: &mut Recorder, size: [usize; 2]) -> Result<Vec<Tensor>>;

    /// The attachment as the network takes it: patches of pixels, or a spectrum.
    fn content(&self, name: &str, bytes: &[u8]) -> pewter_media::Result<Vec<f32>>;

    /// The network, in which about `chunk_patches` pass through a layer at a time.
    fn recording(&self, size: [usize; 2], chunk_patches: usize) -> Result<Recording> {
        Recorder::record(&self.weights(), chunk_patches, |g| self.record(g, size))
    }

    /// The same with only two of the layers. As the others are alike, it needs about as much working memory as the
    /// whole network, and is far quicker to plan.
    fn abridged(&self, size: [usize; 2], chunk_patches: usize) -> Result<Graph> {
        let recording = Recorder::record(&self.weights(), chunk_patches, |g| {
            g.is_abridged = true;
            self.record(g, size)
        });
        Ok(recording?.graph)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    pub spans: Vec<Span>,
    /// All that the network's graph depends on, in the tower's own terms, such as a grid of patches.
    pub size: [usize; 2],
}

/// A part of what takes the place of an attachment's placeholder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Span {
    /// Such as a token that begins or ends it. The spelling of a control token is that token.
    Text(String),
    /// A run of placeholders, whose embeddings are the tower's next rows.
    Rows {
        count: usize,
        /// Their rows and columns, for a model whose positions have a height and a width.
        grid: Option<[usize; 2]>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Modality {
    Vision,
    Audio,
}

impl Modality {
    /// Its word in the keys of settings, and what its tensors' names start with in a GGUF file.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Vision => ("vision", "v"),
            Self::Audio => ("audio", "a"),
        }
    }
}

/// How to know and read one tower. Its tensors are named as in the published model, without the leading `model.`.
#[derive(Debug)]
pub struct TowerKind {
    pub(crate) modality: Modality,
    /// Its `projector_type` in an mmproj file.
    pub(crate) projector: &'static str,
    /// The module that lists its layers. A tower without any names another of its own.
    pub(crate) layers: &'static str,
    /// From the published names to those of an mmproj file: within a layer, and for the other tensors.
    pub(crate) in_layer: NameTable,
    pub(crate) outside_layers: NameTable,
    pub(crate) ollama: Option<OllamaForm>,
    /// Reads its part of `config.json`, such as `vision_config`.
    pub(crate) from_json: fn(&TowerFiles, Fields) -> Result<Box<dyn Tower>>,
    pub(crate) from_mmproj: fn(&TowerFiles, &Metadata) -> Result<Box<dyn Tower>>,
}

/// How a tower that Ollama's converter has put into the model's own GGUF file differs from an mmproj file's.
#[derive(Debug)]
pub(crate) struct OllamaForm {
    /// From Ollama's names to those of an mmproj file.
    pub in_layer: NameTable,
    pub outside_layers: NameTable,
    /// The settings that the converter leaves out, by their keys after `clip.`.
    pub implied: fn(&Tensors) -> Vec<(&'static str, gguf::Value)>,
}

/// The files that hold a language model's towers.
pub struct TowerSource {
    checkpoint: Arc<Checkpoint>,
    kinds: &'static [&'static TowerKind],
    text_width: usize,
    deepstack_layers: usize,
}

impl TowerSource {
    fn new(checkpoint: Arc<Checkpoint>, model: &Checkpoint, text_width: usize) -> Result<Self> {
        let deepstack_layers = crate::LanguageModel::read(model).map_or(0, |model| model.deepstack_layers());
        Ok(Self { checkpoint, kinds: architecture_of(model)?.towers, text_width, deepstack_layers })
    }

    /// The model's own files, its Ollama projector, or its mmproj file nearby. `text_width` is the model's.
    pub fn find(model: &Arc<Checkpoint>, text_width: usize) -> Result<Option<Self>> {
        let own = Self::new(model.clone(), model, text_width)?;
        let Some(gguf) = model.gguf() else { return Ok(Some(own)) };
        let projectors = gguf.modelfile().map(|modelfile| &modelfile.projectors);
        let vision = own.kinds.iter().filter(|kind| kind.modality == Modality::Vision);
        let kinds = Vec::from_iter(vision.map(|kind| kind.projector));
        let found = match projectors.and_then(|all| all.first()) {
            Some(projector) => Some(projector.clone()),
            _ if own.is_ollamas()? => return Ok(Some(own)),
            None if projectors.is_none() && !kinds.is_empty() => {
                mmproj::find(model.path(), gguf, &kinds, text_width)?
            }
            _ => None,
        };
        found.map(|path| Self::in_mmproj(&path, model, text_width)).transpose()
    }

    /// The mmproj file at `path`, which must be for a language model of `text_width`.
    pub fn in_mmproj(path: &Path, model: &Checkpoint, text_width: usize) -> Result<Self> {
        let source = Self::new(Checkpoint::open(path)?.into(), model, text_width)?;
        let width = match source.checkpoint.gguf().map(Gguf::metadata) {
            Some(metadata) if source.is_ollamas()? => {
                Some(metadata.require(&format!("{}.embedding_length", source.checkpoint.architecture()?))?)
            }
            Some(metadata) => mmproj::projected_width(metadata)?,
            None => None,
        };
        let name = path.display();
        match width {
            Some(width) if width == text_width => Ok(source),
            Some(width) => Err(Error::Invalid(format!(
                "{name} is for a model of width {width}, and this one has {text_width}; use the mmproj file that \
                 came with the model"
            ))),
            None => Err(Error::Invalid(format!(
                "{name} is not an mmproj file; name the GGUF file that holds the model's towers"
            ))),
        }
    }

    /// Reads a tower's settings. `None` if the files have no tower for `modality`.
    pub fn open(&self, modality: Modality) -> Result<Option<Box<dyn Tower>>> {
        let ((word, letter), tensors) = (modality.names(), self.checkpoint.tensors());
        let mut kinds = self.kinds.iter().copied().filter(|kind| kind.modality == modality);
        let files = |kind, checkpoint| TowerFiles {
            checkpoint,
            kind,
            text_width: self.text_width,
            deepstack_layers: self.deepstack_layers,
        };
        let Some(gguf) = self.checkpoint.gguf() else {
            // A converter for text alone drops a tower's tensors and keeps its config.
            let is_there = |kind: &&TowerKind| {
                let root = kind.layers.split_inclusive('.').next().unwrap_or_default();
                tensors.has_prefix(root) || tensors.has_prefix(&format!("model.{root}"))
            };
            return kinds.find(is_there).map(|kind| files(kind, self.checkpoint.clone()).open()).transpose();
        };
        if self.is_ollamas()? {
            let found = kinds.find_map(|kind| Some((kind, kind.ollama.as_ref()?)));
            let Some((kind, form)) = found.filter(|_| tensors.has_prefix(&format!("{letter}."))) else {
                return Ok(None);
            };
            let mmproj = Checkpoint::from_gguf(self.checkpoint.path(), form.as_mmproj(gguf, letter)?);
            return files(kind, mmproj.into()).open().map(Some);
        }
        let Some(projector) = mmproj::projector(gguf.metadata(), word)? else { return Ok(None) };
        match kinds.find(|kind| kind.projector == projector) {
            Some(kind) => files(kind, self.checkpoint.clone()).open().map(Some),
            None => Err(Error::Unsupported(format!(
                "the {word} tower in {} is of the kind {projector:?}, which is not supported for this model; use the \
                 mmproj file that came with it",
                gguf.metadata().file()
            ))),
        }
    }

    /// Whether it is a language model's GGUF file with towers in it.
    fn is_ollamas(&self) -> Result<bool> {
        let Some(gguf) = self.checkpoint.gguf() else { return Ok(false) };
        let has_towers = gguf.tensors.has_prefix("v.") || gguf.tensors.has_prefix("a.");
        let may_have_them = self.kinds.iter().any(|kind| kind.ollama.is_some());
        Ok(has_towers && may_have_them && mmproj::projected_width(gguf.metadata())?.is_none())
    }
}

impl OllamaForm {
    fn as_mmproj(&self, model: &Gguf, letter: &str) -> Result<Gguf> {
        let blocks = format!("{letter}.blk");
        let tensors = model.tensors.renamed_view(|name| {
            let is_own = [letter, "mm"].iter().any(|module| after_module(name, module).is_some());
            is_own.then(|| translated_in(self.outside_layers, &[(&blocks, &blocks, self.in_layer)], name))
        });
        let (metadata, architecture) = (model.metadata(), model.metadata().require("general.architecture")?);
        let stated = metadata.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix::<&str>(architecture)?.strip_prefix('.')?, value.clone()))
        });
        // The file's own keys come later, and so prevail.
        let keys = (self.implied)(&tensors).into_iter().chain(stated);
        let metadata =
            Metadata::new(metadata.file(), keys.map(|(key, value)| (format!("clip.{key}"), value)));
        Ok(Gguf::from_parts(metadata, tensors))
    }
}

/// One tower's files. Ollama's are presented as an mmproj file.
#[derive(Clone)]
pub(crate) struct TowerFiles {
    pub checkpoint: Arc<Checkpoint>,
    pub kind: &'static TowerKind,
    /// Those of the language model.
    pub text_width: usize,
    pub deepstack_layers: usize,
}

impl Debug for TowerFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.path().fmt(f)
    }
}

impl TowerFiles {
    fn open(&self) -> Result<Box<dyn Tower>> {
        if let Some(gguf) = self.checkpoint.gguf() {
            return (self.kind.from_mmproj)(self, gguf.metadata());
        }
        let (model, key) = (self.checkpoint.config()?, format!("{}_config", self.kind.modality.names().0));
        let own = model.object(&key)?.ok_or_else(|| model.wrong(&key, "the model's tower needs one"))?;
        (self.kind.from_json)(self, own)
    }

    pub fn is_mmproj(&self) -> bool {
        self.checkpoint.gguf().is_some()
    }

    pub fn path(&self) -> &Path {
        self.checkpoint.path()
    }

    /// A tensor's dimensions, by its name in the file. One that is missing has none.
    pub fn dims(&self, name: &str) -> &[usize] {
        self.checkpoint.tensors().entry(name).map_or(&[], |entry| &entry.dims)
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors().contains(name)
    }

    /// The root scope.
    pub fn weights(&self) -> Weights<'_> {
        let TowerKind { modality, layers, in_layer, outside_layers: outside, .. } = *self.kind;
        let (is_mmproj, tensors) = (self.is_mmproj(), self.checkpoint.tensors());
        let prefix = if tensors.has_prefix("model.") { "model." } else { "" };
        let blocks = format!("{}.blk", modality.names().1);
        let naming = move |name: &str| match is_mmproj {
            true => translated_in(outside, &[(layers, &blocks, in_layer)], &name.replace(".linear.", ".")),
            false => format!("{prefix}{name}"),
        };
        Weights::new(self.path().display().to_string(), tensors, naming, None)
    }

    /// The settings of a part of the processor, such as `image_processor`. For an mmproj file, which records few of
    /// them, they are looked for beside it.
    pub fn processor(&self, part: &str) -> Result<Option<JsonFile>> {
        let model = self.path();
        let path = if self.is_mmproj() { model.with_file_name(PROCESSOR) } else { model.join(PROCESSOR) };
        if let Some(file) = JsonFile::find(&path)?
            && let Some(value) = file.fields()?.value(part).cloned()
        {
            return Ok(Some(JsonFile { value, ..file }));
        }
        JsonFile::find(&path.with_file_name(PREPROCESSOR))
    }

    /// Refuses an mmproj file with a tensor of this tower that it would not read, if it has that many `layers`.
    pub fn refuse_unknown_tensors(&self, layers: usize) -> Result<()> {
        let TowerKind { modality, in_layer, outside_layers, .. } = *self.kind;
        let is_among =
            |table: NameTable, name: &str| table.iter().any(|(_, to)| after_module(name, to).is_some());
        let is_unknown = |name: &&str| match Vec::from_iter(name.splitn(4, '.'))[..] {
            [own, "blk", layer, rest] if own == modality.names().1 => {
                !(layer.parse().is_ok_and(|layer: usize| layer < layers) && is_among(in_layer, rest))
            }
            ["mm", "a", ..] => modality == Modality::Audio && !is_among(outside_layers, name),
            ["mm", ..] => modality == Modality::Vision && !is_among(outside_layers, name),
            // Ollama's converter may add a table of the bounds that each layer also has.
            ["v", "clamp_data"] if self.has("v.blk.0.attn_q.input_min") => false,
            [own, ..] => own == modality.names().1 && !is_among(outside_layers, name),
            [] => false,
        };
        let unknown = self.checkpoint.tensors().names().filter(is_unknown);
        unused_tensors(&self.path().display().to_string(), unknown)
    }

    /// Refuses a `config` that is not sound, or that has a size or a count that no real tower has.
    pub fn check(&self, config: &impl Debug, sizes: &[usize], is_sound: impl Fn() -> bool) -> Result<()> {
        if sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)) && is_sound() {
            return Ok(());
        }
        let cause =
            format!("its {} tower's settings make no sense ({config:?})", self.kind.modality.names().0);
        Err(Error::damaged(&self.path().display().to_string(), cause))
    }
}

/// `what` describes the tower, as in "with 80 mel bins".
pub(crate) fn unsupported(file: &str, what: impl Display) -> Error {
    settings::unsupported(file, format!("a tower {what}"), "whose towers are as published")
}
