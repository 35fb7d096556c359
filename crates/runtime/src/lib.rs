//! Lists, chooses and opens devices, checks that they compute correctly, and places a graph on them.
//! The tensor library is here too.

mod check;
mod choice;
mod device;
mod doctor;
mod error;
mod kept;
mod list;
mod network;
mod options;
mod placement;
mod runtime;
mod spilled;
mod staged;
pub mod tensor;
mod tune;

pub use check::{Finding, LAYERS_LIMIT, Verdict};
pub use choice::DeviceChoice;
pub use device::Devices;
pub use doctor::{Diagnosis, Outcome, diagnose};
pub use error::{Error, ErrorKind, Result, error};
pub use list::{DeviceInfo, Fit, devices, fits};
pub use network::{Network, Run};
pub use options::Options;
pub use pewter_gpu::{CACHE_FILES, Counters, Event, Faults, Gpu, Profile, Tier, is_compiling};
pub use placement::Requirements;
pub use runtime::{Compiled, Loaded, Runtime};
pub use staged::{Placement, compile};

pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
