//! Mistral's calls, which follow `[TOOL_CALLS]`, and its reasoning in `[THINK]...[/THINK]`.
//! Each generation of its tokenizer has a form of calls, and one parser reads all three.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Dialect, GENERIC, ReasoningTags};
use crate::Tool;
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::{Call, Framing, json_calls};
use crate::reply::json::quote;
use crate::reply::reader::{Read, Reader, require};

const OPEN: &str = "[TOOL_CALLS]";
const ID: &str = "[CALL_ID]";
const ARGUMENTS: &str = "[ARGS]";
const ID_PATTERN: &str = "/[0-9A-Za-z]{9}/";
const THINK: ReasoningTags =
    ReasoningTags { open: "[THINK]", close: "[/THINK]", are_tokens: true, ..ReasoningTags::THINK };

/// `f[ARGS]{...}`, in Devstral, Magistral and Ministral 3.
pub(super) const PLAIN: Dialect = Dialect {
    name: "Mistral",
    reasoning: &THINK,
    spellings: &[r#"[TOOL_CALLS]probe[ARGS]{"key":"value"}"#],
    openers: &[OPEN],
    tags: &[OPEN, ID, ARGUMENTS, THINK.open, THINK.close],
    has_token_tags: true,
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar: |lark, offers| grammar(lark, offers, false),
    history,
    ..*GENERIC
};

/// `f[CALL_ID]a1b2c3d4e[ARGS]{...}`, in Small 3.2.
pub(super) const WITH_IDS: Dialect = Dialect {
    name: "Mistral with ids",
    spellings: &[r#"[TOOL_CALLS]probe[CALL_ID]call00001[ARGS]{"key":"value"}"#],
    grammar: |lark, offers| grammar(lark, offers, true),
    ..PLAIN
};

/// `[{"name": "f", "arguments": {...}, "id": "a1b2c3d4e"}]`, up to Nemo and Small 3.1.
pub(super) const LIST: Dialect = Dialect {
    name: "Mistral with a list",
    spellings: &[r#"[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}"#],
    grammar: list_grammar,
    ..PLAIN
};

async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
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
}

fn grammar(lark: &mut Lark, offers: &[Offer], has_ids: bool) -> Vec<Entry> {
    let id =
        if has_ids { format!("({} {})?", lark.tag(ID), lark.terminal(ID_PATTERN)) } else { String::new() };
    let call = lark.any_of(offers, |lark, offer| {
        format!("{} {id} {} {}", quote(offer.name), lark.tag(ARGUMENTS), lark.arguments(offer))
    });
    vec![Entry { opener: OPEN, rule: lark.calls(&call, &lark.tag(OPEN)) }]
}

fn list_grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let end = format!(r#" (", \"id\": \"" {} "\"")? "}}""#, lark.terminal(ID_PATTERN));
    let call = lark.any_of(offers, |lark, offer| lark.json_call("", offer, "arguments") + &end);
    vec![Entry { opener: OPEN, rule: format!(r#"/ ?\[/ {} "]""#, lark.calls(&call, r#"", ""#)) }]
}

/// Its templates insist on ids of nine letters or digits.
fn history(mut messages: Vec<Value>) -> Vec<Value> {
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
