//! From a prompt to the tokens that a text encoder was trained on.

use std::path::Path;

use pewter_formats::read_json;
use pewter_models::image::{MAX_TOKENS, Pipeline};
use pewter_text::{Chat, ChatTemplate, Tokenizer};

use crate::{Error, Result};

const PADDING: &str = "<|endoftext|>";
/// Qwen3's chat form, written out since single files come without a template, or with that of a later Qwen.
const TURN: &str = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n";
const NO_REASONING: &str = "<think>\n\n</think>\n\n";
/// No token is nearly so long, so a prompt of more bytes need not be tokenised to be refused.
const MAX_BYTES: usize = 1024 * MAX_TOKENS;

pub struct Prompter {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    thinks: bool,
    pub padding: u32,
}

impl Prompter {
    pub fn new(pipeline: &Pipeline) -> Result<Self> {
        let encoder = &pipeline.text_encoder;
        let tokenizer = match (&pipeline.tokenizer, encoder.gguf()) {
            (Some(folder), _) if folder.is_dir() => Tokenizer::from_folder(folder),
            (Some(file), _) => Tokenizer::from_file(file),
            (None, Some(gguf)) => Tokenizer::from_gguf(gguf.metadata()),
            (None, None) => Tokenizer::from_folder(encoder.path()),
        }?;
        let is_qwens =
            ["<|im_start|>", "<|im_end|>"].iter().all(|token| tokenizer.added_token(token).is_some());
        let fits =
            tokenizer.vocabulary_size() <= pewter_models::LanguageModel::read(encoder)?.config.vocabulary;
        let own = pipeline.tokenizer.as_deref().filter(|_| pipeline.has_own_tokenizer);
        let padding = own.map(stated_padding).transpose()?.flatten();
        let Some(padding) =
            tokenizer.added_token(padding.as_deref().unwrap_or(PADDING)).filter(|_| is_qwens && fits)
        else {
            return Err(pewter_formats::Error::Invalid(format!(
                "the tokenizer is not that of the text encoder {}; name Qwen3's tokenizer.json with --tokenizer",
                encoder.path().display()
            ))
            .into());
        };
        let ending = if pipeline.family.thinks { "" } else { NO_REASONING };
        let template = match own.map(ChatTemplate::from_folder) {
            // A template loses one last newline.
            None | Some(Err(pewter_text::Error::NoChatTemplate(_))) => {
                ChatTemplate::new("the image prompt", &format!("{TURN}{ending}\n"))
            }
            Some(own) => own,
        }?;
        Ok(Self { tokenizer, template, thinks: pipeline.family.thinks, padding })
    }

    /// `what` names the prompt in errors.
    pub fn tokens(&self, what: &str, prompt: &str) -> Result<Vec<u32>> {
        let too_long = |length: String| {
            Error::Invalid(format!(
                "{what} has {length}, but the model reads at most {MAX_TOKENS} tokens; shorten it"
            ))
        };
        if prompt.len() > MAX_BYTES {
            return Err(too_long(format!("{} bytes", prompt.len())));
        }
        let mut chat = Chat::default();
        chat.push("user", prompt);
        chat.variables.insert("enable_thinking".into(), self.thinks.into());
        let tokens = self.template.encode(&chat, &self.tokenizer).map_err(Error::from_text)?.tokens;
        if tokens.len() > MAX_TOKENS { Err(too_long(format!("{} tokens", tokens.len()))) } else { Ok(tokens) }
    }
}

/// The token that a tokenizer's folder pads with. Flux.2 reads the padding too.
fn stated_padding(folder: &Path) -> Result<Option<String>> {
    let file = folder.join("tokenizer_config.json");
    if !file.exists() {
        return Ok(None);
    }
    let config = read_json(&file)?;
    if config["padding_side"] == "left" {
        return Err(pewter_formats::Error::Unsupported(format!(
            "{} has \"padding_side\": \"left\", which is not supported; name Qwen3's own tokenizer.json with --tokenizer",
            file.display()
        ))
        .into());
    }
    let token = &config["pad_token"];
    Ok(token.as_str().or(token["content"].as_str()).map(String::from))
}
