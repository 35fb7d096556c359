//! Loads models and runs them.
//!
//! An [`Engine`] is a model's weights on a device, and works on token ids. A [`TextModel`] adds the
//! tokenizer and the chat template. Replies, logits, perplexity and benchmarks all run on one step loop.

mod attachment;
mod batch;
pub mod bench;
pub mod bench_image;
mod bounds;
mod constraint;
mod describe;
mod describe_image;
pub mod doctor;
mod embed;
mod engine;
mod error;
mod filters;
pub mod image;
mod logits;
mod logprobs;
mod media;
mod media_embeddings;
mod perplexity;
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
mod traffic;

pub use attachment::{Attachment, MediaKind};
pub use bounds::Length;
pub use describe::{Description, Needs, Sizes, describe};
pub use describe_image::{ImageDescription, ImageDetails, describe_image};
pub use embed::{EmbedInput, Embedding};
pub use engine::{Engine, LoadOptions};
pub use error::{Error, Result};
pub use logprobs::{Candidate, TokenLogprobs};
pub use media_embeddings::MediaEmbeddings;
pub use perplexity::Perplexity;
pub use pewter_formats::{ModelFiles, Pooling, Summary};
pub use pewter_graph::{Bytes, DType, Error as DeviceError, KernelTime};
pub use pewter_hub::Error as HubError;
pub use pewter_models::{ModelKind, identify};
pub use pewter_text::{Chat, ToolCall};
pub use prompt::Encoded;
pub use reply::{Finish, Piece, Reply, Timings};
pub use request::{Effort, Format, MAX_ALTERNATIVES, Prompt, Request, ToolChoice};
pub use sampling::SamplingOptions;
pub use scheduler::{Drafts, Stats};
pub use speculation::Speculation;
pub use text::{Text, TextOptions};
pub use text_model::{Capabilities, TextModel, shared_context};
