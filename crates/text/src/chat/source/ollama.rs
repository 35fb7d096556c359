//! The template of a GGUF model, which for Ollama's may be the file's own, a Go template or a built-in renderer.

use pewter_formats::gguf::Gguf;
use pewter_formats::ollama::Modelfile;
use serde_json::{Value, json};

use super::{Sources, go};
use crate::{Chat, ChatTemplate, Error, Result, Tokenizer};

/// A family for which Ollama has a renderer, and whose template its converter often leaves out.
struct Family {
    architecture: &'static str,
    /// The renderers that write what `template` does.
    renderers: &'static [&'static str],
    /// How the names of those for its later models start. Only a file's own template stands in for them.
    relatives: &'static [&'static str],
    template: &'static str,
}

const FAMILIES: [Family; 2] = [
    Family {
        architecture: "gemma4",
        renderers: &["gemma4", "gemma4-small"],
        relatives: &["gemma4"],
        template: include_str!("gemma4.jinja"),
    },
    Family {
        architecture: "qwen35",
        renderers: &["qwen3.5"],
        relatives: &["qwen3.", "ornith"],
        template: include_str!("qwen3_5.jinja"),
    },
];

/// What `ollama show --modelfile` prints for a model without a Go template.
const PLACEHOLDER: &str = "{{ .Prompt }}";
const UNCALLED_TOOL: &str = "look_elsewhere";

impl ChatTemplate {
    /// As [`Self::from_gguf`], but with the chat format that an Ollama model's layers ask for.
    pub fn for_gguf_model(gguf: &Gguf, tokenizer: &Tokenizer) -> Result<Self> {
        let metadata = gguf.metadata();
        let architecture = metadata.get::<&str>("general.architecture")?;
        let family = FAMILIES.iter().find(|family| Some(family.architecture) == architecture);
        let stated = Sources::from_gguf(metadata);
        let has_template = stated.is_ok();
        // A renderer is Ollama's copy of a model's own template.
        let is_known = |name: &str| {
            family.is_some_and(|Family { renderers, relatives, .. }| {
                renderers.contains(&name)
                    || (has_template && relatives.iter().any(|start| name.starts_with(start)))
            })
        };
        let own = match (stated, family) {
            (Err(Error::NoChatTemplate(origin)), Some(family)) if gguf.is_ollamas() => {
                Ok(Sources { origin, default: family.template.into(), tool_use: None })
            }
            (own, _) => own,
        };
        let Some(modelfile) = gguf.modelfile() else { return Self::compile(own?) };
        match (&modelfile.renderer, &modelfile.template) {
            (Some(name), _) if !is_known(name) => {
                Err(unsupported(modelfile, &format!("is built into Ollama as the renderer {name:?}")))
            }
            (None, Some(template)) if family.is_none() || template.trim() != PLACEHOLDER => {
                Self::compile(choose(modelfile, template, own.ok(), tokenizer)?)
            }
            _ => Self::compile(own?),
        }
    }
}

/// The Go template decides. But where it only restates the file's own, that one is kept, as it shows more of a
/// conversation: most Go templates drop either the text or the calls of a message with both.
fn choose(
    modelfile: &Modelfile,
    template: &str,
    own: Option<Sources>,
    tokenizer: &Tokenizer,
) -> Result<Sources> {
    let go = go::translate(template)
        .map_err(|what| unsupported(modelfile, &format!("is in Go and has {what}")))?;
    let translated = Sources { origin: modelfile.file.clone(), default: go.jinja, tool_use: None };
    let ollamas = ChatTemplate::compile(translated.clone())?;
    let files = own.clone().and_then(|own| ChatTemplate::compile(own).ok());
    // Through the tokenizer, which adds the BOS that a Go template leaves out.
    let prompt = |template: Option<&ChatTemplate>, chat: &Chat| {
        let tokens = template?.encode(chat, tokenizer).ok()?.tokens;
        String::from_utf8(tokens.into_iter().flat_map(|id| tokenizer.token_bytes(id)).copied().collect()).ok()
    };
    let agree = |chats: &[Chat], test: fn(&str, &str) -> bool| {
        let both = |chat| prompt(Some(&ollamas), chat).zip(prompt(files.as_ref(), chat));
        chats.iter().all(|chat| both(chat).is_some_and(|(go, own)| test(&go, &own)))
    };
    let (chats, round) = (plain_chats(modelfile.system.is_some()), [round_of_tools()]);
    let switched = |on: bool| {
        let mut chat = chats[0].clone();
        chat.variables.insert("enable_thinking".into(), on.into());
        prompt(files.as_ref(), &chat)
    };
    let is_same =
        agree(&chats, |go, own| go == own) && (!go.switches_reasoning || switched(true) != switched(false));
    // Those for Llama 3 and Mistral forget the tools once one has answered, which would end an agent's work.
    let forgets_tools =
        go.shows_tools && !prompt(Some(&ollamas), &round[0]).is_some_and(|text| text.contains(UNCALLED_TOOL));
    let is_same_with_tools = match forgets_tools {
        true => agree(&chats, adds_no_word),
        // Go and Jinja put different spaces into JSON.
        false => [&chats[..], if go.shows_tools { &round } else { &[] }]
            .iter()
            .all(|chats| agree(chats, |go, own| unspaced(go) == unspaced(own))),
    };

    let default = own.as_ref().filter(|_| is_same).unwrap_or(&translated).default.clone();
    let tool_use = match own.filter(|_| is_same_with_tools) {
        Some(own) => own.tool_use.unwrap_or(own.default),
        // A template that shows no tools gets them described in its first message.
        None if forgets_tools => format!("{{% set tools = none %}}{}", translated.default),
        None => translated.default,
    };
    Ok(Sources { origin: translated.origin, tool_use: (tool_use != default).then_some(tool_use), default })
}

fn adds_no_word(go: &str, own: &str) -> bool {
    let own = unspaced(own);
    go.split(|c: char| c.is_whitespace() || c == '<' || c == '[').all(|word| own.contains(word))
}

fn unspaced(text: &str) -> String {
    text.split_whitespace().collect()
}

/// With a system message of the model's own, no conversation lacks one.
fn plain_chats(has_system: bool) -> Vec<Chat> {
    let roles = ["system", "user", "assistant", "user"];
    let ranges = [0..2, 0..4].into_iter().chain([1..2, 1..4].into_iter().filter(|_| !has_system));
    let chat = |range: std::ops::Range<usize>| {
        let mut chat = Chat::default();
        range.for_each(|index| chat.push(roles[index], &format!("Message {index}")));
        chat
    };
    ranges.map(chat).collect()
}

fn round_of_tools() -> Chat {
    let parameters = json!({ "type": "object", "properties": { "key": { "type": "string" } } });
    let tool = |name: &str| json!({ "type": "function", "function": { "name": name, "description": "Finds", "parameters": parameters } });
    let call = json!({ "id": "call00001", "function": { "name": "look_up", "arguments": { "key": "a" } } });
    let messages: Vec<Value> = vec![
        json!({ "role": "system", "content": "Message 0" }),
        json!({ "role": "user", "content": "Message 1" }),
        json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
        json!({ "role": "tool", "content": "Found", "tool_call_id": "call00001" }),
    ];
    Chat { messages, tools: ["look_up", UNCALLED_TOOL].map(tool).into(), ..Chat::default() }
}

fn unsupported(modelfile: &Modelfile, fault: &str) -> Error {
    Error::Unsupported(format!(
        "the chat template of the Ollama model {} {fault}, which is not supported; give it a Jinja template \
         with --chat-template",
        modelfile.file
    ))
}
