//! The inputs are in `data/`. `tools/reference/text_reference.py` writes what transformers makes of them to
//! `data/expected.json`; llama.cpp is asked as the tests run.

mod chat;
mod files;
mod gemma;
mod grammar;
mod harmony;
mod history;
mod llama_cpp;
mod media;
mod round_trip;
mod strangers;
mod streaming;
mod template_bounds;
mod tools;
mod transformers;

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;

use pewter_formats::gguf::{Gguf, Strings};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{Chat, ChatTemplate, EncodeOptions, Result, Tokenizer};

const PLAIN: EncodeOptions = EncodeOptions { add_bos: false, parse_special: false };
const SPECIAL: EncodeOptions = EncodeOptions { add_bos: true, parse_special: true };

macro_rules! data {
    ($name:literal) => {
        serde_json::from_str(include_str!(concat!("data/", $name, ".json"))).unwrap()
    };
}

fn texts() -> Vec<String> {
    data!("texts")
}

fn chats() -> Vec<(String, Chat)> {
    let chats: Map<_, _> = data!("chats");
    chats.into_iter().map(|(name, chat)| (name, Chat::from_json(chat).unwrap())).collect()
}

fn snippets() -> Map<String, Value> {
    data!("snippets")
}

fn recipes() -> Value {
    data!("tokenizers")
}

fn expected() -> Value {
    data!("expected")
}

fn digest(text: &str) -> String {
    Sha256::digest(text)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn vocabulary_file(name: &str) -> Option<PathBuf> {
    pewter_testing::data(&format!("vocab/ggml-vocab-{name}.gguf"))
}

fn gguf_tokenizer(name: &str) -> Option<Tokenizer> {
    Some(Tokenizer::from_gguf(Gguf::open(&vocabulary_file(name)?).unwrap().metadata()).unwrap())
}

/// A real template, with the date replaced by its format so that the result stays the same.
fn real_template(name: &str) -> Option<Result<ChatTemplate>> {
    let source = fs::read_to_string(pewter_testing::data(&format!("vocab/templates/{name}.jinja"))?).unwrap();
    Some(ChatTemplate::new(name, &source.replace("strftime_now(", "(")))
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::with_prefix("modèle ").unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

/// A `tokenizer.json` in SentencePiece's style that needs no outside file. Ids below 256 are bytes.
fn tiny_json() -> Value {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let tokens = bytes.chain(["▁", "a", "▁a", "<", "s", ">", "<s", "<s>", "</s>"].map(String::from));
    json!({
        "added_tokens": [
            {"id": 263, "content": "<s>", "special": true},
            {"id": 264, "content": "</s>", "special": true},
            {"id": 265, "content": "<｜User｜>", "special": false},
            {"id": 266, "content": "<think>", "special": true},
            {"id": 267, "content": "[X]", "special": true, "lstrip": true, "rstrip": true},
            {"id": 268, "content": "zz", "special": false, "single_word": true},
        ],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
            "special_tokens": {"<s>": {"ids": [263]}},
        },
        "decoder": {"type": "Strip", "content": " ", "start": 1},
        "model": {"vocab": tokens.zip(0..).collect::<HashMap<_, u32>>(), "merges": ["▁ a", "< s", "<s >"], "byte_fallback": true},
    })
}

fn tiny() -> Tokenizer {
    tokenizer_of(&tiny_json())
}

/// The same, with the tags that are tokens in any dialect.
fn tagged() -> Tokenizer {
    let (mut json, mut seen) = (tiny_json(), HashSet::new());
    let tags = crate::dialects::token_tags().filter(|&tag| seen.insert(tag)).zip(269..);
    let added = json["added_tokens"].as_array_mut().unwrap();
    added.extend(tags.map(|(tag, id)| json!({"id": id, "content": tag, "special": true})));
    tokenizer_of(&json)
}

fn tokenizer_of(json: &Value) -> Tokenizer {
    let config = r#"{"bos_token": "<s>", "eos_token": {"content": "</s>"}}"#;
    let folder = folder(&[("tokenizer.json", &json.to_string()), ("special_tokens_map.json", config)]);
    Tokenizer::from_folder(folder.path()).unwrap()
}

/// The prompt for a client's conversation.
#[track_caller]
fn rendered(template: &ChatTemplate, tokenizer: &Tokenizer, chat: Chat) -> String {
    match template.adapt(&chat, tokenizer, |chat| template.render(&chat, tokenizer)) {
        Ok((prompt, _)) => prompt,
        Err(error) => panic!("{error}: {:?}", Vec::from_iter(chat.messages.iter().map(Value::to_string))),
    }
}

/// A linear congruential generator.
struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % end
    }

    fn pick<'a, T>(&mut self, choices: &'a [T]) -> &'a T {
        &choices[self.below(choices.len())]
    }
}

fn user(content: &str) -> Chat {
    let mut chat = Chat::default();
    chat.push("user", content);
    chat
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, part: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(part), "{message:?} should mention {part:?}");
}
