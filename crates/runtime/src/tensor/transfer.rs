//! The host's ways to a tensor's values: writing, reading and mapping them.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use half::{bf16, f16};
use pewter_gpu::{Buffer, Queue};
use pewter_graph::ensure;

use super::element::convert;
use super::failure::unsupported;
use super::handle::check_count;
use super::storage::{Memory, Storage, Tenure};
use super::{DType, Element, Tensor};
use crate::{Result, lock};

/// What a GPU copies at the least.
const WORD: usize = 4;

impl Tensor {
    /// Sets its elements, in row-major order, converting to its type. It is queued like an op, and
    /// `values` is free again at once.
    pub fn write<T: Element>(&self, values: &[T]) -> Result<()> {
        check_count(values.len(), &self.view)?;
        match self.dtype {
            dtype if dtype == T::DTYPE => self.write_bytes(bytemuck::cast_slice(values)),
            DType::F16 => self.write_as::<T, f16>(values),
            DType::BF16 => self.write_as::<T, bf16>(values),
            _ => self.write_as::<T, f32>(values),
        }
    }

    /// Waits for the ops before it and copies out its elements, in row-major order, converting to `T`.
    pub fn read<T: Element>(&self, out: &mut [T]) -> Result<()> {
        check_count(out.len(), &self.view)?;
        match (self.dtype, &*self.storage) {
            (dtype, _) if dtype == T::DTYPE => return self.read_bytes(bytemuck::cast_slice_mut(out)),
            (dtype, Storage::Constant(constant)) if !dtype.is_dense() => {
                convert(&constant.host.to_f32()?, out)
            }
            (DType::F16, _) => convert(&self.to_vec::<f16>()?, out),
            (DType::BF16, _) => convert(&self.to_vec::<bf16>()?, out),
            _ => convert(&self.to_vec::<f32>()?, out),
        }
        Ok(())
    }

    /// As [`Tensor::read`], into a new vector.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len()];
        self.read(&mut values).map(|()| values)
    }

    fn write_as<From: Element, To: Element>(&self, values: &[From]) -> Result<()> {
        let mut converted = vec![To::default(); values.len()];
        convert(values, &mut converted);
        self.write_bytes(bytemuck::cast_slice(&converted))
    }

    fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        let (variable, start) =
            (self.variable("the tensor to write")?, self.view.offset * self.dtype.block_bytes());
        let tenure = lock(&variable.state).tenure;
        let end = start + bytes.len();
        // The padding after Pewter's own tensors may be overwritten.
        let ends_well = end.is_multiple_of(WORD) || end == variable.bytes && tenure != Tenure::Borrowed;
        if !(self.is_contiguous() && start.is_multiple_of(WORD) && ends_well) {
            let device = self.device();
            let whole = device.empty(self.dtype, self.dims())?;
            return whole.write_bytes(bytes).and_then(|()| device.output(self).copy(&whole).map(drop));
        }
        let mut engine = lock(&self.shared.engine);
        engine.write(&self.memory("the tensor to write")?, start, bytes)?;
        // Otherwise only an op or a read can tell, and either submits it.
        if tenure >= Tenure::Exposed {
            engine.submit_unless_batched()?;
        }
        Ok(())
    }

    fn read_bytes(&self, out: &mut [u8]) -> Result<()> {
        let start = self.view.offset * self.dtype.block_bytes();
        match &*self.storage {
            _ if !self.is_contiguous() => self.device().copy(self)?.read_bytes(out),
            Storage::Constant(constant) => {
                out.copy_from_slice(&constant.host.bytes()[start..][..out.len()]);
                Ok(())
            }
            Storage::Variable(_) => {
                let mut engine = lock(&self.shared.engine);
                Ok(engine.read(&self.memory("the tensor to read")?, start, out)?)
            }
        }
    }
}

/// A tensor's own elements as a slice, to read or change: see [`Tensor::map`].
pub struct Mapped<T> {
    tensor: Tensor,
    start: NonNull<T>,
}

// SAFETY: it is the only way to its elements for as long as it lives, like a `Box<[T]>`.
unsafe impl<T: Send> Send for Mapped<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl Tensor {
    /// Waits for the device and gives the elements of a contiguous tensor in place, where
    /// [`DeviceInfo::unified_memory`](super::DeviceInfo::unified_memory) holds. `T` must be its type.
    ///
    /// Until the result is dropped, any use of this tensor or a view of it is an error. On a GPU, the
    /// first mapping moves the tensor into memory that both sides share, so a tensor whose buffer is to be
    /// exposed must be mapped before that.
    pub fn map<T: Element>(&self) -> Result<Mapped<T>> {
        const ROLE: &str = "the tensor to map";
        ensure!(self.dtype == T::DTYPE, "cannot map {self} as {}; use its own type, or read it", T::DTYPE);
        ensure!(self.is_contiguous(), "cannot map {self}, with strides {:?}; copy it first", self.strides());
        let mut engine = lock(&self.shared.engine);
        let memory = self.memory(ROLE)?;
        let mut state = lock(&self.variable(ROLE)?.state);
        let unshared = || {
            unsupported(format_args!("{} cannot share this tensor's memory; read or write it", self.shared))
        };
        if let (Memory::Gpu(private), None) = (&memory, memory.host_pointer()) {
            if state.tenure >= Tenure::Exposed {
                return Err(unshared());
            }
            let moved = self.shared.with_room(&mut engine, |engine, _| {
                let Some(engine) = &mut engine.gpu else { return Ok(None) };
                let Some(shared) = Buffer::shared(&engine.gpu, private.bytes())? else { return Ok(None) };
                engine.queue.copy(private, &shared).map(|()| Some(shared))
            })?;
            state.block.memory = Memory::Gpu(moved.ok_or_else(unshared)?);
        }
        engine.on_queue(Queue::wait)?;
        let start = state.block.memory.host_pointer().ok_or_else(unshared)?.cast::<T>();
        state.mapped = true;
        // SAFETY: a view's offset lies within its memory, which is aligned for any element.
        Ok(Mapped { tensor: self.clone(), start: unsafe { start.add(self.view.offset) } })
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the tensor keeps the memory, the device was idle when it was mapped, and nothing else
        // touches a mapped tensor. Any bits are a valid element.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.tensor.len()) }
    }
}

impl<T> DerefMut for Mapped<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.tensor.len()) }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        if let Storage::Variable(variable) = &*self.tensor.storage {
            lock(&variable.state).mapped = false;
        }
    }
}

impl<T> fmt::Debug for Mapped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapped({})", self.tensor)
    }
}
