//! What architectures share: layers, and the readers of the settings that most of them have.

mod config;
mod decoder;
mod gguf;
mod json;
mod layers;
mod modules;
pub(crate) mod names;
mod rope;

pub use self::config::{Biases, TextConfig, all_but_every, check_windows};
pub use self::decoder::{Attention, AttentionMode, Block, Decoder, FeedForward, Mixer, Mlp, stack};
pub use self::gguf::GgufConfig;
pub use self::json::{Defaults, JsonConfig};
pub use self::layers::{gated_mlp, linear, rms_norm};
pub use self::modules::{ClippedLinear, Linear, Norm};
pub use self::rope::{ROPE_THETA, RopeConfig, RopeScaling, unsupported_rope};
