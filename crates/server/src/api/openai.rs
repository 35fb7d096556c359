//! What OpenAI's routes share.

use pewter_engine::{Candidate, Finish, Prompt, TokenLogprobs};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::{Token, Usage};
use crate::respond::{self, Events};
use crate::spliced::{Json, List};

/// What OpenAI writes for a token that cannot be drawn. JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

/// What goes around the choices of a completion or a chat completion.
pub(super) struct Envelope {
    id: String,
    created: u64,
    pub model: String,
    /// Replies to each prompt.
    n: usize,
    streams_usage: bool,
    usage: Usage,
}

impl Envelope {
    pub fn new(fields: &mut Fields, id_prefix: &str, n: usize) -> Result<Self> {
        Ok(Self {
            id: respond::new_id(id_prefix),
            created: respond::unix_time(),
            model: String::new(),
            n,
            streams_usage: fields
                .object("stream_options")?
                .map_or(Ok(false), |mut it| it.flag("include_usage"))?,
            usage: Usage::default(),
        })
    }

    pub fn count(&mut self, choice: usize, usage: Usage) {
        self.usage +=
            if choice.is_multiple_of(self.n) { usage } else { Usage { prompt: 0, cached: 0, ..usage } };
    }

    fn wrap(&self, object: &str, choices: Vec<Json>) -> Json {
        let head = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        Json::from(head).with("choices", Json::list(choices))
    }

    pub fn send(&self, object: &str, choice: Json, out: &mut Events) {
        let chunk = self.wrap(object, vec![choice]);
        out.data(if self.streams_usage { chunk.with("usage", Value::Null) } else { chunk });
    }

    pub fn close(&self, object: &str, out: &mut Events) {
        if self.streams_usage {
            out.data(self.whole(object, Vec::new()));
        }
        out.raw("data: [DONE]\n\n");
    }

    pub fn whole(&self, object: &str, choices: Vec<Json>) -> Json {
        let Usage { prompt, cached, completion, reasoning } = self.usage;
        let usage = json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": cached },
            "completion_tokens_details": { "reasoning_tokens": reasoning },
        });
        self.wrap(object, choices).with("usage", usage)
    }
}

/// Ends a stream without `[DONE]`, so that no client takes it for complete.
pub(super) fn fail(error: &ApiError, out: &mut Events) {
    out.data(error.body(Dialect::OpenAi));
}

pub(super) fn finish_reason(finish: Finish) -> &'static str {
    match finish {
        Finish::EndToken | Finish::StopString => "stop",
        Finish::Limit | Finish::ContextFull => "length",
        Finish::ToolCalls => "tool_calls",
    }
}

pub(super) fn logprob(candidate: &Candidate) -> f32 {
    candidate.logprob.max(IMPOSSIBLE)
}

/// Part of a character is spelled out, so that different tokens have different names.
pub(super) fn token_text(candidate: &Candidate) -> String {
    match std::str::from_utf8(&candidate.bytes) {
        Ok(text) => text.into(),
        Err(_) => candidate
            .bytes
            .iter()
            .fold("bytes:".into(), |text: String, byte| text + &format!("\\x{byte:02x}")),
    }
}

pub(super) fn add_logprobs(list: &mut List, tokens: &[Token]) {
    tokens.iter().for_each(|token| list.push(&token.json));
}

/// As chat completions and responses have it.
pub(super) fn describe(token: &TokenLogprobs) -> String {
    #[derive(Serialize)]
    struct Entry<'a> {
        token: String,
        logprob: f64,
        bytes: &'a [u8],
        #[serde(skip_serializing_if = "Option::is_none")]
        top_logprobs: Option<Vec<Self>>,
    }
    fn entry(it: &Candidate) -> Entry<'_> {
        Entry { token: token_text(it), logprob: logprob(it).into(), bytes: &it.bytes, top_logprobs: None }
    }
    let entry = Entry { top_logprobs: Some(token.top.iter().map(entry).collect()), ..entry(&token.chosen) };
    serde_json::to_string(&entry).expect("JSON can always be written to memory")
}

pub(super) enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

impl From<Input> for Prompt {
    fn from(input: Input) -> Self {
        match input {
            Input::Text(text) => Self::Raw(text),
            Input::Tokens(tokens) => Self::Tokens(tokens),
        }
    }
}

/// A string, a list of token ids, or a list of from 1 to `most` of either.
pub(super) fn inputs(fields: &mut Fields, name: &str, most: usize) -> Result<Vec<Input>> {
    let items = match fields.value(name).ok_or_else(|| fields.missing(name))? {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
        one => vec![one],
    };
    if !(1..=most).contains(&items.len()) {
        return Err(fields.invalid(name, format!("has {} items; give from 1 to {most}", items.len())));
    }
    let input = |item| match item {
        Value::String(text) => Ok(Input::Text(text)),
        other => serde_json::from_value(other)
            .map(Input::Tokens)
            .map_err(|_| fields.invalid(name, "must be a string, a list of token ids, or a list of either")),
    };
    items.into_iter().map(input).collect()
}
