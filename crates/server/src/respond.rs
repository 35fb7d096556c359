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
use crate::job::{Ask, Event, Job};

/// How long a stream's head waits for the first token, so that an early failure can be an HTTP status.
const HEAD_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) const COMMENT: &str = ": keep-alive\n\n";

/// Writes a job in one API's terms. It gets the same calls whether the answer is streamed or not.
pub(crate) trait Writer: Send + Unpin + 'static {
    /// What to send when there is nothing to say.
    const KEEP_ALIVE: &str = COMMENT;

    fn open(&mut self, model: &str, prompt_tokens: usize, out: &mut Events);
    fn write(&mut self, choice: usize, event: Event, out: &mut Events);
    fn close(&mut self, out: &mut Events);
    fn fail(&mut self, error: &ApiError, out: &mut Events);
    /// The answer that is not streamed.
    fn whole(self) -> Value;
}

/// Where a stream's events come from.
pub(crate) trait Feed: Send + Unpin + 'static {
    /// What to send when there is nothing to say.
    const KEEP_ALIVE: &str;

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

    pub fn data(&mut self, data: &Value) {
        if let Some(bytes) = &mut self.0 {
            bytes.extend_from_slice(b"data: ");
            serde_json::to_writer(&mut *bytes, data).expect("JSON can always be written to memory");
            bytes.extend_from_slice(b"\n\n");
        }
    }

    /// An event that is named after its `type`.
    pub fn typed(&mut self, data: &Value) {
        for text in ["event: ", data["type"].as_str().unwrap_or_default(), "\n"] {
            self.raw(text);
        }
        self.data(data);
    }
}

pub(crate) fn json(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// Unique, though no secret.
pub(crate) fn new_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:08x}", random.hash_one(0), random.hash_one(1) as u32)
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub(crate) async fn generate(app: &App, ask: Ask, mut writer: impl Writer) -> Result<Response> {
    let (slot, is_streamed) = (app.models.find(ask.model.as_deref())?, ask.stream);
    let mut job = Job::start(slot, ask).await?;
    let mut out = Events(is_streamed.then(Vec::new));
    writer.open(slot.name(), job.prompt_tokens, &mut out);
    if !is_streamed {
        while let Some((choice, event)) = job.next().await.transpose()? {
            writer.write(choice, event, &mut out);
        }
        writer.close(&mut out);
        return Ok(json(&writer.whole()));
    }
    if let Ok(Some(first)) = timeout(head_patience(app), job.next()).await {
        let (choice, event) = first?;
        writer.write(choice, event, &mut out);
    }
    Ok(stream(app, Replies { job, writer }, out))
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
}

impl<W: Writer> Feed for Replies<W> {
    const KEEP_ALIVE: &str = W::KEEP_ALIVE;

    fn poll_events(&mut self, context: &mut Context<'_>, out: &mut Events) -> Poll<()> {
        loop {
            match ready!(self.job.poll_next(context)) {
                Some(Ok((choice, event))) => {
                    self.writer.write(choice, event, out);
                    continue;
                }
                Some(Err(error)) => self.writer.fail(&error, out),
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
        let mut bytes = Bytes::from(this.out.0.replace(Vec::new()).unwrap_or_default());
        if bytes.is_empty() {
            if this.feed.is_none() {
                return Poll::Ready(None);
            }
            ready!(this.silence.as_mut().poll(context));
            bytes = Bytes::from_static(F::KEEP_ALIVE.as_bytes());
        }
        this.silence.as_mut().reset(Instant::now() + this.keep_alive);
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
