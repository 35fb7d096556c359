//! The shape of a reply, in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::schema;
use crate::tools::{CLOSE, OPEN};
use crate::{CallForm, Result, Tool};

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

    pub fn parts(&self) -> impl Iterator<Item = (&str, TopLevelGrammar)> {
        let alone = |schema: &Value| TopLevelGrammar::from_json_schema(schema.clone());
        self.schemas.iter().map(move |(title, schema)| (title.as_str(), alone(schema)))
    }
}

impl Shape<'_> {
    /// The reply must follow one of these.
    pub(super) fn rules(&self, strips_leading_space: bool) -> Result<Vec<Rules>> {
        let start = self.start(strips_leading_space);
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
            let schemas = calls.tools.iter().map(prepare).collect::<Result<_>>()?;
            let lark = start + &calls.lark(!required && ways.is_empty());
            ways.push(Rules { lark, schemas, written: String::new() });
        }
        Ok(ways)
    }

    fn start(&self, strips_leading_space: bool) -> String {
        // SentencePiece spells the first word with a space, which decoding drops.
        let space = if strips_leading_space && self.written.is_empty() { r#"" "?"# } else { "" };
        let (start, opening) = match self.thinking {
            Thinking::Never => (space.into(), ""),
            Thinking::Optional => (format!("(thought GAP?)? {space}"), THINK),
            Thinking::Open => ("thought GAP?".into(), ""),
        };
        format!(
            "start: {start} answer\n\
             thought[lazy]: /{opening}(?s:.*)<\\/think>/\n\
             GAP: /[ \\n]{{1,4}}/\n"
        )
    }
}

/// The start of a block of reasoning.
const THINK: &str = r"[ \n]{0,2}<think>";

impl Calls<'_> {
    /// The rule `answer`. With `free_text`, it is any text, up to a tag that opens a call.
    fn lark(&self, free_text: bool) -> String {
        let quote = |text: &str| Value::from(text).to_string();
        let (before, key, after) = match self.form {
            CallForm::Tagged => ("\n", "arguments", format!("}}\n{CLOSE}")),
            CallForm::Llama3 => ("", "parameters", "}".into()),
        };
        let heads = self.tools.iter().enumerate().map(|(index, tool)| {
            let head = format!(r#"{before}{{"name": {}, "{key}": "#, quote(&tool.name));
            format!("{} @json{index}", quote(&head))
        });
        let call = format!("call: ({}) {}\n", Vec::from_iter(heads).join(" | "), quote(&after));
        let more = match self.parallel {
            true => format!("({} call){{0,{}}}", quote(&format!("\n{OPEN}")), MAX_CALLS - 1),
            false => String::new(),
        };
        let answer = match self.form {
            // Nothing marks the start of such a call, so free text takes it in.
            CallForm::Llama3 if free_text => "answer: /(?s:.*)/\n".into(),
            CallForm::Llama3 => "answer: call\n".into(),
            CallForm::Tagged if free_text => format!(
                "answer: TEXT | opening call {more}\n\
                 TEXT: /(?s:.*)/ & ~/{THINK}(?s:.*)/\n\
                 opening[lazy]: /(?s:.*){OPEN}/ & ~/{THINK}(?s:.*)/\n"
            ),
            // The lexer never backs up, so after ` <` it must still have this tag in view beside `<think>`.
            CallForm::Tagged => format!("answer: / ?{OPEN}/ call {more}\n"),
        };
        answer + &call
    }
}
