//! What Whisper hears, a window at a time.
//!
//! Every value depends on the loudest of the whole recording. So that memory need not grow with its length,
//! it is decoded twice: once to find that and the speech, and again as the windows are asked for.

use std::ops::Range;

use super::activity::{Activity, Detector};
use super::decode::Decoder;
use super::mel::{MelBands, Scale};
use super::{HOP, RATE, Sound};
use crate::{Error, Result};

/// In a window of 30 s.
pub const WHISPER_FRAMES: usize = 3000;
const FRAME: usize = 400;
/// These are powers of ten.
pub(super) const SILENCE: f32 = -10.0;
const RANGE: f32 = 8.0;
const FAINT: f32 = 2.5;

pub struct WhisperFeatures {
    spectra: Spectra,
    samples: usize,
    loudest: f32,
    /// Frames from `first` on.
    kept: Vec<f32>,
    first: usize,
}

impl WhisperFeatures {
    /// Reads the recording through, so any fault in it is found here. An error from `watch` ends that.
    /// Returns also where its speech is, and what is missing from it.
    pub fn survey<E: From<Error>>(
        sound: &Sound,
        bins: usize,
        most_seconds: f64,
        mut watch: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<(Self, Activity, Option<Error>), E> {
        let (mut spectra, mut frames) = (Spectra::new(sound, bins, most_seconds)?, Vec::new());
        let (mut loudest, mut detector) = (SILENCE, Detector::default());
        while !spectra.has_ended {
            watch()?;
            spectra.read(&mut frames)?;
            frames.chunks(bins).for_each(|levels| detector.see(levels));
            loudest = frames.drain(..).fold(loudest, f32::max);
        }
        let (samples, loss, spectra) = (spectra.samples, spectra.decoder.loss(), spectra.rewound()?);
        Ok((Self { spectra, samples, loudest, kept: Vec::new(), first: 0 }, detector.finish(), loss))
    }

    pub fn seconds(&self) -> f64 {
        self.samples as f64 / f64::from(RATE)
    }

    pub fn frames(&self) -> usize {
        self.samples / HOP
    }

    /// `[bins, WHISPER_FRAMES]` for these frames, and silence after them. Going back to an earlier start
    /// decodes the recording anew. An error from `watch` ends that.
    pub fn window<E: From<Error>>(
        &mut self,
        frames: Range<usize>,
        mut watch: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<Vec<f32>, E> {
        let bins = self.spectra.bins;
        if frames.start < self.first {
            (self.spectra, self.kept, self.first) = (self.spectra.rewound()?, Vec::new(), 0);
        }
        loop {
            let passed = (frames.start - self.first).min(self.kept.len() / bins);
            self.kept.drain(..passed * bins);
            self.first += passed;
            if self.kept.len() >= WHISPER_FRAMES * bins || self.spectra.has_ended {
                break;
            }
            watch()?;
            self.spectra.read(&mut self.kept)?;
        }
        let is_last = frames.end >= self.frames();
        let len = if is_last { WHISPER_FRAMES } else { frames.len().min(WHISPER_FRAMES) };
        let heard = &self.kept[..self.kept.len().min(len * bins)];
        // A voice that is much fainter than the rest of the recording would sink below the floor, so it is raised.
        let below = self.loudest - heard.iter().copied().fold(SILENCE, f32::max);
        let (gain, floor) = (if below > FAINT { below } else { 0.0 }, SILENCE.max(self.loudest - RANGE));
        let scaled = |level: f32| (if level > SILENCE { level + gain } else { level }.max(floor) + 4.0) / 4.0;
        // As in Whisper's own code, zeros fill the last window of a long recording.
        let filling = if is_last && self.frames() > WHISPER_FRAMES { 0.0 } else { scaled(SILENCE) };
        let mut window = vec![filling; bins * WHISPER_FRAMES];
        for (frame, levels) in heard.chunks(bins).enumerate() {
            for (bin, level) in levels.iter().enumerate() {
                window[bin * WHISPER_FRAMES + frame] = scaled(*level);
            }
        }
        Ok(window)
    }
}

/// The logarithms of powers, for frames that are centred on each hop. Silence extends a short recording to
/// one window, and then both ends are mirrored.
struct Spectra {
    decoder: Decoder,
    bins: usize,
    bands: MelBands,
    /// From the start of the next frame.
    pending: Vec<f32>,
    /// Decoded so far.
    samples: usize,
    has_begun: bool,
    has_ended: bool,
}

impl Spectra {
    fn new(sound: &Sound, bins: usize, most_seconds: f64) -> Result<Self> {
        let decoder = Decoder::open(sound, most_seconds, true)?;
        let bands = MelBands::new(Scale::Slaney, bins, FRAME, FRAME);
        Ok(Self { decoder, bins, bands, pending: Vec::new(), samples: 0, has_begun: false, has_ended: false })
    }

    fn rewound(&self) -> Result<Self> {
        Self::new(&self.decoder.container.sound, self.bins, self.decoder.most_seconds)
    }

    /// Appends the next frames, which may be none.
    fn read(&mut self, out: &mut Vec<f32>) -> Result<()> {
        let (held, pending) = (self.pending.len(), &mut self.pending);
        self.has_ended = !self.decoder.read(pending)?;
        self.samples += pending.len() - held;
        if self.has_ended {
            pending.resize(pending.len() + (WHISPER_FRAMES * HOP).saturating_sub(self.samples), 0.0);
            pending.extend(Vec::from_iter(pending.iter().rev().skip(1).take(FRAME / 2).copied()));
        }
        if !self.has_begun && pending.len() > FRAME / 2 {
            self.has_begun = true;
            pending.splice(..0, Vec::from_iter(pending[1..=FRAME / 2].iter().rev().copied()));
        }
        // The very last frame is left out.
        let frames = pending.len().saturating_sub(FRAME) / HOP;
        for frame in 0..frames {
            let powers = self.bands.of(&pending[frame * HOP..], |bin| bin.norm_sqr());
            out.extend(powers.map(|power| power.log10().max(SILENCE)));
        }
        pending.drain(..frames * HOP);
        Ok(())
    }
}
