//! Gemma 4's calls: `<|tool_call>call:name{key:<|"|>text<|"|>,count:2}<tool_call|>`.
//!
//! Keys are bare, and a string stands between two tokens with nothing escaped. JSON's strings are read too,
//! since a grammar falls back on them.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::body::{Miss, Read, expect, find, json as json_value, until};
use super::{Tool, ToolCall, function};

pub(crate) const OPEN: &str = "<|tool_call>";
pub(crate) const CLOSE: &str = "<tool_call|>";
pub(crate) const QUOTE: &str = "<|\"|>";
/// What cannot be part of a bare key or value.
pub(crate) const PUNCTUATION: [char; 8] = [':', ',', '{', '}', '[', ']', '<', '"'];
const MAX_DEPTH: usize = 100;

/// A call, and the text after it.
pub(super) fn call<'a>(mut text: &'a str, tools: &[Tool]) -> Read<(ToolCall, &'a str)> {
    let rest = &mut text;
    expect(rest, OPEN)?;
    expect(rest, "call:")?;
    let name = find(tools, before(rest, &['{'])?)?.name.clone();
    let mut arguments = String::new();
    value(rest, 0, &mut arguments)?;
    expect(rest, CLOSE)?;
    Ok((ToolCall { name, arguments }, text))
}

/// Writes the next value as JSON. A number keeps its spelling, so that it is not rounded.
fn value(rest: &mut &str, depth: usize, out: &mut String) -> Read<()> {
    if depth > MAX_DEPTH {
        return Err(Miss::Wrong);
    }
    let (open, close) = match rest.trim_start().chars().next().ok_or(Miss::Unfinished)? {
        '{' => ("{", "}"),
        '[' => ("[", "]"),
        _ => return scalar(rest).map(|json| out.push_str(&json)),
    };
    expect(rest, open)?;
    out.push_str(open);
    let mut is_first = true;
    while expect(rest, close).is_err() {
        if !std::mem::take(&mut is_first) {
            expect(rest, ",")?;
            out.push(',');
        }
        if open == "{" {
            let key = match string(rest)? {
                Some(key) => key,
                None => before(rest, &PUNCTUATION)?.into(),
            };
            expect(rest, ":")?;
            out.push_str(&format!("{}:", Value::from(key)));
        }
        value(rest, depth + 1, out)?;
    }
    out.push_str(close);
    Ok(())
}

fn scalar(rest: &mut &str) -> Read<String> {
    if let Some(text) = string(rest)? {
        return Ok(Value::from(text).to_string());
    }
    // The template writes a null as Python does.
    match before(rest, &PUNCTUATION)? {
        "None" => Ok("null".into()),
        word if serde_json::from_str::<Value>(word).is_ok() => Ok(word.into()),
        _ => Err(Miss::Wrong),
    }
}

/// None if no string starts here.
fn string(rest: &mut &str) -> Read<Option<String>> {
    match expect(rest, QUOTE) {
        Ok(()) => Ok(Some(until(rest, QUOTE)?.into())),
        Err(Miss::Wrong) if rest.trim_start().starts_with('"') => Ok(Some(json_value(rest)?.0)),
        Err(Miss::Wrong) => Ok(None),
        Err(Miss::Unfinished) => Err(Miss::Unfinished),
    }
}

/// Passes the text up to one of `ends`, which is left.
fn before<'a>(rest: &mut &'a str, ends: &[char]) -> Read<&'a str> {
    let (text, after) = rest.split_at(rest.find(ends).ok_or(Miss::Unfinished)?);
    *rest = after;
    Ok(text.trim())
}

/// Moves results into the message that called for them, where every release of the template finds them.
pub(super) fn results_with_calls(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if let Some(calls) = message["tool_calls"].as_array() {
            let results = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool"));
            let by_id: HashMap<_, _> =
                calls.iter().rev().filter(|call| call["id"] != "").map(|call| (&call["id"], call)).collect();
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
