//! The regular expressions that cut text into words, and the bounds on those that a file brings.

use std::ops::Range;

use fancy_regex::Expr;
use regex_automata::nfa::thompson::NFA;
use regex_automata::{Anchored, Input, PatternID, meta};

use super::json::unsupported;
use crate::{Error, Result};

/// White space but for the last character before a word: the one look-ahead that nearly every tokenizer has.
const SPACES_AHEAD: &str = r"|\s+(?!\S)";
/// The place of `\s+\s` in [`Pattern::Linear`].
const SPACES_AND_ONE: PatternID = PatternID::new_unchecked(2);

pub(super) enum Pattern {
    /// Alternatives, in order of preference. A backtracking engine runs out of stack on long runs of
    /// one character, so [`SPACES_AHEAD`] becomes `\s+\z`, then `\s+\s` less its last character.
    Linear(meta::Regex),
    Backtracking(fancy_regex::Regex),
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self> {
        let alternatives = match source.split_once(SPACES_AHEAD) {
            Some((before, "")) => vec![before, r"\s+\z", r"\s+\s"],
            Some((before, after)) if after.starts_with('|') => vec![before, r"\s+\z", r"\s+\s", &after[1..]],
            _ => vec![source],
        };
        // The linear engine would take a possessive quantifier for a repeated repetition.
        let is_possessive = ["?+", "*+", "++"].iter().any(|quantifier| source.contains(quantifier));
        if !is_possessive && let Ok(regex) = meta::Regex::new_many(&alternatives) {
            return Ok(Self::Linear(regex));
        }
        fancy_regex::Regex::new(source).map(Self::Backtracking).map_err(|cause| Self::refusal(source, &cause))
    }

    fn refusal(source: &str, cause: &fancy_regex::Error) -> Error {
        Error::Unsupported(format!(
            "the tokenizer's pattern {source:?} is not supported ({cause}); try a GGUF of the model"
        ))
    }

    /// The matches in order. An empty one only marks a place to cut.
    pub fn matches(&self, text: &str) -> Result<Vec<Range<usize>>> {
        let regex = match self {
            Self::Linear(regex) => regex,
            Self::Backtracking(regex) => return backtracked(regex, text),
        };
        let (mut matches, mut from) = (Vec::new(), 0);
        while from < text.len() {
            // Most matches start where the last one ended, and finding those needs no backward pass.
            let input = Input::new(text).range(from..);
            let anchored = regex.search(&input.clone().anchored(Anchored::Yes));
            let Some(found) = anchored.or_else(|| regex.search(&input)) else { break };
            let has_one_more = found.pattern() == SPACES_AND_ONE;
            let end = if has_one_more { text.floor_char_boundary(found.end() - 1) } else { found.end() };
            matches.push(found.start()..end);
            from = if found.is_empty() { text.ceil_char_boundary(end + 1) } else { end };
        }
        Ok(matches)
    }
}

fn backtracked(regex: &fancy_regex::Regex, text: &str) -> Result<Vec<Range<usize>>> {
    let gave_up = |cause: &dyn std::fmt::Display| {
        Error::Unsupported(format!(
            "the tokenizer's pattern gave up on this text ({cause}); shorten its longest run of similar characters"
        ))
    };
    let mut matches = Vec::<Range<usize>>::new();
    for found in regex.find_iter(text) {
        let found = found.map_err(|cause| gave_up(&cause))?.range();
        // `\K` in a look-behind moves a match's start back, and may keep the search from advancing.
        if matches.last().is_some_and(|last| found.start < last.end || found == *last) {
            return Err(gave_up(&"its matches overlap"));
        }
        matches.push(found);
    }
    Ok(matches)
}

const MAX_SOURCE_BYTES: usize = 64 << 10;
/// This bounds the automata. The largest real patterns count up to 510 digits, three times over.
const MAX_BYTES: usize = 32 << 20;
const CHARACTER_BYTES: usize = 64;
/// Reading a class such as `\p{L}` takes about as long as making this much.
const READING_BYTES: usize = 16 << 10;
/// Finding the other cases of all its letters takes this many times as long.
const WITHOUT_CASE: usize = 25;

/// What the patterns in one `tokenizer.json` may cost together, since it comes from a stranger.
#[derive(Default)]
pub(super) struct Budget {
    source_bytes: usize,
    bytes: usize,
}

impl Budget {
    pub fn compile(&mut self, file: &str, source: &str) -> Result<Pattern> {
        self.source_bytes += source.len();
        if self.source_bytes > MAX_SOURCE_BYTES {
            return Err(unsupported(file, &format!("over {} KiB of patterns", MAX_SOURCE_BYTES >> 10)));
        }
        let source = &translated(source);
        let tree = Expr::parse_tree(source).map_err(|cause| Pattern::refusal(source, &cause))?;
        if !self.affords(&tree.expr, 1) {
            return Err(unsupported(file, &format!("patterns that compile to over {} MiB", MAX_BYTES >> 20)));
        }
        Pattern::new(source)
    }

    /// A part is compiled once for each time that it may be repeated.
    fn affords(&mut self, part: &Expr, times: usize) -> bool {
        match part {
            Expr::Literal { val, .. } => self.spend(times, val.len() * CHARACTER_BYTES),
            Expr::Any { .. } => self.spend(times, 16 * CHARACTER_BYTES),
            Expr::Delegate { inner, casei, .. } => {
                let classes = inner.matches(r"\p").chain(inner.matches(r"\P")).count().max(1);
                self.spend(classes, READING_BYTES * if *casei { WITHOUT_CASE } else { 1 })
                    && self.spend(times, NFA::new(inner).map_or(READING_BYTES, |nfa| nfa.memory_usage()))
            }
            Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().all(|part| self.affords(part, times)),
            Expr::Group(inner) | Expr::LookAround(inner, _) | Expr::AtomicGroup(inner) => {
                self.spend(times, CHARACTER_BYTES) && self.affords(inner, times)
            }
            Expr::Repeat { child, lo, hi, .. } => {
                self.affords(child, times.saturating_mul(if *hi == usize::MAX { *lo } else { *hi }.max(1)))
            }
            Expr::Conditional { condition, true_branch, false_branch } => {
                [condition, true_branch, false_branch].into_iter().all(|part| self.affords(part, times))
            }
            _ => self.spend(times, CHARACTER_BYTES),
        }
    }

    fn spend(&mut self, count: usize, bytes_each: usize) -> bool {
        self.bytes = self.bytes.saturating_add(count.saturating_mul(bytes_each));
        self.bytes <= MAX_BYTES
    }
}

/// An escape, a class, a count with a `+`, or any other character.
const PART: &str = r"(?xs) \\[pPx]\{[^}]*\} | \\u.{4} | \\x.{2} | \\.
    | \[ \^? \]? (?: \\. | \[[^\]]*\] | [^\]] )* \] | \{[0-9,]+\}\+ | .";

/// A `tokenizer.json` has its patterns in the syntax of Oniguruma, which differs from ours in one place: there
/// `x{3}+` repeats `x{3}`. Our backtracking engine would take the `+` as possessive.
fn translated(source: &str) -> String {
    let Some(parts) = source.contains("}+").then(|| meta::Regex::new(PART).ok()).flatten() else {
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
