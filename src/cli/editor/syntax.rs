//! Commands and triple quotes in an entry.

const QUOTES: &str = r#"""""#;

/// Whether the first line of an entry opens triple quotes and leaves them open.
pub fn opens_quotes(line: &str) -> bool {
    let text = command(line).map_or(line, |(_, argument)| argument);
    text.strip_prefix(QUOTES).is_some_and(|rest| !rest.contains(QUOTES))
}

pub fn closes_quotes(line: &str) -> bool {
    line.trim_end().ends_with(QUOTES)
}

/// A command's name and argument. A path or a comment that starts with a slash is no command.
pub fn command(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('/')?;
    let (name, argument) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let is_name = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphabetic());
    is_name.then(|| (name, argument.trim()))
}

pub fn unquoted(text: &str) -> &str {
    let inside = text.trim_end().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inside.map_or(text, |inside| inside.trim_matches('\n'))
}
