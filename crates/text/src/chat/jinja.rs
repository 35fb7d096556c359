//! Compiles and runs a Jinja template.

use std::io;
use std::sync::{Arc, OnceLock};

use minijinja::machinery::{self, CodeGenerator};
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde_json::json;

use super::bounds::{self, MAX_OUTPUT_BYTES, MAX_SOURCE_BYTES, Watch, add_checks, guarded};
use super::python::{self, Raised, STAND_INS};
use super::{Context, parts};
use crate::{Error, Result, Tokenizer};

const NAME: &str = "template";
/// Only the part of a stack that is touched takes memory.
const STACK_BYTES: usize = 16 << 20;
const STACK_PER_ELIF: usize = 8 << 10;

#[derive(Debug)]
pub(super) struct Compiled {
    origin: String,
    pub source: String,
    /// Instructions borrow their source, so each run compiles it again, which is quick.
    rewritten: Arc<str>,
    stack_bytes: usize,
    environment: Environment<'static>,
    watch: Watch,
    needs_parts: OnceLock<bool>,
}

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
        if source.len() > MAX_SOURCE_BYTES {
            return Err(wrong(&format!("it is longer than {} MiB", MAX_SOURCE_BYTES >> 20)));
        }
        let environment = python::environment().map_err(|cause| wrong(&cause))?;
        let syntax = environment.syntax().clone();
        let (changed, elifs) = bounds::rewritten(&source, syntax.clone()).map_err(|cause| wrong(&cause))?;
        let (watch, stack_bytes) = (Watch::default(), STACK_BYTES + STACK_PER_ELIF * elifs);
        let parsed = watch.run(stack_bytes, move |_| {
            machinery::parse(&changed, NAME, syntax)?;
            Ok(changed.into())
        })?;
        let (origin, rewritten) = (origin.into(), parsed.map_err(|cause| wrong(&cause))?);
        Ok(Self { origin, source, rewritten, stack_bytes, environment, watch, needs_parts: OnceLock::new() })
    }

    pub fn render(&self, mut context: Context, tokenizer: &Tokenizer, stand_ins: &str) -> Result<String> {
        if self.needs_parts(tokenizer)? {
            for content in parts::contents(&mut context) {
                *content = parts::to_list(content.take()).into();
            }
        }
        self.run(context, tokenizer, stand_ins)
    }

    /// Whether it finds text only in a list of parts, and would silently drop a string.
    fn needs_parts(&self, tokenizer: &Tokenizer) -> Result<bool> {
        const TEXT: &str = "Sounds_the_depth";
        if let Some(&known) = self.needs_parts.get() {
            return Ok(known);
        }
        let shows = |content: serde_json::Value| {
            let messages = ("messages".into(), json!([{ "role": "user", "content": content }]));
            match self.run([messages].into_iter().collect(), tokenizer, "") {
                Err(error @ Error::Unavailable(_)) => Err(error),
                prompt => Ok(prompt.is_ok_and(|prompt| prompt.contains(TEXT))),
            }
        };
        let needs = self.source.contains("text")
            && !shows(TEXT.into())?
            && shows(parts::to_list(TEXT.into()).into())?;
        Ok(*self.needs_parts.get_or_init(|| needs))
    }

    fn run(&self, mut context: Context, tokenizer: &Tokenizer, stand_ins: &str) -> Result<String> {
        for (name, text) in tokenizer.named_tokens() {
            context.entry(name).or_insert(text.into());
        }
        context.insert(STAND_INS.into(), stand_ins.into());
        let (context, mut environment) = (Value::from(Serde(&context)), self.environment.clone());
        let fuel = bounds::fuel(&context);
        environment.set_fuel(Some(fuel));
        let source = Arc::clone(&self.rewritten);
        let rendered = self.watch.run(self.stack_bytes, move |is_late| {
            add_checks(&mut environment, is_late);
            evaluate(environment, source, context)
        })?;
        rendered.map_err(|cause| self.failure(&cause, fuel))
    }

    fn failure(&self, error: &minijinja::Error, fuel: u64) -> Error {
        let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        if let Some(Raised(message)) = causes().find_map(|cause| cause.downcast_ref()) {
            return Error::Chat(format!("the model's chat template rejects this conversation: {message}"));
        }
        let cause = match error.kind() {
            ErrorKind::OutOfFuel => format!("it did not finish in {fuel} steps"),
            ErrorKind::WriteFailure => format!("it wrote more than {} MiB", MAX_OUTPUT_BYTES >> 20),
            _ => causes().map(ToString::to_string).collect::<Vec<_>>().join(": "),
        };
        Error::Template(format!(
            "the chat template of {} failed: {cause}; check the conversation's shape, or use another template",
            self.origin
        ))
    }
}

fn evaluate(
    environment: Environment<'static>,
    source: Arc<str>,
    context: Value,
) -> Result<String, minijinja::Error> {
    // Only a formatter is lent an `Output` that writes to a place of our choice.
    let mut lender = Environment::empty();
    lender.set_debug(false);
    lender.set_formatter(move |output, _, _| {
        let mut generator = CodeGenerator::new(NAME, &source);
        generator.compile_stmt(&machinery::parse(&source, NAME, environment.syntax().clone())?);
        let (code, blocks) = generator.finish();
        let blocks = blocks.iter().map(|(&name, code)| (name, guarded(code))).collect();
        machinery::eval(&environment, &guarded(&code), context.clone(), &blocks, output, AutoEscape::None)
            .map(drop)
    });
    let mut output = Bounded(Vec::new());
    lender.template_from_named_str(NAME, "{{ 0 }}")?.render_captured_to((), &mut output)?;
    Ok(String::from_utf8_lossy(&output.0).into_owned())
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
