use std::fmt;

use crate::Result;
use crate::error::from_engine;

/// A reply as it is written: an iterator of its pieces. It ends after an error.
#[must_use = "the model runs only as its reply is read"]
pub struct Reply(pub(crate) pewter_engine::Reply);

/// The next part of a [`Reply`]. It is never empty and never splits a character.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Piece {
    /// Part of the answer.
    Text(String),
    /// Part of what a reasoning model thinks before it answers.
    Reasoning(String),
}

/// Why a [`Reply`] ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended it, or wrote a stop string.
    Stop,
    /// It was cut at the request's limit or at the end of the context.
    Length,
}

impl Reply {
    /// Reads the rest of the answer, without the reasoning.
    pub fn text(&mut self) -> Result<String> {
        let answer = self.filter_map(|piece| match piece {
            Ok(Piece::Text(text)) => Some(Ok(text)),
            Ok(Piece::Reasoning(_)) => None,
            Err(error) => Some(Err(error)),
        });
        answer.collect()
    }

    /// As [`Iterator::next`], but asks `cancelled` between the model's steps, of which a long prompt takes
    /// many before the first piece. If it says so, the reply ends with
    /// [`Cancelled`](crate::ErrorKind::Cancelled).
    pub fn next_unless(&mut self, mut cancelled: impl FnMut() -> bool) -> Option<Result<Piece>> {
        Some(match self.0.next_unless(&mut cancelled)? {
            Ok(pewter_engine::Piece::Text(text)) => Ok(Piece::Text(text)),
            Ok(pewter_engine::Piece::Reasoning(text)) => Ok(Piece::Reasoning(text)),
            Ok(_) => unreachable!("a request cannot offer tools"),
            Err(error) => Err(from_engine(error)),
        })
    }

    /// Why it ended, or `None` while it goes on and after an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.0.finish().map(|finish| if finish.is_cut() { FinishReason::Length } else { FinishReason::Stop })
    }

    /// The number of tokens in the prompt, with those that the chat template added.
    pub fn prompt_tokens(&self) -> usize {
        self.0.prompt_tokens()
    }

    /// How many of the prompt's tokens an earlier request had already computed. It is 0 until the first
    /// piece has been read.
    pub fn cached_tokens(&self) -> usize {
        self.0.cached_tokens()
    }

    /// How many tokens [lookup](crate::LoadOptions::lookup) or a [draft model](crate::LoadOptions::draft) has
    /// guessed so far.
    pub fn drafted_tokens(&self) -> usize {
        self.0.drafts().drafted as usize
    }

    /// How many of the guessed tokens were right.
    pub fn accepted_tokens(&self) -> usize {
        self.0.drafts().accepted as usize
    }

    /// The ids of the tokens written so far, without the end token.
    pub fn tokens(&self) -> &[u32] {
        self.0.tokens()
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_unless(|| false)
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Reply").field("tokens", &self.tokens().len()))
            .field("finish_reason", &self.finish_reason())
            .finish_non_exhaustive()
    }
}
