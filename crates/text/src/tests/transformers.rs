//! `tokenizer.json` and chat templates against transformers.

use super::*;

/// Fills a recipe's `tokenizer.json` with a GGUF's vocabulary, as `tools/reference/text_reference.py` does.
fn build_tokenizer(recipe: &Value) -> Option<Tokenizer> {
    let gguf = Gguf::open(&vocabulary_file(recipe["vocabulary"].as_str().unwrap())?).unwrap();
    let tokens: &Strings = gguf.metadata().require("tokenizer.ggml.tokens").unwrap();
    let types: &[i64] = gguf.metadata().require("tokenizer.ggml.token_type").unwrap();
    let vocab: HashMap<_, u32> = tokens.iter().zip(0..).collect();
    let mut json = recipe["tokenizer"].clone();
    json["model"]["merges"] = match gguf.metadata().get::<&Strings>("tokenizer.ggml.merges").unwrap() {
        Some(merges) => merges.iter().collect(),
        None => {
            let cuts = tokens
                .iter()
                .flat_map(|token| token.char_indices().skip(1).map(|(cut, _)| token.split_at(cut)));
            cuts.filter(|(left, right)| vocab.contains_key(left) && vocab.contains_key(right))
                .map(|pair| json!(pair))
                .collect()
        }
    };
    json["model"]["vocab"] = json!(vocab);
    let added = tokens.iter().zip(types).enumerate().filter(|(_, (_, kind))| (2..=4).contains(*kind));
    json["added_tokens"] =
        added.map(|(id, (text, &kind))| json!({"id": id, "content": text, "special": kind != 4})).collect();
    let folder = folder(&[
        ("tokenizer.json", &json.to_string()),
        ("tokenizer_config.json", &recipe["config"].to_string()),
    ]);
    Some(Tokenizer::from_folder(folder.path()).unwrap())
}

/// Describes each result whose digest is not the next one in `digests`.
fn differences(digests: &Value, results: Vec<(String, Result<String>)>) -> Vec<String> {
    let digests: Vec<_> = digests.as_str().unwrap().split(' ').collect();
    assert_eq!(digests.len(), results.len(), "run tools/reference/text_reference.py again");
    let wrong = results.into_iter().zip(digests).filter(|((_, result), expected)| {
        result.as_ref().map_or("error".into(), |text| digest(text)) != *expected
    });
    wrong.map(|((case, result), expected)| format!("{case}: {result:?} should be {expected}")).collect()
}

fn tokenizer_differences(name: &str, tokenizer: &Tokenizer, template: Option<ChatTemplate>) -> Vec<String> {
    let expected = &expected()["tokenizers"][name];
    let mut found = Vec::new();
    for (mode, options) in [("plain", PLAIN), ("special", SPECIAL), ("decoded", SPECIAL)] {
        let result = |text: &String| {
            let mut ids = tokenizer.encode(text, options)?;
            // transformers doubles a BOS that the text starts with.
            if options.add_bos
                && tokenizer.adds_bos()
                && tokenizer.encode(text, EncodeOptions { add_bos: false, ..options })? == ids
            {
                ids.insert(0, ids[0]);
            }
            Ok(if mode == "decoded" { tokenizer.decode(&ids) } else { format!("{ids:?}") })
        };
        let results = texts().iter().map(|text| (format!("{name} {mode} {text:?}"), result(text))).collect();
        found.extend(differences(&expected[mode], results));
    }
    if let Some(template) = template {
        let ids = |chat| template.encode(&chat, tokenizer).map(|prompt| format!("{:?}", prompt.tokens));
        found.extend(differences(
            &expected["chats"],
            chats().into_iter().map(|(case, chat)| (format!("{name} {case}"), ids(chat))).collect(),
        ));
    }
    found
}

#[track_caller]
fn assert_none(differences: Vec<String>) {
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn real_folders() {
    for name in ["smollm2", "smolvlm"] {
        let Some(folder) = pewter_testing::data(name) else { return };
        let template = ChatTemplate::from_folder(&folder).unwrap();
        assert_none(tokenizer_differences(name, &Tokenizer::from_folder(&folder).unwrap(), Some(template)));
    }
}

#[test]
fn tokenizers_of_each_kind() {
    let mut found = Vec::new();
    for (name, recipe) in recipes().as_object().unwrap() {
        let Some(tokenizer) = build_tokenizer(recipe) else { return };
        let template = recipe["template"].as_str().and_then(real_template).map(Result::unwrap);
        found.extend(tokenizer_differences(name, &tokenizer, template));
    }
    assert_none(found);
}

/// No real vocabulary with this pre-tokenizer is at hand, so it runs on GPT-2's.
#[test]
fn the_tekken_pre_tokenizer_of_a_gguf() {
    use pewter_formats::gguf::{Metadata, Value};
    let Some(file) = vocabulary_file("gpt-2") else { return };
    let gguf = Gguf::open(&file).unwrap();
    let keys = gguf.metadata().iter().map(|(key, value)| (key.to_owned(), value.clone()));
    let changes = [("pre", Value::String("tekken".into())), ("add_bos_token", Value::Bool(false))];
    let keys = keys.chain(changes.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)));
    assert_none(tokenizer_differences(
        "tekken",
        &Tokenizer::from_gguf(&Metadata::new("tekken", keys)).unwrap(),
        None,
    ));
}

/// The names that SmolLM2, whose tokenizer rendered the references, gives its special tokens.
fn with_smollm2_names(mut chat: Chat) -> Chat {
    let names =
        [("bos", "<|im_start|>"), ("eos", "<|im_end|>"), ("pad", "<|im_end|>"), ("unk", "<|endoftext|>")];
    chat.variables.extend(names.map(|(name, text)| (format!("{name}_token"), text.into())));
    chat
}

#[test]
fn real_templates() {
    let (tokenizer, mut found) = (tiny(), Vec::new());
    for (name, digests) in expected()["templates"].as_object().unwrap() {
        let Some(template) = real_template(name) else { return };
        let template = template.unwrap();
        let render =
            |(case, chat)| (format!("{name} {case}"), template.render(&with_smollm2_names(chat), &tokenizer));
        found.extend(differences(digests, chats().into_iter().map(render).collect()));
    }
    assert_none(found);
}

#[test]
fn jinja_and_python_features() {
    let (tokenizer, expected) = (tiny(), &expected()["snippets"]);
    let chat = with_smollm2_names(chats().into_iter().find(|(name, _)| name == "tools").unwrap().1);
    let difference = |(name, source): (String, Value)| {
        let result = ChatTemplate::new(&name, source.as_str().unwrap())
            .and_then(|template| template.render(&chat, &tokenizer));
        (result.as_deref().ok() != expected[&name].as_str())
            .then(|| format!("{name}: {result:?} should be {}", expected[&name]))
    };
    assert_none(snippets().into_iter().filter_map(difference).collect());
}
