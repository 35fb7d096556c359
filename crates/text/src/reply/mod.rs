//! Reads a streamed reply as reasoning, text and tool calls.

pub(crate) mod call;
pub(crate) mod json;
mod output;
pub(crate) mod reader;
pub(crate) mod types;

use std::pin::Pin;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

use crate::dialects::{Dialect, GENERIC, ReasoningTags, harmony};
use crate::{Tool, ToolCall};
use call::Framing;
use output::Output;
use reader::{Arrival, Read, Reader, require};
use types::Types;

const FENCE: &str = "```";
/// What models put around a call when they do not use their own tags. Each counts only at the end of a reply.
const WRAPPERS: [[&str; 2]; 3] =
    [[FENCE, FENCE], ["<tools>", "</tools>"], ["<function_call>", "</function_call>"]];
/// After more bytes of reasoning than this, a call in it was a draft.
const MAX_AFTERTHOUGHT: usize = 200;

/// No text is empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Parsed {
    Reasoning(String),
    Text(String),
    /// A call that has all the arguments that it needs, the last of them perhaps only begun.
    CallName(String),
    /// More of its arguments, which are valid JSON only if the whole call follows.
    CallArguments(String),
    Call(ToolCall),
    /// The model wrote an item of a set twice, which left the set too small for its schema.
    SetTooSmall,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// The model ended the reply.
    Finished,
    /// A limit did.
    Cut,
}

/// What to look for in a reply.
#[derive(Debug, Clone)]
pub struct Expected {
    pub reasoning: Option<&'static ReasoningTags>,
    /// Whether the prompt opened the reasoning.
    pub is_reasoning: bool,
    pub dialect: &'static Dialect,
    pub tools: Vec<Tool>,
    /// The answer's schema. Such an answer is either calls or JSON, in which nothing is taken for a call.
    pub schema: Option<Value>,
}

impl Default for Expected {
    fn default() -> Self {
        Self { reasoning: None, is_reasoning: false, dialect: GENERIC, tools: Vec::new(), schema: None }
    }
}

/// What is neither reasoning nor a call is text: a call that is malformed, cut short, of an unknown tool or without
/// a required argument too. Only the white space around reasoning, before a call and after the last is dropped.
pub struct ReplyParser {
    arrivals: Sender<Arrival>,
    /// The lock only makes it `Sync`.
    running: Mutex<Running>,
}

struct Running {
    /// None once it has ended.
    task: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    parsed: Receiver<Parsed>,
}

impl ReplyParser {
    pub fn new(expected: Expected) -> Self {
        let ((arrivals, input), (output, parsed)) = (channel(), channel());
        let mut reader = Reader::new(input, Output::new(output, !expected.tools.is_empty()));
        let task = Box::pin(async move { expected.reply(&mut reader).await });
        Self { arrivals, running: Running { task: Some(task), parsed }.into() }
    }

    /// Takes one token's text.
    pub fn push(&mut self, text: &str) -> Vec<Parsed> {
        self.advance(Arrival::Piece(text.into()))
    }

    /// What was held back.
    pub fn finish(&mut self, end: End) -> Vec<Parsed> {
        self.advance(Arrival::End(end))
    }

    fn advance(&mut self, arrival: Arrival) -> Vec<Parsed> {
        let Running { task, parsed } = self.running.get_mut().unwrap_or_else(PoisonError::into_inner);
        // A task that has ended takes no more.
        drop(self.arrivals.send(arrival));
        task.take_if(|task| reader::poll(task.as_mut()).is_ready());
        Parsed::joined(parsed.try_iter())
    }
}

impl Parsed {
    /// With neighbouring texts of one kind as one.
    pub fn joined(parts: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut joined = Vec::new();
        for part in parts {
            match (joined.last_mut(), part) {
                (Some(Self::Reasoning(text)), Self::Reasoning(more))
                | (Some(Self::Text(text)), Self::Text(more))
                | (Some(Self::CallArguments(text)), Self::CallArguments(more)) => *text += &more,
                (_, part) => joined.push(part),
            }
        }
        joined
    }
}

impl Expected {
    fn openers(&self) -> &'static [&'static str] {
        if self.tools.is_empty() { &[] } else { self.dialect.openers }
    }

    async fn reply(&self, reader: &mut Reader) {
        if self.reasoning.is_some_and(|tags| tags.has_channels) {
            harmony::read_messages(self, reader).await;
            return reader.out.end_text();
        }
        if let Some(tags) = self.reasoning {
            let is_opened = !tags.are_tokens && reader.word(tags.open).await;
            if is_opened || self.is_reasoning {
                self.reasoning(reader, tags, is_opened).await;
            }
        }
        self.answer(reader, None).await;
        reader.out.end_text();
    }

    /// Reads a block of reasoning up to the answer. One that is never closed stays reasoning, but for calls at its end.
    async fn reasoning(&self, reader: &mut Reader, tags: &ReasoningTags, has_label: bool) {
        if has_label && !reader.word(tags.label).await && tags.label.starts_with(&reader.text[reader.at..]) {
            // The reply ends inside the label.
            reader.at = reader.text.len();
        }
        reader.blank().await;
        let marks = [&[tags.close], self.openers(), tags.closing_call.as_slice()].concat();
        loop {
            while let Some(text) = reader.text_before(&marks).await {
                reader.out.reasoning(&text);
            }
            if tags.is_next(reader, tags.close).await {
                reader.take(tags.close).await;
                break;
            }
            if let Some(call) = tags.closing_call
                && reader.sees_token(call).await
            {
                break;
            }
            let start = reader.at;
            let calls = self.drafted_calls(reader).await;
            // A draft that runs past the closing tag was none.
            if calls.is_empty() || reader.text[start..reader.at].contains(tags.close) {
                reader.at = start;
                let Some(next) = reader.next().await else { break };
                reader.out.reasoning(&String::from(next));
                continue;
            }
            let end = reader.at;
            while reader.at - end <= MAX_AFTERTHOUGHT && reader.text_before(&marks).await.is_some() {}
            let is_meant = reader.at - end <= MAX_AFTERTHOUGHT && reader.is_finished().await;
            let thought = reader.text[if is_meant { end } else { start }..reader.at].to_owned();
            reader.out.reasoning(&thought);
            calls.into_iter().filter(|_| is_meant).for_each(|call| reader.out.call(call));
        }
        reader.out.end_reasoning();
        if !reader.out.has_text {
            reader.blank().await;
        }
    }

    /// The calls that follow each other from here, which are not passed on.
    async fn drafted_calls(&self, reader: &mut Reader) -> Vec<ToolCall> {
        reader.out.drafts = Some(Vec::new());
        let mut end = reader.at;
        while self.calls(reader).await {
            end = reader.at;
            reader.blank().await;
        }
        reader.at = end;
        reader.out.drafts.take().unwrap_or_default()
    }

    /// Reads up to the token `end`, or to the end of the reply.
    pub(crate) async fn answer(&self, reader: &mut Reader, end: Option<&'static str>) {
        let tags = self.reasoning.filter(|tags| tags.are_tokens);
        let is_loose = !self.tools.is_empty() && self.schema.is_none();
        let mut marks = [self.openers(), end.as_slice()].concat();
        marks.extend(tags.iter().flat_map(|tags| [tags.open, tags.close]));
        marks.extend(WRAPPERS.map(|[open, _]| open).into_iter().chain(["{", "["]).filter(|_| is_loose));
        let sets = self.schema.as_ref().filter(|schema| has_sets(schema));
        let mut is_fenced = false;
        loop {
            if let Some(end) = end
                && reader.sees_token(end).await
            {
                return;
            }
            if let Some(tags) = tags {
                if reader.sees_token(tags.open).await && reader.take(tags.open).await {
                    self.reasoning(reader, tags, true).await;
                    continue;
                }
                if reader.sees_token(tags.close).await && reader.take(tags.close).await {
                    continue;
                }
            }
            if is_loose && !is_fenced && self.last_calls(reader).await {
                continue;
            }
            if (is_loose || !reader.out.has_text) && self.calls(reader).await {
                continue;
            }
            if let Some(schema) = sets.filter(|_| !reader.out.has_text)
                && matches!(reader.peek().await, Some('{' | '['))
            {
                return answer_with_sets(reader, schema).await;
            }
            let text = if is_loose && reader.take(FENCE).await {
                is_fenced = !is_fenced;
                Some(FENCE.into())
            } else if reader.out.has_text
                && let Some(text) = reader.text_before(&marks).await
            {
                Some(text)
            } else {
                reader.next().await.map(String::from)
            };
            let Some(text) = text else { return };
            reader.out.text(&text);
        }
    }

    /// Reads the dialect's calls, if any starts here, as far as they are whole.
    async fn calls(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        reader.out.settled = start;
        if reader.sees_any(self.openers()).await && (self.dialect.read)(reader, &self.tools).await.is_err() {
            reader.out.break_off(reader.text.len());
            reader.at = reader.out.settled;
        }
        reader.at > start
    }

    /// Reads calls in code fences or as bare JSON. They count only if they end the reply; elsewhere they are examples.
    async fn last_calls(&self, reader: &mut Reader) -> bool {
        let start = reader.at;
        reader.out.drafts = Some(Vec::new());
        let outcome = self.wrapped_calls(reader).await;
        let calls = reader.out.drafts.take().unwrap_or_default();
        match outcome {
            Ok(()) => calls.into_iter().for_each(|call| reader.out.call(call)),
            Err(_) => {
                reader.out.take_json();
                reader.at = start;
            }
        }
        outcome.is_ok()
    }

    async fn wrapped_calls(&self, reader: &mut Reader) -> Read {
        loop {
            let mut close = None;
            for [open, closing] in WRAPPERS {
                if close.is_none() && reader.take(open).await {
                    close = Some(closing);
                }
            }
            if close.is_some() {
                // A fence's language.
                reader.span(|next| next.is_ascii_alphabetic() || next == '_').await;
                reader.blank().await;
            } else {
                let is_alone = !reader.out.has_text || reader.starts_line();
                require(
                    is_alone && reader.sees_any(&["{", "["]).await && !reader.sees_any(self.openers()).await,
                )?;
            }
            let mut is_first = true;
            while is_first
                || close.is_some() && (reader.sees("{").await || reader.sees_any(self.openers()).await)
            {
                if !self.calls(reader).await {
                    call::json_calls(reader, &self.tools, Framing::Bare).await?;
                }
                reader.blank().await;
                is_first = false;
            }
            reader.take(close.unwrap_or_default()).await;
            reader.blank().await;
            if reader.is_finished().await {
                return Ok(());
            }
        }
    }
}

fn has_sets(schema: &Value) -> bool {
    match schema {
        Value::Object(members) => schema["uniqueItems"] == true || members.values().any(has_sets),
        Value::Array(items) => items.iter().any(has_sets),
        _ => false,
    }
}

/// Passes on JSON that a grammar has enforced, without the items that its sets hold twice.
async fn answer_with_sets(reader: &mut Reader, schema: &Value) {
    reader.out.stream_as(Parsed::Text);
    let outcome = json::value(reader, &Types::new(schema, true), 0).await;
    if outcome.is_err() && reader.text[..reader.at].ends_with(']') {
        reader.skip_to(&[]).await;
        if reader.is_finished().await {
            reader.out.send(Parsed::SetTooSmall);
        }
    }
}
