//! Products of many rows, in tiles.

use std::ops::RangeInclusive;

use minijinja::value::{Serde, merge_maps};
use minijinja::{Value, context};
use pewter_graph::Result;

use super::{Route, Shared, first_bindings};
use crate::fuse::Product;
use crate::layout::UNIT;
use crate::lower::rows::threads_for;
use crate::lower::{Bindings, Lowering};
use crate::step_data::StepSizes;
use crate::tuning::{Tile, Workload};
use crate::{Api, Matrices, Tier};

/// The row counts that get a tile of their own, each with the count that it is chosen for.
const ROW_CLASSES: [Class; 4] = [(1..=16, 16), (17..=48, 32), (49..=192, 128), (193..=usize::MAX, 512)];

/// What the largest input of a row becomes in f16, for sums in f32 and for sums of 32 products in f16.
const PEAK_FOR_MATRICES: usize = 1 << 14;
const PEAK_FOR_HALF_SUMS: usize = 1 << 10;

type Class = (RangeInclusive<usize>, usize);

impl Lowering<'_> {
    pub(super) fn tiled(&mut self, product: &Product, shared: &Shared, route: Route) -> Result<()> {
        let reached =
            |(counts, _): &Class| route.reaches(&(*counts.start().max(&(route.few + 1))..=*counts.end()));
        let classes = Vec::from_iter(ROW_CLASSES.into_iter().filter(reached));
        let (caps, tuning) = (&self.target.caps, &self.target.tuning);
        let on_matrices = caps.matrices().filter(|_| self.tier == Tier::Matrix).and_then(|matrices| {
            let tiles = |&(_, rows): &Class| tuning.tiles(caps, matrices, rows, shared.matrix_rows());
            let options = Vec::from_iter(classes.iter().map(tiles));
            options.iter().all(|tiles| !tiles.is_empty()).then_some((matrices, options))
        });
        match on_matrices {
            _ if classes.is_empty() => Ok(()),
            Some((matrices, options)) => {
                self.linear_matrix(product, shared, route, matrices, classes.into_iter().zip(options))
            }
            None => self.linear_portable(product, shared, route, classes),
        }
    }

    fn linear_portable(
        &mut self,
        product: &Product,
        shared: &Shared,
        route: Route,
        classes: Vec<Class>,
    ) -> Result<()> {
        // Beside a quantised weight's own error, that of f16 is slight.
        let may_halve = self.has_short_types() && shared.quantized();
        let chosen = Vec::from_iter(classes.into_iter().map(|(counts, typical)| {
            let options = self.target.tuning.portable_tiles(may_halve, typical, shared.matrix_rows());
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
                    .any(|((counts, _), served)| served && route.is_tiled(step, counts))
            };
            let (bindings, input) = match product.norm {
                _ if in_halves => {
                    (self.halve_input(product, shared, PEAK_FOR_HALF_SUMS, false, needed)?, context! {})
                }
                Some(norm) => {
                    let x = self.scratch(shared.rows, shared.columns);
                    self.norm_before_product(product.x, norm, x, needed)?;
                    (shared.bindings().read("x", x), context! { x })
                }
                None => self.bind_input(shared.bindings(), product)?,
            };
            for (counts, tile) in chosen {
                let constants = context! { in_halves, tile => Serde(tile), ..input.clone() };
                let kernel = ("linear_portable", bindings.clone().into_sliced(), constants);
                self.emit_tiles(kernel, shared, route, counts.clone(), [tile.rows, tile.columns]);
            }
        }
        Ok(())
    }

    fn linear_matrix(
        &mut self,
        product: &Product,
        shared: &Shared,
        route: Route,
        Matrices { side, width }: Matrices,
        classes: impl Iterator<Item = (Class, Vec<Tile>)>,
    ) -> Result<()> {
        let (vector_tiles, on_metal) = (self.target.tuning.packed_halves, self.target.caps.api == Api::Metal);
        let interleaved = vector_tiles && shared.quantized();
        let needed = move |step: &StepSizes| route.few_rows(step).is_none();
        let bindings = self.halve_input(product, shared, PEAK_FOR_MATRICES, interleaved, needed)?;
        // A GPU with larger matrices ends any product in milliseconds, and a parameter costs NVIDIA's a microsecond.
        let bindings = if side < 16 { bindings.into_sliced() } else { bindings };
        for ((counts, typical), options) in classes {
            let tile = self.choose(&shared.detail, Workload::Tiles(typical), options);
            let constants = context! {
                needs_matrices => true, tile => Serde(tile), side, width, vector_tiles, interleaved, on_metal
            };
            let kernel = ("linear_matrix", bindings.clone(), constants);
            self.emit_tiles(kernel, shared, route, counts, [tile.rows, tile.columns]);
        }
        Ok(())
    }

    /// Rounds the input to f16 in the steps where that is `needed`, and gives the bindings of a product that reads it.
    fn halve_input(
        &mut self,
        product: &Product,
        shared: &Shared,
        peak: usize,
        interleaved: bool,
        needed: impl Fn(&StepSizes) -> bool + Send + Sync + 'static,
    ) -> Result<Bindings> {
        let (rows, units) = (shared.rows, shared.units);
        let (halves, scales) = (self.scratch(rows, units * UNIT / 2), self.scratch(rows, 1));
        let bindings = first_bindings(product).write("halves", halves).write("scales", scales);
        let (bindings, input) = self.bind_input(bindings, product)?;
        let threads = threads_for(8 * units);
        let constants = context! { columns => shared.columns, units, peak, interleaved, threads, ..input };
        self.emit("to_halves", "", bindings, constants, move |step| {
            [step.rows(rows), 1, usize::from(needed(step))]
        });
        Ok(shared.bindings().read("halves", halves).read("scales", scales))
    }

    /// A workgroup for each tile, in steps whose row count is in `counts`.
    fn emit_tiles(
        &mut self,
        (template, bindings, constants): (&'static str, Bindings, Value),
        shared: &Shared,
        route: Route,
        counts: RangeInclusive<usize>,
        [tile_rows, tile_columns]: [usize; 2],
    ) {
        let (parts, groups) = shared.share_out(tile_columns / shared.matrices, false);
        let grid = move |step: &StepSizes| {
            [step.rows(route.rows).div_ceil(tile_rows), groups, usize::from(route.is_tiled(step, &counts))]
        };
        let parts = context! { short_loads => self.has_short_loads(&shared.layouts), ..parts };
        let least_groups = self.target.tuning.busy_groups;
        let dispatch = self.emit(template, &shared.detail, bindings, merge_maps([constants, parts]), grid);
        (dispatch.work, dispatch.least_groups) = (shared.work(), least_groups);
    }
}
