//! Jinja as transformers sets it up.

use std::io;
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde_json::json;

use super::parts;
use super::tojson::{STAND_INS, tojson};
use crate::{Error, Result, Tokenizer};

const NAME: &str = "template";
/// Instructions that one rendering may run: about a second's worth.
const FUEL: u64 = 20_000_000;
const MAX_OUTPUT_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(super) struct Compiled {
    origin: String,
    source: String,
    environment: Environment<'static>,
    needs_parts: OnceLock<bool>,
}

/// What a template passed to `raise_exception`.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

impl Compiled {
    pub fn new(origin: &str, source: &str) -> Result<Self> {
        let wrong = |cause: &dyn std::fmt::Display| {
            Error::Template(format!(
                "the chat template of {origin} is not valid: {cause}; correct it or use another"
            ))
        };
        // Jinja reads every line ending as `\n`, inside string literals too.
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        if source.trim().is_empty() {
            return Err(wrong(&"it is empty"));
        }
        let mut environment = environment().map_err(|cause| wrong(&cause))?;
        environment
            .add_template_owned(NAME, without_generation_tags(&source))
            .map_err(|cause| wrong(&cause))?;
        Ok(Self { origin: origin.into(), source, environment, needs_parts: OnceLock::new() })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn render(
        &self,
        mut context: serde_json::Map<String, serde_json::Value>,
        tokenizer: &Tokenizer,
        stand_ins: &str,
    ) -> Result<String> {
        if self.needs_parts(tokenizer) {
            let messages =
                context.get_mut("messages").and_then(|list| list.as_array_mut()).into_iter().flatten();
            for content in messages.filter_map(|message| message.get_mut("content")) {
                *content = parts::to_list(content.take()).into();
            }
        }
        self.run(context, tokenizer, stand_ins)
    }

    /// Whether it finds text only in a list of parts, and would silently drop a string.
    fn needs_parts(&self, tokenizer: &Tokenizer) -> bool {
        const TEXT: &str = "Sounds_the_depth";
        let shows = |content: serde_json::Value| {
            let messages = ("messages".into(), json!([{ "role": "user", "content": content }]));
            self.run([messages].into_iter().collect(), tokenizer, "")
                .is_ok_and(|prompt| prompt.contains(TEXT))
        };
        *self.needs_parts.get_or_init(|| {
            self.source.contains("text") && !shows(TEXT.into()) && shows(parts::to_list(TEXT.into()).into())
        })
    }

    fn run(
        &self,
        mut context: serde_json::Map<String, serde_json::Value>,
        tokenizer: &Tokenizer,
        stand_ins: &str,
    ) -> Result<String> {
        for (name, text) in tokenizer.named_tokens() {
            context.entry(name).or_insert(text.into());
        }
        context.insert(STAND_INS.into(), stand_ins.into());
        let mut output = Bounded(Vec::new());
        let template = self.environment.get_template(NAME).map_err(|cause| self.failure(&cause))?;
        template.render_captured_to(Serde(&context), &mut output).map_err(|cause| self.failure(&cause))?;
        Ok(String::from_utf8_lossy(&output.0).into_owned())
    }

    fn failure(&self, error: &minijinja::Error) -> Error {
        let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        if let Some(Raised(message)) = causes().find_map(|cause| cause.downcast_ref()) {
            return Error::Chat(format!("the model's chat template rejects this conversation: {message}"));
        }
        let cause = match error.kind() {
            ErrorKind::OutOfFuel => format!("it did not finish in {FUEL} steps"),
            ErrorKind::WriteFailure => format!("it wrote more than {} MiB", MAX_OUTPUT_BYTES >> 20),
            _ => causes().map(ToString::to_string).collect::<Vec<_>>().join(": "),
        };
        Error::Template(format!(
            "the chat template of {} failed: {cause}; check the conversation's shape, or use another template",
            self.origin
        ))
    }
}

fn environment() -> std::result::Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(super::methods::call);
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: Value| -> std::result::Result<Value, _> {
        Err(minijinja::Error::from(ErrorKind::InvalidOperation).with_source(Raised(message.to_string())))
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
fn indent(
    text: &str,
    width: Option<u8>,
    first: Option<bool>,
    blank: Option<bool>,
    keywords: Kwargs,
) -> std::result::Result<String, minijinja::Error> {
    let margin = " ".repeat(width.or(keywords.get("width")?).unwrap_or(4).into());
    let first = first.or(keywords.get("first")?).unwrap_or(false);
    let blank = blank.or(keywords.get("blank")?).unwrap_or(false);
    keywords.assert_all_used()?;
    let indented = |(index, line): (usize, &str)| {
        let gets_margin = if index == 0 { first } else { blank || !line.is_empty() };
        [if gets_margin { &margin } else { "" }, line].concat()
    };
    Ok(format!("{text}\n").lines().enumerate().map(indented).collect::<Vec<_>>().join("\n"))
}

fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now())
        .map_err(|cause| minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string()))
}

/// `{% generation %}` marks the assistant's text for training. It renders as a plain scope does.
fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let mut output = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let tag = part
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || "-+".contains(c)));
        output.push_str("{%");
        match tag {
            Some("generation" | "endgeneration") => output.push_str(&part.replacen("generation", "with", 1)),
            _ => output.push_str(part),
        }
    }
    output
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
