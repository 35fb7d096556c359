use pewter_graph::{Sampled, Sampling};

use super::*;
use crate::sample::Sampler;

fn draw(logits: &[f32], sampling: &Sampling) -> Sampled {
    Sampler::default().draw(logits, sampling, &[Sampled { token: 1, logprob: 0.0 }])
}

/// How often each token is drawn, over many seeds.
fn shares<const N: usize>(weights: [f32; N], sampling: Sampling) -> [f32; N] {
    const DRAWS: u64 = 10_000;
    let mut shares = [0.0; N];
    for seed in 0..DRAWS {
        let token = draw(&weights.map(f32::ln), &Sampling { seed, ..sampling.clone() }).token;
        shares[token as usize] += 1.0 / DRAWS as f32;
    }
    shares
}

#[test]
fn draws_follow_the_filtered_softmax() {
    let plain = || Sampling { temperature: 1.0, ..Sampling::greedy() };
    for (sampling, expected) in [
        (plain(), [1., 4., 2., 2., 7.]),
        (Sampling { temperature: 0.5, ..plain() }, [1., 16., 4., 4., 49.]),
        (Sampling { temperature: 1e-45, ..plain() }, [0., 0., 0., 0., 1.]),
        (Sampling { top_k: 2, ..plain() }, [0., 4., 0., 0., 7.]),
        (Sampling { top_k: 3, ..plain() }, [0., 4., 2., 2., 7.]),
        (Sampling { top_p: 0.0, ..plain() }, [0., 0., 0., 0., 1.]),
        (Sampling { top_p: 0.6, ..plain() }, [0., 4., 0., 0., 7.]),
        (Sampling { top_p: 0.7, ..plain() }, [0., 4., 2., 2., 7.]),
        (Sampling { top_p: 0.6, top_k: 2, ..plain() }, [0., 0., 0., 0., 1.]),
        (Sampling { top_p: 0.6, temperature: 0.5, ..plain() }, [0., 0., 0., 0., 1.]),
        (Sampling { min_p: 0.25, ..plain() }, [0., 4., 2., 2., 7.]),
        (Sampling { min_p: 0.25, temperature: 0.5, ..plain() }, [0., 16., 0., 0., 49.]),
        (Sampling { mask: Some([0b00101].into()), top_k: 4, ..plain() }, [1., 0., 2., 0., 0.]),
    ] {
        let (found, total) = (shares([1., 4., 2., 2., 7.], sampling.clone()), expected.iter().sum::<f32>());
        for (share, weight) in found.into_iter().zip(expected) {
            // Four standard errors.
            let tolerance = if weight == 0.0 { 0.0 } else { 0.02 };
            assert!((share - weight / total).abs() <= tolerance, "{found:?} with {sampling:?}");
        }
    }
}

#[test]
fn penalties_and_bias_shape_the_log_probability() {
    let sampling = Sampling {
        recent: vec![Token::Id(0), Token::Sampled(0), Token::Id(0)],
        repeat_penalty: 2.0,
        presence_penalty: 0.5,
        frequency_penalty: 0.25,
        bias: vec![(1, 5.75), (3, f32::NEG_INFINITY)],
        ..Sampling::greedy()
    };
    // These become 1, 3, 3 and nothing.
    let drawn = draw(&[4., -1., 3., 9.], &sampling);
    assert_eq!(drawn.token, 1);
    assert!((drawn.logprob + (2.0 + (-2f32).exp()).ln()).abs() < 1e-6, "{drawn:?}");
}

#[test]
fn each_penalty_starts_where_it_is_told_to() {
    let recent = [0, 1, 1].map(Token::Id).to_vec();
    let penalties = Sampling { recent, repeat_penalty: 2.0, frequency_penalty: 1.0, ..Sampling::greedy() };
    // The logits 8 and 10 become 4 and 4, then 7 and 3.
    for (repeat_from, count_from, gap) in [(0, 2, 0f32), (1, 0, 4.0)] {
        let drawn = draw(&[8., 10.], &Sampling { repeat_from, count_from, ..penalties.clone() });
        assert!(drawn.token == 0 && (drawn.logprob + (-gap).exp().ln_1p()).abs() < 1e-6, "{drawn:?}");
    }
}

#[test]
fn a_row_that_is_not_finite_draws_nothing() {
    let second_only = Sampling { mask: Some([0b10].into()), ..Sampling::greedy() };
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(draw(&[bad, 1.0], &second_only).token, Sampled::NOT_FINITE);
        assert_eq!(
            draw(&[1.0], &Sampling { bias: vec![(0, bad)], ..Sampling::greedy() }).token,
            Sampled::NOT_FINITE
        );
    }
    assert_eq!(draw(&[1.0], &second_only).token, Sampled::NOT_FINITE);
}

/// The definition, with a full sort.
fn draw_by_sorting(logits: &[f32], sampling: &Sampling) -> usize {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let top = logits[order[0]];
    let weight = |token: usize| (f64::from(logits[token] - top) / f64::from(sampling.temperature)).exp();
    if let Some(&kth) = order.get((sampling.top_k as usize).wrapping_sub(1)) {
        order.retain(|&token| logits[token] >= logits[kth]);
    }
    let total: f64 = order.iter().map(|&token| weight(token)).sum();
    let (mut kept, mut likelier) = (Vec::new(), 0.0);
    for equals in order.chunk_by(|&a, &b| logits[a] == logits[b]) {
        if likelier < f64::from(sampling.top_p) * total && weight(equals[0]) >= f64::from(sampling.min_p) {
            kept.extend(equals);
        }
        likelier += weight(equals[0]) * equals.len() as f64;
    }
    let score =
        |token: usize| logits[token] / sampling.temperature + Sampling::noise(sampling.seed, token as u32);
    kept.into_iter().max_by(|&a, &b| score(a).total_cmp(&score(b)).then(b.cmp(&a))).unwrap()
}

#[test]
fn large_rows_draw_what_a_full_sort_draws() {
    let (mut random, mut sampler) = (Random(1), Sampler::default());
    for case in 0..600 {
        let len = if case % 100 == 0 { 151_936 } else { random.pick(&[1, 33, 700, 5003]) };
        // A coarse grid makes many logits equal.
        let (spread, grid) = (random.pick(&[0.0, 2.0, 30.0]), random.pick(&[2.0, 1e5]));
        let logits: Vec<f32> =
            random.values(len).iter().map(|x| (x.powi(5) * spread * grid).round() / grid).collect();
        let sampling = Sampling {
            temperature: random.pick(&[0.2, 1.0, 3.0]),
            top_k: random.pick(&[0, 0, 1, 40, 700, 4000]),
            top_p: random.pick(&[1.0, 0.95, 0.31]),
            min_p: random.pick(&[0.0, 0.0, 0.05]),
            seed: u64::from(random.bits()) << 16,
            ..Sampling::greedy()
        };
        let drawn = sampler.draw(&logits, &sampling, &[]);
        assert_eq!(drawn.token as usize, draw_by_sorting(&logits, &sampling), "case {case}: {sampling:?}");
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        let expected = f64::from(logits[drawn.token as usize]) - total.ln();
        assert!((f64::from(drawn.logprob) - expected).abs() < 1e-5, "case {case}: {drawn:?}, not {expected}");
    }
}
