//! The attachments that were encoded last, since each turn of a chat brings the earlier ones again.

use std::collections::VecDeque;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Encoding;
use crate::{Attachment, MediaKind};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key(MediaKind, [u8; 32]);

impl Key {
    pub fn of(attachment: &Attachment) -> Self {
        Self(attachment.kind, Sha256::digest(&attachment.bytes).into())
    }
}

pub(super) struct Cache {
    /// The longest unused first.
    entries: VecDeque<(Key, Arc<Encoding>)>,
    most_bytes: usize,
}

impl Cache {
    pub fn new(most_bytes: usize) -> Self {
        Self { entries: VecDeque::new(), most_bytes }
    }

    pub fn get(&mut self, key: &Key) -> Option<Arc<Encoding>> {
        let entry = self.entries.remove(self.entries.iter().position(|(known, _)| known == key)?)?;
        self.entries.push_back(entry.clone());
        Some(entry.1)
    }

    pub fn put(&mut self, key: Key, encoding: Arc<Encoding>) {
        self.entries.push_back((key, encoding));
        let bytes = |(_, encoding): &(Key, Arc<Encoding>)| -> usize {
            encoding.rows.iter().map(|rows| size_of_val(&**rows)).sum()
        };
        while self.entries.iter().map(bytes).sum::<usize>() > self.most_bytes {
            self.entries.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use pewter_models::tower::Layout;

    use super::*;

    #[test]
    fn the_longest_unused_goes_first() {
        let key = |byte: u8| Key(MediaKind::Picture, [byte; 32]);
        let layout = || Layout { spans: Vec::new(), size: [1, 1] };
        let encoding = || Arc::new(Encoding { layout: layout(), rows: vec![[0.0; 10].into(); 2] });
        let mut cache = Cache::new(160);
        cache.put(key(0), encoding());
        cache.put(key(1), encoding());
        assert!(cache.get(&key(0)).is_some());
        cache.put(key(2), encoding());
        assert_eq!([0, 1, 2].map(|byte| cache.get(&key(byte)).is_some()), [true, false, true]);
    }
}
