//! How a model writes a call, learnt from how its template writes one.

use serde_json::{Value, json};

use super::gemma;
use crate::{Chat, ChatTemplate, Tokenizer};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallForm {
    /// `<tool_call>` around `{"name", "arguments"}`, as Hermes and Qwen write it.
    Tagged,
    /// `<tool_call>` around `<function=...>`, as Qwen3-Coder and Qwen3.5 write it. The parsers of this form
    /// and the last read both.
    Xml,
    /// Gemma 4's `<|tool_call>call:name{...}<tool_call|>`.
    Gemma,
    /// A bare `{"name", "parameters"}`, one to a turn.
    Llama3,
}

/// What the probe's call looks like in each form, without white space.
const SPELLINGS: [(CallForm, &str); 5] = [
    (CallForm::Tagged, r#"<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>"#),
    (CallForm::Tagged, r#"<tool_call>{"arguments":{"key":"value"},"name":"probe"}</tool_call>"#),
    (CallForm::Xml, "<tool_call><function=probe><parameter=key>value</parameter></function></tool_call>"),
    (CallForm::Gemma, r#"<|tool_call>call:probe{key:<|"|>value<|"|>}<tool_call|>"#),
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
    /// Whether it shows a picture in a tool's result.
    pub(super) media_in_results: bool,
}

impl ChatTemplate {
    /// Renders a made-up call to see what becomes of it.
    pub fn tool_support(&self, tokenizer: &Tokenizer) -> ToolSupport {
        let render = |tools: Vec<Value>, result: Value| {
            let function = json!({ "name": "probe", "arguments": { "key": "value" } });
            let call = json!({ "id": "call00001", "type": "function", "function": function });
            let messages = vec![
                json!({ "role": "user", "content": "Go." }),
                json!({ "role": "assistant", "content": "", "tool_calls": [call] }),
                json!({ "role": "tool", "tool_call_id": "call00001", "name": "probe", "content": result }),
            ];
            let text = self.render(&Chat { messages, tools, ..Chat::default() }, tokenizer).ok()?;
            Some(text.split_whitespace().collect::<String>())
        };
        // A grammar names these as tokens.
        let has_gemma_tokens =
            [gemma::OPEN, gemma::CLOSE, gemma::QUOTE].iter().all(|tag| tokenizer.added_token(tag).is_some());
        let form = |text: String| {
            let &(form, _) = SPELLINGS.iter().find(|(_, spelling)| text.contains(spelling))?;
            (form != CallForm::Gemma || has_gemma_tokens).then_some(form)
        };
        let properties = json!({ "key": { "type": "string", "description": "Where." } });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["key"] });
        let function = json!({ "name": "probe", "description": DESCRIPTION, "parameters": parameters });
        let with_tool = render(vec![json!({ "type": "function", "function": function })], "Done.".into());
        let without = render(Vec::new(), "Done.".into());
        let with_picture =
            render(Vec::new(), json!([{ "type": "image" }, { "type": "text", "text": "Done." }]));
        ToolSupport {
            media_in_results: with_picture.is_some() && with_picture != without,
            offered: with_tool.filter(|text| text.contains(DESCRIPTION)).and_then(form),
            recalled: without.and_then(form),
        }
    }
}
