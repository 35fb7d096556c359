//! Receives a request's body and parses it, as JSON or as a multipart form, within limits of size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::Response;
use http_body_util::BodyExt;
use multer::Multipart;
use serde_json::{Map, Value};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::error::{ApiError, Dialect, Result};
use crate::fields::Fields;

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
    read_with(request, INLINE_BYTES, move |bytes| parse_json(bytes)?.translate(translate)).await
}

/// Hands the body to `parse`, which runs on another thread unless it is shorter than `inline_bytes`.
async fn read_with<T: Send + 'static>(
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
    tokio::spawn(timeout(DISCARD_TIMEOUT, async move { while let Some(Ok(_)) = body.frame().await {} }));
}

async fn collect(mut body: Body) -> Result<(Vec<u8>, Option<SemaphorePermit<'static>>)> {
    let (mut bytes, mut room) = (Vec::new(), None);
    while body.size_hint().lower().saturating_add(bytes.len() as u64) <= MAX_BYTES as u64 {
        if bytes.len() > FREE_BYTES && room.is_none() {
            let rest = body.size_hint().exact().map(|rest| rest as usize);
            room = ROOM.acquire_many(rest.map_or(MAX_BYTES, |rest| bytes.len() + rest) as u32).await.ok();
            bytes.reserve_exact(rest.unwrap_or(0));
        }
        match body.frame().await {
            None => return Ok((bytes, room)),
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(error)) => {
                return Err(ApiError::bad_request("invalid_json", format!("cannot read the body: {error}")));
            }
        }
    }
    discard(body);
    Err(ApiError::too_large(format!("the body is larger than {} MiB; send less", MAX_BYTES >> 20)))
}

fn parse_json(bytes: Vec<u8>) -> Result<Fields> {
    let invalid = |message: String| Err(ApiError::bad_request("invalid_json", message));
    let tally = Tally::default().add("the JSON", &bytes)?;
    let bytes = quote_large_integers(&bytes).unwrap_or(bytes);
    match serde_json::from_slice(&bytes) {
        Ok(Value::Object(map)) => Ok(Fields::root(map, tally)),
        Ok(_) => invalid("the body is not a JSON object; send the request's fields in one".into()),
        Err(error) => invalid(format!("the body is not valid JSON: {error}")),
    }
}

/// The most JSON, not counting its media.
const MAX_TEXT_BYTES: usize = 16 << 20;
const MEDIA_KEYS: [&[u8]; 7] = [b"data", b"url", b"image_url", b"audio_url", b"file_data", b"image", b"mask"];
const MAX_DEPTH: usize = 64;
/// Room for the token ids of any context, or of a large batch to embed.
const MAX_VALUES: usize = 2_000_000;
/// Objects, lists and fields, each of which costs an allocation.
const MAX_PARTS: usize = 500_000;

/// What a request's JSON has held so far: its body, and then any JSON within its strings. It is counted before it is
/// parsed, since values take many times as much memory as their text.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    values: usize,
    parts: usize,
}

impl Tally {
    /// `what` names `json` in errors.
    pub fn add(mut self, what: &str, json: &[u8]) -> Result<Self> {
        let (mut depth, mut media_bytes, mut follows_media_key) = (0_usize, 0, false);
        let mut rest = json;
        while let Some(&byte) = rest.split_off_first() {
            match byte {
                b'"' => {
                    let text = take_string(&mut rest);
                    media_bytes += if follows_media_key { text.len() } else { 0 };
                    follows_media_key = MEDIA_KEYS.contains(&text);
                }
                b'[' | b'{' => {
                    (depth, follows_media_key) = (depth + 1, false);
                    (self.values, self.parts) = (self.values + 1, self.parts + 1);
                    if depth > MAX_DEPTH {
                        let message = format!("{what} is nested more than {MAX_DEPTH} deep; flatten it");
                        return Err(ApiError::bad_request("invalid_json", message));
                    }
                }
                b']' | b'}' => depth = depth.saturating_sub(1),
                b',' => (self.values, follows_media_key) = (self.values + 1, false),
                b':' => self.parts += 1,
                _ => {}
            }
        }
        let fault = if json.len() - media_bytes > MAX_TEXT_BYTES {
            format!("is larger than {} MiB without its media", MAX_TEXT_BYTES >> 20)
        } else if self.values > MAX_VALUES {
            format!("has more than {MAX_VALUES} JSON values")
        } else if self.parts > MAX_PARTS {
            format!("has more than {MAX_PARTS} objects, lists and fields")
        } else {
            return Ok(self);
        };
        Err(ApiError::too_large(format!("the body {fault}; send less")))
    }
}

/// Puts quotes around each integer of over 64 bits in `messages`, or gives `None` if there is none. Anthropic's calls
/// have their arguments as JSON, and parsing would round an id that the model has to write again.
fn quote_large_integers(json: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, mut depth, mut field) = (json, 0_usize, &b""[..]);
    let (mut quoted, mut done) = (Vec::new(), 0);
    while let Some(&byte) = rest.split_off_first() {
        match byte {
            b'"' if depth == 1 => field = take_string(&mut rest),
            b'"' => _ = take_string(&mut rest),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'-' | b'0'..=b'9' if field == b"messages" => {
                let start = json.len() - rest.len() - 1;
                let more = rest.iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                let number = std::str::from_utf8(&json[start..=start + more]).ok()?;
                rest = &rest[more..];
                let is_integer = more > 0 && number[1..].bytes().all(|byte| byte.is_ascii_digit());
                if is_integer && number.parse::<i64>().is_err() && number.parse::<u64>().is_err() {
                    quoted.extend([&json[done..start], b"\"", number.as_bytes(), b"\""].concat());
                    done = start + number.len();
                }
            }
            _ => {}
        }
    }
    (done > 0).then(|| [&quoted, &json[done..]].concat())
}

/// Takes what follows an opening quote, and returns it without the closing one.
fn take_string<'a>(rest: &mut &'a [u8]) -> &'a [u8] {
    let mut escaped = false;
    let is_end = |&byte: &u8| {
        let is_end = !escaped && byte == b'"';
        escaped = !escaped && byte == b'\\';
        is_end
    };
    let (text, after) = rest.split_at(rest.iter().position(is_end).unwrap_or(rest.len()));
    *rest = after.get(1..).unwrap_or_default();
    text
}

const MAX_FIELDS: usize = 256;
const MAX_FIELD_BYTES: usize = 64 << 10;

/// Each file's contents, with the name of its field.
pub(crate) struct Files(Vec<(&'static str, Arc<[u8]>)>);

impl Files {
    pub fn all(&self, name: &str) -> Vec<Arc<[u8]>> {
        self.0.iter().filter(|(field, _)| *field == name).map(|(_, bytes)| bytes.clone()).collect()
    }

    pub fn one(&self, name: &str) -> Result<Option<Arc<[u8]>>> {
        let mut files = self.all(name);
        if files.len() > 1 {
            return Err(ApiError::invalid(
                name,
                format!("`{name}` is there twice; send one in each request"),
            ));
        }
        Ok(files.pop())
    }
}

/// `None` if the request does not say that it is a form.
pub(crate) fn form_boundary(request: &Request) -> Option<String> {
    multer::parse_boundary(request.headers().get(header::CONTENT_TYPE)?.to_str().ok()?).ok()
}

/// Hands `translate` the fields in `file_names` as files, and the others as JSON. An empty text is absent, and
/// those whose name ends in `[]` make a list.
pub(crate) async fn read_form<T: Send + 'static>(
    request: Request,
    file_names: &'static [&'static str],
    translate: fn(&Files, &mut Fields) -> Result<T>,
) -> Result<T> {
    let boundary = form_boundary(&request);
    // Always on another thread, where it may block.
    read_with(request, 0, move |bytes| {
        let boundary = boundary.ok_or_else(|| not_a_form("its content type is not multipart/form-data"))?;
        let form = Multipart::new(Body::from(bytes).into_data_stream(), boundary);
        let (files, fields) = Handle::current().block_on(parse_form(form, file_names))?;
        fields.translate(|fields| translate(&files, fields))
    })
    .await
}

async fn parse_form(mut form: Multipart<'_>, file_names: &[&'static str]) -> Result<(Files, Fields)> {
    let (mut files, mut map) = (Vec::new(), Map::new());
    for _ in 0..=MAX_FIELDS {
        let Some(field) = form.next_field().await.map_err(not_a_form)? else {
            return Ok((Files(files), Fields::root(map, Tally::default())));
        };
        let name = String::from_iter(field.name().unwrap_or_default().chars().take(64));
        let bytes = field.bytes().await.map_err(not_a_form)?;
        if let Some(&known) = file_names.iter().find(|&&known| known == name.trim_end_matches("[]")) {
            files.push((known, Arc::from(&*bytes)));
            continue;
        }
        let text = str::from_utf8(&bytes).ok().filter(|text| text.len() <= MAX_FIELD_BYTES);
        let fault = || format!("`{name}` must be UTF-8 text of up to {} KiB", MAX_FIELD_BYTES >> 10);
        let text = text.ok_or_else(|| ApiError::invalid(&name, fault()))?;
        match name.strip_suffix("[]") {
            _ if text.is_empty() => {}
            Some(bare) => {
                let fault = || format!("`{name}` is also there without the brackets; send it in one way");
                let items = map.entry(bare).or_insert(Value::Array(Vec::new())).as_array_mut();
                items.ok_or_else(|| ApiError::invalid(&name, fault()))?.push(text.into());
            }
            None => drop(map.insert(name.clone(), text.into())),
        }
    }
    Err(ApiError::too_large(format!("the form has more than {MAX_FIELDS} fields; send fewer")))
}

fn not_a_form(cause: impl std::fmt::Display) -> ApiError {
    let message = format!("the body is not a form: {cause}; send it as `curl -F NAME=@FILE` does");
    ApiError::bad_request("invalid_form", message)
}
