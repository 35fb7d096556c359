//! What limits a reply's draws: a grammar, and a budget for its reasoning.

use std::collections::VecDeque;
use std::sync::Arc;

use pewter_text::{Decoder, EncodeOptions, Grammar, ReasoningTags, Thinking, Tokenizer};

use crate::scheduler::Constraint;
use crate::{Error, Result};

pub(crate) struct ReplyLimits {
    pub grammar: Option<Grammar>,
    /// None once the reasoning is over.
    pub budget: Option<ReasoningBudget>,
}

impl Constraint for ReplyLimits {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let allowed = self.grammar.as_mut().map(Grammar::mask).transpose().map_err(Error::from_text)?;
        let Some(token) = self.budget.as_ref().and_then(ReasoningBudget::forced) else { return Ok(allowed) };
        let (word, bit) = (token as usize / 32, 1 << (token % 32));
        // A call that a grammar is enforcing is not broken off.
        if allowed.as_ref().is_some_and(|allowed| allowed.get(word).is_none_or(|bits| bits & bit == 0)) {
            return Ok(allowed);
        }
        Ok(Some((0..=word).map(|index| if index == word { bit } else { 0 }).collect()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.budget.take_if(|budget| !budget.accept(token));
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.accept(token).map_err(Error::from_text))
    }

    fn free_draws(&self) -> usize {
        if self.grammar.is_some() { 0 } else { self.budget.as_ref().map_or(usize::MAX, |budget| budget.left) }
    }
}

/// Closes the reasoning that starts a reply once it has had its tokens.
pub(crate) struct ReasoningBudget {
    tags: &'static ReasoningTags,
    decoder: Decoder,
    text: String,
    is_open: bool,
    left: usize,
    /// Whether the last token ended a character, so that the tag may follow.
    is_between_characters: bool,
    /// What is yet to be written of the closing tag.
    closing: VecDeque<u32>,
}

impl ReasoningBudget {
    /// None if the reply cannot reason.
    pub fn new(tokens: usize, thinking: Thinking, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let (Thinking::Optional(tags) | Thinking::Open(tags)) = thinking else { return Ok(None) };
        let closing = tokenizer
            .encode(&format!("\n{}", tags.close), EncodeOptions { add_bos: false, parse_special: true })?;
        Ok(Some(Self {
            tags,
            decoder: tokenizer.decoder(),
            text: String::new(),
            is_open: matches!(thinking, Thinking::Open(_)),
            left: tokens,
            is_between_characters: true,
            closing: closing.into(),
        }))
    }

    fn forced(&self) -> Option<u32> {
        self.closing.front().copied().filter(|_| self.is_open && self.left == 0 && self.is_between_characters)
    }

    /// Says whether the reply is still reasoning, or may yet begin to.
    fn accept(&mut self, token: u32) -> bool {
        if self.forced() == Some(token) {
            self.closing.pop_front();
            return !self.closing.is_empty();
        }
        self.text += &self.decoder.push(token);
        self.is_between_characters = self.decoder.clone().finish().is_empty();
        if !self.is_open {
            let start = self.text.trim_start();
            self.is_open = start.starts_with(self.tags.open);
            if !self.is_open {
                return self.tags.open.starts_with(start);
            }
        } else {
            self.left = self.left.saturating_sub(1);
        }
        let is_closed =
            self.tags.closing_call.iter().chain([&self.tags.close]).any(|tag| self.text.contains(tag));
        // Only a tag that has begun needs to be remembered.
        self.text
            .drain(..self.text.floor_char_boundary(self.text.len().saturating_sub(self.tags.close.len())));
        !is_closed
    }
}
