//! What has been said, and how much of it the model still sees.

use pewter_engine::Chat;

use crate::cli::failure::Result;

pub struct Turn {
    pub user: String,
    /// The answer, without the reasoning that led to it.
    pub assistant: String,
}

impl Turn {
    /// An answer that has not begun is left for the model to begin.
    fn add_open_to(&self, chat: &mut Chat) {
        if self.assistant.is_empty() { chat.push("user", &self.user) } else { self.add_to(chat) }
    }

    pub fn add_to(&self, chat: &mut Chat) {
        chat.push("user", &self.user);
        chat.push("assistant", &self.assistant);
    }
}

#[derive(Default)]
pub struct Conversation {
    pub system: Option<String>,
    pub turns: Vec<Turn>,
    /// How many of the oldest turns no longer fit the context. They are still saved.
    dropped: usize,
}

impl Conversation {
    pub fn clear(&mut self) {
        self.turns.clear();
        self.dropped = 0;
    }

    /// What comes before the first turn.
    pub fn start(&self) -> Chat {
        let mut chat = Chat::default();
        self.system.iter().for_each(|system| chat.push("system", system));
        chat
    }

    /// What the model reads to answer the `open` turn, or to go on with its answer.
    pub fn prompt(&self, open: &Turn) -> Chat {
        self.prompt_from(self.dropped, open)
    }

    /// The shortest that the prompt can be made.
    pub fn bare_prompt(&self, open: &Turn) -> Chat {
        self.prompt_from(self.turns.len(), open)
    }

    /// Drops the fewest turns that make the prompt fit, or else all of them, and says how many.
    pub fn drop_until(&mut self, open: &Turn, fits: impl Fn(Chat) -> Result<bool>) -> Result<usize> {
        let (mut low, mut high) = (self.dropped, self.turns.len());
        while low < high {
            let middle = low.midpoint(high);
            if fits(self.prompt_from(middle, open))? { high = middle } else { low = middle + 1 }
        }
        Ok(low - std::mem::replace(&mut self.dropped, low))
    }

    fn prompt_from(&self, first: usize, open: &Turn) -> Chat {
        let mut chat = self.start();
        self.turns[first..].iter().for_each(|turn| turn.add_to(&mut chat));
        open.add_open_to(&mut chat);
        chat
    }
}
