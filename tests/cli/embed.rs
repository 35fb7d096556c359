//! `pewter embed`, against the vectors that transformers gives.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use pewter_testing::fixture;
use pewter_testing::hub::MockHub;
use serde_json::{Value, json};

use crate::downloads::online;
use crate::support::{Home, Ran, Run, has_gpu};

const EMBED: &str = "embed --device cpu -t 1";
const POOLING: &str = "model/1_Pooling/config.json";
/// Between unit vectors, so also the relative error: the limit that logits are held to.
const LIMIT: f64 = 0.02;

fn oracle(key: &str) -> Value {
    serde_json::from_slice::<Value>(&std::fs::read(fixture("embeddings.json")).unwrap()).unwrap()[key].take()
}

fn texts() -> Vec<String> {
    serde_json::from_value(oracle("texts")).unwrap()
}

fn vectors(ran: &Ran) -> Vec<Vec<f64>> {
    ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

/// Embeds the oracle's texts, and expects its vectors of the kind `key`.
#[track_caller]
fn matches(command: &mut Command, key: &str) -> Ran {
    let ran = command.run_with_input(texts().join("\n").as_bytes()).ok();
    let (found, expected): (_, Vec<Vec<f64>>) = (vectors(&ran), serde_json::from_value(oracle(key)).unwrap());
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        assert!(distance(found, expected) < LIMIT, "{key}: {} apart", distance(found, expected));
        assert!((distance(found, &vec![0.0; found.len()]) - 1.0).abs() < 1e-6);
    }
    ran
}

/// Has a copy of the embedding model in `model`.
fn home() -> Home {
    let home = Home::new();
    std::fs::create_dir_all(home.path("model/1_Pooling")).unwrap();
    for name in FILES {
        std::fs::copy(fixture("embedding").join(name), home.path("model").join(name)).unwrap();
    }
    home
}

const FILES: [&str; 6] = [
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "modules.json",
    "1_Pooling/config.json",
];

/// Writes the GGUF with another `pooling_type` as `model.gguf`.
fn write_gguf(home: &Home, pooling: u8) {
    let (mut bytes, key) = (std::fs::read(fixture("gguf/embedding.gguf")).unwrap(), b"qwen3.pooling_type");
    let value = bytes.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 4;
    bytes[value] = pooling;
    home.write("model.gguf", bytes);
}

#[test]
fn both_poolings_match_transformers_in_both_formats() {
    let home = home();
    let embed = |model: &str| home.pewter(&format!("{EMBED} -m {model}"));
    assert!(!matches(&mut embed("model"), "embedding last").stderr.contains("warning"));
    matches(embed("").arg(fixture("gguf/embedding.gguf")), "embedding last");
    for settings in [json!({ "pooling_mode_mean_tokens": true }), json!({ "pooling_mode": "mean" })] {
        home.write(POOLING, settings.to_string());
        matches(&mut embed("model"), "embedding mean");
    }
    write_gguf(&home, 1);
    matches(&mut embed("model.gguf"), "embedding mean");
}

#[test]
fn a_gpu_matches_transformers() {
    if has_gpu() {
        matches(&mut home().pewter("embed --device gpu -m model"), "embedding last");
    }
}

#[test]
fn a_model_without_a_pooling_is_refused_unless_it_is_given_one() {
    let home = home();
    let embed = |options: &str| home.pewter(&format!("{EMBED} {options}"));
    for remedy in ["Qwen/Qwen3-Embedding", "--pooling"] {
        embed("").fails(1, remedy);
    }
    assert!(!matches(&mut embed("--pooling mean"), "llama mean").stderr.contains("warning"));
    write_gguf(&home, 0);
    embed("-m model.gguf").fails(1, "--pooling");
    matches(&mut embed("-m model.gguf --pooling mean"), "embedding mean");
    matches(&mut embed("-m model.gguf --pooling last"), "embedding last");
    matches(&mut embed("-m model --pooling mean"), "embedding last").says("--pooling does not apply");

    // An empty line is this model's end token alone, so its first token's state is also its last.
    let of = |options: &str, lines: &str| embed(options).run_with_input(lines.as_bytes()).ok();
    let first = vectors(&of("-m model.gguf --pooling cls", "\na\na b c\n").says("first token sees none"));
    let last = vectors(&of("-m model.gguf --pooling last", "\na\n"));
    assert_eq!((&first[0], &first[1]), (&last[0], &first[2]));
    assert!(distance(&first[1], &last[1]) > LIMIT);
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let home = home();
    home.write("text", "hello");
    let refuses =
        |model: &str, message| home.pewter(&format!("{EMBED} -f text -m {model}")).fails(1, message);
    for command in ["generate hi", "chat", "stress", "perplexity text", "logits --tokens 1 -o out"] {
        home.pewter(&format!("{command} --device cpu -m model")).fails(1, "makes embeddings");
    }
    for (pooling, name) in [(2, "cls pooling"), (4, "rank pooling"), (9, "type 9 pooling")] {
        write_gguf(&home, pooling);
        refuses("model.gguf", name);
    }
    for (settings, message) in [
        (json!({ "pooling_mode_cls_token": true, "pooling_mode_lasttoken": false }), "cls_token pooling"),
        (json!({ "pooling_mode": ["mean", "max"] }), "mean and max pooling"),
        (json!({ "pooling_mode_lasttoken": "yes" }), "pooling_mode_lasttoken"),
        (json!({}), "names no pooling"),
    ] {
        home.write(POOLING, settings.to_string());
        refuses("model", message);
    }
    std::fs::remove_file(home.path(POOLING)).unwrap();
    refuses("model", "config.json is missing");
    home.edit_json("model/modules.json", |modules| modules[2]["type"] = "models.Dense".into());
    refuses("model", "models.Dense");
    home.edit_json("model/modules.json", |modules| modules[1]["path"] = "../elsewhere".into());
    refuses("model", "not a folder within");
}

#[test]
fn a_download_brings_the_pooling() {
    let (home, hub) = (home(), MockHub::start());
    home.write(POOLING, r#"{"pooling_mode": "mean"}"#);
    let contents = FILES.map(|name| std::fs::read(home.path("model").join(name)).unwrap());
    hub.publish("org/embedder", &Vec::from_iter(FILES.into_iter().zip(contents.iter().map(Vec::as_slice))));
    matches(&mut online(&home, &hub, &format!("{EMBED} -m org/embedder")), "embedding mean");
}

#[test]
fn many_lines_keep_their_order_and_a_blank_one_its_place() {
    let (home, texts) = (home(), texts());
    let expected: Vec<Vec<f64>> = serde_json::from_value(oracle("embedding last")).unwrap();
    // The long text comes first, so those after it are done before it.
    let order = Vec::from_iter([3].into_iter().chain((0..100).map(|line| line * line % 7 % 3)));
    let lines = String::from_iter(order.iter().map(|&text| format!("{}\r\n", texts[text])));
    home.write("lines", format!("\u{feff}{lines}\r\n"));
    let found = vectors(&home.pewter(&format!("{EMBED} -m model -f lines")).ok());
    assert_eq!(found.len(), order.len() + 1);
    assert!(order.iter().zip(&found).all(|(&text, vector)| distance(vector, &expected[text]) < LIMIT));
    assert_eq!(
        vectors(&home.pewter(EMBED).args(["--pooling", "mean"]).run_with_input(b"\n\n").ok()).len(),
        2
    );
    assert_eq!(home.pewter(&format!("{EMBED} -m model")).ok().stdout, "");
}

#[test]
fn a_bad_line_is_named_after_those_before_it_are_printed() {
    let home = home();
    let embed = || home.pewter(&format!("{EMBED} -m model -c 64"));
    for (input, message) in [
        (format!("a\n{}\nb\n", texts()[3]).into_bytes(), "line 2 of standard input: the prompt has 523"),
        (b"a\n\xff\nb\n".to_vec(), "line 2 of standard input is not UTF-8"),
    ] {
        let ran = embed().run_with_input(&input).says(message);
        assert_eq!((ran.status, vectors(&ran).len()), (Some(1), 1));
    }
    embed().args(["-f", "absent"]).fails(1, "cannot read absent");
}

#[test]
fn a_line_is_answered_while_the_input_stays_open() {
    let home = home();
    let mut command = home.pewter(&format!("{EMBED} -m model -c 64"));
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    writeln!(input, "hello").unwrap();
    assert!(output.next().unwrap().unwrap().starts_with('['));
    writeln!(input, "{}", texts()[3]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
}
