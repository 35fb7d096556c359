//! Loads models and runs them.
//!
//! An [`Engine`] is a model's weights on a device, and works on token ids. A [`TextModel`] adds the
//! tokenizer and the chat template. Replies, logits, perplexity and benchmarks all run on one step loop.

#[macro_use]
mod error;

pub mod bench;
mod bounds;
mod cache;
mod constraint;
mod describe;
pub mod doctor;
mod embed;
mod engine;
pub mod image;
mod logits;
mod media;
mod media_embeddings;
mod prompt;
mod reply;
mod request;
mod sampling;
mod scheduler;
pub mod shaders;
mod speculation;
pub mod speech;
pub mod store;
pub mod stress;
mod text;
mod text_model;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use bounds::Length;
pub use describe::{Description, Needs, describe};
pub use embed::{EmbedInput, Embedding};
pub use engine::{Engine, LoadOptions};
pub use error::{Error, Result};
pub use logits::{Candidate, Perplexity, TokenLogprobs};
pub use media_embeddings::MediaEmbeddings;
pub use pewter_formats::{ModelFiles, Pooling, Summary};
pub use pewter_graph::{Bytes, DType, Error as DeviceError, KernelTime};
pub use pewter_hub::Error as HubError;
pub use pewter_models::{ModelKind, identify};
pub use pewter_text::{Chat, ToolCall};
pub use prompt::Encoded;
pub use reply::{Finish, Piece, Reply, Timings};
pub use request::{Attachment, Effort, Format, MAX_ALTERNATIVES, MediaKind, Prompt, Request, ToolChoice};
pub use sampling::SamplingOptions;
pub use scheduler::{Drafts, Stats};
pub use speculation::Speculation;
pub use text::{Text, TextOptions};
pub use text_model::{Capabilities, TextModel, shared_context};

/// It is asked between the parts of long work, which ends with [`Error::Cancelled`] once it says so.
pub type Cancel<'a> = &'a mut dyn FnMut() -> bool;

/// A panic leaves nothing that these locks guard half changed, or else it is noted there.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
