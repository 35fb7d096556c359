use std::fmt;
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum MediaKind {
    Picture,
    Sound,
}

/// A picture or a recording, as the bytes of its file.
#[derive(Clone, PartialEq, Eq)]
pub struct Attachment {
    pub kind: MediaKind,
    /// What errors call it.
    pub name: String,
    pub bytes: Arc<[u8]>,
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} of {} bytes", self.kind, self.name, self.bytes.len())
    }
}
