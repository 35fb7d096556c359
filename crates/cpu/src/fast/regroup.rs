//! Moves a block's bits to where [`unpack`](super::unpack) wants them.
//!
//! In a file, the types with codes in two pieces spread a part over the whole block. A panel's block is over a
//! kilobyte, and a processor fetches it badly if it is read out of order: Zen 4 at as little as half the speed.

use pewter_graph::DType;

use super::unpack::WORDS;

/// The same word of each row of a panel.
type Word<const LANES: usize> = [[u8; 4]; LANES];

/// Parts in a block whose codes are in two pieces.
const PARTS: usize = 8;
/// Words in the largest such block.
const MAX_WORDS: usize = 52;

/// Some bits of each code. In a file they start at word `at`, and each byte holds those of several parts.
#[derive(Clone, Copy)]
struct Piece {
    at: usize,
    bits: usize,
    /// Where each part comes in that order.
    places: [usize; PARTS],
}

const fn piece(at: usize, bits: usize) -> Piece {
    Piece { at, bits, places: [0, 1, 2, 3, 4, 5, 6, 7] }
}

/// `words` are those of one block of a panel.
pub fn regroup<const LANES: usize>(dtype: DType, words: &mut [Word<LANES>]) {
    match dtype {
        DType::Q5_0 | DType::Q5_1 => {
            words[0] = words[0].map(|word| spread_fifth_bits(u32::from_le_bytes(word)).to_le_bytes());
        }
        DType::Q3_K => by_parts(words, 24, [piece(0, 1), piece(8, 2)]),
        DType::Q5_K => by_parts(words, 0, [piece(3, 1), piece(11, 4)]),
        DType::Q6_K => {
            by_parts(words, 48, [piece(32, 2), Piece { places: [0, 2, 1, 3, 4, 6, 5, 7], ..piece(0, 4) }]);
        }
        _ => {}
    }
}

/// Puts the scales first, and then for each part its high bits and its low ones.
#[inline(always)]
fn by_parts<const LANES: usize>(words: &mut [Word<LANES>], scales_at: usize, pieces: [Piece; 2]) {
    let mut file = [[[0; 4]; LANES]; MAX_WORDS];
    file[..words.len()].copy_from_slice(words);
    let part_words = pieces[0].bits + pieces[1].bits;
    let (scales, parts) = words.split_at_mut(words.len() - PARTS * part_words);
    scales.copy_from_slice(&file[scales_at..][..scales.len()]);
    for (part, out) in parts.chunks_exact_mut(part_words).enumerate() {
        let (high, low) = out.split_at_mut(pieces[0].bits);
        gather(&file, pieces[0], part, high);
        gather(&file, pieces[1], part, low);
    }
}

/// Fills each byte of `out`, from its lowest bits up, with a piece of the codes in consecutive words of `part`.
#[inline(always)]
fn gather<const LANES: usize>(file: &[Word<LANES>], piece: Piece, part: usize, out: &mut [Word<LANES>]) {
    let (Piece { at, bits, places }, in_byte) = (piece, 8 / piece.bits);
    let (from, mask) = (places[part] % in_byte * bits, ((1 << bits) - 1) * 0x0101_0101);
    let sources = &file[at + places[part] / in_byte * WORDS..][..WORDS];
    for (out, sources) in out.iter_mut().zip(sources.chunks_exact(in_byte)) {
        let mut gathered = [0; LANES];
        for (field, source) in sources.iter().enumerate() {
            for lane in 0..LANES {
                gathered[lane] |= (u32::from_le_bytes(source[lane]) >> from & mask) << (field * bits);
            }
        }
        *out = gathered.map(u32::to_le_bytes);
    }
}

/// Moves bit `4 * i + b` to bit `i` of byte `b`, the byte that holds the rest of that element's code.
fn spread_fifth_bits(bits: u32) -> u32 {
    let gather = |byte: u32| {
        let bits = bits >> byte & 0x1111_1111;
        let bits = (bits | bits >> 3) & 0x0303_0303;
        let bits = (bits | bits >> 6) & 0x000f_000f;
        ((bits | bits >> 12) & 0xff) << (8 * byte)
    };
    gather(0) | gather(1) | gather(2) | gather(3)
}
