//! The ops that do not depend on a step, for tensors of any dense type and any strides.
//!
//! Each loads a piece as f32, works on it there and stores it. So only the small kernels of [`Vectors`]
//! are compiled for each instruction set, and only loads and stores know of types. No result depends on
//! the number of threads.

mod attend;
mod conv;
mod gemm;
mod map;
mod norms;
mod transfer;
mod vectors;
mod walk;
mod weights;

use std::ops::Range;
use std::sync::Arc;

use pewter_graph::{Attention, Keys, Op, Result};

use super::{Products, int8};
use crate::array::Operands;
use crate::memory::{LINE, Region, carve, room_for};
use crate::pool::{Disjoint, Pool};
use crate::program::weight_of;
use crate::simd::Simd;
use vectors::Vectors;

type Task<'a> = dyn Fn(&dyn Vectors, Range<usize>, &mut [f32]) + Sync + 'a;

/// The kernels, the threads and their room to work in.
pub struct Arrays {
    vectors: Box<dyn Vectors>,
    products: Arc<dyn Products>,
    pool: Arc<Pool>,
    scratch: Region<f32>,
    int8: Region<int8::Block>,
}

impl Arrays {
    pub fn new<S: Simd>(simd: S, products: Arc<dyn Products>, pool: Arc<Pool>) -> Self {
        Self {
            vectors: Box::new(simd.narrow()),
            products,
            pool,
            scratch: Region::default(),
            int8: Region::default(),
        }
    }

    pub fn release_scratch(&mut self) {
        (self.scratch, self.int8) = Default::default();
    }

    /// `panels` are those of a linear's quantised weight, or none if activations stay floats. The result is not
    /// empty.
    pub fn run(&mut self, op: &Op, operands: &Operands<'_>, panels: &[u8]) -> Result<()> {
        let (out, get) = (operands.out, |tensor| operands.get(tensor));
        match *op {
            Op::Embed { table, ids: Some(ids) } => self.embed(operands, table, get(ids)),
            Op::Map { function, ref operands } => {
                self.map(function, [0, 1, 2].map(|at| operands.get(at).copied().map(get)), out)
            }
            Op::Norm { x, norm } => {
                self.norm(get(x), norm, [norm.scale, norm.shift].map(|x| x.map(get)), out)
            }
            Op::GroupNorm { x, groups, norm } => {
                self.group_norm(get(x), groups, norm, [norm.scale, norm.shift].map(|x| x.map(get)), out)
            }
            Op::Softmax { x } => self.softmax(get(x), out),
            Op::Linear { x, weight, bias, options } => {
                self.linear(operands, [x, weight], panels, bias.map(get), options)
            }
            Op::Matmul { a, b, alpha, addend, beta } => {
                self.matmul([get(a), get(b)], alpha, addend.map(get), beta, out)
            }
            Op::Conv2d { x, weight, bias, window } => {
                self.conv2d(get(x), get(weight), bias.map(get), window, out)
            }
            Op::Attention(ref settings @ Attention { q, keys: Keys::Tensors { k, v, mask }, sinks, .. }) => {
                let sinks = sinks.map(|sinks| weight_of(operands.graph, sinks).to_f32()).transpose()?;
                let (q, k, v, mask) = (get(q), get(k), get(v), mask.map(get));
                self.attend(&attend::Attend { q, k, v, mask, settings, sinks, out })
            }
            Op::Rotate { x, cos, sin, pairs } => self.rotate([x, cos, sin].map(get), pairs, out),
            _ => unreachable!("{} depends on a step", op.name()),
        }
    }

    /// As [`Pool::run`], with room for each thread to [`carve`] into parts of these lengths.
    fn share(&mut self, len: usize, grain: usize, parts: &[usize], task: &Task<'_>) -> Result<()> {
        let room = room_for(parts);
        self.scratch.ensure_len(room.saturating_mul(self.pool.threads()))?;
        let (vectors, scratch) = (&*self.vectors, Disjoint::new(&mut self.scratch));
        self.pool.run(len, grain, &|range, thread| {
            // SAFETY: a thread runs one range at a time.
            task(vectors, range, unsafe { scratch.slice(thread * room..(thread + 1) * room) });
        });
        Ok(())
    }
}

/// Piece `number` of those of `len` that make up `0..total`.
fn piece(number: usize, len: usize, total: usize) -> Range<usize> {
    number * len..total.min((number + 1) * len)
}
