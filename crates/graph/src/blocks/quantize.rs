//! Quantising at load.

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
    let Some(encode) = dtype.format().encode else {
        return Err(Error::Unsupported(format!("cannot quantize to {dtype}; choose Q8_0 or Q4_0")));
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
    encode: pewter_quant::Encode,
    first_row: usize,
    out: &mut [u8],
) -> Result<()> {
    let (columns, row_bytes) = (weight.columns(), dtype.bytes(weight.columns()));
    let (mut source, mut values) = (vec![0; out.len() / row_bytes * weight.row_bytes()], vec![0.0; columns]);
    weight.read_rows(first_row, &mut source)?;
    for (source, out) in source.chunks_exact(weight.row_bytes()).zip(out.chunks_exact_mut(row_bytes)) {
        decode(weight.dtype(), source, &mut values);
        for (values, block) in
            values.chunks_exact(dtype.block_len()).zip(out.chunks_exact_mut(dtype.block_bytes()))
        {
            ensure!(
                values.iter().fold(encode(values, block), |finite, value| finite & value.is_finite()),
                "cannot quantize tensor {}: it holds a NaN or a value too large for {dtype}; load the model unquantized",
                weight.name()
            );
        }
    }
    Ok(())
}
