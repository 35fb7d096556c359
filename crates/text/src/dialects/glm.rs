//! GLM-4.5 and later: `<tool_call>f<arg_key>key</arg_key><arg_value>text</arg_value></tool_call>`. Up to 4.6 each
//! tag has a line of its own.

use super::hermes::{CLOSE, OPEN};
use super::parameters::{self, END, Markup, is_next};
use super::{Dialect, GENERIC};
use crate::Tool;
use crate::grammar::{Entry, Lark, Offer, literal};
use crate::reply::call::{Call, Framing, json_calls};
use crate::reply::json::quote;
use crate::reply::reader::{Read, Reader, require};

const KEY: [&str; 2] = ["<arg_key>", "</arg_key>"];
const VALUE: [&str; 2] = ["<arg_value>", "</arg_value>"];

pub(super) const GLM: Dialect = Dialect {
    name: "GLM",
    spellings: &["<tool_call>probe<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>"],
    tags: &[KEY[0], KEY[1], VALUE[0], VALUE[1]],
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar,
    ..*GENERIC
};

async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
    require(reader.take(OPEN).await)?;
    if is_next(reader, &["{"]).await {
        json_calls(reader, tools, Framing::Tagged).await?;
        reader.word(CLOSE).await;
        return Ok(());
    }
    reader.blank().await;
    let mut call = Call::new(tools, &reader.span(|next| !"<{\n".contains(next)).await)?;
    if is_next(reader, &["{"]).await {
        call.arguments(reader).await?;
    } else {
        parameters::read::<Glm>(reader, &mut call).await?;
    }
    require(reader.word(CLOSE).await || is_next(reader, &[OPEN, END]).await)?;
    call.finish(reader)
}

struct Glm;

impl Markup for Glm {
    const PADDING: &str = "";
    const END: &str = VALUE[1];
    const NOT_IN_TEXT: &str = r"<\/arg_value>|<arg_key>";

    async fn key(reader: &mut Reader) -> Read<Option<String>> {
        if !reader.word(KEY[0]).await {
            return Ok(None);
        }
        let key = reader.span(|next| next != '<').await;
        require(reader.take(KEY[1]).await && reader.word(VALUE[0]).await)?;
        Ok(Some(key.trim().into()))
    }

    async fn ends_value(reader: &mut Reader, _: &Call<'_>, _: &str, _: usize) -> Read<bool> {
        // The value before it has lost its closing tag, so its end is not known.
        require(!reader.sees(KEY[0]).await)?;
        Ok(reader.take(Self::END).await && is_next(reader, &[KEY[0], CLOSE, OPEN, END]).await)
    }

    fn key_rule(name: &str) -> String {
        format!(r"/\n?{}\n?{}/", literal(&[KEY[0], name, KEY[1]].concat()), VALUE[0])
    }
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let close = format!(r"\n?{}", literal(CLOSE));
    let call = lark.any_of(offers, |lark, offer| {
        let rest = match &offer.schema {
            Some(schema) => {
                let rule = parameters::rule::<Glm>(lark, offer, schema, 0);
                format!("{} /{close}/", rule.unwrap_or_else(|| lark.arguments(offer)))
            }
            None => lark.lazy(&format!(r"/(\n?{}(?s:.*))?{close}/", KEY[0])),
        };
        format!("{} {rest}", quote(offer.name))
    });
    vec![Entry { opener: OPEN, rule: lark.calls(&call, &format!(r"/\n?{OPEN}/")) }]
}
