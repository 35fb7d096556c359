//! Each limit on what a request holds, at its edge. `tools/bench/limits.py` measures how quick the refusals are.

use std::num::NonZeroUsize;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pewter_server::Config;
use pewter_testing::fixture;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{Answer, CHAT, COMPLETIONS, EMBEDDINGS, Running, chat, config, model};

const COUNT: &str = "/v1/messages/count_tokens";
const MIB: usize = 1 << 20;

fn with_context(fixture: &str, context: usize) -> Config {
    let mut model = model(fixture);
    model.load.context = NonZeroUsize::new(context);
    Config { models: vec![model], ..config() }
}

fn saying(content: impl Into<Value>) -> Value {
    chat(json!({ "messages": [{ "role": "user", "content": content.into() }] }))
}

#[track_caller]
fn assert_says(answer: Answer, status: u16, part: &str) {
    let error = answer.error(status);
    assert!(error["message"].as_str().unwrap().contains(part), "{error}");
}

/// The text of a list of `count` times `item`.
fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

#[test]
fn values_are_counted_before_they_are_parsed() {
    let server = Running::new(&config());
    let post = |metadata: String| {
        let body = format!(r#"{{"prompt": "a,[{{:\",", "max_tokens": 1, "metadata": {metadata}}}"#);
        server.send(&format!("POST {COMPLETIONS}"), &[], &body).answer()
    };
    post(list("0", 1_999_997)).ok();
    assert_says(post(list("0", 1_999_998)), 413, "more than 2000000 JSON values");
    post(list("{}", 499_995)).ok();
    assert_says(post(list("{}", 499_996)), 413, "more than 500000 objects");

    let calling = |arguments: String, count: usize| {
        let calls = vec![json!({ "function": { "name": "f", "arguments": arguments } }); count];
        server.post(CHAT, &chat(json!({ "messages": [{ "role": "assistant", "tool_calls": calls }] })))
    };
    assert_says(calling(format!(r#"{{"a": {}}}"#, list("[]", 300_000)), 2), 413, "more than 500000 objects");
    assert_says(calling("[".repeat(65), 1), 400, "arguments` is nested more than 64 deep");

    let updates = vec![json!({ "type": "configuration_update", "tools": { "replace": [] } }); 1001];
    assert_says(server.post("/v1/responses", &json!({ "input": updates })), 413, "over 1000 times");
}

#[test]
fn a_prompt_far_past_the_context_is_not_tokenised() {
    let server = Running::new(&with_context("llama", 70));
    let raw = |bytes: usize| server.post(COMPLETIONS, &json!({ "prompt": "a ".repeat(bytes / 2) }));
    assert_says(raw(MIB), 400, " tokens > 69 maximum");
    let long = "a".repeat(MIB + 1);
    for answer in
        [raw(MIB + 2), server.post(CHAT, &saying(&*long)), server.post(EMBEDDINGS, &json!({ "input": long }))]
    {
        assert_eq!(answer.error(400)["code"], "context_length_exceeded");
        assert_says(answer, 400, "-c from 70");
    }
    assert!(
        server.post(COUNT, &saying("a ".repeat(MIB / 2 + 1))).ok()["input_tokens"].as_u64() > Some(500_000)
    );
    assert_says(server.post(COUNT, &saying("a".repeat(4 * MIB))), 400, "too many to count");

    let roomy = Running::new(&with_context("llama", 100_000));
    let raw = |bytes: usize| roomy.post(COMPLETIONS, &json!({ "prompt": "a ".repeat(bytes / 2) }));
    assert_says(raw(1_600_000), 400, " tokens > 99999 maximum");
    assert_says(raw(1_600_002), 400, "1600002 bytes");
}

#[test]
fn only_what_the_template_shows_counts_against_the_context() {
    let (folder, mut config) = (TempDir::new().unwrap(), with_context("llama", 70));
    let template = folder.path().join("template.jinja");
    std::fs::write(&template, "{{ messages[-1].content }}{{ shown | tojson(indent=200) if shown }}").unwrap();
    config.models[0].text.chat_template = Some(template);
    let server = Running::new(&config);
    let with = |variables: Value| server.post(CHAT, &chat(json!({ "chat_template_kwargs": variables })));
    with(json!({ "hidden": "a".repeat(2 * MIB) })).ok();
    assert_says(with(json!({ "shown": vec![0; 6000] })), 400, "too many to count");

    // The message is three values, and the list is one.
    with(json!({ "hidden": vec![0; 249_996] })).ok();
    assert_says(with(json!({ "hidden": vec![0; 249_997] })), 400, "250001 JSON values");
    // The body's own limit takes this for a recording.
    assert_says(with(json!({ "data": "a".repeat(16 * MIB) })), 400, "may hold 16 MiB");
}

#[test]
fn recordings_past_the_context_are_not_decoded() {
    let server = Running::new(&with_context("gemma4", 40));
    let part =
        |file: &[u8]| json!({ "type": "input_audio", "input_audio": { "data": STANDARD.encode(file) } });
    let mut parts = vec![part(&std::fs::read(fixture("attachments/chirp.wav")).unwrap()); 20];
    parts.push(part(b"no sound"));
    assert_says(server.post(CHAT, &saying(parts)), 400, "prompt is too long: at least ");
}

#[test]
fn schemas_are_measured_before_they_are_compiled() {
    let server = Running::new(&config());
    let shaped = |schema: Value| {
        server.post(CHAT, &chat(json!({ "response_format": { "type": "json_schema", "schema": schema } })))
    };
    shaped(json!({ "title": "a".repeat(MIB - "title".len()) })).ok();
    assert_says(shaped(json!({ "title": "a".repeat(MIB) })), 400, "bytes of text, but may hold 1048576");
    let pattern = "a".repeat(33 << 10);
    let twice = json!({ "pattern": pattern, "patternProperties": { pattern.clone(): true } });
    assert_says(shaped(twice.clone()), 400, "bytes of patterns, but may hold 65536");
    assert_says(shaped(json!({ "pattern": r"\pL\PN".repeat(251) })), 400, "502 Unicode classes");
    let dates = vec![json!({ "format": "date" }); 1001];
    assert_says(shaped(json!({ "prefixItems": dates })), 400, "1001 formats");
    let ranges = vec![json!({ "minimum": -1e9, "exclusiveMaximum": 1e-9 }); 1001];
    assert_says(shaped(json!({ "prefixItems": ranges })), 400, "20020 digits in ranges");
    let lists =
        Vec::from_iter((0..900).map(|item| json!({ "items": { "const": item }, "maxItems": 1e9 as u32 })));
    assert_says(shaped(json!({ "prefixItems": lists })), 400, "its grammar is too large");
    let tools = json!([{ "function": { "name": "f", "parameters": twice } }]);
    assert_says(server.post(CHAT, &chat(json!({ "tools": tools }))), 400, "bytes of patterns");
}

#[test]
fn a_batch_is_checked_before_any_of_it_runs() {
    let server = Running::new(&Config { parallel: NonZeroUsize::MIN, ..with_context("llama", 70) });
    let inputs = json!(["a", "b".repeat(100), "c".repeat(200)]);
    assert_says(server.post(EMBEDDINGS, &json!({ "input": inputs })), 400, "too long: 20");
    assert_says(server.post(COMPLETIONS, &json!({ "prompt": inputs })), 400, "too long: 20");
    assert_says(
        server.post(EMBEDDINGS, &json!({ "input": [[1], [9999]], "model_token_ids": true })),
        400,
        "token id 9999",
    );
    assert_says(server.post(EMBEDDINGS, &json!({ "input": "a", "dimensions": 0 })), 400, "from 1 to 96");
    assert_says(server.post(EMBEDDINGS, &json!({ "input": vec!["a"; 2049] })), 400, "from 1 to 2048");
    assert_eq!(server.metric("steps_total"), 0);
}

#[test]
fn lists_have_their_limits_and_an_error_quotes_little() {
    let server = Running::new(&config());
    let post = |fields: Value| server.post(CHAT, &chat(fields));
    post(json!({ "stop": vec!["a".repeat(1024); 64] })).ok();
    assert_says(post(json!({ "stop": vec!["a"; 65] })), 400, "up to 64 strings");
    assert_says(post(json!({ "stop": "a".repeat(1025) })), 400, "1 to 1024 bytes");
    let biases = Value::from_iter((0..1025).map(|token| (token.to_string(), 1)));
    assert_says(post(json!({ "logit_bias": biases })), 400, "at most 1024");

    let answer = post(json!({ "temperature": "和".repeat(100_000) }));
    assert!(answer.body.len() < 5000 && answer.body.contains("`temperature` is wrong"));
    assert_says(answer, 400, "expected f32");
}
