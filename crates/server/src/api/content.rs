//! A message's content, from any API's parts to text, pictures and recordings.
//!
//! Media come only inside a request. No URL is fetched and no path is opened.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use pewter_engine::{Attachment, MediaKind};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, warn_once};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const NO_FETCHING: &str = "this server fetches no URL and opens no file";
/// Fields of a block or an item that hold ids, files or ciphertext, none of which a model can read.
const UNREADABLE: [&str; 10] = [
    "cache_control",
    "data",
    "encrypted_content",
    "encrypted_index",
    "fingerprint",
    "id",
    "image_url",
    "result",
    "signature",
    "status",
];

/// Who put a part there. A person can be told to send something else, but a refusal would end an agent's run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sender {
    Person,
    Tool,
}

/// Content that is a string or a list of parts of text.
pub(super) fn text(fields: &mut Fields, name: &str) -> Result<Option<String>> {
    match fields.peek(name) {
        Value::Null | Value::String(_) => fields.take(name),
        Value::Array(_) => Ok(Some(texts(fields, name)?.join("\n"))),
        _ => Err(fields.invalid(name, "must be a string or a list of parts")),
    }
}

pub(super) fn texts(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let text = |part: Result<Fields>| {
        let mut part = part?;
        let kind: String = part.need("type")?;
        text_of(&kind, &mut part)?.ok_or_else(|| part.unsupported("type", &kind, "text"))
    };
    fields.objects(name)?.map(text).collect()
}

/// `None` if a part of this type is not text.
fn text_of(kind: &str, part: &mut Fields) -> Result<Option<String>> {
    Ok(Some(match kind {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => part.need("text")?,
        "refusal" => part.need("refusal")?,
        "tool_reference" => format!("[The tool {} can be called now.]", part.need::<String>("tool_name")?),
        "search_result" => {
            let heading = [part.take::<String>("title")?, part.take("source")?];
            Vec::from_iter(heading.into_iter().chain([text(part, "content")?]).flatten()).join("\n")
        }
        _ => return Ok(None),
    }))
}

pub(super) fn text_part(text: String) -> Value {
    json!({ "type": "text", "text": text })
}

/// Content that may hold pictures and recordings, which are added to `attachments`.
pub(super) fn read(
    fields: &mut Fields,
    name: &str,
    sender: Sender,
    attachments: &mut Vec<Attachment>,
) -> Result<Option<Value>> {
    match fields.peek(name) {
        Value::Array(_) => {}
        Value::Object(_) if sender == Sender::Tool => {
            return Ok(fields.value(name).map(|it| it.to_string().into()));
        }
        _ => return Ok(text(fields, name)?.map(Value::from)),
    }
    let parts =
        fields.objects(name)?.map(|it| parts(it?, sender, attachments)).collect::<Result<Vec<_>>>()?;
    Ok(Some(parts.into_iter().flatten().collect()))
}

/// What templates take for one part. Only a document makes several.
pub(super) fn parts(
    mut part: Fields,
    sender: Sender,
    attachments: &mut Vec<Attachment>,
) -> Result<Vec<Value>> {
    let kind: String = part.need("type")?;
    if let Some(text) = text_of(&kind, &mut part)? {
        return Ok(vec![text_part(text)]);
    }
    let (what, read) = match &*kind {
        "document" => ("A PDF or other document", document(&mut part, sender, attachments)),
        "file" | "input_file" => ("A PDF or other file", file(part).map(|text| vec![text_part(text)])),
        _ => match attachment(&kind, &mut part).transpose() {
            Some(attachment) => {
                let place = attachment.as_ref().map(|it| vec![it.part()]).map_err(ApiError::clone);
                attachments.extend(attachment);
                (if kind.contains("image") { "A picture" } else { "A recording" }, place)
            }
            None if sender == Sender::Tool => return Ok(vec![text_part(in_words(&kind, part))]),
            None => return Err(part.unsupported("type", &kind, "text, a picture or a recording")),
        },
    };
    match (read, sender) {
        (Err(_), Sender::Tool) => {
            Ok(vec![text_part(format!("[{what} was here, which could not be shown.]"))])
        }
        (read, _) => read,
    }
}

/// Anthropic's.
fn document(part: &mut Fields, sender: Sender, attachments: &mut Vec<Attachment>) -> Result<Vec<Value>> {
    let mut source = part.need_object("source")?;
    let body = match source.need::<String>("type")?.as_str() {
        "text" => source.need::<String>("data")?.into(),
        "base64" => text_file(&mut source, "data")?.into(),
        "content" => read(&mut source, "content", sender, attachments)?.unwrap_or("".into()),
        other => return Err(source.unsupported("type", other, "text, which holds the document itself")),
    };
    let heading = [part.peek("title"), part.peek("context")].into_iter().filter_map(Value::as_str);
    let mut parts = Vec::from_iter(heading.map(|text| text_part(text.into())));
    match body {
        Value::String(text) => parts.push(text_part(text)),
        Value::Array(more) => parts.extend(more),
        _ => {}
    }
    Ok(parts)
}

/// OpenAI's.
fn file(mut part: Fields) -> Result<String> {
    let mut file = part.object("file")?.unwrap_or(part);
    if let Some(name) = ["file_id", "file_url"].into_iter().find(|name| file.has(name)) {
        return Err(file.refuse_for(name, "file_data"));
    }
    let text = text_file(&mut file, "file_data")?;
    Ok(file.take::<String>("filename")?.map(|name| name + "\n").unwrap_or_default() + &text)
}

/// A block or an item that only its API's own models take, such as the record of a web search, with all of its text.
pub(super) fn in_words(kind: &str, item: Fields) -> String {
    fn prune(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(prune),
            Value::Object(fields) => fields.retain(|name, value| {
                prune(value);
                !value.is_null() && !is_unreadable(name, value)
            }),
            _ => {}
        }
    }
    fn is_unreadable(name: &str, value: &Value) -> bool {
        // `data` and `result` hold prose in some types, and base64 in others.
        UNREADABLE.contains(&name) && !value.as_str().is_some_and(|text| text.contains(' '))
    }
    warn_once("a conversation has a part of the type", kind, "which the model is shown as JSON");
    let mut rest = item.into_value();
    prune(&mut rest);
    format!("[A part of the type {kind} could not be shown as it was. It holds {rest}]")
}

/// What a part of this type holds, in whichever API's shape, or `None` if that is not media.
fn attachment(kind: &str, part: &mut Fields) -> Result<Option<Attachment>> {
    let attachment = match kind {
        "image_url" | "input_image" => picture(part),
        "input_audio" if part.peek("audio_url").is_string() => data_url(MediaKind::Sound, part, "audio_url"),
        "input_audio" => bare(MediaKind::Sound, &mut part.need_object("input_audio")?),
        "image" => {
            let mut source = part.need_object("source")?;
            match source.need::<String>("type")?.as_str() {
                "base64" => bare(MediaKind::Picture, &mut source),
                other => Err(source.unsupported("type", other, &format!("base64, as {NO_FETCHING}"))),
            }
        }
        _ => return Ok(None),
    };
    attachment.map(Some)
}

/// From an object that has an `image_url`.
pub(super) fn picture(part: &mut Fields) -> Result<Attachment> {
    if part.peek("image_url").is_object() {
        return data_url(MediaKind::Picture, &mut part.need_object("image_url")?, "url");
    }
    if part.has("file_id") {
        let fault = "is not supported, as nothing is stored under one; send a data URL in `image_url`";
        return Err(part.invalid("file_id", fault));
    }
    data_url(MediaKind::Picture, part, "image_url")
}

/// The stated type of a file is never read, since its bytes tell better.
fn after_data_header(url: &str) -> Option<&str> {
    let (header, data) = url.split_once(',')?;
    let header = header.to_ascii_lowercase();
    (header.starts_with("data:") && header.ends_with(";base64")).then_some(data)
}

pub(super) fn data_url(kind: MediaKind, fields: &mut Fields, name: &str) -> Result<Attachment> {
    let url: String = fields.need(name)?;
    let data = after_data_header(&url).ok_or_else(|| {
        let remedy = "send the file itself, as in data:image/png;base64,...";
        fields.invalid(name, format!("is not a data URL in base64, and {NO_FETCHING}; {remedy}"))
    })?;
    attach(kind, data, fields, name)
}

fn bare(kind: MediaKind, fields: &mut Fields) -> Result<Attachment> {
    let data: String = fields.need("data")?;
    attach(kind, after_data_header(&data).unwrap_or(&data), fields, "data")
}

/// A file in base64, if it is text.
fn text_file(fields: &mut Fields, name: &str) -> Result<String> {
    let data: String = fields.need(name)?;
    let text = String::from_utf8(decode(after_data_header(&data).unwrap_or(&data), fields, name)?);
    let fault = "is a PDF or another file that is not UTF-8 text; send its text, or its pages as pictures";
    let text = text.ok().filter(|text| !text.starts_with("%PDF-") && !text.contains('\0'));
    text.ok_or_else(|| fields.invalid(name, fault))
}

fn attach(kind: MediaKind, data: &str, fields: &Fields, name: &str) -> Result<Attachment> {
    let bytes = decode(data, fields, name)?.into();
    Ok(Attachment { kind, name: format!("`{}`", fields.path_of(name)), bytes })
}

fn decode(data: &str, fields: &Fields, name: &str) -> Result<Vec<u8>> {
    // The `base64` command wraps its lines.
    let bytes =
        BASE64.decode(data).or_else(|_| BASE64.decode(String::from_iter(data.split_ascii_whitespace())));
    let fault = match bytes {
        Ok(bytes) if !bytes.is_empty() => return Ok(bytes),
        Ok(_) => "is empty; give the file's bytes in base64".into(),
        Err(_) => format!("is not base64, and {NO_FETCHING}; encode the file's bytes"),
    };
    Err(fields.invalid(name, fault))
}
