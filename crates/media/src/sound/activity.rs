//! Where in a recording there is a voice, by Silero's detector, and where there is any sound that changes.

use std::collections::VecDeque;

use rustvani_vad::{BYTES_PER_WINDOW, SAMPLES_PER_WINDOW, SileroVad};

use super::HOP;

/// Above this probability, a voice is clear.
pub const CLEAR_VOICE: f32 = 0.5;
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
/// It grows deaf in music too, but there a fresh one takes notes for voices. So a fresh one only reviews this many
/// windows at a time, after as many to settle, and is believed where it is very sure of several in a row.
const REVIEWED_WINDOWS: usize = 32;
const VERY_SURE: f32 = 0.8;
const VERY_SURE_WINDOWS: usize = 5;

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
    reviewer: SileroVad,
    /// The latest windows, newest first, as the detector was given them.
    recent: VecDeque<[u8; BYTES_PER_WINDOW]>,
    /// The reviewer's probabilities for the voice that it last heard, if that goes on.
    reviewed_voice: Vec<f32>,
    pending: Vec<f32>,
    peak: f32,
    silent_windows: usize,
    block: [f32; BANDS],
    frames: usize,
    earlier: VecDeque<[f32; BANDS]>,
}

impl Detector {
    pub fn new() -> Self {
        let [network, reviewer] = [(); 2].map(|()| SileroVad::new().expect("its weights are built in"));
        Self {
            found: Activity::default(),
            network,
            reviewer,
            recent: VecDeque::new(),
            reviewed_voice: Vec::new(),
            pending: Vec::new(),
            peak: 0.0,
            silent_windows: 0,
            block: [0.0; BANDS],
            frames: 0,
            earlier: VecDeque::new(),
        }
    }

    pub fn hear(&mut self, samples: &[f32]) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend(samples);
        let (windows, rest) = pending.as_chunks();
        windows.iter().for_each(|window| self.hear_window(window));
        self.pending = rest.into();
    }

    fn hear_window(&mut self, window: &[f32; SAMPLES_PER_WINDOW]) {
        let peak = window.iter().fold(0f32, |peak, sample| peak.max(sample.abs()));
        self.peak = peak.max(PEAK_DECAY * self.peak).max(LEAST_PEAK);
        self.silent_windows = if peak == 0.0 { self.silent_windows + 1 } else { 0 };
        if self.silent_windows > SILENT_WINDOWS {
            return self.found.voice.push(0.0);
        }
        let is_steady = self.found.changes.iter().rev().take(EARLIER_BLOCKS).all(|changes| !changes);
        if is_steady && self.found.voice.len().is_multiple_of(STEADY_WINDOWS) {
            self.network.reset_state();
        }
        let (gain, mut bytes) = (LEVEL * f32::from(i16::MAX) / self.peak, [0; BYTES_PER_WINDOW]);
        bytes.copy_from_slice(window.map(|sample| ((gain * sample) as i16).to_le_bytes()).as_flattened());
        self.found.voice.push(probability(&self.network, &bytes));
        self.recent.truncate(2 * REVIEWED_WINDOWS - 1);
        self.recent.push_front(bytes);
        if self.found.voice.len().is_multiple_of(REVIEWED_WINDOWS) {
            let latest = self.found.voice.iter().rev().take(REVIEWED_WINDOWS);
            match is_steady || latest.filter(|&&voice| voice > VERY_SURE).count() >= VERY_SURE_WINDOWS {
                true => self.reviewed_voice.clear(),
                false => self.review(),
            }
        }
    }

    fn review(&mut self) {
        self.reviewer.reset_state();
        for (age, window) in self.recent.iter().enumerate().rev() {
            match probability(&self.reviewer, window) {
                _ if age >= REVIEWED_WINDOWS => {}
                voice if voice > CLEAR_VOICE => self.reviewed_voice.push(voice),
                _ => self.reviewed_voice.clear(),
            }
            let sure = self.reviewed_voice.iter().filter(|&&voice| voice > VERY_SURE).count();
            if age < REVIEWED_WINDOWS && sure >= VERY_SURE_WINDOWS {
                let found = self.found.voice.iter_mut().rev().skip(age);
                found
                    .zip(self.reviewed_voice.iter().rev())
                    .for_each(|(found, voice)| *found = found.max(*voice));
            }
        }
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

fn probability(network: &SileroVad, window: &[u8; BYTES_PER_WINDOW]) -> f32 {
    network.infer(window).expect("it is one window")
}
