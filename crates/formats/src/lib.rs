//! Reads models from GGUF files and from folders of safetensors, and presents both as a [`Checkpoint`].
//! A part of a model that comes in several, as image models do, is a [`component::Component`].

mod checkpoint;
pub mod component;
mod error;
mod file;
mod generation;
pub mod gguf;
mod json;
mod mlx;
pub mod mmproj;
mod mxfp4;
pub mod ollama;
mod pooling;
pub mod safetensors;
mod scaled;
pub mod settings;
mod tensors;
mod weights;

pub use checkpoint::{ADAPTER_FILES, CONFIG, Checkpoint};
pub use error::{Error, Result};
pub use file::{ModelFiles, names_type, open_with_head, read_text, refuse_irregular};
pub use generation::GenerationDefaults;
pub use json::{Fields, JsonFile, check_json_size, json_error, parse_json, read_json};
pub use mlx::MlxLayout;
pub use pooling::Pooling;
pub use tensors::{ElementType, Summary, TensorEntry, Tensors};
pub use weights::{Naming, Weights, unused_tensors};
