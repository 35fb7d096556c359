//! `generate --batch`: a file of requests, as JSON Lines or as a JSON array.

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use pewter_engine::{Attachment, Chat, Format, MediaKind, Prompt, Request, TextModel};
use serde_json::{Deserializer, Value, from_value, json};

use super::{Generate, lead_with, read_to_json};
use crate::cli::failure::{Failure, Result};
use crate::cli::in_order::in_order;
use crate::cli::input::{self, Line, Lines};
use crate::cli::{media, terminal};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Answers each line. `defaults` holds the command's options.
pub fn run(
    lines: Lines,
    command: &Generate,
    defaults: &Request,
    model: &TextModel,
    load: Duration,
) -> Result {
    let name = lines.name.clone();
    let (lines, unit) = requests(&name, lines)?;
    // One at a time, as templates and schemas take large stacks, and pictures much memory. Replies run together.
    let starting = Mutex::new(());
    let answer = |line: Line, is_stopped: &dyn Fn() -> bool| {
        let text = line.text.map_err(|fault| format!("it {fault}"));
        let result = text.and_then(|text| request(&text, command, defaults)).and_then(|request| {
            let (turn, stops) = (starting.lock(), &mut || is_stopped());
            let mut reply = model.generate_unless(&request, stops).map_err(|error| error.to_string())?;
            drop(turn);
            read_to_json(&mut reply, model.engine().device(), load, stops).map_err(message)
        });
        (line.number, result)
    };
    let (mut printed, mut cut, mut failed, mut first_error) = (0, 0, 0, None);
    let gap = |number| Some((number, Err("it was interrupted; send it again".to_owned())));
    in_order(lines, answer, gap, |(number, result)| {
        let output = result.unwrap_or_else(|cause| {
            let error = format!("{unit} {number}: {cause}");
            failed += 1;
            first_error.get_or_insert_with(|| error.clone());
            json!({ "error": error, "line": number })
        });
        cut += usize::from(output["finish_reason"] == "length");
        printed += 1;
        terminal::print_line(output)
    })?;
    if printed == 0 {
        tracing::warn!("{name} holds no requests");
    }
    if cut > 0 {
        tracing::warn!("{cut} of {printed} replies were cut; raise -n, max_tokens or -c for more");
    }
    let failure =
        |first| Failure::Failed(format!("{failed} of {printed} requests in {name} failed, first {first}"));
    first_error.map(failure).map_or(Ok(()), Err)
}

type Requests = Box<dyn Iterator<Item = Result<Line>> + Send>;

/// Each request as one line, and what their numbers count. JSON Lines are handed on as they arrive. An array, or
/// objects that are spread over lines as `jq` prints them, are read whole first.
fn requests(name: &str, lines: Lines) -> Result<(Requests, &'static str)> {
    let is_blank = |line: &Line| line.text.as_ref().is_ok_and(|text| text.trim().is_empty());
    let mut lines = lines.filter(move |line| !line.as_ref().is_ok_and(is_blank)).peekable();
    let first = lines.peek().and_then(|line| line.as_ref().ok()?.text.as_deref().ok()).map(str::trim);
    if !first.is_some_and(|text| text.starts_with('[') || text == "{") {
        return Ok((Box::new(lines), "line"));
    }
    let (mut whole, mut last) = (String::new(), 1);
    for line in lines {
        let Line { number, text } = line?;
        // With its blank lines, so that an error gives the file's own line.
        whole.extend(std::iter::repeat_n('\n', number - std::mem::replace(&mut last, number)));
        whole += &text.map_err(|fault| Failure::Failed(format!("line {number} of {name} {fault}")))?;
        if whole.len() as u64 > input::MAX_BYTES {
            return Err(Failure::Failed(format!(
                "{name} is JSON of over {} MiB; write one request on each line, as `jq -c '.[]'` does",
                input::MAX_BYTES >> 20
            )));
        }
    }
    let values: serde_json::Result<Vec<Value>> = Deserializer::from_str(&whole).into_iter().collect();
    let mut values =
        values.map_err(|error| Failure::Failed(format!("{name} is not valid JSON: {error}; correct it")))?;
    if let [Value::Array(items)] = &mut values[..] {
        values = std::mem::take(items);
    }
    let lines =
        values.into_iter().zip(1..).map(|(value, number)| Ok(Line { number, text: Ok(value.to_string()) }));
    Ok((Box::new(lines), "request"))
}

fn request(line: &str, command: &Generate, defaults: &Request) -> std::result::Result<Request, String> {
    const EXAMPLE: &str = r#"write {"prompt": "..."} or {"messages": [...]} on one line"#;
    let mut fields = match serde_json::from_str(line) {
        Ok(Value::Object(fields)) => fields,
        Ok(_) => return Err(format!("not a JSON object; {EXAMPLE}")),
        Err(error) => {
            let cause = error.to_string().replace("line 1 column", "column");
            return Err(format!("not valid JSON: {cause}; {EXAMPLE}"));
        }
    };
    fields.retain(|_, value| !value.is_null());
    let (mut attachments, mut in_messages) = (defaults.attachments.clone(), Vec::new());
    for kind in MediaKind::ALL {
        let paths = match fields.remove(kind.part_type()) {
            Some(Value::Array(paths)) => paths,
            path => Vec::from_iter(path),
        };
        for path in &paths {
            attachments.push(attachment(kind, path)?);
        }
    }
    let mut prompt = match (fields.remove("prompt"), fields.remove("messages")) {
        (Some(Value::String(text)), None) if !text.is_empty() || !attachments.is_empty() => {
            command.prompt_of(text)
        }
        (Some(_), None) => return Err("the prompt is empty or not a string; give it some text".into()),
        (None, Some(messages)) => {
            let mut chat =
                Chat::from_json(json!({ "messages": messages })).map_err(|error| error.to_string())?;
            chat.messages.iter().try_for_each(check_role)?;
            let is_system = |message: &Value| message["role"] == "system" || message["role"] == "developer";
            let lacks_system = chat.messages.first().is_some_and(|first| !is_system(first));
            if let Some(system) = command.system.as_ref().filter(|_| lacks_system) {
                chat.messages.insert(0, json!({ "role": "system", "content": system }));
            }
            for part in chat.messages.iter().filter_map(|message| message["content"].as_array()).flatten() {
                in_messages.extend(
                    MediaKind::of_part(part).map(|kind| attachment(kind, &part["path"])).transpose()?,
                );
            }
            Prompt::Chat(chat)
        }
        _ => return Err(format!("there must be either a prompt or messages; {EXAMPLE}")),
    };
    lead_with(&attachments, &mut prompt);
    attachments.append(&mut in_messages);
    let mut request = Request { prompt, attachments, ..defaults.clone() };
    for (key, value) in fields {
        let sampling = &mut request.sampling;
        let set = match key.as_str() {
            "max_tokens" => from_value(whole(value)).map(|value| request.max_tokens = value),
            "temperature" => from_value(value).map(|value| sampling.temperature = value),
            "top_k" => from_value(whole(value)).map(|value| sampling.top_k = value),
            "top_p" => from_value(value).map(|value| sampling.top_p = value),
            "min_p" => from_value(value).map(|value| sampling.min_p = value),
            "repeat_penalty" => from_value(value).map(|value| sampling.repeat_penalty = value),
            "seed" => from_value(whole(value)).map(|value| sampling.seed = value),
            "stop" if value.is_string() => from_value(value).map(|value| request.stop = vec![value]),
            "stop" => from_value(value).map(|value| request.stop = value),
            "schema" => from_value(value).map(|value| request.format = Format::Schema(value)),
            _ => {
                return Err(format!(
                    "{key:?} is not a field of a request; use max_tokens, temperature, top_k, top_p, min_p, \
                     repeat_penalty, seed, stop, schema, image or audio"
                ));
            }
        };
        set.map_err(|error| format!("{key} is wrong: {error}; correct it"))?;
    }
    Ok(request)
}

/// A template drops a role that it does not know, or shows it to the model as it is. Some have roles of their own.
fn check_role(message: &Value) -> std::result::Result<(), String> {
    let role = message["role"].as_str().unwrap_or_default();
    let letters = role.trim_matches(|character: char| !character.is_alphanumeric());
    match ROLES.into_iter().find(|known| known.eq_ignore_ascii_case(letters)) {
        Some(known) if known != role => Err(format!("a message has the role {role:?}; write {known:?}")),
        _ => Ok(()),
    }
}

/// pandas writes 30 as 30.0 in a column that has gaps. From 2⁵³ on, such a number may have been rounded.
fn whole(value: Value) -> Value {
    let is_exact = |number: &f64| number.fract() == 0.0 && (0.0..2f64.powi(53)).contains(number);
    value.as_f64().filter(is_exact).map_or(value, |number| (number as u64).into())
}

fn attachment(kind: MediaKind, path: &Value) -> std::result::Result<Attachment, String> {
    let name = kind.part_type();
    let path = path.as_str().ok_or_else(|| {
        format!(r#"an {name} has no path; write "{name}": "FILE", or the part {{"type": "{name}", "path": "FILE"}}"#)
    })?;
    media::read(kind, Path::new(path)).map_err(message)
}

fn message(failure: Failure) -> String {
    match failure {
        Failure::Failed(message) | Failure::Usage(message) => message,
        Failure::ClosedPipe => unreachable!("reading prints nothing"),
    }
}
