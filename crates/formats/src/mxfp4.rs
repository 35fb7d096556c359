//! MXFP4 as safetensors hold it, for transformers and for MLX alike: one tensor of codes, two to a byte with the low
//! nibble first, and one with a byte for the exponent of each 32.

use std::array;

use pewter_graph::blocks::converted;
use pewter_graph::{DType, Weight};

use crate::scaled::{is_of, misfit};
use crate::{Result, Tensors};

const CODE_BYTES: usize = 16;
/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 19;

impl Tensors {
    /// Takes those two tensors out, and gives their blocks as GGUF has them. `model` is for errors.
    pub fn take_mxfp4(&mut self, model: &str, name: &str, parts: [&str; 2]) -> Result<Weight> {
        let (codes, scales) = (self.raw(model, parts[0])?, self.raw(model, parts[1])?);
        let (of_codes, of_scales) = (&codes.entry, &scales.entry);
        let fits = |(_, outer): &(&usize, &[usize])| {
            let are_bytes = (is_of(of_codes, "U8") || is_of(of_codes, "U32")) && is_of(of_scales, "U8");
            are_bytes
                && of_codes.dims.starts_with(outer)
                && of_codes.bytes == of_scales.bytes * CODE_BYTES as u64
        };
        let Some((&blocks, outer)) = of_scales.dims.split_last().filter(fits) else {
            return Err(misfit(model, "MXFP4", [&codes, &scales]));
        };
        let (dtype, dims) = (DType::MXFP4, [outer, &[blocks * DType::MXFP4.block_len()]].concat());
        let weight = converted(name, dtype, &dims, PIECE, move |first_row, out| {
            let (first, count) = (first_row * blocks, out.len() / dtype.block_bytes());
            let (codes, scales) =
                (codes.read(first * CODE_BYTES, count * CODE_BYTES)?, scales.read(first, count)?);
            let blocks = out.chunks_exact_mut(dtype.block_bytes());
            for ((block, codes), scale) in blocks.zip(codes.as_chunks::<CODE_BYTES>().0).zip(scales) {
                let nibble = |i: usize| codes[i / 2] >> (i % 2 * 4) & 15;
                block[0] = scale;
                block[1..].copy_from_slice(&array::from_fn::<_, CODE_BYTES, _>(|i| {
                    nibble(i) | nibble(i + 16) << 4
                }));
            }
            Ok(())
        })?;
        parts.into_iter().for_each(|part| self.remove(part));
        Ok(weight)
    }
}
