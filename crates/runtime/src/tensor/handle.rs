//! The tensor handle: making one, asking about it, and views of it.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use pewter_graph::{View, ensure};

use super::device::Shared;
use super::engine::Engine;
use super::failure::invalid;
use super::storage::{Memory, Pool, Storage, Tenure, Variable};
use super::{DType, Device, Element};
use crate::{Result, lock};

/// A handle to elements on a device, in row-major order unless it is a view that says otherwise.
///
/// It has 1 to 8 dimensions, none of them 0, and under 2³¹ elements. Clones and views share the
/// elements, so a write through one shows in all. When the last is dropped, the memory goes to the
/// device's pool; that is safe even while ops that use it are queued.
#[derive(Clone)]
pub struct Tensor {
    pub(super) storage: Arc<Storage>,
    pub(super) shared: Arc<Shared>,
    pub(super) dtype: DType,
    pub(super) view: View,
}

impl Device {
    /// A tensor with these values and their type.
    pub fn tensor<T: Element>(&self, values: &[T], dims: &[usize]) -> Result<Tensor> {
        check_count(values.len(), &View::dense(dims)?)?;
        let tensor = self.empty(T::DTYPE, dims)?;
        tensor.write(values).map(|()| tensor)
    }

    /// A tensor of zeros.
    pub fn zeros(&self, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        let mut engine = lock(&self.shared.engine);
        let tensor = Tensor::allocate(&self.shared, &mut engine, dtype, dims)?;
        match tensor.memory("the tensor")? {
            Memory::Gpu(buffer) => engine.on_queue(|queue| queue.zero(&buffer))?,
            Memory::Host(words) => lock(&words).fill(0),
        }
        Ok(tensor)
    }

    /// A tensor that holds whatever its memory last held, for an op to fill.
    pub fn empty(&self, dtype: DType, dims: &[usize]) -> Result<Tensor> {
        Tensor::allocate(&self.shared, &mut lock(&self.shared.engine), dtype, dims)
    }
}

pub(super) fn check_count(values: usize, view: &View) -> Result<()> {
    ensure!(
        values == view.len(),
        "there are {values} values, but the shape {:?} has {}",
        view.dims,
        view.len()
    );
    Ok(())
}

pub(super) fn check_dense(dtype: DType) -> Result<()> {
    ensure!(
        dtype.is_dense(),
        "a tensor is F32, F16 or BF16, not {dtype}; only a weight can have a block type"
    );
    Ok(())
}

impl Tensor {
    pub(super) fn allocate(
        shared: &Arc<Shared>,
        engine: &mut Engine,
        dtype: DType,
        dims: &[usize],
    ) -> Result<Self> {
        check_dense(dtype)?;
        let view = View::dense(dims)?;
        let bytes = view.len() * dtype.block_bytes();
        let largest = shared.info.largest_tensor.map_or(usize::MAX, |largest| largest as usize);
        let size = Pool::size_for(bytes).min(largest).max(bytes);
        let pooled = lock(&shared.pool).take(size);
        let block = match pooled {
            Some(block) => block,
            None => shared.with_room(engine, |engine, _| engine.allocate(size))?,
        };
        let storage = Storage::Variable(Variable::new(shared, block, bytes, Tenure::Pooled));
        Ok(Self { storage: storage.into(), shared: shared.clone(), dtype, view })
    }

    /// The size of each dimension, the outermost first.
    pub fn dims(&self) -> &[usize] {
        &self.view.dims
    }

    /// For each dimension, the elements from one index to the next.
    pub fn strides(&self) -> &[usize] {
        &self.view.strides
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of its elements.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.view.len()
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> usize {
        self.dtype.inner().bytes(self.len())
    }

    /// The device that it is on.
    pub fn device(&self) -> Device {
        Device::new(self.shared.clone())
    }

    /// Whether its elements lie in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        self.view.is_contiguous()
    }

    /// Keeps its memory out of the pool, so that it is freed as soon as the tensor is dropped.
    pub fn persist(&self) {
        if let Storage::Variable(variable) = &*self.storage {
            variable.restrict(Tenure::Persistent);
        }
    }

    /// A view of some of the indices along `axis`.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.view.size(axis)?,
        };
        self.viewed(self.view.slice(axis, start..end)?)
    }

    /// Views that divide it along `axis` into parts of these sizes.
    pub fn split(&self, axis: usize, sizes: &[usize]) -> Result<Vec<Self>> {
        let (size, mut end) = (self.view.size(axis)?, 0);
        ensure!(
            sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size)) == size,
            "cannot split axis {axis} of {:?} into {sizes:?}, which do not add up to {size}",
            self.dims()
        );
        let part = |&size: &usize| {
            end += size;
            self.slice(axis, end - size..end)
        };
        sizes.iter().map(part).collect()
    }

    /// A view with two axes swapped, as between `[tokens, heads, size]` and `[heads, tokens, size]`.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.viewed(self.view.transpose(a, b)?)
    }

    /// A view whose axis `i` is this one's axis `axes[i]`.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        self.viewed(self.view.permute(axes)?)
    }

    /// A view of the same elements, in the same order, with other dimensions. It never copies, so some
    /// views, such as a transpose that is to be flattened, need [`Ops::copy`](super::Ops::copy) first.
    pub fn reshape(&self, dims: &[usize]) -> Result<Self> {
        let scattered = || {
            invalid(format_args!(
                "cannot view {:?}, with strides {:?}, as {dims:?}; copy it first",
                self.dims(),
                self.strides()
            ))
        };
        self.viewed(self.view.reshape(dims)?.ok_or_else(scattered)?)
    }

    /// Any view of a contiguous tensor: the element at an index lies `offset` plus the index times
    /// `strides` elements from this tensor's first. That gives a matrix a leading dimension and a batch
    /// its stride. A stride of 0 repeats, and a view in which elements repeat cannot be written.
    pub fn strided(&self, offset: usize, dims: &[usize], strides: &[usize]) -> Result<Self> {
        self.viewed(self.view.strided(offset, dims, strides)?)
    }

    pub(super) fn viewed(&self, view: View) -> Result<Self> {
        ensure!(self.dtype.is_dense(), "{self} is stored in blocks, so it has no views; use it whole");
        Ok(Self { storage: self.storage.clone(), shared: self.shared.clone(), dtype: self.dtype, view })
    }

    /// `role` names it in the error that a weight gives.
    pub(super) fn variable(&self, role: &str) -> Result<&Variable> {
        match &*self.storage {
            Storage::Variable(variable) => Ok(variable),
            Storage::Constant(_) => Err(invalid(format_args!(
                "{role} is a weight, {self}, which is constant; use a tensor, such as a copy of it"
            ))),
        }
    }

    /// The caller holds the device's lock, so that it cannot be mapped meanwhile.
    pub(super) fn memory(&self, role: &str) -> Result<Memory> {
        let state = lock(&self.variable(role)?.state);
        ensure!(!state.mapped, "{role}, {self}, is mapped; end the mapping first");
        Ok(state.block.memory.clone())
    }

    /// Whether an op on `device` could read its elements now.
    pub(super) fn check_operand(&self, role: &str, device: &Arc<Shared>) -> Result<()> {
        self.check_device(role, device)?;
        ensure!(
            self.dtype.is_dense(),
            "{role} is {self}, but must be F32, F16 or BF16; only linear and embedding take a block type, as their matrix"
        );
        if matches!(*self.storage, Storage::Variable(_)) { self.memory(role).map(drop) } else { Ok(()) }
    }

    pub(super) fn check_device(&self, role: &str, device: &Arc<Shared>) -> Result<()> {
        let opened_twice = if self.shared.info.id == device.info.id { ", opened separately" } else { "" };
        ensure!(
            Arc::ptr_eq(&self.shared, device),
            "{role} is on {}, but the op runs on {device}{opened_twice}; read it and make it again there",
            self.shared
        );
        Ok(())
    }
}

/// Its type and shape, as in `BF16 [2, 3]`.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.dims())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({self} on {})", self.shared.info.id)
    }
}
