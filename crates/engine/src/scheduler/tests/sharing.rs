//! Many readers on one device: their steps, their prefixes and their memory.

use std::thread;

use super::*;

fn tokens_fed(rig: &Rig) -> usize {
    std::mem::take(&mut rig.log.lock().unwrap().steps).iter().map(|step| step.tokens.len()).sum()
}

/// Reads every reply on a thread of its own.
pub fn read_all(batches: Vec<Batch>) -> Vec<Vec<u32>> {
    let readers = Vec::from_iter(batches.into_iter().map(|batch| thread::spawn(move || rest(&batch, 0))));
    readers.into_iter().map(|reader| reader.join().unwrap()).collect()
}

#[test]
fn a_repeated_prefix_costs_at_most_a_page_and_changes_nothing() {
    for asynchronous in [false, true] {
        let rig = Rig::new(asynchronous);
        for (len, cached) in [(700, 640), (128, 64), (129, 128), (64, 0)] {
            let tokens = prompt(len as u64, len);
            let expected = rig.alone(&tokens, 5);
            assert_eq!(rest(&rig.share(&tokens, 5), 0), expected);
            tokens_fed(&rig);
            let again = rig.share(&tokens, 5);
            assert_eq!((rest(&again, 0), again.cached_tokens(0)), (expected, cached));
            assert_eq!(tokens_fed(&rig), len - cached + 4);
        }
        rig.assert_idle();
    }
}

#[test]
fn a_reply_is_cached_too_and_a_changed_token_ends_the_match() {
    let rig = Rig::new(true);
    let mut tokens = prompt(1, 100);
    tokens.extend(rest(&rig.share(&tokens, 100), 0));
    for (changed, cached) in [(199, 192), (130, 128), (0, 0)] {
        tokens[changed] = (tokens[changed] + 1) % BROKEN_TOKEN;
        let next_turn = rig.share(&tokens, 8);
        assert_eq!((rest(&next_turn, 0), next_turn.cached_tokens(0)), (rig.alone(&tokens, 8), cached));
    }
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    for asynchronous in [false, true] {
        let rig = Rig::new(asynchronous);
        let prompts = [0, 1, 2, 3].map(|seed| [prompt(9, 640), prompt(seed, 10)].concat());
        let replies = read_all(Vec::from_iter(prompts.iter().map(|prompt| rig.share(prompt, 3))));
        assert_eq!((rig.stats().prompt_tokens, rig.stats().cached_tokens), (680, 3 * 640));
        assert_eq!(replies, prompts.map(|prompt| rig.alone(&prompt, 3)));
    }
}

#[test]
fn a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt() {
    let rig = Rig::new(false);
    let replying = rig.share(&prompt(1, 5), 12);
    next(&replying, 0);
    tokens_fed(&rig);
    let (long, short) = (rig.share(&prompt(2, 1100), 1), rig.share(&prompt(3, 10), 1));
    assert!(next(&short, 0).is_some());
    let lengths = |step: &Step| Vec::from_iter(step.segments.iter().map(|segment| segment.len));
    assert_eq!(Vec::from_iter(rig.log.lock().unwrap().steps.iter().map(lengths)), [[1, 22, 10]]);
    assert_eq!(rest(&long, 0), rig.alone(&prompt(2, 1100), 1));
}

#[test]
fn replies_share_steps_up_to_the_limit_and_an_unread_one_pauses() {
    let rig = Rig::limited(true, Limits { parallel: 3, ..LIMITS });
    let prompts = [1, 2, 3, 4, 5].map(|seed| prompt(seed, 20));
    let batches = prompts.each_ref().map(|prompt| rig.share(prompt, 60));
    let last = rest(&batches[4], 0);
    assert_eq!(rig.log.lock().unwrap().steps.iter().map(|step| step.segments.len()).max(), Some(3));
    assert!((60 + 4 * 16..=60 + 4 * 17).contains(&rig.stats().generated_tokens), "{:?}", rig.stats());
    assert_eq!(last, rig.alone(&prompts[4], 60));
    assert_eq!(read_all(batches.into())[..4], prompts.map(|prompt| rig.alone(&prompt, 60))[..4]);
}

#[test]
fn short_memory_preempts_and_every_reply_is_as_if_alone() {
    let prompts =
        Vec::from_iter((0..12).map(|seed| [prompt(seed % 2, 70), prompt(seed, 9 * seed as usize)].concat()));
    let plenty = Rig::new(false);
    let expected = Vec::from_iter(prompts.iter().map(|prompt| plenty.alone(prompt, 250)));
    for (asynchronous, is_told) in [(false, true), (true, true), (true, false)] {
        // It is given the limit, or runs into it.
        let rig = Rig::limited(asynchronous, Limits { pages: if is_told { 11 } else { 1000 }, ..LIMITS });
        rig.log.lock().unwrap().room =
            Some(Capacity { tokens: STEP_TOKENS, outputs: 4, pages: 11, slots: 0 });
        let batches = Vec::from_iter(prompts.iter().map(|prompt| rig.share(prompt, 250)));
        let leaving = rig.share(&prompt(50, 100), 200);
        let leaver = thread::spawn(move || next(&leaving, 0));
        assert_eq!(read_all(batches), expected);
        assert!(leaver.join().unwrap().is_some() && rig.stats().preemptions > 0);
        rig.assert_idle();
    }
}

#[test]
fn a_reader_who_stalls_gives_up_its_pages_and_loses_nothing() {
    let rig = Rig::limited(true, Limits { pages: 4, ..LIMITS });
    let (first, second) = (prompt(1, 150), prompt(2, 150));
    let stalled = rig.share(&first, 40);
    let other = rest(&rig.share(&second, 40), 0);
    assert_eq!(rig.stats().preemptions, 1);
    assert_eq!([rest(&stalled, 0), other], [first, second].map(|prompt| Rig::new(false).alone(&prompt, 40)));
}

#[test]
fn a_sequence_that_cannot_fit_even_alone_fails_by_itself() {
    let rig = Rig::limited(true, Limits { pages: 2, ..LIMITS });
    let (large, small) = (rig.share(&prompt(1, 200), 5), rig.share(&prompt(2, 20), 5));
    let message = large.next(0).unwrap_err().to_string();
    assert!(message.contains("128 tokens"), "{message}");
    assert_eq!(rest(&small, 0).len(), 5);
}

#[test]
fn rows_take_turns_with_replies_and_none_repeats_after_a_preemption() {
    let rows = |batch: &Batch| {
        let values = |output| if let Output::Rows(values) = output { values } else { panic!("{output:?}") };
        Vec::from_iter(std::iter::from_fn(|| batch.next(0).unwrap()).flat_map(values))
    };
    let goal = || Goal::Rows { kind: Kind::Hidden, positions: 100..190, rows_per_step: 20 };
    let expected = rows(&Rig::new(false).one(&prompt(1, 190), goal()));
    assert_eq!(expected.len(), 90 * WIDTH);

    let rig = Rig::limited(true, Limits { pages: 4, ..LIMITS });
    let unread = rig.one(&prompt(1, 190), goal());
    assert_eq!(rest(&rig.share(&prompt(2, 100), 60), 0), Rig::new(false).alone(&prompt(2, 100), 60));
    assert!(rig.stats().preemptions > 0);
    assert_eq!(rows(&unread), expected);
}

/// Allows only the token after the last.
struct Counting(u32);

impl Constraint for Counting {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        assert!(self.0 != 0, "a bug in a constraint");
        if self.0 == 40 {
            return Err(Error::Invalid("the count ran out".into()));
        }
        let word = |index: u32| if index == self.0 / 32 { 1 << (self.0 % 32) } else { 0 };
        Ok(Some((0..VOCABULARY.div_ceil(32) as u32).map(word).collect()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.0 = token + 1;
        Ok(())
    }
}

fn counting(rig: &Rig, from: u32) -> Batch {
    let tokens = prompt(1, 9);
    rig.one(&tokens, Goal::Draw(Draw { constraint: Some(Box::new(Counting(from))), ..draw(&tokens, 50) }))
}

#[test]
fn a_constraint_sees_each_token_before_the_next_and_fails_only_its_own_reply() {
    let rig = Rig::new(true);
    let (bound, free) = (counting(&rig, 30), rig.share(&prompt(2, 9), 30));
    assert_eq!(Vec::from_iter((0..10).filter_map(|_| next(&bound, 0))), Vec::from_iter(30..40));
    assert_eq!(bound.next(0).unwrap_err().to_string(), "the count ran out");
    assert_eq!(rest(&free, 0), rig.alone(&prompt(2, 9), 30));
}

#[test]
fn a_panic_in_a_step_leaves_no_reader_waiting() {
    let rig = Rig::new(true);
    let (faulty, other) = (counting(&rig, 0), rig.share(&prompt(2, 9), 30));
    assert!(thread::spawn(move || next(&faulty, 0)).join().is_err());
    assert!(matches!(other.next(0), Err(Error::Poisoned)) && rig.scheduler.lock().lost);
}

#[test]
fn a_token_comes_with_its_own_logits() {
    let (rig, tokens) = (Rig::new(true), prompt(3, 30));
    let _beside = rig.share(&prompt(4, 7), 10);
    let greedy = Draw { with_logits: true, until: 40, ..Draw::default() };
    let batch = rig.one(&tokens, Goal::Draw(greedy));
    for _ in 0..10 {
        let Some(Output::Token(Drawn { token, logits: Some(logits), .. })) = batch.next(0).unwrap() else {
            panic!()
        };
        assert_eq!(logits.len(), VOCABULARY);
        assert!(logits.iter().all(|&logit| logit <= logits[token as usize]));
    }
}
