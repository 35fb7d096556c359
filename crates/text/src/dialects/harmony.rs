//! gpt-oss. A reply is a series of messages, and each one's header says what it is:
//! `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`.
//! A call is a message to a tool, `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{...}`, and ends
//! the reply.

use std::mem::{replace, take};

use serde_json::{Value, json};

use super::{Dialect, ReasoningTags, llama3};
use crate::chat::{parts, reasoning_of};
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::Call;
use crate::reply::json::quote;
use crate::reply::reader::{Mismatch, Read, Reader};
use crate::{Expected, Tool};

pub(crate) const CHANNEL: &str = "<|channel|>";
pub(crate) const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
const START: &str = "<|start|>";
const CONSTRAIN: &str = "<|constrain|>";
const RECIPIENT: &str = " to=";
const NAMESPACE: &str = "functions.";
const ANALYSIS: ReasoningTags = ReasoningTags {
    open: "<|channel|>analysis<|message|>",
    close: END,
    has_channels: true,
    ..ReasoningTags::THINK
};

pub(super) const HARMONY: Dialect = Dialect {
    name: "Harmony",
    reasoning: &ANALYSIS,
    spellings: &[r#"to=functions.probe<|channel|>commentaryjson<|message|>{"key":"value"}"#],
    openers: &[CHANNEL],
    tags: &[CHANNEL, MESSAGE, END, START, CONSTRAIN],
    has_token_tags: true,
    read: |reader, tools| Box::pin(async move { Header::read(reader).await?.call(reader, tools).await }),
    grammar,
    has_result_messages: false,
    shows,
    history,
    fill: |_, _| (),
};

/// What stands before a message's text.
struct Header(String);

impl Header {
    async fn read(reader: &mut Reader) -> Read<Self> {
        let start = reader.at;
        if reader.sees_any(&[START, CHANNEL, RECIPIENT]).await && reader.skip_to(&[MESSAGE]).await {
            let header = Self(reader.text[start..reader.at].into());
            reader.take(MESSAGE).await;
            return Ok(header);
        }
        // One that a limit cut short says nothing. One that the model left open may hold its answer.
        if reader.at > start && reader.is_finished().await {
            reader.at = start;
        }
        Err(Mismatch)
    }

    fn word_after(&self, mark: &str) -> Option<&str> {
        self.0.split_once(mark)?.1.split([' ', '\n', '<']).next()
    }

    async fn call(&self, reader: &mut Reader, tools: &[Tool]) -> Read {
        let recipient = self.word_after(RECIPIENT).ok_or(Mismatch)?;
        let mut call = Call::new(tools, recipient.strip_prefix(NAMESPACE).unwrap_or(recipient))?;
        call.arguments(reader).await?;
        call.finish(reader)
    }
}

pub(crate) async fn read_messages(expected: &Expected, reader: &mut Reader) {
    let mut is_reasoning = expected.is_reasoning;
    loop {
        let start = reader.at;
        let header = if is_reasoning { None } else { Header::read(reader).await.ok() };
        if let Some(header) = header {
            if header.word_after(RECIPIENT).is_none() {
                is_reasoning = header.word_after(CHANNEL) == Some("analysis");
            } else if header.call(reader, &expected.tools).await.is_err() {
                reader.out.break_off(reader.text.len());
                reader.at = start;
            }
        }
        if take(&mut is_reasoning) {
            reader.blank().await;
            while !reader.sees_token(END).await
                && let Some(next) = reader.next().await
            {
                reader.out.reasoning(&String::from(next));
            }
            // This goes out only if more reasoning follows.
            reader.out.reasoning("\n\n");
        } else {
            if reader.out.has_text && !reader.sees_token(END).await && reader.peek().await.is_some() {
                reader.out.text("\n\n");
            }
            expected.answer(reader, Some(END)).await;
        }
        if !reader.take(END).await {
            return;
        }
    }
}

/// The rule for any text and then the start of the next message.
pub(crate) fn rest_of_message(lark: &mut Lark) -> String {
    format!(r#"{} {} {} "assistant""#, lark.terminal("/(?s:.*)/"), lark.tag(END), lark.tag(START))
}

/// The rule for a whole message that is not the reply's last.
pub(crate) fn message(lark: &mut Lark, channel: &str) -> String {
    format!("{} {} {} {}", lark.tag(CHANNEL), quote(channel), lark.tag(MESSAGE), rest_of_message(lark))
}

/// The rule for the answer's header.
pub(crate) fn answer_header(lark: &Lark) -> String {
    format!(r#"{} "final" {}"#, lark.tag(CHANNEL), end_of_header(lark))
}

fn end_of_header(lark: &Lark) -> String {
    format!(r#"(" "? {}? "json")? {}"#, lark.tag(CONSTRAIN), lark.tag(MESSAGE))
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let channel = format!(r#"{} ("commentary" | "analysis")"#, lark.tag(CHANNEL));
    let call = lark.any_of(offers, |lark, offer| {
        let recipient = quote(&format!("{RECIPIENT}{NAMESPACE}{}", offer.name));
        let end = end_of_header(lark);
        format!("({channel} {recipient} | {recipient} {channel}) {end} {}", lark.arguments(offer))
    });
    vec![Entry { opener: "", rule: format!("({})? {call}", message(lark, "commentary")) }]
}

/// Its template writes parameters as TypeScript, and keeps little of what is nested or constrained.
fn shows(parameters: &Value) -> bool {
    let has_only = |schema: &Value, keys: &[&str]| {
        schema.as_object().is_some_and(|schema| schema.keys().all(|key| keys.contains(&key.as_str())))
    };
    let is_plain = |schema: &Value| match schema["type"].as_str() {
        Some("string") => has_only(schema, &["type", "title", "description", "default", "enum"]),
        Some("array") => {
            has_only(schema, &["type", "title", "description", "default", "items"])
                && has_only(&schema["items"], &["type"])
        }
        Some(_) => has_only(schema, &["type", "title", "description", "default"]),
        None => false,
    };
    has_only(parameters, &["type", "title", "properties", "required", "additionalProperties", "$schema"])
        && parameters["properties"].as_object().is_none_or(|properties| properties.values().all(is_plain))
}

/// Its template takes one call to a message. It writes such a message's text or its reasoning, not both, as reasoning,
/// and drops that once an answer follows. From then on the text is a message of its own.
fn history(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut is_answered) = (Vec::new(), false);
    for mut message in llama3::history(messages).into_iter().rev() {
        if !message["tool_calls"].is_array() {
            is_answered |= message["role"] == "assistant";
            turns.push(message);
            continue;
        }
        let mut said = Some(replace(&mut message["content"], "".into())).filter(|said| said != "");
        let thought = reasoning_of(&message).filter(|thought| *thought != "").cloned();
        let joined = parts::join(thought.into_iter().chain(said.take_if(|_| !is_answered)), "\n\n");
        (message["reasoning_content"], message["thinking"]) = (joined.clone(), joined);
        turns.push(message);
        turns.extend(said.map(|said| json!({ "role": "assistant", "content": said })));
    }
    turns.reverse();
    turns
}
