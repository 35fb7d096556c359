//! DeepSeek V3.1: `f<｜tool▁sep｜>{"key": "text"}`, with tags around each call and around all of them.

use serde_json::{Value, json};

use super::{Dialect, GENERIC};
use crate::Tool;
use crate::chat::Context;
use crate::chat::python::to_json;
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::Call;
use crate::reply::json::quote;
use crate::reply::reader::{Read, Reader, require};
use crate::tools::function;

const OPEN: &str = "<｜tool▁calls▁begin｜>";
const CLOSE: &str = "<｜tool▁calls▁end｜>";
const BEGIN: &str = "<｜tool▁call▁begin｜>";
const END: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";

pub(super) const DEEPSEEK: Dialect = Dialect {
    name: "DeepSeek",
    spellings: &[r#"<｜tool▁call▁begin｜>probe<｜tool▁sep｜>{"key":"value"}<｜tool▁call▁end｜>"#],
    openers: &[OPEN],
    tags: &[OPEN, CLOSE, BEGIN, END, SEPARATOR],
    has_token_tags: true,
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar,
    fill: show_tools,
    ..*GENERIC
};

async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
    require(reader.take(OPEN).await && reader.word(BEGIN).await)?;
    loop {
        let mut call = Call::new(tools, &reader.span(|next| !"<{\n".contains(next)).await)?;
        reader.word(SEPARATOR).await;
        call.arguments(reader).await?;
        require(reader.word(END).await || !reader.word(",").await)?;
        call.finish(reader)?;
        if !reader.word(BEGIN).await {
            reader.word(CLOSE).await;
            return Ok(());
        }
    }
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let [begin, separator, end] = [BEGIN, SEPARATOR, END].map(|tag| lark.tag(tag));
    let call = lark.any_of(offers, |lark, offer| {
        format!("{begin} {} {separator} {} {end}", quote(offer.name), lark.arguments(offer))
    });
    vec![Entry { opener: OPEN, rule: format!("{} {}", lark.calls(&call, ""), lark.tag(CLOSE)) }]
}

/// Its template writes calls, and leaves the tools to the system's message. The headings are the model card's.
fn show_tools(context: &mut Context, template: &str) {
    let is_left_out = template.contains(OPEN) && !template.contains("tools");
    let Some(tools) = context["tools"].as_array().filter(|_| is_left_out) else { return };
    let listed = String::from_iter(tools.iter().map(function).map(|tool| {
        let [name, description] = ["name", "description"].map(|key| tool[key].as_str().unwrap_or_default());
        format!("\n### {name}\nDescription: {description}\n\nParameters: {}\n", to_json(&tool["parameters"]))
    }));
    let guide = format!(
        "## Tools\n{listed}\nCall them in exactly this form, with the arguments as JSON:\n\
         {OPEN}{BEGIN}name{SEPARATOR}arguments{END}{CLOSE}"
    );
    if let Value::Array(messages) = &mut context["messages"] {
        let after_system = messages.iter().take_while(|message| message["role"] == "system").count();
        messages.insert(after_system, json!({ "role": "system", "content": guide }));
    }
}
