//! The requests of a stress run, and how their results are judged.

use std::thread;

use pewter_formats::Pooling;

use super::Check;
use crate::batch::Batch;
use crate::sampling::{Sampler, split_mix};
use crate::scheduler::{Draw, Goal, Output, RowKind, STEP_TOKENS};
use crate::{Result, TextModel};

/// How far below the best logit a greedy token's may be, in standard deviations of the row. Steps of other
/// shapes round differently; a token from another reply's keys is whole deviations away.
const NEAR_TIE: f64 = 0.15;
/// How far apart two unit vectors of one text may be.
const VECTOR_DISTANCE: f64 = 0.05;
/// Few, so that judging a reply does not itself make memory grow.
const JUDGED_ROWS: usize = 8;

/// Sentences whose names and numbers follow from `seed`. A model that continues them must recall them, so a
/// reply shows whose keys it read.
pub(super) fn story(seed: u64, sentences: usize) -> String {
    const WHO: [&str; 7] = ["Ada", "Bruno", "the smith", "Chen", "a sailor", "Dalia", "the old king"];
    const DID: [&str; 5] = ["carried", "sold", "painted", "lost", "counted"];
    const WHAT: [&str; 7] = ["lanterns", "horses", "maps", "barrels", "clocks", "letters", "spoons"];
    const WHERE: [&str; 5] = ["at the harbour", "in Lisbon", "by the mill", "on the bridge", "in the forest"];
    let sentence = |index: u64| {
        let number = |part: u64, below: usize| split_mix(seed, 8 * index + part) as usize % below;
        let word = |part: u64, words: &[&'static str]| words[number(part, words.len())];
        let (year, count) = (1500 + number(0, 400), 2 + number(1, 90));
        format!(
            "In {year}, {} {} {count} {} {}. ",
            word(2, &WHO),
            word(3, &DID),
            word(4, &WHAT),
            word(5, &WHERE)
        )
    };
    (0..sentences as u64).map(sentence).collect()
}

/// Runs `work` for each item on a thread of its own.
pub(super) fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let join = |thread: thread::ScopedJoinHandle<R>| thread.join();
        threads
            .into_iter()
            .map(join)
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// A prompt, and the greedy reply that it gets with the model to itself.
pub(super) struct Case {
    pub prompt: Vec<u32>,
    pub alone: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Work<'a>(pub &'a TextModel);

impl Work<'_> {
    /// Exactly `len` tokens of a story.
    pub fn prompt(self, seed: u64, len: usize) -> Result<Vec<u32>> {
        // No tokenizer makes fewer than eight tokens of a sentence.
        let mut tokens = self.0.text().encode_plain(&story(seed, len.div_ceil(8)))?;
        tokens.truncate(len);
        self.0.engine().check_tokens(&tokens, 0)?;
        Ok(tokens)
    }

    /// Starts greedy replies of `count` tokens, for one reader. They ignore end tokens, so that the load does
    /// not depend on the model.
    pub fn start(self, prompts: &[&[u32]], count: usize, shares_prefix: bool) -> Result<Batch> {
        let batch = self.0.engine().batch(prompts.len(), STEP_TOKENS);
        for (member, prompt) in prompts.iter().enumerate() {
            let draw = Draw::new(Sampler::greedy(), prompt.len() + count, Vec::new());
            batch.feed(member, prompt, Goal::Draw(Draw { shares_prefix, ..draw }));
        }
        Ok(batch)
    }

    pub fn embed(self, tokens: &[u32]) -> Result<Vec<f32>> {
        Ok(self.0.pool(tokens, Pooling::Mean, &mut || false)?.vector)
    }

    /// Compares a reply of `count` tokens with the one made alone.
    pub fn judge(self, check: &mut Check, case: &Case, reply: &[u32], count: usize) -> Result<()> {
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
    pub fn is_greedy(
        self,
        check: &mut Check,
        tokens: &[u32],
        first: usize,
        mut rival: Option<u32>,
    ) -> Result<bool> {
        let (engine, last) = (self.0.engine(), tokens.len() - 1);
        let batch = engine.batch(1, STEP_TOKENS);
        let goal =
            Goal::Rows { kind: RowKind::Logits, positions: first - 1..last, rows_per_step: JUDGED_ROWS };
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
pub(super) fn read(batch: &Batch, member: usize, most: usize) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    while tokens.len() < most
        && let Some(Output::Token(drawn)) = batch.next(member)?
    {
        tokens.push(drawn.token);
    }
    Ok(tokens)
}

pub(super) fn judge_vector(check: &mut Check, alone: &[f32], together: &[f32]) {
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
