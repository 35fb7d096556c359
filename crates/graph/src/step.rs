use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::{Result, Rows, Slotted, ensure};

/// Tokens in a page of keys and values. It is a multiple of every attention tile.
pub const PAGE_TOKENS: usize = 64;

/// On every back end, a step that is one segment of up to this many tokens gives each of them the same
/// bits as steps of one token would. So checking a draft cannot change a reply.
pub const EXACT_TOKENS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Token {
    Id(u32),
    /// What this output row drew in the program's latest step with sampling. It lets a step be
    /// submitted before the host has seen the one before it.
    Sampled(u32),
}

/// Consecutive tokens of one sequence. A step's segments lie back to back in its rows.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Segment {
    pub len: usize,
    /// Position of the first token in its sequence.
    pub position: usize,
    /// The sequence's pages: position `p` lives in `pages[p / PAGE_TOKENS]`. A page's number is the
    /// same in every layer.
    pub pages: Vec<u32>,
    /// Where the sequence has its states of a fixed size, in every layer that keeps one.
    pub slot: Option<u32>,
    /// Each token's time, row and column, or none if all three are its position.
    pub mrope_positions: Vec<[u32; 3]>,
    /// Runs of positions, in order, whose tokens see one another: pictures, for some models. None ends after the segment.
    pub two_way: Vec<Range<usize>>,
}

impl Segment {
    /// The last position that the token at `position` sees, in attention that heeds [`Segment::two_way`].
    pub fn last_seen(&self, position: usize) -> usize {
        self.two_way.iter().find(|run| run.contains(&position)).map_or(position, |run| run.end - 1)
    }

    pub fn mrope_position(&self, index: usize) -> [u32; 3] {
        self.mrope_positions.get(index).copied().unwrap_or([(self.position + index) as u32; 3])
    }
}

/// Gives one slot the contents of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SlotCopy {
    pub from: u32,
    pub to: u32,
}

/// How to draw one token. Back ends apply the fields in their order here.
#[derive(Debug, Clone, PartialEq)]
pub struct Sampling {
    /// The tokens that penalties apply to. A token may occur several times.
    pub recent: Vec<Token>,
    /// Where in `recent` the tokens for the repeat penalty start.
    pub repeat_from: usize,
    /// Where those for the presence and the frequency penalty do.
    pub count_from: usize,
    /// Divides such a token's positive logit and multiplies a negative one, once.
    pub repeat_penalty: f32,
    /// Subtracted once from a counted token.
    pub presence_penalty: f32,
    /// Subtracted for each time that a token is counted.
    pub frequency_penalty: f32,
    /// Added to logits. A token occurs at most once.
    pub bias: Vec<(u32, f32)>,
    /// If present, token `t` can be drawn only if bit `t % 32` of word `t / 32` is set.
    pub mask: Option<Arc<[u32]>>,
    /// 0 takes the largest logit, the lowest id among equals, and ignores the fields below.
    pub temperature: f32,
    /// Keeps the tokens whose logit is at least the k-th largest. 0 keeps all.
    pub top_k: u32,
    /// Of those, keeps each token for which the strictly likelier ones hold less than this share.
    pub top_p: f32,
    /// Keeps the tokens at least this likely relative to the likeliest.
    pub min_p: f32,
    /// The kept token with the largest `logit / temperature + Sampling::noise(seed, token)` is drawn,
    /// so a seed means the same on every device. Give each draw a fresh one.
    pub seed: u64,
}

impl Sampling {
    pub fn greedy() -> Self {
        Self {
            recent: Vec::new(),
            repeat_from: 0,
            count_from: 0,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            bias: Vec::new(),
            mask: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }

    /// Gumbel noise: adding it and taking the largest is a draw from the softmax.
    pub fn noise(seed: u64, token: u32) -> f32 {
        // MurmurHash3's finaliser.
        fn mix(x: u32) -> u32 {
            let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
            let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
            x ^ (x >> 16)
        }
        let bits = mix(mix(token ^ mix(seed as u32)).wrapping_add((seed >> 32) as u32));
        let uniform = ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32;
        -(-uniform.ln()).ln()
    }
}

/// One row of the result of [`crate::Op::Sample`].
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Sampled {
    /// The drawn id, or [`Sampled::NOT_FINITE`]. As a [`Token::Sampled`] the latter reads as id 0.
    pub token: u32,
    /// Its log-probability after penalties, bias and mask, at temperature 1.
    pub logprob: f32,
}

impl Sampled {
    /// The row held a NaN or an infinity, or the mask allowed nothing.
    pub const NOT_FINITE: u32 = u32::MAX;
}

/// Everything that changes from one run of a graph to the next.
#[derive(Debug, Clone, Default)]
pub struct Step {
    pub tokens: Vec<Token>,
    pub segments: Vec<Segment>,
    /// The rows of `tokens` whose results are wanted. With none, ops on outputs do not run.
    pub outputs: Vec<u32>,
    /// One for each output, or none at all.
    pub sampling: Vec<Sampling>,
    /// Made before any token is computed.
    pub copies: Vec<SlotCopy>,
    /// The slot that gets the keys and values of the step's [`Rows::Source`], after the copies and before its tokens
    /// read them. Without one, ops on those rows do not run.
    pub source: Option<u32>,
    /// Only these nodes run. Steps over whole layers in order compute what one step would, and can be cancelled
    /// between them.
    pub nodes: Option<Range<usize>>,
}

/// The largest step that a program has memory for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Capacity {
    pub tokens: usize,
    pub outputs: usize,
    /// Pages are numbered from 0 up to this, as are slots.
    pub pages: usize,
    pub slots: usize,
}

impl Capacity {
    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Fixed(count) | Rows::Source(count) => count,
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }

    pub fn intersection(self, other: Self) -> Self {
        self.combine(other, usize::min)
    }

    pub fn union(self, other: Self) -> Self {
        self.combine(other, usize::max)
    }

    fn combine(self, other: Self, pick: fn(usize, usize) -> usize) -> Self {
        let (tokens, outputs) = (pick(self.tokens, other.tokens), pick(self.outputs, other.outputs));
        Self { tokens, outputs, pages: pick(self.pages, other.pages), slots: pick(self.slots, other.slots) }
    }
}

impl Step {
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Source(_) if self.source.is_none() => 0,
            Rows::Fixed(count) | Rows::Source(count) => count,
            Rows::Tokens => self.tokens.len(),
            Rows::Outputs => self.outputs.len(),
        }
    }

    pub fn runs(&self, node: usize) -> bool {
        self.nodes.as_ref().is_none_or(|nodes| nodes.contains(&node))
    }

    /// The least capacity that runs this step.
    pub fn needs(&self) -> Capacity {
        let last_page = self.segments.iter().flat_map(|segment| &segment.pages).max();
        let copied = self.copies.iter().flat_map(|copy| [copy.from, copy.to]);
        let last_slot =
            self.segments.iter().filter_map(|segment| segment.slot).chain(copied).chain(self.source).max();
        Capacity {
            tokens: self.tokens.len(),
            outputs: self.outputs.len(),
            pages: last_page.map_or(0, |&page| page as usize + 1),
            slots: last_slot.map_or(0, |slot| slot as usize + 1),
        }
    }

    /// The segment and position of each token.
    pub fn positions(&self) -> impl Iterator<Item = (&Segment, usize)> {
        self.segments
            .iter()
            .flat_map(|segment| (0..segment.len).map(move |at| (segment, segment.position + at)))
    }

    /// The segments of a tensor with these rows. Outputs have one for each run of consecutive tokens.
    pub fn segments_of(&self, rows: Rows) -> Cow<'_, [Segment]> {
        if let Rows::Source(len) = rows {
            return self
                .source
                .iter()
                .map(|_| Segment { len, slot: self.source, ..Segment::default() })
                .collect();
        }
        if rows != Rows::Outputs || self.outputs.iter().copied().eq(0..self.tokens.len() as u32) {
            return Cow::Borrowed(&self.segments);
        }
        let numbered = self.segments.iter().enumerate();
        let owners = Vec::from_iter(
            numbered.flat_map(|(number, segment)| (0..segment.len).map(move |at| (number, at))),
        );
        let wanted = Vec::from_iter(self.outputs.iter().map(|&row| owners[row as usize]));
        let part = |run: &[(usize, usize)]| {
            let ((number, first), len) = (run[0], run.len());
            let Segment { position, ref pages, slot, ref mrope_positions, ref two_way, .. } =
                self.segments[number];
            let mrope_positions = mrope_positions.get(first..first + len).unwrap_or_default().to_vec();
            Segment {
                len,
                position: position + first,
                pages: pages.clone(),
                slot,
                mrope_positions,
                two_way: two_way.clone(),
            }
        };
        wanted.chunk_by(|a, b| (a.0, a.1 + 1) == *b).map(part).collect()
    }

    /// Checks what the states that are kept in slots rely on.
    pub fn validate_slots(&self, slotted: Option<Slotted>) -> Result<()> {
        let Some(Slotted { longest_segment, .. }) = slotted else { return Ok(()) };
        let (mut advanced, mut filled) = (BTreeSet::new(), BTreeSet::new());
        for &Segment { len, slot, .. } in &self.segments {
            ensure!(slot.is_some_and(|slot| advanced.insert(slot)), "each segment needs a slot of its own");
            ensure!(
                len <= longest_segment,
                "a segment of {len} tokens overruns a ring, which takes {longest_segment}"
            );
        }
        ensure!(
            self.copies.iter().all(|copy| filled.insert(copy.to))
                && self.copies.iter().all(|copy| !filled.contains(&copy.from)),
            "the copies {:?} overlap",
            self.copies
        );
        Ok(())
    }

    /// Checks every index that kernels follow without a bounds check. `sampled_rows` is the number of
    /// outputs in the program's latest step with sampling.
    pub fn validate(&self, capacity: Capacity, vocabulary: Option<usize>, sampled_rows: usize) -> Result<()> {
        let needs = self.needs();
        ensure!(
            capacity.union(needs) == capacity,
            "a step needs {needs:?}, but only {capacity:?} is reserved"
        );
        let packed: usize = self.segments.iter().map(|segment| segment.len).sum();
        ensure!(
            packed == needs.tokens,
            "the segments hold {packed} tokens, but the step has {}",
            needs.tokens
        );
        for Segment { len, position, pages, mrope_positions, two_way, .. } in &self.segments {
            ensure!(
                two_way.iter().flat_map(|run| [run.start, run.end]).chain([position + len]).is_sorted(),
                "the runs {two_way:?} overlap, or pass the end of their segment"
            );
            ensure!(
                [0, *len].contains(&mrope_positions.len()),
                "a segment of {len} tokens has {} M-RoPE positions",
                mrope_positions.len()
            );
            ensure!(
                *len > 0 && position + len <= pages.len() * PAGE_TOKENS,
                "a segment of {len} tokens at position {position} does not fit its {} pages",
                pages.len()
            );
        }
        for &row in &self.outputs {
            ensure!((row as usize) < packed, "output row {row} is not among the step's {packed} tokens");
        }
        ensure!(
            self.sampling.is_empty() || self.sampling.len() == needs.outputs,
            "a step has {} outputs but {} sampling settings",
            needs.outputs,
            self.sampling.len()
        );
        let vocabulary = vocabulary.unwrap_or(i32::MAX as usize);
        for token in self.tokens.iter().chain(self.sampling.iter().flat_map(|sampling| &sampling.recent)) {
            match *token {
                Token::Id(id) => {
                    ensure!(
                        (id as usize) < vocabulary,
                        "token id {id} is outside the model's vocabulary of {vocabulary}; use the model's own tokenizer"
                    );
                }
                Token::Sampled(row) => {
                    ensure!((row as usize) < sampled_rows, "no earlier step sampled an output row {row}");
                }
            }
        }
        Ok(())
    }
}
