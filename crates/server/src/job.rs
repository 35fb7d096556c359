//! Runs a request's replies, and hands over what they write as events. Dropping their receiver cancels it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::AddAssign;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use pewter_engine::{
    Candidate, Encoded, Error, Finish, Piece, Prompt, Reply, Request, TextModel, TokenLogprobs, ToolCall,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::error::Result;
use crate::models::{Slot, Ticket, Turn};

/// The bias that bans a token.
const BAN: f32 = -10_000.0;
pub(crate) const NO_PROMPT: Prompt = Prompt::Tokens(Vec::new());

/// Writes a token's log probabilities as JSON in an API's terms. That is most of an answer's cost, so each reply's own
/// thread does it.
pub(crate) type Describe = fn(&TokenLogprobs) -> String;

/// A token whose log probabilities were asked for.
pub(crate) struct Token {
    pub chosen: Candidate,
    pub json: String,
}

/// What a route asks of a model.
pub(crate) struct Ask {
    pub model: Option<String>,
    /// What all the prompts share. Its own prompt is not used.
    pub request: Request,
    pub prompts: Vec<Prompt>,
    /// Replies to each prompt. Reply `r` to prompt `p` is choice `p * n + r`.
    pub n: usize,
    pub ignore_eos: bool,
    pub stream: bool,
    pub describe: Describe,
}

impl Ask {
    pub fn replies(&self) -> usize {
        self.prompts.len() * self.n
    }
}

/// Every call is its name, one or more pieces of its arguments, and its end, with nothing else between.
pub(crate) enum Event {
    Text(String),
    Reasoning(String),
    CallName(String),
    CallArguments(String),
    /// `None` if it was broken off. Then its arguments are not valid JSON, and the reply counts as cut.
    CallEnd(Option<ToolCall>),
    Done(Summary),
}

pub(crate) struct Summary {
    pub finish: Finish,
    pub stop_string: Option<String>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    /// Part of `prompt`.
    pub cached: usize,
    pub completion: usize,
    /// Part of `completion`.
    pub reasoning: usize,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.completion += other.completion;
        self.reasoning += other.reasoning;
    }
}

pub(crate) struct Message {
    pub choice: usize,
    pub event: Event,
    /// The tokens since the choice's last event.
    pub logprobs: Vec<Token>,
}

/// What a request's replies share.
struct Job {
    slot: Arc<Slot>,
    /// It is not loaded again until they are done, since the prompts are its tokens.
    model: Arc<TextModel>,
    ask: Ask,
    /// So that a conversation is rendered once for all its replies, and does not wait with them.
    prompts: Vec<Encoded>,
    /// Unbounded, so that a slow client never keeps a turn. The context bounds it.
    events: UnboundedSender<Result<Message>>,
    arrived: Instant,
}

/// Gives the replies' messages and the length of the first prompt. Whatever is wrong with the request is found here,
/// before any wait for a turn, but for damage within a picture.
pub(crate) async fn start(
    slot: &Arc<Slot>,
    mut ask: Ask,
) -> Result<(UnboundedReceiver<Result<Message>>, usize)> {
    let (arrived, tickets) = (Instant::now(), slot.admit(ask.replies())?);
    let model = slot.model().await?;
    if ask.ignore_eos {
        let is_known = |token: &u32| (*token as usize) < model.engine().vocabulary();
        let banned: BTreeSet<u32> = model.end_tokens().iter().copied().filter(is_known).collect();
        let bias = &mut ask.request.sampling.logit_bias;
        bias.retain(|(token, _)| !banned.contains(token));
        bias.extend(banned.iter().map(|&token| (token, BAN)));
    }
    // Towers run in a reply's own turn, where it has a thread of its own and can be cancelled.
    let turn = ask.request.attachments.is_empty().then(|| slot.try_turn()).flatten();
    let (events, messages) = unbounded_channel();
    let mut job = Job { slot: slot.clone(), model, ask, prompts: Vec::new(), events, arrived };
    // The tickets go along, so that work that cannot be cancelled still counts against the queue.
    let work = move || job.open(turn).map(|opened| (opened, Arc::new(job), tickets));
    let ((mut first, prompt_tokens), job, tickets) = spawn_blocking(work).await??;

    let mut tickets = tickets.into_iter().enumerate();
    for _ in &job.prompts {
        let (prefilling, prefilled) = watch::channel(());
        let mut prefilling = Some(prefilling);
        for (index, ticket) in tickets.by_ref().take(job.ask.n) {
            let prefilled = prefilling.is_none().then(|| prefilled.clone());
            let choice = Choice { job: job.clone(), index, prefilling: prefilling.take() };
            tokio::spawn(choice.run(ticket, first.take(), prefilled));
        }
    }
    Ok((messages, prompt_tokens))
}

type Opened = Option<(Reply, Turn)>;

impl Job {
    /// Encodes and checks every prompt, and starts the first if it has a turn. Also counts the first's tokens.
    fn open(&mut self, turn: Option<Turn>) -> Result<(Opened, usize)> {
        let Self { model, ask: Ask { request, prompts, .. }, prompts: encoded, .. } = self;
        encoded.resize(prompts.len(), Encoded::default());
        // So that one that is too long is found soonest.
        let mut prompts = Vec::from_iter(prompts.drain(..).enumerate());
        prompts.sort_by_key(|(_, prompt)| match prompt {
            Prompt::Raw(text) => Reverse(text.len()),
            Prompt::Tokens(_) | Prompt::Chat(_) => Reverse(usize::MAX),
        });
        // A reply of no tokens goes through every check and gives the model no work.
        let max_tokens = request.max_tokens.replace(0);
        for (index, prompt) in prompts {
            request.prompt = prompt;
            encoded[index] = model.encode(request)?;
            if encoded.len() > 1 {
                model.generate_from(encoded[index].clone(), request, &mut || false)?;
            }
        }
        (request.prompt, request.max_tokens) = (NO_PROMPT, if turn.is_some() { max_tokens } else { Some(0) });
        let reply = model.generate_from(encoded[0].clone(), request, &mut || false)?;
        request.max_tokens = max_tokens;
        let prompt_tokens = reply.prompt_tokens();
        Ok((turn.map(|turn| (reply, turn)), prompt_tokens))
    }

    fn is_cancelled(&self) -> bool {
        self.events.is_closed() || self.slot.is_closed()
    }
}

struct Choice {
    job: Arc<Job>,
    index: usize,
    /// Dropped once the prompt is in the prefix cache. The other replies to it wait for that.
    prefilling: Option<watch::Sender<()>>,
}

impl Choice {
    async fn run(self, ticket: Ticket, opened: Opened, prefilled: Option<watch::Receiver<()>>) {
        let (slot, events) = (self.job.slot.clone(), self.job.events.clone());
        let last = self.wait_and_write(opened, prefilled).await;
        // First, so that the client's next request finds the place free.
        drop(ticket);
        if events.send(last).is_err() {
            slot.counters.cancelled.fetch_add(1, SeqCst);
        }
    }

    async fn wait_and_write(self, opened: Opened, prefilled: Option<watch::Receiver<()>>) -> Result<Message> {
        if let Some((reply, _turn)) = opened {
            return spawn_blocking(move || self.write(reply)).await?;
        }
        let wait = async {
            if let Some(mut prefilled) = prefilled {
                let _ = prefilled.changed().await;
            }
            self.job.slot.turn().await
        };
        let _turn = tokio::select! {
            biased;
            () = self.job.events.closed() => return Err(Error::Cancelled.into()),
            turn = wait => turn?,
        };
        spawn_blocking(move || {
            let Job { slot, model, ask, prompts, .. } = &*self.job;
            let (prompt, mut request) = (prompts[self.index / ask.n].clone(), ask.request.clone());
            request.sampling.seed =
                request.sampling.seed.map(|seed| seed.wrapping_add((self.index % ask.n) as u64));
            let reply = slot.vouch(model.generate_from(prompt, &request, &mut || self.job.is_cancelled()))?;
            self.write(reply)
        })
        .await?
    }

    /// Sends all but the last message, which it returns.
    fn write(mut self, mut reply: Reply) -> Result<Message> {
        let (mut calls, mut reasoning, mut is_first) = (Calls::default(), 0, true);
        let ended = loop {
            let piece = reply.next_unless(&mut || self.job.is_cancelled());
            let piece = match self.job.slot.vouch(piece.transpose()) {
                Ok(Some(piece)) => piece,
                ended => break ended,
            };
            if std::mem::take(&mut is_first) {
                self.prefilling = None;
                self.job.slot.counters.first_token.record(self.job.arrived.elapsed());
            }
            if matches!(piece, Piece::Reasoning(_)) {
                reasoning = reply.tokens().len();
            }
            self.send(calls.events(piece), self.logprobs(&mut reply))?;
        };
        self.send(calls.break_off(), Vec::new())?;
        ended?;
        let finish = reply.finish().ok_or(Error::Cancelled)?;
        let summary = Summary {
            // A limit is the one reason for which clients expect half a call.
            finish: if calls.any_broke && !finish.is_cut() { Finish::Limit } else { finish },
            stop_string: reply.stop_string().filter(|_| !calls.any_broke).map(String::from),
            usage: Usage {
                prompt: reply.prompt_tokens(),
                cached: reply.cached_tokens(),
                completion: reply.tokens().len(),
                reasoning,
            },
        };
        Ok(Message { choice: self.index, event: Event::Done(summary), logprobs: self.logprobs(&mut reply) })
    }

    fn logprobs(&self, reply: &mut Reply) -> Vec<Token> {
        let token = |it| Token { json: (self.job.ask.describe)(&it), chosen: it.chosen };
        reply.take_logprobs().into_iter().map(token).collect()
    }

    fn send(&self, events: Vec<Event>, mut logprobs: Vec<Token>) -> Result<()> {
        for event in events {
            let message = Message { choice: self.index, event, logprobs: std::mem::take(&mut logprobs) };
            self.job.events.send(Ok(message)).map_err(|_| Error::Cancelled)?;
        }
        Ok(())
    }
}

/// Gives every call the same events, whether it comes whole or in pieces.
#[derive(Default)]
struct Calls {
    /// Whether the call that is being written has had any arguments.
    open: Option<bool>,
    any_broke: bool,
}

impl Calls {
    fn events(&mut self, piece: Piece) -> Vec<Event> {
        let event = match piece {
            Piece::Text(text) => Event::Text(text),
            Piece::Reasoning(text) => Event::Reasoning(text),
            Piece::CallName(name) => Event::CallName(name),
            Piece::CallArguments(text) => {
                self.open = Some(true);
                return vec![Event::CallArguments(text)];
            }
            Piece::ToolCall(call) => {
                let open = self.open.take();
                let name = open.is_none().then(|| Event::CallName(call.name.clone()));
                let arguments = (open != Some(true)).then(|| Event::CallArguments(call.arguments.clone()));
                return name.into_iter().chain(arguments).chain([Event::CallEnd(Some(call))]).collect();
            }
        };
        let mut events = self.break_off();
        self.open = matches!(event, Event::CallName(_)).then_some(false);
        events.push(event);
        events
    }

    fn break_off(&mut self) -> Vec<Event> {
        let Some(has_arguments) = self.open.take() else { return Vec::new() };
        self.any_broke = true;
        // Clients take no arguments at all for an empty object, and would run the call.
        let opening = (!has_arguments).then(|| Event::CallArguments("{".into()));
        opening.into_iter().chain([Event::CallEnd(None)]).collect()
    }
}
