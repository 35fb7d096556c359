//! Models that hear.

pub mod gemma4;
pub mod whisper;
