//! Reads a request's multipart form: files, and fields of text.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use multer::Multipart;
use serde_json::{Map, Value};
use tokio::runtime::Handle;

use crate::body;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::json::Tally;

const MAX_FIELDS: usize = 256;
const MAX_TEXT_BYTES: usize = 64 << 10;

/// Each file's contents, with the name of its field.
pub(crate) struct Files(Vec<(&'static str, Arc<[u8]>)>);

impl Files {
    pub fn all(&self, name: &str) -> Vec<Arc<[u8]>> {
        self.0.iter().filter(|(field, _)| *field == name).map(|(_, bytes)| bytes.clone()).collect()
    }

    pub fn one(&self, name: &str) -> Result<Option<Arc<[u8]>>> {
        let mut files = self.all(name);
        if files.len() > 1 {
            return Err(wrong(name, "is there twice; send one in each request"));
        }
        Ok(files.pop())
    }
}

/// `None` if the request does not say that it is a form.
pub(crate) fn boundary(request: &Request) -> Option<String> {
    multer::parse_boundary(request.headers().get(header::CONTENT_TYPE)?.to_str().ok()?).ok()
}

/// Hands `translate` the fields in `file_names` as files, and the others as JSON. An empty text is absent, and
/// those whose name ends in `[]` make a list.
pub(crate) async fn read<T: Send + 'static>(
    request: Request,
    file_names: &'static [&'static str],
    translate: fn(&Files, &mut Fields) -> Result<T>,
) -> Result<T> {
    let boundary = boundary(&request);
    // Always on another thread, where it may block.
    body::read_with(request, 0, move |bytes| {
        let boundary = boundary.ok_or_else(|| invalid("its content type is not multipart/form-data"))?;
        let form = Multipart::new(Body::from(bytes).into_data_stream(), boundary);
        let (files, fields) = Handle::current().block_on(parse(form, file_names))?;
        fields.translate(|fields| translate(&files, fields))
    })
    .await
}

async fn parse(mut form: Multipart<'_>, file_names: &[&'static str]) -> Result<(Files, Fields)> {
    let (mut files, mut map) = (Vec::new(), Map::new());
    for _ in 0..=MAX_FIELDS {
        let Some(field) = form.next_field().await.map_err(invalid)? else {
            return Ok((Files(files), Fields::root(map, Tally::default())));
        };
        let name = String::from_iter(field.name().unwrap_or_default().chars().take(64));
        let bytes = field.bytes().await.map_err(invalid)?;
        if let Some(&known) = file_names.iter().find(|&&known| known == name.trim_end_matches("[]")) {
            files.push((known, Arc::from(&*bytes)));
            continue;
        }
        let text = str::from_utf8(&bytes).ok().filter(|text| text.len() <= MAX_TEXT_BYTES);
        let text = text.ok_or_else(|| {
            wrong(&name, &format!("must be UTF-8 text of up to {} KiB", MAX_TEXT_BYTES >> 10))
        })?;
        match name.strip_suffix("[]") {
            _ if text.is_empty() => {}
            Some(name) => match map.entry(name).or_insert(Value::Array(Vec::new())) {
                Value::Array(items) => items.push(text.into()),
                _ => {
                    return Err(wrong(
                        &format!("{name}[]"),
                        "is also there without the brackets; send it in one way",
                    ));
                }
            },
            None => drop(map.insert(name.clone(), text.into())),
        }
    }
    Err(ApiError::too_large(format!("the form has more than {MAX_FIELDS} fields; send fewer")))
}

fn wrong(name: &str, fault: &str) -> ApiError {
    ApiError::bad_request("invalid_value", format!("`{name}` {fault}")).about(name)
}

fn invalid(cause: impl std::fmt::Display) -> ApiError {
    let message = format!("the body is not a form: {cause}; send it as `curl -F NAME=@FILE` does");
    ApiError::bad_request("invalid_form", message)
}
