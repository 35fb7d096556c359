//! What has been said, how much of it the context holds, and the answer to the next message.

use pewter_engine::{Attachment, Chat, Error, Finish, Piece, Prompt, Reply, Request, TextModel};
use serde_json::json;

use crate::cli::failure::{Failure, Result};
use crate::cli::interrupt::Caught;
use crate::cli::reply::{self, Screen};
use crate::cli::terminal;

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
    /// An answer that has not begun is left for the model to begin, if the turn `is_open`.
    fn add_to(&self, messages: &mut Messages, is_open: bool) {
        let mut message = json!({ "role": "user", "content": self.user });
        Attachment::lead(&self.attachments, &mut message);
        messages.chat.messages.push(message);
        messages.attachments.extend_from_slice(&self.attachments);
        if !(is_open && self.assistant.is_empty()) {
            messages.chat.push("assistant", &self.assistant);
        }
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
    pub fn new(system: Option<String>) -> Self {
        Self { system, ..Self::default() }
    }

    /// The system prompt, and the turns from the `first` on.
    pub fn messages(&self, first: usize) -> Messages {
        let mut messages = Messages::default();
        self.system.iter().for_each(|system| messages.chat.push("system", system));
        self.turns[first..].iter().for_each(|turn| turn.add_to(&mut messages, false));
        messages
    }

    /// What the model reads to answer the `open` turn, or to go on with its answer.
    pub fn prompt(&self, open: &Turn) -> Messages {
        self.prompt_from(self.dropped, open)
    }

    /// The shortest that the prompt can be made.
    fn bare_prompt(&self, open: &Turn) -> Messages {
        self.prompt_from(self.turns.len(), open)
    }

    /// Drops the fewest turns that make the prompt fit, or else all of them, and says how many.
    fn drop_until(&mut self, open: &Turn, fits: impl Fn(Messages) -> Result<bool>) -> Result<usize> {
        let (mut low, mut high) = (self.dropped, self.turns.len());
        while low < high {
            let middle = low.midpoint(high);
            if fits(self.prompt_from(middle, open))? { high = middle } else { low = middle + 1 }
        }
        Ok(low - std::mem::replace(&mut self.dropped, low))
    }

    fn prompt_from(&self, first: usize, open: &Turn) -> Messages {
        let mut messages = self.messages(first);
        open.add_to(&mut messages, true);
        messages
    }
}

pub struct Answerer<'a> {
    pub model: &'a TextModel,
    /// Each reply's settings. Its prompt is not used.
    pub settings: &'a Request,
}

impl Answerer<'_> {
    /// The turn joins the conversation if any of its answer was shown, or the model had nothing to say.
    pub fn answer(&self, conversation: &mut Conversation, message: String) -> Result {
        let interrupt = Caught::new();
        let mut turn = Turn { attachments: conversation.unsent.clone(), user: message, ..Turn::default() };
        let context = self.model.engine().context();
        let bare = self.count(conversation.bare_prompt(&turn))?;
        if bare >= context {
            return Err(Failure::Failed(format!(
                "the message needs {bare} tokens with the system prompt, and the context holds {context} with the \
                 reply, so it was not sent; shorten it, or /save and start again with a larger -c"
            )));
        }
        let reply_room = self.settings.max_tokens.unwrap_or(usize::MAX).clamp(1, context.div_ceil(4));
        if self.count(conversation.prompt(&turn))? + reply_room > context {
            report_dropped(self.make_room(conversation, &turn)?, context);
        }

        let (mut screen, mut dropped) = (Screen::for_chat(), 0);
        let replied = self.stream(conversation, &mut turn, &mut screen, &mut dropped, &interrupt);
        let closed = screen.close();
        let finish = replied.as_ref().ok().and_then(|replied| replied.as_ref()?.0.finish());
        let is_kept = !turn.assistant.is_empty() || finish.is_some_and(|finish| !finish.is_cut());
        if is_kept {
            conversation.turns.push(turn);
            conversation.unsent.clear();
        }
        report_dropped(dropped, context);
        let replied = replied?;
        closed?;
        match replied {
            Some((reply, written)) if reply.finish().is_some() => {
                let (prompt, cached) = (reply.prompt_tokens(), reply.cached_tokens());
                let read = format!("Read {prompt} tokens, {cached} of them cached");
                reply::report(&reply, &read, written, context);
            }
            Some(_) => terminal::note("Stopped"),
            None => {}
        }
        if !is_kept {
            terminal::note("No answer had begun, so the message is left out of the conversation");
        }
        Ok(())
    }

    /// A reply that fills the context goes on once turns are dropped. Returns its last part, and the tokens
    /// of all parts, or nothing if it was interrupted while the towers ran.
    fn stream(
        &self,
        conversation: &mut Conversation,
        turn: &mut Turn,
        screen: &mut Screen,
        dropped: &mut usize,
        interrupt: &Caught,
    ) -> Result<Option<(Reply, usize)>> {
        let mut written = 0;
        loop {
            let mut request = self.request(conversation.prompt(turn));
            request.max_tokens = request.max_tokens.map(|limit| limit - written);
            let mut reply = match reply::start(self.model, &request, &mut || interrupt.happened()) {
                Err(Error::Cancelled) => return Ok(None),
                reply => reply?,
            };
            while let Some(piece) = reply.next_unless(&mut || interrupt.happened()) {
                if matches!(piece, Err(Error::Cancelled)) {
                    break;
                }
                let piece = piece?;
                screen.show(&piece)?;
                if let Piece::Text(text) = piece {
                    turn.assistant += &text;
                }
            }
            written += reply.tokens().len();
            // Text can take more tokens when it is read than it did when it was written.
            let can_go_on = reply.finish() == Some(Finish::ContextFull)
                && self.count(conversation.bare_prompt(turn))? < self.model.engine().context();
            match if can_go_on { self.make_room(conversation, turn)? } else { 0 } {
                0 => return Ok(Some((reply, written))),
                count => *dropped += count,
            }
        }
    }

    /// Dropping a turn changes all that follows, which must then be read again. Freeing half of the room
    /// at once makes that rare.
    fn make_room(&self, conversation: &mut Conversation, turn: &Turn) -> Result<usize> {
        let most = self.count(conversation.bare_prompt(turn))?.midpoint(self.model.engine().context());
        let now = self.count(conversation.prompt(turn))?;
        conversation.drop_until(turn, |messages| Ok(self.count(messages)? < most.min(now)))
    }

    pub fn count(&self, messages: Messages) -> Result<usize> {
        Ok(self.model.count_tokens(&self.request(messages))?)
    }

    /// The tokens that an attachment adds to a message, or why the model cannot take it.
    pub fn measure(&self, attachment: &Attachment) -> Result<usize> {
        let count = |attachments| {
            self.count(Conversation::default().prompt(&Turn { attachments, ..Turn::default() }))
        };
        Ok(count(vec![attachment.clone()])?.saturating_sub(count(Vec::new())?))
    }

    fn request(&self, Messages { chat, attachments }: Messages) -> Request {
        Request { prompt: Prompt::Chat(chat), attachments, ..self.settings.clone() }
    }
}

fn report_dropped(count: usize, context: usize) {
    let turns = match count {
        0 => return,
        1 => "turn".into(),
        _ => format!("{count} turns"),
    };
    terminal::note(&format!(
        "The context of {context} tokens is full: dropped the oldest {turns}, which /save still writes"
    ));
}
