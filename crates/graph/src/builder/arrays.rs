//! The ops that do not depend on a step, and so take any strides and any dense type.

use super::Builder;
use crate::{
    Activation, Adapter, DType, Error, Function, LinearOptions, Norm, Op, Origin, Result, RopePairs, Rows,
    Scales, Shape, Tensor, Window, ensure,
};

impl Builder {
    /// The result has the type of the first operand, as it has for every op here.
    pub fn map(&mut self, function: Function, operands: &[Tensor]) -> Result<Tensor> {
        let name = function.name();
        ensure!(operands.len() == function.operand_count(), "{name} cannot take {} operands", operands.len());
        let mut shape = self.real(operands[0])?.shape.clone();
        for &operand in &operands[1..] {
            let other = &self.real(operand)?.shape;
            shape = shape.broadcast(other).ok_or_else(|| {
                Error::Invalid(format!(
                    "{name} cannot combine the shapes {shape:?} and {other:?}, which differ; counted from the \
                     last, each pair of dimensions must be equal or hold a 1"
                ))
            })?;
        }
        self.typed_node(Op::Map { function, operands: operands.to_vec() }, operands[0], shape)
    }

    /// A dense copy.
    pub fn copy(&mut self, x: Tensor) -> Result<Tensor> {
        self.map(Function::Copy, &[x])
    }

    pub fn add(&mut self, a: Tensor, b: Tensor) -> Result<Tensor> {
        self.map(Function::Add, &[a, b])
    }

    pub fn gated(&mut self, gate: Tensor, up: Tensor, activation: Activation) -> Result<Tensor> {
        self.map(Function::Gate(activation), &[gate, up])
    }

    /// With a weight vector, in the form that back ends fuse.
    pub fn rms_norm(&mut self, x: Tensor, weight: Tensor, eps: f32) -> Result<Tensor> {
        let x = self.with_dense_rows(x)?;
        let weight = self.vector(weight, self.shape(x).last())?;
        self.norm(x, Norm::rms(Some(weight), eps))
    }

    pub fn norm(&mut self, x: Tensor, norm: Norm) -> Result<Tensor> {
        let shape = self.vectors(x, "a norm")?;
        self.check_norm(&norm, &shape, "its input")?;
        self.typed_node(Op::Norm { x, norm }, x, shape)
    }

    pub fn group_norm(&mut self, x: Tensor, groups: usize, norm: Norm) -> Result<Tensor> {
        let [_, channels, _] = self.ranked(x, "a group norm's input", "[batch, channels, places]")?;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups) && norm.centred,
            "cannot split {channels} channels into {groups} equal groups"
        );
        for vector in [norm.scale, norm.shift].into_iter().flatten() {
            self.check_vector(vector, channels, "a group norm's scale or shift", "channel")?;
        }
        self.check_norm(&norm, &Shape::fixed(&[channels]), "its channels")?;
        self.typed_node(Op::GroupNorm { x, groups, norm }, x, self.shape(x).clone())
    }

    pub fn softmax(&mut self, x: Tensor) -> Result<Tensor> {
        let shape = self.vectors(x, "softmax")?;
        self.typed_node(Op::Softmax { x }, x, shape)
    }

    /// The rows of `table` that `ids` names, as F32 from a block type.
    pub fn gather(&mut self, table: Tensor, ids: Tensor) -> Result<Tensor> {
        let [_, columns] = match self.info(table).origin {
            Origin::Weight(_) => self.matrix(table)?,
            _ => self.ranked(table, "an embedding table", "[rows, width]")?,
        };
        let (index, dtype) = (self.info(ids), self.info(table).dtype);
        ensure!(
            index.dtype == DType::U32 && index.shape.inner.is_empty() && index.is_dense(),
            "ids must be a dense vector of U32, not {} {:?}",
            index.dtype,
            index.shape
        );
        let (shape, dtype) =
            (Shape::new(index.shape.rows, &[columns]), if dtype.is_quantized() { DType::F32 } else { dtype });
        self.push_node(Op::Embed { table, ids: Some(ids) }, dtype, shape)
    }

    pub fn linear(&mut self, x: Tensor, weight: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
        self.linear_with(x, weight, bias, LinearOptions::default())
    }

    pub fn linear_with(
        &mut self,
        x: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        options: LinearOptions,
    ) -> Result<Tensor> {
        let x = self.with_dense_rows(x)?;
        let (rows, matrix) = (self.shape(x).rows, self.constant(weight)?);
        let [n, k] = self.matrix(weight)?;
        ensure!(self.shape(x).inner == [k], "cannot multiply {:?} by {matrix:?}", self.shape(x));
        let check = |what: &str, tensor: Tensor, dims: &[usize]| -> Result<()> {
            let found = self.constant(tensor)?;
            let suits = !found.dtype().is_quantized() && found.dims() == dims;
            ensure!(suits, "{matrix:?} needs {what} of {dims:?} in F32, F16 or BF16, not {found:?}");
            Ok(())
        };
        if let Some(Scales { plane, block: block @ [down, across] }) = options.scales {
            ensure!(
                down > 0 && across > 0 && (across >= k || across.is_multiple_of(Scales::COLUMNS)),
                "{matrix:?} cannot have scales for blocks of {block:?}; a block spans whole rows or a multiple of {} columns",
                Scales::COLUMNS
            );
            check("scales", plane, &[n.div_ceil(down), k.div_ceil(across)])?;
        }
        if let Some(Adapter { down, up, scale }) = options.adapter {
            ensure!(scale.is_finite(), "an adapter's scale must be a finite number, not {scale}");
            let rank = self.constant(down)?.rows();
            check("an adapter's first matrix", down, &[rank, k])?;
            check("an adapter's second matrix", up, &[n, rank])?;
        }
        let bias = match bias {
            Some(bias) if self.constant(bias).is_ok() && self.shape(x).fixed_dims().is_none() => {
                Some(self.vector(bias, n)?)
            }
            Some(bias) => {
                self.check_vector(bias, n, "the bias", "row of the weight")?;
                Some(self.made_dense(bias)?)
            }
            None => None,
        };
        self.typed_node(Op::Linear { x, weight, bias, options }, x, Shape::new(rows, &[n]))
    }

    /// `alpha * a · b`, plus a multiple of `addend`.
    pub fn matmul(
        &mut self,
        a: Tensor,
        b: Tensor,
        alpha: f32,
        addend: Option<(Tensor, f32)>,
    ) -> Result<Tensor> {
        let (left, right) = (self.all_dims(a)?, self.all_dims(b)?);
        let refuse = |why: &str| Error::Invalid(format!("cannot multiply {left:?} by {right:?}: {why}"));
        let (Some((left_batch, &[m, k])), Some((right_batch, &[depth, n]))) =
            (left.split_last_chunk(), right.split_last_chunk())
        else {
            return Err(refuse("each needs at least two dimensions"));
        };
        if k != depth {
            return Err(refuse(&format!("{k} columns do not match {depth} rows")));
        }
        let batched = |batch: &[usize]| Shape::fixed(&[batch, &[m, n]].concat());
        let shape = batched(left_batch).broadcast(&batched(right_batch));
        let shape = shape.ok_or_else(|| refuse("each pair of batch dimensions must be equal or hold a 1"))?;
        if let Some((addend, _)) = addend {
            self.check_broadcast(addend, "the addend", &shape, "the product")?;
        }
        let (addend, beta) = (addend.map(|addend| addend.0), addend.map_or(0.0, |addend| addend.1));
        self.typed_node(Op::Matmul { a, b, alpha, addend, beta }, a, shape)
    }

    pub fn conv2d(
        &mut self,
        x: Tensor,
        weight: Tensor,
        bias: Option<Tensor>,
        window: Window,
    ) -> Result<Tensor> {
        let input = self.ranked(x, "a convolution's input", "[batch, channels, height, width]")?;
        let filter = self.ranked(weight, "a convolution's weight", "[out, in, rows, columns]")?;
        let ([batch, channels, _, _], [filters, depth, _, _]) = (input, filter);
        let refuse =
            |why: String| Error::Invalid(format!("cannot convolve {input:?} with {filter:?}: {why}"));
        if channels != depth {
            return Err(refuse(format!("the input has {channels} channels and the weight takes {depth}")));
        }
        let size = |axis: usize| {
            let Window { stride, before, after } = window;
            let padded = input[2 + axis].saturating_add(before[axis]).saturating_add(after[axis]);
            if !(1..=Self::MAX_ELEMENTS).contains(&stride[axis]) || padded > Self::MAX_ELEMENTS {
                return Err(refuse(format!("{window:?} has a stride of 0, or is too large")));
            }
            let room = padded.checked_sub(filter[2 + axis]);
            let room = room.ok_or_else(|| refuse("the weight is larger than the padded input".into()))?;
            Ok(room / stride[axis] + 1)
        };
        let shape = Shape::fixed(&[batch, filters, size(0)?, size(1)?]);
        if let Some(bias) = bias {
            self.check_vector(bias, filters, "the bias", "output channel")?;
        }
        let (x, weight) = (self.made_dense(x)?, self.made_dense(weight)?);
        self.typed_node(Op::Conv2d { x, weight, bias, window }, x, shape)
    }

    pub fn rotate(&mut self, x: Tensor, cos: Tensor, sin: Tensor, pairs: RopePairs) -> Result<Tensor> {
        let (shape, table) = (self.vectors(x, "a rotation")?, self.vectors(cos, "a rotation")?);
        ensure!(
            table == self.real(sin)?.shape,
            "cosines of {table:?} differ from sines of {:?}",
            self.shape(sin)
        );
        let (size, count) = (shape.innermost(), table.innermost());
        ensure!(2 * count <= size, "cannot rotate {count} pairs in a head of {size}");
        let mut turns = shape.axes();
        turns.splice(turns.len() - 1.., [Rows::Fixed(count)]);
        self.check_broadcast(cos, "the table", &Shape::of_axes(&turns), "the pairs")?;
        self.typed_node(Op::Rotate { x, cos, sin, pairs }, x, shape)
    }

    pub(super) fn typed_node(&mut self, op: Op, like: Tensor, shape: Shape) -> Result<Tensor> {
        self.push_node(op, self.info(like).dtype, shape)
    }

    fn made_dense(&mut self, x: Tensor) -> Result<Tensor> {
        if self.real(x)?.is_dense() { Ok(x) } else { self.copy(x) }
    }

    /// The dimensions of a tensor with a fixed shape.
    pub fn dims<const RANK: usize>(&self, x: Tensor) -> Result<[usize; RANK]> {
        self.ranked(x, "a tensor", &format!("of {RANK} dimensions"))
    }

    fn all_dims(&self, x: Tensor) -> Result<Vec<usize>> {
        let shape = &self.real(x)?.shape;
        shape.fixed_dims().ok_or_else(|| Error::Invalid(format!("expected a fixed shape, found {shape:?}")))
    }

    pub(super) fn ranked<const RANK: usize>(
        &self,
        x: Tensor,
        what: &str,
        form: &str,
    ) -> Result<[usize; RANK]> {
        self.all_dims(x)?.try_into().map_err(|dims| Error::Invalid(format!("{what} is {dims:?}, not {form}")))
    }

    /// The shape of `x`, whose innermost dimension must not change from step to step.
    fn vectors(&self, x: Tensor, what: &str) -> Result<Shape> {
        let shape = &self.real(x)?.shape;
        let fixed = matches!(shape.rows, Rows::Fixed(_)) || !shape.inner.is_empty();
        ensure!(fixed, "{what} needs vectors of a fixed length, not {shape:?}");
        Ok(shape.clone())
    }

    fn check_vector(&self, x: Tensor, len: usize, what: &str, each: &str) -> Result<()> {
        let dims = self.all_dims(x)?;
        ensure!(dims == [len], "{what} is {dims:?}, but must be [{len}]: a value for each {each}");
        Ok(())
    }

    pub(super) fn check_broadcast(&self, x: Tensor, what: &str, to: &Shape, target: &str) -> Result<()> {
        let shape = &self.real(x)?.shape;
        ensure!(
            shape.broadcast(to).as_ref() == Some(to),
            "{what} is {shape:?}, which does not broadcast to {target}, {to:?}"
        );
        Ok(())
    }

    fn check_norm(&self, norm: &Norm, shape: &Shape, target: &str) -> Result<()> {
        ensure!(
            norm.eps >= 0.0 && norm.eps.is_finite(),
            "a norm's epsilon is {}; use one such as 1e-5",
            norm.eps
        );
        let parts = [("a norm's scale", norm.scale), ("a norm's shift", norm.shift)];
        parts
            .into_iter()
            .try_for_each(|(what, x)| x.map_or(Ok(()), |x| self.check_broadcast(x, what, shape, target)))
    }
}
