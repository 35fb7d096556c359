//! A conversation as a file:
//! `{"format": "pewter-chat", "version": 1, "messages": [{"role": "user", "content": "..."}, ...]}`.

use std::path::Path;

use serde_json::{Value, json};

use super::conversation::{Conversation, Turn};
use crate::cli::atomic_file::AtomicFile;
use crate::cli::failure::{Failure, Result};
use crate::cli::input;

const FORMAT: &str = "pewter-chat";
const VERSION: u64 = 1;
/// No chat comes near this, and a model named by mistake is not read into memory.
const MAX_BYTES: u64 = 256 << 20;

/// Says whether it replaced an earlier chat. Nothing else is ever replaced, but for an empty file.
pub fn save(path: &Path, conversation: &Conversation) -> Result<bool> {
    let replaces = path.metadata().is_ok_and(|metadata| !metadata.is_file() || metadata.len() > 0);
    if replaces && load(path).is_err() {
        return Err(Failure::Failed(format!(
            "{} exists and is not a saved chat that this version can read, so it is left as it is; \
             choose another name, or remove it first",
            path.display()
        )));
    }
    let mut chat = conversation.start();
    conversation.turns.iter().for_each(|turn| turn.add_to(&mut chat));
    let saved = json!({ "format": FORMAT, "version": VERSION, "messages": chat.messages });
    let mut file = AtomicFile::create(path)?;
    file.write(format!("{saved:#}\n").as_bytes())?;
    file.finish()?;
    Ok(replaces)
}

pub fn load(path: &Path) -> Result<Conversation> {
    let refuse = |fault: &str| Failure::Failed(format!("{} {fault}", path.display()));
    let foreign = || refuse("is not a saved chat; name a file that /save wrote");
    if path.metadata().is_ok_and(|metadata| !metadata.is_file() || metadata.len() > MAX_BYTES) {
        return Err(foreign());
    }
    // Here `-` is a file like any other.
    let text = input::text(&if path == input::STDIN { Path::new(".").join(path) } else { path.into() })?;
    let saved: Value = serde_json::from_str(&text).map_err(|error| {
        refuse(&format!(
            "is damaged or not a saved chat: {error}; correct it, or name a file that /save wrote"
        ))
    })?;
    if saved["format"] != FORMAT {
        return Err(foreign());
    }
    let conversation = match saved["version"].as_u64() {
        Some(VERSION) => parse(&saved["messages"]),
        Some(newer @ 2..) => {
            return Err(refuse(&format!(
                "is a saved chat of version {newer}, and this Pewter reads up to version {VERSION}; update Pewter"
            )));
        }
        _ => Err("it has no valid version".into()),
    };
    conversation.map_err(|fault| refuse(&format!("is damaged: {fault}; correct it, or load another chat")))
}

/// A system message if there is one, and then the user and the assistant by turns.
fn parse(messages: &Value) -> std::result::Result<Conversation, String> {
    let messages = messages.as_array().ok_or("it has no list of messages")?;
    let content = |index: usize, role: &str| {
        let number = index + 1;
        let message = messages.get(index).filter(|message| message["role"] == role);
        let message = message.ok_or_else(|| format!("message {number} should have the role {role:?}"))?;
        let text = message["content"].as_str().map(String::from);
        text.ok_or_else(|| format!("message {number} has no text as its content"))
    };
    let has_system = messages.first().is_some_and(|message| message["role"] == "system");
    let mut conversation = Conversation::default();
    conversation.system = has_system.then(|| content(0, "system")).transpose()?;
    for index in (usize::from(has_system)..messages.len()).step_by(2) {
        let turn = Turn { user: content(index, "user")?, assistant: content(index + 1, "assistant")? };
        conversation.turns.push(turn);
    }
    Ok(conversation)
}
