//! Plain conversions between f32 and every weight type.

mod affine;
mod converted;
mod decode;
mod halves;
mod quantize;
mod random;

pub use affine::Affine;
pub use decode::{IQ4_VALUES, decode};
pub use halves::{as_halves, fits_halves};
pub use quantize::quantize;
pub use random::Random;

use crate::DType;

/// Byte offsets of the f16 scales in a block. Any bytes are a valid block once these are finite.
pub const fn scale_offsets(dtype: DType) -> &'static [usize] {
    match dtype {
        DType::U32 | DType::F32 | DType::F16 | DType::BF16 => &[],
        DType::Q4_0 | DType::Q5_0 | DType::Q8_0 | DType::IQ4_NL | DType::IQ4_XS => &[0],
        DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K => &[0, 2],
        DType::Q4_G64 | DType::Q6_G32 | DType::Q8_G32 => &[0, 2],
        DType::Q2_K => &[80, 82],
        DType::Q3_K => &[108],
        DType::Q6_K => &[208],
    }
}
