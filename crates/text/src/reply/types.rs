//! What a JSON Schema says of a value's type, through references and combinations.

use serde_json::Value;

use crate::grammar::keywords::{listed, target};

/// Bounds the work for schemas that refer to themselves or multiply. Past it, a part allows anything.
const FUEL: usize = 2_000;
const MAX_DEPTH: usize = 64;
const MAX_VARIANTS: usize = 512;

static NULL: std::sync::LazyLock<Value> = std::sync::LazyLock::new(|| serde_json::json!({ "type": "null" }));

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Integer,
    /// A number with a fractional part.
    Fraction,
    String,
    Array,
    Object,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Null, Self::Boolean, Self::Integer, Self::Fraction, Self::String, Self::Array, Self::Object];

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(_) => Self::Boolean,
            Value::Number(number) if number.as_f64().is_some_and(|x| x.fract() == 0.0) => Self::Integer,
            Value::Number(_) => Self::Fraction,
            Value::String(_) => Self::String,
            Value::Array(_) => Self::Array,
            Value::Object(_) => Self::Object,
        }
    }

    /// Tools are also described with Python's names and in capitals. A name that is unknown rules nothing out.
    fn is_named(self, name: &Value) -> bool {
        match name.as_str().unwrap_or("null").to_ascii_lowercase().as_str() {
            "null" => self == Self::Null,
            "boolean" | "bool" => self == Self::Boolean,
            "integer" | "int" => self == Self::Integer,
            "number" | "float" => matches!(self, Self::Integer | Self::Fraction),
            "string" | "str" => self == Self::String,
            "array" | "list" => self == Self::Array,
            "object" | "dict" => self == Self::Object,
            _ => true,
        }
    }
}

/// Schemas that all apply, each taken without its references and combinations.
type Variant<'a> = Vec<&'a Value>;

/// A value fits if it fits one of the variants.
#[derive(Debug, Clone)]
pub(crate) struct Types<'a> {
    root: &'a Value,
    variants: Vec<Variant<'a>>,
    /// Whether an item that a set already has is dropped, since no grammar can forbid it.
    pub mends_sets: bool,
}

impl<'a> Types<'a> {
    pub fn new(root: &'a Value, mends_sets: bool) -> Self {
        Self { root, variants: expand(root, root, 0, &mut FUEL.clone()), mends_sets }
    }

    pub fn any() -> Self {
        Self::new(&Value::Null, false)
    }

    pub fn property(&self, key: &str) -> Self {
        self.inner(|schema| {
            // Where there is one pattern, as in a record, the model means the key to match it.
            let patterns = schema["patternProperties"].as_object().filter(|patterns| patterns.len() == 1);
            let rest = schema.get("additionalProperties").filter(|rest| rest.is_object());
            schema["properties"].get(key).or(rest.xor(patterns.and_then(|patterns| patterns.values().next())))
        })
    }

    pub fn item(&self, index: usize) -> Self {
        self.inner(|schema| {
            let listed = schema["prefixItems"].get(index).or(schema["items"].get(index));
            listed.or(schema.get("items").filter(|items| items.is_object()))
        })
    }

    /// The variants that say nothing of a member are left out, since the model meant one that does.
    fn inner(&self, find: impl Fn(&'a Value) -> Option<&'a Value>) -> Self {
        let fuel = &mut FUEL.clone();
        let mut of_variant = |variant: &Variant<'a>| {
            let found = variant.iter().filter_map(|schema| find(schema));
            found.map(|schema| expand(schema, self.root, 0, fuel)).reduce(both).unwrap_or_default()
        };
        let variants = Vec::from_iter(self.variants.iter().flat_map(&mut of_variant));
        Self { variants: if variants.is_empty() { vec![Vec::new()] } else { variants }, ..*self }
    }

    pub fn allows(&self, kind: Kind) -> bool {
        self.variants.iter().any(|variant| has_kind(variant, kind))
    }

    pub fn allows_only(&self, kinds: &[Kind]) -> bool {
        Kind::ALL.iter().all(|kind| kinds.contains(kind) || !self.allows(*kind))
    }

    /// By its type, and by the values that are listed.
    pub fn fits(&self, value: &Value) -> bool {
        let lists = |schema: &&Value| listed(schema).is_none_or(|values| values.contains(value));
        self.variants.iter().any(|variant| has_kind(variant, Kind::of(value)) && variant.iter().all(lists))
    }

    fn schemas(&self) -> impl Iterator<Item = &'a Value> {
        self.variants.iter().flatten().copied()
    }

    pub fn lists_property(&self, key: &str) -> bool {
        self.schemas().any(|schema| schema["properties"].get(key).is_some())
    }

    pub fn has_format(&self) -> bool {
        self.schemas().any(|schema| schema["format"].is_string())
    }

    /// The fewest items, if this is an array that holds no item twice.
    pub fn set_size(&self) -> Option<usize> {
        let size = |variant: &Variant| {
            let least = variant.iter().filter_map(|schema| schema["minItems"].as_u64()).max();
            variant.iter().any(|schema| schema["uniqueItems"] == true).then_some(least.unwrap_or(0) as usize)
        };
        self.variants.iter().filter(|variant| has_kind(variant, Kind::Array)).map(size).min().flatten()
    }

    pub fn is_union(&self) -> bool {
        self.variants.len() > 1
    }

    /// For each variant, whether `keys` has all that it requires.
    pub fn completeness(&self, keys: &[String]) -> impl Iterator<Item = bool> {
        self.variants.iter().map(|variant| is_complete(variant, keys))
    }

    /// The variants of an object that these members, written as plain text, belong to.
    pub fn narrowed(&self, members: &[(String, String)]) -> Self {
        let keys = Vec::from_iter(members.iter().map(|(key, _)| key.clone()));
        let is_tagged = |variant: &Self| {
            members.iter().all(|(key, text)| {
                let types = variant.property(key);
                types.schemas().all(|schema| listed(schema).is_none())
                    || types.fits(&text.as_str().into())
                    || super::json::literal(text).is_some_and(|(_, value)| types.fits(&value))
            })
        };
        let is_whole = |variant: &Self| is_complete(&variant.variants[0], &keys);
        let lists_all = |variant: &Self| keys.iter().all(|key| variant.lists_property(key));
        let alone = |variant: &Variant<'a>| Self { variants: vec![variant.clone()], ..*self };
        let mut left = Vec::from_iter(self.variants.iter().map(alone));
        for test in [&is_tagged as &dyn Fn(&Self) -> bool, &is_whole, &lists_all] {
            if left.len() > 1 && left.iter().any(test) {
                left.retain(test);
            }
        }
        Self { variants: left.into_iter().flat_map(|variant| variant.variants).collect(), ..*self }
    }
}

fn expand<'a>(schema: &'a Value, root: &'a Value, depth: usize, fuel: &mut usize) -> Vec<Variant<'a>> {
    if *fuel == 0 || depth == MAX_DEPTH {
        return vec![Vec::new()];
    }
    *fuel -= 1;
    let mut inner = |part| expand(part, root, depth + 1, fuel);
    let referred = schema["$ref"].as_str().and_then(|path| target(root, path));
    let parts = referred.into_iter().chain(schema["allOf"].as_array().into_iter().flatten());
    let mut variants = parts.map(&mut inner).fold(vec![vec![schema]], both);
    for choices in
        ["anyOf", "oneOf"].iter().filter_map(|&key| schema[key].as_array().filter(|list| !list.is_empty()))
    {
        variants = both(variants, choices.iter().flat_map(&mut inner).collect());
    }
    // OpenAPI's way to allow null.
    variants.extend((schema["nullable"] == true).then(|| vec![&*NULL]));
    variants
}

fn both<'a>(left: Vec<Variant<'a>>, right: Vec<Variant<'a>>) -> Vec<Variant<'a>> {
    if left.len() * right.len() > MAX_VARIANTS {
        return left;
    }
    left.iter().flat_map(|first| right.iter().map(move |second| [&first[..], second].concat())).collect()
}

fn has_kind(variant: &Variant, kind: Kind) -> bool {
    variant.iter().all(|schema| {
        let is_named = match &schema["type"] {
            Value::Null => true,
            Value::Array(names) => names.iter().any(|name| kind.is_named(name)),
            name => kind.is_named(name),
        };
        is_named && listed(schema).is_none_or(|values| values.iter().any(|value| Kind::of(value) == kind))
    })
}

fn is_complete(variant: &Variant, keys: &[String]) -> bool {
    let mut required = variant.iter().filter_map(|schema| schema["required"].as_array()).flatten();
    has_kind(variant, Kind::Object) && required.all(|name| keys.iter().any(|key| name == key))
}
