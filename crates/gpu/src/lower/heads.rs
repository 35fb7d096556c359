//! Norms and rotations of heads, and their way into the cache.

use std::f64::consts::TAU;

use pewter_graph::{Cache, Result, RopePairs, Rows, StateId, Tensor};
use serde::Serialize;

use super::rows::threads_for;
use super::{Bindings, Lowering, Operand};
use crate::dispatch::Resource;
use crate::fuse::{Destination, HeadJob};
use crate::shader::float;

/// Heads in a workgroup.
const TEAMS: usize = 16;
/// That of a key in latent attention.
const MAX_CACHED_HEAD: usize = 576;

/// For `kernels/attention/cache.wgsl`.
#[derive(Clone, Serialize)]
pub(super) struct CacheLayout {
    kv_heads: usize,
    key_dim: usize,
    value_dim: usize,
    quantized: bool,
    latent: bool,
    /// The pages in a slot, or 0 if the step names them.
    ring: usize,
    /// The number of keys, if they are a source's.
    source: Option<usize>,
}

/// One job of `kernels/attention/head_jobs.wgsl`. Numbers are WGSL literals.
#[derive(Clone, Serialize)]
pub(super) struct JobLayout {
    x: Operand,
    heads: usize,
    head_dim: usize,
    /// The epsilon of its norm, if it has one.
    norm: Option<String>,
    rope: Option<RopeLayout>,
    /// "keys", "values", the workgroup's "queries", or a "tensor", which is `out`.
    to: &'static str,
    out: Option<Operand>,
    /// Elements can be moved four at a time.
    aligned: bool,
}

#[derive(Clone, Serialize)]
struct RopeLayout {
    first: usize,
    pairs: usize,
    adjacent: bool,
    scale: String,
    /// Each pair follows one of a token's three M-RoPE positions.
    axes: bool,
}

/// For `kernels/attention/heads.wgsl`.
#[derive(Serialize)]
struct Heads {
    jobs: Vec<JobLayout>,
    cache: Option<CacheLayout>,
    /// The rows are the step's outputs.
    over_outputs: bool,
}

/// For `kernels/attention/join_heads.wgsl`.
#[derive(Serialize)]
struct JoinHeads {
    a: Operand,
    b: Operand,
    heads: usize,
    sizes: [usize; 2],
    head_strides: [usize; 2],
    threads: usize,
}

impl Lowering<'_> {
    pub(super) fn join_heads(&mut self, parts: [Tensor; 2], out: Tensor) {
        self.begin("join_heads");
        let (shape, infos) = (&self.graph.info(out).shape, parts.map(|part| self.graph.info(part)));
        let ([a, b], rows, heads) = (parts.map(|part| self.operand(part)), shape.rows, shape.inner[0]);
        let bindings = Bindings::new().read("a", a).read("b", b).write("out", self.operand(out));
        let (sizes, head_strides) = (infos.map(|info| info.shape.last()), infos.map(|info| info.strides[1]));
        let constants = JoinHeads { a, b, heads, sizes, head_strides, threads: threads_for(shape.last()) };
        self.emit("join_heads", "", bindings, constants, move |step| [step.rows(rows), heads, 1]);
    }

    /// Binds a cache's pools, of which a latent one has only the first.
    pub(super) fn bind_pools(&self, bindings: Bindings, state: StateId, written: bool) -> Bindings {
        let bindings = bindings.with("keys", Resource::Keys(state), written);
        if self.graph.cache(state).latent {
            bindings
        } else {
            bindings.with("values", Resource::Values(state), written)
        }
    }

    /// With `in_attention`, steps of single tokens leave the jobs to the attention kernel.
    pub(super) fn heads(&mut self, jobs: &[HeadJob], in_attention: bool) -> Result<()> {
        self.begin("heads");
        let (mut bindings, described) = self.bind_head_jobs(Bindings::new(), jobs, false)?;
        let mut cache = None;
        if let Destination::Keys(state) = jobs[0].to {
            cache = Some(self.cache_layout(state)?);
            bindings = self.bind_pools(bindings, state, true);
        }
        let shapes = jobs.iter().map(|job| &self.graph.info(job.x).shape);
        let groups = shapes.map(|shape| shape.row_len() / shape.last()).sum::<usize>().div_ceil(TEAMS);
        let rows = self.graph.info(jobs[0].x).shape.rows;
        let constants = Heads { jobs: described, cache, over_outputs: rows == Rows::Outputs };
        self.emit("heads", "", bindings, constants, move |step| {
            [step.rows(rows), groups, usize::from(!(in_attention && step.decoding))]
        });
        Ok(())
    }

    pub(super) fn cache_layout(&self, state: StateId) -> Result<CacheLayout> {
        let cache @ Cache { kv_heads, key_dim, value_dim, dtype, latent, .. } = self.graph.cache(state);
        let largest = key_dim.max(value_dim);
        if largest > MAX_CACHED_HEAD {
            return Err(
                self.unsupported(format!("attention heads of {largest}: the most is {MAX_CACHED_HEAD}"))
            );
        }
        let (quantized, ring, source) = (dtype.is_quantized(), cache.slot_pages(), cache.rows().count());
        Ok(CacheLayout { kv_heads, key_dim, value_dim, quantized, latent, ring, source })
    }

    /// For `kernels/attention/head_jobs.wgsl`, but for the pools. With `to_queries`, no activation is written.
    pub(super) fn bind_head_jobs(
        &mut self,
        mut bindings: Bindings,
        jobs: &[HeadJob],
        to_queries: bool,
    ) -> Result<(Bindings, Vec<JobLayout>)> {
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
            let norm = job.norm.map(|norm| float(norm.eps));
            let rope = job.rope.map(|rope| RopeLayout {
                first: rope.first,
                pairs: rope.frequencies.len(),
                adjacent: rope.pairs == RopePairs::Adjacent,
                scale: float(rope.scale),
                axes: rope.axes.is_some(),
            });
            described.push(JobLayout { x, to, out, norm, rope, heads, head_dim, aligned });
        }
        Ok((bindings, described))
    }
}

/// Radians as a 32-bit fraction of a turn.
fn turns(radians: f32) -> u32 {
    (f64::from(radians) / TAU * 2f64.powi(32)).round() as i64 as u32
}
