//! `generate --batch`: a JSON Lines file of requests.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use pewter_engine::{Attachment, Chat, Format, MediaKind, Prompt, Request, TextModel};
use serde_json::{Value, from_value, json};

use super::{Generate, lead_with, read_to_json};
use crate::cli::failure::{Failure, Result};
use crate::cli::{input, media, terminal};

/// As many requests as share one step of the model.
const THREADS: usize = 32;

pub struct Batch {
    name: String,
    /// Those that are not blank, with their numbers.
    lines: Vec<(usize, Vec<u8>)>,
}

impl Batch {
    pub fn read(file: &Path) -> Result<Self> {
        let bytes = input::bytes(file)?;
        let lines = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).split(|&byte| byte == b'\n');
        let lines = (1..).zip(lines).filter(|(_, line)| !line.trim_ascii().is_empty());
        Ok(Self {
            name: input::name(file),
            lines: lines.map(|(number, line)| (number, line.into())).collect(),
        })
    }

    /// Prints each result once those before it are printed. `defaults` holds the command's options.
    pub fn run(&self, command: &Generate, defaults: &Request, model: &TextModel, load: Duration) -> Result {
        let (next, stopped) = (AtomicUsize::new(0), AtomicBool::new(false));
        let is_stopped = || stopped.load(Ordering::Relaxed);
        let answer = |line: &[u8]| {
            let request = request(line, command, defaults)?;
            let reply = model.generate(&request);
            (reply.and_then(|mut reply| read_to_json(&mut reply, model.engine().device(), load, is_stopped)))
                .map_err(|error| error.to_string())
        };
        let work = |results: mpsc::Sender<_>| {
            while !is_stopped() {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some((_, line)) = self.lines.get(index) else { break };
                // Nobody listens once the output is closed.
                let _ = results.send((index, answer(line)));
            }
        };
        std::thread::scope(|scope| {
            let (sender, results) = mpsc::channel();
            let started = (0..THREADS.min(self.lines.len())).try_for_each(|_| {
                let (sender, work) = (sender.clone(), &work);
                std::thread::Builder::new().spawn_scoped(scope, move || work(sender)).map(drop)
            });
            drop(sender);
            let started = started.map_err(|error| Failure::Failed(format!("cannot start a thread: {error}")));
            let printed = started.and_then(|()| self.print(results));
            stopped.store(true, Ordering::Relaxed);
            printed
        })
    }

    fn print(&self, results: mpsc::Receiver<(usize, std::result::Result<Value, String>)>) -> Result {
        let (mut early, mut printed, mut cut, mut failed) = (BTreeMap::new(), 0, 0, Vec::new());
        for (index, result) in results {
            early.insert(index, result);
            while let Some(result) = early.remove(&printed) {
                let (number, _) = self.lines[printed];
                let output = result.unwrap_or_else(|cause| {
                    let error = format!("line {number}: {cause}");
                    failed.push(error.clone());
                    json!({ "error": error, "line": number })
                });
                cut += usize::from(output["finish_reason"] == "length");
                terminal::print_line(output)?;
                printed += 1;
            }
        }
        if cut > 0 {
            tracing::warn!("{cut} of {printed} replies were cut; raise -n, max_tokens or -c for more");
        }
        match failed.first() {
            Some(first) => Err(Failure::Failed(format!(
                "{} of {printed} requests in {} failed, first {first}",
                failed.len(),
                self.name
            ))),
            None => Ok(()),
        }
    }
}

fn request(line: &[u8], command: &Generate, defaults: &Request) -> std::result::Result<Request, String> {
    const EXAMPLE: &str = r#"write {"prompt": "..."} or {"messages": [...]} on one line"#;
    let mut fields = match serde_json::from_slice(line) {
        Ok(Value::Object(fields)) => fields,
        Ok(_) => return Err(format!("not a JSON object; {EXAMPLE}")),
        Err(error) => {
            let cause = error.to_string().replace("line 1 column", "column");
            return Err(format!("not valid JSON: {cause}; {EXAMPLE}"));
        }
    };
    fields.retain(|_, value| !value.is_null());
    let (mut attachments, mut in_messages) = (defaults.attachments.clone(), Vec::new());
    for kind in [MediaKind::Picture, MediaKind::Sound] {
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
            "max_tokens" => from_value(value).map(|value| request.max_tokens = value),
            "temperature" => from_value(value).map(|value| sampling.temperature = value),
            "top_k" => from_value(value).map(|value| sampling.top_k = value),
            "top_p" => from_value(value).map(|value| sampling.top_p = value),
            "min_p" => from_value(value).map(|value| sampling.min_p = value),
            "repeat_penalty" => from_value(value).map(|value| sampling.repeat_penalty = value),
            "seed" => from_value(value).map(|value| sampling.seed = value),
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

fn attachment(kind: MediaKind, path: &Value) -> std::result::Result<Attachment, String> {
    let name = kind.part_type();
    let path = path.as_str().ok_or_else(|| {
        format!(r#"an {name} has no path; write "{name}": "FILE", or the part {{"type": "{name}", "path": "FILE"}}"#)
    })?;
    media::read(kind, Path::new(path)).map_err(|failure| match failure {
        Failure::Failed(message) | Failure::Usage(message) => message,
        Failure::ClosedPipe => unreachable!("reading prints nothing"),
    })
}
