//! Each op as plain f64 loops from its definition, with a bound on each element's error in f32 arithmetic.
//!
//! The bounds leave out the rounding of the result to its type, which the comparison does exactly.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use pewter_runtime::tensor::{Activation, DType, HeadLayout, RopePairs};

use crate::op::Op;

/// The relative error of one f32 operation. It is a whole last place, since a GPU may round either way.
const ULP: f64 = f32::EPSILON as f64;
/// The relative error of rounding to F16's 11 bits.
const HALF_ROUNDING: f64 = 1.0 / 2048.0;
/// A GPU may flush anything smaller to 0.
const SMALLEST: f64 = f32::MIN_POSITIVE as f64;

/// An operand's values in row-major order, already rounded to its type.
pub struct Array {
    pub dtype: DType,
    pub dims: Vec<usize>,
    pub values: Vec<f32>,
}

#[derive(Debug, Clone, Copy)]
pub struct Bounded {
    pub value: f64,
    pub error: f64,
}

/// A result, worked out in runs of consecutive elements so that a large one can be sampled.
pub struct Reference<'a> {
    pub dims: Vec<usize>,
    pub run_len: usize,
    /// About how many terms one run adds up.
    pub run_cost: usize,
    pub run: Box<dyn Fn(usize) -> Vec<Bounded> + 'a>,
}

fn exact(value: f64) -> Bounded {
    Bounded { value, error: 0.0 }
}

fn within(value: f64, error: f64) -> Bounded {
    Bounded { value, error: error + SMALLEST }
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

fn count(dims: &[usize]) -> usize {
    dims.iter().product()
}

fn unravel<const RANK: usize>(mut flat: usize, dims: [usize; RANK]) -> [usize; RANK] {
    let mut index = [0; RANK];
    for axis in (0..RANK).rev() {
        (index[axis], flat) = (flat % dims[axis], flat / dims[axis]);
    }
    index
}

fn broadcast(a: &[usize], b: &[usize]) -> Vec<usize> {
    let from_end = |dims: &[usize], back: usize| dims.iter().rev().nth(back).copied().unwrap_or(1);
    (0..a.len().max(b.len())).rev().map(|back| from_end(a, back).max(from_end(b, back))).collect()
}

/// The element of an array of `own` dimensions that becomes element `flat` when it is broadcast to `wide`.
fn source(mut flat: usize, wide: &[usize], own: &[usize]) -> usize {
    let (mut index, mut step) = (0, 1);
    for (&wide, &own) in wide.iter().rev().zip(own.iter().rev()) {
        index += if own == 1 { 0 } else { flat % wide * step };
        (flat, step) = (flat / wide, step * own);
    }
    index
}

impl Array {
    fn at(&self, flat: usize) -> f64 {
        self.values[flat].into()
    }

    fn broadcast_at(&self, flat: usize, wide: &[usize]) -> f64 {
        self.at(source(flat, wide, &self.dims))
    }

    fn last(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    fn run(&self, index: usize, len: usize) -> Vec<f64> {
        self.values[index * len..][..len].iter().map(|&value| value.into()).collect()
    }

    /// Its four dimensions, with a batch of 1 if it has three.
    fn batched(&self) -> [usize; 4] {
        *[&[1], &self.dims[..]].concat().last_chunk().unwrap()
    }
}

impl<'a> Reference<'a> {
    /// With `matrix_units`, products may round their operands as the library documents.
    pub fn of(op: &'a Op, operands: &'a [Option<Array>], matrix_units: bool) -> Self {
        let optional = |index: usize| operands.get(index).and_then(Option::as_ref);
        let given = |index: usize| optional(index).expect("the op needs this operand");
        let (x, factors) = (given(0), || Factors::new(op, given(0), given(1), matrix_units));
        let norm = |eps: f32, centred, scale_offset| Norm { eps: eps.into(), centred, scale_offset };
        match *op {
            Op::Copy => Self::moved(x.dims.clone(), |flat| x.at(flat)),
            Op::Add => Self::map(operands, |[a, b, _]| plus(a, b)),
            Op::Mul => Self::map(operands, |[a, b, _]| times(exact(a), b)),
            Op::Scale(factor) => Self::map(operands, move |[a, ..]| times(exact(a), factor.into())),
            Op::AddScaled(factor) => Self::map(operands, move |[a, b, _]| plus(a, f64::from(factor) * b)),
            Op::AddGated => Self::map(operands, |[x, gate, update]| plus(x, gate * update)),
            Op::Activate(activation) => Self::map(operands, move |[x, ..]| activate(x, activation)),
            Op::Gated(activation) => {
                Self::map(operands, move |[x, up, _]| times(activate(x, activation), up))
            }
            Op::Concat { axis } => Self::concat(operands.iter().flatten().collect(), axis),
            Op::Upsample => Self::upsample(x),
            Op::Softmax => Self::rows(x, x.last(), |row| softmax(&x.run(row, x.last()), 0.0)),
            Op::RmsNorm { eps } => Self::norm(x, norm(eps, false, 0.0), [optional(1), None]),
            Op::LayerNorm { eps } => Self::norm(x, norm(eps, true, 0.0), [optional(1), optional(2)]),
            Op::AdaLayerNorm { eps } => Self::norm(x, norm(eps, true, 1.0), [optional(1), optional(2)]),
            Op::GroupNorm { groups, eps } => {
                Self::group_norm(x, groups, norm(eps, true, 0.0), [optional(1), optional(2)])
            }
            Op::Rope { theta, ref axes, ref positions, pairs, layout } => {
                Self::rope(x, theta.into(), axes, positions, pairs, layout)
            }
            Op::Embedding { ref ids } => Self::embedding(x, ids),
            Op::Gemm { alpha, beta } => {
                Self::gemm(alpha.into(), factors(), beta.into(), optional(2).filter(|_| beta != 0.0))
            }
            Op::Linear => Self::linear(factors(), optional(2)),
            Op::Conv2d { stride, rows, columns } => {
                Self::conv2d(factors(), optional(2), stride, [rows, columns])
            }
            Op::Attention { layout, scale, causal, padding } => {
                let scale = scale.map_or((x.last() as f64).sqrt().recip(), f64::from);
                let mask = optional(3).map(|mask| (mask, padding));
                Self::attention([x, given(1), given(2)], mask, layout, (scale, causal), matrix_units)
            }
        }
    }

    fn each(dims: Vec<usize>, run_cost: usize, element: impl Fn(usize) -> Bounded + 'a) -> Self {
        Self { dims, run_len: 1, run_cost, run: Box::new(move |flat| vec![element(flat)]) }
    }

    fn moved(dims: Vec<usize>, element: impl Fn(usize) -> f64 + 'a) -> Self {
        Self::each(dims, 1, move |flat| exact(element(flat)))
    }

    fn rows(x: &Array, run_len: usize, run: impl Fn(usize) -> Vec<Bounded> + 'a) -> Self {
        Self { dims: x.dims.clone(), run_len, run_cost: run_len, run: Box::new(run) }
    }

    fn map(operands: &'a [Option<Array>], function: impl Fn([f64; 3]) -> Bounded + 'a) -> Self {
        let dims = operands.iter().flatten().fold(Vec::new(), |dims, x| broadcast(&dims, &x.dims));
        Self::each(dims.clone(), 1, move |flat| {
            let operand = |index: usize| Some(operands.get(index)?.as_ref()?.broadcast_at(flat, &dims));
            function([0, 1, 2].map(|index| operand(index).unwrap_or(f64::NAN)))
        })
    }

    fn concat(parts: Vec<&'a Array>, axis: usize) -> Self {
        let mut dims = parts[0].dims.clone();
        dims[axis] = parts.iter().map(|part| part.dims[axis]).sum();
        let stretch = count(&dims[axis..]);
        Self::moved(dims, move |flat| {
            let (outer, mut inner) = (flat / stretch, flat % stretch);
            for part in &parts {
                let len = count(&part.dims[axis..]);
                if inner < len {
                    return part.at(outer * len + inner);
                }
                inner -= len;
            }
            unreachable!()
        })
    }

    fn upsample(x: &'a Array) -> Self {
        let (outer, &[height, width]) = x.dims.split_last_chunk().unwrap();
        Self::moved([outer, &[2 * height, 2 * width]].concat(), move |flat| {
            let [plane, row, column] = unravel(flat, [count(outer), 2 * height, 2 * width]);
            x.at((plane * height + row / 2) * width + column / 2)
        })
    }

    fn embedding(table: &'a Array, ids: &'a [u32]) -> Self {
        let width = table.last();
        // A block's value is a scale times a code less a minimum, each as large as the block's largest.
        let errors = (table.dtype.block_len() > 1).then(|| peaks(table, table.dtype.block_len()));
        Self::each(vec![ids.len(), width], 1, move |flat| {
            let at = ids[flat / width] as usize * width + flat % width;
            errors.as_ref().map_or(exact(table.at(at)), |peaks| within(table.at(at), 4.0 * ULP * peaks[at]))
        })
    }

    fn norm(x: &'a Array, norm: Norm, affine: [Option<&'a Array>; 2]) -> Self {
        let len = x.last();
        Self::rows(x, len, move |row| {
            norm.apply(&x.run(row, len), |place| {
                affine.map(|by| Some(by?.broadcast_at(row * len + place, &x.dims)))
            })
        })
    }

    fn group_norm(x: &'a Array, groups: usize, norm: Norm, affine: [Option<&'a Array>; 2]) -> Self {
        let (channels, places) = (x.dims[1], count(&x.dims[2..]));
        let len = channels / groups * places;
        Self::rows(x, len, move |group| {
            let channel = |place: usize| (group * len + place) / places % channels;
            norm.apply(&x.run(group, len), |place| affine.map(|by| Some(by?.at(channel(place)))))
        })
    }

    fn rope(
        x: &'a Array,
        theta: f64,
        axes: &'a [usize],
        positions: &'a [f32],
        pairs: RopePairs,
        layout: HeadLayout,
    ) -> Self {
        let [batch, outer, inner, size] = x.batched();
        Self::rows(x, size, move |row| {
            let [_, first, second] = unravel(row, [batch, outer, inner]);
            let token = if layout == HeadLayout::TokensFirst { first } else { second };
            let mut angles = Vec::new();
            for (&turned, &position) in axes.iter().zip(&positions[token * axes.len()..]) {
                let angle = |even: usize| f64::from(position) / theta.powf(even as f64 / turned as f64);
                angles.extend((0..turned).step_by(2).map(angle));
            }
            let head = x.run(row, size);
            let mut result = Vec::from_iter(head.iter().copied().map(exact));
            for (pair, angle) in angles.iter().enumerate() {
                let halves = pairs == RopePairs::Halves;
                let (i, j) = if halves { (pair, pair + angles.len()) } else { (2 * pair, 2 * pair + 1) };
                let (sin, cos) = angle.sin_cos();
                // The table's entry, the product and the sum are each rounded.
                let turned = |a: f64, b: f64| within(a + b, 3.0 * ULP * (a.abs() + b.abs()));
                result[i] = turned(head[i] * cos, -head[j] * sin);
                result[j] = turned(head[i] * sin, head[j] * cos);
            }
            result
        })
    }

    fn gemm(alpha: f64, factors: Factors<'a>, beta: f64, c: Option<&'a Array>) -> Self {
        let (a_batch, &[m, k]) = factors.a.dims.split_last_chunk().unwrap();
        let (b_batch, &[_, n]) = factors.b.dims.split_last_chunk().unwrap();
        let batch = broadcast(a_batch, b_batch);
        let dims = [&batch[..], &[m, n]].concat();
        Self::each(dims.clone(), k, move |flat| {
            let [matrix, row, column] = unravel(flat, [count(&batch), m, n]);
            let (a, b) = (source(matrix, &batch, a_batch) * m * k, source(matrix, &batch, b_batch) * k * n);
            let terms = (0..k).map(|depth| (a + row * k + depth, b + depth * n + column));
            factors.sum(terms, alpha, c.map_or(0.0, |c| beta * c.broadcast_at(flat, &dims)))
        })
    }

    fn linear(factors: Factors<'a>, bias: Option<&'a Array>) -> Self {
        let ((&k, outer), n) = (factors.a.dims.split_last().unwrap(), factors.b.dims[0]);
        Self::each([outer, &[n]].concat(), k, move |flat| {
            let (row, column) = (flat / n, flat % n);
            let terms = (0..k).map(|depth| (row * k + depth, column * k + depth));
            factors.sum(terms, 1.0, bias.map_or(0.0, |bias| bias.at(column)))
        })
    }

    fn conv2d(
        factors: Factors<'a>,
        bias: Option<&'a Array>,
        stride: [usize; 2],
        padding: [[usize; 2]; 2],
    ) -> Self {
        let [batch, channels, height, width] = factors.a.batched();
        let [filters, _, rows, columns] = factors.b.batched();
        let [[top, bottom], [left, right]] = padding;
        let down = (top + height + bottom - rows) / stride[0] + 1;
        let across = (left + width + right - columns) / stride[1] + 1;
        let (dims, taps) = ([batch, filters, down, across], channels * rows * columns);
        Self::each(dims.into(), 3 * taps, move |flat| {
            let [image, filter, out_y, out_x] = unravel(flat, dims);
            let terms = (0..taps).filter_map(|tap| {
                let [channel, row, column] = unravel(tap, [channels, rows, columns]);
                let y = (out_y * stride[0] + row).checked_sub(top).filter(|&y| y < height)?;
                let x = (out_x * stride[1] + column).checked_sub(left).filter(|&x| x < width)?;
                Some((((image * channels + channel) * height + y) * width + x, filter * taps + tap))
            });
            factors.sum(terms, 1.0, bias.map_or(0.0, |bias| bias.at(filter)))
        })
    }

    /// The mask comes with whether it is a padding mask.
    fn attention(
        [q, k, v]: [&'a Array; 3],
        mask: Option<(&'a Array, bool)>,
        layout: HeadLayout,
        (scale, causal): (f64, bool),
        matrix_units: bool,
    ) -> Self {
        // Matrix units round the weights and any F32 operand to F16, unless all three are F32. A weight is
        // lifted by 2⁸ first, so F16's last place of 2⁻²⁴ costs it up to 2⁻³² of a value's vector's peak.
        let is_wide = |x: &Array| x.dtype == DType::F32;
        let rounds = matrix_units && ![q, k, v].into_iter().all(is_wide);
        let (rounding, floor) = if rounds { (HALF_ROUNDING, 2f64.powi(-32)) } else { (0.0, 0.0) };
        let [of_q, of_k, of_v] = [q, k, v].map(|x| if is_wide(x) { rounding } else { 0.0 });
        // Turns the middle two of an index or a shape into heads and tokens, or back.
        let order = move |a: usize, b: usize| if layout == HeadLayout::TokensFirst { (b, a) } else { (a, b) };
        let ([batch, outer, inner, size], [_, kv_outer, kv_inner, value_size]) = (q.batched(), v.batched());
        let ((heads, queries), (kv_heads, keys)) = (order(outer, inner), order(kv_outer, kv_inner));
        let run = move |row: usize| {
            let [item, first, second] = unravel(row, [batch, outer, inner]);
            let (head, query) = order(first, second);
            let kv_row = |key: usize| {
                let (first, second) = order(head / (heads / kv_heads), key);
                (item * kv_outer + first) * kv_inner + second
            };
            let allowed = |key: usize| match mask {
                Some((mask, true)) => mask.broadcast_at(item * keys + key, &[batch, keys]),
                Some((mask, false)) => {
                    let flat = ((item * heads + head) * queries + query) * keys + key;
                    mask.broadcast_at(flat, &[batch, heads, queries, keys])
                }
                None => 1.0,
            };
            let is_seen = |&key: &usize| allowed(key) != 0.0 && (!causal || key + queries <= query + keys);
            let seen = Vec::from_iter((0..keys).filter(is_seen).map(kv_row));
            let (mut scores, mut score_error) = (Vec::new(), 0f64);
            for key in &seen {
                let terms = (0..size).map(|at| scale * q.at(row * size + at) * k.at(key * size + at));
                scores.push(terms.clone().sum());
                score_error =
                    score_error.max((sum_error(size) + of_q + of_k) * terms.map(f64::abs).sum::<f64>());
            }
            let (weights, summing) = (softmax(&scores, score_error), sum_error(keys) + rounding + of_v);
            let values = seen.iter().flat_map(|key| &v.values[key * value_size..][..value_size]);
            let least = floor * values.fold(0f64, |peak, &value| peak.max(value.abs().into()));
            let element = |at: usize| {
                seen.iter().zip(&weights).fold(exact(0.0), |sum, (key, weight)| {
                    let value = v.at(key * value_size + at);
                    let error = (weight.error + weight.value * summing) * value.abs() + least;
                    within(sum.value + weight.value * value, sum.error + error)
                })
            };
            (0..value_size).map(element).collect()
        };
        let dims = [&q.dims[..q.dims.len() - 1], &[value_size]].concat();
        Self { dims, run_len: value_size, run_cost: keys * (2 * size + value_size), run: Box::new(run) }
    }
}

/// `b` may be a rounded product.
fn plus(a: f64, b: f64) -> Bounded {
    within(a + b, ULP * (b.abs() + (a + b).abs()))
}

fn times(a: Bounded, b: f64) -> Bounded {
    within(a.value * b, (a.error + ULP * a.value.abs()) * b.abs())
}

fn activate(x: f64, activation: Activation) -> Bounded {
    // An exponential, a sum and a division, for which WGSL allows 2.5 places.
    let sigmoid = |x: f64| {
        let value = 1.0 / (1.0 + (-x).exp());
        within(value, value * ((1.0 - value) * exp_error(x) + 4.0 * ULP))
    };
    // These come from an exponential that is taken from 1, so their error is a few places of 1.
    let saturating = |value: f64| within(value, 8.0 * ULP);
    match activation {
        Activation::Silu => times(sigmoid(x), x),
        Activation::Gelu => times(saturating((1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0), x),
        Activation::GeluTanh => {
            times(saturating((1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0), x)
        }
        Activation::Sigmoid => sigmoid(x),
        Activation::Tanh => saturating(x.tanh()),
        Activation::LeakyRelu(slope) if x < 0.0 => times(exact(x), slope.into()),
        Activation::LeakyRelu(_) => exact(x),
        other => panic!("{other:?} has no reference"),
    }
}

/// Of scores that are each off by up to `score_error`.
fn softmax(scores: &[f64], score_error: f64) -> Vec<Bounded> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let shown = || scores.iter().filter(|score| score.is_finite()).map(|score| score - largest);
    let total: f64 = shown().map(f64::exp).sum();
    let total_error = shown().map(|x| x.exp() * exp_error(x)).sum::<f64>() / total + sum_error(scores.len());
    let share = |&score: &f64| {
        let value = (score - largest).exp() / total;
        let relative = exp_error(score - largest) + total_error + 4.0 * ULP + (2.0 * score_error).exp_m1();
        if score.is_finite() { within(value, value * relative) } else { exact(0.0) }
    };
    scores.iter().map(share).collect()
}

#[derive(Clone, Copy)]
struct Norm {
    eps: f64,
    centred: bool,
    scale_offset: f64,
}

impl Norm {
    /// `affine` gives each place's scale and shift.
    fn apply(self, x: &[f64], affine: impl Fn(usize) -> [Option<f64>; 2]) -> Vec<Bounded> {
        let mean_of = |term: &dyn Fn(f64) -> f64| x.iter().map(|&x| term(x)).sum::<f64>() / x.len() as f64;
        let (mean, mean_error) = if self.centred {
            (mean_of(&|x| x), sum_error(x.len()) * mean_of(&f64::abs))
        } else {
            (0.0, 0.0)
        };
        let deviation = (mean_of(&|x| (x - mean).powi(2)) + self.eps).sqrt();
        // The mean's error shifts each element, and also enters the variance. The root, the division and
        // the products are 8 places more. Taking the variance as mean(x²) - mean² would not meet this.
        let shift_error = mean_error / deviation;
        let relative = sum_error(x.len()) + shift_error + 8.0 * ULP;
        let element = |(place, &x): (usize, &f64)| {
            let ([scale, shift], normal) = (affine(place), (x - mean) / deviation);
            let scale = scale.map_or(1.0, |scale| scale + self.scale_offset);
            // With an offset, the product may be formed in two parts, which can cancel.
            let parts = self.scale_offset * ULP * normal.abs();
            let shifted = plus(shift.unwrap_or(0.0), normal * scale);
            within(
                shifted.value,
                shifted.error + parts + scale.abs() * (shift_error + normal.abs() * relative),
            )
        };
        x.iter().enumerate().map(element).collect()
    }
}

/// For each element, the largest magnitude in its run of `len`.
fn peaks(x: &Array, len: usize) -> Vec<f64> {
    let peak = |run: &[f32]| f64::from(run.iter().fold(0f32, |peak, value| peak.max(value.abs())));
    x.values.chunks(len).flat_map(|run| std::iter::repeat_n(peak(run), run.len())).collect()
}

/// The two operands of a product, and how far each element may be moved before it is multiplied.
struct Factors<'a> {
    a: &'a Array,
    b: &'a Array,
    moves: [Vec<f64>; 2],
}

impl<'a> Factors<'a> {
    fn new(op: &Op, a: &'a Array, b: &'a Array, matrix_units: bool) -> Self {
        let to_halves = matrix_units && [a.dtype, b.dtype] != [DType::F32; 2];
        let rounding = |x: &Array, is_rounded: bool| -> Vec<f64> {
            let peaks = peaks(x, if x.dtype.block_len() > 1 { x.dtype.block_len() } else { x.values.len() });
            let each = |(&value, peak): (&f32, f64)| match x.dtype {
                // As for an embedding; with matrix units, the two steps may be in F16.
                dtype if dtype.block_len() > 1 => {
                    peak * if to_halves { 2.0 * HALF_ROUNDING } else { 4.0 * ULP }
                }
                _ if !to_halves => 0.0,
                // Precision is lost below about 2⁻²⁵ of the largest value.
                _ if f64::from(value.abs()) < peak / f64::from(1 << 24) => {
                    HALF_ROUNDING * peak / f64::from(1 << 24)
                }
                _ if is_rounded => HALF_ROUNDING * f64::from(value.abs()),
                _ => 0.0,
            };
            x.values.iter().zip(peaks).map(each).collect()
        };
        // A 16-bit value that is scaled by a power of two stays exact. Linear may scale `x` by any number.
        let mut moves = [
            rounding(a, a.dtype == DType::F32 || matches!(op, Op::Linear)),
            rounding(b, b.dtype == DType::F32),
        ];
        if b.dtype.block_len() > 1 {
            // Half of one of the 127 steps up to the largest of each 32.
            moves[0].iter_mut().zip(peaks(a, 32)).for_each(|(moved, peak)| *moved += peak / 254.0);
        }
        Self { a, b, moves }
    }

    /// `alpha` times the sum of the products of these elements, plus `addend`.
    fn sum(&self, terms: impl Iterator<Item = (usize, usize)>, alpha: f64, addend: f64) -> Bounded {
        let (mut sum, mut magnitude, mut moved, mut moved_squares, mut count) = (0.0, 0.0, 0.0, 0.0, 0);
        for (i, j) in terms {
            let (a, b, a_move, b_move) = (self.a.at(i), self.b.at(j), self.moves[0][i], self.moves[1][j]);
            let term_move = a_move * (b.abs() + b_move) + b_move * a.abs();
            (sum, magnitude, count) = (sum + a * b, magnitude + (a * b).abs(), count + 1);
            (moved, moved_squares) = (moved + term_move, moved_squares + term_move * term_move);
        }
        // The operands' roundings are independent and even, so 4 roots of the squares are 7 deviations.
        let rounding = f64::min(moved, 4.0 * f64::sqrt(moved_squares));
        let summing = sum_error(count) * (alpha.abs() * magnitude + addend.abs());
        within(alpha * sum + addend, alpha.abs() * rounding + summing)
    }
}
