use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use pewter_engine::{Chat, Finish, Piece, Prompt, Reply, Request, SamplingOptions, TextModel};
use serde_json::json;

use super::failure::{Failure, Result};
use super::options::{ContextOption, ModelOption, RunOptions, TextFiles};
use super::{input, terminal};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Generate {
    #[command(flatten)]
    model: ModelOption,
    /// What to ask; it follows the text of -f or of a pipe
    prompt: Option<String>,
    /// Read the prompt from a file; - waits for standard input
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "think", "chat_template"])]
    raw: bool,
    /// Whether a model that can reason does so
    #[arg(long, value_name = "on|off", hide_possible_values = true)]
    think: Option<Switch>,
    /// The most tokens to write [default: until it stops]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Temperature; 0 is greedy [default: the model's]
    #[arg(long, value_name = "X")]
    temp: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<u32>,
    /// Keep the likeliest tokens up to this share
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Keep tokens at least X times as likely as the best
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Penalise the last 64 tokens; 1 is off
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    text: TextFiles,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

impl Generate {
    pub fn run(self) -> Result {
        let request = self.request()?;
        request.validate().map_err(|error| Failure::Usage(error.to_string()))?;
        let path = self.model.fetch()?;
        let started = Instant::now();
        let model =
            TextModel::load(&path, &self.run.load_options(self.context.context), &self.text.options())?;
        let load = started.elapsed();
        let device = model.engine().device();
        terminal::note(&format!("Running on {device}"));

        let mut reply = model.generate(&request)?;
        if self.json {
            print_json(&mut reply, device, load)?;
        } else {
            stream(&mut reply)?;
        }
        report(&reply, load, model.engine().context());
        Ok(())
    }

    fn request(&self) -> Result<Request> {
        let text = self.prompt_text()?;
        let prompt = if self.raw {
            Prompt::Raw(text)
        } else {
            let mut chat = Chat::default();
            self.system.iter().for_each(|system| chat.push("system", system));
            chat.push("user", &text);
            Prompt::Chat(chat)
        };
        let sampling = SamplingOptions {
            temperature: self.temp,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            seed: self.seed,
        };
        let think = self.think.map(|think| think == Switch::On);
        Ok(Request { prompt, think, max_tokens: self.max_tokens, sampling, stop: self.stop.clone() })
    }

    fn prompt_text(&self) -> Result<String> {
        let document = match (&self.file, &self.prompt) {
            (Some(file), _) => Some(input::text(file)?),
            (None, Some(_)) => input::piped_text()?,
            (None, None) if io::stdin().is_terminal() => None,
            (None, None) => Some(input::text(Path::new(input::STDIN))?),
        };
        // Editors and `echo` end a text with a newline that its writer does not think of as part of it.
        let document = document.as_deref().map(|text| {
            if self.raw { text.strip_suffix('\n').unwrap_or(text) } else { text.trim_end_matches('\n') }
        });
        let parts: Vec<&str> =
            document.into_iter().chain(self.prompt.as_deref()).filter(|part| !part.is_empty()).collect();
        if parts.is_empty() {
            return Err(Failure::Usage(
                "the prompt is empty; give it as an argument, with -f FILE or through a pipe".into(),
            ));
        }
        Ok(parts.join("\n\n"))
    }
}

fn stream(reply: &mut Reply) -> Result {
    let (mut reasoning_is_open, mut text_is_open) = (false, false);
    let streamed = reply.try_for_each(|piece| match piece? {
        Piece::Reasoning(text) => {
            reasoning_is_open = true;
            terminal::aside(&text);
            Ok(())
        }
        Piece::Text(text) => {
            if std::mem::take(&mut reasoning_is_open) {
                terminal::note("\n");
            }
            text_is_open = !text.ends_with('\n');
            terminal::print(text)
        }
    });
    if reasoning_is_open {
        terminal::note("");
    }
    streamed.and(if text_is_open { terminal::print("\n") } else { Ok(()) })
}

fn print_json(reply: &mut Reply, device: &str, load: Duration) -> Result {
    let (mut text, mut reasoning) = (String::new(), String::new());
    for piece in &mut *reply {
        match piece? {
            Piece::Text(piece) => text.push_str(&piece),
            Piece::Reasoning(piece) => reasoning.push_str(&piece),
        }
    }
    let timings = reply.timings();
    terminal::print_line(json!({
        "text": text,
        "reasoning": reasoning,
        "tokens": reply.tokens(),
        "prompt_tokens": reply.prompt_tokens(),
        "finish_reason": if reply.finish().is_some_and(Finish::is_cut) { "length" } else { "stop" },
        "device": device,
        "timings": {
            "load_seconds": load.as_secs_f64(),
            "prompt_seconds": timings.prompt.as_secs_f64(),
            "prompt_tokens_per_second": timings.prompt_rate(),
            "generation_seconds": timings.generation.as_secs_f64(),
            "generation_tokens_per_second": timings.generation_rate(),
        },
    }))
}

fn report(reply: &Reply, load: Duration, context: usize) {
    let written = reply.tokens().len();
    match reply.finish() {
        Some(Finish::Limit) => tracing::warn!("the reply was cut at {written} tokens; raise -n for more"),
        Some(Finish::ContextFull) => {
            tracing::warn!(
                "the reply was cut, as the context of {context} tokens is full; raise -c for more"
            );
        }
        _ => {}
    }
    let rate = |rate: Option<f64>| rate.map_or(String::new(), |rate| format!(" at {rate:.1}/s"));
    let timings = reply.timings();
    terminal::note(&format!(
        "Loaded in {:.2} s; read {} tokens{}; wrote {written}{}",
        load.as_secs_f64(),
        reply.prompt_tokens(),
        rate(timings.prompt_rate()),
        rate(timings.generation_rate()),
    ));
}
