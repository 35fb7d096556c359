//! A program's own WGSL.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use pewter::tensor::Kernel;

use crate::arguments::{array, create, given, text};
use crate::device::{opened, pewter_device};
use crate::status::{call, free, pewter_status, require};
use crate::tensor::{operands, pewter_tensor};

const MAX_PARAMETER_BYTES: usize = 128;

/// A compiled compute shader of your own.
pub struct pewter_kernel(Kernel);

/// Compiles the function `entry_point` of a WGSL module, for a GPU. If it does not compile, the status is
/// PEWTER_ERROR_COMPILE and pewter_last_error() has the compiler's text.
///
/// Tensors are `var<storage>` in `@group(0)`, at bindings 0, 1, 2 and so on. F16 and BF16 elements lie two
/// to a u32. Up to 128 bytes of parameters may be one `var<immediate>`. Its accesses are bounds-checked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_kernel_compile(
    device: Option<&pewter_device>,
    wgsl: *const c_char,
    entry_point: *const c_char,
    out: Option<&mut MaybeUninit<Box<pewter_kernel>>>,
) -> pewter_status {
    create(out, || {
        // SAFETY: the header's rules.
        let (wgsl, entry_point) = unsafe { (text("wgsl", wgsl)?, text("entry_point", entry_point)?) };
        Ok(pewter_kernel(opened(device)?.kernel(wgsl, entry_point)?))
    })
}

/// Queues a grid of x by y by z workgroups, each from 1 to 65535, like any op.
///
/// `tensors` go to the bindings in order. Each is contiguous and starts where its memory does, which a
/// weight or a later slice need not: copy those. One that is written cannot also be bound read-only.
/// `parameters` is the immediate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pewter_kernel_dispatch(
    kernel: Option<&pewter_kernel>,
    tensors: *const *mut pewter_tensor,
    count: usize,
    parameters: *const c_void,
    parameter_bytes: usize,
    x: u32,
    y: u32,
    z: u32,
) -> pewter_status {
    call(|| {
        require!(
            parameter_bytes.is_multiple_of(4) && parameter_bytes <= MAX_PARAMETER_BYTES,
            "`parameter_bytes` is {parameter_bytes}; make it a multiple of 4 up to {MAX_PARAMETER_BYTES}"
        );
        // SAFETY: the header's rules.
        let tensors = unsafe { operands("tensors", tensors, count) }?;
        // SAFETY: as above.
        let words = unsafe { array("parameters", parameters.cast(), parameter_bytes / 4) }?;
        let words: Vec<u32> = words.iter().copied().map(u32::from_ne_bytes).collect();
        Ok(given("kernel", kernel)?.0.dispatch(&tensors, &words, [x, y, z])?)
    })
}

/// Frees a kernel.
#[unsafe(no_mangle)]
pub extern "C" fn pewter_kernel_free(kernel: Option<Box<pewter_kernel>>) {
    free(kernel);
}
