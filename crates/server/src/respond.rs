//! Turns a job's events into one JSON answer or a stream of server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::task::{Poll, ready};
use std::time::{Duration, SystemTime};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use crate::App;
use crate::error::{ApiError, Dialect, Result};
use crate::job::{self, Ask, Event, Message, Token};
use crate::log::Entry;
use crate::spliced::Json;

/// How long a stream's head waits for the first token, so that an early failure can be an HTTP status.
const HEAD_PATIENCE: Duration = Duration::from_secs(2);

/// Writes a job in one API's terms. It gets the same calls whether the answer is streamed or not.
pub(crate) trait Writer: Send + 'static {
    fn open(&mut self, model: &str, prompt_tokens: usize, out: &mut Events);
    fn write(&mut self, choice: usize, event: Event, tokens: &[Token], out: &mut Events);
    fn close(&mut self, out: &mut Events);
    /// The answer that is not streamed.
    fn whole(self) -> Json;

    /// Sends something that says nothing. Clients drop comments before their timers see them.
    fn keep_alive(&mut self, out: &mut Events) {
        out.comment();
    }

    /// Ends a stream in a way that no client takes for complete.
    fn fail(&mut self, error: &ApiError, out: &mut Events) {
        out.data(error.body(Dialect::OpenAi));
    }
}

/// What a stream has to tell its client.
pub(crate) enum News<T> {
    Item(T),
    /// Nothing has come for a while, and something must be sent.
    Silence,
    Failure(ApiError),
    End,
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
            data.into().into_pieces().iter().for_each(|piece| bytes.extend_from_slice(piece));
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

    pub fn take(&mut self) -> Bytes {
        self.0.replace(Vec::new()).unwrap_or_default().into()
    }
}

pub(crate) fn json(json: impl Into<Json>) -> Response {
    let pieces = json.into().into_pieces();
    let length = [(header::CONTENT_LENGTH, pieces.iter().map(Bytes::len).sum::<usize>())];
    let body = Body::from_stream(stream::iter(pieces.into_iter().map(Ok::<_, Infallible>)));
    ([(header::CONTENT_TYPE, "application/json")], length, body).into_response()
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
    let (mut messages, prompt_tokens) = job::start(slot, ask).await?;
    writer.open(slot.name(), prompt_tokens, &mut out);
    if out.is_wanted() {
        return stream(app, messages, out, move |news, out| tell(&mut writer, &entry, news, out)).await;
    }
    while let Some(message) = messages.recv().await.transpose()? {
        tell(&mut writer, &entry, News::Item(message), &mut out);
    }
    Ok(json(writer.whole()))
}

fn tell(writer: &mut impl Writer, entry: &Entry, news: News<Message>, out: &mut Events) {
    match news {
        News::Item(Message { choice, event, logprobs }) => {
            if let Event::Done(summary) = &event {
                entry.end_reply(summary);
            }
            writer.write(choice, event, &logprobs, out);
        }
        News::Silence => writer.keep_alive(out),
        News::Failure(error) => {
            entry.fail(&error);
            writer.fail(&error, out);
        }
        News::End => writer.close(out),
    }
}

/// Sends `out`, and then what `write` makes of `items`. A failure, or a client that leaves, closes them.
pub(crate) async fn stream<T: Send + 'static>(
    app: &App,
    mut items: UnboundedReceiver<Result<T>>,
    mut out: Events,
    mut write: impl FnMut(News<T>, &mut Events) + Send + 'static,
) -> Result<Response> {
    let keep_alive = app.keep_alive;
    if let Ok(Some(first)) = timeout(HEAD_PATIENCE.min(keep_alive), items.recv()).await {
        write(News::Item(first?), &mut out);
    }
    let (mut silence, mut is_over) = (Box::pin(sleep(keep_alive)), false);
    let chunks = stream::poll_fn(move |context| {
        while !is_over && let Poll::Ready(next) = items.poll_recv(context) {
            let news = next.map_or(News::End, |next| next.map_or_else(News::Failure, News::Item));
            is_over = !matches!(news, News::Item(_));
            write(news, &mut out);
        }
        let mut bytes = out.take();
        if is_over {
            items.close();
        } else if bytes.is_empty() {
            ready!(silence.as_mut().poll(context));
            write(News::Silence, &mut out);
            bytes = out.take();
        }
        silence.as_mut().reset(Instant::now() + keep_alive);
        Poll::Ready((!bytes.is_empty()).then_some(Ok::<_, Infallible>(bytes)))
    });
    let headers = [
        ("content-type", "text/event-stream"),
        ("cache-control", "no-cache"),
        // Keeps nginx from collecting the stream.
        ("x-accel-buffering", "no"),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}
