//! What Gemma 4's audio tower hears.

use super::HOP;
use super::mel::{MelBands, Scale};

pub const GEMMA4_BINS: usize = 128;
const FRAME: usize = 320;
const FFT: usize = 512;
const FLOOR: f32 = 0.001;

/// The first is centred on the first sample, and a sample must follow the last.
pub fn gemma4_frames(samples: usize) -> usize {
    (samples + FRAME / 2).checked_sub(FRAME + 1).map_or(0, |rest| rest / HOP + 1)
}

/// `[frames, GEMMA4_BINS]`: the logarithms of magnitudes.
pub fn gemma4_features(samples: &[f32]) -> Vec<f32> {
    let padded = [&[0.0; FRAME / 2][..], samples].concat();
    let (mut bands, mut features) = (MelBands::new(Scale::Htk, GEMMA4_BINS, FRAME, FFT), Vec::new());
    for frame in 0..gemma4_frames(samples.len()) {
        let magnitudes = bands.of(&padded[frame * HOP..], |bin| bin.norm_sqr().sqrt());
        features.extend(magnitudes.map(|magnitude| (magnitude + FLOOR).ln()));
    }
    features
}
