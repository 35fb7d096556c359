//! The shapes worth trying for a matrix-vector product. The first of each list is the rule of thumb.

use std::fmt;

use serde::Serialize;

use super::{FEW_ROWS, Tuning, distinct};
use crate::adapter::MIN_WORKGROUP_MEMORY;

/// Units of input that a workgroup holds at once, within about 24 KiB.
const STAGED_INT8_UNITS: usize = 512;
const STAGED_FLOAT_UNITS: usize = 128;

/// What the choice of a shape depends on.
#[derive(Debug, Clone, Copy)]
pub struct Matvec {
    pub results: usize,
    pub units: usize,
    /// Matrix rows that a result takes: two when gated.
    pub matrices: usize,
    pub dense: bool,
    /// Its codes need only a mask, so that a thread has registers for more rows.
    pub nibbles: bool,
    pub int8: bool,
    pub subgroups: bool,
}

/// How a workgroup shares out the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct MatvecShape {
    pub threads: usize,
    /// Threads that share a matrix row: a power of two from 8.
    pub lanes: usize,
    /// Result columns of such a team.
    pub team_rows: usize,
    /// Units of each matrix row that a thread has in flight.
    pub depth: usize,
    /// Rows of input.
    pub inputs: usize,
    /// Each thread loads its own input, which is otherwise shared through workgroup memory.
    pub in_registers: bool,
    /// The next units are loaded before these are multiplied.
    pub ahead: bool,
}

impl fmt::Display for MatvecShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, lanes, team_rows, depth, inputs, in_registers, ahead } = *self;
        let (place, ahead) =
            (if in_registers { " registers" } else { "" }, if ahead { ", ahead" } else { "" });
        write!(
            f,
            "{threads} threads, {lanes} lanes, {team_rows} rows, {depth} deep, {inputs} in{place}{ahead}"
        )
    }
}

impl Matvec {
    pub fn most_staged_units(self) -> usize {
        if self.int8 { STAGED_INT8_UNITS } else { STAGED_FLOAT_UNITS }
    }

    /// The shape with `streams` matrix rows in a team, and up to `in_flight` units in a thread's registers.
    fn shape(self, [threads, lanes, streams, in_flight]: [usize; 4], in_registers: bool) -> MatvecShape {
        // A dense unit takes four or eight times the registers of a quantised one.
        let in_flight = if self.dense { in_flight.div_ceil(2) } else { in_flight };
        let lanes = lanes.min(self.units.next_power_of_two()).max(8);
        let team_rows = (streams.min(in_flight) / self.matrices).max(1);
        let most_depth = self.units.div_ceil(lanes).min(self.most_staged_units() / lanes);
        let depth = (in_flight / (team_rows * self.matrices)).clamp(1, most_depth.max(1));
        MatvecShape { threads, lanes, team_rows, depth, inputs: 1, in_registers, ahead: false }
    }

    pub fn single_shapes(self, tuning: &Tuning) -> Vec<MatvecShape> {
        let lanes = (self.units.next_power_of_two() / 2).clamp(8, 32);
        let groups = self.results.div_ceil(256 / lanes) / tuning.busy_groups;
        let streams = self.matrices << groups.clamp(1, 4).ilog2();
        let in_flight = if tuning.compact { 2 } else { 4 };
        let usual = [256, lanes, streams, in_flight];
        let staged = |sizes| self.shape(sizes, false);
        if self.int8 || (self.dense && !tuning.input_in_registers) {
            let others =
                [[256, 32, 1, 4], [256, 32, 4, 4], [256, 32, 2, 8], [256, 64, 4, 4], [128, 16, 2, 4]];
            return distinct([usual].into_iter().chain(others).map(staged));
        }
        // None has more than four units in flight. So much code looks fast when one kernel is timed, but in a step
        // it has to be fetched again for each dispatch.
        let (small, ahead) = (|sizes| self.shape(sizes, true), |shape| MatvecShape { ahead: true, ..shape });
        let rows = if self.nibbles || self.dense { in_flight } else { 2 };
        let mut shapes = [
            small([64, lanes, rows, rows]),
            staged(usual),
            small([64, lanes, 4, 4]),
            ahead(small([64, lanes, 2, 2])),
            ahead(small([128, 128, 4, 4])),
            ahead(staged([256, 32, 2, 2])),
            ahead(staged([256, 32, 4, 4])),
            staged([256, 32, 4, 4]),
        ];
        shapes.swap(0, usize::from(!tuning.input_in_registers));
        distinct(shapes)
    }

    /// For `inputs` rows at once. They keep the lanes of `single`, and with them its bits.
    pub fn few_shapes(self, tuning: &Tuning, single: MatvecShape, inputs: usize) -> Vec<MatvecShape> {
        let shape = |[threads, streams, inputs]: [usize; 3], in_registers: bool| {
            let streams = if self.dense { streams.min(2) } else { streams };
            let (threads, team_rows) = (threads.max(single.lanes), streams.div_ceil(self.matrices));
            // Small workgroups hide each other's waits, and need the registers.
            let ahead = !in_registers;
            let mut shape =
                MatvecShape { threads, team_rows, depth: 1, inputs, in_registers, ahead, ..single };
            while self.workgroup_bytes(shape) > MIN_WORKGROUP_MEMORY {
                shape.inputs /= 2;
            }
            shape
        };
        let small = [
            [64, 2, if self.nibbles || self.dense { FEW_ROWS } else { 2 }],
            [64, 2, FEW_ROWS],
            [64, 4, FEW_ROWS],
        ];
        let small = tuning.compact.then_some([64, 1, 2]).into_iter().chain(small);
        let small = small.filter(|_| tuning.input_in_registers).map(|sizes| shape(sizes, true));
        let usual = [[256, 2, inputs], [128, 4, inputs], [128, 2, inputs]];
        let staged = tuning.compact.then_some([256, 1, 2]).into_iter().chain(usual);
        distinct(small.chain(staged.map(|sizes| shape(sizes, false))))
    }

    /// For one pair of a row and an expert, among many. It keeps the lanes of `single`, and with them its bits.
    pub fn pair_shape(self, single: MatvecShape) -> MatvecShape {
        let (threads, team_rows) = (single.lanes.max(64), if self.dense { 2 } else { 4 } / self.matrices);
        MatvecShape { threads, team_rows, depth: 1, inputs: 1, in_registers: true, ahead: false, ..single }
    }

    /// For a few pairs of one expert.
    pub fn grouped_shape(self, tuning: &Tuning) -> MatvecShape {
        let (team_rows, inputs) = (2 / self.matrices, if tuning.compact { 2 } else { FEW_ROWS });
        MatvecShape { threads: 64, lanes: 16, team_rows, depth: 1, inputs, in_registers: true, ahead: false }
    }

    /// The workgroup memory that a shape for several rows takes.
    fn workgroup_bytes(self, shape: MatvecShape) -> usize {
        let MatvecShape { threads, lanes, team_rows, depth, inputs, in_registers, .. } = shape;
        let staged = if in_registers { 0 } else { 2 * depth * lanes * if self.int8 { 24 } else { 72 } };
        let partial = threads / lanes
            * team_rows
            * self.matrices
            * (1 + if self.subgroups { lanes / 4 } else { lanes });
        inputs * (staged + 4 * partial)
    }
}
