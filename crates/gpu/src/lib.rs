//! Pewter's Metal and Vulkan back end.
//!
//! A graph is fused (`fuse`), lowered to a list of dispatches (`lower`) whose WGSL is rendered from
//! the templates in `kernels/` (`shader`), and run by the executor (`exec`).

mod adapter;
mod cache_files;
mod caps;
mod compiler;
mod device;
mod dispatch;
mod exec;
mod faults;
mod footprint;
mod fuse;
mod gpu;
#[doc(hidden)]
pub mod internals;
mod layout;
mod lower;
mod native;
mod precompiled;
mod probe;
mod profile;
mod residency;
mod shader;
mod spill;
mod step_data;
mod tuning;

pub use adapter::{Adapter, Options, adapters};
pub use cache_files::{CACHE_FILES, CacheFiles};
pub use caps::{Api, Caps, Family, Kind, Matrices, Tier};
pub use compiler::is_compiling;
pub use device::{Counters, Device};
pub use exec::{Argument, Buffer, CustomKernel, Pinned, Plan, Queue, Weights};
pub use faults::{Event, Faults};
pub use footprint::Footprint;
pub use gpu::Gpu;
pub use lower::Target;
pub use native::Handles;
pub use precompiled::{Exported, export};
pub use probe::Probe;
pub use profile::Profile;
pub use spill::Spill;
pub use tuning::{GemmTile, Measured, Tuning};
pub use wgpu;
