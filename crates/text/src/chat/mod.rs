//! Conversations, and the templates that turn them into prompts.

mod bounds;
mod escapes;
pub(crate) mod history;
mod jinja;
pub(crate) mod parts;
mod probe;
pub(crate) mod python;
mod source;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use crate::dialects::{self, harmony};
use crate::{Error, Result, Tokenizer};
use escapes::Escapes;
use jinja::Compiled;
use probe::Quirks;

/// Follows a message that is to be continued, so that its end can be found and is not trimmed.
const END_MARK: &str = "PEWTER0CONTINUES0HERE";

/// The variables that a template sees.
pub(crate) type Context = Map<String, Value>;

/// A conversation, in the shapes that transformers' `apply_chat_template` takes.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Chat {
    /// Objects with a `role`. A tool call's `arguments` are an object. In a list of parts,
    /// `{"type": "image"}` and `{"type": "audio"}` mark where the template puts a placeholder.
    pub messages: Vec<Value>,
    /// JSON schemas of functions.
    pub tools: Vec<Value>,
    /// End with the start of the assistant's turn. On by default.
    pub add_generation_prompt: bool,
    /// More variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// For each type of media part in the messages, what to write in its place if the template knows only text.
    pub markers: BTreeMap<&'static str, &'static str>,
}

impl Default for Chat {
    fn default() -> Self {
        let (messages, tools, variables, markers) = Default::default();
        Self { messages, tools, add_generation_prompt: true, variables, markers }
    }
}

impl Chat {
    /// Adds a message of plain text.
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({ "role": role, "content": content }));
    }

    /// Reads `{"messages": [...], "tools": [...]}`. `add_generation_prompt` and `chat_template_kwargs`
    /// may be there too; any other key is an error.
    pub fn from_json(json: Value) -> Result<Self> {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields, expecting = "an object")]
        struct Request {
            messages: Vec<Value>,
            tools: Option<Vec<Value>>,
            add_generation_prompt: Option<bool>,
            chat_template_kwargs: Option<Map<String, Value>>,
        }
        let wrong = |cause: &dyn std::fmt::Display| {
            Error::Chat(format!(
                r#"not a conversation: {cause}; write {{"messages": [{{"role": "user", "content": "..."}}]}}"#
            ))
        };
        if !json.is_object() {
            return Err(wrong(&"expected an object"));
        }
        let request: Request = serde_json::from_value(json).map_err(|cause| wrong(&cause))?;
        Ok(Self {
            markers: BTreeMap::new(),
            messages: request.messages,
            tools: request.tools.unwrap_or_default(),
            add_generation_prompt: request.add_generation_prompt.unwrap_or(true),
            variables: request.chat_template_kwargs.unwrap_or_default(),
        })
    }

    fn context(&self) -> Result<Context> {
        if self.messages.is_empty() {
            return Err(Error::Chat("the conversation has no messages; add one".into()));
        }
        if let Some((_, number)) = self.tools.iter().zip(1..).find(|(tool, _)| !tool.is_object()) {
            return Err(Error::Chat(format!("tool {number} is not a JSON object; give each tool's schema")));
        }
        let messages = self.messages.iter().zip(1..).map(|(message, number)| normalize(message, number));
        let mut context = self.variables.clone();
        context.insert("messages".into(), messages.collect::<Result<_>>()?);
        context.insert("tools".into(), Some(self.tools.clone()).filter(|tools| !tools.is_empty()).into());
        context.insert("add_generation_prompt".into(), self.add_generation_prompt.into());
        context.entry("documents").or_insert(Value::Null);
        Ok(context)
    }
}

fn check_message(message: &Value, number: usize) -> Result<()> {
    let wrong = |fault: &str| Err(Error::Chat(format!("message {number} {fault}")));
    if !message["role"].is_string() {
        return wrong(r#"has no role; write it as {"role": "user", "content": "..."}"#);
    }
    if !matches!(message["content"], Value::Null | Value::String(_) | Value::Array(_) | Value::Object(_)) {
        return wrong("has a number or a boolean as its content; put it in quotes");
    }
    if message["content"].is_null() && message["tool_calls"][0].is_null() {
        return wrong(r#"has no content and no tool calls; for an empty message, write "content": """#);
    }
    Ok(())
}

pub(crate) fn reasoning_of(message: &Value) -> Option<&Value> {
    let names = ["reasoning_content", "thinking", "reasoning"];
    names.iter().map(|&name| &message[name]).find(|text| !text.is_null())
}

/// As transformers does, drops nulls and offers a message's reasoning under each name that templates use.
fn normalize(message: &Value, number: usize) -> Result<Value> {
    check_message(message, number)?;
    let mut fields = message.as_object().cloned().unwrap_or_default();
    fields.retain(|_, value| !value.is_null());
    if let Some(reasoning) = reasoning_of(message) {
        fields.entry("thinking").or_insert(reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning.clone());
    }
    Ok(fields.into())
}

/// A conversation as the model gets it.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    pub tokens: Vec<u32>,
    /// Whether the template ended with a tag such as `<think>`, so that the reply starts inside its reasoning.
    pub opens_reasoning: bool,
    /// Whether the place for reasoning has passed, as when a template switches it off with `</think>`.
    pub closes_reasoning: bool,
    /// The start of the answer, where the prompt ends inside it.
    pub written: String,
}

/// A model's Jinja chat template, compiled.
#[derive(Debug)]
pub struct ChatTemplate {
    default: Compiled,
    /// Takes the place of `default` when there are tools.
    tool_use: Option<Compiled>,
    /// Without tools and with them.
    quirks: [OnceLock<Quirks>; 2],
}

impl ChatTemplate {
    /// The prompt's text, for people to read. Encoding it would let messages forge control tokens:
    /// use [`Self::encode`] for that.
    pub fn render(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<String> {
        let (template, mut context) = (self.choose(chat), chat.context()?);
        dialects::fill(&mut context, &template.source, tokenizer);
        template.render(context, tokenizer, "")
    }

    /// The prompt's tokens. Only the template can write control tokens; in a message, a tool or a
    /// variable their spelling is ordinary text. BOS is never doubled.
    pub fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Prompt> {
        let (text, escapes) = self.render_escaped(chat, tokenizer)?;
        let tokens = tokenizer.encode_chat(&text, &|text| escapes.reveal(text))?;
        let text = escapes.reveal(&text);
        let ends_with = |tag: &str| chat.add_generation_prompt && text.trim_end().ends_with(tag);
        let tags = self.reasoning_tags(tokenizer);
        let opens_reasoning = ends_with(&[tags.open, tags.label].concat());
        let closes_reasoning =
            !opens_reasoning && ends_with(if tags.has_channels { harmony::MESSAGE } else { tags.close });
        Ok(Prompt { tokens, opens_reasoning, closes_reasoning, written: String::new() })
    }

    /// As [`Self::encode`], but a last message of the assistant is left open for the reply to go on from,
    /// unless it calls tools.
    pub fn encode_continuing(&self, mut chat: Chat, tokenizer: &Tokenizer) -> Result<Prompt> {
        let is_open = |last: &&mut Value| last["role"] == "assistant" && last["tool_calls"][0].is_null();
        let Some(Value::String(content)) =
            chat.messages.last_mut().filter(is_open).and_then(|last| last.get_mut("content"))
        else {
            return self.encode(&chat, tokenizer);
        };
        let said = content.clone();
        content.push_str(END_MARK);
        chat.add_generation_prompt = said.is_empty();
        if said.is_empty() {
            chat.messages.pop();
            return self.encode(&chat, tokenizer);
        }
        let (text, escapes) = self.render_escaped(&chat, tokenizer)?;
        let (text, _) = text.rsplit_once(END_MARK).ok_or_else(|| {
            Error::Chat(
                "the model's chat template drops the assistant's last message, so it cannot be continued; \
                 end with a message of the user"
                    .into(),
            )
        })?;
        let tokens = tokenizer.encode_chat(text, &|text| escapes.reveal(text))?;
        let tags = self.reasoning_tags(tokenizer);
        let thought = said.trim_start().strip_prefix(tags.open).filter(|_| !tags.are_tokens);
        let written = match thought.map(|thought| thought.split_once(tags.close)) {
            None => Some(said.as_str()),
            Some(parts) => parts.map(|(_, answer)| answer.trim_start()),
        };
        Ok(Prompt {
            tokens,
            opens_reasoning: written.is_none(),
            closes_reasoning: written.is_some(),
            written: written.unwrap_or_default().into(),
        })
    }

    /// Whether its source has this word, such as a tag or the name of a variable.
    pub fn mentions(&self, word: &str) -> bool {
        self.default.source.contains(word)
    }

    fn render_escaped(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<(String, Escapes)> {
        let (template, mut context) = (self.choose(chat), chat.context()?);
        let escapes = Escapes::cover(&mut context, &template.source, tokenizer)?;
        dialects::fill(&mut context, &template.source, tokenizer);
        let render = |context| template.render(context, tokenizer, &escapes.stand_ins());
        let marked = (!chat.markers.is_empty()).then(|| parts::with_markers(context.clone(), &chat.markers));
        let rendered = match (render(context), marked) {
            (Ok(text), Some(marked)) if !chat.markers.values().all(|marker| text.contains(marker)) => {
                render(marked)
            }
            // One that refuses the conversation on purpose is heeded.
            (Err(error), Some(marked)) if !matches!(error, Error::Chat(_)) => render(marked),
            (rendered, _) => rendered,
        };
        let mut text = rendered.map_err(|error| match error {
            Error::Chat(message) => Error::Chat(escapes.reveal(&message).into()),
            other => other,
        })?;
        // After a call with both text and results, Gemma 4's template ends the turn and begins no other.
        if chat.add_generation_prompt && text.ends_with("<turn|>\n") {
            text.push_str("<|turn>model\n");
        }
        Ok((text, escapes))
    }

    fn choose(&self, chat: &Chat) -> &Compiled {
        self.tool_use.as_ref().filter(|_| !chat.tools.is_empty()).unwrap_or(&self.default)
    }
}
