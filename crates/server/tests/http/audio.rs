//! Transcriptions by a small Whisper with random weights. `tests/server` has the real one.

use std::num::NonZeroUsize;

use pewter_server::Config;
use pewter_testing::fixture;
use serde_json::{Value, json};

use crate::client::{CHAT, Call, FORM, Running, chat, config, model};

const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";

fn sound(name: &str) -> Vec<u8> {
    std::fs::read(fixture("sound").join(name)).unwrap()
}

fn alone() -> Config {
    Config { models: vec![model("whisper")], ..config() }
}

fn start(server: &Running, file: &[u8], fields: &str) -> Call {
    server.start_form(TRANSCRIPTIONS, (!file.is_empty()).then_some(("file", file)).as_slice(), fields)
}

#[test]
fn every_format_has_what_transformers_writes() {
    let cases: Vec<Value> = serde_json::from_slice(&sound("transcripts.json")).unwrap();
    let (server, expected) = (Running::new(&alone()), cases.last().unwrap());
    let ask = |fields: &str| start(&server, &sound("long.mp3"), &format!("prompt=Bread {fields}")).answer();
    let text = expected["text"].as_str().unwrap();
    assert_eq!(
        ask("model=whisper-1 language= new=1").ok(),
        json!({ "text": text, "usage": { "type": "duration", "seconds": 43 } })
    );
    assert_eq!(ask("response_format=text temperature=0 stream=false").body, format!("{text}\n"));
    assert!(ask("response_format=srt").body.starts_with("1\n00:00:00,580 --> 00:00:12,780\n$\n\n2\n"));
    assert!(ask("response_format=vtt").body.starts_with("WEBVTT\n\n00:00:00.580 --> 00:00:12.780\n$\n\n"));
    let verbose = ask("response_format=verbose_json timestamp_granularities[]=segment").ok();
    assert_eq!([&verbose["language"], &verbose["duration"]], [&json!("english"), &expected["duration"]]);
    for key in ["start", "end", "text"] {
        assert_eq!(verbose["segments"][1][key], expected["segments"][1][key]);
    }
    let warm = ask("temperature=2").ok();
    assert!(warm["text"] != text && warm == ask("temperature=2").ok());
}

#[test]
fn a_wrong_request_is_refused_by_its_field() {
    let (server, hello) = (Running::new(&alone()), sound("hello.flac"));
    for (fields, code, param) in [
        ("response_format=diarized_json", "unsupported_value", "response_format"),
        (
            "timestamp_granularities[]=segment timestamp_granularities[]=word",
            "unsupported_value",
            "timestamp_granularities",
        ),
        ("stream=true", "unsupported_value", "stream"),
        ("include[]=logprobs", "unsupported_parameter", "include"),
        ("use_beam_search=true", "unsupported_parameter", "use_beam_search"),
        ("temperature=warm", "invalid_value", "temperature"),
        ("file=other", "invalid_value", "file"),
    ] {
        let error = start(&server, &hello, fields).answer().error(400);
        assert_eq!([&error["code"], &error["param"]], [code, param], "{error}");
    }
    for (answer, message) in [
        (start(&server, b"", "model=x").answer(), "`file` is missing"),
        (start(&server, b"text", "").answer(), "the file is not a recording"),
        (start(&server, &sound("dolby.m4a"), "").answer(), "holds Dolby"),
        (start(&server, &hello[..hello.len() / 2], "").answer(), "the file is cut short: it should last 1."),
        (start(&server, &hello, "language=de").answer(), "knows only English"),
        (start(&server, &hello, "temperature=NaN").answer(), "the temperature is NaN"),
        (server.post(TRANSCRIPTIONS, &json!({})), "not multipart/form-data"),
        (
            server.send(&format!("POST {TRANSCRIPTIONS}"), &[FORM], "--between\r\nCont").answer(),
            "is not a form",
        ),
    ] {
        let error = answer.error(400);
        assert!(error["message"].as_str().unwrap().contains(message), "{error}");
    }
    let huge = server.send(&format!("POST {TRANSCRIPTIONS}"), &[FORM, "Content-Length: 1000000000"], "");
    assert_eq!(huge.answer().error(413)["code"], "request_too_large");
    let locked = Running::new(&Config { api_key: Some("key".into()), ..alone() });
    assert_eq!(start(&locked, &hello, "").answer().error(401)["code"], "invalid_api_key");
}

#[test]
fn each_model_serves_only_its_own_routes() {
    let server = Running::new(&Config { models: vec![model("llama"), model("whisper")], ..config() });
    let hello = sound("hello.flac");
    start(&server, &hello, "model=whisper").answer().ok();
    assert_eq!(start(&server, &hello, "model=llama").answer().error(400)["param"], "model");
    let error = server.post(CHAT, &chat(json!({ "model": "whisper" }))).error(400);
    assert!(error["message"].as_str().unwrap().contains(TRANSCRIPTIONS), "{error}");
    let models = server.get("/v1/models", &[]).ok();
    let can = |name: &str| [0, 1].map(|index| models["data"][index]["capabilities"][name] == true);
    assert_eq!(
        [can("transcription"), can("chat"), can("embeddings")],
        [[false, true], [true, false], [true, false]]
    );
}

#[test]
fn transcriptions_queue_and_end_with_their_clients() {
    let server = Running::new(&Config { parallel: NonZeroUsize::MIN, queue: 1, ..alone() });
    // Hours, which no test waits for.
    let endless = sound("long.mp3").repeat(200);
    let running = start(&server, &endless, "");
    server.wait_for("replies_running", 1);
    let waiting = start(&server, &sound("hello.flac"), "");
    server.wait_for("replies_queued", 1);
    assert_eq!(start(&server, &sound("hello.flac"), "").answer().error(429)["code"], "queue_full");
    drop(running);
    waiting.answer().ok();
    server.wait_for("replies_cancelled_total", 1);
}
