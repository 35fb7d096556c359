use std::path::Path;
use std::sync::{Arc, OnceLock};

use pewter_formats::{Checkpoint, GenerationDefaults, ModelFiles};
use pewter_models::TextGraph;
use pewter_runtime::{Requirements, Runtime};
use pewter_text::{Grammar, Grammars, ReplyParser, Shape, StopStrings};
use serde_json::json;

use crate::bounds::{self, Bounds};
use crate::constraint::{ReasoningBudget, ReplyLimits};
use crate::embed::Embedder;
use crate::filters::Filters;
use crate::media::{self, Expansion, Media, Towers};
use crate::prompt::{Encoded, Encoder};
use crate::scheduler::{Draw, Goal, STEP_TOKENS};
use crate::speculation::{DraftFiles, Lookup};
use crate::{
    Attachment, Engine, Error, Finish, Format, LoadOptions, MediaEmbeddings, MediaKind, Reply, Request,
    Result, Speculation, Text, TextOptions, engine,
};

/// What a model's chat template knows of, and what its towers take.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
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
    media: Media,
    files: ModelFiles,
    defaults: GenerationDefaults,
    pub(crate) embedder: Embedder,
    /// Built for the first request that needs a grammar.
    grammars: OnceLock<std::result::Result<Grammars, String>>,
}

/// Records a model and finds its towers, for which its requirements leave room.
fn prepare(checkpoint: &Arc<Checkpoint>, options: &LoadOptions) -> Result<(TextGraph, Towers, Requirements)> {
    let model = engine::build(checkpoint, options.kv_cache)?;
    let towers = Towers::find(checkpoint, options.mmproj.as_deref(), model.config.width)?;
    let mut requirements = engine::requirements(&model, options)?;
    requirements.leave_free = media::leave_free(&towers, requirements.context, &options.runtime)?;
    Ok((model, towers, requirements))
}

/// The [`LoadOptions::context_cap`] with which all these language models, and their draft models, fit the first one's devices
/// beside those that are loaded. An image model has no size of its own, so for any the models leave a part of the memory.
pub fn shared_context(models: &[(&Path, &LoadOptions)], beside_images: bool) -> Result<Option<usize>> {
    let Some((_, first)) = models.first() else { return Ok(None) };
    let mut graphs = Vec::new();
    for &(path, options) in models {
        let (model, _, requirements) = prepare(&Arc::new(engine::open(path, options)?), options)?;
        if let Speculation::Draft(path) = &options.speculation {
            graphs.push(DraftFiles::open(path, options)?.needs(&requirements));
        }
        graphs.push((model.graph, requirements));
    }
    Ok(Some(Runtime::open(&first.runtime)?.shared_context(&graphs, beside_images)?))
}

impl TextModel {
    /// Loads a folder or a GGUF file; [`crate::store::resolve`] finds one by name.
    pub fn load(path: &Path, options: &LoadOptions, text: &TextOptions) -> Result<Self> {
        let (model, files) = ModelFiles::record(|| Self::open(path, options, text));
        files.check()?;
        Ok(Self { files, ..model? })
    }

    fn open(path: &Path, options: &LoadOptions, text: &TextOptions) -> Result<Self> {
        let checkpoint = Arc::new(engine::open(path, options)?);
        // Whisper's settings for generation, for one, would hide the reason why a model cannot run.
        pewter_models::LanguageModel::read(&checkpoint)?;
        let mut defaults = checkpoint.generation_defaults()?;
        let read_text = || Text::new(checkpoint.path(), checkpoint.gguf(), text);
        let build = || prepare(&checkpoint, options);
        let ((engine, towers), text) = if let Speculation::Draft(path) = &options.speculation {
            // The vocabularies are compared before any weights are loaded.
            let ((model, towers, requirements), text) = (build()?, read_text()?);
            ((DraftFiles::open(path, options)?.load(model, requirements, &text, options)?, towers), text)
        } else {
            std::thread::scope(|scope| {
                let text = std::thread::Builder::new()
                    .spawn_scoped(scope, ModelFiles::carry(read_text))
                    .map_err(|cause| {
                        Error::Unavailable(format!("the system started no thread ({cause}); try again"))
                    })?;
                let loaded = build().and_then(|(model, towers, needs)| {
                    Ok((Engine::meeting(&needs, model, options)?, towers))
                });
                let text = text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                Ok::<_, Error>((loaded?, text?))
            })?
        };
        if options.speculation == Speculation::Lookup && engine.accepts_drafts() {
            engine.speculate(Box::new(Lookup::default()));
        }
        let tokenizer = text.tokenizer();
        defaults.end_tokens.extend(tokenizer.end_tokens());
        // A control token has no text in which a stop string could be found.
        let stops = defaults.stop.iter().filter_map(|stop| tokenizer.added_token(stop));
        defaults.end_tokens.extend(stops.filter(|&token| tokenizer.is_control(token)));
        defaults.banned_tokens.retain(|&token| (token as usize) < engine.vocabulary());
        let embedder = Embedder::new(&checkpoint, options.pooling)?;
        let media = Media::new(towers, text.tokenizer(), &engine, &options.runtime);
        Ok(Self {
            engine,
            text,
            media,
            embedder,
            grammars: OnceLock::new(),
            defaults,
            files: ModelFiles::default(),
        })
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
            native_tools: self
                .text
                .template()
                .is_ok_and(|template| matches!(template.dialect(self.text.tokenizer()), Ok(Some(_)))),
            reasoning: self.text.template().is_ok_and(|template| template.has_reasoning()),
            pictures: self.media.placeholder(MediaKind::Picture).is_ok(),
            sound: self.media.placeholder(MediaKind::Sound).is_ok(),
        }
    }

    /// The rows for tokens that a processor has expanded already, and so hold a placeholder for each row.
    pub fn media_embeddings(
        &self,
        tokens: &[u32],
        attachments: &[Attachment],
    ) -> Result<Vec<MediaEmbeddings>> {
        self.engine.check_tokens(tokens, 0)?;
        self.media.media_embeddings(&self.media.locate(tokens, attachments)?, &mut || false)
    }

    /// The length of a request's prompt with its attachments, even one that the context has no room for.
    pub fn count_tokens(&self, request: &Request) -> Result<usize> {
        self.measure(request, None, |expansion| Ok(expansion.token_count()))
    }

    /// The same for a stranger's request, which is refused if it is far larger than any context.
    pub fn count_tokens_within_limits(&self, request: &Request) -> Result<usize> {
        self.measure(request, Some(Bounds::to_count(&self.engine)), |expansion| Ok(expansion.token_count()))
    }

    /// The tokens that the model would get for a request, with a placeholder for each row of its attachments.
    pub fn prompt_tokens(&self, request: &Request) -> Result<Vec<u32>> {
        self.measure(request, Some(Bounds::to_run(&self.engine, 0)), |expansion| {
            self.engine.check_length(expansion.token_count(), 0)?;
            Ok(expansion.tokens())
        })
    }

    /// Starts a reply. The towers run now, once the request has been found sound, and the language model as the
    /// reply is read.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        self.generate_unless(request, &mut || false)
    }

    /// The same, unless `cancelled` ends it. That is asked while it waits for the towers, and between their layers.
    pub fn generate_unless(&self, request: &Request, cancelled: &mut dyn FnMut() -> bool) -> Result<Reply> {
        self.generate_from(self.encode(request)?, request, cancelled)
    }

    /// The part of [`Self::generate`] that replies to the same prompt can share.
    pub fn encode(&self, request: &Request) -> Result<Encoded> {
        self.check_generates()?;
        self.encoder(Some(Bounds::to_run(&self.engine, 1))).encode(request)
    }

    /// The rest of it. `request` is the one that was encoded, but its prompt is not read again. A reply of no tokens
    /// runs no tower.
    pub fn generate_from(
        &self,
        prompt: Encoded,
        request: &Request,
        cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Reply> {
        let expansion = self.expand(&prompt, Some(Bounds::to_run(&self.engine, 1)))?;
        let length = expansion.token_count();
        self.engine.check_length(length, 1)?;
        let tokens = expansion.tokens();
        self.engine.check_tokens(&tokens, 1)?;
        self.check_bias(request)?;
        let any_object = json!({ "type": "object" });
        let schema = match &request.format {
            Format::Text => None,
            Format::Json => Some(&any_object),
            Format::Schema(schema) => Some(schema),
        };
        let shape = prompt.shape(request, schema);
        let grammar = shape.needs_grammar().then(|| self.grammar(&shape)).transpose()?;

        let (room, tokenizer) = (self.engine.context() - length, self.text.tokenizer());
        let (count, cut) = match request.max_tokens.or(self.defaults.max_tokens) {
            Some(limit) if limit <= room => (limit, Finish::Limit),
            _ => (room, Finish::ContextFull),
        };
        let end_tokens = self.defaults.end_tokens.clone();
        let media_embeddings =
            if count > 0 { self.media.media_embeddings(&expansion, cancelled)? } else { Vec::new() };
        let batch = self.engine.batch(1, STEP_TOKENS);
        if count > 0 {
            let budget =
                prompt.think_budget.map(|most| ReasoningBudget::new(most, prompt.thinking, tokenizer));
            let limits = ReplyLimits { grammar, budget: budget.transpose()?.flatten() };
            let sampler = request.sampling.sampler(&self.defaults, &tokens);
            let draw = Draw {
                constraint: Some(Box::new(limits)),
                with_logits: request.logprobs.is_some(),
                shares_prefix: true,
                follows_tool: prompt.follows_tool,
                ..Draw::new(sampler, length + count, end_tokens.clone())
            };
            batch.feed_with(0, &tokens, Goal::Draw(draw), media_embeddings);
        }
        let filters = Filters {
            decoder: if prompt.reasoning.is_some() {
                tokenizer.decoder()
            } else {
                tokenizer.decoder_after(&tokens)
            },
            parser: ReplyParser::new(prompt.expected(&shape)),
            stop: StopStrings::new(if request.stop.is_empty() { &self.defaults.stop } else { &request.stop }),
            streams_calls: request.stream_calls,
            max_calls: if request.allows_several_calls() { usize::MAX } else { 1 },
            calls_made: 0,
        };
        let logprobs = request.logprobs.map(|alternatives| (alternatives, tokenizer.clone()));
        Ok(Reply::new(batch, length, end_tokens, cut, filters, logprobs, self.files.clone()))
    }

    fn encoder<'a>(&'a self, bounds: Option<Bounds<'a>>) -> Encoder<'a> {
        Encoder { text: &self.text, media: &self.media, defaults: &self.defaults, bounds }
    }

    fn measure<T>(
        &self,
        request: &Request,
        bounds: Option<Bounds>,
        read: impl FnOnce(Expansion) -> Result<T>,
    ) -> Result<T> {
        read(self.expand(&self.encoder(bounds).encode(request)?, bounds)?)
    }

    fn expand<'a>(&self, prompt: &'a Encoded, bounds: Option<Bounds>) -> Result<Expansion<'a>> {
        match &prompt.attachments[..] {
            // Ids may be any that the model has drawn, a placeholder among them.
            [] if prompt.is_verbatim => Ok(Expansion::unchanged(&prompt.tokens)),
            attachments => self.media.expand(&prompt.tokens, attachments, bounds),
        }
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

    fn grammar(&self, shape: &Shape) -> Result<Grammar> {
        bounds::check_schemas(shape)?;
        let grammars = self.grammars.get_or_init(|| {
            Grammars::new(self.text.tokenizer(), self.engine.vocabulary(), &self.defaults.end_tokens)
                .map_err(|error| error.to_string())
        });
        let grammars = grammars.as_ref().map_err(|problem| Error::Invalid(problem.clone()))?;
        grammars.compile(shape).map_err(Error::from_text)
    }
}
