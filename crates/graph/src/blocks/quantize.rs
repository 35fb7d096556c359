//! Quantising at load, with the bytes that ggml's reference quantiser gives.

use half::f16;

use super::converted::converted;
use super::decode;
use crate::{DType, Error, Result, Weight, ensure};

/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 16;

/// `weight` converted to `dtype`, which is Q8_0 or Q4_0.
///
/// Rows are converted each time they are read, so neither they nor a mapped source stay resident. A value
/// that `dtype` cannot hold is an error of that read.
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
    let source = weight.clone();
    converted(name, dtype, weight.dims(), PIECE, move |first_row, out| {
        quantize_rows(&source, dtype, encode, first_row, out)
    })
}

fn quantize_rows(
    weight: &Weight,
    dtype: DType,
    encode: fn(&[f32; 32], &mut [u8]) -> f32,
    first_row: usize,
    out: &mut [u8],
) -> Result<()> {
    let (columns, row_bytes) = (weight.columns(), dtype.bytes(weight.columns()));
    let (mut source, mut values) = (vec![0; out.len() / row_bytes * weight.row_bytes()], vec![0.0; columns]);
    weight.read_rows(first_row, &mut source)?;
    for (source, out) in source.chunks_exact(weight.row_bytes()).zip(out.chunks_exact_mut(row_bytes)) {
        decode(weight.dtype(), source, &mut values);
        for (values, block) in values.as_chunks().0.iter().zip(out.chunks_exact_mut(dtype.block_bytes())) {
            let (scale, codes) = block.split_at_mut(2);
            let step = f16::from_f32(encode(values, codes));
            ensure!(
                values.iter().fold(step.is_finite(), |finite, value| finite & value.is_finite()),
                "cannot quantize tensor {}: it holds a NaN or a value too large for {dtype}; load the model unquantized",
                weight.name()
            );
            scale.copy_from_slice(&step.to_le_bytes());
        }
    }
    Ok(())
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
