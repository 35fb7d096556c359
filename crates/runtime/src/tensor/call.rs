//! One op, from its operands to its result.

use std::sync::Arc;

use pewter_graph::{Builder, Function};

use super::device::{Shared, lock};
use super::engine::{Engine, Job};
use super::failure::{invalid, require};
use super::ops::Destination;
use super::storage::{Bound, Constant, Resident, Storage};
use super::{DType, Ops, Tensor};
use crate::{ErrorKind, Result, error};
use pewter_graph::View;

type Value = pewter_graph::Tensor;

/// Records one node, whose operands are tensors of the library.
pub(super) struct Call<'a, 'engine> {
    pub graph: Builder,
    shared: &'a Arc<Shared>,
    engine: &'engine mut Engine,
    slots: Vec<(Arc<Storage>, Bound<'a>)>,
    matrix: Option<Arc<Resident>>,
    /// Of the first operand, and so of a new result.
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

impl<'a> Call<'a, '_> {
    /// `role` names it in errors.
    pub fn operand(&mut self, role: &str, tensor: &'a Tensor) -> Result<Value> {
        self.typed(role, tensor, tensor.dtype.inner())
    }

    pub fn optional(&mut self, role: &str, tensor: Option<&'a Tensor>) -> Result<Option<Value>> {
        tensor.map(|tensor| self.operand(role, tensor)).transpose()
    }

    /// Reads the tensor's bits as `dtype`, which has the size of its own.
    pub fn typed(&mut self, role: &str, tensor: &'a Tensor, dtype: pewter_graph::DType) -> Result<Value> {
        tensor.check_operand(role, self.shared)?;
        let bound = match &*tensor.storage {
            Storage::Variable(_) => Bound::Variable(tensor.memory(role)?),
            Storage::Constant(constant) => self.bind_constant(role, tensor, constant)?,
        };
        self.dtype.get_or_insert(tensor.dtype);
        Ok(self.external(tensor, bound, dtype, &tensor.view))
    }

    /// A whole weight, in the form that products and embeddings read.
    pub fn matrix(&mut self, role: &str, tensor: &Tensor, constant: &Constant) -> Result<Value> {
        tensor.check_device(role, self.shared)?;
        self.matrix = Some(constant.make_resident(self.shared, self.engine)?);
        self.dtype.get_or_insert(if tensor.dtype.is_dense() { tensor.dtype } else { DType::F32 });
        Ok(self.graph.weight(constant.host.clone()))
    }

    fn bind_constant(&mut self, role: &str, tensor: &Tensor, constant: &'a Constant) -> Result<Bound<'a>> {
        let (resident, host) = (constant.make_resident(self.shared, self.engine)?, &constant.host);
        let Some((_, matrix)) = &resident.gpu else {
            return Ok(Bound::Constant { host, buffer: None, origin: 0 });
        };
        let (buffer, origin) = matrix.in_one_buffer().ok_or_else(|| {
            let message = format_args!(
                "{role}, {tensor}, is larger than any buffer on {}; only linear and embedding take such a weight",
                self.shared
            );
            error(ErrorKind::OutOfMemory, message)
        })?;
        Ok(Bound::Constant { host, buffer: Some(buffer.clone()), origin })
    }

    fn external(
        &mut self,
        tensor: &Tensor,
        bound: Bound<'a>,
        dtype: pewter_graph::DType,
        view: &View,
    ) -> Value {
        let offset = view.offset + bound.origin() / dtype.block_bytes();
        let slot = self.slot_of(tensor).unwrap_or_else(|| {
            self.slots.push((tensor.storage.clone(), bound));
            self.slots.len() - 1
        });
        self.graph.external(slot, dtype, &view.dims, &view.strides, offset)
    }

    fn slot_of(&self, tensor: &Tensor) -> Option<usize> {
        self.slots.iter().position(|(storage, _)| storage.shares_memory(&tensor.storage))
    }

    /// Has the node write `out` and returns its slot, unless the op cannot write there directly.
    fn aim(&mut self, outcome: &Outcome, dims: &[usize], out: &Tensor) -> Result<Option<usize>> {
        let (a, b) = outcome.swapped.unwrap_or_default();
        let Some(view) = out.view.transpose(a, b)?.reshape(dims)? else { return Ok(None) };
        let known = self.slots.len();
        let target = self.external(out, Bound::Variable(out.memory("the output")?), out.dtype.inner(), &view);
        if !self.graph.can_place(target) {
            self.slots.truncate(known);
            return Ok(None);
        }
        self.graph.place(outcome.value, target)?;
        Ok(self.slot_of(out))
    }
}

impl Ops {
    /// Runs the node that `record` adds, and returns the tensor that has its result.
    pub(super) fn run<'a, O: Into<Outcome>>(
        &'a self,
        record: impl FnOnce(&mut Call<'a, '_>) -> Result<O>,
    ) -> Result<Tensor> {
        let mut engine = lock(&self.shared.engine);
        let written = self.run_locked(&mut engine, record)?;
        let result = match &self.destination {
            Destination::Given(out) if !Arc::ptr_eq(&out.storage, &written.storage) => {
                self.copy_locked(&mut engine, &written)?
            }
            _ => written,
        };
        engine.submit_unless_batched()?;
        Ok(result)
    }

    fn copy_locked(&self, engine: &mut Engine, x: &Tensor) -> Result<Tensor> {
        self.run_locked(engine, |call| {
            let x = call.operand("x", x)?;
            Ok(call.graph.map(Function::Copy, &[x])?)
        })
    }

    /// Writes the given output if that is sound, and otherwise a new tensor.
    fn run_locked<'a, O: Into<Outcome>>(
        &'a self,
        engine: &mut Engine,
        record: impl FnOnce(&mut Call<'a, '_>) -> Result<O>,
    ) -> Result<Tensor> {
        let shared = &self.shared;
        let mut call =
            Call { graph: Builder::new(), shared, engine, slots: Vec::new(), matrix: None, dtype: None };
        let outcome = record(&mut call)?.into();
        self.finish(call, &outcome)
    }

    fn finish(&self, mut call: Call, outcome: &Outcome) -> Result<Tensor> {
        let node_dims = call.graph.shape(outcome.value).fixed_dims().unwrap_or_default();
        let dims = outcome.dims.as_deref().unwrap_or(&node_dims);
        let dtype = self.result_type(dims, call.dtype.unwrap_or(DType::F32))?;
        let direct = match &self.destination {
            Destination::Given(out) => call.aim(outcome, &node_dims, out)?.map(|slot| (out.clone(), slot)),
            _ => None,
        };
        let (out, written) = match direct {
            Some(direct) => direct,
            None => {
                let out = Tensor::allocate(&self.shared, call.engine, dtype, dims)?;
                let slot = call.aim(outcome, &node_dims, &out)?;
                (
                    out,
                    slot.ok_or_else(|| {
                        invalid("this op cannot write a new tensor, which is a bug in Pewter")
                    })?,
                )
            }
        };
        let Call { graph, engine, slots, matrix, .. } = call;
        let slots = slots.into_iter().map(|(_, bound)| bound).collect();
        let job = Job { graph: graph.finish(), slots, written, matrix };
        self.shared.with_room(engine, |engine, last_try| engine.run(&job, last_try))?;
        Ok(out)
    }

    /// The type of a result of `dims`, once any given output has been found fit for it.
    pub(super) fn result_type(&self, dims: &[usize], natural: DType) -> Result<DType> {
        match &self.destination {
            Destination::New => Ok(natural),
            Destination::Typed(dtype) => Ok(*dtype),
            Destination::Given(out) => {
                out.check_device("the output", &self.shared)?;
                out.variable("the output")?;
                require!(out.dims() == dims, "the result is {dims:?}, but the output is {:?}", out.dims());
                require!(
                    out.view.is_distinct(),
                    "the output, {out} with strides {:?}, may repeat elements; use a view that does not",
                    out.strides()
                );
                Ok(out.dtype)
            }
        }
    }
}
