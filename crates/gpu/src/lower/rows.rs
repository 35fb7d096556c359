//! Ops that treat each row by itself.

use minijinja::value::Serde;
use minijinja::{Value, context};
use pewter_graph::{Activation, BinaryOp, Result, Tensor};

use super::{Bindings, Lowering, Operand};
use crate::dispatch::Resource;
use crate::fuse::Norm;
use crate::layout::UNIT;
use crate::shader::float;

const THREADS: usize = 256;

/// Its function in `kernels/prelude.wgsl`.
pub fn activation_name(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "silu",
    }
}

pub fn binary_name(op: BinaryOp) -> &'static str {
    match op {
        BinaryOp::Add => "add",
        BinaryOp::Mul => "mul",
    }
}

/// Threads for a workgroup that reduces `elements` values.
pub fn threads_for(elements: usize) -> usize {
    elements.next_power_of_two().clamp(64, THREADS)
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, table: Tensor, out: Tensor) -> Result<()> {
        let (weight, out) = (self.weight(table)?, self.operand(out));
        let (threads, dtype) = (64, weight.dtype().to_string());
        let groups = weight.columns().div_ceil(UNIT * threads);
        self.begin(format!("embed {dtype}"));
        for rows in self.pieces(table)? {
            let bindings = Bindings::new().read("sampled", Resource::Sampled).write("out", out);
            let (bindings, layout) = self.bind_matrix(bindings, "table", table, rows.clone())?;
            let constants = context! { table => Serde(layout), first_id => rows.start, out, threads };
            self.emit("embed", &dtype, bindings, constants, move |step| [step.tokens, groups, 1]);
        }
        Ok(())
    }

    pub(super) fn elementwise(&mut self, op: &'static str, a: Tensor, b: Option<Tensor>, out: Tensor) {
        let placed = self.operand(a);
        self.elementwise_from(op, (a, placed), b, out);
    }

    /// Reads the first operand from the given place.
    pub(super) fn elementwise_from(
        &mut self,
        op: &'static str,
        (a, placed): (Tensor, Operand),
        b: Option<Tensor>,
        out: Tensor,
    ) {
        self.begin(op);
        let (source, shape) = (self.graph.info(a), &self.graph.info(out).shape);
        let (rows, columns) = (shape.rows, shape.row_len());
        let axes: Vec<Value> =
            (shape.inner.iter().zip(&shape.dense_strides()[1..]).zip(&source.strides[1..]))
                .map(|((&size, &dense), &stride)| context! { size, dense, stride })
                .collect();
        let (a, b, out) = (placed, b.map(|b| self.operand(b)), self.operand(out));
        let bindings = Bindings::new().read("a", a).read_if("b", b).write("out", out);
        let constants = context! { op, a, b, out, axes, columns, threads => THREADS };
        self.emit("elementwise", op, bindings, constants, move |step| {
            [step.rows(rows), columns.div_ceil(THREADS), 1]
        });
    }

    /// Runs in steps with at least `least_rows` rows.
    pub(super) fn rms_norm(&mut self, x: Tensor, norm: Norm, out: Operand, least_rows: usize) -> Result<()> {
        let shape = &self.graph.info(x).shape;
        let (rows, columns, vectors) = (shape.rows, shape.last(), shape.row_len() / shape.last());
        let x = self.operand(x);
        let bindings = Bindings::new().read("x", x).read("norm", self.vector(norm.weight)?).write("out", out);
        let constants = context! { x, out, columns, eps => float(norm.eps), threads => threads_for(columns) };
        self.emit("rms_norm", "", bindings, constants, move |step| {
            [step.rows(rows), vectors, usize::from(step.rows(rows) >= least_rows)]
        });
        Ok(())
    }
}
