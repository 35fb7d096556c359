use pewter_text::Chat;

use crate::{Error, Result, SamplingOptions};

#[derive(Debug, Clone)]
pub enum Prompt {
    /// A conversation for the chat template.
    Chat(Chat),
    /// Text to continue. It gets BOS if the model uses one, and may spell control tokens.
    Raw(String),
}

#[derive(Debug, Clone)]
pub struct Request {
    pub prompt: Prompt,
    /// The chat template's `enable_thinking`.
    pub think: Option<bool>,
    /// By default only the context limits the reply.
    pub max_tokens: Option<usize>,
    pub sampling: SamplingOptions,
    /// The answer ends before the first of these. Reasoning does not.
    pub stop: Vec<String>,
}

impl Request {
    pub fn new(prompt: Prompt) -> Self {
        Self { prompt, think: None, max_tokens: None, sampling: SamplingOptions::default(), stop: Vec::new() }
    }

    /// The checks that need no model.
    pub fn validate(&self) -> Result<()> {
        if self.stop.iter().any(String::is_empty) {
            return Err(Error::Invalid("a stop string is empty; give it some text or leave it out".into()));
        }
        if self.think.is_some() && matches!(self.prompt, Prompt::Raw(_)) {
            return Err(Error::Invalid(
                "only a chat template switches reasoning; leave that out for a raw prompt".into(),
            ));
        }
        self.sampling.validate()
    }
}
