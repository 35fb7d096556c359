//! Each op as its definition reads, with sums in f64. Speed is no aim here.

mod experts;
mod rows;
mod steps;

use std::cell::OnceCell;

use half::{bf16, f16};
use pewter_graph::{DType, Function, Op, Result, Tensor};

use crate::executor::{Call, Operands};
use crate::memory::{Pages, Region};
use rows::Definition;
pub use rows::reference_row;

/// Rows of a linear's result that share each decoding of its weight.
const LINEAR_ROWS: usize = 64;

pub fn run(call: Call, pages: &mut Pages, out: &mut [u8]) -> Result<()> {
    if call.node.op.depends_on_step() {
        steps::run(call, pages, call.dense(out))
    } else {
        run_by_rows(&call.operands(out))
    }
}

fn run_by_rows(operands: &Operands<'_>) -> Result<()> {
    let (graph, op, out) = (operands.call.graph, &operands.call.node.op, &operands.out);
    let keeps_bits = matches!(op, Op::Map { function: Function::Copy, operands }
        if graph.info(operands[0]).dtype == out.dtype());
    let arrays: Vec<_> = op.inputs().into_iter().map(|tensor| (tensor, OnceCell::new())).collect();
    let read = |tensor: Tensor, at: usize| {
        let (_, array) = arrays.iter().find(|(input, _)| *input == tensor).expect("an op reads its inputs");
        // Found only when read, since finding a weight may load it.
        let array = array.get_or_init(|| operands.get(tensor));
        let at = at - array.info.offset;
        if keeps_bits { array.bits(at).into() } else { array.value(at) }
    };
    let round = |value: f64| match out.dtype() {
        _ if keeps_bits => value as u32,
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => (value as f32).to_bits(),
    };
    let (definition, (width, stride)) = (Definition { graph, read: &read }, out.axis(0));
    let rows = out.count() / width;
    let index_of = |mut row: usize| {
        let mut index = vec![0; out.rank() - 1];
        for (back, at) in (1..).zip(index.iter_mut().rev()) {
            (row, *at) = (row / out.axis(back).0, row % out.axis(back).0);
        }
        index
    };
    // Nothing is stored until all is computed, since the result may take an operand's place.
    let mut results = Region::<u32>::new(out.count())?;
    let batch = if matches!(op, Op::Linear { .. }) { LINEAR_ROWS } else { 1 };
    for (first, results) in (0..).step_by(batch).zip(results.chunks_mut(batch * width)) {
        let values = match *op {
            Op::Linear { x, weight, bias, options } => {
                let indices = Vec::from_iter((first..rows.min(first + batch)).map(index_of));
                definition.linear([x, weight], bias, options, &indices, 0..width)?
            }
            _ => definition.row(op, &index_of(first), 0..width)?,
        };
        results.iter_mut().zip(values).for_each(|(result, value)| *result = round(value));
    }
    for (row, results) in results.chunks_exact(width).enumerate() {
        let start: usize = index_of(row).iter().zip(&out.info.strides).map(|(at, stride)| at * stride).sum();
        for (column, &bits) in results.iter().enumerate() {
            // SAFETY: there is no other thread.
            unsafe { out.set_bits(start + column * stride, bits) };
        }
    }
    Ok(())
}
