//! Puts a conversation's turns in an order that a template takes.
//!
//! No text is lost. Each change depends only on a message and its neighbours, so a conversation that grows keeps its
//! cached prefix.

use std::mem::take;

use serde_json::{Value, json};

use super::parts;
use super::probe::Support;

/// For turns that a template insists on, though nobody took them.
const NOTHING_SAID: &str = "...";
const GO_ON: &str = "Continue.";
const RESPONSE: [&str; 2] = ["<tool_response>", "</tool_response>"];

pub(crate) fn is_result(message: &Value) -> bool {
    message["role"] == "tool"
}

pub(super) fn has_calls(message: &Value) -> bool {
    message["tool_calls"].is_array()
}

pub(super) fn turn(role: &str, content: impl Into<Value>) -> Value {
    json!({ "role": role, "content": content.into() })
}

fn joined(first: Value, second: Value) -> Value {
    parts::join([first, second].into_iter().filter(|content| content != ""), "\n\n")
}

pub(super) fn append(message: &mut Value, content: Value) {
    message["content"] = joined(message["content"].take(), content);
}

pub(super) fn prepend(message: &mut Value, content: Value) {
    message["content"] = joined(content, message["content"].take());
}

/// Templates look for a picture or a recording in a message of the user, so those of others follow in one.
pub(super) fn move_media(messages: Vec<Value>, support: &Support) -> Vec<Value> {
    let (mut turns, mut media, mut messages) = (Vec::new(), Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let shows =
            message["role"] == "user" || is_result(&message) && support.media_in_results && media.is_empty();
        if !shows && message["content"].is_array() {
            let (moved, texts): (Vec<_>, Vec<_>) =
                parts::to_list(message["content"].take()).into_iter().partition(parts::is_media);
            message["content"] = parts::merge(texts, "\n");
            media.extend(moved);
        }
        turns.push(message);
        if !media.is_empty() && !messages.peek().is_some_and(is_result) {
            let next = messages.next_if(|next| next["role"] == "user").map(|mut next| next["content"].take());
            turns.push(turn("user", parts::join([take(&mut media).into(), next.unwrap_or_default()], "\n")));
        }
    }
    turns
}

/// The system's first messages become one. A later one joins a neighbour: as a turn of the user it would make Qwen's
/// templates drop the reasoning before it.
pub(super) fn place_system(messages: Vec<Value>, support: &Support) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::<Value>::new(), messages.into_iter().peekable());
    let mut waiting = None;
    while let Some(mut message) = messages.next() {
        let Some(last) = turns.last_mut() else {
            turns.push(message);
            continue;
        };
        // It must not part a call from its results either.
        if message["role"] != "system"
            || support.late_system && !has_calls(last) && !messages.peek().is_some_and(is_result)
        {
            match waiting.take() {
                Some(note) if message["role"] == "assistant" => turns.push(turn("user", note)),
                Some(note) => prepend(&mut message, note),
                None => {}
            }
            turns.push(message);
        } else if last["role"] == "system" {
            append(last, message["content"].take());
        } else {
            let note = parts::join(["<system>".into(), message["content"].take(), "</system>".into()], "\n");
            match last["role"] == "assistant" {
                true => waiting = Some(joined(waiting.unwrap_or_default(), note)),
                false => append(last, note),
            }
        }
    }
    turns.extend(waiting.map(|note| turn("user", note)));
    turns
}

/// Results become turns of the user: all of them, or those that follow no call. Each takes in the user's next words,
/// as some templates insist that the roles alternate.
pub(super) fn results_as_text(messages: Vec<Value>, all: bool) -> Vec<Value> {
    let (mut turns, mut follows_result) = (Vec::<Value>::new(), false);
    for mut message in messages {
        let is_called_for = !all && turns.last().is_some_and(|last| has_calls(last) || is_result(last));
        let is_converted = is_result(&message) && !is_called_for;
        if is_converted {
            let contents = [RESPONSE[0].into(), message["content"].take(), RESPONSE[1].into()];
            message = turn("user", parts::join(contents, "\n"));
        }
        match turns.last_mut().filter(|_| follows_result && message["role"] == "user") {
            Some(last) => {
                last["content"] = parts::join([last["content"].take(), message["content"].take()], "\n")
            }
            None => turns.push(message),
        }
        follows_result = is_converted;
    }
    turns
}

/// Joins turns or puts others between them, as far as the template needs it.
pub(super) fn alternate(messages: Vec<Value>, support: &Support) -> Vec<Value> {
    let mut turns = Vec::<Value>::new();
    for mut message in messages {
        let is_assistant = message["role"] == "assistant";
        if let Some(last) = turns.last_mut().filter(|_| !support.any_order) {
            if is_assistant && last["role"] == "assistant" && !has_calls(last) {
                prepend(&mut message, last["content"].take());
                turns.pop();
            } else if message["role"] == "user" && last["role"] == "user" {
                append(last, message["content"].take());
                continue;
            } else if message["role"] == "user" && (has_calls(last) || is_result(last)) {
                turns.push(turn("assistant", NOTHING_SAID));
            }
        }
        turns.push(message);
    }
    let (mut filled, count) = (Vec::new(), turns.len());
    for (number, mut message) in (1..).zip(turns) {
        let (is_assistant, is_silent) = (message["role"] == "assistant", message["content"] == "");
        if is_assistant && has_calls(&message) && !is_silent && !support.text_with_calls {
            filled.push(turn("assistant", std::mem::replace(&mut message["content"], "".into())));
            filled.extend((!support.any_order).then(|| turn("user", GO_ON)));
        // A last one that is empty only starts the reply.
        } else if is_assistant
            && !has_calls(&message)
            && is_silent
            && !support.silent_assistant
            && number < count
        {
            message["content"] = NOTHING_SAID.into();
        }
        filled.push(message);
    }
    filled
}

/// Sees to it that the user speaks first, and that the system's message is shown.
pub(super) fn open(mut messages: Vec<Value>, support: &Support) -> Vec<Value> {
    let Some(last) = messages.last() else { return messages };
    let has_system = messages[0]["role"] == "system";
    let shows_system = support.system && (support.lasting_system || last["role"] == "user");
    let first = messages.iter().position(|message| message["role"] != "system").unwrap_or(messages.len());
    // Qwen's templates take a turn that is nothing but a tool's response for a result.
    let asks = |message: &Value| {
        let text = message["content"].as_str().unwrap_or_default().trim();
        message["role"] == "user" && !(text.starts_with(RESPONSE[0]) && text.ends_with(RESPONSE[1]))
    };
    let starts_with_user = messages.get(first).is_some_and(|message| message["role"] == "user");
    let is_missed = !support.assistant_first && first < messages.len() || has_system && !shows_system;
    if !starts_with_user && is_missed
        || !support.no_user && !messages.iter().any(asks) && (support.any_order || !starts_with_user)
    {
        messages.insert(first, turn("user", ""));
    }
    if has_system && !shows_system {
        let system = messages.remove(0)["content"].take();
        prepend(&mut messages[0], system);
    }
    messages
}
