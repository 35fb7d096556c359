//! A `tokenizer.json` has its patterns in the syntax of Oniguruma, which differs from ours in one place.

use regex_automata::meta::Regex;

/// An escape, a class, a count with a `+`, or any other character.
const PART: &str = r"(?xs) \\[pPx]\{[^}]*\} | \\u.{4} | \\x.{2} | \\.
    | \[ \^? \]? (?: \\. | \[[^\]]*\] | [^\]] )* \] | \{[0-9,]+\}\+ | .";

/// There `x{3}+` repeats `x{3}`. Our backtracking engine would take the `+` as possessive.
pub(super) fn translated(source: &str) -> String {
    let Some(parts) = source.contains("}+").then(|| Regex::new(PART).ok()).flatten() else {
        return source.into();
    };
    let (mut output, mut groups, mut operand) = (String::new(), Vec::new(), 0);
    for part in parts.find_iter(source).map(|found| &source[found.range()]) {
        match part {
            "(" => groups.push(output.len()),
            ")" => operand = groups.pop().unwrap_or(operand),
            _ if part.starts_with('{') && part.ends_with("}+") => {
                output.insert_str(operand, "(?:");
                output.extend([&part[..part.len() - 1], ")+"]);
                continue;
            }
            _ => operand = output.len(),
        }
        output.push_str(part);
    }
    output
}
