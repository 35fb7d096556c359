//! The spectrum of one frame, in bands that follow the ear.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

use super::RATE;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    /// Linear up to 1 kHz and logarithmic above, with bands of equal area.
    Slaney,
    /// With bands of equal height.
    Htk,
}

impl Scale {
    const SLANEY_STEPS: f64 = 27.0;

    fn mel(self, hertz: f64) -> f64 {
        match self {
            Self::Slaney if hertz < 1000.0 => hertz * 0.015,
            Self::Slaney => 15.0 + Self::SLANEY_STEPS * (hertz / 1000.0).log(6.4),
            Self::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
        }
    }

    fn hertz(self, mel: f64) -> f64 {
        match self {
            Self::Slaney if mel < 15.0 => mel / 0.015,
            Self::Slaney => 1000.0 * 6.4f64.powf((mel - 15.0) / Self::SLANEY_STEPS),
            Self::Htk => 700.0 * (10f64.powf(mel / 2595.0) - 1.0),
        }
    }
}

pub(super) struct MelBands {
    fft: Arc<dyn RealToComplex<f32>>,
    window: Vec<f32>,
    /// Each band's bins, with their weights.
    bands: Vec<Vec<(usize, f32)>>,
    windowed: Vec<f32>,
    spectrum: Vec<Complex32>,
    scratch: Vec<Complex32>,
}

impl MelBands {
    /// Triangles from 0 Hz to half the rate, for frames under a Hann window that zeros extend to `fft_len`.
    pub fn new(scale: Scale, count: usize, frame_len: usize, fft_len: usize) -> Self {
        let step = scale.mel(f64::from(RATE / 2)) / (count + 1) as f64;
        let band = |index: usize| {
            let [low, peak, high] = [0, 1, 2].map(|edge| scale.hertz((index + edge) as f64 * step));
            let height = if scale == Scale::Slaney { 2.0 / (high - low) } else { 1.0 };
            let weight = |bin: usize| {
                let hertz = bin as f64 * f64::from(RATE) / fft_len as f64;
                let slope = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
                (slope > 0.0).then_some((bin, (height * slope) as f32))
            };
            (0..=fft_len / 2).filter_map(weight).collect()
        };
        let hann = |index: usize| (0.5 - 0.5 * (TAU * index as f64 / frame_len as f64).cos()) as f32;
        let fft = RealFftPlanner::new().plan_fft_forward(fft_len);
        Self {
            window: (0..frame_len).map(hann).collect(),
            bands: (0..count).map(band).collect(),
            windowed: Vec::new(),
            spectrum: fft.make_output_vec(),
            scratch: fft.make_scratch_vec(),
            fft,
        }
    }

    /// Each band's sum over `strength` of its bins, for the frame that starts `samples`.
    pub fn of(&mut self, samples: &[f32], strength: impl Fn(Complex32) -> f32) -> impl Iterator<Item = f32> {
        let Self { fft, window, bands, windowed, spectrum, scratch } = self;
        windowed.clear();
        windowed.extend(samples.iter().zip(&*window).map(|(sample, weight)| sample * weight));
        windowed.resize(fft.len(), 0.0);
        fft.process_with_scratch(windowed, spectrum, scratch).expect("the lengths are the plan's");
        let spectrum = &*spectrum;
        bands.iter().map(move |band| band.iter().map(|&(bin, weight)| weight * strength(spectrum[bin])).sum())
    }
}
