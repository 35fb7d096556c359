use std::fs;
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use pewter_runtime::{DeviceChoice, Event, Faults, Options, Tier};
use pewter_server::Config;
use serde_json::json;
use tempfile::TempDir;

use crate::client::{CHAT, MESSAGES, Running, chat, config, endless, events, model, wait_until};

#[test]
fn each_model_answers_to_its_name() {
    let mut models = vec![model("llama"), model("qwen2")];
    models[1].name = "org/name:Q8_0".into();
    let server = Running::new(&Config { models, ..config() });
    let listed = server.get("/v1/models", &[]).ok();
    assert_eq!([&listed["data"][0]["id"], &listed["data"][1]["id"]], ["llama", "org/name:Q8_0"]);
    for path in ["/v1/models/org/name:Q8_0", "/v1/models/org%2Fname%3AQ8_0"] {
        assert_eq!(server.get(path, &[]).ok(), listed["data"][1]);
    }
    // The two differ in width.
    for (name, width) in [("llama", 96), ("org/name:Q8_0", 128)] {
        let answer = server.post("/v1/embeddings", &json!({ "model": name, "input": "tin" })).ok();
        assert_eq!(answer["data"][0]["embedding"].as_array().unwrap().len(), width);
        assert_eq!(server.post(CHAT, &chat(json!({ "model": name }))).ok()["model"], name);
    }
    assert_eq!(server.post(CHAT, &chat(json!({ "model": "other" }))).error(404)["code"], "model_not_found");
    assert_eq!(server.post(CHAT, &chat(json!({}))).error(400)["param"], "model");
}

#[test]
fn an_idle_model_is_unloaded_and_loaded_again() {
    let server = Running::new(&Config { idle_unload: Some(Duration::from_millis(50)), ..config() });
    server.wait_for("model_loaded", 0);
    server.get("/health", &[]).ok();
    assert_eq!(server.get("/v1/models", &[]).ok()["data"][0]["loaded"], false);

    let busy = server.start(CHAT, &endless(false));
    server.wait_for("model_loaded", 1);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!((server.metric("model_loaded"), server.metric("model_loads_total")), (1, 2));
    drop(busy);
    server.wait_for("model_loaded", 0);

    let before = server.metric("generated_tokens_total");
    assert!(before > 0);
    server.post(CHAT, &chat(json!({ "ignore_eos": true }))).ok();
    assert_eq!(server.metric("generated_tokens_total"), before + 2);
}

#[test]
fn a_lost_device_is_unhealthy_until_the_model_is_loaded_again() {
    if Options::default().adapters().is_empty() {
        return pewter_testing::skip("a GPU or a software Vulkan driver");
    }
    let (folder, mut model) = (TempDir::new().unwrap(), model("llama"));
    for file in fs::read_dir(&model.path).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let lose = Arc::new(AtomicBool::new(false));
    let armed = lose.clone();
    let strikes = move |event| event == Event::DeviceLoss && armed.swap(false, SeqCst);
    model.path = folder.path().into();
    model.load.context = NonZeroUsize::new(4096);
    model.load.runtime = Options {
        device: DeviceChoice::Gpu,
        max_tier: Some(Tier::Portable),
        skip_self_check: true,
        cache_dir: Some(folder.path().join("cache")),
        faults: Faults { strikes: Some(Arc::new(strikes)), ..Faults::default() },
        ..Options::default()
    };
    let server = Running::new(&Config { models: vec![model], ..config() });
    let reply = || server.post(CHAT, &chat(json!({ "temperature": 0 }))).ok()["choices"].take();
    let before = reply();

    // The first attempt to load it again fails.
    let (config_file, hidden) = (folder.path().join("config.json"), folder.path().join("hidden"));
    fs::rename(&config_file, &hidden).unwrap();
    let mut stream = server.start(CHAT, &endless(true));
    assert_eq!(stream.head().status, 200);
    lose.store(true, SeqCst);
    let rest = stream.rest();
    let last = events(&rest).pop().unwrap();
    assert_eq!(last["error"]["code"], "model_unavailable", "{last}");
    assert!(!rest.contains("[DONE]"));
    assert_eq!(server.get("/health", &[]).status, 503);
    wait_until("loading fails", || {
        let refusal = server.post(MESSAGES, &chat(json!({ "stream": true }))).error(503);
        refusal["message"].as_str().unwrap().contains("config.json")
    });
    assert_eq!(server.get("/health", &[]).status, 503);

    fs::rename(&hidden, &config_file).unwrap();
    wait_until("it is healthy", || server.get("/health", &[]).status == 200);
    assert_eq!((reply(), server.metric("model_loads_total")), (before, 2));

    // A loss in the first step is still in time for a status.
    lose.store(true, SeqCst);
    server.post(CHAT, &chat(json!({ "stream": true }))).error(503);
}

#[test]
fn a_stop_lets_replies_finish() {
    let server = Running::new(&Config { parallel: NonZeroUsize::MIN, ..config() });
    let _idle = TcpStream::connect(server.address).unwrap();
    let running = server.start(CHAT, &endless(false));
    server.wait_for("replies_running", 1);
    let queued = server.start(CHAT, &chat(json!({ "ignore_eos": true })));
    server.wait_for("replies_queued", 1);

    server.stopper.stop();
    std::thread::sleep(Duration::from_millis(100));
    assert!(!server.thread.is_finished());
    drop(running);
    assert_eq!(queued.answer().ok()["usage"]["completion_tokens"], 2);
    let started = std::time::Instant::now();
    wait_until("it ends", || server.thread.is_finished());
    assert!(started.elapsed() < Duration::from_secs(10), "it waited for the idle connection");
}

#[test]
fn replies_that_outlast_a_stop_end_with_an_error() {
    for (drain, stops) in [(Duration::from_millis(50), 1), (Duration::from_secs(1000), 2)] {
        let server = Running::new(&Config { parallel: NonZeroUsize::new(2).unwrap(), drain, ..config() });
        let mut message = server.start(MESSAGES, &endless(true));
        let request = json!({ "input": "Hi", "ignore_eos": true, "stream": true });
        let mut response = server.start("/v1/responses", &request);
        assert_eq!([message.head().status, response.head().status], [200; 2]);
        let queued = server.start(CHAT, &endless(false));
        server.wait_for("replies_queued", 1);

        (0..stops).for_each(|_| server.stopper.stop());
        assert_eq!(events(&message.rest()).pop().unwrap()["error"]["type"], "overloaded_error");
        assert_eq!(events(&response.rest()).pop().unwrap()["type"], "response.failed");
        assert_eq!(queued.answer().error(503)["code"], "server_stopping");
        wait_until("it ends", || server.thread.is_finished());
    }
}

#[test]
fn a_draft_model_changes_no_reply_and_is_counted() {
    let mut drafting = config();
    drafting.models[0].load.speculation = pewter_engine::Speculation::Draft(pewter_testing::fixture("llama"));
    let [plain, drafting] = [config(), drafting].map(|config| Running::new(&config));
    let request = chat(json!({ "max_tokens": 30, "seed": 1, "ignore_eos": true, "logprobs": true }));
    let choices = |server: &Running| server.post(CHAT, &request).ok()["choices"].clone();
    assert_eq!(choices(&drafting), choices(&plain));
    assert_eq!(plain.metric("drafted_tokens_total"), 0);
    assert!(
        (10..=drafting.metric("drafted_tokens_total")).contains(&drafting.metric("accepted_tokens_total"))
    );
}
