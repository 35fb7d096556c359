//! What OpenAI's routes share.

use pewter_engine::{Candidate, Finish, Prompt, TokenLogprobs};
use serde_json::{Value, json};

use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::Usage;
use crate::respond::{self, Events};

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
        if choice.is_multiple_of(self.n) {
            self.usage.prompt += usage.prompt;
            self.usage.cached += usage.cached;
        }
        self.usage.completion += usage.completion;
        self.usage.reasoning += usage.reasoning;
    }

    fn wrap(&self, object: &str, choices: Vec<Value>) -> Value {
        let mut wrapped =
            json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        wrapped["choices"] = choices.into();
        wrapped
    }

    pub fn send(&self, object: &str, choice: Value, out: &mut Events) {
        let mut chunk = self.wrap(object, vec![choice]);
        if self.streams_usage {
            chunk["usage"] = Value::Null;
        }
        out.data(&chunk);
    }

    pub fn close(&self, object: &str, out: &mut Events) {
        if self.streams_usage {
            out.data(&self.whole(object, Vec::new()));
        }
        out.raw("data: [DONE]\n\n");
    }

    pub fn whole(&self, object: &str, choices: Vec<Value>) -> Value {
        let Usage { prompt, cached, completion, reasoning } = self.usage;
        let mut whole = self.wrap(object, choices);
        whole["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": cached },
            "completion_tokens_details": { "reasoning_tokens": reasoning },
        });
        whole
    }
}

/// Ends a stream without `[DONE]`, so that no client takes it for complete.
pub(super) fn fail(error: &ApiError, out: &mut Events) {
    out.data(&error.body(Dialect::OpenAi));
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

pub(super) fn logprobs(tokens: &[TokenLogprobs]) -> Vec<Value> {
    let describe =
        |it: &Candidate| json!({ "token": token_text(it), "logprob": logprob(it), "bytes": it.bytes });
    let entry = |token: &TokenLogprobs| {
        let mut entry = describe(&token.chosen);
        entry["top_logprobs"] = token.top.iter().map(describe).collect();
        entry
    };
    tokens.iter().map(entry).collect()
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
