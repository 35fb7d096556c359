//! The tensor library. `pewter::tensor` exports its stable part, and introduces it.
//!
//! Each op records a graph of one node over external tensors (`call`), which the device's `engine` runs.

#![warn(missing_docs)]

mod call;
mod device;
mod element;
mod engine;
mod failure;
mod handle;
mod interop;
mod kernel;
pub mod native;
mod open;
mod ops;
mod rope_table;
mod storage;
mod transfer;
mod weight;
pub mod wgpu_31;

pub use device::{Batch, Device, Stats};
pub use element::{DType, Element};
pub use half::{bf16, f16};
pub use handle::Tensor;
pub use kernel::Kernel;
pub use open::{DeviceInfo, DeviceOptions, open_with};
pub use ops::{Activation, AttentionOptions, Conv2dOptions, HeadLayout, Ops, RopePairs};
pub use rope_table::RopeTable;
pub use transfer::Mapped;
pub use weight::Weight;
