//! Llama 3.1 to 3.3: a bare `{"name": "f", "parameters": {"key": "text"}}`, one to a turn.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use super::{Dialect, GENERIC};
use crate::chat::history::is_result;
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::{Framing, json_calls};

pub(super) const LLAMA3: Dialect = Dialect {
    name: "Llama 3",
    spellings: &[r#"<|end_header_id|>{"name":"probe","parameters":{"key":"value"}}"#],
    openers: &["{"],
    read: |reader, tools| Box::pin(json_calls(reader, tools, Framing::Bare)),
    grammar,
    history,
    ..*GENERIC
};

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let rule = lark.any_of(offers, |lark, offer| lark.json_call("", offer, "parameters") + r#" "}""#);
    // No tag marks the start of a call.
    vec![Entry { opener: "", rule }]
}

/// Gives each of a message's calls a turn of its own, followed by its result.
pub(super) fn history(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(message) = messages.next() {
        let Some(calls) = message["tool_calls"].as_array().filter(|calls| calls.len() > 1).cloned() else {
            turns.push(message);
            continue;
        };
        let mut results = Vec::from_iter(std::iter::from_fn(|| messages.next_if(is_result)));
        let mut claimed: HashMap<_, _> =
            calls.iter().map(|call| (call["id"].clone(), VecDeque::new())).collect();
        let mut unclaimed = VecDeque::new();
        for (at, result) in results.iter().enumerate() {
            claimed.get_mut(&result["tool_call_id"]).unwrap_or(&mut unclaimed).push_back(at);
        }
        let mut first = Some(message);
        for call in calls {
            let mut turn = first.take().unwrap_or_else(|| json!({ "role": "assistant", "content": "" }));
            turn["tool_calls"] = json!([call]);
            turns.push(turn);
            let own = claimed.get_mut(&call["id"]).and_then(VecDeque::pop_front);
            turns.extend(own.or_else(|| unclaimed.pop_front()).map(|at| results[at].take()));
        }
        turns.extend(results.into_iter().filter(|result| !result.is_null()));
    }
    turns
}
