//! A conversation in the terminal.

mod conversation;
mod saved;

use std::path::PathBuf;

use clap::Args;
use pewter_engine::{MediaKind, ModelKind, Prompt, TextModel};

use self::conversation::{Answerer, Conversation, Turn};
use super::editor::{self, Entry, HistoryOption, Source};
use super::failure::{Failure, Result};
use super::options::{ModelOption, WriterOptions};
use super::reply::ReplyOptions;
use super::{media, terminal};

const HISTORY_FILE: &str = "chat-history";

const HELP: &str = r#"/system TEXT   Set the system prompt; alone it shows it, and /system - removes it
/image FILE    Send a picture with the next message; /image - takes it back
/audio FILE    Send a recording likewise
/clear         Forget the conversation, but not the system prompt
/save FILE     Save the conversation
/load FILE     Go on from a saved conversation
/help          Show this
/exit          Leave, as Ctrl-D does

For several lines, paste them, break them with Alt-Enter, or put them between """ and """.
Ctrl-C stops a reply. Up and Ctrl-R find earlier messages."#;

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
    options: WriterOptions,
}

impl Chat {
    pub fn run(self) -> Result {
        let mut conversation = Conversation::new(self.system);
        let greeting = conversation.prompt(&Turn { user: "Hello".into(), ..Turn::default() });
        let settings = self.reply.request(Prompt::Chat(greeting.chat.clone()));
        settings.validate().map_err(Failure::of_request)?;
        let (path, options) = (self.model.fetch(ModelKind::Text)?, self.options.load_options()?);
        let model = TextModel::load(&path, &options, &self.options.text.options())?;
        let answerer = Answerer { model: &model, settings: &settings };
        // A model that cannot chat says so before anything is typed.
        model.check_generates()?;
        answerer.count(greeting)?;
        terminal::running_on(model.engine().device());

        let source = Source::open(self.history.file(&options.runtime, HISTORY_FILE))?;
        let ended = source.each_entry(HELP, "clear", |entry| act(&answerer, &mut conversation, entry));
        if !matches!(ended, Err(Failure::ClosedPipe)) {
            warn_of_unsent(&conversation, "the chat ended");
        }
        ended
    }
}

/// Does what one entry at the prompt asks for.
fn act(answerer: &Answerer, conversation: &mut Conversation, entry: Entry) -> Result {
    let wrong = |message: String| Err(Failure::Failed(message));
    let kind = |name| if name == "image" { MediaKind::Picture } else { MediaKind::Sound };
    match entry {
        Entry::Text(message) => answerer.answer(conversation, message.into())?,
        Entry::Command("system", "") => {
            terminal::note(conversation.system.as_deref().unwrap_or("There is no system prompt"))
        }
        Entry::Command("system", text) => {
            conversation.system = (text != "-").then(|| editor::unquoted(text).into());
            terminal::note(if text == "-" { "Removed the system prompt" } else { "Set the system prompt" });
        }
        Entry::Command(name @ ("image" | "audio"), "") => {
            return wrong(format!("name a file after /{name}, or drop one there"));
        }
        Entry::Command(name @ ("image" | "audio"), "-") => {
            let taken = conversation.unsent.extract_if(.., |attachment| attachment.kind == kind(name));
            terminal::note(&match Vec::from_iter(taken.map(|attachment| attachment.name)).as_slice() {
                [] => "There is none to take back".into(),
                names => format!("Took back {}", names.join(", ")),
            });
        }
        Entry::Command(name @ ("image" | "audio"), files) => {
            let read = |path: &PathBuf| {
                let attachment = media::read(kind(name), path)?;
                Ok((answerer.measure(&attachment)?, attachment))
            };
            for (tokens, file) in editor::paths(files).iter().map(read).collect::<Result<Vec<_>>>()? {
                terminal::note(&format!("{} goes with the next message, as {tokens} tokens", file.name));
                conversation.unsent.push(file);
            }
        }
        Entry::Command("clear", "") => {
            *conversation = Conversation::new(conversation.system.take());
            terminal::note("Cleared the conversation");
        }
        Entry::Command(name @ ("save" | "load"), "") => {
            return wrong(format!("name a file, as in /{name} chat.json"));
        }
        Entry::Command("save", file) => {
            let path = editor::path(file);
            let place = if saved::save(&path, conversation)? { "over the chat in" } else { "to" };
            terminal::note(&format!("Saved {} {place} {}", turns(conversation), path.display()));
            warn_of_unsent(conversation, "the chat was saved");
        }
        Entry::Command("load", file) => {
            let path = editor::path(file);
            let mut loaded = saved::load(&path)?;
            // Otherwise every later message would fail.
            for attachment in loaded.turns.iter().flat_map(|turn| &turn.attachments) {
                answerer.measure(attachment)?;
            }
            loaded.unsent = std::mem::take(&mut conversation.unsent);
            *conversation = loaded;
            terminal::note(&format!("Loaded {} from {}", turns(conversation), path.display()));
        }
        Entry::Command(name, _) => {
            let advice = "/help lists them, and a space before it sends it as a message";
            return wrong(format!("there is no command /{name}; {advice}"));
        }
    }
    Ok(())
}

fn warn_of_unsent(conversation: &Conversation, event: &str) {
    for attachment in &conversation.unsent {
        tracing::warn!("{event} without {}, as no message has followed it", attachment.name);
    }
}

fn turns(conversation: &Conversation) -> String {
    terminal::counted(conversation.turns.len(), "turn")
}
