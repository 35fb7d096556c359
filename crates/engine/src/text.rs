use std::path::{Path, PathBuf};
use std::sync::Once;

use pewter_formats::gguf::{Gguf, Strings};
use pewter_text::{Chat, ChatTemplate, EncodeOptions, Tokenizer};

use crate::{Error, Result};

const TOKENIZER: &str = "tokenizer.json";

/// Files to use in place of a model's own.
#[derive(Debug, Clone, Default)]
pub struct TextOptions {
    pub tokenizer: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
}

/// A model's tokenizer and chat template.
pub struct Text {
    pub(crate) tokenizer: Tokenizer,
    /// A missing or broken template matters only once there is a conversation to encode.
    template: Result<ChatTemplate, String>,
    warned: Once,
}

impl Text {
    /// Needs no weights.
    pub fn load(path: &Path, options: &TextOptions) -> Result<Self> {
        let has_text_files = ["config.json", TOKENIZER].iter().any(|name| path.join(name).exists());
        match pewter_models::open(path) {
            Ok(checkpoint) => Self::new(checkpoint.path(), checkpoint.gguf(), options),
            Err(_) if has_text_files => Self::new(path, None, options),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn new(path: &Path, gguf: Option<&Gguf>, options: &TextOptions) -> Result<Self> {
        let metadata = gguf.map(Gguf::metadata);
        let tokenizer = match (&options.tokenizer, metadata) {
            (Some(file), _) => Tokenizer::from_file(file),
            (None, None) => Tokenizer::from_folder(path),
            (None, Some(metadata)) => {
                let beside = path.with_file_name(TOKENIZER);
                let has_own = metadata.get::<&Strings>("tokenizer.ggml.tokens")?.is_some();
                if has_own || !beside.exists() {
                    Tokenizer::from_gguf(metadata)
                } else {
                    Tokenizer::from_file(&beside)
                }
            }
        }?;
        let template = match (&options.chat_template, gguf) {
            (Some(file), _) => Ok(ChatTemplate::from_file(file)?),
            (None, None) => ChatTemplate::from_folder(path),
            (None, Some(gguf)) => ChatTemplate::for_gguf_model(gguf, &tokenizer),
        };
        let template = template.map_err(|error| match error {
            pewter_text::Error::NoChatTemplate(_) => format!(
                "{error}, so it is probably a base model; have it continue a raw prompt (--raw), \
                 or give it a template (--chat-template)"
            ),
            error => error.to_string(),
        });
        Ok(Self { tokenizer, template, warned: Once::new() })
    }

    /// The text alone: no BOS, and the spelling of a control token stays text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, EncodeOptions::default())?)
    }

    /// What the chat template makes of a conversation, as it is.
    pub fn encode_chat(&self, chat: &Chat) -> Result<pewter_text::Prompt> {
        self.template()?.encode(chat, &self.tokenizer).map_err(Error::from_text)
    }

    pub(crate) fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(|problem| Error::Template(problem.clone()))
    }

    /// Says so once, however many requests ask for it.
    pub(crate) fn warn_if_it_cannot_reason(&self) {
        let warning = "this model's chat template has no switch for reasoning, so it is left as it is";
        if self.template().is_ok_and(|template| !template.has_reasoning()) {
            self.warned.call_once(|| tracing::warn!("{warning}"));
        }
    }
}
