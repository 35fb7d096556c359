//! Model architectures, each a function that records a graph. None names a device.
//!
//! To learn whether a model can run before its weights are at hand, use [`registry::identify_config`] or
//! [`registry::identify_gguf`].

pub mod audio;
pub mod image;
mod language;
pub mod nn;
pub mod registry;
pub mod tower;
pub mod vision;

pub use pewter_formats::{Error, Result};

pub use self::language::{
    Architecture, Exceptions, LanguageModel, MediaInputs, Model, RopeOrder, TextGraph, build, build_for,
    final_norm, only_embeds, pooling,
};
pub use self::nn::TextConfig;
pub use self::registry::{ModelKind, identify, open, text};
