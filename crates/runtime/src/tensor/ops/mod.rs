//! The ops, as the caller sees them.

mod attention;
mod elementwise;
mod norms;
mod products;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

pub use attention::{AttentionOptions, HeadLayout, RopePairs};
pub use elementwise::Activation;
pub use products::Conv2dOptions;

use super::device::Shared;
use super::{DType, Device, Tensor};
use crate::Result;

/// The ops of a device, and where their results go. A [`Device`] has them all.
///
/// Operands may be any views, and may mix F32, F16 and BF16. Sums are always f32, and a result is rounded
/// once. It is a new, contiguous tensor with the type of the first operand, unless [`Ops::output`] or
/// [`Ops::output_type`] says otherwise.
///
/// "Broadcast" is NumPy's rule: shapes are matched from their last dimension, and one that is missing or
/// is 1 repeats.
#[derive(Clone)]
pub struct Ops {
    pub(super) shared: Arc<Shared>,
    pub(super) destination: Destination,
}

#[derive(Debug, Clone)]
pub(super) enum Destination {
    New,
    Typed(DType),
    Given(Tensor),
}

impl Ops {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, destination: Destination::New }
    }

    /// Ops that write into `out`, in its type, and return it. It may be any view, and must have the
    /// result's shape.
    ///
    /// It may share memory with an operand. Element-wise ops, norms, softmax and RoPE then work in place
    /// if it is the very same view, as does the addend of [`Ops::gemm`]; any other case goes through a
    /// temporary tensor, so the result is always as if the operands had been read first.
    #[must_use]
    pub fn output(&self, out: &Tensor) -> Self {
        Self { shared: self.shared.clone(), destination: Destination::Given(out.clone()) }
    }

    /// Ops that give a new tensor of this type. It costs no conversion afterwards.
    #[must_use]
    pub fn output_type(&self, dtype: DType) -> Self {
        Self { shared: self.shared.clone(), destination: Destination::Typed(dtype) }
    }

    fn device(&self) -> Device {
        Device::new(self.shared.clone())
    }

    /// `x`, copied if its elements have gaps or another order.
    fn contiguous<'a>(&self, role: &str, x: &'a Tensor) -> Result<Cow<'a, Tensor>> {
        x.check_operand(role, &self.shared)?;
        Ok(if x.is_contiguous() { Cow::Borrowed(x) } else { Cow::Owned(self.device().copy(x)?) })
    }

    /// `x` with other dimensions, copied if no view has them.
    fn reshaped(&self, role: &str, x: &Tensor, dims: &[usize]) -> Result<Tensor> {
        x.check_operand(role, &self.shared)?;
        match x.view.reshape(dims)? {
            Some(view) => x.viewed(view),
            None => self.contiguous(role, x)?.reshape(dims),
        }
    }
}

impl fmt::Debug for Ops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ops({}, {:?})", self.shared, self.destination)
    }
}
