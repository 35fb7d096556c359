//! Expected values are the `gguf` package's, written by `tools/block_fixtures.py`.

use std::sync::Arc;

use pewter_graph::blocks::{decode, quantize, scale_offsets};
use pewter_graph::{DType, Storage, Weight};

use crate::assert_fails;

const DECODED_LEN: usize = 512;
const QUANTIZED_LEN: usize = 1024;

fn fixture(name: impl std::fmt::Display) -> Vec<u8> {
    std::fs::read(pewter_testing::fixture(&format!("blocks/{name}.bin"))).unwrap()
}

fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; DECODED_LEN];
    decode(dtype, bytes, &mut values);
    values
}

#[test]
fn every_type_decodes_exactly_at_any_alignment() {
    for dtype in DType::WEIGHTS {
        let file = fixture(dtype);
        let (blocks, values) = file.split_at(dtype.bytes(DECODED_LEN));
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(values);
        for shift in 0..4 {
            let shifted = [&[0; 3][..shift], blocks].concat();
            assert_eq!(decoded(dtype, &shifted[shift..]), expected, "{dtype}");
        }
    }
}

#[test]
fn scale_offsets_name_the_fields_that_can_make_a_block_nan() {
    for dtype in DType::WEIGHTS.into_iter().filter(|dtype| dtype.is_quantized()) {
        let makes_nan = |&offset: &usize| {
            let mut blocks = vec![0; dtype.bytes(DECODED_LEN)];
            blocks[offset..offset + 2].fill(0xff);
            decoded(dtype, &blocks)[0].is_nan()
        };
        let found: Vec<usize> = (0..dtype.block_bytes()).step_by(2).filter(makes_nan).collect();
        assert_eq!(found, scale_offsets(dtype), "{dtype}");
    }
}

/// Stands in for a mapped file: its bytes in place are not the ones that it reads out.
struct ReadOnly {
    in_place: Vec<u8>,
    read: Vec<u8>,
}

impl Storage for ReadOnly {
    fn bytes(&self) -> &[u8] {
        &self.in_place
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> std::io::Result<()> {
        self.read.read_at(offset, out)
    }
}

#[test]
fn quantizing_gives_the_same_bytes_without_touching_the_mapping() {
    let file = fixture("quantize");
    let (values, quantized) = file.split_at(DType::F32.bytes(QUANTIZED_LEN));
    let (q8_0, q4_0) = quantized.split_at(DType::Q8_0.bytes(QUANTIZED_LEN));
    // Enough copies for several pieces and a part of one, in rows that do not line up with them.
    let (copies, columns) = (201, 96);
    let read = values.repeat(copies);
    let storage = Arc::new(ReadOnly { in_place: vec![0; read.len()], read });
    let weight =
        Weight::new("w", DType::F32, &[copies * QUANTIZED_LEN / columns, columns], storage, 0).unwrap();
    for (dtype, expected) in [(DType::Q8_0, q8_0), (DType::Q4_0, q4_0)] {
        let result = quantize(&weight, dtype).unwrap();
        assert_eq!((result.name(), result.dtype(), result.dims()), ("w", dtype, weight.dims()));
        result.bytes().chunks(expected.len()).for_each(|copy| assert_eq!(copy, expected, "{dtype}"));
    }
}

#[test]
fn quantizing_refuses_what_it_cannot_represent() {
    let filled = |len: usize, value: f32| Weight::from_f32("w", &[1, len], &vec![value; len]).unwrap();
    assert_fails(quantize(&filled(256, 1.0), DType::Q4_K), "choose Q8_0 or Q4_0");
    assert_fails(quantize(&filled(48, 1.0), DType::Q8_0), "needs a multiple of 32");
    for value in [f32::NAN, f32::INFINITY, 1e9] {
        assert_fails(quantize(&filled(32, value), DType::Q4_0), "a NaN or a value too large");
    }
}
