//! A real model on Apple Silicon's kernels, against transformers' greedy tokens from `tools/reference/oracle_greedy.py`.

use pewter_gpu::{Profile, Target, Tier};
use pewter_graph::{Backend, PAGE_TOKENS, Sampled, Sampling, Segment, Step, Token};
use pewter_msl::Executor;
use serde_json::{Value, from_value};

const PUBLISHED: (&str, &str) = ("smollm2", "bf16");
const Q4_K_M: (&str, &str) = ("gguf/smollm2-q4_k_m.gguf", "q4_k_m");
/// Equal tokens alone would let a small error pass.
const LOGPROB_LIMIT: f32 = 0.02;

/// Feeds the prompt in one step, and then up to `most_tokens` of the model's own draws.
fn check((file, name): (&str, &str), most_tokens: usize) {
    let target = Target::new(&"apple-m1".parse::<Profile>().unwrap().caps(), None);
    assert_eq!((target.tier, target.tuning.repack), (Tier::Matrix, false));
    let (Some(path), Some(executor)) = (pewter_testing::data(file), Executor::new(target, 32)) else {
        return;
    };
    let fixture = std::fs::read(pewter_testing::fixture("smollm2-greedy.json")).unwrap();
    let fixture: Value = serde_json::from_slice(&fixture).unwrap();
    let [prompt, expected] = [&fixture["prompt"], &fixture[name]["tokens"]]
        .map(|ids| from_value::<Vec<u32>>(ids.clone()).unwrap());
    let logprobs: Vec<f32> = from_value(fixture[name]["logprobs"].clone()).unwrap();
    let expected = &expected[..most_tokens.min(expected.len())];

    let model = pewter_models::build(&pewter_models::open(&path).unwrap()).unwrap();
    let mut program = executor.compile(&model.graph).unwrap();
    let (mut tokens, mut position) = (Vec::from_iter(prompt.into_iter().map(Token::Id)), 0);
    let mut draws: Vec<Sampled> = Vec::new();
    while draws.len() < expected.len() {
        let len = tokens.len();
        let pages = (0..(position + len).div_ceil(PAGE_TOKENS) as u32).collect();
        let segments = vec![Segment { len, position, pages, ..Segment::default() }];
        let (outputs, sampling) = (vec![len as u32 - 1], vec![Sampling::greedy()]);
        let step = Step { tokens, segments, outputs, sampling, ..Step::default() };
        program.reserve(step.needs()).unwrap();
        if position == 0 {
            program.poison().unwrap();
        }
        program.submit(&step, &[model.sampled]).unwrap();
        draws.push(bytemuck::pod_read_unaligned(&program.wait().unwrap()[0]));
        (tokens, position) = (vec![Token::Sampled(0)], position + len);
    }

    assert_eq!(Vec::from_iter(draws.iter().map(|draw| draw.token)), expected);
    let errors =
        Vec::from_iter(draws.iter().zip(logprobs).map(|(draw, expected)| (draw.logprob - expected).abs()));
    assert!(errors.iter().all(|&error| error <= LOGPROB_LIMIT), "{errors:?}");
    let (templates, largest) = (executor.templates_run(), errors.into_iter().fold(0.0, f32::max));
    println!("{name}: {} tokens, log-probabilities within {largest:.4}, on {templates:?}", draws.len());
    for template in ["linear_matrix", "attention_matrix", "matvec", "attention_decode", "sample"] {
        assert!(templates.contains(template), "{template} never ran");
    }
}

#[test]
fn as_q4_k_m() {
    check(Q4_K_M, 8);
}

#[test]
#[ignore = "takes minutes"]
fn whole_replies() {
    check(PUBLISHED, usize::MAX);
    check(Q4_K_M, usize::MAX);
}
