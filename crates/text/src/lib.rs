//! Pewter's tokenizers and chat templates, and the filters that a streamed reply goes through.
//!
//! A prompt is [`ChatTemplate::encode`] or [`Tokenizer::encode`]. A reply's tokens go through a
//! [`Decoder`], then a [`ReasoningSplitter`], a [`CallParser`] and [`StopStrings`]. A [`Grammar`] limits
//! which tokens may be drawn.

mod chat;
mod decoder;
mod dialects;
mod error;
mod grammar;
mod reasoning;
mod stop;
#[cfg(test)]
mod tests;
mod tokenizer;
mod tools;

pub use chat::{Chat, ChatTemplate, Prompt};
pub use decoder::Decoder;
pub use error::{Error, Result};
pub use grammar::{Calls, Grammar, Grammars, Shape, Thinking};
pub use reasoning::{ReasoningForm, ReasoningSplitter, Split};
pub use stop::StopStrings;
pub use tokenizer::{EncodeOptions, Tokenizer};
pub use tools::{CallForm, CallParser, Parsed, Tool, ToolCall, ToolSupport};
