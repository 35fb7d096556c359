//! Cases for the sampling op. A seed gives every back end the same noise, so draws must be equal.

use pewter_graph::{DType, Rows, Sampling, Shape, Step, Token};

use crate::harness::random::{Random, matrix};
use crate::harness::{Case, TABLE_ROWS, steps};

/// Every mix of filters, under a few seeds each.
fn filtered() -> Vec<Sampling> {
    let mut all = vec![Sampling::greedy()];
    for temperature in [0.3, 4.0] {
        for top_k in [0, 1, 3, 40, 700, 100_000] {
            for (top_p, min_p) in [(1.0, 0.0), (0.5, 0.0), (1.0, 0.7), (0.8, 0.3)] {
                all.push(Sampling { temperature, top_k, top_p, min_p, ..Sampling::greedy() });
            }
        }
    }
    all
}

fn adjusted(vocabulary: usize) -> Vec<Sampling> {
    let mut random = Random(3);
    let mut all = Vec::new();
    for temperature in [0.0, 1.0] {
        let base = Sampling { temperature, ..Sampling::greedy() };
        let recent: Vec<Token> =
            (0..2 * vocabulary.min(1500)).map(|_| Token::Id(random.below(vocabulary) as u32)).collect();
        let sparse =
            (0..vocabulary.div_ceil(32)).map(|_| (random.bits() & random.bits() & random.bits()) as u32);
        let mask = Some(sparse.collect());
        let both =
            Sampling { recent: recent.clone(), repeat_penalty: 0.7, frequency_penalty: -1.0, ..base.clone() };
        all.extend([
            Sampling { recent: recent.clone(), repeat_penalty: 1.7, ..base.clone() },
            Sampling { recent: recent.clone(), repeat_penalty: 0.6, presence_penalty: -0.5, ..base.clone() },
            Sampling { repeat_from: recent.len() / 2, count_from: 1, ..both.clone() },
            Sampling { count_from: recent.len() / 2, ..both },
            Sampling { recent, frequency_penalty: -1.5, ..base.clone() },
            Sampling { bias: vec![(vocabulary as u32 - 1, 30.0), (2, -1e9)], ..base.clone() },
            Sampling { mask, top_k: 5, ..base.clone() },
            Sampling { mask: Some(vec![0; vocabulary.div_ceil(32)].into()), ..base },
        ]);
    }
    all
}

fn drawing(settings: Vec<Sampling>, seeds: u64) -> Vec<Step> {
    let mut random = Random(4);
    let step = |_| {
        let sampling = settings.iter().map(|one| Sampling { seed: random.bits(), ..one.clone() }).collect();
        Step { sampling, ..steps(&[&[settings.len()]]).remove(0) }
    };
    (0..seeds).map(step).collect()
}

fn case(name: &str, vocabulary: usize, steps: Vec<Step>) -> Case {
    let case = Case::new(format!("sampling: {name} over {vocabulary}"), steps, |g, _| {
        let logits = g.input(Shape::new(Rows::Outputs, &[vocabulary]));
        Ok(vec![g.sample(logits)?])
    });
    case.input_scale(10.0)
}

pub fn filters(vocabulary: usize, seeds: u64) -> Case {
    case("filters", vocabulary, drawing(filtered(), seeds))
}

pub fn sampling() -> Vec<Case> {
    let mut fed_back = drawing(vec![Sampling::greedy(); 2], 3);
    for step in &mut fed_back[1..] {
        step.tokens = vec![Token::Sampled(1), Token::Sampled(0)];
        step.sampling[0] =
            Sampling { recent: vec![Token::Sampled(0)], presence_penalty: -50.0, ..Sampling::greedy() };
    }
    let two_kinds =
        || vec![Sampling::greedy(), Sampling { temperature: 1.0, top_k: 2, ..Sampling::greedy() }];
    vec![
        filters(37, 3),
        filters(5003, 1),
        case("penalties, bias and masks", 5003, drawing(adjusted(5003), 2)),
        case("ties", 5003, drawing(two_kinds(), 3))
            .edit_input(|logits| logits.iter_mut().for_each(|logit| *logit = logit.round())),
        case("NaN", 5003, drawing(two_kinds(), 1)).edit_input(|logits| logits[4000] = f32::NAN),
        case("infinity", 5003, drawing(two_kinds(), 1)).edit_input(|logits| logits[9000] = f32::INFINITY),
        Case::new("sampled tokens feed the next step", fed_back, |g, random| {
            let table = g.weight(matrix(random, DType::F32, TABLE_ROWS, TABLE_ROWS));
            let rows = g.embed(table)?;
            let logits = g.select_outputs(rows)?;
            Ok(vec![g.sample(logits)?, rows])
        }),
    ]
}
