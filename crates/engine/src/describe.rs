use std::path::Path;
use std::sync::Arc;

use pewter_formats::{Checkpoint, Summary};
use pewter_graph::{Error, Graph, MemoryPlan};
use pewter_models::{ModelKind, TextConfig, TextGraph, identify};
use pewter_runtime::{Fit, Options, Requirements, Runtime};
use pewter_text::Tokenizer;

use crate::text_model::with_towers;
use crate::{LoadOptions, MediaKind, Result, engine, speech};

/// What a model's files say, without loading it.
#[derive(Debug)]
pub struct Description {
    pub architecture: String,
    pub summary: Summary,
    /// What it needs to run, or why it cannot.
    pub needs: Result<Needs, String>,
}

/// Memory on the device that runs a model, for one sequence.
#[derive(Debug)]
pub struct Needs {
    pub sizes: TextConfig,
    /// The context that these figures are for.
    pub context: usize,
    pub weight_bytes: u64,
    /// Those of the experts that a token does not go through.
    pub idle_parameters: u64,
    /// Once the context is full.
    pub cache_bytes: u64,
    /// The activations of the largest step, before a back end fuses any away or adds scratch space.
    pub working_bytes: u64,
    pub takes_text: bool,
    pub media: Vec<MediaKind>,
    /// For the towers while they encode an attachment of a usual size.
    pub tower_bytes: u64,
    /// The exact figures on each GPU, and then on the CPU.
    pub fits: Vec<Fit>,
    /// Why loading it would be refused for want of memory.
    pub refusal: Option<String>,
    /// What the CPU would compute, if the GPUs are too small or it would have to page.
    pub cpu_share: Option<String>,
}

impl Needs {
    /// For a model that takes text alone. The last of its `graphs` is the one that has the `requirements`.
    fn of(
        graphs: &[&Graph],
        sizes: TextConfig,
        requirements: &Requirements,
        options: &Options,
    ) -> Result<Self> {
        let (scheduled, capacity) = (graphs[graphs.len() - 1], requirements.capacity(requirements.context));
        let total = |bytes: &dyn Fn(&Graph) -> usize| graphs.iter().map(|graph| bytes(graph) as u64).sum();
        let placed = Runtime::open(options)?.cpu_share(scheduled, requirements);
        Ok(Self {
            sizes,
            context: requirements.context,
            weight_bytes: total(&Graph::weight_bytes),
            idle_parameters: total(&Graph::idle_parameters),
            cache_bytes: total(&|graph| graph.state_bytes(capacity)),
            working_bytes: total(&|graph| MemoryPlan::for_graph(graph).buffer_bytes(capacity).sum()),
            takes_text: true,
            media: Vec::new(),
            tower_bytes: 0,
            fits: pewter_runtime::fits(scheduled, requirements, options)?,
            refusal: placed
                .as_ref()
                .err()
                .filter(|error| matches!(error, Error::OutOfMemory(_)))
                .map(Error::to_string),
            cpu_share: placed.ok().flatten(),
        })
    }

    pub fn total_bytes(&self) -> u64 {
        self.weight_bytes + self.cache_bytes + self.working_bytes + self.tower_bytes
    }
}

/// For a model of language or of speech.
pub fn describe(path: &Path, options: &LoadOptions) -> Result<Description> {
    let checkpoint = Arc::new(engine::open(path, options)?);
    let needs = match identify(path)? {
        ModelKind::Speech => speech_needs(&checkpoint, &options.runtime),
        _ => match build_checked(&checkpoint, options) {
            Ok(model) => Ok(text_needs(&checkpoint, &model, options)?),
            Err(error) => Err(error),
        },
    };
    let needs = needs.map_err(|error| error.to_string());
    Ok(Description { architecture: checkpoint.architecture()?, summary: checkpoint.summary(), needs })
}

/// Also fails for what loading would refuse besides the network.
fn build_checked(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<TextGraph> {
    let model = engine::build(checkpoint, options)?;
    checkpoint.generation_defaults()?;
    // A file without a vocabulary runs with a `tokenizer.json`.
    match checkpoint.gguf().map(|gguf| Tokenizer::check_gguf(gguf.metadata())) {
        Some(Err(error @ pewter_text::Error::Unsupported(_))) => Err(error.into()),
        _ => Ok(model),
    }
}

fn text_needs(checkpoint: &Arc<Checkpoint>, model: &TextGraph, options: &LoadOptions) -> Result<Needs> {
    let (towers, requirements) = with_towers(checkpoint, model, options)?;
    engine::warn_of_long_context(model, &requirements);
    let media = MediaKind::ALL.into_iter().filter(|&kind| towers.get(kind).is_ok()).collect();
    let needs = Needs::of(&[&model.graph], model.config, &requirements, &options.runtime)?;
    Ok(Needs { media, tower_bytes: requirements.leave_free, ..needs })
}

fn speech_needs(checkpoint: &Checkpoint, options: &Options) -> Result<Needs> {
    let model = speech::Recorded::new(checkpoint, None)?;
    let graphs = [&model.encoder.graph, &model.decoder.graph];
    let needs = Needs::of(&graphs, model.sizes(), &model.requirements(None)?, options)?;
    Ok(Needs { takes_text: false, media: vec![MediaKind::Sound], ..needs })
}
