use std::path::Path;
use std::sync::{Arc, OnceLock};

use pewter_formats::GenerationDefaults;
use pewter_text::{CallParser, Grammar, Grammars, ReasoningSplitter, StopStrings, Thinking};
use serde_json::json;

use crate::embed::Embedder;
use crate::filters::Filters;
use crate::prompt::Encoded;
use crate::scheduler::{Constraint, Draw, Goal, STEP_TOKENS};
use crate::speculation::{DraftFiles, Lookup};
use crate::{
    Engine, Error, Finish, Format, LoadOptions, Reply, Request, Result, Speculation, Text, TextOptions,
    engine,
};

/// What a model's chat template knows of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    pub chat: bool,
    /// Whether it has a form of tool call that Pewter reads. Other chat models get tools by a generic prompt.
    pub native_tools: bool,
    pub reasoning: bool,
    pub pictures: bool,
    pub sound: bool,
}

/// A model that reads and writes text.
pub struct TextModel {
    engine: Engine,
    text: Text,
    defaults: GenerationDefaults,
    pub(crate) embedder: Embedder,
    /// Built for the first request that needs a grammar.
    grammars: OnceLock<std::result::Result<Grammars, String>>,
}

impl TextModel {
    /// Loads a folder or a GGUF file; [`crate::store::resolve`] finds one by name.
    pub fn load(path: &Path, options: &LoadOptions, text: &TextOptions) -> Result<Self> {
        let checkpoint = engine::open(path, options)?;
        let mut defaults = checkpoint.generation_defaults()?;
        let read_text = || Text::new(checkpoint.path(), checkpoint.gguf(), text);
        let build = || engine::build(&checkpoint, options.kv_cache);
        let (engine, text) = if let Speculation::Draft(path) = &options.speculation {
            // The vocabularies are compared before any weights are loaded.
            let (model, text) = (build()?, read_text()?);
            (DraftFiles::open(path, options)?.load(model, &text, options)?, text)
        } else {
            let (engine, text) = std::thread::scope(|scope| {
                let text = scope.spawn(read_text);
                let engine = build().and_then(|model| Engine::new(model, options));
                (engine, text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            });
            (engine?, text?)
        };
        if options.speculation == Speculation::Lookup {
            engine.speculate(Box::new(Lookup::default()));
        }
        defaults.end_tokens.extend(text.tokenizer().end_tokens());
        let embedder = Embedder::new(&checkpoint)?;
        Ok(Self { engine, text, embedder, grammars: OnceLock::new(), defaults })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn text(&self) -> &Text {
        &self.text
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.defaults.end_tokens
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            chat: self.text.template().is_ok(),
            native_tools: self.text.tool_support().is_ok_and(|support| support.offered.is_some()),
            reasoning: self.text.template().is_ok_and(|template| template.has_reasoning()),
            pictures: false,
            sound: false,
        }
    }

    /// The length of a request's prompt, even one that the context has no room for.
    pub fn count_tokens(&self, request: &Request) -> Result<usize> {
        Ok(Encoded::new(request, &self.text)?.tokens.len())
    }

    /// Starts a reply. The model runs as the reply is read.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        self.check_generates()?;
        let prompt = Encoded::new(request, &self.text)?;
        let length = prompt.tokens.len();
        self.engine.check_tokens(&prompt.tokens, 1)?;
        self.check_bias(request)?;
        let constraint = self.constraint(request, &prompt)?;

        let room = self.engine.context() - length;
        let (count, cut) = match request.max_tokens {
            Some(limit) if limit <= room => (limit, Finish::Limit),
            _ => (room, Finish::ContextFull),
        };
        let end_tokens = self.defaults.end_tokens.clone();
        let batch = self.engine.batch(1, STEP_TOKENS);
        if count > 0 {
            let draw =
                Draw::new(request.sampling.sampler(&self.defaults), length + count, end_tokens.clone());
            let with_logits = request.logprobs.is_some();
            let draw = Draw { constraint, with_logits, shares_prefix: true, ..draw };
            batch.feed(0, &prompt.tokens, Goal::Draw(draw));
        }
        let logprobs = request.logprobs.map(|alternatives| (alternatives, self.text.tokenizer().clone()));
        Ok(Reply::new(batch, length, end_tokens, cut, self.filters(request, prompt), logprobs))
    }

    fn check_bias(&self, request: &Request) -> Result<()> {
        let vocabulary = self.engine.vocabulary();
        match request.sampling.logit_bias.iter().find(|(id, _)| *id as usize >= vocabulary) {
            Some((id, _)) => Err(Error::Invalid(format!(
                "the logit bias names token {id}, which is outside the model's vocabulary of {vocabulary}; \
                 use ids from the model's own tokenizer"
            ))),
            None => Ok(()),
        }
    }

    fn constraint(&self, request: &Request, prompt: &Encoded) -> Result<Option<Box<dyn Constraint>>> {
        let any_object = json!({ "type": "object" });
        let schema = match &request.format {
            Format::Text => None,
            Format::Json => Some(&any_object),
            Format::Schema(schema) => Some(schema),
        };
        let Some(shape) = prompt.shape(request, schema) else { return Ok(None) };
        let grammars = self.grammars.get_or_init(|| {
            Grammars::new(self.text.tokenizer(), self.engine.vocabulary(), &self.defaults.end_tokens)
                .map_err(|error| error.to_string())
        });
        let grammars = grammars.as_ref().map_err(|problem| Error::Invalid(problem.clone()))?;
        Ok(Some(Box::new(grammars.compile(&shape).map_err(Error::from_text)?)))
    }

    fn filters(&self, request: &Request, prompt: Encoded) -> Filters {
        let (tokenizer, form) = (self.text.tokenizer(), prompt.form());
        let parser = (!prompt.tools.is_empty()).then(|| CallParser::new(form, prompt.tools));
        Filters {
            decoder: match prompt.starts_turn {
                true => tokenizer.decoder(),
                false => tokenizer.decoder_after(&prompt.tokens),
            },
            reasoning: prompt.starts_turn.then(|| {
                ReasoningSplitter::new(tokenizer.reasoning_form(), prompt.thinking == Thinking::Open)
            }),
            calls: if request.format == Format::Text {
                parser
            } else {
                parser.map(CallParser::only_at_start)
            },
            stop: StopStrings::new(&request.stop),
            max_calls: if request.allows_several_calls() { usize::MAX } else { 1 },
            calls_made: 0,
        }
    }
}

impl Constraint for Grammar {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        Grammar::mask(self).map(Some).map_err(Error::from_text)
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        Grammar::accept(self, token).map_err(Error::from_text)
    }
}
