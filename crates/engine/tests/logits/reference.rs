//! What transformers computed, and how far from it logits may be.

use std::fmt;

use half::f16;
use pewter_testing::fixture;

use crate::draft::read_tensors;

/// Well above f16 rounding, and at most a third of what one setting of a fixture changes.
const DENSE_L2: f64 = 0.02;
const QUANTIZED_KL: f64 = 0.02;
/// Random weights give flat distributions, on which KL alone would let a relative error of 0.2 pass.
/// This leaves room for 8-bit activations, which cost up to 0.045.
const QUANTIZED_L2: f64 = 0.06;

pub struct Reference {
    pub tokens: Vec<u32>,
    /// The token ids whose logits were kept.
    columns: Vec<u32>,
    logits: Vec<f64>,
}

pub struct Errors {
    relative_l2: f64,
    mean_kl: f64,
}

impl Reference {
    pub fn read(name: &str) -> Self {
        let tensors = read_tensors(&fixture("logits").join(format!("{name}.safetensors")));
        let ids = |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        let logits = &tensors["logits"];
        Self {
            tokens: ids(&tensors["tokens"].bytes),
            columns: match tensors.get("columns") {
                Some(columns) => ids(&columns.bytes),
                None => (0..logits.shape[1] as u32).collect(),
            },
            logits: logits
                .bytes
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f16::from_le_bytes(bytes).into())
                .collect(),
        }
    }

    pub fn truncate(&mut self, tokens: usize) {
        self.tokens.truncate(tokens);
        self.logits.truncate(tokens * self.columns.len());
    }

    pub fn compare(&self, logits: &[f32], vocabulary: usize) -> Errors {
        assert_eq!(logits.len(), self.tokens.len() * vocabulary);
        let (mut squared_error, mut squared_norm, mut kl) = (0.0, 0.0, 0.0);
        for (row, expected) in logits.chunks(vocabulary).zip(self.logits.chunks(self.columns.len())) {
            let actual: Vec<f64> = self.columns.iter().map(|&id| row[id as usize].into()).collect();
            let (actual_total, expected_total) = (log_sum_exp(&actual), log_sum_exp(expected));
            for (a, e) in actual.iter().zip(expected) {
                squared_error += (a - e).powi(2);
                squared_norm += e * e;
                kl += (e - expected_total).exp() * ((e - expected_total) - (a - actual_total));
            }
        }
        Errors { relative_l2: (squared_error / squared_norm).sqrt(), mean_kl: kl / self.tokens.len() as f64 }
    }
}

impl Errors {
    /// False for NaN.
    pub fn are_within_limits(&self, quantized: bool) -> bool {
        match quantized {
            true => self.mean_kl < QUANTIZED_KL && self.relative_l2 <= QUANTIZED_L2,
            false => self.relative_l2 <= DENSE_L2,
        }
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "relative L2 {:.5}  mean KL {:.1e}", self.relative_l2, self.mean_kl)
    }
}

fn log_sum_exp(values: &[f64]) -> f64 {
    let largest = values.iter().copied().fold(f64::MIN, f64::max);
    largest + values.iter().map(|value| (value - largest).exp()).sum::<f64>().ln()
}
