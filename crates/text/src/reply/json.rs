//! Reads JSON as models write it, and writes it again as JSON that is valid and has the schema's types.
//!
//! It takes Python's quotes and constants, Gemma's quotes, bare keys, a last comma, and line breaks and unknown
//! escapes in strings. What is valid keeps its spelling, so that no number is rounded.

use std::collections::HashSet;

use serde_json::Value;

use super::reader::{Mismatch, Read, Reader, Reading, require};
use super::types::{Kind, Types};
use crate::dialects::gemma::QUOTE;

const MAX_DEPTH: usize = 100;
const QUOTES: [&str; 3] = ["\"", "'", QUOTE];
/// What cannot be part of a bare key or value.
pub(crate) const PUNCTUATION: [char; 9] = [':', ',', '{', '}', '[', ']', '<', '"', '\n'];

/// A string as JSON writes it, which Lark and Jinja read too.
pub(crate) fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

/// The JSON in `text`, and its value. Templates write constants as Python does, and so do their models.
pub(crate) fn literal(text: &str) -> Option<(&str, Value)> {
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        json => json,
    };
    Some((json, serde_json::from_str(json).ok()?))
}

/// The JSON for a value that was written without quotes, where only the schema tells the string `12` from the number.
pub(crate) fn typed(text: &str, types: &Types) -> Read<String> {
    if !types.allows(Kind::String) {
        return match Reader::rewrite(text, async |reader| value(reader, types, 0).await) {
            // A grammar has seen to its syntax, so it is a set that is too small.
            Err(mismatch) if types.mends_sets => Err(mismatch),
            json => Ok(json.unwrap_or_else(|_| quote(text))),
        };
    }
    Ok(match literal(text) {
        // No format starts with a quote, and a grammar can enforce one only in JSON.
        Some((json, Value::String(_))) if types.has_format() => json.into(),
        Some((json, value)) if !value.is_string() && types.fits(&value) => json.into(),
        _ => quote(text),
    })
}

/// The object that `text` holds, as valid JSON.
pub(crate) fn parse_object(text: &str, types: &Types) -> Read<String> {
    let json = Reader::rewrite(text.trim_start(), async |reader| value(reader, types, 0).await)?;
    require(json.starts_with('{')).map(|()| json)
}

pub(crate) fn value<'a>(reader: &'a mut Reader, types: &'a Types, depth: usize) -> Reading<'a> {
    Box::pin(async move {
        require(depth < MAX_DEPTH)?;
        let blank = blank(reader).await;
        reader.out.write(if depth == 0 { "" } else { &blank });
        let is_string = reader.sees_any(&QUOTES).await;
        let kind = match reader.peek().await {
            Some('{') => Kind::Object,
            Some('[') => return array(reader, types, depth).await,
            _ if is_string => Kind::String,
            _ => return word(reader, types).await,
        };
        let held = (!types.allows(kind)).then(|| reader.out.hold());
        if is_string {
            string(reader).await?;
        } else {
            members(reader, types, depth, |_, _| ()).await?;
            reader.out.write("}");
        }
        if let Some(start) = held {
            let json = reader.out.take_held(start);
            reader.out.write(&converted(json, types));
        }
        Ok(())
    })
}

/// A string or an object where the schema allows none: the value in the string, or the object's text.
fn converted(json: String, types: &Types) -> String {
    let other = match serde_json::from_str::<String>(&json) {
        Ok(text) if text.starts_with(['"', '\'']) => None,
        Ok(text) => typed(&text, types).ok(),
        Err(_) => Some(quote(&json)),
    };
    let is_allowed = |other: &String| literal(other).is_some_and(|(_, value)| types.allows(Kind::of(&value)));
    other.filter(is_allowed).unwrap_or(json)
}

/// A number, a constant, or a string that lacks its quotes.
async fn word(reader: &mut Reader, types: &Types<'_>) -> Read {
    let text = reader.span(|next| !PUNCTUATION.contains(&next)).await;
    let word = text.trim_end();
    reader.at -= text.len() - word.len();
    let is_text = types.allows(Kind::String) && !types.allows(Kind::Object) && !word.is_empty();
    let json = match literal(word) {
        Some((json, value)) if !is_text || value.is_null() || types.allows(Kind::of(&value)) => json.into(),
        _ if is_text => quote(word),
        _ => return Err(Mismatch),
    };
    reader.out.write(&json);
    Ok(())
}

async fn string(reader: &mut Reader) -> Read {
    reader.out.write("\"");
    // Nothing is escaped between Gemma's quotes.
    let marks: &[&str] = match () {
        () if reader.take(QUOTE).await => &[QUOTE],
        () if reader.take("\"").await => &["\"", "\\"],
        () if reader.take("'").await => &["'", "\\"],
        () => return Err(Mismatch),
    };
    loop {
        while let Some(text) = reader.text_before(marks).await {
            reader.out.write_escaped(&text);
        }
        if !reader.take(marks[0]).await {
            escape(reader).await?;
        } else if marks[0] == "'" && reader.peek().await.is_some_and(char::is_alphanumeric) {
            // LFM's templates escape no apostrophe, and no word can follow a string.
            reader.out.write("'");
        } else {
            reader.out.write("\"");
            return Ok(());
        }
    }
}

async fn escape(reader: &mut Reader) -> Read {
    let start = reader.at;
    require(reader.take("\\").await)?;
    // A character outside the basic plane takes two escapes.
    let mut escape = String::from('\\');
    while escape.len() < 12
        && let Some(next) = reader.next().await
    {
        escape.push(next);
        if serde_json::from_str::<String>(&format!("\"{escape}\"")).is_ok() {
            reader.out.write(&escape);
            return Ok(());
        }
        if !escape.starts_with("\\u") {
            break;
        }
    }
    // The backslash stands for itself, as in a regular expression or a Windows path.
    reader.at = start + 1;
    let meant = if reader.take("'").await { "'" } else { r"\\" };
    reader.out.write(meant);
    Ok(())
}

/// A string, which is not written.
pub(super) async fn text(reader: &mut Reader) -> Read<String> {
    reader.blank().await;
    let start = reader.out.hold();
    string(reader).await?;
    serde_json::from_str(&reader.out.take_held(start)).map_err(|_| Mismatch)
}

/// A member's name, with its colon.
pub(super) async fn key(reader: &mut Reader) -> Read<String> {
    reader.blank().await;
    let key = match reader.sees_any(&QUOTES).await {
        true => text(reader).await?,
        false => {
            let key = reader.span(|next| !PUNCTUATION.contains(&next)).await;
            Some(key.trim().to_owned()).filter(|key| !key.is_empty()).ok_or(Mismatch)?
        }
    };
    require(reader.word(":").await).map(|()| key)
}

/// Passes a value without writing it.
pub(super) async fn skip(reader: &mut Reader) -> Read {
    let start = reader.out.hold();
    value(reader, &Types::any(), 0).await?;
    reader.out.take_held(start);
    Ok(())
}

/// What comes before the next member or item, or `None` once `close` has been passed.
async fn separator(reader: &mut Reader, close: &str, is_first: bool) -> Read<Option<String>> {
    let before = blank(reader).await;
    let has_comma = !is_first && reader.take(",").await;
    let after = blank(reader).await;
    if reader.take(close).await {
        reader.out.write(&(before + &after));
        return Ok(None);
    }
    require(is_first || has_comma)?;
    Ok(Some([before.as_str(), if has_comma { "," } else { "" }, &after].concat()))
}

/// JSON has fewer kinds of white space than Unicode.
async fn blank(reader: &mut Reader) -> String {
    reader.span(|next| " \t\r\n".contains(next)).await
}

/// An object, written but for its last brace. `on_key` is told of each key before its value is read.
pub(super) async fn members(
    reader: &mut Reader,
    types: &Types<'_>,
    depth: usize,
    mut on_key: impl FnMut(&mut Reader, &str) + Send,
) -> Read {
    require(reader.word("{").await)?;
    reader.out.write("{");
    let mut is_first = true;
    while let Some(separator) = separator(reader, "}", std::mem::take(&mut is_first)).await? {
        let key = key(reader).await?;
        reader.out.write(&format!("{separator}{}:", quote(&key)));
        on_key(reader, &key);
        value(reader, &types.property(&key), depth + 1).await?;
    }
    Ok(())
}

async fn array(reader: &mut Reader, types: &Types<'_>, depth: usize) -> Read {
    reader.take("[").await;
    reader.out.write("[");
    let least = types.set_size().filter(|_| types.mends_sets);
    let (mut count, mut seen) = (0, HashSet::new());
    while let Some(separator) = separator(reader, "]", count == 0).await? {
        let held = least.map(|_| reader.out.hold());
        reader.out.write(&separator);
        value(reader, &types.item(count), depth + 1).await?;
        count += 1;
        if let Some(start) = held {
            let item = reader.out.take_held(start);
            let (_, value) = literal(&item[separator.len()..]).ok_or(Mismatch)?;
            reader.out.write(if seen.insert(comparable(value)) { &item } else { "" });
        }
    }
    require(least.is_none_or(|least| seen.len() >= least))?;
    reader.out.write("]");
    Ok(())
}

/// JSON Schema holds `1` and `1.0` to be one value.
fn comparable(value: Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => match number.as_f64() {
            Some(x) if x == x as i64 as f64 => (x as i64).into(),
            _ => number.into(),
        },
        Value::Array(items) => items.into_iter().map(comparable).collect(),
        Value::Object(members) => members.into_iter().map(|(key, value)| (key, comparable(value))).collect(),
        other => other,
    }
}
