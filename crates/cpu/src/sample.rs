//! Draws a token as [`Sampling`] says, in time linear in the vocabulary.

use pewter_graph::{Sampled, Sampling, Tensor, Token};

use crate::executor::Call;
use crate::math::{exp, fold, larger};
use crate::simd::{Simd, enter};

/// [`Sampling::noise`] lies between -2.9 and 16.7, so it cannot make up a larger gap than this.
const NOISE_SPAN: f32 = 20.0;

/// The id of `token`, given what the latest step with sampling drew.
pub fn token_id(token: Token, drawn: &[Sampled]) -> usize {
    match token {
        Token::Id(id) => id as usize,
        Token::Sampled(row) => match drawn[row as usize].token {
            Sampled::NOT_FINITE => 0,
            id => id as usize,
        },
    }
}

/// Room to work in, kept from draw to draw.
#[derive(Default)]
pub struct Sampler {
    logits: Vec<f32>,
    kept: Vec<f32>,
    /// For each token, how often it is counted and whether it is repeated. Blank between draws.
    uses: Vec<(u32, bool)>,
}

impl Sampler {
    pub fn run(&mut self, simd: impl Simd, call: Call, logits: Tensor, out: &mut [f32]) {
        let out: &mut [Sampled] = bytemuck::cast_slice_mut(out);
        for (row, sampling) in call.step.sampling.iter().enumerate() {
            out[row] = enter!(simd, { self.draw(call.rows(logits).row(row), sampling, call.drawn) });
        }
    }

    #[inline(always)]
    pub fn draw(&mut self, row: &[f32], sampling: &Sampling, drawn: &[Sampled]) -> Sampled {
        const FAILED: Sampled = Sampled { token: Sampled::NOT_FINITE, logprob: 0.0 };
        if !row.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            return FAILED;
        }
        self.adjust(row, sampling, drawn);
        let top = fold(&self.logits, f32::NEG_INFINITY, |logit| logit, larger);
        let total = mass(&self.logits, top, 1.0);
        if !total.is_finite() {
            return FAILED;
        }
        let token = if sampling.temperature > 0.0 {
            let floor = self.lowest_kept(top, sampling);
            self.noisiest(floor, sampling)
        } else {
            None
        };
        // A temperature so small that the scores overflow is as good as 0.
        let token = token.or_else(|| self.logits.iter().position(|&logit| logit == top));
        token.map_or(FAILED, |token| Sampled {
            token: token as u32,
            logprob: (f64::from(self.logits[token] - top) - total.ln()) as f32,
        })
    }

    /// Applies penalties, bias and mask. Ids past the end of the row cannot be drawn, so they are skipped.
    fn adjust(&mut self, row: &[f32], sampling: &Sampling, drawn: &[Sampled]) {
        self.logits.clear();
        self.logits.extend_from_slice(row);
        self.uses.resize(row.len(), (0, false));
        let recent = || sampling.recent.iter().map(|&token| token_id(token, drawn));
        for (index, token) in recent().enumerate() {
            if let Some((count, is_repeated)) = self.uses.get_mut(token) {
                *count += u32::from(index >= sampling.count_from);
                *is_repeated |= index >= sampling.repeat_from;
            }
        }
        for token in recent().filter(|&token| token < row.len()) {
            let (logit, (count, is_repeated)) =
                (&mut self.logits[token], std::mem::take(&mut self.uses[token]));
            if is_repeated {
                let penalty = sampling.repeat_penalty;
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
            if count > 0 {
                *logit -= sampling.presence_penalty + sampling.frequency_penalty * count as f32;
            }
        }
        for &(token, bias) in &sampling.bias {
            if let Some(logit) = self.logits.get_mut(token as usize) {
                *logit += bias;
            }
        }
        if let Some(mask) = &sampling.mask {
            for (word, logits) in self.logits.chunks_mut(32).enumerate() {
                let allowed = mask.get(word).copied().unwrap_or(0);
                for (bit, logit) in logits.iter_mut().enumerate() {
                    *logit = if allowed >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
                }
            }
        }
    }

    /// The logit below which a token is filtered out or cannot win.
    #[inline(always)]
    fn lowest_kept(&mut self, top: f32, sampling: &Sampling) -> f32 {
        let &Sampling { temperature, top_p, min_p, .. } = sampling;
        let top_k = sampling.top_k as usize;
        let mut floor = top + temperature * min_p.ln().max(-NOISE_SPAN);
        let mut candidates = &self.logits;
        if (1..self.logits.len()).contains(&top_k) {
            floor = floor.max(keep_largest(&self.logits, top_k, &mut self.kept));
            candidates = &self.kept;
        }
        if top_p < 1.0 {
            let total = mass(candidates, top, temperature);
            // The tokens below this together hold less than the share that is cut off.
            let negligible = (1.0 - top_p) * total as f32 / (2 * candidates.len()) as f32;
            let cutoff = floor.max(top + temperature * negligible.ln());
            self.kept.clear();
            self.kept.extend(self.logits.iter().filter(|&&logit| logit >= cutoff));
            floor = floor.max(nucleus_floor(&mut self.kept, f64::from(top_p) * total, top, temperature));
        }
        floor.min(top)
    }

    fn noisiest(&self, floor: f32, sampling: &Sampling) -> Option<usize> {
        let mut best = (f32::NEG_INFINITY, None);
        for (token, &logit) in self.logits.iter().enumerate().filter(|&(_, &logit)| logit >= floor) {
            let score = logit / sampling.temperature + Sampling::noise(sampling.seed, token as u32);
            if score > best.0 {
                best = (score, Some(token));
            }
        }
        best.1.filter(|_| best.0.is_finite())
    }
}

/// The sum of `exp((logit - top) / temperature)`.
#[inline(always)]
fn mass(logits: &[f32], top: f32, temperature: f32) -> f64 {
    let mut weights = [0.0; 256];
    let mut total = 0.0;
    for logits in logits.chunks(weights.len()) {
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = exp((logit - top) / temperature);
        }
        total += f64::from(fold(&weights[..logits.len()], 0.0, |weight| weight, |a, b| a + b));
    }
    total
}

fn descending(a: &f32, b: &f32) -> std::cmp::Ordering {
    b.total_cmp(a)
}

/// Returns the `k`-th largest logit and leaves those that are at least as large in `kept`.
fn keep_largest(logits: &[f32], k: usize, kept: &mut Vec<f32>) -> f32 {
    let prune = |kept: &mut Vec<f32>| {
        let kth = *kept.select_nth_unstable_by(k - 1, descending).1;
        kept.retain(|&logit| logit >= kth);
        kth
    };
    kept.clear();
    let (mut kth, mut room) = (f32::NEG_INFINITY, 2 * k + 256);
    for &logit in logits {
        if logit >= kth {
            kept.push(logit);
            if kept.len() == room {
                kth = prune(kept);
                room = room.max(2 * kept.len());
            }
        }
    }
    prune(kept)
}

/// The logit at which the mass, summed from the largest down, reaches `wanted`; else the smallest.
fn nucleus_floor(mut logits: &mut [f32], mut wanted: f64, top: f32, temperature: f32) -> f32 {
    while logits.len() > 1 {
        let middle = logits.len() / 2;
        logits.select_nth_unstable_by(middle, descending);
        let (larger, smaller) = logits.split_at_mut(middle);
        let held = mass(larger, top, temperature);
        (logits, wanted) = if held >= wanted { (larger, wanted) } else { (smaller, wanted - held) };
    }
    logits.first().copied().unwrap_or(top)
}
