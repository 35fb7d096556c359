//! MXFP4 as safetensors hold it, for transformers and for MLX alike: one tensor of codes, two to a byte with the low
//! nibble first, and one with a byte for the exponent of each 32.

use std::array;

use pewter_graph::blocks::converted;
use pewter_graph::{DType, Storage, Weight};

use crate::{ElementType, Error, Result, TensorEntry, Tensors};

const CODE_BYTES: usize = 16;
/// Elements that a thread reads and converts at a time.
const PIECE: usize = 1 << 19;

impl Tensors {
    /// Takes those two tensors out, and gives their blocks as GGUF has them. `model` is for errors.
    pub fn take_mxfp4(&mut self, model: &str, name: &str, parts: [&str; 2]) -> Result<Weight> {
        let [codes, scales] =
            parts.map(|part| self.in_file(part).ok_or_else(|| Error::lacks_tensor(model, part)));
        let ((codes, codes_file), (scales, scales_file)) = (codes?, scales?);
        let holds = |entry: &TensorEntry, types: &[&str]| matches!(&entry.element, ElementType::Other(other) if types.contains(&&**other));
        let fits = |(_, outer): &(&usize, &[usize])| {
            codes.dims.starts_with(outer) && codes.bytes == scales.bytes * CODE_BYTES as u64
        };
        let shape = scales.dims.split_last().filter(fits);
        let Some((&blocks, outer)) = shape.filter(|_| holds(codes, &["U8", "U32"]) && holds(scales, &["U8"]))
        else {
            let [codes, scales] =
                [codes, scales].map(|one| format!("{} ({} {:?})", one.name, one.element, one.dims));
            return Err(Error::damaged(
                model,
                format!("{codes} and {scales} are not the codes and scales of MXFP4"),
            ));
        };
        let (dtype, [codes_at, scales_at]) =
            (DType::MXFP4, [codes, scales].map(|entry| entry.offset as usize));
        let (dims, label) = ([outer, &[blocks * dtype.block_len()]].concat(), name.to_owned());
        let weight = converted(name, dtype, &dims, PIECE, move |first_row, out| {
            let (first, count) = (first_row * blocks, out.len() / dtype.block_bytes());
            let (mut codes, mut scales) = (vec![0; count * CODE_BYTES], vec![0; count]);
            let read = codes_file.read_at(codes_at + first * CODE_BYTES, &mut codes);
            read.and_then(|()| scales_file.read_at(scales_at + first, &mut scales)).map_err(|error| {
                pewter_graph::Error::Io(format!(
                    "cannot read tensor {label}: {error}; check that its file is still in place"
                ))
            })?;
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
