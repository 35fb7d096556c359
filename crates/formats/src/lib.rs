//! Reads models from GGUF files and from folders of safetensors, and presents both in one form.

mod error;
mod file;
pub mod gguf;
mod json;
mod tensors;

pub use error::{Error, Result};
pub use file::read_text;
pub use json::{Fields, parse_json, read_json};
pub use tensors::{ElementType, Summary, TensorEntry};
