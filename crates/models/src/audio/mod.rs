//! Models that hear.

pub mod gemma4;
