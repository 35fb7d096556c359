//! Attention, over KV pages and over tensors. Each has three algorithms: for lone queries, for tiles of them in f32,
//! and for tiles on cooperative matrices.

use std::f32::consts::LOG2_E;

use pewter_graph::{Attention, Cache, DType, EXACT_TOKENS, Keys, PAGE_TOKENS, Result, Rows, StateId, Tensor};
use serde::Serialize;
use serde_json::json;

use super::array::Array;
use super::heads::{CacheLayout, JobLayout};
use super::rows::ELEMENT_WORK;
use super::{Bindings, Lowering, Operand};
use crate::dispatch::{Resource, Work};
use crate::fuse::HeadJob;
use crate::shader::float;
use crate::step_data::{StepSizes, TILE_TOKENS, WHOLE_PORTION};
use crate::tuning::{FEW_ROWS, Workload, distinct};
use crate::{Matrices, Tier};

const THREADS: usize = 256;
/// Heads that one workgroup can score against a page, times their size, within its registers.
const MAX_QUERY_ELEMENTS: usize = 512;
/// Splitting a token's pages costs a second dispatch, which only a longer context repays.
const UNSPLIT_PAGES: usize = 4;
const MAX_SPLITS: usize = 128;
/// Result elements in each span of the tiled kernel.
const SPAN: usize = 64;
/// Result elements in a workgroup of the kernel for lone queries over tensors.
const DECODE_COLUMNS: usize = 128;
/// The matrix kernel keeps whole heads in registers.
const MAX_MATRIX_HEAD: usize = 128;

/// The settings that every kernel has baked in. Numbers here and below are WGSL literals.
#[derive(Clone, Serialize)]
struct Scores {
    window: Option<usize>,
    logit_cap: Option<String>,
}

/// For `pages.wgsl`.
#[derive(Clone, Serialize)]
struct OverPages {
    #[serde(flatten)]
    scores: Scores,
    q: Operand,
    out: Operand,
    /// The queries are the step's outputs, and not all of its tokens.
    over_outputs: bool,
    heads: usize,
    cache: CacheLayout,
    causal: bool,
    two_way: bool,
    scale: String,
    /// The scale that makes scores powers of two.
    base_two_scale: String,
}

/// For `tensors.wgsl`, whose sizes come with each dispatch.
#[derive(Serialize)]
struct OverTensors {
    #[serde(flatten)]
    scores: Scores,
    /// The queries, keys and values, the mask if there is one, and the result.
    arrays: Vec<Array>,
}

/// For `attend_decode.wgsl`.
#[derive(Serialize)]
struct LoneQuery {
    /// Queries in a workgroup: 1.
    tile: usize,
    threads: usize,
}

/// For `decode.wgsl`.
#[derive(Clone, Serialize)]
struct Decode {
    threads: usize,
    /// Groups of threads that share out a page's values.
    slices: usize,
    /// Threads that add up one quad of the slices' results.
    merge_lanes: usize,
    /// The workgroups for a query that has the `whole_portion` of the GPU and more than `unsplit_pages`.
    most_splits: usize,
    whole_portion: usize,
    unsplit_pages: usize,
    /// Query heads in a workgroup.
    together: usize,
    /// What it does first in a step of single tokens.
    jobs: Vec<JobLayout>,
}

/// For `tiled.wgsl`.
#[derive(Serialize)]
struct Tiled {
    /// Queries in a workgroup.
    tile: usize,
    /// Runs of [`SPAN`] elements of their results.
    spans: usize,
}

/// For `flash.wgsl`.
#[derive(Serialize)]
struct Flash {
    needs_matrices: bool,
    /// The side of a matrix, and the width of a subgroup.
    side: usize,
    width: usize,
    /// Queries in a subgroup, and in a workgroup.
    rows: usize,
    tile: usize,
    /// The larger of a key and a value, padded.
    size: usize,
    /// Workgroup memory holds f16 in vectors of four.
    vector_tiles: bool,
    /// Those of q, k and v that are not f16, and are scaled into its range.
    scaled: Vec<&'static str>,
    /// A query is the sum of two f16 vectors.
    whole_queries: bool,
}

impl Scores {
    fn of(op: &Attention) -> Self {
        Self { window: op.window, logit_cap: op.logit_cap.map(float) }
    }
}

/// What the kernels over one cache have in common.
struct Paged {
    adapter: OverPages,
    state: StateId,
    cache: Cache,
    rows: Rows,
    sinks: Option<Resource>,
    work: Work,
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, op: &Attention, jobs: &[HeadJob], out: Tensor) -> Result<()> {
        let sinks = op.sinks.map(|sinks| self.vector(sinks)).transpose()?;
        let state = match op.keys {
            Keys::Cached(state) => state,
            Keys::Tensors { k, v, mask } => return self.attend_tensors(op, [k, v], mask, sinks, out),
        };
        if !jobs.is_empty() {
            self.heads(jobs, true)?;
        }
        let (cache, shape) = (self.graph.cache(state), &self.graph.info(op.q).shape);
        let (rows, heads) = (shape.rows, shape.row_len() / cache.key_dim);
        let adapter = OverPages {
            scores: Scores::of(op),
            q: self.operand(op.q),
            out: self.operand(out),
            over_outputs: rows == Rows::Outputs,
            heads,
            cache: self.cache_layout(state)?,
            causal: op.causal,
            two_way: op.two_way,
            scale: float(op.scale),
            base_two_scale: float(op.scale * LOG2_E),
        };
        let each = heads * (cache.key_dim + cache.value_dim);
        let work = match cache.rows().count() {
            Some(keys) => Work::PerRow(rows, keys * each),
            // A step counts its causal scores, which are at least half of all.
            None => Work::PerScore(rows, if op.causal { each } else { 2 * each }),
        };
        let paged = Paged { adapter, state, cache, rows, sinks, work };
        self.attend_in_tiles(&paged);
        self.attend_alone(&paged, jobs)
    }

    fn attend_in_tiles(&mut self, &Paged { ref adapter, state, cache, rows, sinks, work }: &Paged) {
        self.begin("attention_tiled");
        let (heads, largest) = (adapter.heads, cache.key_dim.max(cache.value_dim));
        let tile = self.query_tile();
        let suits = |matrices: &Matrices| {
            self.tier == Tier::Matrix
                && (32..=MAX_MATRIX_HEAD).contains(&largest)
                && tile / matrices.side * matrices.width <= THREADS
        };
        let (template, constants) = match self.target.caps.matrices().filter(suits) {
            Some(matrices) => {
                let flash = self.flash(matrices, [matrices.side, tile], largest, vec!["q"]);
                ("attention_matrix", json!([adapter, Flash { whole_queries: true, ..flash }]))
            }
            None => {
                ("attention_tiled", json!([adapter, Tiled { tile, spans: cache.value_dim.div_ceil(SPAN) }]))
            }
        };
        let bindings = Bindings::sliced().read("q", adapter.q).write("out", adapter.out);
        let bindings = self.bind_pools(bindings, state, false);
        let grid = move |step: &StepSizes| [heads, step.queries(rows).tiles, TILE_TOKENS / tile];
        self.emit(template, "", bindings.read_if("sinks", sinks), constants, grid).work = work;
    }

    fn attend_alone(
        &mut self,
        &Paged { ref adapter, state, cache, rows, sinks, work }: &Paged,
        jobs: &[HeadJob],
    ) -> Result<()> {
        self.begin("attention_decode");
        let (tuning, heads, window) = (&self.target.tuning, adapter.heads, adapter.scores.window);
        let (Cache { kv_heads, key_dim, value_dim, dtype, .. }, source) = (cache, cache.rows().count());
        let most = (MAX_QUERY_ELEMENTS / key_dim.max(value_dim)).min(if tuning.compact { 2 } else { 4 });
        let together = (1..=most).rev().find(|&count| (heads / kv_heads).is_multiple_of(count)).unwrap_or(1);
        let splits_for = |groups: usize| (groups * together / heads).clamp(3, MAX_SPLITS);
        let options = distinct([4, 2, 3, 6, 8].map(|halves| splits_for(halves * tuning.busy_groups / 2)));
        let within = window.or(source).map_or(String::new(), |keys| format!(" within {keys}"));
        let detail = format!("attention {heads}/{kv_heads} of {key_dim} in {dtype}{within}");
        let most_splits = self.choose(&detail, Workload::LongContext, options);
        // `kernels/attention/decode.wgsl` works out the same for each query, whose window may reach both ways.
        let reach = window.map(|window| if adapter.causal { window } else { window + EXACT_TOKENS });
        let most_pages =
            move |ahead: usize| reach.map_or(usize::MAX, |keys| (keys + ahead).div_ceil(PAGE_TOKENS) + 1);
        let pages = move |step: &StepSizes| match source {
            Some(keys) => keys.div_ceil(PAGE_TOKENS),
            None => step.queries(rows).decode_pages.min(most_pages(step.queries(rows).ahead)),
        };
        let splits = move |step: &StepSizes| match pages(step) {
            ..=UNSPLIT_PAGES => 1,
            pages => (step.queries(rows).decode_portion * most_splits / WHOLE_PORTION).clamp(1, pages),
        };
        let merge = Decode {
            threads: THREADS,
            slices: (1 << (THREADS / (value_dim / 8)).ilog2()).min(PAGE_TOKENS),
            merge_lanes: if self.tier > Tier::Portable && value_dim <= THREADS { 4 } else { 1 },
            most_splits,
            whole_portion: WHOLE_PORTION,
            unsplit_pages: UNSPLIT_PAGES,
            together: 1,
            jobs: Vec::new(),
        };
        let partials = self.scratch(Rows::Fixed(EXACT_TOKENS), most_splits * heads * (value_dim + 4));

        let stores = jobs.len() > 1;
        let bindings =
            Bindings::new().read("q", adapter.q).write("out", adapter.out).write("partials", partials);
        let bindings = self.bind_pools(bindings, state, stores);
        let (bindings, jobs) = self.bind_head_jobs(bindings.read_if("sinks", sinks), jobs, true)?;
        // Little work is bound by latency, so each head gets a workgroup. More is bound by bandwidth, so heads
        // that share keys are scored together. Both give the same bits.
        let busy_groups = tuning.busy_groups;
        let heads_in = move |step: &StepSizes| {
            let (queries, splits) = (step.queries(rows).decode, splits(step));
            if heads * queries * splits > busy_groups || queries.min(splits) > 1 { together } else { 1 }
        };
        for together in distinct([1, together]) {
            let constants = json!([adapter, Decode { together, jobs: jobs.clone(), ..merge }]);
            self.emit("attention_decode", "", bindings.clone(), constants, move |step| {
                [
                    step.queries(rows).decode,
                    heads / together,
                    if heads_in(step) == together { splits(step) } else { 0 },
                ]
            })
            .work = work;
        }
        let bindings =
            Bindings::new().read("partials", partials).write("out", adapter.out).read_if("sinks", sinks);
        self.emit("attention_merge", "", bindings, json!([adapter, merge]), move |step| {
            [step.queries(rows).decode, heads, usize::from(splits(step) > 1)]
        });
        Ok(())
    }

    fn attend_tensors(
        &mut self,
        op: &Attention,
        [k, v]: [Tensor; 2],
        mask: Option<Tensor>,
        sinks: Option<Resource>,
        out: Tensor,
    ) -> Result<()> {
        self.begin("attend");
        let ([batch, heads, queries, size], [_, kv_heads, keys, value_size]) =
            (self.dims(op.q)?, self.dims(v)?);
        let mut arrays =
            self.arrays(&[("q", Some(op.q)), ("k", Some(k)), ("v", Some(v)), ("mask", mask)], out)?;
        let columns = |array: &Array| if matches!(array.name, "q" | "k") { size } else { value_size };
        let quads = arrays.iter().all(|array| array.name == "mask" || array.is_aligned(columns(array), 4));
        arrays.iter_mut().for_each(|array| array.quads = quads && array.name != "mask");
        let bindings = Bindings::sliced().arrays(&arrays).read_if("sinks", sinks).float("scale", op.scale);
        let bindings = bindings.index("queries", queries).index("keys", keys).index("heads", heads);
        // These pairs share a word each, since a kernel has only 32.
        let (caps, largest) = (&self.target.caps, size.max(value_size));
        if largest > usize::from(u16::MAX) {
            return Err(self.unsupported(format!("attention with heads of {largest}")));
        }
        let bindings = bindings.index("head_sizes", size << 16 | value_size);
        let bindings = bindings.index("sharing_and_causal", 2 * (heads / kv_heads) + usize::from(op.causal));

        let adapter = &OverTensors { scores: Scores::of(op), arrays: arrays.to_vec() };
        let exact = arrays[..3].iter().all(|array| array.dtype == DType::F32);
        let suited = self.tier == Tier::Matrix && quads && !exact && largest <= MAX_MATRIX_HEAD;
        let (template, tile, parts, constants) = match caps.matrices().filter(|_| suited) {
            _ if queries <= FEW_ROWS => {
                let lone = LoneQuery { tile: 1, threads: THREADS };
                ("attend_decode", 1, value_size.div_ceil(DECODE_COLUMNS), json!([adapter, lone]))
            }
            Some(matrices) => {
                let rows =
                    if self.target.tuning.small_groups { matrices.side } else { matrices.width.min(16) };
                // More queries share each staged key, where there is room for their scores.
                let roomy =
                    matrices.width == 32 && caps.workgroup_memory_bytes >= 48 << 10 && queries > 4 * rows;
                let tile = rows * if roomy { 8 } else { 4 };
                let scaled =
                    arrays[..3].iter().filter(|array| array.dtype != DType::F16).map(|array| array.name);
                (
                    "attend_matrix",
                    tile,
                    1,
                    json!([adapter, self.flash(matrices, [rows, tile], largest, scaled.collect())]),
                )
            }
            None => {
                let (tile, spans) = (self.query_tile(), value_size.div_ceil(SPAN).min(2));
                (
                    "attend_tiled",
                    tile,
                    value_size.div_ceil(SPAN * spans),
                    json!([adapter, Tiled { tile, spans }]),
                )
            }
        };
        let groups = batch * heads * queries.div_ceil(tile) * parts;
        self.emit(template, "", bindings, constants, move |_| [groups, 1, 1]).work =
            Work::Each(Rows::Fixed(groups), tile.max(ELEMENT_WORK) * keys * (size + value_size / parts));
        Ok(())
    }

    fn query_tile(&self) -> usize {
        if self.target.tuning.small_groups { TILE_TOKENS / 2 } else { TILE_TOKENS }
    }

    fn flash(
        &self,
        Matrices { side, width }: Matrices,
        [rows, tile]: [usize; 2],
        head: usize,
        scaled: Vec<&'static str>,
    ) -> Flash {
        let (size, vector_tiles) = (head.next_multiple_of(32), self.target.tuning.packed_halves);
        Flash {
            needs_matrices: true,
            side,
            width,
            rows,
            tile,
            size,
            vector_tiles,
            scaled,
            whole_queries: false,
        }
    }
}
