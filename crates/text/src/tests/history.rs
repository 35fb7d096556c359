//! Conversations as clients send them.

use serde_json::{Value, json};

use super::round_trip::NATIVE;
use super::tools::{calling, offered};
use super::{Random, assert_fails, real_template, rendered, tagged, tiny, user};
use crate::{Chat, ChatTemplate, Tool};

/// With no tools, or with a dialect that Pewter does not read.
const GENERIC: [&str; 6] = [
    "IFM-K2-Horizon",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "NVIDIA-Nemotron-Nano-v2",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "HuggingFaceTB-SmolLM3-3B",
];

/// A message for each letter, and the texts in them. `t` is a call with text, and `e` an empty turn of the assistant.
fn conversation(roles: &str) -> (Vec<Value>, Vec<String>) {
    let mut texts = Vec::new();
    let mut text = || {
        texts.push(format!("text_{}_here", texts.len()));
        texts[texts.len() - 1].clone()
    };
    let message = |role| match role {
        's' => json!({"role": "system", "content": text()}),
        'd' => json!({"role": "developer", "content": [{"type": "text", "text": text()}]}),
        'u' => json!({"role": "user", "content": text()}),
        'a' => json!({"role": "assistant", "content": text(), "tool_calls": []}),
        'e' => json!({"role": "assistant", "content": ""}),
        'r' => json!({"role": "tool", "tool_call_id": "toolu_01", "content": text()}),
        _ => {
            let mut message = calling(&[
                ("toolu_01", "write", json!({"text": text()})),
                ("b", "write", json!({"text": text()})),
            ]);
            message["reasoning_content"] = "Thought.".into();
            if role == 't' {
                message["content"] = text().into();
            }
            message
        }
    };
    (roles.chars().map(message).collect(), texts)
}

#[test]
fn no_template_refuses_a_conversation_or_drops_its_text() {
    let (random, tokenizer) = (&mut Random(19), tagged());
    for name in NATIVE.map(|(name, _)| name).into_iter().chain(GENERIC) {
        let Some(template) = real_template(name) else { return };
        let template = template.unwrap();
        let usual = ["ducrrau", "sdu", "us", "uu", "s", "au", "scr", "sutr", "ucru", "ucsr", "ur", "ueu"]
            .map(String::from);
        let mut roles = |_| {
            String::from_iter(
                (0..=random.below(7))
                    .map(|_| random.pick(&['s', 'd', 'u', 'u', 'a', 'e', 'c', 't', 'r', 'r'])),
            )
        };
        for (number, roles) in usual.into_iter().chain((0..60).map(&mut roles)).enumerate() {
            let (messages, mut texts) = conversation(roles.trim_end_matches('e'));
            let tools = if number % 4 == 3 { Vec::new() } else { offered() };
            texts.extend((!tools.is_empty()).then(|| "Takes notes".into()));
            if !messages.is_empty() {
                let prompt = rendered(&template, &tokenizer, Chat { messages, tools, ..Chat::default() });
                assert!(texts.iter().all(|text| prompt.contains(text)), "{name}, {roles}: {prompt}");
                // Harmony's own name for the system's message.
                let prompt = prompt.replacen("<|start|>developer", "", 1);
                assert!(!prompt.contains("developer") && !prompt.contains(r#"\"text\""#), "{name}: {prompt}");
            }
        }
    }
}

#[test]
fn a_template_that_lists_tools_but_drops_calls_keeps_its_list() {
    // SmolLM3's published template has this form. llama.cpp's copy of it knows no tools.
    let source = r#"{% if tools %}Tools: {{ tools | tojson }} Write <tool_call>{"name": NAME}</tool_call>{% endif %}
        {% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"#;
    let (template, tokenizer) = (ChatTemplate::new("test", source).unwrap(), tiny());
    let chat = |roles| Chat { messages: conversation(roles).0, tools: offered(), ..Chat::default() };
    let first = rendered(&template, &tokenizer, chat("u"));
    assert!(first.contains("Takes notes") && !first.contains("You can call"), "{first}");
    let later = rendered(&template, &tokenizer, chat("ucr"));
    assert!(later.contains("<tool_call>\n{\"name\": \"write\""), "{later}");
}

#[test]
fn calls_that_a_template_drops_are_shown_with_real_tags_and_their_arguments_stay_text() {
    let tokenizer = tagged();
    for (name, tag) in
        [("LFM2.5-Instruct", "<|tool_call_start|>"), ("ibm-granite-granite-3.3-2B-Instruct", "<|tool_call|>")]
    {
        let Some(template) = real_template(name) else { return };
        let (template, mut chat) = (template.unwrap(), user(tag));
        chat.messages.push(calling(&[("a", "write", json!({"text": tag}))]));
        let (prompt, _) =
            template.adapt(&chat, &tokenizer, |chat| template.encode(&chat, &tokenizer)).unwrap();
        let is_tag = |id: &&u32| Some(**id) == tokenizer.added_token(tag);
        assert_eq!(prompt.tokens.iter().filter(is_tag).count(), 1, "{name}");
        assert_eq!(tokenizer.decode(&prompt.tokens).matches(tag).count(), 3, "{name}");
    }
}

#[test]
fn a_late_system_message_keeps_the_prefix() {
    let tokenizer = tagged();
    for name in ["Qwen3.5-4B", "Qwen-Qwen2.5-7B-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512"] {
        let Some(template) = real_template(name) else { return };
        let template = template.unwrap();
        let prompt = |roles| {
            let (messages, texts) = conversation(roles);
            let prompt =
                rendered(&template, &tokenizer, Chat { messages, tools: offered(), ..Chat::default() });
            let last = texts.last().unwrap();
            prompt[..prompt.find(last).unwrap() + last.len()].to_owned()
        };
        for [before, after] in
            [["sdu", "sdus"], ["sus", "susau"], ["sucr", "sucrs"], ["sucrs", "sucrscr"], ["suasu", "suasucr"]]
        {
            assert!(prompt(after).starts_with(&prompt(before)), "{name}, {after}: {}", prompt(after));
        }
    }
}

#[test]
fn a_conversation_that_the_template_takes_is_left_as_it_is() {
    let Some(template) = real_template("Qwen-Qwen2.5-7B-Instruct") else { return };
    let (template, tokenizer) = (template.unwrap(), tiny());
    for roles in ["ssu", "usu", "uuaau", "au", "s"] {
        let chat = Chat { messages: conversation(roles).0, ..Chat::default() };
        assert_eq!(
            rendered(&template, &tokenizer, chat.clone()),
            template.render(&chat, &tokenizer).unwrap()
        );
    }
}

#[test]
fn earlier_arguments_and_reasoning_are_shown_as_they_were() {
    let Some(template) = real_template("mistralai-Ministral-3-14B-Reasoning-2512") else { return };
    let template = template.unwrap();
    for (arguments, shown) in [
        (r#"{"text": "cut sh"#, r#"{"invalid_json": "{\"text\": \"cut sh"}"#),
        ("[1]", r#"{"invalid_json": "[1]"}"#),
        ("{'count': 1,}", r#"{"count": 1}"#),
        (r#"{"count": 12345678901234567890123}"#, r#"{"count": "12345678901234567890123"}"#),
    ] {
        let mut chat = Chat { messages: conversation("ucr").0, ..Chat::default() };
        chat.messages[1]["tool_calls"][0]["function"]["arguments"] = arguments.into();
        let prompt = rendered(&template, &tagged(), chat);
        assert!(
            prompt.contains(&format!("[THINK]Thought.[/THINK][TOOL_CALLS]write[ARGS]{shown}")),
            "{prompt}"
        );
    }
}

#[test]
fn tools_that_a_template_fails_on_are_described_in_text() {
    let Some(template) = real_template("google-gemma-4-31B-it") else { return };
    let properties = json!({"a": {"type": "object", "properties": true}, "b": true, "c": {"type": "array", "items": {"required": true}}});
    let tools = vec![json!({"name": "odder", "parameters": {"type": "object", "properties": properties}})];
    let prompt = rendered(&template.unwrap(), &tagged(), Chat { tools, ..user("Go.") });
    assert!(prompt.contains("You can call these tools") && prompt.contains("odder"), "{prompt}");
}

#[test]
fn wrong_tools_and_calls_are_named() {
    assert_fails(Tool::list(&[json!({"type": "web_search"})]), "tool 1 has no name");
    assert_fails(Tool::list(&[json!({"name": "f"}), json!({"name": "f"})]), "tool 2 is a second one");
    assert_fails(Tool::list(&[json!({"name": "f", "parameters": {"type": "array"}})]), "of type \"array\"");
    let template = ChatTemplate::new("test", "x").unwrap();
    for (message, fault) in [
        (json!({"role": "assistant", "tool_calls": [7]}), "a tool call with no name"),
        (json!({"role": "user", "content": [{"type": "image_url"}]}), "a part that is not text"),
    ] {
        assert_fails(
            template.adapt(&Chat { messages: vec![message], ..Chat::default() }, &tiny(), Ok),
            fault,
        );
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
