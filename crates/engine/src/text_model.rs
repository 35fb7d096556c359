use std::path::Path;

use pewter_formats::GenerationDefaults;
use pewter_text::{Chat, EncodeOptions, ReasoningSplitter, StopStrings};

use crate::reply::Filters;
use crate::scheduler::{Goal, STEP_TOKENS};
use crate::{Engine, Finish, LoadOptions, Prompt, Reply, Request, Result, Text, TextOptions, engine};

/// A model that reads and writes text.
pub struct TextModel {
    engine: Engine,
    text: Text,
    defaults: GenerationDefaults,
}

impl TextModel {
    /// Loads a folder or a GGUF file; [`crate::store::resolve`] finds one by name.
    pub fn load(path: &Path, options: &LoadOptions, text: &TextOptions) -> Result<Self> {
        let checkpoint = engine::open(path, options)?;
        let mut defaults = checkpoint.generation_defaults()?;
        let (engine, text) = std::thread::scope(|scope| {
            let text = scope.spawn(|| Text::new(checkpoint.path(), checkpoint.gguf(), text));
            let engine = Engine::new(&checkpoint, options);
            (engine, text.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (engine, text) = (engine?, text?);
        defaults.end_tokens.extend(text.tokenizer().end_tokens());
        Ok(Self { engine, text, defaults })
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn text(&self) -> &Text {
        &self.text
    }

    /// Starts a reply. The model runs as the reply is read.
    pub fn generate(&self, request: &Request) -> Result<Reply> {
        request.validate()?;
        let tokenizer = self.text.tokenizer();
        let (tokens, decoder, reasoning) = match &request.prompt {
            Prompt::Raw(text) => {
                let tokens = tokenizer.encode(text, EncodeOptions { add_bos: true, parse_special: true })?;
                let decoder = tokenizer.decoder_after(&tokens);
                (tokens, decoder, None)
            }
            Prompt::Chat(chat) => {
                let prompt = self.encode_chat(chat, request.think)?;
                (prompt.tokens, tokenizer.decoder(), Some(ReasoningSplitter::new(prompt.opens_reasoning)))
            }
        };
        self.engine.check_tokens(&tokens, 1)?;

        let room = self.engine.context() - tokens.len();
        let (count, cut) = match request.max_tokens {
            Some(limit) if limit <= room => (limit, Finish::Limit),
            _ => (room, Finish::ContextFull),
        };
        let end_tokens = self.defaults.end_tokens.clone();
        let batch = self.engine.batch(1, STEP_TOKENS)?;
        if count > 0 {
            let sampler = request.sampling.sampler(&self.defaults);
            let goal = Goal::Draw { sampler, until: tokens.len() + count, end_tokens: end_tokens.clone() };
            batch.feed(0, &tokens, goal)?;
        }
        let filters = Filters { decoder, reasoning, stop: StopStrings::new(&request.stop) };
        Ok(Reply::new(batch, tokens.len(), end_tokens, cut, filters))
    }

    fn encode_chat(&self, chat: &Chat, think: Option<bool>) -> Result<pewter_text::Prompt> {
        let Some(think) = think else { return self.text.encode_chat(chat) };
        let encode = |think: bool| {
            let mut chat = chat.clone();
            chat.variables.insert("enable_thinking".into(), think.into());
            self.text.encode_chat(&chat)
        };
        let prompt = encode(think)?;
        if encode(!think).is_ok_and(|opposite| opposite == prompt) {
            tracing::warn!("this model's chat template has no switch for reasoning, so it is left as it is");
        }
        Ok(prompt)
    }
}
