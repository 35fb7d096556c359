mod batch;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::{ArgAction, Args};
use pewter_engine::{
    Attachment, Cancel, Chat, Finish, Format, ModelKind, Piece, Prompt, Reply, Request, TextModel,
};
use serde_json::{Value, json};

use super::failure::{Failure, Result, refuse_if};
use super::input::{self, Lines};
use super::media::MediaFiles;
use super::options::{self, ModelOption, StrayWords, WriterOptions};
use super::reply::{self, ReplyOptions, Screen};
use super::terminal;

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
    options: WriterOptions,
    #[arg(short, long, action = ArgAction::HelpShort, hide = true)]
    help: (),
}

impl Generate {
    pub fn run(self) -> Result {
        let request = self.request()?;
        request.validate().map_err(Failure::of_request)?;
        let batch = self.batch.as_deref().map(Lines::open).transpose()?;
        let (path, options) = (self.model.fetch(ModelKind::Text)?, self.options.load_options()?);
        let started = Instant::now();
        let model = TextModel::load(&path, &options, &self.options.text.options())?;
        let load = started.elapsed();
        let device = model.engine().device();
        terminal::running_on(device);
        if let Some(lines) = batch {
            return batch::run(lines, &self, &request, &model, load);
        }

        let mut reply = reply::start(&model, &request, &mut || false)?;
        if self.json {
            terminal::print_line(read_to_json(&mut reply, device, load, &mut || false)?)?;
        } else {
            let mut screen = Screen::default();
            reply.try_for_each(|piece| screen.show(&piece?)).and(screen.close())?;
        }
        let (load, rate) = (load.as_secs_f64(), reply::rate(reply.timings().prompt_rate()));
        let read = format!("Loaded in {load:.2} s; read {} tokens{rate}", reply.prompt_tokens());
        reply::report(&reply, &read, reply.tokens().len(), model.engine().context());
        Ok(())
    }

    /// With `--batch` it has no prompt, and each line starts from it.
    fn request(&self) -> Result<Request> {
        let format = self.format()?;
        let attachments = self.media.read()?;
        let text = match self.batch {
            Some(_) => String::new(),
            // A picture or a recording can be the whole prompt.
            None => input::prompt(
                self.file.as_deref(),
                self.prompt.as_deref(),
                self.raw,
                !attachments.is_empty(),
            )?,
        };
        let mut prompt = self.prompt_of(text);
        lead_with(&attachments, &mut prompt);
        Ok(Request { format, attachments, ..self.reply.request(prompt) })
    }

    fn format(&self) -> Result<Format> {
        let Some(file) = &self.schema else { return Ok(Format::Text) };
        refuse_if(
            file == input::STDIN && [&self.file, &self.batch].contains(&&self.schema),
            "standard input can be read once; put the schema in a file",
        )?;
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
}

/// Puts them before the user's first words. A raw prompt spells its own placeholders.
fn lead_with(attachments: &[Attachment], prompt: &mut Prompt) {
    if let Prompt::Chat(chat) = prompt
        && let Some(message) = chat.messages.iter_mut().find(|message| message["role"] == "user")
    {
        Attachment::lead(attachments, message);
    }
}

fn read_to_json(reply: &mut Reply, device: &str, load: Duration, stops: Cancel) -> Result<Value> {
    let (mut text, mut reasoning) = (String::new(), String::new());
    while let Some(piece) = reply.next_unless(stops) {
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
