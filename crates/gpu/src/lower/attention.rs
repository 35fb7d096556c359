use minijinja::context;
use pewter_graph::{PAGE_TOKENS, Result, Rows, State, StateId, Tensor};

use super::{Bindings, Lowering};
use crate::dispatch::{Resource, Work};
use crate::shader::float;
use crate::step_data::MOST_PARTIALS;

const THREADS: usize = 256;
const LARGEST_HEAD: usize = 512;
/// Heads that one workgroup can score against a page, times their size, within its registers.
const MOST_QUERY_ELEMENTS: usize = 512;

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        q: Tensor,
        state: StateId,
        scale: f32,
        window: Option<usize>,
        out: Tensor,
    ) -> Result<()> {
        let State { kv_heads, head_dim, .. } = self.graph.states()[state.index()];
        if head_dim > LARGEST_HEAD {
            return Err(
                self.unsupported(format!("attention heads of {head_dim}: the most is {LARGEST_HEAD}"))
            );
        }
        let heads = self.graph.info(q).shape.row_len() / head_dim;
        let (q, out) = (self.operand(q), self.operand(out));
        let window = window.map(|window| window.min(u32::MAX as usize));
        let slices = (1 << (THREADS / (head_dim / 8)).ilog2()).min(PAGE_TOKENS);
        let shared = || context! { q, out, heads, kv_heads, head_dim, window, slices, scale => float(scale) };
        let reads = || {
            Bindings::new()
                .read("q", q)
                .read("keys", Resource::Keys(state))
                .read("values", Resource::Values(state))
        };
        let work = Work::PerScore(2 * heads * head_dim);
        self.begin("attention_tiled");
        self.emit("attention_tiled", "", reads().write("out", out), shared(), move |step| {
            [heads, step.query_tiles, 1]
        })
        .work = work;

        // A short context is bound by latency, so each head gets a workgroup. A long one is bound by
        // bandwidth, so heads that share keys are scored together.
        self.begin("attention_lone");
        let whole = context! { together => 1, split => false, ..shared() };
        self.emit("attention_lone", "", reads().write("out", out), whole, move |step| {
            [heads, usize::from(step.splits == 1), step.lone_queries]
        });
        let most = (MOST_QUERY_ELEMENTS / head_dim).min(if self.target.tuning.compact { 2 } else { 4 });
        let together = (1..=most).rev().find(|&count| (heads / kv_heads).is_multiple_of(count)).unwrap_or(1);
        let partials = self.scratch(Rows::Fixed(MOST_PARTIALS), heads * (head_dim + 2));
        let split = context! { together, split => true, ..shared() };
        self.emit("attention_lone", "split", reads().write("out", partials), split, move |step| {
            [heads / together, if step.splits > 1 { step.splits } else { 0 }, step.lone_queries]
        })
        .work = work;
        let bindings = Bindings::new().read("partials", partials).write("out", out);
        let merge = context! { threads => super::rows::threads_for(head_dim.max(MOST_PARTIALS)), ..shared() };
        self.emit("attention_merge", "", bindings, merge, move |step| {
            [heads, usize::from(step.splits > 1), step.lone_queries]
        });
        Ok(())
    }
}
