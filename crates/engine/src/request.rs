//! What is asked of a language model.

use std::fmt;
use std::sync::Arc;

use pewter_text::Chat;
use serde_json::{Value, json};

use crate::{Error, Result, SamplingOptions};

/// The most alternatives that [`Request::logprobs`] can ask for.
pub const MAX_ALTERNATIVES: usize = 20;

#[derive(Debug, Clone)]
pub enum Prompt {
    /// A conversation for the chat template, with messages and tools in the shapes of OpenAI's API.
    Chat(Chat),
    /// Text to continue. It gets BOS if the model uses one, and may spell control tokens.
    Raw(String),
    /// Ids to continue, exactly as they are.
    Tokens(Vec<u32>),
}

/// What the answer must be. Reasoning before it is free.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    /// Any JSON object.
    Json,
    /// JSON that this JSON Schema accepts.
    Schema(Value),
}

impl Format {
    /// Reads the text of a JSON Schema. What it says is checked when a reply starts.
    pub fn parse_schema(text: &str) -> Result<Self> {
        serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map(Self::Schema)
            .map_err(|error| Error::Invalid(format!("the schema is not valid JSON: {error}; correct it")))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model answers or calls tools, as it likes.
    #[default]
    Auto,
    /// The model is not shown the tools.
    None,
    /// At least one call.
    Required,
    /// One call of this tool.
    Named(String),
}

/// How much a model should reason.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    Low,
    Medium,
    High,
}

impl Effort {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
        }
    }

    /// The most tokens of reasoning, for a model whose template takes no effort.
    pub(crate) fn budget(self) -> Option<usize> {
        match self {
            Self::Low => Some(1024),
            Self::Medium => Some(8192),
            Self::High => None,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Request {
    pub prompt: Prompt,
    /// One for each part of the type `image` or `audio` in a chat's messages, in their order, or for each
    /// placeholder in any other prompt.
    pub attachments: Vec<Attachment>,
    /// The chat template's `enable_thinking`. A model that reasons though it is off has its reasoning closed at once.
    pub think: Option<bool>,
    pub effort: Option<Effort>,
    /// The most tokens of reasoning. Then it is closed, and the answer follows.
    pub think_budget: Option<usize>,
    /// By default only the context limits the reply.
    pub max_tokens: Option<usize>,
    pub sampling: SamplingOptions,
    /// The answer ends before the first of these. Reasoning and tool calls do not.
    pub stop: Vec<String>,
    /// Record each token's log-probability, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    pub format: Format,
    pub tool_choice: ToolChoice,
    /// Whether a reply may hold more than one call, as it may by default.
    pub parallel_tool_calls: bool,
    /// Whether a call also comes in pieces, as it is written.
    pub stream_calls: bool,
    /// Whether the reply goes on from a last message of the assistant, as it does by default, or is a new
    /// turn. A message with tool calls is always complete.
    pub continue_assistant: bool,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompt,
            attachments: Vec::new(),
            think: None,
            effort: None,
            think_budget: None,
            max_tokens: None,
            sampling: SamplingOptions::default(),
            stop: Vec::new(),
            logprobs: None,
            format: Format::Text,
            tool_choice: ToolChoice::Auto,
            parallel_tool_calls: true,
            stream_calls: false,
            continue_assistant: true,
        }
    }

    /// The checks that need no model.
    pub fn validate(&self) -> Result<()> {
        require!(
            !self.stop.contains(&String::new()),
            "a stop string is empty; give it some text or leave it out"
        );
        let chat = if let Prompt::Chat(chat) = &self.prompt { Some(chat) } else { None };
        require!(
            chat.is_some() || self.think.is_none() && self.effort.is_none() && self.think_budget.is_none(),
            "only a chat template switches reasoning; leave that out for a raw prompt"
        );
        let count = self.logprobs.unwrap_or(0);
        require!(
            count <= MAX_ALTERNATIVES,
            "{count} alternatives for each token are too many; ask for at most {MAX_ALTERNATIVES}"
        );
        let asks_for_call = matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        require!(
            !asks_for_call || chat.is_some_and(|chat| !chat.tools.is_empty()),
            "the tool choice asks for a call, but there are no tools; add one or leave it out"
        );
        self.sampling.validate()
    }

    pub(crate) fn allows_several_calls(&self) -> bool {
        self.parallel_tool_calls && !matches!(self.tool_choice, ToolChoice::Named(_))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MediaKind {
    Picture,
    Sound,
}

impl MediaKind {
    pub const ALL: [Self; 2] = [Self::Picture, Self::Sound];

    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Picture => "pictures",
            Self::Sound => "recordings",
        }
    }

    /// The `type` of the part that holds its place in a message.
    pub fn part_type(self) -> &'static str {
        match self {
            Self::Picture => "image",
            Self::Sound => "audio",
        }
    }

    pub fn of_part(part: &Value) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| part["type"] == kind.part_type())
    }
}

/// A picture or a recording, as the bytes of its file.
#[derive(Clone, PartialEq, Eq)]
pub struct Attachment {
    pub kind: MediaKind,
    /// What errors call it.
    pub name: String,
    pub bytes: Arc<[u8]>,
}

impl Attachment {
    /// What holds its place in a message.
    pub fn part(&self) -> Value {
        json!({ "type": self.kind.part_type() })
    }

    /// The height and width of a picture, from its header alone.
    pub fn picture_size(&self) -> Result<[usize; 2]> {
        Ok(pewter_media::picture::size(&self.name, &self.bytes)?)
    }

    /// Puts the parts for these at the start of a message that has a string or a list as its content.
    pub fn lead(attachments: &[Self], message: &mut Value) {
        let Some(content) = message.get_mut("content").filter(|_| !attachments.is_empty()) else { return };
        let rest = match content.take() {
            Value::Array(parts) => parts,
            text => vec![json!({ "type": "text", "text": text })],
        };
        *content = attachments.iter().map(Self::part).chain(rest).collect();
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} of {} bytes", self.kind, self.name, self.bytes.len())
    }
}
