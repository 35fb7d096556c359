//! The shape of a reply, in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::arguments::Arguments;
use super::schema;
use crate::reasoning::{CHANNEL_CLOSE, CHANNEL_OPEN};
use crate::tools::{CLOSE, OPEN, gemma};
use crate::{CallForm, ReasoningForm, Result, Tool};

/// Tags that count only as single tokens, and what the rules call them. No text can hold one.
pub(super) const TOKEN_TAGS: [(&str, &str); 5] = [
    (CHANNEL_OPEN, "<channel>"),
    (CHANNEL_CLOSE, "<channel_end>"),
    (gemma::OPEN, "<call>"),
    (gemma::CLOSE, "<call_end>"),
    (gemma::QUOTE, "<quote>"),
];

/// A small model may never tire of calling.
const MAX_CALLS: usize = 16;

/// Whether a block of reasoning comes before the answer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Thinking {
    #[default]
    Never,
    Optional,
    /// The prompt has opened it.
    Open,
}

#[derive(Debug, Clone, Copy)]
pub struct Calls<'a> {
    pub form: CallForm,
    pub tools: &'a [Tool],
    /// If not, the model may answer instead, and keywords that cannot be enforced are passed over.
    pub required: bool,
    pub parallel: bool,
}

/// What a reply may be.
#[derive(Debug, Clone, Copy, Default)]
pub struct Shape<'a> {
    pub thinking: Thinking,
    /// The answer's JSON Schema; without one it is any text.
    pub schema: Option<&'a Value>,
    pub calls: Option<Calls<'a>>,
    /// The start of the answer, which the prompt already holds.
    pub written: &'a str,
}

/// One grammar: Lark that refers to its schemas as `@json0`, `@json1` and so on.
pub(super) struct Rules {
    lark: String,
    /// Each with what an error calls it.
    schemas: Vec<(String, Value)>,
    /// Text that it must take in before the reply.
    pub written: String,
}

impl Rules {
    pub fn whole(&self) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(self.lark.clone());
        grammar.grammars.extend(self.schemas.iter().enumerate().map(|(index, (_, schema))| {
            GrammarWithLexer {
                name: Some(format!("json{index}")),
                ..GrammarWithLexer::from_json_schema(schema.clone())
            }
        }));
        grammar
    }

    pub fn parts(&self) -> impl ExactSizeIterator<Item = (&str, TopLevelGrammar)> {
        let alone = |schema: &Value| TopLevelGrammar::from_json_schema(schema.clone());
        self.schemas.iter().map(move |(title, schema)| (title.as_str(), alone(schema)))
    }
}

impl Shape<'_> {
    /// The reply must follow one of these.
    pub(super) fn rules(&self, strips_leading_space: bool, reasoning: ReasoningForm) -> Result<Vec<Rules>> {
        let start = self.start(strips_leading_space, reasoning);
        let (mut ways, mut budget) = (Vec::new(), schema::MAX_VALUES);
        let required = self.calls.is_some_and(|calls| calls.required);
        if let Some(schema) = self.schema {
            let title = "the schema".to_owned();
            let schema = schema::prepare(&title, schema, false, &mut budget)?;
            if !required {
                let (lark, written) = (format!("{start}answer: @json0\n"), self.written.into());
                ways.push(Rules { lark, schemas: vec![(title, schema)], written });
            }
        }
        if let Some(calls) = self.calls.filter(|_| ways.is_empty() || self.written.is_empty()) {
            let prepare = |tool: &Tool| {
                let title = format!("the schema of the tool {:?}", tool.name);
                schema::prepare(&title, &tool.parameters, !required, &mut budget)
                    .map(|schema| (title, schema))
            };
            let (call, schemas) = calls.call(calls.tools.iter().map(prepare).collect::<Result<_>>()?);
            let lark = start + &calls.answer(!required && ways.is_empty()) + &call;
            ways.push(Rules { lark, schemas, written: String::new() });
        }
        Ok(ways)
    }

    fn start(&self, strips_leading_space: bool, reasoning: ReasoningForm) -> String {
        // SentencePiece spells the first word with a space, which decoding drops.
        let space = if strips_leading_space && self.written.is_empty() { r#"" "?"# } else { "" };
        let (start, [tag, token]) = match self.thinking {
            Thinking::Never => (space.into(), ["", ""]),
            Thinking::Optional => (format!("(thought GAP?)? {space}"), [THINK, "<channel>"]),
            Thinking::Open => ("thought GAP?".into(), ["", ""]),
        };
        let thought = match reasoning {
            ReasoningForm::Think => format!(r"thought[lazy]: /{tag}(?s:.*)<\/think>/"),
            ReasoningForm::Channel => format!("thought: {token} /(?s:.*)/ <channel_end>"),
        };
        format!("start: {start} answer\n{thought}\nGAP: /[ \\n]{{1,4}}/\n")
    }
}

/// The start of a block of reasoning.
const THINK: &str = r"[ \n]{0,2}<think>";

pub(super) fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

impl Calls<'_> {
    /// The rule `call`, which starts after the tag that opens it, and the schemas that it refers to.
    fn call(&self, prepared: Vec<(String, Value)>) -> (String, Vec<(String, Value)>) {
        let (mut calls, mut lark, mut schemas) = (Vec::new(), String::new(), Vec::new());
        for (index, (Tool { name, .. }, (title, schema))) in self.tools.iter().zip(prepared).enumerate() {
            let mut arguments = Arguments::new(&schema, index, schemas.len());
            let native = match self.form {
                CallForm::Gemma => {
                    arguments.gemma().map(|rule| format!("{} {rule}", quote(&format!("call:{name}"))))
                }
                CallForm::Xml => arguments.xml().map(|rule| {
                    let [head, tail] = [format!("\n<function={name}>\n"), format!("</function>\n{CLOSE}")];
                    format!("{} {rule} {}", quote(&head), quote(&tail))
                }),
                CallForm::Tagged | CallForm::Llama3 => None,
            };
            if let Some(call) = native {
                calls.push(call);
                lark += &arguments.lark;
                schemas.extend(arguments.schemas.into_iter().map(|schema| (title.clone(), schema)));
                continue;
            }
            let (head, tail) = match self.form {
                CallForm::Gemma => (format!("call:{name}"), String::new()),
                CallForm::Llama3 => (format!(r#"{{"name": {}, "parameters": "#, quote(name)), quote("}")),
                CallForm::Tagged | CallForm::Xml => (
                    format!("\n{{\"name\": {}, \"arguments\": ", quote(name)),
                    quote(&format!("}}\n{CLOSE}")),
                ),
            };
            calls.push(format!("{} @json{} {tail}", quote(&head), schemas.len()));
            schemas.push((title, schema));
        }
        (format!("call: {}\n{lark}", calls.join(" | ")), schemas)
    }

    /// The rule `answer`. With `free_text`, it is any text, up to a tag that opens a call.
    fn answer(&self, free_text: bool) -> String {
        let more = |call: &str| match self.parallel {
            true => format!("({call}){{0,{}}}", MAX_CALLS - 1),
            false => String::new(),
        };
        let more_tagged = more(&format!("{} call", quote(&format!("\n{OPEN}"))));
        match self.form {
            // Nothing marks the start of such a call, so free text takes it in.
            CallForm::Llama3 if free_text => "answer: /(?s:.*)/\n".into(),
            CallForm::Llama3 => "answer: call\n".into(),
            CallForm::Gemma => {
                let calls = format!("<call> call <call_end> {}", more("<call> call <call_end>"));
                if free_text {
                    format!("answer: /(?s:.*)/ ({calls})?\n")
                } else {
                    format!("answer: {calls}\n")
                }
            }
            CallForm::Tagged | CallForm::Xml if free_text => format!(
                "answer: TEXT | opening call {more_tagged}\n\
                 TEXT: /(?s:.*)/ & ~/{THINK}(?s:.*)/\n\
                 opening[lazy]: /(?s:.*){OPEN}/ & ~/{THINK}(?s:.*)/\n"
            ),
            // The lexer never backs up, so after ` <` it must still have this tag in view beside `<think>`.
            CallForm::Tagged | CallForm::Xml => format!("answer: / ?{OPEN}/ call {more_tagged}\n"),
        }
    }
}
