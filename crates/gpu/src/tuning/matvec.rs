//! The shapes worth trying for a matrix-vector product. The first of each list is the rule of thumb.

use std::fmt;

use serde::Serialize;

use super::{Tuning, distinct};
use crate::adapter::LEAST_WORKGROUP_MEMORY;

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
}

impl fmt::Display for MatvecShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { threads, lanes, team_rows, depth, inputs } = self;
        write!(f, "{threads} threads, {lanes} lanes, {team_rows} rows, {depth} deep, {inputs} in")
    }
}

impl Matvec {
    pub fn most_staged_units(self) -> usize {
        if self.int8 { STAGED_INT8_UNITS } else { STAGED_FLOAT_UNITS }
    }

    /// The shape with `streams` matrix rows in a team, and up to `in_flight` units in a thread's registers.
    fn shape(self, threads: usize, lanes: usize, streams: usize, in_flight: usize) -> MatvecShape {
        // A dense unit takes four or eight times the registers of a quantised one.
        let in_flight = if self.dense { in_flight.div_ceil(2) } else { in_flight };
        let lanes = lanes.min(self.units.next_power_of_two()).max(8);
        let team_rows = (streams.min(in_flight) / self.matrices).max(1);
        let most_depth = self.units.div_ceil(lanes).min(self.most_staged_units() / lanes);
        let depth = (in_flight / (team_rows * self.matrices)).clamp(1, most_depth);
        MatvecShape { threads, lanes, team_rows, depth, inputs: 1 }
    }

    pub fn single_shapes(self, tuning: &Tuning) -> Vec<MatvecShape> {
        let lanes = (self.units.next_power_of_two() / 2).clamp(8, 32);
        let groups = self.results.div_ceil(256 / lanes) / tuning.busy_groups;
        let streams = self.matrices << groups.clamp(1, 4).ilog2();
        let usual = [256, lanes, streams, if tuning.compact { 2 } else { 4 }];
        let others = [[256, 32, 1, 4], [256, 32, 4, 4], [256, 32, 2, 8], [256, 64, 4, 4], [128, 16, 2, 4]];
        let shape =
            |[threads, lanes, streams, in_flight]: [usize; 4]| self.shape(threads, lanes, streams, in_flight);
        distinct([usual].into_iter().chain(others).map(shape))
    }

    /// For `inputs` rows at once. They keep the lanes of `single`, and with them its bits.
    pub fn few_shapes(self, tuning: &Tuning, single: MatvecShape, inputs: usize) -> Vec<MatvecShape> {
        let shape = |[threads, streams, inputs]: [usize; 3]| {
            let streams = if self.dense { streams.min(2) } else { streams };
            let team_rows = streams.div_ceil(self.matrices);
            let mut shape = MatvecShape { threads, lanes: single.lanes, team_rows, depth: 1, inputs };
            while self.workgroup_bytes(shape) > LEAST_WORKGROUP_MEMORY {
                shape.inputs /= 2;
            }
            shape
        };
        let usual = [[256, 2, inputs], [128, 4, inputs], [128, 2, inputs]];
        distinct(tuning.compact.then_some([256, 1, 2]).into_iter().chain(usual).map(shape))
    }

    /// Of a shape for several rows.
    fn workgroup_bytes(self, MatvecShape { threads, lanes, team_rows, depth, inputs }: MatvecShape) -> usize {
        let staged = 2 * depth * lanes * if self.int8 { 24 } else { 72 };
        let partial = threads / lanes
            * team_rows
            * self.matrices
            * (1 + if self.subgroups { lanes / 4 } else { lanes });
        inputs * (staged + 4 * partial)
    }
}
