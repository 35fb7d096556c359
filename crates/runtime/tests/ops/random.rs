//! Seeded inputs and weights.

use std::sync::Arc;

use half::{bf16, f16};
use pewter_graph::{DType, Weight, blocks};

/// SplitMix64.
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

    /// Values around 1, like a norm's weight.
    pub fn vector(&mut self, len: usize) -> Weight {
        let values: Vec<f32> = (0..len).map(|_| 1.0 + 0.5 * self.number()).collect();
        Weight::from_f32("vector", &[len], &values).unwrap()
    }

    /// Random bits in every field but the scales. It starts at any byte, between bytes that are NaN.
    pub fn matrix(&mut self, dtype: DType, rows: usize, columns: usize) -> Weight {
        let offset = self.below(64);
        let mut bytes = vec![0xff; offset];
        // Keeps products near 1, so that a residual or a bias neither hides them nor is hidden.
        let size = 2.0 / (columns as f32).sqrt();
        let largest_level = match dtype {
            DType::Q4_K | DType::Q5_K | DType::Q6_K | DType::IQ4_XS => 1000.0,
            DType::Q8_0 | DType::IQ4_NL | DType::Q3_K => 100.0,
            _ => 16.0,
        };
        for _ in 0..rows * columns / dtype.block_len() {
            match dtype {
                DType::F32 => bytes.extend((size * self.number()).to_le_bytes()),
                DType::F16 => bytes.extend(f16::from_f32(size * self.number()).to_le_bytes()),
                DType::BF16 => bytes.extend(bf16::from_f32(size * self.number()).to_le_bytes()),
                _ => {
                    let start = bytes.len();
                    bytes.extend((0..dtype.block_bytes()).map(|_| self.bits() as u8));
                    for at in blocks::scale_offsets(dtype) {
                        let scale = f16::from_f32(size / largest_level * self.number());
                        bytes[start + at..][..2].copy_from_slice(&scale.to_le_bytes());
                    }
                }
            }
        }
        bytes.extend([0xff; 256]);
        Weight::new("matrix", dtype, &[rows, columns], Arc::new(bytes), offset).unwrap()
    }
}
