use std::f64::consts::TAU;

use minijinja::context;
use pewter_graph::{Result, RopePairs};

use super::{Bindings, Lowering};
use crate::dispatch::Resource;
use crate::fuse::{Destination, HeadJob};
use crate::shader::float;

impl Lowering<'_> {
    pub(super) fn heads(&mut self, jobs: &[HeadJob]) -> Result<()> {
        self.begin("heads");
        let (mut bindings, mut described, mut first_head) = (Bindings::new(), Vec::new(), 0);
        for (index, job) in jobs.iter().enumerate() {
            let shape = &self.graph.info(job.x).shape;
            let (heads, head_dim) = (shape.row_len() / shape.last(), shape.last());
            let x = self.operand(job.x);
            let (resource, out) = match job.to {
                Destination::Tensor(out) => (self.operand(out).into(), Some(self.operand(out))),
                Destination::Keys(state) => (Resource::Keys(state), None),
                Destination::Values(state) => (Resource::Values(state), None),
            };
            let norm = job.norm.map(|norm| self.vector(norm.weight)).transpose()?;
            let frequencies =
                job.rope.map(|rope| self.words(rope.frequencies.iter().copied().map(turns).collect()));
            bindings = bindings
                .read(format!("x{index}"), x)
                .write(format!("out{index}"), resource)
                .read_if(format!("norm{index}"), norm)
                .read_if(format!("frequencies{index}"), frequencies);
            let norm = job.norm.map(|norm| context! { eps => float(norm.eps) });
            let rope = job.rope.map(|rope| {
                let adjacent = rope.pairs == RopePairs::Adjacent;
                context! { pairs => rope.frequencies.len(), adjacent, scale => float(rope.scale) }
            });
            described.push(context! { x, out, norm, rope, heads, head_dim, first_head });
            first_head += heads;
        }
        let constants = context! { jobs => described, threads => 64 };
        self.emit("heads", "", bindings, constants, move |step| [step.tokens, first_head, 1]);
        Ok(())
    }
}

/// Radians as a 32-bit fraction of a turn.
fn turns(radians: f32) -> u32 {
    (f64::from(radians) / TAU * 2f64.powi(32)).round() as i64 as u32
}
