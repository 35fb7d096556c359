//! What a reply may be: its reasoning, and then text, JSON or calls.

use serde_json::Value;

use super::lark::{Entry, Lark, Offer, Rules, literal};
use super::schema::{self, Rigour};
use crate::dialects::{Dialect, ReasoningTags, harmony};
use crate::reply::call::head_pattern;
use crate::reply::json::quote;
use crate::{Result, Tokenizer, Tool};

const ANY: &str = "(?s:.*)";
/// Between the reasoning and the answer.
const GAP: &str = r"/[ \n]{1,4}/?";

/// Whether a block of reasoning comes before the answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    Never,
    Optional(&'static ReasoningTags),
    /// The prompt has opened it.
    Open(&'static ReasoningTags),
}

#[derive(Debug, Clone, Copy)]
pub struct Calls<'a> {
    pub dialect: &'static Dialect,
    pub tools: &'a [Tool],
    /// If not, the model may answer instead.
    pub required: bool,
    pub parallel: bool,
    /// Whether the arguments of a tool that is not strict are enforced too. Unless a call is required, keywords that
    /// cannot be enforced are then passed over.
    pub enforces_all: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Shape<'a> {
    pub thinking: Thinking,
    /// The answer's JSON Schema; without one it is any text.
    pub schema: Option<&'a Value>,
    pub calls: Option<Calls<'a>>,
    /// The start of the answer, which the prompt already holds.
    pub written: &'a str,
}

impl Shape<'_> {
    pub fn needs_grammar(&self) -> bool {
        self.schema.is_some()
            || self.calls.is_some_and(|calls| calls.tools.iter().any(|tool| calls.enforces(tool)))
    }

    /// The reply must follow one of these.
    pub(super) fn rules(&self, tokenizer: &Tokenizer) -> Result<Vec<Rules>> {
        let (mut ways, mut budget) = (Vec::new(), schema::MAX_VALUES);
        let required = self.calls.is_some_and(|calls| calls.required);
        if let Some(schema) = self.schema {
            let (title, mut lark) = ("the schema", Lark::new(tokenizer, false));
            let rigour = if self.written.is_empty() { Rigour::Strict } else { Rigour::GrammarOnly };
            let answer = lark.schema(title, schema::prepare(title, schema, rigour, &mut budget)?);
            let start = [self.start(&mut lark, tokenizer), self.answer_header(&lark)].join(" ");
            ways.extend((!required).then(|| lark.finish(&format!("{start} {answer}"), self.written)));
        }
        let Some(calls) = self.calls.filter(|_| ways.is_empty() || self.written.is_empty()) else {
            return Ok(ways);
        };
        let offers = calls.offers(&mut budget)?;
        let mut lark = Lark::new(tokenizer, calls.parallel);
        let entries = (calls.dialect.grammar)(&mut lark, &offers);
        let unclosed = self.unclosed(lark.clone(), &entries);
        let header = self.answer_header(&lark);
        let answer = match (required || !ways.is_empty(), &entries[0]) {
            (false, Entry { opener: "", rule }) if self.has_channels() => {
                format!("{rule} | {header} ({})", self.text_and_calls(&mut lark, &entries, &offers))
            }
            (false, _) => format!("{header} ({})", self.text_and_calls(&mut lark, &entries, &offers)),
            (true, Entry { opener: "", rule }) => rule.clone(),
            // The lexer never backs up, so after ` <` it must still have this tag in view beside `<think>`.
            (true, Entry { opener, rule }) => {
                let opener = lark.token(opener).unwrap_or_else(|| format!("/ ?{}/", literal(opener)));
                format!("{header} {opener} {rule}")
            }
        };
        let start = self.start(&mut lark, tokenizer);
        ways.push(lark.finish(&format!("{start} ({answer})"), ""));
        ways.extend(unclosed);
        Ok(ways)
    }

    fn has_channels(&self) -> bool {
        matches!(self.thinking, Thinking::Optional(tags) | Thinking::Open(tags) if tags.has_channels)
    }

    fn answer_header(&self, lark: &Lark) -> String {
        if self.has_channels() { harmony::answer_header(lark) } else { String::new() }
    }

    /// The rule for what comes before the answer.
    fn start(&self, lark: &mut Lark, tokenizer: &Tokenizer) -> String {
        // SentencePiece spells the first word with a space, which decoding drops.
        let space = if tokenizer.strips_leading_space() && self.written.is_empty() { r#"" "?"# } else { "" };
        match self.thinking {
            Thinking::Never => space.into(),
            Thinking::Optional(tags) if tags.has_channels => {
                format!("({})*", harmony::message(lark, "analysis"))
            }
            Thinking::Open(tags) if tags.has_channels => harmony::rest_of_message(lark),
            Thinking::Optional(tags) => format!("({} {GAP})? {space}", self.thought(lark, tags.close, "")),
            Thinking::Open(tags) => format!("{} {GAP}", self.thought(lark, tags.close, "")),
        }
    }

    /// The rule for reasoning up to the tag `end`, with no match of the pattern `without` in it.
    fn thought(&self, lark: &mut Lark, end: &str, without: &str) -> String {
        let (token, text) = match self.thinking {
            Thinking::Optional(tags) if tags.are_tokens => (lark.tag(tags.open), String::new()),
            Thinking::Optional(tags) => (String::new(), opening(tags)),
            _ => Default::default(),
        };
        format!("{token} {}", text_up_to(lark, &text, end, without))
    }

    /// A model may start its calls without closing its reasoning, and then end its reply.
    fn unclosed(&self, mut lark: Lark, entries: &[Entry]) -> Option<Rules> {
        let (Thinking::Optional(tags) | Thinking::Open(tags)) = self.thinking else { return None };
        let Entry { opener, rule } =
            entries.first().filter(|entry| !entry.opener.is_empty() && !tags.has_channels)?;
        let closed = if tags.are_tokens { String::new() } else { format!("{ANY}{}", literal(tags.close)) };
        let thought = self.thought(&mut lark, opener, &closed);
        Some(lark.finish(&format!("{thought} {rule} {GAP}"), ""))
    }

    /// Any text, in which a call is enforced from its start.
    fn text_and_calls(&self, lark: &mut Lark, entries: &[Entry], offers: &[Offer]) -> String {
        let thought = match self.thinking {
            Thinking::Optional(tags) if !tags.are_tokens && !tags.has_channels => opening(tags),
            _ => String::new(),
        };
        let tagged = entries.iter().filter(|entry| !entry.opener.is_empty());
        let mut calls = Vec::from_iter(
            tagged.map(|Entry { opener, rule }| format!("{} {rule}", text_up_to(lark, "", opener, &thought))),
        );
        // The parser takes bare JSON for a call too.
        for offer in offers.iter().filter(|offer| offer.schema.is_some()) {
            let head = head_pattern(&literal(&quote(offer.name)));
            let head = lark.lazy(&format!("/{ANY}{head}/{}", not_starting_with(&thought)));
            calls.push(format!(r#"{head} " "? {} /\s{{0,4}}\}}/"#, lark.arguments(offer)));
        }
        let text = lark.terminal(&format!("/{ANY}/{}", not_starting_with(&thought)));
        let calls = calls.join(" | ");
        match () {
            () if calls.is_empty() => text,
            () if lark.allows_several_calls => format!("({calls})* {text}"),
            () => format!("{text} | {calls}"),
        }
    }
}

/// A pattern for the start of a block of reasoning.
fn opening(tags: &ReasoningTags) -> String {
    format!(r"[ \n]{{0,2}}{}", literal(tags.open))
}

fn not_starting_with(pattern: &str) -> String {
    if pattern.is_empty() { String::new() } else { format!(" & ~/{pattern}{ANY}/") }
}

/// The rule for text that starts with the pattern `start` but not with `excluded`, and runs to the first `tag`.
fn text_up_to(lark: &mut Lark, start: &str, tag: &str, excluded: &str) -> String {
    let excluded = not_starting_with(excluded);
    match lark.token(tag) {
        Some(token) => format!("{} {token}", lark.terminal(&format!("/{start}{ANY}/{excluded}"))),
        None => lark.lazy(&format!("/{start}{ANY}{}/{excluded}", literal(tag))),
    }
}

impl<'a> Calls<'a> {
    pub fn enforces(&self, tool: &Tool) -> bool {
        tool.strict || self.required || self.enforces_all
    }

    fn offers(&self, budget: &mut usize) -> Result<Vec<Offer<'a>>> {
        let offer = |tool: &'a Tool| {
            let title = format!("the schema of the tool {:?}", tool.name);
            let rigour = if tool.strict || self.required { Rigour::Strict } else { Rigour::Lenient };
            let schema =
                self.enforces(tool).then(|| schema::prepare(&title, &tool.parameters, rigour, budget));
            Ok(Offer { name: &tool.name, schema: schema.transpose()?, title })
        };
        self.tools.iter().map(offer).collect()
    }
}
