//! Voice activity detection: a small convolutional network over Whisper's spectrum.
//!
//! `tools/train_vad.py` trains it. It looks 1.3 s to either side, and keeps no more than that of a recording.

use std::collections::VecDeque;
use std::sync::LazyLock;

use half::f16;

use super::whisper::SILENCE;

/// The spectrum's frames in one of the network's steps.
pub(super) const STEP_FRAMES: usize = 2;
const BINS: usize = 80;
const WIDTH: usize = 48;
const DILATIONS: [usize; 7] = [1, 2, 4, 8, 16, 32, 1];
/// It hears levels down to this many powers of ten below the recent peak, so that faint speech counts as much as loud.
const RANGE: f32 = 5.0;
/// How far that peak falls in a step, which makes 12 dB a second.
const DECAY: f32 = 0.024;
/// The lowest bands are taken as silent, since a constant offset or a rumble would drown the rest.
const RUMBLE: usize = 2;

type State = [f32; WIDTH];

/// Each layer has a row for each of its inputs, and then its biases.
struct Weights {
    first: Vec<State>,
    inner: Vec<Vec<State>>,
    last: State,
    last_bias: f32,
}

static WEIGHTS: LazyLock<Weights> = LazyLock::new(|| {
    let halves = include_bytes!("vad.f16").as_chunks().0.iter();
    let values = Vec::from_iter(halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()));
    let (rows, bias) = values.as_chunks::<WIDTH>();
    let (first, rest) = rows.split_at(BINS + 1);
    let inner = rest.chunks_exact(3 * WIDTH + 1);
    let last = inner.remainder()[0];
    Weights { first: first.into(), inner: inner.map(Vec::from).collect(), last, last_bias: bias[0] }
});

pub(super) struct Vad {
    logits: Vec<f32>,
    /// The mean powers of the step's frames so far.
    powers: [f32; BINS],
    frames: usize,
    peak: f32,
    /// The latest inputs of each inner layer.
    windows: [VecDeque<State>; DILATIONS.len()],
}

impl Default for Vad {
    fn default() -> Self {
        let windows = DILATIONS.map(|dilation| vec![[0.0; WIDTH]; dilation].into());
        Self { logits: Vec::new(), powers: [0.0; BINS], frames: 0, peak: f32::NEG_INFINITY, windows }
    }
}

impl Vad {
    /// Takes a frame's powers, in any number of Whisper's bands.
    pub fn push(&mut self, powers: &[f32]) {
        for (bin, mean) in self.powers.iter_mut().enumerate() {
            let place = ((bin + 1) * (powers.len() + 1)) as f32 / (BINS + 1) as f32 - 1.0;
            let [below, above] =
                [place.floor(), place.ceil()].map(|at| powers[(at as usize).min(powers.len() - 1)]);
            *mean += (below + place.fract() * (above - below)) / STEP_FRAMES as f32;
        }
        self.frames += 1;
        if self.frames.is_multiple_of(STEP_FRAMES) {
            let mut levels = std::mem::replace(&mut self.powers, [0.0; BINS]).map(f32::log10);
            levels[..RUMBLE].fill(SILENCE);
            self.peak = levels.into_iter().fold(self.peak - DECAY, f32::max);
            let features = levels.map(|level| (level - self.peak).max(-RANGE) * (2.0 / RANGE) + 1.0);
            self.feed(0, affine(&WEIGHTS.first, &features));
        }
    }

    /// For each step, the logit of the probability that a voice speaks.
    pub fn finish(mut self) -> Vec<f32> {
        for (layer, dilation) in DILATIONS.into_iter().enumerate() {
            (0..dilation).for_each(|_| self.feed(layer, [0.0; WIDTH]));
        }
        self.logits
    }

    /// Passes a state through the layers from `first` on, as far as each has seen enough after it.
    fn feed(&mut self, first: usize, mut state: State) {
        let layers = self.windows.iter_mut().zip(DILATIONS).zip(&WEIGHTS.inner);
        for ((window, dilation), rows) in layers.skip(first) {
            window.push_back(state);
            if window.len() <= 2 * dilation {
                return;
            }
            let taps = [0, 1, 2].map(|tap| window[tap * dilation]);
            let update = affine(rows, taps.as_flattened());
            state = std::array::from_fn(|channel| taps[1][channel] + update[channel].max(0.0));
            window.pop_front();
        }
        let sum: f32 = state.iter().zip(WEIGHTS.last).map(|(x, weight)| x * weight).sum();
        self.logits.push(WEIGHTS.last_bias + sum);
    }
}

fn affine(rows: &[State], inputs: &[f32]) -> State {
    let mut sums = rows[inputs.len()];
    for (row, input) in rows.iter().zip(inputs) {
        sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += input * weight);
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_computes_what_pytorch_does() {
        let text = std::fs::read_to_string(pewter_testing::fixture("vad.json")).unwrap();
        let expected: Vec<f32> = serde_json::from_str(&text).unwrap();
        let mut vad = Vad::default();
        for step in (0..300).map(|frame| f64::from(frame / 2)) {
            let level =
                |band: f64| 3.0 * (step / 2.0).sin() * (band * (0.9 + step / 300.0)).cos() - band / 20.0;
            vad.push(&Vec::from_iter((0..80).map(|band| 10f64.powf(level(band.into())) as f32)));
        }
        let logits = vad.finish();
        assert_eq!(logits.len(), expected.len());
        assert!(
            logits.iter().zip(expected).all(|(found, expected)| (found - expected).abs() < 0.002),
            "{logits:?}"
        );
    }
}
