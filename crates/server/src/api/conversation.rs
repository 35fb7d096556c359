//! Builds the messages and tools that chat templates take, from any API's.

use pewter_engine::{Attachment, Chat, ToolChoice};
use serde_json::{Map, Value, json};

use super::media;
use crate::error::Result;
use crate::fields::Fields;

/// A conversation with no messages yet, and with the template's variables.
pub(super) fn chat(fields: &mut Fields) -> Result<Chat> {
    let mut chat = Chat::default();
    chat.variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    Ok(chat)
}

/// Content that is a string or a list of parts of text.
pub(super) fn text(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    match fields.peek(name) {
        Value::Null | Value::String(_) => fields.take(name),
        Value::Array(_) => Ok(Some(parts(fields, name)?.join("\n"))),
        _ => Err(fields.invalid(name, "must be a string or a list of parts")),
    }
}

pub(super) fn parts(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let text = |part: Result<Fields>| {
        let mut part = part?;
        text_of(&part.need::<String>("type")?, &mut part, "text, as only users and tools send media")
    };
    fields.objects(name)?.map(text).collect()
}

fn text_of(kind: &str, part: &mut Fields, supported: &str) -> Result<String> {
    match kind {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.need("text"),
        "refusal" => part.need("refusal"),
        other => Err(part.unsupported("type", other, supported)),
    }
}

pub(super) fn text_part(text: String) -> Value {
    json!({ "type": "text", "text": text })
}

/// Content that may hold pictures and recordings, which are added to `attachments`.
pub(super) fn content(
    fields: &mut Fields,
    name: &str,
    attachments: &mut Vec<Attachment>,
) -> Result<Option<Value>> {
    if !fields.peek(name).is_array() {
        return Ok(text(fields, name)?.map(Value::from));
    }
    let read = |fields: Result<Fields>| {
        let mut fields = fields?;
        part(&fields.need::<String>("type")?, &mut fields, attachments)
    };
    fields.objects(name)?.map(read).collect::<Result<_>>().map(Some)
}

/// A part of this type as templates take it.
pub(super) fn part(kind: &str, part: &mut Fields, attachments: &mut Vec<Attachment>) -> Result<Value> {
    let Some(attachment) = media::attachment(kind, part)? else {
        return text_of(kind, part, "text, a picture or a recording").map(text_part);
    };
    let place = attachment.part();
    attachments.push(attachment);
    Ok(place)
}

/// The role of a message, if it is one of `roles`, as templates know it.
pub(super) fn role(message: &mut Fields, roles: &[&'static str]) -> Result<&'static str> {
    let role: String = message.need("role")?;
    match roles.iter().find(|&&known| known == role) {
        Some(&"developer") => Ok("system"),
        Some(role) => Ok(role),
        None => Err(message.unsupported("role", &role, &roles.join(", "))),
    }
}

/// One turn of the assistant's.
#[derive(Default)]
pub(super) struct Assistant {
    pub content: Vec<String>,
    pub reasoning: Vec<String>,
    calls: Vec<Value>,
}

impl Assistant {
    pub fn call(&mut self, id: Option<String>, name: String, arguments: Map<String, Value>) {
        let mut call = json!({ "type": "function", "function": { "name": name, "arguments": arguments } });
        if let Some(id) = id {
            call["id"] = id.into();
        }
        self.calls.push(call);
    }

    pub fn is_empty(&self) -> bool {
        self.content.is_empty() && self.reasoning.is_empty() && self.calls.is_empty()
    }

    pub fn message(self) -> Value {
        let mut message = json!({ "role": "assistant", "content": self.content.join("\n") });
        if self.reasoning.iter().any(|reasoning| !reasoning.is_empty()) {
            message["reasoning_content"] = self.reasoning.join("\n").into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        message
    }
}

/// A call's `arguments`, which OpenAI's APIs put in a string and templates take as an object.
pub(super) fn arguments(call: &mut Fields) -> Result<Map<String, Value>> {
    if !call.peek("arguments").is_string() {
        return Ok(call.take("arguments")?.unwrap_or_default());
    }
    match call.need::<String>("arguments")?.trim() {
        "" => Ok(Map::new()),
        text => call.object_in("arguments", text),
    }
}

pub(super) fn tool_result(id: Option<String>, content: Value) -> Value {
    let mut message = json!({ "role": "tool", "content": content });
    if let Some(id) = id {
        message["tool_call_id"] = id.into();
    }
    message
}

/// A function whose parameters' schema is in the field `schema`.
pub(super) fn tool(function: &mut Fields, schema: &str) -> Result<Value> {
    let mut described = json!({ "name": function.need::<String>("name")? });
    if let Some(description) = function.take::<String>("description")? {
        described["description"] = description.into();
    }
    described["parameters"] = match function.take::<Map<_, _>>(schema)? {
        Some(parameters) => parameters.into(),
        None => json!({ "type": "object", "properties": {} }),
    };
    Ok(json!({ "type": "function", "function": described }))
}

/// The function in a tool, a call or a choice of OpenAI's. Chat completions nest it, and responses do not.
pub(super) fn function(mut holder: Fields) -> Result<Fields> {
    match holder.take::<String>("type")?.as_deref() {
        None | Some("function") => Ok(holder.object("function")?.unwrap_or(holder)),
        Some(other) => Err(holder.unsupported("type", other, "function")),
    }
}

pub(super) fn openai_tools(fields: &mut Fields) -> Result<Vec<Value>> {
    fields.objects("tools")?.map(|holder| tool(&mut function(holder?)?, "parameters")).collect()
}

pub(super) fn openai_tool_choice(fields: &mut Fields) -> Result<ToolChoice> {
    if fields.peek("tool_choice").is_object() {
        return Ok(ToolChoice::Named(function(fields.need_object("tool_choice")?)?.need("name")?));
    }
    match fields.take::<String>("tool_choice")?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(other) => Err(fields.unsupported("tool_choice", other, "auto, none, required or a function")),
    }
}
