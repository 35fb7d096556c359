//! Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {"key": "text"}}</tool_call>`.

use super::{Dialect, ReasoningTags, xml};
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::json::quote;

pub(crate) const OPEN: &str = "<tool_call>";
pub(crate) const CLOSE: &str = "</tool_call>";
const THINK: ReasoningTags = ReasoningTags::THINK;

pub(super) const HERMES: Dialect = Dialect {
    name: "Hermes",
    reasoning: &THINK,
    spellings: &[
        r#"<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>"#,
        r#"<tool_call>{"arguments":{"key":"value"},"name":"probe"}</tool_call>"#,
    ],
    openers: &[OPEN],
    tags: &[OPEN, CLOSE, THINK.open, THINK.close],
    has_token_tags: false,
    // Qwen's models mix the two forms that go between these tags.
    read: |reader, tools| Box::pin(xml::read(reader, tools)),
    grammar,
    has_result_messages: true,
    shows: |_| true,
    history: |messages| messages,
    fill: |_, _| (),
};

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let end = quote(&format!("}}\n{CLOSE}"));
    let call =
        lark.any_of(offers, |lark, offer| format!("{} {end}", lark.json_call("\n", offer, "arguments")));
    vec![tagged(lark, &call)]
}

/// `call` is the rule for what follows the opening tag.
pub(super) fn tagged(lark: &Lark, call: &str) -> Entry {
    Entry { opener: OPEN, rule: lark.calls(call, &quote(&format!("\n{OPEN}"))) }
}
