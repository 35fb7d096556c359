//! `/v1/completions`

use std::sync::Arc;

use pewter_engine::{MAX_ALTERNATIVES, Prompt, TokenLogprobs};
use serde_json::{Value, json};

use super::openai::{self, Envelope};
use super::options::{self, MAX_CHOICES};
use crate::error::Result;
use crate::fields::Fields;
use crate::job::{Ask, Event, NO_PROMPT, Token};
use crate::respond::{Events, Writer};
use crate::spliced::{Json, List};

const OBJECT: &str = "text_completion";
/// OpenAI's default.
const MAX_TOKENS: usize = 16;

pub(super) fn translate(fields: &mut Fields) -> Result<(Ask, CompletionWriter)> {
    let n = fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1);
    let prompts = openai::inputs(fields, "prompt", MAX_CHOICES / n)?;
    if fields.peek("best_of") == n {
        fields.value("best_of");
    }
    let mut request = options::request(fields, NO_PROMPT)?;
    request.max_tokens = options::max_tokens(fields, "max_tokens")?.or(Some(MAX_TOKENS));
    request.stop = options::stop(fields, "stop")?;
    request.format = options::format(fields, "response_format")?;
    request.logprobs = fields.within("logprobs", 0..=MAX_ALTERNATIVES)?;

    let (echoes, mut choices) = (fields.flag("echo")?, Vec::new());
    for prompt in &prompts {
        let (text, offset) = match prompt {
            Prompt::Raw(text) if !echoes => ("", text.chars().count()),
            Prompt::Raw(text) if request.logprobs.is_none() => (text.as_str(), 0),
            Prompt::Tokens(_) if !echoes => ("", 0),
            _ => return Err(fields.invalid("echo", "is supported only for text, and without `logprobs`")),
        };
        let echo = Arc::<str>::from(text);
        choices.extend((0..n).map(|_| Choice { echo: echo.clone(), offset, ..Choice::default() }));
    }
    let envelope = Envelope::new(fields, "cmpl-", OBJECT, n)?;
    let writer = CompletionWriter { envelope, has_logprobs: request.logprobs.is_some(), choices };
    Ok((Ask { prompts, describe: alternatives, ..options::ask(fields, request, n)? }, writer))
}

fn alternatives(TokenLogprobs { chosen, top }: &TokenLogprobs) -> String {
    Value::from_iter(top.iter().chain([chosen]).map(|it| (openai::token_text(it), openai::logprob(it))))
        .to_string()
}

pub(super) struct CompletionWriter {
    envelope: Envelope,
    has_logprobs: bool,
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    /// The prompt, if it is to be repeated before the text.
    echo: Arc<str>,
    text: String,
    /// The log probabilities that have not been sent.
    logprobs: Logprobs,
    /// Where the next token starts, in characters from the start of the prompt.
    offset: usize,
    finish_reason: Option<&'static str>,
}

#[derive(Default)]
struct Logprobs {
    tokens: List,
    chosen: List,
    top: List,
    offsets: List,
}

impl Logprobs {
    /// Moves `offset` past the token.
    fn add(&mut self, Token { chosen, json }: &Token, offset: &mut usize) {
        self.tokens.push(&json!(openai::token_text(chosen)).to_string());
        self.chosen.push(&json!(openai::logprob(chosen)).to_string());
        self.top.push(json);
        self.offsets.push(&offset.to_string());
        *offset += chosen.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
    }

    fn json(self) -> Json {
        let tokens = Json::object("tokens", self.tokens).with("token_logprobs", self.chosen);
        tokens.with("top_logprobs", self.top).with("text_offset", self.offsets)
    }
}

fn describe(index: usize, text: &str, logprobs: Option<Logprobs>, finish_reason: Option<&str>) -> Json {
    let choice = json!({ "index": index, "text": text, "finish_reason": finish_reason });
    Json::from(choice).with("logprobs", logprobs.map(Logprobs::json))
}

/// It is kept alive with comments, since benchmarks take the first chunk for the first token.
impl Writer for CompletionWriter {
    fn open(&mut self, model: &str, _: usize, out: &mut Events) {
        self.envelope.model = model.into();
        for (index, choice) in self.choices.iter().enumerate().filter(|(_, choice)| !choice.echo.is_empty()) {
            self.envelope.send(describe(index, &choice.echo, None, None), out);
        }
    }

    fn write(&mut self, index: usize, event: Event, tokens: &[Token], out: &mut Events) {
        let choice = &mut self.choices[index];
        let text = match event {
            Event::Text(text) => text,
            Event::Done(summary) => {
                choice.finish_reason = Some(self.envelope.finish(index, summary));
                String::new()
            }
            // A raw prompt's reply is not searched for reasoning or calls.
            _ => return,
        };
        tokens.iter().for_each(|token| choice.logprobs.add(token, &mut choice.offset));
        if out.is_wanted() {
            let logprobs = (!tokens.is_empty()).then(|| std::mem::take(&mut choice.logprobs));
            self.envelope.send(describe(index, &text, logprobs, choice.finish_reason), out);
        } else {
            choice.text += &text;
        }
    }

    fn close(&mut self, out: &mut Events) {
        self.envelope.close(out);
    }

    fn whole(self) -> Json {
        let choices = self.choices.into_iter().enumerate().map(|(index, choice)| {
            let logprobs = self.has_logprobs.then_some(choice.logprobs);
            describe(index, &[&*choice.echo, &choice.text].concat(), logprobs, choice.finish_reason)
        });
        self.envelope.whole(OBJECT, choices.collect())
    }
}
