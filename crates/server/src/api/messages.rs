//! Anthropic's `/v1/messages` and `/v1/messages/count_tokens`.

use std::sync::Arc;

use axum::response::Response;
use pewter_engine::{Attachment, Chat, Finish, Format, Piece, Prompt, Request, ToolChoice};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::conversation::{self, Assistant};
use super::options;
use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::{Ask, Event, Summary, Usage};
use crate::respond::{self, Events, Writer};
use crate::{App, body};

/// Claude Code starts its system prompt with a block like this. It is not meant for the model, and as it
/// changes from one request to the next it would defeat the prefix cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub(super) fn translate(fields: &mut Fields) -> Result<(Ask, MessageWriter)> {
    let mut request = request(fields)?;
    request.max_tokens =
        Some(options::max_tokens(fields, "max_tokens")?.ok_or_else(|| fields.missing("max_tokens"))?);
    request.stop = options::stop(fields, "stop_sequences")?;
    Ok((options::ask(fields, request.into(), 1)?, MessageWriter::default()))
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
    Ok(respond::json(&json!({ "input_tokens": count.await?? })))
}

fn request(fields: &mut Fields) -> Result<Request> {
    let mut chat = conversation::chat(fields)?;
    let mut system = if fields.peek("system").is_array() {
        conversation::parts(fields, "system")?
    } else {
        Vec::from_iter(conversation::text(fields, "system")?)
    };
    system.retain(|part| {
        !part.is_empty() && (!part.starts_with(BILLING_BLOCK) || part.trim_end().contains('\n'))
    });
    if !system.is_empty() {
        chat.push("system", &system.join("\n"));
    }
    let (before, mut attachments) = (chat.messages.len(), Vec::new());
    fields.objects("messages")?.try_for_each(|message| add_message(&mut chat, &mut attachments, message?))?;
    if chat.messages.len() == before {
        return Err(fields.invalid("messages", "is missing or empty; give at least one message"));
    }
    chat.tools = fields.objects("tools")?.map(|it| tool(it?)).collect::<Result<_>>()?;

    let mut request = options::request(fields, Prompt::Chat(chat))?;
    request.attachments = attachments;
    request.format = options::format(fields, "output_format")?;
    if let Some(mut config) = fields.object("output_config")? {
        match options::format(&mut config, "format")? {
            Format::Text => {}
            format => request.format = format,
        }
    }
    if let Some(mut thinking) = fields.object("thinking")? {
        request.think = match thinking.need::<String>("type")?.as_str() {
            "enabled" => Some(true),
            "disabled" => Some(false),
            "adaptive" => None,
            other => return Err(thinking.unsupported("type", other, "enabled, disabled or adaptive")),
        };
    }
    if let Some(mut choice) = fields.object("tool_choice")? {
        request.parallel_tool_calls = !choice.flag("disable_parallel_tool_use")?;
        request.tool_choice = match choice.need::<String>("type")?.as_str() {
            "auto" => ToolChoice::Auto,
            "any" => ToolChoice::Required,
            "none" => ToolChoice::None,
            "tool" => ToolChoice::Named(choice.need("name")?),
            other => return Err(choice.unsupported("type", other, "auto, any, tool or none")),
        };
    }
    Ok(request)
}

fn tool(mut tool: Fields) -> Result<Value> {
    match tool.take::<String>("type")?.as_deref() {
        None | Some("custom") => conversation::tool(&mut tool, "input_schema"),
        Some(other) => Err(tool.unsupported("type", other, "a custom tool with an `input_schema`")),
    }
}

fn add_message(chat: &mut Chat, attachments: &mut Vec<Attachment>, mut message: Fields) -> Result<()> {
    let role = conversation::role(&mut message, &["user", "assistant", "system"])?;
    if !message.peek("content").is_array() {
        chat.push(role, &message.need::<String>("content")?);
        return Ok(());
    }
    // Results become messages of their own, before the rest of this one.
    let (mut turn, mut parts, mut own) = (Assistant::default(), Vec::new(), Vec::new());
    for block in message.objects("content")? {
        let mut block = block?;
        match (block.need::<String>("type")?.as_str(), role) {
            ("text", "assistant") => turn.content.push(block.need("text")?),
            (kind @ "text", _) | (kind @ "image", "user") => {
                parts.push(conversation::part(kind, &mut block, &mut own)?)
            }
            ("thinking", "assistant") => turn.reasoning.push(block.need("thinking")?),
            // Only the model that wrote it can read it.
            ("redacted_thinking", "assistant") => {}
            ("tool_use", "assistant") => {
                turn.call(block.take("id")?, block.need("name")?, block.need("input")?)
            }
            ("tool_result", "user") => {
                let mut content =
                    conversation::content(&mut block, "content", attachments)?.unwrap_or("".into());
                if block.flag("is_error")? {
                    mark_as_error(&mut content);
                }
                chat.messages.push(conversation::tool_result(block.take("tool_use_id")?, content));
            }
            (other, "assistant") => {
                return Err(block.unsupported("type", other, "text, thinking or tool_use"));
            }
            (other, _) => return Err(block.unsupported("type", other, "text, image or tool_result")),
        }
    }
    if role == "assistant" {
        chat.messages.push(turn.message());
    } else if !parts.is_empty() {
        chat.messages.push(json!({ "role": role, "content": parts }));
        attachments.append(&mut own);
    }
    Ok(())
}

fn mark_as_error(content: &mut Value) {
    const MARK: &str = "Error: ";
    match content {
        Value::String(text) => text.insert_str(0, MARK),
        Value::Array(parts) => match parts.first_mut().and_then(|part| part.get_mut("text")) {
            Some(text) => mark_as_error(text),
            None => parts.insert(0, conversation::text_part(MARK.into())),
        },
        _ => {}
    }
}

#[derive(Default)]
pub(super) struct MessageWriter {
    /// As it stands.
    message: Value,
    blocks: Vec<Value>,
    /// Whether the last block has yet to be stopped.
    is_open: bool,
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
        self.stop_block(out);
        out.typed(
            &json!({ "type": "content_block_start", "index": self.blocks.len(), "content_block": block }),
        );
        self.blocks.push(block);
        self.is_open = true;
    }

    fn delta(&self, delta: Value, out: &mut Events) {
        out.typed(&json!({ "type": "content_block_delta", "index": self.blocks.len() - 1, "delta": delta }));
    }

    fn stop_block(&mut self, out: &mut Events) {
        if std::mem::take(&mut self.is_open) {
            out.typed(&json!({ "type": "content_block_stop", "index": self.blocks.len() - 1 }));
        }
    }

    /// `kind` is `text` or `thinking`, which names both the block and its field.
    fn append(&mut self, kind: &str, text: &str, out: &mut Events) {
        if self.blocks.last().is_none_or(|block| block["type"] != kind) {
            let mut block = json!({ "type": kind, kind: "" });
            if kind == "thinking" {
                block["signature"] = "".into();
            }
            self.start_block(block, out);
        }
        if let Some(Value::String(whole)) = self.blocks.last_mut().map(|block| &mut block[kind]) {
            whole.push_str(text);
        }
        self.delta(json!({ "type": format!("{kind}_delta"), kind: text }), out);
    }

    fn finish(&mut self, summary: Summary, out: &mut Events) {
        self.stop_block(out);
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
    const KEEP_ALIVE: &str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";

    fn open(&mut self, model: &str, prompt: usize, out: &mut Events) {
        self.message = json!({
            "id": respond::new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage(Usage { prompt, ..Usage::default() }),
        });
        out.typed(&json!({ "type": "message_start", "message": self.message }));
    }

    fn write(&mut self, _: usize, event: Event, out: &mut Events) {
        match event {
            Event::Piece(Piece::Text(text), _) => self.append("text", &text, out),
            Event::Piece(Piece::Reasoning(text), _) => self.append("thinking", &text, out),
            Event::Piece(Piece::CallName(_) | Piece::CallArguments(_), _) => {}
            Event::Piece(Piece::ToolCall(call), _) => {
                let id = respond::new_id("toolu_");
                self.start_block(
                    json!({ "type": "tool_use", "id": id, "name": call.name, "input": {} }),
                    out,
                );
                self.delta(json!({ "type": "input_json_delta", "partial_json": call.arguments }), out);
                self.stop_block(out);
                if let (Some(block), Ok(input)) =
                    (self.blocks.last_mut(), serde_json::from_str(&call.arguments))
                {
                    block["input"] = input;
                }
            }
            Event::Done(summary) => self.finish(summary, out),
        }
    }

    fn close(&mut self, out: &mut Events) {
        out.typed(&json!({ "type": "message_stop" }));
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        out.typed(&error.body(Dialect::Anthropic));
    }

    fn whole(mut self) -> Value {
        self.message["content"] = self.blocks.into();
        self.message
    }
}
