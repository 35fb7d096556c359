//! What a parser has made of a reply, passed on as soon as it is certain.

use std::mem::take;
use std::sync::mpsc::Sender;

use super::Parsed;
use crate::ToolCall;

#[derive(Default)]
pub(crate) struct Output {
    /// Nobody listens to a text that is only rewritten.
    sender: Option<Sender<Parsed>>,
    /// Whether calls may come, before which white space is dropped.
    trims_text: bool,
    /// White space that is passed on only if more of the same kind follows.
    text_gap: String,
    reasoning_gap: String,
    pub has_text: bool,
    /// Whether the last thing that was not white space is a call.
    follows_call: bool,
    /// A call's arguments so far, or an answer in JSON.
    json: String,
    /// What `json` goes out as, and how much of it has.
    stream: Option<(Stream, usize)>,
    /// How many values that may yet be replaced are being written.
    holds: usize,
    /// While this is set, calls gather here and nothing of them goes out.
    pub(super) drafts: Option<Vec<ToolCall>>,
    /// Where the last whole call ends in the reply.
    pub(super) settled: usize,
    /// A call was broken off before this place in the reply. What is read again there is not streamed again.
    broken_before: usize,
}

type Stream = fn(String) -> Parsed;

impl Output {
    pub(super) fn new(sender: Sender<Parsed>, trims_text: bool) -> Self {
        Self { sender: Some(sender), trims_text, ..Self::default() }
    }

    pub(super) fn send(&self, parsed: Parsed) {
        drop(self.sender.as_ref().map(|sender| sender.send(parsed)));
    }

    pub fn text(&mut self, text: &str) {
        let ready = if self.trims_text { after_gap(&mut self.text_gap, text) } else { text.into() };
        if !ready.is_empty() {
            (self.has_text, self.follows_call) = (true, false);
            self.send(Parsed::Text(ready));
        }
    }

    pub(super) fn end_text(&mut self) {
        if !self.follows_call && !self.text_gap.is_empty() {
            let gap = take(&mut self.text_gap);
            self.send(Parsed::Text(gap));
        }
    }

    pub fn reasoning(&mut self, text: &str) {
        let ready = after_gap(&mut self.reasoning_gap, text);
        if !ready.is_empty() {
            self.send(Parsed::Reasoning(ready));
        }
    }

    pub(super) fn end_reasoning(&mut self) {
        self.reasoning_gap.clear();
    }

    pub(super) fn call(&mut self, call: ToolCall) {
        match &mut self.drafts {
            Some(drafts) => drafts.push(call),
            None => {
                (self.text_gap, self.follows_call) = (String::new(), true);
                self.send(Parsed::Call(call));
            }
        }
    }

    /// Names the call that is being written. Its arguments follow as they come.
    pub fn announce(&mut self, name: &str, at: usize) {
        if self.stream.is_none() && self.drafts.is_none() && at > self.broken_before {
            self.send(Parsed::CallName(name.into()));
            self.stream_as(Parsed::CallArguments);
        }
    }

    pub(super) fn stream_as(&mut self, stream: Stream) {
        self.stream = Some((stream, 0));
        self.write("");
    }

    pub fn write(&mut self, json: &str) {
        self.json += json;
        if let Some((stream, sent)) =
            self.stream.filter(|&(_, sent)| self.holds == 0 && sent < self.json.len())
        {
            self.send(stream(self.json[sent..].into()));
            self.stream = Some((stream, self.json.len()));
        }
    }

    /// Writes text as the inside of a JSON string.
    pub fn write_escaped(&mut self, text: &str) {
        let quoted = super::json::quote(text);
        self.write(&quoted[1..quoted.len() - 1]);
    }

    /// Keeps back what is written from now on, until [`Self::take_held`] is given the result.
    pub(super) fn hold(&mut self) -> usize {
        self.holds += 1;
        self.json.len()
    }

    pub(super) fn take_held(&mut self, start: usize) -> String {
        self.holds -= 1;
        self.json.split_off(start)
    }

    pub(super) fn json(&self) -> &str {
        &self.json
    }

    pub fn break_off(&mut self, before: usize) {
        if self.stream.is_some() {
            self.broken_before = before;
        }
        self.take_json();
    }

    pub(super) fn take_json(&mut self) -> String {
        (self.stream, self.holds) = (None, 0);
        take(&mut self.json)
    }
}

/// `text` after what `gap` held, without the white space at its end, which `gap` holds from now on.
fn after_gap(gap: &mut String, text: &str) -> String {
    let (words, blank) = text.split_at(text.trim_end().len());
    let ready = if words.is_empty() { String::new() } else { take(gap) + words };
    *gap += blank;
    ready
}
