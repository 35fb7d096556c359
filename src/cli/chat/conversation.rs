//! What has been said, and how much of it the model still sees.

use pewter_engine::{Attachment, Chat};
use serde_json::json;

use crate::cli::failure::Result;

/// Messages, and the attachments of their parts.
#[derive(Default)]
pub struct Messages {
    pub chat: Chat,
    pub attachments: Vec<Attachment>,
}

#[derive(Default)]
pub struct Turn {
    pub attachments: Vec<Attachment>,
    pub user: String,
    /// The answer, without the reasoning that led to it.
    pub assistant: String,
}

impl Turn {
    /// An answer that has not begun is left for the model to begin.
    fn add_open_to(&self, messages: &mut Messages) {
        if self.assistant.is_empty() { self.add_question_to(messages) } else { self.add_to(messages) }
    }

    pub fn add_to(&self, messages: &mut Messages) {
        self.add_question_to(messages);
        messages.chat.push("assistant", &self.assistant);
    }

    fn add_question_to(&self, messages: &mut Messages) {
        let mut message = json!({ "role": "user", "content": self.user });
        Attachment::lead(&self.attachments, &mut message);
        messages.chat.messages.push(message);
        messages.attachments.extend_from_slice(&self.attachments);
    }
}

#[derive(Default)]
pub struct Conversation {
    pub system: Option<String>,
    pub turns: Vec<Turn>,
    /// What goes with the next message.
    pub unsent: Vec<Attachment>,
    /// How many of the oldest turns no longer fit the context. They are still saved.
    dropped: usize,
}

impl Conversation {
    pub fn clear(&mut self) {
        self.turns.clear();
        self.unsent.clear();
        self.dropped = 0;
    }

    /// What comes before the first turn.
    pub fn start(&self) -> Messages {
        let mut messages = Messages::default();
        self.system.iter().for_each(|system| messages.chat.push("system", system));
        messages
    }

    /// What the model reads to answer the `open` turn, or to go on with its answer.
    pub fn prompt(&self, open: &Turn) -> Messages {
        self.prompt_from(self.dropped, open)
    }

    /// The shortest that the prompt can be made.
    pub fn bare_prompt(&self, open: &Turn) -> Messages {
        self.prompt_from(self.turns.len(), open)
    }

    /// Drops the fewest turns that make the prompt fit, or else all of them, and says how many.
    pub fn drop_until(&mut self, open: &Turn, fits: impl Fn(Messages) -> Result<bool>) -> Result<usize> {
        let (mut low, mut high) = (self.dropped, self.turns.len());
        while low < high {
            let middle = low.midpoint(high);
            if fits(self.prompt_from(middle, open))? { high = middle } else { low = middle + 1 }
        }
        Ok(low - std::mem::replace(&mut self.dropped, low))
    }

    fn prompt_from(&self, first: usize, open: &Turn) -> Messages {
        let mut messages = self.start();
        self.turns[first..].iter().for_each(|turn| turn.add_to(&mut messages));
        open.add_open_to(&mut messages);
        messages
    }
}
