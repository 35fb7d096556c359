use std::fs;
use std::num::NonZeroUsize;

use pewter_server::Config;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Running, chat, config, model};

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = Running::new(&config());
    let saying = |part: Value| chat(json!({ "messages": [{ "role": "user", "content": [part] }] }));
    let picture = json!({ "type": "image", "source": { "type": "base64", "data": "" } });
    let pdf = json!({ "type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQ=" });
    let searching = |kind: &str, choice: Value| {
        let tools = json!([{ "type": kind, "name": "web_search" }]);
        chat(json!({ "input": "a", "tools": tools, "tool_choice": choice }))
    };
    for (path, mut request, param) in [
        (CHAT, json!({}), "messages"),
        (CHAT, chat(json!({ "messages": [{ "role": "user" }] })), "messages[0].content"),
        (CHAT, chat(json!({ "messages": [{ "role": "king", "content": "" }] })), "messages[0].role"),
        (
            CHAT,
            saying(json!({ "type": "image_url", "image_url": { "url": "a.png" } })),
            "messages[0].content[0].image_url.url",
        ),
        (
            CHAT,
            saying(json!({ "type": "file", "file": { "file_id": "a" } })),
            "messages[0].content[0].file.file_id",
        ),
        (CHAT, saying(json!({ "type": "video_url" })), "messages[0].content[0].type"),
        (CHAT, chat(json!({ "think": "hard" })), "think"),
        (CHAT, chat(json!({ "reasoning": { "max_tokens": -2 } })), "reasoning.max_tokens"),
        (CHAT, chat(json!({ "temperature": "hot" })), "temperature"),
        (CHAT, chat(json!({ "top_p": 2 })), "top_p"),
        (CHAT, chat(json!({ "n": 0 })), "n"),
        (CHAT, chat(json!({ "n": 129 })), "n"),
        (CHAT, chat(json!({ "max_tokens": -2 })), "max_tokens"),
        (CHAT, chat(json!({ "stop": [""] })), "stop"),
        (CHAT, chat(json!({ "top_logprobs": 2 })), "top_logprobs"),
        (CHAT, chat(json!({ "logit_bias": { "tin": 1 } })), "logit_bias"),
        (CHAT, chat(json!({ "modalities": ["text", "audio"] })), "modalities"),
        (CHAT, chat(json!({ "functions": [{ "name": "f" }] })), "functions"),
        (CHAT, chat(json!({ "system": "Be brief." })), "system"),
        (CHAT, chat(json!({ "mirostat": 2 })), "mirostat"),
        (CHAT, chat(json!({ "tools": [{ "type": "custom" }] })), "tools[0].name"),
        (CHAT, chat(json!({ "response_format": { "type": "json_schema" } })), "response_format.schema"),
        (COMPLETIONS, json!({ "prompt": [] }), "prompt"),
        (COMPLETIONS, json!({ "prompt": ["a", "b"], "n": 65 }), "prompt"),
        (COMPLETIONS, json!({ "prompt": "a", "suffix": "b" }), "suffix"),
        (COMPLETIONS, json!({ "prompt": "a", "best_of": 2 }), "best_of"),
        (COMPLETIONS, json!({ "prompt": "a", "echo": true, "logprobs": 1 }), "echo"),
        (RESPONSES, json!({ "input": "a", "previous_response_id": "resp_1" }), "previous_response_id"),
        (RESPONSES, json!({ "input": "a", "background": true }), "background"),
        (RESPONSES, json!({ "input": "a", "conversation": "conv_1" }), "conversation"),
        (RESPONSES, searching("web_search", json!({ "type": "web_search" })), "tool_choice.type"),
        (
            RESPONSES,
            json!({ "input": [{ "type": "compaction", "encrypted_content": "a" }] }),
            "input[0].type",
        ),
        (RESPONSES, json!({ "input": [{ "type": "item_reference", "id": "a" }] }), "input[0].id"),
        (MESSAGES, saying(picture), "messages[0].content[0].source.data"),
        (MESSAGES, chat(json!({ "max_tokens": null })), "max_tokens"),
        (
            MESSAGES,
            saying(json!({ "type": "document", "source": pdf })),
            "messages[0].content[0].source.data",
        ),
        (
            MESSAGES,
            searching("web_search_20250305", json!({ "type": "tool", "name": "web_search" })),
            "tool_choice.name",
        ),
        ("/v1/embeddings", json!({ "input": ["a", ""] }), "input"),
        ("/v1/embeddings", json!({ "input": "a", "dimensions": 97 }), "dimensions"),
    ] {
        request["stream"] = true.into();
        let error = server.post(path, &request).error(400);
        assert!(error["message"].as_str().unwrap().starts_with(&format!("`{param}` ")), "{param}: {error}");
        assert!(path == MESSAGES || error["param"] == param, "{error}");
    }
    server.post(CHAT, &chat(json!({ "logit_bias": { "323": 1 } }))).error(400);
    server.post(COMPLETIONS, &json!({ "prompt": [[1], [323]], "stream": true })).error(400);

    let idle =
        json!({ "mirostat": 0, "typical_p": 1.0, "functions": [], "audio": null, "user": "a", "novel": 1 });
    server.post(CHAT, &chat(idle)).ok();
}

#[test]
fn the_context_clamps_a_reply_and_refuses_a_prompt() {
    let mut model = model("llama");
    model.load.context = NonZeroUsize::new(70);
    let server = Running::new(&Config { models: vec![model], ..config() });
    let long = chat(json!({ "max_tokens": 1_000_000_000_000_u64, "ignore_eos": true }));
    let answer = server.post(CHAT, &long).ok();
    assert_eq!(
        (&answer["choices"][0]["finish_reason"], &answer["usage"]["total_tokens"]),
        (&json!("length"), &json!(70))
    );
    assert_eq!(server.post(MESSAGES, &long).ok()["stop_reason"], "model_context_window_exceeded");

    let error = server.post(COMPLETIONS, &json!({ "prompt": vec![5; 99] })).error(400);
    let message = error["message"].as_str().unwrap();
    assert_eq!(error["code"], "context_length_exceeded");
    assert!(message.starts_with("prompt is too long: 99 tokens > 69 maximum; "), "{message}");
}

/// The template refuses every conversation with the conversation itself as its message.
#[test]
fn every_api_gives_the_template_the_same_conversation() {
    let (folder, mut model) = (TempDir::new().unwrap(), model("llama"));
    let template = folder.path().join("template.jinja");
    let source = "{% if show %}{{ raise_exception('@' + messages | tojson + '@' + enable_thinking | tojson + '@') }}{% endif %}\
        {% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}\
        {% for message in messages %}{{ message.role }}: {{ message.content }}{% for call in message.tool_calls or [] %}\
        <tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}";
    fs::write(&template, source).unwrap();
    model.text.chat_template = Some(template);
    let server = Running::new(&Config { models: vec![model], ..config() });

    let text = |kind: &str, text: &str| json!({ "type": kind, "text": text });
    let chat = json!({ "reasoning_effort": "none", "messages": [
        { "role": "developer", "content": "Be brief." },
        { "role": "user", "content": [text("text", "Tin"), text("text", "or lead?")] },
        { "role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [
            { "id": "c", "type": "function", "function": { "name": "f", "arguments": "{\"a\": 1}" } },
        ] },
        { "role": "tool", "tool_call_id": "c", "content": "tin" },
    ] });
    let responses = json!({ "reasoning": { "effort": "none" }, "instructions": "Be brief.", "input": [
        { "role": "user", "content": [text("input_text", "Tin"), text("input_text", "or lead?")] },
        { "type": "reasoning", "summary": [], "content": [text("reasoning_text", "Hm.")] },
        { "type": "message", "role": "assistant", "content": [text("output_text", "Wait.")] },
        { "type": "function_call", "call_id": "c", "name": "f", "arguments": "{\"a\": 1}" },
        { "type": "function_call_output", "call_id": "c", "output": "tin" },
    ] });
    let system = [text("text", "x-anthropic-billing-header: cch=1;"), text("text", "Be brief.")];
    let messages = json!({ "thinking": { "type": "disabled" }, "system": system, "max_tokens": 1, "messages": [
        { "role": "user", "content": [text("text", "Tin"), text("text", "or lead?")] },
        { "role": "assistant", "content": [
            { "type": "thinking", "thinking": "Hm.", "signature": "" },
            text("text", "Wait."),
            { "type": "tool_use", "id": "c", "name": "f", "input": { "a": 1 } },
        ] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "c", "content": [text("text", "tin")] }] },
    ] });
    let expected = json!([
        { "role": "system", "content": "Be brief." },
        { "role": "user", "content": "Tin\nor lead?" },
        { "role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "thinking": "Hm.", "tool_calls": [
            { "id": "c", "type": "function", "function": { "name": "f", "arguments": { "a": 1 } } },
        ] },
        { "role": "tool", "tool_call_id": "c", "content": "tin" },
    ]);
    for (path, mut request) in [(CHAT, chat), (RESPONSES, responses), (MESSAGES, messages)] {
        request["chat_template_kwargs"] = json!({ "show": true });
        let error = server.post(path, &request).error(400);
        let shown: Vec<&str> = error["message"].as_str().unwrap().split('@').collect();
        assert_eq!(
            (serde_json::from_str::<Value>(shown[1]).unwrap(), shown[2]),
            (expected.clone(), "false"),
            "{path}"
        );
    }
}
