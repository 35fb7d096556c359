//! Where drafts come from: prompt lookup, or a smaller model. The scheduler checks them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use pewter_formats::Checkpoint;
use pewter_graph::Graph;
use pewter_models::TextGraph;
use pewter_runtime::{Requirements, Runtime};
use pewter_text::Tokenizer;

use crate::sampling::Sampler;
use crate::scheduler::{Batch, Drafter, Draw, Goal, Output, STEP_TOKENS};
use crate::{DeviceError, Engine, Error, LoadOptions, Result, Text, TextOptions, engine};

/// How a reply that runs alone guesses tokens ahead. It changes the speed, and never the reply.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Speculation {
    #[default]
    Off,
    /// What followed the latest tokens when they occurred before.
    Lookup,
    /// What this smaller model, with the same vocabulary, would write.
    Draft(PathBuf),
}

/// Shorter runs recur by chance, and what follows them seldom does.
const MIN_MATCH: usize = 3;
/// These two bound the search for each token.
const LONGEST_MATCH: usize = 32;
const MAX_CANDIDATES: usize = 32;

/// Guesses that a sequence goes on as it did after an earlier run of its latest tokens.
#[derive(Default)]
pub(crate) struct Lookup {
    tokens: Vec<u32>,
    /// Where each run of [`MIN_MATCH`] tokens last ended.
    latest: HashMap<[u32; MIN_MATCH], usize>,
    /// For each token, where the run that ends with it ended the time before.
    earlier: Vec<Option<usize>>,
}

impl Lookup {
    /// The length and the last position of the longest earlier match, and of those the latest.
    fn best_match(&self) -> Option<(usize, usize)> {
        let length = |last: usize| {
            let pairs = self.tokens[..=last].iter().rev().zip(self.tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(then, now)| then == now).count()
        };
        let candidates = std::iter::successors(*self.earlier.last()?, |&last| self.earlier[last]);
        candidates.take(MAX_CANDIDATES).map(|last| (length(last), last)).max()
    }
}

impl Drafter for Lookup {
    fn follow(&mut self, tokens: &[u32]) -> bool {
        if !tokens.starts_with(&self.tokens) {
            *self = Self::default();
        }
        for (position, &token) in tokens.iter().enumerate().skip(self.tokens.len()) {
            self.tokens.push(token);
            self.earlier.push(self.tokens.last_chunk().and_then(|run| self.latest.insert(*run, position)));
        }
        matches!(self.earlier.last(), Some(Some(_)))
    }

    fn draft(&mut self, most: usize, _: &Sampler) -> Result<Vec<u32>> {
        let Some((length, last)) = self.best_match() else { return Ok(Vec::new()) };
        // A longer match earns a longer guess. One that reaches the present goes round again.
        Ok(self.tokens[last + 1..].iter().cycle().take(most.min(length - 1)).copied().collect())
    }
}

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
        let as_draft = |error| if let Error::Invalid(cause) = error { refuse(&cause) } else { error };
        let model = engine::build(&checkpoint, options).map_err(as_draft)?;
        engine::check_rewinds(&model).map_err(as_draft)?;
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
        if let Some(difference) = difference(&text.tokenizer, &own.tokenizer) {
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
                Error::out_of_memory(cause.replacen("the model", "the draft model", 1))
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
        engine.scheduler.speculate(Box::new(DraftModel {
            batch: draft.batch(1, STEP_TOKENS),
            context: draft.context(),
            vocabulary: engine.vocabulary().min(draft.vocabulary()) as u32,
            followed: Vec::new(),
            held: Vec::new(),
        }));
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
        let (sampler, until) = (sampler.within(self.vocabulary), self.context.min(known + most));
        self.batch.feed(0, new, Goal::Draw(Draw { sampler, until, ..Draw::default() }));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_continues_the_longest_match_of_each_sequence() {
        let mut lookup = Lookup::default();
        let mut guess = |text: &str| {
            let has_guess = lookup.follow(&Vec::from_iter(text.bytes().map(u32::from)));
            let draft = lookup.draft(4, &Sampler::default()).unwrap();
            assert_eq!(has_guess, !draft.is_empty());
            String::from_iter(draft.into_iter().filter_map(char::from_u32))
        };
        assert_eq!(guess("abcdefgh ab"), "");
        assert_eq!(guess("abcdefgh abc"), "de");
        assert_eq!(guess("abc12 abc34-abc"), "34", "the latest of equals");
        assert_eq!(guess("xyabc12345 abc67 xyabc"), "1234");
        assert_eq!(guess("abababab"), "abab");
        assert_eq!(guess("bab"), "", "nothing is left of the sequence before");
    }
}
