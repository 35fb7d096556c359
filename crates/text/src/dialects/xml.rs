//! Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=key>text</parameter></function></tool_call>`,
//! with each tag on a line of its own.
//!
//! Nothing in a value is escaped, and models drop closing tags. So a tag ends a value only if what follows it fits.

use super::hermes::{self, CLOSE, OPEN};
use super::parameters::{self, END, Markup, is_next};
use super::{Dialect, GENERIC};
use crate::Tool;
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::{Call, Framing, json_calls};
use crate::reply::json::quote;
use crate::reply::reader::{Read, Reader, require};

const FUNCTION: &str = "<function=";
/// Models that have seen other agents' prompts also write `<function name="f">`.
const NAMED_FUNCTION: &str = "<function name=";
const END_FUNCTION: &str = "</function>";
/// These two lack their last character, since that varies.
const PARAMETER: &str = "<parameter";
const END_PARAMETER: &str = "</parameter";
const USUAL_PARAMETER: &str = "<parameter=";
const OPENERS: [&str; 3] = [OPEN, FUNCTION, NAMED_FUNCTION];

pub(super) const XML: Dialect = Dialect {
    name: "XML",
    spellings: &["<tool_call><function=probe><parameter=key>value</parameter></function></tool_call>"],
    openers: &OPENERS,
    read: |reader, tools| Box::pin(read(reader, tools)),
    grammar,
    ..*GENERIC
};

pub(super) async fn read(reader: &mut Reader, tools: &[Tool]) -> Read {
    while reader.word(OPEN).await {}
    reader.blank().await;
    if reader.sees_any(&["{", "["]).await {
        json_calls(reader, tools, Framing::Tagged).await?;
    } else {
        function(reader, tools).await?;
        while is_next(reader, &[FUNCTION, NAMED_FUNCTION]).await {
            function(reader, tools).await?;
        }
    }
    while reader.word(CLOSE).await || reader.word(END_FUNCTION).await {}
    Ok(())
}

/// The name in `<function=NAME>` or `<parameter name="NAME">`.
async fn head(reader: &mut Reader, tag: &str) -> Read<String> {
    require(reader.word(tag).await && (reader.take("=").await || reader.take(" name=").await))?;
    let name = reader.span(|next| !"<>\n".contains(next)).await;
    require(reader.take(">").await || reader.sees("\n").await)?;
    Ok(name.trim().trim_matches(['"', '\'']).into())
}

async fn function(reader: &mut Reader, tools: &[Tool]) -> Read {
    // A grammar watches for the usual spelling only.
    let is_usual = is_next(reader, &[FUNCTION]).await;
    let mut call = Call::new(tools, &head(reader, "<function").await?)?;
    require(is_usual || !call.tool.strict)?;
    if is_next(reader, &["{"]).await {
        call.arguments(reader).await?;
    } else {
        parameters::read::<Xml>(reader, &mut call).await?;
    }
    require(reader.word(END_FUNCTION).await || is_next(reader, &[CLOSE, OPEN, END]).await)?;
    call.finish(reader)
}

struct Xml;

impl Markup for Xml {
    const PADDING: &str = "\n";
    const END: &str = "</parameter>\n";
    const NOT_IN_TEXT: &str = r"<\/parameter>\n|\n<parameter=|\n<\/function>";

    async fn key(reader: &mut Reader) -> Read<Option<String>> {
        match is_next(reader, &[PARAMETER]).await {
            true => head(reader, PARAMETER).await.map(Some),
            false => Ok(None),
        }
    }

    async fn ends_value(reader: &mut Reader, call: &Call<'_>, key: &str, start: usize) -> Read<bool> {
        let (tag, starts_line) = (reader.at, reader.starts_line());
        let own_close = format!("</{key}>");
        let is_own_close =
            reader.sees(&own_close).await && !reader.text[start..tag].contains(&format!("<{key}"));
        if is_own_close && reader.take(&own_close).await || reader.take(END_PARAMETER).await {
            reader.take(">").await;
            while starts_line && reader.word("</parameter>").await {}
            let ends = is_next(reader, &[PARAMETER, END_FUNCTION, CLOSE, OPEN, END]).await;
            reader.at = if ends { reader.at } else { tag };
            return Ok(ends);
        }
        let is_dropped = if reader.sees_any(&OPENERS).await {
            // A call inside a value is an example if the value is closed. If not, the model began again.
            require(skip_to_close(reader, None).await)?;
            false
        } else if reader.sees(PARAMETER).await {
            // Files in XML have such tags too, though never with `=` straight after the name.
            let (is_usual, is_expected) =
                (reader.sees(USUAL_PARAMETER).await, is_expected(reader, call).await);
            is_usual && is_expected
                || !skip_to_close(reader, Some(call)).await && (is_expected || is_usual && starts_line)
        } else if reader.take(END_FUNCTION).await || reader.take(CLOSE).await {
            let is_last = is_next(reader, &[CLOSE, OPEN, FUNCTION, END]).await;
            reader.at = tag;
            is_last
        } else {
            false
        };
        // A closing tag further up was the value's own after all, and what followed it belongs nowhere.
        let count = |tag_start| reader.text[start..tag].matches(tag_start).count();
        require(!is_dropped || count(END_PARAMETER) <= count(PARAMETER)).map(|()| is_dropped)
    }

    fn key_rule(name: &str) -> String {
        quote(&format!("<parameter={name}>\n"))
    }
}

/// Whether the tag that is next opens a parameter that `call` has yet to get.
async fn is_expected(reader: &mut Reader, call: &Call<'_>) -> bool {
    let tag = reader.at;
    let key = head(reader, PARAMETER).await;
    reader.at = tag;
    key.is_ok_and(|key| call.types.lists_property(&key) && !call.keys.contains(&key))
}

/// Goes past nested parameters to the tag that closes the value, if there is one before `call`'s next parameter.
async fn skip_to_close(reader: &mut Reader, call: Option<&Call<'_>>) -> bool {
    let (start, mut depth) = (reader.at, 0_usize);
    while reader.skip_to(&[PARAMETER, END_PARAMETER]).await {
        let tag = reader.at;
        if reader.sees(END_PARAMETER).await {
            let Some(outer) = depth.checked_sub(1) else { return true };
            depth = outer;
        } else if let Some(call) = call
            && reader.sees(USUAL_PARAMETER).await
            && is_expected(reader, call).await
        {
            break;
        } else {
            reader.next().await;
            let closes_itself = reader.span(|next| !"<>".contains(next)).await.ends_with('/');
            depth += usize::from(!closes_itself);
        }
        reader.at = tag + 1;
    }
    reader.at = start;
    false
}

fn grammar(lark: &mut Lark, offers: &[Offer]) -> Vec<Entry> {
    let function = lark.any_of(offers, |lark, offer| {
        let head = quote(&format!("{}>\n", offer.name));
        let Some(schema) = &offer.schema else {
            return format!("{head} {}", lark.lazy(r"/(?s:.*)<\/function>/"));
        };
        // Where parameters cannot hold the schema, JSON stands in their place.
        let rule = parameters::rule::<Xml>(lark, offer, schema, 0);
        let rule = rule.unwrap_or_else(|| lark.arguments(offer) + r#" "\n""#);
        format!("{head} {rule} {}", quote(END_FUNCTION))
    });
    let [head, tail] = [format!("\n{FUNCTION}"), format!("\n{CLOSE}")].map(|text| quote(&text));
    let call = lark.rule(&format!("{head} {function} {tail}"));
    vec![hermes::tagged(lark, &call), Entry { opener: FUNCTION, rule: function }]
}
