//! Loads a model hard and for long, and checks that its replies stay right and its memory level.
//!
//! KV memory and slots are capped, and the first checks fill them and run the largest steps. So every buffer has its final
//! size before the long run starts, and what grows after that is a leak.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use pewter_formats::Pooling;
use pewter_graph::{Bytes, PAGE_TOKENS};

use crate::sampling::split_mix;
use crate::scheduler::{Batch, Draw, Goal, Kind, Output, STEP_TOKENS};
use crate::{Engine, Error, LoadOptions, Prompt, Request, Result, TextModel, TextOptions, engine, lock};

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
/// More than the KV memory has room for, so that some wait.
const CLIENTS: u64 = 12;
/// The first rounds are warm-up. Between rounds the model is idle, and replies are judged.
const ROUNDS: u32 = 10;
const WARM_UP_ROUNDS: u32 = 2;
/// How far below the best logit a greedy token's may be, in standard deviations of the row. Steps of other
/// shapes round differently; a token from another reply's keys is whole deviations away.
const NEAR_TIE: f64 = 0.15;
/// How far apart two unit vectors of one text may be.
const VECTOR_DISTANCE: f64 = 0.05;
/// Few, so that judging a reply does not itself make memory grow.
const JUDGED_ROWS: usize = 8;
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
    /// What the long run measured. Growth past [`GROWTH_LIMIT`] fails it.
    pub memory: Vec<Memory>,
    /// The first few reasons why it failed.
    pub problems: Vec<String>,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.problems.is_empty()
    }

    /// The rate at which it got through so many tokens.
    pub fn per_second(&self, tokens: u64) -> f64 {
        tokens as f64 / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    fn fail(&mut self, problem: String) {
        if self.problems.len() < MAX_PROBLEMS && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    fn fail_with(&mut self, error: &Error) {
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

/// Loads a model with the context and the KV memory that [`run`] is made for.
pub fn load(path: &Path, options: &LoadOptions) -> Result<TextModel> {
    let graph = engine::build(&pewter_models::open(path)?, options)?.graph;
    let page_bytes = PAGE_TOKENS * graph.state_bytes_per_token();
    let (context, kv_memory) = (NonZeroUsize::new(CONTEXT), Some(Bytes((PAGES * page_bytes) as u64)));
    let options = LoadOptions { context, kv_memory, most_slots: Some(CASES), ..options.clone() };
    TextModel::load(path, &options, &TextOptions::default())
}

/// Gives the bytes that the process has in memory.
type Resident<'a> = &'a mut dyn FnMut() -> Option<u64>;

/// Runs four checks of a fixed size, and then two that share `duration`. `done` hears of each check as it ends.
pub fn run(
    model: &TextModel,
    duration: Duration,
    resident: Resident,
    done: &mut dyn FnMut(&Check),
) -> Result<Vec<Check>> {
    model.check_generates()?;
    let mut checks = Vec::new();
    let mut record = |check: Check| {
        done(&check);
        checks.push(check);
    };
    let mut stress = Stress { model, cases: Vec::new() };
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
        record(stress.check("long run", |check| stress.long_run(check, rest, resident)));
    }
    Ok(checks)
}

/// A prompt, and the greedy reply that it gets with the model to itself.
struct Case {
    prompt: Vec<u32>,
    alone: Vec<u32>,
}

/// A round's greedy replies by case, each with how often it came. Most are alike, so this stays small.
type Replies = Mutex<BTreeMap<(usize, Vec<u32>), usize>>;

struct Stress<'a> {
    model: &'a TextModel,
    cases: Vec<Case>,
}

impl Stress<'_> {
    fn check(&self, name: &'static str, body: impl FnOnce(&mut Check) -> Result<()>) -> Check {
        let engine = self.engine();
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
        let stats = self.engine().stats();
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
            let mut prompt = self.prompt(0, index % 2 * PAGE_TOKENS + 1)?;
            prompt.pop();
            prompt.extend(self.prompt(100 + index as u64, SHORTEST_PROMPT + index)?);
            let alone = read(&self.start(&[&prompt], REPLY_TOKENS, false), 0, usize::MAX)?;
            Ok(Case { prompt, alone })
        };
        (0..CASES).map(case).collect()
    }

    /// Every case at once, each with a reader of its own.
    fn concurrent(&self, check: &mut Check, count: usize) -> Result<()> {
        let batches = Vec::from_iter(self.cases.iter().map(|case| self.start(&[&case.prompt], count, true)));
        for (case, reply) in self.cases.iter().zip(at_once(batches, |batch| read(&batch, 0, usize::MAX))) {
            match reply {
                Ok(reply) => self.judge(check, case, &reply, count)?,
                Err(error) => check.fail_with(&error),
            }
        }
        Ok(())
    }

    /// Every case as one batch with one reader, and then texts of unlike lengths to embed.
    fn batch(&self, check: &mut Check) -> Result<()> {
        let prompts = Vec::from_iter(self.cases.iter().map(|case| &case.prompt[..]));
        let batch = self.start(&prompts, SHORT_REPLY_TOKENS, true);
        let mut replies = vec![Vec::new(); CASES];
        for _ in 0..=SHORT_REPLY_TOKENS {
            for (member, reply) in replies.iter_mut().enumerate() {
                reply.extend(read(&batch, member, 1)?);
            }
        }
        drop(batch);
        for (case, reply) in self.cases.iter().zip(replies) {
            self.judge(check, case, &reply, SHORT_REPLY_TOKENS)?;
        }

        // The longest makes the step with the most outputs that the long run can have.
        self.embed(&self.prompt(0, STEP_TOKENS)?)?;
        let texts = [1, 7, 33, PAGE_TOKENS + 1].map(|len| self.prompt(len as u64, len));
        let texts: Vec<_> = texts.into_iter().collect::<Result<_>>()?;
        for (text, together) in texts.iter().zip(at_once(&texts, |text| self.embed(text))) {
            judge_vector(check, &self.embed(text)?, &together?);
        }
        Ok(())
    }

    /// Every case at once, with replies that outgrow the KV memory.
    fn memory_pressure(&self, check: &mut Check) -> Result<()> {
        let preemptions = || self.engine().stats().preemptions;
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
        let nearly_full = self.prompt(0, self.engine().context() - TAIL_TOKENS)?;
        self.write_on(check, nearly_full, &|| false)?;
        let started = Instant::now();
        let is_late = || started.elapsed() >= duration;
        for seed in (1..).take_while(|_| !is_late()) {
            self.write_on(check, self.prompt(seed, 16)?, &is_late)?;
        }
        Ok(())
    }

    /// Writes until the context is full or it `is_late`, and then judges the end of the reply.
    fn write_on(&self, check: &mut Check, mut tokens: Vec<u32>, is_late: &dyn Fn() -> bool) -> Result<()> {
        let (given, context) = (tokens.len(), self.engine().context());
        let batch = self.start(&[&tokens], context - given, false);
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
        self.is_greedy(check, &tokens, tokens.len() - TAIL_TOKENS, None).map(drop)
    }

    /// Clients send a mix of requests without a pause, while memory is watched.
    /// It lasts for `duration`, but for one round of warm-up and one more at least.
    fn long_run(&self, check: &mut Check, duration: Duration, resident: Resident) -> Result<()> {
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
            check.memory.push(used);
        }
        Ok(())
    }

    fn memory(&self, check: &mut Check, resident: Option<u64>) -> Vec<(String, u64)> {
        if resident.is_none() {
            check.fail("the system does not say how much memory is resident".into());
        }
        let gpus = self.engine().gpus().iter().enumerate();
        let gpus = gpus.map(|(index, gpu)| (format!("GPU {}", index + 1), gpu.counters().memory_bytes));
        gpus.chain(resident.map(|bytes| ("resident".into(), bytes))).collect()
    }

    fn round(&self, check: &mut Check, seed: u64, length: Duration) -> Result<()> {
        let (started, replies) = (Instant::now(), Replies::default());
        let results = at_once(0..CLIENTS, |client| {
            for request in client.. {
                self.request(request, split_mix(seed * CLIENTS + client, request), &replies)?;
                if started.elapsed() >= length {
                    break;
                }
            }
            Ok(())
        });
        results.into_iter().filter_map(Result::err).for_each(|error| check.fail_with(&error));
        self.count_pages(check);
        for ((case, reply), times) in std::mem::take(&mut *lock(&replies)) {
            let before = check.near_ties;
            self.judge(check, &self.cases[case], &reply, REPLY_TOKENS)?;
            check.compared += times - 1;
            check.near_ties += (check.near_ties - before) * (times - 1);
        }
        Ok(())
    }

    fn request(&self, number: u64, seed: u64, replies: &Replies) -> Result<()> {
        let pick = |part: u64, below: usize| split_mix(seed, part) as usize % below;
        match number % 6 {
            0 | 3 => {
                let case = pick(0, self.cases.len());
                let reply =
                    read(&self.start(&[&self.cases[case].prompt], REPLY_TOKENS, true), 0, usize::MAX)?;
                *lock(replies).entry((case, reply)).or_default() += 1;
            }
            // A client that leaves in mid-reply.
            1 => {
                let prompt = self.prompt(seed, 1 + pick(0, 150))?;
                read(&self.start(&[&prompt], REPLY_TOKENS, true), 0, 1 + pick(1, 16))?;
            }
            2 => drop(self.embed(&self.prompt(seed, 1 + pick(0, 100))?)?),
            // From text to text, with one of a few openings, so that the prefix cache both hits and evicts.
            _ => {
                let text = story(pick(0, 3) as u64, 4) + &story(seed, 1 + pick(1, 3));
                let mut request = Request::new(Prompt::Raw(text.trim_end().into()));
                request.max_tokens = Some(1 + pick(2, REPLY_TOKENS));
                request.stop = vec!["\n\n".into()];
                request.sampling.temperature = Some(0.8);
                request.sampling.repeat_penalty = Some(1.1);
                request.sampling.seed = Some(seed);
                self.model.generate(&request)?.try_for_each(|piece| piece.map(drop))?;
            }
        }
        Ok(())
    }

    fn engine(&self) -> &Engine {
        self.model.engine()
    }

    /// Exactly `len` tokens of a story.
    fn prompt(&self, seed: u64, len: usize) -> Result<Vec<u32>> {
        // No tokenizer makes fewer than eight tokens of a sentence.
        let mut tokens = self.model.text().encode_plain(&story(seed, len.div_ceil(8)))?;
        tokens.truncate(len);
        self.engine().check_tokens(&tokens, 0)?;
        Ok(tokens)
    }

    /// Starts greedy replies of `count` tokens, for one reader. They ignore end tokens, so that the load does
    /// not depend on the model.
    fn start(&self, prompts: &[&[u32]], count: usize, shares_prefix: bool) -> Batch {
        let batch = self.engine().batch(prompts.len(), STEP_TOKENS);
        for (member, prompt) in prompts.iter().enumerate() {
            let draw = Draw { until: prompt.len() + count, shares_prefix, ..Draw::default() };
            batch.feed(member, prompt, Goal::Draw(draw));
        }
        batch
    }

    fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.model.pool(tokens, Pooling::Mean, &mut || false)?.vector)
    }

    /// Compares a reply of `count` tokens with the one made alone.
    fn judge(&self, check: &mut Check, case: &Case, reply: &[u32], count: usize) -> Result<()> {
        check.compared += 1;
        if reply.len() != count {
            check.fail(format!("a reply has {} tokens in place of {count}", reply.len()));
        } else if let Some(parted) = reply.iter().zip(&case.alone).position(|(a, b)| a != b) {
            let tokens = [&case.prompt, reply].concat();
            let (first, rival) = (case.prompt.len() + parted, Some(case.alone[parted]));
            check.near_ties += usize::from(self.is_greedy(check, &tokens, first, rival)?);
        }
        Ok(())
    }

    /// Reads `tokens` afresh and alone, and fails the check unless each from `first` on is the likeliest or
    /// nearly so. That covers a reply beyond the tie at which it parted from another, whose `rival` token
    /// must be as likely.
    fn is_greedy(
        &self,
        check: &mut Check,
        tokens: &[u32],
        first: usize,
        mut rival: Option<u32>,
    ) -> Result<bool> {
        let (engine, last) = (self.engine(), tokens.len() - 1);
        let batch = engine.batch(1, STEP_TOKENS);
        let goal = Goal::Rows { kind: Kind::Logits, positions: first - 1..last, rows_per_step: JUDGED_ROWS };
        batch.feed(0, &tokens[..last], goal);
        let mut position = first;
        while let Some(Output::Rows(rows)) = batch.next(0)? {
            for row in rows.chunks(engine.vocabulary()) {
                let gap = gap(row, tokens[position]).max(rival.take().map_or(0.0, |token| gap(row, token)));
                if gap > NEAR_TIE {
                    check.fail(format!(
                        "a reply differs from the one made alone: a token at position {position} is {gap:.2} \
                         standard deviations below the likeliest, and a near-tie is within {NEAR_TIE}"
                    ));
                    return Ok(false);
                }
                position += 1;
            }
        }
        Ok(true)
    }
}

/// Up to `most` further tokens of one reply.
fn read(batch: &Batch, member: usize, most: usize) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    while tokens.len() < most
        && let Some(Output::Token(drawn)) = batch.next(member)?
    {
        tokens.push(drawn.token);
    }
    Ok(tokens)
}

fn judge_vector(check: &mut Check, alone: &[f32], together: &[f32]) {
    check.compared += 1;
    let distance = alone.iter().zip(together).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
    if distance > VECTOR_DISTANCE {
        check.fail(format!(
            "an embedding is {distance:.3} from the one made alone; the limit is {VECTOR_DISTANCE}"
        ));
    }
}

/// How far a token's logit is below the best, in standard deviations of the row.
fn gap(row: &[f32], token: u32) -> f64 {
    let logits = || row.iter().copied().map(f64::from);
    let mean = logits().sum::<f64>() / row.len() as f64;
    let deviation = (logits().map(|logit| (logit - mean).powi(2)).sum::<f64>() / row.len() as f64).sqrt();
    let logit = row.get(token as usize).map_or(f64::MIN, |&logit| logit.into());
    (logits().fold(f64::MIN, f64::max) - logit) / deviation.max(f64::MIN_POSITIVE)
}

/// Sentences whose names and numbers follow from `seed`. A model that continues them must recall them, so a
/// reply shows whose keys it read.
fn story(seed: u64, sentences: usize) -> String {
    const WHO: [&str; 7] = ["Ada", "Bruno", "the smith", "Chen", "a sailor", "Dalia", "the old king"];
    const DID: [&str; 5] = ["carried", "sold", "painted", "lost", "counted"];
    const WHAT: [&str; 7] = ["lanterns", "horses", "maps", "barrels", "clocks", "letters", "spoons"];
    const WHERE: [&str; 5] = ["at the harbour", "in Lisbon", "by the mill", "on the bridge", "in the forest"];
    let sentence = |index: u64| {
        let number = |part: u64, below: usize| split_mix(seed, 8 * index + part) as usize % below;
        let word = |part: u64, words: &[&'static str]| words[number(part, words.len())];
        let (year, count) = (1500 + number(0, 400), 2 + number(1, 90));
        let (who, did, what, place) = (word(2, &WHO), word(3, &DID), word(4, &WHAT), word(5, &WHERE));
        format!("In {year}, {who} {did} {count} {what} {place}. ")
    };
    (0..sentences as u64).map(sentence).collect()
}

/// Runs `work` for each item on a thread of its own.
fn at_once<T: Send, R: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let joined = threads.into_iter().map(|thread| thread.join());
        joined.map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
