//! Reports progress, and keeps the host from running far ahead of a GPU, so that reports are true and
//! cancelling is quick.

use std::fmt;
use std::ops::ControlFlow;
use std::time::Instant;

use pewter_models::eager;
use pewter_models::image::Tick;
use pewter_runtime::tensor::Device;

use crate::{Error, Result};

/// How much work may be queued unseen. Each wait idles the GPU for a moment.
const MAX_QUEUED_SECONDS: f64 = 0.3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Text,
    Encode,
    /// `index` counts from 0.
    Step {
        index: usize,
        count: usize,
    },
    Decode,
    Upscale,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text => f.write_str("reading the prompt"),
            Self::Encode => f.write_str("reading the pictures"),
            Self::Step { index, count } => write!(f, "step {} of {count}", index + 1),
            Self::Decode => f.write_str("decoding"),
            Self::Upscale => f.write_str("upscaling"),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub stage: Stage,
    /// Of all the work, from 0 to 1. It never falls.
    pub done: f64,
}

/// Breaking gives [`Error::Cancelled`].
pub type Watch<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// Work is counted in multiplications.
pub(super) struct Meter<'a> {
    pub device: &'a Device,
    pub watch: Watch<'a>,
    pub total: f64,
    pub done: f64,
    /// The work in a second when it was last timed, or 0.
    pub rate: &'a mut f64,
}

impl Meter<'_> {
    /// Runs a network whose result, which it has waited for, has the `values` that must be finite.
    pub fn run<T>(
        &mut self,
        (stage, work): (Stage, f64),
        network: impl FnOnce(Tick) -> eager::Result<T>,
        values: impl FnOnce(&T) -> &[f32],
    ) -> Result<T> {
        self.report(stage, 0.0)?;
        let (device, mut batch) = (self.device, Some(self.device.batch()));
        let (mut since, mut seen) = (Instant::now(), 0.0);
        let result = network(&mut |share| {
            batch.take().map_or(Ok(()), |batch| batch.end())?;
            let queued = share * work - seen;
            if queued > *self.rate * MAX_QUEUED_SECONDS {
                device.wait()?;
                *self.rate = queued / since.elapsed().as_secs_f64().max(1e-6);
                (since, seen) = (Instant::now(), share * work);
            }
            batch = Some(device.batch());
            self.report(stage, share * work)
        });
        let name = &device.info().name;
        let result = result.map_err(|error| match error {
            eager::Error::Tensor(cause) => {
                Error::Tensor(pewter_runtime::error(cause.kind(), format_args!("{stage} failed: {cause}")))
            }
            error => error.into(),
        })?;
        // Folded rather than searched, which compiles to vector instructions.
        if !values(&result).iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Err(Error::NotFinite { stage: stage.to_string(), device: name.clone(), what: "values" });
        }
        self.done += work;
        self.report(stage, 0.0)?;
        Ok(result)
    }

    fn report(&mut self, stage: Stage, under_way: f64) -> eager::Result<()> {
        // Sums of the same parts in another order may fall just short of the total.
        let done = ((self.done + under_way) / self.total * (1.0 + 1e-9)).min(1.0);
        match (self.watch)(Progress { stage, done: (done * 1e6).floor() / 1e6 }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(eager::Error::Cancelled),
        }
    }
}
