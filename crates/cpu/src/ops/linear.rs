//! A linear of any form, whose weight may have a block type.

use pewter_graph::{Adapter, DType, LinearOptions, Origin, Result, Shape, TensorInfo, Weight, blocks};

use super::matmul::{Batch, Product};
use super::quantized::{BLOCK_LEN, MAX_TOKENS, Packed};
use super::strided::Plane;
use super::{GRAIN, Ops, pieces};
use crate::array::{Array, Strided, Target};
use crate::executor::{Operands, weight_of};
use crate::memory::{carve, room_for};
use crate::pool::Disjoint;

/// Rows that meet a quantised weight at a time, which bounds the room for them and their results as f32.
const BATCH_ROWS: usize = 4 * MAX_TOKENS;
/// Rows of a quantised weight that are decoded at a time, for activations that stay floats.
const DECODED_ROWS: usize = 1024;

/// Scales a decoded row of a matrix, given its number.
type Scaling<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// `x · weightᵀ + bias`. Without panels, a quantised weight is decoded.
#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub x: Array<'a>,
    pub weight: &'a Weight,
    pub panels: &'a [u8],
    pub scaling: Option<Scaling<'a>>,
    pub bias: Option<Array<'a>>,
    pub out: &'a Target<'a>,
}

fn dense_rows(dtype: DType, dims: [usize; 2]) -> TensorInfo {
    TensorInfo::dense(dtype, Shape::fixed(&dims), Origin::Node)
}

impl Ops {
    pub(super) fn linear(&mut self, operands: &Operands, op: Linear, options: LinearOptions) -> Result<()> {
        if options == LinearOptions::default() {
            return self.product(op);
        }
        let (Linear { x, weight, panels, bias, out, .. }, LinearOptions { scales, adapter }) = (op, options);
        let whole = |tensor| weight_of(operands.call.graph, tensor);
        let ([m, n], k) = (out.dims(), weight.columns());
        let plane = scales.map_or(Ok(Vec::new()), |scales| whole(scales.plane).to_f32())?;
        let mut inputs = vec![0.0; m * k];
        for (row, values) in inputs.chunks_exact_mut(k).enumerate() {
            x.load(&*self.set.vectors, row * x.axis(1).1, 1, values);
        }
        let scale = |row: usize, values: &mut [f32]| _ = scales.inspect(|all| all.apply(&plane, row, values));
        let (panels, scaling) =
            if scales.is_some() { (&[][..], Some(&scale as Scaling)) } else { (panels, None) };
        let mut results = self.multiplied(&inputs, weight, panels, scaling)?;
        if let Some(Adapter { down, up, scale }) = adapter {
            let hidden = self.multiplied(&inputs, whole(down), &[], None)?;
            let update = self.multiplied(&hidden, whole(up), &[], None)?;
            results.iter_mut().zip(update).for_each(|(result, update)| *result += scale * update);
        }
        let (v, mut added) = (&*self.set.vectors, vec![0.0; n]);
        bias.inspect(|bias| bias.load(v, 0, 1, &mut added));
        for (row, values) in results.chunks_exact_mut(n).enumerate() {
            values.iter_mut().zip(&added).for_each(|(value, added)| *value += added);
            // SAFETY: no other thread is at work.
            unsafe { out.store(v, row * out.axis(1).1, 1, values) };
        }
        Ok(())
    }

    fn multiplied(
        &mut self,
        x: &[f32],
        weight: &Weight,
        panels: &[u8],
        scaling: Option<Scaling>,
    ) -> Result<Vec<f32>> {
        let (n, k) = (weight.rows(), weight.columns());
        let (m, mut results) = (x.len() / k, vec![0f32; x.len() / k * n]);
        let [from, to] = [k, n].map(|width| dense_rows(DType::F32, [m, width]));
        // SAFETY: dense rows have distinct elements.
        let out = &unsafe { Target::new(&to, m, bytemuck::cast_slice_mut(&mut results)) };
        let x = Array::new(&from, m, bytemuck::cast_slice(x));
        self.product(Linear { x, weight, panels, scaling, bias: None, out })?;
        Ok(results)
    }

    fn product(&mut self, op: Linear) -> Result<()> {
        let Linear { weight, scaling, .. } = op;
        if !op.panels.is_empty() {
            return self.int8_product(op);
        }
        if !weight.dtype().is_quantized() && scaling.is_none() {
            return self.dense_product(op, 0, weight.dtype(), weight.bytes());
        }
        let (n, k) = (weight.rows(), weight.columns());
        let mut decoded = vec![0.0; n.min(DECODED_ROWS) * k];
        for rows in pieces(0..n, DECODED_ROWS) {
            let (decoded, bytes) = (&mut decoded[..rows.len() * k], weight.bytes());
            self.pool.run_on_rows(decoded, k, GRAIN.div_ceil(k), |first, values| {
                for (row, values) in (rows.start + first..).zip(values.chunks_exact_mut(k)) {
                    blocks::decode(
                        weight.dtype(),
                        &bytes[row * weight.row_bytes()..][..weight.row_bytes()],
                        values,
                    );
                    scaling.inspect(|scale| scale(row, values));
                }
            });
            self.dense_product(op, rows.start, DType::F32, bytemuck::cast_slice(decoded))?;
        }
        Ok(())
    }

    /// `bytes` stand for some rows of the weight, from the `first` on.
    fn dense_product(&mut self, op: Linear, first: usize, dtype: DType, bytes: &[u8]) -> Result<()> {
        let [m, k] = op.x.dims();
        let n = bytes.len() / dtype.bytes(k);
        let info = dense_rows(dtype, [n, k]);
        let (a, b) = (Plane::new(op.x, 0), Plane::new(Array::new(&info, n, bytes), 0).transposed());
        let columns = |array| Plane::new(array, Plane::new(array, 0).at(0, first));
        let batch = Batch { count: 1, dims: [m, k, n], alpha: 1.0, beta: 1.0, out: op.out };
        self.multiply_planes(batch, &|_| Product {
            a,
            b,
            addend: op.bias.map(columns),
            out: columns(**op.out),
        })
    }

    fn int8_product(&mut self, Linear { x, weight, panels, bias, out, .. }: Linear) -> Result<()> {
        let ([m, k], n, v) = (x.dims(), weight.rows(), &*self.set.vectors);
        let parts = [m.min(BATCH_ROWS) * k, m.min(BATCH_ROWS) * n, n];
        let [inputs, results, widened] = carve(self.scratch.leading(room_for(&parts))?, parts);
        bias.inspect(|bias| bias.load(v, 0, 1, widened));
        let bias = bias.map(|_| &*widened);
        for rows in pieces(0..m, BATCH_ROWS) {
            let (inputs, results) = (&mut inputs[..rows.len() * k], &mut results[..rows.len() * n]);
            self.pool.run_on_rows(inputs, k, GRAIN.div_ceil(k), |first, inputs| {
                for (row, values) in (rows.start + first..).zip(inputs.chunks_exact_mut(k)) {
                    x.load(v, row * x.axis(1).1, 1, values);
                }
            });
            self.rounded = None;
            let int8 = self.int8.leading(inputs.len() / BLOCK_LEN)?;
            self.set.products.quantize(&self.pool, Strided::new(inputs, k, k), weight.dtype(), int8);
            self.set.products.multiply(
                &self.pool,
                weight,
                n,
                &[Packed { x: int8, panels, first_row: 0, bias, out: Disjoint::new(results) }],
            )?;
            self.pool.run_on_rows(results, n, GRAIN.div_ceil(n), |first, results| {
                for (row, values) in (rows.start + first..).zip(results.chunks_exact(n)) {
                    // SAFETY: the pool's ranges of rows are disjoint.
                    unsafe { out.store(v, row * out.axis(1).1, 1, values) };
                }
            });
        }
        Ok(())
    }
}
