//! Copies keep every bit, and conversions round to the nearest, and to even in a tie.

use pewter_runtime::tensor::{DType, Device, Element, Tensor, bf16, f16};

use super::devices::{devices, gpu};
use crate::library::graph_type;

fn every_pattern<T: Element + bytemuck::Pod>() -> Vec<T> {
    bytemuck::pod_collect_to_vec(&Vec::from_iter(0..=u16::MAX))
}

/// The values as a whole tensor, for the vector path, and as a view at an odd offset, for the scalar one.
fn on_both_paths<T: Element>(device: &Device, values: &[T]) -> [Tensor; 2] {
    let shifted = device.tensor(&[&values[..1], values].concat(), &[values.len() + 1]).unwrap();
    [device.tensor(values, &[values.len()]).unwrap(), shifted.slice(0, 1..).unwrap()]
}

fn check_copy<T: Element + bytemuck::Pod>(device: &Device, values: &[T]) {
    for x in on_both_paths(device, values) {
        let copy = device.copy(&x).unwrap().to_vec::<T>().unwrap();
        let differs = |&at: &usize| bytemuck::bytes_of(&copy[at]) != bytemuck::bytes_of(&values[at]);
        assert_eq!((0..values.len()).find(differs), None, "{x:?}");
    }
}

#[test]
fn a_copy_keeps_every_bit() {
    // Every exponent, with subnormal numbers and signalling NaNs among them.
    let singles =
        Vec::from_iter((0..1 << 16).map(|high: u32| f32::from_bits(high << 16 | (high * 77) & 0xffff)));
    for device in devices() {
        check_copy(&device, &every_pattern::<f16>());
        check_copy(&device, &every_pattern::<bf16>());
        check_copy(&device, &singles);
    }
}

fn check_conversion<From: Element + Into<f32>>(device: &Device, values: &[From], to: DType) {
    for x in on_both_paths(device, values) {
        let converted = x.convert(to).unwrap();
        assert_eq!(converted.dtype(), to);
        for (&value, found) in values.iter().zip(converted.to_vec::<f32>().unwrap()) {
            let value: f32 = value.into();
            let expected = crate::harness::call::round(value, graph_type(to));
            let is_right = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
            assert!(is_right, "{value:e} in {x:?} became {found:e} in {to}, not {expected:e}");
        }
    }
}

/// Each of `values`, the tie between it and the next, and the F32 on either side of those.
fn around(values: impl Iterator<Item = f32> + Clone) -> Vec<f32> {
    let with_tie = values.clone().zip(values.cycle().skip(1)).flat_map(|(a, b)| [a, a + (b - a) / 2.0]);
    let all = with_tie.chain([65520.0, -65520.0, f32::MAX, f32::MIN, 1e-30, 1e6, 3.396e38, 1e-40]);
    all.flat_map(|value| [value.next_down(), value, value.next_up()]).collect()
}

#[test]
fn a_conversion_rounds_to_the_nearest() {
    let (halves, brains) = (every_pattern::<f16>(), every_pattern::<bf16>());
    for device in devices() {
        for to in [DType::F32, DType::BF16] {
            check_conversion(&device, &halves, to);
        }
        for to in [DType::F32, DType::F16] {
            check_conversion(&device, &brains, to);
        }
        check_conversion(&device, &around(halves.iter().map(|half| half.to_f32())), DType::F16);
        check_conversion(&device, &around(brains.iter().map(|brain| brain.to_f32())), DType::BF16);
    }
}

#[test]
fn writing_and_reading_convert() {
    for device in devices() {
        let x = device.zeros(DType::BF16, &[3]).unwrap();
        assert_eq!(x.to_vec::<f16>().unwrap(), [f16::ZERO; 3]);
        // BF16 has steps of 2 here, and both ties go to the even neighbour.
        x.write(&[257f32, 259.0, 1e6]).unwrap();
        assert_eq!(x.to_vec::<f32>().unwrap(), [256.0, 260.0, 999_424.0]);
        assert_eq!(x.to_vec::<f16>().unwrap()[1..], [f16::from_f32(260.0), f16::INFINITY]);
        assert_eq!((x.len(), x.bytes(), x.to_string()), (3, 6, "BF16 [3]".into()));
    }
}

#[test]
#[ignore = "needs a real GPU"]
fn over_70_million_elements() {
    let Some(gpu) = gpu() else { return };
    // Small whole numbers are exact in BF16, and a period of 251 divides no grid's width.
    let x = Vec::from_iter((0..72_000_000).map(|index| bf16::from_f32((index % 251) as f32)));
    let (x, one) = (gpu.tensor(&x, &[x.len()]).unwrap(), gpu.tensor(&[1f32], &[1]).unwrap());
    for start in [0, 3] {
        let x = x.slice(0, start..).unwrap();
        for (result, factor, addend) in
            [(gpu.add(&x, &x), 2, 0), (gpu.output_type(DType::F16).add(&x, &one), 1, 1)]
        {
            let found = result.unwrap().to_vec::<f32>().unwrap();
            let is_wrong = |&index: &usize| found[index] != ((start + index) % 251 * factor + addend) as f32;
            assert_eq!((0..found.len()).find(is_wrong), None, "{factor} x + {addend}, from element {start}");
        }
    }
}
