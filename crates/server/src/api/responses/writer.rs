//! A reply as a response's items and events.

use pewter_engine::ToolCall;
use serde_json::{Value, json};

use super::store::Draft;
use crate::api::openai;
use crate::api::tools::{self, InputReader, Kind, Tools};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::job::{Event, Summary, Token, Usage};
use crate::respond::{self, Events, Writer};
use crate::spliced::{Json, List};

/// A response repeats its request's settings.
pub(super) fn settings(fields: &Fields) -> Json {
    let mut settings =
        json!({ "object": "response", "created_at": respond::unix_time(), "truncation": "disabled" });
    for (name, default) in [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("previous_response_id", Value::Null),
        ("reasoning", Value::Null),
        ("store", json!(true)),
        ("temperature", Value::Null),
        ("text", json!({ "format": { "type": "text" } })),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
        ("top_p", Value::Null),
    ] {
        settings[name] =
            Some(fields.peek(name)).filter(|value| !value.is_null()).map_or(default, Value::clone);
    }
    settings.into()
}

pub(in crate::api) struct ResponseWriter {
    settings: Json,
    id: String,
    model: String,
    status: &'static str,
    usage: Value,
    error: Value,
    tools: Tools,
    /// The items that are done, and the same without log probabilities for the store.
    output: Vec<Json>,
    stored: Vec<Value>,
    draft: Option<Draft>,
    /// How many items have been begun.
    begun: usize,
    text: Option<TextItem>,
    call: Option<CallItem>,
    sequence: u64,
}

/// A message or reasoning, with its one part.
struct TextItem {
    is_reasoning: bool,
    id: String,
    text: String,
    logprobs: List,
}

impl TextItem {
    /// Without its content.
    fn item(&self, status: &str) -> Value {
        if self.is_reasoning {
            let summary = Vec::from_iter((!self.text.is_empty()).then(|| self.summary()));
            json!({ "type": "reasoning", "id": self.id, "status": status, "summary": summary })
        } else {
            json!({ "type": "message", "id": self.id, "status": status, "role": "assistant" })
        }
    }

    /// Without its log probabilities.
    fn part(&self) -> Value {
        if self.is_reasoning {
            json!({ "type": "reasoning_text", "text": self.text })
        } else {
            json!({ "type": "output_text", "text": self.text, "annotations": [] })
        }
    }

    /// Reasoning is its own summary too, since that is all that most clients show.
    fn summary(&self) -> Value {
        json!({ "type": "summary_text", "text": self.text })
    }

    fn with_logprobs(&self, object: Value, logprobs: Json) -> Json {
        if self.is_reasoning { object.into() } else { Json::from(object).with("logprobs", logprobs) }
    }

    fn events(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }
}

struct CallItem {
    kind: Kind,
    /// As it was added.
    item: Value,
    arguments: String,
    /// How much of a custom tool's text has been sent, and what reads more.
    input: (usize, InputReader),
}

impl ResponseWriter {
    pub(super) fn new(settings: Json, tools: Tools, draft: Option<Draft>) -> Self {
        Self {
            settings,
            id: respond::new_id("resp_"),
            model: String::new(),
            status: "in_progress",
            usage: Value::Null,
            error: Value::Null,
            tools,
            output: Vec::new(),
            stored: Vec::new(),
            draft,
            begun: 0,
            text: None,
            call: None,
            sequence: 0,
        }
    }

    fn response(&self) -> Json {
        let cut = (self.status == "incomplete").then(|| json!({ "reason": "max_output_tokens" }));
        let fields = [
            ("id", json!(self.id)),
            ("model", json!(self.model)),
            ("status", json!(self.status)),
            ("usage", self.usage.clone()),
            ("error", self.error.clone()),
            ("incomplete_details", json!(cut)),
        ];
        let response =
            fields.into_iter().fold(self.settings.clone(), |it, (name, value)| it.with(name, value));
        response.with("output", Json::list(self.output.iter().cloned()))
    }

    fn send(&mut self, kind: &str, event: Json, out: &mut Events) {
        let kind = format!("response.{kind}");
        out.named(&kind, event.with("type", json!(kind)).with("sequence_number", json!(self.sequence)));
        self.sequence += 1;
    }

    fn send_response(&mut self, kind: &str, out: &mut Events) {
        self.send(kind, Json::object("response", self.response()), out);
    }

    /// An event about the last item.
    fn send_of_item(&mut self, kind: &str, event: impl Into<Json>, out: &mut Events) {
        self.send(kind, event.into().with("output_index", json!(self.begun - 1)), out);
    }

    fn send_of_part(&mut self, item: &TextItem, kind: &str, event: impl Into<Json>, out: &mut Events) {
        let index = if kind.starts_with("reasoning_summary") { "summary_index" } else { "content_index" };
        self.send_of_item(kind, event.into().with("item_id", json!(item.id)).with(index, json!(0)), out);
    }

    fn begin_item(&mut self, item: impl Into<Json>, out: &mut Events) {
        self.end_text("completed", out);
        self.begun += 1;
        self.send_of_item("output_item.added", Json::object("item", item), out);
    }

    fn end_item(&mut self, item: Json, stored: Value, out: &mut Events) {
        self.send_of_item("output_item.done", Json::object("item", item.clone()), out);
        self.output.push(item);
        self.stored.push(stored);
    }

    fn begin_text(&mut self, is_reasoning: bool, out: &mut Events) -> TextItem {
        let id = respond::new_id(if is_reasoning { "rs_" } else { "msg_" });
        let item = TextItem { is_reasoning, id, text: String::new(), logprobs: List::default() };
        self.begin_item(Json::from(item.item("in_progress")).with("content", json!([])), out);
        let part = item.with_logprobs(item.part(), json!([]).into());
        self.send_of_part(&item, "content_part.added", Json::object("part", part), out);
        if is_reasoning {
            self.send_of_part(&item, "reasoning_summary_part.added", json!({ "part": item.summary() }), out);
        }
        item
    }

    fn append(&mut self, is_reasoning: bool, text: &str, tokens: &[Token], out: &mut Events) {
        let open = self.text.take_if(|item| item.is_reasoning == is_reasoning);
        let mut item = open.unwrap_or_else(|| self.begin_text(is_reasoning, out));
        if out.is_wanted() {
            let mut logprobs = List::default();
            openai::add_logprobs(&mut logprobs, tokens);
            let delta = item.with_logprobs(json!({ "delta": text }), logprobs.into());
            self.send_of_part(&item, &format!("{}.delta", item.events()), delta.clone(), out);
            if is_reasoning {
                self.send_of_part(&item, "reasoning_summary_text.delta", delta, out);
            }
        }
        item.text += text;
        openai::add_logprobs(&mut item.logprobs, tokens);
        self.text = Some(item);
    }

    fn end_text(&mut self, status: &str, out: &mut Events) {
        let Some(mut item) = self.text.take() else { return };
        let logprobs = Json::from(std::mem::take(&mut item.logprobs));
        let done = item.with_logprobs(json!({ "text": item.text }), logprobs.clone());
        let part = item.with_logprobs(item.part(), logprobs);
        self.send_of_part(&item, &format!("{}.done", item.events()), done.clone(), out);
        self.send_of_part(&item, "content_part.done", Json::object("part", part.clone()), out);
        if item.is_reasoning {
            self.send_of_part(&item, "reasoning_summary_text.done", done, out);
            self.send_of_part(&item, "reasoning_summary_part.done", json!({ "part": item.summary() }), out);
        }
        let mut stored = item.item(status);
        stored["content"] = json!([item.part()]);
        self.end_item(Json::from(item.item(status)).with("content", Json::list([part])), stored, out);
    }

    fn begin_call(&mut self, function: &str, out: &mut Events) {
        let (name, kind) = self.tools.called(function);
        let (prefix, mut item) = match kind {
            Kind::Function => ("fc_", json!({ "type": "function_call", "name": name.name, "arguments": "" })),
            Kind::Custom => ("ctc_", json!({ "type": "custom_tool_call", "name": name.name, "input": "" })),
            Kind::Search => {
                ("tsc_", json!({ "type": "tool_search_call", "execution": "client", "arguments": {} }))
            }
        };
        (item["id"], item["call_id"]) = (respond::new_id(prefix).into(), respond::new_id("call_").into());
        item["status"] = "in_progress".into();
        if let Some(namespace) = name.namespace {
            item["namespace"] = namespace.into();
        }
        self.begin_item(item.clone(), out);
        self.call = Some(CallItem { kind, item, arguments: String::new(), input: Default::default() });
    }

    fn send_delta(&mut self, call: &CallItem, delta: &str, out: &mut Events) {
        let kind = match call.kind {
            Kind::Function => "function_call_arguments.delta",
            Kind::Custom => "custom_tool_call_input.delta",
            Kind::Search => return,
        };
        self.send_of_item(kind, json!({ "item_id": call.item["id"], "delta": delta }), out);
    }

    fn add_arguments(&mut self, mut text: String, out: &mut Events) {
        let Some(mut call) = self.call.take() else { return };
        if call.kind == Kind::Custom {
            call.arguments += &text;
            text = call.input.1.read(&call.arguments);
            call.input.0 += text.len();
        }
        self.send_delta(&call, &text, out);
        self.call = Some(call);
    }

    fn end_call(&mut self, mut call: CallItem, ToolCall { arguments, .. }: ToolCall, out: &mut Events) {
        let id = call.item["id"].clone();
        match call.kind {
            Kind::Function => {
                let done = json!({ "item_id": id, "name": call.item["name"], "arguments": arguments });
                self.send_of_item("function_call_arguments.done", done, out);
                call.item["arguments"] = arguments.into();
            }
            Kind::Custom => {
                let input = tools::custom_input(&arguments);
                if let Some(rest) = input.get(call.input.0..).filter(|rest| !rest.is_empty()) {
                    self.send_delta(&call, rest, out);
                }
                self.send_of_item(
                    "custom_tool_call_input.done",
                    json!({ "item_id": id, "input": input }),
                    out,
                );
                call.item["input"] = input.into();
            }
            Kind::Search => call.item["arguments"] = serde_json::from_str(&arguments).unwrap_or_default(),
        }
        call.item["status"] = "completed".into();
        self.end_item(call.item.clone().into(), call.item, out);
    }

    fn finish(&mut self, summary: Summary, out: &mut Events) {
        let Usage { prompt, cached, completion, reasoning } = summary.usage;
        self.usage = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": 0 },
            "output_tokens": completion,
            "output_tokens_details": { "reasoning_tokens": reasoning },
            "total_tokens": prompt + completion,
        });
        self.status = if summary.finish.is_cut() { "incomplete" } else { "completed" };
        self.end_text(self.status, out);
        if let Some(draft) = self.draft.take() {
            draft.keep(&self.id, &self.stored);
        }
        self.send_response(self.status, out);
    }
}

impl Writer for ResponseWriter {
    fn open(&mut self, model: &str, _: usize, out: &mut Events) {
        self.model = model.into();
        ["created", "in_progress"].into_iter().for_each(|kind| self.send_response(kind, out));
    }

    fn write(&mut self, _: usize, event: Event, tokens: &[Token], out: &mut Events) {
        match event {
            Event::Text(text) => self.append(false, &text, tokens, out),
            Event::Reasoning(text) => self.append(true, &text, &[], out),
            Event::CallName(name) => self.begin_call(&name, out),
            Event::CallArguments(text) => self.add_arguments(text, out),
            // Clients run a call when its item is done, whatever its status, so one that was broken off never is.
            Event::CallEnd(whole) => {
                if let Some((call, whole)) = self.call.take().zip(whole) {
                    self.end_call(call, whole, out);
                }
            }
            Event::Done(summary) => self.finish(summary, out),
        }
    }

    /// The response as it stands lacks an open item, so a client that took it for the truth would lose that.
    fn keep_alive(&mut self, out: &mut Events) {
        match (&self.text, &self.call) {
            (Some(item), _) => self.append(item.is_reasoning, "", &[], out),
            (_, Some(call)) if call.kind != Kind::Search => self.add_arguments(String::new(), out),
            _ if self.status == "in_progress" => self.send_response("in_progress", out),
            _ => out.comment(),
        }
    }

    /// The stream's last event is the response itself.
    fn close(&mut self, _: &mut Events) {}

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        self.end_text("incomplete", out);
        (self.status, self.error) = ("failed", json!({ "code": "server_error", "message": error.message }));
        self.send_response("failed", out);
    }

    fn whole(self) -> Json {
        self.response()
    }
}
