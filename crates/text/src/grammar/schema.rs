//! Makes a JSON Schema ready for llguidance: bounds it, and says in the keywords that llguidance knows what zod,
//! pydantic and OpenAPI say in others.
//!
//! What is left allows nothing that the schema forbids. A keyword that cannot be said stays, for llguidance to refuse.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::keywords;
use crate::{Error, Result};

/// JSON values in all the schemas of one request.
pub(super) const MAX_VALUES: usize = 20_000;
pub(super) const MAX_DEPTH: usize = 100;
/// In one schema. llguidance's time grows faster than their number, and it has no limit of its own for that.
pub(super) const MAX_PROPERTIES: usize = 2_000;
/// What may stand between two tokens of JSON. With no bound, a small model can write blanks for ever.
const WHITE_SPACE: &str = r" |\n[ \t]{0,20}";
/// The formats that llguidance enforces. To JSON Schema any other is a note.
const FORMATS: [&str; 10] =
    ["date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const BASE64: &str = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$";
const LOOK_AROUND: [&str; 4] = ["(?=", "(?!", "(?<=", "(?<!"];
/// This bounds all the copies that records take.
const MAX_RECORD_BYTES: usize = 256 << 10;

type Schema = Map<String, Value>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rigour {
    /// What cannot be enforced is passed over.
    Lenient,
    /// What cannot be enforced is refused.
    Strict,
    /// The same, but the parser cannot mend a set, since the prompt holds the start of the JSON.
    GrammarOnly,
}

/// llguidance's options.
pub(super) fn options(is_lenient: bool) -> Value {
    json!({ "whitespace_pattern": WHITE_SPACE, "lenient": is_lenient })
}

/// `budget` is what is left of [`MAX_VALUES`].
pub(super) fn prepare(title: &str, schema: &Value, rigour: Rigour, budget: &mut usize) -> Result<Value> {
    let wrong = |fault: String| Error::Grammar(format!("{title} {fault}"));
    measure(schema, 0, budget).map_err(wrong)?;
    let original = schema;
    let mut schema = match original {
        Value::Object(schema) => schema.clone(),
        Value::Bool(true) => Map::new(),
        Value::Bool(false) => return Err(wrong("is false, so no JSON can satisfy it; correct it".into())),
        _ => return Err(wrong(r#"is not a JSON object; write one such as {"type": "object"}"#.into())),
    };
    let (mut references, mut properties, mut combines) = (Vec::new(), 0, false);
    let mut translator = Translator { root: original, rigour, copied_bytes: 0, tags: Vec::new() };
    visit(&mut schema, &mut |part| {
        translator.translate(part);
        references.extend(part.get("$ref").and_then(Value::as_str).map(String::from));
        let listed = part.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        properties += listed.max(part.get("required").and_then(Value::as_array).map_or(0, Vec::len));
        combines |= combines_schemas(part);
    });
    if properties > MAX_PROPERTIES {
        return Err(wrong(format!("has {properties} properties; keep to {MAX_PROPERTIES}")));
    }
    references.iter().try_for_each(|path| follow(path, original)).map_err(wrong)?;
    if !combines {
        let lists_none = schema.get("properties").is_some_and(|properties| *properties == json!({}));
        visit(&mut schema, &mut |part| close(part, false));
        close(&mut schema, lists_none);
    }
    // This replaces any options of the schema's own, which could lift the bound on white space.
    schema.insert("x-guidance".into(), options(rigour == Rigour::Lenient));
    let mut schema = Value::from(schema);
    for (path, tag) in translator.tags {
        if let Some(target) = path.strip_prefix('#').and_then(|pointer| schema.pointer_mut(pointer)) {
            require(target, &tag);
        }
    }
    Ok(schema)
}

/// Checks that a `$ref` stays inside `root` and arrives somewhere. llguidance names a missing target.
fn follow<'a>(start: &'a str, root: &'a Value) -> Result<(), String> {
    let mut path = start;
    for _ in 0..MAX_DEPTH {
        if path != "#" && !path.starts_with("#/") {
            return Err(format!(
                "refers to {path:?}, but a $ref can only be a path in the same schema, such as \
                 \"#/$defs/name\"; copy the definition in"
            ));
        }
        match keywords::target(root, path).and_then(|target| target["$ref"].as_str()) {
            Some(next) => path = next,
            None => return Ok(()),
        }
    }
    Err(format!("refers to {start:?}, which leads only to more references; make it name a definition"))
}

fn measure(value: &Value, depth: usize, budget: &mut usize) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("is nested more than {MAX_DEPTH} deep; flatten it with $defs"));
    }
    *budget = budget.checked_sub(1).ok_or_else(|| {
        format!("is too large: the schemas of a request may hold {MAX_VALUES} values in all; shorten it")
    })?;
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| measure(item, depth + 1, budget)),
        Value::Object(map) => map.values().try_for_each(|item| measure(item, depth + 1, budget)),
        _ => Ok(()),
    }
}

/// Keeps an object to the properties that it lists, unless it says otherwise. The schema allows more, but
/// a small model would invent them without end.
fn close(schema: &mut Schema, even_if_empty: bool) {
    let Some(Value::Object(properties)) = schema.get("properties") else { return };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let lists_all = required.all(|name| name.as_str().is_some_and(|name| properties.contains_key(name)));
    let wants_more = ["patternProperties", "minProperties"].iter().any(|&key| schema.contains_key(key));
    if lists_all && !wants_more && (even_if_empty || !properties.is_empty()) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
}

/// Whether one value must satisfy several schemas, or just one of them, so that [`close`] could change the
/// meaning.
fn combines_schemas(schema: &Schema) -> bool {
    let count = |keys: &[&str]| keys.iter().filter(|&&key| schema.contains_key(key)).count();
    let describes_members =
        count(&["properties", "required", "additionalProperties", "minProperties", "items", "prefixItems"])
            > 0;
    let others = count(&["anyOf", "$ref", "enum", "const"]);
    let patterns = schema.get("patternProperties").and_then(Value::as_object).map_or(0, Map::len);
    patterns > 0 && patterns + count(&["properties"]) > 1
        || count(&["allOf", "oneOf"]) > 0
        || others + usize::from(describes_members) > 1
}

/// Visits a schema and those inside it, but not data such as a `default`.
fn visit(schema: &mut Schema, each: &mut dyn FnMut(&mut Schema)) {
    each(schema);
    for (keyword, value) in schema {
        let inner: Vec<&mut Value> = match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().collect()
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(list)) => {
                list.iter_mut().collect()
            }
            ("items" | "additionalItems" | "additionalProperties", one) => vec![one],
            _ => continue,
        };
        inner.into_iter().filter_map(Value::as_object_mut).for_each(|inner| visit(inner, each));
    }
}

struct Translator<'a> {
    root: &'a Value,
    rigour: Rigour,
    copied_bytes: usize,
    /// The paths of definitions that must require a union's tag, each with that tag.
    tags: Vec<(String, String)>,
}

impl Translator<'_> {
    /// One schema, without those inside it.
    fn translate(&mut self, schema: &mut Schema) {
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
        let target = schema["$ref"].as_str().and_then(|path| keywords::target(self.root, path));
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
        let names = schema.get("propertyNames").and_then(|names| keywords::of(self.resolved(names)));
        let Some(mut names) = names else { return };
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
        let branches = schema.get("oneOf").and_then(Value::as_array);
        let Some(branches) = branches.filter(|_| !schema.contains_key("anyOf")) else { return };
        let tells_apart = |name: &&String| {
            let mut seen = HashSet::new();
            branches.iter().all(|branch| {
                let tag = self.resolved(&self.resolved(branch)["properties"][name]);
                keywords::listed(tag).is_some_and(|values| values.iter().all(|value| seen.insert(value)))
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
fn require(schema: &mut Value, tag: &str) {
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
