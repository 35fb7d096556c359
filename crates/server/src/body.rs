//! Reads a request's JSON, within limits.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use http_body::Body as _;
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;

/// Room for a conversation with several of a phone's photos.
const MAX_BYTES: usize = 64 << 20;
/// Without its media. Parsing and tokenizing take many times as much memory as their text.
const MAX_TEXT_BYTES: usize = 16 << 20;
const MEDIA_KEYS: [&[u8]; 5] = [b"data", b"url", b"image_url", b"image", b"mask"];
const MAX_DEPTH: usize = 64;
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);
/// A longer body is parsed on another thread, so that it does not hold up the streams.
const INLINE_BYTES: usize = 32 << 10;

/// Reads the body as a JSON object, whatever its content type says, and hands that to `translate`.
pub(crate) async fn read<T: Send + 'static>(
    request: Request,
    translate: fn(&mut Fields) -> Result<T>,
) -> Result<T> {
    let bytes = bytes(request).await?;
    let is_short = bytes.len() <= INLINE_BYTES;
    let work = move || {
        let mut fields = parse(&bytes)?;
        let translated = translate(&mut fields)?;
        fields.finish()?;
        Ok(translated)
    };
    if is_short { work() } else { spawn_blocking(work).await? }
}

pub(crate) async fn bytes(request: Request) -> Result<Vec<u8>> {
    let too_slow = |_| {
        let message = format!("the body did not arrive within {} s; send it again", READ_TIMEOUT.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
    };
    timeout(READ_TIMEOUT, collect(request.into_body())).await.map_err(too_slow)?
}

/// Answers without looking at the body.
pub(crate) fn refuse(request: Request, error: &ApiError) -> Response {
    let response = error.response(Dialect::of(&request));
    discard(request.into_body());
    response
}

/// Closing on a client that is still sending would reset the connection, and lose it the answer.
fn discard(mut body: Body) {
    tokio::spawn(timeout(
        DISCARD_TIMEOUT,
        async move { while let Some(Ok(_)) = next_chunk(&mut body).await {} },
    ));
}

async fn next_chunk(body: &mut Body) -> Option<Result<Bytes, axum::Error>> {
    let frame = poll_fn(|context| Pin::new(&mut *body).poll_frame(context)).await?;
    Some(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn collect(mut body: Body) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while body.size_hint().lower().saturating_add(bytes.len() as u64) <= MAX_BYTES as u64 {
        match next_chunk(&mut body).await {
            None => return Ok(bytes),
            Some(Ok(chunk)) => bytes.extend_from_slice(&chunk),
            Some(Err(error)) => {
                return Err(ApiError::bad_request("invalid_json", format!("cannot read the body: {error}")));
            }
        }
    }
    discard(body);
    let message = format!("the body is larger than {} MiB; send less", MAX_BYTES >> 20);
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}

fn parse(bytes: &[u8]) -> Result<Fields> {
    let invalid = |message: String| Err(ApiError::bad_request("invalid_json", message));
    if bytes.len() > MAX_TEXT_BYTES && bytes.len() - media_bytes(bytes) > MAX_TEXT_BYTES {
        let message =
            format!("the body is larger than {} MiB without its media; send less", MAX_TEXT_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
    }
    if is_too_deep(bytes) {
        return invalid(format!("the JSON is nested more than {MAX_DEPTH} deep; flatten it"));
    }
    match serde_json::from_slice(bytes) {
        Ok(Value::Object(map)) => Ok(Fields::root(map)),
        Ok(_) => invalid("the body is not a JSON object; send the request's fields in one".into()),
        Err(error) => invalid(format!("the body is not valid JSON: {error}")),
    }
}

/// The length of the strings that follow the keys under which media come.
fn media_bytes(json: &[u8]) -> usize {
    let (mut total, mut start, mut escaped, mut follows_key) = (0, None, false, false);
    for (at, byte) in json.iter().enumerate() {
        match (byte, start) {
            _ if escaped => escaped = false,
            (b'\\', Some(_)) => escaped = true,
            (b'"', None) => start = Some(at + 1),
            (b'"', Some(from)) => {
                total += if follows_key { at - from } else { 0 };
                (start, follows_key) = (None, MEDIA_KEYS.contains(&&json[from..at]));
            }
            (b',' | b'{' | b'[', None) => follows_key = false,
            _ => {}
        }
    }
    total
}

pub(crate) fn is_too_deep(json: &[u8]) -> bool {
    let (mut depth, mut in_string, mut escaped) = (0_usize, false, false);
    json.iter().any(|byte| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if in_string => escaped = true,
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > MAX_DEPTH
    })
}
