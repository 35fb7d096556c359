//! `/v1/chat/completions`

use pewter_engine::{Attachment, MAX_ALTERNATIVES, Piece, Prompt, TokenLogprobs};
use serde_json::{Value, json};

use super::conversation::{self, Assistant};
use super::openai::{self, Envelope};
use super::options::{self, MAX_CHOICES};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::job::{Ask, Event};
use crate::respond::{self, Events, Writer};

const CHUNK: &str = "chat.completion.chunk";

pub(super) fn translate(fields: &mut Fields) -> Result<(Ask, ChatWriter)> {
    let mut chat = conversation::chat(fields)?;
    let mut attachments = Vec::new();
    chat.messages =
        fields.objects("messages")?.map(|it| message(it?, &mut attachments)).collect::<Result<_>>()?;
    if chat.messages.is_empty() {
        return Err(fields.invalid("messages", "is missing or empty; give at least one message"));
    }
    chat.tools = conversation::openai_tools(fields)?;

    let mut request = options::request(fields, Prompt::Chat(chat))?;
    request.attachments = attachments;
    let older_limit = options::max_tokens(fields, "max_tokens")?;
    request.max_tokens = options::max_tokens(fields, "max_completion_tokens")?.or(older_limit);
    // vLLM's fields.
    request.continue_assistant = match fields.take("continue_final_message")? {
        Some(true) => fields.take::<bool>("add_generation_prompt").map(|_| true)?,
        Some(false) => false,
        None => fields.peek("add_generation_prompt") != true,
    };
    request.stop = options::stop(fields, "stop")?;
    request.think = options::effort(fields, "reasoning_effort")?;
    request.format = options::format(fields, "response_format")?;
    request.tool_choice = conversation::openai_tool_choice(fields)?;
    request.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    request.logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?)
    {
        (true, alternatives) => Some(alternatives.unwrap_or(0)),
        (false, None | Some(0)) => None,
        (false, Some(_)) => return Err(fields.invalid("top_logprobs", "needs `logprobs`; set that to true")),
    };

    let n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    let writer = ChatWriter {
        envelope: Envelope::new(fields, "chatcmpl-", n)?,
        has_logprobs: request.logprobs.is_some(),
        choices: (0..n).map(|_| Choice::default()).collect(),
    };
    Ok((options::ask(fields, request.into(), n)?, writer))
}

fn message(mut fields: Fields, attachments: &mut Vec<Attachment>) -> Result<Value> {
    let role = conversation::role(&mut fields, &["system", "developer", "user", "assistant", "tool"])?;
    let content = match role {
        "assistant" => None,
        "system" => conversation::text(&mut fields, "content")?.map(Value::from),
        _ => conversation::content(&mut fields, "content", attachments)?,
    };
    let mut message = match (role, content) {
        ("assistant", _) => assistant(&mut fields)?,
        (_, None) => return Err(fields.missing("content")),
        ("tool", Some(content)) => conversation::tool_result(fields.take("tool_call_id")?, content),
        (_, Some(content)) => json!({ "role": role, "content": content }),
    };
    if let Some(name) = fields.take::<String>("name")? {
        message["name"] = name.into();
    }
    Ok(message)
}

fn assistant(fields: &mut Fields) -> Result<Value> {
    let content = conversation::text(fields, "content")?;
    if let Some(name) = ["audio", "function_call"].into_iter().find(|name| !fields.peek(name).is_null()) {
        return Err(fields.invalid(name, "is not supported; use `content` and `tool_calls`"));
    }
    let mut turn = Assistant::default();
    turn.content.extend(content.or(fields.take("refusal")?));
    turn.reasoning.extend(fields.take::<String>("reasoning_content")?.or(fields.take("reasoning")?));
    for call in fields.objects("tool_calls")? {
        let mut call = call?;
        let id = call.take("id")?;
        let mut function = conversation::function(call)?;
        turn.call(id, function.need("name")?, conversation::arguments(&mut function)?);
    }
    Ok(turn.message())
}

pub(super) struct ChatWriter {
    envelope: Envelope,
    has_logprobs: bool,
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    logprobs: Vec<TokenLogprobs>,
    finish_reason: Option<&'static str>,
}

fn logprobs(tokens: &[TokenLogprobs]) -> Value {
    json!({ "content": openai::logprobs(tokens), "refusal": null })
}

impl ChatWriter {
    fn send(&mut self, index: usize, delta: Value, tokens: Vec<TokenLogprobs>, out: &mut Events) {
        let choice = &mut self.choices[index];
        let chunk = json!({
            "index": index,
            "delta": delta,
            "logprobs": (!tokens.is_empty()).then(|| logprobs(&tokens)),
            "finish_reason": choice.finish_reason,
        });
        choice.logprobs.extend(tokens);
        self.envelope.send(CHUNK, chunk, out);
    }
}

impl Writer for ChatWriter {
    fn open(&mut self, model: &str, _: usize, out: &mut Events) {
        self.envelope.model = model.into();
        for index in 0..self.choices.len() {
            self.send(index, json!({ "role": "assistant", "content": "" }), Vec::new(), out);
        }
    }

    fn write(&mut self, index: usize, event: Event, out: &mut Events) {
        let choice = &mut self.choices[index];
        let (delta, tokens) = match event {
            Event::Piece(Piece::Text(text), tokens) => {
                choice.content += &text;
                (json!({ "content": text }), tokens)
            }
            Event::Piece(Piece::Reasoning(text), tokens) => {
                choice.reasoning += &text;
                (json!({ "reasoning_content": text }), tokens)
            }
            Event::Piece(Piece::CallName(_) | Piece::CallArguments(_), _) => return,
            Event::Piece(Piece::ToolCall(call), tokens) => {
                let mut call = json!({
                    "id": respond::new_id("call_"),
                    "type": "function",
                    "function": { "name": call.name, "arguments": call.arguments },
                });
                choice.calls.push(call.clone());
                call["index"] = (choice.calls.len() - 1).into();
                (json!({ "tool_calls": [call] }), tokens)
            }
            Event::Done(summary) => {
                choice.finish_reason = Some(openai::finish_reason(summary.finish));
                self.envelope.count(index, summary.usage);
                (json!({}), summary.logprobs)
            }
        };
        self.send(index, delta, tokens, out);
    }

    fn close(&mut self, out: &mut Events) {
        self.envelope.close(CHUNK, out);
    }

    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        openai::fail(error, out);
    }

    fn whole(self) -> Value {
        let describe = |(index, choice): (usize, Choice)| {
            let content = (choice.calls.is_empty() || !choice.content.is_empty()).then_some(choice.content);
            let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
            if !choice.reasoning.is_empty() {
                message["reasoning_content"] = choice.reasoning.into();
            }
            if !choice.calls.is_empty() {
                message["tool_calls"] = choice.calls.into();
            }
            json!({
                "index": index,
                "message": message,
                "logprobs": self.has_logprobs.then(|| logprobs(&choice.logprobs)),
                "finish_reason": choice.finish_reason,
            })
        };
        self.envelope.whole("chat.completion", self.choices.into_iter().enumerate().map(describe).collect())
    }
}
