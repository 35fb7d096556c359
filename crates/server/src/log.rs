//! A line for each request. It holds nothing that a user or a model wrote, so no error's message either.

use std::fmt::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;

use crate::App;
use crate::error::ApiError;
use crate::job::{Summary, Usage};
use crate::models::lock;

const MAX_CHARACTERS: usize = 100;

/// A request's line, which is written when the last clone is dropped. Each request has one as an extension.
#[derive(Clone)]
pub(crate) struct Entry(Arc<Mutex<Line>>);

struct Line {
    app: Arc<App>,
    request: String,
    arrived: Instant,
    status: Option<u16>,
    model: Option<String>,
    /// Replies that have begun and not ended.
    open: usize,
    usage: Option<Usage>,
    error: Option<String>,
}

impl Entry {
    pub fn of(request: &Request) -> Self {
        request.extensions().get::<Self>().expect("every request is logged").clone()
    }

    pub fn begin(&self, model: &str, replies: usize) {
        let mut line = lock(&self.0);
        (line.model, line.open) = (Some(model.into()), replies);
    }

    pub fn end_reply(&self, summary: &Summary) {
        let mut line = lock(&self.0);
        line.open -= 1;
        *line.usage.get_or_insert_default() += summary.usage;
    }

    pub fn fail(&self, ApiError { code, param, .. }: &ApiError) {
        let param = param.as_ref().map(|param| format!(" param={}", printable(param))).unwrap_or_default();
        lock(&self.0).error = Some(format!("{code}{param}"));
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let status = self.status.map_or("-".into(), |status| status.to_string());
        let (now, seconds) = (jiff::Timestamp::now(), self.arrived.elapsed().as_secs_f64());
        let mut line = format!("{now:.0} {} {status} {seconds:.3}s", self.request);
        if let Some(model) = &self.model {
            let _ = write!(line, " model={model}");
        }
        if let Some(Usage { prompt, cached, completion, .. }) = self.usage {
            let _ = write!(line, " prompt={prompt} cached={cached} generated={completion}");
        }
        let has_left = self.status.is_none() || self.open > 0;
        if let Some(error) = self.error.as_deref().or(has_left.then_some("client_left")) {
            let _ = write!(line, " error={error}");
        }
        let dropped = self.app.dropped_lines.swap(0, SeqCst);
        if dropped > 0 {
            let _ = write!(line, " (the log had no room for {dropped} lines before this one)");
        }
        // It never waits: a log that nobody reads must not stop the server.
        if self.app.log.as_ref().is_some_and(|log| log.try_send(line).is_err()) {
            self.app.dropped_lines.fetch_add(dropped + 1, SeqCst);
        }
    }
}

/// A client chooses paths and the names of a form's fields, and must not forge a line with them.
fn printable(name: &str) -> String {
    name.escape_default().take(MAX_CHARACTERS).collect()
}

pub(crate) async fn record(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    // Without the query, in which some clients put their key.
    let asked = format!("{} {}", request.method(), request.uri().path());
    let entry = Entry(Arc::new(Mutex::new(Line {
        app,
        request: printable(&asked),
        arrived: Instant::now(),
        status: None,
        model: None,
        open: 0,
        usage: None,
        error: None,
    })));
    request.extensions_mut().insert(entry.clone());
    let response = next.run(request).await;
    lock(&entry.0).status = Some(response.status().as_u16());
    if let Some(error) = response.extensions().get() {
        entry.fail(error);
    }
    // The body holds the entry, so that a stream's line waits for its end.
    let hold = move |error| {
        let _held = &entry;
        error
    };
    response.map(|body| Body::new(body.map_err(hold)))
}
