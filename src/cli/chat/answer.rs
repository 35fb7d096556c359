//! Answers one message: makes room in the context, and streams the reply.

use pewter_engine::{Attachment, Error, Finish, Piece, Prompt, Reply, Request, TextModel};

use super::conversation::{Conversation, Messages, Turn};
use crate::cli::failure::{Failure, Result};
use crate::cli::interrupt::Caught;
use crate::cli::progress;
use crate::cli::reply_options::warn_if_cut;
use crate::cli::terminal;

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

        let (mut screen, mut dropped) = (Screen::default(), 0);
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
        if let Some((reply, written)) = replied {
            report(&reply, written, context);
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
            let mut reply = match progress::start_reply(self.model, &request, || interrupt.happened()) {
                Err(Error::Cancelled) => return Ok(None),
                reply => reply?,
            };
            while let Some(piece) = reply.next_unless(&mut || interrupt.happened()) {
                match piece {
                    Ok(Piece::Text(text)) => {
                        screen.answer(&text)?;
                        turn.assistant += &text;
                    }
                    Ok(Piece::Reasoning(text)) => screen.reasoning(&text),
                    // No tools are offered.
                    Ok(_) | Err(Error::Cancelled) => {}
                    Err(error) => return Err(error.into()),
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

/// Keeps reasoning, which goes to standard error, and the answer on lines of their own.
#[derive(Default)]
struct Screen {
    in_reasoning: bool,
    in_line: bool,
}

impl Screen {
    fn reasoning(&mut self, text: &str) {
        // Without colour, nothing else would tell it from the answer.
        if !std::mem::replace(&mut self.in_reasoning, true) {
            terminal::note("Reasoning:");
        }
        terminal::aside(text);
    }

    fn answer(&mut self, text: &str) -> Result {
        if std::mem::take(&mut self.in_reasoning) {
            terminal::note("\n\nAnswer:");
        }
        self.in_line = !text.ends_with('\n');
        // Through a pipe too, as that often ends on a terminal.
        terminal::print(terminal::printable(text))
    }

    fn close(self) -> Result {
        if self.in_reasoning {
            terminal::note("");
        }
        if self.in_line { terminal::print("\n") } else { Ok(()) }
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

fn report(reply: &Reply, written: usize, context: usize) {
    if reply.finish().is_none() {
        return terminal::note("Stopped");
    }
    warn_if_cut(reply.finish(), written, context);
    let rate = reply.timings().generation_rate().map_or(String::new(), |rate| format!(" at {rate:.1}/s"));
    terminal::note(&format!(
        "Read {} tokens, {} of them cached; wrote {written}{rate}{}",
        reply.prompt_tokens(),
        reply.cached_tokens(),
        terminal::drafts(reply.drafts()),
    ));
}
