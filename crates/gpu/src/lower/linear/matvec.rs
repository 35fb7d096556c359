//! Products of one row of input, and of a few.

use minijinja::value::{Serde, merge_maps};
use minijinja::{Value, context};
use pewter_graph::{EXACT_TOKENS, Result, Rows};

use super::{Route, Shared, first_bindings};
use crate::Tier;
use crate::fuse::Product;
use crate::layout::Layout;
use crate::lower::Lowering;
use crate::tuning::{FEW_ROWS, Matvec, MatvecShape, Workload};

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, product: &Product, shared: &Shared, route: Route) -> Result<()> {
        if !route.reaches(&(1..=route.few)) {
            return Ok(());
        }
        let tuning = &self.target.tuning;
        let matvec = Matvec {
            results: shared.results(),
            units: shared.units,
            matrices: shared.matrices,
            subgroups: self.tier > Tier::Portable,
            dense: !shared.quantized(),
            nibbles: shared.layouts.iter().all(|layout| layout.nibbles.is_some()),
            int8: tuning.int8_activations && shared.quantized() && self.tier > Tier::Portable,
        };
        let single = self.choose(&shared.detail, Workload::OneRow, matvec.single_shapes(tuning));
        let padded_units = shared.units.next_multiple_of(single.lanes);
        let (rows, short_loads) = (shared.rows, self.has_short_loads(&shared.layouts));
        if route.reaches(&(1..=1)) {
            let (constants, groups) =
                shaped(shared, matvec, single, padded_units.min(matvec.most_staged_units()));
            let (bindings, input) = self.bind_input(shared.bindings(), product)?;
            let constants = context! { short_loads, ..merge_maps([input, constants]) };
            self.emit("matvec", &shared.detail, bindings, constants, move |step| {
                [usize::from(step.rows(rows) == 1), groups, 1]
            })
            .work = shared.work();
        }
        if !route.reaches(&(2..=route.few)) {
            return Ok(());
        }

        let most = rows.count().unwrap_or(route.few.max(EXACT_TOKENS));
        let most_rows = Rows::Fixed(most);
        let staged = self.scratch(most_rows, padded_units * if matvec.int8 { 8 } else { 32 });
        let facts = self.scratch(most_rows, 4 * padded_units);
        let scales = product.norm.map(|_| self.scratch(most_rows, 1));
        let count = move |step: &_| route.few_rows(step).filter(|&count| count > 1).unwrap_or(0);

        let bindings = first_bindings(product).write("staged", staged).write("run_facts", facts);
        let bindings = scales.into_iter().fold(bindings, |bindings, scales| bindings.write("scales", scales));
        let (bindings, input) = self.bind_input(bindings, product)?;
        // A norm needs the whole row.
        let group_runs = if scales.is_some() { 2 * padded_units } else { single.threads };
        let constants = context! {
            to_buffers => true,
            group_runs,
            threads => single.threads,
            lanes => single.lanes,
            in_registers => single.in_registers,
            run_gap => shared.layouts[0].run_gap,
            int8 => matvec.int8,
            staged_runs => 2 * padded_units,
            columns => shared.columns,
            units => shared.units,
            ..input
        };
        self.emit("stage_rows", "", bindings, constants, move |step| {
            [count(step), (2 * padded_units).div_ceil(group_runs), 1]
        });

        let bindings = shared
            .bindings()
            .read("prepared_runs", staged)
            .read("prepared_facts", facts)
            .read_if("scales", scales);
        for (counts, typical) in [(2..=FEW_ROWS, FEW_ROWS), (FEW_ROWS + 1..=most, EXACT_TOKENS)] {
            if !route.reaches(&counts) {
                continue;
            }
            let options = matvec.few_shapes(tuning, single, typical);
            let shape = self.choose(&shared.detail, Workload::FewRows(typical), options);
            let (constants, groups) = shaped(shared, matvec, shape, shape.inputs * shape.depth * shape.lanes);
            let constants = context! {
                prepared => true, row_runs => 2 * padded_units, norm => scales.is_some(), short_loads, ..constants
            };
            self.emit(
                "matvec",
                &format!("few {}", shared.detail),
                bindings.clone(),
                constants,
                move |step| {
                    [count(step).div_ceil(shape.inputs), groups, usize::from(counts.contains(&count(step)))]
                },
            )
            .work = shared.work();
        }
        Ok(())
    }
}

/// The kernel's constants, and its workgroups for each row or few rows.
fn shaped(shared: &Shared, matvec: Matvec, shape: MatvecShape, staged_units: usize) -> (Value, usize) {
    // Where 16-bit loads choose between matrices, LLVM keeps an address for each and no longer joins them.
    let apart = shared.layouts.iter().any(Layout::is_short_aligned);
    let (constants, groups) = shared.share_out(shape.threads / shape.lanes * shape.team_rows, apart);
    let constants = merge_maps([Serde(shape).into(), constants]);
    (
        context! { int8 => matvec.int8, staged_runs => 2 * staged_units, run_gap => shared.layouts[0].run_gap, ..constants },
        groups,
    )
}
