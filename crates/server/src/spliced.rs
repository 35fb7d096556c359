//! JSON that is put together from text. As values, a long answer would take ten times the memory, and writing it out
//! at its end would hold up every other connection.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::body::Bytes;
use http_body::{Frame, SizeHint};
use serde_json::Value;

/// One value's text, in pieces that its clones share.
#[derive(Clone)]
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
        Self::raw("{").end_with(name, value.into())
    }

    /// This object, which is not empty, with one more field.
    pub fn with(mut self, name: &str, value: impl Into<Self>) -> Self {
        let last = self.0.back_mut().expect("an object has text");
        last.truncate(last.len() - "}".len());
        self.0.push_back(",".into());
        self.end_with(name, value.into())
    }

    fn end_with(mut self, name: &str, mut value: Self) -> Self {
        self.0.push_back(format!("{}:", Value::from(name)).into());
        self.0.append(&mut value.0);
        self.0.push_back("}".into());
        self
    }

    pub fn write_to(&self, out: &mut Vec<u8>) {
        self.0.iter().for_each(|piece| out.extend_from_slice(piece));
    }
}

impl From<Value> for Json {
    fn from(value: Value) -> Self {
        Self::raw(value.to_string())
    }
}

impl From<Option<Self>> for Json {
    fn from(value: Option<Self>) -> Self {
        value.unwrap_or(Self::raw("null"))
    }
}

impl http_body::Body for Json {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.iter().map(|piece| piece.len() as u64).sum())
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
