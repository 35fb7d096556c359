//! Speech to text with Whisper.
//!
//! A detector finds the passages with speech, and Whisper hears each in windows of up to 30 s.

mod attempts;
mod listener;
mod load;
mod passages;
mod rules;
mod subtitles;
mod vocabulary;

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use pewter_graph::Sampled;
pub use pewter_media::sound::Sound;
use pewter_media::sound::WhisperFeatures;
use pewter_models::audio::whisper::{Config, Encoder};
use pewter_runtime::Network;

pub use self::attempts::Scores;
use self::listener::Listener;
pub(crate) use self::load::Recorded;
use self::passages::Passages;
pub use self::subtitles::TranscriptFormat;
use self::vocabulary::Vocabulary;
pub use self::vocabulary::language_name;
use crate::scheduler::{Batch, Chooser, Goal, Kind, Output, STEP_TOKENS};
use crate::{Cancel, Engine, Error, Result, Stats, lock};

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

/// A break cancels.
type Watch<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// A model that writes down speech. Any number of threads may use it at once.
pub struct Transcriber {
    config: Config,
    encoder: Encoder,
    /// It runs the encoder. One window fills a device, so they take turns.
    network: Mutex<Network>,
    /// All windows that are being written share its steps.
    decoder: Engine,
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

    /// What its decoder is doing, and has done.
    pub fn stats(&self) -> Stats {
        self.decoder.stats()
    }

    /// As [`crate::Engine::is_lost`].
    pub fn is_lost(&self) -> bool {
        self.decoder.is_lost()
    }

    /// Encodes a window of `[bins, WHISPER_FRAMES]`. `cancelled` is asked between layers.
    pub fn listen(&self, features: &[f32], cancelled: Cancel) -> Result<Window> {
        let network = lock(&self.network);
        let mut encoder = network.compile(&self.encoder.graph)?;
        encoder.write(self.encoder.features, features)?;
        let mut rows = encoder.run(&mut |_| if cancelled() { Err(Error::Cancelled) } else { Ok(()) })?;
        drop((encoder, network));
        let batch = self.decoder.batch(1, self.context());
        batch.set_source(0, rows.swap_remove(0).into());
        Ok(Window { batch, prompt: Vec::new() })
    }

    /// Finds what is wrong with the options or with the recording's header, at next to no cost.
    pub fn check(&self, sound: &Sound, options: &TranscribeOptions) -> Result<()> {
        options.validate()?;
        self.vocabulary.chosen_language(options)?;
        Ok(sound.check(MAX_SECONDS)?)
    }

    /// Calls `watch` between all steps of the work, and last with every segment.
    pub fn transcribe(&self, sound: &Sound, options: &TranscribeOptions, watch: Watch) -> Result<Transcript> {
        self.check(sound, options)?;
        let unread = Progress { seconds_done: 0.0, seconds: None, segments: &[] };
        let go_on = || watch(unread).continue_value().ok_or(Error::Cancelled);
        let (features, activity, loss) =
            WhisperFeatures::survey(sound, self.config.bins, MAX_SECONDS, go_on)?;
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

/// A window that has been encoded, as a sequence of the decoder's scheduler.
pub struct Window {
    batch: Batch,
    /// What its text starts with. A later prompt that starts alike is not computed again.
    prompt: Vec<u32>,
}

impl Window {
    /// The logits of the token that follows `prompt`, which is not empty.
    pub fn logits_after(&mut self, prompt: &[u32]) -> Result<Vec<f32>> {
        let positions = prompt.len() - 1..prompt.len();
        self.start(prompt, Goal::Rows { kind: Kind::Logits, positions, rows_per_step: STEP_TOKENS });
        let Some(Output::Rows(logits)) = self.batch.next(0)? else { unreachable!("a row was asked for") };
        Ok(logits)
    }

    /// The index of the language, which is the likeliest unless it is `known`, and its probability.
    fn language(&mut self, vocabulary: &Vocabulary, known: Option<usize>) -> Result<(usize, f32)> {
        if vocabulary.languages.len() == 1 {
            return Ok((0, 1.0));
        }
        let logits = &self.logits_after(&[vocabulary.start])?[vocabulary.language_tokens()];
        let language = known.unwrap_or_else(|| rules::largest(logits));
        Ok((language, rules::logprob(logits, language as u32).exp()))
    }

    /// All that `choose` picks after `prompt`.
    fn write(&mut self, prompt: &[u32], choose: Chooser, cancelled: Cancel) -> Result<Vec<Sampled>> {
        self.start(prompt, Goal::Choose(choose));
        let mut chosen = Vec::new();
        while let Some(Output::Token(drawn)) = self.batch.next_unless(0, cancelled)? {
            chosen.push(Sampled { token: drawn.token, logprob: drawn.logprob });
        }
        Ok(chosen)
    }

    fn start(&mut self, prompt: &[u32], goal: Goal) {
        // The last token is always computed, for its logits.
        let known =
            self.prompt.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.batch.truncate(0, known);
        self.batch.feed(0, &prompt[known..], goal);
        self.prompt = prompt.to_vec();
    }
}
