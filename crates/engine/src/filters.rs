//! From a reply's tokens to its pieces.

use std::collections::VecDeque;

use pewter_text::{Decoder, End, Parsed, ReplyParser, StopStrings};

use crate::{Error, Piece, Result};

/// What turns tokens into pieces, in order.
pub(crate) struct Filters {
    pub decoder: Decoder,
    pub parser: ReplyParser,
    pub stop: StopStrings,
    pub streams_calls: bool,
    /// The reply ends with this many calls.
    pub max_calls: usize,
    pub calls_made: usize,
}

impl Filters {
    /// Adds the pieces that a token completes.
    pub fn push(&mut self, token: u32, pieces: &mut VecDeque<Piece>) -> Result<()> {
        let parts = self.parser.push(&self.decoder.push(token));
        self.pass(parts, pieces)
    }

    /// Adds all that was held back.
    pub fn finish(&mut self, end: End, pieces: &mut VecDeque<Piece>) -> Result<()> {
        let mut parts = self.parser.push(&self.decoder.finish());
        parts.extend(self.parser.finish(end));
        self.pass(parts, pieces)?;
        pieces.extend(text_piece(self.stop.finish()));
        Ok(())
    }

    /// Whether the reply must end here, though the model would go on.
    pub fn is_over(&self) -> bool {
        self.stop.is_stopped() || self.calls_made == self.max_calls
    }

    fn pass(&mut self, parts: Vec<Parsed>, pieces: &mut VecDeque<Piece>) -> Result<()> {
        for part in parts {
            match part {
                _ if self.is_over() => break,
                Parsed::Reasoning(text) => pieces.push_back(Piece::Reasoning(text)),
                Parsed::Text(text) => pieces.extend(text_piece(self.stop.push(&text))),
                Parsed::CallName(_) | Parsed::CallArguments(_) if !self.streams_calls => {}
                Parsed::CallName(name) => {
                    pieces.extend(text_piece(self.stop.finish()).into_iter().chain([Piece::CallName(name)]));
                }
                Parsed::CallArguments(json) => pieces.push_back(Piece::CallArguments(json)),
                Parsed::Call(call) => {
                    pieces.extend(text_piece(self.stop.finish()).into_iter().chain([Piece::ToolCall(call)]));
                    self.calls_made += 1;
                }
                Parsed::SetTooSmall => {
                    return Err(Error::Invalid(
                        "the model repeated items of a list with uniqueItems, which left fewer than its minItems; \
                         ask again, or lower minItems"
                            .into(),
                    ));
                }
            }
        }
        Ok(())
    }
}

fn text_piece(text: String) -> Option<Piece> {
    (!text.is_empty()).then_some(Piece::Text(text))
}
