//! Settings, from JSON and from GGUF metadata.

use std::fs;

use pewter_formats::{Biases, Checkpoint, DecoderConfig, GenerationDefaults, Result, RopeScaling};
use pewter_graph::RopePairs;
use pewter_testing::fixture;
use serde_json::{Value, json};

use crate::assert_refused;
use crate::draft::Draft;
use crate::writer::{Writer, array};

/// A fixture's config with these keys set.
fn changed(name: &str, changes: Value) -> Result<DecoderConfig> {
    let mut config = Draft::of(name).config;
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    DecoderConfig::from_json("config.json", &config)
}

fn from_gguf(writer: Writer) -> Result<DecoderConfig> {
    DecoderConfig::from_gguf_header(&writer.header()?)
}

fn windows(config: Result<DecoderConfig>) -> Vec<Option<usize>> {
    config.unwrap().layers.iter().map(|layer| layer.window).collect()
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
    assert_eq!(changed("llama", json!({ "num_key_value_heads": null })).unwrap().kv_heads, 4);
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
    assert_eq!(config.unwrap().context, 131_072);
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let quantized = |method: &str| json!({ "quantization_config": { "quant_method": method, "bits": 4 } });
    for (changes, expected) in [
        (json!({ "model_type": "mamba" }), &["\"mamba\"", "llama, mistral, qwen2, qwen3"][..]),
        (quantized("awq"), &["AWQ", "GGUF"]),
        (quantized("gptq"), &["GPTQ"]),
        (quantized("fp8"), &["FP8"]),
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
        (Writer::model("gemma2"), &["\"gemma2\"", "llama, mistral, qwen2, qwen3"][..]),
        (llama().u32("llama.expert_count", 8), &["8 experts"]),
        (llama().text("general.type", "adapter"), &["adapter"]),
        (llama().u32("llama.attention.value_length", 16), &["different sizes"]),
        (llama().u32("llama.block_count", u32::MAX), &["number of layers"]),
        (llama().tensor("blk.0.ffn_up_exps.weight", &[1], 0, &[0; 4]), &["blk.0.ffn_up_exps.weight"]),
    ] {
        assert_refused(from_gguf(writer), &[&["test.gguf"], expected].concat());
    }
}

#[test]
fn a_converted_file_has_the_settings_of_its_source() {
    let converted = |name: &str| Checkpoint::open(&fixture("gguf").join(name)).unwrap().config().unwrap();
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
    let (read, expected) = (from_gguf(yarn).unwrap().rope, changed("qwen3-yarn", json!({})).unwrap().rope);
    assert_eq!((read.scaling, read.attention_factor), (expected.scaling, expected.attention_factor));

    let old = Writer::model("llama").f32("llama.rope.scale_linear", 8.0);
    assert_eq!(from_gguf(old.clone()).unwrap().rope.scaling, RopeScaling::Linear { factor: 8.0 });
    assert_eq!(
        from_gguf(old.text("llama.rope.scaling.type", "none")).unwrap().rope.scaling,
        RopeScaling::None
    );
}

fn defaults(config_eos: Value, generation: Option<Value>) -> Result<GenerationDefaults> {
    let mut draft = Draft::of("llama");
    draft.config["eos_token_id"] = config_eos;
    let folder = draft.write();
    if let Some(generation) = generation {
        fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
    }
    Checkpoint::open(folder.path())?.generation_defaults()
}

#[test]
fn end_tokens_are_gathered_from_both_files() {
    for (in_config, in_generation, expected) in [
        (json!(2), None, &[2][..]),
        (json!([9, 2]), None, &[2, 9]),
        (Value::Null, Some(json!([5, 4])), &[4, 5]),
        (json!(2), Some(json!([2, 7])), &[2, 7]),
        (json!(2), Some(Value::Null), &[2]),
    ] {
        let generation = in_generation.map(|ids| json!({ "eos_token_id": ids }));
        assert_eq!(defaults(in_config, generation).unwrap().end_tokens, expected);
    }
    assert_refused(defaults(json!("</s>"), None), &["eos_token_id", "a token id or a list"]);
}

#[test]
fn sampling_defaults_come_from_either_format() {
    let expected = GenerationDefaults {
        do_sample: Some(true),
        temperature: Some(0.6),
        top_k: Some(20),
        top_p: Some(0.95),
        min_p: Some(0.05),
        repeat_penalty: Some(1.1),
        end_tokens: vec![1, 3, 4, 5],
        ..GenerationDefaults::default()
    };
    let generation = json!({
        "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05,
        "repetition_penalty": 1.1,
    });
    assert_eq!(defaults(json!([1, 3, 4, 5]), Some(generation)).unwrap(), expected);
    assert_eq!(defaults(Value::Null, None).unwrap(), GenerationDefaults::default());
    assert_refused(
        defaults(json!(2), Some(json!({ "top_p": 7 }))),
        &["generation_config.json", "top_p to 7"],
    );

    let writer = Writer::new()
        .f32("general.sampling.temp", 0.6)
        .u32("general.sampling.top_k", 20)
        .f32("general.sampling.top_p", 0.95)
        .f32("general.sampling.min_p", 0.05)
        .f32("general.sampling.penalty_repeat", 1.1)
        .u32("tokenizer.ggml.eos_token_id", 5)
        .u32("tokenizer.ggml.eot_token_id", 3)
        .u32("tokenizer.ggml.eom_token_id", 4)
        // Only the second is both a special token and an end.
        .texts("tokenizer.ggml.tokens", &["</s>", "<|eot_id|>", "<|im_start|>"])
        .value("tokenizer.ggml.token_type", 9, &array(0, 3, &[1, 3, 3]));
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, writer.bytes()).unwrap();
    let read = Checkpoint::open(file.path()).unwrap().generation_defaults().unwrap();
    assert_eq!(read, GenerationDefaults { do_sample: None, ..expected });
}

#[test]
fn every_setting_of_a_generation_config_is_applied_or_refused() {
    let stated = json!({
        "max_new_tokens": 9, "stop_strings": "END", "suppress_tokens": [8], "bad_words_ids": [[7], [2]],
        "presence_penalty": 0.5, "frequency_penalty": 0.25,
        // transformers once wrote all its defaults.
        "max_length": 20, "min_length": 0, "num_beams": 1, "typical_p": 1.0, "no_repeat_ngram_size": 0,
        "length_penalty": 1.0, "forced_bos_token_id": null, "begin_suppress_tokens": [], "token_healing": false,
    });
    let expected = GenerationDefaults {
        max_tokens: Some(9),
        stop: vec!["END".into()],
        banned_tokens: vec![7, 8],
        presence_penalty: Some(0.5),
        frequency_penalty: Some(0.25),
        end_tokens: vec![2],
        ..GenerationDefaults::default()
    };
    assert_eq!(defaults(json!(2), Some(stated)).unwrap(), expected);
    for (key, value) in [
        ("num_beams", json!(4)),
        ("no_repeat_ngram_size", json!(3)),
        ("forced_bos_token_id", json!(0)),
        ("bad_words_ids", json!([[1, 2]])),
        ("sequence_bias", json!([[[5], -1.0]])),
    ] {
        assert_refused(defaults(json!(2), Some(json!({ key: value }))), &["generation_config.json", key]);
    }
}

#[test]
fn every_sampling_key_of_a_gguf_is_applied_or_refused() {
    let read = |writer: Writer| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, writer.bytes()).unwrap();
        Checkpoint::open(file.path())?.generation_defaults()
    };
    let stated =
        (Writer::new().u32("general.sampling.penalty_last_n", 32).u32("general.sampling.mirostat", 0))
            .value("tokenizer.ggml.suppress_tokens", 9, &array(0, 2, &[9, 4]))
            .u32("tokenizer.ggml.eot_token_id", u32::MAX);
    let expected =
        GenerationDefaults { repeat_window: Some(32), banned_tokens: vec![4, 9], ..Default::default() };
    assert_eq!(read(stated).unwrap(), expected);
    for key in ["general.sampling.mirostat", "general.sampling.xtc_probability"] {
        assert_refused(read(Writer::new().u32(key, 1)), &[key]);
    }
}

fn gguf_config(writer: Writer) -> Result<DecoderConfig> {
    DecoderConfig::from_gguf_header(&writer.header()?)
}

#[test]
fn a_ggufs_yarn_has_the_attention_factor_of_transformers() {
    let yarn =
        Writer::model("qwen3").text("qwen3.rope.scaling.type", "yarn").f32("qwen3.rope.scaling.factor", 4.0);
    // The first is the `attn_factor` of DeepSeek-R1-0528-Qwen3-8B, which leaves 1 + 0.1 ln 4 as it is.
    for (stated, expected) in [(0.878_248_9, 1.138_629), (1.0, 1.138_629), (1.3, 1.3)] {
        let config = gguf_config(yarn.clone().f32("qwen3.rope.scaling.yarn_attn_factor", stated)).unwrap();
        assert!((config.rope.attention_factor - expected).abs() < 1e-6, "{stated}: {:?}", config.rope);
    }
}

#[test]
fn a_ggufs_keys_for_other_computations_are_refused_unless_they_are_off() {
    let with =
        |key: &str, value: f32| gguf_config(Writer::model("llama").f32(&format!("llama.{key}"), value));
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
    assert_refused(gguf_config(unrotated), &["layers without RoPE"]);
}

#[test]
fn the_slips_of_converters_are_passed_over() {
    let stray = Writer::model("llama").tensor("blk.0.attn_rot_embd", &[16], 0, &[0; 64]);
    let stray = stray.tensor("blk.1.attn_rot_embd.weight", &[16], 0, &[0; 64]);
    assert_eq!(gguf_config(stray).unwrap(), gguf_config(Writer::model("llama")).unwrap());
    // Ollama writes the width over the number of heads.
    let wide =
        Writer::model("llama").u32("llama.attention.key_length", 64).u32("llama.rope.dimension_count", 32);
    assert_eq!(gguf_config(wide).unwrap().rope.dims, 64);
}
