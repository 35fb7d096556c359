//! MLX's affine quantisation, whose codes, scales and biases lie apart, as blocks.

use std::array;

use half::f16;

use super::converted;
use crate::{DType, Result, Weight, ensure};

/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 19;
const PART_LEN: usize = 32;
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// [`PART_LEN`] codes, a byte each.
type Codes = [u64; 4];

/// A tensor whose elements are `code * scale + bias`, with a scale and a bias for each group of a row.
#[derive(Debug, Clone)]
pub struct Affine {
    /// U32 words that hold each row's codes back to back, from the lowest bit on.
    pub codes: Weight,
    pub scales: Weight,
    pub biases: Weight,
    pub bits: usize,
    pub group: usize,
}

impl Affine {
    pub const BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
    pub const GROUPS: [usize; 3] = [32, 64, 128];

    /// The same tensor in a block type, converted as it is read.
    ///
    /// Blocks have f16 scales and offsets, which hold any from f16, and any from bf16 of at least 2^-17. Others
    /// move an element by little more than half its group's scale. One too large is an error of that read.
    pub fn blocks(self) -> Result<Weight> {
        let Self { codes, scales, biases, bits, group } = &self;
        let name = codes.name().to_owned();
        ensure!(
            Self::BITS.contains(bits) && Self::GROUPS.contains(group),
            "tensor {name} cannot have codes of {bits} bits in groups of {group}"
        );
        let outer = codes.dims().split_last().map_or(&[][..], |(_, outer)| outer);
        let columns = scales.columns() * group;
        ensure!(
            codes.dtype() == DType::U32
                && codes.columns() * 32 == columns * bits
                && [scales, biases].iter().all(|part| {
                    DType::DENSE.contains(&part.dtype())
                        && part.dims() == [outer, &[columns / group]].concat()
                }),
            "{codes:?}, {scales:?} and {biases:?} are not codes of {bits} bits in groups of {group}"
        );
        let (dtype, dims) = (self.dtype(), [outer, &[columns]].concat());
        let fill = match bits {
            2 => Self::fill::<2>,
            3 => Self::fill::<3>,
            4 => Self::fill::<4>,
            5 => Self::fill::<5>,
            6 => Self::fill::<6>,
            _ => Self::fill::<8>,
        };
        converted(&name, dtype, &dims, PIECE, move |first_row, out| fill(&self, first_row, out))
    }

    fn dtype(&self) -> DType {
        match self.bits {
            ..=4 if self.group == PART_LEN => DType::Q4_1,
            2 => DType::Q2_G64,
            3 => DType::Q3_G64,
            4 => DType::Q4_G64,
            5 => DType::Q5_1,
            6 => DType::Q6_G32,
            _ => DType::Q8_G32,
        }
    }

    fn fill<const BITS: usize>(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        let dtype = self.dtype();
        let (block_bytes, group_bytes) = (dtype.block_bytes(), dtype.bytes(self.group));
        let groups = out.len() / group_bytes;
        let numbers = |weight: &Weight| weight.rows_to_f32(first_row, groups / weight.columns());
        let (scales, biases) = (numbers(&self.scales)?, numbers(&self.biases)?);
        // The padding lets the last codes be loaded as a whole u64 too.
        let len = groups * self.group * BITS / 8;
        let mut packed = vec![0; len + 8];
        self.codes.read_rows(first_row, &mut packed[..len])?;

        let mut at = 0;
        for ((out, scale), bias) in out.chunks_exact_mut(group_bytes).zip(scales).zip(biases) {
            let ((step, factor), offset) = (half_scale(scale, BITS), f16::from_f32(bias));
            ensure!(
                step.is_finite() && offset.is_finite(),
                "tensor {} has a group with the scale {scale} and the bias {bias}, but both must be numbers up to 65504; \
                 download or convert the model again",
                self.codes.name()
            );
            for block in out.chunks_exact_mut(block_bytes) {
                block[..2].copy_from_slice(&step.to_le_bytes());
                block[2..4].copy_from_slice(&offset.to_le_bytes());
                for part in block[4..].chunks_exact_mut(4 * dtype.format().bits) {
                    let codes = unpack::<BITS>(&packed[at..]);
                    pack::<BITS>(factor.map_or(codes, |factor| rescaled(codes, factor)), part);
                    at += PART_LEN * BITS / 8;
                }
            }
        }
        Ok(())
    }
}

/// `scale` as f16. Where that is so coarse that the largest code would be off by half a step, it is the next
/// f16 away from zero instead, with the factor that fits the codes to it.
#[inline]
fn half_scale(scale: f32, bits: usize) -> (f16, Option<f32>) {
    let nearest = f16::from_f32(scale);
    let drift = (nearest.to_f32() - scale).abs() * (1 << bits) as f32;
    if drift <= scale.abs() / 2.0 || !nearest.is_finite() {
        return (nearest, None);
    }
    let step = f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32().abs() < scale.abs()));
    (step, Some(scale / step.to_f32()))
}

#[cold]
fn rescaled(codes: Codes, factor: f32) -> Codes {
    codes.map(|eight| {
        u64::from_le_bytes(eight.to_le_bytes().map(|code| (f32::from(code) * factor + 0.5) as u8))
    })
}

#[inline(always)]
fn unpack<const BITS: usize>(packed: &[u8]) -> Codes {
    let packed = &packed[..3 * BITS + 8];
    array::from_fn(|i| {
        let mut eight = u64::from_le_bytes(array::from_fn(|byte| packed[i * BITS + byte]));
        // Each round moves the upper half of every run of codes to its own bytes.
        for (count, runs) in [(4, 1u64), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
            let mask = ((1 << (count * BITS)) - 1) * runs;
            eight = (eight & mask) | ((eight >> (count * BITS)) & mask) << (8 * count);
        }
        eight
    })
}

/// Writes what follows a block's scale and offset, or one half of that in a block of 64.
#[inline(always)]
fn pack<const BITS: usize>(codes: Codes, out: &mut [u8]) {
    if BITS == 8 {
        for (out, eight) in out.as_chunks_mut().0.iter_mut().zip(codes) {
            *out = (eight ^ (0x80 * EACH_BYTE)).to_le_bytes();
        }
        return;
    }
    let words: [u32; 8] = bytemuck::cast(codes);
    // Each byte of a word gets `bits` of the same byte of each of several words in turn.
    let gathered = |words: &[u32], from: usize, bits: usize| {
        let mask = ((1 << bits) - 1) * 0x0101_0101;
        words.iter().rev().fold(0, |all: u32, word| all << bits | word >> from & mask).to_le_bytes()
    };
    if out.len() < 16 {
        let (thirds, pairs) = out.split_at_mut(out.len() - 8);
        thirds.copy_from_slice(&gathered(&words, 2, 1)[..thirds.len()]);
        return pairs
            .copy_from_slice([0, 4].map(|first| gathered(&words[first..first + 4], 0, 2)).as_flattened());
    }
    let (high, nibbles) = out.split_at_mut(4 * BITS.saturating_sub(4));
    let low = codes.map(|eight| eight & (15 * EACH_BYTE));
    nibbles[..8].copy_from_slice(&(low[0] | low[2] << 4).to_le_bytes());
    nibbles[8..16].copy_from_slice(&(low[1] | low[3] << 4).to_le_bytes());
    if BITS == 5 {
        // The product gathers the lowest bit of each byte in its top byte.
        high.copy_from_slice(
            &codes.map(|eight| ((eight >> 4 & EACH_BYTE).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8),
        );
    } else if BITS == 6 {
        high.copy_from_slice([0, 4].map(|first| gathered(&words[first..first + 4], 4, 2)).as_flattened());
    }
}
