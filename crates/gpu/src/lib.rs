//! Pewter's Metal and Vulkan back end.
//!
//! A graph is fused (`fuse`), lowered to a list of dispatches (`lower`) whose WGSL is rendered from
//! the templates in `kernels/` (`shader`), and replayed for each step (`program`).

mod adapter;
mod caps;
mod device;
mod dispatch;
mod frame;
mod fuse;
mod layout;
mod lower;
mod memory;
mod native;
mod program;
mod shader;
mod step_data;
mod tuning;
mod upload;

pub use adapter::{Adapter, Options, adapters};
pub use caps::{Api, Caps, Kind, Matrices, Tier};
pub use device::Gpu;
pub use tuning::{MatvecShape, Tile, Tuning};
