//! The calls of each family of ops that do not depend on a step.

// A list of ranges often has just one.
#![allow(clippy::single_range_in_vec_init)]

use pewter_graph::Function::{self, *};
use pewter_graph::{Activation, DType, Norm, RopePairs, Window};

use crate::harness::call::Values::{self, *};
use crate::harness::call::{Call, Operand, Output};
use crate::harness::draw::{Calls, Draw, Form, Grid, Path, Share};
use crate::harness::op::{Layout, Op, ada_layer_norm, layer_norm};

const LAYOUTS: [Layout; 2] = [Layout::TokensFirst, Layout::HeadsFirst];
const ACTIVATIONS: [Activation; 6] = {
    use Activation::*;
    [Silu, Gelu, GeluTanh, Sigmoid, Tanh, LeakyRelu(0.2)]
};
/// Those that the tensor library has.
const BLOCKS: [DType; 12] = {
    use DType::*;
    [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS]
};
/// Past two of the widest tiles: those of a software GPU, and of a real one.
const SIDE: [usize; 2] = [70, 530];
const DEPTH: [usize; 2] = [75, 300];
/// Past what a workgroup reads in one go.
const VECTOR: [usize; 2] = [2100, 9000];

/// Every pair of operand types on both paths, and on a software GPU every type on both.
const LIGHT: Grid = Grid { variants: 18, few: [&[0..6, 18..19], &[], &[], &[]], stresses: &[] };

fn map(draw: &mut Draw, function: Function) -> Call {
    let dims = [draw.batch(3), vec![draw.size([300, 5000])]].concat();
    let operand_count = function.operand_count();
    let ([first, other, third], keep_last) = (draw.types(), draw.path == Path::Vector);
    let mut shapes = vec![dims.clone()];
    shapes.extend((1..operand_count).map(|_| draw.narrowed(&dims, keep_last)));
    if draw.one_in(4) {
        shapes.reverse();
    }
    let operands =
        shapes.iter().zip([first, other, third]).map(|(dims, dtype)| Some(draw.input(dtype, dims)));
    let operands = Vec::from_iter(operands);
    let mut call = draw.call(Op::Map(function), operands, &dims, true);
    let is_fit = |x: &Operand| x.dims == dims && x.dtype == third && !x.is_weight && !x.strides.contains(&0);
    if call.operands[operand_count - 1].as_ref().is_some_and(is_fit) && draw.one_in(3) {
        call.output = Output::InPlace(operand_count - 1);
    }
    call
}

pub fn arithmetic(calls: &mut Calls) {
    for function in [Add, Mul, Scale(-1.7), AddScaled(0.3), AddProduct] {
        Grid { stresses: &[Huge, Tiny], ..LIGHT }.explore(calls, |draw| map(draw, function));
    }
}

pub fn activations(calls: &mut Calls) {
    let grid = Grid { variants: 6, few: [&[0..3], &[], &[], &[]], stresses: &[Wide, Huge, Tiny] };
    for activation in ACTIVATIONS {
        grid.explore(calls, |draw| map(draw, Activate(activation)));
        Grid { few: [&[3..6], &[], &[], &[]], ..grid }.explore(calls, |draw| map(draw, Gate(activation)));
    }
}

pub fn moves(calls: &mut Calls) {
    Grid { stresses: &[Huge, Tiny], ..LIGHT }.explore(calls, |draw| map(draw, Function::Copy));
    LIGHT.explore(calls, |draw| {
        let mut dims = [draw.batch(2), vec![draw.size([40, 600])]].concat();
        let (axis, mut operands, mut total) = (draw.below(dims.len()), Vec::new(), 0);
        for dtype in draw.types().into_iter().take(draw.count(3)) {
            dims[axis] = if axis == dims.len() - 1 { draw.size([40, 600]) } else { draw.count(4) };
            total += dims[axis];
            operands.push(Some(draw.input(dtype, &dims)));
        }
        dims[axis] = total;
        draw.call(Op::Concat { axis }, operands, &dims, true)
    });
    LIGHT.explore(calls, |draw| {
        let (outer, height, width) = (draw.batch(2), draw.length([9, 40]), draw.size([20, 140]));
        let x = draw.input(draw.types()[0], &[&outer[..], &[height, width]].concat());
        draw.call(Op::Upsample, vec![Some(x)], &[&outer[..], &[2 * height, 2 * width]].concat(), true)
    });
}

fn heads(layout: Layout, batch: &[usize], heads: usize, tokens: usize, size: usize) -> Vec<usize> {
    let middle = if layout == Layout::TokensFirst { [tokens, heads] } else { [heads, tokens] };
    [batch, &middle, &[size]].concat()
}

pub fn rotations(calls: &mut Calls) {
    for pairs in [RopePairs::Halves, RopePairs::Adjacent] {
        LIGHT.explore(calls, |draw| {
            let axes = Vec::from_iter((0..draw.count(3)).map(|_| 2 * draw.size([12, 40])));
            let (tokens, unturned) =
                (draw.length([9, 70]), if draw.one_in(2) { draw.size([9, 30]) } else { 0 });
            let (layout, batch, head_count) = (draw.pick(&LAYOUTS), draw.batch(1), draw.count(4));
            let dims = heads(layout, &batch, head_count, tokens, axes.iter().sum::<usize>() + unturned);
            let start = draw.pick(&[0.0, -3.5, 100_000.0]);
            let positions = (0..tokens * axes.len()).map(|index| start + (index * 7 % 23) as f32).collect();
            let x = draw.input(draw.types()[0], &dims);
            let op = Op::Rope { theta: draw.pick(&[1e4, 2000.0, 1e6]), axes, positions, pairs, layout };
            draw.call(op, vec![Some(x)], &dims, true)
        });
    }
}

pub fn embedding(calls: &mut Calls) {
    let lookup = |draw: &mut Draw, table: Operand| {
        let (rows, step) = (table.dims[0], draw.count(7));
        let ids =
            Vec::from_iter((0..draw.length([9, 300])).map(|index| (rows - 1 - index * step % rows) as u32));
        let dims = [ids.len(), table.dims[1]];
        draw.call(Op::Embedding { ids }, vec![Some(table)], &dims, false)
    };
    LIGHT.explore(calls, |draw| {
        let (dtype, dims) = (draw.types()[0], [draw.count(30), draw.size([300, 2100])]);
        let table =
            if draw.one_in(3) { Operand::dense(dtype, &dims).weight() } else { draw.input(dtype, &dims) };
        lookup(draw, table)
    });
    Grid { variants: 36, few: [&[0..12], &[], &[], &[]], stresses: &[] }.explore(calls, |draw| {
        let dtype = BLOCKS[(draw.variant + draw.variant / 12) % 12];
        lookup(draw, Operand::dense(dtype, &[11, 3 * dtype.block_len()]).weight())
    });
}

pub fn softmax(calls: &mut Calls) {
    let few: [&[_]; 4] = [LIGHT.few[0], &[6..9, 19..20], &[], &[]];
    Grid { few, stresses: &[Wide, Huge, Outlier, LargeMean, MinusInfinity], ..LIGHT }.explore(
        calls,
        |draw| {
            let mut dims = [draw.batch(2), vec![draw.size(VECTOR)]].concat();
            if draw.values == MinusInfinity {
                dims.insert(0, 3);
            }
            let x = draw.any(draw.types()[0], &dims);
            draw.call(Op::Softmax, vec![Some(x)], &dims, true)
        },
    );
}

const NORMS: Grid =
    Grid { few: [&[0..3, 18..19], &[3..6], &[], &[]], stresses: &[Huge, Tiny, Outlier, LargeMean], ..LIGHT };

pub fn norms(calls: &mut Calls) {
    let eps = 1e-5;
    let all = [[true, true], [false, false], [true, false], [false, true], [true, true]];
    for (norm, affine) in [
        (Norm::rms(None, eps), &[[true, false], [true, false], [false, false], [true, false], [true, false]]),
        (layer_norm(eps), &all),
        (ada_layer_norm(eps), &all.map(|[_, shift]| [true, shift])),
    ] {
        NORMS.explore(calls, |draw| {
            // Either a few long vectors, or many short ones, as in the norms of heads.
            let dims = match draw.one_in(2) {
                true => [draw.batch(2), vec![draw.size(VECTOR)]].concat(),
                false => vec![draw.length([5, 200]), draw.count(5), draw.size([70, 130])],
            };
            let [first, other, _] = draw.types();
            let mut operands = vec![Some(draw.input(first, &dims))];
            for present in draw.fixed(affine) {
                let dims = draw.narrowed(&dims, draw.path == Path::Vector);
                operands.push(present.then(|| draw.input(other, &dims)));
            }
            draw.call(Op::Norm(norm), operands, &dims, true)
        });
    }
}

pub fn group_norm(calls: &mut Calls) {
    NORMS.explore(calls, |draw| {
        let (groups, [first, other, _]) = (draw.count(3), draw.types());
        let channels = groups * draw.count(4);
        let mut dims = vec![draw.count(2), channels, draw.length([17, 150]), draw.size([33, 150])];
        if draw.path != Path::Vector && draw.one_in(3) {
            dims.truncate(1 + draw.count(2));
        }
        let mut operands = vec![Some(draw.input(first, &dims))];
        for present in draw.fixed(&[[true, true], [false, false], [true, true], [true, false], [false, true]])
        {
            operands.push(present.then(|| draw.input(other, &[channels])));
        }
        draw.call(Op::GroupNorm(groups, layer_norm(1e-6)), operands, &dims, true)
    });
}

const PRODUCT_STRESSES: &[Values] = &[Huge, Tiny, Outlier];

/// An addend as large as the product, so that neither hides the other's error.
fn addend(draw: &Draw, operand: Operand) -> Operand {
    operand.with(if draw.values == Outlier { Ordinary } else { draw.values })
}

pub fn gemm(calls: &mut Calls) {
    // Every pair of types, on both paths, with each of the four transpositions.
    let few: [&[_]; 4] = [&[0..6], &[], &[10..16, 20..21], &[1..4]];
    explore_gemm(calls, Grid { variants: 72, few, stresses: PRODUCT_STRESSES }, |draw| draw.size(SIDE));
}

pub fn gemm_of_one_row(calls: &mut Calls) {
    explore_gemm(
        calls,
        Grid { variants: 18, few: [&[1..4], &[], &[], &[]], stresses: PRODUCT_STRESSES },
        |_| 1,
    );
}

fn explore_gemm(calls: &mut Calls, grid: Grid, rows: fn(&mut Draw) -> usize) {
    grid.explore(calls, |draw| {
        let (batch, m, n) = (draw.batch(2), rows(draw), draw.size(SIDE));
        // Some kernels take only whole rounds along k.
        let k = draw.size(DEPTH).next_multiple_of(draw.fixed(&[1, 1, 64, 1, 1, 1]));
        gemm_of(draw, batch, [m, k, n])
    });
}

fn gemm_of(draw: &mut Draw, batch: Vec<usize>, [m, k, n]: [usize; 3]) -> Call {
    let [first, other, last] = draw.types();
    let shared = if batch.is_empty() || draw.one_in(3) { Vec::new() } else { draw.narrowed(&batch, false) };
    let [a_batch, b_batch] = if draw.one_in(3) { [&shared, &batch] } else { [&batch, &shared] };
    let a = draw.matrix(first, &[&a_batch[..], &[m, k]].concat(), draw.variant / 4 % 2 == 1);
    let b = draw.matrix(other, &[&b_batch[..], &[k, n]].concat(), draw.variant / 2 % 2 == 1);
    let b = b.with(if draw.one_in(3) { draw.values } else { Ordinary });
    let b = Operand { is_weight: draw.one_in(4), ..b };
    let dims = [&batch[..], &[m, n]].concat();
    let (alpha, beta) = (draw.pick(&[1.0, -0.75]), draw.pick(&[1.0, -2.5]));
    let (c, beta, in_place) = match draw.fixed(&["none", "broadcast", "in place", "unread", "none"]) {
        "none" => (None, 0.0, false),
        "broadcast" => {
            let dims = draw.narrowed(&dims, draw.path == Path::Vector);
            let c = draw.matrix(other, &dims, false);
            (Some(addend(draw, c)), beta, false)
        }
        "in place" => {
            let c = draw.matrix(last, &dims, false);
            (Some(addend(draw, c)), beta, true)
        }
        _ => (Some(draw.matrix(last, &dims, false).with(Poison)), 0.0, draw.one_in(2)),
    };
    let call = draw.call(Op::Gemm { alpha, beta }, vec![Some(a), Some(b), c], &dims, false);
    if in_place { Call { output: Output::InPlace(2), ..call } } else { call }
}

fn linear_of(draw: &mut Draw, outer: &[usize], weight: Operand) -> Call {
    let ([first, _, last], [n, k]) = (draw.types(), [weight.dims[0], weight.dims[1]]);
    let x = draw.matrix(first, &[outer, &[k]].concat(), false);
    let bias = draw.fixed(&[true, true, false, true, false]).then(|| draw.matrix(last, &[n], false));
    let bias = bias.map(|bias| addend(draw, bias));
    draw.call(Op::Linear, vec![Some(x), Some(weight), bias], &[outer, &[n]].concat(), false)
}

pub fn linear(calls: &mut Calls) {
    let few: [&[_]; 4] = [&[0..3], &[], &[6..9], &[]];
    Grid { variants: 18, few, stresses: PRODUCT_STRESSES }.explore(calls, |draw| {
        let (dtype, dims) = (draw.types()[1], [draw.size(SIDE), draw.size(DEPTH)]);
        let weight = if draw.one_in(3) {
            draw.matrix(dtype, &dims, false)
        } else {
            Operand::dense(dtype, &dims).weight()
        };
        let outer = [draw.batch(1), vec![draw.size(SIDE).max(5)]].concat();
        linear_of(draw, &outer, weight)
    });
}

/// These compile for each shape of the weight.
pub fn linear_of_few_rows(calls: &mut Calls) {
    let few: [&[_]; 4] = [&[0..3], &[3..6], &[], &[]];
    Grid { variants: 18, few, stresses: PRODUCT_STRESSES }.explore(calls, |draw| {
        let dims = draw.fixed(&[[72, 264], [37, 75], [8, 32], [5, 1], [136, 1056], [67, 333]]);
        let outer = draw.pick(&[&[1][..], &[], &[2], &[3], &[2, 2]]);
        linear_of(draw, outer, Operand::dense(draw.types()[1], &dims).weight())
    });
}

pub fn linear_of_blocks(calls: &mut Calls) {
    // Each 12 variants have every block type, with few rows and many by turns. `weight_types` has every
    // block type in every tier, on F32 activations.
    let has_matrices = matches!(calls.reach.form, Form::Matrix | Form::MatrixAsOnMetal);
    let is_software = calls.reach.form != Form::Cpu && calls.reach.share != Share::Roomy;
    let few: [&[_]; 4] = [&[0..4], &[4..7, 24..25], &[7..10, 13..14], &[10..13]];
    Grid { variants: 72, few, stresses: PRODUCT_STRESSES }.explore(calls, |draw| {
        let round = draw.variant / 12;
        let dtype = BLOCKS[(draw.variant + round * 11) % 12];
        let is_few = (draw.variant + round / 3).is_multiple_of(2) != has_matrices;
        let is_few = is_few && !(is_software && has_matrices);
        let rows = match (is_few, is_software) {
            (true, _) => draw.count(4),
            // The tile, and so the kernel, depends on them.
            (false, true) => draw.fixed(&[37, 5, 19]),
            (false, false) => draw.length([40, 300]).max(5),
        };
        let dims = [draw.fixed(&[40, 37, 136, 5, 67]), if dtype.block_len() == 32 { 160 } else { 512 }];
        linear_of(draw, &[rows], Operand::dense(dtype, &dims).weight())
    });
}

pub fn conv2d(calls: &mut Calls) {
    let few: [&[_]; 4] = [&[0..3], &[], &[3..6], &[14..15]];
    Grid { variants: 18, few, stresses: PRODUCT_STRESSES }.explore(calls, |draw| {
        let ([first, other, last], batch) = (draw.types(), draw.count(2));
        let (channels, filters) = (draw.size([9, 40]), draw.size([40, 270]));
        // The window and the stride select a kernel.
        let windows = [
            [3, 3, 1, 1],
            [3, 3, 2, 2],
            [2, 5, 3, 1],
            [1, 1, 1, 1],
            [4, 1, 1, 2],
            [2, 2, 2, 2],
            [7, 7, 2, 2],
        ];
        let [window_rows, window_columns, down_step, across_step] = draw.fixed(&windows);
        let (window, stride) = ([window_rows, window_columns], [down_step, across_step]);
        let [down, across] = [draw.length([9, 24]) | 1, draw.size([12, 40])];
        let [(rows, height), (columns, width)] = [(0, down), (1, across)].map(|(axis, results)| {
            let padded = (results - 1) * stride[axis] + window[axis] + draw.below(stride[axis]);
            let before = draw.below(4).min((padded - 1) / 2);
            let after = if draw.one_in(2) { draw.below(4).min((padded - 1) / 2) } else { before };
            ([before, after], padded - before - after)
        });
        let [x, weight] =
            [(first, [batch, channels, height, width]), (other, [filters, channels, window[0], window[1]])]
                .map(
                    |(dtype, dims)| {
                        if draw.one_in(3) { draw.input(dtype, &dims) } else { Operand::dense(dtype, &dims) }
                    },
                );
        let weight = Operand { is_weight: draw.one_in(2), ..weight };
        let bias =
            draw.fixed(&[true, true, false, true, false]).then(|| draw.matrix(last, &[filters], false));
        let operands = vec![Some(x), Some(weight), bias.map(|bias| addend(draw, bias))];
        let window = Window { stride, before: [rows[0], columns[0]], after: [rows[1], columns[1]] };
        draw.call(Op::Conv2d(window), operands, &[batch, filters, down, across], false)
    });
}

pub fn attention_over_tensors(calls: &mut Calls) {
    let few: [&[_]; 4] = [&[0..5], &[], &[1..2, 5..6], &[2..3]];
    explore_attention(calls, Grid { variants: 36, few, stresses: &[Wide, Tiny] }, |draw| {
        4 + draw.length([36, 270])
    });
}

pub fn attention_of_few_queries(calls: &mut Calls) {
    let few: [&[_]; 4] = [&[6..9], &[], &[], &[]];
    explore_attention(calls, Grid { variants: 18, few, stresses: &[Wide, Tiny] }, |draw| draw.count(4));
}

fn explore_attention(calls: &mut Calls, grid: Grid, queries: fn(&mut Draw) -> usize) {
    grid.explore(calls, |draw| {
        let ([first, other, last], layout, batch) = (draw.types(), draw.pick(&LAYOUTS), draw.batch(1));
        let sizes = [
            (16, 16),
            (5, 5),
            (64, 40),
            (19, 70),
            (8, 8),
            (3, 1),
            (128, 128),
            (67, 67),
            (256, 320),
            (131, 9),
        ];
        let ((size, value_size), kv_heads) = (draw.fixed(&sizes), draw.count(2));
        let (head_count, queries) = (kv_heads * draw.count(3), queries(draw));
        let keys = if draw.one_in(3) { queries } else { draw.length([70, 530]) };
        let q = draw.matrix(first, &heads(layout, &batch, head_count, queries, size), false);
        let k = draw.matrix(other, &heads(layout, &batch, kv_heads, keys, size), false);
        let value_type = if draw.path == Path::Mixed { last } else { other };
        let v = draw.matrix(value_type, &heads(layout, &batch, kv_heads, keys, value_size), false);
        let v = v.with(draw.pick(&[Ordinary, Huge]));
        let (causal, mask) = draw.fixed(&[
            (true, None),
            (false, Some(true)),
            (true, Some(false)),
            (false, None),
            (true, Some(true)),
            (false, Some(false)),
            (false, None),
        ]);
        let mask_dims = match mask {
            Some(true) if draw.one_in(3) => vec![keys],
            Some(true) => [&batch[..], &[keys]].concat(),
            _ => draw.narrowed(&[&batch[..], &[head_count, queries, keys]].concat(), false),
        };
        let mask_operand = mask.map(|_| draw.any(last, &mask_dims).with(Mask));
        let scale = draw.pick(&[None, Some(0.3), Some(-0.1)]);
        let op = Op::Attention { layout, scale, causal, padding: mask == Some(true) };
        let dims = heads(layout, &batch, head_count, queries, value_size);
        draw.call(op, vec![Some(q), Some(k), Some(v), mask_operand], &dims, false)
    });
}
