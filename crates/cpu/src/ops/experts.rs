//! A mixture of experts. The rows that chose one expert go through its matrices together.

use pewter_graph::{Activation, Experts, Function, Gating, Result, Route, Scoring, Stack, Tensor};

use super::quantized::{BLOCK_LEN, Packed};
use super::rows::EachRow;
use super::{GRAIN, Ops, dense};
use crate::array::Strided;
use crate::executor::{Call, weight_of};
use crate::math::{exp, sigmoid};
use crate::memory::{carve, room_for};
use crate::pool::Disjoint;
use crate::simd::{Simd, enter};

/// Choices that are worked on at a time. That bounds the scratch, and keeps it in the caches.
const BATCH: usize = 256;

/// A row's choice of an expert.
#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    row: usize,
    weight: f32,
}

impl<S: Simd> EachRow<'_, S> {
    /// `constants` are the scales, and any bias.
    pub fn route(self, op: &Route, constants: &[Vec<f32>], out: &mut [f32]) {
        self.run(
            out,
            #[inline(always)]
            |row, out| {
                let logits = self.call.rows(op.logits).row(row);
                let mut merits = Vec::from_iter(logits.iter().copied().zip(0..));
                for ((merit, _), bias) in merits.iter_mut().zip(constants.get(1).into_iter().flatten()) {
                    *merit = sigmoid(*merit) + bias;
                }
                let better = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
                if let Some(groups) = op.groups {
                    let counted = if op.scoring == Scoring::Softmax { 1 } else { 2 };
                    let mut runs =
                        Vec::from_iter(merits.chunks_mut(logits.len() / groups.count).map(|run| {
                            run.sort_unstable_by(better);
                            ((run[..counted].iter().map(|member| member.0).sum(), run[0].1), &*run)
                        }));
                    runs.sort_unstable_by(|a, b| better(&a.0, &b.0));
                    merits = runs[..groups.kept].iter().flat_map(|run| run.1).copied().collect();
                }
                merits.select_nth_unstable_by(op.choices - 1, better);
                let chosen = &mut merits[..op.choices];
                chosen.sort_unstable_by(better);
                let score = |logit: f32| match op.scoring {
                    Scoring::Softmax => exp(logit - logits[chosen[0].1]),
                    Scoring::Sigmoid => sigmoid(logit),
                };
                let total = match (op.renormalize, op.scoring) {
                    (true, _) => {
                        chosen.iter().map(|&(_, expert)| score(logits[expert])).sum::<f32>()
                            + Route::LEAST_SUM
                    }
                    (false, Scoring::Softmax) => logits.iter().copied().map(score).sum(),
                    (false, Scoring::Sigmoid) => 1.0,
                };
                for (out, &(_, expert)) in out.as_chunks_mut().0.iter_mut().zip(&*chosen) {
                    *out = [expert as f32, score(logits[expert]) / total * constants[0][expert]];
                }
            },
        );
    }
}

impl Ops {
    /// A row's results are added up in the order of its experts' numbers, whatever other rows there are.
    pub(super) fn experts<S: Simd>(
        &mut self,
        simd: S,
        op: &Experts,
        call: Call,
        out: &mut [f32],
    ) -> Result<()> {
        let (x, routes) = (call.rows(op.x), call.rows(op.routes));
        let (width, inner) = (x.width, weight_of(call.graph, op.down.weight).columns());
        let mut choices = Vec::from_iter((0..out.len() / width).flat_map(|row| {
            let choice = move |&[expert, weight]: &[f32; 2]| Choice { expert: expert as usize, row, weight };
            routes.row(row).as_chunks().0.iter().map(choice)
        }));
        choices.sort_by_key(|choice| choice.expert);
        out.fill(0.0);
        let (mut scratch, pool) = (std::mem::take(&mut self.scratch), self.pool.clone());
        for batch in choices.chunks(BATCH) {
            let parts = [width, inner, inner].map(|len| batch.len() * len);
            let [vectors, gate, up] = carve(scratch.leading(room_for(&parts))?, parts);
            pool.run_on_rows(vectors, width, GRAIN.div_ceil(width), |first, vectors| {
                for (vector, choice) in vectors.chunks_exact_mut(width).zip(&batch[first..]) {
                    vector.copy_from_slice(x.row(choice.row));
                }
            });
            let biases = call.constants.unwrap_or_default();
            self.rounded = None;
            self.project(simd, call, (op.gate, &biases[0]), batch, (vectors, op.x), gate)?;
            match op.up {
                Some(stack) => self.project(simd, call, (stack, &biases[2]), batch, (vectors, op.x), up)?,
                None => up.fill(1.0),
            }
            pool.run_on_rows(gate, inner, GRAIN.div_ceil(inner), |first, gate| {
                let up = &up[first * inner..][..gate.len()];
                match op.gating {
                    Gating::Plain(Activation::Silu) => enter!(simd, {
                        gate.iter_mut().zip(up).for_each(|(gate, up)| *gate *= sigmoid(*gate) * up);
                    }),
                    Gating::Plain(activation) => {
                        self.set.vectors.apply(Function::Gate(activation), gate, up, &[])
                    }
                    Gating::Clamped { alpha, limit } => enter!(simd, {
                        for (gate, up) in gate.iter_mut().zip(up) {
                            let held = if *gate > limit { limit } else { *gate };
                            *gate = held * sigmoid(alpha * held) * (up.clamp(-limit, limit) + 1.0);
                        }
                    }),
                }
            });
            self.project(simd, call, (op.down, &biases[1]), batch, (gate, op.routes), vectors)?;
            let sums = Disjoint::new(out);
            pool.run(width, GRAIN.div_ceil(batch.len()).next_multiple_of(BLOCK_LEN), &|columns, _| {
                enter!(simd, {
                    for (&Choice { row, weight, .. }, vector) in batch.iter().zip(vectors.chunks_exact(width))
                    {
                        // SAFETY: the pool's ranges of columns are disjoint.
                        let sums =
                            unsafe { sums.slice(row * width + columns.start..row * width + columns.end) };
                        sums.iter_mut()
                            .zip(&vector[columns.clone()])
                            .for_each(|(sum, part)| *sum += weight * part);
                    }
                });
            });
        }
        (self.scratch, self.rounded) = (scratch, None);
        Ok(())
    }

    /// Each head is an expert that every row chooses.
    pub(super) fn head_linear<S: Simd>(
        &mut self,
        simd: S,
        [x, weight]: [Tensor; 2],
        call: Call,
        out: &mut [f32],
    ) -> Result<()> {
        let (shape, k) = (&call.info().shape, call.graph.info(x).shape.last());
        let (rows, heads, n) = (out.len() / shape.row_len(), shape.inner[0], shape.last());
        let choices = Vec::from_iter((0..heads * rows).map(|at| Choice {
            expert: at / rows,
            row: at % rows,
            weight: 1.0,
        }));
        let (mut scratch, stack) =
            (std::mem::take(&mut self.scratch), Stack { weight, first_row: 0, bias: None });
        for batch in choices.chunks(BATCH) {
            let parts = [k, n].map(|len| batch.len() * len);
            let [vectors, results] = carve(scratch.leading(room_for(&parts))?, parts);
            for (vector, choice) in vectors.chunks_exact_mut(k).zip(batch) {
                vector.copy_from_slice(call.head(x, choice.row, choice.expert));
            }
            self.rounded = None;
            self.project(simd, call, (stack, &[]), batch, (vectors, x), results)?;
            for (result, choice) in results.chunks_exact(n).zip(batch) {
                out[(choice.row * heads + choice.expert) * n..][..n].copy_from_slice(result);
            }
        }
        (self.scratch, self.rounded) = (scratch, None);
        Ok(())
    }

    /// Multiplies a vector of `x` for each choice by its expert's matrix. The tensor tells one `x` from another.
    fn project<S: Simd>(
        &mut self,
        simd: S,
        call: Call,
        (stack, biases): (Stack, &[f32]),
        batch: &[Choice],
        (mut x, name): (&[f32], Tensor),
        mut out: &mut [f32],
    ) -> Result<()> {
        let weight = weight_of(call.graph, stack.weight);
        let (n, k, dtype) = (out.len() / batch.len(), weight.columns(), weight.dtype());
        let (panels, products) = (call.panels.kept(weight), &self.set.products);
        let is_rounded = self.rounded.replace((name, dtype)) == Some((name, dtype));
        let (mut int8, mut packed) = (self.int8.leading(x.len() / BLOCK_LEN)?, Vec::new());
        for group in batch.chunk_by(|a, b| a.expert == b.expert) {
            let (expert, vectors, results, blocks);
            (expert, (vectors, x)) = (group[0].expert, x.split_at(group.len() * k));
            (results, out) = out.split_at_mut(group.len() * n);
            let (first, vectors) = (expert * weight.dims()[1] + stack.first_row, Strided::new(vectors, k, k));
            let bias = biases.get(expert * n..(expert + 1) * n);
            if !dtype.is_quantized() {
                dense::multiply(
                    simd,
                    &self.pool,
                    vectors,
                    &weight.slice_rows(first..first + n)?,
                    bias,
                    results,
                );
                continue;
            }
            (blocks, int8) = int8.split_at_mut(group.len() * k / BLOCK_LEN);
            if !is_rounded {
                products.quantize(&self.pool, vectors, dtype, blocks);
            }
            packed.push(Packed { x: blocks, panels, first_row: first, bias, out: Disjoint::new(results) });
        }
        if dtype.is_quantized() {
            products.multiply(&self.pool, weight, n, &packed)?;
        }
        Ok(())
    }
}
