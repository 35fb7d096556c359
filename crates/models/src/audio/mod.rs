//! Models that hear.

pub mod gemma4;
pub mod gemma4_unified;
pub mod whisper;
