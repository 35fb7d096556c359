//! Failures that tests inject, since no test machine has the drivers that really fail.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Faults {
    /// Gets each kernel's label and WGSL and returns what to compile. It may break it, or never return.
    pub edit_kernel: Option<Arc<KernelEdit>>,
    /// Asked before each event; `true` makes that one fail.
    pub strikes: Option<Arc<dyn Fn(Event) -> bool + Send + Sync>>,
    /// Replaces the time that a kernel may take to compile.
    pub compile_deadline: Option<Duration>,
}

pub type KernelEdit = dyn Fn(&str, String) -> String + Send + Sync;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// The driver refuses to wrap host memory.
    Wrap,
    /// The driver has no memory for a buffer.
    Allocation,
    /// A compute pass is reported as done without having run. The copies around it still run.
    Pass,
    /// The same for a run of copies, such as an upload or a read-back. The passes around it still run.
    Copies,
    /// The device cannot time the dispatches within a pass, as Apple Silicon cannot.
    Timestamps,
    /// The device is lost at the start of a step.
    DeviceLoss,
}

impl Faults {
    pub fn are_none(&self) -> bool {
        self.edit_kernel.is_none() && self.strikes.is_none() && self.compile_deadline.is_none()
    }

    pub(crate) fn strike(&self, event: Event) -> bool {
        self.strikes.as_ref().is_some_and(|strikes| strikes(event))
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
