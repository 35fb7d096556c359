//! What the dialects share in reading a call: its tool, its arguments as JSON, and the checks that make it one.

use serde_json::{Map, Value};

use super::json;
use super::reader::{Mismatch, Read, Reader, require};
use super::types::Types;
use crate::{Tool, ToolCall};

/// A call that is being read. Its arguments are in the reader's output, without their last brace, so that a call
/// which is broken off never looks whole.
pub(crate) struct Call<'a> {
    pub tool: &'a Tool,
    pub types: Types<'a>,
    pub keys: Vec<String>,
}

impl<'a> Call<'a> {
    pub fn new(tools: &'a [Tool], name: &str) -> Read<Self> {
        let name = name.trim();
        // Some models put a namespace first, or change the case.
        let bare = name.strip_prefix("functions.").unwrap_or(name);
        let mut alike = tools.iter().filter(|tool| !tool.strict && tool.name.eq_ignore_ascii_case(bare));
        let exact = tools.iter().find(|tool| tool.name == name);
        let tool = exact.or_else(|| alike.next().filter(|_| alike.next().is_none())).ok_or(Mismatch)?;
        Ok(Self { tool, types: Types::new(&tool.parameters, tool.strict), keys: Vec::new() })
    }

    /// Notes an argument. The call is streamed once none that it needs can be missing.
    pub fn begin(&mut self, reader: &mut Reader, key: &str) {
        self.keys.push(key.into());
        if self.types.completeness(&self.keys).all(|is_complete| is_complete) {
            reader.out.announce(&self.tool.name, reader.at);
        }
    }

    /// Reads the arguments as an object, or as a string that holds one.
    pub async fn arguments(&mut self, reader: &mut Reader) -> Read {
        reader.blank().await;
        let types = self.types.clone();
        if reader.sees("{").await {
            return json::members(reader, &types, 0, |reader, key| self.begin(reader, key)).await;
        }
        if !reader.take("null").await {
            let text = json::text(reader).await?;
            let json = json::parse_object(if text.trim().is_empty() { "{}" } else { &text }, &types)?;
            reader.out.write(&json[..json.len() - 1]);
        }
        Ok(())
    }

    pub fn finish(self, reader: &mut Reader) -> Read {
        let end = if reader.out.json().is_empty() { "{}" } else { "}" };
        let members: Map<_, _> =
            serde_json::from_str(&[reader.out.json(), end].concat()).map_err(|_| Mismatch)?;
        let keys = Vec::from_iter(members.keys().cloned());
        let plain = |(key, value)| match value {
            Value::String(text) => (key, text),
            other => (key, other.to_string()),
        };
        let types = self.types.narrowed(&Vec::from_iter(members.into_iter().map(plain)));
        require(types.completeness(&keys).any(|is_complete| is_complete))?;
        reader.out.write(end);
        let arguments = reader.out.take_json();
        reader.out.call(ToolCall { name: self.tool.name.clone(), arguments });
        reader.out.settled = reader.at;
        Ok(())
    }
}

/// Whether anything but the JSON itself says that a call is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framing {
    Tagged,
    /// Then its name must come first, and it must have arguments. Other JSON is not waited for.
    Bare,
}

/// Reads `{"name": ..., "arguments": ...}`, or several, in a list or not.
pub(crate) async fn json_calls(reader: &mut Reader, tools: &[Tool], framing: Framing) -> Read {
    let is_list = reader.word("[").await;
    loop {
        json_call(reader, tools, framing).await?;
        // A brace too many is a common slip.
        while framing == Framing::Tagged && reader.word("}").await {}
        let end = reader.at;
        let has_separator = reader.word(",").await || reader.word(";").await;
        reader.blank().await;
        if !((has_separator || framing == Framing::Tagged) && reader.sees("{").await) {
            reader.at = end;
            break;
        }
    }
    if is_list {
        reader.word("]").await;
    }
    Ok(())
}

async fn json_call(reader: &mut Reader, tools: &[Tool], framing: Framing) -> Read {
    require(reader.word("{").await)?;
    let (start, mut call, mut early, mut has_arguments) = (reader.at, None::<Call>, None, false);
    loop {
        match (json::key(reader).await?.as_str(), &mut call) {
            ("name", None) => call = Some(Call::new(tools, &json::text(reader).await?)?),
            ("arguments" | "parameters", call) if !has_arguments => {
                has_arguments = true;
                if let Some(call) = call {
                    require(!call.tool.strict || is_enforced(&reader.text[start..reader.at], call.tool))?;
                    call.arguments(reader).await?;
                } else {
                    require(framing == Framing::Tagged)?;
                    early = Some(reader.at);
                    json::skip(reader).await?;
                }
            }
            ("type", _) => require(json::text(reader).await? == "function")?,
            ("id", call) if call.is_some() || framing == Framing::Tagged => json::skip(reader).await?,
            // Any other key would be lost, and probably is an argument out of place.
            _ => return Err(Mismatch),
        }
        let has_comma = reader.word(",").await;
        if reader.word("}").await {
            break;
        }
        if !has_comma {
            // Only the last brace is missing, if a tag or the end of the reply follows.
            reader.blank().await;
            require(
                has_arguments && (reader.sees_any(&["<", "]", "`"]).await || reader.is_finished().await),
            )?;
            break;
        }
    }
    let mut call = call.filter(|_| has_arguments || framing == Framing::Tagged).ok_or(Mismatch)?;
    if let Some(arguments) = early {
        require(!call.tool.strict)?;
        let end = std::mem::replace(&mut reader.at, arguments);
        call.arguments(reader).await?;
        reader.at = end;
    }
    call.finish(reader)
}

/// What a grammar looks for in free text, so as to enforce the arguments that follow.
pub(crate) fn head_pattern(name: &str) -> String {
    format!(r#""name"\s*:\s*{name}\s*,\s*"(arguments|parameters)"\s*:"#)
}

/// Whether [`head_pattern`] ends `head`.
fn is_enforced(head: &str, tool: &Tool) -> bool {
    let squeezed = |text: &str| String::from_iter(text.split_whitespace());
    let (head, name) = (squeezed(head), squeezed(&json::quote(&tool.name)));
    ["arguments", "parameters"].iter().any(|key| head.ends_with(&format!(r#""name":{name},"{key}":"#)))
}
