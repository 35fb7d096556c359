//! gpt-oss's channels. The replies follow OpenAI's description of the format.

use super::grammar::{Model, person};
use super::tools::{HARMONY, call, calling, expecting, offered, read, text};
use super::*;
use crate::{Calls, End, Expected, Parsed, Shape, Thinking, Tool};

const THOUGHT: &str = "<|channel|>analysis<|message|>Hm, 和<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
const COPY: &str = r#"{"source":"a","target":"b"}"#;

/// Each way to start a call of `name`.
fn headers(name: &str) -> [String; 4] {
    [
        format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"),
        format!("<|channel|>commentary to=functions.{name}<|message|>"),
        format!("<|channel|>analysis to=functions.{name}<|constrain|>json<|message|>"),
        format!(" to=functions.{name}<|channel|>commentary json<|message|>"),
    ]
}

/// Token by token. `⟨` stands for a `<` that starts no tag.
fn parsed(reply: &str, end: End) -> Vec<Parsed> {
    let (tokenizer, options) = (tagged(), EncodeOptions { parse_special: true, ..PLAIN });
    let mut decoder = tokenizer.decoder();
    // The first space would be dropped.
    let tokens = tokenizer.encode(&format!("a{reply}"), options).unwrap();
    let pieces = Vec::from_iter(tokens.iter().map(|&token| decoder.push(token).replace('⟨', "<")));
    let expected = Expected { reasoning: Some(HARMONY.reasoning), ..expecting(HARMONY) };
    read(&expected, &Vec::from_iter(pieces[1..].iter().map(String::as_str)), end)
}

#[test]
fn channels_become_reasoning_text_and_calls() {
    let thought = |text: &str| Parsed::Reasoning(text.into());
    let whole = |reply: String| parsed(&reply, End::Finished);
    assert_eq!(whole(format!("{THOUGHT}{FINAL}Yes.")), [thought("Hm, 和"), text("Yes.")]);
    assert_eq!(whole(format!("{THOUGHT}{THOUGHT}{FINAL}Yes.")), [thought("Hm, 和\n\nHm, 和"), text("Yes.")]);
    assert_eq!(whole(format!("{FINAL}It ends with ⟨|end|>.")), [text("It ends with <|end|>.")]);
    assert_eq!(whole("No header.".into()), [text("No header.")]);
    let preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
    assert_eq!(whole(format!("{preamble}{FINAL}Done.")), [text("Wait.\n\nDone.")]);
    for header in headers("copy") {
        assert_eq!(whole(format!("{header}{COPY}")), [call("copy", COPY)], "{header}");
        let parts = [thought("Hm, 和"), text("Wait."), call("copy", COPY)];
        assert_eq!(whole(format!("{THOUGHT}{preamble}{header}{COPY}")), parts, "{header}");
    }
    for other in [format!("{}{{}}", headers("other")[0]), format!("{}{{}}", headers("copy")[0])] {
        assert_eq!(whole(other.clone()), [text(&other)]);
    }
    assert_eq!(whole("<|channel|>final Yes".into()), [text("<|channel|>final Yes")]);
    assert_eq!(parsed(&format!("{THOUGHT}<|channel|>fin"), End::Cut), [thought("Hm, 和")]);
}

#[test]
fn a_grammar_enforces_the_answer_and_the_calls_and_leaves_the_reasoning_free() {
    let (model, schema, ada) = (Model::new(tagged()), person(), r#"{"name": "Ada", "age": 36}"#);
    let tools = Tool::list(&[json!({"name": "greet", "parameters": person(), "strict": true})]).unwrap();
    let thinking = Thinking::Optional(HARMONY.reasoning);
    let calls =
        Calls { dialect: HARMONY, tools: &tools, required: false, parallel: true, enforces_all: false };
    let json = Shape { thinking, schema: Some(&schema), ..Shape::default() };
    let free = Shape { thinking, calls: Some(calls), ..Shape::default() };
    let required = Shape { calls: Some(Calls { required: true, ..calls }), ..free };
    let either = Shape { calls: Some(calls), ..json };
    let allowed = |reply: String| [json, free, required, either].map(|shape| model.allows(&shape, &reply));
    for start in ["", THOUGHT] {
        assert_eq!(allowed(format!("{start}{FINAL}{ada}")), [true, true, false, true]);
        assert_eq!(allowed(format!("{start}{FINAL}Yes.")), [false, true, false, false]);
    }
    for header in headers("greet") {
        assert_eq!(allowed(format!("{THOUGHT}{header}{ada}")), [false, true, true, true], "{header}");
        assert_eq!(allowed(format!("{THOUGHT}{header}{{}}")), [false; 4], "{header}");
    }
    assert_eq!(allowed(format!("{THOUGHT}{}{ada}", headers("other")[0])), [false; 4]);
    assert_eq!(allowed(format!("{THOUGHT}{ada}")), [false; 4]);
}

#[test]
fn the_real_template_shows_every_call_with_its_reasoning() {
    let (tokenizer, Some(template)) = (tagged(), real_template("openai-gpt-oss-120b")) else { return };
    let template = template.unwrap();
    assert_eq!(template.dialect(&tokenizer).unwrap().unwrap().name, "Harmony");
    assert_eq!(template.reasoning_tags(&tokenizer), HARMONY.reasoning);
    let mut chat = Chat { tools: offered(), ..user("Go.") };
    let mut calls = calling(&[("1", "now", json!({})), ("2", "write", json!({"text": "a"}))]);
    (calls["content"], calls["reasoning_content"]) = ("Wait.".into(), "Both.".into());
    let result = |id, text| json!({"role": "tool", "tool_call_id": id, "content": text});
    chat.messages.extend([calls, result("2", "Written."), result("1", "Noon.")]);
    let tail = concat!(
        "<|start|>assistant<|channel|>analysis<|message|>Both.\n\nWait.<|end|>",
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
        "<|start|>functions.now to=assistant<|channel|>commentary<|message|>\"Noon.\"<|end|>",
        "<|start|>assistant to=functions.write<|channel|>commentary json<|message|>{\"text\": \"a\"}<|call|>",
        "<|start|>functions.write to=assistant<|channel|>commentary<|message|>\"Written.\"<|end|>",
        "<|start|>assistant",
    );
    let prompt = rendered(&template, &tokenizer, chat);
    assert!(prompt.ends_with(tail), "{prompt}");
}

#[test]
fn the_end_of_a_message_ends_a_reply_only_where_there_are_no_channels() {
    let ends =
        |tokenizer: Tokenizer| tokenizer.end_tokens().contains(&tokenizer.added_token("<|end|>").unwrap());
    assert!(!ends(tagged()));
    let (Some(phi), Some(template)) =
        (gguf_tokenizer("phi-3"), real_template("microsoft-Phi-3.5-mini-instruct"))
    else {
        return;
    };
    assert_eq!(phi.decode(&[phi.added_token("<|end|>").unwrap()]), "");
    assert!(ends(phi) && !template.unwrap().has_reasoning());
}
