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
pub struct Profile(Vec<(Stage, KernelTime)>);

impl Profile {
    pub(super) fn of<T>(network: &Network, work: impl FnOnce(Meter) -> Result<T>) -> Result<Self> {
        require!(
            network.gpu().is_some(),
            "an image model's kernels are timed only on a GPU; leave out --profile"
        );
        let mut profile = Self(Vec::new());
        let watch = &mut |_| ControlFlow::Continue(());
        work(Meter { profile: Some(&mut profile), ..Meter::new(network, watch) }).map(|_| profile)
    }

    /// A stage may run several graphs, or one several times.
    pub fn kernels(&self, wanted: Stage) -> Vec<KernelTime> {
        let kernels = self.0.iter().filter(|(stage, _)| *stage == wanted);
        KernelTime::summarize(kernels.flat_map(|(_, KernelTime { name, calls, total })| {
            std::iter::repeat_n((name.clone(), *total / *calls as u32), *calls)
        }))
    }
}

/// Work is counted in multiplications, and its `total` is set before any is done.
pub(super) struct Meter<'a> {
    network: &'a Network,
    watch: Watch<'a>,
    pub total: f64,
    done: f64,
    /// With one, every graph runs a second time to be timed.
    profile: Option<&'a mut Profile>,
}

/// A stage, and how much of the total one run of its graph is.
type Work = (Stage, f64);

/// A recording on the device.
pub(super) struct Compiled<'a> {
    run: Run,
    recording: &'a Recording,
}

impl<'m> Meter<'m> {
    pub fn new(network: &'m Network, watch: Watch<'m>) -> Self {
        Self { network, watch, total: 0.0, done: 0.0, profile: None }
    }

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
    pub fn run(&mut self, work: Work, compiled: &mut Compiled, inputs: &[&[f32]]) -> Result<Vec<Vec<f32>>> {
        let ((stage, work), Compiled { run, recording }) = (work, compiled);
        self.report(stage, 0.0)?;
        let mut compute = || {
            recording.inputs.iter().zip(inputs).try_for_each(|(input, values)| run.write(*input, values))?;
            let outputs = run.run(&mut |share| self.report(stage, share * work))?;
            if let Some(profile) = &mut self.profile {
                profile.0.extend(run.profile()?.into_iter().map(|kernel| (stage, kernel)));
            }
            Ok(outputs)
        };
        let outputs = compute().map_err(|error| self.failure(stage, error))?;
        // Folded rather than searched, which compiles to vector instructions.
        if !outputs.iter().flatten().fold(true, |finite, value| finite & value.is_finite()) {
            let (stage, device) = (stage.to_string(), self.network.name().into());
            return Err(Error::NotFinite { stage, device, what: "values" });
        }
        self.done += work;
        self.report(stage, 0.0)?;
        Ok(outputs)
    }

    /// The same for a graph that has one output and runs once.
    pub fn run_once(&mut self, work: Work, recording: &Recording, inputs: &[&[f32]]) -> Result<Vec<f32>> {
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
