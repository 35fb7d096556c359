//! Idefics3 and SmolVLM: a Llama that takes pictures.

use pewter_formats::MlxLayout;

use super::llama;
use crate::nn::has_token;
use crate::{Architecture, Exceptions};

pub const ARCHITECTURE: Architecture = Architecture {
    model_types: &["idefics3", "smolvlm"],
    towers: &[&crate::vision::idefics3::TOWER],
    exceptions: Exceptions {
        // Its GGUF is a Llama's in all else.
        gguf_mark: Some(|metadata| has_token(metadata, "<fake_token_around_image>")),
        other_parts: &["vision_model.", "connector."],
        mlx_layout: Some(MlxLayout {
            mark: "language_model.embed_tokens.weight",
            prefixes: &[MlxLayout::HEAD, ("language_model.", "model.text_model."), ("", "model.")],
            plus_one: &[],
        }),
        ..Exceptions::NONE
    },
    ..llama::ARCHITECTURE
};
