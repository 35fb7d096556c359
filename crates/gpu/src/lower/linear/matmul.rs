//! Products of many rows, in tiles.

use std::ops::RangeInclusive;

use minijinja::context;
use minijinja::value::{Serde, merge_maps};
use pewter_graph::Result;

use super::{Route, Shared, first_bindings};
use crate::fuse::Product;
use crate::layout::UNIT;
use crate::lower::Lowering;
use crate::lower::rows::threads_for;
use crate::step_data::StepSizes;
use crate::tuning::{Occasion, Tile, distinct};
use crate::{Matrices, Tier};

/// The row counts that get a tile of their own, each with the count that it is chosen for.
const ROW_CLASSES: [Class; 4] = [(1..=16, 16), (17..=48, 32), (49..=192, 128), (193..=usize::MAX, 512)];

type Class = (RangeInclusive<usize>, usize);

impl Lowering<'_> {
    pub(super) fn tiled(&mut self, product: &Product, shared: &Shared, route: Route) -> Result<()> {
        let reached =
            |(counts, _): &Class| route.reaches(&(*counts.start().max(&(route.few + 1))..=*counts.end()));
        let classes = Vec::from_iter(ROW_CLASSES.into_iter().filter(reached));
        let (caps, tuning) = (&self.target.caps, &self.target.tuning);
        let on_matrices = caps.matrices().filter(|_| self.tier == Tier::Matrix).and_then(|matrices| {
            let tiles =
                |&(_, rows): &Class| tuning.tiles(caps, matrices, rows, shared.results() * shared.matrices);
            let options = Vec::from_iter(classes.iter().map(tiles));
            options.iter().all(|tiles| !tiles.is_empty()).then_some((matrices, options))
        });
        match on_matrices {
            _ if classes.is_empty() => Ok(()),
            Some((matrices, options)) => {
                self.matmul_matrix(product, shared, route, matrices, classes.into_iter().zip(options))
            }
            None => self.matmul_portable(product, shared, route, classes),
        }
    }

    fn matmul_portable(
        &mut self,
        product: &Product,
        shared: &Shared,
        route: Route,
        classes: Vec<Class>,
    ) -> Result<()> {
        let (bindings, input) = match product.norm {
            Some(norm) => {
                let x = self.scratch(shared.rows, shared.columns);
                self.norm_before_product(product.x, norm, x, move |step: &StepSizes| {
                    route.few_rows(step).is_none()
                })?;
                (shared.bindings().read("x", x), context! { x })
            }
            None => self.bind_input(shared.bindings(), product)?,
        };
        let (constants, groups) = shared.share_out(128 / shared.matrices);
        for (counts, typical) in classes {
            let options = distinct([4, 2, 1].map(|thread_rows: usize| thread_rows.min(typical / 16)));
            let thread_rows = self.choose(&shared.detail, Occasion::Tiles(typical), options);
            let constants = context! { thread_rows, ..merge_maps([input.clone(), constants.clone()]) };
            let grid = tiles(route, counts, 16 * thread_rows, groups);
            self.emit("matmul_portable", &shared.detail, bindings.clone(), constants, grid).work =
                shared.work();
        }
        Ok(())
    }

    fn matmul_matrix(
        &mut self,
        product: &Product,
        shared: &Shared,
        route: Route,
        Matrices { side, width }: Matrices,
        classes: impl Iterator<Item = (Class, Vec<Tile>)>,
    ) -> Result<()> {
        let (rows, units, vector_tiles) = (shared.rows, shared.units, self.target.tuning.packed_halves);
        let interleaved = vector_tiles && shared.quantized();
        let (halves, scales) = (self.scratch(rows, units * UNIT / 2), self.scratch(rows, 1));
        let bindings = first_bindings(product).write("halves", halves).write("scales", scales);
        let (bindings, input) = self.bind_input(bindings, product)?;
        let threads = threads_for(8 * units);
        let constants = context! { columns => shared.columns, units, interleaved, threads, ..input };
        self.emit("to_halves", "", bindings, constants, tiles(route, 1..=usize::MAX, 1, 1));

        for ((counts, typical), options) in classes {
            let tile = self.choose(&shared.detail, Occasion::Tiles(typical), options);
            let (constants, groups) = shared.share_out(tile.columns / shared.matrices);
            let constants = context! {
                needs_matrices => true, tile => Serde(tile), side, width, vector_tiles, interleaved, ..constants
            };
            let bindings = shared.bindings().read("halves", halves).read("scales", scales);
            let grid = tiles(route, counts, tile.rows, groups);
            self.emit("matmul_matrix", &shared.detail, bindings, constants, grid).work = shared.work();
        }
        Ok(())
    }
}

/// A workgroup for each `tile_rows` rows and each of `groups`, in steps whose row count is in `counts`.
fn tiles(
    route: Route,
    counts: RangeInclusive<usize>,
    tile_rows: usize,
    groups: usize,
) -> impl Fn(&StepSizes) -> [usize; 3] + Send + Sync + use<> {
    move |step| {
        let rows = step.rows(route.rows);
        [
            rows.div_ceil(tile_rows),
            groups,
            usize::from(counts.contains(&rows) && route.few_rows(step).is_none()),
        ]
    }
}
