//! Products of one row of input, and of a few.

use pewter_graph::{EXACT_TOKENS, Result, Rows};
use serde::Serialize;

use super::{Crossover, Linear, Shared, Stack};
use crate::Tier;
use crate::layout::Layout;
use crate::lower::{Bindings, Lowering};
use crate::step_data::StepSizes;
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
#[derive(Clone, Copy, Serialize)]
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
        let (matvec, tuning) = (self.matvec_of(shared), &self.target.tuning);
        let single = self.choose(&shared.detail, Workload::OneRow, matvec.single_shapes(tuning));
        let padded_units = shared.units.next_multiple_of(single.lanes);
        let (rows, short_loads) = (shared.rows, self.has_short_loads(&shared.layouts));
        // Rows seldom share an expert, so there a few each take the kernel for one.
        let singly = shared.experts.map_or(1, |stack| if stack.fixed { EXACT_TOKENS } else { FEW_ROWS });
        let pairs = shared.pairs();
        if crossover.reaches(&(1..=singly)) {
            let (parameters, groups) =
                shaped(shared, matvec, single, padded_units.min(matvec.most_staged_units()), short_loads);
            let (bindings, input) = self.bind_input(shared.bindings(), &shared.input)?;
            self.emit("matvec", &shared.detail, bindings, (parameters, input), move |step| {
                [crossover.few_rows(step).filter(|&count| count <= singly).unwrap_or(0) * pairs, groups, 1]
            })
            .work = shared.work();
        }
        let most = rows.count().unwrap_or(crossover.few.max(EXACT_TOKENS));
        if most <= singly {
            return Ok(());
        }

        let count = move |step: &_| crossover.few_rows(step).filter(|&count| count > singly).unwrap_or(0);
        let (bindings, prepared) = self.stage_rows(shared, single, most, count)?;
        for (counts, typical) in [(singly + 1..=FEW_ROWS, FEW_ROWS), (FEW_ROWS + 1..=most, EXACT_TOKENS)] {
            if !crossover.reaches(&counts) {
                continue;
            }
            let options = match shared.experts {
                Some(_) => vec![matvec.pair_shape(single)],
                None => matvec.few_shapes(tuning, single, typical),
            };
            let shape = self.choose(&shared.detail, Workload::FewRows(typical), options);
            let (parameters, groups) =
                shaped(shared, matvec, shape, shape.inputs * shape.depth * shape.lanes, short_loads);
            self.emit(
                "matvec",
                &format!("few {}", shared.detail),
                bindings.clone(),
                (parameters, prepared),
                move |step| {
                    [
                        count(step).div_ceil(shape.inputs) * pairs,
                        groups,
                        usize::from(counts.contains(&count(step))),
                    ]
                },
            )
            .work = shared.work();
        }
        Ok(())
    }

    /// For experts, in steps of more rows than `alone` has and too few for tiles. Pairs that chose one matrix share its
    /// decoding.
    pub(super) fn grouped_matvec(
        &mut self,
        shared: &Shared,
        stack: Stack,
        [alone, crossover]: [Crossover; 2],
    ) -> Result<()> {
        let counts = alone.few + 1..=crossover.few;
        if !crossover.reaches(&counts) {
            return Ok(());
        }
        let (matvec, served) = (self.matvec_of(shared), counts.clone());
        let shape = matvec.grouped_shape(&self.target.tuning);
        let count =
            move |step: &StepSizes| if alone.is_tiled(step, &served) { step.rows(alone.rows) } else { 0 };
        let (staged, each) = (count.clone(), stack.inputs());
        let most = crossover.rows.count().unwrap_or(crossover.few);
        let staging = MatvecShape { threads: 256, in_registers: false, ..shape };
        let (bindings, prepared) =
            self.stage_rows(shared, staging, most * each, move |step| staged(step) * each)?;
        let bindings = self.bind_groups(bindings, stack, alone, (counts, shape.inputs));
        let (parameters, groups) =
            shaped(shared, matvec, shape, shape.lanes, self.has_short_loads(&shared.layouts));
        let grid = move |step: &_| [stack.most_tiles(count(step), shape.inputs), groups, 1];
        self.emit("matvec", &format!("few {}", shared.detail), bindings, (parameters, prepared), grid).work =
            shared.work();
        Ok(())
    }

    fn matvec_of(&self, shared: &Shared) -> Matvec {
        Matvec {
            results: shared.results() * shared.pairs(),
            units: shared.units,
            matrices: shared.matrices,
            subgroups: self.tier > Tier::Portable,
            dense: !shared.quantized(),
            nibbles: shared.layouts.iter().all(|layout| layout.nibbles.is_some()),
            int8: self.target.tuning.int8_activations && shared.quantized() && self.tier > Tier::Portable,
        }
    }

    /// Prepares `count` rows of input, at `most`, for a product with the lanes of `shape`, and gives its bindings.
    fn stage_rows(
        &mut self,
        shared: &Shared,
        shape: MatvecShape,
        most: usize,
        count: impl Fn(&StepSizes) -> usize + Send + Sync + 'static,
    ) -> Result<(Bindings, Prepared)> {
        let (int8, padded_units) = (self.matvec_of(shared).int8, shared.units.next_multiple_of(shape.lanes));
        let staged = self.scratch(Rows::Fixed(most), padded_units * if int8 { 8 } else { 32 });
        let facts = self.scratch(Rows::Fixed(most), 4 * padded_units);
        let scales = shared.input.norm().map(|_| self.scratch(Rows::Fixed(most), 1));

        let bindings = shared.input.first_bindings().write("staged", staged).write("run_facts", facts);
        let bindings = scales.into_iter().fold(bindings, |bindings, scales| bindings.write("scales", scales));
        let (bindings, input) = self.bind_input(bindings, &shared.input)?;
        // A norm needs the whole row.
        let (row_runs, norm) = (2 * padded_units, scales.is_some());
        let group_runs = if norm { row_runs } else { shape.threads };
        let staging = Staging { int8, run_gap: shared.layouts[0].run_gap, staged_runs: row_runs, group_runs };
        let own = StageRows { to_buffers: true, columns: shared.columns, units: shared.units };
        let grid = move |step: &_| [count(step), row_runs.div_ceil(group_runs), 1];
        self.emit("stage_rows", "", bindings, (own, staging, shape, input), grid);

        let bindings = shared.bindings().read("prepared_runs", staged).read("prepared_facts", facts);
        Ok((bindings.read_if("scales", scales), Prepared { prepared: true, row_runs, norm }))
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
