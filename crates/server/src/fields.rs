//! Takes a JSON object apart field by field, so that each complaint names its field. Null is absence.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Mutex;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::body::Tally;
use crate::error::{ApiError, Result};
use crate::models::lock;

/// Fields of the published APIs, llama.cpp and vLLM that would change a reply. One that a route has not
/// taken is refused, unless it is empty or false, or has the value here, with which it does nothing.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("add_generation_prompt", "true"),
    ("allowed_token_ids", ""),
    ("audio", ""),
    ("background", ""),
    ("bad_words", ""),
    ("best_of", "1"),
    ("chat_template", ""),
    ("container", ""),
    ("conversation", ""),
    ("documents", ""),
    ("dry_multiplier", "0"),
    ("dynatemp_range", "0"),
    ("echo", ""),
    ("function_call", "\"none\""),
    ("functions", ""),
    ("grammar", ""),
    ("guided_choice", ""),
    ("guided_grammar", ""),
    ("guided_json", ""),
    ("guided_regex", ""),
    ("image_data", ""),
    ("images", ""),
    ("include_stop_str_in_output", ""),
    ("instructions", ""),
    ("json_schema", ""),
    ("length_penalty", "1"),
    ("logprobs", ""),
    ("lora", ""),
    ("max_new_tokens", ""),
    ("max_tokens", ""),
    ("min_tokens", "0"),
    ("mirostat", "0"),
    ("modalities", "[\"text\"]"),
    ("moderation", ""),
    ("n", "1"),
    ("n_predict", "-1"),
    ("n_probs", "0"),
    ("previous_response_id", ""),
    ("prompt", ""),
    ("prompt_logprobs", ""),
    ("repeat_last_n", "64"),
    ("response_format", "{\"type\":\"text\"}"),
    ("samplers", ""),
    ("stop", ""),
    ("stop_token_ids", ""),
    ("structured_outputs", ""),
    ("suffix", ""),
    ("system", ""),
    ("tfs_z", "1"),
    ("tools", ""),
    ("top_a", "0"),
    ("top_n_sigma", "-1"),
    ("truncate_prompt_tokens", ""),
    ("typical_p", "1"),
    ("use_beam_search", ""),
    ("xtc_probability", "0"),
];

/// Labels, and hints on storage, billing, speed and style, or on what to drop from a prompt, which is never cut.
const HARMLESS: &[&str] = &[
    "cache_control",
    "cache_prompt",
    "client_metadata",
    "context_management",
    "inference_geo",
    "max_tool_calls",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "speed",
    "store",
    "stream_options",
    "truncation",
    "user",
    "verbosity",
];

/// Clients choose the names, so only so many are remembered and shown.
const MAX_WARNINGS: usize = 64;

pub(crate) struct Fields {
    path: String,
    map: Map<String, Value>,
    /// What the whole request has held so far.
    tally: Rc<Cell<Tally>>,
}

impl Fields {
    pub fn root(map: Map<String, Value>, tally: Tally) -> Self {
        Self { path: String::new(), map, tally: Rc::new(tally.into()) }
    }

    /// Lets `translate` take what it knows, and [finishes](Self::finish).
    pub fn translate<T>(mut self, translate: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let translated = translate(&mut self)?;
        self.finish().map(|()| translated)
    }

    fn nested(path: String, value: Value, tally: &Rc<Cell<Tally>>) -> Result<Self> {
        match value {
            Value::Object(map) => Ok(Self { path, map, tally: tally.clone() }),
            _ => Err(ApiError::invalid(&path, format!("`{path}` must be an object"))),
        }
    }

    pub fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    fn complain(&self, code: &'static str, name: &str, fault: impl Display) -> ApiError {
        let path = self.path_of(name);
        ApiError::bad_request(code, format!("`{path}` {fault}")).about(path)
    }

    /// `fault` continues a sentence that starts with the field.
    pub fn invalid(&self, name: &str, fault: impl Display) -> ApiError {
        self.complain("invalid_value", name, fault)
    }

    pub fn missing(&self, name: &str) -> ApiError {
        self.complain("missing_required_parameter", name, "is missing; add it")
    }

    pub fn refuse(&self, name: &str) -> ApiError {
        self.complain("unsupported_parameter", name, "is not supported here; leave it out")
    }

    pub fn refuse_for(&self, name: &str, instead: &str) -> ApiError {
        self.complain("unsupported_parameter", name, format!("is not supported here; use `{instead}`"))
    }

    /// For a `value` of a field that may have only `supported` ones.
    pub fn unsupported(&self, name: &str, value: &str, supported: &str) -> ApiError {
        let value: String = value.chars().take(64).collect();
        let fault = format!("is {value:?}, which is not supported; use {supported}");
        self.complain("unsupported_value", name, fault)
    }

    /// Reads these as numbers or booleans, which a form has as text. Other text stays, to be refused when taken.
    pub fn unquote(&mut self, names: &[&str]) {
        for (_, value) in self.map.iter_mut().filter(|(name, _)| names.contains(&name.as_str())) {
            if let Some(Ok(parsed @ (Value::Number(_) | Value::Bool(_)))) =
                value.as_str().map(serde_json::from_str)
            {
                *value = parsed;
            }
        }
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    pub fn has(&self, name: &str) -> bool {
        !self.peek(name).is_null()
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.map.remove(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let taken = self.value(name).map(serde_json::from_value).transpose();
        taken.map_err(|error| self.invalid(name, format!("is wrong: {error}")))
    }

    pub fn need<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.take(name)?.unwrap_or(false))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(self
                    .invalid(name, format!("is {value}; make it from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// What the field's text stands for among `choices`.
    pub fn one_of<T: Clone>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.take::<String>(name)? else { return Ok(None) };
        if let Some((_, meaning)) = choices.iter().find(|(known, _)| *known == text) {
            return Ok(Some(meaning.clone()));
        }
        let names = Vec::from_iter(choices.iter().map(|(known, _)| *known));
        let (last, others) = names.split_last().expect("there are choices");
        Err(self.unsupported(name, &text, &format!("{} or {last}", others.join(", "))))
    }

    pub fn object(&mut self, name: &str) -> Result<Option<Self>> {
        self.value(name).map(|value| Self::nested(self.path_of(name), value, &self.tally)).transpose()
    }

    /// Counts `json`, which this field holds or stands for, against the request's limits before it is parsed.
    pub fn count(&self, name: &str, json: &[u8]) -> Result<()> {
        let path = self.path_of(name);
        let tally = self.tally.get().add(&format!("`{path}`"), json);
        tally.map(|tally| self.tally.set(tally)).map_err(|error| error.about(path))
    }

    pub fn need_object(&mut self, name: &str) -> Result<Self> {
        self.object(name)?.ok_or_else(|| self.missing(name))
    }

    /// A list of objects, which is empty if it is absent.
    pub fn objects(&mut self, name: &str) -> Result<impl Iterator<Item = Result<Self>> + use<>> {
        let items = match self.value(name) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.invalid(name, "must be a list")),
        };
        Ok(self.objects_of(name, items))
    }

    /// The same for `items` that stand for this field.
    pub fn objects_of(&self, name: &str, items: Vec<Value>) -> impl Iterator<Item = Result<Self>> + use<> {
        let (path, tally) = (self.path_of(name), self.tally.clone());
        items
            .into_iter()
            .enumerate()
            .map(move |(index, item)| Self::nested(format!("{path}[{index}]"), item, &tally))
    }

    /// The fields that nobody took.
    pub fn into_value(self) -> Value {
        self.map.into()
    }

    /// Deals with the fields that nobody took. Clients add new ones all the time, so one that is not known
    /// to matter gets a warning and not a refusal.
    pub fn finish(self) -> Result<()> {
        for (name, value) in self.map.iter().filter(|(_, value)| !value.is_null()) {
            match UNSUPPORTED.iter().find(|(known, _)| known == name) {
                Some((_, neutral)) if does_nothing(value, neutral) => {}
                Some(_) => return Err(self.refuse(name)),
                None if HARMLESS.contains(&name.as_str()) => {}
                None => warn_once("a request has the unknown field", name, "which is ignored"),
            }
        }
        Ok(())
    }
}

fn does_nothing(value: &Value, neutral: &str) -> bool {
    let neutral = serde_json::from_str(neutral).unwrap_or(Value::Bool(false));
    match value {
        Value::Number(number) => number.as_f64() == neutral.as_f64(),
        Value::String(text) if text.is_empty() => true,
        Value::Array(items) if items.is_empty() => true,
        Value::Object(fields) if fields.is_empty() => true,
        _ => *value == neutral,
    }
}

/// Warns of a `name` that a client chose, between the two halves of a sentence.
pub(crate) fn warn_once(before: &'static str, name: &str, after: &str) {
    static SEEN: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());
    let name: String = name.chars().take(64).collect();
    let mut seen = lock(&SEEN);
    if seen.len() < MAX_WARNINGS && seen.insert((before, name.clone())) {
        tracing::warn!("{before} {name:?}, {after}");
    }
}
