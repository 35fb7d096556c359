//! Reads a request's multipart form: one file, and fields of text.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use multer::Multipart;
use serde_json::{Map, Value};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;

use crate::body;
use crate::error::{ApiError, Result};
use crate::fields::Fields;

const FILE: &str = "file";
const MAX_FIELDS: usize = 256;
const MAX_TEXT_BYTES: usize = 64 << 10;

/// Hands `translate` the file's contents, and the other fields as JSON. An empty one is absent, and those whose
/// name ends in `[]` make a list.
pub(crate) async fn read<T: Send + 'static>(
    request: Request,
    translate: fn(Arc<[u8]>, &mut Fields) -> Result<T>,
) -> Result<T> {
    let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    let boundary = multer::parse_boundary(kind.unwrap_or_default());
    let bytes = body::bytes(request).await?;
    let boundary = boundary.map_err(|_| invalid("its content type is not multipart/form-data"))?;
    // On another thread, so that a long one does not hold up the streams.
    spawn_blocking(move || {
        let form = Multipart::new(Body::from(bytes).into_data_stream(), boundary);
        let (file, mut fields) = Handle::current().block_on(parse(form))?;
        let translated = translate(file.ok_or_else(|| fields.missing(FILE))?, &mut fields)?;
        fields.finish()?;
        Ok(translated)
    })
    .await?
}

async fn parse(mut form: Multipart<'_>) -> Result<(Option<Arc<[u8]>>, Fields)> {
    let (mut file, mut map) = (None, Map::new());
    for _ in 0..=MAX_FIELDS {
        let Some(field) = form.next_field().await.map_err(invalid)? else {
            return Ok((file, Fields::root(map)));
        };
        let name = String::from_iter(field.name().unwrap_or_default().chars().take(64));
        let bytes = field.bytes().await.map_err(invalid)?;
        let wrong =
            |fault: &str| ApiError::bad_request("invalid_value", format!("`{name}` {fault}")).about(&name);
        if name == FILE {
            if file.replace(Arc::from(&*bytes)).is_some() {
                return Err(wrong("is there twice; send one in each request"));
            }
            continue;
        }
        let text = str::from_utf8(&bytes).ok().filter(|text| text.len() <= MAX_TEXT_BYTES);
        let text =
            text.ok_or_else(|| wrong(&format!("must be UTF-8 text of up to {} KiB", MAX_TEXT_BYTES >> 10)))?;
        match name.strip_suffix("[]") {
            _ if text.is_empty() => {}
            Some(name) => match map.entry(name).or_insert(Value::Array(Vec::new())) {
                Value::Array(items) => items.push(text.into()),
                _ => return Err(wrong("is also there without the brackets; send it in one way")),
            },
            None => drop(map.insert(name.clone(), text.into())),
        }
    }
    let message = format!("the form has more than {MAX_FIELDS} fields; send fewer");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}

fn invalid(cause: impl std::fmt::Display) -> ApiError {
    let message = format!("the body is not a form: {cause}; send it as `curl -F file=@talk.mp3` does");
    ApiError::bad_request("invalid_form", message)
}
