//! Packs a step into the one buffer that kernels read it from. `kernels/prelude.wgsl` names the header.

use pewter_graph::{EXACT_TOKENS, PAGE_TOKENS, Rows, Sampling, Segment, Step, Token};

const HEADER_WORDS: usize = 8;
const SAMPLED_BIT: u32 = 1 << 31;
const SETTINGS_WORDS: usize = 15;
const LONE_WORDS: usize = 5;
/// The tokens of a segment up to this long attend one by one, and those of a longer one in tiles.
const LONGEST_LONE_SEGMENT: usize = EXACT_TOKENS;
pub const TILE_TOKENS: usize = 64;
/// Lone queries share the GPU in portions of this, by the length of their contexts. In an exact step each has
/// the whole, as it would alone.
pub const WHOLE_PORTION: usize = 1 << 16;

/// What decides a step's dispatches.
#[derive(Debug, Clone, Copy, Default)]
pub struct StepSizes {
    pub tokens: usize,
    pub outputs: usize,
    /// Outputs, or 0 in a step without sampling.
    pub samples: usize,
    pub greedy: bool,
    /// Each token must get the bits that it would get alone.
    pub exact: bool,
    /// Each token is of another sequence.
    pub decoding: bool,
    pub lone_queries: usize,
    /// The pages and the portion of the lone query that has most.
    pub lone_pages: usize,
    pub lone_portion: usize,
    pub query_tiles: usize,
    /// Pairs of a query and a key that it may see.
    pub scores: usize,
}

impl StepSizes {
    pub fn rows(&self, rows: Rows) -> usize {
        pewter_graph::Capacity { tokens: self.tokens, outputs: self.outputs, pages: 0 }.rows(rows)
    }
}

/// Replaces `words`. The first is `serial`, which a finished step hands back.
pub fn pack(step: &Step, serial: u32, words: &mut Vec<u32>) -> StepSizes {
    let lone = || step.segments.iter().filter(|segment| segment.len <= LONGEST_LONE_SEGMENT);
    let lone_queries: usize = lone().map(|segment| segment.len).sum();
    let pages_of = |segment: &Segment| {
        (segment.position..segment.position + segment.len).map(|position| position / PAGE_TOKENS + 1)
    };
    let (lone_pages, all_pages) =
        (lone().flat_map(pages_of).max().unwrap_or(0), lone().flat_map(pages_of).sum());
    let exact = step.segments.len() == 1 && lone_queries > 0;
    let portion =
        |pages: usize| if exact { WHOLE_PORTION } else { WHOLE_PORTION * pages / usize::max(all_pages, 1) };
    let decoding = step.segments.iter().all(|segment| segment.len == 1);
    let tiled = step.segments.iter().filter(|segment| segment.len > LONGEST_LONE_SEGMENT);
    let query_tiles: usize = tiled.map(|segment| segment.len.div_ceil(TILE_TOKENS)).sum();

    let tiles_at = HEADER_WORDS + LONE_WORDS * lone_queries;
    let tokens_at = tiles_at + 4 * query_tiles;
    let outputs_at = tokens_at + 3 * step.tokens.len();
    let sampling_at = outputs_at + step.outputs.len();
    words.clear();
    words.resize(sampling_at + SETTINGS_WORDS * step.sampling.len(), 0);
    let header = [
        serial as usize,
        step.tokens.len(),
        step.outputs.len(),
        usize::from(decoding),
        tokens_at,
        outputs_at,
        tiles_at,
        sampling_at,
    ];
    put(words, 0, header);
    words[outputs_at..sampling_at].copy_from_slice(&step.outputs);

    // Tiles are listed last first: those late in a sequence take longest and should start first.
    let (mut row, mut lone_at, mut tile_at, mut allotted) = (0, HEADER_WORDS, tokens_at, 0);
    for segment in &step.segments {
        let pages_at = words.len();
        words.extend(&segment.pages[..(segment.position + segment.len).div_ceil(PAGE_TOKENS)]);
        for index in 0..segment.len {
            let position = segment.position + index;
            let page = segment.pages[position / PAGE_TOKENS] as usize;
            put(words, tokens_at + 3 * row, [encode(step.tokens[row]) as usize, position, page]);
            if segment.len <= LONGEST_LONE_SEGMENT {
                let portion = portion(position / PAGE_TOKENS + 1);
                put(words, lone_at, [row, position, pages_at, portion, allotted]);
                (lone_at, allotted) = (lone_at + LONE_WORDS, allotted + portion);
            } else if index.is_multiple_of(TILE_TOKENS) {
                tile_at -= 4;
                put(words, tile_at, [row, position, pages_at, TILE_TOKENS.min(segment.len - index)]);
            }
            row += 1;
        }
    }
    for (row, sampling) in step.sampling.iter().enumerate() {
        pack_sampling(sampling, sampling_at + SETTINGS_WORDS * row, words);
    }
    StepSizes {
        tokens: step.tokens.len(),
        outputs: step.outputs.len(),
        samples: step.sampling.len(),
        greedy: step.sampling.iter().all(|sampling| sampling.temperature == 0.0),
        exact,
        decoding,
        lone_queries,
        lone_pages,
        lone_portion: portion(lone_pages),
        query_tiles,
        scores: step.positions().map(|(_, position)| position + 1).sum(),
    }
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
