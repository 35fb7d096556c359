//! The tools that a model is offered, and its calls of them.

use serde_json::{Value, json};

use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ToolCall {
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}

/// A function that the model may call.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tool {
    pub name: String,
    /// A JSON Schema of type `object`.
    pub parameters: Value,
    /// Whether a grammar holds its calls to that schema.
    pub strict: bool,
}

impl Tool {
    /// Reads [`Chat::tools`](crate::Chat): each is `{"type": "function", "function": {...}}`, or the inner part.
    pub fn list(tools: &[Value]) -> Result<Vec<Self>> {
        let mut names = std::collections::HashSet::new();
        let read = |(tool, number): (&Value, usize)| {
            let wrong = |fault: &str| Err(Error::Chat(format!("tool {number} {fault}")));
            let Some(name) = function(tool)["name"].as_str().filter(|name| !name.is_empty()) else {
                return wrong(r#"has no name; write it as {"type": "function", "function": {"name": ...}}"#);
            };
            if !names.insert(name.to_owned()) {
                return wrong(&format!("is a second one named {name:?}; give each its own name"));
            }
            let mut parameters = match &function(tool)["parameters"] {
                Value::Null => json!({ "properties": {} }),
                schema @ Value::Object(_) => schema.clone(),
                _ => return wrong("has parameters that are not a JSON Schema; give an object"),
            };
            let kind = &parameters["type"];
            let allows_object = kind.as_array().is_some_and(|kinds| kinds.contains(&"object".into()));
            if !(kind.is_null() || kind == "object" || allows_object) {
                return wrong(&format!(r#"has parameters of type {kind}; make that "object""#));
            }
            parameters["type"] = "object".into();
            Ok(Self { name: name.into(), parameters, strict: function(tool)["strict"] == true })
        };
        tools.iter().zip(1..).map(read).collect()
    }
}

/// The part of a tool or of a call that has its name.
pub(crate) fn function(item: &Value) -> &Value {
    item.get("function").unwrap_or(item)
}
