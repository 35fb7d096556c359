mod batch;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args};
use pewter_engine::{
    Attachment, Chat, Finish, Format, LoadOptions, ModelKind, Piece, Prompt, Reply, Request, TextModel,
};
use serde_json::{Value, json};

use super::failure::{Failure, Result};
use super::media::MediaFiles;
use super::options::{
    self, ContextOption, ModelOption, RunOptions, SpeculationOptions, StrayWords, TextFiles,
};
use super::reply_options::{ReplyOptions, warn_if_cut};
use super::{input, terminal};
use batch::Batch;

const RARE: &[&str] = &["mmproj", "tokenizer", "chat-template", "shader-library", "gpu-profile"];

#[derive(Args)]
#[command(allow_negative_numbers = true, disable_help_flag = true)]
#[command(help_template = options::short_help(RARE), mut_args = options::hide(RARE))]
pub struct Generate {
    #[command(flatten)]
    model: ModelOption,
    /// What to ask; it follows the text of -f or of a pipe
    prompt: Option<String>,
    #[command(flatten)]
    stray: StrayWords,
    /// Read the prompt from a file; - is standard input
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    media: MediaFiles,
    /// Answer each request in a file of JSON Lines, or a JSON array
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "file"])]
    batch: Option<PathBuf>,
    /// Answer in JSON that fits the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "think", "chat_template"])]
    raw: bool,
    #[command(flatten)]
    reply: ReplyOptions,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    speculation: SpeculationOptions,
    #[command(flatten)]
    text: TextFiles,
    #[arg(short, long, action = ArgAction::HelpShort, hide = true)]
    help: (),
}

impl Generate {
    pub fn run(self) -> Result {
        let request = self.request()?;
        request.validate().map_err(|error| Failure::Usage(error.to_string()))?;
        let batch = self.batch.as_deref().map(Batch::open).transpose()?;
        let path = self.model.fetch(ModelKind::Text)?;
        let options = LoadOptions {
            speculation: self.speculation.fetch()?,
            ..self.run.load_options(self.context.context)
        };
        let started = Instant::now();
        let model = TextModel::load(&path, &options, &self.text.options())?;
        let load = started.elapsed();
        let device = model.engine().device();
        terminal::note(&format!("Running on {device}"));
        if let Some(batch) = batch {
            return batch.run(&self, &request, &model, load);
        }

        let mut reply = super::progress::start_reply(&model, &request, || false)?;
        if self.json {
            terminal::print_line(read_to_json(&mut reply, device, load, || false)?)?;
        } else {
            stream(&mut reply)?;
        }
        report(&reply, load, model.engine().context());
        Ok(())
    }

    /// With `--batch` it has no prompt, and each line starts from it.
    fn request(&self) -> Result<Request> {
        let format = self.format()?;
        let attachments = self.media.read()?;
        let text =
            if self.batch.is_some() { String::new() } else { self.prompt_text(!attachments.is_empty())? };
        let mut prompt = self.prompt_of(text);
        lead_with(&attachments, &mut prompt);
        Ok(Request { format, attachments, ..self.reply.request(prompt) })
    }

    fn format(&self) -> Result<Format> {
        let Some(file) = &self.schema else { return Ok(Format::Text) };
        if file == input::STDIN && [&self.file, &self.batch].contains(&&self.schema) {
            return Err(Failure::Usage("standard input can be read once; put the schema in a file".into()));
        }
        Format::parse_schema(&input::text(file)?)
            .map_err(|error| Failure::Failed(format!("{}: {error}", input::name(file))))
    }

    fn prompt_of(&self, text: String) -> Prompt {
        if self.raw {
            return Prompt::Raw(text);
        }
        let mut chat = Chat::default();
        self.system.iter().for_each(|system| chat.push("system", system));
        chat.push("user", &text);
        Prompt::Chat(chat)
    }

    /// A picture or a recording can be the whole prompt.
    fn prompt_text(&self, has_media: bool) -> Result<String> {
        let document = input::document(self.file.as_deref())?;
        // Editors and `echo` end a text with a newline that its writer does not think of as part of it.
        let document = document.as_deref().map(|text| {
            if self.raw { text.strip_suffix('\n').unwrap_or(text) } else { text.trim_end_matches('\n') }
        });
        input::prompt(document, self.prompt.as_deref(), has_media)
    }
}

/// Puts them before the user's first words. A raw prompt spells its own placeholders.
fn lead_with(attachments: &[Attachment], prompt: &mut Prompt) {
    if let Prompt::Chat(chat) = prompt
        && let Some(message) = chat.messages.iter_mut().find(|message| message["role"] == "user")
    {
        Attachment::lead(attachments, message);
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
        _ => unreachable!("this command offers no tools"),
    });
    if reasoning_is_open {
        terminal::note("");
    }
    streamed.and(if text_is_open { terminal::print("\n") } else { Ok(()) })
}

fn read_to_json(
    reply: &mut Reply,
    device: &str,
    load: Duration,
    mut cancelled: impl FnMut() -> bool,
) -> pewter_engine::Result<Value> {
    let (mut text, mut reasoning) = (String::new(), String::new());
    while let Some(piece) = reply.next_unless(&mut cancelled) {
        match piece? {
            Piece::Text(piece) => text.push_str(&piece),
            Piece::Reasoning(piece) => reasoning.push_str(&piece),
            _ => unreachable!("this command offers no tools"),
        }
    }
    let timings = reply.timings();
    Ok(json!({
        "text": text,
        "reasoning": reasoning,
        "tokens": reply.tokens(),
        "prompt_tokens": reply.prompt_tokens(),
        "finish_reason": if reply.finish().is_some_and(Finish::is_cut) { "length" } else { "stop" },
        "device": device,
        "timings": {
            "load_seconds": load.as_secs_f64(),
            "first_token_seconds": timings.first_token.map(|at| (at - *crate::STARTED).as_secs_f64()),
            "prompt_seconds": timings.prompt.as_secs_f64(),
            "prompt_tokens_per_second": timings.prompt_rate(),
            "generation_seconds": timings.generation.as_secs_f64(),
            "generation_tokens_per_second": timings.generation_rate(),
            "drafted_tokens": reply.drafts().drafted,
            "accepted_tokens": reply.drafts().accepted,
        },
    }))
}

fn report(reply: &Reply, load: Duration, context: usize) {
    let written = reply.tokens().len();
    warn_if_cut(reply.finish(), written, context);
    let rate = |rate: Option<f64>| rate.map_or(String::new(), |rate| format!(" at {rate:.1}/s"));
    let timings = reply.timings();
    terminal::note(&format!(
        "Loaded in {:.2} s; read {} tokens{}; wrote {written}{}{}",
        load.as_secs_f64(),
        reply.prompt_tokens(),
        rate(timings.prompt_rate()),
        rate(timings.generation_rate()),
        terminal::drafts(reply.drafts()),
    ));
}
