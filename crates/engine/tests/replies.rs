//! Replies to requests with formats, tools, log-probabilities and ids.

use std::num::NonZeroUsize;
use std::path::Path;

use pewter_engine::{
    Attachment, Capabilities, Chat, Effort, Error, Finish, Format, LoadOptions, MediaKind, Piece, Prompt,
    Reply, Request, Speculation, TextModel, TextOptions, ToolCall, ToolChoice,
};
use pewter_testing::{data, fixture};
use serde_json::{Value, json};

fn load(path: &Path, text: &TextOptions) -> TextModel {
    load_with(path, text, Speculation::Off)
}

fn load_with(path: &Path, text: &TextOptions, speculation: Speculation) -> TextModel {
    let (device, threads) = ("cpu".parse().unwrap(), NonZeroUsize::new(1));
    let runtime = pewter_runtime::Options { device, threads, ..Default::default() };
    TextModel::load(path, &LoadOptions { runtime, speculation, ..Default::default() }, text).unwrap()
}

/// Random weights: whatever order its replies have comes from the grammar.
fn tiny() -> TextModel {
    load(&fixture("llama"), &TextOptions::default())
}

fn tiny_with_template(name: &str) -> Option<TextModel> {
    let chat_template = Some(data(&format!("vocab/templates/{name}.jinja"))?);
    Some(load(&fixture("llama"), &TextOptions { chat_template, ..TextOptions::default() }))
}

fn chat(messages: Value, tools: Value) -> Request {
    let chat = Chat::from_json(json!({ "messages": messages, "tools": tools })).unwrap();
    let mut request = Request { max_tokens: Some(400), ..Request::new(Prompt::Chat(chat)) };
    request.sampling.temperature = Some(0.0);
    request
}

fn ask(question: &str, tools: Value) -> Request {
    chat(json!([{ "role": "user", "content": question }]), tools)
}

fn seeded(mut request: Request, seed: u64) -> Request {
    (request.sampling.temperature, request.sampling.seed) = (Some(1.5), Some(seed));
    request
}

fn read(model: &TextModel, request: &Request) -> (String, Vec<ToolCall>, Reply) {
    let (mut text, mut calls, mut reply) = (String::new(), Vec::new(), model.generate(request).unwrap());
    for piece in &mut reply {
        match piece.unwrap() {
            Piece::CallName(_) | Piece::CallArguments(_) => panic!("calls are not streamed unless asked"),
            Piece::Text(piece) => text += &piece,
            Piece::ToolCall(call) => calls.push(call),
            Piece::Reasoning(_) => {}
        }
    }
    (text, calls, reply)
}

#[track_caller]
fn assert_invalid(model: &TextModel, request: &Request, part: &str) {
    match model.generate(request).err() {
        Some(Error::Invalid(message)) => assert!(message.contains(part), "{message}"),
        other => panic!("{other:?} should be invalid with {part:?}"),
    }
}

fn order() -> Value {
    let properties = json!({
        "note": {"type": "string", "maxLength": 6},
        "size": {"enum": ["small", "large"]},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": -3, "maximum": 40}, "maxItems": 3},
    });
    json!({"type": "object", "properties": properties, "required": ["note", "size", "counts"]})
}

/// [`order`], checked without llguidance.
#[track_caller]
fn assert_order(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text:?}"));
    let counts = value["counts"].as_array().unwrap();
    assert!(value["note"].as_str().unwrap().chars().count() <= 6, "{text}");
    assert!(value["size"] == "small" || value["size"] == "large", "{text}");
    assert!(counts.len() <= 3, "{text}");
    assert!(counts.iter().all(|count| (-3..=40).any(|whole| count.as_f64() == Some(whole.into()))), "{text}");
}

fn tools() -> Value {
    json!([
        {"type": "function", "function": {"name": "order", "description": "Orders", "parameters": order()}},
        {"type": "function", "function": {"name": "wait"}},
    ])
}

#[test]
fn even_random_weights_follow_a_schema() {
    let model = tiny();
    for seed in 0..12 {
        let request = Request { format: Format::Schema(order()), ..seeded(ask("Go", json!([])), seed) };
        let (text, _, reply) = read(&model, &request);
        assert_eq!(reply.finish(), Some(Finish::EndToken), "{text}");
        assert_order(&text);
        assert_eq!(text.trim_start(), text);
    }
    let unsupported = Format::Schema(json!({"not": {"const": 1}}));
    assert_invalid(&model, &Request { format: unsupported, ..ask("Go", json!([])) }, "\"not\"");
}

#[test]
fn even_random_weights_make_the_calls_that_are_asked_for() {
    let native = ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "meta-llama-Llama-3.2-3B-Instruct"];
    for model in native.into_iter().filter_map(tiny_with_template).chain([tiny()]) {
        for (seed, tool_choice) in (0..).zip([ToolChoice::Required, ToolChoice::Named("order".into())]) {
            let is_named = tool_choice != ToolChoice::Required;
            let request =
                Request { tool_choice, parallel_tool_calls: is_named, ..seeded(ask("Go", tools()), seed) };
            let (text, calls, reply) = read(&model, &request);
            assert_eq!((text.as_str(), calls.len(), reply.finish()), ("", 1, Some(Finish::ToolCalls)));
            match calls[0].name.as_str() {
                "wait" if !is_named => {
                    assert_eq!(serde_json::from_str::<Value>(&calls[0].arguments).unwrap(), json!({}));
                }
                name => {
                    assert_eq!(name, "order");
                    assert_order(&calls[0].arguments);
                }
            }

            let (text, calls, reply) = read(&model, &Request { max_tokens: Some(20), ..request });
            assert_eq!((calls.len(), reply.finish()), (0, Some(Finish::Limit)));
            assert!(text.contains("{\"name\"") || text.contains("<tool_call>\n<func"), "{text}");
        }
    }
}

#[test]
fn a_tool_choice_that_cannot_be_met_is_refused() {
    let model = tiny();
    let choose = |tool_choice, tools| Request { tool_choice, ..ask("Go", tools) };
    assert_invalid(&model, &choose(ToolChoice::Required, json!([])), "there are no tools");
    assert_invalid(&model, &choose(ToolChoice::Named("cook".into()), tools()), "names \"cook\"");
    let count = |request| model.count_tokens(&request).unwrap();
    assert_eq!(count(choose(ToolChoice::None, tools())), count(ask("Go", json!([]))));
    assert!(count(ask("Go", tools())) > count(ask("Go", json!([]))) + 200);
}

#[test]
fn logprobs_are_those_of_the_raw_logits() {
    let (model, prompt) = (tiny(), vec![1, 40, 41, 42, 300]);
    let mut request = seeded(Request::new(Prompt::Tokens(prompt.clone())), 1);
    (request.max_tokens, request.logprobs, request.format) = (Some(6), Some(5), Format::Schema(order()));
    request.sampling.logit_bias = vec![(50, 9.0)];
    request.sampling.repeat_penalty = Some(1.5);
    let (_, _, mut reply) = read(&model, &request);
    let recorded = reply.take_logprobs();
    assert_eq!((reply.prompt_tokens(), recorded.len(), reply.take_logprobs().len()), (5, 6, 0));
    assert_eq!(recorded[0].chosen.bytes, b"{");

    let logits = model.engine().logits(&[&prompt, reply.tokens()].concat(), None).unwrap();
    let rows = logits.chunks(model.engine().vocabulary()).skip(prompt.len() - 1);
    for ((row, entry), &token) in rows.zip(&recorded).zip(reply.tokens()) {
        let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
        let mut expected = Vec::from_iter(row.iter().map(|&logit| (f64::from(logit).exp() / total).ln()));
        assert_eq!((entry.chosen.token, entry.top.len()), (token, 5));
        for candidate in entry.top.iter().chain([&entry.chosen]) {
            assert!((f64::from(candidate.logprob) - expected[candidate.token as usize]).abs() < 0.01);
        }
        expected.sort_by(|a, b| b.total_cmp(a));
        assert!(
            entry.top.iter().zip(expected).all(|(top, best)| (f64::from(top.logprob) - best).abs() < 0.01)
        );
    }

    assert_invalid(&model, &Request { logprobs: Some(21), ..request.clone() }, "at most 20");
    assert_invalid(&model, &Request::new(Prompt::Tokens(vec![323])), "token id 323");
    request.sampling.logit_bias = vec![(323, 1.0)];
    assert_invalid(&model, &request, "the logit bias names token 323");
}

#[test]
fn a_last_message_of_the_assistant_is_continued_unless_that_is_off() {
    let model = tiny();
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]);
    let request = Request { max_tokens: Some(8), ..chat(messages, json!([])) };
    let open = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nIt is";
    for (continue_assistant, raw) in
        [(true, open.into()), (false, format!("{open}<|im_end|>\n<|im_start|>assistant\n"))]
    {
        let request = Request { continue_assistant, ..request.clone() };
        let (text, _, reply) = read(&model, &request);
        let (raw_text, _, raw) = read(&model, &Request { prompt: Prompt::Raw(raw), ..request.clone() });
        assert_eq!((text, reply.tokens()), (raw_text, raw.tokens()));
        assert_eq!([reply.prompt_tokens(), model.count_tokens(&request).unwrap()], [raw.prompt_tokens(); 2]);
    }
}

#[test]
fn a_stop_string_ends_text_but_not_a_call() {
    let model = tiny();
    let stop = vec!["never".into(), "note".into()];
    let request = Request { stop, format: Format::Schema(order()), ..ask("Go", json!([])) };
    let (_, _, reply) = read(&model, &request);
    assert_eq!((reply.finish(), reply.stop_string()), (Some(Finish::StopString), Some("note")));
    let tool_choice = ToolChoice::Named("order".into());
    let (_, calls, reply) =
        read(&model, &Request { tool_choice, prompt: ask("Go", tools()).prompt, ..request });
    assert_eq!((calls.len(), reply.finish(), reply.stop_string()), (1, Some(Finish::ToolCalls), None));
}

#[test]
fn a_call_is_streamed_as_its_name_and_then_its_arguments() {
    let Some(model) = tiny_with_template("Qwen3-Coder") else { return };
    let request =
        Request { tool_choice: ToolChoice::Named("order".into()), stream_calls: true, ..ask("Go", tools()) };
    let pieces = Vec::from_iter(model.generate(&request).unwrap().map(Result::unwrap));
    let [Piece::CallName(name), streamed @ .., Piece::ToolCall(call)] = &pieces[..] else {
        panic!("{pieces:?}")
    };
    let more = |piece: &Piece| {
        if let Piece::CallArguments(json) = piece { json.clone() } else { panic!("{piece:?}") }
    };
    assert_eq!((name, &String::from_iter(streamed.iter().map(more))), (&call.name, &call.arguments));
    assert_order(&call.arguments);
}

#[test]
fn a_budget_closes_the_reasoning_and_the_answer_follows() {
    let Some(template) = data("vocab/templates/Qwen3.5-4B.jinja") else { return };
    let text = TextOptions { chat_template: Some(template), ..TextOptions::default() };
    let [model, speculating] =
        [Speculation::Off, Speculation::Lookup].map(|way| load_with(&fixture("llama"), &text, way));
    let closing = model.text().encode_plain("\n</think>").unwrap();
    let mut free = Request { max_tokens: Some(1100), ..ask("Go", json!([])) };
    // Bytes that are part of a character would put the tag off.
    let is_letter = |token: &u32| {
        ('a'..='z').any(|letter| model.text().encode_plain(&letter.to_string()).unwrap().ends_with(&[*token]))
    };
    free.sampling.logit_bias = (0..323).filter(is_letter).map(|token| (token, 50.0)).collect();
    let (answer, _, unlimited) = read(&model, &free);
    assert_eq!(answer, "");
    let short =
        |think_budget| Request { think_budget: Some(think_budget), max_tokens: Some(80), ..free.clone() };
    let low = Request { effort: Some(Effort::Low), ..free.clone() };
    for (request, budget) in [(short(1), 1), (short(37), 37), (low, 1024)] {
        let (answer, _, reply) = read(&model, &request);
        assert!(
            reply.tokens().starts_with(&[&unlimited.tokens()[..budget], &closing].concat())
                && !answer.is_empty()
        );
        assert_eq!(read(&speculating, &request).2.tokens(), reply.tokens());
    }
    assert_order(
        &read(&model, &Request { format: Format::Schema(order()), max_tokens: Some(400), ..short(5) }).0,
    );

    // This template opens the reasoning whatever it is told.
    let Some(stubborn) = tiny_with_template("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B") else { return };
    let pieces = stubborn.generate(&Request { think: Some(false), max_tokens: Some(30), ..free }).unwrap();
    let pieces = Vec::from_iter(pieces.map(Result::unwrap));
    assert!(!pieces.is_empty() && pieces.iter().all(|piece| matches!(piece, Piece::Text(_))), "{pieces:?}");
}

#[test]
fn a_models_repetition_penalty_covers_the_whole_prompt_as_in_transformers() {
    let folder = tempfile::tempdir().unwrap();
    for file in
        std::fs::read_dir(fixture("llama")).unwrap().map(Result::unwrap).filter(|file| file.path().is_file())
    {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    std::fs::write(folder.path().join("generation_config.json"), r#"{"repetition_penalty": 3.0}"#).unwrap();
    let model = load(folder.path(), &TextOptions::default());
    let prompt = Vec::from_iter((3..153).chain([40; 70]));
    let mut request = Request { max_tokens: Some(20), ..Request::new(Prompt::Tokens(prompt.clone())) };
    request.sampling.temperature = Some(0.0);
    let tokens = [&prompt, read(&model, &request).2.tokens()].concat();
    assert_eq!(tokens.len(), 240);
    let logits = model.engine().logits(&tokens, None).unwrap();
    for (end, row) in (1..tokens.len()).zip(logits.chunks(model.engine().vocabulary())).skip(prompt.len() - 1)
    {
        let score = |token: u32| match (row[token as usize], tokens[..end].contains(&token)) {
            (logit, true) => logit * if logit > 0.0 { 1.0 / 3.0 } else { 3.0 },
            (logit, false) => logit,
        };
        assert!((0..row.len() as u32).all(|token| score(token) <= score(tokens[end]) + 0.01), "at {end}");
    }
}

#[test]
fn an_ollama_models_system_message_examples_and_settings_are_applied() {
    let model =
        load(&fixture("ollama/manifests/registry.ollama.ai/library/tuned/latest"), &TextOptions::default());
    let said = |role, content| json!({"role": role, "content": content});
    let spelled = |system: &str| {
        let turns = [("system", system), ("user", "Is it late?"), ("assistant", "Never."), ("user", "Go")];
        let turns =
            String::from_iter(turns.map(|(role, text)| format!("<|im_start|>{role}\n{text}<|im_end|>\n")));
        model.prompt_tokens(&Request::new(Prompt::Raw(turns))).unwrap()
    };
    for (messages, system) in [
        (json!([said("user", "Go")]), "You are a ferry's\npurser."),
        (json!([said("system", "Be brief."), said("user", "Go")]), "Be brief."),
    ] {
        assert!(model.prompt_tokens(&chat(messages, json!([]))).unwrap().starts_with(&spelled(system)));
    }
    // Its seed makes a warm draw repeatable, and it allows five tokens.
    let mut request = Request::new(ask("Go", json!([])).prompt);
    request.sampling.temperature = Some(5.0);
    let [first, second] = [(); 2].map(|()| read(&model, &request).2);
    assert_eq!((first.tokens().len(), first.tokens()), (5, second.tokens()));
}

#[test]
fn a_picture_in_a_result_that_the_model_cannot_see_is_put_in_words() {
    let call = json!({"id": "a", "function": {"name": "wait", "arguments": "{}"}});
    let with_result = |part: Value| {
        let result = json!({"role": "tool", "tool_call_id": "a", "content": [part]});
        chat(
            json!([{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]),
            tools(),
        )
    };
    let picture = Attachment { kind: MediaKind::Picture, name: "a.svg".into(), bytes: b"<svg/>"[..].into() };
    let words =
        with_result(json!({"type": "text", "text": "[The image that was here could not be shown to you.]"}));
    let request = Request { attachments: vec![picture.clone()], ..with_result(picture.part()) };
    // The first takes no pictures, and the second none of this kind.
    for model in [tiny(), load(&fixture("qwen3_5"), &TextOptions::default())] {
        assert_eq!(model.count_tokens(&request).unwrap(), model.count_tokens(&words).unwrap());
    }
}

#[test]
fn capabilities_come_from_the_template() {
    assert_eq!(
        tiny().capabilities(),
        Capabilities { chat: true, native_tools: false, reasoning: false, pictures: false, sound: false }
    );
    let Some(qwen3) = tiny_with_template("Qwen-Qwen3-0.6B") else { return };
    assert_eq!(
        qwen3.capabilities(),
        Capabilities { chat: true, native_tools: true, reasoning: true, pictures: false, sound: false }
    );
}

#[test]
fn smollm2_writes_json_and_uses_a_tool() {
    let Some(path) = data("gguf/smollm2-q8_0.gguf") else { return };
    let model = load(&path, &TextOptions::default());
    let short = |request| Request { max_tokens: Some(100), ..request };
    let question = ask("Give the capital of France as JSON, with the key city.", json!([]));
    let (text, ..) = read(&model, &Request { format: Format::Json, ..short(question) });
    assert!(serde_json::from_str::<Value>(&text).is_ok_and(|value| value.is_object()), "{text}");

    let parameters =
        json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let function =
        json!({"name": "get_weather", "description": "The weather in a city", "parameters": parameters});
    let tools = json!([{"type": "function", "function": function}]);
    let question = short(ask("What is the weather in Paris?", tools));
    let (text, calls, reply) =
        read(&model, &Request { tool_choice: ToolChoice::Required, ..question.clone() });
    assert_eq!((text.as_str(), reply.finish()), ("", Some(Finish::ToolCalls)));
    assert_eq!(serde_json::from_str::<Value>(&calls[0].arguments).unwrap(), json!({"city": "Paris"}));
    let (_, _, reply) = read(&model, &Request { max_tokens: Some(4), ..question });
    assert!(reply.cached_tokens() >= 64);
}
