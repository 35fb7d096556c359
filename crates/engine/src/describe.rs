use std::path::Path;
use std::sync::Arc;

use pewter_formats::{Checkpoint, Summary};
use pewter_graph::{MemoryPlan, PAGE_TOKENS};
use pewter_models::{ModelKind, TextConfig, TextGraph, identify};
use pewter_runtime::{Fit, Requirements, Runtime};
use pewter_text::Tokenizer;

use crate::media::{self, Towers};
use crate::{LoadOptions, MediaKind, Result, engine, speech};

/// What a model's files say, without loading it.
#[derive(Debug)]
pub struct Description {
    pub architecture: String,
    pub summary: Summary,
    /// What it needs to run, or why it cannot.
    pub needs: std::result::Result<Needs, String>,
}

/// Memory on the device that runs a model, for one sequence.
#[derive(Debug)]
pub struct Needs {
    pub sizes: Sizes,
    /// The context that these figures are for.
    pub context: usize,
    pub weight_bytes: u64,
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
}

#[derive(Debug)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    /// The longest that the model was made for.
    pub context: usize,
}

impl From<&TextConfig> for Sizes {
    fn from(config: &TextConfig) -> Self {
        let &TextConfig { layers, width, ffn_width, heads, kv_heads, head_dim, vocabulary, context, .. } =
            config;
        Self { layers, width, ffn_width, heads, kv_heads, head_dim, vocabulary, context }
    }
}

impl Needs {
    pub fn total_bytes(&self) -> u64 {
        self.weight_bytes + self.cache_bytes + self.working_bytes + self.tower_bytes
    }
}

pub fn describe(path: &Path, options: &LoadOptions) -> Result<Description> {
    let checkpoint = Arc::new(engine::open(path, options)?);
    let needs = match identify(path)? {
        ModelKind::Speech => speech::needs(&checkpoint, &options.runtime),
        _ => match engine::build(&checkpoint, options.kv_cache)
            .and_then(|model| check(&checkpoint).map(|()| model))
        {
            Ok(model) => Ok(needs(&checkpoint, &model, options)?),
            Err(error) => Err(error),
        },
    };
    let needs = needs.map_err(|error| error.to_string());
    Ok(Description { architecture: checkpoint.architecture()?, summary: checkpoint.summary(), needs })
}

/// What loading would refuse besides the network.
fn check(checkpoint: &Checkpoint) -> Result<()> {
    checkpoint.generation_defaults()?;
    // A file without a vocabulary runs with a `tokenizer.json`.
    match checkpoint.gguf().map(|gguf| Tokenizer::check_gguf(gguf.metadata())) {
        Some(Err(error @ pewter_text::Error::Unsupported(_))) => Err(error.into()),
        _ => Ok(()),
    }
}

fn needs(checkpoint: &Arc<Checkpoint>, model: &TextGraph, options: &LoadOptions) -> Result<Needs> {
    let requirements = engine::requirements(model, options)?;
    engine::warn_of_long_context(model, &requirements);
    let cached_tokens = requirements.context.next_multiple_of(PAGE_TOKENS) as u64;
    let slot_bytes =
        model.graph.slotted().map_or(0, |slotted| slotted.bytes * requirements.capacity(0).slots);
    let plan = MemoryPlan::for_graph(&model.graph);
    let towers = Towers::find(checkpoint, options.mmproj.as_deref(), model.config.width)?;
    let tower_bytes = media::leave_free(&towers, requirements.context, &options.runtime)?;
    let (requirements, runtime) =
        (Requirements { leave_free: tower_bytes, ..requirements }, &options.runtime);
    Ok(Needs {
        media: MediaKind::ALL.into_iter().filter(|&kind| towers.get(kind).is_ok()).collect(),
        tower_bytes,
        context: requirements.context,
        weight_bytes: model.graph.weight_bytes() as u64,
        cache_bytes: model.graph.state_bytes_per_token() as u64 * cached_tokens + slot_bytes as u64,
        working_bytes: plan.buffer_bytes(requirements.capacity(requirements.context)).sum::<usize>() as u64,
        fits: pewter_runtime::fits(&model.graph, &requirements, runtime)?,
        refusal: Runtime::open(runtime)?.refusal(&model.graph, &requirements),
        sizes: (&model.config).into(),
        takes_text: true,
    })
}
