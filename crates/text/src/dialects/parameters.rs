//! Arguments that each stand between tags, with nothing quoted or escaped. Only the schema tells their types.

use serde_json::Value;

use crate::grammar::keywords::{self, Property};
use crate::grammar::{Lark, Offer, literal};
use crate::reply::call::Call;
use crate::reply::json::{self, quote};
use crate::reply::reader::{Mismatch, Read, Reader, require};
use crate::reply::types::Kind;

/// As the last word for [`is_next`], it stands for the end of a reply that the model finished.
pub(super) const END: &str = "";
const MAX_DEPTH: usize = 16;

/// The tags of one dialect.
pub(super) trait Markup {
    /// What stands on both sides of a value, and is no part of it.
    const PADDING: &str;
    /// What closes a value under a grammar.
    const END: &str;
    /// A pattern for what a grammar keeps out of a text.
    const NOT_IN_TEXT: &str;

    /// Passes all that opens the next value, if there is one.
    async fn key(reader: &mut Reader) -> Read<Option<String>>;
    /// Judges the tag that is next in the value that began at `start`. It passes a closing tag, and markup that is text.
    async fn ends_value(reader: &mut Reader, call: &Call<'_>, key: &str, start: usize) -> Read<bool>;
    fn key_rule(name: &str) -> String;
}

/// Whether one of `words` comes after white space, which is not passed.
pub(super) async fn is_next(reader: &mut Reader, words: &[&str]) -> bool {
    let start = reader.at;
    reader.blank().await;
    let is_next = match words {
        [words @ .., END] => reader.sees_any(words).await || reader.is_finished().await,
        _ => reader.sees_any(words).await,
    };
    reader.at = start;
    is_next
}

pub(super) async fn read<M: Markup>(reader: &mut Reader, call: &mut Call<'_>) -> Read {
    // Which variant of a union is meant shows only at the end, and with it the types.
    let streams = !call.types.is_union();
    let mut members = Vec::<(String, String)>::new();
    while let Some(key) = M::key(reader).await? {
        if let Some((_, first)) = members.iter().find(|(known, _)| *known == key) {
            require(value::<M>(reader, call, &key, false).await?.0 == *first)?;
            continue;
        }
        if streams {
            write_key(reader, &key, members.is_empty());
        }
        call.begin(reader, &key);
        let types = call.types.property(&key);
        let is_text = streams && types.allows_only(&[Kind::String, Kind::Null]) && !types.has_format();
        let (text, written) = value::<M>(reader, call, &key, is_text).await?;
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
async fn value<M: Markup>(
    reader: &mut Reader,
    call: &Call<'_>,
    key: &str,
    is_text: bool,
) -> Read<(String, usize)> {
    reader.take(M::PADDING).await;
    let (start, mut written) = (reader.at, 0);
    let text = |reader: &Reader, end: usize| {
        let text = &reader.text[start..end];
        text.strip_suffix(M::PADDING).unwrap_or(text).len()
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
            true => reader.take(M::END).await,
            false => M::ends_value(reader, call, key, start).await?,
        };
        if ends {
            return Ok((reader.text[start..][..text(reader, end)].into(), written));
        }
        reader.at = reader.at.max(end + 1);
    }
}

/// `None` if this form cannot hold the schema.
pub(super) fn rule<M: Markup>(
    lark: &mut Lark,
    offer: &Offer,
    schema: &Value,
    depth: usize,
) -> Option<String> {
    let keywords = offer.resolved(schema).filter(|_| depth < MAX_DEPTH)?;
    if let Some(choices) = keywords::choices(&keywords) {
        let rules = choices.iter().map(|choice| rule::<M>(lark, offer, choice, depth + 1));
        return Some(format!("({})", rules.collect::<Option<Vec<_>>>()?.join(" | ")));
    }
    let mut parameters = Vec::new();
    for Property { name, schema, is_required } in keywords::properties(&keywords)? {
        let head = M::key_rule(name);
        let value = value_rule::<M>(lark, offer, schema, depth)?;
        parameters.push(format!("({head} {value}){}", if is_required { "" } else { "?" }));
    }
    Some(parameters.join(" "))
}

/// With the tag that closes it.
fn value_rule<M: Markup>(lark: &mut Lark, offer: &Offer, schema: &Value, depth: usize) -> Option<String> {
    let keywords = offer.resolved(schema).filter(|_| depth < MAX_DEPTH)?;
    if let Some(choices) = keywords::choices(&keywords) {
        let rules = choices.iter().map(|choice| value_rule::<M>(lark, offer, choice, depth + 1));
        return Some(format!("({})", rules.collect::<Option<Vec<_>>>()?.join(" | ")));
    }
    let end = quote(&[M::PADDING, M::END].concat());
    if keywords.is_empty() {
        return value_rule::<M>(lark, offer, &serde_json::json!({ "type": "string" }), depth + 1);
    }
    // A model that drops the closing tag must be stopped before it writes the next one.
    if let Some(text) = keywords::text(&keywords, M::NOT_IN_TEXT) {
        // The parser takes the first closing tag that ends a line, so the text must not end in one either.
        let text = format!("(({text}) & ~/(?s:.*){}/)", literal(M::END.trim_end()));
        let is_free = keywords::is_only(&keywords, "string", &[]);
        let is_optional = is_free && !M::PADDING.is_empty();
        let end = if is_optional { format!("{}? {}", quote(M::PADDING), quote(M::END)) } else { end };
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
