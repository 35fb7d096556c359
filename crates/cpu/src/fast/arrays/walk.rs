//! Finds the elements of a result's operands that belong to each of its indices.

use std::array;

use crate::array::Array;

/// A result has fewer than 2³¹ elements in a row, so no more of its dimensions than this exceed 1.
const MAX_AXES: usize = 32;

/// A number for the result and then one for each operand.
pub type Places = [usize; 4];

#[derive(Clone, Copy)]
pub struct Axis {
    pub len: usize,
    pub strides: Places,
}

impl Axis {
    const UNIT: Self = Self { len: 1, strides: [0; 4] };

    pub fn advance(&self, places: Places, steps: usize) -> Places {
        array::from_fn(|at| places[at] + steps * self.strides[at])
    }
}

pub struct Walk {
    /// Innermost first. None has a length of 1, and those that every tensor allows are merged.
    axes: [Axis; MAX_AXES],
    rank: usize,
}

impl Walk {
    /// Over all dimensions of `out` but the innermost `skipped`.
    pub fn new(out: &Array<'_>, operands: [Option<Array<'_>>; 3], skipped: usize) -> Self {
        let mut walk = Self { axes: [Axis::UNIT; MAX_AXES], rank: 0 };
        for back in skipped..out.rank() {
            let [a, b, c] = operands.map(|operand| operand.map_or(0, |operand| operand.axis(back).1));
            let (len, stride) = out.axis(back);
            let strides = [stride, a, b, c];
            match walk.axes[..walk.rank].last_mut() {
                _ if len == 1 => {}
                Some(inner) if inner.advance([0; 4], inner.len) == strides => inner.len *= len,
                _ => (walk.axes[walk.rank], walk.rank) = (Axis { len, strides }, walk.rank + 1),
            }
        }
        walk
    }

    pub fn count(&self) -> usize {
        self.axes[..self.rank].iter().map(|axis| axis.len).product()
    }

    pub fn at(&self, mut index: usize) -> Places {
        self.axes[..self.rank].iter().fold([0; 4], |places, axis| {
            let steps = index % axis.len;
            index /= axis.len;
            axis.advance(places, steps)
        })
    }

    /// Takes out the innermost dimension of at least `least` elements, or else the longest.
    pub fn take(&mut self, least: usize) -> Axis {
        let best = (0..self.rank).rev().max_by_key(|&axis| self.axes[axis].len.min(least));
        let Some(best) = best else { return Axis::UNIT };
        self.axes[best..self.rank].rotate_left(1);
        self.rank -= 1;
        self.axes[self.rank]
    }
}
