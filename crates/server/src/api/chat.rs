//! `/v1/chat/completions`

use pewter_engine::MAX_ALTERNATIVES;
use serde_json::{Value, json};

use super::content;
use super::conversation::{self, Conversation};
use super::openai::Envelope;
use super::options::{self, MAX_CHOICES};
use super::tools::{self, Kind, Name, Tools};
use crate::error::Result;
use crate::fields::Fields;
use crate::job::{Ask, Event, Token};
use crate::respond::{self, Events, Writer};
use crate::spliced::{Json, List};

pub(super) fn translate(fields: &mut Fields) -> Result<(Ask, ChatWriter)> {
    let mut conversation = Conversation::new(fields)?;
    fields.objects("messages")?.try_for_each(|message| add_message(&mut conversation, message?))?;
    if conversation.len() == 0 {
        return Err(fields.invalid("messages", "is missing or empty; give at least one message"));
    }
    if fields.value("web_search_options").is_some() {
        tools::leave_out("web_search");
    }
    let tool_choice = conversation.tools.openai_choice(fields)?;

    let (mut request, tools) = conversation.request(fields)?;
    let older_limit = options::max_tokens(fields, "max_tokens")?;
    request.max_tokens = options::max_tokens(fields, "max_completion_tokens")?.or(older_limit);
    // vLLM's fields.
    request.continue_assistant = match fields.take("continue_final_message")? {
        Some(true) => fields.take::<bool>("add_generation_prompt").map(|_| true)?,
        Some(false) => false,
        None => fields.peek("add_generation_prompt") != true,
    };
    request.stop = options::stop(fields, "stop")?;
    request.format = options::format(fields, "response_format")?;
    request.tool_choice = tool_choice;
    request.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    request.logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?)
    {
        (true, alternatives) => Some(alternatives.unwrap_or(0)),
        (false, None | Some(0)) => None,
        (false, Some(_)) => return Err(fields.invalid("top_logprobs", "needs `logprobs`; set that to true")),
    };

    let n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    let writer = ChatWriter {
        envelope: Envelope::new(fields, "chatcmpl-", "chat.completion.chunk", n)?,
        tools,
        has_logprobs: request.logprobs.is_some(),
        choices: (0..n).map(|_| Choice::default()).collect(),
    };
    Ok((options::ask(fields, request, n)?, writer))
}

fn add_message(conversation: &mut Conversation, mut fields: Fields) -> Result<()> {
    let roles = ["system", "developer", "user", "assistant", "tool", "function"];
    let message = match conversation::role(&mut fields, &roles)? {
        "assistant" => add_turn(conversation, &mut fields)?,
        "tool" | "function" => conversation.push_result(&mut fields, "content", "tool_call_id")?,
        role => conversation.push_content(role, &mut fields)?,
    };
    if let Some(name) = fields.take::<String>("name")? {
        message["name"] = name.into();
    }
    Ok(())
}

fn add_turn<'a>(conversation: &'a mut Conversation, fields: &mut Fields) -> Result<&'a mut Value> {
    if fields.has("audio") {
        return Err(fields.invalid("audio", "is not supported; put what was said in `content`"));
    }
    conversation.say(content::text(fields, "content")?.or(fields.take("refusal")?));
    conversation.think(fields.take::<String>("reasoning_content")?.or(fields.take("reasoning")?));
    for call in fields.object("function_call").transpose().into_iter().chain(fields.objects("tool_calls")?) {
        let mut call = call?;
        let kind = call.one_of("type", &[("function", Kind::Function), ("custom", Kind::Custom)])?;
        let (id, kind) = (call.take("id")?, kind.unwrap_or(Kind::Function));
        let mut call = tools::inner(call, kind)?;
        let arguments = match kind {
            Kind::Custom => tools::custom_arguments(&mut call)?,
            _ => conversation::arguments(&mut call, "arguments")?,
        };
        conversation.call(id, &Name::read(&mut call)?, arguments);
    }
    Ok(conversation.last_mut().expect("the turn is a message"))
}

pub(super) struct ChatWriter {
    envelope: Envelope,
    tools: Tools,
    has_logprobs: bool,
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    /// Whether the call that is being written is a custom tool's. It is sent whole, since half of its text would
    /// pass for all of it.
    holds_call: bool,
    /// The log probabilities that have not been sent.
    logprobs: List,
    finish_reason: Option<&'static str>,
}

impl Choice {
    /// Adds a call, and returns the delta that says so.
    fn start_call(&mut self, kind: &str, call: Value) -> Value {
        let mut call = json!({ "id": respond::new_id("call_"), "type": kind, kind: call });
        self.calls.push(call.clone());
        call["index"] = (self.calls.len() - 1).into();
        json!({ "tool_calls": [call] })
    }
}

fn describe(index: usize, name: &str, message: Value, logprobs: Option<List>, reason: Option<&str>) -> Json {
    let logprobs = logprobs.map(|list| Json::object("content", list).with("refusal", Value::Null));
    Json::from(json!({ "index": index, name: message, "finish_reason": reason })).with("logprobs", logprobs)
}

impl ChatWriter {
    fn send(&mut self, index: usize, delta: Value, tokens: &[Token], out: &mut Events) {
        let choice = &mut self.choices[index];
        tokens.iter().for_each(|token| choice.logprobs.push(&token.json));
        if out.is_wanted() {
            let logprobs = (!tokens.is_empty()).then(|| std::mem::take(&mut choice.logprobs));
            self.envelope.send(describe(index, "delta", delta, logprobs, choice.finish_reason), out);
        }
    }
}

impl Writer for ChatWriter {
    fn open(&mut self, model: &str, _: usize, out: &mut Events) {
        self.envelope.model = model.into();
        for index in 0..self.choices.len() {
            self.send(index, json!({ "role": "assistant", "content": "" }), &[], out);
        }
    }

    fn write(&mut self, index: usize, event: Event, tokens: &[Token], out: &mut Events) {
        let choice = &mut self.choices[index];
        let delta = match event {
            Event::Text(text) => {
                choice.content += &text;
                json!({ "content": text })
            }
            Event::Reasoning(text) => {
                choice.reasoning += &text;
                json!({ "reasoning_content": text })
            }
            Event::CallName(name) => {
                choice.holds_call = self.tools.called(&name).1 == Kind::Custom;
                match choice.holds_call {
                    true => json!({}),
                    false => choice.start_call("function", json!({ "name": name, "arguments": "" })),
                }
            }
            Event::CallArguments(text) if !choice.holds_call => {
                let number = choice.calls.len() - 1;
                if let Value::String(arguments) = &mut choice.calls[number]["function"]["arguments"] {
                    *arguments += &text;
                }
                json!({ "tool_calls": [{ "index": number, "function": { "arguments": text } }] })
            }
            Event::CallEnd(Some(call)) if choice.holds_call => choice.start_call(
                "custom",
                json!({ "name": call.name, "input": tools::custom_input(&call.arguments) }),
            ),
            Event::CallEnd(_) if tokens.is_empty() => return,
            Event::CallArguments(_) | Event::CallEnd(_) => json!({}),
            Event::Done(summary) => {
                choice.finish_reason = Some(self.envelope.finish(index, summary));
                json!({})
            }
        };
        self.send(index, delta, tokens, out);
    }

    fn keep_alive(&mut self, out: &mut Events) {
        match self.choices.iter().position(|choice| choice.finish_reason.is_none()) {
            Some(index) => self.send(index, json!({}), &[], out),
            None => out.comment(),
        }
    }

    fn close(&mut self, out: &mut Events) {
        self.envelope.close(out);
    }

    fn whole(self) -> Json {
        let whole = |(index, choice): (usize, Choice)| {
            let content = (choice.calls.is_empty() || !choice.content.is_empty()).then_some(choice.content);
            let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
            if !choice.reasoning.is_empty() {
                message["reasoning_content"] = choice.reasoning.into();
            }
            if !choice.calls.is_empty() {
                message["tool_calls"] = choice.calls.into();
            }
            let logprobs = self.has_logprobs.then_some(choice.logprobs);
            describe(index, "message", message, logprobs, choice.finish_reason)
        };
        self.envelope.whole("chat.completion", self.choices.into_iter().enumerate().map(whole).collect())
    }
}
