//! Python's methods on strings, lists and dicts: minijinja-contrib's, and string methods that it lacks.

use minijinja::value::{Tuple, from_args};
use minijinja::{Error, State, Value};

use super::bounds::invalid;

pub(super) fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "removeprefix" | "removesuffix") => {
            let (affix,): (&str,) = from_args(arguments)?;
            let rest =
                if method == "removeprefix" { text.strip_prefix(affix) } else { text.strip_suffix(affix) };
            Ok(rest.unwrap_or(text).into())
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (found, otherwise) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = found.map_or(otherwise, |(before, after)| [before, separator, after]);
            Ok(Tuple::from(parts.map(Value::from).to_vec()).into())
        }
        (Some(text), "rsplit") => {
            let (separator, limit): (Option<&str>, Option<i64>) = from_args(arguments)?;
            let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(text.len());
            Ok(split_from_right(text, separator, limit)
                .into_iter()
                .rev()
                .map(Value::from)
                .collect::<Vec<_>>()
                .into())
        }
        (Some(text), "find" | "index") => {
            let (needle, start): (&str, Option<i64>) = from_args(arguments)?;
            match find(text, needle, start.unwrap_or(0)) {
                Some(index) => Ok(index.into()),
                None if method == "find" => Ok((-1).into()),
                None => Err(invalid("substring not found")),
            }
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}

/// The parts from last to first, after at most `limit` cuts.
fn split_from_right<'a>(text: &'a str, separator: Option<&str>, limit: usize) -> Vec<&'a str> {
    if let Some(separator) = separator {
        return text.rsplitn(limit.saturating_add(1), separator).collect();
    }
    let (mut parts, mut rest) = (Vec::new(), text.trim_end());
    while !rest.is_empty() {
        let (before, word) =
            rest.rsplit_once(char::is_whitespace).filter(|_| parts.len() < limit).unwrap_or(("", rest));
        parts.push(word);
        rest = before.trim_end();
    }
    parts
}

/// Positions count characters, and a negative one counts from the end.
fn find(text: &str, needle: &str, start: i64) -> Option<usize> {
    let start = if start < 0 { (start + text.chars().count() as i64).max(0) } else { start } as usize;
    let rest = &text[text.char_indices().map(|(offset, _)| offset).chain([text.len()]).nth(start)?..];
    Some(start + rest[..rest.find(needle)?].chars().count())
}
