//! Drafts that are right and wrong by design.

use super::*;

/// Knows how the sequence goes on, and errs at the positions that it is told to.
struct Oracle {
    whole: Vec<u32>,
    errs: fn(usize) -> bool,
    /// Whether it has a guess after this many tokens.
    guesses: fn(usize) -> bool,
    known: usize,
}

impl Drafter for Oracle {
    fn follow(&mut self, tokens: &[u32]) -> bool {
        self.known = tokens.len();
        (self.guesses)(self.known) && self.whole.starts_with(tokens)
    }

    fn draft(&mut self, most: usize, _: &Sampler) -> Result<Vec<u32>> {
        let token = |at: usize| (self.whole[at] + u32::from((self.errs)(at))) % BROKEN_TOKEN;
        Ok((self.known..self.known + most).map(token).collect())
    }
}

/// Gives `rig` an oracle for a reply of `count` tokens, and returns that reply as it is without one.
fn foretell(rig: &Rig, prompt: &[u32], count: usize, errs: fn(usize) -> bool) -> Vec<u32> {
    let reply = Rig::new(false).alone(prompt, count);
    let whole = [prompt, &reply].concat();
    rig.scheduler.speculate(Box::new(Oracle { whole, errs, guesses: |_| true, known: 0 }));
    reply
}

/// The positions of each step.
fn fed(rig: &Rig) -> Vec<std::ops::Range<usize>> {
    let log = rig.log.lock().unwrap();
    let first = log.steps.iter().map(|step| &step.segments[0]);
    first.map(|segment| segment.position..segment.position + segment.len).collect()
}

fn steps_ahead(rig: &Rig) -> usize {
    rig.log.lock().unwrap().steps.iter().filter(|step| step.tokens == [Token::Sampled(0)]).count()
}

#[test]
fn right_drafts_grow_to_the_exact_step_and_stop_at_the_limit() {
    for asynchronous in [false, true] {
        let (rig, tokens) = (Rig::new(asynchronous), prompt(1, 50));
        let expected = foretell(&rig, &tokens, 100, |_| false);
        assert_eq!(rig.alone(&tokens, 100), expected);
        let (steps, Stats { drafts, generated_tokens, .. }) = (fed(&rig), rig.stats());
        assert_eq!(steps[1..].iter().map(|step| step.len()).max(), Some(pewter_graph::EXACT_TOKENS));
        assert_eq!((steps.last().unwrap().end, generated_tokens), (149, 100));
        assert_eq!(drafts, Drafts { drafted: 100 - steps.len() as u64, accepted: drafts.drafted });
        assert!(steps.len() <= 16, "{steps:?}");
        rig.assert_idle();
    }
}

#[test]
fn a_draft_rejected_across_pages_leaves_nothing_in_the_prefix_cache() {
    // Each of the last positions of a page, and the first of the next, is wrong in some run.
    let wrong: [fn(usize) -> bool; 3] = [|at| at % 64 == 62, |at| at % 64 == 63, |at| at % 64 == 0];
    for (errs, asynchronous) in wrong.into_iter().flat_map(|errs| [(errs, false), (errs, true)]) {
        let (rig, plain, mut crossings) = (Rig::new(asynchronous), Rig::new(false), 0);
        for len in 40..44 {
            let tokens = prompt(len as u64, len);
            let expected = foretell(&rig, &tokens, 100, errs);
            rig.log.lock().unwrap().steps.clear();
            assert_eq!(rest(&rig.share(&tokens, 100), 0), expected);
            let is_crossing = |step: &&std::ops::Range<usize>| {
                (step.start + 1..step.end).any(errs) && step.start / 64 < (step.end - 1) / 64
            };
            crossings += fed(&rig)[1..].iter().filter(is_crossing).count();

            let whole = [tokens, expected].concat();
            let with_guesses = (whole.iter().zip(0..))
                .map(|(token, at)| (token + u32::from(at >= len && errs(at))) % BROKEN_TOKEN);
            let valid = if errs(64) { 64 } else { 0 };
            for (tokens, cached) in [(with_guesses.collect(), valid), (whole, 128)] {
                let logits = |batch: &Batch| match batch.next(0).unwrap() {
                    Some(Output::Token(drawn)) => drawn.logits.unwrap(),
                    other => panic!("{other:?}"),
                };
                let goal = || Goal::Draw(Draw { shares_prefix: true, with_logits: true, ..draw(&tokens, 1) });
                let (next_turn, fresh) = (rig.one(&tokens, goal()), plain.one(&tokens, goal()));
                let pairs = logits(&next_turn).into_iter().zip(logits(&fresh));
                assert!(pairs.into_iter().all(|(found, expected)| (found - expected).abs() < 1e-3));
                assert_eq!(next_turn.cached_tokens(0), cached);
            }
        }
        assert!(crossings > 0);
        assert!(rig.stats().drafts.accepted < rig.stats().drafts.drafted);
        assert_eq!(rig.stats().pages_in_use, 0);
    }
}

#[test]
fn a_reply_that_is_dropped_at_a_rejection_leaves_that_page_out_of_the_cache() {
    let (rig, tokens) = (Rig::new(false), prompt(8, 58));
    let expected = foretell(&rig, &tokens, 20, |at| at == 63);
    let batch = rig.share(&tokens, 20);
    // Up to the page's last token, whose place still holds the keys and values of the guess.
    assert_eq!(Vec::from_iter((58..64).flat_map(|_| next(&batch, 0))), expected[..6]);
    assert!(fed(&rig).last().is_some_and(|step| step.start < 63 && step.end > 64));
    drop(batch);
    let next_turn = rig.share(&[tokens, expected].concat(), 1);
    assert_eq!((rest(&next_turn, 0).len(), next_turn.cached_tokens(0)), (1, 0));
}

#[test]
fn wrong_drafts_become_rare_and_steps_run_ahead_again() {
    let (rig, tokens) = (Rig::new(true), prompt(2, 20));
    let expected = foretell(&rig, &tokens, 600, |_| true);
    assert_eq!(rig.alone(&tokens, 600), expected);
    let Drafts { drafted, accepted } = rig.stats().drafts;
    assert!(accepted == 0 && (5..20).contains(&drafted), "{accepted} of {drafted}");
    assert!(steps_ahead(&rig) > 560, "{}", steps_ahead(&rig));
}

#[test]
fn guesses_that_never_last_until_their_step_hardly_hold_it_back() {
    let [never, fleeting]: [fn(usize) -> bool; 2] = [|_| false, |known| known % 2 == 0];
    for (guesses, least) in [(never, 599), (fleeting, 560)] {
        let (rig, tokens) = (Rig::new(true), prompt(2, 20));
        let expected = Rig::new(false).alone(&tokens, 600);
        let whole = [&tokens[..], &expected].concat();
        rig.scheduler.speculate(Box::new(Oracle { whole, errs: |_| true, guesses, known: 0 }));
        assert_eq!(rig.alone(&tokens, 600), expected);
        assert!(steps_ahead(&rig) >= least, "{}", steps_ahead(&rig));
    }
}

#[test]
fn an_end_token_within_a_draft_ends_the_reply() {
    let (rig, tokens) = (Rig::new(true), prompt(3, 9));
    let whole = foretell(&rig, &tokens, 40, |_| false);
    for token in &whole[..20] {
        let end = whole.iter().position(|other| other == token).unwrap();
        assert_eq!(rest(&rig.start(std::slice::from_ref(&tokens), 40, &[*token]), 0), whole[..=end]);
        rig.assert_idle();
    }
}

#[test]
fn only_a_reply_that_is_alone_speculates() {
    let (rig, prompts) = (Rig::new(true), [prompt(4, 30), prompt(5, 10)]);
    let expected = foretell(&rig, &prompts[0], 120, |at| at % 11 == 0);
    let first = rig.share(&prompts[0], 120);
    let mut reply = Vec::from_iter((0..20).flat_map(|_| next(&first, 0)));
    let second = rig.share(&prompts[1], 12);
    assert_eq!(rest(&second, 0), Rig::new(false).alone(&prompts[1], 12));
    let before = rig.stats().drafts.accepted;
    reply.extend(rest(&first, 0));
    assert_eq!(reply, expected);
    assert!(before > 0 && rig.stats().drafts.accepted > before);
    let log = rig.log.lock().unwrap();
    let shared = Vec::from_iter(log.steps.iter().filter(|step| step.segments.len() > 1));
    assert!(!shared.is_empty() && shared.iter().all(|step| step.segments[0].len == 1));
}

#[test]
fn a_draft_takes_only_the_memory_that_there_is() {
    let tokens = prompt(6, 30);
    let rig = Rig::limited(true, Limits { pages: 1, ..LIMITS });
    let expected = foretell(&rig, &tokens, 60, |_| false);
    let batch = rig.share(&tokens, 60);
    assert_eq!(Vec::from_iter((0..35).flat_map(|_| next(&batch, 0))), expected[..35]);
    assert!(batch.next(0).unwrap_err().to_string().contains("room for the keys and values of 64 tokens"));

    let rig = Rig::new(true);
    rig.log.lock().unwrap().room = Some(Capacity { tokens: STEP_TOKENS, outputs: 1, pages: 8, slots: 0 });
    foretell(&rig, &tokens, 60, |_| false);
    assert_eq!((rig.alone(&tokens, 60), rig.stats().drafts.drafted), (expected, 0));
}

#[test]
fn a_reply_outlives_its_drafter() {
    struct Failing;
    impl Drafter for Failing {
        fn follow(&mut self, _: &[u32]) -> bool {
            true
        }

        fn draft(&mut self, _: usize, _: &Sampler) -> Result<Vec<u32>> {
            Err(Error::Poisoned)
        }
    }
    let (rig, tokens) = (Rig::new(true), prompt(7, 10));
    rig.scheduler.speculate(Box::new(Failing));
    assert_eq!(rig.alone(&tokens, 30), Rig::new(false).alone(&tokens, 30));
    assert!(steps_ahead(&rig) > 25);
}
