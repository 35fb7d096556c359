//! The parts of a schema that a dialect which is not JSON can spell in its own way.

use serde_json::{Map, Value, json};

use crate::reply::json::{PUNCTUATION, quote};

/// The keywords that confine a value. Any other is a note.
const CONFINING: &str = "$dynamicRef $recursiveRef $ref additionalItems additionalProperties allOf anyOf const contains \
    dependencies dependentRequired dependentSchemas else enum exclusiveMaximum exclusiveMinimum format if items \
    maxContains maxItems maxLength maxProperties maximum minContains minItems minLength minProperties minimum \
    multipleOf not oneOf pattern patternProperties prefixItems properties propertyNames required then type \
    unevaluatedItems unevaluatedProperties uniqueItems";
/// The highest bound on a length that is written out as a repetition.
const MAX_COUNT: u64 = 10_000;

pub(crate) type Keywords = Map<String, Value>;

pub(crate) struct Property<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

pub(crate) fn of(schema: &Value) -> Option<Keywords> {
    if *schema == true {
        return Some(Map::new());
    }
    let confining = schema.as_object()?.iter().filter(|(key, _)| CONFINING.split(' ').any(|it| it == *key));
    Some(confining.map(|(key, value)| (key.clone(), value.clone())).collect())
}

/// What a `$ref` names.
pub(crate) fn target<'a>(root: &'a Value, path: &str) -> Option<&'a Value> {
    root.pointer(path.strip_prefix('#')?)
}

/// The only values that a schema allows, if it names them.
pub(crate) fn listed(schema: &Value) -> Option<&[Value]> {
    schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))
}

pub(crate) fn is_only(keywords: &Keywords, kind: &str, known: &[&str]) -> bool {
    keywords.get("type").is_some_and(|stated| stated == kind)
        && keywords.keys().all(|key| key == "type" || known.contains(&key.as_str()))
}

/// The path of a schema that is nothing but a reference. A tool's has been given the type `object` too.
pub(crate) fn reference(keywords: &Keywords) -> Option<&str> {
    keywords.get("$ref")?.as_str().filter(|_| keywords.len() == 1 || is_only(keywords, "object", &["$ref"]))
}

/// The alternatives of a schema that is `anyOf` some, or that lists several types, or values of them.
pub(crate) fn choices(keywords: &Keywords) -> Option<Vec<Value>> {
    let choices = match (keywords.get("anyOf"), keywords.get("type")) {
        (Some(choices), _) if keywords.len() == 1 || is_only(keywords, "object", &["anyOf"]) => {
            choices.as_array()?.clone()
        }
        (None, Some(Value::Array(kinds))) => {
            let listed = keywords.get("enum").and_then(Value::as_array);
            let is_null_listed = listed.is_none_or(|values| values.contains(&Value::Null));
            let of_kind = |kind: &Value| {
                if kind == "null" {
                    return (is_null_listed && !keywords.contains_key("const"))
                        .then(|| json!({ "type": "null" }));
                }
                let mut choice = Value::from(keywords.clone());
                choice["type"] = kind.clone();
                if let Some(values) = choice.get_mut("enum").and_then(Value::as_array_mut) {
                    values.retain(|value| !value.is_null());
                }
                Some(choice)
            };
            kinds.iter().filter_map(of_kind).collect()
        }
        (None, None) if keywords.len() == 1 => {
            let values =
                keywords.get("enum")?.as_array().filter(|values| !values.iter().all(Value::is_string))?;
            values.iter().map(|value| json!({ "const": value })).collect()
        }
        _ => return None,
    };
    (!choices.is_empty()).then_some(choices)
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

pub(crate) fn repetition(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map_or(String::new(), |most| most.to_string()))
}

/// A terminal for a string that is written as it is, and so cannot hold the pattern `end`.
pub(crate) fn text(keywords: &Keywords, end: &str) -> Option<String> {
    let listed = match (keywords.get("enum"), keywords.get("const")) {
        (Some(values), None) => values.as_array()?.as_slice(),
        (None, Some(value)) => std::slice::from_ref(value),
        (None, None) if is_only(keywords, "string", &["minLength", "maxLength", "pattern"]) => {
            let (least, most) = bounds(keywords, "minLength", "maxLength")?;
            let pattern = match keywords.get("pattern") {
                Some(pattern) => format!(" & {}", search(pattern.as_str()?)),
                None => String::new(),
            };
            let length = repetition(least, most);
            return Some(format!("/(?s:.{length})/{pattern} & ~/(?s:.*)({end})(?s:.*)/"));
        }
        _ => return None,
    };
    let is_plain = keywords.len() == 1 || is_only(keywords, "string", &["enum", "const"]);
    let choices = listed.iter().map(|value| value.as_str().filter(|text| !text.contains('<')).map(quote));
    let choices = choices.collect::<Option<Vec<_>>>()?;
    (is_plain && !choices.is_empty()).then(|| choices.join(" | "))
}

/// A Lark pattern for texts in which a schema's pattern is found.
fn search(pattern: &str) -> String {
    let any = |is_anchored| if is_anchored { "" } else { "(?s:.*)" };
    let (before, after) = (any(pattern.replace("[^", "").contains('^')), any(pattern.contains('$')));
    // As in JavaScript, `\d` and `\w` are ASCII only.
    format!("/{before}({}){after}/", llguidance::regex_to_lark(pattern, "dw"))
}

/// Those of an object that needs no others, and whose names need no quotes.
pub(crate) fn properties(keywords: &Keywords) -> Option<Vec<Property<'_>>> {
    let listed = keywords.get("properties")?.as_object()?;
    let required = keywords.get("required").map_or(Some(&[][..]), |names| Some(names.as_array()?))?;
    let is_closed = keywords.get("additionalProperties").map_or(!listed.is_empty(), |more| more == false);
    let is_bare = |name: &String| {
        !name.is_empty() && name.trim() == name && !name.contains(PUNCTUATION) && !name.contains(['>', '\''])
    };
    let is_plain = is_only(keywords, "object", &["properties", "required", "additionalProperties"])
        && required.iter().all(|name| name.as_str().is_some_and(|name| listed.contains_key(name)))
        && listed.keys().all(is_bare);
    let is_required = |name: &String| required.iter().any(|other| other == name);
    let properties =
        listed.iter().map(|(name, schema)| Property { name, schema, is_required: is_required(name) });
    let is_possible = |property: &Property| *property.schema != false && property.schema["enum"] != json!([]);
    (is_closed && is_plain)
        .then(|| properties.filter(|property| property.is_required || is_possible(property)).collect())
}

pub(crate) fn items(keywords: &Keywords) -> Option<(&Value, u64, Option<u64>)> {
    let items = keywords.get("items").filter(|items| items.is_object())?;
    let (least, most) = bounds(keywords, "minItems", "maxItems")?;
    is_only(keywords, "array", &["items", "minItems", "maxItems"]).then_some((items, least, most))
}
