use pewter_graph::{Capacity, Result, Sampling, Segment, Step, Token};

use crate::assert_fails;

/// It fills [`CAPACITY`], its pages and a vocabulary of 10 exactly.
fn step() -> Step {
    Step {
        source: None,
        nodes: None,
        tokens: vec![Token::Id(0), Token::Id(9), Token::Sampled(1)],
        segments: vec![
            Segment { len: 2, position: 126, pages: vec![4, 0], ..Segment::default() },
            Segment { len: 1, position: 0, pages: vec![2], ..Segment::default() },
        ],
        outputs: vec![1, 2],
        sampling: vec![Sampling::greedy(); 2],
        copies: Vec::new(),
    }
}

const CAPACITY: Capacity = Capacity { tokens: 3, outputs: 2, pages: 5, slots: 0 };

fn validate(change: impl FnOnce(&mut Step)) -> Result<()> {
    let mut step = step();
    change(&mut step);
    step.validate(CAPACITY, Some(10), 2)
}

#[test]
fn a_step_knows_its_needs_and_positions() {
    assert_eq!(step().needs(), CAPACITY);
    let places: Vec<_> = step().positions().map(|(segment, position)| (segment.pages[0], position)).collect();
    assert_eq!(places, [(4, 126), (4, 127), (2, 0)]);
}

#[test]
fn a_step_may_go_up_to_every_limit() {
    validate(|_| {}).unwrap();
    validate(|step| step.sampling.clear()).unwrap();
    validate(|step| *step = Step::default()).unwrap();
}

#[test]
fn one_past_any_limit_is_refused() {
    assert_fails(validate(|step| step.tokens.push(Token::Id(0))), "is reserved");
    assert_fails(validate(|step| step.outputs.push(0)), "is reserved");
    assert_fails(validate(|step| step.segments[1].pages[0] = 5), "is reserved");
    assert_fails(validate(|step| step.segments[1].len = 2), "the segments hold 4 tokens");
    assert_fails(validate(|step| step.segments[0].position = 127), "does not fit its 2 pages");
    let empty = Segment { len: 0, position: 0, pages: vec![1], ..Segment::default() };
    assert_fails(validate(|step| step.segments.push(empty)), "a segment of 0 tokens");
    assert_fails(validate(|step| step.outputs[0] = 3), "output row 3");
    assert_fails(validate(|step| step.sampling.truncate(1)), "2 outputs but 1 sampling");
    assert_fails(validate(|step| step.tokens[0] = Token::Id(10)), "token id 10");
    assert_fails(validate(|step| step.tokens[0] = Token::Sampled(2)), "output row 2");
    assert_fails(validate(|step| step.sampling[1].recent.push(Token::Id(10))), "token id 10");
    assert_fails(validate(|step| step.sampling[1].recent.push(Token::Sampled(2))), "output row 2");
}

#[test]
fn noise_has_the_moments_of_a_gumbel_distribution() {
    let noise = (0..400u64).flat_map(|seed| (0..500).map(move |token| Sampling::noise(seed << 24, token)));
    let noise: Vec<f64> = noise.map(f64::from).collect();
    let mean = noise.iter().sum::<f64>() / noise.len() as f64;
    let variance = noise.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / noise.len() as f64;
    // Euler's constant and π²/6, each to about four standard errors.
    assert!((mean - 0.5772).abs() < 0.012 && (variance - 1.6449).abs() < 0.03, "{mean} {variance}");
}
