//! Products of many rows, in tiles.

use std::ops::RangeInclusive;

use pewter_graph::{Result, Rows};
use serde::Serialize;

use super::{Crossover, Input, Place, Reading, Shared, Stack};
use crate::dispatch::Resource;
use crate::layout::UNIT;
use crate::lower::array::Array;
use crate::lower::rows::threads_for;
use crate::lower::{Bindings, Lowering, Operand};
use crate::step_data::StepSizes;
use crate::tuning::{Tile, Workload};
use crate::{Matrices, Tier};

/// The row counts that get a tile of their own, each with the count that it is chosen for.
const ROW_CLASSES: [Class; 4] = [(1..=16, 16), (17..=48, 32), (49..=192, 128), (193..=usize::MAX, 512)];

/// What the largest input of a row becomes in f16, for sums in f32 and for sums of 32 products in f16.
const PEAK_FOR_MATRICES: usize = 1 << 14;
const PEAK_FOR_HALF_SUMS: usize = 1 << 10;

type Class = (RangeInclusive<usize>, usize);

#[derive(Clone, Copy, PartialEq, Serialize)]
struct ToHalves {
    columns: usize,
    units: usize,
    peak: usize,
    /// Each four elements go in the order in which the weights' bytes become halves.
    interleaved: bool,
    threads: usize,
}

/// The parameters of `linear_portable` and `linear_matrix`.
#[derive(Serialize)]
struct Tiles<T> {
    tile: T,
    /// Portable sums start in f16.
    in_halves: bool,
    interleaved: bool,
}

/// An input that has been rounded to f16. Later products share it, until its source is written.
pub struct Halved {
    key: (Array, Rows, ToHalves),
    halves: Operand,
    scales: Operand,
}

impl Halved {
    pub fn source(&self) -> Resource {
        self.key.0.resource
    }
}

impl Lowering<'_> {
    pub(super) fn tiled(&mut self, shared: &Shared, crossover: Crossover) -> Result<()> {
        let reached = |(counts, _): &Class| {
            crossover.reaches(&(*counts.start().max(&(crossover.few + 1))..=*counts.end()))
        };
        let classes = Vec::from_iter(ROW_CLASSES.into_iter().filter(reached));
        let (caps, tuning) = (&self.target.caps, &self.target.tuning);
        let on_matrices = caps.matrices().filter(|_| self.tier == Tier::Matrix).and_then(|matrices| {
            let tiles = |&(_, rows): &Class| match shared.experts {
                Some(stack) => tuning.expert_tiles(caps, matrices, stack.rows_of_each(rows)),
                None => tuning.tiles(caps, matrices, rows, shared.matrix_rows()),
            };
            let options = Vec::from_iter(classes.iter().map(tiles));
            options.iter().all(|tiles| !tiles.is_empty()).then_some((matrices, options))
        });
        match on_matrices {
            _ if classes.is_empty() => Ok(()),
            Some((matrices, options)) => {
                self.linear_matrix(shared, crossover, matrices, classes.into_iter().zip(options))
            }
            None => self.linear_portable(shared, crossover, classes),
        }
    }

    fn linear_portable(&mut self, shared: &Shared, crossover: Crossover, classes: Vec<Class>) -> Result<()> {
        // Beside a quantised weight's own error, that of f16 is slight.
        let may_halve = self.has_short_types() && shared.quantized();
        let chosen = Vec::from_iter(classes.into_iter().map(|(counts, typical)| {
            let (rows, matrices) =
                shared.experts.map_or((typical, 1), |stack| (stack.rows_of_each(typical), stack.all));
            let options = self.target.tuning.portable_tiles(may_halve, rows, matrices * shared.matrix_rows());
            (counts, self.choose(&shared.detail, Workload::Tiles(typical), options))
        }));
        for in_halves in [false, true] {
            let chosen = Vec::from_iter(chosen.iter().filter(|(_, tile)| tile.in_halves == in_halves));
            if chosen.is_empty() {
                continue;
            }
            let served = ROW_CLASSES.map(|(counts, _)| chosen.iter().any(|(its, _)| *its == counts));
            let needed = move |step: &StepSizes| {
                ROW_CLASSES
                    .iter()
                    .zip(served)
                    .any(|((counts, _), served)| served && crossover.is_tiled(step, counts))
            };
            let (bindings, input) = match shared.input {
                _ if in_halves => (self.halve_input(shared, PEAK_FOR_HALF_SUMS, false, needed)?, None),
                Input::Baked(x, Some(norm)) => {
                    let normed = self.scratch(shared.rows, shared.columns);
                    self.norm_before_product(x, norm, normed, needed)?;
                    (
                        shared.bindings().read("x", normed),
                        Some(Reading { x: Place::Baked(normed), norm: None }),
                    )
                }
                _ => self
                    .bind_input(shared.bindings(), &shared.input)
                    .map(|(bindings, x)| (bindings, Some(x)))?,
            };
            for (counts, tile) in chosen {
                let parameters = (Tiles { tile, in_halves, interleaved: false }, &input);
                let kernel = ("linear_portable", bindings.clone().into_sliced(), parameters);
                self.emit_tiles(kernel, shared, crossover, counts.clone(), [tile.rows, tile.columns]);
            }
        }
        Ok(())
    }

    fn linear_matrix(
        &mut self,
        shared: &Shared,
        crossover: Crossover,
        matrices: Matrices,
        classes: impl Iterator<Item = (Class, Vec<Tile>)>,
    ) -> Result<()> {
        let units = self.matrix_units(matrices);
        let interleaved = units.vector_tiles && shared.quantized();
        let needed = move |step: &StepSizes| crossover.few_rows(step).is_none();
        let bindings = self.halve_input(shared, PEAK_FOR_MATRICES, interleaved, needed)?;
        // A GPU with larger matrices ends any product in milliseconds, and a parameter costs NVIDIA's a microsecond.
        let bindings = if matrices.side < 16 { bindings.into_sliced() } else { bindings };
        for ((counts, typical), options) in classes {
            let tile = self.choose(&shared.detail, Workload::Tiles(typical), options);
            let parameters = (Tiles { tile, in_halves: false, interleaved }, &units);
            let kernel = ("linear_matrix", bindings.clone(), parameters);
            self.emit_tiles(kernel, shared, crossover, counts, [tile.rows, tile.columns]);
        }
        Ok(())
    }

    /// Rounds the input to f16 in the steps where that is `needed`, and gives the bindings of a product that reads it.
    fn halve_input(
        &mut self,
        shared: &Shared,
        peak: usize,
        interleaved: bool,
        needed: impl Fn(&StepSizes) -> bool + Send + Sync + 'static,
    ) -> Result<Bindings> {
        let Shared { rows, columns, units, .. } = *shared;
        let form = ToHalves { columns, units, peak, interleaved, threads: threads_for(8 * units) };
        // Where the rows vary, so does which products need it.
        let key = match (&shared.input, rows) {
            (Input::Array(x), Rows::Fixed(_)) => Some((x.clone(), rows, form)),
            _ => None,
        };
        let (halves, scales) = match self.halved.iter().find(|halved| Some(&halved.key) == key.as_ref()) {
            Some(halved) => (halved.halves, halved.scales),
            None => {
                let each = shared.experts.map_or(1, Stack::inputs);
                let (halves, scales) =
                    (self.scratch(rows, each * units * UNIT / 2), self.scratch(rows, each));
                let bindings = if each > 1 { Bindings::sliced() } else { shared.input.first_bindings() };
                let bindings = bindings.write("halves", halves).write("scales", scales);
                let (bindings, input) = self.bind_input(bindings, &shared.input)?;
                self.emit("to_halves", "", bindings, (form, input), move |step| {
                    [step.rows(rows) * each, 1, usize::from(needed(step))]
                });
                self.halved.extend(key.map(|key| Halved { key, halves, scales }));
                (halves, scales)
            }
        };
        Ok(shared.bindings().read("halves", halves).read("scales", scales))
    }

    /// A workgroup for each tile, in steps whose row count is in `counts`.
    fn emit_tiles(
        &mut self,
        (template, bindings, parameters): (&'static str, Bindings, impl Serialize),
        shared: &Shared,
        crossover: Crossover,
        counts: RangeInclusive<usize>,
        [tile_rows, tile_columns]: [usize; 2],
    ) {
        let (parts, groups) =
            shared.share_out(tile_columns / shared.matrices, false, self.has_short_loads(&shared.layouts));
        let experts = shared.experts;
        let bindings = match experts {
            Some(stack) => self.bind_groups(bindings, stack, crossover, (counts.clone(), tile_rows)),
            None => bindings,
        };
        let grid = move |step: &StepSizes| {
            let rows = step.rows(crossover.rows);
            let tiles = experts.map_or(rows.div_ceil(tile_rows), |stack| stack.most_tiles(rows, tile_rows));
            [tiles, groups, usize::from(crossover.is_tiled(step, &counts))]
        };
        let least_groups = self.target.tuning.busy_groups;
        let dispatch = self.emit(template, &shared.detail, bindings, (parameters, parts), grid);
        (dispatch.work, dispatch.least_groups) = (shared.work(), least_groups);
    }
}
