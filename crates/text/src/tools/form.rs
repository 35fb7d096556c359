//! How a model writes a call, learnt from how its template writes one.

use serde_json::{Value, json};

use crate::{Chat, ChatTemplate, Tokenizer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallForm {
    /// `<tool_call>` around `{"name", "arguments"}`, as Hermes and Qwen write it, or around
    /// `<function=...>`, as Qwen3-Coder and Qwen3.5 do.
    Tagged,
    /// A bare `{"name", "parameters"}`, one to a turn.
    Llama3,
}

/// What the probe's call looks like in each form, without white space.
const SPELLINGS: [(CallForm, &str); 4] = [
    (CallForm::Tagged, r#"<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>"#),
    (CallForm::Tagged, r#"<tool_call>{"arguments":{"key":"value"},"name":"probe"}</tool_call>"#),
    (CallForm::Tagged, "<tool_call><function=probe><parameter=key>value</parameter></function></tool_call>"),
    (CallForm::Llama3, r#"<|end_header_id|>{"name":"probe","parameters":{"key":"value"}}"#),
];
const DESCRIPTION: &str = "Sounds_the_depth";

/// What a chat template can do with tools. Where it has no form that Pewter reads, [`Chat::adapted`]
/// writes them into the messages.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ToolSupport {
    /// The form of its calls, if it also describes the tools.
    pub offered: Option<CallForm>,
    /// The form of earlier calls when no tools are offered, for which some models have another template.
    pub(super) recalled: Option<CallForm>,
}

impl ChatTemplate {
    /// Renders a made-up call to see what becomes of it.
    pub fn tool_support(&self, tokenizer: &Tokenizer) -> ToolSupport {
        let render = |tools: Vec<Value>| {
            let function = json!({ "name": "probe", "arguments": { "key": "value" } });
            let call = json!({ "id": "call00001", "type": "function", "function": function });
            let messages = vec![
                json!({ "role": "user", "content": "Go." }),
                json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
                json!({ "role": "tool", "tool_call_id": "call00001", "name": "probe", "content": "Done." }),
            ];
            let text = self.render(&Chat { messages, tools, ..Chat::default() }, tokenizer).ok()?;
            Some(text.split_whitespace().collect::<String>())
        };
        let form = |text: String| {
            SPELLINGS.iter().find(|(_, spelling)| text.contains(spelling)).map(|&(form, _)| form)
        };
        let properties = json!({ "key": { "type": "string", "description": "Where." } });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["key"] });
        let function = json!({ "name": "probe", "description": DESCRIPTION, "parameters": parameters });
        let with_tool = render(vec![json!({ "type": "function", "function": function })]);
        ToolSupport {
            offered: with_tool.filter(|text| text.contains(DESCRIPTION)).and_then(form),
            recalled: render(Vec::new()).and_then(form),
        }
    }
}
