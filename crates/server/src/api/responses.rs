//! `/v1/responses`. Nothing is stored, so a client sends the whole conversation each time.

use pewter_engine::{Attachment, Chat, MAX_ALTERNATIVES, Piece, Prompt, ToolCall};
use serde_json::{Value, json};

use super::conversation::{self, Assistant};
use super::openai;
use super::options;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::job::{Ask, Event, Summary, Usage};
use crate::respond::{self, Events, Writer};

pub(super) fn translate(fields: &mut Fields) -> Result<(Ask, ResponseWriter)> {
    let writer =
        ResponseWriter { response: blank_response(fields), items: Vec::new(), open: None, sequence: 0 };
    if let Some(name) =
        ["previous_response_id", "conversation"].into_iter().find(|name| !fields.peek(name).is_null())
    {
        return Err(
            fields.invalid(name, "is not supported, as nothing is stored; send every turn in `input`")
        );
    }
    let mut chat = conversation::chat(fields)?;
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        chat.push("system", &instructions);
    }
    let (before, mut attachments) = (chat.messages.len(), Vec::new());
    if fields.peek("input").is_string() {
        chat.push("user", &fields.need::<String>("input")?);
    } else {
        add_items(&mut chat, &mut attachments, fields)?;
    }
    if chat.messages.len() == before {
        return Err(fields.invalid("input", "is missing or empty; give a string or at least one message"));
    }
    chat.tools = conversation::openai_tools(fields)?;

    let mut request = options::request(fields, Prompt::Chat(chat))?;
    request.max_tokens = options::max_tokens(fields, "max_output_tokens")?;
    request.attachments = attachments;
    request.continue_assistant = false;
    request.tool_choice = conversation::openai_tool_choice(fields)?;
    request.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    if let Some(mut reasoning) = fields.object("reasoning")? {
        request.think = options::effort(&mut reasoning, "effort")?;
    }
    if let Some(mut text) = fields.object("text")? {
        request.format = options::format(&mut text, "format")?;
        text.finish()?;
    }
    let include: Vec<String> = fields.take("include")?.unwrap_or_default();
    let is_included = include.iter().any(|name| name == "message.output_text.logprobs");
    let alternatives = fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?.unwrap_or(0);
    request.logprobs = (is_included || alternatives > 0).then_some(alternatives);
    Ok((options::ask(fields, request.into(), 1)?, writer))
}

/// A response repeats its request's settings.
fn blank_response(fields: &Fields) -> Value {
    let mut response = json!({
        "id": respond::new_id("resp_"),
        "object": "response",
        "created_at": respond::unix_time(),
        "status": "in_progress",
        "model": null,
        "output": [],
        "usage": null,
        "error": null,
        "incomplete_details": null,
        "previous_response_id": null,
        "store": false,
        "truncation": "disabled",
    });
    for (name, default) in [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("reasoning", Value::Null),
        ("temperature", Value::Null),
        ("text", json!({ "format": { "type": "text" } })),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ] {
        response[name] =
            Some(fields.peek(name)).filter(|value| !value.is_null()).map_or(default, Value::clone);
    }
    response
}

/// The reasoning, text and calls of one turn are separate items here, and one message to a template.
fn add_items(chat: &mut Chat, attachments: &mut Vec<Attachment>, fields: &mut Fields) -> Result<()> {
    let mut turn = Assistant::default();
    for item in fields.objects("input")? {
        let mut item = item?;
        let message = match item.take::<String>("type")?.as_deref() {
            None | Some("message") => {
                let role = conversation::role(&mut item, &["system", "developer", "user", "assistant"])?;
                let content = match role {
                    "user" => conversation::content(&mut item, "content", attachments)?,
                    _ => conversation::text(&mut item, "content")?.map(Value::from),
                };
                match content.ok_or_else(|| item.missing("content"))? {
                    Value::String(text) if role == "assistant" => {
                        turn.content.push(text);
                        continue;
                    }
                    content => json!({ "role": role, "content": content }),
                }
            }
            Some("reasoning") => {
                let name = if item.peek("content").is_null() { "summary" } else { "content" };
                turn.reasoning.extend(conversation::parts(&mut item, name)?);
                continue;
            }
            Some("function_call") => {
                turn.call(item.take("call_id")?, item.need("name")?, conversation::arguments(&mut item)?);
                continue;
            }
            Some("function_call_output") => {
                let output = conversation::content(&mut item, "output", attachments)?
                    .ok_or_else(|| item.missing("output"))?;
                conversation::tool_result(item.take("call_id")?, output)
            }
            Some(other) => {
                return Err(item.unsupported(
                    "type",
                    other,
                    "message, reasoning, function_call or function_call_output",
                ));
            }
        };
        if !turn.is_empty() {
            chat.messages.push(std::mem::take(&mut turn).message());
        }
        chat.messages.push(message);
    }
    if !turn.is_empty() {
        chat.messages.push(turn.message());
    }
    Ok(())
}

pub(super) struct ResponseWriter {
    /// As it stands, but for its output.
    response: Value,
    /// Those that are done.
    items: Vec<Value>,
    open: Option<TextItem>,
    sequence: u64,
}

/// A message or reasoning, with its one part.
struct TextItem {
    is_reasoning: bool,
    id: String,
    text: String,
    logprobs: Vec<Value>,
}

impl TextItem {
    fn part(&self) -> Value {
        if self.is_reasoning {
            json!({ "type": "reasoning_text", "text": self.text })
        } else {
            json!({ "type": "output_text", "text": self.text, "annotations": [], "logprobs": self.logprobs })
        }
    }

    fn item(&self, status: &str, parts: &[Value]) -> Value {
        if self.is_reasoning {
            json!({ "type": "reasoning", "id": self.id, "status": status, "summary": [], "content": parts })
        } else {
            json!({ "type": "message", "id": self.id, "status": status, "role": "assistant", "content": parts })
        }
    }
}

impl ResponseWriter {
    fn send(&mut self, kind: &str, mut event: Value, out: &mut Events) {
        event["type"] = format!("response.{kind}").into();
        event["sequence_number"] = self.sequence.into();
        self.sequence += 1;
        out.typed(&event);
    }

    /// An event about the item that is being written.
    fn send_of_item(&mut self, kind: &str, mut event: Value, out: &mut Events) {
        event["output_index"] = self.items.len().into();
        self.send(kind, event, out);
    }

    fn send_of_part(&mut self, item: &TextItem, kind: &str, mut event: Value, out: &mut Events) {
        event["item_id"] = item.id.as_str().into();
        event["content_index"] = 0.into();
        self.send_of_item(kind, event, out);
    }

    fn append(&mut self, is_reasoning: bool, text: &str, logprobs: Vec<Value>, out: &mut Events) {
        let mut item = self.open.take_if(|item| item.is_reasoning == is_reasoning).unwrap_or_else(|| {
            self.end_text("completed", out);
            let id = respond::new_id(if is_reasoning { "rs_" } else { "msg_" });
            let item = TextItem { is_reasoning, id, text: String::new(), logprobs: Vec::new() };
            self.send_of_item("output_item.added", json!({ "item": item.item("in_progress", &[]) }), out);
            self.send_of_part(&item, "content_part.added", json!({ "part": item.part() }), out);
            item
        });
        if is_reasoning {
            self.send_of_part(&item, "reasoning_text.delta", json!({ "delta": text }), out);
        } else {
            self.send_of_part(
                &item,
                "output_text.delta",
                json!({ "delta": text, "logprobs": logprobs }),
                out,
            );
        }
        item.text += text;
        item.logprobs.extend(logprobs);
        self.open = Some(item);
    }

    fn end_text(&mut self, status: &str, out: &mut Events) {
        let Some(item) = self.open.take() else { return };
        if item.is_reasoning {
            self.send_of_part(&item, "reasoning_text.done", json!({ "text": item.text }), out);
        } else {
            self.send_of_part(
                &item,
                "output_text.done",
                json!({ "text": item.text, "logprobs": item.logprobs }),
                out,
            );
        }
        self.send_of_part(&item, "content_part.done", json!({ "part": item.part() }), out);
        self.end_item(item.item(status, &[item.part()]), out);
    }

    fn end_item(&mut self, item: Value, out: &mut Events) {
        self.send_of_item("output_item.done", json!({ "item": item }), out);
        self.items.push(item);
    }

    fn call(&mut self, ToolCall { name, arguments }: ToolCall, out: &mut Events) {
        self.end_text("completed", out);
        let (id, call_id) = (respond::new_id("fc_"), respond::new_id("call_"));
        let item = |status: &str, arguments: &str| {
            json!({
                "type": "function_call",
                "id": id,
                "status": status,
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            })
        };
        self.send_of_item("output_item.added", json!({ "item": item("in_progress", "") }), out);
        self.send_of_item("function_call_arguments.delta", json!({ "item_id": id, "delta": arguments }), out);
        let done = json!({ "item_id": id, "name": name, "arguments": arguments });
        self.send_of_item("function_call_arguments.done", done, out);
        self.end_item(item("completed", &arguments), out);
    }

    fn finish(&mut self, summary: Summary, out: &mut Events) {
        let Usage { prompt, cached, completion, reasoning } = summary.usage;
        self.response["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": completion,
            "output_tokens_details": { "reasoning_tokens": reasoning },
            "total_tokens": prompt + completion,
        });
        let status = if summary.finish.is_cut() { "incomplete" } else { "completed" };
        if summary.finish.is_cut() {
            self.response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        self.end_text(status, out);
        self.end(status, out);
    }

    fn end(&mut self, status: &str, out: &mut Events) {
        self.response["status"] = status.into();
        self.response["output"] = std::mem::take(&mut self.items).into();
        self.send(status, json!({ "response": self.response }), out);
    }
}

impl Writer for ResponseWriter {
    fn open(&mut self, model: &str, _: usize, out: &mut Events) {
        self.response["model"] = model.into();
        for kind in ["created", "in_progress"] {
            self.send(kind, json!({ "response": self.response }), out);
        }
    }

    fn write(&mut self, _: usize, event: Event, out: &mut Events) {
        match event {
            Event::Piece(Piece::Text(text), tokens) => {
                self.append(false, &text, openai::logprobs(&tokens), out)
            }
            Event::Piece(Piece::Reasoning(text), _) => self.append(true, &text, Vec::new(), out),
            Event::Piece(Piece::CallName(_) | Piece::CallArguments(_), _) => {}
            Event::Piece(Piece::ToolCall(call), _) => self.call(call, out),
            Event::Done(summary) => self.finish(summary, out),
        }
    }

    /// The stream's last event is the response itself.
    fn close(&mut self, _: &mut Events) {}

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        self.end_text("incomplete", out);
        self.response["error"] = json!({ "code": "server_error", "message": error.message });
        self.end("failed", out);
    }

    fn whole(self) -> Value {
        self.response
    }
}
