//! The template of a GGUF model, which for Ollama's may be the file's own, a Go template or a built-in renderer.

use pewter_formats::gguf::Gguf;
use pewter_formats::ollama::Modelfile;
use serde_json::{Value, json};

use super::{Sources, go};
use crate::{Chat, ChatTemplate, Error, Result, Tokenizer};

/// A family for which Ollama has a renderer, and whose template its converter often leaves out.
struct Family {
    architecture: &'static str,
    /// How the names of its renderers start.
    renderers: &'static [&'static str],
    template: &'static str,
}

const FAMILIES: [Family; 2] = [
    Family { architecture: "gemma4", renderers: &["gemma4"], template: include_str!("gemma4.jinja") },
    Family {
        architecture: "qwen35",
        renderers: &["qwen3.", "ornith"],
        template: include_str!("qwen3_5.jinja"),
    },
];

/// What `ollama show --modelfile` prints for a model without a Go template.
const PLACEHOLDER: &str = "{{ .Prompt }}";

impl ChatTemplate {
    /// As [`Self::from_gguf`], but with the chat format that an Ollama model's layers ask for.
    pub fn for_gguf_model(gguf: &Gguf, tokenizer: &Tokenizer) -> Result<Self> {
        let metadata = gguf.metadata();
        let architecture = metadata.get::<&str>("general.architecture")?;
        let family = FAMILIES.iter().find(|family| Some(family.architecture) == architecture);
        let own = match (Sources::from_gguf(metadata), family) {
            (Err(Error::NoChatTemplate(origin)), Some(family)) if gguf.is_ollamas() => {
                Ok(Sources { origin, default: family.template.into(), tool_use: None })
            }
            (own, _) => own,
        };
        let Some(modelfile) = gguf.modelfile() else { return Self::compile(own?) };
        match (&modelfile.renderer, &modelfile.template) {
            // A renderer is Ollama's copy of a family's own template.
            (Some(name), _)
                if !family
                    .is_some_and(|family| family.renderers.iter().any(|start| name.starts_with(start))) =>
            {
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
    let origin = modelfile.file.clone();
    let compiled = |sources: &Sources| ChatTemplate::compile(sources.clone()).ok();
    let translated = Sources { origin: origin.clone(), default: go.jinja, tool_use: None };
    let Some((own, ours, theirs)) =
        own.and_then(|own| Some((own.clone(), compiled(&own)?, compiled(&translated)?)))
    else {
        return Ok(translated);
    };
    let tokens = |template: &ChatTemplate, chat: &Chat| Some(template.encode(chat, tokenizer).ok()?.tokens);
    let words = |template: &ChatTemplate, chat: &Chat| {
        let mut bytes =
            Vec::from_iter(tokens(template, chat)?.into_iter().flat_map(|id| tokenizer.token_bytes(id)));
        bytes.retain(|byte| !byte.is_ascii_whitespace());
        Some(bytes)
    };
    let chats = plain_chats(modelfile.system.is_some());
    let switched = |on: bool| {
        let mut chat = chats[0].clone();
        chat.variables.insert("enable_thinking".into(), on.into());
        tokens(&ours, &chat)
    };
    let is_same = chats.iter().all(|chat| tokens(&ours, chat) == tokens(&theirs, chat))
        && (!go.switches_reasoning || switched(true) != switched(false));
    // Go and Jinja put different spaces into JSON.
    let with_tools = go.shows_tools.then(chat_with_tools);
    let is_same_with_tools =
        chats.iter().chain(&with_tools).all(|chat| words(&ours, chat) == words(&theirs, chat));

    let default = if is_same { own.default.clone() } else { translated.default.clone() };
    let tool_use = if is_same_with_tools { own.tool_use.unwrap_or(own.default) } else { translated.default };
    Ok(Sources { origin, tool_use: (tool_use != default).then_some(tool_use), default })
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

fn chat_with_tools() -> Chat {
    let parameters = json!({ "type": "object", "properties": { "key": { "type": "string" } } });
    let function = json!({ "name": "look_up", "description": "Finds a key", "parameters": parameters });
    let call = json!({ "id": "call00001", "function": { "name": "look_up", "arguments": { "key": "a" } } });
    let messages: Vec<Value> = vec![
        json!({ "role": "system", "content": "Message 0" }),
        json!({ "role": "user", "content": "Message 1" }),
        json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
        json!({ "role": "tool", "content": "Found", "tool_call_id": "call00001" }),
    ];
    Chat { messages, tools: vec![json!({ "type": "function", "function": function })], ..Chat::default() }
}

fn unsupported(modelfile: &Modelfile, fault: &str) -> Error {
    Error::Unsupported(format!(
        "the chat template of the Ollama model {} {fault}, which is not supported; give it a Jinja template \
         with --chat-template",
        modelfile.file
    ))
}
