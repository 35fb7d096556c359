//! Says in the keywords that llguidance knows what zod, pydantic and OpenAPI say in others.
//!
//! What is left allows nothing that the schema forbids. A keyword that cannot be said stays, for llguidance to refuse.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::keywords;
use super::schema::Rigour;

/// Those that llguidance enforces. To JSON Schema any other is a note.
const FORMATS: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const BASE64: &str = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$";
const LOOK_AROUND: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];
/// Of all the copies that records take.
const MAX_RECORD_BYTES: usize = 256 << 10;

type Schema = Map<String, Value>;

pub(super) struct Translator<'a> {
    root: &'a Value,
    rigour: Rigour,
    copied_bytes: usize,
    /// The paths of definitions that must require a union's tag, each with that tag.
    pub tags: Vec<(String, String)>,
}

impl<'a> Translator<'a> {
    pub fn new(root: &'a Value, rigour: Rigour) -> Self {
        Self { root, rigour, copied_bytes: 0, tags: Vec::new() }
    }

    /// One schema, without those inside it.
    pub fn translate(&mut self, schema: &mut Schema) {
        drop_idle(schema);
        if schema.get("not").is_some_and(allows_all) {
            schema.shift_remove("not");
            schema.insert("enum".into(), json!([]));
        }
        if let (Some(Value::Bool(true)), Some(kind @ Value::String(_))) =
            (schema.get("nullable"), schema.get("type"))
        {
            schema["type"] = json!([kind, "null"]);
        }
        self.format(schema);
        self.set(schema);
        self.record(schema);
        self.union(schema);
    }

    fn resolved<'b>(&'b self, schema: &'b Value) -> &'b Value {
        let is_alone = || keywords::of(schema).is_some_and(|keywords| keywords.len() == 1);
        let target = schema["$ref"].as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
        target.filter(|_| is_alone()).unwrap_or(schema)
    }

    fn format(&self, schema: &mut Schema) {
        let format = schema.get("format").and_then(Value::as_str).map(String::from);
        let is_known = format.as_deref().is_some_and(|format| FORMATS.contains(&format));
        // zod spells some formats out with look-around, which no grammar has.
        let pattern = schema.get("pattern").and_then(Value::as_str).unwrap_or_default();
        if LOOK_AROUND.iter().any(|start| pattern.contains(start))
            && (is_known || self.rigour == Rigour::Lenient)
        {
            schema.shift_remove("pattern");
        }
        if let Some(format) = format.filter(|_| !is_known) {
            schema.shift_remove("format");
            if let Some(pattern) = format_pattern(&format) {
                schema.entry("pattern").or_insert(pattern.into());
            }
        }
    }

    /// The parser drops an item that comes twice.
    fn set(&self, schema: &mut Schema) {
        if self.rigour == Rigour::GrammarOnly || schema.shift_remove("uniqueItems").is_none() {
            return;
        }
        let listed = schema.get("items").and_then(|items| self.resolved(items)["enum"].as_array());
        if let Some(count) = listed.map(Vec::len).filter(|_| !schema.contains_key("prefixItems")) {
            schema.entry("maxItems").or_insert(count.into());
        }
    }

    /// A rule for the names of properties becomes a list of them, or a pattern.
    fn record(&mut self, schema: &mut Schema) {
        let Some(mut names) =
            schema.get("propertyNames").and_then(|names| keywords::of(self.resolved(names)))
        else {
            return;
        };
        names.retain(|key, value| key != "type" || value != "string");
        let format = names.shift_remove("format").and_then(|format| format_pattern(format.as_str()?));
        if let Some(pattern) = format {
            names.entry("pattern").or_insert(pattern.into());
        }
        let values = schema.get("additionalProperties").cloned().unwrap_or(true.into());
        let lists_names = ["properties", "patternProperties"].iter().any(|&key| schema.contains_key(key));
        let length = |key| names.get(key).and_then(Value::as_u64);
        let (keyword, members) = match Vec::from_iter(names.keys().map(String::as_str))[..] {
            [] => return drop(schema.shift_remove("propertyNames")),
            _ if lists_names => return,
            ["enum"] => ("properties", names["enum"].as_array().cloned().unwrap_or_default()),
            ["const"] => ("properties", vec![names["const"].clone()]),
            ["pattern"] => ("patternProperties", vec![names["pattern"].clone()]),
            ref keys if keys.iter().all(|key| ["minLength", "maxLength"].contains(key)) => {
                let count = keywords::repetition(length("minLength").unwrap_or(0), length("maxLength"));
                ("patternProperties", vec![format!("^(?s:.){count}$").into()])
            }
            _ => return,
        };
        // Each name gets a copy of the values' schema.
        self.copied_bytes += members.len() * values.to_string().len();
        if self.copied_bytes > MAX_RECORD_BYTES {
            return;
        }
        schema.shift_remove("propertyNames");
        let members = members.iter().filter_map(Value::as_str).map(|name| (name, values.clone()));
        schema.insert(keyword.into(), members.collect());
        schema.insert("additionalProperties".into(), false.into());
    }

    /// Objects that a tag tells apart exclude each other, so for them `oneOf` is `anyOf`.
    fn union(&mut self, schema: &mut Schema) {
        let Some(branches) =
            schema.get("oneOf").and_then(Value::as_array).filter(|_| !schema.contains_key("anyOf"))
        else {
            return;
        };
        let tells_apart = |name: &&String| {
            let mut seen = HashSet::new();
            branches.iter().all(|branch| {
                let tag = self.resolved(&self.resolved(branch)["properties"][name]);
                let values =
                    tag.get("const").map(std::slice::from_ref).or(tag["enum"].as_array().map(Vec::as_slice));
                values.is_some_and(|values| values.iter().all(|value| seen.insert(value)))
            })
        };
        let first = branches.first().and_then(|branch| self.resolved(branch)["properties"].as_object());
        let found = first.and_then(|properties| properties.keys().find(tells_apart)).map(String::as_str);
        // pydantic names the tag, and may nest unions in one.
        let named =
            schema.get("discriminator").and_then(|discriminator| discriminator["propertyName"].as_str());
        let Some(tag) = named.or(found).map(String::from) else { return };
        let mut branches = schema.shift_remove("oneOf").unwrap_or_default();
        for branch in branches.as_array_mut().into_iter().flatten() {
            match branch["$ref"].as_str() {
                Some(path) => self.tags.push((path.into(), tag.clone())),
                None => require(branch, &tag),
            }
        }
        schema.insert("anyOf".into(), branches);
    }
}

/// A tag that has a default is optional in the schema, but nothing can be told apart without it.
pub(super) fn require(schema: &mut Value, tag: &str) {
    if schema["properties"].get(tag).is_some() {
        match schema["required"].as_array_mut() {
            Some(names) if names.iter().any(|name| name == tag) => {}
            Some(names) => names.push(tag.into()),
            None => schema["required"] = json!([tag]),
        }
    }
}

fn allows_all(schema: &Value) -> bool {
    keywords::of(schema).is_some_and(|keywords| keywords.is_empty())
}

/// Removes the keywords that confine nothing.
fn drop_idle(schema: &mut Schema) {
    let has = |key| schema.contains_key(key);
    let (has_condition, has_contains) = (has("if") && (has("then") || has("else")), has("contains"));
    let is_plain = !["$ref", "allOf", "anyOf", "oneOf", "if", "additionalProperties"].into_iter().any(has);
    let kinds = schema.get("type").map(Value::to_string);
    let may_be = |kind| kinds.as_ref().is_none_or(|kinds| kinds.contains(kind));
    schema.retain(|keyword, value| match keyword.as_str() {
        "contentSchema" | "deprecated" | "$vocabulary" | "$dynamicAnchor" | "$recursiveAnchor" => false,
        "if" | "then" | "else" => has_condition,
        "minContains" | "maxContains" => has_contains,
        "not" => *value != false,
        "uniqueItems" => *value == true && may_be("array"),
        "unevaluatedItems" => !allows_all(value) && may_be("array"),
        "unevaluatedProperties" | "propertyNames" => !allows_all(value) && may_be("object"),
        "dependencies" | "dependentRequired" | "dependentSchemas" => *value != json!({}) && may_be("object"),
        "format" => may_be("string"),
        _ => true,
    });
    if is_plain && let Some(rest) = schema.shift_remove("unevaluatedProperties") {
        schema.insert("additionalProperties".into(), rest);
    }
}

/// For the formats that pydantic and OpenAPI check, though JSON Schema does not know them.
fn format_pattern(format: &str) -> Option<String> {
    let hex = |count| format!("[0-9a-f]{{{count}}}");
    let octet = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
    match format.strip_prefix("uuid").map(|version| if version.is_empty() { "[1-8]" } else { version }) {
        Some(version @ ("[1-8]" | "1" | "3" | "4" | "5" | "6" | "7" | "8")) => {
            Some(format!("^{}-{}-{version}{}-[89ab]{}-{}$", hex(8), hex(4), hex(3), hex(3), hex(12)))
        }
        _ if ["base64", "byte"].contains(&format) => Some(BASE64.into()),
        _ if format == "ipvanyaddress" => {
            Some(format!(r"^{octet}(\.{octet}){{3}}$|^[0-9a-f]{{1,4}}(:[0-9a-f]{{1,4}}){{7}}$"))
        }
        _ => None,
    }
}
