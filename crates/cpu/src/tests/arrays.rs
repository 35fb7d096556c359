//! The ops that do not depend on a step, against the reference, in random types and layouts.

use pewter_graph::{Activation, DType, Function, Norm, RopePairs, Window};

use super::direct::Case;
use super::fast::matrix;

pub const ACTIVATIONS: [Activation; 6] = [
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Sigmoid,
    Activation::Tanh,
    Activation::LeakyRelu(0.2),
];

/// Calls `check` with `count` differently seeded cases for each of `shapes`.
fn cases<T: Copy>(shapes: &[T], count: usize, check: impl Fn(Case, T)) {
    for (seed, &shape) in (1u64..).zip(shapes.iter().cycle().take(count * shapes.len())) {
        check(Case::new(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)), shape);
    }
}

#[test]
fn maps() {
    use Function::*;
    let functions = [Copy, Copy, Copy, Scale(-1.5), Add, Mul, AddScaled(0.3), AddProduct, Clamp, Rsqrt(0.1)];
    let activated = ACTIVATIONS.into_iter().flat_map(|activation| [Activate(activation), Gate(activation)]);
    let functions: Vec<_> = functions.into_iter().chain(activated).collect();
    cases(&functions, 5, |mut case, function| {
        let dims = case.random.pick(&[&[1][..], &[1031], &[19, 523], &[2, 3, 5, 7], &[2, 17, 2, 33, 2]]);
        let mut operands: Vec<_> = (1..function.operand_count()).map(|_| case.broadcast(dims)).collect();
        let (whole, at) = (case.any(dims), case.random.bits() as usize % function.operand_count());
        operands.insert(at, whole);
        let result = case.b.map(function, &operands).unwrap();
        case.compare(result, 0, Some(whole));
    });
}

fn norm(case: &mut Case, centred: bool, mut part: impl FnMut(&mut Case) -> pewter_graph::Tensor) -> Norm {
    let (scale, shift) = (case.maybe(&mut part), case.maybe(&mut part));
    Norm { centred, eps: 1e-5, scale, scale_offset: case.random.pick(&[0.0, 1.0]), shift }
}

const VECTORS: [&[usize]; 5] = [&[1], &[37], &[3, 5, 18], &[70, 131], &[2, 4500]];

#[test]
fn norms() {
    cases(&VECTORS, 6, |mut case, dims| {
        let (x, centred) = (case.any(dims), case.random.pick(&[false, true]));
        let norm = norm(&mut case, centred, |case| case.broadcast(dims));
        let result = case.b.norm(x, norm).unwrap();
        case.compare(result, 0, Some(x));
    });
}

#[test]
fn group_norms() {
    cases(
        &[([1, 1, 1], 1), ([2, 6, 35], 3), ([3, 4, 1], 1), ([1, 4, 4200], 2)],
        4,
        |mut case, (dims, groups)| {
            let (x, norm) = (case.any(&dims), norm(&mut case, true, |case| case.any(&dims[1..2])));
            let result = case.b.group_norm(x, groups, norm).unwrap();
            case.compare(result, 0, Some(x));
        },
    );
}

#[test]
fn softmaxes() {
    cases(&VECTORS, 3, |mut case, dims| {
        let x = case.any(dims);
        let result = case.b.softmax(x).unwrap();
        case.compare(result, 0, Some(x));
    });
}

#[test]
fn rotations() {
    cases(&[([1, 1, 2], 1), ([3, 5, 23], 9), ([40, 4, 64], 32)], 6, |mut case, (dims, pairs)| {
        let table = [dims[0], case.random.pick(&[1, dims[1]]), pairs];
        let (x, cos, sin) = (case.any(&dims), case.any(&table), case.weight(&table));
        let pairs = case.random.pick(&[RopePairs::Halves, RopePairs::Adjacent]);
        let result = case.b.rotate(x, cos, sin, pairs).unwrap();
        case.compare(result, 0, Some(x));
    });
}

#[test]
fn embeddings() {
    cases(&[0, 1, 2], 4, |mut case, kind| {
        let table = match kind {
            0 => case.any(&[5, 3001]),
            1 => case.weight(&[5, 19]),
            _ => matrix(&mut case.b, DType::Q4_K, [5, 256], || case.random.bits() as u8),
        };
        let ids = case.holding(DType::U32, &[4], &[4., 0., 2., 4.]);
        let result = case.b.gather(table, ids).unwrap();
        case.compare(result, 1, None);
    });
}

/// Rows, terms and columns that pass the end of each kind of tile and block.
const PRODUCTS: [[usize; 3]; 11] = [
    [1, 1, 1],
    [1, 2100, 5],
    [11, 37, 70],
    [2, 18, 1040],
    [33, 41, 1],
    [13, 1, 17],
    [14, 9, 20],
    [15, 200, 31],
    [23, 17, 263],
    [202, 11, 19],
    [97, 20, 70],
];

#[test]
fn matmuls() {
    cases(&PRODUCTS, 5, |mut case, [m, k, n]| {
        let batches: [[&[usize]; 3]; 3] = [[&[], &[], &[]], [&[], &[2], &[2]], [&[2, 1], &[2], &[2, 2]]];
        let [left, right, batch] = case.random.pick(&batches[..if m * k * n < 20_000 { 3 } else { 1 }]);
        let (a, b) = (case.any(&[left, &[m, k]].concat()), case.any(&[right, &[k, n]].concat()));
        let addend = case.maybe(|case| case.broadcast(&[batch, &[m, n]].concat()));
        let alpha = case.random.pick(&[1.0, -0.7]);
        let result = case.b.matmul(a, b, alpha, addend.map(|addend| (addend, 0.4))).unwrap();
        case.compare(result, 0, addend);
    });
}

#[test]
fn a_matmul_adds_to_its_result_in_place() {
    cases(&[[3, 40, 70], [50, 200, 19]], 2, |mut case, [m, k, n]| {
        let (a, b, c) = (case.any(&[m, k]), case.any(&[k, n]), case.any(&[m, n]));
        let result = case.b.matmul(a, b, 2.0, Some((c, -3.0))).unwrap();
        case.compare_in(result, c);
    });
}

#[test]
fn dense_linears() {
    cases(&PRODUCTS, 2, |mut case, [m, k, n]| {
        let (x, weight) = (case.laid_out(&[m, k], 1), case.weight(&[n, k]));
        let bias = case.maybe(|case| case.laid_out(&[n], 1));
        let result = case.b.linear(x, weight, bias).unwrap();
        case.compare(result, 1, None);
    });
}

#[test]
fn quantised_linears() {
    cases(&[(DType::Q8_0, [260, 64, 11]), (DType::Q4_K, [1, 256, 21])], 3, |mut case, (dtype, [m, k, n])| {
        // Whole numbers, with 127 in each block, are exact in int8 and in every type.
        let values = case.random.values(m * k).into_iter().enumerate();
        let x: Vec<f32> =
            values.map(|(at, x)| if at % 32 == 5 { 127. } else { (127. * x).round() }).collect();
        let x_type = case.random.pick(&DType::DENSE);
        let (x, bias) = (case.holding(x_type, &[m, k], &x), case.maybe(|case| case.laid_out(&[n], 1)));
        let weight = matrix(&mut case.b, dtype, [n, k], || case.random.bits() as u8);
        let result = case.b.linear(x, weight, bias).unwrap();
        case.compare(result, 1, None);
    });
}

#[test]
fn convolutions() {
    let shapes = [
        ([1, 1, 3, 3], [1, 1, 3, 3]),
        ([2, 3, 9, 7], [4, 3, 2, 5]),
        ([1, 23, 5, 6], [13, 23, 3, 3]),
        ([1, 2, 19, 23], [14, 2, 3, 3]),
        ([2, 5, 4, 33], [8, 5, 1, 1]),
    ];
    cases(&shapes, 4, |mut case, (input, filter)| {
        let (x, weight) = (case.laid_out(&input, 4), case.weight(&filter));
        let bias = case.maybe(|case| case.any(&filter[..1]));
        let mut pair = |choices: &[usize]| [(); 2].map(|()| case.random.pick(choices));
        let window =
            Window { stride: pair(&[1, 1, 2, 3]), before: pair(&[0, 1, 4]), after: pair(&[0, 1, 4]) };
        let result = case.b.conv2d(x, weight, bias, window).unwrap();
        case.compare(result, 4, None);
    });
}

#[test]
fn attention() {
    // Batch, heads, KV heads, queries, keys, size and value size.
    let shapes = [
        [1, 1, 1, 1, 1, 1, 1],
        [2, 4, 2, 1, 300, 9, 5],
        [2, 3, 3, 13, 7, 8, 17],
        [1, 6, 1, 35, 20, 12, 3],
        [1, 2, 1, 9, 260, 5, 4],
    ];
    cases(&shapes, 5, |mut case, [batch, heads, kv_heads, queries, keys, size, value_size]| {
        let q = case.any(&[batch, heads, queries, size]);
        let [k, v] = [size, value_size].map(|size| case.any(&[batch, kv_heads, keys, size]));
        let mask = case.maybe(|case| {
            let dims =
                case.random.pick(&[[batch, 1, 1, keys], [1, heads, queries, keys], [1, 1, queries, 1]]);
            let values: Vec<f32> =
                (0..dims.iter().product()).map(|_| case.random.pick(&[0., 1., -2.])).collect();
            case.holding(DType::F16, &dims, &values)
        });
        let causal = case.random.pick(&[false, true]);
        let result = case.b.attend([q, k, v], mask, 0.8, causal).unwrap();
        case.compare(result, 0, None);
    });
}
