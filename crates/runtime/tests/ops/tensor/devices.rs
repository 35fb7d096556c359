//! Opens devices, and makes and reads small tensors.

use std::io::{Read, Seek};
use std::num::NonZeroUsize;
use std::sync::Arc;

use pewter_gpu::{Adapter, Kind};
use pewter_runtime::tensor::{Device, Tensor, open_with};
use pewter_runtime::{DeviceChoice, ErrorKind, Options, Result, Tier};
use tempfile::TempDir;

pub fn adapter_with(tier: Tier) -> Option<Adapter> {
    let best = pewter_gpu::adapters().into_iter().next().filter(|adapter| adapter.caps().tier() >= tier);
    if best.is_none() {
        pewter_testing::skip(&format!("a GPU or a software Vulkan driver with the {tier} tier"));
    }
    best
}

pub fn unchecked() -> Options {
    let cache_dir = Some(std::env::temp_dir().join("pewter-tensor-tests"));
    Options { device: DeviceChoice::Gpu, skip_self_check: true, cache_dir, ..Options::default() }
}

/// Options with the self-check on, and the empty cache that they name.
pub fn checked() -> (Options, TempDir) {
    let cache = TempDir::new().unwrap();
    (Options { skip_self_check: false, cache_dir: Some(cache.path().into()), ..unchecked() }, cache)
}

pub fn cpu() -> Device {
    let options = Options { device: DeviceChoice::Cpu, threads: NonZeroUsize::new(3), ..Options::default() };
    open_with(&options, None).unwrap()
}

pub fn gpu() -> Option<Device> {
    gpu_with(&unchecked())
}

pub fn gpu_with(options: &Options) -> Option<Device> {
    adapter_with(Tier::Portable).map(|_| open_with(options, None).unwrap())
}

/// The CPU and the GPU, each with counts of its own.
pub fn devices() -> impl Iterator<Item = Device> {
    [Some(cpu()), gpu()].into_iter().flatten()
}

pub fn has_real_gpu() -> bool {
    pewter_gpu::adapters().first().is_some_and(|adapter| adapter.caps().kind != Kind::Software)
}

/// The result of `work`, and the warnings that it gave on this thread.
pub fn with_warnings<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let mut log = tempfile::tempfile().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    let subscriber = subscriber.with_writer(Arc::new(log.try_clone().unwrap())).finish();
    let result = tracing::subscriber::with_default(subscriber, work);
    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    (result, text.lines().filter(|line| line.contains("pewter_")).map(String::from).collect())
}

/// 0, 1, 2 and so on.
pub fn counting(len: usize) -> Vec<f32> {
    (0..len).map(|index| index as f32).collect()
}

pub fn counter(device: &Device, dims: &[usize]) -> Tensor {
    device.tensor(&counting(dims.iter().product()), dims).unwrap()
}

#[track_caller]
pub fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// Expects an error of this kind whose message has all of `parts`.
#[track_caller]
pub fn fails<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let Err(error) = result else { panic!("there was no error about {parts:?}") };
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} lacks one of {parts:?}");
}

#[track_caller]
pub fn refused<T>(result: Result<T>, parts: &[&str]) {
    fails(result, ErrorKind::InvalidInput, parts);
}
