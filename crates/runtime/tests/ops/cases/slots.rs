//! The cases of states that are kept in slots, and of the other ops that came with them.

use pewter_graph::blocks::quantize;
use pewter_graph::{
    Activation, Attention, Builder, CacheKind, DType, Delta, Function, Keys, Norm, Rope, RopePairs, Rows,
    Sampling, Scan, ScanSizes, Shape, SlotCopy, Step, Token,
};

use super::decoder::{input, linear, norm, rope, strided_input};
use crate::harness::random::{matrix, vector};
use crate::harness::{Case, TABLE_ROWS, steps};

/// Each sequence moves to another slot before every other step, and has mrope_positions that differ in each axis.
fn moving(schedule: &[&[usize]]) -> Vec<Step> {
    let (mut steps, mut slots) = (steps(schedule), [0, 1, 2, 3]);
    for (number, step) in steps.iter_mut().enumerate() {
        for segment in &mut step.segments {
            let slot = &mut slots[segment.slot.unwrap() as usize];
            if number % 2 == 1 {
                step.copies.push(SlotCopy { from: *slot, to: *slot ^ 4 });
                *slot ^= 4;
            }
            let positions = segment.position as u32..(segment.position + segment.len) as u32;
            (segment.slot, segment.mrope_positions) =
                (Some(*slot), positions.map(|at| [at / 7, at % 5, 3 * at]).collect());
        }
    }
    steps
}

/// With a `kernel_size` of 0, it has no convolution.
fn delta([heads, key_heads, size, kernel_size]: [usize; 4], tiled: bool, schedule: &[&[usize]]) -> Case {
    let name = format!("gated delta {heads}/{key_heads} of {size}, a kernel of {kernel_size}, tiled {tiled}");
    Case::new(name, moving(schedule), |g: &mut Builder, random| {
        let channels = (2 * key_heads + heads) * size;
        let mut qkv = strided_input(g, &[channels])?;
        if kernel_size > 0 {
            let weight = g.weight(matrix(random, DType::F32, channels, kernel_size));
            qkv = g.causal_conv(qkv, weight, None, true)?;
        }
        let delta = Delta {
            qkv,
            z: input(g, &[heads * size]),
            a: strided_input(g, &[heads])?,
            b: input(g, &[heads]),
            // Slow enough for the first token to count at the last.
            rate: g.weight(vector(random, heads).map(|x| -0.02 * x.abs())?),
            a_bias: g.weight(vector(random, heads).map(|x| 4.0 * x - 4.0)?),
            norm: g.weight(vector(random, size)),
            eps: 1e-4,
            heads,
            size,
            key_heads,
            tiled,
            state: g.slot_state(Delta::state_bytes(heads, size))?,
        };
        Ok(vec![g.gated_delta(delta)?])
    })
}

fn scan([heads, head_dim, groups, state_size]: [usize; 4], schedule: &[&[usize]]) -> Case {
    let sizes = ScanSizes { heads, head_dim, groups, state_size };
    Case::new(format!("a selective scan of {sizes:?}"), moving(schedule), |g, random| {
        let scan = Scan {
            xbc: input(g, &[sizes.channels()]),
            z: strided_input(g, &[sizes.width()])?,
            dt: strided_input(g, &[heads])?,
            rate: g.weight(vector(random, heads).map(|x| -0.05 * x.abs())?),
            dt_bias: g.weight(vector(random, heads).map(|x| 4.0 * x - 4.0)?),
            skip: g.weight(vector(random, heads)),
            sizes,
            state: g.slot_state(sizes.state_bytes())?,
        };
        Ok(vec![g.selective_scan(scan)?])
    })
}

fn convolution([channels, kernel_size]: [usize; 2], bias: bool, silu: bool, schedule: &[&[usize]]) -> Case {
    Case::new(
        format!("a causal convolution of {channels} by {kernel_size}"),
        moving(schedule),
        |g, random| {
            let (x, weight) =
                (strided_input(g, &[channels])?, g.weight(matrix(random, DType::F16, channels, kernel_size)));
            let bias = bias.then(|| g.weight(vector(random, channels)));
            Ok(vec![g.causal_conv(x, weight, bias, silu)?])
        },
    )
}

/// A layer with a ring, and one that reads it for the outputs alone.
fn ring([heads, kv_heads, head_dim]: [usize; 3], window: usize, mut steps: Vec<Step>) -> Case {
    for step in steps.iter_mut().skip(1) {
        // A run long enough for a tile, and single rows.
        step.outputs = (0..step.tokens.len() as u32).filter(|row| row % 17 < 11 || row % 17 == 13).collect();
    }
    Case::new(format!("a ring of {window} for {heads}/{kv_heads} of {head_dim}"), steps, |g, random| {
        let axes = Some((0..head_dim / 8).map(|pair| pair as u8 % 3).collect());
        let rope = Rope { axes, ..rope(RopePairs::Halves, head_dim / 8, 1.0) };
        let [q, k, v, later] = [heads, kv_heads, kv_heads, heads].map(|heads| input(g, &[heads, head_dim]));
        let (k, q, state) = (g.rope(k, &rope)?, g.rope(q, &rope)?, g.ring_state(kv_heads, head_dim, window)?);
        g.cache_write(k, v, state)?;
        let own = g.attention(q, state, 0.2, Some(window))?;
        let later = g.select_outputs(later)?;
        let later = norm(g, random, later)?;
        let later = g.rope(later, &rope)?;
        Ok(vec![own, g.attention(later, state, 0.2, Some(window))?])
    })
}

/// A sequence's source comes with its first tokens, and is then read for all tokens and for the outputs alone.
fn cross_attention([heads, kv_heads, head_dim]: [usize; 3], len: usize) -> Case {
    let mut steps = moving(&[&[1], &[1, 70], &[1, 1], &[3, 1, 2], &[1], &[4]]);
    for step in &mut steps {
        step.source =
            step.segments.iter().find(|segment| segment.position == 0).and_then(|segment| segment.slot);
        step.outputs.retain(|row| row % 3 != 1);
    }
    Case::new(format!("a source of {len} for {heads}/{kv_heads} of {head_dim}"), steps, |g, _| {
        let [k, v] = [(); 2].map(|()| g.input(Shape::new(Rows::Source(len), &[kv_heads, head_dim])));
        let (q, state) = (
            input(g, &[heads, head_dim]),
            g.cache_state(kv_heads, [head_dim; 2], CacheKind::Source { len })?,
        );
        g.cache_write(k, v, state)?;
        let all = g.attention_with(Attention::new(q, Keys::Cached(state), 0.5))?;
        let wanted = g.select_outputs(q)?;
        Ok(vec![all, g.attention_with(Attention::new(wanted, Keys::Cached(state), 0.5))?])
    })
}

/// Only every other step has one.
fn product_of_a_source(len: usize) -> Case {
    let mut steps = steps(&[&[1], &[2], &[20], &[1]]);
    steps.iter_mut().step_by(2).for_each(|step| step.source = Some(0));
    Case::new(format!("a product of a source of {len}"), steps, |g, random| {
        let x = g.input(Shape::new(Rows::Source(len), &[64]));
        Ok(vec![linear(g, random, x, DType::F16, 40, true)?])
    })
}

fn host_rows(dtype: DType, width: usize) -> Case {
    Case::new(
        format!("rows of {width} {dtype} from the host"),
        steps(&[&[1], &[5, 2], &[70]]),
        |g, random| {
            let table = g.weight(matrix(random, dtype, TABLE_ROWS, width));
            let rows = g.host_rows(table)?;
            Ok(vec![g.map(Function::Copy, &[rows])?])
        },
    )
}

/// Once by itself, and once scaled.
fn normed_sums(width: usize) -> Case {
    Case::new(format!("normed sums of {width}"), steps(&[&[1], &[3], &[70]]), |g, random| {
        let (x, residual, scale) =
            (strided_input(g, &[width])?, input(g, &[width]), g.weight(vector(random, width)));
        let sum = g.norm(x, Norm { shift: Some(residual), ..Norm::rms(Some(scale), 0.1) })?;
        let next = g.norm(sum, Norm { shift: Some(x), ..Norm::rms(Some(scale), 0.1) })?;
        Ok(vec![sum, g.map(Function::Scale(0.7), &[next])?])
    })
}

/// Each step goes on from what the one before drew, which has not been read yet.
fn host_rows_of_draws() -> Case {
    let mut steps = steps(&[&[3, 2], &[1, 1], &[1, 1], &[1, 1]]);
    for (number, step) in steps.iter_mut().enumerate() {
        step.sampling = vec![Sampling::greedy(); step.outputs.len()];
        if number > 0 {
            step.tokens = vec![Token::Sampled(0), Token::Sampled(1)];
        }
    }
    Case::new("rows from the host for drawn tokens", steps, |g, random| {
        let table = g.weight(matrix(random, DType::F32, TABLE_ROWS, 32));
        let rows = g.host_rows(table)?;
        let logits = g.select_outputs(rows)?;
        Ok(vec![logits, g.sample(logits)?])
    })
}

pub fn slots() -> Vec<Case> {
    // Segments shorter than the convolution, a fresh sequence among older ones, and more than a batch of the scan.
    let mixed: &[&[usize]] = &[&[1], &[2, 37], &[1, 1, 1], &[1, 2, 16], &[1, 1], &[1, 0, 1], &[5]];
    let wrapping: &[&[usize]] = &[&[70, 3], &[88, 1], &[1, 1], &[87, 60], &[8], &[1, 1]];
    vec![
        delta([4, 2, 128, 4], true, mixed),
        delta([18, 9, 32, 2], false, mixed),
        delta([2, 1, 32, 0], false, mixed),
        scan([6, 48, 2, 96], mixed),
        convolution([1100, 4], true, true, mixed),
        convolution([12, 3], false, false, mixed),
        convolution([8, 1], true, false, &mixed[..3]),
        ring([4, 2, 32], 40, moving(wrapping)),
        ring([1, 1, 96], 5, moving(&wrapping[..3])).cache_type(DType::Q8_0),
        // Long enough to be split, and it ends within a page.
        cross_attention([2, 1, 64], 300),
        cross_attention([1, 1, 32], 3).cache_type(DType::Q8_0),
        product_of_a_source(6),
        product_of_a_source(70),
        Case::new("rows by position, also past the table's end", steps(&[&[3, 1], &[1, 9]]), |g, random| {
            let table = g.weight(matrix(random, DType::F16, 7, 40));
            Ok(vec![g.embed_positions(table)?])
        }),
        Case::new("a product and its activation", steps(&[&[1], &[3], &[70]]), |g, random| {
            let x = input(g, &[64]);
            let product = linear(g, random, x, DType::F16, 40, true)?;
            Ok(vec![g.map(Function::Activate(Activation::Gelu), &[product])?])
        }),
        host_rows(DType::Q4_0, 96),
        host_rows(DType::Q6_K, 256),
        host_rows(DType::BF16, 32),
        // Its rows come as whole blocks, though a converted matrix is otherwise repacked.
        Case::new("rows of a converted table from the host", steps(&[&[5, 2]]), |g, random| {
            let table = g.weight(quantize(&matrix(random, DType::F32, TABLE_ROWS, 96), DType::Q4_0)?);
            let rows = g.host_rows(table)?;
            Ok(vec![g.map(Function::Copy, &[rows])?])
        }),
        host_rows_of_draws(),
        normed_sums(1100),
        Case::new("a product that gates an input", steps(&[&[1], &[3], &[70]]), |g, random| {
            let (x, up) = (input(g, &[64]), strided_input(g, &[40])?);
            let gate = linear(g, random, x, DType::F16, 40, false)?;
            Ok(vec![g.gated(gate, up, Activation::GeluTanh)?])
        }),
    ]
}

/// Those of Qwen3.5 4B, Nemotron 3 Nano, Gemma 4 E4B and Whisper large.
pub fn real_dimensions() -> Vec<Case> {
    let long: &[&[usize]] = &[&[200, 20], &[1], &[1, 1], &[8]];
    let wrapping: &[&[usize]] = &[&[512, 20], &[500], &[100], &[1, 1], &[8], &[1]];
    vec![
        delta([32, 16, 128, 4], true, long),
        delta([3, 1, 96, 4], false, long),
        scan([64, 64, 8, 128], long),
        scan([4, 80, 1, 32], long),
        ring([8, 2, 256], 512, moving(wrapping)),
        ring([2, 1, 512], 512, moving(wrapping)),
        cross_attention([20, 20, 64], 1500),
        host_rows(DType::Q4_K, 10_752),
        normed_sums(2560),
    ]
}
