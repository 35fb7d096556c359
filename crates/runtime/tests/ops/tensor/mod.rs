//! What is particular to the tensor library, through its public interface.

mod batches;
mod bits;
pub mod devices;
mod errors;
mod kernels;
mod memory;
mod sharing;
mod trust;
mod views;
mod weights;
