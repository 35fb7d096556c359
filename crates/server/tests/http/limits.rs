use std::num::NonZeroUsize;
use std::time::Duration;

use pewter_server::Config;
use serde_json::json;

use crate::client::{
    CHAT, COMPLETIONS, CONTEXT, MESSAGES, RESPONSES, Running, chat, config, endless, events, wait_until,
};

const MAX_BYTES: usize = 16 << 20;

fn one_at_a_time() -> Config {
    Config { parallel: NonZeroUsize::MIN, queue: 2, keep_alive: Duration::from_millis(30), ..config() }
}

#[test]
fn a_large_body_gets_413() {
    let (server, post) = (Running::new(&config()), format!("POST {CHAT}"));
    let promised = server.send(&post, &["Content-Length: 99999999999"], "").answer();
    assert_eq!(promised.error(413)["code"], "request_too_large");

    let mut body = chat(json!({})).to_string();
    body += &" ".repeat(MAX_BYTES - body.len());
    server.send(&post, &[], &body).answer().ok();
    body.push(' ');
    server.send(&post, &[], &body).answer().error(413);
    let chunked = format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    let answer = server.send(&format!("POST {MESSAGES}"), &["Transfer-Encoding: chunked"], &chunked).answer();
    assert_eq!(answer.error(413)["type"], "request_too_large");
}

#[test]
fn long_bodies_wait_for_room_and_short_ones_do_not() {
    let (server, post) = (Running::new(&config()), format!("POST {CHAT}"));
    let (promise, start) = (format!("Content-Length: {}", 64 << 20), " ".repeat(60 << 20));
    // More than a connection buffers, so each has been given its room by the time that it is sent.
    let mut stalled = Vec::from_iter((0..4).map(|_| server.send(&post, &[&promise], &start)));
    let long = chat(json!({})).to_string() + &" ".repeat(2 << 20);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| server.send(&post, &[], &long).answer().ok());
        server.post(CHAT, &chat(json!({ "max_tokens": 500, "ignore_eos": true }))).ok();
        assert!(!waiting.is_finished());
        stalled.pop();
    });
}

#[test]
fn broken_or_deep_json_gets_400() {
    let server = Running::new(&config());
    let post = |body: &str| server.send(&format!("POST {CHAT}"), &[], body).answer();
    for body in ["", "{", "[]", "{} {}", &"[".repeat(1_000_000)] {
        assert_eq!(post(body).error(400)["code"], "invalid_json");
    }
    let nested = |depth| chat(json!({ "metadata": (1..depth).fold(json!("\\\"[[{{"), |it, _| json!([it])) }));
    server.post(CHAT, &nested(64)).ok();
    assert!(server.post(CHAT, &nested(65)).error(400)["message"].as_str().unwrap().contains("64 deep"));
}

#[test]
fn a_full_queue_gets_429_and_leaving_frees_a_place() {
    let server = Running::new(&one_at_a_time());
    let running = server.start(CHAT, &endless(false));
    server.wait_for("replies_running", 1);
    // What is wrong with a request is told at once, not when its turn comes.
    let too_long = json!({ "prompt": vec![5; CONTEXT], "stream": true });
    assert_eq!(server.post(COMPLETIONS, &too_long).error(400)["code"], "context_length_exceeded");
    server.post(CHAT, &chat(json!({ "n": 3 }))).error(429);

    let leaving = server.start(CHAT, &endless(false));
    let mut waiting = server.start(MESSAGES, &chat(json!({ "stream": true })));
    server.wait_for("replies_queued", 2);
    for path in [CHAT, MESSAGES] {
        let answer = server.post(path, &chat(json!({ "stream": true })));
        assert_eq!(answer.error(429)["type"], "rate_limit_error");
        assert_eq!(answer.header("retry-after"), Some("1"));
    }
    assert_eq!(waiting.head().status, 200);
    assert!(waiting.chunk().unwrap().starts_with("event: message_start\n"));
    assert!(waiting.chunk().unwrap().starts_with("event: ping\n"));
    let not_a_ping = std::iter::from_fn(|| waiting.chunk()).take(12).find(|chunk| !chunk.contains("ping"));
    assert_eq!(events(&not_a_ping.unwrap())[0]["type"], "message_delta");

    drop(leaving);
    server.wait_for("replies_queued", 1);
    drop(running);
    assert!(waiting.rest().contains("event: message_stop\n"));
    server.wait_for("replies_cancelled_total", 2);
    assert_eq!((server.metric("replies_running"), server.metric("kv_pages_in_use")), (0, 0));

    // With nothing else to do, it takes more replies than it has places for.
    assert_eq!(server.post(CHAT, &chat(json!({ "n": 5 }))).ok()["choices"][4]["index"], 4);
}

#[test]
fn a_long_prefill_is_kept_alive_and_ends_when_its_client_leaves() {
    let server = Running::new(&one_at_a_time());
    for (round, (path, stream)) in
        [(COMPLETIONS, true), (COMPLETIONS, false), ("/v1/embeddings", false)].iter().enumerate()
    {
        let (before, tokens) = (server.metric("steps_total"), vec![5 + round; CONTEXT - 100]);
        let request = if *path == COMPLETIONS {
            json!({ "prompt": tokens, "stream": stream })
        } else {
            json!({ "input": tokens, "model_token_ids": true })
        };
        let mut call = server.start(path, &request);
        wait_until("the prefill starts", || server.metric("steps_total") > before);
        if *stream {
            assert_eq!(call.head().header("content-type"), Some("text/event-stream"));
            assert_eq!([call.chunk().unwrap(), call.chunk().unwrap()], [": keep-alive\n\n"; 2]);
        }
        drop(call);
        server.wait_for("replies_running", 0);
        server.wait_for("kv_pages_in_use", 0);
    }
    assert!(server.metric("prompt_tokens_total") < CONTEXT as u64 / 2);
    assert_eq!(server.metric("generated_tokens_total"), 0);
}

#[test]
fn leaving_a_stream_cancels_all_its_choices() {
    let server = Running::new(&config());
    let mut request = endless(true);
    request["n"] = 3.into();
    let call = server.start(CHAT, &request);
    server.wait_for("replies_running", 3);
    drop(call);
    server.wait_for("replies_cancelled_total", 3);
    server.wait_for("kv_pages_in_use", 0);
}

#[test]
fn a_queued_stream_gets_real_events() {
    let server = Running::new(&one_at_a_time());
    let running = server.start(CHAT, &endless(false));
    server.wait_for("replies_running", 1);
    let mut response =
        server.start(RESPONSES, &json!({ "input": "Hi", "max_output_tokens": 2, "stream": true }));
    let mut completion = server.start(CHAT, &chat(json!({ "stream": true })));
    let [mut stream, chunks] = [&mut response, &mut completion].map(|call| {
        call.head();
        String::from_iter((0..3).map(|_| call.chunk().unwrap()))
    });
    assert_eq!(events(&chunks)[2]["choices"][0]["delta"], json!({}));
    assert_eq!(events(&stream)[3]["type"], "response.in_progress");

    drop(running);
    stream += &response.rest();
    assert!(events(&stream).iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
}
