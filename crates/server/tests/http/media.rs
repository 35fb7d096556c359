//! Pictures and sound in each API, against `tools/reference/oracle_replies.py`, and the new models' own calls.

use std::num::NonZeroUsize;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pewter_server::Config;
use pewter_testing::fixture;
use pewter_text::Tokenizer;
use serde_json::{Value, json};

use crate::client::{CHAT, MESSAGES, RESPONSES, Running, chat, config, events, model};

fn server(names: &[&str]) -> Running {
    Running::new(&Config { models: names.iter().map(|name| model(name)).collect(), ..config() })
}

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture("attachments").join(name)).unwrap()
}

/// A file as the API at `path` takes it.
fn part(path: &str, name: &str) -> Value {
    let data = STANDARD.encode(bytes(name));
    let url = format!("data:image/png;base64,{data}");
    match path {
        _ if name.ends_with(".wav") => {
            json!({ "type": "input_audio", "input_audio": { "data": data, "format": "wav" } })
        }
        CHAT => json!({ "type": "image_url", "image_url": { "url": url, "detail": "auto" } }),
        RESPONSES => json!({ "type": "input_image", "image_url": url, "file_id": null }),
        _ => {
            json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": data } })
        }
    }
}

fn saying(parts: &[Value]) -> Value {
    chat(json!({ "messages": [{ "role": "user", "content": parts }] }))
}

#[test]
fn every_api_replies_as_transformers_does() {
    let server = server(&["qwen3_5", "gemma4"]);
    for case in serde_json::from_slice::<Vec<Value>>(&bytes("replies.json")).unwrap() {
        let (name, files) = (case["model"].as_str().unwrap(), case["files"].as_array().unwrap());
        let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
        let expected = Tokenizer::from_folder(&fixture(name)).unwrap().decode(&tokens);
        let post = |route: &str, path: &str, list: &str, limit: &str| {
            let mut parts = Vec::from_iter(files.iter().map(|file| part(path, file.as_str().unwrap())));
            parts.push(json!({ "type": "text", "text": case["question"] }));
            let messages = json!([{ "role": "user", "content": parts }]);
            server
                .post(route, &json!({ "model": name, list: messages, limit: tokens.len(), "temperature": 0 }))
                .ok()
        };
        let answer = post(CHAT, CHAT, "messages", "max_tokens");
        assert_eq!(answer["choices"][0]["message"]["content"], expected, "{case}");
        assert_eq!(answer["usage"]["prompt_tokens"], case["prompt_tokens"]);
        let answer = post(RESPONSES, RESPONSES, "input", "max_output_tokens");
        assert_eq!(answer["output"][0]["content"][0]["text"], expected, "{case}");
        // Anthropic's API has no sound.
        if !files.contains(&"chirp.wav".into()) {
            assert_eq!(post(MESSAGES, MESSAGES, "messages", "max_tokens")["content"][0]["text"], expected);
            let count = post("/v1/messages/count_tokens", MESSAGES, "messages", "max_tokens");
            assert_eq!(count["input_tokens"], case["prompt_tokens"]);
        }
    }
}

#[test]
fn pictures_in_results_keep_their_order_in_every_api() {
    let server = server(&["qwen3_5"]);
    let reply = |path: &str, list: &str, messages: Value| {
        let limit = if path == RESPONSES { "max_output_tokens" } else { "max_tokens" };
        server.post(path, &json!({ list: messages, limit: 12, "temperature": 0, "ignore_eos": true })).ok()
    };
    let go = json!({ "role": "user", "content": "Go." });
    let completed = |shot: &str, own: &str| {
        let call = json!({ "id": "c", "function": { "name": "f", "arguments": "{}" } });
        let messages = json!([
            go,
            { "role": "assistant", "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "c", "content": [part(CHAT, shot)] },
            { "role": "user", "content": [part(CHAT, own)] },
        ]);
        reply(CHAT, "messages", messages)["choices"][0]["message"]["content"].take()
    };
    let expected = completed("rings.png", "stripes.png");
    assert_ne!(expected, completed("stripes.png", "rings.png"));

    let input = json!([
        go,
        { "type": "function_call", "call_id": "c", "name": "f", "arguments": "{}" },
        { "type": "function_call_output", "call_id": "c", "output": [part(RESPONSES, "rings.png")] },
        { "role": "user", "content": [part(RESPONSES, "stripes.png")] },
    ]);
    assert_eq!(reply(RESPONSES, "input", input)["output"][0]["content"][0]["text"], expected);
    // The result reaches the model first, wherever its block is.
    let result =
        json!({ "type": "tool_result", "tool_use_id": "c", "content": [part(MESSAGES, "rings.png")] });
    let messages = json!([
        go,
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "c", "name": "f", "input": {} }] },
        { "role": "user", "content": [part(MESSAGES, "stripes.png"), result] },
    ]);
    assert_eq!(reply(MESSAGES, "messages", messages)["content"][0]["text"], expected);
}

#[test]
fn each_model_says_what_it_takes_and_refuses_the_rest() {
    let server = server(&["llama", "qwen3_5", "gemma4"]);
    for (name, takes) in [("llama", [false, false]), ("qwen3_5", [true, false]), ("gemma4", [true, true])] {
        let capabilities = &server.get(&format!("/v1/models/{name}"), &[]).ok()["capabilities"];
        assert_eq!([&capabilities["vision"], &capabilities["audio"]], takes);
        for (file, is_taken) in ["rings.png", "chirp.wav"].into_iter().zip(takes) {
            let mut request = saying(&[part(CHAT, file)]);
            request["model"] = name.into();
            match server.post(CHAT, &request) {
                answer if is_taken => drop(answer.ok()),
                answer => assert!(answer.error(400)["message"].as_str().unwrap().contains("takes no")),
            }
        }
    }
}

#[test]
fn requests_that_wait_for_a_tower_hold_up_no_other_model_and_end_with_their_clients() {
    let models = ["gguf/qwen3_5/qwen3_5-q8_0.gguf", "llama"].map(model).into();
    let server = Running::new(&Config { models, parallel: NonZeroUsize::new(2).unwrap(), ..config() });
    // A GIF of 2048x2048 that has one pixel, and a number after its end to tell it from the others.
    let picture = |number: u16| {
        let gif = b"GIF89a\0\x08\0\x08\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02\x44\x01\0;";
        let data = STANDARD.encode([&gif[..], &number.to_le_bytes()].concat());
        json!({ "type": "image_url", "image_url": { "url": format!("data:image/gif;base64,{data}") } })
    };
    // They are more than the server has threads, and their 1,280 pictures are more than a test has patience for.
    let calls = Vec::from_iter((0..32).map(|request| {
        let mut body = saying(&Vec::from_iter((0..40).map(|number| picture(40 * request + number))));
        body["model"] = "gguf/qwen3_5/qwen3_5-q8_0.gguf".into();
        server.start(CHAT, &body)
    }));
    server.wait_for("replies_running", 2);
    server.wait_for("replies_queued", 30);
    server.post(CHAT, &chat(json!({ "model": "llama" }))).ok();
    assert_eq!(server.metric("replies_queued"), 30);
    drop(calls);
    for metric in ["replies_queued", "replies_running"] {
        server.wait_for(metric, 0);
    }
    assert!(server.metric("replies_cancelled_total") >= 2);
}

#[test]
fn a_picture_with_a_sound_header_and_a_damaged_body_is_a_bad_request() {
    let data = STANDARD.encode(&bytes("rings.png")[..100]);
    let request =
        saying(&[json!({ "type": "image_url", "image_url": { "url": format!("data:;base64,{data}") } })]);
    let error = server(&["qwen3_5"]).post(CHAT, &request).error(400);
    assert!(error["message"].as_str().unwrap().contains("damaged picture"), "{error}");
}

#[test]
fn only_bytes_in_the_request_are_read() {
    let server = server(&["gemma4"]);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let link = format!("http://{}/a.png", listener.local_addr().unwrap());
    let file = fixture("attachments/rings.png").display().to_string();
    let at = |url: &str| json!({ "type": "image_url", "image_url": { "url": url } });
    for (path, part, field, fault) in [
        (CHAT, at(&link), "image_url.url", "fetches no URL"),
        (CHAT, at(&file), "image_url.url", "opens no file"),
        (CHAT, at(&format!("file://{file}")), "image_url.url", "opens no file"),
        (CHAT, at("data:image/png;base64,?"), "image_url.url", "not base64"),
        (CHAT, at("data:image/png;base64,"), "image_url.url", "is empty"),
        (CHAT, at("data:image/png;base64,AAAA"), "image_url.url", "PNG"),
        (
            CHAT,
            json!({ "type": "input_audio", "input_audio": { "data": link } }),
            "input_audio.data",
            "not base64",
        ),
        (CHAT, json!({ "type": "input_image", "file_id": "a" }), "file_id", "nothing is stored"),
        (
            MESSAGES,
            json!({ "type": "image", "source": { "type": "url", "url": link } }),
            "source.type",
            "no URL",
        ),
    ] {
        let message = server.post(path, &saying(&[part])).error(400)["message"].to_string();
        assert!(
            message.contains(&format!("`messages[0].content[0].{field}`")) && message.contains(fault),
            "{message}"
        );
    }
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

    let wrapped = STANDARD.encode(bytes("stripes.png")).replace('A', "A\r\n").replace('=', "");
    server.post(CHAT, &saying(&[at(&format!("DATA:image/jpeg;name=a;base64,{wrapped}"))])).ok();
    // A decoder passes over what follows the picture.
    let large = STANDARD.encode([bytes("rings.png"), vec![0; 13 << 20]].concat());
    server.post(CHAT, &saying(&[at(&format!("data:image/png;base64,{large}"))])).ok();
    server.post(CHAT, &saying(&[json!({ "type": "text", "text": large })])).error(413);
}

/// The weights are random, so the grammar writes the call, and a bias the reasoning.
#[test]
fn the_real_templates_give_calls_and_reasoning_in_a_stream() {
    for (name, template, tags) in [
        ("qwen3_5", "Qwen3.5-4B", ["<think>", "</think>"]),
        ("gemma4", "google-gemma-4-31B-it", ["<|channel>", "<channel|>"]),
    ] {
        let mut model = model(name);
        model.text.chat_template = pewter_testing::data(&format!("vocab/templates/{template}.jinja"));
        let Some(_) = model.text.chat_template else { return };
        let server = Running::new(&Config { models: vec![model], ..config() });
        let capabilities = &server.get("/v1/models/any", &[]).ok()["capabilities"];
        assert_eq!([&capabilities["native_tools"], &capabilities["reasoning"]], [true, true]);

        let deltas = |fields: Value| {
            let mut request = chat(fields);
            (request["stream"], request["temperature"]) = (true.into(), 0.into());
            Vec::from_iter(
                events(&server.post(CHAT, &request).body).iter().map(|event| event["choices"][0].clone()),
            )
        };
        let properties = json!({ "city": { "enum": ["Oslo"] }, "days": { "const": 3, "type": "integer" } });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["city", "days"] });
        let tools =
            json!([{ "type": "function", "function": { "name": "weather", "parameters": parameters } }]);
        let called = deltas(json!({
            "tools": tools, "tool_choice": "required", "parallel_tool_calls": false,
            "reasoning_effort": "none", "max_tokens": 300,
        }));
        let function = |choice: &Value| choice["delta"]["tool_calls"][0]["function"].clone();
        let arguments = called.iter().filter_map(|it| function(it)["arguments"].as_str().map(String::from));
        let arguments: Value = serde_json::from_str(&String::from_iter(arguments)).unwrap();
        assert_eq!(function(&called[1])["name"], "weather", "{called:?}");
        assert_eq!(arguments, json!({ "city": "Oslo", "days": 3 }));
        assert_eq!(called.last().unwrap()["finish_reason"], "tool_calls");

        let tokenizer = Tokenizer::from_folder(&fixture(name)).unwrap();
        let fields = ["reasoning_content", "content"];
        for (tag, [wanted, other]) in tags.into_iter().zip([fields, [fields[1], fields[0]]]) {
            // The tag wins until the penalty has worn its bias down, and then the letter does too.
            let (tag, letter) =
                (tokenizer.added_token(tag).unwrap(), tokenizer.encode("a", Default::default()).unwrap()[0]);
            let bias = json!({ tag.to_string(): 100, letter.to_string(): 80 });
            let reply = deltas(
                json!({ "logit_bias": bias, "frequency_penalty": 2, "reasoning_effort": "high", "max_tokens": 40 }),
            );
            let text = |field: &str| {
                String::from_iter(reply.iter().filter_map(|choice| choice["delta"][field].as_str()))
            };
            assert!(text(wanted).contains('a') && text(other).is_empty(), "{name}: {reply:?}");
        }
    }
}
