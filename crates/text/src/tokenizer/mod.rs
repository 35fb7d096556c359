//! Byte-pair encoding, as `tokenizer.json` and GGUF files describe it.
//!
//! Text is cut at added tokens, normalised, cut into words, and each word is merged into tokens.
//! Both file formats fill in the same parts. The `tokenizers` crate is not used: it cannot merge by score
//! as a GGUF's SentencePiece vocabulary does, and it takes about twice as long to load a large vocabulary.

mod added;
mod gguf;
mod json;
mod merge;
mod pattern;
mod pretokenize;
mod steps;
mod vocabulary;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use pewter_formats::gguf::Metadata;

use crate::dialects::harmony;
use crate::{Decoder, Error, Result, dialects};
use added::{AddedTokens, Piece};
use merge::{Merger, Scratch};
use pattern::Pattern;
use steps::{Delimiter, Step};
use vocabulary::{SPACE_MARK, Vocabulary};

/// Tokens that end a turn or a text in the chat formats in use, whichever one a file calls EOS.
const END_TEXTS: [&str; 13] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    // Gemma 4 writes this after its calls, and waits for their results.
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
];

/// Restores in a piece of text what was hidden from the search for control tokens.
type Reveal<'a> = dyn Fn(&str) -> Cow<str> + 'a;

/// Turns text into token ids and back. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    vocabulary: Vocabulary,
    added: AddedTokens,
    steps: Vec<Step>,
    merger: Merger,
    /// `bos_token`, `eos_token` and the like, as chat templates know them.
    named: BTreeMap<String, u32>,
    end_tokens: Vec<u32>,
    /// What [`EncodeOptions::add_bos`] puts first.
    added_bos: Option<u32>,
    /// What the files ask to have after a text, as embedding models do.
    appended: Option<u32>,
    /// Whether a chat gets that token even when its template writes none.
    chat_needs_bos: bool,
    /// Whether the space that encoding puts before a text is taken off again.
    strips_leading_space: bool,
}

/// The default encodes the text alone, all of it as text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct EncodeOptions {
    /// Start with BOS if the model is used to one, and the text does not already.
    pub add_bos: bool,
    /// Read text such as `<|im_end|>` as the control token that it spells.
    pub parse_special: bool,
}

impl Tokenizer {
    /// Reads a folder's `tokenizer.json`, with its `tokenizer_config.json` and `special_tokens_map.json`.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let file = folder.join("tokenizer.json");
        if file.exists() {
            pewter_formats::refuse_irregular(&file)?;
            return Self::from_file(&file);
        }
        let older = ["tokenizer.model", "vocab.json", "tekken.json"];
        Err(Error::Invalid(match older.into_iter().find(|name| folder.join(name).exists()) {
            Some(older) => format!(
                "{} has {older} but no tokenizer.json; make one with transformers \
                 (AutoTokenizer.from_pretrained(folder).save_pretrained(folder)), or use a GGUF of the model",
                folder.display()
            ),
            None => format!("{} has no tokenizer.json; copy the model's into it", folder.display()),
        }))
    }

    /// Reads a `tokenizer.json` under any name, with the configs beside it.
    pub fn from_file(file: &Path) -> Result<Self> {
        json::load(file).and_then(Self::new)
    }

    /// Reads the vocabulary that a GGUF file holds.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self> {
        gguf::load(metadata).and_then(Self::new)
    }

    /// Whether [`Self::from_gguf`] knows this kind of tokenizer. It builds no tables.
    pub fn check_gguf(metadata: &Metadata) -> Result<()> {
        gguf::check(metadata)
    }

    fn new(mut parts: Parts) -> Result<Self> {
        // SentencePiece merges a text as one word. Where no merge can cross a space, merging word by word
        // gives the same tokens, in linear time.
        let Merger { byte_tokens, whole_words, .. } = &parts.merger;
        if !byte_tokens.is_empty() && !whole_words && parts.vocabulary.ends_tokens_at_spaces() {
            let spaces = Pattern::new(&format!("{SPACE_MARK}+"))?;
            parts.steps.push(Step::Split(spaces, Delimiter::MergedWithNext));
        }
        // A reply in channels goes on after each of its messages.
        let goes_on = |text: &str| text == harmony::END && parts.added.id(harmony::CHANNEL).is_some();
        let by_text = END_TEXTS.iter().filter(|text| !goes_on(text)).filter_map(|text| parts.added.id(text));
        parts.end_tokens.extend(by_text.filter(|&id| parts.vocabulary.is_control(id)));
        parts.end_tokens.extend(parts.named.get("eos_token"));
        parts.end_tokens.sort_unstable();
        parts.end_tokens.dedup();
        Ok(Self(Arc::new(parts)))
    }

    pub fn encode(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>> {
        let mut tokens = self.encode_with(text, options.parse_special, &|text| text.into())?;
        if let Some(bos) = self.0.added_bos.filter(|bos| options.add_bos && tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    /// Encodes a rendered chat.
    pub(crate) fn encode_chat(&self, text: &str, reveal: &Reveal) -> Result<Vec<u32>> {
        let mut tokens = self.encode_with(text, true, reveal)?;
        // A template may let white space slip out before its BOS.
        let first = tokens.iter().find(|&&id| !self.token_bytes(id).trim_ascii().is_empty());
        if let Some(bos) = self.0.added_bos.filter(|bos| self.0.chat_needs_bos && first != Some(bos)) {
            tokens.insert(0, bos);
        }
        Ok(tokens)
    }

    fn encode_with(&self, text: &str, parse_special: bool, reveal: &Reveal) -> Result<Vec<u32>> {
        let Parts { vocabulary, added, steps, merger, .. } = &*self.0;
        let (mut tokens, mut scratch) = (Vec::new(), Scratch::default());
        for (index, piece) in added.split(text, parse_special).into_iter().enumerate() {
            match piece {
                Piece::Token(id) => tokens.push(id),
                Piece::Text(text) => steps::words(steps, &reveal(text), index == 0, &mut |word| {
                    merger.encode(vocabulary, word, &mut scratch, &mut tokens);
                })?,
            }
        }
        Ok(tokens)
    }

    /// The text of a whole sequence, without its control tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let mut decoder = self.decoder();
        let text: String = tokens.iter().map(|&token| decoder.push(token)).collect();
        text + &decoder.finish()
    }

    /// A decoder for a text of its own, such as a chat reply: SentencePiece's leading space is dropped.
    pub fn decoder(&self) -> Decoder {
        Decoder::new(self.clone(), self.0.strips_leading_space)
    }

    /// A decoder for what follows a raw prompt: a leading space is kept if the prompt has any text.
    pub fn decoder_after(&self, prompt: &[u32]) -> Decoder {
        let is_start = prompt.iter().all(|&token| self.visible_bytes(token).is_empty());
        Decoder::new(self.clone(), self.0.strips_leading_space && is_start)
    }

    /// One more than the highest id. A model's embedding table may be larger.
    pub fn vocabulary_size(&self) -> usize {
        self.0.vocabulary.len()
    }

    /// What a token stands for, which need not be whole characters. A control token gives its
    /// spelling, and an id that the vocabulary lacks gives nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.vocabulary.bytes(id)
    }

    /// Whether a token is markup, such as BOS or `<|im_end|>`, which decoding leaves out.
    pub fn is_control(&self, id: u32) -> bool {
        self.0.vocabulary.is_control(id)
    }

    /// The id of a control token or another added token, by its spelling.
    pub fn added_token(&self, text: &str) -> Option<u32> {
        self.0.added.id(text)
    }

    pub fn bos(&self) -> Option<u32> {
        self.0.named.get("bos_token").copied().or(self.0.added_bos)
    }

    /// Whether [`EncodeOptions::add_bos`] has an effect.
    pub fn adds_bos(&self) -> bool {
        self.0.added_bos.is_some()
    }

    /// The token that the files ask to have after a text. Encoding never adds it, as a prompt must stay open.
    pub fn appended_token(&self) -> Option<u32> {
        self.0.appended
    }

    pub fn eos(&self) -> Option<u32> {
        self.0.named.get("eos_token").copied()
    }

    /// EOS and the end-of-turn tokens, in ascending order. A model's configs may name more.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }

    /// What decoding shows of a token. The tags of reasoning and of tool calls show even where a file marks
    /// them as control tokens, since the reply is split at them.
    pub(crate) fn visible_bytes(&self, id: u32) -> &[u8] {
        let bytes = self.token_bytes(id);
        let is_tag = || dialects::is_tag(bytes) && !self.end_tokens().contains(&id);
        if self.is_control(id) && !is_tag() { &[] } else { bytes }
    }

    pub(crate) fn strips_leading_space(&self) -> bool {
        self.0.strips_leading_space
    }

    /// `bos_token` and the like, with their spellings.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, String)> {
        let spelling = |id| String::from_utf8_lossy(self.token_bytes(id)).into_owned();
        self.0.named.iter().map(move |(name, &id)| (name.as_str(), spelling(id)))
    }

    /// The offsets in a message where markup starts, or would if the right text came next.
    pub(crate) fn markup_starts(&self, text: &str) -> Vec<usize> {
        self.0.added.markup_starts(text)
    }
}

/// The id that a file gives the token `name`, if a vocabulary of `size` has it.
fn checked_id(file: &str, name: &str, id: i64, size: usize) -> Result<u32> {
    let known = u32::try_from(id).ok().filter(|&id| (id as usize) < size);
    known.ok_or_else(|| Error::damaged(file, format!("its {name} token is {id}, of {size} tokens")))
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("size", &self.vocabulary_size()).finish_non_exhaustive()
    }
}
