//! Granite 3 with experts.

use super::granite;
use crate::nn::Mixture;
use crate::{Architecture, Exceptions};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["granitemoe"],
    gguf_names: &["granitemoe"],
    from_json: |json| {
        granite::from_json(json, Some(Mixture::from_json(json, [8, 2], json.require("intermediate_size")?)?))
    },
    from_gguf: |gguf| granite::from_gguf(gguf, Some(Mixture::from_gguf(gguf)?)),
    exceptions: Exceptions {
        folder_in_layer: &[
            ("mlp.gate", "block_sparse_moe.router.layer"),
            ("mlp.gate", "block_sparse_moe.router"),
            ("mlp", "block_sparse_moe"),
        ],
        ..Exceptions::NONE
    },
    ..granite::ARCHITECTURE
};
