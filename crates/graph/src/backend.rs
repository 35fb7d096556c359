use std::time::Duration;

use crate::{Capacity, Graph, Result, State, Step, Tensor};

/// An open device.
pub trait Backend: Send + Sync {
    /// Tells this device from the others, for people and for JSON output.
    fn name(&self) -> &str;

    /// Makes the graph's weights resident and turns its nodes into a list that each step replays.
    fn compile(&self, graph: &Graph) -> Result<Box<dyn Program>>;
}

/// A compiled graph with its buffers and the state of its layers.
pub trait Program: Send {
    /// Grows buffers and page pools to at least `capacity`. State and sampled
    /// tokens are kept, even with steps in flight, while inputs must be written again. It costs
    /// nothing when there is room already.
    fn reserve(&mut self, capacity: Capacity) -> Result<()>;

    /// Keeps the device's ledger from giving others what `capacity` would take. Nothing is allocated.
    fn guarantee(&mut self, capacity: Capacity) -> Result<()>;

    /// Makes the `moves` and gives back all memory past `capacity`, with no step in flight. The pages and slots below
    /// it are kept, as are sampled tokens, while inputs must be written again. A failure may lose the moved ones.
    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> Result<()>;

    /// Sets the leading rows of one of [`Graph::inputs`] for the steps submitted from now on.
    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()>;

    /// Starts a step and may return before it has run. Steps run in order. `reads` are among
    /// [`Graph::outputs`].
    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()>;

    /// Finishes the oldest submitted step and returns the bytes of its `reads`, with that step's rows.
    fn wait(&mut self) -> Result<Vec<Vec<u8>>>;

    /// Copies out all of an output of a fixed shape, with no step in flight. For a large one this takes less time and
    /// memory than a step's `reads`.
    fn read(&mut self, output: Tensor, bytes: &mut [u8]) -> Result<()> {
        self.submit(&Step { nodes: Some(0..0), ..Step::default() }, &[output])?;
        self.wait().map(|reads| bytes.copy_from_slice(&reads[0]))
    }

    /// Whether steps run while the host goes on, so that submitting one ahead saves time.
    fn is_asynchronous(&self) -> bool;

    /// Runs a step, with none in flight, and returns the time that each kind of kernel took. What the step
    /// computes is lost, since its kernels may run in another order.
    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>>;

    /// Fills inputs, activations and pages with NaN, so that a test sees what was never written or
    /// should not have been read.
    fn poison(&mut self) -> Result<()>;
}

/// Pages and slots that lie past a program's new capacity, each with the unused number within it that it takes.
#[derive(Debug, Clone, Default)]
pub struct Moves {
    pub pages: Vec<(u32, u32)>,
    pub slots: Vec<(u32, u32)>,
}

impl Moves {
    /// The same in the units of one state's pool.
    pub fn units(&self, state: State) -> Vec<(u32, u32)> {
        if state.slot_units() == 0 {
            return self.pages.clone();
        }
        self.slots.iter().flat_map(|&(from, to)| state.units_of(from).zip(state.units_of(to))).collect()
    }
}

#[derive(Debug, Clone)]
pub struct KernelTime {
    pub name: String,
    pub calls: usize,
    pub total: Duration,
}

impl KernelTime {
    /// Adds up single calls by name, slowest first.
    pub fn summarize(calls: impl IntoIterator<Item = (String, Duration)>) -> Vec<Self> {
        let mut kernels: Vec<Self> = Vec::new();
        for (name, time) in calls {
            match kernels.iter_mut().find(|kernel| kernel.name == name) {
                Some(kernel) => (kernel.calls, kernel.total) = (kernel.calls + 1, kernel.total + time),
                None => kernels.push(Self { name, calls: 1, total: time }),
            }
        }
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.total));
        kernels
    }
}
