//! The threaded, vectorised path: a command for each node.

mod attention;
mod cache;
mod dense;
mod int8;
mod panels;
mod product;
mod quantized;
mod rope;
mod rows;
mod unpack;

use std::sync::Arc;

use pewter_graph::{Activation, Capacity, Graph, Node, Op, Result, Shape, Step, Tensor, blocks};

use crate::memory::Region;
use crate::pool::Pool;
use crate::program::{Executor, Memory, Strided, has_work, shape_of, weight_of};
use crate::simd::Simd;

/// A node, with what was worked out for it in advance.
struct Command {
    node: Node,
    name: String,
    /// Of its result, or of what it stores.
    shape: Shape,
    /// A norm's weight or a linear's bias.
    vector: Option<Vec<f32>>,
    /// Whether an earlier command left its int8 input or its angles ready.
    is_prepared: bool,
}

pub struct Fast<S> {
    commands: Vec<Command>,
    kernels: Kernels<S>,
}

/// The threads, the repacked weights and room to work in.
struct Kernels<S> {
    simd: S,
    pool: Arc<Pool>,
    graph: Graph,
    panels: panels::Panels,
    int8: Region<int8::Block>,
    angles: rope::Angles,
    attention: attention::Attention,
    table_row: Vec<u8>,
}

impl<S: Simd> Fast<S> {
    pub fn new(simd: S, pool: Arc<Pool>, graph: &Graph) -> Result<Self> {
        let (mut last_int8, mut last_rope) = (None, None);
        let mut commands = Vec::new();
        for node in graph.nodes() {
            let (mut name, mut vector, mut is_prepared) = (node.op.name().to_owned(), None, false);
            match &node.op {
                &Op::Linear { x, weight, bias } => {
                    let dtype = weight_of(graph, weight).dtype();
                    (name, vector) = (format!("{name} {dtype}"), bias);
                    is_prepared = dtype.is_quantized() && last_int8.replace(x) == Some(x);
                }
                &Op::RmsNorm { weight, .. } => vector = Some(weight),
                Op::Rope { rope, .. } => is_prepared = last_rope.replace(rope) == Some(rope),
                _ => {}
            }
            let vector = vector.map(|vector| weight_of(graph, vector).to_f32()).transpose()?;
            let shape = shape_of(graph, node).clone();
            commands.push(Command { node: node.clone(), name, shape, vector, is_prepared });
        }
        let kernels = Kernels {
            simd,
            graph: graph.clone(),
            panels: panels::Panels::new(&pool, quantized_linears(graph).map(|(_, weight)| weight), graph)?,
            int8: Region::default(),
            angles: rope::Angles::default(),
            attention: attention::Attention::new(pool.threads()),
            table_row: Vec::new(),
            pool,
        };
        Ok(Self { commands, kernels })
    }
}

/// The input and the weight of each.
fn quantized_linears(graph: &Graph) -> impl Iterator<Item = (Tensor, Tensor)> {
    graph.nodes().iter().filter_map(|node| match node.op {
        Op::Linear { x, weight, .. } if graph.info(weight).dtype.is_quantized() => Some((x, weight)),
        _ => None,
    })
}

impl<S: Simd> Executor for Fast<S> {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let Kernels { graph, int8, .. } = &mut self.kernels;
        let shapes = quantized_linears(graph).map(|(x, _)| &graph.info(x).shape);
        let elements = shapes.map(|shape| capacity.rows(shape.rows) * shape.row_len()).max();
        int8.ensure_len(elements.unwrap_or(0) / int8::BLOCK_LEN)
    }

    fn run(&mut self, node: usize, step: &Step, memory: &mut Memory) -> Result<Option<&str>> {
        let command = &self.commands[node];
        if !has_work(&command.node.op, &command.shape, step) {
            return Ok(None);
        }
        let mut compute = |memory: &mut Memory, out: &mut [f32]| self.kernels.run(command, step, memory, out);
        match command.node.output {
            Some(output) => memory.produce(output, step, compute)?,
            None => compute(memory, &mut [])?,
        }
        Ok(Some(&command.name))
    }
}

impl<S: Simd> Kernels<S> {
    fn run(&mut self, command: &Command, step: &Step, memory: &mut Memory, out: &mut [f32]) -> Result<()> {
        let (simd, pool, width) = (self.simd, &*self.pool, command.shape.row_len());
        let vector = command.vector.as_deref();
        let each_row = rows::EachRow { simd, pool, width };
        match command.node.op {
            Op::Embed { table } => {
                // Read from the file, so that the table is not resident, or not twice if it is tied.
                let table = weight_of(&self.graph, table);
                self.table_row.resize(table.row_bytes(), 0);
                for (&id, out) in memory.token_ids.iter().zip(out.chunks_exact_mut(width)) {
                    table.read_rows(id, &mut self.table_row)?;
                    blocks::decode(table.dtype(), &self.table_row, out);
                }
            }
            Op::SelectOutputs { x } => each_row.select(memory.rows(x), &step.outputs, out),
            Op::Copy { x } => each_row.copy(memory.values(x), self.graph.info(x), out),
            Op::RmsNorm { x, eps, .. } => {
                each_row.rms_norm(memory.rows(x), vector.expect("a norm has a weight"), eps, out);
            }
            Op::Linear { x, weight, .. } => self.linear(command, memory.rows(x), weight, out),
            Op::Gated { gate, up, activation: Activation::Silu } => {
                each_row.gated_silu(memory.rows(gate), memory.rows(up), out);
            }
            Op::Binary { op, a, b } => each_row.binary(op, memory.rows(a), memory.rows(b), out),
            Op::Rope { x, ref rope } => {
                if !command.is_prepared {
                    self.angles.compute(rope, step);
                }
                self.angles.rotate(each_row, memory.rows(x), rope, command.shape.last(), out);
            }
            Op::CacheWrite { k, v, state } => memory.with_pages(state, |memory, pages| {
                cache::write(pool, [memory.rows(k), memory.rows(v)], command.shape.last(), step, pages);
            }),
            Op::Attention { q, state, scale, window } => {
                let (pages, state) = (&memory.pages[state.index()], self.graph.states()[state.index()]);
                let inputs = attention::Inputs { q: memory.rows(q), pages, state, scale, window, step };
                self.attention.run(simd, pool, &inputs, out);
            }
            Op::Sample { logits } => memory.sample(simd, logits, step, out),
        }
        Ok(())
    }

    fn linear(&mut self, command: &Command, x: Strided<'_>, tensor: Tensor, out: &mut [f32]) {
        let (weight, bias) = (weight_of(&self.graph, tensor), command.vector.as_deref());
        if !weight.dtype().is_quantized() {
            return dense::multiply(self.simd, &self.pool, x, weight, bias, out);
        }
        let int8 = &mut self.int8[..out.len() / weight.rows() * x.width / int8::BLOCK_LEN];
        if !command.is_prepared {
            int8::quantize(self.simd, &self.pool, x, int8);
        }
        quantized::multiply(self.simd, &self.pool, int8, weight, self.panels.of(tensor), bias, out);
    }
}
