//! Ops that reduce over a vector or a group of them.

use pewter_graph::{Norm, Result, Rows, Shape, Tensor};
use serde::Serialize;

use super::array::{Array, Vectors, Walk};
use super::rows::ELEMENT_WORK;
use super::{Bindings, Epilogue, Lowering, Operand};
use crate::dispatch::Work;
use crate::fuse::NormedSum;
use crate::step_data::StepSizes;

/// The elements of a channel that a workgroup of the group norm takes.
const PIECE: usize = 16 << 10;

/// Says whether a step runs a dispatch.
pub trait Needed: Fn(&StepSizes) -> bool + Copy + Send + Sync + 'static {}

impl<F: Fn(&StepSizes) -> bool + Copy + Send + Sync + 'static> Needed for F {}

#[derive(Serialize)]
struct AddNormed {
    x: Operand,
    residual: Operand,
    columns: usize,
    threads: usize,
}

/// The parameters of both kernels that use `kernels/elementwise/moments.wgsl`.
#[derive(Serialize)]
struct Moments {
    centred: bool,
    /// Only a group norm has pieces.
    piece: Option<usize>,
}

impl Lowering<'_> {
    pub(super) fn norm(&mut self, x: Tensor, norm: Norm, epilogue: &Epilogue, out: Tensor) -> Result<()> {
        self.begin("norm");
        let arrays = self
            .arrays(&epilogue.after(&[("x", Some(x)), ("scale", norm.scale), ("shift", norm.shift)]), out)?;
        self.norm_arrays(&arrays, (norm, epilogue), &self.graph.info(out).shape, |_: &StepSizes| true);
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
        let parameters = AddNormed { x, residual, columns, threads: 256 };
        self.emit("add_normed", "", bindings, parameters, move |step| [step.rows(rows), 1, 1]).work =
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
        self.norm_arrays(
            &arrays,
            (Norm::rms(Some(norm.weight), norm.eps), &Epilogue::default()),
            shape,
            needed,
        );
        Ok(())
    }

    fn norm_arrays(
        &mut self,
        arrays: &[Array],
        (norm, epilogue): (Norm, &Epilogue),
        shape: &Shape,
        needed: impl Needed,
    ) {
        let settings =
            |bindings: Bindings| bindings.float("eps", norm.eps).float("scale_base", norm.scale_offset);
        self.reduce(
            "norm",
            arrays,
            (shape, needed),
            settings,
            (Moments { centred: norm.centred, piece: None }, epilogue),
        );
    }

    pub(super) fn softmax(&mut self, x: Tensor, out: Tensor) -> Result<()> {
        self.begin("softmax");
        let arrays = self.arrays(&[("x", Some(x))], out)?;
        self.reduce(
            "softmax",
            &arrays,
            (&self.graph.info(out).shape, |_: &StepSizes| true),
            |bindings| bindings,
            (),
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
        parameters: impl Serialize,
    ) {
        let columns = shape.innermost();
        let threads = if columns <= 1024 { 64 } else { 256 };
        for walk in Walk::of_vectors(shape, arrays).into_iter().map(|walk| walk.vectorised(columns)) {
            let (bindings, (rows, each)) = (walk.bind(columns), walk.count());
            let parameters = (&parameters, Vectors { arrays: &walk.arrays, threads });
            self.emit(template, "", settings(bindings), parameters, move |step| {
                [step.rows(rows) * each, 1, usize::from(needed(step))]
            })
            .work = Work::Each(rows, each * columns * ELEMENT_WORK);
        }
    }

    pub(super) fn group_norm(
        &mut self,
        x: Tensor,
        groups: usize,
        norm: Norm,
        epilogue: &Epilogue,
        out: Tensor,
    ) -> Result<()> {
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
        applied.extend(self.operands(epilogue, 3)?.into_iter().map(|array| array.vectorised(columns)));
        for (arrays, epilogue, detail) in [(vec![x], None, "moments"), (applied, Some(epilogue), "")] {
            let bindings = Bindings::sliced().arrays(&arrays).with("partial", partial, arrays.len() == 1);
            let bindings =
                bindings.index("columns", columns).index("pieces", pieces).index("channels", channels);
            let bindings = bindings.index("group_channels", channels / groups);
            let bindings = bindings.float("eps", norm.eps).float("scale_base", norm.scale_offset);
            let parameters = (
                Moments { centred: true, piece: Some(PIECE) },
                Vectors { arrays: &arrays, threads: 256 },
                epilogue,
            );
            self.emit("group_norm", detail, bindings, parameters, move |_| [count, 1, 1]).work =
                Work::Each(Rows::Fixed(batch), channels * columns * ELEMENT_WORK);
        }
        Ok(())
    }
}
