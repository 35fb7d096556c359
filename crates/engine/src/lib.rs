//! Loads models and runs them.
//!
//! An [`Engine`] is a model's weights on a device, and works on token ids. A [`TextModel`] adds the
//! tokenizer and the chat template. Replies, logits, perplexity and benchmarks all run on one step loop.

mod batch;
pub mod bench;
mod describe;
mod engine;
mod error;
mod logits;
mod perplexity;
mod reply;
mod request;
mod sampling;
mod scheduler;
pub mod shaders;
pub mod store;
mod text;
mod text_model;

pub use describe::{Description, Needs, describe};
pub use engine::{Engine, LoadOptions};
pub use error::{Error, Result};
pub use perplexity::Perplexity;
pub use pewter_graph::{Bytes, DType, Error as DeviceError, KernelTime};
pub use pewter_hub::Error as HubError;
pub use pewter_text::Chat;
pub use reply::{Finish, Piece, Reply, Timings};
pub use request::{Prompt, Request};
pub use sampling::SamplingOptions;
pub use text::{Text, TextOptions};
pub use text_model::TextModel;
