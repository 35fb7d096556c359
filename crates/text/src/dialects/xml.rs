//! Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=key>text</parameter></function></tool_call>`,
//! with each tag on a line of its own.
//!
//! Nothing in a value is escaped, and models drop closing tags. So a tag ends a value only if what follows it fits.

use serde_json::Value;

use super::hermes::{self, CLOSE, OPEN};
use super::{Dialect, GENERIC};
use crate::Tool;
use crate::grammar::keywords::{self, Property};
use crate::grammar::{Entry, Lark, Offer};
use crate::reply::call::{Call, Framing, json_calls};
use crate::reply::json::{self, quote};
use crate::reply::reader::{Mismatch, Read, Reader, require};
use crate::reply::types::Kind;

const FUNCTION: &str = "<function=";
/// Models that have seen other agents' prompts also write `<function name="f">`.
const NAMED_FUNCTION: &str = "<function name=";
const END_FUNCTION: &str = "</function>";
/// These two lack their last character, since that varies.
const PARAMETER: &str = "<parameter";
const END_PARAMETER: &str = "</parameter";
const USUAL_PARAMETER: &str = "<parameter=";
const OPENERS: [&str; 3] = [OPEN, FUNCTION, NAMED_FUNCTION];
/// As the last word for [`is_next`], it stands for the end of a reply that the model finished.
const END: &str = "";
const MAX_DEPTH: usize = 16;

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

/// Whether one of `words` comes after white space, which is not passed.
async fn is_next(reader: &mut Reader, words: &[&str]) -> bool {
    let start = reader.at;
    reader.blank().await;
    let is_next = match words {
        [words @ .., END] => reader.sees_any(words).await || reader.is_finished().await,
        _ => reader.sees_any(words).await,
    };
    reader.at = start;
    is_next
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
        parameters(reader, &mut call).await?;
    }
    require(reader.word(END_FUNCTION).await || is_next(reader, &[CLOSE, OPEN, END]).await)?;
    call.finish(reader)
}

async fn parameters(reader: &mut Reader, call: &mut Call<'_>) -> Read {
    // Which variant of a union is meant shows only at the end, and with it the types.
    let streams = !call.types.is_union();
    let mut members = Vec::<(String, String)>::new();
    while is_next(reader, &[PARAMETER]).await {
        let key = head(reader, PARAMETER).await?;
        if let Some((_, first)) = members.iter().find(|(known, _)| *known == key) {
            require(value(reader, call, &key, false).await?.0 == *first)?;
            continue;
        }
        if streams {
            write_key(reader, &key, members.is_empty());
        }
        call.begin(reader, &key);
        let types = call.types.property(&key);
        let is_text = streams && types.allows_only(&[Kind::String, Kind::Null]) && !types.has_format();
        let (text, written) = value(reader, call, &key, is_text).await?;
        if written > 0 {
            reader.out.write_escaped(&text[written..]);
            reader.out.write("\"");
        } else if streams {
            reader.out.write(&json::typed(&text, &types)?);
        }
        members.push((key, text));
    }
    if !streams {
        let types = call.types.narrowed(&members);
        for (index, (key, text)) in members.iter().enumerate() {
            write_key(reader, key, index == 0);
            reader.out.write(&json::typed(text, &types.property(key))?);
        }
    }
    Ok(())
}

fn write_key(reader: &mut Reader, key: &str, is_first: bool) {
    reader.out.write(&format!("{}{}:", if is_first { "{" } else { "," }, quote(key)));
}

/// Reads a value with its closing tag. With `is_text` it is written as it comes, and the result says how far.
async fn value(reader: &mut Reader, call: &Call<'_>, key: &str, is_text: bool) -> Read<(String, usize)> {
    reader.take("\n").await;
    let (start, mut written) = (reader.at, 0);
    let text = |reader: &Reader, end: usize| {
        let text = &reader.text[start..end];
        text.strip_suffix('\n').unwrap_or(text).len()
    };
    loop {
        while reader.text_before(&["<"]).await.is_some() {
            let sure = &reader.text[start..][..text(reader, reader.at)];
            // A short one may be a null.
            if is_text && (written > 0 || sure.trim().len() > "null".len()) {
                let more = sure[written..].to_owned();
                reader.out.write(if written == 0 { "\"" } else { "" });
                reader.out.write_escaped(&more);
                written += more.len();
            }
        }
        let end = reader.at;
        reader.peek().await.ok_or(Mismatch)?;
        let ends = match call.tool.strict {
            true => reader.take("</parameter>\n").await,
            false => ends_value(reader, call, key, start).await?,
        };
        if ends {
            return Ok((reader.text[start..][..text(reader, end)].into(), written));
        }
        reader.at = reader.at.max(end + 1);
    }
}

/// Judges the tag that is next in the value that began at `start`. It passes a closing tag, and markup that is text.
async fn ends_value(reader: &mut Reader, call: &Call<'_>, key: &str, start: usize) -> Read<bool> {
    let (tag, starts_line) = (reader.at, reader.starts_line());
    let own_close = format!("</{key}>");
    let is_own_close = reader.sees(&own_close).await && !reader.text[start..tag].contains(&format!("<{key}"));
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
        let (is_usual, is_expected) = (reader.sees(USUAL_PARAMETER).await, is_expected(reader, call).await);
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
        let rule = parameters_rule(lark, offer, schema, 0);
        let rule = rule.unwrap_or_else(|| lark.arguments(offer) + r#" "\n""#);
        format!("{head} {rule} {}", quote(END_FUNCTION))
    });
    let [head, tail] = [format!("\n{FUNCTION}"), format!("\n{CLOSE}")].map(|text| quote(&text));
    let call = lark.rule(&format!("{head} {function} {tail}"));
    vec![hermes::tagged(lark, &call), Entry { opener: FUNCTION, rule: function }]
}

/// `None` if this form cannot hold the schema.
fn parameters_rule(lark: &mut Lark, offer: &Offer, schema: &Value, depth: usize) -> Option<String> {
    let keywords = offer.resolved(schema).filter(|_| depth < MAX_DEPTH)?;
    if let Some(choices) = keywords::choices(&keywords) {
        let rules = choices.iter().map(|choice| parameters_rule(lark, offer, choice, depth + 1));
        return Some(format!("({})", rules.collect::<Option<Vec<_>>>()?.join(" | ")));
    }
    let mut parameters = Vec::new();
    for Property { name, schema, is_required } in keywords::properties(&keywords)? {
        let head = quote(&format!("<parameter={name}>\n"));
        let value = value_rule(lark, offer, schema, depth)?;
        parameters.push(format!("({head} {value}){}", if is_required { "" } else { "?" }));
    }
    Some(parameters.join(" "))
}

/// With the tag that closes it.
fn value_rule(lark: &mut Lark, offer: &Offer, schema: &Value, depth: usize) -> Option<String> {
    let keywords = offer.resolved(schema).filter(|_| depth < MAX_DEPTH)?;
    if let Some(choices) = keywords::choices(&keywords) {
        let rules = choices.iter().map(|choice| value_rule(lark, offer, choice, depth + 1));
        return Some(format!("({})", rules.collect::<Option<Vec<_>>>()?.join(" | ")));
    }
    let end = quote("\n</parameter>\n");
    if keywords.is_empty() {
        return value_rule(lark, offer, &serde_json::json!({ "type": "string" }), depth + 1);
    }
    // A model that drops the closing tag must be stopped before it writes the next one.
    if let Some(text) = keywords::text(&keywords, r"<\/parameter>\n|\n<parameter=|\n<\/function>") {
        // The parser takes the first closing tag that ends a line, so the text must not end in one either.
        let text = format!(r"(({text}) & ~/(?s:.*)<\/parameter>/)");
        let is_free = keywords::is_only(&keywords, "string", &[]);
        let end = if is_free { r"/\n?<\/parameter>\n/" } else { &end };
        return Some(lark.terminal(&format!("{text} {end}")));
    }
    match keywords.get("type").and_then(Value::as_str) {
        Some("null") => Some(lark.terminal(&format!(r#"("null" | "None") {end}"#))),
        Some("boolean") if keywords.len() == 1 => Some(lark.terminal(&format!("/[Tt]rue|[Ff]alse/ {end}"))),
        // A string in JSON would keep its quotes, unless it has a format.
        Some("string") if !keywords.contains_key("format") => None,
        None if keywords.get("const").is_none_or(Value::is_string) => None,
        _ => Some(format!("{} {end}", lark.json(offer, schema)?)),
    }
}
