//! Pewter's tokenizers and chat templates, and the filters that a streamed reply goes through.
//!
//! A prompt is [`ChatTemplate::encode`] or [`Tokenizer::encode`]. A reply's tokens go through a
//! [`Decoder`], then a [`ReplyParser`] and [`StopStrings`]. A [`Grammar`] limits
//! which tokens may be drawn.

mod chat;
mod decoder;
mod dialects;
mod error;
mod grammar;
mod reply;
mod stop;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tools;
mod watch;

pub use chat::{Chat, ChatTemplate, Prompt};
pub use decoder::Decoder;
pub use dialects::{DIALECTS, Dialect, GENERIC, ReasoningTags};
pub use error::{Error, Result};
pub use grammar::{Calls, Grammar, Grammars, Shape, Thinking};
pub use reply::{End, Expected, Parsed, ReplyParser};
pub use stop::StopStrings;
pub use tokenizer::{EncodeOptions, Tokenizer};
pub use tools::{Tool, ToolCall};
