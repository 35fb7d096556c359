//! Where in a recording there is a voice, by Silero's detector, and where there is any sound that changes.

use std::collections::VecDeque;

use rustvani_vad::{SAMPLES_PER_WINDOW, SileroVad};

use super::HOP;

/// The detector misses quiet speech, so it hears everything with its recent peak brought to this level.
const LEVEL: f32 = 0.5;
/// From one of the detector's windows to the next, which makes 12 dB a second.
const PEAK_DECAY: f32 = 0.957;
/// One step of a 16-bit sample.
const LEAST_PEAK: f32 = 1.0 / 32_768.0;
/// After this many windows of digital silence, the detector has nothing more to forget.
const SILENT_WINDOWS: usize = 32;
/// After seconds of steady noise it grows deaf to a single word, so there it starts afresh this often.
const STEADY_WINDOWS: usize = 64;

/// A change is sought in the powers of so many bands, summed over so many frames, where noise varies by 1 dB.
const BANDS: usize = 8;
const BLOCK_FRAMES: usize = 10;
/// A block changes if a band has this many times its least power in so many earlier blocks.
const CHANGE: f32 = 4.0;
const EARLIER_BLOCKS: usize = 20;

/// It is read by the frames of the spectrum.
#[derive(Default)]
pub struct Activity {
    voice: Vec<f32>,
    changes: Vec<bool>,
}

impl Activity {
    /// The probability that a voice speaks.
    pub fn voice(&self, frame: usize) -> f32 {
        self.voice.get(frame * HOP / SAMPLES_PER_WINDOW).copied().unwrap_or(0.0)
    }

    /// False for silence, hiss and hum.
    pub fn changes(&self, frame: usize) -> bool {
        self.changes.get(frame / BLOCK_FRAMES) == Some(&true)
    }
}

pub(super) struct Detector {
    pub found: Activity,
    network: SileroVad,
    pending: Vec<f32>,
    peak: f32,
    silent_windows: usize,
    block: [f32; BANDS],
    frames: usize,
    earlier: VecDeque<[f32; BANDS]>,
}

impl Detector {
    pub fn new() -> Self {
        Self {
            found: Activity::default(),
            network: SileroVad::new().expect("its weights are built in"),
            pending: Vec::new(),
            peak: 0.0,
            silent_windows: 0,
            block: [0.0; BANDS],
            frames: 0,
            earlier: VecDeque::new(),
        }
    }

    pub fn hear(&mut self, samples: &[f32]) {
        self.pending.extend(samples);
        let (windows, rest) = self.pending.as_chunks::<SAMPLES_PER_WINDOW>();
        for window in windows {
            let peak = window.iter().fold(0f32, |peak, sample| peak.max(sample.abs()));
            self.peak = peak.max(PEAK_DECAY * self.peak).max(LEAST_PEAK);
            self.silent_windows = if peak == 0.0 { self.silent_windows + 1 } else { 0 };
            if self.silent_windows > SILENT_WINDOWS {
                self.found.voice.push(0.0);
                continue;
            }
            let mut recent = self.found.changes.iter().rev().take(EARLIER_BLOCKS);
            if self.found.voice.len().is_multiple_of(STEADY_WINDOWS) && recent.all(|changes| !changes) {
                self.network.reset_state();
            }
            let gain = LEVEL * f32::from(i16::MAX) / self.peak;
            let bytes = window.map(|sample| ((gain * sample) as i16).to_le_bytes());
            self.found.voice.push(self.network.infer(bytes.as_flattened()).expect("it is one window"));
        }
        self.pending.drain(..self.pending.len() - rest.len());
    }

    /// Takes the logarithms of a frame's powers.
    pub fn see(&mut self, levels: &[f32]) {
        for (bin, level) in levels.iter().enumerate() {
            self.block[bin * BANDS / levels.len()] += 10f32.powf(*level);
        }
        self.frames += 1;
        if self.frames.is_multiple_of(BLOCK_FRAMES) {
            let block = std::mem::take(&mut self.block);
            let rises =
                |earlier: &[f32; BANDS]| block.iter().zip(earlier).any(|(now, then)| *now > CHANGE * then);
            self.found.changes.push(self.earlier.iter().any(rises));
            self.earlier.truncate(EARLIER_BLOCKS - 1);
            self.earlier.push_front(block);
        }
    }
}
