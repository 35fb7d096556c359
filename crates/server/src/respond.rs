//! Turns a job's events into one JSON answer or a stream of server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use http_body::Frame;
use serde_json::Value;
use tokio::time::{Instant, Sleep, sleep, timeout};

use crate::App;
use crate::error::{ApiError, Result};
use crate::job::{Ask, Event, Job, Message, Token};
use crate::log::Entry;
use crate::spliced::Json;

/// How long a stream's head waits for the first token, so that an early failure can be an HTTP status.
const HEAD_PATIENCE: Duration = Duration::from_secs(2);

/// Writes a job in one API's terms. It gets the same calls whether the answer is streamed or not.
pub(crate) trait Writer: Send + Unpin + 'static {
    fn open(&mut self, model: &str, prompt_tokens: usize, out: &mut Events);
    fn write(&mut self, choice: usize, event: Event, tokens: &[Token], out: &mut Events);
    /// Sends something that says nothing. Clients drop comments before their timers see them.
    fn keep_alive(&mut self, out: &mut Events);
    fn close(&mut self, out: &mut Events);
    fn fail(&mut self, error: &ApiError, out: &mut Events);
    /// The answer that is not streamed.
    fn whole(self) -> Json;
}

/// Where a stream's events come from.
pub(crate) trait Feed: Send + Unpin + 'static {
    fn keep_alive(&mut self, out: &mut Events) {
        out.comment();
    }

    /// Writes all that has come, and is ready once there will be no more.
    fn poll_events(&mut self, context: &mut Context<'_>, out: &mut Events) -> Poll<()>;
}

/// Server-sent events that have yet to be sent, or `None` if they are not wanted.
pub(crate) struct Events(Option<Vec<u8>>);

impl Events {
    pub fn wanted() -> Self {
        Self(Some(Vec::new()))
    }

    pub fn raw(&mut self, text: &str) {
        if let Some(bytes) = &mut self.0 {
            bytes.extend_from_slice(text.as_bytes());
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub fn comment(&mut self) {
        self.raw(": keep-alive\n\n");
    }

    pub fn data(&mut self, data: impl Into<Json>) {
        if let Some(bytes) = &mut self.0 {
            bytes.extend_from_slice(b"data: ");
            data.into().write_to(bytes);
            bytes.extend_from_slice(b"\n\n");
        }
    }

    pub fn named(&mut self, name: &str, data: impl Into<Json>) {
        ["event: ", name, "\n"].into_iter().for_each(|text| self.raw(text));
        self.data(data);
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: &Value) {
        self.named(data["type"].as_str().unwrap_or_default(), Json::raw(data.to_string()));
    }

    fn take(&mut self) -> Bytes {
        self.0.replace(Vec::new()).unwrap_or_default().into()
    }
}

pub(crate) fn json(value: &Value) -> Response {
    spliced(Json::raw(value.to_string()))
}

pub(crate) fn spliced(json: Json) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], Body::new(json)).into_response()
}

/// Nobody can guess one, as the hash has a random key.
pub(crate) fn new_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:08x}", random.hash_one(0), random.hash_one(1) as u32)
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub(crate) async fn generate(app: &App, ask: Ask, mut writer: impl Writer, entry: Entry) -> Result<Response> {
    let (slot, mut out) = (app.models.find(ask.model.as_deref())?, Events(ask.stream.then(Vec::new)));
    entry.begin(slot.name(), ask.replies());
    let job = Job::start(slot, ask).await?;
    writer.open(slot.name(), job.prompt_tokens, &mut out);
    let mut replies = Replies { job, writer, entry };
    if !out.is_wanted() {
        while let Some(message) = replies.job.next().await.transpose()? {
            replies.write(message, &mut out);
        }
        replies.writer.close(&mut out);
        return Ok(spliced(replies.writer.whole()));
    }
    if let Ok(Some(first)) = timeout(head_patience(app), replies.job.next()).await {
        replies.write(first?, &mut out);
    }
    Ok(stream(app, replies, out))
}

pub(crate) fn head_patience(app: &App) -> Duration {
    HEAD_PATIENCE.min(app.keep_alive)
}

/// Sends `out`, and then what `feed` writes. A client that leaves drops the feed.
pub(crate) fn stream(app: &App, feed: impl Feed, out: Events) -> Response {
    let keep_alive = app.keep_alive;
    let stream = Stream { feed: Some(feed), out, keep_alive, silence: Box::pin(sleep(keep_alive)) };
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        // Keeps nginx from collecting the stream.
        ("x-accel-buffering", "no"),
    ];
    (headers, Body::new(stream)).into_response()
}

struct Replies<W> {
    job: Job,
    writer: W,
    entry: Entry,
}

impl<W: Writer> Replies<W> {
    fn write(&mut self, Message { choice, event, logprobs }: Message, out: &mut Events) {
        if let Event::Done(summary) = &event {
            self.entry.end_reply(summary);
        }
        self.writer.write(choice, event, &logprobs, out);
    }
}

impl<W: Writer> Feed for Replies<W> {
    fn keep_alive(&mut self, out: &mut Events) {
        self.writer.keep_alive(out);
    }

    fn poll_events(&mut self, context: &mut Context<'_>, out: &mut Events) -> Poll<()> {
        loop {
            match ready!(self.job.poll_next(context)) {
                Some(Ok(message)) => {
                    self.write(message, out);
                    continue;
                }
                Some(Err(error)) => {
                    self.entry.fail(&error);
                    self.writer.fail(&error, out);
                }
                None => self.writer.close(out),
            }
            return Poll::Ready(());
        }
    }
}

struct Stream<F> {
    /// `None` once it has ended.
    feed: Option<F>,
    out: Events,
    keep_alive: Duration,
    silence: Pin<Box<Sleep>>,
}

impl<F: Feed> http_body::Body for Stream<F> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let this = self.get_mut();
        this.feed.take_if(|feed| feed.poll_events(context, &mut this.out).is_ready());
        let mut bytes = this.out.take();
        if bytes.is_empty() {
            let Some(feed) = &mut this.feed else { return Poll::Ready(None) };
            ready!(this.silence.as_mut().poll(context));
            feed.keep_alive(&mut this.out);
            bytes = this.out.take();
        }
        this.silence.as_mut().reset(Instant::now() + this.keep_alive);
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
