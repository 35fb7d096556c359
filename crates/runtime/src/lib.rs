//! Lists, chooses and opens devices, and runs one graph on one or several of them.

mod choice;
mod list;
mod open;
mod staged;

pub use choice::DeviceChoice;
pub use list::{DeviceInfo, devices};
pub use open::{Compiled, Options, Runtime};
pub use pewter_gpu::Tier;
pub use staged::{Placement, compile};
