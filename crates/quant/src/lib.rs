//! How numbers are stored: the table of types, and plain conversions between their blocks and f32.

mod decode;
mod encode;
mod random;
mod types;

pub use decode::decode;
pub use random::Random;
pub use types::{DType, Encode, Format, IQ4_VALUES, Scale};
