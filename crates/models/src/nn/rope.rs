//! Rotary position embedding: its settings, and its frequencies under each way of stretching the context.

use std::f64::consts::TAU;

use pewter_formats::Weights;
use pewter_formats::settings::{MAX_HEAD_DIM, check_above, check_size, is_positive, unsupported};
use pewter_graph::{Rope, RopePairs, Weight};

use super::TextConfig;
use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq)]
pub struct RopeConfig {
    pub theta: f64,
    /// How many elements of each head rotate.
    pub dims: usize,
    /// Follows the order in which the file keeps the rows of the q and k projections.
    pub pairs: RopePairs,
    pub scaling: RopeScaling,
    /// Multiplies q and k as they rotate.
    pub attention_factor: f64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RopeScaling {
    /// No pair is slowed.
    None,
    /// All are slowed by the factor.
    Linear { factor: f64 },
    /// Only this share of the pairs turns: the fastest.
    Proportional { share: f64 },
    /// Those with fewer than `high_freq_factor` turns in the original context are slowed, wholly below the low one.
    Llama3 { factor: f64, original_context: f64, low_freq_factor: f64, high_freq_factor: f64 },
    /// The same from `beta_fast` turns to `beta_slow`, with a ramp over the pairs' indices.
    Yarn { factor: f64, original_context: f64, beta_fast: f64, beta_slow: f64, truncate: bool },
}

pub(super) const YARN_BETA_FAST: f64 = 32.0;
pub(super) const YARN_BETA_SLOW: f64 = 1.0;
/// The base that llama.cpp takes where a GGUF states none.
pub const ROPE_THETA: f64 = 10_000.0;

/// The attention factor that the YaRN paper fits to a scaling factor.
pub(crate) fn yarn_attention_factor(factor: f64, mscale: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 1.0 + 0.1 * mscale * factor.ln() }
}

pub fn unsupported_rope(file: &str, kind: &str) -> Error {
    let instead = "with default, linear, llama3 or yarn RoPE";
    unsupported(file, format!("RoPE scaling of the kind {kind:?}"), instead)
}

/// The kernels of attention take a head eight elements at a time.
pub(crate) fn check_head_dim(file: &str, head_dim: usize) -> Result<()> {
    if check_size(file, "head size", head_dim, MAX_HEAD_DIM)?.is_multiple_of(8) {
        return Ok(());
    }
    Err(unsupported(file, format!("heads of {head_dim}"), "whose head size is a multiple of 8"))
}

impl RopeConfig {
    pub fn plain(theta: f64, dims: usize, pairs: RopePairs) -> Self {
        Self { theta, dims, pairs, scaling: RopeScaling::None, attention_factor: 1.0 }
    }

    pub fn rope(&self) -> Rope {
        let frequencies = (0..self.dims / 2).map(|pair| frequency(self, pair) as f32).collect();
        Rope::new(frequencies, self.pairs, self.attention_factor as f32)
    }

    /// The same, for a checkpoint that may store its scaling as a table.
    pub fn load(&self, weights: &Weights) -> Result<Rope> {
        let divisors = weights.get_optional("rope_divisors.weight", &[self.dims / 2])?;
        divisors.map_or_else(|| Ok(self.rope()), |divisors| self.slowed_by(&divisors))
    }

    /// With each pair's frequency divided.
    pub fn slowed(&self, divisors: &[f32]) -> Rope {
        let rope = self.rope();
        Rope {
            frequencies: rope
                .frequencies
                .iter()
                .zip(divisors)
                .map(|(plain, divisor)| plain / divisor)
                .collect(),
            ..rope
        }
    }

    pub fn slowed_by(&self, table: &Weight) -> Result<Rope> {
        let divisors = table.to_f32()?;
        match divisors.iter().find(|&&divisor| !is_positive(divisor)) {
            Some(wrong) => {
                Err(Error::Invalid(format!("tensor {} holds {wrong}; convert the model again", table.name())))
            }
            None => Ok(self.slowed(&divisors)),
        }
    }

    /// Model cards have users add YaRN to a config and leave its context length as it is.
    pub(super) fn extend_context(&self, config: &mut TextConfig) {
        if let RopeScaling::Yarn { factor, original_context, .. } = self.scaling {
            config.context = config.context.max((factor * original_context) as u32 as usize);
        }
    }

    /// Checks it together with the size of its heads.
    pub fn check(&self, file: &str, head_dim: usize) -> Result<()> {
        check_head_dim(file, head_dim)?;
        if !check_size(file, "number of rotated dimensions", self.dims, head_dim)?.is_multiple_of(2) {
            return Err(Error::damaged(file, "it rotates an odd number of dimensions"));
        }
        check_above(file, "RoPE base", self.theta, 1.0)?;
        check_above(file, "attention factor", self.attention_factor, 0.0)?;
        let positive = |what: &str, value: f64| check_above(file, what, value, 0.0);
        match self.scaling {
            RopeScaling::None => Ok(()),
            RopeScaling::Linear { factor } => positive("RoPE factor", factor),
            RopeScaling::Proportional { share } => positive("partial_rotary_factor", share),
            RopeScaling::Llama3 { factor, original_context, low_freq_factor, high_freq_factor } => {
                positive("RoPE factor", factor)?;
                positive("original context length", original_context)?;
                positive("low_freq_factor", low_freq_factor)?;
                check_above(file, "high_freq_factor", high_freq_factor, low_freq_factor)
            }
            RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, .. } => {
                positive("RoPE factor", factor)?;
                positive("original context length", original_context)?;
                positive("beta_fast", beta_fast)?;
                positive("beta_slow", beta_slow)
            }
        }
    }
}

/// Each scaling slows a pair down by up to its `factor`; they differ in which pairs and by how much.
fn frequency(config: &RopeConfig, pair: usize) -> f64 {
    let (pair, dims) = (pair as f64, config.dims as f64);
    let plain = config.theta.powf(-2.0 * pair / dims);
    let (factor, slowed_share) = match config.scaling {
        RopeScaling::None => return plain,
        RopeScaling::Proportional { share } => {
            return if pair < (share * dims / 2.0).floor() { plain } else { 0.0 };
        }
        RopeScaling::Linear { factor } => (factor, 1.0),
        RopeScaling::Llama3 { factor, original_context, low_freq_factor, high_freq_factor } => {
            let turns = original_context * plain / TAU;
            (factor, 1.0 - ramp(turns, low_freq_factor, high_freq_factor))
        }
        RopeScaling::Yarn { factor, original_context, beta_fast, beta_slow, truncate } => {
            let pair_that_turns =
                |turns: f64| dims / 2.0 * (original_context / (turns * TAU)).log(config.theta);
            let (mut first, mut last) = (pair_that_turns(beta_fast), pair_that_turns(beta_slow));
            if truncate {
                (first, last) = (first.floor(), last.ceil());
            }
            (factor, ramp(pair, first.max(0.0), last.min(dims - 1.0)))
        }
    };
    plain * (1.0 - slowed_share + slowed_share / factor)
}

/// 0 up to `start`, 1 from `end`, and linear between them.
fn ramp(x: f64, start: f64, end: f64) -> f64 {
    let span = if start == end { 0.001 } else { end - start };
    ((x - start) / span).clamp(0.0, 1.0)
}
