use half::{bf16, f16};

use crate::DType;

/// A seeded source of test data (SplitMix64).
#[derive(Debug, Clone)]
pub struct Random(pub u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.bits() % end as u64) as usize
    }

    /// Uniform between -1 and 1.
    pub fn number(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    pub fn numbers(&mut self, count: usize, scale: f32) -> Vec<f32> {
        (0..count).map(|_| scale * self.number()).collect()
    }

    /// A matrix whose products with values near 1 are near 1. A block has random bits in every field
    /// but its scales.
    pub fn matrix_bytes(&mut self, dtype: DType, rows: usize, columns: usize) -> Vec<u8> {
        let size = 2.0 / (columns as f32).sqrt();
        let format = dtype.format();
        let mut bytes = vec![0; dtype.bytes(rows * columns)];
        for block in bytes.chunks_exact_mut(dtype.block_bytes()) {
            match dtype {
                DType::F32 => block.copy_from_slice(&(size * self.number()).to_le_bytes()),
                DType::F16 => block.copy_from_slice(&f16::from_f32(size * self.number()).to_le_bytes()),
                DType::BF16 => block.copy_from_slice(&bf16::from_f32(size * self.number()).to_le_bytes()),
                _ => {
                    block
                        .chunks_mut(8)
                        .for_each(|part| part.copy_from_slice(&self.bits().to_le_bytes()[..part.len()]));
                    for &at in format.scale_offsets {
                        format.scale.write(size / format.peak * self.number(), &mut block[at..]);
                    }
                }
            }
        }
        bytes
    }
}
