//! Tokens that are found by their spelling before the rest of a text is merged.

use aho_corasick::{AhoCorasick, Input, MatchKind};
use serde::{Deserialize, Deserializer};

use crate::{Error, Result};

/// The automata take up to 1 KiB for each byte of a few tokens, and some tens of bytes for each of many.
const MAX_TOKEN_BYTES: usize = 1024;
const MAX_TOTAL_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct AddedToken {
    pub id: u32,
    pub content: String,
    #[serde(deserialize_with = "flag")]
    pub special: bool,
    /// Swallow white space on the left, or on the right.
    #[serde(deserialize_with = "flag")]
    pub lstrip: bool,
    #[serde(deserialize_with = "flag")]
    pub rstrip: bool,
    /// Match only between words.
    #[serde(deserialize_with = "flag")]
    pub single_word: bool,
}

/// `null` is off.
fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl AddedToken {
    pub fn new(id: u32, content: &str, special: bool) -> Self {
        Self { id, content: content.into(), special, ..Self::default() }
    }

    /// Whether a message must not produce this token. Some files leave the flag off role markers such as
    /// `<｜User｜>` and Gemma's `<|channel>`; tags that read as text, such as `<think>`, are not markup.
    fn is_markup(&self) -> bool {
        let is_between = |open, close| self.content.starts_with(open) && self.content.ends_with(close);
        self.special || is_between("<|", ">") || is_between("<", "|>") || is_between("<｜", "｜>")
    }
}

pub(super) enum Piece<'a> {
    Token(u32),
    Text(&'a str),
}

pub(super) struct AddedTokens {
    all: Finder,
    plain: Finder,
    markup: Finder,
}

impl AddedTokens {
    pub fn new(file: &str, mut tokens: Vec<AddedToken>) -> Result<Self> {
        tokens.retain(|token| !token.content.is_empty());
        let lengths = tokens.iter().map(|token| token.content.len());
        if lengths.clone().any(|len| len > MAX_TOKEN_BYTES) || lengths.sum::<usize>() > MAX_TOTAL_BYTES {
            let cause = format!(
                "an added token has over {MAX_TOKEN_BYTES} bytes, or they have over {} MiB in all",
                MAX_TOTAL_BYTES >> 20
            );
            return Err(Error::damaged(file, cause));
        }
        tokens.sort_by(|a, b| a.content.cmp(&b.content));
        let finder = |keep: fn(&AddedToken) -> bool| {
            let tokens: Vec<_> = tokens.iter().filter(|token| keep(token)).cloned().collect();
            let contents = tokens.iter().map(|token| &token.content);
            let automaton = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(contents);
            automaton
                .map(|automaton| Finder { tokens, automaton })
                .map_err(|cause| Error::damaged(file, cause))
        };
        Ok(Self {
            all: finder(|_| true)?,
            plain: finder(|token| !token.special)?,
            markup: finder(AddedToken::is_markup)?,
        })
    }

    pub fn id(&self, text: &str) -> Option<u32> {
        self.all.first_from(text).filter(|token| token.content == text).map(|token| token.id)
    }

    pub fn split<'a>(&self, text: &'a str, parse_special: bool) -> Vec<Piece<'a>> {
        let finder = if parse_special { &self.all } else { &self.plain };
        let (mut pieces, mut done) = (Vec::new(), 0);
        for found in finder.automaton.find_iter(text) {
            let token = &finder.tokens[found.pattern()];
            let is_word = |c: char| c.is_alphanumeric() || c == '_';
            let touches_word =
                text[..found.start()].ends_with(is_word) || text[found.end()..].starts_with(is_word);
            if found.start() < done || token.single_word && touches_word {
                continue;
            }
            let (before, after) = (&text[done..found.start()], &text[found.end()..]);
            let before = if token.lstrip { before.trim_end() } else { before };
            pieces.extend((!before.is_empty()).then_some(Piece::Text(before)));
            pieces.push(Piece::Token(token.id));
            done = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
        }
        pieces.extend((done < text.len()).then(|| Piece::Text(&text[done..])));
        pieces
    }

    /// In ascending order. A start at the end counts, since a template may trim and join texts.
    pub fn markup_starts(&self, text: &str) -> Vec<usize> {
        let (mut starts, mut from) = (Vec::new(), 0);
        while let Some(found) = self.markup.automaton.find(Input::new(text).range(from..)) {
            starts.push(found.start());
            from = found.start() + 1;
        }
        for text in [text, text.trim_end()] {
            let tails = text.char_indices().rev().take(self.markup.automaton.max_pattern_len());
            let starts_markup =
                |tail| self.markup.first_from(tail).is_some_and(|token| token.content.starts_with(tail));
            starts.extend(tails.map(|(start, _)| start).filter(|&start| starts_markup(&text[start..])));
        }
        starts.sort_unstable();
        starts.dedup();
        starts
    }
}

struct Finder {
    /// Sorted by content, in the order of the automaton's patterns.
    tokens: Vec<AddedToken>,
    automaton: AhoCorasick,
}

impl Finder {
    /// The first token that does not sort before `text`.
    fn first_from(&self, text: &str) -> Option<&AddedToken> {
        self.tokens.get(self.tokens.partition_point(|token| token.content.as_str() < text))
    }
}
