//! The frequencies of rotary position embedding, under each way of stretching the context.

use std::f64::consts::TAU;

use pewter_formats::{Error, Result, RopeConfig, RopeScaling, Weights};
use pewter_graph::Rope;

pub fn of(config: &RopeConfig) -> Rope {
    let frequencies = (0..config.dims / 2).map(|pair| frequency(config, pair) as f32).collect();
    Rope { frequencies, pairs: config.pairs, scale: config.attention_factor as f32, axes: None }
}

/// The same, for a checkpoint that may store its scaling as a table.
pub fn load(config: &RopeConfig, weights: &Weights) -> Result<Rope> {
    let rope = of(config);
    let mut frequencies = rope.frequencies.to_vec();
    if let Some(divisors) = weights.get_optional("rope_divisors.weight", &[frequencies.len()])? {
        for (frequency, divisor) in frequencies.iter_mut().zip(divisors.to_f32()?) {
            if !(divisor.is_normal() && divisor > 0.0) {
                let name = divisors.name();
                return Err(Error::Invalid(format!(
                    "tensor {name} holds {divisor}; convert the model again"
                )));
            }
            *frequency /= divisor;
        }
    }
    Ok(Rope { frequencies: frequencies.into(), ..rope })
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
