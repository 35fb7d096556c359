//! What Whisper hears, a window at a time.
//!
//! Every value depends on the loudest of the whole recording. So that memory need not grow with its length,
//! it is decoded twice: once to find that, and again as the windows are asked for.

use super::decode::Decoder;
use super::mel::{MelBands, Scale};
use super::{HOP, RATE, Sound};
use crate::{Error, Result};

/// In a window of 30 s.
pub const WHISPER_FRAMES: usize = 3000;
const FRAME: usize = 400;
/// These are powers of ten.
const SILENCE: f32 = -10.0;
const RANGE: f32 = 8.0;

pub struct WhisperFeatures {
    spectra: Spectra,
    bins: usize,
    samples: usize,
    floor: f32,
    /// Frames from `first` on.
    kept: Vec<f32>,
    first: usize,
}

impl WhisperFeatures {
    /// Reads the recording through, so any fault in it is found here. An error from `watch` ends that.
    pub fn survey<E: From<Error>>(
        sound: &Sound,
        bins: usize,
        most_seconds: f64,
        mut watch: impl FnMut() -> std::result::Result<(), E>,
    ) -> std::result::Result<Self, E> {
        let (mut spectra, mut frames) = (Spectra::new(sound, bins, most_seconds)?, Vec::new());
        let mut loudest = SILENCE;
        while !spectra.has_ended {
            watch()?;
            spectra.read(&mut frames)?;
            loudest = frames.drain(..).fold(loudest, f32::max);
        }
        spectra.decoder.warn_of_damage();
        Ok(Self {
            samples: spectra.samples,
            spectra: Spectra::new(sound, bins, most_seconds)?,
            bins,
            floor: SILENCE.max(loudest - RANGE),
            kept: Vec::new(),
            first: 0,
        })
    }

    pub fn seconds(&self) -> f64 {
        self.samples as f64 / f64::from(RATE)
    }

    pub fn frames(&self) -> usize {
        self.samples / HOP
    }

    /// `[bins, WHISPER_FRAMES]` from frame `first`, which must not be before that of an earlier call.
    /// `None` if nothing in it can be told from silence.
    pub fn window(&mut self, first: usize) -> Result<Option<Vec<f32>>> {
        let skipped = (first - self.first) * self.bins;
        while self.kept.len() < skipped + WHISPER_FRAMES * self.bins && !self.spectra.has_ended {
            self.spectra.read(&mut self.kept)?;
        }
        self.kept.drain(..skipped.min(self.kept.len()));
        self.first = first;
        let heard = &self.kept[..self.kept.len().min(WHISPER_FRAMES * self.bins)];
        if heard.iter().all(|&level| level <= self.floor) {
            return Ok(None);
        }
        // As in Whisper's own code, zeros fill the last window of a long recording.
        let mut window = vec![0.0; self.bins * WHISPER_FRAMES];
        for (frame, levels) in heard.chunks(self.bins).enumerate() {
            for (bin, level) in levels.iter().enumerate() {
                window[bin * WHISPER_FRAMES + frame] = (level.max(self.floor) + 4.0) / 4.0;
            }
        }
        Ok(Some(window))
    }
}

/// The logarithms of powers, for frames that are centred on each hop. Silence extends a short recording to
/// one window, and then both ends are mirrored.
struct Spectra {
    decoder: Decoder,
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
        Ok(Self {
            decoder: Decoder::open(sound, most_seconds)?,
            bands: MelBands::new(Scale::Slaney, bins, FRAME, FRAME),
            pending: Vec::new(),
            samples: 0,
            has_begun: false,
            has_ended: false,
        })
    }

    /// Appends the next frames, which may be none.
    fn read(&mut self, out: &mut Vec<f32>) -> Result<()> {
        let (pending, before) = (&mut self.pending, self.samples);
        let held = pending.len();
        self.has_ended = !self.decoder.read(pending)?;
        self.samples = before + pending.len() - held;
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
