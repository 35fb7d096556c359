//! Decodes and resamples sound, and takes its spectrum.

mod activity;
mod codec;
mod container;
mod decode;
mod gemma4;
mod mel;
mod mix;
mod resample;
#[cfg(test)]
mod tests;
mod vad;
mod whisper;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use symphonia::core::io::MediaSource;

pub use self::activity::Activity;
pub use self::gemma4::{GEMMA4_BINS, gemma4_features, gemma4_frames};
pub use self::whisper::{WHISPER_FRAMES, WhisperFeatures};
use crate::{Error, Result};

/// The samples in a second, for every model.
pub const RATE: u32 = 16_000;
/// The samples from one frame of a spectrum to the next.
pub const HOP: usize = 160;
/// A pipe cannot be read twice, so it is kept in memory.
const MAX_PIPED_BYTES: u64 = 1 << 30;
const CONVERT: &str = "convert it with `ffmpeg -i IN OUT.flac`";

/// A recording's file. Its format is known by its content.
#[derive(Clone)]
pub struct Sound {
    /// What errors call it.
    name: String,
    content: Content,
    track: Option<usize>,
}

#[derive(Clone)]
enum Content {
    File(PathBuf),
    Bytes(Arc<[u8]>),
}

impl Sound {
    pub fn from_bytes(name: impl Into<String>, bytes: impl Into<Arc<[u8]>>) -> Self {
        Self { name: name.into(), content: Content::Bytes(bytes.into()), track: None }
    }

    /// A regular file is read as it is decoded. Anything else is read now.
    pub fn from_file(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let file = File::open(path).map_err(|cause| unreadable(&name, &cause))?;
        if file.metadata().is_ok_and(|metadata| metadata.is_file()) {
            return Ok(Self { name, content: Content::File(path.into()), track: None });
        }
        Self::from_pipe(&name, file)
    }

    pub fn from_pipe(name: &str, pipe: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        pipe.take(MAX_PIPED_BYTES + 1).read_to_end(&mut bytes).map_err(|cause| unreadable(name, &cause))?;
        if bytes.len() as u64 > MAX_PIPED_BYTES {
            return Err(Error(format!("{name} brings more than 1 GiB; save it to a file, and name that")));
        }
        Ok(Self::from_bytes(name, bytes))
    }

    /// Chooses among its sound tracks, counting from 1. `None` is the one that a player would play.
    pub fn with_track(self, track: Option<usize>) -> Self {
        Self { track, ..self }
    }

    /// Checks its format and its stated length, and decodes nothing.
    pub fn check(&self, most_seconds: f64) -> Result<()> {
        decode::Decoder::open(self, most_seconds, true).map(drop)
    }

    /// All of it from its first sound on, as one channel at [`RATE`]. It is an error if a part is lost.
    pub fn samples(&self, most_seconds: f64) -> Result<Vec<f32>> {
        let (mut decoder, mut samples) = (decode::Decoder::open(self, most_seconds, false)?, Vec::new());
        while decoder.read(&mut samples)? {}
        decoder.loss().map_or(Ok(samples), Err)
    }

    /// `fault` continues a sentence that starts with its name.
    fn error(&self, fault: impl Display) -> Error {
        Error(format!("{} {fault}", self.name))
    }

    fn damaged(&self, cause: impl Display) -> Error {
        Error(format!("cannot decode {}: {cause}; download it again, or {CONVERT}", self.name))
    }

    fn cut_to_nothing(&self) -> Error {
        self.error("is cut short, and none of it can be read; download or copy it again")
    }

    fn open(&self) -> io::Result<Box<dyn MediaSource>> {
        Ok(match &self.content {
            Content::File(path) => Box::new(File::open(path)?),
            Content::Bytes(bytes) => Box::new(Cursor::new(bytes.clone())),
        })
    }
}

impl std::fmt::Debug for Sound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Sound({})", self.name)
    }
}

fn unreadable(name: &str, cause: &io::Error) -> Error {
    Error(format!("cannot read {name}: {cause}; check the path and its permissions"))
}
