//! What architectures share: the recorder, a decoder's layers, and the readers of the settings that most of them have.

mod decoder;
mod experts;
mod gguf;
mod json;
pub(crate) mod names;
mod recorder;
mod rope;

pub use self::decoder::{
    Attention, AttentionMode, Biases, Block, Decoder, FeedForward, Mixer, Mlp, TextConfig, all_but_every,
};
pub use self::experts::Mixture;
pub use self::gguf::GgufConfig;
pub use self::json::{Defaults, JsonConfig};
pub(crate) use self::recorder::try_array;
pub use self::recorder::{Recorder, Recording};
pub(crate) use self::rope::check_head_dim;
pub use self::rope::{ROPE_THETA, RopeConfig, RopeScaling, unsupported_rope};
