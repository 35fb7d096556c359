//! Clients that send a mix of requests without a pause, while memory is watched.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::work::{at_once, read, story};
use super::{Check, GROWTH_LIMIT, Memory, REPLY_TOKENS, Stress};
use crate::sampling::split_mix;
use crate::{Prompt, Request, Result};

/// More than the KV memory has room for, so that some wait.
const CLIENTS: u64 = 12;
/// The first rounds are warm-up. Between rounds the model is idle, and replies are judged.
const ROUNDS: u32 = 10;
const WARM_UP_ROUNDS: u32 = 2;

/// A client's greedy replies by case, each with how often it came. Most are alike, so this stays small.
type Replies = BTreeMap<(usize, Vec<u32>), usize>;

impl Stress<'_> {
    /// It lasts for `duration`, but for one round of warm-up and one more at least.
    pub(super) fn long_run(
        &self,
        check: &mut Check,
        duration: Duration,
        memory: &mut Vec<Memory>,
        resident: &mut dyn FnMut() -> Option<u64>,
    ) -> Result<()> {
        let started = Instant::now();
        let mut seed = 0;
        let mut rounds_until = |check: &mut Check, end: Duration| -> Result<()> {
            loop {
                seed += 1;
                let length = (duration / ROUNDS).min(end.saturating_sub(started.elapsed()));
                self.round(check, seed, length)?;
                if started.elapsed() >= end || !check.passed() {
                    return Ok(());
                }
            }
        };
        rounds_until(check, duration / ROUNDS * WARM_UP_ROUNDS)?;
        let warm = self.memory(check, resident());
        rounds_until(check, duration)?;
        for ((name, after_warm_up), (_, at_end)) in warm.into_iter().zip(self.memory(check, resident())) {
            let used = Memory { name, after_warm_up, at_end };
            if used.growth() >= GROWTH_LIMIT {
                let (name, growth, limit) = (&used.name, 100.0 * used.growth(), 100.0 * GROWTH_LIMIT);
                check
                    .fail(format!("{name} memory grew by {growth:.1}% after warm-up; the limit is {limit}%"));
            }
            memory.push(used);
        }
        Ok(())
    }

    fn memory(&self, check: &mut Check, resident: Option<u64>) -> Vec<(String, u64)> {
        if resident.is_none() {
            check.fail("the system does not say how much memory is resident".into());
        }
        let gpus = self.work.0.engine().gpus().iter().enumerate();
        let gpus = gpus.map(|(index, gpu)| (format!("GPU {}", index + 1), gpu.counters().memory_bytes));
        gpus.chain(resident.map(|bytes| ("resident".into(), bytes))).collect()
    }

    fn round(&self, check: &mut Check, seed: u64, length: Duration) -> Result<()> {
        let started = Instant::now();
        let results = at_once(0..CLIENTS, |client| {
            let mut replies = Replies::new();
            for request in client.. {
                self.request(request, split_mix(seed * CLIENTS + client, request), &mut replies)?;
                if started.elapsed() >= length {
                    break;
                }
            }
            Ok(replies)
        });
        let mut all = Replies::new();
        for result in results {
            match result {
                Ok(replies) => {
                    replies.into_iter().for_each(|(key, times)| *all.entry(key).or_default() += times)
                }
                Err(error) => check.fail_with(&error),
            }
        }
        self.count_pages(check);
        for ((case, reply), times) in all {
            let before = check.near_ties;
            self.work.judge(check, &self.cases[case], &reply, REPLY_TOKENS)?;
            check.compared += times - 1;
            check.near_ties += (check.near_ties - before) * (times - 1);
        }
        Ok(())
    }

    fn request(&self, number: u64, seed: u64, replies: &mut Replies) -> Result<()> {
        let pick = |part: u64, below: usize| split_mix(seed, part) as usize % below;
        match number % 6 {
            0 | 3 => {
                let case = pick(0, self.cases.len());
                let batch = self.work.start(&[&self.cases[case].prompt], REPLY_TOKENS, true)?;
                *replies.entry((case, read(&batch, 0, usize::MAX)?)).or_default() += 1;
            }
            // A client that leaves in mid-reply.
            1 => {
                let prompt = self.work.prompt(seed, 1 + pick(0, 150))?;
                read(&self.work.start(&[&prompt], REPLY_TOKENS, true)?, 0, 1 + pick(1, 16))?;
            }
            2 => drop(self.work.embed(&self.work.prompt(seed, 1 + pick(0, 100))?)?),
            // From text to text, with one of a few openings, so that the prefix cache both hits and evicts.
            _ => {
                let text = story(pick(0, 3) as u64, 4) + &story(seed, 1 + pick(1, 3));
                let mut request = Request::new(Prompt::Raw(text.trim_end().into()));
                request.max_tokens = Some(1 + pick(2, REPLY_TOKENS));
                request.stop = vec!["\n\n".into()];
                request.sampling.temperature = Some(0.8);
                request.sampling.repeat_penalty = Some(1.1);
                request.sampling.seed = Some(seed);
                self.work.0.generate(&request)?.try_for_each(|piece| piece.map(drop))?;
            }
        }
        Ok(())
    }
}
