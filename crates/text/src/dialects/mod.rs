//! How each family writes tool calls and reasoning. A dialect is one file and one line of [`DIALECTS`].

mod deepseek;
pub(crate) mod gemma;
mod glm;
mod granite;
pub(crate) mod harmony;
pub(crate) mod hermes;
mod lfm;
mod llama3;
mod mistral;
mod parameters;
mod xml;

use serde_json::Value;

use crate::chat::Context;
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::reader::{Reader, Reading};
use crate::tools::function;
use crate::{ChatTemplate, Tokenizer, Tool};

pub const DIALECTS: [&Dialect; 12] = [
    &hermes::HERMES,
    &xml::XML,
    &gemma::GEMMA,
    &llama3::LLAMA3,
    &mistral::LIST,
    &mistral::WITH_IDS,
    &mistral::PLAIN,
    &harmony::HARMONY,
    &glm::GLM,
    &lfm::LFM,
    &granite::GRANITE,
    &deepseek::DEEPSEEK,
];

/// What a model with no dialect of its own is asked to write.
pub const GENERIC: &Dialect = &hermes::HERMES;

#[derive(Debug)]
pub struct Dialect {
    pub name: &'static str,
    pub reasoning: &'static ReasoningTags,
    /// How its templates write a call of `probe` with the id `call00001` and `{"key": "value"}`, without white space.
    pub(crate) spellings: &'static [&'static str],
    /// What a call can start with.
    pub(crate) openers: &'static [&'static str],
    /// Its tags, which the parser sees even where they are control tokens.
    pub(crate) tags: &'static [&'static str],
    /// Whether its tags are tokens that no text can spell.
    pub(crate) has_token_tags: bool,
    /// Reads one call or more, from one of the openers on.
    pub(crate) read: for<'a> fn(&'a mut Reader, &'a [Tool]) -> Reading<'a>,
    /// Writes the rules for calls of the offered tools, the usual way to start one first.
    pub(crate) grammar: fn(&mut Lark, &[Offer]) -> Vec<Entry>,
    /// Whether its templates give a tool's result a message of its own, in which a picture can stand.
    pub(crate) has_result_messages: bool,
    /// Whether its templates show the model all of a tool's parameters. If not, the description gets them as JSON.
    pub(crate) shows: fn(&Value) -> bool,
    /// Puts earlier calls and results as its templates need them.
    pub(crate) history: fn(Vec<Value>) -> Vec<Value>,
    /// Adds what a template with this source would leave out. Tags in what it adds become tokens.
    pub(crate) fill: fn(&mut Context, &str),
}

/// How a model marks its reasoning.
#[derive(Debug, PartialEq, Eq)]
pub struct ReasoningTags {
    pub open: &'static str,
    /// A word after the opening tag.
    pub label: &'static str,
    pub close: &'static str,
    /// Such tags count anywhere in a reply, but not when they are spelled in pieces. Others count only at its start.
    pub are_tokens: bool,
    /// The token of a call, if it closes the reasoning too.
    pub closing_call: Option<&'static str>,
    /// Whether the reasoning and the answer are each a message with a header, as in [`harmony`].
    pub(crate) has_channels: bool,
}

impl ReasoningTags {
    const THINK: Self = Self {
        open: "<think>",
        label: "",
        close: "</think>",
        are_tokens: false,
        closing_call: None,
        has_channels: false,
    };

    /// The tag by which to know them in a template. Other formats end their messages as Harmony does.
    fn mark(&self) -> &'static str {
        if self.has_channels { self.open } else { self.close }
    }

    pub(crate) async fn is_next(&self, reader: &mut Reader, tag: &str) -> bool {
        if self.are_tokens { reader.sees_token(tag).await } else { reader.sees(tag).await }
    }

    fn are_in(&self, tokenizer: &Tokenizer) -> bool {
        !self.are_tokens || [self.open, self.close].iter().all(|tag| tokenizer.added_token(tag).is_some())
    }
}

impl ChatTemplate {
    /// Those that the template knows, else those that the tokenizer has tokens for, else `<think>`.
    pub fn reasoning_tags(&self, tokenizer: &Tokenizer) -> &'static ReasoningTags {
        let possible = || reasoning_tags().filter(|tags| tags.are_in(tokenizer));
        let known = possible().find(|tags| self.mentions(tags.mark()));
        known.or_else(|| possible().find(|tags| tags.are_tokens)).unwrap_or(GENERIC.reasoning)
    }

    /// Whether the template knows of reasoning, in any form.
    pub fn has_reasoning(&self) -> bool {
        reasoning_tags().any(|tags| self.mentions(tags.open) || self.mentions(tags.mark()))
    }
}

fn reasoning_tags() -> impl Iterator<Item = &'static ReasoningTags> {
    DIALECTS.into_iter().map(|dialect| dialect.reasoning)
}

/// Lets each dialect that `tokenizer` has the tokens of complete what `template` is given.
pub(crate) fn fill(context: &mut Context, template: &str, tokenizer: &Tokenizer) {
    let has_tokens = |dialect: &&Dialect| tokenizer.added_token(dialect.openers[0]).is_some();
    DIALECTS.into_iter().filter(has_tokens).for_each(|dialect| (dialect.fill)(context, template));
}

/// For a template that knows of no calls, puts each message's at the end of its text, as `write` spells them.
fn show_calls(context: &mut Context, template: &str, write: fn(Vec<Value>) -> String) {
    let messages = context["messages"].as_array_mut().filter(|_| !template.contains("tool_calls"));
    for message in messages.into_iter().flatten() {
        let (Some(calls), Some(said)) = (message["tool_calls"].as_array(), message["content"].as_str())
        else {
            continue;
        };
        let calls = write(calls.iter().map(function).cloned().collect());
        message["content"] = [said, &calls].concat().into();
    }
}

/// Whether a reply is split into reasoning, text and calls at a token that is spelled so.
pub(crate) fn is_tag(spelling: &[u8]) -> bool {
    DIALECTS.iter().flat_map(|dialect| dialect.tags).any(|tag| tag.as_bytes() == spelling)
}

/// The tags that no text can spell.
pub(crate) fn token_tags() -> impl Iterator<Item = &'static str> {
    DIALECTS.into_iter().filter(|dialect| dialect.has_token_tags).flat_map(|dialect| dialect.tags).copied()
}
