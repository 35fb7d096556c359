//! A message's content, from any API's parts to text and the places of pictures and recordings.

use pewter_engine::Attachment;
use serde_json::{Value, json};

use super::media;
use crate::error::Result;
use crate::fields::{Fields, warn_once};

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
        _ => match media::attachment(&kind, &mut part).transpose() {
            Some(attachment) => {
                let attach = |attachment: Attachment| {
                    let place = attachment.part();
                    attachments.push(attachment);
                    vec![place]
                };
                (if kind.contains("image") { "A picture" } else { "A recording" }, attachment.map(attach))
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
        "base64" => media::text_file(&mut source, "data")?.into(),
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
    if let Some(name) = ["file_id", "file_url"].into_iter().find(|name| !file.peek(name).is_null()) {
        return Err(file.refuse_for(name, "file_data"));
    }
    let text = media::text_file(&mut file, "file_data")?;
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
