//! Parts that hold the place of a picture or a recording.

use super::tools::{calling, offered};
use super::*;

/// In the style of the templates that know only lists.
const LISTS: &str = "{% for message in messages %}{{ message.role }}:{% for part in message.content %}\
    {% if part.type == 'text' %}{{ part.text }}{% elif part.type %}[{{ part.type }}]{% endif %}{% endfor %};{% endfor %}";

fn content(parts: &[&str]) -> Value {
    let part = |&part: &&str| match part {
        "image" | "audio" => json!({"type": part}),
        text => json!({"type": "text", "text": text}),
    };
    parts.iter().map(part).collect()
}

#[test]
fn parts_keep_their_order_and_strings_become_parts_where_they_must() {
    let mut chat = Chat::default();
    chat.push("system", "Look.");
    chat.messages.push(json!({"role": "user", "content": content(&["audio", "a", "b", "image", "c"])}));
    let template = ChatTemplate::new("test", LISTS).unwrap();
    assert_eq!(rendered(&template, &tiny(), chat.clone()), "system:Look.;user:[audio]a\nb[image]c;");

    chat.push("assistant", "It is");
    let prompt = template.encode_continuing(chat.clone(), &tiny()).unwrap();
    assert!(tiny().decode(&prompt.tokens).ends_with(";assistant:It is"));
    chat.messages[0]["content"] = content(&["image"]);
    assert!(rendered(&template, &tiny(), chat).starts_with("system:;user:[image][audio]a"));
}

#[test]
fn a_picture_in_a_result_is_never_dropped() {
    let tokenizer = Tokenizer::from_folder(&pewter_testing::fixture("gemma4")).unwrap();
    let pad = "<|vision_start|><|image_pad|><|vision_end|>";
    for (template, expected) in [
        (
            Some(ChatTemplate::new("test", LISTS)),
            "<tool_response>\nshot[image]</tool_response>\nwell?[image];".into(),
        ),
        (
            real_template("Qwen3.5-4B"),
            format!("shot{pad}\n</tool_response><|im_end|>\n<|im_start|>user\nwell?{pad}"),
        ),
        (
            real_template("google-gemma-4-31B-it"),
            "shot<|\"|>}<tool_response|><|turn>user\n<|image|>well?<|image|>".into(),
        ),
    ] {
        let Some(template) = template else { return };
        let messages = vec![
            json!({"role": "user", "content": content(&["image", "Go."])}),
            calling(&[("a", "now", json!({}))]),
            json!({"role": "tool", "tool_call_id": "a", "content": content(&["shot", "image"])}),
            json!({"role": "user", "content": content(&["well?", "image"])}),
        ];
        let prompt =
            rendered(&template.unwrap(), &tokenizer, Chat { messages, tools: offered(), ..Chat::default() });
        assert!(prompt.contains(&expected) && prompt.contains("Takes notes"), "{prompt}");
        assert_eq!(prompt.matches("image").count(), 3, "{prompt}");
    }
}
