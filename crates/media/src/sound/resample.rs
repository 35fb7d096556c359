//! Changes the rate of a stream of samples, with the filter of soxr's high quality, which transformers uses.
//!
//! The filter is a sinc under a Kaiser window. It is applied to the spectra of overlapping blocks, whose
//! lengths at the two rates are both whole, so the cost per sample hardly depends on the ratio.

use std::f64::consts::PI;
use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};

/// Where the response is a half, as a share of the lower rate's band. It is flat to 0.91, and nil from 1.
const CUTOFF: f64 = 0.9568;
/// How far the filter reaches to each side, in samples of the lower rate.
const REACH: usize = 96;
const KAISER_BETA: f64 = 13.0;

pub(super) struct Resampler {
    pub from: u32,
    to: u32,
    /// `None` if the rates are equal.
    blocks: Option<Blocks>,
    taken: u64,
    given: u64,
}

struct Blocks {
    forward: Arc<dyn RealToComplex<f32>>,
    inverse: Arc<dyn ComplexToReal<f32>>,
    response: Vec<f32>,
    /// The samples at each end of a block that only its neighbour gets right, at the two rates.
    margins: [usize; 2],
    pending: Vec<f32>,
}

impl Resampler {
    pub fn new(from: u32, to: u32) -> Self {
        let blocks = (from != to).then(|| Blocks::new(from as usize, to as usize));
        Self { from, to, blocks, taken: 0, given: 0 }
    }

    pub fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        let Some(blocks) = &mut self.blocks else { return out.extend(samples) };
        self.taken += samples.len() as u64;
        blocks.pending.extend(samples);
        while blocks.pending.len() >= blocks.forward.len() {
            self.given += blocks.convert(out) as u64;
        }
    }

    /// Gives the rest, as if silence followed.
    pub fn finish(self, out: &mut Vec<f32>) {
        let Some(mut blocks) = self.blocks else { return };
        let total = (self.taken * u64::from(self.to)).div_ceil(self.from.into());
        let end = out.len() + (total - self.given) as usize;
        while out.len() < end {
            blocks.pending.resize(blocks.forward.len(), 0.0);
            blocks.convert(out);
        }
        out.truncate(end);
    }
}

impl Blocks {
    fn new(from: usize, to: usize) -> Self {
        // A tick is the shortest time that is whole samples at both rates.
        let ticks_per_second = greatest_common_divisor(from, to);
        let samples = |ticks: usize| [from, to].map(|rate| rate / ticks_per_second * ticks);
        let margin = (REACH * ticks_per_second).div_ceil(from.min(to));
        let [input, output] = samples((4 * margin).max(ticks_per_second / 4).next_power_of_two());
        let mut planner = RealFftPlanner::new();
        let gains = response(&mut planner, input.max(output), input.min(output));
        Self {
            forward: planner.plan_fft_forward(input),
            inverse: planner.plan_fft_inverse(output),
            // The two transforms together multiply by the first's length.
            response: gains.iter().map(|gain| gain / input as f32).collect(),
            margins: samples(margin),
            pending: vec![0.0; samples(margin)[0]],
        }
    }

    /// Converts the first block of what is pending, and returns how many samples that gave.
    fn convert(&mut self, out: &mut Vec<f32>) -> usize {
        let mut input = self.pending[..self.forward.len()].to_vec();
        let (mut spectrum, mut output) = (self.forward.make_output_vec(), self.inverse.make_output_vec());
        self.forward.process(&mut input, &mut spectrum).expect("the lengths are the plan's");
        spectrum.truncate(self.response.len());
        spectrum.iter_mut().zip(&self.response).for_each(|(bin, gain)| *bin *= gain);
        spectrum.resize(self.inverse.complex_len(), Complex32::default());
        self.inverse.process(&mut spectrum, &mut output).expect("the first and last bins are real");
        self.pending.drain(..input.len() - 2 * self.margins[0]);
        let body = &output[self.margins[1]..output.len() - self.margins[1]];
        out.extend(body);
        body.len()
    }
}

/// The filter's gain for each bin in the lower rate's band, given a block's lengths at the two rates.
fn response(planner: &mut RealFftPlanner<f32>, longer: usize, shorter: usize) -> Vec<f32> {
    let tap = |index: usize| {
        let time = index.min(longer - index) as f64 * shorter as f64 / longer as f64;
        let (phase, inside) = (PI * CUTOFF * time, 1.0 - (time / REACH as f64).powi(2));
        let sinc = if index == 0 { 1.0 } else { phase.sin() / phase };
        if inside > 0.0 { (sinc * bessel_i0(KAISER_BETA * inside.sqrt())) as f32 } else { 0.0 }
    };
    let fft = planner.plan_fft_forward(longer);
    let (mut taps, mut spectrum) = (Vec::from_iter((0..longer).map(tap)), fft.make_output_vec());
    fft.process(&mut taps, &mut spectrum).expect("the lengths are the plan's");
    spectrum[..shorter / 2].iter().map(|bin| bin.re / spectrum[0].re).collect()
}

fn bessel_i0(x: f64) -> f64 {
    let terms = (1..40).scan(1.0, |term: &mut f64, k| {
        *term *= (x / f64::from(2 * k)).powi(2);
        Some(*term)
    });
    1.0 + terms.sum::<f64>()
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
