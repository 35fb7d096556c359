//! The routes. Each translates one API onto the engine's requests, and its replies back.

mod audio;
mod chat;
mod completions;
mod content;
mod conversation;
mod embeddings;
mod images;
mod media;
mod messages;
mod models;
mod openai;
mod options;
mod responses;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use serde_json::json;

pub(crate) use self::responses::Store;
use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::job::Ask;
use crate::log::Entry;
use crate::respond::{self, Writer};
use crate::{App, body};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const EMBEDDINGS: &str = "/v1/embeddings";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
const TRANSLATIONS: &str = "/v1/audio/translations";
const GENERATIONS: &str = "/v1/images/generations";
const EDITS: &str = "/v1/images/edits";
const MODELS: &str = "/v1/models";
pub(crate) const PATHS: [&str; 11] = [
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    RESPONSES,
    MESSAGES,
    COUNT_TOKENS,
    TRANSCRIPTIONS,
    TRANSLATIONS,
    GENERATIONS,
    EDITS,
    MODELS,
];

pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route(CHAT, generating(|_, fields| chat::translate(fields)))
        .route(COMPLETIONS, generating(|_, fields| completions::translate(fields)))
        .route(RESPONSES, generating(|app, fields| responses::translate(&app.store, fields)))
        .route(MESSAGES, generating(|_, fields| messages::translate(fields)))
        .route(COUNT_TOKENS, posting(messages::count_tokens))
        .route(EMBEDDINGS, posting(embeddings::embed))
        .route(TRANSCRIPTIONS, posting(|app, request| audio::transcribe(app, request, false)))
        .route(TRANSLATIONS, posting(|app, request| audio::transcribe(app, request, true)))
        .route(GENERATIONS, posting(images::generate))
        .route(EDITS, posting(images::edit))
        .route(MODELS, get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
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
    let mut response = respond::json(&json!({ "status": if is_up { "ok" } else { "unavailable" } }));
    if !is_up {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    response
}

pub(crate) async fn no_such_route(request: Request) -> Response {
    let message =
        format!("there is nothing at {}; the routes are {}", request.uri().path(), PATHS.join(", "));
    body::refuse(request, &ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message))
}

pub(crate) async fn wrong_method(request: Request) -> Response {
    let message =
        format!("{} does not take {}; see the Allow header", request.uri().path(), request.method());
    body::refuse(request, &ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message))
}
