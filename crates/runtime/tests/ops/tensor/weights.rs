//! Weights from slices and files, and RoPE tables.

use pewter_gpu::Tuning;
use pewter_graph::blocks::Random;
use pewter_runtime::tensor::{DType, HeadLayout, RopePairs, open_with};
use pewter_runtime::{DeviceChoice, ErrorKind, Options, Tier};
use tempfile::TempDir;

use super::devices::{adapter_with, counter, counting, cpu, devices, fails, refused, unchecked, values};
use crate::harness::call::{Call, Operand};
use crate::harness::draw::Form;
use crate::harness::op::Op;
use crate::harness::{check_in_order, decode};
use crate::library::{self, graph_type};

/// Random blocks and their values, from the decoder that is tested against the `gguf` package.
fn random_blocks(random: &mut Random, dtype: DType, [rows, columns]: [usize; 2]) -> (Vec<u8>, Vec<f32>) {
    let bytes = random.matrix_bytes(graph_type(dtype), rows, columns);
    let values = decode(graph_type(dtype), &bytes);
    (bytes, values)
}

#[test]
fn a_weight_is_uploaded_once_at_first_use_or_before() {
    for device in devices() {
        let mut source = counting(8);
        let [lazy, eager] = [(); 2].map(|()| device.weight(&source, &[8]).unwrap());
        source.fill(-1.0);
        assert_eq!((lazy.is_uploaded(), device.stats().weight_bytes), (false, 0));
        eager.upload().unwrap();
        assert_eq!((lazy.is_uploaded(), eager.is_uploaded(), device.stats().weight_bytes), (false, true, 32));

        let sum = || assert_eq!(values(&device.add(&lazy.clone(), &eager).unwrap())[5..], [10.0, 12.0, 14.0]);
        sum();
        let allocations = device.stats().allocations;
        eager.upload().unwrap();
        sum();
        assert_eq!((device.stats().allocations, device.stats().weight_bytes), (allocations, 64));
        refused(lazy.write(&source), &["constant"]);

        // Its handle may go while an op that reads it still waits.
        let (_batch, result) = (device.batch(), device.add(&lazy, &eager).unwrap());
        drop((lazy, eager));
        assert_eq!((values(&result)[7], device.stats().weight_bytes), (14.0, 0));
    }
}

#[test]
fn a_weight_may_lie_at_any_byte_of_a_file() {
    let folder = TempDir::new().unwrap();
    for device in devices() {
        let x = counter(&device, &[1, 32]);
        for dtype in [DType::F32, DType::BF16, DType::Q8_0] {
            let (bytes, expected) = random_blocks(&mut Random(3), dtype, [3, 32]);
            let from_memory = device.weight_from_bytes(&bytes, dtype, &[3, 32]).unwrap();
            let product = values(&device.linear(&x, &from_memory, None).unwrap());
            // The last two start just before a page, and just after the most that a mapping is rounded by.
            for offset in [0, 1, 2, 12, 4094, 65_540] {
                let path = folder.path().join(format!("{} {dtype} é {offset}", device.info().backend));
                std::fs::write(&path, [&vec![0xff; offset][..], &bytes].concat()).unwrap();
                let weight = device.weight_from_file(&path, offset as u64, dtype, &[3, 32]).unwrap();
                let about = format!("{weight:?} at byte {offset}");
                assert_eq!(values(&weight), expected, "{about}");
                assert_eq!(values(&device.embedding(&weight, &[0, 1, 2]).unwrap()), expected, "{about}");
                assert_eq!(values(&device.linear(&x, &weight, None).unwrap()), product, "{about}");
                if dtype != DType::Q8_0 {
                    assert_eq!(
                        values(&device.copy(&weight.slice(0, 1..).unwrap()).unwrap()),
                        expected[32..],
                        "{about}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_weight_that_is_not_all_there_is_refused() {
    let (device, folder) = (cpu(), TempDir::new().unwrap());
    let path = folder.path().join("short.bin");
    std::fs::write(&path, [0; 100]).unwrap();
    let load = |path: &std::path::Path, offset| device.weight_from_file(path, offset, DType::F32, &[4, 6]);
    load(&path, 4).unwrap();
    fails(load(&path, 5), ErrorKind::Model, &["short.bin", "96 bytes", "byte 5", "has 100"]);
    fails(load(&path, u64::MAX), ErrorKind::Model, &["short.bin", "has 100"]);
    fails(load(&folder.path().join("absent.bin"), 0), ErrorKind::Model, &["absent.bin"]);
    fails(load(folder.path(), 0), ErrorKind::Model, &["not a regular file"]);
    refused(device.weight_from_bytes(&[0; 33], DType::Q8_0, &[1, 32]), &["33 bytes", "takes 34"]);
    refused(device.weight_from_bytes(&[0; 34], DType::Q8_0, &[2, 16]), &["multiple of 32", "[2, 16]"]);
}

#[test]
fn quantising_moves_no_value_by_more_than_a_step() {
    let source = Random(4).numbers(3 * 64, 1.0);
    let weight = cpu().weight(&source, &[3, 64]).unwrap();
    // Q8_0 rounds to one of 127 steps. Q4_0 has 8 on one side and cuts the other off at 7. Their scales are F16.
    for (dtype, bytes, most) in [(DType::Q8_0, 6 * 34, 0.5 / 127.0), (DType::Q4_0, 6 * 18, 1.0 / 8.0)] {
        let quantized = weight.quantize(dtype).unwrap();
        assert_eq!((quantized.dtype(), quantized.dims(), quantized.bytes()), (dtype, &[3, 64][..], bytes));
        assert!(values(&quantized).iter().zip(&source).all(|(a, b)| (a - b).abs() <= most + 1.0 / 2048.0));
    }
    refused(weight.quantize(DType::Q4_K), &["Q4_K", "Q8_0 or Q4_0"]);
}

#[test]
fn a_matrix_may_be_split_over_buffers() {
    let Some(adapter) = adapter_with(Tier::Portable) else { return };
    let tuning = Tuning { largest_piece: 2600, ..Tuning::for_device(adapter.caps()) };
    let form = if adapter.caps().tier() == Tier::Matrix { Form::Matrix } else { Form::Portable };
    let (device, dense) = (open_with(&unchecked(), Some(tuning)).unwrap(), |dtype, dims: &[usize]| {
        Operand::dense(graph_type(dtype), dims)
    });
    for (dtype, rows) in [(DType::BF16, 7), (DType::Q8_0, 1)] {
        let (x, weight) = (dense(DType::BF16, &[rows, 64]), dense(dtype, &[39, 64]).weight());
        let product = Call::new(Op::Linear, [x, weight.clone(), dense(DType::F32, &[39])], &[rows, 39]);
        let lookup = Call::new(Op::Embedding { ids: vec![38, 0, 19, 20, 37] }, [weight], &[5, 64]);
        check_in_order(library::subject(device.clone(), form), &[product, lookup]);
    }
    let split = device.weight(&counting(1024), &[16, 64]).unwrap();
    fails(device.copy(&split), ErrorKind::OutOfMemory, &["F32 [16, 64]", "linear and embedding"]);
}

#[test]
fn rope_tables_are_sliced_and_joined_by_their_tokens() {
    for device in devices() {
        let table = |positions: &[f32]| device.rope_table(100.0, &[2, 4], positions).unwrap();
        let (text, image) = (table(&[0.0, 1.0, 0.0, 2.0]), table(&[7.0, 7.0, 3.0, 4.0, 5.0, 6.0]));
        let joined = text.join(&image.slice(1..).unwrap()).unwrap();
        assert_eq!((joined.tokens(), joined.pairs()), (4, 3));
        let turn =
            |x, table| values(&device.rope(x, table, RopePairs::Adjacent, HeadLayout::TokensFirst).unwrap());
        let (x, whole) = (counter(&device, &[4, 2, 6]), table(&[0.0, 1.0, 0.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
        let (last, newest) = (x.slice(0, 3..).unwrap(), whole.slice(3..).unwrap());
        assert_eq!(turn(&x, &joined), turn(&x, &whole));
        assert_eq!(turn(&last, &newest), turn(&x, &whole)[36..]);
        refused(text.join(&device.rope_table(100.0, &[2], &[0.0]).unwrap()), &["3 and 1 pairs"]);
    }
}

#[test]
fn float_activations_meet_a_quantised_weight_unrounded() {
    // The CPU decodes 1,024 rows at a time.
    let (n, k) = (1030, 256);
    let (bytes, weights) = random_blocks(&mut Random(5), DType::Q4_K, [n, k]);
    let biases = counting(n);
    for choice in [DeviceChoice::Cpu, DeviceChoice::Gpu] {
        if choice == DeviceChoice::Gpu && adapter_with(Tier::Portable).is_none() {
            continue;
        }
        let options = Options {
            device: choice,
            max_tier: Some(Tier::Subgroup),
            float_activations: true,
            ..unchecked()
        };
        let tuning = adapter_with(Tier::Portable)
            .map(|adapter| Tuning { int8_activations: true, ..Tuning::for_device(adapter.caps()) });
        let device = open_with(&options, tuning).unwrap();
        let weight = device.weight_from_bytes(&bytes, DType::Q4_K, &[n, k]).unwrap();
        let bias = device.tensor(&biases, &[n]).unwrap();
        for rows in [1, 19] {
            // Beside each 300, a step of 8 bits would leave nothing of the rest.
            let x =
                Vec::from_iter((0..rows * k).map(|at| if at % 32 == 0 { 300.0 } else { (at as f32).sin() }));
            let product = device.linear(&device.tensor(&x, &[rows, k]).unwrap(), &weight, Some(&bias));
            for (at, found) in values(&product.unwrap()).into_iter().enumerate() {
                let terms = x[at / n * k..][..k].iter().zip(&weights[at % n * k..]);
                let terms = terms.map(|(&x, &weight)| f64::from(x) * f64::from(weight));
                let terms = terms.chain([f64::from(biases[at % n])]);
                let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                assert!(
                    (f64::from(found) - sum).abs() < 1e-5 * size,
                    "{device:?} at {at}: {found}, not {sum}"
                );
            }
        }
    }
}
