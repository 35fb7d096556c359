//! Refusals and failures, in the shape that each API's clients parse.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use pewter_engine::{DeviceError, Error, Length};
use serde_json::{Value, json};
use tokio::task::JoinError;

use crate::respond;

const MAX_MESSAGE_BYTES: usize = 4096;

pub(crate) type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialect {
    OpenAi,
    Anthropic,
}

impl Dialect {
    pub fn of<B>(request: &axum::http::Request<B>) -> Self {
        let path = request.uri().path();
        let is_shared = path.starts_with("/v1/models");
        if path.starts_with("/v1/messages")
            || (is_shared && request.headers().contains_key("anthropic-version"))
        {
            Self::Anthropic
        } else {
            Self::OpenAi
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        let mut message = message.into();
        // It may quote a request's value, of any length. The cause is at its start and the remedy at its end.
        if message.len() > MAX_MESSAGE_BYTES {
            let [start, end] = [MAX_MESSAGE_BYTES / 2, message.len() - MAX_MESSAGE_BYTES / 2];
            let [start, end] = [start, end].map(|at| message.floor_char_boundary(at));
            message = format!("{} ... {}", &message[..start], &message[end..]);
        }
        Self { status, code, message, param: None }
    }

    pub fn too_large(message: String) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    pub fn bad_request(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// `message` is about the field `param`.
    pub fn invalid(param: &str, message: impl Into<String>) -> Self {
        Self::bad_request("invalid_value", message).about(param)
    }

    pub fn unavailable(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }

    pub fn stopping() -> Self {
        Self::unavailable("server_stopping", "the server is stopping; send the request again later")
    }

    pub fn about(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub fn body(&self, dialect: Dialect) -> Value {
        let status = self.status.as_u16();
        let kind = match (status, dialect) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (429, _) => "rate_limit_error",
            (404, Dialect::Anthropic) => "not_found_error",
            (413, Dialect::Anthropic) => "request_too_large",
            (503, Dialect::Anthropic) => "overloaded_error",
            (500.., Dialect::Anthropic) => "api_error",
            (500.., Dialect::OpenAi) => "server_error",
            _ => "invalid_request_error",
        };
        match dialect {
            Dialect::OpenAi => {
                json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
            }
            Dialect::Anthropic => {
                json!({ "type": "error", "error": { "type": kind, "message": self.message } })
            }
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let mut response = (self.status, respond::json(self.body(dialect))).into_response();
        // For the log.
        response.extensions_mut().insert(self.clone());
        let (name, value) = match self.status.as_u16() {
            401 => (header::WWW_AUTHENTICATE, "Bearer"),
            429 | 503 => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// Whether loading the model again is the remedy.
pub(crate) fn is_device_failure(error: &Error) -> bool {
    match error {
        Error::Poisoned => true,
        Error::Step { cause, .. } | Error::Device(cause) => {
            matches!(cause, DeviceError::DeviceLost(_) | DeviceError::Device(_))
        }
        _ => false,
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            // Agents compact their conversation on OpenAI's code or on Anthropic's wording, and stop at any other.
            Error::ContextExceeded { length, room, context, trained } => {
                let excess = match length {
                    Length::Bytes(_) => format!("{length}, where {room} tokens are the maximum"),
                    _ => format!("{length} > {room} maximum"),
                };
                let message = format!(
                    "prompt is too long: {excess}; shorten it, or raise the server's -c from {context} \
                     (the model's own is {trained})"
                );
                Self::bad_request("context_length_exceeded", message)
            }
            Error::Unavailable(_) => Self::unavailable("server_overloaded", message),
            Error::Invalid(_) => Self::bad_request("invalid_value", message),
            Error::Template(_) | Error::Text(_) => Self::bad_request("invalid_prompt", message),
            // Otherwise a reply is cancelled only when nobody is left to read this.
            Error::Cancelled => Self::stopping(),
            _ if is_device_failure(&error) => Self::unavailable("model_unavailable", message),
            _ => {
                tracing::warn!("{message}");
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
            }
        }
    }
}

impl From<JoinError> for ApiError {
    fn from(error: JoinError) -> Self {
        let message = format!("a bug in Pewter ended the request ({error}); please report it");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }
}
