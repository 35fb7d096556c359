//! Makes a JSON Schema ready for llguidance.

use serde_json::{Map, Value, json};

use super::translate::{self, Translator};
use crate::{Error, Result};

/// JSON values in all the schemas of one request.
pub(super) const MAX_VALUES: usize = 20_000;
pub(super) const MAX_DEPTH: usize = 100;
/// In one schema. llguidance's time grows faster than their number, and it has no limit of its own for that.
pub(super) const MAX_PROPERTIES: usize = 2_000;
/// What may stand between two tokens of JSON. With no bound, a small model can write blanks for ever.
const WHITE_SPACE: &str = r" |\n[ \t]{0,20}";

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
    let mut translator = Translator::new(original, rigour);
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
            translate::require(target, &tag);
        }
    }
    Ok(schema)
}

/// Checks that a `$ref` stays inside `root` and arrives somewhere. llguidance names a missing target.
fn follow<'a>(start: &'a str, root: &'a Value) -> std::result::Result<(), String> {
    let mut path = start;
    for _ in 0..MAX_DEPTH {
        if path != "#" && !path.starts_with("#/") {
            return Err(format!(
                "refers to {path:?}, but a $ref can only be a path in the same schema, such as \
                 \"#/$defs/name\"; copy the definition in"
            ));
        }
        match root.pointer(&path[1..]).and_then(|target| target["$ref"].as_str()) {
            Some(next) => path = next,
            None => return Ok(()),
        }
    }
    Err(format!("refers to {start:?}, which leads only to more references; make it name a definition"))
}

fn measure(value: &Value, depth: usize, budget: &mut usize) -> std::result::Result<(), String> {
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
fn close(schema: &mut Map<String, Value>, even_if_empty: bool) {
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
fn combines_schemas(schema: &Map<String, Value>) -> bool {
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
fn visit(schema: &mut Map<String, Value>, each: &mut dyn FnMut(&mut Map<String, Value>)) {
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
