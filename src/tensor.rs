//! Tensors on a GPU or the CPU, for programs that bring their own network.
//!
//! ```
//! use pewter::tensor::{Activation, DType, Device};
//!
//! let gpu = Device::open()?;
//! let x = gpu.tensor(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
//! let weight = gpu.weight(&[1.0f32, 0.0, 1.0, -1.0], &[2, 2])?;
//!
//! let batch = gpu.batch();
//! let y = gpu.output_type(DType::BF16).linear(&x, &weight, None)?;
//! gpu.output(&y).activate(&y, Activation::LeakyRelu(0.5))?;
//! batch.end()?;
//!
//! assert_eq!(y.to_vec::<f32>()?, [1.0, -0.5, 3.0, -0.5]);
//! # Ok::<(), pewter::Error>(())
//! ```
//!
//! - A [`Device`] makes tensors, and has every op of [`Ops`].
//! - A [`Tensor`] is a handle to elements on one device. Slices, transposes and reshapes are views of
//!   the same elements, and every op takes any view, as an operand or as its output.
//! - A [`Weight`] is a constant tensor that is uploaded once, and may have a block type.
//! - Ops run in the order of their calls and do not wait. Reading a tensor does.
//!
//! A kernel is checked against the CPU before its first use. One that fails steps down to a simpler
//! form, and at last to the CPU, with a warning through the `tracing` crate.
//!
//! Everything here is `Send` and `Sync`. Calls on one device take turns.

pub use pewter_runtime::tensor::{
    Activation, AttentionOptions, Batch, Conv2dOptions, DType, Device, DeviceInfo, DeviceOptions, Element,
    HeadLayout, Kernel, Mapped, Ops, RopePairs, RopeTable, Stats, Tensor, Weight, bf16, f16, native, wgpu_31,
};
