//! The reference's result for a call, and a bound on each element's error in f32 arithmetic.
//!
//! The bounds leave out the rounding of the result to its type, which the comparison does exactly.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use pewter_graph::{
    self as graph, Activation, Attention, Builder, DType, Function, Graph, Norm, Shape, Tensor,
};

use super::op::{Array, Op};
use super::random::Random;

/// The relative error of one f32 operation. It is a whole last place, since a GPU may round either way.
const ULP: f64 = f32::EPSILON as f64;
/// The relative error of rounding to F16's 11 bits.
const HALF_ROUNDING: f64 = 1.0 / 2048.0;
/// A GPU may flush anything smaller to 0.
const SMALLEST: f64 = f32::MIN_POSITIVE as f64;
/// A large product is sampled in runs of this many elements.
const RUN: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Bounded {
    /// Its place in the result, in row-major order.
    pub at: usize,
    pub value: f64,
    pub error: f64,
}

/// Every element of a result of `dims`, or a sample if that would take over `budget` terms. With `to_halves`, matrix
/// units round the operands of a product as the library documents.
pub fn expected(
    op: &Op,
    operands: &[Option<Array>],
    dims: &[usize],
    to_halves: bool,
    budget: usize,
) -> Vec<Bounded> {
    let (mut g, tables) = (Builder::new(), op.tables());
    let arrays = Vec::from_iter(operands.iter().map(Option::as_ref).chain(tables.iter().map(Some)));
    let mut input = |x: &Array| {
        g.input_of(if x.dtype == DType::U32 { x.dtype } else { DType::F32 }, Shape::fixed(&x.dims))
    };
    let inputs = Vec::from_iter(arrays.iter().map(|array| array.map(&mut input)));
    g.empty(DType::F32, dims).and_then(|out| op.record(&mut g, &inputs, out)).unwrap();
    let (graph, mut elements, mut random) = (g.finish(), Vec::new(), Random(2));
    let is_product = matches!(op, Op::Gemm { .. } | Op::Linear | Op::Conv2d(_));
    let moves = if is_product { moves(op, [0, 1].map(|at| arrays[at].unwrap()), to_halves) } else { None };

    for (number, node) in graph.nodes().iter().enumerate() {
        let (stage, out) = (graph.stage(number..number + 1).unwrap(), graph.info(node.output.unwrap()));
        let (dims, width) = (out.shape.fixed_dims().unwrap(), out.shape.innermost());
        let len = if is_product { RUN.min(width) } else { width };
        let runs = dims.iter().product::<usize>() / width * width.div_ceil(len);
        let affordable = (budget / len / terms(&graph, &node.op)).max(4);
        let chosen = match runs <= affordable {
            true => Vec::from_iter(0..runs),
            false => [0, runs - 1].into_iter().chain((2..affordable).map(|_| random.below(runs))).collect(),
        };
        for run in chosen {
            let (mut row, first) = (run / width.div_ceil(len), run % width.div_ceil(len) * len);
            let mut index = vec![0; dims.len() - 1];
            for (at, dim) in index.iter_mut().zip(&dims).rev() {
                (*at, row) = (row % dim, row / dim);
            }
            let (start, columns) = (out.offset + offset(&index, &out.strides), first..width.min(first + len));
            let run = Run { graph: &graph, stage: &stage, inputs: &inputs, arrays: &arrays, index, columns };
            let (values, errors) = run.bounded(&node.op, moves.as_ref(), to_halves);
            let places = run.columns.map(|column| start + column * out.strides[dims.len() - 1]);
            elements.extend(places.zip(values).zip(errors).map(|((at, value), error)| Bounded {
                at,
                value,
                error,
            }));
        }
    }
    elements
}

/// About how many terms one element of the result adds up.
fn terms(graph: &Graph, op: &graph::Op) -> usize {
    let dims = |x: Tensor| graph.info(x).shape.fixed_dims().unwrap();
    match *op {
        graph::Op::Matmul { a, .. } => graph.info(a).shape.innermost(),
        graph::Op::Conv2d { weight, .. } => 3 * dims(weight)[1..].iter().product::<usize>(),
        graph::Op::Attention(Attention { keys: graph::Keys::Tensors { k, v, .. }, .. }) => {
            dims(k)[2] * (2 * dims(k)[3] + dims(v)[3]) / dims(v)[3]
        }
        _ => 1,
    }
}

fn offset(index: &[usize], strides: &[usize]) -> usize {
    index.iter().zip(strides).map(|(at, stride)| at * stride).sum()
}

/// The error of a sum in any order, as a share of its terms' magnitudes. Roundings are as good as
/// independent, so it grows with the root of their number.
fn sum_error(terms: usize) -> f64 {
    (4.0 + (terms as f64).sqrt()) * ULP
}

/// The relative error of `exp(x)`: WGSL allows 3 + 2|x| places, and `x` has been rounded, twice if a
/// running maximum was taken off it in parts.
fn exp_error(x: f64) -> f64 {
    (6.0 + 4.0 * x.abs()) * ULP
}

/// Neighbours in one node's result.
struct Run<'a> {
    graph: &'a Graph,
    stage: &'a Graph,
    inputs: &'a [Option<Tensor>],
    arrays: &'a [Option<&'a Array>],
    index: Vec<usize>,
    columns: Range<usize>,
}

impl Run<'_> {
    fn number(&self, tensor: Tensor) -> usize {
        self.inputs.iter().position(|&input| input == Some(self.graph.root(tensor))).unwrap()
    }

    fn array(&self, tensor: Tensor) -> &Array {
        self.arrays[self.number(tensor)].unwrap()
    }

    /// The reference's values, when `read` turns an operand's number, a place in it and the value there into another.
    fn reading(&self, read: impl Fn(usize, usize, f64) -> f64) -> Vec<f64> {
        let read = |tensor: Tensor, at: usize| read(self.number(tensor), at, self.array(tensor).values[at]);
        pewter_cpu::reference_row(self.stage, &read, &self.index, self.columns.clone()).unwrap()
    }

    /// An operand's innermost vector, as it is broadcast to the leading indices `index`.
    fn vector(&self, tensor: Tensor, index: &[usize]) -> impl Fn(usize) -> f64 + use<'_> {
        let (strides, values) = (self.graph.strides_as(tensor, index.len() + 1), &self.array(tensor).values);
        let (start, stride) =
            (self.graph.info(tensor).offset + offset(index, &strides), strides[index.len()]);
        move |at| values[start + at * stride]
    }

    /// The values and their errors.
    fn bounded(
        &self,
        op: &graph::Op,
        moves: Option<&[Vec<f64>; 2]>,
        to_halves: bool,
    ) -> (Vec<f64>, Vec<f64>) {
        let (values, index) = (self.reading(|_, _, value| value), &self.index[..]);
        let each = |error: &dyn Fn(usize, f64) -> f64| {
            Vec::from_iter(self.columns.clone().zip(&values).map(|(at, &value)| error(at, value)))
        };
        let errors = match *op {
            graph::Op::Map { function, ref operands } => {
                let operands = Vec::from_iter(operands.iter().map(|&operand| self.vector(operand, index)));
                each(&|at, value| map_error(function, |number| operands[number](at), value))
            }
            graph::Op::Softmax { x } => {
                softmax_errors(&Vec::from_iter(self.columns.clone().map(self.vector(x, index))), &values, 0.0)
            }
            graph::Op::Norm { x, norm } => {
                let (x, scale) = (self.vector(x, index), norm.scale.map(|scale| self.vector(scale, index)));
                let error = norm_error(norm, &Vec::from_iter(self.columns.clone().map(&x)));
                each(&|at, value| error(x(at), scale.as_ref().map(|scale| scale(at)), value))
            }
            graph::Op::GroupNorm { x, groups, norm } => {
                let (Array { dims, values, .. }, x) = (self.array(x), self.vector(x, index));
                let (group, len) =
                    ((index[0] * dims[1] + index[1]) / (dims[1] / groups), values.len() / dims[0] / groups);
                let error = norm_error(norm, &values[group * len..][..len]);
                let scale = norm.scale.map(|scale| self.array(scale).values[index[1]]);
                each(&|at, value| error(x(at), scale, value))
            }
            graph::Op::Rotate { cos, .. } => {
                // The table's entry, the product and the sum are each rounded.
                let first = self.reading(|number, _, value| if number == 2 { 0.0 } else { value });
                let error = |at: usize, value: f64| {
                    3.0 * ULP * (first[at].abs() + (value - first[at]).abs()) + SMALLEST
                };
                let turned = 2 * self.graph.info(cos).shape.innermost();
                each(&|at, value| if at < turned { error(at, value) } else { 0.0 })
            }
            graph::Op::Embed { table, .. } => match self.array(table).dtype.block_len() {
                1 => vec![0.0; values.len()],
                // A block's value is a scale times a code less a minimum, each as large as the block's largest.
                len => peaks(&values, len).into_iter().map(|peak| 4.0 * ULP * peak + SMALLEST).collect(),
            },
            graph::Op::Matmul { a, alpha, beta, .. } => {
                let terms = vec![self.graph.info(a).shape.innermost() as f64; values.len()];
                self.product_errors([alpha, beta].map(f64::from), terms, moves)
            }
            graph::Op::Conv2d { .. } => {
                self.product_errors([1.0; 2], self.reading(|number, _, _| f64::from(number < 2)), moves)
            }
            graph::Op::Attention(ref op) => self.attention_errors(op, to_halves),
            _ => unreachable!("{} has no bounds", op.name()),
        };
        (values, errors)
    }

    /// The sums that the bounds need are products too, of the operands' magnitudes and moves.
    fn product_errors(
        &self,
        [alpha, beta]: [f64; 2],
        terms: Vec<f64>,
        moves: Option<&[Vec<f64>; 2]>,
    ) -> Vec<f64> {
        let sums = |factor: &dyn Fn(usize, usize, f64) -> f64| {
            let sums = self.reading(|number, at, value| match number {
                2 => (alpha * beta).signum() * factor(number, at, value.abs()),
                _ => factor(number, at, value.abs()),
            });
            Vec::from_iter(sums.into_iter().map(f64::abs))
        };
        let magnitudes = sums(&|_, _, size| size);
        let summing =
            magnitudes.iter().zip(terms).map(|(size, terms)| sum_error(terms as usize) * size + SMALLEST);
        let Some(moves) = moves else { return summing.collect() };
        let moved = sums(&|number, at, size| size + moves.get(number).map_or(0.0, |moves| moves[at]));
        let squares = [0, 1].map(|moving| {
            sums(&|number, at, size| match number {
                2 => 0.0,
                _ if number == moving => moves[number][at].powi(2),
                _ => size.powi(2),
            })
        });
        // The operands' roundings are independent and even, so 4 roots of the squares are 7 deviations.
        let likely = |at: usize| 4.0 * (alpha.abs() * (squares[0][at] + squares[1][at])).sqrt();
        summing
            .enumerate()
            .map(|(at, summing)| summing + likely(at).min(moved[at] - magnitudes[at]))
            .collect()
    }

    fn attention_errors(&self, op: &Attention, to_halves: bool) -> Vec<f64> {
        let graph::Keys::Tensors { k: keys, .. } = op.keys else { unreachable!() };
        let [q, k, v] = [0, 1, 2].map(|number| self.arrays[number].unwrap());
        let (size, value_size, seen) =
            (self.graph.info(keys).shape.innermost(), self.columns.len(), RefCell::new(BTreeSet::new()));
        // The reference reads only the keys that the query sees.
        self.reading(|number, at, value| {
            seen.borrow_mut().extend((number == 1 && at % size == 0).then_some(at / size));
            value
        });
        // Matrix units round the weights and any F32 operand to F16. A weight is lifted by 2⁸ first, so F16's
        // last place of 2⁻²⁴ costs it up to 2⁻³² of a value's vector's peak.
        let (rounding, floor) = if to_halves { (HALF_ROUNDING, 2f64.powi(-32)) } else { (0.0, 0.0) };
        let [of_q, of_k, of_v] = [q, k, v].map(|x| if x.dtype == DType::F32 { rounding } else { 0.0 });
        let (seen, query) = (seen.into_inner(), &self.vector(op.q, &self.index));
        let terms =
            |key: usize| (0..size).map(move |at| f64::from(op.scale) * query(at) * k.values[key * size + at]);
        let scores = Vec::from_iter(seen.iter().map(|&key| terms(key).sum::<f64>()));
        let largest = seen.iter().map(|&key| terms(key).map(f64::abs).sum()).fold(0.0, f64::max);
        let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - top).exp()).sum();
        let weights = Vec::from_iter(scores.iter().map(|score| (score - top).exp() / total));
        let weight_errors = softmax_errors(&scores, &weights, (sum_error(size) + of_q + of_k) * largest);

        let rows = Vec::from_iter(seen.iter().map(|key| &v.values[key * value_size..][..value_size]));
        let least =
            floor * rows.iter().copied().flatten().fold(0f64, |peak, value| peak.max(value.abs())) + SMALLEST;
        let summing = sum_error(self.graph.info(keys).shape.inner[1]) + of_v;
        let shares =
            Vec::from_iter(weights.iter().zip(weight_errors).map(|(weight, error)| error + weight * summing));
        let error = |at: usize| {
            let weighted = || rows.iter().map(|row| row[at]).zip(&weights);
            let mean: f64 = weighted().map(|(value, weight)| weight * value).sum();
            // The rounded weights are divided by their own sum, so only a value's distance from the mean counts.
            let spread: f64 = weighted().map(|(value, weight)| weight * (value - mean).abs()).sum();
            let own: f64 = rows.iter().zip(&shares).map(|(row, share)| share * row[at].abs() + least).sum();
            own + rounding * spread
        };
        self.columns.clone().map(error).collect()
    }
}

fn map_error(function: Function, operand: impl Fn(usize) -> f64, value: f64) -> f64 {
    // Its last term may be a rounded product.
    let sum = |last: f64| ULP * (last.abs() + value.abs());
    let error = match function {
        Function::Copy | Function::Clamp => return 0.0,
        Function::Activate(Activation::LeakyRelu(_)) if operand(0) >= 0.0 => return 0.0,
        Function::Mul | Function::Scale(_) => ULP * value.abs(),
        Function::Add => sum(operand(1)),
        Function::AddScaled(factor) => sum(f64::from(factor) * operand(1)),
        Function::AddProduct => sum(operand(1) * operand(2)),
        Function::Rsqrt(_) => 4.0 * ULP * value,
        Function::Activate(activation) => activation_error(activation, operand(0), 1.0, value),
        Function::Gate(activation) => {
            activation_error(activation, operand(0), operand(1), value) + ULP * value.abs()
        }
    };
    error + SMALLEST
}

/// `value` is `up` times the activation of `x`.
fn activation_error(activation: Activation, x: f64, up: f64, value: f64) -> f64 {
    // An exponential, a sum and a division, for which WGSL allows 2.5 places.
    let sigmoid = value.abs() * (exp_error(x) / (1.0 + x.exp()) + 4.0 * ULP);
    let (rounding, flushed) = (ULP * value.abs(), SMALLEST * up.abs());
    match activation {
        Activation::Sigmoid => sigmoid + flushed,
        Activation::Silu => sigmoid + rounding + flushed * x.abs(),
        // These come from an exponential that is taken from 1, so their error is a few places of 1.
        Activation::Tanh => 8.0 * ULP * up.abs(),
        Activation::Gelu | Activation::GeluTanh => 8.0 * ULP * (x * up).abs() + rounding,
        Activation::ReluSquared => 2.0 * rounding,
        Activation::LeakyRelu(_) => f64::from(x < 0.0) * rounding,
    }
}

/// The errors of the `weights` of scores that are each off by up to `score_error`.
fn softmax_errors(scores: &[f64], weights: &[f64], score_error: f64) -> Vec<f64> {
    let top = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let own = |(score, weight): (&f64, &f64)| score.is_finite().then(|| weight * exp_error(score - top));
    let shared = scores.iter().zip(weights).filter_map(own).sum::<f64>()
        + sum_error(scores.len())
        + 4.0 * ULP
        + (2.0 * score_error).exp_m1();
    scores
        .iter()
        .zip(weights)
        .map(|pair| own(pair).map_or(0.0, |own| own + pair.1 * shared + SMALLEST))
        .collect()
}

/// The error of a result, as a function of the one of `all` that it comes from, its scale and its value.
fn norm_error(norm: Norm, all: &[f64]) -> impl Fn(f64, Option<f64>, f64) -> f64 + use<> {
    let mean_of = |term: &dyn Fn(f64) -> f64| all.iter().map(|&x| term(x)).sum::<f64>() / all.len() as f64;
    let (centred, offset) = (f64::from(norm.centred), f64::from(norm.scale_offset));
    let mean = centred * mean_of(&|x| x);
    let deviation = (mean_of(&|x| (x - mean).powi(2)) + f64::from(norm.eps)).sqrt();
    // The mean's error shifts each element, and also enters the variance. The root, the division and
    // the products are 9 places more. Taking the variance as mean(x²) - mean² would not meet this.
    let shift_error = centred * sum_error(all.len()) * mean_of(&f64::abs) / deviation;
    let relative = sum_error(all.len()) + shift_error + 9.0 * ULP;
    move |x, scale, value| {
        let (normal, scale) =
            (((x - mean) / deviation).abs(), scale.map_or(1.0, |scale| (scale + offset).abs()));
        // With an offset, the product may be formed in two parts, which can cancel.
        ULP * (value.abs() + offset * normal) + scale * (shift_error + normal * relative) + SMALLEST
    }
}

/// For each element, the largest magnitude in its run of `len`.
fn peaks(values: &[f64], len: usize) -> Vec<f64> {
    let peak = |run: &[f64]| run.iter().fold(0f64, |peak, value| peak.max(value.abs()));
    values.chunks(len).flat_map(|run| std::iter::repeat_n(peak(run), run.len())).collect()
}

/// How far each element of a product's two operands may be moved before it is multiplied, if any may.
fn moves(op: &Op, [a, b]: [&Array; 2], to_halves: bool) -> Option<[Vec<f64>; 2]> {
    if !to_halves && !b.dtype.is_quantized() {
        return None;
    }
    let rounding = |x: &Array, is_rounded: bool| -> Vec<f64> {
        let peaks =
            peaks(&x.values, if x.dtype.is_quantized() { x.dtype.block_len() } else { x.values.len() });
        let each = |(value, peak): (&f64, f64)| match peak / f64::from(1 << 24) {
            // As for an embedding; with matrix units, the two steps may be in F16.
            _ if x.dtype.is_quantized() => peak * if to_halves { 2.0 * HALF_ROUNDING } else { 4.0 * ULP },
            _ if !to_halves => 0.0,
            // Precision is lost below about 2⁻²⁵ of the largest value.
            least if value.abs() < least => HALF_ROUNDING * least,
            _ => f64::from(is_rounded) * HALF_ROUNDING * value.abs(),
        };
        x.values.iter().zip(peaks).map(each).collect()
    };
    // A 16-bit value that is scaled by a power of two stays exact. Linear may scale `x` by any number.
    let mut moves =
        [rounding(a, a.dtype == DType::F32 || matches!(op, Op::Linear)), rounding(b, b.dtype == DType::F32)];
    if b.dtype.is_quantized() {
        // Half of one of the 127 steps up to the largest of each 32.
        moves[0].iter_mut().zip(peaks(&a.values, 32)).for_each(|(moved, peak)| *moved += peak / 254.0);
    }
    Some(moves)
}
