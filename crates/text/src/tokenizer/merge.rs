//! Merges the characters of a word into tokens, best pair first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;

use super::vocabulary::Vocabulary;
use crate::{Error, Result};

/// In place of an id or an index.
const NONE: u32 = u32::MAX;

/// What merging two neighbours gives. The lowest rank goes first, and the leftmost among equals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Merge {
    rank: u32,
    id: u32,
}

pub(super) enum Rule {
    /// A list of pairs, by the ids of both halves.
    Pairs(HashMap<(u32, u32), Merge>),
    /// SentencePiece: any pair that spells a token, by that token's rank.
    Ranks(Vec<u32>),
}

impl Rule {
    pub fn from_pairs<'a>(
        file: &str,
        vocabulary: &Vocabulary,
        pairs: impl ExactSizeIterator<Item = Option<(&'a str, &'a str)>>,
    ) -> Result<Self> {
        let mut merges = HashMap::with_capacity_and_hasher(pairs.len(), Default::default());
        let mut joined = String::new();
        for (pair, rank) in pairs.zip(0..) {
            let (left, right) =
                pair.ok_or_else(|| Error::damaged(file, format!("merge {rank} is not a pair")))?;
            joined.clear();
            joined.extend([left, right]);
            // A pair that involves a control token is left out with it.
            if let [Some(left), Some(right), Some(id)] =
                [left, right, &joined].map(|text| vocabulary.id(text))
            {
                merges.entry((left, right)).or_insert(Merge { rank, id });
            }
        }
        Ok(Self::Pairs(merges))
    }

    /// The highest score ranks first.
    pub fn from_scores(scores: impl Iterator<Item = f32>) -> Self {
        // Adding zero makes -0 and 0 one score. The bits of a negative float rise as it falls.
        let rank = |bits: u32| if bits >> 31 == 1 { bits } else { !bits & (u32::MAX >> 1) };
        Self::Ranks(scores.map(|score| rank((score + 0.0).to_bits())).collect())
    }
}

pub(super) struct Merger {
    pub rule: Rule,
    /// A word that is a token is taken as it is, whether or not merges lead there.
    pub whole_words: bool,
    /// `<0x00>` to `<0xFF>`, or nothing if the vocabulary does not fall back on bytes.
    pub byte_tokens: Vec<Option<u32>>,
    /// The token for a character that has no other. Without one it is dropped, as it was in the model's training.
    pub unknown: Option<u32>,
    /// A run of such characters gets only one.
    pub fuses_unknown: bool,
}

pub(super) fn byte_tokens(vocabulary: &Vocabulary) -> Vec<Option<u32>> {
    (0..=u8::MAX).map(|byte| vocabulary.id(&format!("<0x{byte:02X}>"))).collect()
}

/// Buffers kept from word to word.
#[derive(Default)]
pub(super) struct Scratch {
    symbols: Vec<Symbol>,
    /// Rank and left symbol. An entry is stale if that symbol's merge has another rank by now.
    queue: BinaryHeap<Reverse<(u32, u32)>>,
}

/// A run of characters, in a linked list.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    start: usize,
    end: usize,
    previous: u32,
    next: u32,
    with_next: Option<Merge>,
}

impl Merger {
    pub fn encode(&self, vocabulary: &Vocabulary, word: &str, scratch: &mut Scratch, tokens: &mut Vec<u32>) {
        if self.whole_words
            && let Some(id) = vocabulary.id(word)
        {
            return tokens.push(id);
        }

        let symbols = &mut scratch.symbols;
        symbols.clear();
        let drops_unknown = self.byte_tokens.is_empty() && self.unknown.is_none();
        for (start, c) in word.char_indices() {
            let (end, index) = (start + c.len_utf8(), symbols.len() as u32);
            let id = vocabulary.id(&word[start..end]).unwrap_or(NONE);
            if id != NONE || !drops_unknown {
                let (previous, next) = (index.wrapping_sub(1), index + 1);
                symbols.push(Symbol { id, start, end, previous, next, with_next: None });
            }
        }
        let Some(last) = symbols.last_mut() else { return };
        last.next = NONE;

        self.merge(vocabulary, word, scratch);
        let symbols = &scratch.symbols;
        let listed = std::iter::successors(symbols.first(), |symbol| symbols.get(symbol.next as usize));
        let mut follows_unknown = false;
        for symbol in listed {
            follows_unknown = match symbol.id {
                NONE => self.fall_back(&word[symbol.start..symbol.end], follows_unknown, tokens),
                id => {
                    tokens.push(id);
                    false
                }
            };
        }
    }

    fn merge(&self, vocabulary: &Vocabulary, word: &str, scratch: &mut Scratch) {
        let (symbols, queue) = (&mut scratch.symbols[..], &mut scratch.queue);
        let consider = |symbols: &mut [Symbol], index: u32| {
            let left = *symbols.get(index as usize)?;
            let merge = symbols.get(left.next as usize).and_then(|right| match &self.rule {
                Rule::Pairs(merges) => merges.get(&(left.id, right.id)).copied(),
                Rule::Ranks(ranks) => vocabulary
                    .id(&word[left.start..right.end])
                    .map(|id| Merge { rank: ranks[id as usize], id }),
            });
            symbols[index as usize].with_next = merge;
            merge.map(|merge| Reverse((merge.rank, index)))
        };
        queue.extend((0..symbols.len() as u32).filter_map(|index| consider(symbols, index)));
        while let Some(Reverse((rank, index))) = queue.pop() {
            let left = symbols[index as usize];
            let Some(merge) = left.with_next.filter(|merge| merge.rank == rank) else { continue };
            let right = symbols[left.next as usize];
            symbols[left.next as usize].with_next = None;
            symbols[index as usize] = Symbol { id: merge.id, end: right.end, next: right.next, ..left };
            if let Some(after) = symbols.get_mut(right.next as usize) {
                after.previous = index;
            }
            queue.extend([left.previous, index].into_iter().filter_map(|index| consider(symbols, index)));
        }
    }

    /// Encodes a character that has no token. Returns whether it was unknown.
    fn fall_back(&self, character: &str, follows_unknown: bool, tokens: &mut Vec<u32>) -> bool {
        let bytes = character.bytes().map(|byte| self.byte_tokens.get(usize::from(byte)).copied().flatten());
        if bytes.clone().all(|id| id.is_some()) {
            tokens.extend(bytes.flatten());
            return false;
        }
        tokens.extend(self.unknown.filter(|_| !(self.fuses_unknown && follows_unknown)));
        true
    }
}
