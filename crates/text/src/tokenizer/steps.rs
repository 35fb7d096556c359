//! What happens to text before merging: normalising it and cutting it into words.

use std::borrow::Cow;
use std::ops::Range;

use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::pattern::Pattern;
use super::vocabulary::{SPACE_MARK, char_of};
use crate::{Error, Result};

/// How many times as long a step's output may be as the text. NFKC and byte spelling together reach 22.
const MAX_GROWTH: usize = 64;

/// Takes each word.
type Emit<'a> = dyn FnMut(&str) + 'a;

/// Steps are applied in order, each to every piece that the one before it made.
pub(super) enum Step {
    Nfc,
    Nfkc,
    Lowercase,
    Replace(Pattern, String),
    /// Spells spaces as SentencePiece does.
    MarkSpaces,
    /// Spells each byte as one character, as GPT-2 does.
    SpellBytes,
    Prepend(String),
    /// Prepends a character unless the piece starts with it.
    StartWith {
        character: char,
        only_first: bool,
    },
    Split(Pattern, Delimiter),
}

/// What a split does with the text that its pattern matches.
#[derive(Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub(super) enum Delimiter {
    Isolated,
    Removed,
    MergedWithPrevious,
    MergedWithNext,
    /// Isolated, with matches that touch as one.
    Contiguous,
    /// Isolated, and the text between the matches is removed.
    #[serde(skip)]
    Only,
}

/// `is_first` says whether `text` starts the whole input.
pub(super) fn words(steps: &[Step], text: &str, is_first: bool, emit: &mut Emit) -> Result<()> {
    apply(steps, &mut vec![(text.len() + 16) * MAX_GROWTH; steps.len()], text, is_first, emit)
}

/// `room` has the bytes that each step may yet give.
fn apply(steps: &[Step], room: &mut [usize], text: &str, is_first: bool, emit: &mut Emit) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let Some(((step, rest), (left, room))) = steps.split_first().zip(room.split_first_mut()) else {
        emit(text);
        return Ok(());
    };
    let changed: Cow<str> = match step {
        Step::Split(pattern, delimiter) => {
            let mut pieces = split(text.len(), pattern.matches(text)?, *delimiter).into_iter();
            return pieces.try_for_each(|piece| {
                apply(rest, room, &text[piece.clone()], is_first && piece.start == 0, emit)
            });
        }
        Step::Nfc if is_nfc(text) => text.into(),
        Step::Nfc => text.nfc().collect(),
        Step::Nfkc => text.nfkc().collect(),
        Step::Lowercase => text.chars().flat_map(char::to_lowercase).collect(),
        Step::Replace(pattern, content) => {
            let (mut replaced, mut done) = (String::new(), 0);
            for found in pattern.matches(text)? {
                replaced.extend([&text[done..found.start], content]);
                done = found.end;
                if replaced.len() > *left {
                    return Err(overgrown());
                }
            }
            (replaced + &text[done..]).into()
        }
        Step::MarkSpaces => text.replace(' ', SPACE_MARK.encode_utf8(&mut [0; 4])).into(),
        Step::SpellBytes => text.bytes().map(char_of).collect(),
        Step::Prepend(prefix) => format!("{prefix}{text}").into(),
        Step::StartWith { only_first: true, .. } if !is_first => text.into(),
        Step::StartWith { character, .. } if text.starts_with(*character) => text.into(),
        Step::StartWith { character, .. } => format!("{character}{text}").into(),
    };
    *left = left.checked_sub(changed.len()).ok_or_else(overgrown)?;
    apply(rest, room, &changed, is_first, emit)
}

fn overgrown() -> Error {
    Error::Invalid(format!(
        "the tokenizer makes this text over {MAX_GROWTH} times as long; use the tokenizer.json that came with the model"
    ))
}

/// Some of the pieces may be empty.
fn split(len: usize, matches: Vec<Range<usize>>, delimiter: Delimiter) -> Vec<Range<usize>> {
    let (mut pieces, mut done) = (Vec::<Range<usize>>::new(), 0);
    for found in &matches {
        match delimiter {
            Delimiter::Only => pieces.push(found.clone()),
            Delimiter::Removed => pieces.push(done..found.start),
            Delimiter::MergedWithPrevious => pieces.push(done..found.end),
            Delimiter::MergedWithNext => {
                pieces.push(done..found.start);
                done = found.start;
                continue;
            }
            Delimiter::Isolated | Delimiter::Contiguous => match pieces.last_mut() {
                Some(last) if delimiter == Delimiter::Contiguous && done == found.start => {
                    last.end = found.end
                }
                _ => pieces
                    .extend([done..found.start, found.clone()].into_iter().filter(|piece| !piece.is_empty())),
            },
        }
        done = found.end;
    }
    pieces.extend((delimiter != Delimiter::Only).then_some(done..len));
    pieces
}
