use std::sync::mpsc::sync_channel;

use pewter_server::Config;
use serde_json::json;

use crate::client::{CHAT, MESSAGES, Running, chat, config, endless};

#[test]
fn each_request_gets_a_line_without_its_text() {
    let (log, lines) = sync_channel(8);
    let server = Running::new(&Config { log: Some(log), ..config() });
    // Without the time of day and the duration.
    let next = || {
        let line: String = lines.recv().unwrap();
        let words = line.split(' ').enumerate().filter(|(index, _)| ![0, 4].contains(index));
        Vec::from_iter(words.map(|(_, word)| word)).join(" ")
    };
    let secret = json!([{ "role": "user", "content": "secret" }]);
    let request = chat(json!({ "messages": secret, "ignore_eos": true }));
    let prompt = server.post(CHAT, &request).ok()["usage"]["prompt_tokens"].take();
    assert_eq!(next(), format!("POST {CHAT} 200 model=llama prompt={prompt} cached=0 generated=2"));

    server.post(MESSAGES, &chat(json!({ "messages": [{ "role": "secret" }] }))).error(400);
    assert_eq!(next(), format!("POST {MESSAGES} 400 error=unsupported_value param=messages[0].role"));
    server.get("/v1/models?key=secret", &["Host: other.example"]).error(403);
    assert_eq!(next(), "GET /v1/models 403 error=host_not_allowed");
    server.get("/nothing", &[]).error(404);
    assert_eq!(next(), "GET /nothing 404 error=unknown_url");

    server.start(CHAT, &endless(true)).head();
    assert_eq!(next(), format!("POST {CHAT} 200 model=llama error=client_left"));
}

#[test]
fn a_log_that_nobody_reads_does_not_stop_the_server() {
    let (log, lines) = sync_channel(1);
    let server = Running::new(&Config { log: Some(log), ..config() });
    (0..5).for_each(|_| drop(server.get("/health", &[]).ok()));
    lines.recv().unwrap();
    server.get("/health", &[]).ok();
    assert!(lines.recv().unwrap().contains("the log had no room for"));
}
