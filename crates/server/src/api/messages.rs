//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;

use axum::response::Response;
use pewter_engine::{Finish, Format, Request, ToolChoice};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::content::{self, Sender};
use super::conversation::{self, Conversation};
use super::options;
use super::tools::{self, Name};
use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::{Ask, Event, Summary, Token, Usage};
use crate::respond::{self, Events, Writer};
use crate::spliced::Json;
use crate::{App, body};

/// Claude Code starts its system prompt with a block like this. It is not meant for the model, and as it
/// changes from one request to the next it would defeat the prefix cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";
/// Claude Code gives up after ten minutes of nothing but pings, so every so many is an empty delta.
const PINGS_PER_EVENT: usize = 12;

pub(super) fn translate(fields: &mut Fields) -> Result<(Ask, MessageWriter)> {
    let mut request = request(fields)?;
    request.max_tokens =
        Some(options::max_tokens(fields, "max_tokens")?.ok_or_else(|| fields.missing("max_tokens"))?);
    request.stop = options::stop(fields, "stop_sequences")?;
    Ok((options::ask(fields, request, 1)?, MessageWriter::default()))
}

pub(super) async fn count_tokens(app: Arc<App>, http: axum::extract::Request) -> Result<Response> {
    let (name, request) = body::read(http, |fields| {
        // Clients send a whole request as it is.
        fields.value("max_tokens");
        Ok((fields.take::<String>("model")?, request(fields)?))
    })
    .await?;
    let slot = app.models.find(name.as_deref())?;
    let ticket = slot.admit(1)?;
    let model = slot.model().await?;
    let count = spawn_blocking(move || {
        let _ticket = ticket;
        model.count_tokens_within_limits(&request)
    });
    Ok(respond::json(json!({ "input_tokens": count.await?? })))
}

fn request(fields: &mut Fields) -> Result<Request> {
    let mut conversation = Conversation::new(fields)?;
    fields.objects("mcp_servers")?.for_each(|_| tools::leave_out("mcp"));
    let mut system = match fields.peek("system") {
        Value::Array(_) => content::texts(fields, "system")?,
        _ => Vec::from_iter(content::text(fields, "system")?),
    };
    system.retain(|part| {
        !part.is_empty() && (!part.starts_with(BILLING_BLOCK) || part.trim_end().contains('\n'))
    });
    if !system.is_empty() {
        conversation.push("system", system.join("\n").into());
    }
    let (before, mut configs) = (conversation.len(), Vec::from_iter(fields.object("output_config")?));
    let messages = fields.objects("messages")?.collect::<Result<Vec<_>>>()?;
    let last_of_user = messages.iter().rposition(|message| message.peek("role") == "user");
    for (index, mut message) in messages.into_iter().enumerate() {
        configs.extend(message.object("output_config")?);
        if message.peek("clear_at") != "next_user_message" || Some(index) > last_of_user {
            add_message(&mut conversation, message)?;
        }
    }
    if conversation.len() == before {
        return Err(fields.invalid("messages", "is missing or empty; give at least one message"));
    }
    let (mut tool_choice, mut is_serial) = (ToolChoice::Auto, false);
    if let Some(mut choice) = fields.object("tool_choice")? {
        is_serial = choice.flag("disable_parallel_tool_use")?;
        tool_choice = match choice.need::<String>("type")?.as_str() {
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "none" => ToolChoice::None,
            "tool" => conversation.tools.choose(&mut choice)?,
            other => return Err(choice.unsupported("type", other, "auto, any, tool or none")),
        };
    }

    let (mut request, _) = conversation.request(fields)?;
    (request.tool_choice, request.parallel_tool_calls) = (tool_choice, !is_serial);
    request.format = options::format(fields, "output_format")?;
    // Here an effort comes with every request, and only `thinking` switches reasoning.
    let think = request.think;
    for mut config in configs {
        options::effort(&mut config, "effort", &mut request)?;
        match options::format(&mut config, "format")? {
            Format::Text => {}
            format => request.format = format,
        }
    }
    request.think = think;
    Ok(request)
}

fn add_message(conversation: &mut Conversation, mut message: Fields) -> Result<()> {
    let role = conversation::role(&mut message, &["user", "assistant", "system"])?;
    match (role, message.peek("content")) {
        // It only sets the effort.
        ("system", Value::Null) => {}
        ("assistant", Value::Array(_)) => {
            conversation.say(None);
            message.objects("content")?.try_for_each(|block| add_to_turn(conversation, block?))?;
        }
        ("assistant", _) => conversation.say([message.need("content")?]),
        (_, Value::Array(_)) => {
            add_blocks(conversation, role, message.objects("content")?.collect::<Result<_>>()?)?
        }
        _ => _ = conversation.push_content(role, &mut message)?,
    }
    Ok(())
}

fn add_to_turn(conversation: &mut Conversation, mut block: Fields) -> Result<()> {
    match block.need::<String>("type")?.as_str() {
        "text" => conversation.say([block.need("text")?]),
        "thinking" => conversation.think([block.need("thinking")?]),
        // Only the model that wrote it can read it.
        "redacted_thinking" => {}
        "tool_use" => {
            let arguments = conversation::arguments(&mut block, "input")?;
            conversation.call(block.take("id")?, &Name::read(&mut block)?, arguments);
        }
        "compaction" => conversation.say(block.take::<String>("content")?),
        other => conversation.say([content::in_words(other, block)]),
    }
    Ok(())
}

/// Results become messages of their own, before the rest of this one.
fn add_blocks(conversation: &mut Conversation, role: &str, blocks: Vec<Fields>) -> Result<()> {
    // Claude Code puts a PDF that a tool has read, or pictures of its pages, after the result and not in it.
    let has_text = blocks.iter().any(|block| block.peek("type") == "text");
    let (mut parts, mut own, mut sender) = (Vec::new(), Vec::new(), Sender::Person);
    for mut block in blocks {
        match block.peek("type").as_str() {
            Some("tool_result") => {
                let is_error = block.flag("is_error")?;
                let result = conversation.push_result(&mut block, "content", "tool_use_id")?;
                if is_error {
                    mark_as_error(&mut result["content"]);
                }
                sender = Sender::Tool;
            }
            Some("tool_addition") => {
                let mut tool = block.need_object("tool")?;
                match tool.object("definition")? {
                    Some(definition) => drop(conversation.tools.add(definition)?),
                    None => conversation.tools.set_offered(tool, true)?,
                }
            }
            Some("tool_removal") => conversation.tools.set_offered(block.need_object("tool")?, false)?,
            _ if sender == Sender::Tool && !has_text => {
                let more = content::parts(block, sender, &mut conversation.attachments)?;
                extend(&mut conversation.last_mut().expect("a result came before")["content"], more);
            }
            _ => parts.extend(content::parts(block, sender, &mut own)?),
        }
    }
    if !parts.is_empty() {
        conversation.push(role, parts.into());
        conversation.attachments.append(&mut own);
    }
    Ok(())
}

fn extend(content: &mut Value, more: Vec<Value>) {
    if let Value::String(text) = content {
        *content = vec![content::text_part(std::mem::take(text))].into();
    }
    content.as_array_mut().expect("content is text or a list").extend(more);
}

fn mark_as_error(content: &mut Value) {
    const MARK: &str = "Error: ";
    match content {
        Value::String(text) => text.insert_str(0, MARK),
        Value::Array(parts) => match parts.first_mut().and_then(|part| part.get_mut("text")) {
            Some(text) => mark_as_error(text),
            None => parts.insert(0, content::text_part(MARK.into())),
        },
        _ => {}
    }
}

#[derive(Default)]
pub(super) struct MessageWriter {
    /// As it stands, but for its content.
    message: Value,
    /// The blocks that have been stopped.
    blocks: Vec<Json>,
    /// How many have been started.
    started: usize,
    /// The last of them, until it is stopped.
    open: Option<Value>,
    pings: usize,
}

fn usage(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.completion,
    })
}

impl MessageWriter {
    fn start_block(&mut self, block: Value, out: &mut Events) {
        self.stop_text(out);
        out.typed(&json!({ "type": "content_block_start", "index": self.started, "content_block": block }));
        (self.started, self.open) = (self.started + 1, Some(block));
    }

    fn delta(&self, delta: Value, out: &mut Events) {
        out.typed(&json!({ "type": "content_block_delta", "index": self.started - 1, "delta": delta }));
    }

    fn stop_block(&mut self, block: Json, out: &mut Events) {
        out.typed(&json!({ "type": "content_block_stop", "index": self.started - 1 }));
        self.blocks.push(block);
    }

    fn stop_text(&mut self, out: &mut Events) {
        if let Some(block) = self.open.take() {
            self.stop_block(block.into(), out);
        }
    }

    /// `kind` is `text` or `thinking`, which names both the block and its field.
    fn append(&mut self, kind: &str, text: &str, out: &mut Events) {
        if self.open.as_ref().is_none_or(|block| block["type"] != kind) {
            let mut block = json!({ "type": kind, kind: "" });
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.start_block(block, out);
        }
        if let Some(Value::String(whole)) = self.open.as_mut().map(|block| &mut block[kind]) {
            whole.push_str(text);
        }
        self.delta(json!({ "type": format!("{kind}_delta"), kind: text }), out);
    }

    fn finish(&mut self, summary: Summary, out: &mut Events) {
        self.stop_text(out);
        let reason = match summary.finish {
            Finish::EndToken => "end_turn",
            Finish::StopString => "stop_sequence",
            Finish::Limit => "max_tokens",
            Finish::ContextFull => "model_context_window_exceeded",
            Finish::ToolCalls => "tool_use",
        };
        let delta = json!({ "stop_reason": reason, "stop_sequence": summary.stop_string });
        out.typed(&json!({ "type": "message_delta", "delta": delta, "usage": usage(summary.usage) }));
        self.message["stop_reason"] = reason.into();
        self.message["stop_sequence"] = summary.stop_string.into();
        self.message["usage"] = usage(summary.usage);
    }
}

impl Writer for MessageWriter {
    fn open(&mut self, model: &str, prompt: usize, out: &mut Events) {
        self.message = json!({
            "id": respond::new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(Usage { prompt, ..Usage::default() }),
        });
        let mut start = json!({ "type": "message_start", "message": self.message });
        start["message"]["content"] = json!([]);
        out.typed(&start);
    }

    fn write(&mut self, _: usize, event: Event, _: &[Token], out: &mut Events) {
        match event {
            Event::Text(text) => self.append("text", &text, out),
            Event::Reasoning(text) => self.append("thinking", &text, out),
            Event::CallName(name) => {
                let id = respond::new_id("toolu_");
                self.start_block(json!({ "type": "tool_use", "id": id, "name": name, "input": {} }), out);
            }
            Event::CallArguments(text) => {
                self.delta(json!({ "type": "input_json_delta", "partial_json": text }), out)
            }
            // Clients run a call when its block stops, so one that was broken off never does.
            Event::CallEnd(call) => {
                if let Some((block, call)) = self.open.take().zip(call) {
                    let block = json!({ "type": "tool_use", "id": block["id"], "name": call.name });
                    self.stop_block(Json::from(block).with("input", Json::raw(call.arguments)), out);
                }
            }
            Event::Done(summary) => self.finish(summary, out),
        }
    }

    fn keep_alive(&mut self, out: &mut Events) {
        self.pings += 1;
        match self.open.as_ref().map(|block| block["type"].as_str().unwrap_or_default()) {
            _ if !self.pings.is_multiple_of(PINGS_PER_EVENT) => out.typed(&json!({ "type": "ping" })),
            Some("tool_use") => self.write(0, Event::CallArguments(String::new()), &[], out),
            Some("thinking") => self.append("thinking", "", out),
            Some(_) => self.append("text", "", out),
            None => {
                let delta = json!({ "stop_reason": self.message["stop_reason"], "stop_sequence": null });
                let usage = json!({ "output_tokens": self.message["usage"]["output_tokens"] });
                out.typed(&json!({ "type": "message_delta", "delta": delta, "usage": usage }));
            }
        }
    }

    fn close(&mut self, out: &mut Events) {
        out.typed(&json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        out.typed(&error.body(Dialect::Anthropic));
    }

    fn whole(self) -> Json {
        Json::from(self.message).with("content", Json::list(self.blocks))
    }
}
