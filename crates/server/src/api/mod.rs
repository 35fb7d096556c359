//! The routes. Each translates one API onto the engine's requests, and its replies back.

mod audio;
mod chat;
mod completions;
mod content;
mod conversation;
mod embeddings;
mod images;
mod messages;
mod models;
mod openai;
mod options;
mod responses;
mod store;
mod tools;

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::json;

use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::Ask;
use crate::log::Entry;
use crate::respond::{self, Writer};
use crate::{App, body};

pub(crate) use self::store::Store;

const EDITS: &str = "/v1/images/edits";

type Route = (&'static str, MethodRouter<Arc<App>>);

static ROUTES: LazyLock<[Route; 11]> = LazyLock::new(|| {
    [
        ("/v1/chat/completions", generating(|_, fields| chat::translate(fields))),
        ("/v1/completions", generating(|_, fields| completions::translate(fields))),
        ("/v1/embeddings", posting(embeddings::embed)),
        ("/v1/responses", generating(|app, fields| responses::translate(&app.store, fields))),
        ("/v1/messages", generating(|_, fields| messages::translate(fields))),
        ("/v1/messages/count_tokens", posting(messages::count_tokens)),
        ("/v1/audio/transcriptions", posting(|app, request| audio::transcribe(app, request, false))),
        ("/v1/audio/translations", posting(|app, request| audio::transcribe(app, request, true))),
        ("/v1/images/generations", posting(images::generate)),
        (EDITS, posting(images::edit)),
        ("/v1/models", get(models::list)),
    ]
});

pub(crate) fn paths() -> impl Iterator<Item = &'static str> {
    ROUTES.iter().map(|(path, _)| *path)
}

pub(crate) fn routes() -> Router<Arc<App>> {
    let router = Router::new().route("/v1/models/{*name}", get(models::retrieve));
    ROUTES.iter().fold(router, |router, (path, route)| router.route(path, route.clone()))
}

type Translate<W> = fn(&App, &mut Fields) -> Result<(Ask, W)>;

fn generating<W: Writer>(translate: Translate<W>) -> MethodRouter<Arc<App>> {
    posting(move |app, request| async move {
        let (entry, shared) = (Entry::of(&request), app.clone());
        let (ask, writer) = body::read(request, move |fields| translate(&shared, fields)).await?;
        respond::generate(&app, ask, writer, entry).await
    })
}

fn posting<F: Future<Output = Result<Response>> + Send>(
    answer: impl Fn(Arc<App>, Request) -> F + Clone + Send + Sync + 'static,
) -> MethodRouter<Arc<App>> {
    post(move |State(app): State<Arc<App>>, request: Request| async move {
        let dialect = Dialect::of(&request);
        answer(app, request).await.unwrap_or_else(|error| error.response(dialect))
    })
}

pub(crate) async fn health(State(app): State<Arc<App>>) -> Response {
    let is_up = app.models.all().iter().all(|slot| !matches!(slot.state(), crate::models::State::Down(_)));
    // It is served without the key, so it does not name the models.
    let (code, status) =
        if is_up { (StatusCode::OK, "ok") } else { (StatusCode::SERVICE_UNAVAILABLE, "unavailable") };
    (code, respond::json(json!({ "status": status }))).into_response()
}

pub(crate) async fn no_such_route(request: Request) -> Response {
    let routes = Vec::from_iter(paths()).join(", ");
    let message = format!("there is nothing at {}; the routes are {routes}", request.uri().path());
    body::refuse(request, &ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message))
}

pub(crate) async fn wrong_method(request: Request) -> Response {
    let message =
        format!("{} does not take {}; see the Allow header", request.uri().path(), request.method());
    body::refuse(request, &ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message))
}
