//! LFM2 and LFM2.5, which call as Python does: `<|tool_call_start|>[f(key="text", count=2)]<|tool_call_end|>`.

use serde_json::Value;

use super::{Dialect, GENERIC, show_calls};
use crate::Tool;
use crate::chat::python::to_json;
use crate::grammar::keywords::{self, Property};
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::{Call, Framing, json_calls};
use crate::reply::json::{self, quote};
use crate::reply::reader::{Read, Reader, require};

const OPEN: &str = "<|tool_call_start|>";
const CLOSE: &str = "<|tool_call_end|>";
/// What ends a tool's name or a keyword.
const PUNCTUATION: &str = "()[]=,<\"'\n";

pub(super) const LFM: Dialect = Dialect {
    name: "LFM",
    spellings: &[
        r#"<|tool_call_start|>[probe(key="value")]<|tool_call_end|>"#,
        "<|tool_call_start|>[probe(key='value')]<|tool_call_end|>",
    ],
    openers: &[OPEN],
    tags: &[OPEN, CLOSE],
    has_token_tags: true,
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar,
    fill: |context, template| {
        if template.contains("List of tools: ") {
            show_calls(context, template, write);
        }
    },
    ..*GENERIC
};

async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
    require(reader.take(OPEN).await)?;
    reader.word("[").await;
    loop {
        reader.blank().await;
        // It writes JSON if the system's message asks for that.
        if reader.sees("{").await {
            json_calls(reader, tools, Framing::Tagged).await?;
        } else {
            call(reader, tools).await?;
        }
        if !reader.word(",").await {
            break;
        }
    }
    reader.word("]").await;
    reader.word(CLOSE).await;
    Ok(())
}

async fn name(reader: &mut Reader, end: &str) -> Read<String> {
    reader.blank().await;
    let name = reader.span(|next| !PUNCTUATION.contains(next)).await;
    require(reader.take(end).await).map(|()| name.trim().into())
}

async fn call(reader: &mut Reader, tools: &[Tool]) -> Read {
    let mut call = Call::new(tools, &name(reader, "(").await?)?;
    let is_unpacked = reader.word("**").await;
    if is_unpacked {
        call.arguments(reader).await?;
    }
    while !reader.word(")").await {
        require(!is_unpacked && (call.keys.is_empty() || reader.word(",").await))?;
        if reader.word(")").await {
            break;
        }
        let key = name(reader, "=").await?;
        reader.out.write(&format!("{}{}:", if call.keys.is_empty() { "{" } else { "," }, quote(&key)));
        call.begin(reader, &key);
        let types = call.types.property(&key);
        reader.blank().await;
        if reader.sees_any(&["\"", "'", "[", "{"]).await {
            json::value(reader, &types, 0).await?;
        } else {
            let word = reader.span(|next| !PUNCTUATION.contains(next)).await;
            reader.out.write(&json::typed(word.trim(), &types)?);
        }
    }
    call.finish(reader)
}

fn write(calls: Vec<Value>) -> String {
    let keyword = |(key, value): (&String, &Value)| match value {
        Value::Null => format!("{key}=None"),
        Value::Bool(is_true) => format!("{key}={}", if *is_true { "True" } else { "False" }),
        other => format!("{key}={}", to_json(other)),
    };
    let call = |call: &Value| {
        let keywords = Vec::from_iter(call["arguments"].as_object().into_iter().flatten().map(keyword));
        format!("{}({})", call["name"].as_str().unwrap_or_default(), keywords.join(", "))
    };
    format!("{OPEN}[{}]{CLOSE}", Vec::from_iter(calls.iter().map(call)).join(", "))
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let call = lark.any_of(offers, |lark, offer| {
        let arguments = match &offer.schema {
            // Where keywords cannot hold the schema, JSON is unpacked in their place.
            Some(schema) => keywords_rule(lark, offer, schema)
                .unwrap_or_else(|| format!(r#""**" {}"#, lark.arguments(offer))),
            None => {
                let value = format!(r"({} | /True|False|None|'([^'\\]|\\.)*'/)", lark.any_json());
                let keyword = lark.rule(&format!(r"/[\w-]+=/ {value}"));
                format!(r#"({keyword} (", " {keyword})*)?"#)
            }
        };
        format!(r#"{} {arguments} ")""#, quote(&format!("{}(", offer.name)))
    });
    vec![Entry {
        opener: OPEN,
        rule: format!(r#""[" {} "]" {}"#, lark.calls(&call, r#"", ""#), lark.tag(CLOSE)),
    }]
}

fn keywords_rule(lark: &mut Lark, offer: &Offer, schema: &Value) -> Option<String> {
    let (keywords, mut members) = (offer.resolved(schema)?, Vec::new());
    for Property { name, schema, is_required } in keywords::properties(&keywords)? {
        if name.contains(|letter| PUNCTUATION.contains(letter)) {
            return None;
        }
        let is_boolean = offer.resolved(schema).is_some_and(|it| keywords::is_only(&it, "boolean", &[]));
        let value = if is_boolean { "/[Tt]rue|[Ff]alse/".into() } else { lark.json(offer, schema)? };
        members.push((format!("{} {value}", quote(&format!("{name}="))), is_required));
    }
    Some(lark.members(members, ", "))
}
