//! The ops whose weight may have a block type.

use std::sync::Mutex;

use pewter_graph::{
    Adapter, DType, LinearOptions, Origin, Result, Shape, Tensor, TensorInfo, Weight, blocks,
};

use super::gemm::{Batch, Product};
use super::transfer::Plane;
use super::{Arrays, carve, piece};
use crate::array::{Array, Operands, Target};
use crate::fast::int8::{BLOCK_LEN, MAX_TOKENS};
use crate::fast::rows::GRAIN;
use crate::pool::lock;
use crate::program::{Strided, check_id, weight_of};

/// Rows that meet a quantised weight at a time, which bounds the room for them and their results as f32.
const BATCH_ROWS: usize = 4 * MAX_TOKENS;
/// Rows of a quantised weight that are decoded at a time, for activations that stay floats.
const DECODED_ROWS: usize = 1024;

/// Scales a decoded row of a matrix, given its number.
type Scaling<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// A matrix that multiplies. Without panels, a quantised one is decoded.
#[derive(Clone, Copy)]
struct Factor<'a> {
    weight: &'a Weight,
    panels: &'a [u8],
    scaling: Option<Scaling<'a>>,
}

fn dense_rows(dtype: DType, dims: [usize; 2]) -> TensorInfo {
    TensorInfo {
        dtype,
        shape: Shape::fixed(&dims),
        strides: vec![dims[1], 1],
        offset: 0,
        origin: Origin::Node,
    }
}

impl Arrays {
    pub(super) fn embed(&mut self, operands: &Operands<'_>, table: Tensor, ids: Array<'_>) -> Result<()> {
        // A weight is read from its file, so that it does not become resident.
        let (out, weight) = (operands.out, operands.graph.weight(table));
        let array = weight.is_none().then(|| operands.get(table));
        let table_rows = weight.map_or_else(|| operands.get(table).axis(1).0, |weight| weight.rows());
        let [rows, width] = out.dims();
        (0..rows).try_for_each(|row| check_id(ids.bits(row) as usize, table_rows))?;
        let outcome = Mutex::new(Ok(()));
        self.share(rows, GRAIN.div_ceil(width), &[width; 2], &|v, rows, room| {
            let [values, bytes] = carve(room, [width; 2]);
            for (row, id) in rows.map(|row| (row, ids.bits(row) as usize)) {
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

    pub(super) fn linear(
        &mut self,
        operands: &Operands<'_>,
        [x, weight]: [Tensor; 2],
        panels: &[u8],
        bias: Option<Array<'_>>,
        options @ LinearOptions { ids, scales, adapter }: LinearOptions,
    ) -> Result<()> {
        let (out, x, whole) = (operands.out, operands.get(x), |tensor| weight_of(operands.graph, tensor));
        let stack = whole(weight);
        if options == LinearOptions::default() {
            return self.product(x, Factor { weight: stack, panels, scaling: None }, bias, out);
        }
        let ([_, n], k, ids) = (out.dims(), stack.columns(), ids.map(|ids| operands.get(ids)));
        let choices = ids.map_or(1, |ids| ids.axis(0).0);
        let start = |array: &Array<'_>, vector: usize| match array.rank() {
            2 => vector / choices * array.axis(1).1,
            _ => vector / choices * array.axis(2).1 + vector % choices * array.axis(1).1,
        };
        let matrix_of =
            |vector: usize| ids.map_or(0, |ids| (ids.bits(vector) as usize).min(stack.rows() / n - 1));
        // The vectors that take one matrix go through it together.
        let mut order = Vec::from_iter(0..out.count() / n);
        order.sort_by_key(|&vector| matrix_of(vector));
        let plane = scales.map_or(Ok(Vec::new()), |scales| whole(scales.plane).to_f32())?;
        for vectors in order.chunk_by(|&a, &b| matrix_of(a) == matrix_of(b)) {
            let (first, mut inputs) = (matrix_of(vectors[0]) * n, vec![0.0; vectors.len() * k]);
            for (&vector, values) in vectors.iter().zip(inputs.chunks_exact_mut(k)) {
                x.load(&*self.vectors, start(&x, vector), 1, values);
            }
            let scale = |row: usize, values: &mut [f32]| {
                _ = scales.inspect(|all| all.apply(&plane, n, first + row, values))
            };
            // A matrix of a stack has panels of its own only if it starts one.
            let lanes = self.products.panel_rows();
            let own = panels
                .get(first * stack.row_bytes()..)
                .and_then(|rest| rest.get(..n.next_multiple_of(lanes) * stack.row_bytes()));
            let panels =
                own.filter(|_| scales.is_none() && (ids.is_none() || n.is_multiple_of(lanes))).unwrap_or(&[]);
            let (weight, scaling) = (&stack.slice_rows(first..first + n)?, scales.map(|_| &scale as Scaling));
            let mut results = self.multiplied(&inputs, Factor { weight, panels, scaling })?;
            if let Some(Adapter { down, up, scale }) = adapter {
                let [down, up] =
                    [down, up].map(|tensor| Factor { weight: whole(tensor), panels: &[], scaling: None });
                let update =
                    self.multiplied(&inputs, down).and_then(|hidden| self.multiplied(&hidden, up))?;
                results.iter_mut().zip(update).for_each(|(result, update)| *result += scale * update);
            }
            let (v, mut added) = (&*self.vectors, vec![0.0; n]);
            bias.inspect(|bias| bias.load(v, first, 1, &mut added));
            for (&vector, values) in vectors.iter().zip(results.chunks_exact_mut(n)) {
                values.iter_mut().zip(&added).for_each(|(value, added)| *value += added);
                // SAFETY: no other thread is at work.
                unsafe { out.store(v, start(out, vector), 1, values) };
            }
        }
        Ok(())
    }

    fn multiplied(&mut self, x: &[f32], factor: Factor<'_>) -> Result<Vec<f32>> {
        let (n, k) = (factor.weight.rows(), factor.weight.columns());
        let (m, mut results) = (x.len() / k, vec![0f32; x.len() / k * n]);
        let [from, to] = [k, n].map(|width| dense_rows(DType::F32, [m, width]));
        // SAFETY: dense rows have distinct elements.
        let out = unsafe { Target::new(&to, m, bytemuck::cast_slice_mut(&mut results)) };
        self.product(Array::new(&from, m, bytemuck::cast_slice(x)), factor, None, &out)?;
        Ok(results)
    }

    fn product(
        &mut self,
        x: Array<'_>,
        factor: Factor<'_>,
        bias: Option<Array<'_>>,
        out: &Target<'_>,
    ) -> Result<()> {
        let Factor { weight, panels, scaling } = factor;
        let ([m, k], n) = (x.dims(), weight.rows());
        if !weight.dtype().is_quantized() && scaling.is_none() {
            let info = dense_rows(weight.dtype(), [n, k]);
            let b = Plane::new(Array::new(&info, n, weight.bytes()), 0).transposed();
            let batch = Batch { count: 1, dims: [m, k, n], alpha: 1.0, beta: 1.0, out };
            let (a, addend) = (Plane::new(x, 0), bias.map(|bias| Plane::new(bias, 0)));
            return self.multiply_planes(batch, &|_| Product { a, b, addend, out: Plane::new(**out, 0) });
        }
        if panels.is_empty() {
            return self.decoded_product(x, factor, bias, out);
        }
        let parts = [m.min(BATCH_ROWS) * k, m.min(BATCH_ROWS) * n, n];
        self.scratch.ensure_len(super::room_for(&parts))?;
        self.int8.ensure_len(parts[0] / BLOCK_LEN)?;
        let (v, [inputs, results, widened]) = (&*self.vectors, carve(&mut self.scratch, parts));
        let bias = bias.map(|bias| {
            bias.load(v, 0, 1, widened);
            &*widened
        });
        for rows in (0..m.div_ceil(BATCH_ROWS)).map(|batch| piece(batch, BATCH_ROWS, m)) {
            let (inputs, results) = (&mut inputs[..rows.len() * k], &mut results[..rows.len() * n]);
            self.pool.run_on_rows(inputs, k, GRAIN.div_ceil(k), |first, inputs| {
                for (row, values) in (rows.start + first..).zip(inputs.chunks_exact_mut(k)) {
                    x.load(v, row * x.axis(1).1, 1, values);
                }
            });
            let int8 = &mut self.int8[..inputs.len() / BLOCK_LEN];
            self.products.quantize(&self.pool, Strided::new(inputs, k, k), weight.dtype(), int8);
            self.products.multiply(&self.pool, int8, (weight, panels), bias, results);
            self.pool.run_on_rows(results, n, GRAIN.div_ceil(n), |first, results| {
                for (row, values) in (rows.start + first..).zip(results.chunks_exact(n)) {
                    // SAFETY: the pool's ranges of rows are disjoint.
                    unsafe { out.store(v, row * out.axis(1).1, 1, values) };
                }
            });
        }
        Ok(())
    }

    fn decoded_product(
        &mut self,
        x: Array<'_>,
        factor: Factor<'_>,
        bias: Option<Array<'_>>,
        out: &Target<'_>,
    ) -> Result<()> {
        let Factor { weight, scaling, .. } = factor;
        let ([m, k], n) = (x.dims(), weight.rows());
        let info = dense_rows(DType::F32, [n, k]);
        let mut decoded = vec![0.0; n.min(DECODED_ROWS) * k];
        for (index, bytes) in weight.bytes().chunks(DECODED_ROWS * weight.row_bytes()).enumerate() {
            let rows = piece(index, DECODED_ROWS, n);
            let decoded = &mut decoded[..rows.len() * k];
            self.pool.run_on_rows(decoded, k, GRAIN.div_ceil(k), |first, values| {
                let bytes = &bytes[first * weight.row_bytes()..][..weight.dtype().bytes(values.len())];
                blocks::decode(weight.dtype(), bytes, values);
                for (row, values) in (rows.start + first..).zip(values.chunks_exact_mut(k)) {
                    scaling.inspect(|scale| scale(row, values));
                }
            });
            let columns = |array| {
                let whole = Plane::new(array, 0);
                Plane { start: whole.at(0, rows.start), ..whole }
            };
            let b = Plane::new(Array::new(&info, rows.len(), bytemuck::cast_slice(decoded)), 0).transposed();
            let batch = Batch { count: 1, dims: [m, k, rows.len()], alpha: 1.0, beta: 1.0, out };
            let (a, addend) = (Plane::new(x, 0), bias.map(columns));
            self.multiply_planes(batch, &|_| Product { a, b, addend, out: columns(**out) })?;
        }
        Ok(())
    }
}
