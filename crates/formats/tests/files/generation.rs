//! How a model's makers want it sampled, from JSON and from GGUF metadata.

use std::fs;

use pewter_formats::{Checkpoint, GenerationDefaults, Result};
use serde_json::{Value, json};

use crate::assert_refused;
use crate::draft::Draft;
use crate::writer::{Writer, array};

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
