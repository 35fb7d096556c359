//! Tokenizer files that are unusual, unsupported or damaged.

use pewter_formats::gguf::{Metadata, Value as Gguf};

use super::*;
use crate::Error;

fn load(text: &str) -> Result<Tokenizer> {
    Tokenizer::from_folder(folder(&[("tokenizer.json", text)]).path())
}

#[test]
fn a_bom_crlf_and_a_null_change_nothing() {
    let mut json = tiny_json();
    json["added_tokens"][0]["lstrip"] = Value::Null;
    let saved = format!("\u{feff}{json:#}").replace('\n', "\r\n");
    assert_eq!(load(&saved).unwrap().encode("a a\n", SPECIAL).unwrap(), [263, 258, 258, 10]);
}

#[test]
fn merges_never_make_a_control_token() {
    assert_eq!(tiny().encode("<s>", PLAIN).unwrap(), [256, 262, 261]);
}

#[test]
fn a_token_may_span_words() {
    let mut json = tiny_json();
    json["model"]["vocab"]["▁a▁a"] = json!(269);
    json["model"]["merges"] = json!(["▁ a", "▁a ▁a"]);
    assert_eq!(load(&json.to_string()).unwrap().encode("a a a", PLAIN).unwrap(), [269, 258]);
}

#[test]
fn added_tokens_keep_their_flags() {
    assert_eq!(
        tiny().encode("a \n[X]\t a zz azz", SPECIAL).unwrap(),
        [263, 258, 267, 257, 256, 268, 258, 122, 122]
    );
}

#[test]
fn a_wrong_tokenizer_json_is_refused_by_cause() {
    for (pointer, value, part) in [
        ("/model", json!({"type": "Unigram", "vocab": [["a", 0.0]]}), "a Unigram model"),
        ("/model", json!({"type": "WordPiece", "vocab": {}}), "a WordPiece model"),
        ("/pre_tokenizer", json!({"type": "BertPreTokenizer"}), "the step BertPreTokenizer"),
        (
            "/pre_tokenizer",
            json!({"type": "Split", "pattern": {"Regex": "("}, "behavior": "Isolated"}),
            "pattern \"(\"",
        ),
        ("/pre_tokenizer/prepend_scheme", json!("often"), "prepend_scheme"),
        ("/model/vocab/a", json!(4_000_000_000u32), "the id 4000000000"),
        ("/model/merges/1", json!("ab"), "merge 1 is not a pair"),
        ("/post_processor/special_tokens/<s>/ids/0", json!(999), "BOS token is 999"),
    ] {
        let mut json = tiny_json();
        *json.pointer_mut(pointer).unwrap() = value;
        assert_fails(load(&json.to_string()), part);
    }
    let whole = tiny_json().to_string();
    assert_fails(load(&whole[..whole.floor_char_boundary(500)]), "truncated");
    assert_fails(load("<!DOCTYPE html><html></html>"), "HTML");
    assert_fails(
        Tokenizer::from_folder(folder(&[("tokenizer.model", "x")]).path()),
        "tokenizer.model but no tokenizer.json",
    );
    let other_model =
        folder(&[("tokenizer.json", &whole), ("tokenizer_config.json", r#"{"eos_token": "<end>"}"#)]);
    assert_fails(Tokenizer::from_folder(other_model.path()), "no \"<end>\"");
}

/// A SentencePiece vocabulary without byte tokens, with some keys changed.
fn metadata(changes: &[(&str, Gguf)]) -> Metadata {
    let keys = [
        ("ggml.model", Gguf::String("llama".into())),
        ("ggml.tokens", Gguf::Strings(["<unk>", "<s>", "</s>", "▁", "a", "▁a", "aa"].into_iter().collect())),
        ("ggml.token_type", Gguf::Integers(vec![2, 3, 3, 1, 1, 1, 1])),
        ("ggml.scores", Gguf::Floats(vec![0.0, 0.0, 0.0, -9.0, -9.0, -1.0, 0.5])),
    ];
    Metadata::new(
        "m.gguf",
        keys.iter().chain(changes).map(|(key, value)| (format!("tokenizer.{key}"), value.clone())),
    )
}

#[test]
fn a_gguf_sets_space_prefix_bos_and_template() {
    let usual = Tokenizer::from_gguf(&metadata(&[])).unwrap();
    assert_eq!(usual.encode("a aa??", SPECIAL).unwrap(), [1, 5, 3, 6, 0]);
    assert_eq!(usual.decode(&[1, 5, 5]), "a a");
    let changed = metadata(&[
        ("ggml.add_space_prefix", Gguf::Bool(false)),
        ("ggml.add_bos_token", Gguf::Bool(false)),
        ("chat_template", Gguf::String("{{ eos_token }}".into())),
    ]);
    let bare = Tokenizer::from_gguf(&changed).unwrap();
    assert_eq!(bare.encode("a a", SPECIAL).unwrap(), [4, 5]);
    assert_eq!(bare.decode(&[5, 5]), " a a");
    assert_eq!(ChatTemplate::from_gguf(&changed).unwrap().encode(&user("a"), &bare).unwrap().tokens, [2]);
    assert!(matches!(ChatTemplate::from_gguf(&metadata(&[])), Err(Error::NoChatTemplate(_))));
}

#[test]
fn a_wrong_gguf_vocabulary_is_refused_by_cause() {
    let text = |key, value: &str| (key, Gguf::String(value.into()));
    for (changes, part) in [
        (&[text("ggml.model", "bert")][..], "kind \"bert\""),
        (&[text("ggml.model", "no_vocab")], "holds no vocabulary"),
        (&[text("ggml.model", "gpt2"), text("ggml.pre", "novel")], "pre-tokenizer \"novel\""),
        (&[text("ggml.model", "gpt2"), text("ggml.pre", "qwen2")], "tokenizer.ggml.merges"),
        (&[("ggml.scores", Gguf::Floats(vec![0.0]))], "lacks a score"),
        (&[("ggml.token_type", Gguf::Integers(vec![1]))], "1 types for 7 tokens"),
        (&[("ggml.eos_token_id", Gguf::Integer(7))], "eos token is 7"),
    ] {
        assert_fails(Tokenizer::from_gguf(&metadata(changes)), part);
    }
}

/// The texts are those of `tokenizers`.
#[test]
fn counted_repetitions_are_read_as_oniguruma_does() {
    let digits = "1".repeat(600) + "x";
    for (pattern, text, expected) in [
        (r"\A\p{Nd}{1,2}(?=\p{Nd}{3}+\z)", "1234567", "a234567"),
        (r"\p{Nd}{1,510}(?=(?>\p{Nd}{510})*(?:\P{Nd}|$))|\G\p{Nd}{510}", &digits, "aax"),
        (r"[0-9]{1,2}+(?=x)", "12345x", "ax"),
        (r"(?:ab){2}+(?=x)", "ababababx", "ax"),
        (r"\p{L}+(?=1)", "xy1", "a1"),
        (r"\p{Nd}{1,3}+", "12345", "a"),
    ] {
        let mut json = tiny_json();
        json["normalizer"] = json!({"type": "Replace", "pattern": {"Regex": pattern}, "content": "a"});
        let tokenizer =
            Tokenizer::from_folder(folder(&[("tokenizer.json", &json.to_string())]).path()).unwrap();
        assert_eq!(
            tokenizer.encode(text, PLAIN).unwrap(),
            tiny().encode(expected, PLAIN).unwrap(),
            "{pattern}"
        );
    }
}

#[test]
fn a_config_that_contradicts_its_tokenizer_is_refused() {
    let tokenizer = fs::read_to_string(pewter_testing::fixture("qwen3_5/tokenizer.json")).unwrap();
    let with = |adds_space: bool| {
        let config =
            json!({ "tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": adds_space }).to_string();
        Tokenizer::from_folder(
            folder(&[("tokenizer.json", &tokenizer), ("tokenizer_config.json", &config)]).path(),
        )
    };
    with(false).unwrap();
    assert_fails(with(true), "add_prefix_space");
}
