//! From the messages that API clients send to those that a chat template takes.

use serde_json::{Map, Value, json};

use super::{CLOSE, CallForm, OPEN, ToolSupport, function};
use crate::{Chat, Error, Result};

impl Chat {
    /// The conversation in the shape that a template with this `support` renders whole. A `developer` is
    /// the system, lists of text parts become text, and arguments become objects. If the template cannot
    /// show the tools or the earlier calls, they become text in the [`CallForm::Tagged`] form.
    pub fn adapted(mut self, support: ToolSupport) -> Result<Self> {
        for (message, number) in self.messages.iter_mut().zip(1..) {
            if let Some(fields) = message.as_object_mut() {
                tidy(fields).map_err(|fault| Error::Chat(format!("message {number} {fault}")))?;
            }
        }
        match if self.tools.is_empty() { support.recalled } else { support.offered } {
            Some(form) => {
                self.tools.iter_mut().for_each(complete_tool);
                if form == CallForm::Llama3 {
                    self.messages = one_call_to_a_turn(self.messages);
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
        let first = &self.messages[0];
        match (first["role"].as_str(), first["content"].as_str()) {
            (Some("system"), Some(text)) => self.messages[0]["content"] = format!("{text}\n\n{guide}").into(),
            (Some("user"), Some(text)) => self.messages[0]["content"] = format!("{guide}\n\n{text}").into(),
            _ => self.messages.insert(0, json!({ "role": "user", "content": guide })),
        }
    }
}

fn tidy(message: &mut Map<String, Value>) -> std::result::Result<(), String> {
    if let Some(role) = message.get_mut("role").filter(|role| *role == "developer") {
        *role = "system".into();
    }
    if let Some(Value::Array(parts)) = message.get("content") {
        let texts: Option<Vec<&str>> = parts.iter().map(|part| part["text"].as_str()).collect();
        let texts = texts.ok_or("has a part that is not text, which this model cannot read; leave it out")?;
        message.insert("content".into(), texts.join("\n").into());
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

/// Gives each of a message's calls a turn of its own, followed by its result.
fn one_call_to_a_turn(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(message) = messages.next() {
        let Some(calls) = message["tool_calls"].as_array().filter(|calls| calls.len() > 1) else {
            turns.push(message);
            continue;
        };
        let mut results = Vec::from_iter(std::iter::from_fn(|| messages.next_if(is_result)));
        for call in calls {
            turns.push(json!({ "role": "assistant", "content": "", "tool_calls": [call] }));
            let own = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            let unclaimed = |result: &Value| calls.iter().all(|call| result["tool_call_id"] != call["id"]);
            turns.extend(own.or_else(|| results.iter().position(unclaimed)).map(|at| results.remove(at)));
        }
        turns.append(&mut results);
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
            let content = format!("<tool_response>\n{}\n</tool_response>", text_of(&message));
            message = json!({ "role": "user", "content": content });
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
            Some(last) => last["content"] = format!("{}\n{}", text_of(last), text_of(&message)).into(),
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
