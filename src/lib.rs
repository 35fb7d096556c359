//! Runs language and image models on any GPU through Metal or Vulkan, or on the CPU.
//!
//! ```no_run
//! use pewter::{Model, Piece, Request};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! for piece in model.generate(&Request::new("Why is the sky blue?"))? {
//!     if let Piece::Text(text) = piece? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), pewter::Error>(())
//! ```
//!
//! [`ImageModel`] makes and edits pictures, [`Upscaler`] enlarges them, and [`Transcriber`] writes down speech.
//! [`tensor`] gives programs with a network of their own the same kernels.
//!
//! Warnings, such as a fall back from the GPU to the CPU, go through the `tracing` crate.
//!
//! Both features are on by default: `cli` builds the `pewter` command, and `tls` lets downloads use HTTPS.

#![warn(missing_docs)]

mod error;
mod image;
mod model;
mod pixels;
mod reply;
mod request;
mod speech;
pub mod tensor;

pub use image::{ImageModel, ImageProgress, ImageRequest, Upscaler, Variant};
pub use model::{DownloadProgress, KvCache, LoadOptions, Model, Quantization};
pub use pewter_runtime::{Error, ErrorKind, Result};
pub use pixels::Pixels;
pub use reply::{FinishReason, Piece, Reply};
pub use request::{Message, Request};
pub use speech::{Recording, Segment, Transcriber, Transcript};
