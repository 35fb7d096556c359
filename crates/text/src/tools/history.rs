//! From the messages that API clients send to those that a chat template takes.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use super::{CLOSE, CallForm, OPEN, ToolSupport, function, gemma};
use crate::chat::parts;
use crate::{Chat, Error, Result};

impl Chat {
    /// The conversation in the shape that a template with this `support` renders whole. A `developer` is
    /// the system, lists of text parts become text, and arguments become objects. Parts of the type `image`
    /// and `audio` keep their order. If the template cannot
    /// show the tools or the earlier calls, they become text in the [`CallForm::Tagged`] form.
    pub fn adapted(mut self, support: ToolSupport) -> Result<Self> {
        for (message, number) in self.messages.iter_mut().zip(1..) {
            if let Some(fields) = message.as_object_mut() {
                tidy(fields).map_err(|fault| Error::Chat(format!("message {number} {fault}")))?;
            }
        }
        let form = if self.tools.is_empty() { support.recalled } else { support.offered };
        // Gemma's results are never messages of their own.
        if form.is_some_and(|form| form == CallForm::Gemma || !support.media_in_results) {
            self.messages = media_after_results(self.messages);
        }
        match form {
            Some(form) => {
                self.tools.iter_mut().for_each(complete_tool);
                match form {
                    CallForm::Llama3 => self.messages = one_call_to_a_turn(self.messages),
                    CallForm::Gemma => self.messages = gemma::results_with_calls(self.messages),
                    CallForm::Tagged | CallForm::Xml => {}
                }
            }
            None => {
                self.messages = calls_as_text(self.messages);
                self.describe_tools();
            }
        }
        Ok(self)
    }

    fn describe_tools(&mut self) {
        if self.tools.is_empty() || self.messages.is_empty() {
            return;
        }
        let tools: String = self.tools.drain(..).map(|tool| format!("{}\n", function(&tool))).collect();
        let guide = format!(
            "You can call these tools:\n{tools}\nTo call one, write:\n{OPEN}\n\
             {{\"name\": \"the tool's name\", \"arguments\": {{...}}}}\n{CLOSE}\n\
             Its result comes back in <tool_response> tags. If no tool is needed, just answer."
        );
        // Some templates refuse a system message, so none is added.
        let (first, guide) = (&mut self.messages[0], Value::from(guide));
        let contents = match (first["role"].as_str(), first["content"].clone()) {
            (Some("system"), content @ Value::String(_)) => [content, guide],
            (Some("user"), content @ (Value::String(_) | Value::Array(_))) => [guide, content],
            _ => return self.messages.insert(0, json!({ "role": "user", "content": guide })),
        };
        first["content"] = parts::join(contents, "\n\n");
    }
}

fn tidy(message: &mut Map<String, Value>) -> std::result::Result<(), String> {
    if let Some(role) = message.get_mut("role").filter(|role| *role == "developer") {
        *role = "system".into();
    }
    let takes_media = message.get("role").is_some_and(|role| role == "user" || role == "tool");
    if let Some(content) = message.get_mut("content").filter(|content| content.is_array()) {
        let list = parts::to_list(content.take());
        if list.iter().any(|part| !parts::is_media(part) && !part["text"].is_string()) {
            return Err("has a part that is not text, an image or audio; leave it out".into());
        }
        if !takes_media && list.iter().any(parts::is_media) {
            return Err("has a picture or a recording; move that to a message of the user".into());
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
            Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
            arguments => arguments.clone(),
        };
        if !arguments.is_object() {
            return Err(format!("calls {name:?} with arguments that are not a JSON object; correct them"));
        }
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
fn complete_tool(tool: &mut Value) {
    if tool.get("function").is_none() {
        *tool = json!({ "type": "function", "function": tool.take() });
    }
    if let Some(function) = tool["function"].as_object_mut() {
        function.retain(|_, value| !value.is_null());
        function.entry("description").or_insert("".into());
        function.entry("parameters").or_insert(json!({ "type": "object", "properties": {} }));
    }
}

/// Moves the pictures and recordings of results into a message of the user that follows them.
fn media_after_results(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut media, mut messages) = (Vec::new(), Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if is_result(&message) && message["content"].is_array() {
            let (moved, texts): (Vec<_>, Vec<_>) =
                parts::to_list(message["content"].take()).into_iter().partition(parts::is_media);
            message["content"] = parts::merge(texts, "\n");
            media.extend(moved);
        }
        turns.push(message);
        if !media.is_empty() && !messages.peek().is_some_and(is_result) {
            let next = messages.next_if(|next| next["role"] == "user").map(|mut next| next["content"].take());
            let contents = [std::mem::take(&mut media).into(), next.unwrap_or_default()];
            turns.push(json!({ "role": "user", "content": parts::join(contents, "\n") }));
        }
    }
    turns
}

/// Gives each of a message's calls a turn of its own, followed by its result.
fn one_call_to_a_turn(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(message) = messages.next() {
        let Some(calls) = message["tool_calls"].as_array().filter(|calls| calls.len() > 1) else {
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
        for call in calls {
            turns.push(json!({ "role": "assistant", "content": "", "tool_calls": [call] }));
            let own = claimed.get_mut(&call["id"]).and_then(VecDeque::pop_front);
            turns.extend(own.or_else(|| unclaimed.pop_front()).map(|at| results[at].take()));
        }
        turns.extend(results.into_iter().filter(|result| !result.is_null()));
    }
    turns
}

/// Results go into one turn of the user with whatever the user says next, as some templates insist that
/// the roles alternate.
fn calls_as_text(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut follows_result) = (Vec::<Value>::new(), false);
    for mut message in messages {
        let is_result = is_result(&message);
        if is_result {
            let contents = ["<tool_response>".into(), message["content"].take(), "</tool_response>".into()];
            message = json!({ "role": "user", "content": parts::join(contents, "\n") });
        } else if let Some(calls) = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")) {
            let written = calls.as_array().into_iter().flatten().map(function).map(|call| {
                format!(
                    "{OPEN}\n{{\"name\": {}, \"arguments\": {}}}\n{CLOSE}",
                    call["name"], call["arguments"]
                )
            });
            let said = Some(text_of(&message)).filter(|text| !text.is_empty());
            message["content"] = Vec::from_iter(said.into_iter().chain(written)).join("\n").into();
        }
        match turns.last_mut().filter(|_| follows_result && message["role"] == "user") {
            Some(last) => {
                last["content"] = parts::join([last["content"].take(), message["content"].take()], "\n")
            }
            None => turns.push(message),
        }
        follows_result = is_result;
    }
    turns
}

fn is_result(message: &Value) -> bool {
    message["role"] == "tool"
}

fn text_of(message: &Value) -> String {
    match &message["content"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
