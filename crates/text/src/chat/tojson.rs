//! transformers' `tojson` filter, which is Python's `json.dumps`.

use std::fmt::Write;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use super::bounds::{MAX_OUTPUT_BYTES, invalid, pay};

/// The variable that holds the [`Escapes`](super::escapes::Escapes)'s characters, which must not be escaped.
/// No template can spell its name.
pub(super) const STAND_INS: &str = "stand ins";
const MAX_INDENT: usize = 256;
/// Writing a byte takes about as long as copying this many.
const COST_OF_BYTE: usize = 8;

/// `tojson(ensure_ascii=False, indent=None, separators=None, sort_keys=False)`
pub(super) fn tojson(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments: Vec<_> = arguments.0.into_iter().map(ValueOrKwargs::into_value).collect();
    let (positional, keywords): (&[Value], Kwargs) = minijinja::value::from_args(&arguments)?;
    let argument = |index: usize, name| -> Result<Option<Value>, Error> {
        Ok(keywords
            .get::<Option<Value>>(name)?
            .or(positional.get(index).cloned())
            .filter(|value| !value.is_none()))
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
        self.output.push('"');
        for c in text.chars() {
            match c {
                '"' | '\\' => self.output.extend(['\\', c]),
                '\n' => self.output.push_str("\\n"),
                '\r' => self.output.push_str("\\r"),
                '\t' => self.output.push_str("\\t"),
                '\u{8}' => self.output.push_str("\\b"),
                '\u{c}' => self.output.push_str("\\f"),
                _ if c < ' ' || self.ensure_ascii && c > '~' && !self.stand_ins.contains(c) => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        write!(self.output, "\\u{unit:04x}")?;
                    }
                }
                _ => self.output.push(c),
            }
        }
        self.output.push('"');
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
