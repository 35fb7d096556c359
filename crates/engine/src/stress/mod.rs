//! Loads a model hard and for long, and checks that its replies stay right and its memory level.
//!
//! KV memory and slots are capped, and the first checks fill them and run the largest steps. So every buffer has its final
//! size before the long run starts, and what grows after that is a leak.

mod long_run;
mod report;
#[cfg(test)]
mod tests;
mod work;

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use pewter_graph::{Bytes, PAGE_TOKENS};

pub use self::report::{Check, GROWTH_LIMIT, Memory, Report};
use self::work::{Case, Work, at_once, judge_vector, read};
use crate::scheduler::STEP_TOKENS;
use crate::{LoadOptions, Result, TextModel, TextOptions, engine};

const CONTEXT: usize = 1024;
/// Each case's own tokens almost fill a page. Every other case has a shared page before them.
const CASES: usize = 8;
const SHORTEST_PROMPT: usize = PAGE_TOKENS - CASES;
/// Room for the shared page and two pages of each case.
const PAGES: usize = 1 + 2 * CASES;
/// A short reply ends in its case's second page, and a whole one needs a third.
const SHORT_REPLY_TOKENS: usize = 24;
const REPLY_TOKENS: usize = 80;
/// The end of a continuous reply that is read again, and the least that is written.
const TAIL_TOKENS: usize = 32;

/// Loads a model with the context and the KV memory that [`run`] is made for.
pub fn load(path: &Path, options: &LoadOptions, text: &TextOptions) -> Result<TextModel> {
    let graph = engine::build(&pewter_models::open(path)?, options.kv_cache)?.graph;
    let page_bytes = PAGE_TOKENS * graph.state_bytes_per_token();
    let (context, kv_memory) = (NonZeroUsize::new(CONTEXT), Some(Bytes((PAGES * page_bytes) as u64)));
    TextModel::load(
        path,
        &LoadOptions { context, kv_memory, most_slots: Some(CASES), ..options.clone() },
        text,
    )
}

/// Runs four checks of a fixed size, and then two that share `duration`. `resident` gives the bytes that the
/// process has in memory, and `done` hears of each check as it ends.
pub fn run(
    model: &TextModel,
    duration: Duration,
    resident: &mut dyn FnMut() -> Option<u64>,
    done: &mut dyn FnMut(&Check),
) -> Result<Report> {
    model.check_generates()?;
    let (mut checks, mut memory) = (Vec::new(), Vec::new());
    let mut record = |check: Check| {
        done(&check);
        checks.push(check);
    };
    let mut stress = Stress { work: Work(model), cases: Vec::new() };
    let mut cases = Vec::new();
    let alone = stress.check("alone", |_| stress.cases().map(|made| cases = made));
    let has_cases = alone.passed();
    record(alone);
    stress.cases = cases;
    // Without the replies made alone, there is nothing to compare with.
    if has_cases {
        record(stress.check("concurrent", |check| stress.concurrent(check, SHORT_REPLY_TOKENS)));
        record(stress.check("batch", |check| stress.batch(check)));
        record(stress.check("memory pressure", |check| stress.memory_pressure(check)));
        record(stress.check("continuous", |check| stress.continuous(check, duration / 10)));
        let rest = duration - duration / 10;
        record(stress.check("long run", |check| stress.long_run(check, rest, &mut memory, resident)));
    }
    Ok(Report { checks, memory })
}

struct Stress<'a> {
    work: Work<'a>,
    cases: Vec<Case>,
}

impl Stress<'_> {
    fn check(&self, name: &'static str, body: impl FnOnce(&mut Check) -> Result<()>) -> Check {
        let engine = self.work.0.engine();
        let (mut check, before, started) =
            (Check { name, ..Check::default() }, engine.stats(), Instant::now());
        if let Err(error) = body(&mut check) {
            check.fail_with(&error);
        }
        self.count_pages(&mut check);
        let after = engine.stats();
        Check {
            elapsed: started.elapsed(),
            prompt_tokens: after.prompt_tokens - before.prompt_tokens,
            generated_tokens: after.generated_tokens - before.generated_tokens,
            preemptions: after.preemptions - before.preemptions,
            ..check
        }
    }

    /// For when no request is open.
    fn count_pages(&self, check: &mut Check) {
        let stats = self.work.0.engine().stats();
        if stats.slots_in_use > 0 {
            check.fail(format!("{} slots did not come back", stats.slots_in_use));
        }
        check.pages_lost = check.pages_lost.max(stats.pages_in_use);
        if check.pages_lost > 0 {
            check.fail(format!("{} KV pages did not come back", check.pages_lost));
        }
    }

    /// One at a time, and with no help from the prefix cache.
    fn cases(&self) -> Result<Vec<Case>> {
        let case = |index: usize| {
            let mut prompt = self.work.prompt(0, index % 2 * PAGE_TOKENS + 1)?;
            prompt.pop();
            prompt.extend(self.work.prompt(100 + index as u64, SHORTEST_PROMPT + index)?);
            let alone = read(&self.work.start(&[&prompt], REPLY_TOKENS, false)?, 0, usize::MAX)?;
            Ok(Case { prompt, alone })
        };
        (0..CASES).map(case).collect()
    }

    /// Every case at once, each with a reader of its own.
    fn concurrent(&self, check: &mut Check, count: usize) -> Result<()> {
        let start = |case: &Case| self.work.start(&[&case.prompt], count, true);
        let batches: Vec<_> = self.cases.iter().map(start).collect::<Result<_>>()?;
        for (case, reply) in self.cases.iter().zip(at_once(batches, |batch| read(&batch, 0, usize::MAX))) {
            match reply {
                Ok(reply) => self.work.judge(check, case, &reply, count)?,
                Err(error) => check.fail_with(&error),
            }
        }
        Ok(())
    }

    /// Every case as one batch with one reader, and then texts of unlike lengths to embed.
    fn batch(&self, check: &mut Check) -> Result<()> {
        let prompts = Vec::from_iter(self.cases.iter().map(|case| &case.prompt[..]));
        let batch = self.work.start(&prompts, SHORT_REPLY_TOKENS, true)?;
        let mut replies = vec![Vec::new(); CASES];
        for _ in 0..=SHORT_REPLY_TOKENS {
            for (member, reply) in replies.iter_mut().enumerate() {
                reply.extend(read(&batch, member, 1)?);
            }
        }
        drop(batch);
        for (case, reply) in self.cases.iter().zip(replies) {
            self.work.judge(check, case, &reply, SHORT_REPLY_TOKENS)?;
        }

        // The longest makes the step with the most outputs that the long run can have.
        self.work.embed(&self.work.prompt(0, STEP_TOKENS)?)?;
        let texts = [1, 7, 33, PAGE_TOKENS + 1].map(|len| self.work.prompt(len as u64, len));
        let texts: Vec<_> = texts.into_iter().collect::<Result<_>>()?;
        for (text, together) in texts.iter().zip(at_once(&texts, |text| self.work.embed(text))) {
            judge_vector(check, &self.work.embed(text)?, &together?);
        }
        Ok(())
    }

    /// Every case at once, with replies that outgrow the KV memory.
    fn memory_pressure(&self, check: &mut Check) -> Result<()> {
        let preemptions = || self.work.0.engine().stats().preemptions;
        let before = preemptions();
        self.concurrent(check, REPLY_TOKENS)?;
        if preemptions() == before {
            check.fail("no reply was preempted, although they should not all have fitted".into());
        }
        Ok(())
    }

    /// One reply after another, each to the end of the context. Before the clock starts, one begins near that
    /// end, so that even a short run gets there.
    fn continuous(&self, check: &mut Check, duration: Duration) -> Result<()> {
        let nearly_full = self.work.prompt(0, self.work.0.engine().context() - TAIL_TOKENS)?;
        self.write_on(check, nearly_full, &|| false)?;
        let started = Instant::now();
        let is_late = || started.elapsed() >= duration;
        for seed in (1..).take_while(|_| !is_late()) {
            self.write_on(check, self.work.prompt(seed, 16)?, &is_late)?;
        }
        Ok(())
    }

    /// Writes until the context is full or it `is_late`, and then judges the end of the reply.
    fn write_on(&self, check: &mut Check, mut tokens: Vec<u32>, is_late: &dyn Fn() -> bool) -> Result<()> {
        let (given, context) = (tokens.len(), self.work.0.engine().context());
        let batch = self.work.start(&[&tokens], context - given, false)?;
        let mut ended = false;
        while !ended && (tokens.len() == given || !is_late()) {
            let more = read(&batch, 0, TAIL_TOKENS)?;
            ended = more.len() < TAIL_TOKENS;
            tokens.extend(more);
        }
        drop(batch);
        if ended && tokens.len() != context {
            check.fail(format!("a reply ended at {} tokens, in a context of {context}", tokens.len()));
            return Ok(());
        }
        check.compared += 1;
        self.work.is_greedy(check, &tokens, tokens.len() - TAIL_TOKENS, None).map(drop)
    }
}
