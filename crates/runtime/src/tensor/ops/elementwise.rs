//! Ops that compute or move each element by itself.

use pewter_graph::{Function, View};

use super::{Destination, Ops};
use crate::Result;
use crate::tensor::call::Outcome;
use crate::tensor::failure::{invalid, require};
use crate::tensor::{DType, Tensor};

/// A function of one element.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU with the error function.
    Gelu,
    /// GELU as approximated with `tanh`.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x`, times this slope where it is negative. A slope of 0 is ReLU.
    LeakyRelu(f32),
}

impl Activation {
    fn inner(self) -> pewter_graph::Activation {
        use pewter_graph::Activation::*;
        match self {
            Self::Silu => Silu,
            Self::Gelu => Gelu,
            Self::GeluTanh => GeluTanh,
            Self::Sigmoid => Sigmoid,
            Self::Tanh => Tanh,
            Self::LeakyRelu(slope) => LeakyRelu(slope),
        }
    }
}

impl Ops {
    /// A copy of `x`. From one slice to another as the [`output`](Ops::output), it copies a region.
    pub fn copy(&self, x: &Tensor) -> Result<Tensor> {
        self.map(Function::Copy, &[("x", x)])
    }

    /// `a + b`, broadcast.
    pub fn add(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.map(Function::Add, &[("a", a), ("b", b)])
    }

    /// `a * b`, broadcast.
    pub fn mul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.map(Function::Mul, &[("a", a), ("b", b)])
    }

    /// `factor * x`.
    pub fn scale(&self, x: &Tensor, factor: f32) -> Result<Tensor> {
        self.map(Function::Scale(factor), &[("x", x)])
    }

    /// `a + factor * b`, broadcast.
    pub fn add_scaled(&self, a: &Tensor, b: &Tensor, factor: f32) -> Result<Tensor> {
        self.map(Function::AddScaled(factor), &[("a", a), ("b", b)])
    }

    /// `x + gate * update`, broadcast: the residual of a diffusion block.
    pub fn add_gated(&self, x: &Tensor, gate: &Tensor, update: &Tensor) -> Result<Tensor> {
        self.map(Function::AddProduct, &[("x", x), ("the gate", gate), ("the update", update)])
    }

    /// `activation(x)`.
    pub fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        self.map(Function::Activate(activation.inner()), &[("x", x)])
    }

    /// `activation(gate) * up`, broadcast: SwiGLU with [`Activation::Silu`].
    pub fn gated(&self, gate: &Tensor, up: &Tensor, activation: Activation) -> Result<Tensor> {
        self.map(Function::Gate(activation.inner()), &[("the gate", gate), ("up", up)])
    }

    /// `parts` one after another along `axis`. Their other dimensions must be equal.
    pub fn concat(&self, parts: &[&Tensor], axis: usize) -> Result<Tensor> {
        let first = *parts
            .first()
            .ok_or_else(|| invalid("there is nothing to concatenate; give at least one tensor"))?;
        let mut dims = first.dims().to_vec();
        let sizes: Vec<usize> =
            parts.iter().map(|part| part.view.size(axis)).collect::<pewter_graph::Result<_>>()?;
        for (part, &size) in parts.iter().zip(&sizes) {
            // Every part is found usable before the first is written.
            part.check_operand("a part", &self.shared)?;
            dims[axis] = size;
            require!(
                part.dims() == dims,
                "cannot concatenate {:?} and {:?} along axis {axis}; their other dimensions must be equal",
                first.dims(),
                part.dims()
            );
        }
        dims[axis] = sizes.iter().sum();
        let (device, dtype) = (self.device(), self.result_type(&dims, first.dtype)?);
        let given = if let Destination::Given(out) = &self.destination { Some(out) } else { None };
        let direct = given.filter(|out| !parts.iter().any(|part| part.storage.shares_memory(&out.storage)));
        let batch = device.batch();
        let whole = direct.cloned().map_or_else(|| device.empty(dtype, &dims), Ok)?;
        for (part, place) in parts.iter().zip(whole.split(axis, &sizes)?) {
            device.output(&place).copy(part)?;
        }
        let result = if given.is_some() && direct.is_none() { self.copy(&whole)? } else { whole };
        batch.end().map(|()| result)
    }

    /// Doubles the last two dimensions by repeating each element: nearest-neighbour upsampling.
    pub fn upsample_2x(&self, x: &Tensor) -> Result<Tensor> {
        let flat = || invalid(format_args!("cannot upsample {:?}; it must be [.., height, width]", x.dims()));
        let (outer, &[height, width]) = x.dims().split_last_chunk().ok_or_else(flat)?;
        let planes = self.reshaped("x", x, &[outer.iter().product(), height, width])?;
        let &[plane, row, column] = planes.strides() else { return Err(flat()) };
        let (dims, strides) = (vec![planes.dims()[0], height, 2, width, 2], vec![plane, row, 0, column, 0]);
        let repeated = planes.viewed(View { dims, strides, offset: planes.view.offset })?;
        self.run(|call| {
            let x = call.operand("x", &repeated)?;
            let dims = Some([outer, &[2 * height, 2 * width]].concat());
            Ok(Outcome { dims, ..call.graph.copy(x)?.into() })
        })
    }

    pub(crate) fn map(&self, function: Function, operands: &[(&str, &Tensor)]) -> Result<Tensor> {
        self.run(|call| {
            let operands: Vec<_> =
                operands.iter().map(|(role, x)| call.operand(role, x)).collect::<Result<_>>()?;
            Ok(call.graph.map(function, &operands)?)
        })
    }
}

impl Tensor {
    /// A copy in another type, rounded to the nearest. Beyond 65504, F16 is infinite.
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        self.device().output_type(dtype).copy(self)
    }
}
