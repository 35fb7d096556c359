//! From a reply's tokens to its pieces.

use std::collections::VecDeque;

use pewter_text::{CallParser, Decoder, Parsed, ReasoningSplitter, Split, StopStrings};

use crate::Piece;

/// What turns tokens into pieces, in order.
pub(crate) struct Filters {
    pub decoder: Decoder,
    pub reasoning: Option<ReasoningSplitter>,
    pub calls: Option<CallParser>,
    pub stop: StopStrings,
    /// The reply ends with this many calls.
    pub max_calls: usize,
    pub calls_made: usize,
}

impl Filters {
    /// Adds the pieces that a token completes, or with `None` all that was held back.
    pub fn push(&mut self, token: Option<u32>, pieces: &mut VecDeque<Piece>) {
        let is_last = token.is_none();
        let text = match token {
            Some(token) => self.decoder.push(token),
            None => self.decoder.finish(),
        };
        let Split { reasoning, answer } = self.split(text, is_last);
        pieces.extend((!reasoning.is_empty()).then_some(Piece::Reasoning(reasoning)));
        let text_piece = |text: String| (!text.is_empty()).then_some(Piece::Text(text));
        for part in self.parse(answer, is_last) {
            match part {
                _ if self.is_over() => break,
                Parsed::Text(text) => pieces.extend(text_piece(self.stop.push(&text))),
                Parsed::Call(call) => {
                    pieces.extend(text_piece(self.stop.finish()));
                    pieces.push_back(Piece::ToolCall(call));
                    self.calls_made += 1;
                }
            }
        }
        if is_last {
            pieces.extend(text_piece(self.stop.finish()));
        }
    }

    /// Whether the reply must end here, though the model would go on.
    pub fn is_over(&self) -> bool {
        self.stop.is_stopped() || self.calls_made == self.max_calls
    }

    fn split(&mut self, text: String, is_last: bool) -> Split {
        let Some(splitter) = &mut self.reasoning else {
            return Split { reasoning: String::new(), answer: text };
        };
        let mut split = splitter.push(&text);
        if is_last {
            let rest = splitter.finish();
            split.reasoning += &rest.reasoning;
            split.answer += &rest.answer;
        }
        split
    }

    fn parse(&mut self, answer: String, is_last: bool) -> Vec<Parsed> {
        let Some(parser) = &mut self.calls else { return vec![Parsed::Text(answer)] };
        let mut parts = parser.push(&answer);
        if is_last {
            parts.extend(parser.finish());
        }
        parts
    }
}
