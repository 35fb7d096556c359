//! Dense weights as F16, which is all that a GPU's matrix units take.

use std::ops::RangeInclusive;

use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::converted::converted;
use crate::{DType, Result, Weight};

const PIECE_BYTES: usize = 256 << 10;
/// With a lower peak, the weights that matter would be subnormal.
const SOUND_PEAKS: RangeInclusive<f32> = 1.0 / 512.0..=65_000.0;

/// Whether rounding to F16 costs a dense weight no more than its last bits. It reads all of it.
pub fn fits_halves(weight: &Weight) -> Result<bool> {
    if !matches!(weight.dtype(), DType::F32 | DType::BF16) {
        return Ok(weight.dtype() == DType::F16);
    }
    let len = weight.byte_len();
    // Without their signs, the bits of floats are in the order of their sizes.
    let peak_of = |bytes: &mut Vec<u8>, start: usize| -> Result<u32> {
        bytes.resize(PIECE_BYTES.min(len - start), 0);
        weight.read_bytes(start, bytes)?;
        Ok(if weight.dtype() == DType::F32 {
            bytes.as_chunks().0.iter().map(|&bits| u32::from_le_bytes(bits) << 1 >> 1).max().unwrap_or(0)
        } else {
            let sizes = bytes.as_chunks().0.iter().map(|&bits| i16::from_le_bytes(bits) & i16::MAX);
            (sizes.fold(0, i16::max) as u32) << 16
        })
    };
    let peaks = (0..len).into_par_iter().step_by(PIECE_BYTES).map_init(Vec::new, peak_of);
    let peak = peaks.try_reduce(|| 0, |one, other| Ok(one.max(other)))?;
    Ok(SOUND_PEAKS.contains(&f32::from_bits(peak)))
}

/// The weight, rounded to F16 each time it is read.
pub fn as_halves(weight: &Weight) -> Result<Weight> {
    let source = weight.clone();
    converted(weight.name(), DType::F16, weight.dims(), PIECE_BYTES / 4, move |first, out| {
        let values = source.slice_rows(first..first + out.len() / 2 / source.columns())?.to_f32()?;
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(&values);
        out.copy_from_slice(bytemuck::cast_slice(halves.reinterpret_cast()));
        Ok(())
    })
}
