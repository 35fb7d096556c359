//! A short step gives each token the bits that steps of one token give.

use std::sync::Arc;

use pewter_graph::{Activation, DType, EXACT_TOKENS, Norm, Rope, RopePairs};

use super::fast::matrix;
use super::*;

fn bits(values: Vec<f32>) -> Vec<u32> {
    values.into_iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect()
}

/// Feeds the rows of `x` in steps of these lengths.
fn feed(cpu: &Cpu, graph: &Graph, x: &[f32], lens: &[usize]) -> Vec<u32> {
    let tokens = lens.iter().sum();
    let (mut program, width) = (poisoned(cpu, graph, &step(0, tokens)), x.len() / tokens);
    let (mut position, mut results) = (0, Vec::new());
    for &len in lens {
        let rows = &x[position * width..][..len * width];
        results.extend(run_on(&mut *program, graph, &step(position, len), &[rows]));
        position += len;
    }
    bits(results)
}

/// Each length from 2 to [`EXACT_TOKENS`] in turn, until there are at least `tokens`.
fn short_steps(tokens: usize) -> Vec<usize> {
    let round: Vec<usize> = (2..=EXACT_TOKENS).collect();
    round.repeat(tokens.div_ceil(round.iter().sum()))
}

/// After a prompt of `depth` tokens, compares short steps on several threads with single ones on one.
#[track_caller]
fn check(what: &str, graph: &Graph, width: usize, depth: usize, tokens: usize) {
    let prompt = if depth > 0 { vec![depth] } else { vec![] };
    let short = short_steps(tokens);
    let single = vec![1; short.iter().sum()];
    let x = Random(11).values((depth + single.len()) * width);
    for (one, many) in fast_paths(1).iter().zip(&fast_paths(3)) {
        let expected = feed(one, graph, &x, &[&prompt[..], &single].concat());
        assert!(!expected.contains(&u32::MAX), "{what} on {} is NaN", one.name());
        for (cpu, lens) in [(one, &short), (many, &short), (many, &single)] {
            let found = feed(cpu, graph, &x, &[&prompt[..], lens].concat());
            assert!(found == expected, "{what} on {} threads of {}", cpu.threads(), cpu.name());
        }
    }
}

#[test]
fn products_of_every_weight_type() {
    let mut random = Random(12);
    for dtype in DType::WEIGHTS {
        let columns = if dtype.is_quantized() { 1280 } else { 1301 };
        // A bias that is not F32 takes a product off the plain path.
        for (rows, bias_type) in [(75, DType::F32), (75, DType::F16), (3, DType::F16)] {
            let graph = graph(|b| {
                let bytes = pewter_graph::blocks::Random(13).matrix_bytes(bias_type, 1, rows);
                let bias = b.weight(Weight::new("bias", bias_type, &[rows], Arc::new(bytes), 0)?);
                let (x, weight) =
                    (input(b, &[columns]), matrix(b, dtype, [rows, columns], || random.bits() as u8));
                b.linear(x, weight, Some(bias))
            });
            check(&format!("{rows} rows of {dtype} plus {bias_type}"), &graph, columns, 0, 1);
        }
    }
}

#[test]
fn norms_rope_and_activations() {
    let graph = graph(|b| {
        let (x, scale) = (input(b, &[47, 70]), weight(b, &[70], &Random(14).values(70)));
        let y = b.rms_norm(x, scale, 1e-5)?;
        let y = b.rope(y, &Rope::new(Random(15).values(35).into(), RopePairs::Halves, 1.0))?;
        let y = b.gated(y, x, Activation::Silu)?;
        let y = b.norm(y, Norm { centred: true, ..Norm::rms(Some(scale), 1e-5) })?;
        let y = b.gated(y, x, Activation::GeluTanh)?;
        b.add(x, y)
    });
    check("a chain of row ops", &graph, 47 * 70, 0, 1);
}

/// The input holds the queries, then the keys, then the values.
fn attention([heads, kv_heads, head_dim]: [usize; 3], window: Option<usize>, dtype: DType) -> Graph {
    let graph = graph(|b| {
        let (x, state) = (input(b, &[heads + 2 * kv_heads, head_dim]), b.kv_state(kv_heads, head_dim)?);
        let (q, k) = (b.slice(x, 1, 0..heads)?, b.slice(x, 1, heads..heads + kv_heads)?);
        let v = b.slice(x, 1, heads + kv_heads..heads + kv_heads + kv_heads)?;
        b.cache_write(k, v, state)?;
        b.attention(q, state, 1.0, window)
    });
    graph.with_cache_type(dtype).unwrap()
}

#[test]
fn attention_at_any_depth() {
    // The steps cross the end of a page and of a span, and so does the start of each window.
    for (dims, window, depth) in [
        ([7, 1, 32], None, 0),
        ([10, 10, 32], Some(5), 110),
        ([6, 2, 64], Some(250), 360),
        ([1, 1, 32], None, 2290),
        ([2, 1, 24], None, 240),
    ] {
        for dtype in [DType::F16, DType::Q8_0].into_iter().filter(|dtype| dims[2] % dtype.block_len() == 0) {
            let (what, width) = (format!("{dims:?} of {dtype}"), (dims[0] + 2 * dims[1]) * dims[2]);
            check(&what, &attention(dims, window, dtype), width, depth, if depth == 0 { 140 } else { 35 });
        }
    }
}

#[test]
fn a_nan_does_not_reach_the_tokens_before_it() {
    let mut x = Random(16).values(EXACT_TOKENS * 96);
    *x.last_mut().unwrap() = f32::NAN;
    for dtype in [DType::F16, DType::Q8_0] {
        let graph = attention([1, 1, 32], None, dtype);
        for cpu in fast_paths(1) {
            assert_eq!(feed(&cpu, &graph, &x, &[EXACT_TOKENS]), feed(&cpu, &graph, &x, &[1; EXACT_TOKENS]));
        }
    }
}
