//! The tools of any API as plain functions, which is all that a chat template takes, and their calls back again.

use std::collections::{HashMap, HashSet};

use pewter_engine::ToolChoice;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};
use crate::fields::{Fields, warn_once};

/// The namespace of the tools that name none.
const DEFAULT_NAMESPACE: &str = "functions";
/// It is repeated in each of its tools' names.
const MAX_NAMESPACE_BYTES: usize = 256;
/// Changes to all tools, or to a namespace's, each of which goes through the whole list.
const MAX_SWEEPS: usize = 1000;
/// The one parameter that stands for a custom tool's text.
const INPUT: &str = "input";
/// The type of the tool with which a model has its client look for more tools, and its name as a function.
pub(super) const SEARCH: &str = "tool_search";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Function,
    /// It takes free text.
    Custom,
    Search,
}

/// What a client calls a tool.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Name {
    pub namespace: Option<String>,
    pub name: String,
}

impl Name {
    /// From a call, or a reference to a tool.
    pub fn read(fields: &mut Fields) -> Result<Self> {
        Ok(Self { namespace: fields.take("namespace")?, name: fields.need("name")? })
    }

    pub fn plain(name: &str) -> Self {
        Self { namespace: None, name: name.into() }
    }

    /// Joined as agents join the names of an MCP server and its tool.
    fn flat(&self) -> String {
        match self.namespace.as_deref() {
            None | Some("" | DEFAULT_NAMESPACE) => self.name.clone(),
            Some(namespace) => {
                format!("{}__{}", namespace.strip_suffix("__").unwrap_or(namespace), self.name)
            }
        }
    }
}

struct Tool {
    name: Name,
    kind: Kind,
    /// Its `name` is what the model calls it.
    function: Value,
    is_offered: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    tools: Vec<Tool>,
    /// Places in `tools`, by the client's name and by the model's.
    by_name: HashMap<Name, usize>,
    by_function: HashMap<String, usize>,
    /// The names of those that only their API's own servers can run or describe.
    left_out: HashSet<String>,
    sweeps: usize,
}

impl Tools {
    /// Adds those in `holder`'s list `name`, and returns what the model calls them.
    pub fn add_all(&mut self, holder: &mut Fields, name: &str) -> Result<Vec<String>> {
        let added = holder.objects(name)?.map(|tool| self.add(tool?)).collect::<Result<Vec<_>>>()?;
        Ok(added.concat())
    }

    /// Adds a tool in any API's shape, in the place of an earlier one of its name.
    pub fn add(&mut self, mut tool: Fields) -> Result<Vec<String>> {
        if tool.peek("type") != "namespace" {
            return Ok(Vec::from_iter(self.add_one(tool, None, &mut None)?));
        }
        let namespace: String = tool.need("name")?;
        if namespace.len() > MAX_NAMESPACE_BYTES {
            let fault = format!("is longer than {MAX_NAMESPACE_BYTES} bytes; shorten it");
            return Err(tool.invalid("name", fault));
        }
        let about = tool.take::<String>("description")?.filter(|about| !about.is_empty());
        let mut about = about.map(|about| format!("About all {namespace} tools: {about}"));
        let members = tool.objects("tools")?;
        members
            .filter_map(|it| it.and_then(|it| self.add_one(it, Some(&namespace), &mut about)).transpose())
            .collect()
    }

    /// `about` is a namespace's description, which goes with its first tool.
    fn add_one(
        &mut self,
        mut tool: Fields,
        namespace: Option<&str>,
        about: &mut Option<String>,
    ) -> Result<Option<String>> {
        let stated = tool.take::<String>("type")?;
        let kind = match stated.as_deref() {
            None | Some("function") => Kind::Function,
            // That is what Anthropic calls a function.
            Some("custom") if tool.has("input_schema") => Kind::Function,
            Some("custom") => Kind::Custom,
            Some(SEARCH) if tool.peek("execution") == "client" => Kind::Search,
            Some(other) => {
                leave_out(other);
                self.left_out.extend(tool.take::<String>("name")?);
                return Ok(None);
            }
        };
        let mut tool = inner(tool, kind)?;
        let name = if kind == Kind::Search { SEARCH.into() } else { tool.need("name")? };
        let mut description = Vec::from_iter(tool.take::<String>("description")?);
        description.extend(about.take());
        let parameters = match kind {
            Kind::Custom => custom_parameters(&mut tool)?,
            _ => match tool.take::<Map<_, _>>("parameters")?.or(tool.take("input_schema")?) {
                Some(parameters) => parameters.into(),
                None => json!({ "type": "object", "properties": {} }),
            },
        };
        let name = Name { namespace: namespace.map(String::from), name };
        let place = *self.by_name.entry(name.clone()).or_insert(self.tools.len());
        let mut flat = self.function_name(&name);
        // Two tools' names may join to the same one.
        while *self.by_function.entry(flat.clone()).or_insert(place) != place {
            flat += &format!("_{place}");
        }
        let mut function = json!({ "name": flat });
        if !description.is_empty() {
            function["description"] = description.join("\n\n").into();
        }
        function["parameters"] = parameters;
        if tool.flag("strict")? {
            function["strict"] = true.into();
        }
        let tool = Tool { name, kind, function, is_offered: true };
        match self.tools.get_mut(place) {
            Some(earlier) => *earlier = tool,
            None => self.tools.push(tool),
        }
        Ok(Some(flat))
    }

    /// What the model calls a tool, even one that is no longer there.
    pub fn function_name(&self, name: &Name) -> String {
        let known =
            self.by_name.get(name).and_then(|&place| self.tools.get(place)?.function["name"].as_str());
        known.map_or_else(|| name.flat(), String::from)
    }

    /// The tool that the model has called.
    pub fn called(&self, function: &str) -> (Name, Kind) {
        let tool = self.by_function.get(function).map(|&place| &self.tools[place]);
        tool.map_or_else(|| (Name::plain(function), Kind::Function), |tool| (tool.name.clone(), tool.kind))
    }

    pub fn withdraw_all(&mut self) -> Result<()> {
        self.sweep(|_| true, false)
    }

    fn sweep(&mut self, applies: impl Fn(&Name) -> bool, is_offered: bool) -> Result<()> {
        self.sweeps += 1;
        if self.sweeps > MAX_SWEEPS {
            let message = format!(
                "the request changes whole sets of tools over {MAX_SWEEPS} times; send fewer changes"
            );
            return Err(ApiError::too_large(message));
        }
        for tool in self.tools.iter_mut().filter(|tool| applies(&tool.name)) {
            tool.is_offered = is_offered;
        }
        Ok(())
    }

    /// Offers or withdraws the tool, or the namespace's tools, that `reference` names.
    pub fn set_offered(&mut self, mut reference: Fields, is_offered: bool) -> Result<()> {
        let name = match reference.take::<String>("type")?.as_deref() {
            Some("namespace") => {
                let namespace = Some(reference.need("name")?);
                return self.sweep(|name| name.namespace == namespace, is_offered);
            }
            None | Some("function" | "tool_reference") => Name::read(&mut inner(reference, Kind::Function)?)?,
            Some("custom") => Name::read(&mut inner(reference, Kind::Custom)?)?,
            Some(SEARCH) => Name::plain(SEARCH),
            Some(_) => return Ok(()),
        };
        if let Some(&place) = self.by_name.get(&name) {
            self.tools[place].is_offered = is_offered;
        }
        Ok(())
    }

    /// Whether `tool` only names one that is known already.
    pub fn is_reference(tool: &Fields) -> bool {
        ["description", "parameters", "format", "tools"].iter().all(|name| !tool.has(name))
    }

    /// Hands over those that are offered, in the shape of chat completions.
    pub fn take_functions(&mut self) -> Vec<Value> {
        let offered = self.tools.iter_mut().filter(|tool| tool.is_offered);
        let wrap = |tool: &mut Tool| {
            Value::from_iter([("type", "function".into()), ("function", tool.function.take())])
        };
        offered.map(wrap).collect()
    }

    /// The choice of the tool that `choice` names.
    pub fn choose(&self, choice: &mut Fields) -> Result<ToolChoice> {
        let name = Name::read(choice)?;
        if self.by_name.contains_key(&name) {
            return Ok(ToolChoice::Named(self.function_name(&name)));
        }
        if self.left_out.contains(&name.name) {
            return Err(choice.unsupported("name", &name.name, ONLY_OWN));
        }
        // A choice need not say which namespace its tool is in.
        let namesake = self.tools.iter().find(|tool| name.namespace.is_none() && tool.name.name == name.name);
        Ok(ToolChoice::Named(self.function_name(namesake.map_or(&name, |tool| &tool.name))))
    }

    /// The `tool_choice` of either of OpenAI's APIs.
    pub fn openai_choice(&mut self, fields: &mut Fields) -> Result<ToolChoice> {
        if !fields.peek("tool_choice").is_object() {
            return mode(fields, "tool_choice");
        }
        let mut choice = fields.need_object("tool_choice")?;
        match choice.take::<String>("type")?.as_deref() {
            None | Some("function") => self.choose(&mut inner(choice, Kind::Function)?),
            Some("custom") => self.choose(&mut inner(choice, Kind::Custom)?),
            Some("allowed_tools") => {
                let mut allowed = choice.object("allowed_tools")?.unwrap_or(choice);
                self.withdraw_all()?;
                allowed.objects("tools")?.try_for_each(|tool| self.set_offered(tool?, true))?;
                mode(&mut allowed, "mode")
            }
            Some(other) => Err(choice.unsupported("type", other, ONLY_OWN)),
        }
    }
}

const ONLY_OWN: &str = "a tool that the request defines, as this server runs none itself";

fn mode(fields: &mut Fields, name: &str) -> Result<ToolChoice> {
    match fields.take::<String>(name)?.as_deref() {
        None | Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        Some(other) => Err(fields.unsupported(name, other, "auto, none, required or a function")),
    }
}

pub(super) fn leave_out(kind: &str) {
    let outcome = "which only its API's own servers have; the model is not told of it";
    warn_once("a request offers the tool", kind, outcome);
}

/// Chat completions nest a tool, a call or a choice under the name of its type, and the other APIs do not.
pub(super) fn inner(mut holder: Fields, kind: Kind) -> Result<Fields> {
    Ok(holder.object(if kind == Kind::Custom { "custom" } else { "function" })?.unwrap_or(holder))
}

fn custom_parameters(tool: &mut Fields) -> Result<Value> {
    let mut description = String::from("The tool's whole input, as plain text.");
    if let Some(mut format) = tool.object("format")?.filter(|format| format.peek("type") == "grammar") {
        let mut grammar = format.object("grammar")?.unwrap_or(format);
        let (syntax, definition): (String, String) = (grammar.need("syntax")?, grammar.need("definition")?);
        description += &format!(" It must match this {syntax} grammar:\n{}", definition.trim());
    }
    let input = json!({ "type": "string", "description": description });
    Ok(json!({ "type": "object", "properties": { INPUT: input }, "required": [INPUT] }))
}

/// A custom tool's text as the arguments of its function.
pub(super) fn custom_arguments(call: &mut Fields) -> Result<Value> {
    Ok(json!({ INPUT: call.need::<String>("input")? }).to_string().into())
}

/// The reverse. A model may have written JSON where the tool takes JSON as text.
pub(super) fn custom_input(arguments: &str) -> String {
    match serde_json::from_str::<Map<_, _>>(arguments).ok().and_then(|mut arguments| arguments.remove(INPUT))
    {
        Some(Value::String(text)) => text,
        Some(other) => other.to_string(),
        None => arguments.into(),
    }
}

/// Reads a custom tool's text out of arguments that are still being written.
#[derive(Default)]
pub(super) struct InputReader {
    /// Where the unread rest of the string starts, once it has begun.
    next: Option<usize>,
}

impl InputReader {
    /// What `arguments`, which has grown since the last call, adds to the text.
    pub fn read(&mut self, arguments: &str) -> String {
        let opening = ["{", "\"", INPUT, "\"", ":", "\""];
        let opened = || opening.iter().try_fold(arguments, |rest, part| rest.trim_start().strip_prefix(part));
        let Some(start) = self.next.or_else(|| Some(arguments.len() - opened()?.len())) else {
            return String::new();
        };
        let (rest, mut end) = (&arguments.as_bytes()[start..], 0);
        loop {
            let length = match rest[end..] {
                [] | [b'"', ..] => break,
                // The first half of a surrogate pair means nothing alone.
                [b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', ..] => 12,
                [b'\\', b'u', ..] => 6,
                [b'\\', ..] => 2,
                _ => 1,
            };
            if end + length > rest.len() {
                break;
            }
            end += length;
        }
        let text = serde_json::from_slice(&[b"\"", &rest[..end], b"\""].concat());
        self.next = Some(start + if text.is_ok() { end } else { 0 });
        text.unwrap_or_default()
    }
}
