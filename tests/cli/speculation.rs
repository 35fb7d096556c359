use pewter::{ErrorKind, LoadOptions, Request};
use pewter_testing::fixture;

use crate::support::{Home, Run, has_gpu, ids, llama};

const GENERATE: &str = "generate hi --temp 0 -n 60";

#[test]
fn the_commands_write_the_same_and_report_the_counts() {
    let home = Home::with_model();
    for device in ["cpu", "gpu"].into_iter().filter(|&device| device == "cpu" || has_gpu()) {
        let run =
            |options: &str| home.pewter(&format!("{GENERATE} --json --device {device} {options}")).json();
        let (plain, drafted) = (run(""), run("--draft model"));
        assert_eq!([&drafted["tokens"], &run("--lookup")["tokens"]], [&plain["tokens"]; 2], "on {device}");
        assert_eq!([&plain["timings"]["drafted_tokens"], &plain["timings"]["accepted_tokens"]], [0, 0]);
        assert!(drafted["timings"]["accepted_tokens"].as_u64().unwrap() >= 20, "{drafted}");
    }
    home.pewter(&format!("{GENERATE} --device cpu --draft model")).ok().says("; accepted ");
    let chat = |options: &str| {
        home.pewter(&format!("chat --device cpu --temp 0 -n 20 {options}")).run_with_input(b"one\ntwo\n").ok()
    };
    assert_eq!(chat("--draft model").says("; accepted ").stdout, chat("").stdout);
}

#[test]
fn the_library_speculates_too() {
    let expected = Home::new().pewter(&format!("{GENERATE} --device cpu --json")).json();
    let options = LoadOptions::new().device("cpu").threads(1).draft(llama());
    let request = Request::new("hi").temperature(0.0).max_tokens(60);
    let mut reply = options.load(llama()).unwrap().generate(&request).unwrap();
    reply.text().unwrap();
    assert_eq!(reply.tokens(), ids(&expected["tokens"]));
    assert!((20..=reply.drafted_tokens()).contains(&reply.accepted_tokens()));
    assert_eq!(options.lookup(true).load(llama()).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_model_that_cannot_draft_is_refused() {
    let home = Home::with_model();
    home.edit_json("model/tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    });
    let draft = || home.pewter("generate hi --device cpu --draft");
    draft().arg("model").fails(1, "another vocabulary").says("is \"b\", and the model's \"a\"");
    draft().arg(fixture("embedding")).fails(1, "has no output head");
    draft().arg("missing.gguf").fails(1, "missing.gguf");
    draft().args(["model", "--lookup"]).fails(2, "cannot be used with");
    home.pewter("bench --lookup").fails(2, "--lookup");
    if let Some(smollm2) = pewter_testing::data("smollm2") {
        draft().arg(smollm2).fails(1, "it has 49152 tokens");
    }
}

#[test]
fn a_draft_model_takes_its_share_of_the_gpus_memory() {
    if !has_gpu() {
        return;
    }
    let home = Home::with_model();
    let needed = home.pewter("info --json -c 4096").json()["gpus"][0]["needed_bytes"].as_u64().unwrap();
    let within = |bytes: u64, options: &str| {
        let kib = bytes.div_ceil(1024);
        home.pewter(&format!("generate hi -n 4 --device gpu -c 4096 --gpu-memory {kib}KiB {options}"))
    };
    within(needed * 3 / 2, "").ok();
    within(needed * 3 / 2, "--draft model").fails(1, "the model needs");
    within(needed / 2, "--draft model").fails(1, "the draft model needs");
    within(needed * 5 / 2, "--draft model").ok();
}
