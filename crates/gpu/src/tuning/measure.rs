//! Settles a graph's open choices by timing each option on the device.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use pewter_graph::{Error, Graph, Result};

use super::Tunable;
use super::stopwatch::{Entrant, Stopwatch};
use crate::compiler::Compiler;
use crate::lower::lower;
use crate::{Gpu, Target};

/// An option must be this much faster than the rule of thumb to replace it, or noise would decide.
const MIN_GAIN: f64 = 1.02;
/// The share of the time that goes to compiling, which takes far longer than timing a kernel.
const COMPILING_SHARE: f64 = 0.75;

/// What [`Gpu::measure`] found.
#[derive(Debug, Clone, Default)]
pub struct Measured {
    /// For [`crate::Tuning::choices`].
    pub choices: BTreeMap<String, String>,
    /// No tunable was left for lack of time.
    pub complete: bool,
}

impl Gpu {
    /// Times the options of the graph's kernels for about `budget`, those that matter most first.
    pub fn measure(&self, graph: &Graph, budget: Duration) -> Result<Measured> {
        let started = Instant::now();
        let mut seen = HashSet::new();
        let mut tunables = lower(graph, &self.target)?.tunables;
        tunables.retain(|tunable| seen.insert(tunable.key.clone()));
        tunables.sort_by_key(|tunable| tunable.rank);
        let tunables =
            Vec::from_iter(tunables.iter().filter_map(|tunable| Some((tunable, tunable.piece(graph)?))));

        // All compiling comes first, since a GPU that is left idle lowers its clock.
        let compiler = self.device.compiler.for_trials();
        let in_time = || started.elapsed() < budget.mul_f64(COMPILING_SHARE);
        let compiled = self.compile_options(&compiler, &tunables, in_time)?;

        let deadline = budget.max(started.elapsed() + budget.mul_f64(1.0 - COMPILING_SHARE));
        let (mut target, mut stopwatch, mut settled) = (self.target.clone(), Stopwatch::new(self), 0);
        for (tunable, piece) in tunables[..compiled].iter().take_while(|_| started.elapsed() < deadline) {
            let Tunable { key, options, .. } = tunable;
            match stopwatch.race(&compiler, &entrants(tunable, piece, &target)?) {
                Ok(Some(times)) => {
                    tracing::debug!("{key}: {options:?} took {times:?} s");
                    target.tuning.choices.insert(key.clone(), options[winner(&times)].clone());
                }
                Ok(None) => tracing::debug!("{key} would take too long to time"),
                Err(Error::OutOfMemory(cause)) => tracing::debug!("{key} was not timed: {cause}"),
                Err(error) => return Err(error),
            }
            settled += 1;
        }
        Ok(Measured { choices: target.tuning.choices, complete: settled == tunables.len() })
    }

    /// Says how many of the tunables it got through.
    fn compile_options(
        &self,
        compiler: &Compiler,
        tunables: &[(&Tunable, Graph)],
        in_time: impl Fn() -> bool,
    ) -> Result<usize> {
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let mut rest = tunables;
        while !rest.is_empty() && in_time() {
            let mut batch = Vec::new();
            while let Some((tunable, piece)) =
                (batch.len() < 2 * cores).then(|| rest.split_off_first()).flatten()
            {
                batch.extend(entrants(tunable, piece, &self.target)?);
            }
            // An option that fails to compile fails again in its race, at once.
            drop(compiler.pipelines(batch.iter().flat_map(Entrant::dispatches)));
        }
        Ok(tunables.len() - rest.len())
    }
}

fn entrants(tunable: &Tunable, piece: &Graph, target: &Target) -> Result<Vec<Entrant>> {
    let entrant = |option: &String| {
        let mut target = target.clone();
        target.tuning.choices.insert(tunable.key.clone(), option.clone());
        Ok(Entrant::new(piece, lower(piece, &target)?, tunable.step))
    };
    tunable.options.iter().map(entrant).collect()
}

/// The first time is that of the rule of thumb.
fn winner(times: &[f64]) -> usize {
    let handicapped = |index: usize| times[index] * if index == 0 { 1.0 } else { MIN_GAIN };
    (0..times.len()).min_by(|&a, &b| handicapped(a).total_cmp(&handicapped(b))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::winner;

    #[test]
    fn only_a_clear_gain_replaces_the_rule_of_thumb() {
        assert_eq!(winner(&[100.0, 99.0, 120.0]), 0);
        assert_eq!(winner(&[100.0, 95.0, 90.0]), 2);
        assert_eq!(winner(&[f64::INFINITY, f64::INFINITY]), 0, "nothing compiled");
        assert_eq!(winner(&[f64::INFINITY, 500.0]), 1);
    }
}
