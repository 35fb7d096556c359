//! Changes a template's tags before it is compiled.

use super::bounds::IS_SMALL;

/// `{% generation %}`, which marks the assistant's text for training, becomes a plain scope. Each `{% set %}` is
/// followed by a test of the value's size. Lines keep their numbers.
pub(super) fn rewritten(source: &str) -> String {
    let (mut output, mut rest) = (String::new(), source);
    while let Some((start, end)) = next_tag(rest) {
        output.push_str(&rest[..start]);
        let tag = &rest[start..end];
        rest = &rest[end..];
        let Some(statement) = statement(tag) else {
            output.push_str(tag);
            continue;
        };
        if matches!(statement, "generation" | "endgeneration") {
            output.push_str(&tag.replacen("generation", "with", 1));
        } else if let Some(targets) = targets(statement) {
            // The tag's own end comes last, since it decides on the white space that follows.
            let (head, tail) =
                tag.split_at(tag.len() - if tag[..tag.len() - 2].ends_with(SIGNS) { 3 } else { 2 });
            output.push_str(&format!("{head} %}}{{% if ({targets}) is {IS_SMALL} %}}{{% endif {tail}"));
        } else {
            let verbatim = if statement == "raw" { raw_len(rest) } else { 0 };
            output.extend([tag, &rest[..verbatim]]);
            rest = &rest[verbatim..];
        }
    }
    output + rest
}

/// What controls the white space around a tag.
const SIGNS: [char; 2] = ['-', '+'];

/// Where the first tag or comment starts and ends. `None` also if it has no end, which the compiler reports.
fn next_tag(text: &str) -> Option<(usize, usize)> {
    let bytes = text.as_bytes();
    let start = bytes.windows(2).position(|pair| matches!(pair, b"{{" | b"{%" | b"{#"))?;
    let close = match bytes[start + 1] {
        b'#' => return Some((start, start + 4 + text[start + 2..].find("#}")?)),
        b'{' => b"}}",
        _ => b"%}",
    };
    let (mut at, mut depth, mut quote) = (start + 2, 0, None);
    while quote.is_some() || depth != 0 || !bytes[at..].starts_with(close) {
        match (quote, *bytes.get(at)?) {
            (Some(_), b'\\') => at += 1,
            (Some(open), byte) if byte == open => quote = None,
            (None, byte @ (b'"' | b'\'')) => quote = Some(byte),
            (None, b'(' | b'[' | b'{') => depth += 1,
            (None, b')' | b']' | b'}') => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    Some((start, at + 2))
}

fn statement(tag: &str) -> Option<&str> {
    Some(tag.strip_prefix("{%")?.strip_suffix("%}")?.trim_matches(SIGNS).trim())
}

/// What an assignment sets, on one line.
fn targets(statement: &str) -> Option<String> {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let (targets, _) =
        statement.strip_prefix("set").filter(|rest| !rest.starts_with(is_name))?.split_once('=')?;
    // With a filter it is a block, which sets a string.
    (!targets.contains('|')).then(|| targets.replace('\n', " "))
}

/// Up to the tag that ends a raw block.
fn raw_len(text: &str) -> usize {
    let is_end = |start: &usize| {
        let rest = text[start + 2..].trim_start_matches(SIGNS).trim_start().strip_prefix("endraw");
        rest.is_some_and(|rest| rest.trim_start().trim_start_matches(SIGNS).starts_with("%}"))
    };
    text.match_indices("{%").map(|(start, _)| start).find(is_end).unwrap_or(text.len())
}
