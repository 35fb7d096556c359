//! From a request to its tokens, and to what its reply may be.

use pewter_text::{
    Calls, Chat, Dialect, EncodeOptions, Expected, GENERIC, ReasoningTags, Shape, Thinking, Tool,
};
use serde_json::{Value, json};

use crate::bounds::Bounds;
use crate::media::Expansion;
use crate::{Attachment, Effort, Error, MediaKind, Prompt, Request, Result, TextModel, ToolChoice};

/// The variable in which some templates take an effort.
const EFFORT: &str = "reasoning_effort";

/// A prompt as tokens, from which any number of replies can start.
#[derive(Clone, Default)]
pub struct Encoded {
    pub(crate) tokens: Vec<u32>,
    /// Those that the model is shown.
    pub(crate) attachments: Vec<Attachment>,
    /// Whether they were given as ids.
    pub(crate) is_verbatim: bool,
    /// Whether its last message is a tool's result.
    pub(crate) follows_tool: bool,
    /// None unless the reply starts an answer of its own, and does not go on from text.
    pub(crate) reasoning: Option<&'static ReasoningTags>,
    pub(crate) thinking: Thinking,
    /// The most tokens of reasoning.
    pub(crate) think_budget: Option<usize>,
    /// The start of the answer, if the prompt holds it.
    written: String,
    /// Those that the model may call.
    tools: Vec<Tool>,
    /// None if the tools are described to a model that has no dialect of its own.
    dialect: Option<&'static Dialect>,
}

impl TextModel {
    /// The length of a request's prompt with its attachments, even one that the context has no room for.
    pub fn count_tokens(&self, request: &Request) -> Result<usize> {
        Ok(self.expand(&self.encode_within(request, None)?, None)?.len)
    }

    /// The same for a stranger's request, which is refused if it is far larger than any context.
    pub fn count_tokens_within_limits(&self, request: &Request) -> Result<usize> {
        let bounds = Some(Bounds::to_count(&self.engine));
        Ok(self.expand(&self.encode_within(request, bounds)?, bounds)?.len)
    }

    /// The part of [`Self::generate`] that replies to the same prompt can share.
    pub fn encode(&self, request: &Request) -> Result<Encoded> {
        self.check_generates()?;
        self.encode_within(request, Some(Bounds::to_run(&self.engine, 1)))
    }

    /// The tokens that the model would get for a request, with a placeholder for each row of its attachments.
    pub fn prompt_tokens(&self, request: &Request) -> Result<Vec<u32>> {
        let bounds = Some(Bounds::to_run(&self.engine, 0));
        let prompt = self.encode_within(request, bounds)?;
        let expansion = self.expand(&prompt, bounds)?;
        self.engine.check_length(expansion.len, 0).map(|()| expansion.tokens())
    }

    pub(crate) fn expand<'a>(&self, prompt: &'a Encoded, bounds: Option<Bounds>) -> Result<Expansion<'a>> {
        match &prompt.attachments[..] {
            // Ids may be any that the model has drawn, a placeholder among them.
            [] if prompt.is_verbatim => Ok(Expansion::unchanged(&prompt.tokens)),
            attachments => self.media.expand(&prompt.tokens, attachments, bounds),
        }
    }

    fn encode_within(&self, request: &Request, bounds: Option<Bounds>) -> Result<Encoded> {
        request.validate()?;
        let attachments = request.attachments.clone();
        match &request.prompt {
            Prompt::Chat(chat) => self.encode_chat(chat, request, bounds),
            Prompt::Tokens(tokens) => {
                Ok(Encoded { tokens: tokens.clone(), attachments, is_verbatim: true, ..Encoded::default() })
            }
            Prompt::Raw(raw) => {
                bounds.map_or(Ok(()), |bounds| bounds.check_text(raw))?;
                let options = EncodeOptions { add_bos: true, parse_special: true };
                let tokens = self.text.tokenizer.encode(raw, options)?;
                Ok(Encoded { tokens, attachments, ..Encoded::default() })
            }
        }
    }

    fn encode_chat(&self, chat: &Chat, request: &Request, bounds: Option<Bounds>) -> Result<Encoded> {
        let may_be_long = bounds.map_or(Ok(false), |bounds| bounds.check_chat(chat))?;
        let mut chat = chat.clone();
        let attachments = self.shown(&mut chat, &request.attachments);
        chat.markers = self.media.markers(&attachments)?;
        let tools = callable(&mut chat, &request.tool_choice)?;
        self.add_presets(&mut chat);
        let think_budget = self.set_reasoning(&mut chat, request)?;
        let (template, tokenizer) = (self.text.template()?, &self.text.tokenizer);
        let encode = |chat: Chat| {
            if let Some(bounds) = bounds.filter(|_| may_be_long) {
                match template.render(&chat, tokenizer).map(|rendered| bounds.check_text(&rendered)) {
                    Ok(Err(too_long)) => return Ok(Err(too_long)),
                    // Encoding has another way for a template that knows only text.
                    Err(error) if chat.markers.is_empty() => return Err(error),
                    _ => {}
                }
            }
            match request.continue_assistant {
                true => template.encode_continuing(chat, tokenizer).map(Ok),
                false => template.encode(&chat, tokenizer).map(Ok),
            }
        };
        let (prompt, dialect) = template.adapt(&chat, tokenizer, encode).map_err(Error::from_text)?;
        let (prompt, tags) = (prompt?, template.reasoning_tags(tokenizer));
        let thinking = match prompt.opens_reasoning {
            true => Thinking::Open(tags),
            false if template.has_reasoning() && !prompt.closes_reasoning => Thinking::Optional(tags),
            false => Thinking::Never,
        };
        Ok(Encoded {
            tokens: prompt.tokens,
            attachments,
            is_verbatim: false,
            follows_tool: chat.messages.last().is_some_and(|message| message["role"] == "tool"),
            reasoning: prompt.written.is_empty().then_some(tags),
            thinking,
            think_budget,
            written: prompt.written,
            tools,
            dialect,
        })
    }

    /// An agent cannot take a tool's result back, so what the model cannot be shown of one is put in words.
    fn shown(&self, chat: &mut Chat, attachments: &[Attachment]) -> Vec<Attachment> {
        let (mut shown, mut attachments) = (Vec::new(), attachments.iter());
        for message in &mut chat.messages {
            let is_result = message["role"] == "tool";
            let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
            for (part, attachment) in
                parts.filter(|part| MediaKind::of_part(part).is_some()).zip(&mut attachments)
            {
                if is_result && self.media.check(attachment).is_err() {
                    let kind = attachment.kind.part_type();
                    let text = format!("[The {kind} that was here could not be shown to you.]");
                    *part = json!({ "type": "text", "text": text });
                } else {
                    shown.push(attachment.clone());
                }
            }
        }
        shown.extend(attachments.cloned());
        shown
    }

    /// The system message and the examples that come with the model.
    fn add_presets(&self, chat: &mut Chat) {
        let is_system = |message: &&Value| message["role"] == "system" || message["role"] == "developer";
        let first = chat.messages.iter().take_while(is_system).count();
        if !chat.messages.is_empty() {
            let system = self.defaults.system.iter().filter(|_| first == 0).map(|text| ("system", text));
            let presets =
                system.chain(self.defaults.messages.iter().map(|(role, text)| (role.as_str(), text)));
            chat.messages
                .splice(first..first, presets.map(|(role, text)| json!({ "role": role, "content": text })));
        }
    }

    /// Tells the template what it can take, and returns the budget that sees to the rest.
    fn set_reasoning(&self, chat: &mut Chat, request: &Request) -> Result<Option<usize>> {
        let by_budget = request.think_budget.map(|tokens| tokens > 0);
        if let Some(think) = request.think.or(by_budget).or(request.effort.map(|_| true)) {
            chat.variables.insert("enable_thinking".into(), think.into());
        }
        if request.think == Some(true) {
            self.text.warn_if_it_cannot_reason();
        }
        let knows_effort = self.text.template()?.mentions(EFFORT);
        if let Some(effort) = request.effort.filter(|_| knows_effort) {
            chat.variables.insert(EFFORT.into(), effort.name().into());
        }
        // Some models reason whatever their template is told.
        let is_off = chat.variables.get("enable_thinking").is_some_and(|think| think == false);
        let by_effort = request.effort.filter(|_| !knows_effort).and_then(Effort::budget);
        Ok(is_off.then_some(0).or(request.think_budget).or(by_effort))
    }
}

/// The tools that the model may call. With the choice of none, it is not shown any.
fn callable(chat: &mut Chat, choice: &ToolChoice) -> Result<Vec<Tool>> {
    let mut tools = Tool::list(&chat.tools).map_err(Error::from_text)?;
    match choice {
        ToolChoice::Auto | ToolChoice::Required => {}
        ToolChoice::None => (chat.tools, tools) = Default::default(),
        ToolChoice::Named(name) => {
            tools.retain(|tool| tool.name == *name);
            require!(
                !tools.is_empty(),
                "the tool choice names {name:?}, which is not among the tools; add it or name another"
            );
        }
    }
    Ok(tools)
}

impl Encoded {
    /// A model trained on its dialect is trusted with it, unless a tool is strict.
    pub(crate) fn shape<'a>(&'a self, request: &Request, schema: Option<&'a Value>) -> Shape<'a> {
        let calls = (!self.tools.is_empty()).then(|| Calls {
            dialect: self.dialect.unwrap_or(GENERIC),
            tools: &self.tools,
            required: request.tool_choice != ToolChoice::Auto,
            // One that was not trained on the dialect would make the same call over and over.
            parallel: request.allows_several_calls() && self.dialect.is_some(),
            enforces_all: self.dialect.is_none() || schema.is_some(),
        });
        Shape { thinking: self.thinking, schema, calls, written: &self.written }
    }

    /// What the parser is to look for in a reply of that shape.
    pub(crate) fn expected(&self, shape: &Shape) -> Expected {
        let is_enforced = |tool| shape.calls.is_some_and(|calls| calls.enforces(tool));
        Expected {
            reasoning: self.reasoning,
            is_reasoning: matches!(self.thinking, Thinking::Open(_)),
            dialect: self.dialect.unwrap_or(GENERIC),
            tools: self.tools.iter().map(|tool| Tool { strict: is_enforced(tool), ..tool.clone() }).collect(),
            schema: shape.schema.cloned(),
        }
    }
}
