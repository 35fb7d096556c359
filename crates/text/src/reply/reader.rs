//! A reply's text as it arrives.
//!
//! Parsers are `async` functions that wait here for more, so each reads as if it had the whole text, and gives the
//! same result however that is cut. No runtime is involved: [`super::ReplyParser`] polls once for each piece.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::task::{Context, Poll, Waker};

use super::End;
use super::output::Output;

/// What was being read is something else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mismatch;

pub(crate) type Read<T = ()> = Result<T, Mismatch>;
pub(crate) type Reading<'a> = Pin<Box<dyn Future<Output = Read> + Send + 'a>>;

pub(super) enum Arrival {
    Piece(String),
    End(End),
}

pub(crate) struct Reader {
    /// All that has arrived, so that a parser can go back.
    pub text: String,
    pub at: usize,
    pub out: Output,
    /// Where each piece ends.
    seams: Vec<usize>,
    end: Option<End>,
    arrivals: Receiver<Arrival>,
}

pub(super) fn poll<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

pub(crate) fn require(condition: bool) -> Read {
    condition.then_some(()).ok_or(Mismatch)
}

impl Reader {
    pub(super) fn new(arrivals: Receiver<Arrival>, out: Output) -> Self {
        Self { text: String::new(), at: 0, out, seams: Vec::new(), end: None, arrivals }
    }

    /// The JSON that `read` writes for a text that is all there, and that it must read to its end.
    pub(super) fn rewrite(text: &str, read: impl AsyncFnOnce(&mut Self) -> Read) -> Read<String> {
        let mut reader = Self::new(channel().1, Output::default());
        (reader.text, reader.end) = (text.into(), Some(End::Finished));
        let outcome = poll(pin!(read(&mut reader)));
        require(outcome == Poll::Ready(Ok(())) && reader.rest().trim().is_empty())?;
        Ok(reader.out.take_json())
    }

    fn rest(&self) -> &str {
        &self.text[self.at..]
    }

    /// Waits for the next piece, unless the reply has ended.
    async fn more(&mut self) -> bool {
        if self.end.is_none() {
            let arrivals = &mut self.arrivals;
            let arrival = poll_fn(move |_| match arrivals.try_recv() {
                Ok(arrival) => Poll::Ready(arrival),
                Err(TryRecvError::Empty) => Poll::Pending,
                Err(TryRecvError::Disconnected) => Poll::Ready(Arrival::End(End::Cut)),
            });
            match arrival.await {
                Arrival::Piece(piece) => self.text += &piece,
                Arrival::End(end) => self.end = Some(end),
            }
            self.seams.push(self.text.len());
        }
        self.end.is_none()
    }

    pub async fn peek(&mut self) -> Option<char> {
        while self.rest().is_empty() && self.more().await {}
        self.rest().chars().next()
    }

    pub async fn next(&mut self) -> Option<char> {
        self.peek().await.inspect(|next| self.at += next.len_utf8())
    }

    /// Whether the model ended its reply here, and so left out whatever is missing.
    pub async fn is_finished(&mut self) -> bool {
        self.peek().await.is_none() && self.end == Some(End::Finished)
    }

    pub async fn sees(&mut self, word: &str) -> bool {
        while self.rest().len() < word.len() && word.starts_with(self.rest()) && self.more().await {}
        self.rest().starts_with(word)
    }

    pub async fn sees_any(&mut self, words: &[&str]) -> bool {
        for word in words {
            if self.sees(word).await {
                return true;
            }
        }
        false
    }

    /// Whether `tag` is next as one token, and not spelled in pieces.
    pub async fn sees_token(&mut self, tag: &str) -> bool {
        self.sees(tag).await && {
            let next = self.seams.partition_point(|&seam| seam <= self.at);
            self.seams.get(next).is_none_or(|&seam| seam >= self.at + tag.len())
        }
    }

    pub async fn take(&mut self, word: &str) -> bool {
        let is_next = self.sees(word).await;
        self.at += if is_next { word.len() } else { 0 };
        is_next
    }

    /// Passes white space and then `word`, or nothing.
    pub async fn word(&mut self, word: &str) -> bool {
        let start = self.at;
        self.blank().await;
        let is_next = self.take(word).await;
        if !is_next {
            self.at = start;
        }
        is_next
    }

    pub async fn span(&mut self, includes: impl Fn(char) -> bool) -> String {
        let start = self.at;
        while let Some(next) = self.peek().await.filter(|&next| includes(next)) {
            self.at += next.len_utf8();
        }
        self.text[start..self.at].into()
    }

    pub async fn blank(&mut self) -> String {
        self.span(char::is_whitespace).await
    }

    /// Some more text, or `None` at one of `marks` or at the end.
    pub async fn text_before(&mut self, marks: &[&str]) -> Option<String> {
        if self.sees_any(marks).await {
            return None;
        }
        let start = self.at;
        self.next().await?;
        let may_be_mark = |next| marks.iter().any(|mark| mark.starts_with(next));
        self.at += self.rest().find(may_be_mark).unwrap_or(self.rest().len());
        Some(self.text[start..self.at].into())
    }

    /// Goes to the next of `marks`, and says whether there is one.
    pub async fn skip_to(&mut self, marks: &[&str]) -> bool {
        while self.text_before(marks).await.is_some() {}
        self.peek().await.is_some()
    }

    pub fn starts_line(&self) -> bool {
        let before = self.text[..self.at].trim_end_matches([' ', '\t']);
        before.is_empty() || before.ends_with('\n')
    }
}
