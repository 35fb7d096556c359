//! `/v1/responses`

mod store;
mod writer;

use std::sync::Arc;

use pewter_engine::MAX_ALTERNATIVES;
use serde_json::{Value, json};

pub(crate) use self::store::Store;
use self::writer::ResponseWriter;
use super::conversation::{self, Conversation};
use super::tools::{self, Name, SEARCH, Tools};
use super::{content, options};
use crate::error::Result;
use crate::fields::Fields;
use crate::job::Ask;

pub(super) fn translate(store: &Arc<Store>, fields: &mut Fields) -> Result<(Ask, ResponseWriter)> {
    let settings = writer::settings(fields);
    if !fields.peek("conversation").is_null() {
        return Err(fields.refuse_for("conversation", "previous_response_id"));
    }
    let (items, draft) = store.input(fields)?;
    let mut conversation = Conversation::new(fields)?;
    if let Some(instructions) = fields.take::<String>("instructions")?.filter(|text| !text.is_empty()) {
        conversation.push("system", instructions.into());
    }
    let (before, mut updates) = (conversation.len(), Vec::new());
    for mut item in items {
        if item.peek("type") == "configuration_update" {
            item.object("tools")?.map_or(Ok(()), |update| update_tools(&mut conversation.tools, update))?;
            updates.push(item);
        } else {
            add_item(&mut conversation, item)?;
        }
    }
    if conversation.len() == before {
        return Err(fields.invalid("input", "is missing or empty; give a string or at least one message"));
    }
    let tool_choice = conversation.tools.openai_choice(fields)?;

    let (mut request, tools) = conversation.request(fields)?;
    request.max_tokens = options::max_tokens(fields, "max_output_tokens")?;
    (request.continue_assistant, request.tool_choice) = (false, tool_choice);
    request.parallel_tool_calls = fields.take("parallel_tool_calls")?.unwrap_or(true);
    for settings in [&mut *fields].into_iter().chain(&mut updates) {
        options::reasoning(settings, &mut request)?;
        if let Some(mut text) = settings.object("text")? {
            request.format = options::format(&mut text, "format")?;
            text.finish()?;
        }
    }
    let include: Vec<String> = fields.take("include")?.unwrap_or_default();
    let is_included = include.iter().any(|name| name == "message.output_text.logprobs");
    let alternatives = fields.within("top_logprobs", 0..=MAX_ALTERNATIVES)?.unwrap_or(0);
    request.logprobs = (is_included || alternatives > 0).then_some(alternatives);
    Ok((options::ask(fields, request.into(), 1)?, ResponseWriter::new(settings, tools, draft)))
}

fn add_item(conversation: &mut Conversation, mut item: Fields) -> Result<()> {
    match item.take::<String>("type")?.as_deref().unwrap_or("message") {
        "message" => match conversation::role(&mut item, &["system", "developer", "user", "assistant"])? {
            "assistant" => {
                let text = content::text(&mut item, "content")?;
                conversation.say([text.ok_or_else(|| item.missing("content"))?]);
            }
            role => _ = conversation.push_content(role, &mut item)?,
        },
        "reasoning" => {
            let content = content::texts(&mut item, "content")?;
            conversation.think(if content.is_empty() {
                content::texts(&mut item, "summary")?
            } else {
                content
            });
        }
        kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
            let name = if kind == "tool_search_call" { Name::plain(SEARCH) } else { Name::read(&mut item)? };
            let arguments = match kind {
                "custom_tool_call" => tools::custom_arguments(&mut item)?,
                _ => conversation::arguments(&mut item, "arguments")?,
            };
            conversation.call(item.take("call_id")?, &name, arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            conversation.push_result(&mut item, "output", "call_id")?;
        }
        "tool_search_output" => {
            let found = json!({ "tools_found": conversation.tools.add_all(&mut item, "tools")? });
            conversation.push_result(&mut item, "output", "call_id")?["content"] = found.to_string().into();
        }
        "additional_tools" => drop(conversation.tools.add_all(&mut item, "tools")?),
        // To pass over one would be to answer without the conversation that it stands for.
        kind @ ("compaction" | "compaction_trigger") => {
            return Err(item.unsupported(
                "type",
                kind,
                "a summary in a message, as only OpenAI can read its own",
            ));
        }
        kind if kind.ends_with("_call") => conversation.say([content::in_words(kind, item)]),
        kind => _ = conversation.push("user", Value::from(content::in_words(kind, item))),
    }
    Ok(())
}

fn update_tools(tools: &mut Tools, mut update: Fields) -> Result<()> {
    if !update.peek("replace").is_null() {
        tools.withdraw_all()?;
    }
    for tool in update.objects("replace")?.chain(update.objects("add")?) {
        match tool? {
            tool if Tools::is_reference(&tool) => tools.set_offered(tool, true)?,
            tool => drop(tools.add(tool)?),
        }
    }
    update.objects("remove")?.try_for_each(|tool| tools.set_offered(tool?, false))
}
