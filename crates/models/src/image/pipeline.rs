//! Assembles a generator from its parts. They come as a diffusers folder, or as single files whose settings are
//! inferred from their tensors.

use std::path::{Path, PathBuf};

use pewter_formats::component::{Component, weight_files};
use pewter_formats::{Checkpoint, Fields, JsonFile, Summary, Weights};
use pewter_graph::DType;
use serde_json::Value;

use super::identify::{DENOISER_PREFIX, INDEX, listed, only_model};
use super::{
    Content, Denoiser, FAMILIES, Family, GRAIN, Kind, Name, Recorder, Recording, Schedule, StepInputs, Vae,
    Variant, supported, text_encoder, vae, variant,
};
use crate::{Error, Result};

pub(super) const SCHEDULER: &str = "scheduler/scheduler_config.json";
const TOKENIZER: &str = "tokenizer.json";
/// Pipelines whose class is easily taken for a supported one, with their usual names.
const OTHER_PIPELINES: [(&str, &str); 2] = [("Flux2Pipeline", "Flux.2 dev"), ("FluxPipeline", "Flux.1")];

/// Parts to use instead of a folder's own, or of those beside a file. Each is a file, a folder with the part,
/// or a diffusers folder to take it from.
#[derive(Debug, Clone, Default)]
pub struct Parts {
    pub text_encoder: Option<PathBuf>,
    pub vae: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    /// Holds whatever the files and the name say, and is needed where they do not tell.
    pub variant: Option<Variant>,
}

/// A generator's files, mapped, with parts that fit one another.
#[derive(Debug)]
pub struct Pipeline {
    pub family: &'static Family,
    pub denoiser: Box<dyn Denoiser>,
    pub vae: Vae,
    pub schedule: Schedule,
    /// Whether it was trained to take a few steps without guidance.
    pub distilled: bool,
    /// Why it cannot be given reference pictures.
    pub refuses_references: Option<&'static str>,
    /// A Qwen3, whose output head may be absent.
    pub text_encoder: Checkpoint,
    /// A `tokenizer.json`, or a folder with one. `None` if the encoder's GGUF has the tokenizer.
    pub tokenizer: Option<PathBuf>,
    /// Whether that is a diffusers folder's own, whose chat template and padding hold for the model.
    pub has_own_tokenizer: bool,
    denoiser_files: Component,
    vae_files: Component,
    quantize: Option<DType>,
}

/// One of a pipeline's graphs, with all that its shapes depend on. Sizes are a picture's height and width.
#[derive(Debug, Clone, PartialEq)]
pub enum Task {
    /// From a prompt's first `rows` embeddings to the text of a step. It has no output if the two are the same.
    Text { rows: usize },
    /// From the latents, the time, each reference's latents and each text to the velocity for each text. Guidance
    /// has two texts, and in one graph their passes share the memory of activations.
    Step { size: [usize; 2], references: Vec<[usize; 2]>, texts: Vec<[usize; 2]> },
    /// From a picture to its latents.
    Encode([usize; 2]),
    /// From latents to their picture.
    Decode([usize; 2]),
}

impl Pipeline {
    /// Opens a diffusers folder, a denoiser's file, or a folder that holds one such file.
    pub fn open(path: &Path, parts: &Parts) -> Result<Self> {
        // A diffusers folder names its own parts.
        let own = Some(path).filter(|path| path.join(INDEX).exists());
        let index = own.map(read_index).transpose()?;
        let mut denoiser_files = only_model(path, Kind::Generator)?;
        let (family, denoiser) = read_denoiser(&mut denoiser_files)?;
        if index.is_some_and(|(stated, ..)| stated.name != family.name) {
            return Err(Error::Invalid(format!(
                "the transformer in {} is not of the pipeline that its {INDEX} names; download the model again",
                path.display()
            )));
        }

        let model = &denoiser_files.path;
        let text_encoder = TEXT_ENCODER.find(parts.text_encoder.as_deref().or(own), model, |files| {
            text_encoder::open(files, family, &*denoiser)
        })?;
        let (vae, vae_files) =
            VAE.find(parts.vae.as_deref().or(own), model, |files| vae::open(files, family, &*denoiser))?;
        let tokenizer = find_tokenizer(parts.tokenizer.as_deref(), own, model, &text_encoder)?;

        let name = Name::of(own.unwrap_or(model));
        let by_files =
            index.and_then(|(_, flag, schedule)| (family.variant_of_folder)(flag, &schedule, &name));
        let variant = parts.variant.or(by_files).or_else(|| name.published(family));
        let distilled =
            variant.ok_or_else(|| variant::unknown(own.unwrap_or(model), family))? == Variant::Distilled;
        Ok(Self {
            schedule: index.map_or(family.release(distilled).schedule, |(.., schedule)| schedule),
            refuses_references: (family.refuses_references)(&name),
            has_own_tokenizer: parts.tokenizer.is_none()
                && own.zip(tokenizer.as_ref()).is_some_and(|(own, found)| found.starts_with(own)),
            family,
            denoiser,
            vae,
            distilled,
            text_encoder,
            tokenizer,
            denoiser_files,
            vae_files,
            quantize: None,
        })
    }

    /// As [`Checkpoint::quantize_at_load`], for the text encoder and the denoiser.
    pub fn quantize_at_load(&mut self, dtype: DType) -> Result<()> {
        self.text_encoder.quantize_at_load(dtype)?;
        self.quantize = Some(dtype);
        Ok(())
    }

    /// By the names and in the layouts of diffusers, whichever the files have.
    pub fn denoiser_weights(&self) -> Weights<'_> {
        self.denoiser_files.weights(self.quantize)
    }

    /// By the names of diffusers, whichever the files have.
    pub fn vae_weights(&self) -> Weights<'_> {
        self.vae_files.weights(None)
    }

    /// Records a graph, in which no tensor that can be cut has more than `piece_len` values.
    pub fn record(&self, task: &Task, piece_len: usize) -> Result<Recording> {
        self.record_from(&[self.denoiser_weights(), self.vae_weights()], task, piece_len)
    }

    /// Refuses a tensor that is missing, misshapen or left over, by recording every graph at a small size.
    pub fn check_weights(&self) -> Result<()> {
        let weights = [self.denoiser_weights(), self.vae_weights()];
        let tasks = [Task::Text { rows: 1 }, self.least_step(), Task::Decode([GRAIN; 2])];
        for task in tasks.into_iter().chain(self.vae.has_encoder.then_some(Task::Encode([GRAIN; 2]))) {
            self.record_from(&weights, &task, usize::MAX)?;
        }
        weights.into_iter().try_for_each(Weights::finish)
    }

    /// The step that needs the least memory.
    pub fn least_step(&self) -> Task {
        Task::Step { size: [GRAIN; 2], references: Vec::new(), texts: vec![self.denoiser.text_dims(1)] }
    }

    fn record_from(&self, weights: &[Weights; 2], task: &Task, piece_len: usize) -> Result<Recording> {
        let Self { denoiser, vae, .. } = self;
        let weights =
            if matches!(task, Task::Encode(_) | Task::Decode(_)) { &weights[1] } else { &weights[0] };
        Recorder::record(weights, piece_len, |g| match *task {
            Task::Text { rows } => {
                let embeddings = g.argument(&[rows, denoiser.sizes().text_width]);
                Ok(Vec::from_iter(denoiser.record_text(g, embeddings)?))
            }
            Task::Step { size, ref references, ref texts } => {
                let (latents, time) =
                    (g.argument(&vae.latent_dims(size)), g.argument(&[1, denoiser.time(1.0).len()]));
                let references =
                    &Vec::from_iter(references.iter().map(|&size| g.argument(&vae.latent_dims(size))));
                let pass = |dims: &[usize; 2]| {
                    let text = g.argument(dims);
                    denoiser.record_step(g, &StepInputs { latents, references, time, text })
                };
                texts.iter().map(pass).collect()
            }
            Task::Encode(size) => Ok(vec![vae.record_encoder(g, size)?]),
            Task::Decode(size) => Ok(vec![vae.record_decoder(g, size)?]),
        })
    }

    /// What the files of all three parts hold, before any quantising at load.
    pub fn summary(&self) -> Summary {
        self.summaries().into_iter().fold(Summary::default(), Summary::joined)
    }

    /// The same for the denoiser, the text encoder and the VAE.
    pub fn summaries(&self) -> [Summary; 3] {
        [self.denoiser_files.summary.clone(), self.text_encoder.summary(), self.vae_files.summary.clone()]
    }
}

/// Reads a denoiser's settings, and gives its tensors the names and the layouts of diffusers.
pub(super) fn read_denoiser(files: &mut Component) -> Result<(&'static Family, Box<dyn Denoiser>)> {
    let (file, content) = (files.name(), Content::of(&files.tensors));
    let Content::Denoiser(index) = content else { return Err(content.refusal(&file, Kind::Generator)) };
    let family = FAMILIES[index];
    let stated = files.config.as_ref().map(|file| family.read_json(file.fields()?)).transpose()?;
    files.restore()?;
    // ComfyUI's "all in one" checkpoints.
    let has = |prefix: &str| files.tensors.has_prefix(prefix);
    if has(DENOISER_PREFIX) && ["vae.", "first_stage_model.", "text_encoders."].into_iter().any(has) {
        return Err(Error::Unsupported(format!(
            "{file} bundles a transformer with a text encoder or VAE, which is not supported; use a version \
             of the model with a file for each"
        )));
    }
    files.tensors.rename(&file, |name| {
        let name = name.strip_prefix(DENOISER_PREFIX).unwrap_or(name);
        // The makers' files call a norm's weight its scale.
        let weight = name.strip_suffix(".scale").map(|norm| format!("{norm}.weight"));
        (family.in_diffusers)(weight.as_deref().unwrap_or(name))
    })?;
    let denoiser = stated.map_or_else(|| (family.from_shapes)(files), Ok)?;
    (family.rearrange)(files).map(|()| (family, denoiser))
}

impl Family {
    pub(super) fn read_json(&self, config: Fields) -> Result<Box<dyn Denoiser>> {
        config.expect("_class_name", self.class)?;
        config.expect("quantization_config", Value::Null)?;
        (self.from_json)(config)
    }
}

/// What a diffusers folder says of its pipeline: the family, `is_distilled` and the schedule.
fn read_index(folder: &Path) -> Result<(&'static Family, Option<bool>, Schedule)> {
    let index = JsonFile::read(&folder.join(INDEX))?;
    let family = family_of_index(index.fields()?)?;
    let schedule = Schedule::from_json(JsonFile::read(&folder.join(SCHEDULER))?.fields()?)?;
    Ok((family, index.fields()?.get("is_distilled")?, schedule))
}

/// The family of the pipeline that an index names, or why it cannot run.
pub(super) fn family_of_index(index: Fields) -> Result<&'static Family> {
    let (file, class): (_, &str) = (index.file(), index.require("_class_name")?);
    let family = FAMILIES.into_iter().find(|family| family.pipelines.contains(&class)).ok_or_else(|| {
        let title = OTHER_PIPELINES.iter().find(|(other, _)| *other == class);
        let title = title.map_or(String::new(), |(_, title)| format!(" ({title})"));
        Error::Unsupported(format!(
            "{file} names the pipeline {class:?}{title}, which is not supported; use {}",
            supported()
        ))
    })?;
    // diffusers builds each part from the class that is named here, whatever the part's own config says.
    index.expect("scheduler", ["diffusers", "FlowMatchEulerDiscreteScheduler"])?;
    index.expect("transformer", ["diffusers", family.class])?;
    Ok(family)
}

/// A part that a denoiser needs.
struct Part {
    content: Content,
    title: &'static str,
    flag: &'static str,
    /// Its folder in diffusers' layout, and any others in ComfyUI's.
    folders: &'static [&'static str],
}

const TEXT_ENCODER: Part = Part {
    content: Content::Decoder,
    title: "text encoder",
    flag: "--text-encoder",
    folders: &["text_encoder", "text_encoders", "clip"],
};

const VAE: Part = Part { content: Content::Vae, title: "VAE", flag: "--vae", folders: &["vae"] };

impl Part {
    /// The part that is `named`, or else the only one near `model` that `open` accepts.
    fn find<T>(
        &self,
        named: Option<&Path>,
        model: &Path,
        open: impl Fn(Component) -> Result<T>,
    ) -> Result<T> {
        let Self { title, flag, .. } = self;
        let (rings, whereabouts) = match named {
            None => (self.near(model)?, format!("beside {}", model.display())),
            Some(named) => {
                let path =
                    if named.join(INDEX).exists() { named.join(self.folders[0]) } else { named.into() };
                if path == named && !path.is_dir() || Component::is_folder(&path) {
                    let files = Component::open(&path)?;
                    if Content::of(&files.tensors) != self.content {
                        let path = path.display();
                        return Err(Error::Invalid(format!("{path} holds no {title}; name one with {flag}")));
                    }
                    return open(files);
                }
                (vec![candidates(&path)?], format!("in {}", path.display()))
            }
        };
        let mut passed_over = String::new();
        for ring in rings {
            let mut fitting = Vec::new();
            for path in ring {
                let opened = Component::open(&path).and_then(|files| {
                    (Content::of(&files.tensors) == self.content).then(|| open(files)).transpose()
                });
                match opened {
                    Ok(part) => fitting.extend(part.map(|part| (path, part))),
                    Err(error) => passed_over += &format!("\n  passed over: {error}"),
                }
            }
            if fitting.len() > 1 {
                return Err(Error::Invalid(format!(
                    "several {title}s {whereabouts} fit the model ({}); choose one with {flag}",
                    listed(fitting.iter().map(|(path, _)| path))
                )));
            }
            if let Some((_, part)) = fitting.pop() {
                return Ok(part);
            }
        }
        Err(Error::Invalid(format!(
            "there is no {title} {whereabouts} that fits the model; name one with {flag}{passed_over}"
        )))
    }

    /// The files in the model's folder, those in the part's folders below it, and those in the ones next to it.
    fn near(&self, model: &Path) -> Result<Vec<Vec<PathBuf>>> {
        let places = places_around(model)?;
        let mut rings = Vec::from_iter(places.first().map(|folder| weight_files(folder)).transpose()?);
        for place in places {
            let folders = self.folders.iter().map(|folder| candidates(&place.join(folder)));
            rings.push(folders.collect::<Result<Vec<_>>>()?.concat());
        }
        Ok(rings)
    }
}

/// `own` is the model's diffusers folder. `None` if the tokenizer is the one in the encoder's GGUF.
fn find_tokenizer(
    named: Option<&Path>,
    own: Option<&Path>,
    model: &Path,
    encoder: &Checkpoint,
) -> Result<Option<PathBuf>> {
    let within = |folder: &Path| {
        [folder.to_owned(), folder.join("tokenizer")].into_iter().find(|place| place.join(TOKENIZER).exists())
    };
    let missing = |whereabouts: String| {
        Error::Invalid(format!("there is no {TOKENIZER} {whereabouts}; name Qwen3's with --tokenizer"))
    };
    if let Some(named) = named {
        if !named.metadata().map_err(Error::io(named))?.is_dir() {
            return Ok(Some(named.to_owned()));
        }
        return within(named).map(Some).ok_or_else(|| missing(format!("in {}", named.display())));
    }
    if let Some(folder) = own.and_then(within) {
        return Ok(Some(folder));
    }
    // A tokenizer.json that merely lies nearby may be another model's.
    if encoder.gguf().is_some_and(|gguf| gguf.metadata().value("tokenizer.ggml.tokens").is_some()) {
        return Ok(None);
    }
    let mut places = vec![encoder.path().to_owned()];
    for path in [encoder.path(), model] {
        places.extend(places_around(path)?.into_iter().take(1));
    }
    let found = places.iter().find_map(|place| within(place));
    found.map(Some).ok_or_else(|| missing(format!("beside {} or its text encoder", model.display())))
}

/// The folder that holds `path`, and the one above. Links are not followed, as those of a hub cache lead away.
fn places_around(path: &Path) -> Result<Vec<PathBuf>> {
    let path = std::path::absolute(path).map_err(Error::io(path))?;
    Ok(path.ancestors().skip(1).take(2).map(Path::to_owned).collect())
}

/// The folder itself if it is one part, or else its files. It need not exist.
fn candidates(folder: &Path) -> Result<Vec<PathBuf>> {
    match folder.is_dir() {
        true if Component::is_folder(folder) => Ok(vec![folder.to_owned()]),
        true => weight_files(folder),
        false => Ok(Vec::new()),
    }
}
