//! What coding agents and other clients rely on. The weights are random, so only a grammar can give a reply
//! its shape.

use pewter_server::Config;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{CHAT, Running, chat, config, events, model};

/// The choice in each event of a greedy stream, which only its grammar or its limit ends.
fn stream(server: &Running, fields: Value) -> Vec<Value> {
    let mut request = chat(fields);
    (request["stream"], request["temperature"], request["ignore_eos"]) = (true.into(), 0.into(), true.into());
    events(&server.post(CHAT, &request).body).iter().map(|event| event["choices"][0].clone()).collect()
}

fn calls(choices: &[Value]) -> Vec<&Value> {
    choices.iter().filter_map(|choice| choice["delta"]["tool_calls"].as_array()).flatten().collect()
}

fn is_first(delta: &Value) -> bool {
    delta["id"].is_string()
}

fn calling() -> Value {
    json!({ "tools": [{ "function": { "name": "wait" } }], "tool_choice": "required", "max_tokens": 300 })
}

#[test]
fn each_streamed_call_has_the_next_index() {
    let (folder, mut model) = (TempDir::new().unwrap(), model("llama"));
    let template = folder.path().join("template.jinja");
    let source = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}\
        {% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}\
        <tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}";
    std::fs::write(&template, source).unwrap();
    model.text.chat_template = Some(template);
    let mut request = calling();
    request["max_tokens"] = 3000.into();
    let choices = stream(&Running::new(&Config { models: vec![model], ..config() }), request);
    let indices = Vec::from_iter(
        calls(&choices).iter().filter(|it| is_first(it)).map(|call| call["index"].as_u64().unwrap()),
    );
    assert_eq!(indices, Vec::from_iter(0..16));
    assert_eq!(choices.last().unwrap()["finish_reason"], "tool_calls");
}

#[test]
fn a_template_without_tools_is_told_of_them_and_held_to_them() {
    let server = Running::new(&config());
    assert_eq!(server.get("/v1/models/any", &[]).ok()["capabilities"]["native_tools"], false);
    let choices = stream(&server, calling());
    let [call, rest @ ..] = &calls(&choices)[..] else { panic!("{choices:?}") };
    assert!(!rest.iter().any(|delta| is_first(delta)));
    let arguments =
        String::from_iter(rest.iter().map(|delta| delta["function"]["arguments"].as_str().unwrap()));
    let arguments: Value = serde_json::from_str(&arguments).unwrap();
    assert_eq!((&call["function"]["name"], arguments), (&json!("wait"), json!({})));

    let prompt_tokens = |description: String| {
        let tools = json!([{ "function": { "name": "wait", "description": description } }]);
        server.post(CHAT, &chat(json!({ "tools": tools }))).ok()["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert!(prompt_tokens("a ".repeat(100)) >= prompt_tokens("a".into()) + 99);
}

#[test]
fn json_object_is_enforced() {
    let server = Running::new(&config());
    let starts_object = |kind: &str| {
        let choices = stream(&server, json!({ "response_format": { "type": kind }, "max_tokens": 4 }));
        String::from_iter(choices.iter().filter_map(|choice| choice["delta"]["content"].as_str()))
            .starts_with('{')
    };
    assert_eq!(["json_object", "text"].map(starts_object), [true, false]);
}

#[test]
fn a_prefix_of_15_000_tokens_is_computed_once() {
    let server = Running::new(&config());
    let mut messages = vec![json!({ "role": "system", "content": "0123456789".repeat(1500) })];
    let mut turn = |question: &str| {
        messages.push(json!({ "role": "user", "content": question }));
        let (before, answer) = (
            server.metric("prompt_tokens_total"),
            server.post(CHAT, &chat(json!({ "messages": messages }))).ok(),
        );
        messages.push(answer["choices"][0]["message"].clone());
        server.metric("prompt_tokens_total") - before
    };
    assert!(turn("Tin?") > 15_000);
    assert!(turn("Lead?") < 128);
}
