//! Mistral's calls, which follow `[TOOL_CALLS]`, and its reasoning in `[THINK]...[/THINK]`.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Dialect, ReasoningTags};
use crate::Tool;
use crate::grammar::{Entry, Lark, Offer, quote};
use crate::reply::call::{Call, Framing, json_calls};
use crate::reply::reader::{Reader, Reading, require};

const OPEN: &str = "[TOOL_CALLS]";
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";
static THINK: ReasoningTags =
    ReasoningTags { open: "[THINK]", label: "", close: "[/THINK]", are_tokens: true, closing_call: None };

/// Each generation of its tokenizer has a form. The parser reads all three.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Mistral {
    /// `[{"name": "f", "arguments": {...}, "id": "a1b2c3d4e"}]`, up to Nemo and Small 3.1.
    List,
    /// `f[CALL_ID]a1b2c3d4e[ARGS]{...}`, in Small 3.2.
    WithIds,
    /// `f[ARGS]{...}`, in Devstral, Magistral and Ministral 3.
    Plain,
}

impl Dialect for Mistral {
    fn spellings(&self) -> &'static [&'static str] {
        match self {
            Self::List => &[r#"[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}"#],
            Self::WithIds => &[r#"[TOOL_CALLS]probe[CALL_ID]call00001[ARGS]{"key":"value"}"#],
            Self::Plain => &[r#"[TOOL_CALLS]probe[ARGS]{"key":"value"}"#],
        }
    }

    fn openers(&self) -> &'static [&'static str] {
        &[OPEN]
    }

    fn tags(&self) -> &'static [&'static str] {
        &[OPEN, ID, ARGUMENTS, "[THINK]", "[/THINK]"]
    }

    fn has_token_tags(&self) -> bool {
        true
    }

    fn reasoning(&self) -> &'static ReasoningTags {
        &THINK
    }

    fn read<'a>(&self, reader: &'a mut Reader, tools: &'a [Tool]) -> Reading<'a> {
        Box::pin(async move {
            require(reader.take(OPEN).await)?;
            reader.blank().await;
            if reader.sees_any(&["[", "{"]).await {
                return json_calls(reader, tools, Framing::Tagged).await;
            }
            let is_in_name = |next| !"[{\n".contains(next);
            let mut call = Call::new(tools, &reader.span(is_in_name).await)?;
            if reader.word(ID).await {
                reader.span(is_in_name).await;
            }
            reader.word(ARGUMENTS).await;
            call.arguments(reader).await?;
            call.finish(reader)
        })
    }

    fn grammar(&self, lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
        let id = lark.terminal("/[0-9A-Za-z]{9}/");
        let mut call = |offer: &Offer| {
            let (name, arguments) = (quote(offer.name), lark.arguments(offer));
            if *self == Self::List {
                let head = quote(&format!(r#"{{"name": {name}, "arguments": "#));
                return format!(r#"{head} {arguments} (", \"id\": \"" {id} "\"")? "}}""#);
            }
            let id = if *self == Self::WithIds { format!("({} {id})?", lark.tag(ID)) } else { String::new() };
            format!("{name} {id} {} {arguments}", lark.tag(ARGUMENTS))
        };
        let calls = Vec::from_iter(offers.iter().map(&mut call));
        let call = lark.rule(&calls.join(" | "));
        let rule = match self {
            Self::List => format!(r#"/ ?\[/ {call} {} "]""#, lark.more_calls(&format!(r#"", " {call}"#))),
            _ => format!("{call} {}", lark.more_calls(&format!("{} {call}", lark.tag(OPEN)))),
        };
        vec![Entry { opener: OPEN, rule }]
    }

    /// Its templates insist on ids of nine letters or digits.
    fn history(&self, mut messages: Vec<Value>) -> Vec<Value> {
        let mut numbers = HashMap::new();
        let mut rename = |id: &mut Value| {
            let next = numbers.len() + 1;
            *id = json!(format!("call{:05}", numbers.entry(id.take()).or_insert(next)));
        };
        for message in messages.iter_mut().filter(|message| message.is_object()) {
            if message["role"] == "tool" {
                rename(&mut message["tool_call_id"]);
            }
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            calls.for_each(|call| rename(&mut call["id"]));
        }
        messages
    }
}
