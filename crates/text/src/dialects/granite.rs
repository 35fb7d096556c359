//! Granite 3: `<|tool_call|>[{"name": "f", "arguments": {"key": "text"}}]`. Granite 4 writes as Hermes does.

use serde_json::Value;

use super::{Dialect, GENERIC, show_calls};
use crate::Tool;
use crate::chat::python::to_json;
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::{Framing, json_calls};
use crate::reply::reader::{Read, Reader, require};

const OPEN: &str = "<|tool_call|>";

pub(super) const GRANITE: Dialect = Dialect {
    name: "Granite",
    spellings: &[r#"<|tool_call|>[{"name":"probe","arguments":{"key":"value"}}]"#],
    openers: &[OPEN],
    tags: &[OPEN],
    has_token_tags: true,
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar,
    fill: |context, template| {
        if template.contains(OPEN) {
            show_calls(context, template, write);
        }
    },
    ..*GENERIC
};

async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
    require(reader.take(OPEN).await)?;
    json_calls(reader, tools, Framing::Tagged).await
}

fn write(calls: Vec<Value>) -> String {
    format!("{OPEN}{}", to_json(&calls.into()))
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let call = lark.any_of(offers, |lark, offer| lark.json_call("", offer, "arguments") + r#" "}""#);
    vec![Entry { opener: OPEN, rule: format!(r#""[" {} "]""#, lark.calls(&call, r#"", ""#)) }]
}
