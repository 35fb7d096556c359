//! Norms and rotations of heads, and their way into the cache.

use std::f64::consts::TAU;

use minijinja::{Value, context};
use pewter_graph::{Result, RopePairs, Rows, State, StateId};

use super::{Bindings, Lowering, Operand};
use crate::dispatch::Resource;
use crate::fuse::{Destination, HeadJob};
use crate::shader::float;

/// Heads in a workgroup.
const TEAMS: usize = 16;
const LARGEST_CACHED_HEAD: usize = 512;

impl Lowering<'_> {
    /// With `in_attention`, steps of single tokens leave the jobs to the attention kernel.
    pub(super) fn heads(&mut self, jobs: &[HeadJob], in_attention: bool) -> Result<()> {
        self.begin("heads");
        let (mut bindings, described) = self.bind_head_jobs(Bindings::new(), jobs, false)?;
        let mut cache = None;
        if let Destination::Keys(state) = jobs[0].to {
            cache = Some(self.describe_cache(state)?);
            bindings = bindings.write("keys", Resource::Keys(state)).write("values", Resource::Values(state));
        }
        let shapes = jobs.iter().map(|job| &self.graph.info(job.x).shape);
        let groups = shapes.map(|shape| shape.row_len() / shape.last()).sum::<usize>().div_ceil(TEAMS);
        let rows = self.graph.info(jobs[0].x).shape.rows;
        let constants = context! { jobs => described, cache, over_outputs => rows == Rows::Outputs };
        self.emit("heads", "", bindings, constants, move |step| {
            [step.rows(rows), groups, usize::from(!(in_attention && step.decoding))]
        });
        Ok(())
    }

    /// For `kernels/attention/cache.wgsl`.
    pub(super) fn describe_cache(&self, state: StateId) -> Result<Value> {
        let state @ State { kv_heads, head_dim, dtype, .. } = self.graph.states()[state.index()];
        if head_dim > LARGEST_CACHED_HEAD {
            return Err(
                self.unsupported(format!("attention heads of {head_dim}: the most is {LARGEST_CACHED_HEAD}"))
            );
        }
        Ok(
            context! { kv_heads, head_dim, quantized => dtype.is_quantized(), ring => state.slot_units(), source => state.rows().count() },
        )
    }

    /// For `kernels/attention/head_jobs.wgsl`, but for the pools. With `to_queries`, no activation is written.
    pub(super) fn bind_head_jobs(
        &mut self,
        mut bindings: Bindings,
        jobs: &[HeadJob],
        to_queries: bool,
    ) -> Result<(Bindings, Vec<Value>)> {
        let mut described = Vec::new();
        for (index, job) in jobs.iter().enumerate() {
            let shape = &self.graph.info(job.x).shape;
            let (heads, head_dim) = (shape.row_len() / shape.last(), shape.last());
            let x = self.operand(job.x);
            let (to, out) = match job.to {
                Destination::Tensor(_) if to_queries => ("queries", None),
                Destination::Tensor(out) => ("tensor", Some(self.operand(out))),
                Destination::Keys(_) => ("keys", None),
                Destination::Values(_) => ("values", None),
            };
            let norm = job.norm.map(|norm| self.vector(norm.weight)).transpose()?;
            let frequencies = job.rope.map(|rope| {
                let axes = rope.axes.iter().flat_map(|axes| axes.iter().copied().map(u32::from));
                self.words(rope.frequencies.iter().copied().map(turns).chain(axes).collect())
            });
            bindings = bindings
                .read(format!("x{index}"), x)
                .read_if(format!("norm{index}"), norm)
                .read_if(format!("frequencies{index}"), frequencies);
            if let Some(out) = out {
                bindings = bindings.write(format!("out{index}"), out);
            }
            let in_quads = |operand: Operand| (operand.offset | operand.stride | head_dim).is_multiple_of(4);
            let aligned = in_quads(x)
                && out.is_none_or(in_quads)
                && job
                    .rope
                    .is_none_or(|rope| rope.pairs == RopePairs::Adjacent || rope.frequencies.len() % 4 == 0);
            let norm = job.norm.map(|norm| context! { eps => float(norm.eps) });
            let rope = job.rope.map(|rope| {
                let adjacent = rope.pairs == RopePairs::Adjacent;
                context! { pairs => rope.frequencies.len(), adjacent, scale => float(rope.scale), axes => rope.axes.is_some() }
            });
            described.push(context! { x, to, out, norm, rope, heads, head_dim, aligned });
        }
        Ok((bindings, described))
    }
}

/// Radians as a 32-bit fraction of a turn.
fn turns(radians: f32) -> u32 {
    (f64::from(radians) / TAU * 2f64.powi(32)).round() as i64 as u32
}
