//! Models that a GPU cannot hold, or the host either.

use std::num::NonZeroUsize;

use pewter_engine::{Bytes, Engine, LoadOptions, TextModel, TextOptions, describe};
use pewter_runtime::{Devices, Options};
use pewter_testing::fixture;

use crate::reference::Reference;
use crate::slots::request;
use crate::{Device, software_tier};

#[test]
fn the_cpu_decodes_what_has_spilled_and_for_a_prompt_it_passes_through_the_gpu() {
    for (file, name, is_quantized) in
        [("families/qwen3_moe.gguf", "qwen3_moe", true), ("gguf/llama.gguf", "llama", false)]
    {
        let Some(Device { options, .. }) = Device::gpu(software_tier(name)) else { return };
        let (path, expected) = (fixture(file), Reference::read(name));
        let within = |gpu_memory: Option<u64>| LoadOptions {
            runtime: Options {
                device: "gpu,cpu".parse().unwrap(),
                gpu_memory: gpu_memory.map(Bytes),
                // With so slow a CPU, streaming pays for these prompts.
                threads: Some(NonZeroUsize::MIN),
                devices: Devices::private(),
                ..options.clone()
            },
            context: NonZeroUsize::new(expected.tokens.len() + 1),
            ..Default::default()
        };
        let load =
            |limit| (TextModel::load(&path, &within(Some(limit)), &TextOptions::default()).unwrap(), limit);
        let needed = describe(&path, &within(None)).unwrap().needs.unwrap().fits[0].needed_bytes;
        let mut models = (1..needed / 30_000).map(|step| load(needed - 30_000 * step));
        let (model, limit) = models.find(|(model, _)| model.engine().device().contains(" + cpu")).unwrap();
        // So the second passes through the buffers of the first.
        let share = describe(&path, &within(Some(limit))).unwrap().needs.unwrap().cpu_share.unwrap();
        assert!(share.ends_with("of 2 of its 2 layers"), "{share}");
        let (engine, counters) = (model.engine(), || model.engine().gpus()[0].counters());
        let brought = || counters().copied_bytes + counters().wrapped_bytes;

        let loaded = brought();
        let mut request = request(&expected.tokens);
        (request.logprobs, request.max_tokens) = (Some(20), Some(1));
        let mut reply = model.generate(&request).unwrap();
        reply.by_ref().for_each(|piece| drop(piece.unwrap()));
        let streamed = brought();
        let logits = engine.logits(&expected.tokens, Some(NonZeroUsize::MIN)).unwrap();
        assert!(loaded < streamed && brought() == streamed && counters().memory_bytes <= limit, "{name}");

        let errors = expected.compare(&logits, engine.vocabulary());
        assert!(errors.are_within_limits(is_quantized), "{name}: {errors}");
        let last = &logits[logits.len() - engine.vocabulary()..];
        let total = last.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let likeliest = reply.take_logprobs().remove(0).top;
        assert_eq!(likeliest.len(), 20);
        for one in likeliest {
            // The CPU rounds the input of a quantised matrix to 8 bits.
            let limit = if is_quantized { 0.05 } else { 0.01 };
            assert!((one.logprob - (last[one.token as usize] - total)).abs() < limit, "{name}: {one:?}");
        }
    }
}

#[test]
fn weights_that_the_host_has_no_room_for_are_read_from_their_file_with_the_same_bits() {
    for file in ["families/qwen3_moe.gguf", "families/deepseek_v3.gguf", "gguf/llama-mixed.gguf", "llama"] {
        let (path, tokens) = (fixture(file), Vec::from_iter(40..80));
        let within = |memory: Option<u64>| LoadOptions {
            runtime: Options {
                memory: memory.map(Bytes),
                devices: Devices::private(),
                ..Device::cpu().options
            },
            context: NonZeroUsize::new(tokens.len()),
            ..Default::default()
        };
        let logits = |memory| {
            let engine = Engine::load(&path, &within(memory))?;
            [None, Some(NonZeroUsize::MIN)]
                .map(|step| engine.logits(&tokens, step))
                .into_iter()
                .collect::<Result<Vec<_>, _>>()
        };
        let described = describe(&path, &within(None)).unwrap();
        let (needed, expected) = (described.needs.unwrap().fits[0].needed_bytes, logits(None).unwrap());
        let weights = pewter_formats::Checkpoint::open(&path)
            .unwrap()
            .summary()
            .bytes_by_type
            .iter()
            .map(|(_, bytes)| bytes)
            .sum::<u64>();
        for lacking in [weights / 20, weights / 2] {
            assert!(logits(Some(needed - lacking)).unwrap() == expected, "{file} without {lacking}");
            let share = describe(&path, &within(Some(needed - lacking))).unwrap().needs.unwrap().cpu_share;
            assert!(share.unwrap().contains("read from its file"), "{file}");
        }
        let refusal = logits(Some((needed - weights) / 2)).unwrap_err().to_string();
        assert!(refusal.contains("--memory"), "{refusal}");
    }
}
