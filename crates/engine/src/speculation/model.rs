//! A smaller model that drafts.

use std::path::Path;

use pewter_formats::Checkpoint;
use pewter_graph::Graph;
use pewter_models::TextGraph;
use pewter_runtime::{Requirements, Runtime};
use pewter_text::Tokenizer;

use crate::batch::Batch;
use crate::sampling::Sampler;
use crate::scheduler::{Drafter, Draw, Goal, Output, STEP_TOKENS};
use crate::{DeviceError, Engine, Error, LoadOptions, Result, Text, TextOptions, engine};

/// The sizes of one family pad their vocabulary differently: Qwen2.5's by up to 399 ids.
const MAX_PADDING: usize = 512;
/// A draft ends with a token that its model gives less than an even chance.
const MIN_LOGPROB: f32 = -std::f32::consts::LN_2;

/// A draft model that is not on a device yet.
pub(crate) struct DraftFiles {
    checkpoint: Checkpoint,
    model: TextGraph,
}

impl DraftFiles {
    pub fn open(path: &Path, options: &LoadOptions) -> Result<Self> {
        let checkpoint = engine::open(path, options)?;
        let refuse = |cause: &str| Error::Invalid(format!("{} cannot draft: {cause}", path.display()));
        if pewter_models::only_embeds(&checkpoint) {
            return Err(refuse("it makes embeddings and has no output head; name a model that writes"));
        }
        let built = engine::build(&checkpoint, options.kv_cache);
        let model = built.and_then(|model| engine::check_rewinds(&model).map(|()| model)).map_err(
            |error| match error {
                Error::Invalid(cause) => refuse(&cause),
                error => error,
            },
        )?;
        Ok(Self { checkpoint, model })
    }

    /// Its graph, and what that must have room for beside a model with these requirements.
    pub fn needs(&self, model: &Requirements) -> (Graph, Requirements) {
        let own = Requirements::new(STEP_TOKENS, model.context.min(self.model.config.context));
        (self.model.graph.clone(), Requirements { may_shrink: model.may_shrink, ..own })
    }

    /// Loads `model` and this draft for it, within the memory that `options` allow for both.
    pub fn load(
        self,
        model: TextGraph,
        requirements: Requirements,
        text: &Text,
        options: &LoadOptions,
    ) -> Result<Engine> {
        let path = self.checkpoint.path();
        let own = Text::new(path, self.checkpoint.gguf(), &TextOptions::default())?;
        if let Some(difference) = difference(text.tokenizer(), own.tokenizer()) {
            return Err(Error::Invalid(format!(
                "{} cannot draft, as it has another vocabulary: {difference}; use a smaller model of the same \
                 family, or prompt lookup",
                path.display()
            )));
        }
        engine::check_rewinds(&model)?;
        let both = [self.needs(&requirements), (model.graph.clone(), requirements)];
        let cap = Runtime::open(&options.runtime)?.shared_context(&both, false)?;
        let within_cap = |asked: Requirements| Requirements { context: asked.at_least(cap), ..asked };
        // The draft comes first, so that the model is placed as on a smaller device.
        let own = Requirements { may_shrink: false, ..within_cap(both[0].1) };
        let draft = Engine::meeting(&own, self.model, options).map_err(|error| match error {
            Error::Device(DeviceError::OutOfMemory(cause)) => {
                DeviceError::OutOfMemory(cause.replacen("the model", "the draft model", 1)).into()
            }
            error => error,
        })?;
        let engine = Engine::meeting(&within_cap(requirements), model, options)?;
        if !engine.accepts_drafts() {
            return Ok(engine);
        }
        if draft.device() != engine.device() {
            tracing::warn!("the draft model runs on {}", draft.device());
        }
        engine.speculate(Box::new(DraftModel::new(&draft, engine.vocabulary())));
        Ok(engine)
    }
}

fn difference(model: &Tokenizer, draft: &Tokenizer) -> Option<String> {
    let (size, draft_size) = (model.vocabulary_size(), draft.vocabulary_size());
    if size.abs_diff(draft_size) > MAX_PADDING {
        return Some(format!("it has {draft_size} tokens, and the model {size}"));
    }
    let id = (0..size.min(draft_size) as u32).find(|&id| model.token_bytes(id) != draft.token_bytes(id))?;
    let [ours, theirs] = [model, draft].map(|tokenizer| String::from_utf8_lossy(tokenizer.token_bytes(id)));
    Some(format!("its token {id} is {theirs:?}, and the model's {ours:?}"))
}

/// It has one sequence, which it rewinds to what that shares with the one to draft for. So the next turn of
/// a conversation finds the earlier ones, and its memory is at most one context.
struct DraftModel {
    batch: Batch,
    context: usize,
    /// The ids that both models have.
    vocabulary: u32,
    followed: Vec<u32>,
    /// What its sequence holds.
    held: Vec<u32>,
}

impl DraftModel {
    fn new(engine: &Engine, vocabulary: usize) -> Self {
        Self {
            batch: engine.batch(1, STEP_TOKENS),
            context: engine.context(),
            vocabulary: vocabulary.min(engine.vocabulary()) as u32,
            followed: Vec::new(),
            held: Vec::new(),
        }
    }
}

impl Drafter for DraftModel {
    fn follow(&mut self, tokens: &[u32]) -> bool {
        tokens.clone_into(&mut self.followed);
        tokens.len() < self.context && tokens.iter().max() < Some(&self.vocabulary)
    }

    fn draft(&mut self, most: usize, sampler: &Sampler) -> Result<Vec<u32>> {
        let known = self.followed.len();
        // The last token is always computed, for the logits.
        let kept = self.held.iter().zip(&self.followed[..known - 1]).take_while(|(a, b)| a == b).count();
        // It catches up with a long prompt by a step for each token, so that the reply never stalls for long.
        let new = &self.followed[kept..known.min(kept + STEP_TOKENS)];
        self.batch.rewind(kept);
        self.held.truncate(kept);
        self.held.extend(new);
        if self.held.len() < known {
            self.batch.feed(0, new, Goal::Cache);
            return self.batch.finish().map(|()| Vec::new());
        }
        // With the reply's seed it adds the same noise, so the two models agree more often than by chance.
        let draw = Draw::new(sampler.within(self.vocabulary), self.context.min(known + most), Vec::new());
        self.batch.feed(0, new, Goal::Draw(draw));
        while let Some(Output::Token(drawn)) = self.batch.next(0)? {
            if drawn.token >= self.vocabulary {
                break;
            }
            self.held.push(drawn.token);
            if drawn.logprob < MIN_LOGPROB {
                break;
            }
        }
        Ok(self.held[known..].to_vec())
    }
}
