//! A message's content as a list of parts: text, and the places of pictures and recordings.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Context;

/// It moves the text, which `json!` would copy: a turn may be joined from thousands of results, one by one.
fn text_part(text: String) -> Value {
    Value::from_iter([("type", "text".to_owned()), ("text", text)])
}

pub(crate) fn is_media(part: &Value) -> bool {
    part["type"] == "image" || part["type"] == "audio"
}

pub(crate) fn to_list(content: Value) -> Vec<Value> {
    match content {
        Value::Array(parts) => parts,
        Value::Null => Vec::new(),
        Value::String(text) => vec![text_part(text)],
        other => vec![text_part(other.to_string())],
    }
}

/// Joins neighbouring texts with `gap`. Without media the result is a string, which every template takes.
pub(crate) fn merge(parts: impl IntoIterator<Item = Value>, gap: &str) -> Value {
    let mut merged = Vec::<Value>::new();
    for mut part in parts {
        let text = match part.get_mut("text").map(Value::take) {
            Some(Value::String(text)) => Some(text),
            _ => None,
        };
        match (merged.last_mut().and_then(|last| last.get_mut("text")), text) {
            _ if is_media(&part) => merged.push(json!({ "type": part["type"] })),
            (Some(Value::String(before)), Some(text)) => before.extend([gap, &text]),
            (_, text) => merged.push(text_part(text.unwrap_or_default())),
        }
    }
    if merged.iter().any(is_media) {
        return merged.into();
    }
    merged.pop().map_or("".into(), |mut part| part["text"].take())
}

pub(crate) fn join(contents: impl IntoIterator<Item = Value>, gap: &str) -> Value {
    merge(contents.into_iter().flat_map(to_list), gap)
}

/// The content of each message.
pub(super) fn contents(context: &mut Context) -> impl Iterator<Item = &mut Value> {
    let messages = context.get_mut("messages").and_then(Value::as_array_mut).into_iter().flatten();
    messages.filter_map(|message| message.get_mut("content"))
}

/// A context in which each list of parts is a string, with a marker for each picture or recording.
pub(super) fn with_markers(mut context: Context, markers: &BTreeMap<&str, &str>) -> Context {
    for content in contents(&mut context).filter(|content| content.is_array()) {
        let parts = to_list(join([content.take()], "\n"));
        let marker = |part: &Value| markers.get(part["type"].as_str()?).copied();
        *content =
            String::from_iter(parts.iter().filter_map(|part| marker(part).or(part["text"].as_str()))).into();
    }
    context
}
