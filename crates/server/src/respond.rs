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
use crate::job::{Ask, Event, Job, Message};

/// How long a stream's head waits for the first token, so that an early failure can be an HTTP status.
const HEAD_PATIENCE: Duration = Duration::from_secs(2);

/// Writes a job in one API's terms. It gets the same calls whether the answer is streamed or not.
pub(crate) trait Writer: Send + Unpin + 'static {
    /// What to send when there is nothing to say.
    const KEEP_ALIVE: &str = ": keep-alive\n\n";

    fn open(&mut self, model: &str, prompt_tokens: usize, out: &mut Events);
    fn write(&mut self, choice: usize, event: Event, out: &mut Events);
    fn close(&mut self, out: &mut Events);
    fn fail(&mut self, error: &ApiError, out: &mut Events);
    /// The answer that is not streamed.
    fn whole(self) -> Value;
}

/// Server-sent events that have yet to be sent, or `None` if they are not wanted.
pub(crate) struct Events(Option<Vec<u8>>);

impl Events {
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
    if let Ok(Some(first)) = timeout(HEAD_PATIENCE.min(app.keep_alive), job.next()).await {
        let (choice, event) = first?;
        writer.write(choice, event, &mut out);
    }
    let keep_alive = app.keep_alive;
    let stream = Stream { job: Some(job), writer, out, keep_alive, silence: Box::pin(sleep(keep_alive)) };
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        // Keeps nginx from collecting the stream.
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::new(stream)).into_response())
}

struct Stream<W> {
    /// `None` once it has ended.
    job: Option<Job>,
    writer: W,
    out: Events,
    keep_alive: Duration,
    silence: Pin<Box<Sleep>>,
}

impl<W: Writer> Stream<W> {
    fn accept(&mut self, message: Option<Message>) {
        match message {
            Some(Ok((choice, event))) => return self.writer.write(choice, event, &mut self.out),
            Some(Err(error)) => self.writer.fail(&error, &mut self.out),
            None => self.writer.close(&mut self.out),
        }
        self.job = None;
    }
}

impl<W: Writer> http_body::Body for Stream<W> {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let this = self.get_mut();
        while let Some(Poll::Ready(message)) = this.job.as_mut().map(|job| job.poll_next(context)) {
            this.accept(message);
        }
        let mut bytes = Bytes::from(this.out.0.replace(Vec::new()).unwrap_or_default());
        if bytes.is_empty() {
            if this.job.is_none() {
                return Poll::Ready(None);
            }
            ready!(this.silence.as_mut().poll(context));
            bytes = Bytes::from_static(W::KEEP_ALIVE.as_bytes());
        }
        this.silence.as_mut().reset(Instant::now() + this.keep_alive);
        Poll::Ready(Some(Ok(Frame::data(bytes))))
    }
}
