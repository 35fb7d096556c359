//! The ops whose weight may have a block type.

use std::sync::Mutex;

use pewter_graph::{DType, Result, Tensor, TensorInfo, blocks};

use super::gemm::{Batch, Product};
use super::transfer::Plane;
use super::{Arrays, carve, piece};
use crate::array::{Array, Operands};
use crate::fast::int8::{BLOCK_LEN, MAX_TOKENS};
use crate::fast::rows::GRAIN;
use crate::pool::lock;
use crate::program::{Strided, check_id, weight_of};

/// Rows that meet a quantised weight at a time, which bounds the room for them and their results as f32.
const BATCH_ROWS: usize = 4 * MAX_TOKENS;
/// Rows of a quantised weight that are decoded at a time, for activations that stay floats.
const DECODED_ROWS: usize = 1024;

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
        x: Array<'_>,
        tensor: Tensor,
        panels: &[u8],
        bias: Option<Array<'_>>,
    ) -> Result<()> {
        let (out, weight) = (operands.out, weight_of(operands.graph, tensor));
        let ([m, k], n) = (x.dims(), weight.rows());
        if !weight.dtype().is_quantized() {
            let b = Plane::new(operands.get(tensor), 0).transposed();
            let batch = Batch { count: 1, dims: [m, k, n], alpha: 1.0, beta: 1.0, out };
            let (a, addend) = (Plane::new(x, 0), bias.map(|bias| Plane::new(bias, 0)));
            return self.multiply_planes(batch, &|_| Product { a, b, addend, out: Plane::new(**out, 0) });
        }
        if panels.is_empty() {
            return self.decoded_linear(operands, x, tensor, bias);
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

    fn decoded_linear(
        &mut self,
        operands: &Operands<'_>,
        x: Array<'_>,
        tensor: Tensor,
        bias: Option<Array<'_>>,
    ) -> Result<()> {
        let (out, weight) = (operands.out, weight_of(operands.graph, tensor));
        let ([m, k], n) = (x.dims(), weight.rows());
        let info = TensorInfo { dtype: DType::F32, ..operands.graph.info(tensor).clone() };
        let mut decoded = vec![0.0; n.min(DECODED_ROWS) * k];
        for (index, bytes) in weight.bytes().chunks(DECODED_ROWS * weight.row_bytes()).enumerate() {
            let rows = piece(index, DECODED_ROWS, n);
            let decoded = &mut decoded[..rows.len() * k];
            self.pool.run_on_rows(decoded, k, GRAIN.div_ceil(k), |first, values| {
                let bytes = &bytes[first * weight.row_bytes()..][..weight.dtype().bytes(values.len())];
                blocks::decode(weight.dtype(), bytes, values);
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
