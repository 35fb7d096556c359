//! The threaded, vectorised path: a command for each node.

mod arrays;
mod attention;
mod cache;
mod dense;
mod dots;
mod int8;
mod panels;
mod product;
mod quantized;
mod recurrent;
mod regroup;
mod rope;
mod rows;
mod unpack;

use std::sync::Arc;

use pewter_graph::{
    Activation, Attention, Capacity, Function, Graph, Keys, Node, Op, Result, Shape, Step, Tensor, blocks,
};

use crate::memory::Region;
use crate::pool::Pool;
use crate::program::{Executor, Memory, Strided, has_work, shape_of, weight_of};
use crate::simd::Simd;
pub use arrays::Arrays;
pub use panels::Matrix;
pub use quantized::Products;

/// A node, with what was worked out for it in advance.
struct Command {
    node: Node,
    name: String,
    /// Of its result, or of what it stores.
    shape: Shape,
    /// Whether it is one of the forms that have a kernel for F32 rows.
    is_fusable: bool,
    /// A fusable norm's weight, a fusable linear's bias, or the sinks of attention over a cache.
    vector: Option<Vec<f32>>,
    /// Whether an earlier command left its int8 input or its angles ready.
    is_prepared: bool,
    convolution: Option<recurrent::Convolution>,
    delta: Option<recurrent::DeltaRule>,
}

pub struct Fast<S> {
    commands: Vec<Command>,
    kernels: Kernels<S>,
}

/// The threads, the repacked weights and room to work in.
struct Kernels<S> {
    simd: S,
    products: Arc<dyn Products>,
    pool: Arc<Pool>,
    graph: Graph,
    arrays: Arrays,
    panels: panels::Panels,
    /// Whether products that are not fusable read their weights as they lie, and so have no panels.
    float_activations: bool,
    int8: Region<int8::Block>,
    angles: rope::Angles,
    attention: attention::Attention,
    table_row: Vec<u8>,
}

impl<S: Simd> Fast<S> {
    pub fn new(
        simd: S,
        products: Arc<dyn Products>,
        pool: Arc<Pool>,
        graph: &Graph,
        float_activations: bool,
    ) -> Result<Self> {
        let (mut last_int8, mut last_rope) = (None, None);
        let mut commands = Vec::new();
        for node in graph.nodes() {
            let (mut name, mut vector, mut is_prepared) = (node.op.name().to_owned(), None, false);
            let (mut is_fusable, mut convolution, mut delta) = (graph.is_fusable(node), None, None);
            match &node.op {
                &Op::Linear { x, weight, bias, .. } => {
                    let dtype = weight_of(graph, weight).dtype();
                    (name, vector) = (format!("{name} {dtype}"), bias);
                    is_prepared = is_fusable
                        && dtype.is_quantized()
                        && last_int8.replace((x, dtype)) == Some((x, dtype));
                }
                Op::Norm { norm, .. } => vector = norm.scale,
                Op::Map { function: Function::Gate(activation), .. } => {
                    is_fusable &= *activation == Activation::Silu
                }
                Op::Rope { x, rope } => {
                    let angles = (rope, graph.info(*x).shape.rows);
                    is_prepared = last_rope.replace(angles) == Some(angles);
                }
                Op::Attention(op) => vector = op.sinks,
                Op::CausalConv(op) => convolution = Some(recurrent::Convolution::new(graph, op)?),
                Op::GatedDelta(op) => delta = Some(recurrent::DeltaRule::new(graph, op)?),
                _ => {}
            }
            let vector = vector.filter(|_| is_fusable);
            let vector = vector.map(|vector| weight_of(graph, vector).to_f32()).transpose()?;
            let shape = shape_of(graph, node).clone();
            commands.push(Command {
                node: node.clone(),
                name,
                shape,
                is_fusable,
                vector,
                is_prepared,
                convolution,
                delta,
            });
        }
        let rounded = graph.nodes().iter().filter(|node| !float_activations || graph.is_fusable(node));
        let kernels = Kernels {
            simd,
            float_activations,
            graph: graph.clone(),
            arrays: Arrays::new(simd, products.clone(), pool.clone()),
            panels: panels::Panels::new(
                &pool,
                products.panel_rows(),
                quantized_linears(graph, rounded).map(|(_, weight)| weight),
                graph,
            )?,
            int8: Region::default(),
            angles: rope::Angles::default(),
            attention: attention::Attention::default(),
            table_row: Vec::new(),
            products,
            pool,
        };
        Ok(Self { commands, kernels })
    }
}

/// The input and the weight of each.
fn quantized_linears<'a>(
    graph: &Graph,
    nodes: impl Iterator<Item = &'a Node>,
) -> impl Iterator<Item = (Tensor, Tensor)> {
    nodes.filter_map(|node| match node.op {
        Op::Linear { x, weight, .. } if graph.info(weight).dtype.is_quantized() => Some((x, weight)),
        _ => None,
    })
}

impl<S: Simd> Executor for Fast<S> {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let Kernels { graph, int8, .. } = &mut self.kernels;
        let fusable = self.commands.iter().filter(|command| command.is_fusable).map(|command| &command.node);
        let shapes = quantized_linears(graph, fusable).map(|(x, _)| &graph.info(x).shape);
        let elements = shapes.map(|shape| capacity.rows(shape.rows) * shape.row_len()).max();
        int8.ensure_len(elements.unwrap_or(0) / int8::BLOCK_LEN)
    }

    fn run(&mut self, node: usize, step: &Step, memory: &mut Memory) -> Result<Option<&str>> {
        let command = &self.commands[node];
        if !has_work(&command.node.op, &command.shape, step) {
            return Ok(None);
        }
        if let Some(output) = command.node.output.filter(|_| !command.is_fusable) {
            let Kernels { graph, arrays, panels, float_activations, .. } = &mut self.kernels;
            let panels = match command.node.op {
                Op::Linear { weight, .. }
                    if !*float_activations && graph.info(weight).dtype.is_quantized() =>
                {
                    panels.of(weight)
                }
                _ => &[],
            };
            memory.with_operands(output, step, |operands| arrays.run(&command.node.op, operands, panels))?;
            return Ok(Some(&command.name));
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
            Op::Embed { table, .. } | Op::HostRows { table } => {
                self.look_up(table, memory.token_ids.iter().copied(), out)?
            }
            Op::EmbedPositions { table } => {
                let last = weight_of(&self.graph, table).rows() - 1;
                self.look_up(table, step.positions().map(|(_, position)| position.min(last)), out)?
            }
            Op::SelectOutputs { x } => each_row.select(memory.rows(x), &step.outputs, out),
            Op::Norm { x, norm } => {
                each_row.rms_norm(
                    memory.rows(x),
                    vector.expect("a fusable norm has a weight"),
                    norm.eps,
                    out,
                );
            }
            Op::Linear { x, weight, .. } => self.linear(command, memory.rows(x), weight, out),
            Op::Map { function, ref operands } => {
                let (a, b) = (memory.rows(operands[0]), memory.rows(operands[1]));
                match function {
                    Function::Add => each_row.pairwise(a, b, out, |a, b| a + b),
                    Function::Mul => each_row.pairwise(a, b, out, |a, b| a * b),
                    _ => each_row.gated_silu(a, b, out),
                }
            }
            Op::Rope { x, ref rope } => {
                if !command.is_prepared {
                    self.angles.compute(rope, &step.segments_of(command.shape.rows));
                }
                self.angles.rotate(each_row, memory.rows(x), rope, command.shape.last(), out);
            }
            Op::CacheWrite { k, v, state } => memory.with_pages(state, |memory, pages| {
                cache::write(pool, [memory.rows(k), memory.rows(v)], self.graph.cache(state), step, pages);
            }),
            Op::Attention(ref op @ Attention { keys: Keys::Cached(state), .. }) => {
                let (pages, cache) = (&memory.pages[state.index()], self.graph.cache(state));
                let segments = &step.segments_of(command.shape.rows);
                let inputs =
                    attention::Inputs { op, q: memory.rows(op.q), sinks: vector, pages, cache, segments };
                if (cache.key_dim | cache.value_dim).is_multiple_of(S::LANES) {
                    self.attention.run(simd, pool, &inputs, out)?;
                } else {
                    self.attention.run(simd.narrow(), pool, &inputs, out)?;
                }
            }
            Op::CausalConv(ref op) => memory.with_pages(op.state, |memory, slots| {
                let layer = command.convolution.as_ref().expect("it was made with the command");
                layer.run(each_row, step, (memory, slots), out);
            }),
            Op::GatedDelta(ref op) => memory.with_pages(op.state, |memory, slots| {
                let layer = command.delta.as_ref().expect("it was made with the command");
                layer.run(each_row, step, (memory, slots), out);
            }),
            Op::Sample { logits } => memory.sample(simd.narrow(), logits, step, out),
            ref op => unreachable!("{} is never fusable", op.name()),
        }
        Ok(())
    }

    /// Reads from the file, so that the table is not resident, or not twice if it is tied.
    fn look_up(&mut self, table: Tensor, ids: impl Iterator<Item = usize>, out: &mut [f32]) -> Result<()> {
        let table = weight_of(&self.graph, table);
        self.table_row.resize(table.row_bytes(), 0);
        for (id, out) in ids.zip(out.chunks_exact_mut(table.columns())) {
            table.read_rows(id, &mut self.table_row)?;
            blocks::decode(table.dtype(), &self.table_row, out);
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
            self.products.quantize(&self.pool, x, weight.dtype(), int8);
        }
        self.products.multiply(&self.pool, int8, (weight, self.panels.of(tensor)), bias, out);
    }
}
