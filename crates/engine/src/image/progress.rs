//! Runs the graphs of a picture, and reports how far they have come.

use std::fmt;
use std::ops::ControlFlow;

use pewter_models::image::Recording;
use pewter_runtime::{Network, Run};

use crate::{Error, KernelTime, Result};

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
    /// The share of all the work, from 0 to 1. It never falls.
    pub done: f64,
}

/// Breaking gives [`Error::Cancelled`].
pub type Watch<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// The time per kernel in each graph that ran.
pub(crate) type Profile = Vec<(Stage, KernelTime)>;

/// Work is counted in multiplications.
pub(super) struct Meter<'a> {
    pub network: &'a Network,
    pub watch: Watch<'a>,
    pub total: f64,
    pub done: f64,
    /// With one, every graph runs a second time to be timed.
    pub profile: Option<&'a mut Profile>,
}

/// A recording on the device.
pub(super) struct Compiled<'a> {
    run: Run,
    recording: &'a Recording,
}

impl Meter<'_> {
    pub fn compile<'a>(&mut self, stage: Stage, recording: &'a Recording) -> Result<Compiled<'a>> {
        self.report(stage, 0.0)?;
        let compile = || {
            let mut run = self.network.compile(&recording.graph)?;
            recording.tables.iter().try_for_each(|(table, values)| run.write(*table, values))?;
            Ok(Compiled { run, recording })
        };
        compile().map_err(|error| self.failure(stage, error))
    }

    /// Gives the graph's outputs, which must be finite. Its inputs past the given ones keep their values.
    pub fn run(
        &mut self,
        (stage, work): (Stage, f64),
        compiled: &mut Compiled,
        inputs: &[&[f32]],
    ) -> Result<Vec<Vec<f32>>> {
        let Compiled { run, recording } = compiled;
        self.report(stage, 0.0)?;
        let mut compute = || {
            recording.inputs.iter().zip(inputs).try_for_each(|(input, values)| run.write(*input, values))?;
            let outputs = run.run(&mut |share| self.report(stage, share * work))?;
            if let Some(profile) = &mut self.profile {
                profile.extend(run.profile()?.into_iter().map(|kernel| (stage, kernel)));
            }
            Ok(outputs)
        };
        let outputs = compute().map_err(|error| self.failure(stage, error))?;
        // Folded rather than searched, which compiles to vector instructions.
        if !outputs.iter().flatten().fold(true, |finite, value| finite & value.is_finite()) {
            return Err(Error::NotFinite {
                stage: stage.to_string(),
                device: self.network.name().into(),
                what: "values",
            });
        }
        self.done += work;
        self.report(stage, 0.0)?;
        Ok(outputs)
    }

    /// The same for a graph that has one output and runs once.
    pub fn run_once(
        &mut self,
        work: (Stage, f64),
        recording: &Recording,
        inputs: &[&[f32]],
    ) -> Result<Vec<f32>> {
        let mut compiled = self.compile(work.0, recording)?;
        Ok(self.run(work, &mut compiled, inputs)?.swap_remove(0))
    }

    fn failure(&self, stage: Stage, error: Error) -> Error {
        let Error::Device(cause) = error else { return error };
        Error::Step { stage: stage.to_string(), device: self.network.name().into(), cause }
    }

    fn report(&mut self, stage: Stage, under_way: f64) -> Result<()> {
        // Sums of the same parts in another order may fall just short of the total.
        let done = ((self.done + under_way) / self.total * (1.0 + 1e-9)).min(1.0);
        match (self.watch)(Progress { stage, done: (done * 1e6).floor() / 1e6 }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::Cancelled),
        }
    }
}
