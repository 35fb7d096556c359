//! `/v1/responses`

use std::sync::Arc;

use pewter_engine::{MAX_ALTERNATIVES, ToolCall};
use serde_json::{Value, json};

use super::conversation::{self, Conversation};
use super::store::{Draft, Store};
use super::tools::{self, InputReader, Kind, Name, SEARCH, Tools};
use super::{content, options};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::job::{Ask, Event, Summary, Token, Usage};
use crate::respond::{self, Events, Writer};
use crate::spliced::{Json, List};

pub(super) fn translate(store: &Arc<Store>, fields: &mut Fields) -> Result<(Ask, ResponseWriter)> {
    let settings = settings(fields);
    if fields.has("conversation") {
        return Err(fields.refuse_for("conversation", "previous_response_id"));
    }
    let (items, draft) = store.input(fields)?;
    let mut conversation = Conversation::new(fields)?;
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        conversation.push("system", instructions.into());
    }
    let (before, mut updates) = (conversation.len(), Vec::new());
    for mut item in items {
        if item.peek("type") == "configuration_update" {
            item.object("tools")?.map_or(Ok(()), |update| update_tools(&mut conversation.tools, update))?;
            updates.push(item);
        } else {
            add_item(&mut conversation, item)?;
        }
    }
    if conversation.len() == before {
        return Err(fields.invalid("input", "is missing or empty; give a string or at least one message"));
    }
    let tool_choice = conversation.tools.openai_choice(fields)?;

    let (mut request, tools) = conversation.request(fields)?;
    request.max_tokens = options::max_tokens(fields, "max_output_tokens")?;
    (request.continue_assistant, request.tool_choice) = (false, tool_choice);
    request.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    for settings in [&mut *fields].into_iter().chain(&mut updates) {
        options::reasoning(settings, &mut request)?;
        if let Some(mut text) = settings.object("text")? {
            request.format = options::format(&mut text, "format")?;
            text.finish()?;
        }
    }
    let include: Vec<String> = fields.take("include")?.unwrap_or_default();
    let is_included = include.iter().any(|name| name == "message.output_text.logprobs");
    let alternatives = fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?.unwrap_or(0);
    request.logprobs = (is_included || alternatives > 0).then_some(alternatives);
    let response = json!({
        "id": respond::new_id("resp_"), "model": "", "status": "in_progress",
        "usage": null, "error": null, "incomplete_details": null,
    });
    let writer = ResponseWriter { settings, response, tools, draft, ..ResponseWriter::default() };
    Ok((options::ask(fields, request, 1)?, writer))
}

fn add_item(conversation: &mut Conversation, mut item: Fields) -> Result<()> {
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match conversation::role(&mut item, &["system", "developer", "user", "assistant"])? {
            "assistant" => {
                let text = content::text(&mut item, "content")?;
                conversation.say([text.ok_or_else(|| item.missing("content"))?]);
            }
            role => _ = conversation.push_content(role, &mut item)?,
        },
        "reasoning" => {
            let content = content::texts(&mut item, "content")?;
            let mut summary = || content::texts(&mut item, "summary");
            conversation.think(if content.is_empty() { summary()? } else { content });
        }
        kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
            let name = if kind == "tool_search_call" { Name::plain(SEARCH) } else { Name::read(&mut item)? };
            let arguments = match kind {
                "custom_tool_call" => tools::custom_arguments(&mut item)?,
                _ => conversation::arguments(&mut item, "arguments")?,
            };
            conversation.call(item.take("call_id")?, &name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            conversation.push_result(&mut item, "output", "call_id")?;
        }
        "tool_search_output" => {
            let found = json!({ "tools_found": conversation.tools.add_all(&mut item, "tools")? });
            conversation.push_result(&mut item, "output", "call_id")?["content"] = found.to_string().into();
        }
        "additional_tools" => drop(conversation.tools.add_all(&mut item, "tools")?),
        // To pass over one would be to answer without the conversation that it stands for.
        kind @ ("compaction" | "compaction_trigger") => {
            let supported = "a summary in a message, as only OpenAI can read its own";
            return Err(item.unsupported("type", kind, supported));
        }
        kind if kind.ends_with("_call") => conversation.say([content::in_words(kind, item)]),
        kind => _ = conversation.push("user", Value::from(content::in_words(kind, item))),
    }
    Ok(())
}

fn update_tools(tools: &mut Tools, mut update: Fields) -> Result<()> {
    if update.has("replace") {
        tools.withdraw_all()?;
    }
    for tool in update.objects("replace")?.chain(update.objects("add")?) {
        match tool? {
            tool if Tools::is_reference(&tool) => tools.set_offered(tool, true)?,
            tool => drop(tools.add(tool)?),
        }
    }
    update.objects("remove")?.try_for_each(|tool| tools.set_offered(tool?, false))
}

/// A response repeats its request's settings.
fn settings(fields: &Fields) -> Json {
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
        settings[name] = if fields.has(name) { fields.peek(name).clone() } else { default };
    }
    settings.into()
}

#[derive(Default)]
pub(super) struct ResponseWriter {
    settings: Json,
    /// Its other fields as they stand, but for `output`.
    response: Value,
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
    fn response(&self) -> Json {
        let output = Json::list(self.output.iter().cloned());
        self.settings.clone().and(self.response.clone()).with("output", output)
    }

    fn send(&mut self, kind: &str, event: Json, out: &mut Events) {
        let kind = format!("response.{kind}");
        out.named(&kind, event.and(json!({ "type": kind, "sequence_number": self.sequence })));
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
        self.send_of_item(kind, event.into().and(json!({ "item_id": item.id, index: 0 })), out);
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
            let logprobs = Json::list(tokens.iter().map(|token| Json::raw(token.json.clone())));
            let delta = item.with_logprobs(json!({ "delta": text }), logprobs);
            self.send_of_part(&item, &format!("{}.delta", item.events()), delta.clone(), out);
            if is_reasoning {
                self.send_of_part(&item, "reasoning_summary_text.delta", delta, out);
            }
        }
        item.text += text;
        tokens.iter().for_each(|token| item.logprobs.push(&token.json));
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
                let done = json!({ "item_id": id, "input": input });
                self.send_of_item("custom_tool_call_input.done", done, out);
                call.item["input"] = input.into();
            }
            Kind::Search => call.item["arguments"] = serde_json::from_str(&arguments).unwrap_or_default(),
        }
        call.item["status"] = "completed".into();
        self.end_item(call.item.clone().into(), call.item, out);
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
        self.response["status"] = status.into();
        self.response["incomplete_details"] =
            summary.finish.is_cut().then(|| json!({ "reason": "max_output_tokens" })).into();
        self.end_text(status, out);
        if let Some(draft) = self.draft.take() {
            draft.keep(self.response["id"].as_str().unwrap_or_default(), &self.stored);
        }
        self.send_response(status, out);
    }
}

impl Writer for ResponseWriter {
    fn open(&mut self, model: &str, _: usize, out: &mut Events) {
        self.response["model"] = model.into();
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
            _ if self.response["status"] == "in_progress" => self.send_response("in_progress", out),
            _ => out.comment(),
        }
    }

    /// The stream's last event is the response itself.
    fn close(&mut self, _: &mut Events) {}

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        self.end_text("incomplete", out);
        self.response["status"] = "failed".into();
        self.response["error"] = json!({ "code": "server_error", "message": error.message });
        self.send_response("failed", out);
    }

    fn whole(self) -> Json {
        self.response()
    }
}
