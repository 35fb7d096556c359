//! The host's direct view of a tensor.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use pewter_gpu::Buffer;

use super::device::lock;
use super::failure::{require, unsupported};
use super::memory::Memory;
use super::storage::{Storage, Tenure};
use super::{Element, Tensor};
use crate::Result;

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
        require!(self.dtype == T::DTYPE, "cannot map {self} as {}; use its own type, or read it", T::DTYPE);
        require!(self.is_contiguous(), "cannot map {self}, with strides {:?}; copy it first", self.strides());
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
                let Some(engine) = engine.gpu() else { return Ok(None) };
                let Some(shared) = Buffer::shared(&engine.gpu, private.bytes())? else { return Ok(None) };
                engine.queue.copy(private, &shared).map(|()| Some(shared))
            })?;
            state.block.memory = Memory::Gpu(moved.ok_or_else(unshared)?);
        }
        engine.wait()?;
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
