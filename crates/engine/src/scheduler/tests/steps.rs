//! How sequences are cut into steps.

use super::*;

#[test]
fn running_ahead_equals_step_by_step_and_stops_at_the_limit() {
    let (ahead, plain) = (Rig::new(true), Rig::new(false));
    let reply = ahead.alone(&prompt(1, 50), 40);
    assert_eq!(reply.len(), 40);
    assert_eq!(reply, plain.alone(&prompt(1, 50), 40));
    for (rig, steps_ahead) in [(ahead, 39), (plain, 0)] {
        rig.assert_idle();
        let steps = &rig.log.lock().unwrap().steps;
        assert_eq!(steps.len(), 40);
        assert_eq!(steps.iter().filter(|step| step.tokens == [Token::Sampled(0)]).count(), steps_ahead);
    }
}

#[test]
fn the_device_has_a_step_whenever_one_of_many_readers_has_a_token() {
    let rig = Rig::new(true);
    let batches = Vec::from_iter((0..32).map(|seed| rig.share(&prompt(seed, 10), 50)));
    for batch in batches.iter().cycle().take(32 * 49) {
        next(batch, 0).unwrap();
        let log = rig.log.lock().unwrap();
        assert_eq!((log.steps.len(), log.steps[log.waits].segments.len()), (log.waits + 1, 32));
    }
}

#[test]
fn each_draw_follows_from_everything_before_it() {
    let rig = Rig::new(true);
    let mut tokens = prompt(2, 60);
    for drawn in rig.alone(&tokens, 12) {
        assert_eq!(rig.alone(&tokens, 1), [drawn]);
        tokens.push(drawn);
    }
}

#[test]
fn a_long_prompt_goes_in_chunks_with_one_output_and_pools_grow_once_for_it() {
    let rig = Rig::new(true);
    rig.alone(&prompt(3, 1100), 2);
    let log = rig.log.lock().unwrap();
    let shapes: Vec<_> = log.steps.iter().map(|step| (step.tokens.len(), step.outputs.clone())).collect();
    assert_eq!(shapes, [(512, vec![]), (512, vec![]), (76, vec![75]), (1, vec![0])]);
    assert_eq!(log.reserved_pages, [1100usize.div_ceil(PAGE_TOKENS)]);
}

#[test]
fn packed_sequences_equal_each_alone() {
    let prompts = [prompt(4, 3), prompt(5, 600), prompt(6, 64), prompt(7, 1)];
    for asynchronous in [false, true] {
        let rig = Rig::new(asynchronous);
        let batch = rig.start(&prompts, 20, &[]);
        let packed: Vec<Vec<u32>> = (0..prompts.len()).map(|member| rest(&batch, member)).collect();
        drop(batch);
        assert!(rig.log.lock().unwrap().steps.iter().any(|step| step.segments.len() == prompts.len()));
        assert_eq!(packed, prompts.each_ref().map(|prompt| rig.alone(prompt, 20)));
        rig.assert_idle();
    }
}

#[test]
fn replies_taken_in_turn_equal_each_alone() {
    let rig = Rig::new(true);
    let prompts = [prompt(8, 60), prompt(9, 5)];
    let batches = prompts.clone().map(|prompt| rig.start(&[prompt], 30, &[]));
    let mut replies = [Vec::new(), Vec::new()];
    for turn in 0..200 {
        let which = (split_mix(0, turn) % 2) as usize;
        replies[which].extend(next(&batches[which], 0));
    }
    assert_eq!(replies, prompts.map(|prompt| rig.alone(&prompt, 30)));
}

#[test]
fn an_end_token_or_a_drop_leaves_nothing_behind() {
    let rig = Rig::new(true);
    let whole = rig.alone(&prompt(10, 9), 20);
    let end = whole.iter().position(|&token| token == whole[5]).unwrap();
    assert_eq!(rest(&rig.start(&[prompt(10, 9)], 20, &[BROKEN_TOKEN, whole[5]]), 0), whole[..=end]);
    rig.assert_idle();
    assert_eq!(next(&rig.start(&[prompt(10, 9)], 20, &[]), 0), Some(whole[0]));
    rig.assert_idle();
    assert_eq!(rig.alone(&prompt(10, 9), 20), whole);
}

#[test]
fn a_rewound_sequence_equals_a_fresh_one() {
    let rig = Rig::new(true);
    let tokens = prompt(11, 100);
    let goal = || Goal::Draw(Draw { until: 110, ..Draw::default() });
    let batch = Batch::open(&rig.scheduler, 1, STEP_TOKENS);
    batch.feed(0, &tokens, goal());
    let fresh = rest(&batch, 0);
    batch.rewind(60);
    batch.feed(0, &tokens[60..], goal());
    assert_eq!(rest(&batch, 0), fresh);
}

#[test]
fn lost_work_is_an_error_that_names_the_stage() {
    let rig = Rig::new(true);
    rig.log.lock().unwrap().lose_wait = Some(3);
    let batch = rig.start(&[prompt(12, 10)], 20, &[]);
    assert!(next(&batch, 0).is_some() && next(&batch, 0).is_some());
    let message = batch.next(0).unwrap_err().to_string();
    assert!(message.contains("decoding at position 11") && message.contains("work was lost"), "{message}");
    assert_eq!(next(&batch, 0), None);
    assert!(rig.scheduler.lock().lost);
    drop(batch);
    rig.assert_idle();
}

#[test]
fn a_value_that_is_not_finite_is_an_error_for_its_own_sequence() {
    let rig = Rig::new(true);
    let broken = vec![1, 2, BROKEN_TOKEN];
    let batch = rig.start(&[broken.clone(), prompt(13, 5)], 4, &[]);
    let message = batch.next(0).unwrap_err().to_string();
    assert!(message.contains("not finite") && message.contains("prefill of positions 0 to 2"), "{message}");
    assert_eq!(rest(&batch, 1), rig.alone(&prompt(13, 5), 4));

    let batch = Batch::open(&rig.scheduler, 1, 1);
    batch.feed(0, &broken, Goal::Rows { kind: Kind::Logits, positions: 0..3, rows_per_step: 1 });
    let message = batch.finish().unwrap_err().to_string();
    assert!(message.contains("not finite") && message.contains("decoding at position 2"), "{message}");
}
