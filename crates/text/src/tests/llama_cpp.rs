//! GGUF vocabularies against `llama-tokenize`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use pewter_formats::gguf;

use super::*;

/// Every text, then random runs of the characters that pre-tokenizers treat differently.
fn corpus() -> String {
    let pieces = [
        " ", " ", " ", "\n", "\r\n", "\t", "\u{a0}", "\u{3000}", "a", "The", "ing", "X", "'s", "'LL", "'",
        "1", "23", "٣", ".", "/", "$", "`", "_", "é", "\u{301}", "和", "한", "🙂", "<", "|>",
    ];
    let mut state = 1u32;
    let mut next = |limit: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 16) as usize % limit
    };
    let random: String =
        (0..6000).map(|_| pieces[next(pieces.len())].repeat(1 + next(3) * next(2))).collect();
    let runs: String = [" ", "\n", "a", "7", "=", "和"].map(|piece| piece.repeat(1500) + "x").concat();
    let tags = "<|turn>a<turn|><|channel>thought<channel|><|tool_call><|\"|><|tool_response><eos><b> </b>";
    texts().join("\n") + tags + &random + &runs + "  "
}

fn llama_tokenize(program: &Path, model: &Path, text: &str, options: EncodeOptions) -> Vec<u32> {
    let folder = folder(&[("text", text)]);
    let mut command = Command::new(program);
    command.arg("-m").arg(model).arg("-f").arg(folder.path().join("text")).args([
        "--ids",
        "--no-escape",
        "--log-disable",
    ]);
    command
        .args((!options.add_bos).then_some("--no-bos"))
        .args((!options.parse_special).then_some("--no-parse-special"));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn compare(model: Option<PathBuf>, modes: &[EncodeOptions]) {
    compare_on(&corpus(), model, modes);
}

fn compare_on(text: &str, model: Option<PathBuf>, modes: &[EncodeOptions]) {
    let (Some(model), Some(program)) = (model, pewter_testing::llama_program("llama-tokenize")) else {
        return;
    };
    let tokenizer = Tokenizer::from_gguf(Gguf::open(&model).unwrap().metadata()).unwrap();
    for &options in modes {
        let (ours, theirs) =
            (tokenizer.encode(text, options).unwrap(), llama_tokenize(&program, &model, text, options));
        let same = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
        let around = |ids: &[u32]| -> Vec<_> {
            ids.iter()
                .skip(same.saturating_sub(3))
                .take(8)
                .map(|&id| String::from_utf8_lossy(tokenizer.token_bytes(id)))
                .collect()
        };
        assert!(
            ours == theirs,
            "{model:?} {options:?} at {same}: {:?}, not {:?}",
            around(&ours),
            around(&theirs)
        );
    }
}

#[test]
fn llama_sentencepiece() {
    compare(vocabulary_file("llama-spm"), &[PLAIN, SPECIAL]);
}

#[test]
fn llama_bpe() {
    compare(vocabulary_file("llama-bpe"), &[PLAIN, SPECIAL]);
}

#[test]
fn qwen() {
    compare(vocabulary_file("qwen2"), &[PLAIN]);
    compare(vocabulary_file("qwen35"), &[PLAIN]);
}

#[test]
fn gemma() {
    compare(vocabulary_file("gemma-4"), &[PLAIN, SPECIAL]);
}

#[test]
fn smollm() {
    compare(pewter_testing::data("gguf/smollm2-q8_0.gguf"), &[PLAIN, SPECIAL]);
}

#[test]
fn other_pre_tokenizers() {
    for name in ["gpt-2", "mpt", "deepseek-coder", "falcon"] {
        compare(vocabulary_file(name), &[PLAIN]);
    }
}

/// Its marks include the wide space, which llama.cpp alone takes for white space there. So these are llama.cpp's
/// records of what the model's own tokenizer gives.
#[test]
fn deepseeks_first_pre_tokenizer() {
    let Some((file, tokenizer)) = vocabulary_file("deepseek-llm").zip(gguf_tokenizer("deepseek-llm")) else {
        return;
    };
    let [texts, ids] =
        ["gguf.inp", "gguf.out"].map(|end| fs::read_to_string(file.with_extension(end)).unwrap());
    assert!(ids.lines().count() > 40);
    for (text, ids) in texts.split("\n__ggml_vocab_test__\n").zip(ids.lines()) {
        let ids = Vec::from_iter(ids.split_whitespace().map(|id| id.parse::<u32>().unwrap()));
        assert_eq!(tokenizer.encode(text, PLAIN).unwrap(), ids, "{text:?}");
    }
}

/// Their own vocabularies are not at hand, so each cuts the text for Llama 3's.
#[test]
fn pre_tokenizers_on_another_vocabulary() {
    let Some(file) = vocabulary_file("llama-bpe") else { return };
    let (bytes, folder) = (fs::read(file).unwrap(), folder(&[]));
    let stored = |name: &str| [&(name.len() as u64).to_le_bytes(), name.as_bytes()].concat();
    let old = stored("llama-bpe");
    let at = bytes[..4096].windows(old.len()).rposition(|text| text == old).unwrap();
    for name in ["lfm2", "deepseek-v3", "dbrx"] {
        let path = folder.path().join(name);
        fs::write(&path, [&bytes[..at], &stored(name), &bytes[at + old.len()..]].concat()).unwrap();
        // llama.cpp leaves the tilde out of Unicode's symbols.
        compare_on(&corpus().replace('~', ""), Some(path), &[SPECIAL]);
    }
}

/// A real vocabulary, with these keys under `tokenizer.ggml` set, or left out.
fn changed(file: &Path, changes: &[(&str, Option<gguf::Value>)]) -> Result<Tokenizer> {
    let gguf = Gguf::open(file).unwrap();
    let mut values =
        BTreeMap::from_iter(gguf.metadata().iter().map(|(key, value)| (key.to_owned(), value.clone())));
    for (key, value) in changes {
        values.remove(&format!("tokenizer.ggml.{key}"));
        values.extend(value.clone().map(|value| (format!("tokenizer.ggml.{key}"), value)));
    }
    Tokenizer::from_gguf(&gguf::Metadata::new("changed.gguf", values))
}

#[test]
fn a_vocabulary_tells_its_pre_tokenizer_or_is_refused() {
    let (text, default) = (corpus(), gguf::Value::String("default".into()));
    let names = ["llama-bpe", "qwen2", "gpt-2", "mpt", "starcoder", "refact", "deepseek-coder", "falcon"];
    let files =
        names.map(vocabulary_file).into_iter().chain([pewter_testing::data("gguf/smollm2-q8_0.gguf")]);
    for (file, pre) in files.flatten().zip([None, Some(default)].into_iter().cycle()) {
        let encode = |changes| changed(&file, changes).unwrap().encode(&text, SPECIAL).unwrap();
        assert!(encode(&[("pre", pre)]) == encode(&[]), "{file:?}");
    }
    let Some(unknown) = vocabulary_file("aquila") else { return };
    assert_fails(changed(&unknown, &[]), "names no pre-tokenizer");
}

#[test]
fn ollamas_spellings_of_gemma_4_and_llama_3_give_the_same_tokens() {
    let text = |text: &str| Some(gguf::Value::String(text.into()));
    for (name, model, pre) in [("gemma-4", "llama", "gemma4"), ("llama-bpe", "gpt2", "llama-bpe")] {
        let Some(file) = vocabulary_file(name) else { return };
        let ollamas = [
            ("model", text(model)),
            ("pre", text(pre)),
            ("scores", Some(gguf::Value::Floats((0..1 << 18).map(|id| id as f32).collect()))),
            ("add_bos_token", Some(gguf::Value::Bool(false))),
            ("add_space_prefix", None),
        ];
        let encode = |changes| changed(&file, changes).unwrap().encode(&corpus(), SPECIAL).unwrap();
        assert!(encode(&ollamas) == encode(&[]), "{name}");
    }
}

#[test]
fn a_ggufs_normalizers_are_applied_or_refused() {
    let (file, on) =
        (pewter_testing::fixture("gguf/qwen3_5/qwen3_5-q8_0.gguf"), Some(gguf::Value::Bool(true)));
    let original = Tokenizer::from_folder(&pewter_testing::fixture("qwen3_5")).unwrap();
    let ids = |tokenizer: &Tokenizer, text: &str| tokenizer.encode(text, PLAIN).unwrap();
    let decomposed = "The Cafe\u{301}";
    assert_eq!(ids(&changed(&file, &[]).unwrap(), decomposed), ids(&original, "The Café"));
    let without = changed(&file, &[("normalizer.nfc", Some(gguf::Value::Bool(false)))]).unwrap();
    assert_eq!(without.decode(&ids(&without, decomposed)), decomposed);
    let lower = changed(&file, &[("normalizer.lowercase", on.clone())]).unwrap();
    assert_eq!(ids(&lower, decomposed), ids(&original, "the café"));
    for key in ["normalizer.strip_accents", "remove_extra_whitespaces"] {
        assert_fails(changed(&file, &[(key, on.clone())]), key);
    }
}

/// Merging by rescanning, or a backtracking pattern, would take hours or fail here.
#[test]
fn long_runs_take_little_time_and_lose_nothing() {
    for name in ["llama-spm", "qwen2"] {
        let Some(tokenizer) = gguf_tokenizer(name) else { return };
        let start = Instant::now();
        for piece in [" ", "\n", "a", "7", "=", "和", " \n"] {
            let text = piece.repeat(300_000) + "x";
            assert!(tokenizer.decode(&tokenizer.encode(&text, PLAIN).unwrap()) == text, "{name} {piece:?}");
        }
        assert!(start.elapsed().as_secs() < 60);
    }
}

#[test]
fn special_tokens_are_those_of_the_model_cards() {
    let (Some(llama2), Some(llama3), Some(qwen)) =
        (gguf_tokenizer("llama-spm"), gguf_tokenizer("llama-bpe"), gguf_tokenizer("qwen2"))
    else {
        return;
    };
    assert_eq!(
        (llama2.bos(), llama2.eos(), llama2.end_tokens(), llama2.vocabulary_size()),
        (Some(1), Some(2), &[2][..], 32000)
    );
    assert_eq!(
        (llama3.bos(), llama3.adds_bos(), llama3.end_tokens()),
        (Some(128000), true, &[128001, 128009][..])
    );
    assert_eq!((qwen.adds_bos(), qwen.end_tokens()), (false, &[151643, 151645][..]));
    assert_eq!(
        (qwen.added_token("<|im_start|>"), qwen.token_bytes(151644)),
        (Some(151644), &b"<|im_start|>"[..])
    );
}
