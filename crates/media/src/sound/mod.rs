//! Decodes and resamples sound, and takes its spectrum.
