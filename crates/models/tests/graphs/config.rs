//! Settings, from JSON and from GGUF metadata.

use std::fs;
use std::path::Path;

use pewter_formats::gguf::{Header, Prefix};
use pewter_formats::{Pooling, read_json};
use pewter_graph::RopePairs;
use pewter_models::nn::{Biases, Decoder, RopeScaling};
use pewter_models::{LanguageModel, Result};
use pewter_testing::fixture;
use serde_json::{Value, json};

use crate::draft::Draft;
use crate::writer::{Writer, array, parse};
use crate::{assert_refused, settings};

/// A fixture's config with these keys set.
fn changed(name: &str, changes: Value) -> Result<Decoder> {
    let mut config = Draft::of(name).config;
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    LanguageModel::from_json("config.json", &config).map(settings)
}

fn from_gguf(writer: Writer) -> Result<Decoder> {
    LanguageModel::from_gguf_header(&writer.header()?).map(settings)
}

fn read(path: &Path) -> Result<Decoder> {
    LanguageModel::read(&pewter_models::open(path)?).map(settings)
}

fn windows(config: Result<Decoder>) -> Vec<Option<usize>> {
    config.unwrap().windows
}

#[test]
fn every_spelling_of_rope_means_the_same() {
    let expected = changed("llama-linear", json!({})).unwrap();
    assert_eq!((expected.rope.theta, expected.rope.scaling), (5e5, RopeScaling::Linear { factor: 4.0 }));
    for kind in ["type", "rope_type"] {
        let whole = json!({ kind: "linear", "factor": 4, "rope_theta": 500_000 });
        let plain = json!({ "rope_type": "default", "rope_theta": 5e5 });
        for changes in [
            json!({ "rope_scaling": { kind: "linear", "factor": 4 } }),
            json!({ "rope_scaling": null, "rope_theta": null, "rope_parameters": whole }),
            json!({ "rope_scaling": {}, "rope_theta": 7, "rope_parameters": whole }),
            json!({ "rope_theta": null, "rope_parameters": plain }),
        ] {
            assert_eq!(changed("llama-linear", changes.clone()).unwrap(), expected, "{changes}");
        }
    }
}

#[test]
fn unknown_rope_is_refused() {
    for place in ["rope_scaling", "rope_parameters"] {
        let with = |settings: Value| changed("qwen3", json!({ place: settings }));
        assert_refused(with(json!({ "type": "dynamic", "factor": 2 })), &["\"dynamic\"", "llama3 or yarn"]);
        assert_refused(with(json!({ "rope_type": "longrope" })), &["\"longrope\""]);
        assert_refused(with(json!({ "factor": 2 })), &["rope_type"]);
        assert_refused(with(json!({ "type": "linear" })), &["lacks \"factor\""]);
        assert_refused(with(json!({ "type": "linear", "factor": 0 })), &["RoPE factor is 0"]);
        assert_refused(with(json!({ "full_attention": { "rope_theta": 1e4 } })), &["each kind of layer"]);
        assert_refused(with(json!({ "partial_rotary_factor": 0.5 })), &["partial_rotary_factor"]);
    }
    assert_refused(
        from_gguf(Writer::model("llama").text("llama.rope.scaling.type", "longrope")),
        &["longrope"],
    );
}

#[test]
fn null_is_absent() {
    let optional = ["head_dim", "rope_scaling", "rope_parameters", "attention_bias", "quantization_config"];
    let nulls = Value::from_iter(optional.map(|key| (key, Value::Null)));
    assert_eq!(changed("qwen2", nulls).unwrap(), changed("qwen2", json!({})).unwrap());
    assert_eq!(changed("llama", json!({ "num_key_value_heads": null })).unwrap().config.kv_heads, 4);
    assert_refused(changed("llama", json!({ "hidden_size": null })), &["config.json lacks \"hidden_size\""]);
}

#[test]
fn windows_follow_each_architectures_rule() {
    assert_eq!(windows(changed("mistral", json!({}))), [Some(24); 2]);
    assert_eq!(windows(changed("mistral", json!({ "sliding_window": null }))), [None; 2]);
    assert_eq!(windows(changed("llama", json!({ "sliding_window": 24 }))), [None; 2]);
    assert_eq!(windows(changed("qwen2", json!({}))), [None; 2]);
    assert_eq!(windows(changed("qwen2-window", json!({}))), [None, Some(24)]);
    let listed = json!({ "layer_types": ["sliding_attention", "full_attention"] });
    assert_eq!(windows(changed("qwen2-window", listed.clone())), [Some(24), None]);
    assert_refused(changed("qwen2", listed), &["layer_types", "no window"]);

    let sliding = Writer::model("qwen2").u32("qwen2.attention.sliding_window", 8);
    assert_eq!(windows(from_gguf(sliding.clone())), [Some(8); 2]);
    let pattern = sliding.value("qwen2.attention.sliding_window_pattern", 9, &array(7, 2, &[0, 1]));
    assert_eq!(windows(from_gguf(pattern)), [None, Some(8)]);
}

#[test]
fn yarn_extends_the_context() {
    let yarn = json!({ "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768 });
    let config = changed("qwen2", json!({ "max_position_embeddings": 32768, "rope_scaling": yarn }));
    assert_eq!(config.unwrap().config.context, 131_072);
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let quantized = |method: &str| json!({ "quantization_config": { "quant_method": method, "bits": 4 } });
    for (changes, expected) in [
        (json!({ "model_type": "mamba" }), &["\"mamba\"", "llama, mistral, mistral3, mixtral"][..]),
        (quantized("awq"), &["AWQ", "GGUF"]),
        (quantized("gptq"), &["GPTQ"]),
        (quantized("bitsandbytes"), &["BITSANDBYTES"]),
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), &["LlamaForSequenceClassification"]),
        (json!({ "hidden_act": "gelu" }), &["\"gelu\""]),
        (json!({ "layer_types": ["full_attention", "linear_attention"] }), &["linear_attention"]),
        (json!({ "head_dim": 100 }), &["heads of 100"]),
        (json!({ "num_hidden_layers": 1u64 << 40 }), &["number of layers"]),
        (json!({ "num_attention_heads": 0, "head_dim": null }), &["number of heads is 0"]),
        (json!({ "num_key_value_heads": 3 }), &["4 heads cannot share 3"]),
        (json!({ "vocab_size": "many" }), &["vocab_size", "\"many\""]),
        (json!({ "rms_norm_eps": -1 }), &["norm epsilon is -1"]),
    ] {
        assert_refused(changed("llama", changes), &[&["config.json"], expected].concat());
    }
    let llama = || Writer::model("llama");
    for (writer, expected) in [
        (Writer::model("gemma2"), &["\"gemma2\"", "llama, mistral, mistral3, mixtral"][..]),
        (Writer::model("qwen2").u32("qwen2.expert_count", 8), &["8 experts"]),
        (llama().text("general.type", "adapter"), &["adapter"]),
        (llama().u32("llama.attention.value_length", 16), &["different sizes"]),
        (llama().u32("llama.block_count", u32::MAX), &["number of layers"]),
        (llama().tensor("blk.0.ssm_out.weight", &[1], 0, &[0; 4]), &["blk.0.ssm_out.weight"]),
    ] {
        assert_refused(from_gguf(writer), &[&["test.gguf"], expected].concat());
    }
}

#[test]
fn the_settings_of_llamas_relatives_are_checked() {
    for (name, changes, expected) in [
        ("granite", json!({ "logits_scaling": 0 }), "logit scaling is 0"),
        ("granite", json!({ "residual_multiplier": -1 }), "residual multiplier is -1"),
        ("smollm3", json!({ "no_rope_layers": [1] }), "too few layers"),
        ("smollm3", json!({ "use_sliding_window": true }), "use_sliding_window"),
    ] {
        assert_refused(changed(name, changes), &["config.json", expected]);
    }
    let granite = Writer::model("granite").f32("granite.logit_scale", 8.0);
    assert_refused(from_gguf(Writer::model("granite")), &["granite.logit_scale"]);
    assert_refused(from_gguf(granite.u32("granite.expert_count", 8)), &["8 experts"]);
}

#[test]
fn a_converted_file_has_the_settings_of_its_source() {
    let converted = |name: &str| read(&fixture("gguf").join(name)).unwrap();
    assert_eq!(converted("qwen2-00001-of-00003.gguf"), changed("qwen2", json!({})).unwrap());

    let mut biased = changed("llama-biases", json!({})).unwrap();
    assert_eq!(biased.biases, Biases { qkv: true, attention_output: true, mlp: true });
    biased.rope.pairs = RopePairs::Adjacent;
    assert_eq!(converted("llama-biases-q8_0.gguf"), biased);

    let mut yarn = changed("qwen3-yarn-tuned", json!({})).unwrap();
    yarn.rope.attention_factor = 1.3f32.into();
    assert_eq!(converted("qwen3-yarn-tuned.gguf"), yarn);
}

#[test]
fn gguf_rope_has_the_same_defaults_and_an_older_spelling() {
    let yarn = Writer::model("qwen3")
        .text("qwen3.rope.scaling.type", "yarn")
        .f32("qwen3.rope.scaling.factor", 4.0)
        .u32("qwen3.rope.scaling.original_context_length", 32);
    let (found, expected) = (from_gguf(yarn).unwrap().rope, changed("qwen3-yarn", json!({})).unwrap().rope);
    assert_eq!((found.scaling, found.attention_factor), (expected.scaling, expected.attention_factor));

    let old = Writer::model("llama").f32("llama.rope.scale_linear", 8.0);
    assert_eq!(from_gguf(old.clone()).unwrap().rope.scaling, RopeScaling::Linear { factor: 8.0 });
    assert_eq!(
        from_gguf(old.text("llama.rope.scaling.type", "none")).unwrap().rope.scaling,
        RopeScaling::None
    );
}

#[test]
fn a_ggufs_yarn_has_the_attention_factor_of_transformers() {
    let yarn =
        Writer::model("qwen3").text("qwen3.rope.scaling.type", "yarn").f32("qwen3.rope.scaling.factor", 4.0);
    // The first is the `attn_factor` of DeepSeek-R1-0528-Qwen3-8B, which leaves 1 + 0.1 ln 4 as it is.
    for (stated, expected) in [(0.878_248_9, 1.138_629), (1.0, 1.138_629), (1.3, 1.3)] {
        let config = from_gguf(yarn.clone().f32("qwen3.rope.scaling.yarn_attn_factor", stated)).unwrap();
        assert!((config.rope.attention_factor - expected).abs() < 1e-6, "{stated}: {:?}", config.rope);
    }
}

#[test]
fn a_ggufs_keys_for_other_computations_are_refused_unless_they_are_off() {
    let with = |key: &str, value: f32| from_gguf(Writer::model("llama").f32(&format!("llama.{key}"), value));
    for (key, off) in [
        ("final_logit_softcapping", 0.0),
        ("attn_logit_softcapping", 0.0),
        ("rope.scaling.alpha", 0.0),
        ("logit_scale", 1.0),
        ("embedding_scale", 0.0),
        ("attention.scale", 32f32.powf(-0.5)),
    ] {
        with(key, off).unwrap();
        assert_refused(with(key, 8.0), &[key]);
    }
    let unrotated = Writer::model("llama").value("llama.attention.rope_pattern", 9, &array(7, 2, &[1, 0]));
    assert_refused(from_gguf(unrotated), &["layers without RoPE"]);
}

#[test]
fn the_slips_of_converters_are_passed_over() {
    let stray = Writer::model("llama").tensor("blk.0.attn_rot_embd", &[16], 0, &[0; 64]);
    let stray = stray.tensor("blk.1.attn_rot_embd.weight", &[16], 0, &[0; 64]);
    assert_eq!(from_gguf(stray).unwrap(), from_gguf(Writer::model("llama")).unwrap());
    // Ollama writes the width over the number of heads.
    let wide =
        Writer::model("llama").u32("llama.attention.key_length", 64).u32("llama.rope.dimension_count", 32);
    assert_eq!(from_gguf(wide).unwrap().rope.dims, 64);
}

#[test]
fn a_header_alone_gives_the_settings() {
    let header = |name: &str| {
        let bytes = fs::read(fixture("gguf").join(name)).unwrap();
        let len = parse(&bytes).unwrap().tensors[0].offset as usize;
        match Header::parse_prefix(name, &bytes[..len], bytes.len() as u64).unwrap() {
            Prefix::Complete(header) => LanguageModel::from_gguf_header(&header).unwrap(),
            Prefix::NeedMore { .. } => panic!("{name} has its header before its tensors"),
        }
    };
    assert_eq!(settings::<Decoder>(header("llama.gguf")), read(&fixture("gguf/llama.gguf")).unwrap());
    assert_eq!(header("qwen2-00001-of-00003.gguf").config.vocabulary, 323);
}

#[test]
fn a_gguf_without_a_model_that_runs_says_what_it_holds() {
    assert_refused(from_gguf(Writer::model("clip")), &["--mmproj"]);
    let vocabulary = Writer::new().text("general.architecture", "llama");
    assert_refused(from_gguf(vocabulary), &["a vocabulary but no weights"]);
    for (kind, name) in [(35, "TQ2_0"), (99, "type 99")] {
        let writer = Writer::model("llama").tensor("blk.0.ffn_up.weight", &[256, 1], kind, &[0; 66]);
        assert_refused(from_gguf(writer), &[name, "blk.0.ffn_up.weight", "Q4_K", "IQ4_XS"]);
    }
}

#[test]
fn a_quantisation_of_mlx_that_cannot_run_is_refused_by_its_config() {
    let mut config = read_json(&fixture("mlx/qwen2/config.json")).unwrap();
    config["quantization"]["mode"] = json!("nf4");
    assert_refused(LanguageModel::from_json("config.json", &config), &["MLX", "\"nf4\""]);
}

#[test]
fn qwen3_embedding_is_known_without_its_head_and_its_pooling_folder() {
    let folder = tempfile::TempDir::new().unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::copy(fixture("mlx/qwen3").join(name), folder.path().join(name)).unwrap();
    }
    let pooling = || pewter_models::pooling(&pewter_models::open(folder.path()).unwrap()).unwrap();
    assert_eq!(pooling(), None);
    for name in ["tokenizer.json", "modules.json"] {
        fs::copy(fixture("embedding").join(name), folder.path().join(name)).unwrap();
        assert_eq!(pooling(), Some(Pooling::LastToken));
    }

    let mut draft = Draft::of("qwen3");
    draft.config["tie_word_embeddings"] = false.into();
    let folder = draft.write();
    let untied = pewter_models::open(folder.path()).unwrap();
    assert!(
        pewter_models::only_embeds(&untied) && LanguageModel::read(&untied).unwrap().config.tied_embeddings
    );
}
