//! Lists, chooses and opens devices, checks that they compute correctly, and places a graph on them.

mod check;
mod choice;
mod doctor;
mod list;
mod options;
mod placement;
mod runtime;
mod staged;

pub use choice::DeviceChoice;
pub use doctor::{Diagnosis, Outcome, diagnose};
pub use list::{DeviceInfo, Fit, devices, fits};
pub use options::Options;
pub use pewter_gpu::{Counters, Event, Faults, Gpu, Profile, Tier};
pub use placement::Demand;
pub use runtime::{Compiled, Runtime};
pub use staged::{Placement, compile};
