//! How each family writes tool calls and reasoning.

use crate::reasoning::{CHANNEL_CLOSE, CHANNEL_OPEN};
use crate::tools::gemma;
use crate::{ReasoningForm, Tokenizer, reasoning, tools};

/// Whether a reply is split into reasoning, text and calls at a token that is spelled so.
pub(crate) fn is_tag(spelling: &[u8]) -> bool {
    let plain = [reasoning::OPEN, reasoning::CLOSE, tools::OPEN, tools::CLOSE];
    let gemma = [CHANNEL_OPEN, CHANNEL_CLOSE, gemma::OPEN, gemma::CLOSE, gemma::QUOTE];
    plain.iter().chain(&gemma).any(|tag| tag.as_bytes() == spelling)
}

impl Tokenizer {
    pub fn reasoning_form(&self) -> ReasoningForm {
        match [CHANNEL_OPEN, CHANNEL_CLOSE].iter().all(|tag| self.added_token(tag).is_some()) {
            true => ReasoningForm::Channel,
            false => ReasoningForm::Think,
        }
    }
}
