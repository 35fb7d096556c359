//! What a chat template takes and shows, learnt by rendering made-up conversations.

use serde_json::{Value, json};

use crate::dialects::{self, Dialect, hermes};
use crate::{Chat, ChatTemplate, Error, Result, Tokenizer};

const DESCRIPTION: &str = "Sounds_the_depth";

/// What a template asks of a conversation. It would refuse one that differs, or drop some of its text.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Quirks {
    /// How it writes calls, if Pewter reads that form and the template also describes any tools.
    pub dialect: Option<&'static Dialect>,
    /// It has no dialect only because it leaves out earlier calls, and it asks for Hermes's form, as SmolLM3's does.
    pub lists_tools: bool,
    pub no_system: bool,
    /// It shows the system's message only in a conversation that ends with the user.
    pub no_lasting_system: bool,
    /// It does not show one in its place after the first message.
    pub no_late_system: bool,
    pub needs_user: bool,
    pub needs_user_first: bool,
    /// It takes no two turns of one role in a row, nor the user straight after a call or a result.
    pub needs_alternation: bool,
    pub no_silent_assistant: bool,
    pub no_text_with_calls: bool,
    pub no_media_in_results: bool,
    /// It takes earlier reasoning only as a part of the content.
    pub needs_thinking_parts: bool,
    /// Each turn of the assistant must have reasoning, if only an empty one.
    pub needs_reasoning: bool,
}

impl ChatTemplate {
    /// Some models have another template for conversations with tools.
    pub(super) fn quirks(&self, has_tools: bool, tokenizer: &Tokenizer) -> Result<Quirks> {
        let known = &self.quirks[usize::from(has_tools)];
        if let Some(quirks) = known.get() {
            return Ok(*quirks);
        }
        let quirks = Probe { template: self, tokenizer, has_tools }.quirks()?;
        Ok(*known.get_or_init(|| quirks))
    }

    /// How its models call the tools that they are offered, if Pewter reads that.
    pub fn dialect(&self, tokenizer: &Tokenizer) -> Result<Option<&'static Dialect>> {
        Ok(self.quirks(true, tokenizer)?.dialect)
    }
}

struct Probe<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    has_tools: bool,
}

impl Probe<'_> {
    fn quirks(mut self) -> Result<Quirks> {
        if self.render(conversation("u"))?.is_none() {
            // Nothing can be learnt of one that refuses even the plainest conversation.
            return Ok(Quirks::default());
        }
        let dialect = self.dialect()?;
        let lists_tools = dialect.is_none() && self.lists_tools()?;
        // Without a dialect, the template never sees a call.
        self.has_tools &= dialect.is_some() || lists_tools;
        let with_calls = |roles| Ok::<_, Error>(dialect.is_none() || self.shows(roles)?);
        let differs = |roles, at: usize, key: &str, value: Value| {
            let mut messages = conversation(roles);
            let plain = self.render(messages.clone())?;
            messages[at][key] = value;
            Ok::<_, Error>(self.render(messages)?.filter(|text| Some(text) != plain.as_ref()))
        };
        let picture = json!([{ "type": "image" }, { "type": "text", "text": text(2) }]);
        let parts =
            json!([{ "type": "thinking", "thinking": DESCRIPTION }, { "type": "text", "text": text(1) }]);
        let mut unreasoned = conversation("uau");
        unreasoned[1]["reasoning_content"].take();
        let has_thought = |text: String| text.matches(DESCRIPTION).count() > usize::from(self.has_tools);
        Ok(Quirks {
            dialect,
            lists_tools,
            needs_reasoning: self.render(unreasoned)?.is_none(),
            no_system: !self.shows("su")?,
            no_lasting_system: !self.shows("sua")?,
            no_late_system: !(self.shows("ssuasu")? && self.shows("uaus")? && with_calls("ucrs")?),
            needs_user: !(self.shows("s")? && with_calls("scr")?),
            needs_user_first: !(self.shows("au")? && self.shows("sau")? && with_calls("cru")?),
            needs_alternation: !(self.shows("uuaau")? && with_calls("ucrucu")?),
            no_silent_assistant: differs("uau", 1, "content", "".into())?.is_none(),
            no_text_with_calls: differs("ucr", 1, "content", "Wait.".into())?.is_none(),
            no_media_in_results: dialect.is_some_and(|dialect| !dialect.has_result_messages)
                || differs("ucr", 2, "content", picture)?.is_none(),
            needs_thinking_parts: differs("uau", 1, "content", parts)?.is_some_and(|text| {
                text.contains(self.template.reasoning_tags(self.tokenizer).close) && has_thought(text)
            }),
        })
    }

    fn dialect(&self) -> Result<Option<&'static Dialect>> {
        let Some(rendered) = self.render(conversation("ucr"))? else { return Ok(None) };
        let text = String::from_iter(rendered.split_whitespace()).replace(&text(1), "value");
        let is_written = |dialect: &&Dialect| dialect.spellings.iter().any(|call| text.contains(call));
        // A grammar names such tags as tokens.
        let has_tokens = |dialect: &&Dialect| {
            !dialect.has_token_tags || self.tokenizer.added_token(dialect.openers[0]).is_some()
        };
        let describes = !self.has_tools || text.contains(DESCRIPTION);
        Ok(dialects::DIALECTS.into_iter().find(is_written).filter(has_tokens).filter(|_| describes))
    }

    fn lists_tools(&self) -> Result<bool> {
        let Some(rendered) = self.render(conversation("uc"))? else { return Ok(false) };
        let squeezed = String::from_iter(rendered.split_whitespace());
        let asks_for_hermes = squeezed.contains(&format!("{}{{\"name\":", hermes::OPEN));
        Ok(asks_for_hermes && rendered.contains(DESCRIPTION) && !rendered.contains(&text(1)))
    }

    /// Whether each message's text is there, in order, and the tool's too.
    fn shows(&self, roles: &str) -> Result<bool> {
        let Some(rendered) = self.render(conversation(roles))? else { return Ok(false) };
        // Some templates show only results that a dialect has moved.
        let spoken = roles.char_indices().filter(|(_, role)| *role != 'r');
        let places = Vec::from_iter(spoken.map(|(index, _)| rendered.find(&text(index))));
        Ok(!places.contains(&None)
            && places.is_sorted()
            && (!self.has_tools || rendered.contains(DESCRIPTION)))
    }

    /// `None` if the template fails. A failure of the system says nothing of the template, so it is an error.
    fn render(&self, messages: Vec<Value>) -> Result<Option<String>> {
        let properties = json!({ "key": { "type": "string", "description": "Where." } });
        let parameters = json!({ "type": "object", "properties": properties, "required": ["key"] });
        let function = json!({ "name": "probe", "description": DESCRIPTION, "parameters": parameters });
        let tools =
            Vec::from_iter(self.has_tools.then(|| json!({ "type": "function", "function": function })));
        match self.template.render(&Chat { messages, tools, ..Chat::default() }, self.tokenizer) {
            Err(error @ Error::Unavailable(_)) => Err(error),
            rendered => Ok(rendered.ok()),
        }
    }
}

fn text(index: usize) -> String {
    format!("Line_{index}_of_the_probe")
}

/// A message for each letter: of the system, the user or the assistant, a call or a result.
fn conversation(roles: &str) -> Vec<Value> {
    let call = |index| {
        let function = json!({ "name": "probe", "arguments": { "key": text(index) } });
        json!({ "id": "call00001", "type": "function", "function": function })
    };
    let message = |(index, role)| match role {
        's' => json!({ "role": "system", "content": text(index) }),
        'u' => json!({ "role": "user", "content": text(index) }),
        'a' => json!({ "role": "assistant", "content": text(index), "reasoning_content": "" }),
        'c' => {
            json!({ "role": "assistant", "content": "", "reasoning_content": "", "tool_calls": [call(index)] })
        }
        _ => json!({ "role": "tool", "tool_call_id": "call00001", "name": "probe", "content": text(index) }),
    };
    roles.char_indices().map(message).collect()
}
