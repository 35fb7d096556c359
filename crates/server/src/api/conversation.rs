//! Builds a conversation in the shape of chat completions, from any API's. The engine fits it to the template.

use pewter_engine::{Attachment, Chat, Prompt, Request};
use serde_json::{Value, json};

use super::content::{self, Sender};
use super::options;
use super::tools::{Name, Tools};
use crate::error::Result;
use crate::fields::Fields;

#[derive(Default)]
pub(super) struct Conversation {
    messages: Vec<Value>,
    pub attachments: Vec<Attachment>,
    pub tools: Tools,
    /// The assistant's turn so far. Some APIs give its reasoning, text and calls one by one.
    turn: Option<Turn>,
}

#[derive(Default)]
struct Turn {
    content: Vec<String>,
    reasoning: Vec<String>,
    calls: Vec<Value>,
}

impl Conversation {
    /// One with the request's `tools`, and no messages yet.
    pub fn new(fields: &mut Fields) -> Result<Self> {
        let mut conversation = Self::default();
        conversation.tools.add_all(fields, "tools")?;
        Ok(conversation)
    }

    pub fn len(&self) -> usize {
        self.messages.len() + usize::from(self.turn.is_some())
    }

    /// Adds a message of anyone but the assistant.
    pub fn push(&mut self, role: &str, content: Value) -> &mut Value {
        self.end_turn();
        self.messages.push(Value::from_iter([("role", role.into()), ("content", content)]));
        self.messages.last_mut().expect("one was just added")
    }

    /// Adds the `content` of such a message.
    pub fn push_content(&mut self, role: &str, message: &mut Fields) -> Result<&mut Value> {
        let content = content::read(message, "content", Sender::Person, &mut self.attachments)?;
        Ok(self.push(role, content.ok_or_else(|| message.missing("content"))?))
    }

    /// Adds a tool's result, which is in `holder`'s field `name`, for the call that its field `id` names.
    pub fn push_result(&mut self, holder: &mut Fields, name: &str, id: &str) -> Result<&mut Value> {
        let content = content::read(holder, name, Sender::Tool, &mut self.attachments)?;
        let (id, message) = (holder.take::<String>(id)?, self.push("tool", content.unwrap_or("".into())));
        if let Some(id) = id {
            message["tool_call_id"] = id.into();
        }
        Ok(message)
    }

    pub fn last_mut(&mut self) -> Option<&mut Value> {
        self.end_turn();
        self.messages.last_mut()
    }

    pub fn say(&mut self, text: impl IntoIterator<Item = String>) {
        self.turn.get_or_insert_default().content.extend(text);
    }

    pub fn think(&mut self, text: impl IntoIterator<Item = String>) {
        self.turn.get_or_insert_default().reasoning.extend(text.into_iter().filter(|text| !text.is_empty()));
    }

    pub fn call(&mut self, id: Option<String>, name: &Name, arguments: Value) {
        let mut call = json!({ "type": "function", "function": { "name": self.tools.function_name(name) } });
        call["function"]["arguments"] = arguments;
        if let Some(id) = id {
            call["id"] = id.into();
        }
        self.turn.get_or_insert_default().calls.push(call);
    }

    pub fn end_turn(&mut self) {
        let Some(Turn { content, reasoning, calls }) = self.turn.take() else { return };
        let message = self.push("assistant", content.join("\n").into());
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.join("\n").into();
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
    }

    /// A request for it with the fields for sampling and reasoning, and the tools to read its calls with.
    pub fn request(mut self, fields: &mut Fields) -> Result<(Request, Tools)> {
        self.end_turn();
        let mut chat = Chat::default();
        (chat.messages, chat.tools) = (self.messages, self.tools.take_functions());
        chat.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
        let mut request = options::request(fields, Prompt::Chat(chat))?;
        request.attachments = self.attachments;
        options::reasoning(fields, &mut request)?;
        Ok((request, self.tools))
    }
}

/// The role of a message, if it is one of `roles`.
pub(super) fn role(message: &mut Fields, roles: &[&'static str]) -> Result<&'static str> {
    let role: String = message.need("role")?;
    let known = roles.iter().find(|&&known| known == role);
    known.copied().ok_or_else(|| message.unsupported("role", &role, &roles.join(", ")))
}

/// An earlier call's arguments, as the text that they were, even if a model wrote no JSON there.
pub(super) fn arguments(call: &mut Fields, name: &str) -> Result<Value> {
    Ok(match call.value(name) {
        None => "{}".into(),
        Some(Value::String(text)) if text.trim().is_empty() => "{}".into(),
        Some(Value::String(text)) => call.count(name, text.as_bytes()).map(|()| text)?.into(),
        Some(other) => other.to_string().into(),
    })
}
