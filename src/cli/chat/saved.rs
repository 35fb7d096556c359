//! A conversation as a file:
//! `{"format": "pewter-chat", "version": 1, "messages": [{"role": "user", "content": "..."}, ...]}`.
//!
//! Version 2 lets the user's content be a list: `{"type": "image", "name": "...", "data": "BASE64"}` or the
//! same with `audio` for each attachment, and then `{"type": "text", "text": "..."}`. A chat with no
//! attachment is still saved as version 1.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pewter_engine::{Attachment, MediaKind};
use serde_json::{Value, json};

use super::conversation::{Conversation, Messages, Turn};
use crate::cli::atomic_file::AtomicFile;
use crate::cli::failure::{Failure, Result};
use crate::cli::input;

const FORMAT: &str = "pewter-chat";
const VERSION: u64 = 2;
/// So that a model named by mistake is not read into memory.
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
    let Messages { mut chat, attachments } = conversation.messages(0);
    let parts = chat.messages.iter_mut().filter_map(|message| message["content"].as_array_mut()).flatten();
    for (part, attachment) in parts.filter(|part| MediaKind::of_part(part).is_some()).zip(&attachments) {
        part["name"] = attachment.name.as_str().into();
        part["data"] = STANDARD.encode(&attachment.bytes).into();
    }
    let version = if attachments.is_empty() { 1 } else { VERSION };
    let saved = format!("{:#}\n", json!({ "format": FORMAT, "version": version, "messages": chat.messages }));
    if saved.len() as u64 > MAX_BYTES {
        return Err(Failure::Failed(format!(
            "the chat would take more than the {} MiB that /load reads, so it was not saved; use smaller attachments",
            MAX_BYTES >> 20
        )));
    }
    AtomicFile::holding(path, saved.as_bytes())?.finish().map(|()| replaces)
}

pub fn load(path: &Path) -> Result<Conversation> {
    let refuse = |fault: &str| Failure::Failed(format!("{} {fault}", path.display()));
    let foreign = || refuse("is not a saved chat; name a file that /save wrote");
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(foreign());
    }
    // Here `-` is a file like any other.
    let file = if path == input::STDIN { Path::new(".").join(path) } else { path.into() };
    let text = input::text_up_to(&file, MAX_BYTES)?;
    let saved: Value = serde_json::from_str(&text).map_err(|error| {
        refuse(&format!(
            "is damaged or not a saved chat: {error}; correct it, or name a file that /save wrote"
        ))
    })?;
    if saved["format"] != FORMAT {
        return Err(foreign());
    }
    let conversation = match saved["version"].as_u64() {
        Some(1..=VERSION) => parse(&saved["messages"]),
        Some(newer @ 3..) => {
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
        let (text, media) = match message["content"].as_array().and_then(|parts| parts.split_last()) {
            Some((last, media)) if role == "user" => (&last["text"], media),
            _ => (&message["content"], &[][..]),
        };
        let text = text.as_str().ok_or_else(|| format!("message {number} has no text as its content"))?;
        let attachments = media.iter().map(attachment).collect::<Option<Vec<_>>>();
        let attachments =
            attachments.ok_or_else(|| format!("message {number} has an unreadable attachment"))?;
        Ok::<_, String>((text.to_owned(), attachments))
    };
    let has_system = messages.first().is_some_and(|message| message["role"] == "system");
    let system = has_system.then(|| content(0, "system")).transpose()?;
    let mut conversation = Conversation::new(system.map(|(text, _)| text));
    for index in (usize::from(has_system)..messages.len()).step_by(2) {
        let ((user, attachments), (assistant, _)) =
            (content(index, "user")?, content(index + 1, "assistant")?);
        conversation.turns.push(Turn { attachments, user, assistant });
    }
    Ok(conversation)
}

fn attachment(part: &Value) -> Option<Attachment> {
    let bytes = STANDARD.decode(part["data"].as_str()?).ok()?.into();
    Some(Attachment { kind: MediaKind::of_part(part)?, name: part["name"].as_str()?.into(), bytes })
}
