use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pewter_formats::Checkpoint;
use pewter_graph::{Bytes, DType, EXACT_TOKENS, Graph, PAGE_TOKENS, Slotted};
use pewter_models::{TextConfig, TextGraph};
use pewter_runtime::{Compiled, Gpu, Loaded, Requirements, Runtime};

use crate::bench::Traffic;
use crate::scheduler::{Batch, Budget, Layout, Limits, STEP_TOKENS, Scheduler, SlotLimits, Stats};
use crate::{Error, Length, Result, Speculation};

/// The default context is the model's own, up to this unless its files ask for more. Its memory is taken only as it fills.
const DEFAULT_CONTEXT_CAP: usize = 32_768;
/// Past this an f32 no longer tells positions apart.
const MAX_CONTEXT: usize = 1 << 24;
const DEFAULT_PARALLEL: usize = 32;

#[derive(Debug, Clone, Default)]
pub struct LoadOptions {
    /// The device, CPU threads and the cap on the GPU's tier.
    pub runtime: pewter_runtime::Options,
    /// Converts dense matrices to Q8_0 or Q4_0 while loading.
    pub quantize: Option<DType>,
    /// How keys and values are kept: as F16, the default, or Q8_0.
    pub kv_cache: Option<DType>,
    /// The most tokens in one sequence.
    pub context: Option<NonZeroUsize>,
    /// The most that a default context may be, so that other models fit too. See [`crate::shared_context`].
    pub context_cap: Option<usize>,
    /// The most sequences in one step. Others wait for their turn.
    pub parallel: Option<NonZeroUsize>,
    /// The most memory for keys and values. By default it is what the ledger gives. What it has taken of this, an
    /// idle model keeps.
    pub kv_memory: Option<Bytes>,
    /// The same for slots, of which there are at least 2.
    pub most_slots: Option<usize>,
    /// For the replies of a [`crate::TextModel`].
    pub speculation: Speculation,
    /// The GGUF file with a [`crate::TextModel`]'s towers. By default it is the model's own, or lies beside it.
    pub mmproj: Option<PathBuf>,
    /// How a model whose files state no pooling embeds.
    pub pooling: Option<pewter_formats::Pooling>,
}

/// A model's weights on a device. It works on token ids; [`crate::TextModel`] adds the tokenizer.
pub struct Engine {
    pub(crate) scheduler: Arc<Scheduler>,
    config: TextConfig,
    device: String,
    gpus: Vec<Gpu>,
    /// One for each of `gpus`.
    pub(crate) loads: Vec<Loaded>,
    context: usize,
    /// The model's width, if it takes rows from towers.
    pub(crate) media_width: Option<usize>,
    pub(crate) traffic: Traffic,
}

impl Engine {
    /// Loads a folder or a GGUF file; [`crate::store::resolve_with`] finds one by name.
    pub fn load(path: &Path, options: &LoadOptions) -> Result<Self> {
        Self::new(build(&open(path, options)?, options)?, options)
    }

    /// The same, but a model whose logits would mean nothing is refused.
    pub fn load_with_head(path: &Path, options: &LoadOptions) -> Result<Self> {
        let checkpoint = open(path, options)?;
        if pewter_models::only_embeds(&checkpoint) {
            return Err(crate::embed::headless());
        }
        Self::new(build(&checkpoint, options)?, options)
    }

    pub(crate) fn new(model: TextGraph, options: &LoadOptions) -> Result<Self> {
        Self::meeting(&requirements(&model, options)?, model, options)
    }

    pub(crate) fn meeting(needs: &Requirements, model: TextGraph, options: &LoadOptions) -> Result<Self> {
        if options.speculation != Speculation::Off {
            check_rewinds(&model)?;
        }
        warn_of_long_context(&model, needs);
        let (capped, own) = (needs.context, default_context(&model));
        if needs.may_shrink && capped < own {
            tracing::warn!(
                "the context is {capped} tokens, not {own}, to leave other models room; -c sets it"
            );
        }
        let TextGraph { graph, logits, sampled, hidden, media_embeddings, config, .. } = model;
        let layout = Layout { logits, sampled, hidden, media_embeddings, source: None };
        Self::start(&graph, layout, config, needs, options)
    }

    /// Puts any graph over a step's tokens on its devices.
    pub(crate) fn start(
        graph: &Graph,
        layout: Layout,
        config: TextConfig,
        needs: &Requirements,
        options: &LoadOptions,
    ) -> Result<Self> {
        let mut compiled = Runtime::open(&options.runtime)?.compile(graph, needs)?;
        let page_bytes = PAGE_TOKENS * graph.state_bytes_per_token().max(1);
        let most = options.most_slots.map_or(u32::MAX as usize, |most| most.max(2));
        let limits = Limits {
            parallel: options.parallel.map_or(DEFAULT_PARALLEL, NonZeroUsize::get),
            pages: options.kv_memory.map_or(u32::MAX as usize, |bytes| bytes.0 as usize / page_bytes),
            slots: graph.slotted().map(|Slotted { longest_segment, rewinds, .. }| SlotLimits {
                most,
                longest_segment,
                rewinds,
            }),
        };
        let mut budget = Budget::new(graph, needs, &mut compiled);
        budget.trims &= options.kv_memory.is_none();
        let Compiled { program, device, gpus, loads, context, .. } = compiled;
        let scheduler = Scheduler::new(program, device.clone(), layout, limits, budget);
        let (media_width, traffic) = (layout.media_embeddings.map(|inputs| inputs.width), Traffic::of(graph));
        Ok(Self { scheduler, config, device, gpus, loads, context, media_width, traffic })
    }

    pub fn device(&self) -> &str {
        &self.device
    }

    /// The GPUs that hold its layers.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    pub fn context(&self) -> usize {
        self.context
    }

    /// The length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.config.vocabulary
    }

    pub fn stats(&self) -> Stats {
        self.scheduler.lock().stats()
    }

    /// Whether its device was lost or a thread panicked in a step, so that it must be loaded again.
    pub fn is_lost(&self) -> bool {
        self.scheduler.lock().lost || self.gpus.iter().any(Gpu::is_lost)
    }

    /// Whether a draft would leave every reply as it is. If not, this warns that there will be none.
    pub(crate) fn accepts_drafts(&self) -> bool {
        let mut gpus = self.gpus.iter().zip(&self.loads);
        let inexact = gpus.find_map(|(gpu, load)| Some((&gpu.caps().name, load.verdict.why_inexact()?)));
        if let Some((name, cause)) = &inexact {
            tracing::warn!("speculation is off, since it could change replies: on {name}, {cause}");
        }
        inexact.is_none()
    }

    pub(crate) fn batch(&self, sequences: usize, step_tokens: usize) -> Batch {
        Batch::open(&self.scheduler, sequences, step_tokens)
    }

    /// Checks that a prompt of this many `tokens` fits the context with `spare` more.
    pub(crate) fn check_length(&self, tokens: usize, spare: usize) -> Result<()> {
        require!(tokens != 0, "the prompt has no tokens; give the model some text");
        if tokens + spare > self.context {
            return Err(self.too_long(Length::Tokens(tokens), spare));
        }
        Ok(())
    }

    pub(crate) fn too_long(&self, length: Length, spare: usize) -> Error {
        let (context, trained) = (self.context, self.config.context);
        Error::ContextExceeded { length, room: context - spare, context, trained }
    }

    /// Checks that the model knows `tokens`, and that they fit its context with `spare` more.
    pub(crate) fn check_tokens(&self, tokens: &[u32], spare: usize) -> Result<()> {
        self.check_length(tokens.len(), spare)?;
        let vocabulary = self.vocabulary();
        match tokens.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => Err(Error::Invalid(format!(
                "token id {id} is outside the model's vocabulary of {vocabulary}; use the model's own tokenizer"
            ))),
            None => Ok(()),
        }
    }
}

pub(crate) fn open(path: &Path, options: &LoadOptions) -> Result<Checkpoint> {
    let mut checkpoint = pewter_models::open(path)?;
    if let Some(dtype) = options.quantize {
        checkpoint.quantize_at_load(dtype)?;
    }
    Ok(checkpoint)
}

pub(crate) fn build(checkpoint: &Checkpoint, options: &LoadOptions) -> Result<TextGraph> {
    let mut model = pewter_models::build_for(checkpoint, options.context.map(NonZeroUsize::get))?;
    if let Some(dtype) = options.kv_cache {
        model.graph =
            model.graph.with_cache_type(dtype).map_err(|error| Error::Invalid(error.to_string()))?;
    }
    Ok(model)
}

/// Speculation takes back the tokens that it guessed wrongly.
pub(crate) fn check_rewinds(model: &TextGraph) -> Result<()> {
    require!(
        model.graph.slotted().is_none_or(|slotted| slotted.rewinds >= EXACT_TOKENS),
        "a model with linear attention, such as Qwen3.5, cannot take back a wrong guess; run it without speculation"
    );
    Ok(())
}

fn default_context(model: &TextGraph) -> usize {
    model.config.context.min(model.preferred_context.unwrap_or(DEFAULT_CONTEXT_CAP))
}

pub(crate) fn requirements(model: &TextGraph, options: &LoadOptions) -> Result<Requirements> {
    let (may_shrink, trained) = (options.context.is_none(), model.config.context);
    let usual = default_context(model).min(options.context_cap.unwrap_or(usize::MAX));
    let context = options.context.map_or(usual, NonZeroUsize::get);
    require!(
        context <= MAX_CONTEXT,
        "a context of {context} tokens is too long; use at most {MAX_CONTEXT} (the model's own is {trained})"
    );
    let outputs = if options.speculation == Speculation::Off { 1 } else { EXACT_TOKENS };
    Ok(Requirements { may_shrink, outputs, ..Requirements::new(STEP_TOKENS, context) })
}

pub(crate) fn warn_of_long_context(model: &TextGraph, &Requirements { context, .. }: &Requirements) {
    let trained = model.config.context;
    if context > trained {
        tracing::warn!(
            "the model was made for a context of {trained} tokens; it may do badly with {context}"
        );
    }
}
