//! Models within a ledger that is just large enough, or that others want too.

use pewter_graph::Ledger;

use super::sharing::read_all;
use super::slots::SLOTS;
use super::*;

/// Keys and values in F16.
const PAGE_BYTES: u64 = (PAGE_TOKENS * 2 * WIDTH * 2) as u64;
const MODELS: [Limits; 2] = [LIMITS, Limits { slots: Some(SLOTS), ..LIMITS }];

impl Rig {
    /// With this much memory beyond what its context takes.
    fn tight(limits: Limits, spare: u64) -> Self {
        Self::within(true, limits, &host(Self::limited(true, limits).ledger().used() + spare))
    }

    fn ledger(&self) -> Arc<Ledger> {
        self.scheduler.lock().budget.ledgers[0].clone()
    }

    fn embed(&self, tokens: &[u32]) -> Batch {
        self.one(
            tokens,
            Goal::Rows { kind: Kind::Hidden, positions: 0..tokens.len(), rows_per_step: STEP_TOKENS },
        )
    }

    /// How much of a prompt is cached. Its reply is checked against a model with memory to spare.
    fn cached(&self, prompt: &[u32]) -> usize {
        let (batch, limits) = (self.share(prompt, 3), self.scheduler.lock().limits);
        assert_eq!(rest(&batch, 0), Self::limited(false, limits).alone(prompt, 3));
        batch.cached_tokens(0)
    }
}

fn row_count(batch: &Batch) -> usize {
    let len = |output| if let Output::Rows(values) = output { values.len() } else { panic!("{output:?}") };
    std::iter::from_fn(|| batch.next(0).unwrap()).map(len).sum::<usize>() / WIDTH
}

#[test]
fn a_reply_and_an_embedding_with_room_for_one_go_in_the_order_of_their_age() {
    let (first, second) = (prompt(1, 900), prompt(2, 900));
    for limits in MODELS {
        let (rig, expected) = (Rig::tight(limits, 20_000), Rig::limited(false, limits).alone(&first, 8));
        assert_eq!(row_count(&rig.embed(&prompt(3, 5))), 5);
        let (reply, rows) = (rig.share(&first, 8), rig.embed(&second));
        assert_eq!((row_count(&rows), rest(&reply, 0)), (900, expected.clone()));
        drop((reply, rows));
        let (rows, reply) = (rig.embed(&second), rig.share(&first, 8));
        let replied = std::thread::spawn(move || rest(&reply, 0));
        assert_eq!((row_count(&rows), replied.join().unwrap()), (900, expected));
    }
}

#[test]
fn the_whole_context_fits_after_many_short_replies() {
    let long = prompt(99, CONTEXT - 5);
    for (limits, spare) in MODELS.into_iter().flat_map(|limits| [(limits, 0), (limits, 40_000)]) {
        let (rig, roomy) = (Rig::tight(limits, spare), Rig::limited(false, limits));
        let prompts = Vec::from_iter((0..32).map(|seed| prompt(seed, 9)));
        let replies = read_all(prompts.iter().map(|prompt| rig.share(prompt, 12)).collect());
        assert_eq!(replies, Vec::from_iter(prompts.iter().map(|prompt| roomy.alone(prompt, 12))));
        let widest = rig.log.lock().unwrap().steps.iter().map(|step| step.segments.len()).max();
        assert!(widest > Some(3), "{widest:?}");
        // The others are still there, and take what they can.
        let others = Vec::from_iter(prompts.iter().map(|prompt| rig.share(prompt, 12)));
        assert_eq!(rest(&rig.share(&long, 5), 0), roomy.alone(&long, 5));
        assert_eq!(read_all(others), replies);
    }
}

#[test]
fn steps_grow_wide_again_after_a_long_prompt_has_filled_the_memory() {
    let rig = Rig::tight(LIMITS, 0);
    rig.cached(&prompt(99, CONTEXT - 5));
    read_all((0..12).map(|seed| rig.share(&prompt(seed, 9), 12)).collect());
    assert_eq!(rig.log.lock().unwrap().steps.iter().map(|step| step.segments.len()).max(), Some(12));
}

#[test]
fn embeddings_beside_a_reply_get_a_prompts_chunk() {
    let rig = Rig::new(false);
    let replying = rig.share(&prompt(1, 5), 12);
    next(&replying, 0);
    let _texts = Vec::from_iter((0..16).map(|seed| rig.embed(&prompt(seed, 300))));
    next(&replying, 0);
    assert_eq!(
        Vec::from_iter(rig.log.lock().unwrap().steps.iter().map(|step| step.tokens.len())),
        [5, 32, 1]
    );
}

#[test]
fn an_embedding_gets_nearly_the_widest_step_that_fits() {
    let rig = Rig::new(true);
    rig.log.lock().unwrap().room = Some(Capacity { tokens: STEP_TOKENS, outputs: 100, pages: 19, slots: 0 });
    assert_eq!(row_count(&rig.embed(&prompt(1, 900))), 900);
    let first = rig.log.lock().unwrap().steps[0].tokens.len();
    assert!((87..=100).contains(&first), "{first}");
}

#[test]
fn the_prefix_cache_takes_free_memory_and_gives_back_the_longest_unused() {
    for limits in MODELS {
        let rig = Rig::tight(limits, 600 * PAGE_BYTES);
        let prompts = [1, 2, 3, 4].map(|seed| prompt(seed, 1000));
        assert_eq!(prompts.each_ref().map(|prompt| rig.cached(prompt)), [0; 4]);
        assert_eq!(prompts.each_ref().map(|prompt| rig.cached(prompt)), [960; 4]);

        let (ledger, pages) = (rig.ledger(), rig.stats().pages_reserved as u64);
        let _claim = ledger.claim(ledger.free() + (pages - 33) * PAGE_BYTES).unwrap();
        assert_eq!(
            (rig.stats().pages_cached, [3, 0].map(|index| rig.cached(&prompts[index]))),
            (33, [960, 0])
        );
    }
}

#[test]
fn other_work_can_have_all_but_the_context_while_replies_run() {
    for limits in MODELS {
        let (rig, roomy) = (Rig::tight(limits, 200 * PAGE_BYTES), Rig::limited(false, limits));
        let prompts = Vec::from_iter((0..6).map(|seed| prompt(seed, 400)));
        rig.cached(&prompt(99, 1000));
        let batches = Vec::from_iter(prompts.iter().map(|prompt| rig.share(prompt, 40)));
        let firsts = Vec::from_iter(batches.iter().map(|batch| next(batch, 0).unwrap()));

        let ledger = rig.ledger();
        let mut claim = ledger.claim(ledger.free() + 1).unwrap();
        assert_eq!(rig.stats().preemptions, 0, "the cache goes first");
        claim.set(200 * PAGE_BYTES).unwrap();
        assert!(rig.stats().preemptions > 0 && claim.set(200 * PAGE_BYTES + 1).is_err());
        for ((prompt, first), rest) in prompts.iter().zip(firsts).zip(read_all(batches)) {
            assert_eq!([vec![first], rest].concat(), roomy.alone(prompt, 40));
        }
    }
}

#[test]
fn a_model_gets_the_memory_that_anothers_cache_has() {
    let options = host(2 * Rig::new(true).ledger().used() + 150 * PAGE_BYTES);
    let [idle, busy] = [(); 2].map(|()| Rig::within(true, LIMITS, &options));
    (0..4).for_each(|seed| _ = idle.cached(&prompt(seed, 1000)));
    let had = idle.stats().pages_reserved;
    read_all((0..10).map(|seed| busy.share(&prompt(seed, 1000), 20)).collect());
    assert!(idle.stats().pages_reserved < had && busy.stats().preemptions == 0, "{:?}", busy.stats());
}

#[test]
fn an_idle_model_leaves_the_host_most_of_its_memory() {
    let rig = Rig::tight(LIMITS, 150 * PAGE_BYTES);
    let batches = Vec::from_iter((0..10).map(|seed| rig.share(&prompt(seed, 1000), 3)));
    batches.iter().for_each(|batch| batch.finish().unwrap());
    assert!(rig.stats().pages_in_use >= 160);
    drop(batches);
    assert!((45..60).contains(&rig.stats().pages_reserved), "{:?}", rig.stats());
    assert_eq!(rig.cached(&prompt(9, 1000)), 960);
}

#[test]
fn snapshots_at_messages_outlive_those_of_tool_steps() {
    const END: u32 = 0;
    let text =
        |seed, len| Vec::from_iter(prompt(seed, len).into_iter().map(|token| token.max(1)).chain([END]));
    let rig = Rig::limited(true, Limits { slots: Some(SlotLimits { most: 5, ..SLOTS }), ..LIMITS });
    let cached = |prompt: &[u32], follows_tool| {
        let draw = Draw { shares_prefix: true, follows_tool, end_tokens: vec![END], ..draw(prompt, 1) };
        let batch = rig.one(prompt, Goal::Draw(draw));
        assert_eq!(rest(&batch, 0), Rig::limited(false, MODELS[1]).alone(prompt, 1));
        batch.cached_tokens(0) / PAGE_TOKENS
    };
    let asked = [text(1, 140), text(2, 130)].concat();
    let mut steps = asked.clone();
    assert_eq!(cached(&asked, false), 0);
    for step in 0..12 {
        steps.extend(text(10 + step, 63));
        assert_eq!(cached(&steps, true), 4 + step as usize);
    }
    // The template now leaves out the reasoning of those steps.
    assert_eq!(cached(&[asked, text(3, 100)].concat(), false), 4);
    assert_eq!(cached(&[text(1, 140), text(4, 130)].concat(), false), 2);
}
