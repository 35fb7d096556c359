//! Keeps each submission far shorter than the few seconds after which a system's watchdog kills it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

const TARGET: Duration = Duration::from_millis(100);
/// Multiplications in a second on the slowest GPU that Pewter expects, until one has been timed.
pub const SLOWEST_RATE: f64 = 2e10;

/// How fast steps ran, by the magnitude of their token count: short steps use a GPU less well. It works
/// from the host's clock, since AMD and Intel Macs have no timestamps.
#[derive(Debug, Clone, Default)]
pub struct SubmissionBudget {
    rates: BTreeMap<Option<u32>, f64>,
}

impl SubmissionBudget {
    /// What one submission of a step may do.
    pub fn most_work(&self, tokens: usize) -> f64 {
        self.rate(tokens.checked_ilog2()) * TARGET.as_secs_f64()
    }

    /// A step of a size that has not been timed is no slower for its work than the next shorter one.
    fn rate(&self, magnitude: Option<u32>) -> f64 {
        self.rates.range(..=magnitude).next_back().map_or(SLOWEST_RATE, |(_, &rate)| rate)
    }

    /// Cuts a step's dispatches, given the work of each, into submissions. There is always one.
    pub fn submissions(&self, tokens: usize, work: &[f64]) -> Vec<Range<usize>> {
        let most = self.most_work(tokens);
        let (mut cuts, mut start, mut sum) = (Vec::new(), 0, 0.0);
        for (index, work) in work.iter().enumerate() {
            if index > start && sum + work > most {
                cuts.push(start..index);
                (start, sum) = (index, 0.0);
            }
            sum += work;
        }
        cuts.push(start..work.len());
        cuts
    }

    /// `elapsed` is since the step before was seen to end, and `at_most` since this one was submitted. Both may
    /// include time that the host was late, which only makes submissions shorter.
    pub fn record(&mut self, tokens: usize, work: f64, elapsed: Duration, at_most: Duration) {
        let rate = |time: Duration| work / time.as_secs_f64().max(1e-6);
        let magnitude = tokens.checked_ilog2();
        // A step that had already run when the host asked looks instant, so past the rate that is certain,
        // trust grows by degrees.
        self.rates.insert(magnitude, rate(elapsed).min(self.rate(magnitude) * 16.0).max(rate(at_most)));
    }
}

/// Cuts off the start of a long first submission, for an idle GPU to run while the rest is encoded.
pub fn start_early(cuts: &mut Vec<Range<usize>>) {
    const MIN_DISPATCHES: usize = 96;
    if cuts[0].len() >= MIN_DISPATCHES {
        cuts[0].start = cuts[0].end / 4;
        cuts.insert(0, 0..cuts[0].start);
    }
}

/// Paces a queue of ops, whose owner may do anything between submitting and waiting.
#[derive(Debug)]
pub struct QueueBudget {
    rate: f64,
    /// When the device was first given work since it was last seen idle, and how much by now.
    busy: Option<(Instant, f64)>,
}

impl Default for QueueBudget {
    fn default() -> Self {
        Self { rate: SLOWEST_RATE, busy: None }
    }
}

impl QueueBudget {
    pub fn most_work(&self) -> f64 {
        self.rate * TARGET.as_secs_f64()
    }

    pub fn submitted(&mut self, work: f64) {
        self.busy.get_or_insert_with(|| (Instant::now(), 0.0)).1 += work;
    }

    /// The device is idle, after the host has `waited` for it.
    pub fn finished(&mut self, waited: Duration) {
        if let Some((since, work)) = self.busy.take() {
            self.learn(work, since.elapsed(), waited);
        }
    }

    /// The device may have been idle for most of `elapsed`, so only a long wait shows that it is slow.
    fn learn(&mut self, work: f64, elapsed: Duration, waited: Duration) {
        let rate = work / elapsed.as_secs_f64().max(1e-6);
        if rate > self.rate || waited > TARGET {
            self.rate = rate.clamp(SLOWEST_RATE, self.rate * 16.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_slows_only_for_a_device_that_kept_it_waiting() {
        let (mut budget, second) = (QueueBudget::default(), Duration::from_secs(1));
        let mut after = |work: f64, waited: Duration| {
            budget.learn(work, second, waited);
            (budget.most_work() / 1e9).round()
        };
        assert_eq!(after(1e12, second), 32.0, "trust grows by degrees");
        assert_eq!(after(1e12, second), 100.0);
        assert_eq!(after(1e9, Duration::ZERO), 100.0, "the host was late");
        assert_eq!(after(1e11, second), 10.0);
    }

    #[test]
    fn a_certain_rate_is_trusted_at_once_and_by_longer_steps() {
        // 128 tokens of a 7B model in 11 ms, and then 512.
        let (mut budget, time) = (SubmissionBudget::default(), Duration::from_millis(11));
        budget.record(128, 8.5e11, time, time);
        assert_eq!(budget.submissions(512, &[3.4e9; 1000]).len(), 1);
    }

    #[test]
    fn submissions_follow_the_measured_rate() {
        let (mut budget, work) = (SubmissionBudget::default(), [1e9; 10]);
        assert_eq!(budget.submissions(512, &work), [0..2, 2..4, 4..6, 6..8, 8..10]);
        let slow = Duration::from_secs(5);
        budget.record(512, 1e10, slow, slow);
        assert_eq!(budget.submissions(512, &work).len(), 10, "each dispatch takes 0.5 s");
        budget.record(512, 1e10, Duration::from_millis(10), slow);
        assert_eq!(budget.submissions(512, &work).len(), 4);
        budget.record(512, 1e10, Duration::from_millis(10), slow);
        assert_eq!(budget.submissions(512, &work).len(), 1);
        assert_eq!(budget.submissions(1, &work).len(), 5, "decoding has not been timed");
        assert_eq!(budget.submissions(1, &[]).len(), 1);
    }
}
