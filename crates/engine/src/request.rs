use pewter_text::Chat;
use serde_json::Value;

use crate::{Attachment, Error, Result, SamplingOptions};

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
        let invalid = |message: &str| Err(Error::Invalid(message.into()));
        if self.stop.iter().any(String::is_empty) {
            return invalid("a stop string is empty; give it some text or leave it out");
        }
        let steers_reasoning = self.think.is_some() || self.effort.is_some() || self.think_budget.is_some();
        if steers_reasoning && !matches!(self.prompt, Prompt::Chat(_)) {
            return invalid("only a chat template switches reasoning; leave that out for a raw prompt");
        }
        if let Some(count) = self.logprobs.filter(|&count| count > MAX_ALTERNATIVES) {
            return invalid(&format!(
                "{count} alternatives for each token are too many; ask for at most {MAX_ALTERNATIVES}"
            ));
        }
        let has_tools = matches!(&self.prompt, Prompt::Chat(chat) if !chat.tools.is_empty());
        if matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_)) && !has_tools {
            return invalid(
                "the tool choice asks for a call, but there are no tools; add one or leave it out",
            );
        }
        self.sampling.validate()
    }

    pub(crate) fn allows_several_calls(&self) -> bool {
        self.parallel_tool_calls && !matches!(self.tool_choice, ToolChoice::Named(_))
    }
}
