//! Pewter's Metal and Vulkan back end.
//!
//! A graph is fused (`fuse`), lowered to a list of dispatches (`lower`) whose WGSL is rendered from
//! the templates in `kernels/` (`shader`), and replayed for each step (`program`) or queued over the
//! caller's own buffers (`queue`).

mod adapter;
mod budget;
mod cache_files;
mod caps;
mod compiler;
mod constants;
mod device;
mod dispatch;
mod faults;
mod fence;
mod footprint;
mod frame;
mod fuse;
mod gpu;
mod host_table;
#[doc(hidden)]
pub mod internals;
mod layout;
mod lower;
mod memory;
mod native;
mod precompiled;
mod probe;
mod profile;
mod program;
mod queue;
mod residency;
mod shader;
mod step_data;
mod tuning;
mod upload;

pub use adapter::{Adapter, Options, adapters};
pub use cache_files::{CACHE_FILES, CacheFiles};
pub use caps::{Api, Caps, Family, Kind, Matrices, Tier};
pub use device::{Counters, Device};
pub use faults::{Event, Faults};
pub use footprint::Footprint;
pub use gpu::Gpu;
pub use lower::Target;
pub use native::Handles;
pub use precompiled::{Exported, export};
pub use probe::Probe;
pub use profile::Profile;
pub use queue::{Argument, Buffer, CustomKernel, Matrix, Plan, Queue};
pub use tuning::{GemmTile, Measured, Tuning};
pub use wgpu;
