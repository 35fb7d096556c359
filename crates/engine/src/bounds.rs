//! How large a request may be. These are checked before the work that grows with it, so a refusal is quick.

use std::fmt;

use pewter_text::{Chat, Shape};
use serde_json::Value;

use crate::{Engine, Error, Result};

/// Text has 3 to 5 bytes for each token, so a prompt with more than this for each of the context's need not be
/// tokenised to be refused.
const BYTES_PER_TOKEN: usize = 16;
/// Up to this a prompt is tokenised whatever the context, so that its refusal has the count.
const MIN_PROMPT_BYTES: usize = 1 << 20;
const MIN_COUNTED_BYTES: usize = 4 << 20;
/// A template's input is copied several times.
const MAX_CHAT_VALUES: usize = 250_000;
const MAX_CHAT_BYTES: usize = 16 << 20;
/// More than templates write around one value, even as indented JSON.
const MARKUP_BYTES: usize = 256;
/// Compiling takes time for each byte of a name or a constant, and far more for each of a pattern.
const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// Such as `\p{L}`, each of which becomes a table of up to 50 kB.
const MAX_UNICODE_CLASSES: usize = 500;
/// Each format, and each digit of a number's range, becomes a pattern too.
const MAX_FORMATS: usize = 1_000;
const MAX_RANGE_DIGITS: usize = 20_000;

/// What is known of a prompt that does not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Length {
    Tokens(usize),
    /// Its other recordings were not decoded.
    AtLeast(usize),
    /// It was not tokenised.
    Bytes(usize),
}

impl fmt::Display for Length {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens(count) => write!(f, "{count} tokens"),
            Self::AtLeast(count) => write!(f, "at least {count} tokens"),
            Self::Bytes(count) => write!(f, "{count} bytes, too many to count in tokens"),
        }
    }
}

/// Where measuring a prompt ends in a refusal.
#[derive(Clone, Copy)]
pub(crate) struct Bounds<'a> {
    engine: &'a Engine,
    /// Tokens that the prompt must leave free.
    spare: usize,
    most_bytes: usize,
    most_tokens: usize,
}

impl<'a> Bounds<'a> {
    pub fn to_run(engine: &'a Engine, spare: usize) -> Self {
        let most_bytes = MIN_PROMPT_BYTES.max(BYTES_PER_TOKEN * engine.context());
        Self { engine, spare, most_bytes, most_tokens: engine.context() - spare }
    }

    pub fn to_count(engine: &'a Engine) -> Self {
        let bounds = Self::to_run(engine, 1);
        Self { most_bytes: bounds.most_bytes.max(MIN_COUNTED_BYTES), most_tokens: usize::MAX, ..bounds }
    }

    pub fn check_text(self, text: &str) -> Result<()> {
        if text.len() > self.most_bytes {
            return Err(self.engine.too_long(Length::Bytes(text.len()), self.spare));
        }
        Ok(())
    }

    pub fn check_tokens_so_far(self, tokens: usize) -> Result<()> {
        if tokens > self.most_tokens {
            return Err(self.engine.too_long(Length::AtLeast(tokens), self.spare));
        }
        Ok(())
    }

    /// Says whether its text may be too long. Only the template can tell, since it may leave out reasoning.
    pub fn check_chat(self, chat: &Chat) -> Result<bool> {
        let Size { values, bytes, .. } =
            Size::of(chat.messages.iter().chain(&chat.tools).chain(chat.variables.values()));
        let fault = if values > MAX_CHAT_VALUES {
            format!("{values} JSON values, but may hold {MAX_CHAT_VALUES}")
        } else if bytes > MAX_CHAT_BYTES {
            format!("{bytes} bytes of text, but may hold {} MiB", MAX_CHAT_BYTES >> 20)
        } else {
            return Ok(bytes + values * MARKUP_BYTES > self.most_bytes);
        };
        Err(Error::Invalid(format!("the conversation and its tools hold {fault}; leave some out")))
    }
}

pub(crate) fn check_schemas(shape: &Shape) -> Result<()> {
    let tools = shape
        .calls
        .iter()
        .flat_map(|calls| calls.tools.iter().filter(|tool| calls.enforces(tool)))
        .map(|tool| &tool.parameters);
    let size = Size::of(shape.schema.into_iter().chain(tools));
    for (found, most, what) in [
        (size.bytes, MAX_SCHEMA_BYTES, "bytes of text"),
        (size.pattern_bytes, MAX_PATTERN_BYTES, "bytes of patterns"),
        (size.unicode_classes, MAX_UNICODE_CLASSES, "Unicode classes"),
        (size.formats, MAX_FORMATS, "formats"),
        (size.range_digits, MAX_RANGE_DIGITS, "digits in ranges"),
    ] {
        require!(
            found <= most,
            "the schemas of the request hold {found} {what}, but may hold {most}; shorten them"
        );
    }
    Ok(())
}

#[derive(Default)]
struct Size {
    values: usize,
    /// The bytes of strings and keys.
    bytes: usize,
    /// The bytes of those that a schema takes as regular expressions.
    pattern_bytes: usize,
    unicode_classes: usize,
    formats: usize,
    range_digits: usize,
}

impl Size {
    fn of<'a>(values: impl Iterator<Item = &'a Value>) -> Self {
        let mut size = Self::default();
        values.for_each(|value| size.add(value));
        size
    }

    fn add_pattern(&mut self, pattern: &str) {
        self.pattern_bytes += pattern.len();
        self.unicode_classes += pattern.matches(r"\p").chain(pattern.matches(r"\P")).count();
    }

    fn add(&mut self, value: &Value) {
        self.values += 1;
        match value {
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().for_each(|item| self.add(item)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| {
                self.bytes += key.len();
                match (key.as_str(), value) {
                    ("pattern", Value::String(pattern)) => self.add_pattern(pattern),
                    ("patternProperties", Value::Object(named)) => {
                        named.keys().for_each(|pattern| self.add_pattern(pattern))
                    }
                    ("format", Value::String(_)) => self.formats += 1,
                    ("minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum", Value::Number(end)) => {
                        let written = end.as_f64().unwrap_or_default().to_string();
                        self.range_digits += written.bytes().filter(u8::is_ascii_digit).count();
                    }
                    _ => {}
                }
                self.add(value);
            }),
            _ => {}
        }
    }
}
