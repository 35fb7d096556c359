//! `/v1/models`, for both kinds of client.

use std::sync::{Arc, LazyLock};

use axum::extract::{Path, Request, State};
use axum::response::Response;
use pewter_engine::ModelKind;
use serde_json::{Value, json};

use crate::error::Dialect;
use crate::models::{Facts, Slot};
use crate::{App, respond};

/// A model's files do not say when it was made, but clients expect a time that does not change.
static CREATED: LazyLock<u64> = LazyLock::new(respond::unix_time);

pub(super) async fn list(State(app): State<Arc<App>>, request: Request) -> Response {
    let dialect = Dialect::of(&request);
    let data: Vec<Value> = app.models.all().iter().map(|slot| describe(slot, dialect)).collect();
    let id = |model: Option<&Value>| model.map(|model| model["id"].clone());
    respond::json(match dialect {
        Dialect::OpenAi => json!({ "object": "list", "data": data }),
        Dialect::Anthropic => {
            json!({ "data": data, "has_more": false, "first_id": id(data.first()), "last_id": id(data.last()) })
        }
    })
}

pub(super) async fn retrieve(
    State(app): State<Arc<App>>,
    Path(name): Path<String>,
    request: Request,
) -> Response {
    let dialect = Dialect::of(&request);
    match app.models.find(Some(&name)) {
        Ok(slot) => respond::json(describe(slot, dialect)),
        Err(error) => error.response(dialect),
    }
}

fn describe(slot: &Slot, dialect: Dialect) -> Value {
    let Facts { context, capabilities, embeds, only_embeds, kind, takes_references, .. } = slot.facts();
    let chats = capabilities.chat && !only_embeds;
    match dialect {
        Dialect::OpenAi => json!({
            "id": slot.name(),
            "object": "model",
            "created": *CREATED,
            "owned_by": "pewter",
            "context_length": context,
            "capabilities": {
                "completion": kind == ModelKind::Text && !only_embeds,
                "chat": chats,
                "tools": chats,
                "native_tools": chats && capabilities.native_tools,
                "reasoning": chats && capabilities.reasoning,
                "embeddings": embeds,
                "transcription": kind == ModelKind::Speech,
                "vision": chats && capabilities.pictures,
                "audio": chats && capabilities.sound,
                "image_generation": kind == ModelKind::Generator,
                "image_references": takes_references,
            },
            "loaded": slot.is_loaded(),
        }),
        Dialect::Anthropic => json!({
            "id": slot.name(),
            "type": "model",
            "display_name": slot.name(),
            "created_at": "1970-01-01T00:00:00Z",
            "lifecycle": "active",
            "max_input_tokens": context,
            "max_tokens": context,
        }),
    }
}
