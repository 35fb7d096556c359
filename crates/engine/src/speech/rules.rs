//! Which token comes next in a window.

use pewter_cpu::math::{exp, fold, larger};
use pewter_graph::Sampling;

use super::vocabulary::Vocabulary;

const NEVER: f32 = f32::NEG_INFINITY;

/// Rules out what cannot follow `written`. Each segment lies between two timestamps, and time advances.
/// `latest_start` bounds the first of them. Without it, there are none.
pub(super) fn restrict(
    logits: &mut [f32],
    vocabulary: &Vocabulary,
    written: &[u32],
    latest_start: Option<usize>,
) {
    let at_start = vocabulary.suppressed_at_start.iter().filter(|_| written.is_empty());
    vocabulary.suppressed.iter().chain(at_start).for_each(|&token| logits[token as usize] = NEVER);
    let first = vocabulary.first_timestamp();
    let (others, times) = logits.split_at_mut(first as usize);
    let Some(latest_start) = latest_start else { return times.fill(NEVER) };
    others[vocabulary.no_timestamps as usize] = NEVER;
    let latest = written.iter().rev().find_map(|token| token.checked_sub(first)).map(|time| time as usize);
    match (written, latest) {
        // A segment has ended. The next may start at that same time.
        ([.., before, last], Some(latest)) if *before < first && *last >= first => {
            others[..vocabulary.end as usize].fill(NEVER);
            times[..latest].fill(NEVER);
        }
        ([.., last], _) if *last >= first => times.fill(NEVER),
        (_, Some(latest)) => times[..=latest].fill(NEVER),
        (_, None) => {
            others.fill(NEVER);
            times.iter_mut().skip(latest_start.saturating_add(1)).for_each(|time| *time = NEVER);
        }
    }
    // A time's probability is spread over its neighbours.
    if log_sum_exp(times) > maximum(others) {
        others.fill(NEVER);
    }
}

pub(super) fn draw(logits: &[f32], temperature: f32, seed: u64) -> u32 {
    if temperature == 0.0 {
        return largest(logits) as u32;
    }
    let noisy =
        logits.iter().zip(0..).map(|(logit, token)| logit + temperature * Sampling::noise(seed, token));
    largest(&Vec::from_iter(noisy)) as u32
}

/// The index of the first of the largest.
pub(super) fn largest(values: &[f32]) -> usize {
    let most = maximum(values);
    values.iter().position(|&value| value == most).unwrap_or(0)
}

/// A GPU waits while these passes over the vocabulary run, so they are made to vectorise.
fn maximum(values: &[f32]) -> f32 {
    fold(values, NEVER, |value| value, larger)
}

pub(super) fn logprob(logits: &[f32], token: u32) -> f32 {
    logits[token as usize] - log_sum_exp(logits)
}

fn log_sum_exp(values: &[f32]) -> f32 {
    match maximum(values) {
        NEVER => NEVER,
        most => most + fold(values, 0.0, |value| exp(value - most), |a, b| a + b).ln(),
    }
}
