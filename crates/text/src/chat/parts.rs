//! A message's content as a list of parts: text, and the places of pictures and recordings.

use serde_json::{Value, json};

fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

pub(crate) fn is_media(part: &Value) -> bool {
    part["type"] == "image" || part["type"] == "audio"
}

pub(crate) fn to_list(content: Value) -> Vec<Value> {
    match content {
        Value::Array(parts) => parts,
        Value::Null => Vec::new(),
        Value::String(text) => vec![text_part(&text)],
        other => vec![text_part(&other.to_string())],
    }
}

/// Joins neighbouring texts with `gap`. Without media the result is a string, which every template takes.
pub(crate) fn merge(parts: impl IntoIterator<Item = Value>, gap: &str) -> Value {
    let mut merged = Vec::<Value>::new();
    for part in parts {
        match (merged.last_mut().and_then(|last| last.get_mut("text")), part["text"].as_str()) {
            _ if is_media(&part) => merged.push(json!({ "type": part["type"] })),
            (Some(Value::String(before)), Some(text)) => before.extend([gap, text]),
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
