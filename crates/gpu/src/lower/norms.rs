//! Ops that reduce over a vector or a group of them.

use minijinja::{Value, context};
use pewter_graph::{Norm, Result, Rows, Shape, Tensor};

use super::array::{Array, Walk, describe};
use super::rows::ELEMENT_WORK;
use super::{Bindings, Lowering, Operand};
use crate::dispatch::Work;
use crate::fuse::NormedSum;
use crate::step_data::StepSizes;

/// The elements of a channel that a workgroup of the group norm takes.
const PIECE: usize = 16 << 10;

/// Says whether a step runs a dispatch.
pub trait Needed: Fn(&StepSizes) -> bool + Copy + Send + Sync + 'static {}

impl<F: Fn(&StepSizes) -> bool + Copy + Send + Sync + 'static> Needed for F {}

impl Lowering<'_> {
    pub(super) fn norm(&mut self, x: Tensor, norm: Norm, out: Tensor) -> Result<()> {
        self.begin("norm");
        let arrays = self.arrays(&[("x", Some(x)), ("scale", norm.scale), ("shift", norm.shift)], out)?;
        self.norm_arrays(&arrays, norm, &self.graph.info(out).shape, |_: &StepSizes| true);
        Ok(())
    }

    pub(super) fn normed_sum(&mut self, sum: &NormedSum) -> Result<()> {
        self.begin("add_normed");
        let shape = &self.graph.info(sum.x).shape;
        let (rows, columns) = (shape.rows, shape.row_len());
        let [x, residual, out] = [sum.x, sum.residual, sum.out].map(|tensor| self.operand(tensor));
        let bindings = Bindings::sliced().read("x", x).read("residual", residual).write("out", out);
        let bindings = bindings.read("weight", self.vector(sum.norm.weight)?);
        let bindings = bindings.float("eps", sum.norm.eps).float("factor", sum.factor);
        let constants = context! { x, residual, columns, threads => 256 };
        self.emit("add_normed", "", bindings, constants, move |step| [step.rows(rows), 1, 1]).work =
            Work::Each(rows, columns * ELEMENT_WORK);
        Ok(())
    }

    /// A product's norm, into scratch, in the steps that need it.
    pub(super) fn norm_before_product(
        &mut self,
        x: Tensor,
        norm: crate::fuse::Norm,
        out: Operand,
        needed: impl Needed,
    ) -> Result<()> {
        let shape = &self.graph.info(x).shape;
        let arrays = [
            self.array("x", x, 2)?,
            self.array("scale", norm.weight, 2)?,
            Array::of_operand("out", out, shape).written(),
        ];
        self.norm_arrays(&arrays, Norm::rms(Some(norm.weight), norm.eps), shape, needed);
        Ok(())
    }

    fn norm_arrays(&mut self, arrays: &[Array], norm: Norm, shape: &Shape, needed: impl Needed) {
        let settings =
            |bindings: Bindings| bindings.float("eps", norm.eps).float("scale_base", norm.scale_offset);
        self.reduce("norm", arrays, (shape, needed), settings, context! { centred => norm.centred });
    }

    pub(super) fn softmax(&mut self, x: Tensor, out: Tensor) -> Result<()> {
        self.begin("softmax");
        let arrays = self.arrays(&[("x", Some(x))], out)?;
        self.reduce(
            "softmax",
            &arrays,
            (&self.graph.info(out).shape, |_: &StepSizes| true),
            |bindings| bindings,
            context! {},
        );
        Ok(())
    }

    /// A workgroup for each vector.
    fn reduce(
        &mut self,
        template: &'static str,
        arrays: &[Array],
        (shape, needed): (&Shape, impl Needed),
        settings: impl Fn(Bindings) -> Bindings,
        constants: Value,
    ) {
        let columns = shape.innermost();
        let threads = if columns <= 1024 { 64 } else { 256 };
        for walk in Walk::of_vectors(shape, arrays).into_iter().map(|walk| walk.vectorised(columns)) {
            let ((bindings, walking), (rows, each)) = (walk.bind(columns), walk.count());
            let constants =
                context! { threads, ..minijinja::value::merge_maps([walking, constants.clone()]) };
            self.emit(template, "", settings(bindings), constants, move |step| {
                [step.rows(rows) * each, 1, usize::from(needed(step))]
            })
            .work = Work::Each(rows, each * columns * ELEMENT_WORK);
        }
    }

    pub(super) fn group_norm(&mut self, x: Tensor, groups: usize, norm: Norm, out: Tensor) -> Result<()> {
        self.begin("group_norm");
        let [batch, channels, columns] = self.dims(x)?;
        let pieces = columns.div_ceil(PIECE);
        let count = batch * channels * pieces;
        let partial = self.scratch(Rows::Fixed(1), 2 * count);
        let x = self.array("x", x, 3)?.vectorised(columns);
        let mut applied = vec![x.clone(), self.array("out", out, 3)?.written().vectorised(columns)];
        for (name, vector) in [("scale", norm.scale), ("shift", norm.shift)] {
            // Its one axis is the channels.
            applied.extend(
                vector
                    .map(|vector| self.array(name, vector, 2))
                    .transpose()?
                    .map(|array| array.along(&[0, 1, 0])),
            );
        }
        for (arrays, detail) in [(vec![x], "moments"), (applied, "")] {
            let bindings = Bindings::sliced().arrays(&arrays).with("partial", partial, arrays.len() == 1);
            let bindings =
                bindings.index("columns", columns).index("pieces", pieces).index("channels", channels);
            let bindings = bindings.index("group_channels", channels / groups);
            let bindings = bindings.float("eps", norm.eps).float("scale_base", norm.scale_offset);
            let constants =
                context! { arrays => describe(&arrays), piece => PIECE, centred => true, threads => 256 };
            self.emit("group_norm", detail, bindings, constants, move |_| [count, 1, 1]).work =
                Work::Each(Rows::Fixed(batch), channels * columns * ELEMENT_WORK);
        }
        Ok(())
    }
}
