//! Packs a step into the one buffer that kernels read it from. `kernels/include/prelude.wgsl` names the header.

use std::borrow::Cow;

use pewter_graph::{Capacity, EXACT_TOKENS, PAGE_TOKENS, Rows, Sampling, Segment, Step, Token};

const HEADER_WORDS: usize = 15;
pub const FIRST_HOST_ROW: usize = 13;
const SOURCE_SLOT: usize = 14;
const SAMPLED_BIT: u32 = 1 << 31;
const SETTINGS_WORDS: usize = 17;
const DECODE_WORDS: usize = 5;
const TILE_WORDS: usize = 4;
const TOKEN_WORDS: usize = 8;
/// The tokens of a segment up to this long attend one by one, and those of a longer one in tiles.
const LONGEST_DECODE_SEGMENT: usize = EXACT_TOKENS;
pub const TILE_TOKENS: usize = 64;
/// Lone queries share the GPU in portions of this, by the length of their contexts. In an exact step each has
/// the whole, as it would alone.
pub const WHOLE_PORTION: usize = 1 << 16;

/// What decides a step's dispatches.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepSizes {
    pub tokens: usize,
    pub outputs: usize,
    pub segments: usize,
    pub copies: usize,
    pub has_source: bool,
    /// Outputs, or 0 in a step without sampling.
    pub samples: usize,
    pub greedy: bool,
    /// Each token must get the bits that it would get alone.
    pub exact: bool,
    /// Each token is of another sequence.
    pub decoding: bool,
    /// The first is for all tokens, and the second for the outputs.
    pub queries: [Queries; 2],
}

/// How some rows attend.
#[derive(Debug, Clone, Copy, Default)]
pub struct Queries {
    pub decode: usize,
    /// The pages and the portion of the decode query that has most.
    pub decode_pages: usize,
    pub decode_portion: usize,
    /// The most keys that a query may see past its own.
    pub ahead: usize,
    pub tiles: usize,
    /// Pairs of a query and a key that it may see.
    pub scores: usize,
}

/// Where the tables about some rows start.
#[derive(Clone, Copy)]
struct Tables {
    decode: usize,
    tiles: usize,
    tokens: usize,
    segments: usize,
}

impl StepSizes {
    pub fn rows(&self, rows: Rows) -> usize {
        match rows {
            Rows::Source(_) if !self.has_source => 0,
            _ => Capacity { tokens: self.tokens, outputs: self.outputs, ..Capacity::default() }.rows(rows),
        }
    }

    pub fn queries(&self, rows: Rows) -> Queries {
        self.queries[usize::from(rows == Rows::Outputs)]
    }
}

/// Replaces `words`. The first is not used.
pub fn pack(step: &Step, words: &mut Vec<u32>) -> StepSizes {
    let exact = matches!(step.segments[..], [Segment { len: ..=EXACT_TOKENS, .. }]);
    let decoding = step.segments.iter().all(|segment| segment.len == 1);
    words.clear();
    words.resize(HEADER_WORDS, 0);
    let (all, all_queries) = pack_segments(&step.segments, exact, words);
    for (row, &token) in step.tokens.iter().enumerate() {
        words[all.tokens + TOKEN_WORDS * row] = encode(token);
    }
    let (wanted, wanted_queries) = match step.segments_of(Rows::Outputs) {
        Cow::Borrowed(_) => (all, all_queries),
        Cow::Owned(segments) => pack_segments(&segments, exact && step.outputs.len() <= EXACT_TOKENS, words),
    };
    let outputs_at = words.len();
    words.extend(&step.outputs);
    let copies_at = words.len();
    words.extend(step.copies.iter().flat_map(|copy| [copy.from, copy.to]));
    let sampling_at = grow(words, SETTINGS_WORDS * step.sampling.len());
    for (row, sampling) in step.sampling.iter().enumerate() {
        pack_sampling(sampling, sampling_at + SETTINGS_WORDS * row, words);
    }
    let (tokens, outputs) = (step.tokens.len(), step.outputs.len());
    put(words, 0, [0, tokens, outputs, usize::from(decoding), all.tokens, outputs_at, all.tiles]);
    put(words, 7, [sampling_at, all.segments, copies_at, wanted.tokens, wanted.decode, wanted.tiles]);
    words[SOURCE_SLOT] = step.source.unwrap_or(0);
    StepSizes {
        tokens,
        outputs,
        segments: step.segments.len(),
        copies: step.copies.len(),
        has_source: step.source.is_some(),
        samples: step.sampling.len(),
        greedy: step.sampling.iter().all(|sampling| sampling.temperature == 0.0),
        exact,
        decoding,
        queries: [all_queries, wanted_queries],
    }
}

/// Adds the tables about the rows of `segments`, the decode queries first.
fn pack_segments(segments: &[Segment], exact: bool, words: &mut Vec<u32>) -> (Tables, Queries) {
    let positions = |segment: &Segment| segment.position..segment.position + segment.len;
    let last_seen = |segment: &Segment| Vec::from_iter(positions(segment).map(|at| segment.last_seen(at)));
    let decode =
        || segments.iter().filter(|segment| segment.len <= LONGEST_DECODE_SEGMENT).flat_map(last_seen);
    let pages_to = |position: usize| position / PAGE_TOKENS + 1;
    let (decode_pages, all_pages) = (decode().map(pages_to).max().unwrap_or(0), decode().map(pages_to).sum());
    let portion =
        |pages: usize| if exact { WHOLE_PORTION } else { WHOLE_PORTION * pages / usize::max(all_pages, 1) };
    let tiled = segments.iter().filter(|segment| segment.len > LONGEST_DECODE_SEGMENT);
    let queries = Queries {
        decode: decode().count(),
        decode_pages,
        decode_portion: portion(decode_pages),
        ahead: segments.iter().flat_map(|segment| &segment.two_way).map(|run| run.len()).max().unwrap_or(0),
        tiles: tiled.map(|segment| segment.len.div_ceil(TILE_TOKENS)).sum(),
        scores: segments.iter().flat_map(positions).map(|position| position + 1).sum(),
    };
    let tables = Tables {
        decode: grow(words, DECODE_WORDS * queries.decode),
        tiles: grow(words, TILE_WORDS * queries.tiles),
        tokens: grow(words, TOKEN_WORDS * segments.iter().map(|segment| segment.len).sum::<usize>()),
        segments: grow(words, segments.len()),
    };

    // Tiles are listed last first: those late in a sequence take longest and should start first.
    let (mut row, mut decode_at, mut tile_at, mut allotted) = (0, tables.decode, tables.tokens, 0);
    for (number, segment) in segments.iter().enumerate() {
        words.extend([row as u32, segment.position as u32, segment.len as u32, segment.slot.unwrap_or(0)]);
        let pages_at = words.len();
        words.extend(&segment.pages[..pages_to(segment.last_seen(positions(segment).end - 1))]);
        put(words, tables.segments + number, [pages_at]);
        for (index, position) in positions(segment).enumerate() {
            let (page, at) =
                (segment.pages[position / PAGE_TOKENS] as usize, tables.tokens + TOKEN_WORDS * row);
            put(words, at + 1, [position, page, pages_at]);
            words[at + 4..at + 7].copy_from_slice(&segment.mrope_position(index));
            put(words, at + 7, [segment.last_seen(position)]);
            if segment.len <= LONGEST_DECODE_SEGMENT {
                let portion = portion(pages_to(segment.last_seen(position)));
                put(words, decode_at, [row, position, pages_at, portion, allotted]);
                (decode_at, allotted) = (decode_at + DECODE_WORDS, allotted + portion);
            } else if index.is_multiple_of(TILE_TOKENS) {
                tile_at -= TILE_WORDS;
                put(words, tile_at, [row, position, pages_at, TILE_TOKENS.min(segment.len - index)]);
            }
            row += 1;
        }
    }
    (tables, queries)
}

/// Adds `count` zeros, and says where they start.
fn grow(words: &mut Vec<u32>, count: usize) -> usize {
    words.resize(words.len() + count, 0);
    words.len() - count
}

/// `Settings` in `kernels/sample.wgsl` reads this.
fn pack_sampling(sampling: &Sampling, at: usize, words: &mut Vec<u32>) {
    let recent_at = words.len();
    words.extend(sampling.recent.iter().copied().map(encode));
    let bias_at = words.len();
    words.extend(sampling.bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
    let mask_at = words.len();
    words.extend(sampling.mask.iter().flat_map(|mask| mask.iter()));
    let mask_end = if sampling.mask.is_some() { words.len() } else { 0 };
    words[at..at + 9].copy_from_slice(&[
        sampling.temperature.to_bits(),
        sampling.top_k,
        sampling.top_p.to_bits(),
        sampling.min_p.to_bits(),
        sampling.seed as u32,
        (sampling.seed >> 32) as u32,
        sampling.repeat_penalty.to_bits(),
        sampling.presence_penalty.to_bits(),
        sampling.frequency_penalty.to_bits(),
    ]);
    put(words, at + 9, [recent_at, bias_at, bias_at, mask_at, mask_at, mask_end]);
    put(words, at + 15, [recent_at + sampling.repeat_from, recent_at + sampling.count_from]);
}

fn put<const N: usize>(words: &mut [u32], at: usize, values: [usize; N]) {
    words[at..at + N].copy_from_slice(&values.map(|value| value as u32));
}

fn encode(token: Token) -> u32 {
    match token {
        Token::Id(id) => id,
        Token::Sampled(row) => SAMPLED_BIT | row,
    }
}
