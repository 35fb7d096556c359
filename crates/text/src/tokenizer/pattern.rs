//! The regular expressions that cut text into words.

use std::ops::Range;

use regex_automata::{Anchored, Input, PatternID, meta};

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

    pub fn refusal(source: &str, cause: &fancy_regex::Error) -> Error {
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
            let Some(found) =
                regex.search(&input.clone().anchored(Anchored::Yes)).or_else(|| regex.search(&input))
            else {
                break;
            };
            let end = if found.pattern() == SPACES_AND_ONE {
                text.floor_char_boundary(found.end() - 1)
            } else {
                found.end()
            };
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
