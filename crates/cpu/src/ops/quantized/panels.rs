//! Quantised weights, repacked so that each lane of a vector belongs to another row.
//!
//! A panel is a row for each lane, the last one padded with zeros. For each block it holds the block's
//! narrower fields and then its 32-bit words, every one of them for all rows in turn. The bits are those of the
//! file, some [regrouped](regroup), so a weight is as large as there. A dot product never sums across lanes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pewter_graph::{DType, Error, Result, Weight};

use super::dots::PANELS;
use super::unpack::WORDS;
use crate::memory::Region;
use crate::ops::Ops;
use crate::pool::{Pool, lock};
use crate::simd::{CACHE_LINE, LANES, MAX_LANES};

/// Bytes that a thread reads from the file at a time.
const PIECE: usize = 128 << 10;

/// Tells weights apart for as long as they live: the address of the storage, the first byte there, the type, and the
/// rows and columns.
type Key = (usize, usize, DType, [usize; 2]);

/// Weights that are ready for products with int8 activations.
#[derive(Default)]
pub struct Panels {
    /// Rows in a panel.
    lanes: usize,
    /// All weights one after another, so that a step reads one stream.
    bytes: Region<u8>,
    /// Holding a weight keeps its key from any other.
    places: BTreeMap<Key, (Range<usize>, Weight)>,
}

impl Panels {
    pub(crate) fn new(ops: &Ops, weights: &[&Weight]) -> Result<Self> {
        let (lanes, mut places, mut len) = (ops.set.products.panel_rows(), BTreeMap::new(), 0usize);
        for &weight in weights {
            let start = len.next_multiple_of(CACHE_LINE);
            len = start + weight.rows().next_multiple_of(lanes) * weight.row_bytes();
            places.insert(Self::key(weight), (start..len, weight.clone()));
        }
        let mut bytes = Region::new(len)?;
        bytes.prefer_huge_pages();
        for (place, weight) in places.values() {
            repack(&ops.pool, lanes, weight, &mut bytes[place.clone()])?;
        }
        Ok(Self { lanes, bytes, places })
    }

    pub(crate) fn key(weight: &Weight) -> Key {
        let (storage, range) = weight.location();
        (Arc::as_ptr(storage).addr(), range.start, weight.dtype(), [weight.rows(), weight.columns()])
    }

    pub(crate) fn holds_exactly(&self, weights: &[&Weight]) -> bool {
        weights.len() == self.places.len()
            && weights.iter().all(|weight| self.places.contains_key(&Self::key(weight)))
    }

    /// Those of `weight`. There are none if it is dense, or stays in its file.
    pub(crate) fn kept(&self, weight: &Weight) -> &[u8] {
        self.places.get(&Self::key(weight)).map_or(&[], |(place, _)| &self.bytes[place.clone()])
    }

    /// The same, but a quantised weight must have them.
    pub(crate) fn of(&self, ops: &Ops, weight: &Weight) -> Result<&[u8]> {
        match self.places.get(&Self::key(weight)) {
            Some((place, _)) if self.lanes == ops.set.products.panel_rows() => Ok(&self.bytes[place.clone()]),
            _ if !weight.dtype().is_quantized() => Ok(&[]),
            _ => Err(Error::Invalid(format!("{weight:?} needs the matrix that this device makes of it"))),
        }
    }
}

/// The bytes of a block that are in fields of 16 bits, or of 8 if there is only one.
pub const fn narrow_bytes(dtype: DType) -> usize {
    match dtype {
        DType::MXFP4 => 1,
        // Their scale is followed by bits of their parts' scales.
        DType::IQ4_XS => 4,
        DType::IQ1_M => 8,
        _ => 2 * dtype.format().scale_offsets.len(),
    }
}

fn repack(pool: &Pool, lanes: usize, weight: &Weight, out: &mut [u8]) -> Result<()> {
    let (panel_bytes, outcome) = (lanes * weight.row_bytes(), Mutex::new(Ok(())));
    let piece_panels = PIECE.div_ceil(panel_bytes);
    pool.run_on_rows(out, panel_bytes, piece_panels, |first_panel, panels| {
        let mut source = vec![0; piece_panels * panel_bytes];
        let mut pieces = (first_panel..).step_by(piece_panels).zip(panels.chunks_mut(source.len()));
        let read =
            pieces.try_for_each(|(panel, out)| read_panels(lanes, weight, panel * lanes, &mut source, out));
        if read.is_err() {
            *lock(&outcome) = read;
        }
    });
    lock(&outcome).clone()
}

/// Reads some `panels` of the matrix that starts at `first_row`, a few at a time so that they stay in the cache. `run`
/// gets their bytes, the number of the first, and those of all.
pub(super) fn page(
    lanes: usize,
    weight: &Weight,
    first_row: usize,
    panels: Range<usize>,
    run: impl Fn(&[u8], usize, Range<usize>),
) -> Result<()> {
    thread_local!(static SCRATCH: RefCell<Region<u8>> = RefCell::default());
    let panel_bytes = lanes * weight.row_bytes();
    let piece_panels = PIECE.div_ceil(panel_bytes).next_multiple_of(PANELS);
    SCRATCH.with_borrow_mut(|scratch| {
        let (out, source) =
            scratch.leading(2 * piece_panels * panel_bytes)?.split_at_mut(piece_panels * panel_bytes);
        for first in panels.clone().step_by(piece_panels) {
            let piece = first..panels.end.min(first + piece_panels);
            let out = &mut out[..piece.len() * panel_bytes];
            read_panels(lanes, weight, first_row + first * lanes, source, out)?;
            run(out, first, piece);
        }
        Ok(())
    })
}

/// `source` is scratch, and at least as long as `out`.
fn read_panels(
    lanes: usize,
    weight: &Weight,
    first_row: usize,
    source: &mut [u8],
    out: &mut [u8],
) -> Result<()> {
    let (row_bytes, panel_bytes) = (weight.row_bytes(), lanes * weight.row_bytes());
    let interleave = if lanes == LANES { interleave::<LANES> } else { interleave::<MAX_LANES> };
    let (rows, padding) =
        source[..out.len()].split_at_mut(out.len().min((weight.rows() - first_row) * row_bytes));
    weight.read_rows(first_row, rows)?;
    respell(weight.dtype(), rows);
    padding.fill(0);
    for (rows, panel) in source.chunks_exact(panel_bytes).zip(out.chunks_exact_mut(panel_bytes)) {
        interleave(weight.dtype(), rows, panel);
    }
    Ok(())
}

fn interleave<const LANES: usize>(dtype: DType, rows: &[u8], panel: &mut [u8]) {
    let (block_bytes, row_bytes) = (dtype.block_bytes(), rows.len() / LANES);
    // The narrow fields are together, at one end of the block.
    let (halves_at, halves_len) = (dtype.format().scale_offsets[0], narrow_bytes(dtype));
    let words_at = if halves_at == 0 { halves_len } else { 0 };
    for (block, out) in panel.chunks_exact_mut(LANES * block_bytes).enumerate() {
        let (halves, words) = out.split_at_mut(LANES * halves_len);
        let source = &rows[block * block_bytes..];
        let narrow = if halves_len == 1 { transpose::<1, LANES> } else { transpose::<2, LANES> };
        narrow(&source[halves_at..], row_bytes, halves);
        transpose::<4, LANES>(&source[words_at..], row_bytes, words);
        regroup::<LANES>(dtype, words.as_chunks_mut().0.as_chunks_mut().0);
    }
}

/// Fills `out` with the first field of each row, then the second, and so on.
fn transpose<const FIELD: usize, const LANES: usize>(rows: &[u8], row_bytes: usize, out: &mut [u8]) {
    let out = out.as_chunks_mut::<FIELD>().0.as_chunks_mut::<LANES>().0;
    let rows: [&[[u8; FIELD]]; LANES] =
        std::array::from_fn(|row| &rows[row * row_bytes..].as_chunks().0[..out.len()]);
    for (field, out) in out.iter_mut().enumerate() {
        for (out, row) in out.iter_mut().zip(rows) {
            *out = row[field];
        }
    }
}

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

/// Moves the bits of one block of a panel to where [`unpack`](super::unpack) wants them.
///
/// In a file, the types with codes in two pieces spread a part over the whole block. A panel's block is over a
/// kilobyte, and a processor fetches it badly if it is read out of order: Zen 4 at as little as half the speed.
fn regroup<const LANES: usize>(dtype: DType, words: &mut [Word<LANES>]) {
    match dtype {
        DType::Q5_0 | DType::Q5_1 => {
            words[0] = words[0].map(|word| spread_bits(u32::from_le_bytes(word)).to_le_bytes());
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
fn spread_bits(bits: u32) -> u32 {
    let gather = |byte: u32| {
        let bits = bits >> byte & 0x1111_1111;
        let bits = (bits | bits >> 3) & 0x0303_0303;
        let bits = (bits | bits >> 6) & 0x000f_000f;
        ((bits | bits >> 12) & 0xff) << (8 * byte)
    };
    gather(0) | gather(1) | gather(2) | gather(3)
}

/// Exchanges the bits in `mask` with those `distance` above them.
fn swap_bits(bits: u32, mask: u32, distance: u32) -> u32 {
    let differing = (bits ^ bits >> distance) & mask;
    bits ^ differing ^ differing << distance
}

/// Moves bit `8 * o + 4 * h + b` to bit `4 * h + o` of byte `b`. So each eighth sign lies in the top nibble.
fn spread_signs(signs: u32) -> u32 {
    swap_bits(swap_bits(signs, 0x00aa_00aa, 7), 0x0000_cccc, 14)
}

/// The same for four runs of seven signs, with `nibble` in place of the eighths.
fn spread_sevens(sevens: [u32; 4], nibble: u32) -> u32 {
    spread_signs(u32::from_le_bytes(sevens.map(|seven| seven as u8 & 127))) | nibble << 28
}

/// As [`regroup`], for the types whose bits are best moved while each block is still in one piece.
fn respell(dtype: DType, blocks: &mut [u8]) {
    let mut each = |bytes: Range<usize>, step: usize, change: fn(u32) -> u32| {
        for block in blocks.chunks_exact_mut(dtype.block_bytes()) {
            for word in block[bytes.clone()].as_chunks_mut().0.iter_mut().step_by(step) {
                *word = change(u32::from_le_bytes(*word)).to_le_bytes();
            }
        }
    };
    let signs_and_scale = |word: u32| spread_sevens([0, 7, 14, 21].map(|from| word >> from), word >> 28);
    match dtype {
        DType::IQ3_S => each(74..106, 1, spread_signs),
        DType::IQ3_XXS => each(66..98, 1, signs_and_scale),
        DType::IQ2_S => each(34..66, 1, spread_signs),
        DType::IQ2_XXS => each(6..66, 2, signs_and_scale),
        DType::Q1_0 => each(2..18, 1, spread_bits),
        // A byte's four codes go to four bytes.
        DType::Q2_0 => each(2..18, 1, |word| swap_bits(swap_bits(word, 0x00cc_00cc, 6), 0x0000_f0f0, 12)),
        DType::IQ2_XS => {
            // A part becomes the low bytes of its indices, and its signs with their ninth bits.
            for part in blocks
                .as_chunks_mut::<74>()
                .0
                .iter_mut()
                .flat_map(|block| block[2..66].as_chunks_mut::<8>().0)
            {
                let [low, high] = [0, 1].map(|byte| [0, 2, 4, 6].map(|at| part[at + byte]));
                let ninths = high.iter().rev().fold(0, |ninths, &high| ninths << 1 | u32::from(high & 1));
                part[..4].copy_from_slice(&low);
                part[4..].copy_from_slice(
                    &spread_sevens(high.map(|high| u32::from(high >> 1)), ninths).to_le_bytes(),
                );
            }
        }
        DType::IQ1_M => {
            // The four fields become the block's scale, and each bit of all its runs' scales.
            for block in blocks.as_chunks_mut::<56>().0 {
                let fields: [u16; 4] = bytemuck::pod_read_unaligned(&block[48..]);
                let scale = fields.iter().rev().fold(0, |scale, field| scale << 4 | field >> 12);
                let plane =
                    |bit: usize| (0..16).map(|run| (fields[run / 4] >> (run % 4 * 3 + bit) & 1) << run).sum();
                block[48..].copy_from_slice(bytemuck::bytes_of(&[scale, plane(0), plane(1), plane(2)]));
            }
        }
        _ => {}
    }
}
