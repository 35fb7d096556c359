//! Speech to text with Whisper.
//!
//! A recording is heard in windows of 30 s. Each starts where the last whole segment of the one before ended.

mod languages;
mod load;
mod rules;
mod segments;
mod subtitles;
mod vocabulary;

use std::hash::{BuildHasher, RandomState};
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};

pub use languages::language_name;
pub use load::is_speech_model;
pub(crate) use load::{check_config, needs, recognizes, refuse_to_generate};
pub use pewter_media::sound::Sound;
use pewter_media::sound::{HOP, RATE, WHISPER_FRAMES, WhisperFeatures};
use pewter_models::whisper::{Whisper, Window};
pub use subtitles::TranscriptFormat;
use vocabulary::Vocabulary;

use crate::{Error, Result};

const MOST_SECONDS: f64 = 24.0 * 3600.0;
/// A window holds no speech if the model is this sure of that, and less sure than this of what it wrote.
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const NO_SPEECH_LOGPROB: f32 = -1.0;

#[derive(Debug, Clone, Default)]
pub struct TranscribeOptions {
    /// A code or an English name. By default it is detected in the first window with any sound.
    pub language: Option<String>,
    /// Writes English, whatever is spoken.
    pub translate: bool,
    /// Text that each window seems to follow, and so takes its spellings and style from.
    pub prompt: Option<String>,
    /// 0 is greedy.
    pub temperature: f32,
    /// Without them, a recording that fits one window is one segment.
    pub timestamps: bool,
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
    /// These three are of its window.
    pub first_frame: usize,
    pub mean_logprob: f32,
    pub no_speech_probability: f32,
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

/// A model that writes down speech.
pub struct Transcriber {
    network: Whisper,
    vocabulary: Vocabulary,
    device: String,
    /// Held for a window, so that any number of transcriptions take the device memory of one.
    turn: Mutex<()>,
}

/// What the model wrote for a window.
struct Written {
    tokens: Vec<u32>,
    mean_logprob: f32,
    no_speech_probability: f32,
}

impl Transcriber {
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The most tokens for one window.
    pub fn context(&self) -> usize {
        self.network.config.context
    }

    /// Finds what is wrong with the options or with the recording's header, at next to no cost.
    pub fn check(&self, sound: &Sound, options: &TranscribeOptions) -> Result<()> {
        options.validate()?;
        self.vocabulary.chosen_language(options)?;
        Ok(sound.check(MOST_SECONDS)?)
    }

    /// Calls `watch` between all steps of the work, and last with every segment. A break cancels.
    pub fn transcribe(
        &self,
        sound: &Sound,
        options: &TranscribeOptions,
        watch: &mut dyn FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Transcript> {
        self.check(sound, options)?;
        let vocabulary = &self.vocabulary;
        let mut language = vocabulary.chosen_language(options)?;
        let earlier = vocabulary.earlier_text(options.prompt.as_deref(), self.context())?;
        let mut report = |progress: Progress| watch(progress).continue_value().ok_or(Error::Cancelled);
        let mut features = WhisperFeatures::survey(sound, self.network.config.bins, MOST_SECONDS, || {
            report(Progress { seconds_done: 0.0, seconds: None, segments: &[] })
        })?;
        let (frames, seconds) = (features.frames(), features.seconds());
        let timestamps = options.timestamps || frames > WHISPER_FRAMES;
        let time = |frame: usize| seconds.min((frame * HOP) as f64 / f64::from(RATE));
        let (mut segments, mut first) = (Vec::new(), 0);
        while first < frames {
            let progress =
                Progress { seconds_done: time(first), seconds: Some(seconds), segments: &segments };
            report(progress)?;
            let Some(heard) = features.window(first)? else {
                first += WHISPER_FRAMES;
                continue;
            };
            let mut cancelled = || report(progress).is_err();
            let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
            let mut window = self.network.listen(&heard, &mut cancelled)?.ok_or(Error::Cancelled)?;
            let spoken = match language {
                Some(known) => known,
                None => self.detect_language(&mut window)?,
            };
            let task = vocabulary.task(spoken, options.translate, timestamps);
            let written =
                self.write(window, [&earlier, &task], options.temperature, timestamps, &mut cancelled)?;
            drop(turn);
            let Written { tokens, mean_logprob, no_speech_probability } = written;
            if no_speech_probability > NO_SPEECH_PROBABILITY && mean_logprob < NO_SPEECH_LOGPROB {
                first += WHISPER_FRAMES;
                continue;
            }
            language = Some(spoken);
            let (stretches, done) = segments::split(&tokens, vocabulary.first_timestamp());
            let found = stretches.into_iter().map(|(frames, tokens)| Segment {
                start: time(first + frames.start),
                end: time(first + frames.end),
                text: vocabulary.text(tokens),
                tokens: tokens.to_vec(),
                first_frame: first,
                mean_logprob,
                no_speech_probability,
            });
            segments.extend(found.filter(|segment| !segment.text.trim().is_empty()));
            first += done;
        }
        report(Progress { seconds_done: seconds, seconds: Some(seconds), segments: &segments })?;
        let language = language.map(|index| vocabulary.languages[index].clone());
        Ok(Transcript { language, seconds, segments })
    }

    fn detect_language(&self, window: &mut Window) -> Result<usize> {
        let logits = self.feed(window, &[self.vocabulary.start])?;
        window.rewind();
        Ok(rules::largest(&logits[self.vocabulary.language_tokens()]))
    }

    fn write(
        &self,
        mut window: Window,
        [earlier, task]: [&[u32]; 2],
        temperature: f32,
        timestamps: bool,
        cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Written> {
        let vocabulary = &self.vocabulary;
        let mut logits = self.feed(&mut window, &[earlier, &[vocabulary.start]].concat())?;
        let no_speech_probability =
            (logits[vocabulary.no_speech() as usize] - rules::log_sum_exp(&logits)).exp();
        if !task.is_empty() {
            logits = self.feed(&mut window, task)?;
        }
        let room = self.context() - earlier.len() - 1 - task.len();
        let (mut tokens, mut logprob, random) = (Vec::new(), 0.0, RandomState::new());
        let drawn = loop {
            rules::restrict(&mut logits, vocabulary, &tokens, timestamps);
            let token = rules::draw(&logits, temperature, random.hash_one(tokens.len()));
            logprob += logits[token as usize] - rules::log_sum_exp(&logits);
            if token == vocabulary.end {
                break tokens.len() + 1;
            }
            tokens.push(token);
            if tokens.len() == room {
                break room;
            }
            if cancelled() {
                return Err(Error::Cancelled);
            }
            logits = self.feed(&mut window, &[token])?;
        };
        Ok(Written { tokens, mean_logprob: logprob / drawn as f32, no_speech_probability })
    }

    fn feed(&self, window: &mut Window, tokens: &[u32]) -> Result<Vec<f32>> {
        let logits = window.feed(tokens)?;
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(Error::NotFinite {
                stage: "transcribing".into(),
                device: self.device.clone(),
                what: "logits",
            });
        }
        Ok(logits)
    }
}
