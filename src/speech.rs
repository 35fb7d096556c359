use std::ffi::OsStr;
use std::fmt;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use pewter_engine::speech::{self, Sound, TranscribeOptions};

use crate::error::from_engine;
use crate::{LoadOptions, Result};

/// A Whisper model on a device, which writes down speech.
///
/// It is `Send` and `Sync`, and its clones share one set of weights.
///
/// ```no_run
/// use pewter::{Recording, Transcriber};
///
/// let whisper = Transcriber::load("openai/whisper-small")?;
/// println!("{}", whisper.transcribe(&Recording::from_file("talk.mp3"))?.text);
/// # Ok::<(), pewter::Error>(())
/// ```
#[derive(Clone)]
pub struct Transcriber(pub(crate) Arc<speech::Transcriber>);

/// A sound or video file, such as WAV, MP3, FLAC, Ogg or MP4, and how to write it down.
#[derive(Debug, Clone)]
#[must_use]
pub struct Recording {
    source: Source,
    options: TranscribeOptions,
    track: Option<usize>,
}

#[derive(Debug, Clone)]
enum Source {
    File(PathBuf),
    Memory(Sound),
}

/// What was said in a [`Recording`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Transcript {
    /// All of it.
    pub text: String,
    /// The code of the language that is spoken, such as `de`. `None` if there was no speech to tell it by.
    pub language: Option<String>,
    /// Its parts, each about a sentence long.
    pub segments: Vec<Segment>,
}

/// A part of a [`Transcript`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Segment {
    /// When it starts, in seconds.
    pub start: f64,
    /// When it ends, in seconds.
    pub end: f64,
    /// What was said.
    pub text: String,
}

impl Transcriber {
    /// Loads a folder of safetensors or a Hugging Face id, as [`Model::load`](crate::Model::load) does.
    /// [`LoadOptions::load_transcriber`] has the other choices.
    pub fn load(name: impl AsRef<OsStr>) -> Result<Self> {
        LoadOptions::new().load_transcriber(name)
    }

    /// Writes down a recording of up to 24 hours. One that is cut short or damaged is an error, which says how
    /// much of it is there.
    pub fn transcribe(&self, recording: &Recording) -> Result<Transcript> {
        self.transcribe_with(recording, |_| ControlFlow::Continue(()))
    }

    /// As [`Transcriber::transcribe`], and between the steps of the work tells `watch` how much of it is
    /// done, from 0 to 1. If that breaks, the error is [`Cancelled`](crate::ErrorKind::Cancelled).
    pub fn transcribe_with(
        &self,
        recording: &Recording,
        mut watch: impl FnMut(f64) -> ControlFlow<()>,
    ) -> Result<Transcript> {
        let sound = match &recording.source {
            Source::File(path) => Sound::from_file(path).map_err(|error| from_engine(error.into()))?,
            Source::Memory(sound) => sound.clone(),
        };
        let sound = sound.with_track(recording.track);
        let mut report = |progress: speech::Progress| {
            watch(progress.seconds.map_or(0.0, |seconds| progress.seconds_done / seconds))
        };
        let transcript = self.0.transcribe(&sound, &recording.options, &mut report).map_err(from_engine)?;
        let segment =
            |speech::Segment { start, end, text, .. }| Segment { start, end, text: text.trim().into() };
        Ok(Transcript {
            text: transcript.text(),
            language: transcript.language,
            segments: transcript.segments.into_iter().map(segment).collect(),
        })
    }

    /// The name of the device that runs it.
    pub fn device(&self) -> &str {
        self.0.device()
    }
}

impl fmt::Debug for Transcriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transcriber").field("device", &self.device()).finish()
    }
}

impl Recording {
    /// A file, which is read as it is transcribed.
    pub fn from_file(path: impl Into<PathBuf>) -> Self {
        Self::new(Source::File(path.into()))
    }

    /// The contents of a file.
    pub fn from_bytes(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self::new(Source::Memory(Sound::from_bytes("the recording", bytes)))
    }

    fn new(source: Source) -> Self {
        Self { source, options: TranscribeOptions::default(), track: None }
    }

    /// What is spoken, as a code or an English name. By default it is detected.
    pub fn language(mut self, language: impl Into<String>) -> Self {
        self.options.language = Some(language.into());
        self
    }

    /// Whether to write English, whatever is spoken.
    pub fn translate(mut self, translate: bool) -> Self {
        self.options.translate = translate;
        self
    }

    /// Which of its sound tracks to hear, counting from 1. By default it is the one that a player would play.
    pub fn track(mut self, number: usize) -> Self {
        self.track = Some(number);
        self
    }

    /// Text to take spellings and style from.
    pub fn prompt(mut self, text: impl Into<String>) -> Self {
        self.options.prompt = Some(text.into());
        self
    }
}
