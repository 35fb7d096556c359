//! Tokenizers that were made to do harm, and templates and replies damaged at random. `scripts/fuzz` goes further.

use super::tools::{GEMMA, HERMES, LLAMA3, XML, expecting, parse};
use super::*;
use crate::Parsed;

/// `text` with one to three of its runs of characters replaced by others of it, the same for each `seed`.
fn spliced(text: &str, seed: u32) -> String {
    let (mut chars, random) = (Vec::from_iter(text.chars()), Sha256::digest(seed.to_le_bytes()));
    for &[a, b, c, d, removed, added] in &random.as_chunks().0[..=seed as usize % 3] {
        let [at, from] = [[a, b], [c, d]].map(|bytes| usize::from(u16::from_le_bytes(bytes)) % chars.len());
        let run = Vec::from_iter(chars[from..].iter().take(usize::from(added) % 6).copied());
        chars.splice(at..chars.len().min(at + usize::from(removed) % 4), run);
    }
    chars.into_iter().collect()
}

/// Both outcomes must occur, or the damage did not reach far.
#[track_caller]
fn assert_mixed(outcomes: impl Iterator<Item = bool>) {
    assert_eq!(std::collections::BTreeSet::from_iter(outcomes).len(), 2);
}

#[test]
fn a_damaged_template_gives_text_or_an_error() {
    let (tokenizer, chat, snippets) = (tiny(), user("a"), snippets());
    let sources =
        snippets.values().cycle().zip(0..1000).map(|(source, seed)| spliced(source.as_str().unwrap(), seed));
    let render = |source: String| ChatTemplate::new("test", &source)?.render(&chat, &tokenizer);
    assert_mixed(sources.map(|source| render(source).is_ok()));
}

#[test]
fn a_tokenizer_cannot_take_all_memory() {
    let replace =
        |pattern: Value, content: &str| json!({"type": "Replace", "pattern": pattern, "content": content});
    let repeated = |step: Value| json!({"type": "Sequence", "normalizers": vec![step; 50]});
    for (key, value, part) in [
        ("normalizer", repeated(replace(json!({"String": "a"}), "aaaa")), "64 times as long"),
        ("normalizer", repeated(json!({"type": "ByteLevel", "use_regex": false})), "64 times as long"),
        ("normalizer", replace(json!({"Regex": "a".repeat(70_000)}), ""), "over 64 KiB"),
        ("normalizer", repeated(replace(json!({"String": "a".repeat(2_000)}), "")), "over 64 KiB"),
        ("normalizer", repeated(replace(json!({"Regex": r"\p{L}{200}"}), "")), "over 32 MiB"),
        ("normalizer", repeated(replace(json!({"Regex": r"(?i)\pL\pL"}), "")), "over 32 MiB"),
        ("normalizer", replace(json!({"Regex": r"(?=(a{999}|b){1,999})"}), ""), "over 32 MiB"),
        ("normalizer", replace(json!({"Regex": r"(?<=\K..)."}), ""), "gave up"),
        ("added_tokens", json!([{"id": 270, "content": "a".repeat(1025)}]), "over 1024 bytes"),
    ] {
        let mut json = tiny_json();
        json[key] = value;
        let folder = folder(&[("tokenizer.json", &json.to_string())]);
        assert_fails(Tokenizer::from_folder(folder.path()).and_then(|it| it.encode("a é aaa", PLAIN)), part);
    }
}

#[test]
fn a_damaged_tokenizer_gives_its_own_tokens_or_an_error() {
    let mut json = tiny_json();
    json["model"]["vocab"] = json!({"▁": 0, "a": 1, "▁a": 2, "<0x0A>": 3});
    let (json, folder) = (json.to_string(), folder(&[]));
    assert_mixed((0..1000).map(|seed| {
        fs::write(folder.path().join("tokenizer.json"), spliced(&json, seed)).unwrap();
        let Ok(tokenizer) = Tokenizer::from_folder(folder.path()) else { return false };
        let tokens = tokenizer.encode(" a\n<s>zz [X] 和", SPECIAL).unwrap();
        assert!(tokens.iter().all(|&id| (id as usize) < tokenizer.vocabulary_size()), "seed {seed}");
        true
    }));
}

#[test]
fn a_damaged_call_is_the_same_text_or_call_wherever_it_is_split() {
    for (form, reply) in [
        (
            HERMES,
            r#"a <tool_call>{"name": "write", "arguments": {"count": -1e3, "text": "é\n"}}</tool_call> b"#,
        ),
        (XML, "<tool_call><function=write><parameter=count>\n12\n</parameter></function></tool_call>"),
        (GEMMA, r#"<|tool_call>call:write{tags:[1.5,None,{}],text:<|"|>é<|"|>,"k":"v"}<tool_call|>"#),
        (LLAMA3, r#"{"name": "now", "parameters": {}}; {"name": "write", "parameters": {"count": 1}}"#),
    ] {
        let is_call = |part: &Parsed| match part {
            Parsed::Call(call) => serde_json::from_str::<Value>(&call.arguments).unwrap().is_object(),
            _ => false,
        };
        let expected = expecting(form);
        assert_mixed((0..150).map(|seed| parse(&expected, &spliced(reply, seed)).iter().any(is_call)));
    }
}
