//! Seeded weights.

use std::sync::Arc;

pub use pewter_graph::blocks::Random;
use pewter_graph::{DType, Weight};

/// Values around 1, like a norm's weight.
pub fn vector(random: &mut Random, len: usize) -> Weight {
    let values: Vec<f32> = (0..len).map(|_| 1.0 + 0.5 * random.number()).collect();
    Weight::from_f32("vector", &[len], &values).unwrap()
}

/// It starts at any byte, between bytes that are NaN.
pub fn matrix(random: &mut Random, dtype: DType, rows: usize, columns: usize) -> Weight {
    let offset = random.below(64);
    matrix_at(random, offset, dtype, [rows, columns])
}

pub fn matrix_at(random: &mut Random, offset: usize, dtype: DType, [rows, columns]: [usize; 2]) -> Weight {
    let bytes = [vec![0xff; offset], random.matrix_bytes(dtype, rows, columns), vec![0xff; 256]].concat();
    Weight::new("matrix", dtype, &[rows, columns], Arc::new(bytes), offset).unwrap()
}
