//! The executor. A lowered graph is a `plan`, whose dispatches go to a `queue`: from a `program`, which owns its buffers
//! and replays them for each step, or one op at a time over the caller's buffers (`eager`).

pub mod budget;
mod buffer;
mod custom;
mod eager;
pub mod fence;
pub mod host_table;
mod memory;
mod plan;
mod program;
mod queue;
mod staging;
mod store;
mod timing;

pub use self::buffer::Buffer;
pub use self::custom::{Argument, CustomKernel};
pub use self::plan::Plan;
pub use self::program::{GpuProgram, Streamed};
pub use self::queue::Queue;
pub use self::store::{Pinned, Store, Weights};
