//! Devices: finding and opening them, their batches and their memory.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::Mutex;

use pewter::tensor::{Batch, Device, DeviceInfo, DeviceOptions};

use crate::arguments::{Builder, create, give, given, optional_text, unless_zero};
use crate::sized::{self, Blank, Extensible};
use crate::status::{Result, call, free, invalid, lock, pewter_status};

/// A GPU or the CPU, on which tensors live.
pub struct pewter_device {
    device: Device,
    /// Those begun through this handle.
    batches: Mutex<Vec<Batch>>,
}

pub(crate) fn opened(handle: Option<&pewter_device>) -> Result<&Device> {
    Ok(&given("device", handle)?.device)
}

/// How to open a device.
#[repr(C)]
pub struct pewter_device_options {
    pub size: usize,
    /// "auto" (the default: the best GPU, or else the CPU), "cpu", "gpu", "gpu:N" or part of a GPU's name.
    pub device: *const c_char,
    /// The threads that the CPU uses. The default is one for each performance core.
    pub threads: usize,
    /// The most bytes to take on a GPU. The default leaves room for the display.
    pub gpu_memory: u64,
}

/// What a device is. Each text ends with a NUL.
#[repr(C)]
pub struct pewter_device_info {
    pub size: usize,
    /// What chooses it in pewter_device_options: "gpu:N" or "cpu".
    pub id: [c_char; 32],
    /// Its name, for people.
    pub name: [c_char; 256],
    /// "metal", "vulkan" or "cpu".
    pub backend: [c_char; 32],
    /// "discrete", "integrated", "virtual", "software" or "cpu".
    pub kind: [c_char; 32],
    /// The best kernels that a GPU gets: "portable", "subgroup" or "matrix". Empty for the CPU.
    pub tier: [c_char; 32],
    /// The most bytes that Pewter takes on a GPU; 0 for the CPU.
    pub memory_limit: u64,
    /// The most bytes in one tensor on a GPU; 0 for the CPU. The weight of a linear layer or an embedding
    /// may be larger.
    pub largest_tensor: u64,
    /// Whether it is a GPU.
    pub is_gpu: c_int,
    /// Whether pewter_tensor_map() works on it.
    pub unified_memory: c_int,
}

/// The memory that a device holds now, and what it has done since it was opened.
#[repr(C)]
pub struct pewter_device_stats {
    pub size: usize,
    /// All the memory in use: the sum of the next five.
    pub total_bytes: u64,
    /// Held by tensors. Each is rounded up by at most an eighth. Your own buffers do not count.
    pub tensor_bytes: u64,
    /// Left by freed tensors, for new ones to reuse.
    pub pool_bytes: u64,
    /// Of the weights that are on the device.
    pub weight_bytes: u64,
    /// Of the RoPE tables that are on the device.
    pub table_bytes: u64,
    /// A GPU's buffers for transfers and for work within an op.
    pub scratch_bytes: u64,
    /// Buffers that the driver or the system was asked for.
    pub allocations: u64,
    /// Kernels compiled.
    pub compilations: u64,
    /// Kernels started for your ops. On the CPU, each op is one.
    pub dispatches: u64,
    /// Times that a GPU was handed your work.
    pub submissions: u64,
}

// SAFETY: numbers and pointers after a size, with no padding.
unsafe impl Extensible for pewter_device_options {}
// SAFETY: as above.
unsafe impl Extensible for pewter_device_info {}
// SAFETY: as above.
unsafe impl Extensible for pewter_device_stats {}

/// As many whole characters as fit before a NUL.
fn fixed<const N: usize>(text: &str) -> [c_char; N] {
    let kept = &text.as_bytes()[..text.floor_char_boundary(N - 1)];
    std::array::from_fn(|index| kept.get(index).map_or(0, |&byte| byte as c_char))
}

impl From<&DeviceInfo> for pewter_device_info {
    fn from(info: &DeviceInfo) -> Self {
        Self {
            size: size_of::<Self>(),
            id: fixed(&info.id),
            name: fixed(&info.name),
            backend: fixed(&info.backend),
            kind: fixed(&info.kind),
            tier: fixed(info.tier.as_deref().unwrap_or_default()),
            memory_limit: info.memory_limit.unwrap_or(0),
            largest_tensor: info.largest_tensor.unwrap_or(0),
            is_gpu: (info.backend != "cpu").into(),
            unified_memory: info.unified_memory.into(),
        }
    }
}

/// The number of devices: every GPU, and the CPU.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_count(out: Option<&mut MaybeUninit<usize>>) -> pewter_status {
    give(out, || Ok(Device::available()?.len()))
}

/// Describes a device without opening it. The best GPU has index 0, and the CPU is last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_device_describe(index: usize, out: *mut pewter_device_info) -> pewter_status {
    call(|| {
        // SAFETY: the header's rules.
        let (out, all) = (unsafe { Blank::new("out", out) }?, Device::available()?);
        let absent = || invalid(format_args!("`index` is {index}; the last device is {}", all.len() - 1));
        out.fill(all.get(index).ok_or_else(absent)?.into())
    })
}

/// Opens a device. `options` may be NULL. If it is open already with the same limits, and has not been
/// lost, this is another handle to it, and the two share tensors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_device_open(
    options: *const pewter_device_options,
    out: Option<&mut MaybeUninit<Box<pewter_device>>>,
) -> pewter_status {
    // SAFETY: the header's rules.
    create(out, || unsafe {
        let options = sized::read("options", options)?;
        let options = DeviceOptions::new()
            .with(optional_text("device", options.device)?, DeviceOptions::device)
            .with(unless_zero(options.threads), DeviceOptions::threads)
            .with(unless_zero(options.gpu_memory), DeviceOptions::gpu_memory);
        Ok(pewter_device { device: options.open()?, batches: Mutex::default() })
    })
}

/// Frees the handle and ends the batches begun through it. The device closes when all its handles,
/// tensors, tables and kernels are freed.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_free(device: Option<Box<pewter_device>>) {
    free(device);
}

/// Describes an open device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_device_get_info(
    device: Option<&pewter_device>,
    out: *mut pewter_device_info,
) -> pewter_status {
    // SAFETY: the header's rules.
    call(|| unsafe { Blank::new("out", out) }?.fill(opened(device)?.info().into()))
}

/// Its memory and its counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_device_get_stats(
    device: Option<&pewter_device>,
    out: *mut pewter_device_stats,
) -> pewter_status {
    call(|| {
        let stats = opened(device)?.stats();
        // SAFETY: the header's rules.
        unsafe { Blank::new("out", out) }?.fill(pewter_device_stats {
            size: size_of::<pewter_device_stats>(),
            total_bytes: stats.total_bytes(),
            tensor_bytes: stats.tensor_bytes,
            pool_bytes: stats.pool_bytes,
            weight_bytes: stats.weight_bytes,
            table_bytes: stats.table_bytes,
            scratch_bytes: stats.scratch_bytes,
            allocations: stats.allocations,
            compilations: stats.compilations,
            dispatches: stats.dispatches,
            submissions: stats.submissions,
        })
    })
}

/// Submits all work, even in a batch, and returns when it is done. Work that the GPU dropped is an error
/// here and in every read.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_wait(device: Option<&pewter_device>) -> pewter_status {
    call(|| Ok(opened(device)?.wait()?))
}

/// Waits, and frees the memory that freed tensors left.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_clear_pool(device: Option<&pewter_device>) -> pewter_status {
    call(|| Ok(opened(device)?.clear_pool()?))
}

/// Waits, and frees the device's copy of every weight. The handles stay good, and each is uploaded again
/// when it is next used.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_clear_weights(device: Option<&pewter_device>) -> pewter_status {
    call(|| Ok(opened(device)?.clear_weights()?))
}

/// The same for every RoPE table.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_clear_tables(device: Option<&pewter_device>) -> pewter_status {
    call(|| Ok(opened(device)?.clear_tables()?))
}

/// Clears the pool, the weights, the tables and the scratch memory. Tensors and compiled kernels stay.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_device_reset(device: Option<&pewter_device>) -> pewter_status {
    call(|| Ok(opened(device)?.reset()?))
}

/// Holds ops back until pewter_batch_end(), and then submits them together, which costs far less than one
/// by one. Batches nest, and hold back the ops of every thread and handle on the device.
///
/// A read submits what has gathered, and the batch stays open. A batch is also cut where one submission
/// would be too long for the system or would upload too much.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_batch_begin(device: Option<&pewter_device>) -> pewter_status {
    call(|| {
        let handle = given("device", device)?;
        lock(&handle.batches).push(handle.device.batch());
        Ok(())
    })
}

/// Ends a batch begun through this handle, even if it fails. The outermost submits, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_batch_end(device: Option<&pewter_device>) -> pewter_status {
    call(|| {
        let batch = lock(&given("device", device)?.batches).pop();
        let unmatched = || invalid("no batch is open on this handle; call pewter_batch_begin first");
        Ok(batch.ok_or_else(unmatched)?.end()?)
    })
}

/// Whether any batch is open on the device.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_batch_is_open(
    device: Option<&pewter_device>,
    out: Option<&mut MaybeUninit<c_int>>,
) -> pewter_status {
    give(out, || Ok(opened(device)?.in_batch().into()))
}
