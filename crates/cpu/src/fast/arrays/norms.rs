//! The ops that first measure a vector or a group, and then rescale it.

use std::ops::Range;

use pewter_graph::{Function, Norm, Result};

use super::vectors::Vectors;
use super::walk::Walk;
use super::{Arrays, carve, piece};
use crate::array::{Array, Target};
use crate::fast::rows::GRAIN;
use crate::math::{HIDDEN, exp};

/// A longer vector is taken in pieces, and loaded twice.
const PIECE: usize = 4096;

fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(PIECE)).map(move |number| piece(number, PIECE, len))
}

/// Loads `columns` of the innermost vector at `start`.
fn load<'a>(
    v: &dyn Vectors,
    x: &Array<'_>,
    start: usize,
    columns: &Range<usize>,
    room: &'a mut [f32],
) -> &'a mut [f32] {
    let (stride, values) = (x.axis(0).1, &mut room[..columns.len()]);
    x.load(v, start + columns.start * stride, stride, values);
    values
}

/// Sums in f64 about one of the elements, so that neither their number nor their mean costs accuracy.
struct Moments {
    pivot: f64,
    sums: [f64; 2],
    count: usize,
}

impl Moments {
    /// Of the `rows` vectors from `start` on. The last piece is left in `room`.
    fn of(
        v: &dyn Vectors,
        x: &Array<'_>,
        start: usize,
        rows: usize,
        centred: bool,
        room: &mut [f32],
    ) -> Self {
        let (len, pivot) = (x.axis(0).0, if centred { x.value(start) } else { 0.0 });
        let mut sums = [0.0; 2];
        for row in 0..rows {
            for columns in pieces(len) {
                let [sum, squares] = v.sums(load(v, x, start + row * x.axis(1).1, &columns, room), pivot);
                sums = [if centred { sums[0] + sum } else { 0.0 }, sums[1] + squares];
            }
        }
        Self { pivot, sums, count: rows * len }
    }

    /// What to subtract, and what to multiply by then.
    fn mean_and_factor(&self, eps: f32) -> (f64, f64) {
        let [mean, square] = self.sums.map(|sum| sum / self.count as f64);
        (self.pivot + mean, (square - mean * mean + f64::from(eps)).sqrt().recip())
    }
}

impl Arrays {
    pub(super) fn norm(
        &mut self,
        x: Array<'_>,
        norm: Norm,
        [scale, shift]: [Option<Array<'_>>; 2],
        out: &Target<'_>,
    ) -> Result<()> {
        let (walk, (len, stride)) = (Walk::new(out, [Some(x), scale, shift], 1), out.axis(0));
        self.share(walk.count(), GRAIN.div_ceil(len), &[PIECE; 2], &|v, rows, room| {
            let [room, other] = carve(room, [PIECE; 2]);
            for at in rows.map(|row| walk.at(row)) {
                let (mean, factor) =
                    Moments::of(v, &x, at[1], 1, norm.centred, room).mean_and_factor(norm.eps);
                for columns in pieces(len) {
                    let values =
                        if len > PIECE { load(v, &x, at[1], &columns, room) } else { &mut room[..len] };
                    v.standardise(values, mean, factor as f32, 0.0);
                    if let Some(scale) = &scale {
                        let scale = load(v, scale, at[2], &columns, other);
                        if norm.scale_offset != 0.0 {
                            v.standardise(scale, 0.0, 1.0, norm.scale_offset);
                        }
                        v.apply(Function::Mul, values, scale, &[]);
                    }
                    if let Some(shift) = &shift {
                        v.apply(Function::Add, values, load(v, shift, at[3], &columns, other), &[]);
                    }
                    // SAFETY: the pool's ranges of rows are disjoint.
                    unsafe { out.store(v, at[0] + columns.start * stride, stride, values) };
                }
            }
        })
    }

    pub(super) fn group_norm(
        &mut self,
        x: Array<'_>,
        groups: usize,
        norm: Norm,
        scale_and_shift: [Option<Array<'_>>; 2],
        out: &Target<'_>,
    ) -> Result<()> {
        let ([batch, channels, places], from, to) = (out.dims(), x.strides::<3>(), out.strides::<3>());
        let members = channels / groups;
        self.share(batch * groups, GRAIN.div_ceil(members * places), &[PIECE], &|v, tasks, room| {
            for (item, first) in tasks.map(|task| (task / groups, task % groups * members)) {
                let moments = Moments::of(v, &x, item * from[0] + first * from[1], members, true, room);
                let (mean, factor) = moments.mean_and_factor(norm.eps);
                for channel in first..first + members {
                    let [scale, shift] =
                        scale_and_shift.map(|part| part.map(|x| x.value(channel * x.axis(0).1)));
                    let factor = factor * scale.map_or(1.0, |scale| f64::from(norm.scale_offset) + scale);
                    for columns in pieces(places) {
                        let values = load(v, &x, item * from[0] + channel * from[1], &columns, room);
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
                for columns in pieces(len) {
                    softmax.weigh(v, load(v, &x, at[1], &columns, room));
                }
                for columns in pieces(len) {
                    if len > PIECE {
                        v.weigh(load(v, &x, at[1], &columns, room), &mut softmax.top);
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
            v.apply(Function::Scale(self.total.recip()), values, &[], &[]);
        }
    }
}
