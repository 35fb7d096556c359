use std::fmt;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MediaKind {
    Picture,
    Sound,
}

impl MediaKind {
    /// The `type` of the part that holds its place in a message.
    pub fn part_type(self) -> &'static str {
        match self {
            Self::Picture => "image",
            Self::Sound => "audio",
        }
    }

    pub fn of_part(part: &Value) -> Option<Self> {
        [Self::Picture, Self::Sound].into_iter().find(|kind| part["type"] == kind.part_type())
    }
}

/// A picture or a recording, as the bytes of its file.
#[derive(Clone, PartialEq, Eq)]
pub struct Attachment {
    pub kind: MediaKind,
    /// What errors call it.
    pub name: String,
    pub bytes: Arc<[u8]>,
}

impl Attachment {
    /// What holds its place in a message.
    pub fn part(&self) -> Value {
        json!({ "type": self.kind.part_type() })
    }

    /// The height and width of a picture, from its header alone.
    pub fn picture_size(&self) -> Result<[usize; 2]> {
        Ok(pewter_media::picture::size(&self.name, &self.bytes)?)
    }

    /// Puts the parts for these at the start of a message that has a string or a list as its content.
    pub fn lead(attachments: &[Self], message: &mut Value) {
        let Some(content) = message.get_mut("content").filter(|_| !attachments.is_empty()) else { return };
        let rest = match content.take() {
            Value::Array(parts) => parts,
            text => vec![json!({ "type": "text", "text": text })],
        };
        *content = attachments.iter().map(Self::part).chain(rest).collect();
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} of {} bytes", self.kind, self.name, self.bytes.len())
    }
}
