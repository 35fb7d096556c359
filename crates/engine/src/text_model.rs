use std::path::Path;
use std::sync::{Arc, OnceLock};

use pewter_formats::{Checkpoint, GenerationDefaults, ModelFiles};
use pewter_models::TextGraph;
use pewter_runtime::{Requirements, Runtime};
use pewter_text::Grammars;

use crate::embed::Embedder;
use crate::media::{self, Media, Towers};
use crate::speculation::{DraftFiles, Lookup};
use crate::{
    Attachment, Engine, Error, LoadOptions, MediaEmbeddings, MediaKind, Result, Speculation, Text,
    TextOptions, engine,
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
    pub(crate) engine: Engine,
    pub(crate) text: Text,
    pub(crate) media: Media,
    pub(crate) files: ModelFiles,
    pub(crate) defaults: GenerationDefaults,
    pub(crate) embedder: Embedder,
    /// Built for the first request that needs a grammar.
    pub(crate) grammars: OnceLock<Result<Grammars, String>>,
}

/// Finds a model's towers, and gives requirements that leave room for them.
pub(crate) fn with_towers(
    checkpoint: &Arc<Checkpoint>,
    model: &TextGraph,
    options: &LoadOptions,
) -> Result<(Towers, Requirements)> {
    let towers = Towers::find(checkpoint, options.mmproj.as_deref(), model)?;
    let mut requirements = engine::requirements(model, options)?;
    requirements.leave_free = media::leave_free(&towers, requirements.context, &options.runtime)?;
    Ok((towers, requirements))
}

/// The [`LoadOptions::context_cap`] with which all these language models, and their draft models, fit the first one's devices
/// beside those that are loaded. An image model has no size of its own, so for any the models leave a part of the memory.
pub fn shared_context(models: &[(&Path, &LoadOptions)], beside_images: bool) -> Result<Option<usize>> {
    let Some((_, first)) = models.first() else { return Ok(None) };
    let mut graphs = Vec::new();
    for &(path, options) in models {
        let checkpoint = Arc::new(engine::open(path, options)?);
        let model = engine::build(&checkpoint, options)?;
        let (_, requirements) = with_towers(&checkpoint, &model, options)?;
        if let Speculation::Draft(path) = &options.speculation {
            graphs.push(DraftFiles::open(path, options)?.needs(&requirements));
        }
        graphs.push((model.graph, requirements));
    }
    Ok(Some(Runtime::open(&first.runtime)?.shared_context(&graphs, beside_images)?))
}

impl TextModel {
    /// Loads a folder or a GGUF file; [`crate::store::resolve_with`] finds one by name.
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
        let (engine, towers, text) = std::thread::scope(|scope| {
            let reader = std::thread::Builder::new().spawn_scoped(scope, ModelFiles::carry(read_text));
            let reader = reader.map_err(|cause| {
                Error::Unavailable(format!("the system started no thread ({cause}); try again"))
            })?;
            let text = || reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let model = engine::build(&checkpoint, options)?;
            let (towers, needs) = with_towers(&checkpoint, &model, options)?;
            let Speculation::Draft(path) = &options.speculation else {
                return Ok((Engine::meeting(&needs, model, options)?, towers, text()?));
            };
            // The vocabularies are compared before any weights are loaded.
            let text = text()?;
            let engine = DraftFiles::open(path, options)?.load(model, needs, &text, options)?;
            Ok::<_, Error>((engine, towers, text))
        })?;
        if options.speculation == Speculation::Lookup && engine.accepts_drafts() {
            engine.scheduler.speculate(Box::new(Lookup::default()));
        }
        let tokenizer = &text.tokenizer;
        defaults.end_tokens.extend(tokenizer.end_tokens());
        // A control token has no text in which a stop string could be found.
        let stops = defaults.stop.iter().filter_map(|stop| tokenizer.added_token(stop));
        defaults.end_tokens.extend(stops.filter(|&token| tokenizer.is_control(token)));
        defaults.banned_tokens.retain(|&token| (token as usize) < engine.vocabulary());
        let embedder = Embedder::new(&checkpoint, options.pooling)?;
        let media = Media::new(towers, &text.tokenizer, &engine, &options.runtime);
        let (grammars, files) = Default::default();
        Ok(Self { engine, text, media, embedder, defaults, grammars, files })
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
        let template = self.text.template().ok();
        Capabilities {
            chat: template.is_some(),
            native_tools: template.is_some_and(|it| matches!(it.dialect(&self.text.tokenizer), Ok(Some(_)))),
            reasoning: template.is_some_and(|it| it.has_reasoning()),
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
}
