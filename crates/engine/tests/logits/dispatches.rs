//! How many kernels a step of each fixture starts. A node that no longer fuses changes no logit, so only this shows it.

use pewter_gpu::internals::{lower, pack_step};
use pewter_gpu::{Profile, Target};
use pewter_graph::{PAGE_TOKENS, Sampling, Segment, Step, Token};

use crate::cases;

const PROMPT: usize = 100;

/// The dispatches for one token after a prompt, and for that prompt.
fn expected(fixture: &str) -> [usize; 2] {
    match fixture {
        // Projections of one input take a dispatch more where their types do not go together.
        "llama-mixed.gguf" | "llama by MLX" => [18, 25],
        "qwen3_5 by MLX" => [27, 43],
        // Its scaled residuals are kernels of their own.
        "granite" => [22, 29],
        "granite-narrow.gguf" => [36, 53],
        _ if fixture.starts_with("smollm3-narrow") => [26, 43],
        _ if fixture.starts_with("qwen3_5") => [23, 37],
        _ if fixture.starts_with("gemma4") => [65, 84],
        _ => [16, 23],
    }
}

fn step(position: usize, len: usize) -> Step {
    let pages = (0..(position + len).div_ceil(PAGE_TOKENS) as u32).collect();
    Step {
        tokens: vec![Token::Id(0); len],
        segments: vec![Segment { len, position, pages, slot: Some(0), ..Segment::default() }],
        outputs: vec![len as u32 - 1],
        sampling: vec![Sampling::greedy()],
        ..Step::default()
    }
}

#[test]
fn a_token_and_a_prompt_take_as_many_dispatches_as_they_did() {
    let target = Target::new(&"apple-m1".parse::<Profile>().unwrap().caps(), None);
    let mut changed = Vec::new();
    for case in cases::safetensors().into_iter().chain(cases::gguf()).chain(cases::mlx()) {
        let graph = pewter_models::build(&pewter_models::open(&case.path).unwrap()).unwrap().graph;
        let dispatches = lower(&graph, &target).unwrap().dispatches;
        let count = |step: Step| {
            let sizes = pack_step(&step, &mut Vec::new());
            dispatches.iter().filter(|dispatch| !(dispatch.grid)(&sizes).contains(&0)).count()
        };
        let counts = [step(PROMPT, 1), step(0, PROMPT)].map(count);
        changed.extend((counts != expected(&case.name)).then_some((case.name, counts)));
    }
    assert!(changed.is_empty(), "{changed:?}");
}
