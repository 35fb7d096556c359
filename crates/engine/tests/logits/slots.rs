//! Models that keep state in slots, in each of the scheduler's ways with a sequence.

use std::num::NonZeroUsize;

use pewter_engine::{Bytes, Engine, LoadOptions, Prompt, Request, TextModel, TextOptions};
use pewter_runtime::{Options, Tier};
use pewter_testing::fixture;

use crate::Device;
use crate::reference::Reference;

const FAMILIES: [&str; 2] = ["qwen3_5", "gemma4"];
const REPLY_TOKENS: usize = 12;

pub fn request(tokens: &[u32]) -> Request {
    let mut request = Request::new(Prompt::Tokens(tokens.into()));
    (request.max_tokens, request.logprobs, request.sampling.temperature) =
        (Some(REPLY_TOKENS), Some(0), Some(0.0));
    request
}

pub fn prompt(seed: u32, len: u32) -> Vec<u32> {
    (0..len).map(|at| 20 + (at * at + 37 * seed * (at + 1)) % 283).collect()
}

impl Device {
    /// Starts all replies at once, and holds each against the logits of its tokens in one pass, which other tests
    /// hold against transformers. Returns how many tokens of each prompt were cached.
    fn check_replies(&self, model: &TextModel, plain: &Engine, prompts: &[Vec<u32>]) -> Vec<usize> {
        let replies = Vec::from_iter(prompts.iter().map(|prompt| model.generate(&request(prompt)).unwrap()));
        let check = |(mut reply, prompt): (pewter_engine::Reply, &Vec<u32>)| {
            reply.by_ref().for_each(|piece| drop(piece.unwrap()));
            let logits = plain.logits(&[prompt, reply.tokens()].concat(), None).unwrap();
            let (rows, recorded) =
                (logits.chunks(plain.vocabulary()).skip(prompt.len() - 1), reply.take_logprobs());
            assert!(!recorded.is_empty());
            for (row, entry) in rows.zip(recorded) {
                let expected =
                    row[entry.chosen.token as usize] - row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
                assert!(
                    (entry.chosen.logprob - expected).abs() < 0.02,
                    "{}: {entry:?} {expected}",
                    self.label
                );
            }
            reply.cached_tokens()
        };
        replies.into_iter().zip(prompts).map(check).collect()
    }

    fn check_sharing(&self) {
        for family in FAMILIES {
            let (model, plain) = (self.load(&fixture(family)), Device::cpu().load(&fixture(family)));
            let run = |prompts: &[Vec<u32>]| self.check_replies(&model, plain.engine(), prompts);
            let after = |start: &[u32], seed: u32| [start, &prompt(seed, 30)].concat();
            let first = prompt(1, 150);
            assert_eq!(run(&[first.clone(), prompt(2, 3), prompt(3, 70)]), [0; 3], "{family}");
            assert_eq!(
                run(&[after(&first, 4), first.clone()]),
                [128; 2],
                "{family}: the next turn, and a retry"
            );
            // The first to part at a place leaves a snapshot there.
            assert_eq!(run(&[after(&first[..70], 5)]), [0], "{family}");
            assert_eq!(run(&[after(&first[..70], 6)]), [64], "{family}");
            assert_eq!(model.engine().stats().slots_in_use, 0, "{family}");

            let (expected, _others) =
                (Reference::read(family), [7, 8].map(|seed| model.generate(&request(&prompt(seed, 40)))));
            let logits = model.engine().logits(&expected.tokens, NonZeroUsize::new(9)).unwrap();
            let errors = expected.compare(&logits, model.engine().vocabulary());
            assert!(errors.are_within_limits(false), "{family} beside others: {errors}");
        }
    }
}

#[test]
fn cpu() {
    Device::cpu().check_sharing();
}

#[test]
fn gpu() {
    Device::gpu(Tier::Matrix).inspect(Device::check_sharing);
}

#[test]
fn replies_that_memory_cannot_hold_together_take_turns() {
    let Some(gpu) = Device::gpu(Tier::Matrix) else { return };
    for family in FAMILIES {
        let options = |gpu_memory| LoadOptions {
            runtime: Options {
                gpu_memory,
                devices: pewter_runtime::Devices::private(),
                ..gpu.options.clone()
            },
            context: NonZeroUsize::new(192),
            ..Default::default()
        };
        let needs = pewter_engine::describe(&fixture(family), &options(None)).unwrap().needs.unwrap();
        let least = Some(Bytes(needs.fits[0].needed_bytes));
        let model = TextModel::load(&fixture(family), &options(least), &TextOptions::default()).unwrap();
        let prompts = Vec::from_iter((0..5).map(|seed| prompt(seed, 60)));
        gpu.check_replies(&model, Device::cpu().load(&fixture(family)).engine(), &prompts);
        assert!(Some(Bytes(model.engine().gpus()[0].counters().memory_bytes)) <= least, "{family}");
    }
}
