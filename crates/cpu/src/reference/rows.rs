//! The ops that do not depend on a step, an innermost vector at a time.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::ops::Range;

use pewter_graph::{
    Activation, Adapter, Attention, Error, Function, Graph, Keys, LinearOptions, Node, Norm, Op, Result,
    RopePairs, Rows, Scales, Tensor, Window, ensure,
};

use crate::executor::{check_id, weight_of};
use crate::math::HIDDEN;

/// Rows of a weight that are read at a time.
const DECODED_ROWS: usize = 16;

/// Elements `columns` of the innermost vector at `index`, the leading indices of the result of the
/// graph's last node. They are unrounded, straight from the op's definition, and cost only what they
/// depend on.
///
/// `read(tensor, at)` gives the element at position `at` of an operand's memory, with the offset and the
/// strides applied. It is not called for a linear's matrices and scales, or for a weight that is an embedding's table:
/// those are decoded from the graph.
pub fn reference_row(
    graph: &Graph,
    read: &dyn Fn(Tensor, usize) -> f64,
    index: &[usize],
    columns: Range<usize>,
) -> Result<Vec<f64>> {
    let Some(Node { op, output: Some(result), .. }) = graph.nodes().last() else {
        return Err(Error::Invalid("the graph does not end in a node with a result".into()));
    };
    let shape = &graph.info(*result).shape;
    let ends = index.iter().map(|at| at.saturating_add(1)).chain([columns.end]);
    let is_within = |(axis, end)| !matches!(axis, Rows::Fixed(len) if end > len);
    ensure!(
        index.len() == shape.inner.len() && shape.axes().into_iter().zip(ends).all(is_within),
        "a result of {shape:?} has no elements {columns:?} at {index:?}"
    );
    Definition { graph, read }.row(op, index, columns)
}

pub struct Definition<'a> {
    pub graph: &'a Graph,
    pub read: &'a dyn Fn(Tensor, usize) -> f64,
}

impl Definition<'_> {
    pub fn row(&self, op: &Op, index: &[usize], columns: Range<usize>) -> Result<Vec<f64>> {
        Ok(match *op {
            Op::Embed { table, ids: Some(ids) } => {
                self.embed(table, self.vector(ids, &[])(index[0]), columns)?
            }
            Op::Map { function, ref operands } => {
                let operands: Vec<_> = operands.iter().map(|&operand| self.vector(operand, index)).collect();
                columns.map(|at| apply(function, |operand| operands[operand](at))).collect()
            }
            Op::Norm { x, norm } => {
                let (len, x) = (self.graph.info(x).shape.innermost(), self.vector(x, index));
                let normalise = normaliser(norm, || (0..len).map(&x));
                let [scale, shift] = [norm.scale, norm.shift].map(|part| Some(self.vector(part?, index)));
                let element = |at| {
                    let [scale, shift] = [&scale, &shift].map(|part| part.as_ref().map(|part| part(at)));
                    normalise(x(at), scale, shift)
                };
                columns.map(element).collect()
            }
            Op::GroupNorm { x, groups, norm } => {
                let ([channels, places], channel) = (self.last_dims(x), index[1]);
                let members = channels / groups;
                let group = channel / members * members..(channel / members + 1) * members;
                let elements = |channel| (0..places).map(self.vector(x, &[index[0], channel]));
                let normalise = normaliser(norm, || group.clone().flat_map(elements));
                let [scale, shift] =
                    [norm.scale, norm.shift].map(|part| Some(self.vector(part?, &[])(channel)));
                columns.map(self.vector(x, index)).map(|x| normalise(x, scale, shift)).collect()
            }
            Op::Softmax { x } => {
                let values = (0..self.graph.info(x).shape.innermost()).map(self.vector(x, index));
                let seen = |value: f64| (value > f64::from(HIDDEN) || value.is_nan()).then_some(value);
                let weights = softmax(&values.map(seen).collect::<Vec<_>>());
                columns.map(|at| weights[at]).collect()
            }
            Op::Linear { x, weight, bias, options } => {
                self.linear([x, weight], bias, options, &[index.to_vec()], columns)?
            }
            Op::Matmul { a, b, alpha, addend, beta } => {
                let ([depth, _], batch) = (self.last_dims(b), &index[..index.len() - 1]);
                let mut sums = vec![0.0; columns.len()];
                for (term, a) in (0..depth).map(self.vector(a, index)).enumerate() {
                    let b = self.vector(b, &[batch, &[term]].concat());
                    sums.iter_mut().zip(columns.clone()).for_each(|(sum, at)| *sum += a * b(at));
                }
                let addend = addend.map(|addend| self.vector(addend, index));
                let added = |at| addend.as_ref().map_or(0.0, |addend| f64::from(beta) * addend(at));
                columns.zip(sums).map(|(at, sum)| f64::from(alpha) * sum + added(at)).collect()
            }
            Op::Conv2d { x, weight, bias, window } => {
                let bias = bias.map_or(0.0, |bias| self.vector(bias, &[])(index[1]));
                self.convolve(x, weight, window, index, columns).into_iter().map(|sum| sum + bias).collect()
            }
            Op::Attention(ref op @ Attention { q, keys: Keys::Tensors { k, v, mask }, .. }) => {
                let ([heads, queries, size], [kv_heads, keys, _]) = (self.last_dims(q), self.last_dims(k));
                let entry =
                    |tensor, key| self.vector(tensor, &[index[0], index[1] / (heads / kv_heads), key]);
                let (q, mask) = (self.vector(q, index), mask.map(|mask| self.vector(mask, index)));
                let position = (index[2] + keys) as isize - queries as isize;
                let is_seen = |&key: &usize| {
                    is_in_sight(op, position, key) && mask.as_ref().is_none_or(|mask| mask(key) != 0.0)
                };
                let seen = Vec::from_iter((0..keys).filter(is_seen));
                let products =
                    seen.iter().map(|&key| entry(k, key)).map(|k| (0..size).map(|at| q(at) * k(at)).sum());
                let mut sums = vec![0.0; columns.len()];
                for (&key, weight) in seen.iter().zip(attention_weights(self.graph, op, index[1], products)?)
                {
                    let v = entry(v, key);
                    sums.iter_mut().zip(columns.clone()).for_each(|(sum, at)| *sum += weight * v(at));
                }
                sums
            }
            Op::Rotate { x, cos, sin, pairs } => {
                let count = self.graph.info(cos).shape.innermost();
                let [x, cos, sin] = [x, cos, sin].map(|tensor| self.vector(tensor, index));
                let turned = |at: usize| {
                    let (pair, a, b) = match pairs {
                        RopePairs::Halves => (at % count, at % count, at % count + count),
                        RopePairs::Adjacent => (at / 2, at / 2 * 2, at / 2 * 2 + 1),
                    };
                    if at == a {
                        x(a) * cos(pair) - x(b) * sin(pair)
                    } else {
                        x(a) * sin(pair) + x(b) * cos(pair)
                    }
                };
                columns.map(|at| if at < 2 * count { turned(at) } else { x(at) }).collect()
            }
            _ => {
                return Err(Error::Invalid(format!(
                    "{} depends on a step; compile its graph instead",
                    op.name()
                )));
            }
        })
    }

    /// The elements of the innermost vector of `tensor`, broadcast, at the leading indices `index`.
    fn vector<'s>(&'s self, tensor: Tensor, index: &[usize]) -> impl Fn(usize) -> f64 + use<'s> {
        let (strides, read) = (self.graph.strides_as(tensor, index.len() + 1), self.read);
        let start = index.iter().zip(&strides).map(|(at, stride)| at * stride).sum::<usize>();
        let (start, stride) = (self.graph.info(tensor).offset + start, strides[index.len()]);
        move |at| read(tensor, start + at * stride)
    }

    fn last_dims<const N: usize>(&self, tensor: Tensor) -> [usize; N] {
        let dims = self.graph.info(tensor).shape.fixed_dims();
        *dims.as_ref().and_then(|dims| dims.last_chunk()).expect("the builder checks shapes")
    }

    fn embed(&self, table: Tensor, id: f64, columns: Range<usize>) -> Result<Vec<f64>> {
        let ([rows, _], id) = (self.last_dims(table), id as usize);
        check_id(id, rows)?;
        let Some(weight) = self.graph.weight(table) else {
            return Ok(columns.map(self.vector(table, &[id])).collect());
        };
        let row = weight.rows_to_f32(id, 1)?;
        Ok(columns.map(|at| row[at].into()).collect())
    }

    /// Several vectors of the result, which share the matrix's decoding.
    pub fn linear(
        &self,
        [x, weight]: [Tensor; 2],
        bias: Option<Tensor>,
        LinearOptions { scales, adapter }: LinearOptions,
        indices: &[Vec<usize>],
        columns: Range<usize>,
    ) -> Result<Vec<f64>> {
        let [_, k] = self.last_dims(weight);
        let x = Vec::from_iter(indices.iter().flat_map(|index| (0..k).map(self.vector(x, index))));
        let mut out = self.products(&x, weight, scales, columns.clone())?;
        if let Some(Adapter { down, up, scale }) = adapter {
            let hidden = self.products(&x, down, None, 0..weight_of(self.graph, down).rows())?;
            let update = self.products(&hidden, up, None, columns.clone())?;
            out.iter_mut().zip(update).for_each(|(out, update)| *out += f64::from(scale) * update);
        }
        if let Some(bias) = bias.map(|bias| self.vector(bias, &[])) {
            out.iter_mut().zip(columns.cycle()).for_each(|(out, column)| *out += bias(column));
        }
        Ok(out)
    }

    /// Each row of `x` times these rows of a weight.
    fn products(
        &self,
        x: &[f64],
        weight: Tensor,
        scales: Option<Scales>,
        rows: Range<usize>,
    ) -> Result<Vec<f64>> {
        let ([_, k], weight) = (self.last_dims(weight), weight_of(self.graph, weight));
        let plane = scales.map_or(Ok(Vec::new()), |scales| weight_of(self.graph, scales.plane).to_f32())?;
        let mut out = vec![0.0; x.len() / k * rows.len()];
        for first in rows.clone().step_by(DECODED_ROWS) {
            let mut decoded = weight.rows_to_f32(first, DECODED_ROWS.min(rows.end - first))?;
            for (row, decoded) in (first..).zip(decoded.chunks_exact_mut(k)) {
                scales.inspect(|scales| scales.apply(&plane, row, decoded));
                for (x, out) in x.chunks_exact(k).zip(out.chunks_exact_mut(rows.len())) {
                    out[row - rows.start] =
                        x.iter().zip(&*decoded).map(|(x, &weight)| x * f64::from(weight)).sum();
                }
            }
        }
        Ok(out)
    }

    fn convolve(
        &self,
        x: Tensor,
        weight: Tensor,
        window: Window,
        index: &[usize],
        columns: Range<usize>,
    ) -> Vec<f64> {
        let ([channels, height, width], [rows, taps]) = (self.last_dims(x), self.last_dims(weight));
        let source = |axis: usize, at: usize, tap: usize, len: usize| {
            (at * window.stride[axis] + tap).checked_sub(window.before[axis]).filter(|&at| at < len)
        };
        let mut sums = vec![0.0; columns.len()];
        for (channel, row) in (0..channels).flat_map(|channel| (0..rows).map(move |row| (channel, row))) {
            let line = source(0, index[2], row, height).map(|y| self.vector(x, &[index[0], channel, y]));
            for (tap, weight) in (0..taps).map(self.vector(weight, &[index[1], channel, row])).enumerate() {
                for (sum, at) in sums.iter_mut().zip(columns.clone()) {
                    let pixel = line.as_ref().zip(source(1, at, tap, width));
                    *sum += weight * pixel.map_or(0.0, |(line, at)| line(at));
                }
            }
        }
        sums
    }
}

fn apply(function: Function, operand: impl Fn(usize) -> f64) -> f64 {
    let a = operand(0);
    match function {
        Function::Copy => a,
        Function::Scale(amount) => f64::from(amount) * a,
        Function::Activate(activation) => activate(activation, a),
        Function::Gate(activation) => activate(activation, a) * operand(1),
        Function::Add => a + operand(1),
        Function::Mul => a * operand(1),
        Function::AddScaled(amount) => a + f64::from(amount) * operand(1),
        Function::AddProduct => a + operand(1) * operand(2),
        Function::Rsqrt(amount) => (a.abs() + f64::from(amount)).sqrt().recip(),
        Function::Clamp if a.is_nan() => a,
        Function::Clamp => a.max(operand(1)).min(operand(2)),
    }
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
        Activation::ReluSquared => {
            if x < 0.0 {
                0.0
            } else {
                x * x
            }
        }
        Activation::LeakyRelu(slope) if x < 0.0 => f64::from(slope) * x,
        Activation::LeakyRelu(_) => x,
    }
}

/// The function of an element, its scale and its shift that normalises one of `elements`.
fn normaliser<I: Iterator<Item = f64>>(
    norm: Norm,
    elements: impl Fn() -> I,
) -> impl Fn(f64, Option<f64>, Option<f64>) -> f64 {
    let (sum, count) = elements().fold((0.0, 0.0), |(sum, count), x| (sum + x, count + 1.0));
    let mean = if norm.centred { sum / count } else { 0.0 };
    let squares = elements().map(|x| (x - mean).powi(2)).sum::<f64>();
    let deviation = (squares / count + f64::from(norm.eps)).sqrt();
    move |x, scale, shift| {
        let factor = scale.map_or(1.0, |scale| f64::from(norm.scale_offset) + scale);
        (x - mean) / deviation * factor + shift.unwrap_or(0.0)
    }
}

pub fn is_in_sight(op: &Attention, position: isize, key: usize) -> bool {
    !(op.causal && key as isize > position)
        && op.window.is_none_or(|window| position.abs_diff(key as isize) < window)
}

/// The weights of the keys that a query of `head` sees, from its products with them. A sink's comes last.
pub fn attention_weights(
    graph: &Graph,
    op: &Attention,
    head: usize,
    products: impl Iterator<Item = f64>,
) -> Result<Vec<f64>> {
    let capped = |score: f64| op.logit_cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
    let sinks = op.sinks.map(|sinks| weight_of(graph, sinks).to_f32()).transpose()?;
    let scores = products
        .map(|product| capped(product * f64::from(op.scale)))
        .chain(sinks.map(|sinks| sinks[head].into()));
    Ok(softmax(&Vec::from_iter(scores.map(Some))))
}

/// What is hidden is `None`, and gets 0.
fn softmax(scores: &[Option<f64>]) -> Vec<f64> {
    let top = scores.iter().flatten().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().flatten().map(|score| (score - top).exp()).sum();
    scores.iter().map(|score| score.map_or(0.0, |score| (score - top).exp() / total)).collect()
}
