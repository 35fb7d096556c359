//! Opening devices, and the memory that they hold.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pewter_graph::Bytes;
use pewter_runtime::tensor::{DType, Device, DeviceOptions, HeadLayout, RopePairs, Stats};
use pewter_runtime::{ErrorKind, Event, Faults, Options, Tier};

use super::devices::{adapter_with, counter, counting, devices, fails, gpu_with, refused, unchecked, values};

const MIB: usize = 1 << 20;

#[test]
fn opening_again_gives_the_same_device() {
    let available = Device::available().unwrap();
    assert_eq!(available[available.len() - 1].id, "cpu");
    assert_eq!(available[0].id, if adapter_with(Tier::Portable).is_some() { "gpu:0" } else { "cpu" });
    for info in available {
        let open = || DeviceOptions::new().device(&info.id).open().unwrap();
        let x = counter(&open(), &[4]);
        let again = open();
        assert_eq!((&again, &again.info().name, again.stats().tensor_bytes), (&x.device(), &info.name, 16));
        assert_ne!(again, DeviceOptions::new().device(&info.id).threads(1).open().unwrap());
        drop((x, again));
        assert_eq!(open().stats().pool_bytes, 0, "it was closed");
    }
    assert_eq!(Device::open().unwrap(), Device::open().unwrap());
    fails(DeviceOptions::new().device("gpu:99").open(), ErrorKind::Device, &["gpu:99"]);
    refused(DeviceOptions::new().device("gpu:0,cpu").open(), &["one device"]);
    refused(DeviceOptions::new().threads(0).open(), &["threads"]);
}

fn held(device: &Device) -> [u64; 4] {
    let Stats { tensor_bytes, pool_bytes, weight_bytes, table_bytes, .. } = device.stats();
    [tensor_bytes, pool_bytes, weight_bytes, table_bytes]
}

#[test]
fn dropped_tensors_are_reused_unless_they_persist() {
    for device in devices() {
        let x = counter(&device, &[1024]);
        let view = x.slice(0, 1..3).unwrap();
        drop(x);
        assert_eq!((held(&device), values(&view)), ([4096, 0, 0, 0], vec![1.0, 2.0]));
        drop(view);
        assert_eq!(held(&device), [0, 4096, 0, 0]);

        let before = device.stats().allocations;
        let other = device.zeros(DType::F16, &[2, 1001]).unwrap();
        assert_eq!((held(&device), device.stats().allocations), ([4096, 0, 0, 0], before));
        assert_eq!(values(&other), [0.0; 2002]);

        // It is freed while the op that reads it still waits.
        let batch = device.batch();
        other.persist();
        other.write(&[3f32; 2002]).unwrap();
        let copy = other.slice(1, ..2).unwrap().convert(DType::F32).unwrap();
        drop(other);
        assert_eq!(held(&device), [16, 0, 0, 0]);
        batch.end().unwrap();
        assert_eq!(values(&copy), [3.0; 4]);
    }
}

#[test]
fn each_clear_frees_its_own_and_reset_keeps_only_tensors_and_kernels() {
    for device in devices() {
        let (x, weight) = (counter(&device, &[2, 1, 4]), device.weight(&counting(4), &[4]).unwrap());
        // A quarter turn of each pair.
        let table = device.rope_table_from(&[0.0; 4], &[1.0; 4], 2).unwrap();
        let queue = || {
            let sum = device.add(&x, &weight).unwrap();
            device.output(&sum).rope(&sum, &table, RopePairs::Adjacent, HeadLayout::TokensFirst).unwrap()
        };
        let expected = [-2.0, 0.0, -6.0, 4.0, -6.0, 4.0, -10.0, 8.0];
        assert_eq!((held(&device), values(&queue())), ([32, 0, 0, 0], expected.into()));
        let compilations = device.stats().compilations;

        type Clear = fn(&Device) -> pewter_runtime::Result<()>;
        let clears: [(Clear, _); 4] = [
            (Device::clear_pool, [32, 0, 16, 32]),
            (Device::clear_weights, [32, 32, 0, 32]),
            (Device::clear_tables, [32, 32, 16, 0]),
            (Device::reset, [32, 0, 0, 0]),
        ];
        for (clear, left) in clears {
            assert_eq!(held(&device), [32, 32, 16, 32]);
            clear(&device).unwrap();
            assert_eq!((held(&device), weight.is_uploaded()), (left, left[2] > 0));
            // Work that is queued loses nothing that it needs.
            let (_batch, result) = (device.batch(), queue());
            clear(&device).unwrap();
            assert_eq!(values(&result), expected);
            drop(result);
            assert_eq!(values(&queue()), expected);
        }
        device.reset().unwrap();
        assert_eq!(
            (device.stats().total_bytes(), device.stats().compilations),
            (32, compilations),
            "{device:?}"
        );
    }
}

#[test]
fn the_memory_limit_holds_and_the_pool_gives_way() {
    let limit = 8 * MIB as u64;
    let Some(gpu) = gpu_with(&Options { gpu_memory: Some(Bytes(limit)), ..unchecked() }) else { return };
    assert_eq!(gpu.info().memory_limit, Some(limit));
    let mebibytes = |count: usize| gpu.zeros(DType::F32, &[count * MIB / 4]);
    let first = mebibytes(5).unwrap();
    fails(mebibytes(4), ErrorKind::OutOfMemory, &["MiB", "drop tensors"]);
    fails(gpu.copy(&first), ErrorKind::OutOfMemory, &["MiB", "drop tensors"]);
    drop(first);
    let second = mebibytes(6).unwrap();
    assert_eq!(held(&gpu), [6 * MIB as u64, 0, 0, 0]);
    assert_eq!(values(&second.slice(0, 9..11).unwrap()), [0.0; 2]);

    second.persist();
    drop(second);
    mebibytes(7).unwrap();
}

#[test]
fn a_tensor_larger_than_any_buffer_is_refused() {
    let profile = "firepro-d500".parse().ok();
    let Some(gpu) = gpu_with(&Options { profile, ..unchecked() }) else { return };
    let largest = gpu.info().largest_tensor.unwrap() as usize;
    assert!(largest <= 256 * MIB);
    fails(gpu.empty(DType::F32, &[largest / 4 + 1]), ErrorKind::OutOfMemory, &["MiB"]);
    // Rounding up to the pool's sizes must not take it over.
    gpu.empty(DType::F32, &[largest / 4 - 1]).unwrap();
}

#[test]
fn a_device_works_again_after_the_driver_had_no_memory() {
    let is_full = Arc::new(AtomicBool::new(false));
    let full = is_full.clone();
    let strikes = move |event| event == Event::Allocation && full.load(SeqCst);
    let faults = Faults { strikes: Some(Arc::new(strikes)), ..Faults::default() };
    let Some(gpu) = gpu_with(&Options { faults, ..unchecked() }) else { return };
    let x = counter(&gpu, &[4]);
    is_full.store(true, SeqCst);
    fails(gpu.add(&x, &x), ErrorKind::OutOfMemory, &["drop tensors"]);
    is_full.store(false, SeqCst);
    assert_eq!(values(&gpu.add(&x, &x).unwrap()), [0.0, 2.0, 4.0, 6.0]);
}
