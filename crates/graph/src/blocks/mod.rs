//! Weights that are converted to another type as they are read.

mod affine;
mod converted;
mod halves;
mod quantize;

pub use affine::Affine;
pub use halves::{as_halves, fits_halves};
pub use pewter_quant::{IQ4_VALUES, Random, decode};
pub use quantize::quantize;
