//! What one entry at the prompt asks for.

use std::path::PathBuf;

use pewter_engine::MediaKind;

use crate::cli::editor::paths;
use crate::cli::editor::syntax::{command, unquoted};
use crate::cli::failure::{Failure, Result};

pub const HELP: &str = r#"/system TEXT   Set the system prompt; alone it shows it, and /system - removes it
/image FILE    Send a picture with the next message; /image - takes it back
/audio FILE    Send a recording likewise
/clear         Forget the conversation, but not the system prompt
/save FILE     Save the conversation
/load FILE     Go on from a saved conversation
/help          Show this
/exit          Leave, as Ctrl-D does

For several lines, paste them, break them with Alt-Enter, or put them between """ and """.
Ctrl-C stops a reply. Up and Ctrl-R find earlier messages."#;

pub enum Entry {
    Blank,
    Message(String),
    ShowSystem,
    SetSystem(Option<String>),
    Attach(MediaKind, Vec<PathBuf>),
    Detach(MediaKind),
    Clear,
    Save(PathBuf),
    Load(PathBuf),
    Help,
    Exit,
}

impl Entry {
    pub fn parse(text: &str) -> Result<Self> {
        let Some((name, argument)) = command(text) else {
            let text = unquoted(text);
            return Ok(if text.trim().is_empty() { Self::Blank } else { Self::Message(text.into()) });
        };
        let wrong = |message: String| Err(Failure::Failed(message));
        Ok(match (name, argument) {
            ("system", "") => Self::ShowSystem,
            ("system", "-") => Self::SetSystem(None),
            ("system", text) => Self::SetSystem(Some(unquoted(text).into())),
            ("image" | "audio", "") => return wrong(format!("name a file after /{name}, or drop one there")),
            ("image", "-") => Self::Detach(MediaKind::Picture),
            ("audio", "-") => Self::Detach(MediaKind::Sound),
            ("image", names) => Self::Attach(MediaKind::Picture, paths::several(names)),
            ("audio", names) => Self::Attach(MediaKind::Sound, paths::several(names)),
            ("clear", "") => Self::Clear,
            ("help", "") => Self::Help,
            ("exit", "") => Self::Exit,
            ("clear" | "help" | "exit", _) => return wrong(format!("/{name} takes nothing after it")),
            ("save" | "load", "") => return wrong(format!("name a file, as in /{name} chat.json")),
            ("save", name) => Self::Save(paths::one(name)),
            ("load", name) => Self::Load(paths::one(name)),
            _ => {
                return wrong(format!(
                    "there is no command /{name}; /help lists them, and a space before it sends it as a message"
                ));
            }
        })
    }
}
