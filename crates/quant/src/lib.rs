//! How numbers are stored: the table of types, and plain conversions between their blocks and f32.

mod decode;
mod encode;
mod grids;
mod random;
mod types;

pub use decode::decode;
pub use grids::{ENTRIES as GRID_ENTRIES, Grid};
pub use random::Random;
pub use types::{DType, Encode, FP4_VALUES, Format, IQ4_VALUES, Scale};
