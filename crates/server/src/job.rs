//! Runs a request's replies, and hands over what they write as events. Dropping a job cancels it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::AddAssign;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll};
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
const NO_PROMPT: Prompt = Prompt::Tokens(Vec::new());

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
    pub requests: Requests,
    /// Replies to each prompt. Reply `r` to prompt `p` is choice `p * n + r`.
    pub n: usize,
    pub ignore_eos: bool,
    pub stream: bool,
    pub describe: Describe,
}

impl Ask {
    pub fn replies(&self) -> usize {
        self.requests.prompts.len() * self.n
    }
}

/// Prompts, and the rest of a request for each.
pub(crate) struct Requests {
    /// Its prompt is not used.
    pub shared: Request,
    pub prompts: Vec<Prompt>,
}

impl From<Request> for Requests {
    fn from(mut shared: Request) -> Self {
        let prompt = std::mem::replace(&mut shared.prompt, NO_PROMPT);
        Self { shared, prompts: vec![prompt] }
    }
}

/// The same as tokens, so that a conversation is rendered once for all its replies, and does not wait with them.
struct Checked {
    /// The one whose tokens they are. It is not loaded again until they are done.
    model: Arc<TextModel>,
    shared: Request,
    prompts: Vec<Encoded>,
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
    /// Of the tokens since the choice's last event.
    pub logprobs: Vec<Token>,
}

pub(crate) struct Job {
    /// Unbounded, so that a slow client never keeps a turn. The context bounds it.
    events: UnboundedReceiver<Result<Message>>,
    /// Of the first prompt.
    pub prompt_tokens: usize,
}

impl Job {
    /// Whatever is wrong with the request is found here, before any wait for a turn, but for damage within a picture.
    pub async fn start(slot: &Arc<Slot>, ask: Ask) -> Result<Self> {
        let (arrived, tickets) = (Instant::now(), slot.admit(ask.replies())?);
        let Ask { mut requests, n, ignore_eos, describe, .. } = ask;
        let model = slot.model().await?;
        if ignore_eos {
            let is_known = |token: &u32| (*token as usize) < model.engine().vocabulary();
            let banned: BTreeSet<u32> = model.end_tokens().iter().copied().filter(is_known).collect();
            let bias = &mut requests.shared.sampling.logit_bias;
            bias.retain(|(token, _)| !banned.contains(token));
            bias.extend(banned.iter().map(|&token| (token, BAN)));
        }
        // Towers run in a reply's own turn, where it has a thread of its own and can be cancelled.
        let turn = requests.shared.attachments.is_empty().then(|| slot.try_turn()).flatten();
        // The tickets go along, so that work that cannot be cancelled still counts against the queue.
        let work = move || open(model, requests, turn).map(|opened| (tickets, opened));
        let (tickets, (requests, mut first, prompt_tokens)) = spawn_blocking(work).await??;
        let (mut tickets, requests) = (tickets.into_iter(), Arc::new(requests));

        let (sender, events) = unbounded_channel();
        for prompt in 0..requests.prompts.len() {
            let (prefilling, prefilled) = watch::channel(());
            let mut prefilling = Some(prefilling);
            for (number, ticket) in tickets.by_ref().take(n).enumerate() {
                let choice = Choice {
                    slot: slot.clone(),
                    index: prompt * n + number,
                    number: number as u64,
                    requests: requests.clone(),
                    prompt,
                    events: sender.clone(),
                    arrived,
                    describe,
                    prefilling: prefilling.take(),
                };
                tokio::spawn(choice.run(ticket, first.take(), (number > 0).then(|| prefilled.clone())));
            }
        }
        Ok(Self { events, prompt_tokens })
    }

    /// `None` when every choice is done.
    pub async fn next(&mut self) -> Option<Result<Message>> {
        self.events.recv().await
    }

    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Message>>> {
        self.events.poll_recv(context)
    }
}

type Opened = Option<(Reply, Turn)>;

/// Checks every request, and starts the first if it has a turn. Also counts the first's prompt.
fn open(model: Arc<TextModel>, requests: Requests, turn: Option<Turn>) -> Result<(Checked, Opened, usize)> {
    let Requests { mut shared, prompts } = requests;
    let (mut encoded, is_alone) = (vec![Encoded::default(); prompts.len()], prompts.len() == 1);
    // So that one that is too long is found soonest.
    let mut prompts = Vec::from_iter(prompts.into_iter().enumerate());
    prompts.sort_by_key(|(_, prompt)| match prompt {
        Prompt::Raw(text) => Reverse(text.len()),
        Prompt::Tokens(_) | Prompt::Chat(_) => Reverse(usize::MAX),
    });
    // A reply of no tokens goes through every check and gives the model no work.
    let max_tokens = shared.max_tokens.replace(0);
    for (index, prompt) in prompts {
        shared.prompt = prompt;
        encoded[index] = model.encode(&shared)?;
        if !is_alone {
            model.generate_from(encoded[index].clone(), &shared, &mut || false)?;
        }
    }
    (shared.prompt, shared.max_tokens) = (NO_PROMPT, if turn.is_some() { max_tokens } else { Some(0) });
    let reply = model.generate_from(encoded[0].clone(), &shared, &mut || false)?;
    shared.max_tokens = max_tokens;
    let prompt_tokens = reply.prompt_tokens();
    Ok((Checked { model, shared, prompts: encoded }, turn.map(|turn| (reply, turn)), prompt_tokens))
}

struct Choice {
    slot: Arc<Slot>,
    index: usize,
    /// Among the replies to its prompt.
    number: u64,
    requests: Arc<Checked>,
    prompt: usize,
    events: UnboundedSender<Result<Message>>,
    arrived: Instant,
    describe: Describe,
    /// Dropped once the prompt is in the prefix cache. The other replies to it wait for that.
    prefilling: Option<watch::Sender<()>>,
}

impl Choice {
    async fn run(self, ticket: Ticket, opened: Opened, prefilled: Option<watch::Receiver<()>>) {
        let (slot, events) = (self.slot.clone(), self.events.clone());
        let last = self.wait_and_write(opened, prefilled).await;
        // First, so that the client's next request finds the place free.
        drop(ticket);
        if events.send(last).is_err() {
            slot.cancelled.fetch_add(1, SeqCst);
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
            self.slot.turn().await
        };
        let _turn = tokio::select! {
            biased;
            () = self.events.closed() => return Err(Error::Cancelled.into()),
            turn = wait => turn?,
        };
        spawn_blocking(move || {
            let (model, mut request) = (&self.requests.model, self.requests.shared.clone());
            request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(self.number));
            let prompt = self.requests.prompts[self.prompt].clone();
            let reply =
                self.slot.vouch(model.generate_from(prompt, &request, &mut || self.is_cancelled()))?;
            self.write(reply)
        })
        .await?
    }

    fn is_cancelled(&self) -> bool {
        self.events.is_closed() || self.slot.is_closed()
    }

    /// Sends all but the last message, which it returns.
    fn write(mut self, mut reply: Reply) -> Result<Message> {
        let (mut calls, mut reasoning, mut is_first) = (Calls::default(), 0, true);
        let ended = loop {
            let piece = reply.next_unless(&mut || self.is_cancelled());
            let piece = match self.slot.vouch(piece.transpose()) {
                Ok(Some(piece)) => piece,
                ended => break ended,
            };
            if std::mem::take(&mut is_first) {
                self.prefilling = None;
                self.slot.first_token.record(self.arrived.elapsed());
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
        let token = |it| Token { json: (self.describe)(&it), chosen: it.chosen };
        reply.take_logprobs().into_iter().map(token).collect()
    }

    fn send(&self, events: Vec<Event>, mut logprobs: Vec<Token>) -> Result<()> {
        for event in events {
            let message = Message { choice: self.index, event, logprobs: std::mem::take(&mut logprobs) };
            if self.events.send(Ok(message)).is_err() {
                return Err(Error::Cancelled.into());
            }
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
