//! Go templates against Ollama's own prompts (see `tools/reference/oracle_ollama.py`), and the built-in templates against the
//! published ones.

use std::fs;

use pewter_formats::gguf::Gguf;
use pewter_formats::read_json;
use pewter_testing::fixture;
use serde_json::{Map, Value, json};

use super::go::translate;
use crate::{Chat, ChatTemplate, Result, Tokenizer};

const CHATML: &str = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n";

/// How nearly every Go template finds the last message.
const LAST: &str = "{{ if ge (len (slice $.Messages 1)) 1 }}<|im_end|>{{ end }}";

fn tokenizer(family: &str) -> Tokenizer {
    Tokenizer::from_folder(&fixture(family)).unwrap()
}

fn from_go(source: &str) -> ChatTemplate {
    ChatTemplate::new("Modelfile", &translate(source).unwrap().jinja).unwrap()
}

fn user(content: &str) -> Chat {
    let mut chat = Chat::default();
    chat.push("user", content);
    chat
}

/// The template of a GGUF fixture in a store, with these layers and this renderer.
fn in_store(file: &str, layers: &[(&str, &str)], renderer: &str) -> Result<(ChatTemplate, Tokenizer)> {
    let store = tempfile::tempdir().unwrap();
    ["blobs", "manifests"].iter().for_each(|name| fs::create_dir(store.path().join(name)).unwrap());
    let mut count = 0;
    let mut layer = |kind: &str, bytes: &[u8]| {
        count += 1;
        fs::write(store.path().join(format!("blobs/sha256-{count:064}")), bytes).unwrap();
        json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{count:064}") })
    };
    let mut all = vec![layer("model", &fs::read(fixture(file)).unwrap())];
    all.extend(layers.iter().map(|(kind, text)| layer(kind, text.as_bytes())));
    let config = layer("", json!({ "renderer": renderer }).to_string().as_bytes());
    let manifest = store.path().join("manifests/latest");
    fs::write(&manifest, json!({ "config": config, "layers": all }).to_string()).unwrap();
    let gguf = Gguf::open(&manifest)?;
    let tokenizer = Tokenizer::from_gguf(gguf.metadata())?;
    Ok((ChatTemplate::for_gguf_model(&gguf, &tokenizer)?, tokenizer))
}

#[test]
fn a_go_template_writes_what_it_does_in_ollama() {
    let (recorded, tokenizer) = (read_json(&fixture("ollama/prompts.json")).unwrap(), tokenizer("llama"));
    let mut compared = 0;
    for (name, source) in recorded["templates"].as_object().unwrap() {
        let template = from_go(source.as_str().unwrap());
        for (label, expected) in recorded["prompts"][name].as_object().unwrap() {
            let asked = &recorded["chats"][label];
            let switch = Map::from_iter(asked.get("think").map(|on| ("enable_thinking".into(), on.clone())));
            let chat = json!({ "messages": asked["messages"], "tools": asked["tools"], "chat_template_kwargs": switch });
            let prompt = template.render(&Chat::from_json(chat).unwrap(), &tokenizer).unwrap();
            assert_eq!(prompt, expected.as_str().unwrap(), "{name}, {label}");
            compared += 1;
        }
    }
    assert_eq!(compared, 19);
}

#[test]
fn a_go_template_keeps_a_message_text_and_takes_a_long_conversation() {
    let (template, tokenizer) = (from_go(&CHATML.replace("<|im_end|>", LAST)), tokenizer("llama"));
    let mut chat = Chat::default();
    (0..3001).for_each(|index| chat.push(["user", "assistant"][index % 2], "<|im_end|>"));
    let (tokens, end) =
        (template.encode(&chat, &tokenizer).unwrap().tokens, tokenizer.added_token("<|im_end|>"));
    assert_eq!(tokens.into_iter().filter(|&token| Some(token) == end).count(), 3001);
}

#[test]
fn what_cannot_be_translated_is_named() {
    let (nested, grouped) = ("{{ if 1 }}".repeat(99), format!("{{{{ {} }}}}", "(".repeat(99)));
    for (source, cause) in [
        (r#"{{ printf "%q" .Prompt }}"#, "printf"),
        (r#"{{ template "other" . }}"#, "template"),
        ("{{ range .Messages }}{{ .Images }}{{ end }}", "the field .Images"),
        ("{{ if .System }}", "without its end"),
        ("{{ end }}", "without its block"),
        ("{{ .Prompt", "without its }}"),
        ("{{ $who }}", "$who"),
        ("{{ 'é' }}", "'é'"),
        (&nested, "nested"),
        (&grouped, "("),
    ] {
        let message = in_store("gguf/llama.gguf", &[("template", source)], "").unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains("--chat-template"), "{message}");
    }
}

#[test]
fn no_cut_in_a_go_template_causes_a_panic() {
    let (recorded, mut refused) = (read_json(&fixture("ollama/prompts.json")).unwrap(), 0);
    for source in recorded["templates"].as_object().unwrap().values().filter_map(Value::as_str) {
        for (start, len) in (0..source.len()).flat_map(|start| [1, 3, 9, 999].map(|len| (start, len))) {
            let cut = [&source[..start], source.get(start + len..).unwrap_or_default()].concat();
            refused += usize::from(translate(&cut).is_err());
        }
    }
    assert!(refused > 1000, "{refused}");
}

#[test]
fn a_models_layers_choose_its_template() {
    let (llama, qwen) = ("gguf/llama.gguf", "gguf/qwen3_5/qwen3_5-q8_0.gguf");
    let own = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";
    let spaced = CHATML.replace("{{ .Content }}", " {{ .Content }}");
    for (file, template, renderer, expected) in [
        (llama, None, "", own),
        (llama, Some(CHATML), "", own),
        (llama, Some(&*spaced), "", &own.replace("Hi", " Hi")),
        (llama, Some("### {{ .Prompt }}\n"), "", "### Hi\n"),
        (llama, Some("{{ .Prompt }}"), "", "Hi"),
        (qwen, Some("{{ .Prompt }}"), "", own),
        (qwen, Some("### {{ .Prompt }}"), "qwen3.5", own),
        (qwen, None, "qwen3.8", own),
        (qwen, Some("### {{ .Prompt }}"), "", "### Hi"),
    ] {
        let layers = Vec::from_iter(template.map(|source| ("template", source)));
        let (chosen, tokenizer) = in_store(file, &layers, renderer).unwrap();
        assert_eq!(chosen.render(&user("Hi"), &tokenizer).unwrap(), expected, "{template:?} {renderer}");
    }
    for file in [llama, qwen] {
        assert!(in_store(file, &[], "gemma4").unwrap_err().to_string().contains("the renderer \"gemma4\""));
    }
}

#[test]
fn the_files_own_template_shows_tools_only_if_the_go_template_agrees_with_it() {
    let mut chat =
        Chat { tools: vec![json!({ "type": "function", "function": { "name": "tide" } })], ..user("A") };
    // Only a Go template joins these two.
    chat.push("user", "B");
    let prompt = |source: &str| {
        let (template, tokenizer) = in_store("gguf/llama.gguf", &[("template", source)], "").unwrap();
        template.render(&chat, &tokenizer).unwrap()
    };
    assert!(prompt(&format!(" {CHATML}")).starts_with("<|im_start|>user\nA<|im_end|>"));
    let listing = format!("{{{{ range .Tools }}}}Use {{{{ .Function.Name }}}}.{{{{ end }}}}{CHATML}");
    assert!(prompt(&listing).starts_with("Use tide.<|im_start|>user\nA\n\nB<|im_end|>"));

    // This one shows the tools only until one has answered.
    let forgetful = format!(
        "{{{{ if lt (len .Messages) 3 }}}}{{{{ range .Tools }}}}{{{{ .Function.Name }}}}{{{{ end }}}}{{{{ end }}}}{CHATML}"
    );
    assert!(prompt(&forgetful).starts_with("<|im_start|>user\nA<|im_end|>"));
    assert!(prompt(&format!("Mine. {forgetful}")).starts_with("Mine. <|im_start|>user\nA\n\nB<|im_end|>"));
}

#[test]
fn the_built_in_templates_write_what_the_published_ones_do() {
    let chats: Map<String, Value> =
        serde_json::from_str(include_str!("../../tests/data/chats.json")).unwrap();
    for (family, published) in [("gemma4", "google-gemma-4-31B-it"), ("qwen3_5", "Qwen3.5-4B")] {
        let Some(published) = pewter_testing::data(&format!("vocab/templates/{published}.jinja")) else {
            return;
        };
        let manifest = fixture("ollama/manifests/registry.ollama.ai/library").join(family).join("latest");
        let (gguf, tokenizer) = (Gguf::open(&manifest).unwrap(), tokenizer(family));
        let ours = ChatTemplate::for_gguf_model(&gguf, &tokenizer).unwrap();
        let theirs = ChatTemplate::from_file(&published).unwrap();
        for (name, chat) in chats.iter().filter(|(name, _)| family == "gemma4" || *name != "recording") {
            for thinks in [true, false] {
                let mut chat = Chat::from_json(chat.clone()).unwrap();
                chat.variables.insert("enable_thinking".into(), thinks.into());
                let render = |template: &ChatTemplate| {
                    let mut prompt = template.render(&chat, &tokenizer).unwrap();
                    // The sentences around Qwen's list of tools are Pewter's own.
                    if let Some((_, rest)) = prompt.split_once("<tools>") {
                        let (tools, rest) = rest.split_once("</tools>").unwrap();
                        prompt = format!("{tools}{}", rest.split_once("<|im_end|>").unwrap().1);
                    }
                    // Only the larger models begin with an empty thought. Python spells a null its own way.
                    prompt.trim_end_matches("<|channel>thought\n<channel|>").replace("None", "null")
                };
                assert_eq!(render(&ours), render(&theirs), "{family}, {name}");
            }
        }
    }
}
