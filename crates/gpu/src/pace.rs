//! Keeps each submission far shorter than the few seconds after which a system's watchdog kills it.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

const TARGET: Duration = Duration::from_millis(100);
/// Multiplications in a second on the slowest GPU that Pewter expects, until one has been timed.
const SLOWEST_RATE: f64 = 2e10;

/// How fast steps ran, by the magnitude of their token count: short steps use a GPU less well. It works
/// from the host's clock, since AMD and Intel Macs have no timestamps.
#[derive(Debug, Default)]
pub struct Pace {
    rates: HashMap<Option<u32>, f64>,
}

impl Pace {
    /// Cuts a step's dispatches, given the work of each, into submissions. There is always one.
    pub fn submissions(&self, tokens: usize, work: &[f64]) -> Vec<Range<usize>> {
        let most = self.rates.get(&tokens.checked_ilog2()).unwrap_or(&SLOWEST_RATE) * TARGET.as_secs_f64();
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

    /// `elapsed` may include time that the host was late, which only makes submissions shorter.
    pub fn record(&mut self, tokens: usize, work: f64, elapsed: Duration) {
        let rate = work / elapsed.as_secs_f64().max(1e-6);
        let known = self.rates.entry(tokens.checked_ilog2()).or_insert(SLOWEST_RATE);
        // A step that had already run when the host asked looks instant, so trust grows by degrees.
        *known = rate.min(*known * 16.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn submissions_follow_the_measured_rate() {
        let (mut pace, work) = (Pace::default(), [1e9; 10]);
        assert_eq!(pace.submissions(512, &work), [0..2, 2..4, 4..6, 6..8, 8..10]);
        pace.record(512, 1e10, Duration::from_secs(5));
        assert_eq!(pace.submissions(512, &work).len(), 10, "each dispatch takes 0.5 s");
        pace.record(512, 1e10, Duration::from_millis(10));
        assert_eq!(pace.submissions(512, &work).len(), 4);
        pace.record(512, 1e10, Duration::from_millis(10));
        assert_eq!(pace.submissions(512, &work).len(), 1);
        assert_eq!(pace.submissions(1, &work).len(), 5, "decoding has not been timed");
        assert_eq!(pace.submissions(1, &[]).len(), 1);
    }
}
