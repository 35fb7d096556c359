//! Each block type, element by element.

use std::array;

use half::{bf16, f16};

use crate::{DType, FP4_VALUES, Grid, IQ4_VALUES};

/// Decodes whole blocks. `bytes` may have any alignment and must hold exactly `out.len()` elements.
pub fn decode(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    assert!(
        out.len().is_multiple_of(dtype.block_len()) && bytes.len() == dtype.bytes(out.len()),
        "{} bytes of {dtype} are not {} elements",
        bytes.len(),
        out.len()
    );
    dtype.decode_blocks(bytes, out);
}

pub fn each<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    out: &mut [f32],
    block: impl Fn(&[u8; BYTES]) -> [f32; LEN],
) {
    for (bytes, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *out = block(bytes);
    }
}

pub fn whole(b: &[u8; 4]) -> [f32; 1] {
    [u32::from_le_bytes(*b) as f32]
}

pub fn single(b: &[u8; 4]) -> [f32; 1] {
    [f32::from_le_bytes(*b)]
}

pub fn half(b: &[u8; 2]) -> [f32; 1] {
    [f16::from_le_bytes(*b).to_f32_const()]
}

pub fn brain(b: &[u8; 2]) -> [f32; 1] {
    [bf16::from_le_bytes(*b).to_f32()]
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// Field `i` of fields `bits` wide, stored in runs of `run` bytes: a run holds its first `run` fields in
/// its lowest bits, the next `run` above them, and so on.
fn field(bytes: &[u8], bits: usize, run: usize, i: usize) -> u8 {
    let per_run = run * 8 / bits;
    (bytes[i / per_run * run + i % run] >> (i % per_run / run * bits)) & ((1 << bits) - 1)
}

pub fn q4_0(b: &[u8; 18]) -> [f32; 32] {
    let d = half_at(b, 0);
    array::from_fn(|i| d * (f32::from(field(&b[2..], 4, 16, i)) - 8.0))
}

pub fn q4_1<const BYTES: usize, const LEN: usize>(b: &[u8; BYTES]) -> [f32; LEN] {
    let (d, min) = (half_at(b, 0), half_at(b, 2));
    array::from_fn(|i| d * f32::from(field(&b[4..], 4, 16, i)) + min)
}

/// Four bytes of fifth bits, then sixteen of nibbles.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from(field(bytes, 1, 1, i) << 4 | field(&bytes[4..], 4, 16, i))
}

pub fn q5_0(b: &[u8; 22]) -> [f32; 32] {
    let d = half_at(b, 0);
    array::from_fn(|i| d * (five_bits(&b[2..], i) - 16.0))
}

pub fn q5_1(b: &[u8; 24]) -> [f32; 32] {
    let (d, min) = (half_at(b, 0), half_at(b, 2));
    array::from_fn(|i| d * five_bits(&b[4..], i) + min)
}

pub fn q8_0(b: &[u8; 34]) -> [f32; 32] {
    let d = half_at(b, 0);
    array::from_fn(|i| d * f32::from(b[2 + i] as i8))
}

pub fn q2_g64(b: &[u8; 20]) -> [f32; 64] {
    array::from_fn(|i| half_at(b, 0) * f32::from(field(&b[4..], 2, 4, i)) + half_at(b, 2))
}

pub fn q3_g64(b: &[u8; 28]) -> [f32; 64] {
    array::from_fn(|i| {
        let part = &b[4 + i / 32 * 12..];
        half_at(b, 0) * f32::from(field(part, 1, 4, i % 32) << 2 | field(&part[4..], 2, 4, i % 32))
            + half_at(b, 2)
    })
}

pub fn q6_g32(b: &[u8; 28]) -> [f32; 32] {
    let (d, min) = (half_at(b, 0), half_at(b, 2));
    array::from_fn(|i| d * f32::from(field(&b[4..], 2, 4, i) << 4 | field(&b[12..], 4, 16, i)) + min)
}

pub fn q8_g32(b: &[u8; 36]) -> [f32; 32] {
    let (d, min) = (half_at(b, 0), half_at(b, 2));
    array::from_fn(|i| d * f32::from(b[4 + i] ^ 0x80) + min)
}

pub fn iq4_nl(b: &[u8; 18]) -> [f32; 32] {
    let d = half_at(b, 0);
    array::from_fn(|i| d * f32::from(IQ4_VALUES[usize::from(field(&b[2..], 4, 16, i))]))
}

pub fn q2_k(b: &[u8; 84]) -> [f32; 256] {
    let (d, d_min) = (half_at(b, 80), half_at(b, 82));
    array::from_fn(|i| {
        let (scale, min) = (b[i / 16] & 15, b[i / 16] >> 4);
        d * f32::from(scale) * f32::from(field(&b[16..], 2, 32, i)) - d_min * f32::from(min)
    })
}

/// The signed 6-bit scales of a Q3_K block's sixteen parts, from its twelve bytes of them.
fn q3_k_scales(bytes: &[u8]) -> [i8; 16] {
    array::from_fn(|part| (field(&bytes[8..], 2, 4, part) << 4 | field(bytes, 4, 8, part)) as i8 - 32)
}

pub fn q3_k(b: &[u8; 110]) -> [f32; 256] {
    let (d, scales) = (half_at(b, 108), q3_k_scales(&b[96..108]));
    array::from_fn(|i| {
        let code = field(b, 1, 32, i) << 2 | field(&b[32..], 2, 32, i);
        d * f32::from(scales[i / 16]) * (f32::from(code) - 4.0)
    })
}

/// The 6-bit scale and minimum of a Q4_K or Q5_K block's eight parts, from its twelve bytes of them.
fn q4_k_scales(bytes: &[u8]) -> [(u8, u8); 8] {
    array::from_fn(|part| match part.checked_sub(4) {
        None => (bytes[part] & 63, bytes[part + 4] & 63),
        Some(low) => {
            let nibbles = bytes[low + 8];
            (bytes[low] >> 6 << 4 | nibbles & 15, bytes[low + 4] >> 6 << 4 | nibbles >> 4)
        }
    })
}

fn scaled_with_minimum(b: &[u8], code: impl Fn(usize) -> u8) -> [f32; 256] {
    let (d, d_min, scales) = (half_at(b, 0), half_at(b, 2), q4_k_scales(&b[4..16]));
    array::from_fn(|i| {
        let (scale, min) = scales[i / 32];
        d * f32::from(scale) * f32::from(code(i)) - d_min * f32::from(min)
    })
}

pub fn q4_k(b: &[u8; 144]) -> [f32; 256] {
    scaled_with_minimum(b, |i| field(&b[16..], 4, 32, i))
}

pub fn q5_k(b: &[u8; 176]) -> [f32; 256] {
    scaled_with_minimum(b, |i| field(&b[16..], 1, 32, i) << 4 | field(&b[48..], 4, 32, i))
}

pub fn q6_k(b: &[u8; 210]) -> [f32; 256] {
    let d = half_at(b, 208);
    array::from_fn(|i| {
        let code = field(&b[128..], 2, 32, i) << 4 | field(b, 4, 64, i);
        d * f32::from(b[192 + i / 16] as i8) * (f32::from(code) - 32.0)
    })
}

/// The signed 6-bit scales of an IQ4_XS block's eight parts, from its six bytes of them.
fn iq4_xs_scales(bytes: &[u8]) -> [i8; 8] {
    array::from_fn(|part| (field(bytes, 2, 1, part) << 4 | field(&bytes[2..], 4, 1, part)) as i8 - 32)
}

pub fn iq4_xs(b: &[u8; 136]) -> [f32; 256] {
    let (d, scales) = (half_at(b, 0), iq4_xs_scales(&b[2..8]));
    array::from_fn(|i| {
        d * f32::from(scales[i / 32]) * f32::from(IQ4_VALUES[usize::from(field(&b[8..], 4, 16, i))])
    })
}

fn short_at(block: &[u8], at: usize) -> usize {
    usize::from(block[at]) | usize::from(block[at + 1]) << 8
}

/// Element `i` of a block, from the index of its entry and a byte with the signs of its eight neighbours.
fn signed(grid: Grid, index: usize, signs: u8, i: usize) -> f32 {
    f32::from(grid.element(index, i % grid.len)) * if signs >> (i % 8) & 1 == 1 { -1.0 } else { 1.0 }
}

/// Of eight signs only seven are stored. An even number are negative.
fn with_parity(seven: usize) -> u8 {
    (seven & 127) as u8 | ((seven & 127).count_ones() as u8) << 7
}

/// The signs for element `i` and the scale, from a word with four runs of seven signs and a nibble.
fn signs_and_scale(word: &[u8], i: usize) -> (u8, u8) {
    (with_parity((short_at(word, 0) | short_at(word, 2) << 16) >> (i % 32 / 8 * 7)), word[3] >> 4)
}

/// The parts of these types have odd scales, and only the number before the last bit is stored.
fn odd(half: impl Into<f32>) -> f32 {
    2.0 * half.into() + 1.0
}

pub fn iq2_xxs(b: &[u8; 66]) -> [f32; 256] {
    array::from_fn(|i| {
        let part = &b[2 + i / 32 * 8..];
        let (signs, scale) = signs_and_scale(&part[4..], i);
        half_at(b, 0) * odd(scale) / 8.0 * signed(Grid::IQ2_XXS, part[i / 8 % 4].into(), signs, i)
    })
}

pub fn iq2_xs(b: &[u8; 74]) -> [f32; 256] {
    array::from_fn(|i| {
        let (both, scale) = (short_at(b, 2 + i / 8 * 2), field(&b[66..], 4, 1, i / 16));
        half_at(b, 0) * odd(scale) / 8.0 * signed(Grid::IQ2_XS, both & 511, with_parity(both >> 9), i)
    })
}

pub fn iq2_s(b: &[u8; 82]) -> [f32; 256] {
    array::from_fn(|i| {
        let index = usize::from(b[2 + i / 8]) | usize::from(field(&b[66..], 2, 1, i / 8)) << 8;
        half_at(b, 0) * odd(field(&b[74..], 4, 1, i / 16)) / 8.0
            * signed(Grid::IQ2_S, index, b[34 + i / 8], i)
    })
}

pub fn iq3_xxs(b: &[u8; 98]) -> [f32; 256] {
    array::from_fn(|i| {
        let (signs, scale) = signs_and_scale(&b[66 + i / 32 * 4..], i);
        half_at(b, 0) * odd(scale) / 4.0 * signed(Grid::IQ3_XXS, b[2 + i / 4].into(), signs, i)
    })
}

pub fn iq3_s(b: &[u8; 110]) -> [f32; 256] {
    array::from_fn(|i| {
        let index = usize::from(b[2 + i / 4]) | usize::from(field(&b[66..], 1, 1, i / 4)) << 8;
        half_at(b, 0) * odd(field(&b[106..], 4, 1, i / 32)) * signed(Grid::IQ3_S, index, b[74 + i / 8], i)
    })
}

/// Element `i` of a block of IQ1, from the low byte of its entry's index and the three bits above that.
fn shifted(low: u8, high: usize, is_down: bool, i: usize) -> f32 {
    let level = Grid::IQ1.element(usize::from(low) | (high & 7) << 8, i % 8);
    f32::from(level + if is_down { -1 } else { 1 }) / 8.0
}

pub fn iq1_s(b: &[u8; 50]) -> [f32; 256] {
    array::from_fn(|i| {
        let part = short_at(b, 34 + i / 32 * 2);
        half_at(b, 0)
            * odd((part >> 12) as u8 & 7)
            * shifted(b[2 + i / 8], part >> (i / 8 % 4 * 3), part >> 15 == 1, i)
    })
}

pub fn iq1_m(b: &[u8; 56]) -> [f32; 256] {
    let d = half_at(&[b[49] >> 4 | b[51] & 0xf0, b[53] >> 4 | b[55] & 0xf0], 0);
    array::from_fn(|i| {
        let (high, scale) = (field(&b[32..], 4, 1, i / 8), short_at(b, 48 + i / 64 * 2) >> (i / 16 % 4 * 3));
        d * odd(scale as u8 & 7) * shifted(b[i / 8], high.into(), high > 7, i)
    })
}

pub fn mxfp4(b: &[u8; 17]) -> [f32; 32] {
    let d = 2f64.powi(i32::from(b[0]) - 128) as f32;
    array::from_fn(|i| d * f32::from(FP4_VALUES[usize::from(field(&b[1..], 4, 16, i))]))
}

pub fn fp4_g16(b: &[u8; 20]) -> [f32; 32] {
    array::from_fn(|i| half_at(b, i / 16 * 2) * f32::from(FP4_VALUES[usize::from(field(&b[4..], 4, 16, i))]))
}

pub fn q2_0(b: &[u8; 18]) -> [f32; 64] {
    array::from_fn(|i| half_at(b, 0) * (f32::from(field(&b[2..], 2, 1, i)) - 1.0))
}

pub fn q1_0(b: &[u8; 18]) -> [f32; 128] {
    array::from_fn(|i| half_at(b, 0) * (2.0 * f32::from(field(&b[2..], 1, 1, i)) - 1.0))
}
