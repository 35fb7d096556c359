//! Moves values between the host and a tensor.

use half::{bf16, f16};

use super::device::lock;
use super::element::convert;
use super::handle::check_count;
use super::storage::{Storage, Tenure};
use super::{DType, Element, Tensor};
use crate::Result;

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
