//! From the messages that API clients send to those that a chat template takes.
//!
//! No text is lost. Each change depends only on a message and its neighbours, so a conversation that grows keeps its
//! cached prefix.

use std::mem::take;
use std::sync::LazyLock;

use regex_automata::meta::Regex;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::parts;
use super::probe::Quirks;
use crate::dialects::hermes::{CLOSE, OPEN};
use crate::dialects::{Dialect, GENERIC};
use crate::reply::json::parse_object;
use crate::reply::types::Types;
use crate::tools::function;
use crate::{Chat, ChatTemplate, Error, Result, Tokenizer};

/// For turns that a template insists on, though nobody took them.
const NOTHING_SAID: &str = "...";
const GO_ON: &str = "Continue.";
const RESPONSE: [&str; 2] = ["<tool_response>", "</tool_response>"];

impl ChatTemplate {
    /// Gives `render` the conversation in a shape that this template shows whole, and says in which dialect.
    ///
    /// There is none if the template cannot show the tools or the earlier calls. They then become text in Hermes's.
    pub fn adapt<T>(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        render: impl Fn(Chat) -> Result<T>,
    ) -> Result<(T, Option<&'static Dialect>)> {
        let quirks = self.quirks(!chat.tools.is_empty(), tokenizer)?;
        let uses_tools = || !chat.tools.is_empty() || chat.messages.iter().any(has_calls);
        match render(chat.clone().adapted(&quirks)?) {
            // Many templates fail on a schema or an argument that they did not foresee.
            Err(error @ (Error::Template(_) | Error::Chat(_)))
                if (quirks.dialect.is_some() || quirks.lists_tools) && uses_tools() =>
            {
                let plain = Quirks { dialect: None, lists_tools: false, ..self.quirks(false, tokenizer)? };
                let rendered = render(chat.clone().adapted(&plain)?).map_err(|_| error)?;
                Ok((rendered, None))
            }
            rendered => Ok((rendered?, quirks.dialect)),
        }
    }
}

impl Chat {
    fn adapted(mut self, quirks: &Quirks) -> Result<Self> {
        for (message, number) in self.messages.iter_mut().zip(1..) {
            super::check_message(message, number)?;
            if let Some(fields) = message.as_object_mut() {
                tidy(fields).map_err(|fault| Error::Chat(format!("message {number} {fault}")))?;
            }
        }
        let mut messages = take(&mut self.messages);
        if quirks.dialect.is_none() {
            messages.iter_mut().for_each(calls_as_text);
            messages = results_as_text(messages, true);
        }
        messages = place_system(move_media(messages, quirks), quirks);
        messages = open(alternate(results_as_text(messages, false), quirks), quirks);
        if let Some(dialect) = quirks.dialect {
            self.tools.iter_mut().for_each(|tool| complete_tool(tool, dialect));
            messages = (dialect.history)(messages);
        } else if quirks.lists_tools {
            self.tools.iter_mut().for_each(|tool| complete_tool(tool, GENERIC));
        } else if !self.tools.is_empty() {
            describe_tools(&mut messages, &take(&mut self.tools));
        }
        let lacks_reasoning =
            |message: &&mut Value| message["role"] == "assistant" && super::reasoning_of(message).is_none();
        for message in messages.iter_mut().filter(|_| quirks.needs_reasoning).filter(lacks_reasoning) {
            message["reasoning_content"] = "".into();
        }
        if quirks.needs_thinking_parts {
            // The last may be continued, for which it stays text.
            let earlier = messages.len().saturating_sub(1);
            messages[..earlier].iter_mut().for_each(reasoning_as_part);
        }
        Ok(Self { messages, ..self })
    }
}

fn describe_tools(messages: &mut Vec<Value>, tools: &[Value]) {
    let tools: String = tools.iter().map(|tool| format!("{}\n", function(tool))).collect();
    let guide = Value::from(format!(
        "You can call these tools:\n{tools}\nTo call one, write:\n{OPEN}\n\
         {{\"name\": \"the tool's name\", \"arguments\": {{...}}}}\n{CLOSE}\n\
         Its result comes back in <tool_response> tags. If no tool is needed, just answer."
    ));
    // Some templates refuse a system message, so none is added.
    match messages.first_mut() {
        Some(first) if first["role"] == "system" => append(first, guide),
        Some(first) if first["role"] == "user" => prepend(first, guide),
        Some(_) => messages.insert(0, turn("user", guide)),
        None => {}
    }
}

fn tidy(message: &mut Map<String, Value>) -> Result<(), String> {
    match message["role"].as_str() {
        Some("developer") => message["role"] = "system".into(),
        Some("function") => message["role"] = "tool".into(),
        _ => {}
    }
    if let Some(content) = message.get_mut("content").filter(|content| content.is_array()) {
        let list = parts::to_list(content.take());
        if list.iter().any(|part| !parts::is_media(part) && !part["text"].is_string()) {
            return Err("has a part that is not text, an image or audio; leave it out".into());
        }
        *content = parts::merge(list, "\n");
    }
    // Templates ask whether the key is there, not whether the list is empty.
    let mut calls = match message.shift_remove("tool_calls") {
        None | Some(Value::Null) => return Ok(()),
        Some(Value::Array(calls)) if calls.is_empty() => return Ok(()),
        Some(Value::Array(calls)) => calls,
        Some(_) => return Err("has tool calls that are not a list; put them in one".into()),
    };
    for call in &mut calls {
        let Some(name) = function(call)["name"].as_str() else {
            return Err("has a tool call with no name; add it".into());
        };
        let arguments = match &function(call)["arguments"] {
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => parse_arguments(text),
            arguments @ Value::Object(_) => arguments.clone(),
            other => parse_arguments(&other.to_string()),
        };
        let function = json!({ "name": name, "arguments": arguments });
        *call = json!({ "id": call["id"].as_str().unwrap_or(""), "type": "function", "function": function });
    }
    message.insert("tool_calls".into(), calls.into());
    if message.get("content").is_none_or(Value::is_null) {
        message.insert("content".into(), "".into());
    }
    Ok(())
}

/// Fills in what a client may leave out but some templates fail without.
fn complete_tool(tool: &mut Value, dialect: &Dialect) {
    if tool.get("function").is_none() {
        *tool = json!({ "type": "function", "function": tool.take() });
    }
    if let Some(function) = tool["function"].as_object_mut() {
        function.retain(|_, value| !value.is_null());
        function.entry("description").or_insert("".into());
        function.entry("parameters").or_insert(json!({ "type": "object", "properties": {} }));
        if !(dialect.shows)(&function["parameters"]) {
            let description = function["description"].as_str().unwrap_or_default();
            let full = format!("{description}\nIts parameters in full: {}", function["parameters"]);
            function["description"] = full.trim_start().into();
        }
    }
}

/// Earlier arguments as an object. A text that holds none is shown as it is.
fn parse_arguments(text: &str) -> Value {
    let mended = || exact_object(&parse_object(text, &Types::any()).ok()?);
    exact_object(text).or_else(mended).unwrap_or_else(|| json!({ "invalid_json": text }))
}

/// A template would round an integer of over 64 bits, so it gets the digits as a string.
fn exact_object(json: &str) -> Option<Value> {
    static STRINGS_AND_NUMBERS: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)"([^"\\]|\\.)*"|-?[0-9][-+.0-9eE]*"#).expect("the pattern is valid")
    });
    serde_json::from_str::<IgnoredAny>(json).ok()?;
    let (mut exact, mut done) = (String::new(), 0);
    for found in STRINGS_AND_NUMBERS.find_iter(json) {
        let word = &json[found.range()];
        let is_integer = word.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        if is_integer && word.parse::<i64>().is_err() && word.parse::<u64>().is_err() {
            exact.extend([&json[done..found.start()], "\"", word, "\""]);
            done = found.end();
        }
    }
    serde_json::from_str(&(exact + &json[done..])).ok().filter(Value::is_object)
}

fn calls_as_text(message: &mut Value) {
    let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.remove("tool_calls"))
    else {
        return;
    };
    let written = calls.iter().map(function).map(|call| {
        format!("{OPEN}\n{{\"name\": {}, \"arguments\": {}}}\n{CLOSE}", call["name"], call["arguments"])
            .into()
    });
    let said = Some(message["content"].take()).filter(|content| content != "");
    message["content"] = parts::join(said.into_iter().chain(written), "\n");
}

fn reasoning_as_part(message: &mut Value) {
    if let Some(thinking) = super::reasoning_of(message).filter(|text| *text != "").cloned() {
        let part = json!({ "type": "thinking", "thinking": thinking });
        message["content"] = [part].into_iter().chain(parts::to_list(message["content"].take())).collect();
    }
}

pub(crate) fn is_result(message: &Value) -> bool {
    message["role"] == "tool"
}

fn has_calls(message: &Value) -> bool {
    message["tool_calls"].is_array()
}

fn turn(role: &str, content: impl Into<Value>) -> Value {
    json!({ "role": role, "content": content.into() })
}

fn joined(first: Value, second: Value) -> Value {
    parts::join([first, second].into_iter().filter(|content| content != ""), "\n\n")
}

fn append(message: &mut Value, content: Value) {
    message["content"] = joined(message["content"].take(), content);
}

fn prepend(message: &mut Value, content: Value) {
    message["content"] = joined(content, message["content"].take());
}

/// Templates look for a picture or a recording in a message of the user, so those of others follow in one.
fn move_media(messages: Vec<Value>, quirks: &Quirks) -> Vec<Value> {
    let (mut turns, mut media, mut messages) = (Vec::new(), Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let shows = message["role"] == "user"
            || is_result(&message) && !quirks.no_media_in_results && media.is_empty();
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
fn place_system(messages: Vec<Value>, quirks: &Quirks) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::<Value>::new(), messages.into_iter().peekable());
    let mut waiting = None;
    while let Some(mut message) = messages.next() {
        let Some(last) = turns.last_mut() else {
            turns.push(message);
            continue;
        };
        // It must not part a call from its results either.
        if message["role"] != "system"
            || !quirks.no_late_system && !has_calls(last) && !messages.peek().is_some_and(is_result)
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
fn results_as_text(messages: Vec<Value>, all: bool) -> Vec<Value> {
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
fn alternate(messages: Vec<Value>, quirks: &Quirks) -> Vec<Value> {
    let mut turns = Vec::<Value>::new();
    for mut message in messages {
        let is_assistant = message["role"] == "assistant";
        if let Some(last) = turns.last_mut().filter(|_| quirks.needs_alternation) {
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
        if message["role"] == "assistant" {
            match (has_calls(&message), message["content"] == "") {
                (true, false) if quirks.no_text_with_calls => {
                    filled.push(turn("assistant", std::mem::replace(&mut message["content"], "".into())));
                    filled.extend(quirks.needs_alternation.then(|| turn("user", GO_ON)));
                }
                // A last one that is empty only starts the reply.
                (false, true) if quirks.no_silent_assistant && number < count => {
                    message["content"] = NOTHING_SAID.into()
                }
                _ => {}
            }
        }
        filled.push(message);
    }
    filled
}

/// Sees to it that the user speaks first, and that the system's message is shown.
fn open(mut messages: Vec<Value>, quirks: &Quirks) -> Vec<Value> {
    let Some(last) = messages.last() else { return messages };
    let has_system = messages[0]["role"] == "system";
    let hides_system = has_system && (quirks.no_system || quirks.no_lasting_system && last["role"] != "user");
    let first = messages.iter().position(|message| message["role"] != "system").unwrap_or(messages.len());
    // Qwen's templates take a turn that is nothing but a tool's response for a result.
    let asks = |message: &Value| {
        let text = message["content"].as_str().unwrap_or_default().trim();
        message["role"] == "user" && !(text.starts_with(RESPONSE[0]) && text.ends_with(RESPONSE[1]))
    };
    let starts_with_user = messages.get(first).is_some_and(|message| message["role"] == "user");
    let is_missed = quirks.needs_user_first && first < messages.len() || hides_system;
    if !starts_with_user && is_missed
        || quirks.needs_user && !messages.iter().any(asks) && (!quirks.needs_alternation || !starts_with_user)
    {
        messages.insert(first, turn("user", ""));
    }
    if hides_system {
        let system = messages.remove(0)["content"].take();
        prepend(&mut messages[0], system);
    }
    messages
}
