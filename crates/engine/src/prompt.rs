//! From a request to its tokens, and to what its reply may be.

use pewter_text::{CallForm, Calls, EncodeOptions, Shape, Thinking, Tool};
use serde_json::Value;

use crate::bounds::Bounds;
use crate::media::Media;
use crate::{Error, Prompt, Request, Result, Text, ToolChoice};

/// A prompt as tokens, from which any number of replies can start.
#[derive(Clone, Default)]
pub struct Encoded {
    pub(crate) tokens: Vec<u32>,
    /// Whether they were given as ids.
    pub(crate) is_verbatim: bool,
    /// Whether the reply starts an answer of its own, and does not go on from text.
    pub(crate) starts_turn: bool,
    pub(crate) thinking: Thinking,
    /// The start of the answer, if the prompt holds it.
    pub(crate) written: String,
    /// Those that the model may call.
    pub(crate) tools: Vec<Tool>,
    /// None if the tools are described to a model that has no form of its own.
    pub(crate) native_form: Option<CallForm>,
}

impl Encoded {
    pub(crate) fn new(request: &Request, text: &Text, media: &Media, bounds: Option<Bounds>) -> Result<Self> {
        request.validate()?;
        let check_text = |text: &str| bounds.map_or(Ok(()), |bounds| bounds.check_text(text));
        let (may_be_long, mut chat) = match &request.prompt {
            Prompt::Chat(chat) => (bounds.map_or(Ok(false), |bounds| bounds.check_chat(chat))?, chat.clone()),
            Prompt::Tokens(tokens) => {
                return Ok(Self { tokens: tokens.clone(), is_verbatim: true, ..Self::default() });
            }
            Prompt::Raw(raw) => {
                check_text(raw)?;
                let options = EncodeOptions { add_bos: true, parse_special: true };
                return Ok(Self { tokens: text.tokenizer().encode(raw, options)?, ..Self::default() });
            }
        };
        chat.markers = media.markers(&request.attachments)?;
        let mut tools = Tool::list(&chat.tools).map_err(Error::from_text)?;
        match &request.tool_choice {
            ToolChoice::Auto | ToolChoice::Required => {}
            ToolChoice::None => (chat.tools, tools) = Default::default(),
            ToolChoice::Named(name) => {
                tools.retain(|tool| tool.name == *name);
                if tools.is_empty() {
                    return Err(Error::Invalid(format!(
                        "the tool choice names {name:?}, which is not among the tools; add it or name another"
                    )));
                }
            }
        }
        if let Some(think) = request.think {
            text.warn_without_reasoning_switch();
            chat.variables.insert("enable_thinking".into(), think.into());
        }
        let (template, support) = (text.template()?, text.tool_support()?);
        let chat = chat.adapted(support).map_err(Error::from_text)?;
        if may_be_long {
            match template.render(&chat, text.tokenizer()) {
                Ok(rendered) => check_text(&rendered)?,
                // Encoding has another way for a template that knows only text.
                Err(_) if !chat.markers.is_empty() => {}
                Err(error) => return Err(Error::from_text(error)),
            }
        }
        let prompt = match request.continue_assistant {
            true => template.encode_continuing(chat, text.tokenizer()),
            false => template.encode(&chat, text.tokenizer()),
        };
        let prompt = prompt.map_err(Error::from_text)?;
        let thinking = match prompt.opens_reasoning {
            true => Thinking::Open,
            false if template.has_reasoning() && !prompt.closes_reasoning => Thinking::Optional,
            false => Thinking::Never,
        };
        Ok(Self {
            tokens: prompt.tokens,
            is_verbatim: false,
            starts_turn: prompt.written.is_empty(),
            thinking,
            written: prompt.written,
            tools,
            native_form: support.offered,
        })
    }

    pub(crate) fn form(&self) -> CallForm {
        self.native_form.unwrap_or(CallForm::Tagged)
    }

    /// None if the reply needs no grammar. A model trained on its form of call is trusted with it.
    pub(crate) fn shape<'a>(&'a self, request: &Request, schema: Option<&'a Value>) -> Option<Shape<'a>> {
        let calls = (!self.tools.is_empty()).then(|| Calls {
            form: self.form(),
            tools: &self.tools,
            required: request.tool_choice != ToolChoice::Auto,
            // One that was not trained on the form would make the same call over and over.
            parallel: request.allows_several_calls() && self.native_form.is_some(),
        });
        let confines_calls = calls.is_some_and(|calls| calls.required || self.native_form.is_none());
        let shape = Shape { thinking: self.thinking, schema, calls, written: &self.written };
        (schema.is_some() || confines_calls).then_some(shape)
    }
}
