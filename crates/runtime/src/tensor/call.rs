//! One op, from its operands to its result.

use std::sync::Arc;

use pewter_graph::{Builder, View, ensure};

use super::device::Shared;
use super::engine::{Bound, Engine, Job};
use super::failure::invalid;
use super::ops::Destination;
use super::storage::{Constant, Memory, Resident};
use super::{DType, Ops, Tensor};
use crate::{ErrorKind, Result, error, lock};

type Value = pewter_graph::Tensor;

/// Records one node, whose operands are tensors of the library.
pub(super) struct Call<'a> {
    pub graph: Builder,
    shared: &'a Arc<Shared>,
    engine: &'a mut Engine,
    slots: Vec<Bound>,
    matrix: Option<Arc<Resident>>,
    /// The type of the first operand, and so of a new result.
    dtype: Option<DType>,
}

/// A node's result, and how the caller sees it.
pub(super) struct Outcome {
    pub value: Value,
    /// By default those of `value`.
    pub dims: Option<Vec<usize>>,
    /// The caller's axes to swap, before reshaping to `value`.
    pub swapped: Option<(usize, usize)>,
}

impl From<Value> for Outcome {
    fn from(value: Value) -> Self {
        Self { value, dims: None, swapped: None }
    }
}

impl Call<'_> {
    /// `role` names it in errors.
    pub fn operand(&mut self, role: &str, tensor: &Tensor) -> Result<Value> {
        self.typed(role, tensor, tensor.dtype.inner())
    }

    pub fn optional(&mut self, role: &str, tensor: Option<&Tensor>) -> Result<Option<Value>> {
        tensor.map(|tensor| self.operand(role, tensor)).transpose()
    }

    /// Reads the tensor's bits as `dtype`, which has the size of its own.
    pub fn typed(&mut self, role: &str, tensor: &Tensor, dtype: pewter_graph::DType) -> Result<Value> {
        tensor.check_operand(role, self.shared)?;
        self.dtype.get_or_insert(tensor.dtype);
        Ok(self.external(role, tensor, dtype, &tensor.view)?.0)
    }

    /// A whole weight, in the form that products and embeddings read.
    pub fn matrix(&mut self, role: &str, tensor: &Tensor, constant: &Constant) -> Result<Value> {
        tensor.check_device(role, self.shared)?;
        self.matrix = Some(constant.make_resident(self.shared, self.engine)?);
        self.dtype.get_or_insert(if tensor.dtype.is_dense() { tensor.dtype } else { DType::F32 });
        Ok(self.graph.weight(constant.host.clone()))
    }

    /// A view of the tensor's memory, and the slot that this is bound to.
    fn external(
        &mut self,
        role: &str,
        tensor: &Tensor,
        dtype: pewter_graph::DType,
        view: &View,
    ) -> Result<(Value, usize)> {
        let (memory, origin) = match tensor.storage.constant() {
            None => (Some(tensor.memory(role)?), 0),
            Some(constant) => self.place_of(role, tensor, constant)?,
        };
        let known = self.slots.iter().position(|slot| slot.storage.shares_memory(&tensor.storage));
        let slot = known.unwrap_or_else(|| {
            self.slots.push(Bound { storage: tensor.storage.clone(), memory, origin });
            self.slots.len() - 1
        });
        let offset = view.offset + origin / dtype.block_bytes();
        Ok((self.graph.external(slot, dtype, &view.dims, &view.strides, offset), slot))
    }

    /// A dense constant's buffer on a GPU, and the byte there at which it starts.
    fn place_of(
        &mut self,
        role: &str,
        tensor: &Tensor,
        constant: &Constant,
    ) -> Result<(Option<Memory>, usize)> {
        let resident = constant.make_resident(self.shared, self.engine)?;
        let Some((_, matrix)) = &resident.gpu else { return Ok((None, 0)) };
        let (buffer, origin) = matrix.in_one_buffer().ok_or_else(|| {
            let message = format_args!(
                "{role}, {tensor}, is larger than any buffer on {}; only linear and embedding take such a weight",
                self.shared
            );
            error(ErrorKind::OutOfMemory, message)
        })?;
        Ok((Some(Memory::Gpu(buffer.clone())), origin))
    }

    /// Has the node write `out` and returns its slot, unless the op cannot write there directly.
    fn aim(&mut self, outcome: &Outcome, dims: &[usize], out: &Tensor) -> Result<Option<usize>> {
        let (a, b) = outcome.swapped.unwrap_or_default();
        let Some(view) = out.view.transpose(a, b)?.reshape(dims)? else { return Ok(None) };
        let known = self.slots.len();
        let (target, slot) = self.external("the output", out, out.dtype.inner(), &view)?;
        if !self.graph.can_place(target) {
            self.slots.truncate(known);
            return Ok(None);
        }
        self.graph.place(outcome.value, target)?;
        Ok(Some(slot))
    }
}

impl Ops {
    /// Runs the node that `record` adds, and returns the tensor that has its result.
    pub(super) fn run<O: Into<Outcome>>(
        &self,
        record: impl FnOnce(&mut Call) -> Result<O>,
    ) -> Result<Tensor> {
        let mut engine = lock(&self.shared.engine);
        let mut call = self.call(&mut engine);
        let outcome = record(&mut call)?.into();
        let mut result = self.finish(call, &outcome)?;
        if self.given().is_some_and(|out| !Arc::ptr_eq(&out.storage, &result.storage)) {
            let mut call = self.call(&mut engine);
            let written = call.operand("x", &result)?;
            let copy = call.graph.copy(written)?.into();
            result = self.finish(call, &copy)?;
        }
        engine.submit_unless_batched()?;
        Ok(result)
    }

    fn call<'a>(&'a self, engine: &'a mut Engine) -> Call<'a> {
        Call { graph: Builder::new(), shared: &self.shared, engine, slots: vec![], matrix: None, dtype: None }
    }

    /// Writes the given output if that is sound, and otherwise a new tensor.
    fn finish(&self, mut call: Call, outcome: &Outcome) -> Result<Tensor> {
        let node_dims = call.graph.shape(outcome.value).fixed_dims().unwrap_or_default();
        let dims = outcome.dims.as_deref().unwrap_or(&node_dims);
        let dtype = self.result_type(dims, call.dtype.unwrap_or(DType::F32))?;
        let direct = self.given().map_or(Ok(None), |out| call.aim(outcome, &node_dims, out))?;
        let (out, written) = match self.given().zip(direct) {
            Some((out, slot)) => (out.clone(), slot),
            None => {
                let out = Tensor::allocate(&self.shared, call.engine, dtype, dims)?;
                let refused = || invalid("this op cannot write a new tensor, which is a bug in Pewter");
                let slot = call.aim(outcome, &node_dims, &out)?.ok_or_else(refused)?;
                (out, slot)
            }
        };
        let Call { graph, engine, slots, matrix, .. } = call;
        let job = Job { graph: graph.finish(), slots, written, matrix };
        self.shared.with_room(engine, |engine, last_try| engine.run(&job, last_try))?;
        Ok(out)
    }

    pub(super) fn given(&self) -> Option<&Tensor> {
        if let Destination::Given(out) = &self.destination { Some(out) } else { None }
    }

    /// The type of a result of `dims`, once any given output has been found fit for it.
    pub(super) fn result_type(&self, dims: &[usize], natural: DType) -> Result<DType> {
        match &self.destination {
            Destination::New => Ok(natural),
            Destination::Typed(dtype) => Ok(*dtype),
            Destination::Given(out) => {
                out.check_device("the output", &self.shared)?;
                out.variable("the output")?;
                ensure!(out.dims() == dims, "the result is {dims:?}, but the output is {:?}", out.dims());
                ensure!(
                    out.view.is_distinct(),
                    "the output, {out} with strides {:?}, may repeat elements; use a view that does not",
                    out.strides()
                );
                Ok(out.dtype)
            }
        }
    }
}
