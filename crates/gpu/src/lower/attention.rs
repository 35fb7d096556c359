//! Attention over KV pages: of tiles of a long segment's tokens, and of decode tokens.

use std::f32::consts::LOG2_E;

use minijinja::value::merge_maps;
use minijinja::{Value, context};
use pewter_graph::{EXACT_TOKENS, PAGE_TOKENS, Result, Rows, State};

use super::attend::LARGEST_MATRIX_HEAD;
use super::{Bindings, Lowering, Operand};
use crate::dispatch::{Resource, Work};
use crate::fuse::Attention;
use crate::shader::float;
use crate::step_data::{StepSizes, TILE_TOKENS, WHOLE_PORTION};
use crate::tuning::{Workload, distinct};
use crate::{Matrices, Tier};

const THREADS: usize = 256;
/// Heads that one workgroup can score against a page, times their size, within its registers.
const MAX_QUERY_ELEMENTS: usize = 512;
/// Splitting a token's pages costs a second dispatch, which only a longer context repays.
const UNSPLIT_PAGES: usize = 4;
const MAX_SPLITS: usize = 128;

/// What the kernels have in common.
struct Shared {
    q: Operand,
    out: Operand,
    rows: Rows,
    heads: usize,
    state: State,
    cache: Value,
    constants: Value,
}

impl Shared {
    fn work(&self) -> Work {
        let each = 2 * self.heads * self.state.head_dim;
        match self.state.rows().count() {
            Some(keys) => Work::PerRow(self.rows, keys * each),
            None => Work::PerScore(self.rows, each),
        }
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, attention: &Attention) -> Result<()> {
        if !attention.jobs.is_empty() {
            self.heads(&attention.jobs, true)?;
        }
        let state = self.graph.states()[attention.state.index()];
        let shape = &self.graph.info(attention.q).shape;
        let (rows, heads) = (shape.rows, shape.row_len() / state.head_dim);
        let (q, out) = (self.operand(attention.q), self.operand(attention.out));
        let window = attention.window.map(|window| window.min(u32::MAX as usize));
        let cache = self.describe_cache(attention.state)?;
        let scale = float(attention.scale * LOG2_E);
        let constants = context! { q, out, heads, window, scale, cache => cache.clone(), over_outputs => rows == Rows::Outputs };
        let shared = Shared { q, out, rows, heads, state, cache, constants };
        self.attend_in_tiles(attention, &shared);
        self.attend_alone(attention, &shared)
    }

    fn attend_in_tiles(&mut self, attention: &Attention, shared: &Shared) {
        self.begin("attention_tiled");
        let (heads, head_dim, constants) = (shared.heads, shared.state.head_dim, shared.constants.clone());
        let tile = if self.target.tuning.small_groups { TILE_TOKENS / 2 } else { TILE_TOKENS };
        let suits = |matrices: &Matrices| {
            self.tier == Tier::Matrix
                && (32..=LARGEST_MATRIX_HEAD).contains(&head_dim)
                && tile / matrices.side * matrices.width <= THREADS
        };
        let (template, constants) = match self.target.caps.matrices().filter(suits) {
            Some(matrices) => {
                let flash = self.flash(matrices, matrices.side, tile, head_dim);
                let constants = merge_maps([flash, constants]);
                ("attention_matrix", context! { whole_queries => true, scaled => ["q"], ..constants })
            }
            None => {
                let cache = context! { in_quads => true, ..shared.cache.clone() };
                ("attention_tiled", context! { cache, tile, scale => float(attention.scale), ..constants })
            }
        };
        let bindings = Bindings::sliced().read("q", shared.q).write("out", shared.out);
        let bindings = bindings
            .read("keys", Resource::Keys(attention.state))
            .read("values", Resource::Values(attention.state));
        let rows = shared.rows;
        let grid = move |step: &StepSizes| [heads, step.queries(rows).tiles, TILE_TOKENS / tile];
        self.emit(template, "", bindings, constants, grid).work = shared.work();
    }

    fn attend_alone(&mut self, attention: &Attention, shared: &Shared) -> Result<()> {
        self.begin("attention_decode");
        let (tuning, rows, heads) = (&self.target.tuning, shared.rows, shared.heads);
        let State { kv_heads, head_dim, dtype, .. } = shared.state;
        let most = (MAX_QUERY_ELEMENTS / head_dim).min(if tuning.compact { 2 } else { 4 });
        let together = (1..=most).rev().find(|&count| (heads / kv_heads).is_multiple_of(count)).unwrap_or(1);
        let splits_for = |groups: usize| (groups * together / heads).clamp(3, MAX_SPLITS);
        let options = distinct([4, 2, 3, 6, 8].map(|halves| splits_for(halves * tuning.busy_groups / 2)));
        let source = shared.state.rows().count();
        let within = attention.window.or(source).map_or(String::new(), |keys| format!(" within {keys}"));
        let detail = format!("attention {heads}/{kv_heads} of {head_dim} in {dtype}{within}");
        let most_splits = self.choose(&detail, Workload::LongContext, options);
        // `kernels/attention/decode.wgsl` works out the same for each query.
        let most_pages = attention.window.map_or(usize::MAX, |window| window.div_ceil(PAGE_TOKENS) + 1);
        let pages = move |step: &StepSizes| match source {
            Some(keys) => keys.div_ceil(PAGE_TOKENS),
            None => step.queries(rows).decode_pages.min(most_pages),
        };
        let splits = move |step: &StepSizes| match pages(step) {
            ..=UNSPLIT_PAGES => 1,
            pages => (step.queries(rows).decode_portion * most_splits / WHOLE_PORTION).clamp(1, pages),
        };
        let constants = context! {
            threads => THREADS,
            slices => (1 << (THREADS / (head_dim / 8)).ilog2()).min(PAGE_TOKENS),
            merge_lanes => if self.tier > Tier::Portable && head_dim <= THREADS { 4 } else { 1 },
            most_splits,
            whole_portion => WHOLE_PORTION,
            unsplit_pages => UNSPLIT_PAGES,
            ..shared.constants.clone()
        };
        let partials = self.scratch(Rows::Fixed(EXACT_TOKENS), most_splits * heads * (head_dim + 4));

        let stores = attention.jobs.len() > 1;
        let bindings =
            Bindings::new().read("q", shared.q).write("out", shared.out).write("partials", partials);
        let bindings = bindings.with("keys", Resource::Keys(attention.state), stores);
        let bindings = bindings.with("values", Resource::Values(attention.state), stores);
        let (bindings, jobs) = self.bind_head_jobs(bindings, &attention.jobs, true)?;
        // Little work is bound by latency, so each head gets a workgroup. More is bound by bandwidth, so heads
        // that share keys are scored together. Both give the same bits.
        let busy_groups = tuning.busy_groups;
        let heads_in = move |step: &StepSizes| {
            let (queries, splits) = (step.queries(rows).decode, splits(step));
            if heads * queries * splits > busy_groups || queries.min(splits) > 1 { together } else { 1 }
        };
        for count in distinct([1, together]) {
            let constants = context! { together => count, jobs => jobs.clone(), ..constants.clone() };
            self.emit("attention_decode", "", bindings.clone(), constants, move |step| {
                [
                    step.queries(rows).decode,
                    heads / count,
                    if heads_in(step) == count { splits(step) } else { 0 },
                ]
            })
            .work = shared.work();
        }
        let bindings = Bindings::new().read("partials", partials).write("out", shared.out);
        self.emit("attention_merge", "", bindings, constants, move |step| {
            [step.queries(rows).decode, heads, usize::from(splits(step) > 1)]
        });
        Ok(())
    }
}
