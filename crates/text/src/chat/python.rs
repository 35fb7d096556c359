//! Jinja as transformers sets it up: the filters, tests and methods in which Python's differs from minijinja.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Rest, Serde, Tuple, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::bounds::{MAX_OUTPUT_BYTES, invalid, pay};
use crate::reply::json::quote;

/// The variable that holds the [`Escapes`](super::escapes::Escapes)'s characters, which must not be escaped.
/// No template can spell its name.
pub(super) const STAND_INS: &str = "stand ins";
const MAX_INDENT: usize = 256;
/// Writing a byte takes about as long as copying this many.
const COST_OF_BYTE: usize = 8;
const MAX_TIME_FORMAT_BYTES: usize = 1024;

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Raised(pub String);

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_debug(false);
    // Jinja has none of these, and what they cost cannot be seen in their results.
    environment.remove_filter("chain");
    environment.remove_filter("zip");
    environment.remove_global("debug");
    environment.set_unknown_method_callback(method);
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: Value| -> Result<Value, _> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
    });
    // In Python `None` cannot be iterated, and strings and dicts are sequences.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(
            value.kind(),
            ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map | ValueKind::Iterable
        )
    });
    Ok(environment)
}

/// Jinja keeps a final newline, which minijinja's filter drops.
fn indent(state: &State, text: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = Vec::from_iter(arguments.0.into_iter().map(ValueOrKwargs::into_value));
    let (width, first, blank, keywords): (Option<u8>, Option<bool>, Option<bool>, Kwargs) =
        from_args(&arguments)?;
    let margin = " ".repeat(width.or(keywords.get("width")?).unwrap_or(4).into());
    let first = first.or(keywords.get("first")?).unwrap_or(false);
    let blank = blank.or(keywords.get("blank")?).unwrap_or(false);
    keywords.assert_all_used()?;
    pay(state, text.lines().count(), margin.len() + 2 * size_of::<String>())?;
    let indented = |(index, line): (usize, &str)| {
        let gets_margin = if index == 0 { first } else { blank || !line.is_empty() };
        [if gets_margin { &margin } else { "" }, line].concat()
    };
    Ok(format!("{text}\n").lines().enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    if format.len() > MAX_TIME_FORMAT_BYTES {
        return Err(invalid(format!("a format for the time may have {MAX_TIME_FORMAT_BYTES} bytes")));
    }
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|cause| invalid(cause.to_string()))
}

/// minijinja-contrib has most of Python's methods on strings, lists and dicts. These are the string methods it lacks.
fn method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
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
            let parts = split_from_right(text, separator, limit);
            Ok(Vec::from_iter(parts.into_iter().rev().map(Value::from)).into())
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

/// As `tojson` writes it in a template.
pub(crate) fn to_json(json: &serde_json::Value) -> String {
    let mut writer = Writer { comma: ", ".into(), colon: ": ".into(), ..Writer::default() };
    writer.value(&Value::from(Serde(json)), 0).map_or_else(|_| json.to_string(), |()| writer.output)
}

/// This is `json.dumps`: `tojson(ensure_ascii=False, indent=None, separators=None, sort_keys=False)`
fn tojson(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments: Vec<_> = arguments.0.into_iter().map(ValueOrKwargs::into_value).collect();
    let (positional, keywords): (&[Value], Kwargs) = from_args(&arguments)?;
    let argument = |index: usize, name| -> Result<Option<Value>, Error> {
        let given = keywords.get::<Option<Value>>(name)?.or(positional.get(index).cloned());
        Ok(given.filter(|value| !value.is_none()))
    };
    let indent = argument(1, "indent")?.map(|indent| match (indent.as_str(), indent.as_usize()) {
        (Some(text), _) if text.len() <= MAX_INDENT => Ok(text.to_owned()),
        (_, Some(count @ ..=MAX_INDENT)) => Ok(" ".repeat(count)),
        _ => Err(invalid(format!("cannot indent by {indent}"))),
    });
    let indent = indent.transpose()?;
    let (comma, colon) = match argument(2, "separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut writer = Writer {
        ensure_ascii: argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true()),
        sort_keys: argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true()),
        stand_ins: state.lookup(STAND_INS).unwrap_or_default().to_string(),
        indent,
        comma,
        colon,
        output: String::new(),
    };
    keywords.assert_all_used()?;
    writer.value(value, 0)?;
    pay(state, writer.output.len(), COST_OF_BYTE)?;
    Ok(writer.output)
}

#[derive(Default)]
struct Writer {
    ensure_ascii: bool,
    sort_keys: bool,
    stand_ins: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    output: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if self.output.len() > MAX_OUTPUT_BYTES {
            return Err(invalid(format!("tojson wrote more than {} MiB", MAX_OUTPUT_BYTES >> 20)));
        }
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default())?,
            ValueKind::Seq | ValueKind::Iterable => {
                self.container(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.value(&item, depth + 1)
                })?;
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.container(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.string(&key.as_str().map_or_else(|| scalar(&key), |text| Ok(text.into()))?)?;
                    writer.output.push_str(&writer.colon);
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?;
            }
            _ => self.output.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn container(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.output.push(open);
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.output.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            write(self, item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.output.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.output.push('\n');
            self.output.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        // serde escapes what Python does, but for the characters beyond ASCII.
        for c in quote(text).chars() {
            if self.ensure_ascii && c > '~' && !self.stand_ins.contains(c) {
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .try_for_each(|unit| write!(self.output, "\\u{unit:04x}"))?;
            } else {
                self.output.push(c);
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => Ok(float(value.clone().try_into()?)),
        kind => Err(invalid(format!("tojson cannot write a value that is {kind}"))),
    }
}

/// Rust's debug form turns to an exponent where Python does, but gives it no sign and no second digit.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
