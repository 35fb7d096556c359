//! Tokens to text, as they are generated.

use crate::Tokenizer;

/// Decodes one sequence. The pieces that it returns add up to [`Tokenizer::decode`] of the whole.
#[derive(Debug, Clone)]
pub struct Decoder {
    tokenizer: Tokenizer,
    /// The first bytes of a character.
    pending: Vec<u8>,
    strip_space: bool,
}

impl Decoder {
    pub(crate) fn new(tokenizer: Tokenizer, strip_space: bool) -> Self {
        Self { tokenizer, pending: Vec::new(), strip_space }
    }

    /// The characters that this token completes. Bytes that can never be one give U+FFFD; control
    /// tokens and ids past the vocabulary give nothing.
    pub fn push(&mut self, token: u32) -> String {
        let mut bytes = self.tokenizer.visible_bytes(token);
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if is_unfinished { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.pending[..ready]).into_owned();
        self.pending.drain(..ready);
        text
    }

    /// U+FFFD if the sequence ended inside a character, else nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
