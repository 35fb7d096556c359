//! From the messages that API clients send to those that a chat template takes.

use std::sync::LazyLock;

use regex_automata::meta::Regex;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::probe::Support;
use super::{parts, turns};
use crate::dialects::Dialect;
use crate::dialects::hermes::{CLOSE, Hermes, OPEN};
use crate::reply::json::parse_object;
use crate::reply::types::Types;
use crate::tools::function;
use crate::{Chat, ChatTemplate, Error, Result, Tokenizer};

impl ChatTemplate {
    /// Gives `render` the conversation in a shape that this template shows whole, and says in which dialect.
    ///
    /// There is none if the template cannot show the tools or the earlier calls. They then become text in Hermes's.
    pub fn adapt<T>(
        &self,
        chat: &Chat,
        tokenizer: &Tokenizer,
        render: impl Fn(Chat) -> Result<T>,
    ) -> Result<(T, Option<&'static dyn Dialect>)> {
        let support = self.support(!chat.tools.is_empty(), tokenizer)?;
        let uses_tools = || !chat.tools.is_empty() || chat.messages.iter().any(turns::has_calls);
        match render(chat.clone().adapted(&support)?) {
            // Many templates fail on a schema or an argument that they did not foresee.
            Err(error @ (Error::Template(_) | Error::Chat(_)))
                if (support.dialect.is_some() || support.lists_tools) && uses_tools() =>
            {
                let plain = Support { dialect: None, lists_tools: false, ..self.support(false, tokenizer)? };
                let rendered = render(chat.clone().adapted(&plain)?).map_err(|_| error)?;
                Ok((rendered, None))
            }
            rendered => Ok((rendered?, support.dialect)),
        }
    }
}

impl Chat {
    fn adapted(mut self, support: &Support) -> Result<Self> {
        for (message, number) in self.messages.iter_mut().zip(1..) {
            super::check_message(message, number)?;
            if let Some(fields) = message.as_object_mut() {
                tidy(fields).map_err(|fault| Error::Chat(format!("message {number} {fault}")))?;
            }
        }
        let mut messages = std::mem::take(&mut self.messages);
        if support.dialect.is_none() {
            messages.iter_mut().for_each(calls_as_text);
            messages = turns::results_as_text(messages, true);
        }
        messages = turns::place_system(turns::move_media(messages, support), support);
        messages = turns::open(turns::alternate(turns::results_as_text(messages, false), support), support);
        if let Some(dialect) = support.dialect {
            self.tools.iter_mut().for_each(|tool| complete_tool(tool, dialect));
            messages = dialect.history(messages);
        } else if support.lists_tools {
            self.tools.iter_mut().for_each(|tool| complete_tool(tool, &Hermes));
        } else if !self.tools.is_empty() {
            describe_tools(&mut messages, &std::mem::take(&mut self.tools));
        }
        let lacks_reasoning =
            |message: &&mut Value| message["role"] == "assistant" && super::reasoning_of(message).is_none();
        for message in messages.iter_mut().filter(|_| !support.no_reasoning).filter(lacks_reasoning) {
            message["reasoning_content"] = "".into();
        }
        if support.thinking_parts {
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
        Some(first) if first["role"] == "system" => turns::append(first, guide),
        Some(first) if first["role"] == "user" => turns::prepend(first, guide),
        Some(_) => messages.insert(0, turns::turn("user", guide)),
        None => {}
    }
}

fn tidy(message: &mut Map<String, Value>) -> std::result::Result<(), String> {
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
fn complete_tool(tool: &mut Value, dialect: &dyn Dialect) {
    if tool.get("function").is_none() {
        *tool = json!({ "type": "function", "function": tool.take() });
    }
    if let Some(function) = tool["function"].as_object_mut() {
        function.retain(|_, value| !value.is_null());
        function.entry("description").or_insert("".into());
        function.entry("parameters").or_insert(json!({ "type": "object", "properties": {} }));
        if !dialect.shows(&function["parameters"]) {
            let description = function["description"].as_str().unwrap_or_default();
            function["description"] =
                format!("{description}\nIts parameters in full: {}", function["parameters"])
                    .trim_start()
                    .into();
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
