//! Writes a grammar in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::keywords::{self, Keywords};
use super::schema::{self, MAX_DEPTH};
use crate::reply::json::quote;
use crate::{Tokenizer, dialects};

/// A small model may never tire of calling.
const MAX_CALLS: usize = 16;
/// A value with a reference in it takes a copy of its tool's schema along. This bounds all such copies.
const MAX_COPIED_BYTES: usize = 1 << 20;

/// A tool as a grammar sees it.
pub(crate) struct Offer<'a> {
    pub name: &'a str,
    /// What an error calls its schema.
    pub(super) title: String,
    /// None if its arguments are free.
    pub schema: Option<Value>,
}

impl Offer<'_> {
    pub fn target(&self, path: &str) -> Option<&Value> {
        keywords::target(self.schema.as_ref()?, path)
    }

    /// The keywords of a part of its schema, or of what that part refers to.
    pub fn resolved(&self, part: &Value) -> Option<Keywords> {
        let mut keywords = keywords::of(part)?;
        for _ in 0..MAX_DEPTH {
            let Some(path) = keywords::reference(&keywords) else { break };
            keywords = keywords::of(self.target(path)?)?;
        }
        Some(keywords)
    }
}

/// A way to start calls: a tag, which may be empty, and the rule for all that follows it.
pub(crate) struct Entry {
    pub opener: &'static str,
    pub rule: String,
}

#[derive(Clone)]
pub(crate) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    pub(super) allows_several_calls: bool,
    text: String,
    /// `@json0`, `@json1` and so on, each with what an error calls it.
    schemas: Vec<(String, Value)>,
    names: usize,
    copied_bytes: usize,
}

pub(super) struct Rules {
    pub whole: TopLevelGrammar,
    /// Those in it, each with what an error calls it.
    pub schemas: Vec<(String, Value)>,
    /// Text that it must take in before the reply.
    pub written: String,
}

/// A pattern for exactly `text`, to go between slashes.
pub(crate) fn literal(text: &str) -> String {
    llguidance::regex_to_lark(&fancy_regex::escape(text), "")
}

/// What the rules call a token that no text can spell.
pub(super) fn token_name(id: u32) -> String {
    format!("<tag{id}>")
}

impl<'a> Lark<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, allows_several_calls: bool) -> Self {
        let (text, schemas) = Default::default();
        Self { tokenizer, allows_several_calls, text, schemas, names: 0, copied_bytes: 0 }
    }

    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("rule{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    pub fn terminal(&mut self, body: &str) -> String {
        let name = self.name().to_uppercase();
        self.define(&name, body);
        name
    }

    /// A terminal that ends at its first match.
    pub fn lazy(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&format!("{name}[lazy]"), body);
        name
    }

    pub(super) fn token(&self, tag: &str) -> Option<String> {
        let is_token = dialects::token_tags().any(|known| known == tag);
        self.tokenizer.added_token(tag).filter(|_| is_token).map(token_name)
    }

    pub fn tag(&self, tag: &str) -> String {
        self.token(tag).unwrap_or_else(|| quote(tag))
    }

    /// A rule for a call of any of `offers`.
    pub fn any_of(&mut self, offers: &[Offer], call: impl Fn(&mut Self, &Offer) -> String) -> String {
        let calls = Vec::from_iter(offers.iter().map(|offer| call(self, offer)));
        self.rule(&calls.join(" | "))
    }

    /// `call`, and after each `separator` another, as often as that is allowed.
    pub fn calls(&self, call: &str, separator: &str) -> String {
        let more = format!(" ({separator} {call}){{0,{}}}", MAX_CALLS - 1);
        [call, if self.allows_several_calls { &more } else { "" }].concat()
    }

    /// The rule for `members` in their order, each a rule and whether it is required.
    pub fn members(&mut self, members: Vec<(String, bool)>, separator: &str) -> String {
        // What may follow a member, and the ways to start, each from the last member back.
        let (mut rest, mut starts, mut may_be_empty) = (String::new(), Vec::new(), true);
        for (member, is_required) in members.into_iter().rev() {
            if is_required {
                (starts, may_be_empty) = (Vec::new(), false);
            }
            starts.push(format!("{member} {rest}"));
            rest = self.rule(&format!(
                "({} {member}){} {rest}",
                quote(separator),
                if is_required { "" } else { "?" }
            ));
        }
        if starts.is_empty() {
            return String::new();
        }
        format!("({}){}", starts.join(" | "), if may_be_empty { "?" } else { "" })
    }

    /// The text `before`, and then `{"name": "f", "KEY": {...}` without its last brace.
    pub fn json_call(&mut self, before: &str, offer: &Offer, key: &str) -> String {
        let head = format!(r#"{before}{{"name": {}, "{key}": "#, quote(offer.name));
        format!("{} {}", quote(&head), self.arguments(offer))
    }

    pub(super) fn schema(&mut self, title: &str, schema: Value) -> String {
        let index = self.schemas.iter().position(|(_, known)| *known == schema).unwrap_or_else(|| {
            self.schemas.push((title.into(), schema));
            self.schemas.len() - 1
        });
        format!("@json{index}")
    }

    /// All of a tool's arguments as JSON.
    pub fn arguments(&mut self, offer: &Offer) -> String {
        let any = || json!({ "type": "object", "x-guidance": schema::options(true) });
        self.schema(&offer.title, offer.schema.clone().unwrap_or_else(any))
    }

    pub fn any_json(&mut self) -> String {
        self.schema("a value", json!({ "x-guidance": schema::options(true) }))
    }

    /// A part of a tool's schema as JSON.
    pub fn json(&mut self, offer: &Offer, part: &Value) -> Option<String> {
        let (root, mut schema) = (offer.schema.as_ref()?, Value::from(keywords::of(part)?));
        if move_references(&mut schema) {
            self.copied_bytes +=
                if self.copied_bytes > MAX_COPIED_BYTES { return None } else { root.to_string().len() };
            let mut copy = root.clone();
            move_references(&mut copy);
            schema["$defs"] = json!({ "root": copy });
        }
        schema["x-guidance"] = root["x-guidance"].clone();
        Some(self.schema(&offer.title, schema))
    }

    pub(super) fn finish(self, start: &str, written: &str) -> Rules {
        let mut whole = TopLevelGrammar::from_lark(format!("start: {start}\n{}", self.text));
        for (index, (_, schema)) in self.schemas.iter().enumerate() {
            let name = Some(format!("json{index}"));
            whole
                .grammars
                .push(GrammarWithLexer { name, ..GrammarWithLexer::from_json_schema(schema.clone()) });
        }
        Rules { whole, schemas: self.schemas, written: written.into() }
    }
}

/// Points each reference into `#/$defs/root`, and says whether there was any.
fn move_references(schema: &mut Value) -> bool {
    match schema {
        Value::Object(members) => members.iter_mut().fold(false, |any, (key, value)| match value {
            Value::String(path) if key == "$ref" => {
                *path = path.replacen('#', "#/$defs/root", 1);
                true
            }
            _ => move_references(value) | any,
        }),
        Value::Array(items) => items.iter_mut().fold(false, |any, item| move_references(item) | any),
        _ => false,
    }
}
