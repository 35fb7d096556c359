//! What the reference and the fast path share: buffers, pages, checks and the queue of results.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pewter_graph::{
    Capacity, Claim, Error, Graph, KernelTime, Moves, Node, Op, Origin, Program, Result, Sampled, Shape,
    SlotCopy, Slotted, State, StateId, Step, Tensor, Weight, ensure,
};

use crate::Footprint;
use crate::array::{Array, Operands, Target};
use crate::memory::{Pages, Region};
use crate::sample::{Sampler, token_id};
use crate::simd::Simd;

/// Computes the nodes of a graph.
pub trait Executor: Send + 'static {
    /// Grows whatever it needs besides [`Memory`].
    fn reserve(&mut self, capacity: Capacity) -> Result<()>;

    /// Runs one node of a validated step. Returns its name, unless it had nothing to do.
    fn run(&mut self, node: usize, step: &Step, memory: &mut Memory) -> Result<Option<&str>>;
}

/// The shape of a node's result, or of what it stores.
pub fn shape_of<'a>(graph: &'a Graph, node: &Node) -> &'a Shape {
    &graph.info(node.output.unwrap_or_else(|| node.op.inputs()[0])).shape
}

pub fn has_work(op: &Op, shape: &Shape, step: &Step) -> bool {
    step.rows(shape.rows) > 0 && !(matches!(op, Op::Sample { .. }) && step.sampling.is_empty())
}

pub fn weight_of(graph: &Graph, tensor: Tensor) -> &Weight {
    graph.weight(tensor).expect("the builder takes only weights here")
}

pub fn check_id(id: usize, rows: usize) -> Result<()> {
    ensure!(id < rows, "id {id} is outside an embedding table of {rows} rows");
    Ok(())
}

pub fn refuse_external_tensors(graph: &Graph) -> Result<()> {
    for node in graph.nodes() {
        let mut tensors = node.op.inputs().into_iter().chain(node.output);
        ensure!(
            !tensors.any(|tensor| matches!(graph.info(tensor).origin, Origin::External(_))),
            "{} has an external tensor, which a compiled program cannot bind; run the node directly",
            node.op.name()
        );
    }
    Ok(())
}

/// Dense rows that lie `stride` apart.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    values: &'a [f32],
    stride: usize,
    pub width: usize,
}

impl<'a> Strided<'a> {
    pub fn new(values: &'a [f32], stride: usize, width: usize) -> Self {
        Self { values, stride, width }
    }

    /// What lies from this row and column on.
    #[inline(always)]
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { values: &self.values[row * self.stride + column..], width: self.width - column, ..self }
    }

    /// The memory and the stride.
    #[inline(always)]
    pub fn parts(self) -> (&'a [f32], usize) {
        (self.values, self.stride)
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        &self.values[row * self.stride..][..self.width]
    }
}

/// Everything that nodes read and write.
pub struct Memory {
    pub graph: Graph,
    footprint: Footprint,
    buffers: Vec<Region<f32>>,
    /// By [`StateId::index`].
    pub pages: Vec<Pages>,
    /// The ids of the running step's tokens.
    pub token_ids: Vec<usize>,
    sampler: Sampler,
    /// What the latest finished step with sampling drew, and what the running one has.
    drawn: Vec<Sampled>,
    drawing: Vec<Sampled>,
}

impl Memory {
    fn buffer_of(&self, tensor: Tensor) -> usize {
        self.footprint
            .plan
            .buffer_of(self.graph.root(tensor).index())
            .expect("every value that is used has a buffer")
    }

    /// The memory of the root of `tensor`.
    fn bytes(&self, tensor: Tensor) -> &[u8] {
        bytemuck::cast_slice(&self.buffers[self.buffer_of(tensor)])
    }

    /// Of an F32 tensor.
    pub fn rows(&self, tensor: Tensor) -> Strided<'_> {
        let info = self.graph.info(tensor);
        let values = &self.buffers[self.buffer_of(tensor)][info.offset..];
        Strided { values, stride: info.row_stride(), width: info.shape.row_len() }
    }

    fn copy_slot(&mut self, SlotCopy { from, to }: SlotCopy) {
        for (id, state) in self.graph.used_states() {
            self.pages[id.index()].copy(state.units_of(from).zip(state.units_of(to)));
        }
    }

    /// Lends out the pages of `state` for writing, while the rest stays readable.
    pub fn with_pages<T>(&mut self, state: StateId, write: impl FnOnce(&Self, &mut Pages) -> T) -> T {
        let mut pages = std::mem::take(&mut self.pages[state.index()]);
        let result = write(self, &mut pages);
        self.pages[state.index()] = pages;
        result
    }

    /// Lends out the step's rows of the dense `tensor` for writing, while the rest stays readable.
    pub fn produce<T>(
        &mut self,
        tensor: Tensor,
        step: &Step,
        fill: impl FnOnce(&mut Self, &mut [f32]) -> T,
    ) -> T {
        let (shape, number) = (&self.graph.info(tensor).shape, self.buffer_of(tensor));
        let len = step.rows(shape.rows) * shape.row_len();
        let mut buffer = std::mem::take(&mut self.buffers[number]);
        let result = fill(self, &mut buffer[..len]);
        self.buffers[number] = buffer;
        result
    }

    /// Lends out the tensors of the node that makes `result`.
    pub fn with_operands(
        &mut self,
        result: Tensor,
        step: &Step,
        compute: impl FnOnce(&Operands<'_>) -> Result<()>,
    ) -> Result<()> {
        let number = self.buffer_of(result);
        let mut buffer = std::mem::take(&mut self.buffers[number]);
        let (graph, info) = (&self.graph, self.graph.info(result));
        // SAFETY: a node's own result is dense, and the builder stores only to distinct elements.
        let out =
            unsafe { Target::new(info, step.rows(info.shape.rows), bytemuck::cast_slice_mut(&mut buffer)) };
        let find = |tensor: Tensor| {
            let info = graph.info(tensor);
            Array::new(info, step.rows(info.shape.rows), self.bytes(tensor))
        };
        let outcome =
            if out.count() == 0 { Ok(()) } else { compute(&Operands { graph, out: &out, find: &find }) };
        self.buffers[number] = buffer;
        outcome
    }

    /// Runs [`Op::Sample`].
    pub fn sample<S: Simd>(&mut self, simd: S, logits: Tensor, step: &Step, out: &mut [f32]) {
        let mut sampler = std::mem::take(&mut self.sampler);
        let out: &mut [Sampled] = bytemuck::cast_slice_mut(out);
        for (row, sampling) in step.sampling.iter().enumerate() {
            out[row] = simd.enter(
                #[inline(always)]
                || sampler.draw(self.rows(logits).row(row), sampling, &self.drawn),
            );
        }
        self.sampler = sampler;
        self.drawing.clear();
        self.drawing.extend_from_slice(out);
    }
}

pub struct CpuProgram<E> {
    executor: E,
    memory: Memory,
    capacity: Capacity,
    vocabulary: Option<usize>,
    slotted: Option<Slotted>,
    results: VecDeque<Vec<Vec<u8>>>,
    claim: Claim,
}

impl<E: Executor> CpuProgram<E> {
    pub fn boxed(graph: &Graph, executor: E, claim: Claim) -> Result<Box<dyn Program>> {
        let footprint = Footprint::new(graph);
        let page_len = |state: &State| state.unit_bytes() / size_of::<half::f16>();
        let memory = Memory {
            graph: graph.clone(),
            buffers: footprint.plan.buffer_bytes(Capacity::default()).map(|_| Region::default()).collect(),
            footprint,
            pages: graph.states().iter().map(|state| Pages::new(page_len(state))).collect(),
            token_ids: Vec::new(),
            sampler: Sampler::default(),
            drawn: Vec::new(),
            drawing: Vec::new(),
        };
        let (capacity, vocabulary) = (Capacity::default(), graph.vocabulary());
        let slotted = graph.slotted();
        let mut program =
            Self { executor, memory, capacity, vocabulary, slotted, results: VecDeque::new(), claim };
        program.grow(capacity)?;
        Ok(Box::new(program))
    }

    fn grow(&mut self, capacity: Capacity) -> Result<()> {
        // Past this, sizes in bytes could overflow.
        let limit = u32::MAX as usize;
        if capacity.tokens.max(capacity.outputs).max(capacity.pages).max(capacity.slots) > limit {
            return Err(Error::OutOfMemory(format!(
                "cannot reserve {capacity:?}; use a smaller context or batch"
            )));
        }
        let Memory { graph, footprint, buffers, pages, .. } = &mut self.memory;
        self.claim.set(footprint.bytes(capacity))?;
        for (buffer, bytes) in buffers.iter_mut().zip(footprint.plan.buffer_bytes(capacity)) {
            buffer.ensure_len(bytes.div_ceil(size_of::<f32>()))?;
        }
        for (id, state) in graph.used_states() {
            pages[id.index()].reserve(state.units(capacity))?;
        }
        self.executor.reserve(capacity)?;
        self.capacity = capacity;
        Ok(())
    }

    fn run(&mut self, step: &Step, mut times: Option<&mut Vec<(String, Duration)>>) -> Result<()> {
        let memory = &mut self.memory;
        step.validate(self.capacity, self.vocabulary, memory.drawn.len())?;
        step.validate_slots(self.slotted)?;
        step.copies.iter().for_each(|&copy| memory.copy_slot(copy));
        memory.token_ids.clear();
        memory.token_ids.extend(step.tokens.iter().map(|&token| token_id(token, &memory.drawn)));
        if let Some(vocabulary) = self.vocabulary {
            ensure!(
                memory.token_ids.iter().all(|&id| id < vocabulary),
                "a sampled token is outside the embedding table of {vocabulary} rows"
            );
        }
        memory.drawing.clear();
        for node in (0..memory.graph.nodes().len()).filter(|&node| step.runs(node)) {
            let start = times.is_some().then(Instant::now);
            let name = self.executor.run(node, step, memory)?;
            if let (Some(times), Some(start), Some(name)) = (&mut times, start, name) {
                times.push((name.into(), start.elapsed()));
            }
        }
        if !memory.drawing.is_empty() {
            std::mem::swap(&mut memory.drawn, &mut memory.drawing);
        }
        Ok(())
    }
}

impl<E: Executor> Program for CpuProgram<E> {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let capacity = self.capacity.union(capacity);
        if capacity == self.capacity { Ok(()) } else { self.grow(capacity) }
    }

    fn guarantee(&mut self, capacity: Capacity) -> Result<()> {
        self.claim.guarantee(self.memory.footprint.bytes(capacity))
    }

    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> Result<()> {
        let capacity = self.capacity.intersection(capacity);
        let Memory { graph, buffers, pages, .. } = &mut self.memory;
        buffers.fill_with(Region::default);
        for (id, state) in graph.used_states() {
            pages[id.index()].copy(moves.units(state));
            pages[id.index()].truncate(state.units(capacity))?;
        }
        self.grow(capacity)
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()> {
        ensure!(self.memory.graph.inputs().contains(&input), "{input:?} is not an input of this graph");
        let info = self.memory.graph.info(input);
        let (rows, row_bytes) = (self.capacity.rows(info.shape.rows), info.row_bytes());
        ensure!(
            bytes.len().is_multiple_of(row_bytes) && bytes.len() <= rows * row_bytes,
            "cannot write {} bytes to an input with room for {rows} rows of {row_bytes} bytes",
            bytes.len()
        );
        let number = self.memory.buffer_of(input);
        bytemuck::cast_slice_mut(&mut self.memory.buffers[number])[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        for read in reads {
            ensure!(self.memory.graph.outputs().contains(read), "{read:?} is not an output of this graph");
        }
        self.run(step, None)?;
        let bytes = |&read: &Tensor| {
            let info = self.memory.graph.info(read);
            self.memory.bytes(read)[..step.rows(info.shape.rows) * info.row_bytes()].to_vec()
        };
        self.results.push_back(reads.iter().map(bytes).collect());
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Vec<u8>>> {
        self.results
            .pop_front()
            .ok_or_else(|| Error::Invalid("there is no submitted step to wait for".into()))
    }

    fn is_asynchronous(&self) -> bool {
        false
    }

    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        ensure!(self.results.is_empty(), "cannot profile with a step in flight; wait for it first");
        let mut times = Vec::new();
        self.run(step, Some(&mut times))?;
        Ok(KernelTime::summarize(times))
    }

    fn poison(&mut self) -> Result<()> {
        // These bits are NaN in every type.
        self.memory.buffers.iter_mut().for_each(|buffer| buffer.fill(f32::from_bits(u32::MAX)));
        self.memory.pages.iter_mut().for_each(Pages::poison);
        Ok(())
    }
}
