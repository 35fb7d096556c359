//! What architectures share: the recorder, a decoder's layers, and the readers of the settings that most of them have.

mod decoder;
mod experts;
mod gguf;
mod json;
mod mamba;
pub(crate) mod names;
mod recorder;
mod rope;

pub use self::decoder::{
    Attention, AttentionMode, Biases, Block, Decoder, FeedForward, Mixer, Mlp, TextConfig, all_but_every,
};
pub use self::experts::Mixture;
pub use self::gguf::{GgufConfig, has_token};
pub use self::json::{Defaults, JsonConfig, current_layer_type};
pub use self::mamba::Mamba;
pub(crate) use self::recorder::try_array;
pub use self::recorder::{Recorder, Recording};
pub use self::rope::{ROPE_THETA, RopeConfig, RopeScaling, unsupported_rope};
pub(crate) use self::rope::{check_head_dim, yarn_attention_factor};
