//! What a stress run found.

use std::time::Duration;

use crate::Error;

/// The most that memory may grow after warm-up, as a share.
pub const GROWTH_LIMIT: f64 = 0.02;
/// A broken device fails every request of a long run in the same way.
const MAX_PROBLEMS: usize = 5;

#[derive(Debug, Clone, Default)]
pub struct Check {
    pub name: &'static str,
    pub elapsed: Duration,
    /// Prompt tokens that were computed, and tokens that were written.
    pub prompt_tokens: u64,
    pub generated_tokens: u64,
    /// Results that were compared with the same result made alone.
    pub compared: usize,
    /// Those that differed, but only where two tokens were almost equally likely.
    pub near_ties: usize,
    /// Requests that met a value that is not finite.
    pub non_finite: usize,
    pub preemptions: u64,
    /// KV pages that were still held when every request had ended.
    pub pages_lost: usize,
    /// The first few reasons why it failed.
    pub problems: Vec<String>,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.problems.is_empty()
    }

    pub fn tokens_per_second(&self) -> f64 {
        self.generated_tokens as f64 / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    pub fn prompt_tokens_per_second(&self) -> f64 {
        self.prompt_tokens as f64 / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    pub(super) fn fail(&mut self, problem: String) {
        if self.problems.len() < MAX_PROBLEMS && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    pub(super) fn fail_with(&mut self, error: &Error) {
        self.non_finite += usize::from(matches!(error, Error::NotFinite { .. }));
        self.fail(error.to_string());
    }
}

/// The bytes that the process has resident, or that the model holds on one GPU.
#[derive(Debug, Clone)]
pub struct Memory {
    pub name: String,
    pub after_warm_up: u64,
    pub at_end: u64,
}

impl Memory {
    pub fn growth(&self) -> f64 {
        (self.at_end as f64 - self.after_warm_up as f64) / self.after_warm_up.max(1) as f64
    }
}

#[derive(Debug, Clone)]
pub struct Report {
    pub checks: Vec<Check>,
    /// Growth past [`GROWTH_LIMIT`] fails the long run.
    pub memory: Vec<Memory>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.checks.iter().all(Check::passed)
    }
}
