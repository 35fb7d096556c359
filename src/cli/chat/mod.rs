//! A conversation in the terminal.

mod answer;
mod conversation;
mod entry;
mod saved;

use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::Args;
use pewter_engine::{LoadOptions, ModelKind, Prompt, TextModel};

use self::answer::Answerer;
use self::conversation::{Conversation, Turn};
use self::entry::Entry;
use super::editor::{HistoryOption, Source};
use super::failure::{Failure, Result};
use super::options::{ContextOption, ModelOption, RunOptions, SpeculationOptions, TextFiles};
use super::reply_options::ReplyOptions;
use super::{media, terminal};

const HISTORY_FILE: &str = "chat-history";

#[derive(Args)]
#[command(allow_negative_numbers = true, help_template = super::options::short_help(&[]))]
pub struct Chat {
    #[command(flatten)]
    model: ModelOption,
    /// A system message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    reply: ReplyOptions,
    #[command(flatten)]
    history: HistoryOption,
    #[command(flatten)]
    context: ContextOption,
    #[command(flatten)]
    run: RunOptions,
    #[command(flatten)]
    speculation: SpeculationOptions,
    #[command(flatten)]
    text: TextFiles,
}

impl Chat {
    pub fn run(self) -> Result {
        let mut conversation = Conversation::default();
        conversation.system = self.system;
        let greeting = conversation.prompt(&Turn { user: "Hello".into(), ..Turn::default() });
        let settings = self.reply.request(Prompt::Chat(greeting.chat.clone()));
        settings.validate().map_err(|error| Failure::Usage(error.to_string()))?;
        let (path, speculation) = (self.model.fetch(ModelKind::Text)?, self.speculation.fetch()?);
        let options = LoadOptions { speculation, ..self.run.load_options(self.context.context) };
        let model = TextModel::load(&path, &options, &self.text.options())?;
        let answerer = Answerer { model: &model, settings: &settings };
        // A model that cannot chat says so before anything is typed.
        model.check_generates()?;
        answerer.count(greeting)?;
        terminal::note(&format!("Running on {}", model.engine().device()));

        let source = Source::open(self.history.file(&options.runtime, HISTORY_FILE))?;
        let ended = source.each_entry(|text| act(&answerer, &mut conversation, Entry::parse(text)?));
        if !matches!(ended, Err(Failure::ClosedPipe)) {
            warn_of_unsent(&conversation, "the chat ended");
        }
        ended
    }
}

fn act(answerer: &Answerer, conversation: &mut Conversation, entry: Entry) -> Result<ControlFlow<()>> {
    match entry {
        Entry::Blank => {}
        Entry::Message(message) => answerer.answer(conversation, message)?,
        Entry::ShowSystem => {
            terminal::note(conversation.system.as_deref().unwrap_or("There is no system prompt"));
        }
        Entry::SetSystem(system) => {
            terminal::note(if system.is_some() {
                "Set the system prompt"
            } else {
                "Removed the system prompt"
            });
            conversation.system = system;
        }
        Entry::Attach(kind, paths) => {
            let read = |path: &PathBuf| {
                let attachment = media::read(kind, path)?;
                Ok((answerer.measure(&attachment)?, attachment))
            };
            for (tokens, attachment) in paths.iter().map(read).collect::<Result<Vec<_>>>()? {
                terminal::note(&format!(
                    "{} goes with the next message, as {tokens} tokens",
                    attachment.name
                ));
                conversation.unsent.push(attachment);
            }
        }
        Entry::Detach(kind) => {
            let taken = conversation.unsent.extract_if(.., |attachment| attachment.kind == kind);
            terminal::note(&match Vec::from_iter(taken.map(|attachment| attachment.name)).as_slice() {
                [] => "There is none to take back".into(),
                names => format!("Took back {}", names.join(", ")),
            });
        }
        Entry::Clear => {
            conversation.clear();
            terminal::note("Cleared the conversation");
        }
        Entry::Save(path) => {
            let place = if saved::save(&path, conversation)? { "over the chat in" } else { "to" };
            terminal::note(&format!("Saved {} {place} {}", turns(conversation), path.display()));
            warn_of_unsent(conversation, "the chat was saved");
        }
        Entry::Load(path) => {
            let mut loaded = saved::load(&path)?;
            // Otherwise every later message would fail.
            for attachment in loaded.turns.iter().flat_map(|turn| &turn.attachments) {
                answerer.measure(attachment)?;
            }
            loaded.unsent = std::mem::take(&mut conversation.unsent);
            *conversation = loaded;
            terminal::note(&format!("Loaded {} from {}", turns(conversation), path.display()));
        }
        Entry::Help => terminal::note(entry::HELP),
        Entry::Exit => return Ok(ControlFlow::Break(())),
    }
    Ok(ControlFlow::Continue(()))
}

fn warn_of_unsent(conversation: &Conversation, event: &str) {
    for attachment in &conversation.unsent {
        tracing::warn!("{event} without {}, as no message has followed it", attachment.name);
    }
}

fn turns(conversation: &Conversation) -> String {
    match conversation.turns.len() {
        1 => "1 turn".into(),
        count => format!("{count} turns"),
    }
}
