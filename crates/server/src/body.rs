//! Receives a request's body, within limits of size, time and memory.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use http_body::Body as _;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;
use crate::json::{Tally, quote_large_integers};

/// Room for a conversation with several of a phone's photos.
pub(crate) const MAX_BYTES: usize = 64 << 20;
/// A longer body is received only once there is room for all of it.
const FREE_BYTES: usize = 1 << 20;
/// A permit for each byte of the long bodies that are being received or parsed.
static ROOM: Semaphore = Semaphore::const_new(4 * MAX_BYTES);
/// Parsing takes many times as much memory again.
static PARSING: Semaphore = Semaphore::const_new(2);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);
/// A longer body is parsed on another thread, so that it does not hold up the streams.
const INLINE_BYTES: usize = 32 << 10;

/// Reads the body as a JSON object, whatever its content type says, and hands that to `translate`.
pub(crate) async fn read<T: Send + 'static>(
    request: Request,
    translate: impl FnOnce(&mut Fields) -> Result<T> + Send + 'static,
) -> Result<T> {
    read_with(request, INLINE_BYTES, move |bytes| parse(bytes)?.translate(translate)).await
}

/// Hands the body to `parse`, which runs on another thread unless it is shorter than `inline_bytes`.
pub(crate) async fn read_with<T: Send + 'static>(
    request: Request,
    inline_bytes: usize,
    parse: impl FnOnce(Vec<u8>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let too_slow = |_| {
        let message = format!("the body did not arrive within {} s; send it again", READ_TIMEOUT.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
    };
    let (bytes, room) = timeout(READ_TIMEOUT, collect(request.into_body())).await.map_err(too_slow)??;
    if bytes.len() < inline_bytes {
        return parse(bytes);
    }
    let turn = PARSING.acquire().await;
    // The permits go along, as this work goes on when its client leaves.
    spawn_blocking(move || {
        let _permits = (room, turn);
        parse(bytes)
    })
    .await?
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

async fn collect(mut body: Body) -> Result<(Vec<u8>, Option<SemaphorePermit<'static>>)> {
    let (mut bytes, mut room) = (Vec::new(), None);
    while body.size_hint().lower().saturating_add(bytes.len() as u64) <= MAX_BYTES as u64 {
        if bytes.len() > FREE_BYTES && room.is_none() {
            let rest = body.size_hint().exact().map(|rest| rest as usize);
            room = ROOM.acquire_many(rest.map_or(MAX_BYTES, |rest| bytes.len() + rest) as u32).await.ok();
            bytes.reserve_exact(rest.unwrap_or(0));
        }
        match next_chunk(&mut body).await {
            None => return Ok((bytes, room)),
            Some(Ok(chunk)) => bytes.extend_from_slice(&chunk),
            Some(Err(error)) => {
                return Err(ApiError::bad_request("invalid_json", format!("cannot read the body: {error}")));
            }
        }
    }
    discard(body);
    Err(ApiError::too_large(format!("the body is larger than {} MiB; send less", MAX_BYTES >> 20)))
}

fn parse(bytes: Vec<u8>) -> Result<Fields> {
    let invalid = |message: String| Err(ApiError::bad_request("invalid_json", message));
    let tally = Tally::default().add("the JSON", &bytes)?;
    let bytes = quote_large_integers(&bytes).unwrap_or(bytes);
    match serde_json::from_slice(&bytes) {
        Ok(Value::Object(map)) => Ok(Fields::root(map, tally)),
        Ok(_) => invalid("the body is not a JSON object; send the request's fields in one".into()),
        Err(error) => invalid(format!("the body is not valid JSON: {error}")),
    }
}
