//! Replies of a model with a recurrent state and a ring are those that it gives alone, whatever they share.

use super::*;

pub const SLOTS: SlotLimits = SlotLimits { most: 100, longest_segment: 128 - WINDOW, rewinds: 0 };

fn rigs(slots: SlotLimits, pages: usize) -> [Rig; 2] {
    [false, true]
        .map(|asynchronous| Rig::limited(asynchronous, Limits { slots: Some(slots), pages, ..LIMITS }))
}

fn continued(start: &[u32], seed: u64, len: usize) -> Vec<u32> {
    [start, &prompt(seed, len)].concat()
}

/// Checks a reply that uses the cache, and says how much it found there.
fn cached(rig: &Rig, prompt: &[u32]) -> usize {
    let batch = rig.share(prompt, 6);
    assert_eq!(rest(&batch, 0), rig.alone(prompt, 6));
    batch.cached_tokens(0)
}

#[test]
fn a_batch_gives_the_same_replies_with_any_number_of_slots_and_pages() {
    let prompts = [1, 2, 60, 150, 300].map(|len| prompt(len as u64, len));
    for (most, pages, preempts) in [(100, 1000, false), (2, 1000, true), (100, 7, true)] {
        for rig in rigs(SlotLimits { most, ..SLOTS }, pages) {
            let batch = rig.start(&prompts, 70, &[]);
            let replies = Vec::from_iter((0..prompts.len()).map(|member| rest(&batch, member)));
            drop(batch);
            assert_eq!(replies, prompts.each_ref().map(|prompt| rig.alone(prompt, 70)));
            assert!(preempts || rig.stats().preemptions == 0);
            let steps = std::mem::take(&mut rig.log.lock().unwrap().steps);
            assert!(steps.iter().all(|step| step.needs().slots <= most));
            assert_eq!(rig.stats().slots_in_use, 0);
        }
    }
}

#[test]
fn a_paused_reply_gives_its_slot_away_and_goes_on_unharmed() {
    for rig in rigs(SlotLimits { most: 2, ..SLOTS }, 1000) {
        let prompts = [100, 140, 80].map(|len| prompt(len as u64, len));
        let batches = prompts.each_ref().map(|prompt| rig.share(prompt, 60));
        let firsts = batches.each_ref().map(|batch| next(batch, 0).unwrap());
        assert!(rig.stats().preemptions > 0);
        for ((prompt, batch), first) in prompts.iter().zip(batches).zip(firsts) {
            assert_eq!([vec![first], rest(&batch, 0)].concat(), rig.alone(prompt, 60));
        }
        rig.assert_idle();
    }
}

#[test]
fn the_next_turn_starts_from_a_snapshot_near_the_end_of_the_last() {
    for rig in rigs(SLOTS, 1000) {
        let first = prompt(1, 3 * PAGE_TOKENS + 5);
        assert_eq!(cached(&rig, &first), 0);
        // As when a template drops the opening of the reply's reasoning.
        let second = continued(&first[..first.len() - 7], 2, 2 * PAGE_TOKENS);
        assert_eq!(cached(&rig, &second), 2 * PAGE_TOKENS);
        assert_eq!(cached(&rig, &second), 4 * PAGE_TOKENS);
        assert_eq!(rig.stats().slots_in_use, 0);
    }
}

#[test]
fn a_place_where_prompts_part_gets_a_snapshot() {
    for rig in rigs(SLOTS, 1000) {
        let system = prompt(1, 2 * PAGE_TOKENS + 9);
        let found = [2, 3, 4].map(|seed| cached(&rig, &continued(&system, seed, 150)));
        assert_eq!(found, [0, 0, 2 * PAGE_TOKENS]);
    }
}

#[test]
fn requests_that_come_together_compute_their_prefix_once() {
    for rig in rigs(SLOTS, 1000) {
        let prompts = [2, 3, 4].map(|seed| continued(&prompt(1, 5 * PAGE_TOKENS), seed, 100));
        let batches = prompts.each_ref().map(|prompt| rig.share(prompt, 6));
        let replies = batches.each_ref().map(|batch| rest(batch, 0));
        assert_eq!(rig.stats().prompt_tokens, 5 * PAGE_TOKENS as u64 + 300);
        assert_eq!(replies, prompts.each_ref().map(|prompt| rig.alone(prompt, 6)));
    }
}

#[test]
fn the_longest_unused_snapshot_goes_first() {
    for rig in rigs(SlotLimits { most: 3, ..SLOTS }, 1000) {
        let found = [1, 2, 1, 3, 1, 2].map(|seed| cached(&rig, &prompt(seed, 100)) > 0);
        // Checking a reply takes a second slot, so only one snapshot outlasts it.
        assert_eq!(found, [false; 6]);
    }
    for rig in rigs(SlotLimits { most: 4, ..SLOTS }, 1000) {
        let found = [1, 2, 1, 3, 1, 2].map(|seed| cached(&rig, &prompt(seed, 100)) > 0);
        assert_eq!(found, [false, false, true, false, true, false]);
    }
}

#[test]
fn a_device_with_room_for_few_slots_runs_the_replies_in_turn() {
    for rig in rigs(SLOTS, 1000) {
        rig.log.lock().unwrap().room =
            Some(Capacity { tokens: STEP_TOKENS, outputs: 9, pages: 99, slots: 2 });
        let prompts = [80, 90, 100, 110].map(|len| prompt(len as u64, len));
        let batches = prompts.each_ref().map(|prompt| rig.share(prompt, 20));
        for (prompt, batch) in prompts.iter().zip(batches) {
            assert_eq!(rest(&batch, 0), rig.alone(prompt, 20));
        }
    }
}

#[test]
fn a_rewound_sequence_is_fed_again() {
    for rig in rigs(SLOTS, 1000) {
        let (start, end) = (prompt(1, 90), prompt(2, 5));
        let (whole, batch) = ([&start[..], &end].concat(), rig.one(&continued(&start, 3, 20), Goal::Cache));
        batch.finish().unwrap();
        batch.rewind(start.len());
        batch.feed(0, &end, Goal::Draw(draw(&whole, 9)));
        assert_eq!(rest(&batch, 0), rig.alone(&whole, 9));
    }
}

#[test]
fn a_snapshot_from_a_failed_step_is_not_kept() {
    for rig in rigs(SLOTS, 1000) {
        let prompt = prompt(1, 100);
        rig.log.lock().unwrap().lose_wait = Some(2);
        assert!(rig.share(&prompt, 6).finish().is_err());
        assert_eq!(cached(&rig, &prompt), 0);
        assert_eq!(rig.stats().slots_in_use, 0);
    }
}
