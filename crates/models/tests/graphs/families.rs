//! The settings that Qwen3.5 and Gemma 4 add to a decoder's.

use pewter_models::nn::{Decoder, RopeScaling};
use pewter_models::text::gemma4::Gemma4;
use pewter_models::text::qwen3_5::Qwen3_5;
use pewter_models::{LanguageModel, Result};
use pewter_testing::fixture;
use serde_json::{Value, json};

use crate::draft::Draft;
use crate::{assert_refused, settings};

/// A fixture's config with these keys set for its language model.
fn changed(name: &str, changes: Value) -> Result<LanguageModel> {
    let mut config = Draft::of(name).config;
    config["text_config"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    LanguageModel::from_json("config.json", &config)
}

fn converted(name: &str) -> LanguageModel {
    LanguageModel::read(&pewter_models::open(&fixture("gguf").join(name)).unwrap()).unwrap()
}

#[test]
fn every_spelling_of_qwen3_5_means_the_same() {
    let own: Qwen3_5 = settings(changed("qwen3_5", json!({})).unwrap());
    assert_eq!(
        (own.decoder.rope.dims, &*own.linear, own.rope_sections),
        (64, &[true, false, true][..], [11, 11, 10])
    );
    let scaling = json!({ "type": "default", "mrope_interleaved": true, "mrope_section": [11, 11, 10] });
    let older = json!({ "rope_parameters": null, "rope_theta": 1e4, "partial_rotary_factor": 0.25, "rope_scaling": scaling });
    for changes in [json!({ "layer_types": null }), json!({ "full_attention_interval": null }), older] {
        assert_eq!(own, settings(changed("qwen3_5", changes.clone()).unwrap()), "{changes}");
    }
    // The first of these also has the layer that predicts a further token.
    for file in ["qwen3_5/qwen3_5-q8_0.gguf", "qwen3_5-apart.gguf"] {
        assert_eq!(Qwen3_5 { tiled_heads: true, ..own.clone() }, settings(converted(file)), "{file}");
    }
}

#[test]
fn every_spelling_of_gemma_4_means_the_same() {
    let own: Gemma4 = settings(changed("gemma4", json!({})).unwrap());
    assert_eq!(
        (own.full_head_dim, own.caching_layers, &*own.ffn_widths),
        (512, 3, &[160, 160, 160, 320, 320][..])
    );
    assert_eq!(own.full_rope.scaling, RopeScaling::Proportional { share: 0.25 });
    let saved = json!({ "global_head_dim": null, "per_layer_config": { "2": { "head_dim": 512 }, "4": { "head_dim": 512 } } });
    for changes in [saved, json!({ "rope_parameters": null })] {
        assert_eq!(own, settings(changed("gemma4", changes.clone()).unwrap()), "{changes}");
    }
    let file: Gemma4 = settings(converted("gemma4/gemma4-q8_0.gguf"));
    assert_eq!((file.decoder.config.head_dim, file.decoder.rope.rope()), (256, own.decoder.rope.rope()));
    // The file has its share of turning pairs as a tensor.
    let decoder = Decoder { rope: own.decoder.rope.clone(), ..file.decoder };
    assert_eq!(Gemma4 { decoder, full_rope: own.full_rope.clone(), ..file }, own);
}

#[test]
fn other_sizes_of_the_families_are_refused_by_name() {
    for (name, changes, expected) in [
        ("qwen3_5", json!({ "attn_output_gate": false }), "\"attn_output_gate\": false"),
        ("qwen3_5", json!({ "linear_num_key_heads": 3 }), "4 value heads cannot share 3"),
        ("qwen3_5", json!({ "linear_num_key_heads": 0 }), "4 value heads cannot share 0"),
        ("qwen3_5", json!({ "linear_value_head_dim": 64 }), "keys of 128 and values of 64"),
        ("qwen3_5", json!({ "linear_conv_kernel_dim": 0 }), "convolution's length"),
        ("qwen3_5", json!({ "layer_types": ["linear_attention"] }), "layer_types"),
        ("gemma4", json!({ "enable_moe_block": true }), "experts"),
        ("gemma4", json!({ "use_bidirectional_attention": "all" }), "both directions"),
        ("gemma4", json!({ "num_kv_shared_layers": 3 }), "no layer of its kind"),
        ("gemma4", json!({ "per_layer_config": { "2": { "head_dim": 512 } } }), "per_layer_config"),
        ("gemma4", json!({ "per_layer_config": { "9": { "head_dim": 512 } } }), "per_layer_config"),
        ("gemma4", json!({ "final_logit_softcapping": 0 }), "logit cap is 0"),
        ("gemma4", json!({ "pad_token_id": 389 }), "pad token 389"),
    ] {
        assert_refused(changed(name, changes), &["config.json", expected]);
    }
}
