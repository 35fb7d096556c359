//! Keeps each submission far shorter than the few seconds after which a system's watchdog kills it.

use std::collections::BTreeMap;
use std::time::Duration;

const TARGET: Duration = Duration::from_millis(100);
/// Multiplications in a second on the slowest GPU that Pewter expects, until one has been timed.
pub const SLOWEST_RATE: f64 = 2e10;

/// How fast a device has worked, by the magnitude of a step's token count: short steps use a GPU less well. Work with
/// no tokens has a rate of its own. It goes by the host's clock, since AMD and Intel Macs have no timestamps.
#[derive(Debug, Default)]
pub struct SubmissionBudget {
    rates: BTreeMap<Option<u32>, f64>,
}

impl SubmissionBudget {
    /// What one submission may do.
    pub fn most_work(&self, tokens: usize) -> f64 {
        self.rate(tokens) * TARGET.as_secs_f64()
    }

    /// A step of a size that has not been timed is no slower for its work than the next shorter one.
    fn rate(&self, tokens: usize) -> f64 {
        let magnitude = tokens.checked_ilog2();
        self.rates
            .range(magnitude.min(Some(0))..=magnitude)
            .next_back()
            .map_or(SLOWEST_RATE, |(_, &rate)| rate)
    }

    /// `work` was seen to be done `elapsed` after it was submitted, of which the host `waited` for the end. The device
    /// may have been idle for the rest, so only a long wait shows that it is slow.
    pub fn record(&mut self, tokens: usize, work: f64, elapsed: Duration, waited: Duration) {
        let rate = work / elapsed.as_secs_f64().max(1e-6);
        if rate > self.rate(tokens) || waited > TARGET && work > self.most_work(tokens) / 16.0 {
            self.rates.insert(tokens.checked_ilog2(), rate);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submissions_shorten_only_for_a_device_that_kept_the_host_waiting() {
        let (mut budget, second) = (SubmissionBudget::default(), Duration::from_secs(1));
        let mut after = |work: f64, waited: Duration| {
            budget.record(0, work, second, waited);
            (budget.most_work(0) / 1e9).round()
        };
        assert_eq!(after(1e12, second), 100.0);
        assert_eq!(after(1e11, Duration::ZERO), 100.0, "the host was late");
        assert_eq!(after(1e6, second), 100.0, "so little work waited behind another model's");
        assert_eq!(after(1e11, second), 10.0);
    }

    #[test]
    fn a_rate_is_trusted_by_longer_steps_only() {
        let (mut budget, time) = (SubmissionBudget::default(), Duration::from_millis(100));
        budget.record(0, 1e13, time, time);
        budget.record(128, 1e12, time, time);
        assert_eq!(
            [1, 64, 128, 512].map(|tokens| (budget.most_work(tokens) / 1e9).round()),
            [2., 2., 1e3, 1e3]
        );
    }
}
