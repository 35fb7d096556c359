//! The threaded, vectorised path. No result depends on the number of threads.
//!
//! An op that does not depend on a step takes any dense type and any strides. It loads a piece as f32, works on it there
//! and stores it, so only the small kernels of [`Vectors`] are compiled for each instruction set. The ops that do, and
//! the forms of the others that language models record, have [kernels for F32 rows](rows).

mod attend;
mod attention;
mod cache;
mod conv;
mod dense;
mod experts;
mod linear;
mod map;
mod matmul;
mod norm;
mod quantized;
mod recurrent;
mod rope;
mod rows;
mod strided;
mod vectors;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use pewter_graph::{Attention, DType, Keys, Op, Result, Tensor, blocks};

use crate::executor::{Call, Operands, check_id, weight_of};
use crate::instruction_set::InstructionSet;
use crate::memory::{Pages, Region, carve, room_for};
use crate::pool::{Disjoint, Pool, lock};
use crate::sample::{Sampler, token_id};
pub use quantized::{Panels, Products};
pub use rows::{RowKernels, constants};
pub use vectors::Vectors;

/// Fewer elements than this are not worth handing to another thread.
const GRAIN: usize = 8192;

type Task<'a> = dyn Fn(&dyn Vectors, Range<usize>, &mut [f32]) + Sync + 'a;

/// The kernels, the threads and their room to work in.
pub struct Ops {
    pub set: InstructionSet,
    pub pool: Arc<Pool>,
    /// Whether products without a kernel for rows read their weights as they lie, and so need no panels.
    pub float_activations: bool,
    scratch: Region<f32>,
    int8: Region<quantized::Block>,
    /// The input that lies in `int8`, and the type of weight that it was rounded for.
    rounded: Option<(Tensor, DType)>,
    angles: rope::Angles,
    attention: attention::Attention,
    sampler: Sampler,
}

impl Ops {
    pub fn new(set: InstructionSet, pool: Arc<Pool>, float_activations: bool) -> Box<Self> {
        let (scratch, int8, rounded, angles, attention, sampler) = Default::default();
        Box::new(Self { set, pool, float_activations, scratch, int8, rounded, angles, attention, sampler })
    }

    /// Forgets what the nodes of the last step shared.
    pub fn start_step(&mut self) {
        (self.rounded, self.angles.made_for) = (None, None);
    }

    pub fn run(&mut self, call: Call, pages: &mut Pages, out: &mut [u8]) -> Result<()> {
        if call.constants.is_some() {
            return self.set.rows.clone().run(self, call, pages, call.dense(out));
        }
        let (Call { graph, step, .. }, operands) = (call, &call.operands(out));
        let (out, get) = (&operands.out, |tensor| operands.get(tensor));
        match call.node.op {
            Op::Embed { table, ids: Some(ids) } => {
                let ids = get(ids);
                self.embed(operands, table, |row| ids.bits(row) as usize)
            }
            Op::Embed { table, ids: None } | Op::HostRows { table } => {
                self.embed(operands, table, |row| token_id(step.tokens[row], call.drawn))
            }
            Op::EmbedPositions { table } => {
                let last = weight_of(graph, table).rows() - 1;
                let ids = Vec::from_iter(step.positions().map(|(_, position)| position.min(last)));
                self.embed(operands, table, |row| ids[row])
            }
            Op::Map { function, operands: ref inputs } => {
                self.map(function, [0, 1, 2].map(|at| inputs.get(at).copied().map(get)), out)
            }
            Op::Norm { x, norm } => self.norm(operands, x, norm),
            Op::GroupNorm { x, groups, norm } => self.group_norm(operands, x, groups, norm),
            Op::Softmax { x } => self.softmax(get(x), out),
            Op::Linear { x, weight, bias, options } => {
                let (x, weight, bias) = (get(x), weight_of(graph, weight), bias.map(get));
                let panels = if self.float_activations { &[] } else { call.panels.of(self, weight)? };
                self.linear(operands, linear::Linear { x, weight, panels, scaling: None, bias, out }, options)
            }
            Op::Matmul { a, b, alpha, addend, beta } => {
                self.matmul([a, b].map(get), addend.map(get), [alpha, beta], out)
            }
            Op::Conv2d { x, weight, bias, window } => {
                self.conv2d([x, weight].map(get), bias.map(get), window, out)
            }
            Op::Attention(ref settings @ Attention { q, keys: Keys::Tensors { k, v, mask }, sinks, .. }) => {
                let sinks = sinks.map(|sinks| weight_of(graph, sinks).to_f32()).transpose()?;
                let (q, k, v, mask) = (get(q), get(k), get(v), mask.map(get));
                self.attend(&attend::Attend { q, k, v, mask, settings, sinks, out })
            }
            Op::Rotate { x, cos, sin, pairs } => self.rotate([x, cos, sin].map(get), pairs, out),
            ref op => unreachable!("{} has only a kernel for rows", op.name()),
        }
    }

    /// Looks up the row `id(row)` of `table` for each row of the result.
    fn embed(
        &mut self,
        operands: &Operands,
        table: Tensor,
        id: impl Fn(usize) -> usize + Sync,
    ) -> Result<()> {
        // A weight is read from its file, so that it is not resident, or not twice if it is also the head.
        let (out, weight) = (&operands.out, operands.call.graph.weight(table));
        let array = weight.is_none().then(|| operands.get(table));
        let table_rows = weight.map_or_else(|| operands.get(table).axis(1).0, |weight| weight.rows());
        let [rows, width] = out.dims();
        (0..rows).try_for_each(|row| check_id(id(row), table_rows))?;
        let outcome = Mutex::new(Ok(()));
        self.share(rows, GRAIN.div_ceil(width), &[width; 2], &|v, rows, room| {
            let [values, bytes] = carve(room, [width; 2]);
            for (row, id) in rows.map(|row| (row, id(row))) {
                if let Some(table) = &array {
                    table.load(v, id * table.axis(1).1, table.axis(0).1, values);
                } else if let Some(weight) = weight {
                    let bytes = &mut bytemuck::cast_slice_mut(bytes)[..weight.row_bytes()];
                    if let Err(error) = weight.read_rows(id, bytes) {
                        *lock(&outcome) = Err(error);
                        return;
                    }
                    blocks::decode(weight.dtype(), bytes, values);
                }
                // SAFETY: the pool's ranges of rows are disjoint.
                unsafe { out.store(v, row * out.axis(1).1, 1, values) };
            }
        })?;
        lock(&outcome).clone()
    }

    /// As [`Pool::run`], with room for each thread to [`carve`] into parts of these lengths.
    fn share(&mut self, len: usize, grain: usize, parts: &[usize], task: &Task<'_>) -> Result<()> {
        let room = room_for(parts);
        let scratch = Disjoint::new(self.scratch.leading(room.saturating_mul(self.pool.threads()))?);
        self.pool.run(len, grain, &|range, thread| {
            // SAFETY: a thread runs one range at a time.
            task(&*self.set.vectors, range, unsafe { scratch.slice(thread * room..(thread + 1) * room) });
        });
        Ok(())
    }
}

/// Piece `number` of those of `len` that make up `0..total`.
fn piece(number: usize, len: usize, total: usize) -> Range<usize> {
    number * len..total.min((number + 1) * len)
}

fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
