//! Each op on values that can be worked out on paper.

use std::f32::consts::{FRAC_PI_2, FRAC_PI_6, LN_2};

use pewter_graph::{Activation, Attention, CacheKind, DType, Function, Keys, Rope, RopePairs};

use super::*;

#[track_caller]
fn check(graph: &Graph, step: &Step, inputs: &[&[f32]], expected: &[f32]) {
    for cpu in all_paths() {
        assert_close(&cpu, &run(&cpu, graph, step, inputs), expected);
    }
}

#[test]
fn embed_and_select_outputs() {
    let graph = graph(|b| {
        let table = weight(b, &[3, 2], &[0., 1., 10., 11., 20., 21.]);
        let x = b.embed(table)?;
        b.select_outputs(x)
    });
    let step = Step { tokens: [2, 0, 1].map(Token::Id).into(), outputs: vec![2, 0], ..step(0, 3) };
    check(&graph, &step, &[], &[10., 11., 20., 21.]);
    check(&graph, &Step { outputs: Vec::new(), ..step }, &[], &[]);
}

#[test]
fn copy_of_a_narrowed_transposed_view() {
    let graph = graph(|b| {
        let x = input(b, &[2, 3]);
        let x = b.slice(x, 2, 1..3)?;
        b.transpose(x, 1, 2)
    });
    let x: Vec<f32> = (0..12u8).map(f32::from).collect();
    check(&graph, &step(0, 2), &[&x], &[1., 4., 2., 5., 7., 10., 8., 11.]);
}

#[test]
fn results_and_views_of_weights_are_stored_side_by_side() {
    let graph = graph(|b| {
        let (x, table) =
            (b.input(pewter_graph::Shape::fixed(&[2, 2])), weight(b, &[2, 2], &[1., 2., 3., 4.]));
        let whole = b.empty(DType::F32, &[2, 3])?;
        let (left, right, doubled) = (b.slice(whole, 1, 0..2)?, b.slice(whole, 1, 2..3)?, b.add(x, x)?);
        b.store(doubled, left)?;
        let last_row = b.slice(table, 0, 1..2)?;
        b.transpose(last_row, 0, 1).and_then(|column| b.store(column, right))?;
        Ok(whole)
    });
    assert_eq!(graph.nodes().len(), 2);
    check(&graph, &step(0, 1), &[&[5., 6., 7., 8.]], &[10., 12., 3., 14., 16., 4.]);
}

#[test]
fn rms_norm_over_the_innermost_dimension() {
    let graph = graph(|b| {
        let (x, weight) = (input(b, &[2, 2]), weight(b, &[2], &[2., -3.]));
        b.rms_norm(x, weight, 11.0)
    });
    // The mean squares are 25 and 5, so the divisors are 6 and 4.
    check(&graph, &step(0, 1), &[&[1., 7., 3., -1.]], &[1. / 3., -3.5, 1.5, 0.75]);
}

#[test]
fn linear_with_a_bias_on_strided_rows() {
    let graph = graph(|b| {
        let x = input(b, &[3]);
        let x = b.slice(x, 1, 1..3)?;
        let (matrix, bias) =
            (weight(b, &[3, 2], &[1., 2., 3., 4., 5., 6.]), weight(b, &[3], &[0.5, 0., -1.]));
        b.linear(x, matrix, Some(bias))
    });
    check(&graph, &step(0, 2), &[&[f32::NAN, 1., -1., f32::NAN, 10., 1.]], &[-0.5, -1., -2., 12.5, 34., 55.]);
}

#[test]
fn gated_silu() {
    let graph = graph(|b| {
        let (gate, up) = (input(b, &[5]), input(b, &[5]));
        b.gated(gate, up, Activation::Silu)
    });
    // The sigmoid of ln 3 is 3/4.
    let ln_3 = 3f32.ln();
    check(&graph, &step(0, 1), &[&[0., ln_3, -ln_3, 1e6, -1e6], &[4.; 5]], &[0., 3. * ln_3, -ln_3, 4e6, 0.]);
}

#[test]
fn add_and_mul() {
    for (op, expected) in [(Function::Add, [7., -1.]), (Function::Mul, [10., -12.])] {
        let graph = graph(|b| {
            let (x, y) = (input(b, &[2]), input(b, &[2]));
            b.map(op, &[x, y])
        });
        check(&graph, &step(0, 1), &[&[2., 3.], &[5., -4.]], &expected);
    }
}

#[test]
fn rope_turns_pairs_and_leaves_the_rest() {
    // At position 3 the first pair makes a quarter turn and the second three.
    for (pairs, expected) in
        [(RopePairs::Halves, [-6., 8., 2., -4., 5., 6.]), (RopePairs::Adjacent, [-4., 2., 8., -6., 5., 6.])]
    {
        let graph = graph(|b| {
            let x = input(b, &[2, 6]);
            b.rope(x, &Rope::new([FRAC_PI_6, FRAC_PI_2].into(), pairs, 2.0))
        });
        check(&graph, &step(3, 1), &[&[1., 2., 3., 4., 5., 6.].repeat(2)], &expected.repeat(2));
    }
}

fn attention(heads: usize, kv_heads: usize, scale: f32, window: Option<usize>) -> Graph {
    graph(|b| {
        let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| input(b, &[heads, 8]));
        let state = b.kv_state(kv_heads, 8)?;
        b.cache_write(k, v, state)?;
        b.attention(q, state, scale, window)
    })
}

/// A head of 8 equal elements for each value.
fn heads(values: &[f32]) -> Vec<f32> {
    values.iter().flat_map(|&value| [value; 8]).collect()
}

#[test]
fn attention_is_causal_and_keeps_to_its_window() {
    // The weights are 1, 2 and 4.
    let (q, k, v) = (heads(&[1.; 3]), heads(&[0., 1., 2.]), heads(&[3., 6., 12.]));
    for (window, expected) in [(None, [3., 5., 9.]), (Some(2), [3., 5., 10.]), (Some(1), [3., 6., 12.])] {
        check(&attention(1, 1, 2f32.ln() / 8.0, window), &step(0, 3), &[&q, &k, &v], &heads(&expected));
    }
}

/// Runs one head of three tokens, with a value of 16 elements, over a cache and over tensors. Without settings the weights
/// are 1, 2 and 4, and the values 3, 6 and 12.
fn check_settings(settings: impl Fn(&mut Builder, Attention) -> Attention, expected: [f32; 3]) {
    let wide = |values: [f32; 3]| heads(&values.map(|value| [value; 2]).concat());
    let (q, k, v) = (heads(&[1.; 3]), heads(&[0., 1., 2.]), wide([3., 6., 12.]));
    for is_cached in [true, false] {
        let graph = graph(|b| {
            let [q, k, v] = [8, 8, 16].map(|size| match is_cached {
                true => input(b, &[1, size]),
                false => b.input(Shape::fixed(&[1, 1, 3, size])),
            });
            let mut keys = Keys::Tensors { k, v, mask: None };
            if is_cached {
                let state = b.cache_state(1, [8, 16], CacheKind::Pages)?;
                b.cache_write(k, v, state)?;
                keys = Keys::Cached(state);
            }
            let op = settings(b, Attention::new(q, keys, LN_2 / 8.0));
            b.attention_with(op)
        });
        check(&graph, &step(0, 3), &[&q, &k, &v], &wide(expected));
    }
}

#[test]
fn attention_that_is_not_causal_looks_both_ways() {
    check_settings(|_, op| op, [9.; 3]);
    check_settings(|_, op| Attention { window: Some(2), ..op }, [5., 9., 10.]);
    check_settings(|_, op| Attention { window: Some(2), causal: true, ..op }, [3., 5., 10.]);
}

#[test]
fn a_sink_takes_its_share_and_is_not_capped() {
    let with_sink = |b: &mut Builder, op: Attention| {
        let sinks = Some(b.weight(Weight::from_f32("sinks", &[1], &[LN_2]).unwrap()));
        Attention { causal: true, sinks, ..op }
    };
    // Its weight is 2.
    check_settings(with_sink, [3. / 3., 15. / 5., 63. / 9.]);
    // Scores far past the cap become ln 3, so the weights are 1, 3 and 3.
    let capped =
        |b: &mut Builder, op| Attention { scale: 10.0, logit_cap: Some(3f32.ln()), ..with_sink(b, op) };
    check_settings(capped, [3. / 3., 21. / 6., 57. / 9.]);
}

#[test]
fn a_cap_is_a_tanh() {
    // The tanh of ln 2 is 3/5, and that of ln 4 is 15/17.
    let [second, third] = [3. / 5., 15. / 17.].map(f32::exp);
    let mean = (3. + 6. * second + 12. * third) / (1. + second + third);
    check_settings(|_, op| Attention { logit_cap: Some(1.0), ..op }, [mean; 3]);
}

#[test]
fn every_token_sees_all_of_its_source() {
    let graph = graph(|b| {
        let (q, state) = (input(b, &[1, 8]), b.cache_state(1, [8; 2], CacheKind::Source { len: 3 })?);
        let [k, v] = [(); 2].map(|()| b.input(Shape::new(Rows::Source(3), &[1, 8])));
        b.cache_write(k, v, state)?;
        b.attention_with(Attention::new(q, Keys::Cached(state), LN_2 / 8.0))
    });
    // The weights are 1, 2 and 4, and then equal.
    let (q, k, v) = (heads(&[1., 0.]), heads(&[0., 1., 2.]), heads(&[3., 6., 12.]));
    check(&graph, &Step { source: Some(0), ..in_a_slot(step(0, 2)) }, &[&q, &k, &v], &heads(&[9., 7.]));
}

fn in_a_slot(mut step: Step) -> Step {
    step.segments[0].slot = Some(0);
    step
}

#[test]
fn a_causal_convolution_starts_from_zeros_and_weighs_its_own_token_last() {
    let graph = graph(|b| {
        let (x, weight) =
            (input(b, &[8]), b.weight(Weight::from_f32("weight", &[8, 3], &[100., 10., 1.].repeat(8))?));
        let bias = b.weight(Weight::from_f32("bias", &[8], &[0.5; 8])?);
        b.causal_conv(x, weight, Some(bias), false)
    });
    check(&graph, &in_a_slot(step(0, 4)), &[&heads(&[1., 2., 3., 4.])], &heads(&[1.5, 12.5, 123.5, 234.5]));
}

#[test]
fn neighbouring_query_heads_share_a_kv_head_of_clamped_f16() {
    let (q, k, v) = (heads(&[1.; 6]), heads(&[1e6, -1e6, 0.]), heads(&[2049., 1e6, -1e6]));
    let expected = heads(&[2048., 2048., 65504., 65504., -65504., -65504.]);
    check(&attention(6, 3, 1.0, None), &step(0, 1), &[&q, &k, &v], &expected);
}

#[test]
fn sequences_keep_to_their_own_pages() {
    let segments = vec![
        Segment { len: 70, position: 0, pages: vec![3, 0], ..Segment::default() },
        Segment { len: 2, position: 0, pages: vec![1], ..Segment::default() },
    ];
    let step = Step { segments, ..step(0, 72) };
    // With equal scores each result is the mean of the values so far.
    let values: Vec<f32> = (0..70u8).chain([200, 100]).map(f32::from).collect();
    let means: Vec<f32> = (0..70u8).map(|last| f32::from(last) / 2.0).chain([200., 150.]).collect();
    let zeros = heads(&[0.; 72]);
    check(&attention(1, 1, 1.0, None), &step, &[&zeros, &zeros, &heads(&values)], &heads(&means));
}
