//! Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {"key": "text"}}</tool_call>`.

use super::{Dialect, ReasoningTags, xml};
use crate::Tool;
use crate::grammar::{Entry, Lark, Offer, quote};
use crate::reply::reader::{Reader, Reading};

pub(crate) const OPEN: &str = "<tool_call>";
pub(crate) const CLOSE: &str = "</tool_call>";
pub(crate) static THINK: ReasoningTags =
    ReasoningTags { open: "<think>", label: "", close: "</think>", are_tokens: false, closing_call: None };

#[derive(Debug)]
pub(crate) struct Hermes;

impl Dialect for Hermes {
    fn spellings(&self) -> &'static [&'static str] {
        &[
            r#"<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>"#,
            r#"<tool_call>{"arguments":{"key":"value"},"name":"probe"}</tool_call>"#,
        ]
    }

    fn openers(&self) -> &'static [&'static str] {
        &[OPEN]
    }

    fn tags(&self) -> &'static [&'static str] {
        &[OPEN, CLOSE, "<think>", "</think>"]
    }

    /// Qwen's models mix the two forms that go between these tags.
    fn read<'a>(&self, reader: &'a mut Reader, tools: &'a [Tool]) -> Reading<'a> {
        xml::Xml.read(reader, tools)
    }

    fn grammar(&self, lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
        let mut call = |offer: &Offer| {
            let head = format!("\n{{\"name\": {}, \"arguments\": ", quote(offer.name));
            format!("{} {} {}", quote(&head), lark.arguments(offer), quote(&format!("}}\n{CLOSE}")))
        };
        let calls = Vec::from_iter(offers.iter().map(&mut call));
        vec![tagged(lark, &calls.join(" | "))]
    }
}

/// `call` is the rule for what follows the opening tag.
pub(super) fn tagged(lark: &mut Lark, call: &str) -> Entry {
    let call = lark.rule(call);
    let more = lark.more_calls(&format!("{} {call}", quote(&format!("\n{OPEN}"))));
    Entry { opener: OPEN, rule: format!("{call} {more}") }
}
