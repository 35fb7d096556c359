//! Calls as real templates write them, and histories as clients send them.

use serde_json::{Value, json};

use super::{assert_fails, real_template, tiny, user};
use crate::CallForm::{Llama3, Tagged, Xml};
use crate::{CallForm, CallParser, Chat, ChatTemplate, Parsed, Tool, ToolCall};

const NATIVE: [(&str, CallForm); 10] = [
    ("Qwen-Qwen2.5-7B-Instruct", Tagged),
    ("Qwen-Qwen3-0.6B", Tagged),
    ("Qwen-QwQ-32B", Tagged),
    ("Qwen3-Coder", Xml),
    ("Qwen3.5-4B", Xml),
    ("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", Tagged),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", Tagged),
    ("meta-llama-Llama-3.1-8B-Instruct", Llama3),
    ("meta-llama-Llama-3.2-3B-Instruct", Llama3),
    ("meta-llama-Llama-3.3-70B-Instruct", Llama3),
];
/// With no tools, or with a form of their own that has no parser.
const GENERIC: [&str; 4] = [
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "GLM-4.6",
];

pub fn offered() -> Vec<Value> {
    let properties = json!({
        "text": {"type": "string"},
        "code": {"type": "string"},
        "count": {"type": "number"},
        "force": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
    });
    let parameters = json!({"type": "object", "properties": properties});
    vec![
        json!({"type": "function", "function": {"name": "write", "description": "Takes notes", "parameters": parameters}}),
        json!({"type": "function", "function": {"name": "now"}}),
    ]
}

pub fn arguments() -> Value {
    let text = "和 \"}\n</tool_call> {\"name\": \\";
    json!({"text": text, "code": "12", "count": -1.5e-7, "force": true, "tags": ["a", "}"]})
}

/// As an OpenAI client sends it.
pub fn calling(calls: &[(&str, &str, Value)]) -> Value {
    let call = |(id, name, arguments): &(&str, &str, Value)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}});
    json!({"role": "assistant", "content": null, "tool_calls": Vec::from_iter(calls.iter().map(call))})
}

fn rendered(template: &ChatTemplate, chat: Chat) -> String {
    let tokenizer = tiny();
    template.render(&chat.adapted(template.tool_support(&tokenizer)).unwrap(), &tokenizer).unwrap()
}

/// What `parser` makes of `text`, which must be the same wherever it is split.
#[track_caller]
pub fn parse_with(parser: &CallParser, text: &str) -> Vec<Parsed> {
    let run = |pieces: &[&str]| {
        let (mut parser, mut merged) = (parser.clone(), Vec::new());
        let mut parts = Vec::from_iter(pieces.iter().flat_map(|piece| parser.push(piece)));
        parts.extend(parser.finish());
        for part in parts {
            assert_ne!(part, Parsed::Text(String::new()));
            match (merged.last_mut(), part) {
                (Some(Parsed::Text(text)), Parsed::Text(more)) => text.push_str(&more),
                (_, part) => merged.push(part),
            }
        }
        merged
    };
    let whole = run(&[text]);
    for (at, _) in text.char_indices() {
        assert_eq!(run(&[&text[..at], &text[at..]]), whole, "{text:?} split at {at}");
    }
    assert_eq!(run(&Vec::from_iter(text.split_inclusive(|_| true))), whole, "{text:?} by characters");
    whole
}

pub fn parser(form: CallForm) -> CallParser {
    CallParser::new(form, Tool::list(&offered()).unwrap())
}

pub fn text(text: &str) -> Parsed {
    Parsed::Text(text.into())
}

pub fn call(name: &str, arguments: &str) -> Parsed {
    Parsed::Call(ToolCall { name: name.into(), arguments: arguments.into() })
}

#[test]
fn the_form_is_learnt_from_the_template() {
    let cases = NATIVE.map(|(name, form)| (name, Some(form))).into_iter();
    for (name, form) in cases.chain(GENERIC.map(|name| (name, None))) {
        let Some(template) = real_template(name) else { return };
        assert_eq!(template.unwrap().tool_support(&tiny()).offered, form, "{name}");
    }
}

#[test]
fn what_a_template_writes_is_read_back_at_every_split() {
    for (name, form) in NATIVE {
        let Some(template) = real_template(name) else { return };
        let calls = [("a", "write", arguments()), ("b", "now", json!({}))];
        let calls = &calls[..if form == Llama3 { 1 } else { 2 }];
        let mut chat = Chat { tools: offered(), add_generation_prompt: false, ..user("Go.") };
        chat.messages.push(calling(calls));
        let prompt = rendered(&template.unwrap(), chat);
        let (start, end) = match form {
            Llama3 => ("assistant<|end_header_id|>", "<|eot_id|>"),
            _ => ("<|im_start|>assistant", "<|im_end|>"),
        };
        let turn = prompt.rsplit(start).next().unwrap().split(end).next().unwrap();
        let turn = turn.rsplit("</think>").next().unwrap();
        let read = parse_with(&parser(form), turn).into_iter().map(|part| match part {
            Parsed::Call(call) => (call.name, serde_json::from_str::<Value>(&call.arguments).unwrap()),
            Parsed::Text(text) => panic!("{name}: {text:?} is left of {turn:?}"),
        });
        let written = calls.iter().map(|(_, name, arguments)| (name.to_string(), arguments.clone()));
        assert_eq!(Vec::from_iter(read), Vec::from_iter(written), "{name}");

        let whole = turn.find(if form == Llama3 { "{" } else { "<tool_call>" }).unwrap()..;
        let first = turn[whole].split("\n<tool_call>").next().unwrap().trim_end();
        for cut in first.char_indices().skip(1).map(|(at, _)| &first[..at]) {
            let mut parser = parser(form);
            let parts = [parser.push(cut), parser.finish()].concat();
            assert_eq!(parts, [text(cut)], "{name}");
        }
    }
}

#[test]
fn text_around_calls_stays_text() {
    let big = r#"{"count": 123456789012345678901234567890}"#;
    let tagged = format!(r#"<tool_call>{{"arguments": {big}, "name": "write"}}</tool_call>"#);
    let bare = r#"{"type": "function", "name": "now", "parameters": {}}"#;
    let quoted = r#"<tool_call>{"name": "write", "arguments": "{\"count\": 1}"}</tool_call>"#;
    for (form, reply, expected) in [
        (Tagged, format!("If 1 < 2:\n{tagged}\n"), vec![text("If 1 < 2:"), call("write", big)]),
        (Tagged, format!("{tagged}\nDone. "), vec![call("write", big), text("\nDone. ")]),
        (Tagged, format!("<tool_call>{{ {tagged}"), vec![text("<tool_call>{"), call("write", big)]),
        (Tagged, r#"<tool_call>{"name": "now"}</tool_call>"#.into(), vec![call("now", "{}")]),
        (Tagged, quoted.into(), vec![call("write", r#"{"count": 1}"#)]),
        (Llama3, format!("Wait {{x}}. {bare}"), vec![text("Wait {x}."), call("now", "{}")]),
        (Llama3, format!("{bare}; {bare}\n"), vec![call("now", "{}"), call("now", "{}")]),
    ] {
        assert_eq!(parse_with(&parser(form), &reply), expected);
    }
    let nested = format!(r#"{{"example": {bare}}}"#);
    assert_eq!(parse_with(&parser(Llama3).only_at_start(), &nested), [text(&nested)]);
    assert_eq!(parse_with(&parser(Llama3).only_at_start(), bare), [call("now", "{}")]);
}

#[test]
fn what_is_not_a_call_comes_back_whole() {
    for reply in [
        " \n",
        "a <tool_c",
        "Use <tool_call> tags. ",
        "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"count\": }}\n</tool_call>\n",
        r#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#,
        r#"<tool_call>{"name": "write", "arguments": [1]}</tool_call>"#,
        r#"<tool_call>{"name": "write", "count": 1}</tool_call>"#,
        r#"<tool_call>{"name": "now", "arguments": {}} x</tool_call>"#,
        "<tool_call><function=write><parameter=text>a</function></tool_call>",
        r#"{"name": "Ada", "age": 36}"#,
        r#"{"name": "now"}"#,
        "fn main() { }",
    ] {
        for form in [Tagged, Llama3] {
            let is_bare_call = form == Llama3 && reply.contains(r#""now", "arguments""#);
            if !is_bare_call {
                assert_eq!(parse_with(&parser(form), reply), [text(reply)]);
            }
        }
    }
}

#[test]
fn text_is_not_held_longer_than_it_may_be_a_call() {
    assert_eq!(parser(Tagged).push("Hello <tool"), [text("Hello")]);
    assert_eq!(parser(Tagged).push("<tool_call> is"), [text("<tool_call> is")]);
    assert_eq!(parser(Llama3).push(r#"{"name": "Ada", "a"#), [text(r#"{"name": "Ada", "a"#)]);
}

#[test]
fn unquoted_values_take_their_type_from_the_schema() {
    let properties = json!({
        "a": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "b": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "c": {"$ref": "#/$defs/size"},
        "d": {"$ref": "#/properties/d"},
    });
    let parameters = json!({"properties": properties, "$defs": {"size": {"enum": ["1", "2"]}}});
    let parser =
        CallParser::new(Tagged, Tool::list(&[json!({"name": "f", "parameters": parameters})]).unwrap());
    let values = [("a", "7"), ("b", "None"), ("c", "1"), ("d", "1"), ("e", "[1]"), ("f", "\n x\n")];
    let body: String =
        values.map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).concat();
    assert_eq!(
        parse_with(&parser, &format!("<tool_call>\n<function=f>\n{body}</function>\n</tool_call>")),
        [call("f", r#"{"a":"7","b":null,"c":"1","d":"1","e":[1],"f":"\n x\n"}"#)]
    );
}

#[test]
fn no_template_drops_tools_calls_or_results() {
    for name in NATIVE.map(|(name, _)| name).into_iter().chain(GENERIC) {
        let Some(template) = real_template(name) else { return };
        let template = template.unwrap();
        let mut messages = vec![
            json!({"role": "developer", "content": [{"type": "text", "text": "Be terse."}]}),
            json!({"role": "user", "content": "Go."}),
            calling(&[
                ("a", "write", json!({"text": "first-note"})),
                ("b", "write", json!({"text": "last-note"})),
            ]),
            json!({"role": "tool", "tool_call_id": "a", "content": "first-result"}),
            json!({"role": "tool", "tool_call_id": "b", "content": "last-result"}),
            json!({"role": "assistant", "content": "Noted.", "tool_calls": []}),
            json!({"role": "user", "content": "Thanks."}),
        ];
        let mut parts =
            vec!["Be terse.", "Takes notes", "first-note", "last-note", "first-result", "last-result"];
        if name.contains("gemma") {
            // It refuses a system message.
            messages.remove(0);
            parts.remove(0);
        }
        let prompt = rendered(&template, Chat { messages, tools: offered(), ..Chat::default() });
        assert!(parts.iter().all(|part| prompt.contains(part)), "{name}: {prompt}");
        assert!(!prompt.contains("developer") && !prompt.contains(r#"\"text\""#), "{name}: {prompt}");
    }
}

#[test]
fn wrong_tools_and_calls_are_named() {
    assert_fails(Tool::list(&[json!({"type": "web_search"})]), "tool 1 has no name");
    assert_fails(Tool::list(&[json!({"name": "f"}), json!({"name": "f"})]), "tool 2 is a second one");
    assert_fails(Tool::list(&[json!({"name": "f", "parameters": {"type": "array"}})]), "of type \"array\"");
    let support = ChatTemplate::new("test", "x").unwrap().tool_support(&tiny());
    for (message, fault) in [
        (calling(&[("a", "write", json!([1]))]), "message 1 calls \"write\" with arguments that are not"),
        (json!({"role": "assistant", "tool_calls": [7]}), "a tool call with no name"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "a part that is not text"),
    ] {
        assert_fails(Chat { messages: vec![message], ..Chat::default() }.adapted(support), fault);
    }
}

#[test]
fn a_last_message_of_the_assistant_is_left_open() {
    let tokenizer = tiny();
    for (name, end) in [
        ("Qwen-Qwen2.5-7B-Instruct", "<|im_start|>assistant\nIt is "),
        ("Qwen-Qwen3-0.6B", "<|im_start|>assistant\n<think>\n\n</think>\n\nIt is "),
        ("meta-llama-Llama-3.2-3B-Instruct", "assistant<|end_header_id|>\n\nIt is "),
    ] {
        let Some(template) = real_template(name) else { return };
        let template = template.unwrap();
        let encode = |said: &str| {
            let mut chat = user("What?");
            chat.push("assistant", said);
            template.encode_continuing(chat, &tokenizer).unwrap()
        };
        let prompt = encode("It is ");
        let text = tokenizer.decode(&prompt.tokens);
        assert!(text.ends_with(end), "{name}: {text:?}");
        assert_eq!((prompt.written.as_str(), prompt.opens_reasoning), ("It is ", false));
        assert_eq!(encode(""), template.encode(&user("What?"), &tokenizer).unwrap());
        assert!(encode("<think>Hm").opens_reasoning);
        assert!(!encode("a</s>").tokens.contains(&tokenizer.eos().unwrap()));
    }
}
