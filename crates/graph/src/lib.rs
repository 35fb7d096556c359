//! What models and back ends agree on: element types, the recorded graph, its memory plan, and the
//! description of one step.

mod backend;
pub mod blocks;
mod builder;
mod bytes;
mod error;
mod experts;
mod graph;
mod ledger;
mod op;
mod order;
mod plan;
mod recurrent;
mod shape;
mod stage;
mod state;
mod step;
mod structure;
mod view;
mod weight;

pub use backend::{Backend, KernelTime, Moves, Program};
pub use builder::Builder;
pub use bytes::Bytes;
pub use error::{Error, Result};
pub use experts::{Experts, Gating, Groups, Route, Scoring, Stack};
pub use graph::{Graph, Node, Origin, Tensor, TensorInfo};
pub use ledger::{Claim, Ledger, Reclaim};
pub use op::{
    Activation, Adapter, Attention, Function, Keys, LinearOptions, Norm, Op, Rope, RopePairs, Scales, Window,
};
pub use pewter_quant::DType;
pub use plan::{Lifetime, MemoryPlan};
pub use recurrent::{CausalConv, Delta, Scan, ScanSizes};
pub use shape::{Rows, Shape};
pub use state::{Cache, CacheKind, Slotted, State, StateId};
pub use step::{Capacity, EXACT_TOKENS, PAGE_TOKENS, Sampled, Sampling, Segment, SlotCopy, Step, Token};
pub use structure::Structure;
pub use view::View;
pub use weight::{Storage, Weight};
