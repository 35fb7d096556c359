//! Where in a recording there is a voice, and where there is any sound that changes.

use std::collections::VecDeque;

use super::vad::{STEP_FRAMES, Vad};

/// A change is sought in the powers of so many bands, summed over so many frames, where noise varies by 1 dB.
const BANDS: usize = 8;
const BLOCK_FRAMES: usize = 10;
/// A block changes if a band has this many times its least power in so many earlier blocks.
const CHANGE: f32 = 4.0;
const EARLIER_BLOCKS: usize = 20;

/// It is read by the frames of the spectrum.
#[derive(Default)]
pub struct Activity {
    /// As logits.
    voice: Vec<f32>,
    changes: Vec<bool>,
}

impl Activity {
    /// The probability that a voice speaks.
    pub fn voice(&self, frame: usize) -> f32 {
        self.voice.get(frame / STEP_FRAMES).map_or(0.0, |logit| 1.0 / (1.0 + (-logit).exp()))
    }

    /// False for silence, hiss and hum.
    pub fn changes(&self, frame: usize) -> bool {
        self.changes.get(frame / BLOCK_FRAMES) == Some(&true)
    }
}

#[derive(Default)]
pub(super) struct Detector {
    vad: Vad,
    changes: Vec<bool>,
    block: [f32; BANDS],
    frames: usize,
    earlier: VecDeque<[f32; BANDS]>,
}

impl Detector {
    pub fn finish(self) -> Activity {
        Activity { voice: self.vad.finish(), changes: self.changes }
    }

    /// Takes the logarithms of a frame's powers.
    pub fn see(&mut self, levels: &[f32]) {
        let powers = Vec::from_iter(levels.iter().map(|level| 10f32.powf(*level)));
        self.vad.push(&powers);
        for (bin, power) in powers.iter().enumerate() {
            self.block[bin * BANDS / powers.len()] += power;
        }
        self.frames += 1;
        if self.frames.is_multiple_of(BLOCK_FRAMES) {
            let block = std::mem::take(&mut self.block);
            let rises =
                |earlier: &[f32; BANDS]| block.iter().zip(earlier).any(|(now, then)| *now > CHANGE * then);
            self.changes.push(self.earlier.iter().any(rises));
            self.earlier.truncate(EARLIER_BLOCKS - 1);
            self.earlier.push_front(block);
        }
    }
}
