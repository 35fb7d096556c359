//! What OpenAI's routes share.

use pewter_engine::{Candidate, Finish, Prompt, TokenLogprobs};
use serde::Serialize;
use serde_json::{Value, json};

use crate::error::Result;
use crate::fields::Fields;
use crate::job::{Summary, Usage};
use crate::respond::{self, Events};
use crate::spliced::Json;

/// What OpenAI writes for a token that cannot be drawn. JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

/// What goes around the choices of a completion or a chat completion.
pub(super) struct Envelope {
    id: String,
    created: u64,
    pub model: String,
    /// The type of a chunk.
    chunk: &'static str,
    /// Replies to each prompt.
    n: usize,
    streams_usage: bool,
    usage: Usage,
}

impl Envelope {
    pub fn new(fields: &mut Fields, id_prefix: &str, chunk: &'static str, n: usize) -> Result<Self> {
        let options = fields.object("stream_options")?;
        let streams_usage = options.map_or(Ok(false), |mut options| options.flag("include_usage"))?;
        let (id, created) = (respond::new_id(id_prefix), respond::unix_time());
        Ok(Self { id, created, model: String::new(), chunk, n, streams_usage, usage: Usage::default() })
    }

    /// Counts a choice's tokens, and gives its `finish_reason`.
    pub fn finish(&mut self, choice: usize, Summary { finish, usage, .. }: Summary) -> &'static str {
        self.usage +=
            if choice.is_multiple_of(self.n) { usage } else { Usage { prompt: 0, cached: 0, ..usage } };
        match finish {
            Finish::EndToken | Finish::StopString => "stop",
            Finish::Limit | Finish::ContextFull => "length",
            Finish::ToolCalls => "tool_calls",
        }
    }

    fn wrap(&self, object: &str, choices: Vec<Json>) -> Json {
        let head = json!({ "id": self.id, "object": object, "created": self.created, "model": self.model });
        Json::from(head).with("choices", Json::list(choices))
    }

    pub fn send(&self, choice: Json, out: &mut Events) {
        let chunk = self.wrap(self.chunk, vec![choice]);
        out.data(if self.streams_usage { chunk.with("usage", Value::Null) } else { chunk });
    }

    pub fn close(&self, out: &mut Events) {
        if self.streams_usage {
            out.data(self.whole(self.chunk, Vec::new()));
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

pub(super) fn logprob(candidate: &Candidate) -> f32 {
    candidate.logprob.max(IMPOSSIBLE)
}

/// Part of a character is spelled out, so that different tokens have different names.
pub(super) fn token_text(Candidate { bytes, .. }: &Candidate) -> String {
    let spelled = || bytes.iter().fold("bytes:".to_owned(), |text, byte| text + &format!("\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| spelled(), String::from)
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

/// A string, a list of token ids, or a list of from 1 to `most` of either.
pub(super) fn inputs(fields: &mut Fields, name: &str, most: usize) -> Result<Vec<Prompt>> {
    let items = match fields.value(name).ok_or_else(|| fields.missing(name))? {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => items,
        one => vec![one],
    };
    if !(1..=most).contains(&items.len()) {
        return Err(fields.invalid(name, format!("has {} items; give from 1 to {most}", items.len())));
    }
    let input = |item| match item {
        Value::String(text) => Ok(Prompt::Raw(text)),
        other => serde_json::from_value(other)
            .map(Prompt::Tokens)
            .map_err(|_| fields.invalid(name, "must be a string, a list of token ids, or a list of either")),
    };
    items.into_iter().map(input).collect()
}
