//! A caller's own WGSL.

use std::fmt;
use std::sync::Arc;

use pewter_gpu::{Argument, CustomKernel};
use pewter_graph::ensure;

use super::failure::{invalid, unsupported};
use super::storage::{Memory, Storage};
use super::{Device, Tensor};
use crate::{ErrorKind, Result, error, lock};

/// A compiled compute shader of the caller's: see [`Device::kernel`].
#[derive(Clone)]
pub struct Kernel {
    compiled: Arc<CustomKernel>,
    device: Device,
}

impl Device {
    /// Compiles the function `entry_point` of a WGSL module, for a GPU. If it does not compile, the error
    /// is [`ErrorKind::Compile`] with the compiler's text.
    ///
    /// Tensors are `var<storage>` in `@group(0)`, and binding `i` gets tensor `i`. F16 and BF16 elements
    /// lie two to a `u32`. Up to 128 bytes of parameters may be one `var<immediate>`.
    ///
    /// Its accesses are bounds-checked, and it is not compared with the CPU.
    pub fn kernel(&self, wgsl: &str, entry_point: &str) -> Result<Kernel> {
        let gpu = self.shared.gpu().ok_or_else(|| unsupported("the CPU cannot run WGSL; open a GPU"))?;
        match CustomKernel::compile(&gpu, wgsl, entry_point) {
            Ok(compiled) => Ok(Kernel { compiled: compiled.into(), device: self.clone() }),
            Err(pewter_graph::Error::Invalid(text)) => Err(error(ErrorKind::Compile, text)),
            Err(other) => Err(other.into()),
        }
    }
}

impl Kernel {
    /// Queues a grid of `workgroups`, each from 1 to 65,535, like any op.
    ///
    /// `tensors` go to the bindings in order. Each is contiguous and starts where its memory does, which a
    /// weight or a later slice need not: copy those. One that is written cannot also be bound read-only.
    /// `parameters` are the words of the immediate, with [`f32::to_bits`] for an `f32`.
    pub fn dispatch(&self, tensors: &[&Tensor], parameters: &[u32], workgroups: [u32; 3]) -> Result<()> {
        let shared = &self.device.shared;
        let mut engine = lock(&shared.engine);
        let mut arguments = Vec::new();
        for (binding, tensor) in tensors.iter().enumerate() {
            let role = format!("binding {binding}");
            tensor.check_operand(&role, shared)?;
            let Memory::Gpu(buffer) = tensor.memory(&role)? else {
                return Err(invalid("the tensor is on the CPU"));
            };
            let whole =
                matches!(&*tensor.storage, Storage::Variable(variable) if variable.bytes == tensor.bytes());
            ensure!(
                tensor.is_contiguous()
                    && tensor.view.offset == 0
                    && (whole || tensor.bytes().is_multiple_of(4)),
                "{role}, {tensor}, is a view that does not start with its memory, has gaps or ends within a word; copy it first"
            );
            arguments.push(Argument { buffer, bytes: tensor.bytes() });
        }
        engine.on_queue(|queue| queue.dispatch(&self.compiled, &arguments, parameters, workgroups))?;
        Ok(engine.submit_unless_batched()?)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.compiled.name(), self.device.info().id)
    }
}
