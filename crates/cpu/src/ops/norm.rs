//! The ops that first measure a vector or a group, and then rescale it.

use std::ops::Range;

use pewter_graph::{Function, Norm, Result, Tensor};

use super::rows::EachRow;
use super::strided::Walk;
use super::{GRAIN, Ops, Vectors, pieces};
use crate::array::{Array, Strided, Target};
use crate::executor::Operands;
use crate::math::{HIDDEN, exp, fold};
use crate::memory::carve;
use crate::simd::Simd;

/// A longer vector is taken in pieces, and loaded twice.
const PIECE: usize = 4096;

impl Array<'_> {
    /// Loads `columns` of the innermost vector at `start`.
    fn part<'a>(
        &self,
        v: &dyn Vectors,
        start: usize,
        columns: &Range<usize>,
        room: &'a mut [f32],
    ) -> &'a mut [f32] {
        let (stride, values) = (self.axis(0).1, &mut room[..columns.len()]);
        self.load(v, start + columns.start * stride, stride, values);
        values
    }
}

/// What to subtract from the `rows` vectors from `start` on, and what to multiply them by then. The last piece is left
/// in `room`.
fn measure(
    v: &dyn Vectors,
    x: &Array,
    start: usize,
    rows: usize,
    norm: Norm,
    room: &mut [f32],
) -> (f64, f64) {
    // The sums are in f64 and about one of the elements, so that neither their number nor their mean costs accuracy.
    let (len, pivot) = (x.axis(0).0, if norm.centred { x.value(start) } else { 0.0 });
    let mut sums = [0.0; 2];
    for row in 0..rows {
        for columns in pieces(0..len, PIECE) {
            let [sum, squares] = v.sums(x.part(v, start + row * x.axis(1).1, &columns, room), pivot);
            sums = [if norm.centred { sums[0] + sum } else { 0.0 }, sums[1] + squares];
        }
    }
    let [mean, square] = sums.map(|sum| sum / (rows * len) as f64);
    (pivot + mean, (square - mean * mean + f64::from(norm.eps)).sqrt().recip())
}

impl<S: Simd> EachRow<'_, S> {
    pub fn rms_norm(self, x: Strided<'_>, weight: &[f32], eps: f32, out: &mut [f32]) {
        let len = weight.len();
        self.run(
            out,
            #[inline(always)]
            |row, out| {
                for (x, out) in x.row(row).chunks_exact(len).zip(out.chunks_exact_mut(len)) {
                    let squares = fold(x, 0.0, |x| x * x, |a, b| a + b);
                    let scale = 1.0 / (squares / len as f32 + eps).sqrt();
                    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                        *out = x * scale * weight;
                    }
                }
            },
        );
    }
}

impl Ops {
    pub(super) fn norm(&mut self, operands: &Operands, x: Tensor, norm: Norm) -> Result<()> {
        let (x, out) = (operands.get(x), &operands.out);
        let [scale, shift] = [norm.scale, norm.shift].map(|part| Some(operands.get(part?)));
        let (walk, (len, stride)) = (Walk::new(out, [Some(x), scale, shift], 1), out.axis(0));
        self.share(walk.count(), GRAIN.div_ceil(len), &[PIECE; 2], &|v, rows, room| {
            let [room, other] = carve(room, [PIECE; 2]);
            for at in rows.map(|row| walk.at(row)) {
                let (mean, factor) = measure(v, &x, at[1], 1, norm, room);
                for columns in pieces(0..len, PIECE) {
                    let values =
                        if len > PIECE { x.part(v, at[1], &columns, room) } else { &mut room[..len] };
                    v.standardise(values, mean, factor as f32, 0.0);
                    if let Some(scale) = &scale {
                        let scale = scale.part(v, at[2], &columns, other);
                        if norm.scale_offset != 0.0 {
                            v.standardise(scale, 0.0, 1.0, norm.scale_offset);
                        }
                        v.apply(Function::Mul, values, scale, &[]);
                    }
                    if let Some(shift) = &shift {
                        v.apply(Function::Add, values, shift.part(v, at[3], &columns, other), &[]);
                    }
                    // SAFETY: the pool's ranges of rows are disjoint.
                    unsafe { out.store(v, at[0] + columns.start * stride, stride, values) };
                }
            }
        })
    }

    pub(super) fn group_norm(
        &mut self,
        operands: &Operands,
        x: Tensor,
        groups: usize,
        norm: Norm,
    ) -> Result<()> {
        let (x, out) = (operands.get(x), &operands.out);
        let scale_and_shift = [norm.scale, norm.shift].map(|part| Some(operands.get(part?)));
        let ([batch, channels, places], from, to) = (out.dims(), x.strides::<3>(), out.strides::<3>());
        let members = channels / groups;
        self.share(batch * groups, GRAIN.div_ceil(members * places), &[PIECE], &|v, tasks, room| {
            for (item, first) in tasks.map(|task| (task / groups, task % groups * members)) {
                let (mean, factor) = measure(v, &x, item * from[0] + first * from[1], members, norm, room);
                for channel in first..first + members {
                    let [scale, shift] =
                        scale_and_shift.map(|part| part.map(|x| x.value(channel * x.axis(0).1)));
                    let factor = factor * scale.map_or(1.0, |scale| f64::from(norm.scale_offset) + scale);
                    for columns in pieces(0..places, PIECE) {
                        let values = x.part(v, item * from[0] + channel * from[1], &columns, room);
                        v.standardise(values, mean, factor as f32, shift.unwrap_or(0.0) as f32);
                        let at = item * to[0] + channel * to[1] + columns.start * to[2];
                        // SAFETY: the pool's ranges of groups are disjoint.
                        unsafe { out.store(v, at, to[2], values) };
                    }
                }
            }
        })
    }

    pub(super) fn softmax(&mut self, x: Array<'_>, out: &Target<'_>) -> Result<()> {
        let (walk, (len, stride)) = (Walk::new(out, [Some(x), None, None], 1), out.axis(0));
        self.share(walk.count(), GRAIN.div_ceil(len), &[PIECE], &|v, rows, room| {
            for at in rows.map(|row| walk.at(row)) {
                let mut softmax = Softmax::START;
                for columns in pieces(0..len, PIECE) {
                    softmax.weigh(v, x.part(v, at[1], &columns, room));
                }
                for columns in pieces(0..len, PIECE) {
                    if len > PIECE {
                        v.weigh(x.part(v, at[1], &columns, room), &mut softmax.top);
                    }
                    let weights = &mut room[..columns.len()];
                    softmax.divide(v, weights);
                    // SAFETY: the pool's ranges of rows are disjoint.
                    unsafe { out.store(v, at[0] + columns.start * stride, stride, weights) };
                }
            }
        })
    }
}

/// A softmax in progress.
#[derive(Clone, Copy)]
pub struct Softmax {
    /// The largest score so far. Weights are relative to it.
    top: f32,
    total: f32,
}

impl Softmax {
    /// Neighbouring floats lie so far apart at this top that every hidden score gets a weight of 0.
    pub const START: Self = Self { top: HIDDEN.next_up(), total: 0.0 };

    /// Turns more scores into weights. Returns what the earlier weights must be multiplied by.
    pub fn weigh(&mut self, v: &dyn Vectors, scores: &mut [f32]) -> f32 {
        let earlier = self.top;
        let total = v.weigh(scores, &mut self.top);
        let shrink = if self.top > earlier { exp(earlier - self.top) } else { 1.0 };
        self.total = self.total * shrink + total;
        shrink
    }

    /// Divides by the sum of all weights, or gives zeros if every score was hidden.
    pub fn divide(&self, v: &dyn Vectors, values: &mut [f32]) {
        if self.total == 0.0 {
            values.fill(0.0);
        } else {
            v.scale(values, self.total.recip());
        }
    }
}
