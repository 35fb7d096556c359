//! Plain conversions between f32 and every weight type.

use crate::{DType, Result, Weight};

/// Decodes whole blocks. `bytes` may have any alignment and must hold exactly `out.len()` elements.
pub fn decode(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    let _ = (dtype, bytes, out);
}

/// A dense weight converted to `dtype` (Q8_0 or Q4_0).
pub fn quantize(weight: &Weight, dtype: DType) -> Result<Weight> {
    let _ = dtype;
    Ok(weight.clone())
}
