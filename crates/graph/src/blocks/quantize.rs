//! Quantising at load, with the bytes that ggml's reference quantiser gives.

use std::sync::Arc;

use half::f16;
use rayon::prelude::*;

use super::decode;
use crate::{DType, Error, Result, Weight, ensure};

/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 16;

/// `weight` converted to `dtype`, which is Q8_0 or Q4_0. A mapped source does not become resident.
pub fn quantize(weight: &Weight, dtype: DType) -> Result<Weight> {
    let (name, columns) = (weight.name(), weight.columns());
    let encode = match dtype {
        DType::Q8_0 => q8_0,
        DType::Q4_0 => q4_0,
        _ => return Err(Error::Unsupported(format!("cannot quantize to {dtype}; choose Q8_0 or Q4_0"))),
    };
    ensure!(
        columns.is_multiple_of(dtype.block_len()),
        "cannot quantize tensor {name}: its rows hold {columns} elements, but {dtype} needs a multiple of {}; leave it as {}",
        dtype.block_len(),
        weight.dtype()
    );
    let (piece_rows, row_bytes) = (PIECE.div_ceil(columns), dtype.bytes(columns));
    let mut bytes = vec![0; weight.rows() * row_bytes];
    bytes.par_chunks_mut(piece_rows * row_bytes).enumerate().try_for_each_init(
        || (Vec::new(), Vec::new()),
        |(source, values), (piece, out)| -> Result<()> {
            let rows = out.len() / row_bytes;
            source.resize(rows * weight.row_bytes(), 0);
            values.resize(rows * columns, 0.0);
            weight.read_rows(piece * piece_rows, source)?;
            decode(weight.dtype(), source, values);
            for (values, block) in values.as_chunks().0.iter().zip(out.chunks_exact_mut(dtype.block_bytes())) {
                let (scale, codes) = block.split_at_mut(2);
                let step = f16::from_f32(encode(values, codes));
                ensure!(
                    values.iter().fold(step.is_finite(), |finite, value| finite & value.is_finite()),
                    "cannot quantize tensor {name}: it holds a NaN or a value too large for {dtype}; load the model unquantized"
                );
                scale.copy_from_slice(&step.to_le_bytes());
            }
            Ok(())
        },
    )?;
    Weight::new(name, dtype, weight.dims(), Arc::new(bytes), 0)
}

fn reciprocal(step: f32) -> f32 {
    if step == 0.0 { 0.0 } else { 1.0 / step }
}

/// Writes a block's codes and returns its scale.
fn q8_0(values: &[f32; 32], codes: &mut [u8]) -> f32 {
    let step = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0;
    let inverse = reciprocal(step);
    for (code, value) in codes.iter_mut().zip(values) {
        // The same as `round`, which is a library call on baseline x86-64.
        let scaled = value * inverse;
        *code = (scaled + 0.5f32.next_down().copysign(scaled)) as i8 as u8;
    }
    step
}

/// Writes a block's codes and returns its scale.
fn q4_0(values: &[f32; 32], codes: &mut [u8]) -> f32 {
    let extreme =
        values.iter().fold(0.0f32, |best, &value| if value.abs() > best.abs() { value } else { best });
    let step = extreme / -8.0;
    let inverse = reciprocal(step);
    let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    for (i, byte) in codes.iter_mut().enumerate() {
        *byte = code(values[i]) | code(values[i + 16]) << 4;
    }
    step
}
