//! Binds a graph of one node to the caller's memory, for the tensor library.

use pewter_graph::{Error, Graph, Origin, Result, Step, TensorInfo, Weight, ensure};

use crate::executor::{Call, Memory};
use crate::memory::Pages;
use crate::pool::lock;
use crate::{Cpu, Panels};

impl Cpu {
    /// Makes a weight ready for a linear in [`Cpu::run`].
    pub fn matrix(&self, weight: &Weight) -> Result<Panels> {
        let executor = lock(&self.executor);
        executor.repack(executor.repacks(weight, false).then_some(weight).as_slice())
    }

    /// Runs a graph of one node, whose tensors are weights or are external. The result's slot is `out`, of which only the
    /// result's own elements are written, and its entry in `slots` is ignored. `matrix` is that of a linear's weight.
    pub fn run(&self, graph: &Graph, slots: &[&[u8]], out: &mut [u8], matrix: Option<&Panels>) -> Result<()> {
        ensure!(graph.nodes().len() == 1, "an eager graph must have one node, not {}", graph.nodes().len());
        let node = &graph.nodes()[0];
        let Some(result) = node.output.filter(|_| !node.op.depends_on_step()) else {
            return Err(Error::Invalid(format!(
                "{} depends on a step; compile its graph instead",
                node.op.name()
            )));
        };
        let (step, none, memory) = (&Step::default(), &Panels::default(), Memory::External(slots));
        let call =
            Call { graph, node, step, memory, panels: matrix.unwrap_or(none), constants: None, drawn: &[] };
        for tensor in node.op.inputs().into_iter().chain([result]).filter(|&x| graph.weight(x).is_none()) {
            check_fit(graph.info(tensor), call.bytes(tensor).unwrap_or(out).len())?;
        }
        lock(&self.executor).run(call, &mut Pages::default(), out)
    }

    /// Frees the room to work in that [`Cpu::run`] keeps between calls.
    pub fn release_scratch(&self) {
        let mut executor = lock(&self.executor);
        *executor = executor.fresh();
    }
}

/// Checks that a tensor lies within the `available` bytes of its slot.
fn check_fit(
    TensorInfo { dtype, shape, strides, offset, origin }: &TensorInfo,
    available: usize,
) -> Result<()> {
    let (&Origin::External(slot), Some(rows)) = (origin, shape.rows.count()) else {
        return Err(Error::Invalid(format!(
            "{dtype} {shape:?} is neither in a slot nor a weight, so its graph must be compiled"
        )));
    };
    ensure!(strides.len() == 1 + shape.inner.len(), "{shape:?} cannot have the strides {strides:?}");
    let mut axes = std::iter::once(&rows).chain(&shape.inner).zip(strides);
    // An empty tensor has no last element.
    let last = axes.try_fold(*offset, |at, (len, stride)| {
        Some(at.saturating_add(stride.saturating_mul(len.checked_sub(1)?)))
    });
    ensure!(
        last.is_none_or(|last| last < available / dtype.block_bytes()),
        "{dtype} {shape:?} with strides of {strides:?} from element {offset} does not fit in the {available} \
         bytes of slot {slot}"
    );
    Ok(())
}
