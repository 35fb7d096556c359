//! Windows onto a tensor's memory, and tensors that are written a window at a time.

use std::ops::Range;

use super::Builder;
use crate::{DType, Origin, Result, Rows, Shape, Tensor, TensorInfo, View, ensure};

impl Builder {
    /// The same elements with other inner dimensions.
    pub fn reshape(&mut self, x: Tensor, inner: &[usize]) -> Result<Tensor> {
        let x = self.with_dense_rows(x)?;
        let mut view = self.computed(x)?.clone();
        let shape = Shape::new(view.shape.rows, inner);
        ensure!(shape.row_len() == view.shape.row_len(), "cannot reshape {:?} to {shape:?}", view.shape);
        view.strides.splice(1.., shape.dense_strides().split_off(1));
        view.shape = shape;
        Ok(self.push(TensorInfo { origin: Origin::View(self.root(x)), ..view }))
    }

    /// The same with all dimensions given, for a fixed shape. It is a copy if the elements have to move.
    pub fn reshape_all(&mut self, x: Tensor, dims: &[usize]) -> Result<Tensor> {
        match self.layout(x, 0)?.reshape(dims)? {
            Some(view) => Ok(self.view(x, view)),
            None => self.copy(x).and_then(|dense| self.reshape_all(dense, dims)),
        }
    }

    /// Axis 0 is the rows. Here and below, it can be chosen only if they are fixed.
    pub fn slice(&mut self, x: Tensor, axis: usize, range: Range<usize>) -> Result<Tensor> {
        let view = self.layout(x, axis)?.slice(axis, range)?;
        Ok(self.view(x, view))
    }

    pub fn transpose(&mut self, x: Tensor, a: usize, b: usize) -> Result<Tensor> {
        let view = self.layout(x, a.min(b))?.transpose(a, b)?;
        Ok(self.view(x, view))
    }

    /// Any view of a dense tensor of a fixed shape. A stride of 0 repeats.
    pub fn strided(&mut self, x: Tensor, offset: usize, dims: &[usize], strides: &[usize]) -> Result<Tensor> {
        let view = self.layout(x, 0)?.strided(offset, dims, strides)?;
        Ok(self.view(x, view))
    }

    /// A tensor whose every element [`Builder::store`] must write before it is read.
    pub fn empty(&mut self, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        View::dense(dims)?;
        let whole = self.dense(dtype, Shape::fixed(dims), Origin::Node);
        self.assembled.push(whole);
        self.real(whole).map(|_| whole)
    }

    /// Writes `x` to `target`, a view of a [`Builder::empty`]. The latest result goes there without a copy, and then has
    /// the type of `target`.
    pub fn store(&mut self, x: Tensor, target: Tensor) -> Result<()> {
        ensure!(
            self.assembled.contains(&self.root(target)),
            "only a view of an empty tensor can be stored to"
        );
        let mut later = self.tensors[x.index() + 1..].iter();
        let is_viewed = later.any(|info| matches!(info.origin, Origin::View(root) if root == x));
        let is_free = self.latest(x).is_ok() && !is_viewed && !self.outputs.contains(&x);
        let x = if is_free && self.can_place(target) { x } else { self.copy(x)? };
        let x = if self.can_place(target) { x } else { self.copy(x)? };
        self.place(x, target)?;
        self.tensors[x.index()] =
            TensorInfo { origin: Origin::View(self.root(target)), ..self.info(target).clone() };
        Ok(())
    }

    /// Copies of `parts` one after another, in the type of the first.
    pub fn concat(&mut self, parts: &[Tensor], axis: usize) -> Result<Tensor> {
        ensure!(!parts.is_empty(), "there is nothing to concatenate");
        let sizes = parts.iter().map(|&part| self.layout(part, 0)?.size(axis)).collect::<Result<Vec<_>>>()?;
        if let &[only] = parts {
            return Ok(only);
        }
        let mut dims = self.layout(parts[0], 0)?.dims;
        dims[axis] = sizes.iter().sum();
        let (whole, mut start) = (self.empty(self.info(parts[0]).dtype, &dims)?, 0);
        for (&part, size) in parts.iter().zip(sizes) {
            let target = self.slice(whole, axis, start..start + size)?;
            self.store(part, target)?;
            start += size;
        }
        Ok(whole)
    }

    pub(super) fn root(&self, x: Tensor) -> Tensor {
        if let Origin::View(root) = self.info(x).origin { root } else { x }
    }

    pub(super) fn is_target(&self, x: Tensor) -> bool {
        matches!(self.info(x).origin, Origin::External(_)) || self.assembled.contains(&self.root(x))
    }

    /// Where the elements of `x` lie, for a change to the axes from `axis` on. Rows that vary count as one.
    fn layout(&self, x: Tensor, axis: usize) -> Result<View> {
        let TensorInfo { shape, strides, offset, origin, .. } = self.real(x)?;
        let rows = if let Rows::Fixed(rows) = shape.rows { Some(rows) } else { None };
        ensure!(rows.is_some() || axis > 0, "the rows of {shape:?} change from step to step");
        ensure!(
            !matches!(origin, Origin::External(_)),
            "an external tensor has only the view that it is given"
        );
        Ok(View { dims: shape.dims(rows.unwrap_or(1)), strides: strides.clone(), offset: *offset })
    }

    fn view(&mut self, of: Tensor, View { dims, strides, offset }: View) -> Tensor {
        let TensorInfo { dtype, shape, .. } = self.info(of);
        let shape = match shape.rows {
            Rows::Fixed(_) => Shape::fixed(&dims),
            rows => Shape::new(rows, &dims[1..]),
        };
        self.push(TensorInfo { dtype: *dtype, shape, strides, offset, origin: Origin::View(self.root(of)) })
    }
}
