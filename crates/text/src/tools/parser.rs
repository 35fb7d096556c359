//! Separates a streamed answer's tool calls from its text.

use super::body::{self, Miss};
use super::{CallForm, OPEN, Tool, ToolCall, gemma};
use crate::stop::overlap;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parsed {
    /// Never empty.
    Text(String),
    Call(ToolCall),
}

/// Finds calls however the answer is cut into pieces. All else is text: a call that is malformed, cut
/// short or of an unknown tool too. Only the white space before a call and after the last is dropped.
#[derive(Debug, Clone)]
pub struct CallParser {
    form: CallForm,
    tools: Vec<Tool>,
    /// Whether a call may come after text.
    after_text: bool,
    held: String,
    has_text: bool,
    follows_call: bool,
}

impl CallParser {
    pub fn new(form: CallForm, tools: Vec<Tool>) -> Self {
        Self { form, tools, after_text: true, held: String::new(), has_text: false, follows_call: false }
    }

    /// For an answer that is either calls or JSON, in which nothing must be taken for a call.
    pub fn only_at_start(self) -> Self {
        Self { after_text: false, ..self }
    }

    pub fn push(&mut self, text: &str) -> Vec<Parsed> {
        self.held.push_str(text);
        self.advance(false)
    }

    /// What was held back.
    pub fn finish(&mut self) -> Vec<Parsed> {
        self.advance(true)
    }

    fn advance(&mut self, is_last: bool) -> Vec<Parsed> {
        let (opener, read): (_, fn(_, _) -> _) = match self.form {
            CallForm::Tagged | CallForm::Xml => (OPEN, body::tagged),
            CallForm::Gemma => (gemma::OPEN, gemma::call),
            CallForm::Llama3 => ("{", body::bare),
        };
        let (held, tools) = (std::mem::take(&mut self.held), std::mem::take(&mut self.tools));
        let (mut parsed, mut rest, mut searched) = (Vec::new(), held.as_str(), 0);
        // Where a call may yet start.
        let undecided = loop {
            let Some(start) = rest[searched..].find(opener).map(|at| searched + at) else {
                break rest.len() - if is_last { 0 } else { overlap(rest, opener) };
            };
            let before = self.without_gap(&rest[..start]);
            let may_call = self.after_text || !self.has_text && before.is_empty();
            match if may_call { read(&rest[start..], tools.as_slice()) } else { Err(Miss::Wrong) } {
                Ok((call, after)) => {
                    parsed.extend(self.text(before));
                    parsed.push(Parsed::Call(call));
                    (rest, searched, self.follows_call) = (after, 0, true);
                }
                Err(Miss::Unfinished) if !is_last => break start,
                Err(_) => searched = start + opener.len(),
            }
        };
        let ready = self.without_gap(&rest[..undecided]);
        let ready = if is_last && !(self.follows_call && ready.is_empty()) { rest } else { ready };
        parsed.extend(self.text(ready));
        self.held = if is_last { String::new() } else { rest[ready.len()..].into() };
        self.tools = tools;
        parsed
    }

    /// Without the end that would only set a call apart. Llama 3 puts `;` between calls.
    fn without_gap<'a>(&self, text: &'a str) -> &'a str {
        if self.follows_call && self.form == CallForm::Llama3 && text.trim() == ";" {
            return "";
        }
        text.trim_end()
    }

    fn text(&mut self, text: &str) -> Option<Parsed> {
        (!text.is_empty()).then(|| {
            (self.has_text, self.follows_call) = (true, false);
            Parsed::Text(text.into())
        })
    }
}
