//! JSON that is put together from text. As values, a long answer would take ten times the memory, and writing it out
//! at its end would hold up every other connection.

use std::collections::VecDeque;

use axum::body::Bytes;
use serde_json::Value;

/// One value's text, in pieces that its clones share.
#[derive(Clone, Default)]
pub(crate) struct Json(VecDeque<Bytes>);

impl Json {
    /// `text` is valid JSON.
    pub fn raw(text: impl Into<Bytes>) -> Self {
        Self([text.into()].into())
    }

    pub fn list(items: impl IntoIterator<Item = Self>) -> Self {
        let mut list = Self::raw("[");
        for (index, mut item) in items.into_iter().enumerate() {
            list.0.extend((index > 0).then(|| ",".into()));
            list.0.append(&mut item.0);
        }
        list.0.push_back("]".into());
        list
    }

    /// An object of one field.
    pub fn object(name: &str, value: impl Into<Self>) -> Self {
        let mut pieces = value.into().0;
        pieces.push_front(format!("{{{}:", Value::from(name)).into());
        pieces.push_back("}".into());
        Self(pieces)
    }

    /// This object with the fields of another. Neither is empty.
    pub fn and(mut self, other: impl Into<Self>) -> Self {
        let (mut more, last) = (other.into().0, self.0.back_mut().expect("an object has text"));
        last.truncate(last.len() - "}".len());
        more[0] = more[0].slice("{".len()..);
        self.0.push_back(",".into());
        self.0.append(&mut more);
        self
    }

    /// This object, which is not empty, with one more field.
    pub fn with(self, name: &str, value: impl Into<Self>) -> Self {
        self.and(Self::object(name, value))
    }

    pub fn into_pieces(self) -> VecDeque<Bytes> {
        self.0
    }
}

impl From<Option<Self>> for Json {
    fn from(value: Option<Self>) -> Self {
        value.unwrap_or(Self::raw("null"))
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::raw(value.to_string())
    }
}

/// A list that is written as its items come.
#[derive(Default)]
pub(crate) struct List {
    /// Full blocks, so that no long text is copied to make room.
    blocks: VecDeque<Bytes>,
    open: Vec<u8>,
}

impl List {
    const BLOCK_BYTES: usize = 32 << 10;

    /// `item` is valid JSON.
    pub fn push(&mut self, item: &str) {
        if !self.blocks.is_empty() || !self.open.is_empty() {
            self.open.push(b',');
        }
        self.open.extend_from_slice(item.as_bytes());
        if self.open.len() >= Self::BLOCK_BYTES {
            self.blocks.push_back(Bytes::copy_from_slice(&self.open));
            self.open.clear();
        }
    }
}

impl From<List> for Json {
    fn from(List { mut blocks, open }: List) -> Self {
        blocks.push_back(open.into());
        Self::list([Self(blocks)])
    }
}
