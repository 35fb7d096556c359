//! The host's direct view of a tensor, and buffers that a program has a hand in.

use pewter_runtime::tensor::wgpu_31::wgpu::{self, BufferUsages};
use pewter_runtime::tensor::{DType, Device, f16, native, wgpu_31};
use pewter_runtime::{ErrorKind, Options};

use super::devices::{counter, counting, cpu, devices, fails, gpu, gpu_with, refused, unchecked, values};

#[test]
fn a_mapping_is_the_tensors_own_memory_and_locks_it() {
    for device in devices().filter(|device| device.info().unified_memory) {
        let x = counter(&device, &[2, 4]);
        let _batch = device.batch();
        device.output(&x).add(&x, &x).unwrap();
        let mut row = x.slice(0, 1..).unwrap().map::<f32>().unwrap();
        assert_eq!(*row, [8.0, 10.0, 12.0, 14.0]);
        row[1] = -1.0;
        let other = counter(&device, &[2, 4]);
        refused(device.copy(&x), &["mapped"]);
        refused(device.output(&x).copy(&other), &["mapped"]);
        refused(x.write(&[0f32; 8]), &["mapped"]);
        refused(x.to_vec::<f32>(), &["mapped"]);
        refused(x.map::<f32>(), &["mapped"]);
        let address = row.as_ptr();
        drop(row);

        device.output(&x).add(&x, &other).unwrap();
        let all = x.map::<f32>().unwrap();
        assert_eq!(all[4..].as_ptr(), address);
        drop(x);
        device.reset().unwrap();
        assert_eq!(*all, [0.0, 3.0, 6.0, 9.0, 12.0, 4.0, 18.0, 21.0]);

        refused(other.map::<f16>(), &["F32", "F16"]);
        refused(other.transpose(0, 1).unwrap().map::<f32>(), &["[4, 2]", "copy"]);
        refused(device.weight(&[0f32], &[1]).unwrap().map::<f32>(), &["constant"]);
    }
}

#[test]
fn a_discrete_gpu_has_no_mappings() {
    let Some(gpu) = gpu_with(&Options { profile: "radeon-5500m".parse().ok(), ..unchecked() }) else {
        return;
    };
    let x = counter(&gpu, &[4]);
    assert!(!gpu.info().unified_memory);
    fails(x.map::<f32>(), ErrorKind::Unsupported, &["read or write"]);
    assert_eq!(values(&x), counting(4));
}

const USAGES: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

fn new_buffer(gpu: &Device, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
    wgpu_31::device(gpu).unwrap().0.create_buffer(&descriptor)
}

fn filled_buffer(gpu: &Device, values: &[f32]) -> wgpu::Buffer {
    let buffer = new_buffer(gpu, size_of_val(values) as u64, USAGES);
    wgpu_31::device(gpu).unwrap().1.write_buffer(&buffer, 0, bytemuck::cast_slice(values));
    buffer
}

/// Reads it with wgpu alone.
fn contents(gpu: &Device, buffer: &wgpu::Buffer) -> Vec<f32> {
    let (device, queue) = wgpu_31::device(gpu).unwrap();
    let readable = new_buffer(gpu, buffer.size(), BufferUsages::MAP_READ | BufferUsages::COPY_DST);
    let mut encoder = device.create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(buffer, 0, &readable, 0, buffer.size());
    queue.submit([encoder.finish()]);
    readable.map_async(wgpu::MapMode::Read, .., Result::unwrap);
    device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
    bytemuck::pod_collect_to_vec(&readable.get_mapped_range(..).unwrap())
}

#[test]
fn a_wgpu_buffer_is_wrapped_without_a_copy() {
    let Some(gpu) = gpu() else { return };
    let buffer = filled_buffer(&gpu, &counting(6));
    let x = wgpu_31::wrap(&gpu, &buffer, DType::F32, &[2, 2]).unwrap();
    gpu.output(&x).add(&x, &x).unwrap();
    assert_eq!(contents(&gpu, &buffer), [0.0, 2.0, 4.0, 6.0, 4.0, 5.0]);
    x.slice(0, 1..).unwrap().write(&[7f32, 8.0]).unwrap();
    assert_eq!(contents(&gpu, &buffer), [0.0, 2.0, 7.0, 8.0, 4.0, 5.0]);
    assert_eq!((wgpu_31::buffer(&x).unwrap(), gpu.stats().tensor_bytes), ((buffer.clone(), 0), 0));
    drop(x);

    // The other half of this tensor's word is the program's.
    wgpu_31::wrap(&gpu, &buffer, DType::F16, &[3]).unwrap().write(&[0f32; 3]).unwrap();
    gpu.reset().unwrap();
    assert_eq!(contents(&gpu, &buffer), [0.0, 2.0, 7.0, 8.0, 4.0, 5.0]);
}

#[test]
fn tensors_over_one_buffer_overlap_like_views() {
    let Some(gpu) = gpu() else { return };
    let buffer = filled_buffer(&gpu, &counting(4));
    let [x, same] = [(); 2].map(|()| wgpu_31::wrap(&gpu, &buffer, DType::F32, &[2, 2]).unwrap());
    gpu.output(&same).add(&x, &x.transpose(0, 1).unwrap()).unwrap();
    assert_eq!(values(&x), [0.0, 3.0, 3.0, 6.0]);
}

#[test]
fn a_tensors_buffer_is_exposed_with_its_work_submitted() {
    let Some(gpu) = gpu() else { return };
    let (x, batch) = (counter(&gpu, &[2, 2]), gpu.batch());
    let sum = gpu.add(&x, &x).unwrap();
    let (buffer, offset) = wgpu_31::buffer(&sum.slice(0, 1..).unwrap()).unwrap();
    assert_eq!((contents(&gpu, &buffer), offset), (vec![0.0, 2.0, 4.0, 6.0], 8));
    batch.end().unwrap();
    wgpu_31::device(&gpu).unwrap().1.write_buffer(&buffer, offset, &9f32.to_le_bytes());
    assert_eq!(values(&gpu.add(&sum, &x).unwrap()), [0.0, 3.0, 11.0, 9.0]);
    fails(sum.map::<f32>(), ErrorKind::Unsupported, &["read or write"]);

    let pooled = gpu.stats().pool_bytes;
    drop(sum);
    assert_eq!(gpu.stats().pool_bytes, pooled);
}

#[test]
fn a_native_buffer_is_exposed_and_wrapped() {
    let Some(gpu) = gpu() else { return };
    let handles = native::handles(&gpu).unwrap();
    assert!(!handles.device.is_null() && !handles.queue.is_null());
    assert_eq!(handles.instance.is_null(), gpu.info().backend == "metal");

    // wgpu stands in for a program that made the buffer itself.
    let buffer = filled_buffer(&gpu, &counting(6));
    assert_eq!(contents(&gpu, &buffer), counting(6));
    let view = wgpu_31::wrap(&gpu, &buffer, DType::F32, &[6]).unwrap().slice(0, 2..).unwrap();
    let (handle, offset) = native::buffer(&view).unwrap();
    assert_eq!(offset, 8);
    drop(view);

    // SAFETY: the buffer is of this device, has these bytes and usages, is under no tensor and outlives `x`.
    let x = unsafe { native::wrap(&gpu, handle, 24, DType::F32, &[5]) }.unwrap();
    assert_eq!((values(&x), native::buffer(&x).unwrap()), (counting(5), (handle, 0)));
    let _batch = gpu.batch();
    gpu.output(&x).add(&x, &x).unwrap();
    drop(x);
    gpu.reset().unwrap();
    assert_eq!(contents(&gpu, &buffer), [0.0, 2.0, 4.0, 6.0, 8.0, 5.0]);
}

#[test]
fn a_buffer_that_does_not_suit_is_refused() {
    let Some(gpu) = gpu() else { return };
    let (buffer, cpu) = (new_buffer(&gpu, 16, USAGES), cpu());
    refused(wgpu_31::wrap(&gpu, &buffer, DType::F32, &[5]), &["16 bytes", "F32 [5]", "20"]);
    refused(wgpu_31::wrap(&gpu, &buffer, DType::Q4_0, &[1, 32]), &["Q4_0"]);
    refused(wgpu_31::wrap(&gpu, &new_buffer(&gpu, 8, USAGES), DType::F32, &[2]), &["8 bytes", "16"]);
    refused(
        wgpu_31::wrap(&gpu, &new_buffer(&gpu, 16, BufferUsages::STORAGE), DType::F32, &[4]),
        &["COPY_SRC"],
    );
    refused(wgpu_31::buffer(&gpu.weight(&[0f32], &[1]).unwrap()), &["constant"]);
    fails(wgpu_31::wrap(&cpu, &buffer, DType::F32, &[4]), ErrorKind::Unsupported, &["CPU"]);
    fails(wgpu_31::buffer(&counter(&cpu, &[4])), ErrorKind::Unsupported, &["CPU"]);
    fails(native::handles(&cpu), ErrorKind::Unsupported, &["CPU"]);
    assert_eq!(values(&counter(&gpu, &[4])), counting(4));
}
