//! Reads one call from the start of a text that may not have all arrived.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

use super::{CLOSE, OPEN, Tool, ToolCall};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Miss {
    /// More text may make it a call.
    Unfinished,
    /// It is none, whatever follows.
    Wrong,
}

pub(super) type Read<T> = Result<T, Miss>;

/// A call between tags, and the text after it.
pub(super) fn tagged<'a>(mut text: &'a str, tools: &[Tool]) -> Read<(ToolCall, &'a str)> {
    let rest = &mut text;
    expect(rest, OPEN)?;
    let call = if rest.trim_start().starts_with('{') {
        let (name, arguments) = json_call(rest, tools)?;
        ToolCall { name, arguments: arguments.unwrap_or_else(|| "{}".into()) }
    } else {
        xml_call(rest, tools)?
    };
    expect(rest, CLOSE)?;
    Ok((call, text))
}

/// A call with nothing around it, and the text after it. JSON that starts otherwise is not waited for.
pub(super) fn bare<'a>(mut text: &'a str, tools: &[Tool]) -> Read<(ToolCall, &'a str)> {
    let starts = |words: &[&str]| {
        let mut rest = text;
        words.iter().try_for_each(|word| expect(&mut rest, word))
    };
    match starts(&["{", "\"name\""]) {
        Err(Miss::Wrong) => starts(&["{", "\"type\"", ":", "\"function\""])?,
        other => other?,
    }
    let (name, arguments) = json_call(&mut text, tools)?;
    Ok((ToolCall { name, arguments: arguments.ok_or(Miss::Wrong)? }, text))
}

/// The name and the arguments, which keep the model's spelling so that no number is rounded.
fn json_call(rest: &mut &str, tools: &[Tool]) -> Read<(String, Option<String>)> {
    let (mut name, mut arguments) = (None, None);
    expect(rest, "{")?;
    loop {
        let (key, _) = json::<String>(rest)?;
        expect(rest, ":")?;
        match key.as_str() {
            "name" => name = Some(find(tools, &json::<String>(rest)?.0)?.name.clone()),
            "arguments" | "parameters" => {
                arguments = Some(match json::<Value>(rest)? {
                    (Value::Object(_), text) => text.to_owned(),
                    (Value::String(text), _) if serde_json::from_str::<Map<_, _>>(&text).is_ok() => text,
                    _ => return Err(Miss::Wrong),
                });
            }
            // Any other key would be lost, and probably is an argument out of place.
            "type" | "id" => drop(json::<IgnoredAny>(rest)?),
            _ => return Err(Miss::Wrong),
        }
        if expect(rest, ",").is_err() {
            expect(rest, "}")?;
            return Ok((name.ok_or(Miss::Wrong)?, arguments));
        }
    }
}

fn xml_call(rest: &mut &str, tools: &[Tool]) -> Read<ToolCall> {
    expect(rest, "<function=")?;
    let tool = find(tools, until(rest, ">")?.trim())?;
    let mut arguments = Map::new();
    loop {
        match expect(rest, "<parameter=") {
            Err(Miss::Wrong) => break,
            other => other?,
        }
        let key = until(rest, ">")?.trim();
        let text = until(rest, "</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.into(), typed(text, &tool.parameters["properties"][key], &tool.parameters));
    }
    expect(rest, "</function>")?;
    Ok(ToolCall { name: tool.name.clone(), arguments: Value::from(arguments).to_string() })
}

/// This form quotes nothing, so only the schema tells the string `12` from the number.
fn typed(text: &str, schema: &Value, root: &Value) -> Value {
    // Templates write these as Python does, and so do the models trained on them.
    let value = match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text => serde_json::from_str(text).ok(),
    };
    let fits = |value: &Value| !value.is_string() && allows(schema, value, root, &mut 256);
    value.filter(fits).unwrap_or_else(|| text.into())
}

/// Whether `schema` allows a value of this type. `fuel` ends references that go in circles.
fn allows(schema: &Value, value: &Value, root: &Value, fuel: &mut u32) -> bool {
    let Some(left) = fuel.checked_sub(1) else { return false };
    *fuel = left;
    let is_type = |name: &Value| match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(_) => name == "number" || name == "integer",
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    };
    let mut keywords = schema.as_object().into_iter().flatten();
    keywords.all(|(keyword, rule)| match (keyword.as_str(), rule) {
        ("type", Value::Array(names)) => names.iter().any(is_type),
        ("type", name) => is_type(name),
        ("const", only) => only == value,
        ("enum", Value::Array(values)) => values.contains(value),
        ("anyOf" | "oneOf", Value::Array(parts)) => parts.iter().any(|part| allows(part, value, root, fuel)),
        ("allOf", Value::Array(parts)) => parts.iter().all(|part| allows(part, value, root, fuel)),
        ("$ref", Value::String(path)) => {
            let target = path.strip_prefix('#').and_then(|pointer| root.pointer(pointer));
            target.is_none_or(|target| allows(target, value, root, fuel))
        }
        _ => true,
    })
}

pub(super) fn find<'a>(tools: &'a [Tool], name: &str) -> Read<&'a Tool> {
    tools.iter().find(|tool| tool.name == name).ok_or(Miss::Wrong)
}

/// Passes white space and then `word`.
pub(super) fn expect(rest: &mut &str, word: &str) -> Read<()> {
    let text = rest.trim_start();
    *rest =
        text.strip_prefix(word).ok_or(if word.starts_with(text) { Miss::Unfinished } else { Miss::Wrong })?;
    Ok(())
}

pub(super) fn until<'a>(rest: &mut &'a str, end: &str) -> Read<&'a str> {
    let (before, after) = rest.split_once(end).ok_or(Miss::Unfinished)?;
    *rest = after;
    Ok(before)
}

/// The next JSON value, and its text.
pub(super) fn json<'a, T: DeserializeOwned>(rest: &mut &'a str) -> Read<(T, &'a str)> {
    let text = rest.trim_start();
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    match values.next() {
        Some(Ok(value)) => {
            let (written, after) = text.split_at(values.byte_offset());
            *rest = after;
            Ok((value, written))
        }
        Some(Err(error)) if !error.is_eof() && !ends_in_number(text) => Err(Miss::Wrong),
        _ => Err(Miss::Unfinished),
    }
}

/// An unfinished number can look wrong, as `1e` does.
fn ends_in_number(text: &str) -> bool {
    text.ends_with(|c: char| c.is_ascii_digit() || "+-.eE".contains(c))
}
