//! Products of one row of input, and of a few.

use pewter_graph::{EXACT_TOKENS, Result, Rows};
use serde::Serialize;

use super::{Crossover, Linear, Shared};
use crate::Tier;
use crate::layout::Layout;
use crate::lower::Lowering;
use crate::tuning::{FEW_ROWS, Matvec, MatvecShape, Workload};

/// The parameters of `kernels/linear/staging.wgsl`, beside a [`MatvecShape`].
#[derive(Serialize)]
struct Staging {
    int8: bool,
    run_gap: usize,
    /// The runs of 16 columns that are staged at once, and those of them that a workgroup makes.
    staged_runs: usize,
    group_runs: usize,
}

#[derive(Serialize)]
struct StageRows {
    to_buffers: bool,
    columns: usize,
    units: usize,
}

/// The parameters of `matvec` after `stage_rows`.
#[derive(Serialize)]
struct Prepared {
    prepared: bool,
    row_runs: usize,
    /// Each row has a norm's scale.
    norm: bool,
}

impl Lowering<'_> {
    pub(super) fn matvec(&mut self, shared: &Shared, crossover: Crossover) -> Result<()> {
        if !crossover.reaches(&(1..=crossover.few)) {
            return Ok(());
        }
        let tuning = &self.target.tuning;
        let matvec = Matvec {
            results: shared.results() * shared.pairs(),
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
        if crossover.reaches(&(1..=1)) {
            let (parameters, groups) =
                shaped(shared, matvec, single, padded_units.min(matvec.most_staged_units()), short_loads);
            let (bindings, input) = self.bind_input(shared.bindings(), &shared.input)?;
            // Rows seldom share an expert, so there each takes the kernel for one.
            let (most, pairs) = (shared.experts.map_or(1, |_| usize::MAX), shared.pairs());
            self.emit("matvec", &shared.detail, bindings, (parameters, input), move |step| {
                [crossover.few_rows(step).filter(|&count| count <= most).unwrap_or(0) * pairs, groups, 1]
            })
            .work = shared.work();
        }
        if !crossover.reaches(&(2..=crossover.few)) || shared.experts.is_some() {
            return Ok(());
        }

        let most = rows.count().unwrap_or(crossover.few.max(EXACT_TOKENS));
        let most_rows = Rows::Fixed(most);
        let staged = self.scratch(most_rows, padded_units * if matvec.int8 { 8 } else { 32 });
        let facts = self.scratch(most_rows, 4 * padded_units);
        let scales = shared.input.norm().map(|_| self.scratch(most_rows, 1));
        let count = move |step: &_| crossover.few_rows(step).filter(|&count| count > 1).unwrap_or(0);

        let bindings = shared.input.first_bindings().write("staged", staged).write("run_facts", facts);
        let bindings = scales.into_iter().fold(bindings, |bindings, scales| bindings.write("scales", scales));
        let (bindings, input) = self.bind_input(bindings, &shared.input)?;
        // A norm needs the whole row.
        let group_runs = if scales.is_some() { 2 * padded_units } else { single.threads };
        let (int8, run_gap) = (matvec.int8, shared.layouts[0].run_gap);
        let staging = Staging { int8, run_gap, staged_runs: 2 * padded_units, group_runs };
        let parameters = (
            StageRows { to_buffers: true, columns: shared.columns, units: shared.units },
            staging,
            single,
            input,
        );
        self.emit("stage_rows", "", bindings, parameters, move |step| {
            [count(step), (2 * padded_units).div_ceil(group_runs), 1]
        });

        let bindings = shared
            .bindings()
            .read("prepared_runs", staged)
            .read("prepared_facts", facts)
            .read_if("scales", scales);
        for (counts, typical) in [(2..=FEW_ROWS, FEW_ROWS), (FEW_ROWS + 1..=most, EXACT_TOKENS)] {
            if !crossover.reaches(&counts) {
                continue;
            }
            let options = matvec.few_shapes(tuning, single, typical);
            let shape = self.choose(&shared.detail, Workload::FewRows(typical), options);
            let (parameters, groups) =
                shaped(shared, matvec, shape, shape.inputs * shape.depth * shape.lanes, short_loads);
            let parameters =
                (parameters, Prepared { prepared: true, row_runs: 2 * padded_units, norm: scales.is_some() });
            self.emit(
                "matvec",
                &format!("few {}", shared.detail),
                bindings.clone(),
                parameters,
                move |step| {
                    [count(step).div_ceil(shape.inputs), groups, usize::from(counts.contains(&count(step)))]
                },
            )
            .work = shared.work();
        }
        Ok(())
    }
}

/// The kernel's parameters, and its workgroups for each row or few rows.
fn shaped<'a>(
    shared: &'a Shared,
    matvec: Matvec,
    shape: MatvecShape,
    staged_units: usize,
    short_loads: bool,
) -> ((Linear<'a>, MatvecShape, Staging), usize) {
    // Where 16-bit loads choose between matrices, LLVM keeps an address for each and no longer joins them.
    let apart = shared.layouts.iter().any(Layout::is_short_aligned);
    let (linear, groups) =
        shared.share_out(shape.threads / shape.lanes * shape.team_rows, apart, short_loads);
    let (run_gap, staged_runs) = (shared.layouts[0].run_gap, 2 * staged_units);
    ((linear, shape, Staging { int8: matvec.int8, run_gap, staged_runs, group_runs: staged_runs }), groups)
}
