//! Expected values are the `gguf` package's, written by `tools/reference/block_fixtures.py`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pewter_graph::blocks::{Scale, decode, quantize};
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
    for dtype in DType::in_gguf() {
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
    let has_halves = |dtype: &DType| dtype.is_quantized() && dtype.format().scale == Scale::F16;
    for dtype in DType::WEIGHTS.into_iter().filter(has_halves) {
        let makes_nan = |&offset: &usize| {
            let mut blocks = vec![0; dtype.bytes(DECODED_LEN)];
            blocks[offset..offset + 2].fill(0xff);
            decoded(dtype, &blocks)[..dtype.block_len()].iter().any(|value| value.is_nan())
        };
        let found: Vec<usize> = (0..dtype.block_bytes()).step_by(2).filter(makes_nan).collect();
        assert_eq!(found, dtype.format().scale_offsets, "{dtype}");
    }
}

/// Stands in for a mapped file: its bytes in place are not the ones that it reads out.
struct ReadOnly {
    in_place: Vec<u8>,
    read: Vec<u8>,
    bytes_read: AtomicUsize,
}

impl Storage for ReadOnly {
    fn bytes(&self) -> &[u8] {
        &self.in_place
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> std::io::Result<()> {
        self.bytes_read.fetch_add(out.len(), Relaxed);
        self.read.read_at(offset, out)
    }
}

#[test]
fn quantizing_gives_the_same_bytes_for_any_range_and_keeps_none() {
    let file = fixture("quantize");
    let (values, quantized) = file.split_at(DType::F32.bytes(QUANTIZED_LEN));
    let (q8_0, q4_0) = quantized.split_at(DType::Q8_0.bytes(QUANTIZED_LEN));
    // Enough copies for several pieces and a part of one, in rows that do not line up with them.
    let (copies, columns) = (201, 96);
    let read = values.repeat(copies);
    let storage = Arc::new(ReadOnly { in_place: vec![0; read.len()], read, bytes_read: AtomicUsize::new(0) });
    let weight =
        Weight::new("w", DType::F32, &[copies * QUANTIZED_LEN / columns, columns], storage.clone(), 0)
            .unwrap();
    for (dtype, expected) in [(DType::Q8_0, q8_0), (DType::Q4_0, q4_0)] {
        let result = quantize(&weight, dtype).unwrap();
        assert_eq!((result.name(), result.dtype(), result.dims()), ("w", dtype, weight.dims()));
        assert_eq!(storage.bytes_read.swap(0, Relaxed), 0);
        let (expected, row) = (expected.repeat(copies), result.row_bytes());
        let len = expected.len();
        for range in [0..len, row..3 * row, 5..9, row - 1..row + 1, 7..len - 3, len - 1..len, len..len] {
            let mut out = vec![0xaa; range.len()];
            result.location().0.read_at(range.start, &mut out).unwrap();
            assert!(out == expected[range.clone()], "{dtype} {range:?}");
            let rows = range.end.div_ceil(row) - range.start / row;
            assert_eq!(storage.bytes_read.swap(0, Relaxed), rows * weight.row_bytes(), "{dtype} {range:?}");
        }
        assert!(result.bytes() == expected, "{dtype}");
        assert!(result.slice_rows(2..5).unwrap().bytes() == &expected[2 * row..5 * row], "{dtype}");
        assert_eq!(storage.bytes_read.swap(0, Relaxed), weight.byte_len());
    }
}

#[test]
fn quantizing_refuses_what_it_cannot_represent() {
    let filled = |len: usize, value: f32| Weight::from_f32("w", &[1, len], &vec![value; len]).unwrap();
    assert_fails(quantize(&filled(256, 1.0), DType::Q4_K), "choose Q8_0 or Q4_0");
    assert_fails(quantize(&filled(48, 1.0), DType::Q8_0), "needs a multiple of 32");
    for value in [f32::NAN, f32::INFINITY, 1e9] {
        let result = quantize(&filled(32, value), DType::Q4_0).unwrap();
        assert_eq!(
            result.to_f32().unwrap_err().to_string(),
            "cannot quantize tensor w: it holds a NaN or a value too large for Q4_0; load the model unquantized"
        );
        let mut values = [0.0; 32];
        decode(DType::Q4_0, result.bytes(), &mut values);
        assert!(values.iter().all(|value| value.is_nan()));
    }
}

#[test]
fn a_scale_is_written_in_its_own_width() {
    use pewter_quant::Scale::{E8M0, F16};
    for (kind, expected) in [(F16, [0x00, 0x34, 7]), (E8M0, [125, 7, 7])] {
        let mut bytes = [7; 3];
        kind.write(0.25, &mut bytes);
        assert_eq!(bytes, expected);
    }
}
