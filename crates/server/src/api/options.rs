//! The fields that every API which generates has, as standard or as an extension.

use std::collections::BTreeMap;
use std::mem::replace;

use pewter_engine::{Effort, Format, Prompt, Request, SamplingOptions};
use serde_json::{Map, Value};

use super::openai::describe;
use crate::error::Result;
use crate::fields::Fields;
use crate::job::{Ask, NO_PROMPT};

/// The most replies to one request.
pub(super) const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASES: usize = 1024;

/// A request for `prompt` with the sampling fields.
pub(super) fn request(fields: &mut Fields, prompt: Prompt) -> Result<Request> {
    let repetition_penalty = fields.within("repetition_penalty", SamplingOptions::REPEAT_PENALTIES)?;
    let repeat_penalty = fields.within("repeat_penalty", SamplingOptions::REPEAT_PENALTIES)?;
    let seed = fields.within("seed", i128::from(i64::MIN)..=i128::from(u64::MAX))?;
    let sampling = SamplingOptions {
        temperature: fields.within("temperature", SamplingOptions::TEMPERATURES)?,
        // -1 is vLLM's way to keep all.
        top_k: fields.within("top_k", -1..=i64::from(u32::MAX))?.map(|count| count.max(0) as u32),
        top_p: fields.within("top_p", 0.0..=1.0)?,
        min_p: fields.within("min_p", 0.0..=1.0)?,
        repeat_penalty: repeat_penalty.or(repetition_penalty),
        presence_penalty: fields.within("presence_penalty", SamplingOptions::USE_PENALTIES)?,
        frequency_penalty: fields.within("frequency_penalty", SamplingOptions::USE_PENALTIES)?,
        logit_bias: logit_bias(fields)?,
        // -1 is llama.cpp's way to ask for a new one.
        seed: seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
    };
    Ok(Request { sampling, ..Request::new(prompt) })
}

fn logit_bias(fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let biases: BTreeMap<String, f32> = fields.take("logit_bias")?.unwrap_or_default();
    let wrong = |fault: String| fields.invalid("logit_bias", fault);
    if biases.len() > MAX_BIASES {
        return Err(wrong(format!("has {} tokens; give at most {MAX_BIASES}", biases.len())));
    }
    let entry = |(token, bias): (String, f32)| match token.parse() {
        Ok(token) if bias.abs() <= 100.0 => Ok((token, bias)),
        _ => Err(wrong(format!("maps {token:?} to {bias}; map token ids to -100 to 100"))),
    };
    biases.into_iter().map(entry).collect()
}

/// The engine clamps a limit that the context has no room for.
pub(super) fn max_tokens(fields: &mut Fields, name: &str) -> Result<Option<usize>> {
    match fields.take::<i64>(name)? {
        None => Ok(None),
        // llama.cpp's way to ask for no limit.
        Some(-1) => Ok(Some(usize::MAX)),
        Some(limit @ 0..) => Ok(Some(usize::try_from(limit).unwrap_or(usize::MAX))),
        Some(limit) => Err(fields.invalid(name, format!("is {limit}; make it positive"))),
    }
}

pub(super) fn stop(fields: &mut Fields, name: &str) -> Result<Vec<String>> {
    let stops: Vec<String> = match fields.peek(name) {
        Value::String(_) => vec![fields.need(name)?],
        _ => fields.take(name)?.unwrap_or_default(),
    };
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
        return Err(fields
            .invalid(name, format!("must hold up to {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes")));
    }
    Ok(stops)
}

/// An object whose `type` names a format. The schema is in it, or in its `json_schema`.
pub(super) fn format(fields: &mut Fields, name: &str) -> Result<Format> {
    let Some(mut format) = fields.object(name)? else { return Ok(Format::Text) };
    match format.need::<String>("type")?.as_str() {
        "text" => Ok(Format::Text),
        "json_object" => Ok(schema(&mut format)?.unwrap_or(Format::Json)),
        "json_schema" => {
            let mut holder = format.object("json_schema")?.unwrap_or(format);
            schema(&mut holder)?.ok_or_else(|| holder.missing("schema"))
        }
        other => Err(format.unsupported("type", other, "text, json_object or json_schema")),
    }
}

fn schema(fields: &mut Fields) -> Result<Option<Format>> {
    Ok(fields.take::<Map<_, _>>("schema")?.map(|schema| Format::Schema(Value::Object(schema))))
}

/// How much to reason, in the fields of OpenAI, Anthropic, OpenRouter, DeepSeek, Qwen, Ollama, vLLM and llama.cpp.
/// A switch overrides what an effort implies.
pub(super) fn reasoning(fields: &mut Fields, request: &mut Request) -> Result<()> {
    effort(fields, "reasoning_effort", request)?;
    for name in ["thinking_budget", "thinking_budget_tokens", "thinking_token_budget", "reasoning_budget"] {
        budget(fields, name, request)?;
    }
    let mut switch = None;
    for name in ["reasoning", "thinking", "think", "enable_thinking"] {
        match fields.peek(name) {
            Value::String(_) => effort(fields, name, request)?,
            Value::Object(_) => {
                let mut settings = fields.need_object(name)?;
                effort(&mut settings, "effort", request)?;
                budget(&mut settings, "budget_tokens", request)?;
                budget(&mut settings, "max_tokens", request)?;
                switch = match settings.take::<String>("type")?.as_deref() {
                    Some("enabled") => Some(true),
                    Some("disabled") => Some(false),
                    None | Some("adaptive" | "between_tools") => settings.take("enabled")?.or(switch),
                    Some(other) => {
                        return Err(settings.unsupported("type", other, "enabled, disabled or adaptive"));
                    }
                };
            }
            _ => switch = fields.take(name)?.or(switch),
        }
    }
    request.think = switch.or(request.think);
    Ok(())
}

/// Any effort but the least two also switches reasoning on.
pub(super) fn effort(fields: &mut Fields, name: &str, request: &mut Request) -> Result<()> {
    request.effort = match fields.take::<String>(name)?.as_deref() {
        None => return Ok(()),
        Some("none" | "minimal") => None,
        Some("low") => Some(Effort::Low),
        Some("medium") => Some(Effort::Medium),
        Some("high" | "xhigh" | "max") => Some(Effort::High),
        Some(other) => {
            return Err(fields.unsupported(name, other, "none, minimal, low, medium, high, xhigh or max"));
        }
    };
    request.think = Some(request.effort.is_some());
    Ok(())
}

fn budget(fields: &mut Fields, name: &str, request: &mut Request) -> Result<()> {
    request.think_budget = max_tokens(fields, name)?.or(request.think_budget);
    Ok(())
}

/// Asks for `n` replies to `request`'s prompt.
pub(super) fn ask(fields: &mut Fields, mut request: Request, n: usize) -> Result<Ask> {
    let (stream, prompts) = (fields.flag("stream")?, vec![replace(&mut request.prompt, NO_PROMPT)]);
    request.stream_calls = stream;
    let (model, ignore_eos) = (fields.take("model")?, fields.flag("ignore_eos")?);
    Ok(Ask { model, request, prompts, n, ignore_eos, stream, describe })
}
