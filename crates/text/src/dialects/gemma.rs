//! Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,count:2}<tool_call|>`, and `<|channel>thought ...<channel|>`.
//!
//! Keys are bare, and a string stands between two tokens with nothing escaped. A grammar spells structure and plain
//! strings so, and leaves every other value to llguidance as JSON.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{Dialect, ReasoningTags};
use crate::Tool;
use crate::chat::history::is_result;
use crate::grammar::keywords::{self, Property};
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::Call;
use crate::reply::json::quote;
use crate::reply::reader::{Read, Reader, require};
use crate::tools::function;

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
pub(crate) const QUOTE: &str = "<|\"|>";
const CHANNEL: ReasoningTags = ReasoningTags {
    open: "<|channel>",
    label: "thought",
    close: "<channel|>",
    are_tokens: true,
    closing_call: Some(OPEN),
    has_channels: false,
};
const MAX_DEPTH: usize = 64;

pub(super) const GEMMA: Dialect = Dialect {
    name: "Gemma",
    reasoning: &CHANNEL,
    spellings: &[r#"<|tool_call>call:probe{key:<|"|>value<|"|>}<tool_call|>"#],
    openers: &[OPEN],
    tags: &[OPEN, CLOSE, QUOTE, CHANNEL.open, CHANNEL.close],
    has_token_tags: true,
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar,
    has_result_messages: false,
    shows,
    history,
    fill: |_, _| (),
};

async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
    require(reader.take(OPEN).await)?;
    reader.word("call:").await;
    let mut call = Call::new(tools, &reader.span(|next| !"{<\n".contains(next)).await)?;
    if !reader.word(CLOSE).await {
        call.arguments(reader).await?;
        while reader.word("}").await {}
        // Members after a brace that came too soon would be lost.
        require(reader.word(CLOSE).await || !reader.word(",").await)?;
    }
    call.finish(reader)
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let call = lark.any_of(offers, |lark, offer| {
        let arguments = match &offer.schema {
            Some(schema) => Values { lark, offer, references: HashMap::new() }.rule(schema, 0),
            None => Some(format!(r"/\{{(?s:.*)/ ({} /(?s:.*)/)*", lark.tag(QUOTE))),
        };
        let arguments = arguments.unwrap_or_else(|| lark.arguments(offer));
        format!("{} {arguments} {}", quote(&format!("call:{}", offer.name)), lark.tag(CLOSE))
    });
    vec![Entry { opener: OPEN, rule: lark.calls(&call, &lark.tag(OPEN)) }]
}

/// Its templates follow no reference or combination, and take a property such as `description` for a keyword.
fn shows(parameters: &Value) -> bool {
    let Some(members) = parameters.as_object() else { return true };
    let names = ["description", "type", "properties", "required", "nullable"];
    ["$ref", "allOf", "anyOf", "oneOf"].iter().all(|&keyword| !members.contains_key(keyword))
        && names.iter().all(|name| parameters["properties"].get(name).is_none())
        && members.values().all(shows)
}

/// Moves results into the message that called for them, where every release of the template finds them.
fn history(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if let Some(calls) = message["tool_calls"].as_array() {
            let results = std::iter::from_fn(|| messages.next_if(is_result));
            let with_ids = calls.iter().rev().filter(|call| call["id"] != "");
            let by_id: HashMap<_, _> = with_ids.map(|call| (&call["id"], call)).collect();
            let response = |(index, result): (usize, Value)| {
                let own = by_id.get(&result["tool_call_id"]).copied();
                let name = own.or(calls.get(index)).map_or(&result["name"], |call| &function(call)["name"]);
                json!({ "name": name.as_str().unwrap_or("unknown"), "response": result["content"] })
            };
            let responses = Vec::from_iter(results.enumerate().map(response));
            if !responses.is_empty() {
                message["tool_responses"] = responses.into();
            }
        }
        turns.push(message);
    }
    turns
}

/// Writes the rules for one tool's values. `None` from a method means that all its arguments must be JSON.
struct Values<'a, 'b> {
    lark: &'a mut Lark<'b>,
    offer: &'a Offer<'a>,
    references: HashMap<String, String>,
}

impl Values<'_, '_> {
    fn rule(&mut self, schema: &Value, depth: usize) -> Option<String> {
        let Some(keywords) = keywords::of(schema).filter(|_| depth < MAX_DEPTH) else {
            return self.lark.json(self.offer, schema);
        };
        let rule = if let Some(choices) = keywords::choices(&keywords) {
            let rules = choices.iter().map(|choice| self.rule(choice, depth + 1));
            rules.collect::<Option<Vec<_>>>()?.join(" | ")
        } else if let Some(text) = keywords::text(&keywords, r#"<\|"\|>"#) {
            let quote = self.lark.tag(QUOTE);
            format!("{quote} {} {quote}", self.lark.terminal(&text))
        } else if let Some(properties) = keywords::properties(&keywords) {
            self.object(properties, depth)?
        } else if let Some((items, least, most)) = keywords::items(&keywords) {
            let item = self.rule(items, depth + 1)?;
            let more = keywords::repetition(least.saturating_sub(1), most.map(|most| most - 1));
            let list = if most == Some(1) { item } else { format!(r#"{item} ("," {item}){more}"#) };
            format!(r#""[" ({list}){} "]""#, if least == 0 { "?" } else { "" })
        } else if let Some(path) = keywords::reference(&keywords) {
            self.reference(path, depth)?
        } else if keywords::is_only(&keywords, "null", &[]) {
            r#""null" | "None""#.into()
        } else {
            return self.lark.json(self.offer, schema);
        };
        Some(self.lark.rule(&rule))
    }

    fn object(&mut self, mut properties: Vec<Property>, depth: usize) -> Option<String> {
        // The template's order.
        properties.sort_by_key(|property| property.name.to_lowercase());
        let member = |Property { name, schema, is_required }| {
            Some((format!("{} {}", quote(&format!("{name}:")), self.rule(schema, depth + 1)?), is_required))
        };
        let members = properties.into_iter().map(member).collect::<Option<_>>()?;
        Some(format!(r#""{{" {} "}}""#, self.lark.members(members, ",")))
    }

    fn reference(&mut self, path: &str, depth: usize) -> Option<String> {
        if let Some(name) = self.references.get(path) {
            return Some(name.clone());
        }
        let name = self.lark.name();
        self.references.insert(path.into(), name.clone());
        let target = self.offer.target(path).and_then(|target| self.rule(target, depth + 1));
        // Rules that were written meanwhile may name it, even if they end up unused.
        self.lark.define(&name, target.as_deref().unwrap_or(r#""null""#));
        target.map(|_| name)
    }
}
