//! A call's arguments in the forms that are not JSON: Gemma 4's, and Qwen's parameters between tags.
//!
//! Structure and plain strings are spelled as the model learnt them. Every other value is left to
//! llguidance as JSON, so the schema is enforced as fully as in any other form.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::rules::quote;
use crate::tools::gemma;

/// Keywords that confine nothing.
const NOTES: [&str; 12] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "x-guidance",
];
const MAX_DEPTH: usize = 64;
/// The highest bound on a length that is written out as a repetition.
const MAX_COUNT: u64 = 10_000;

type Keywords = Map<String, Value>;

/// Writes the rules for one tool. `None` from a method means that all its arguments must be JSON.
pub(super) struct Arguments<'a> {
    root: &'a Value,
    /// Tells its rules from those of the other tools.
    tool: usize,
    /// The number of its first JSON Schema.
    first_schema: usize,
    names: usize,
    references: HashMap<String, String>,
    pub lark: String,
    pub schemas: Vec<Value>,
}

struct Property<'a> {
    name: &'a str,
    schema: &'a Value,
    is_required: bool,
}

impl<'a> Arguments<'a> {
    pub fn new(root: &'a Value, tool: usize, first_schema: usize) -> Self {
        let (references, lark, schemas) = Default::default();
        Self { root, tool, first_schema, names: 0, references, lark, schemas }
    }

    pub fn gemma(&mut self) -> Option<String> {
        self.gemma_value(self.root, 0)
    }

    pub fn xml(&mut self) -> Option<String> {
        let keywords = keywords(self.root)?;
        let mut parameters = Vec::new();
        for Property { name, schema, is_required } in properties(&keywords)? {
            let value = self.xml_value(schema)?;
            let head = quote(&format!("<parameter={name}>\n"));
            parameters.push(format!("({head} {value}){}", if is_required { "" } else { "?" }));
        }
        Some(parameters.join(" "))
    }

    /// With the tag that closes it.
    fn xml_value(&mut self, schema: &Value) -> Option<String> {
        let (end, (inner, is_nullable)) = (quote("\n</parameter>\n"), without_null(keywords(schema)?));
        if let Some(text) = text(&inner, r"<\/parameter>") {
            let null = if is_nullable { r#" | "null" | "None""# } else { "" };
            return Some(self.terminal(&format!("({text}{null}) {end}")));
        }
        // A string in JSON would keep its quotes.
        let kind = inner.get("type")?.as_str().filter(|&kind| kind != "string");
        kind.and_then(|_| self.json(schema)).map(|json| format!("{json} {end}"))
    }

    fn gemma_value(&mut self, schema: &Value, depth: usize) -> Option<String> {
        let Some(keywords) = keywords(schema).filter(|_| depth < MAX_DEPTH) else { return self.json(schema) };
        let (inner, is_nullable) = without_null(keywords);
        let value = if let Some(text) = text(&inner, r#"<\|"\|>"#) {
            format!("<quote> {} <quote>", self.terminal(&text))
        } else if let Some(properties) = properties(&inner) {
            self.gemma_object(properties, depth)?
        } else if let Some((items, least, most)) = items(&inner) {
            let item = self.gemma_value(items, depth + 1)?;
            let more = repetition(least.saturating_sub(1), most.map(|most| most - 1));
            let list = if most == Some(1) { item } else { format!(r#"{item} ("," {item}){more}"#) };
            format!(r#""[" ({list}){} "]""#, if least == 0 { "?" } else { "" })
        } else if let Some(path) = inner.get("$ref").and_then(Value::as_str).filter(|_| inner.len() == 1) {
            self.gemma_reference(path, depth)?
        } else {
            return self.json(schema);
        };
        Some(self.rule(&if is_nullable { format!(r#"{value} | "null" | "None""#) } else { value }))
    }

    fn gemma_object(&mut self, mut properties: Vec<Property>, depth: usize) -> Option<String> {
        // The template's order.
        properties.sort_by_key(|property| property.name.to_lowercase());
        // What may follow a member, and the ways to start, each from the last property back.
        let (mut rest, mut starts, mut may_be_empty) = (String::new(), Vec::new(), true);
        for Property { name, schema, is_required } in properties.into_iter().rev() {
            let member = format!("{} {}", quote(&format!("{name}:")), self.gemma_value(schema, depth + 1)?);
            if is_required {
                (starts, may_be_empty) = (Vec::new(), false);
            }
            starts.push(format!("{member} {rest}"));
            rest = self.rule(&format!(r#"("," {member}){} {rest}"#, if is_required { "" } else { "?" }));
        }
        if starts.is_empty() {
            return Some(r#""{" "}""#.into());
        }
        Some(format!(r#""{{" ({}){} "}}""#, starts.join(" | "), if may_be_empty { "?" } else { "" }))
    }

    fn gemma_reference(&mut self, path: &str, depth: usize) -> Option<String> {
        if let Some(name) = self.references.get(path) {
            return Some(name.clone());
        }
        let (name, root) = (self.name(), self.root);
        self.references.insert(path.into(), name.clone());
        let target = self.gemma_value(root.pointer(path.strip_prefix('#')?)?, depth + 1)?;
        self.lark += &format!("{name}: {target}\n");
        Some(name)
    }

    /// A part with a reference in it means nothing outside its root.
    fn json(&mut self, schema: &Value) -> Option<String> {
        let mut schema = keywords(schema).filter(|_| !refers(schema))?;
        schema.insert("x-guidance".into(), self.root["x-guidance"].clone());
        let schema = Value::from(schema);
        let index = self.schemas.iter().position(|known| *known == schema).unwrap_or_else(|| {
            self.schemas.push(schema);
            self.schemas.len() - 1
        });
        Some(format!("@json{}", self.first_schema + index))
    }

    fn name(&mut self) -> String {
        self.names += 1;
        format!("tool{}_{}", self.tool, self.names)
    }

    fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.lark += &format!("{name}: {body}\n");
        name
    }

    fn terminal(&mut self, body: &str) -> String {
        let name = self.name().to_uppercase();
        self.lark += &format!("{name}: {body}\n");
        name
    }
}

fn keywords(schema: &Value) -> Option<Keywords> {
    let all = match schema {
        Value::Bool(true) => return Some(Map::new()),
        schema => schema.as_object()?,
    };
    Some(
        all.iter()
            .filter(|(key, _)| !NOTES.contains(&key.as_str()))
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect(),
    )
}

fn is_only(keywords: &Keywords, kind: &str, known: &[&str]) -> bool {
    keywords.get("type").is_some_and(|stated| stated == kind)
        && keywords.keys().all(|key| key == "type" || known.contains(&key.as_str()))
}

fn refers(schema: &Value) -> bool {
    match schema {
        Value::Object(map) => map.contains_key("$ref") || map.values().any(refers),
        Value::Array(items) => items.iter().any(refers),
        _ => false,
    }
}

/// The other choice of a schema that is "this or null", in either of its spellings, and whether it is one.
fn without_null(mut schema: Keywords) -> (Keywords, bool) {
    let other = |key: &str, is_null: fn(&Value) -> bool| match schema.get(key)?.as_array()?.as_slice() {
        [other, null] | [null, other] if is_null(null) => Some(other.clone()),
        _ => None,
    };
    let choice = other("anyOf", |part| keywords(part).is_some_and(|part| is_only(&part, "null", &[])));
    if let Some(inner) = choice.as_ref().and_then(keywords).filter(|_| schema.len() == 1) {
        return (inner, true);
    }
    let lists_values = schema.contains_key("enum") || schema.contains_key("const");
    match other("type", |kind| kind == "null").filter(|_| !lists_values) {
        Some(kind) => {
            schema.insert("type".into(), kind);
            (schema, true)
        }
        None => (schema, false),
    }
}

/// The lowest and highest count, if both are sound and the highest is not 0.
fn bounds(keywords: &Keywords, least: &str, most: &str) -> Option<(u64, Option<u64>)> {
    let count = |key| match keywords.get(key) {
        None => Some(None),
        Some(count) => count.as_u64().filter(|&count| count <= MAX_COUNT).map(Some),
    };
    let (least, most) = (count(least)?.unwrap_or(0), count(most)?);
    most.is_none_or(|most| most >= least.max(1)).then_some((least, most))
}

fn repetition(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map_or(String::new(), |most| most.to_string()))
}

/// A terminal for a string that is written as it is, and so cannot hold the pattern `end`.
fn text(keywords: &Keywords, end: &str) -> Option<String> {
    let listed = match (keywords.get("enum"), keywords.get("const")) {
        (Some(values), None) => values.as_array()?.as_slice(),
        (None, Some(value)) => std::slice::from_ref(value),
        (None, None) if is_only(keywords, "string", &["minLength", "maxLength"]) => {
            let (least, most) = bounds(keywords, "minLength", "maxLength")?;
            return Some(format!("/(?s:.{})/ & ~/(?s:.*){end}(?s:.*)/", repetition(least, most)));
        }
        _ => return None,
    };
    let is_plain = keywords.len() == 1 || is_only(keywords, "string", &["enum", "const"]);
    let choices = listed.iter().map(|value| value.as_str().filter(|text| !text.contains('<')).map(quote));
    let choices = choices.collect::<Option<Vec<_>>>()?;
    (is_plain && !choices.is_empty()).then(|| choices.join(" | "))
}

/// Those of an object that needs no others, and whose names need no quotes.
fn properties(keywords: &Keywords) -> Option<Vec<Property<'_>>> {
    let listed = keywords.get("properties")?.as_object()?;
    let required = keywords.get("required").map_or(Some(&[][..]), |names| Some(names.as_array()?))?;
    let is_closed = keywords.get("additionalProperties").map_or(!listed.is_empty(), |more| more == false);
    let is_bare = |name: &String| {
        !name.is_empty() && name.trim() == name && !name.contains(gemma::PUNCTUATION) && !name.contains('>')
    };
    let is_plain = is_only(keywords, "object", &["properties", "required", "additionalProperties"])
        && required.iter().all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)))
        && listed.keys().all(is_bare);
    let properties = listed.iter().map(|(name, schema)| Property {
        name,
        schema,
        is_required: required.iter().any(|other| other == name),
    });
    (is_closed && is_plain).then(|| properties.collect())
}

fn items(keywords: &Keywords) -> Option<(&Value, u64, Option<u64>)> {
    let items = keywords.get("items").filter(|items| items.is_object())?;
    let (least, most) = bounds(keywords, "minItems", "maxItems")?;
    is_only(keywords, "array", &["items", "minItems", "maxItems"]).then_some((items, least, most))
}
