//! Speech to text with Whisper.
//!
//! A detector finds the passages with speech, and Whisper hears each in windows of up to 30 s.

mod attempts;
mod languages;
mod listener;
mod load;
mod passages;
mod rules;
mod segments;
mod subtitles;
mod vocabulary;
mod window;

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

pub use attempts::Scores;
pub use languages::language_name;
use listener::Listener;
pub(crate) use load::needs;
use passages::Passages;
pub use pewter_media::sound::Sound;
use pewter_media::sound::WhisperFeatures;
use pewter_models::audio::whisper::{Config, Encoder};
use pewter_runtime::Network;
pub use subtitles::TranscriptFormat;
use vocabulary::Vocabulary;
pub use window::Window;

use crate::scheduler::Scheduler;
use crate::{Error, Result, Stats};

const MAX_SECONDS: f64 = 24.0 * 3600.0;

#[derive(Debug, Clone, Default)]
pub struct TranscribeOptions {
    /// A code or an English name. By default, or as `auto`, it is detected.
    pub language: Option<String>,
    /// Writes English, whatever is spoken.
    pub translate: bool,
    /// Text that each window seems to follow, and so takes its spellings and style from.
    pub prompt: Option<String>,
    /// That of the first attempt at each window. 0 is greedy.
    pub temperature: f32,
    /// Writes down what there is of a recording that is cut short or damaged, which is otherwise an error.
    pub allow_loss: bool,
}

impl TranscribeOptions {
    pub fn validate(&self) -> Result<()> {
        match self.temperature {
            0.0..=2.0 => Ok(()),
            other => Err(Error::Invalid(format!("the temperature is {other}; make it from 0 to 2"))),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Transcript {
    /// The code of what is spoken. `None` for silence.
    pub language: Option<String>,
    pub seconds: f64,
    pub segments: Vec<Segment>,
    /// What is missing from the recording, if that was allowed.
    pub loss: Option<pewter_media::Error>,
}

impl Transcript {
    pub fn text(&self) -> String {
        String::from_iter(self.segments.iter().map(|segment| segment.text.as_str())).trim().into()
    }
}

#[derive(Debug, Clone)]
pub struct Segment {
    /// In seconds.
    pub start: f64,
    pub end: f64,
    /// With the space that parts it from the one before, in languages that have one.
    pub text: String,
    /// With its timestamps.
    pub tokens: Vec<u32>,
    /// These two are of its window.
    pub first_frame: usize,
    pub scores: Scores,
}

/// How far a transcription has come.
#[derive(Debug, Clone, Copy)]
pub struct Progress<'a> {
    pub seconds_done: f64,
    /// `None` while the recording is first read through.
    pub seconds: Option<f64>,
    /// All so far.
    pub segments: &'a [Segment],
}

/// A model that writes down speech. Any number of threads may use it at once.
pub struct Transcriber {
    config: Config,
    encoder: Encoder,
    /// It runs the encoder. One window fills a device, so they take turns.
    network: Mutex<Network>,
    /// All windows that are being written share its steps.
    decoder: Arc<Scheduler>,
    vocabulary: Arc<Vocabulary>,
    device: String,
}

impl Transcriber {
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The most tokens for one window.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// Those of the decoder.
    pub fn stats(&self) -> Stats {
        self.decoder.lock().stats()
    }

    /// As [`crate::Engine::is_lost`].
    pub fn is_lost(&self) -> bool {
        self.decoder.lock().is_lost()
    }

    /// Finds what is wrong with the options or with the recording's header, at next to no cost.
    pub fn check(&self, sound: &Sound, options: &TranscribeOptions) -> Result<()> {
        options.validate()?;
        self.vocabulary.chosen_language(options)?;
        Ok(sound.check(MAX_SECONDS)?)
    }

    /// Calls `watch` between all steps of the work, and last with every segment. A break cancels.
    pub fn transcribe(
        &self,
        sound: &Sound,
        options: &TranscribeOptions,
        watch: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Transcript> {
        self.check(sound, options)?;
        let (features, activity, loss) =
            WhisperFeatures::survey(sound, self.config.bins, MAX_SECONDS, || {
                watch(Progress { seconds_done: 0.0, seconds: None, segments: &[] })
                    .continue_value()
                    .ok_or(Error::Cancelled)
            })?;
        if let Some(loss) = loss.as_ref().filter(|_| !options.allow_loss) {
            return Err(loss.clone().into());
        }
        let mut listener = Listener {
            model: self,
            options,
            earlier: self.vocabulary.earlier_text(options.prompt.as_deref(), self.context())?,
            passages: Passages::find(&activity, features.frames()),
            features,
            language: self.vocabulary.chosen_language(options)?,
            segments: Vec::new(),
            watch,
        };
        listener.run()?;
        let Listener { language, features, segments, .. } = listener;
        let language = language.map(|index| self.vocabulary.languages[index].clone());
        Ok(Transcript { language, seconds: features.seconds(), segments, loss })
    }
}
