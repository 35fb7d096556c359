//! The ops on tensors, and where their results go.

pub(crate) mod elementwise;

pub(crate) mod products;

mod norms;

pub(crate) mod heads;

use pewter::tensor::{Ops, Tensor};

use crate::arguments::given;
use crate::status::{Result, call, pewter_status};
use crate::tensor::{operand, pewter_tensor};

/// Runs an op on the device of its first operand, into `*result` or else into a new handle there.
fn run(
    (name, first): (&str, Option<&pewter_tensor>),
    result: Option<&mut Option<Box<pewter_tensor>>>,
    op: impl FnOnce(&Ops, &Tensor) -> Result<Tensor>,
) -> pewter_status {
    call(|| deliver(operand(name, first)?, result, op))
}

fn deliver(
    first: &Tensor,
    result: Option<&mut Option<Box<pewter_tensor>>>,
    op: impl FnOnce(&Ops, &Tensor) -> Result<Tensor>,
) -> Result {
    let (device, result) = (first.device(), given("result", result)?);
    match result.as_deref() {
        Some(output) => drop(op(&device.output(&output.tensor), first)?),
        None => *result = Some(Box::new(op(&device, first)?.into())),
    }
    Ok(())
}
