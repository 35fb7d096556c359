//! A compiled graph: it holds the buffers and the pages, checks each step, and hands its nodes to the executor.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pewter_graph::{
    Capacity, Claim, Error, Graph, KernelTime, Moves, Op, Origin, Program, Result, Sampled, Slotted, Step,
    Tensor, ensure,
};

use crate::executor::{Call, Executor, Memory, buffer_of};
use crate::footprint::Footprint;
use crate::memory::{Pages, Region};
use crate::ops::{Panels, constants};
use crate::sample::token_id;

pub struct CpuProgram {
    graph: Graph,
    executor: Executor,
    panels: Arc<(Panels, Claim)>,
    /// [`Call::constants`] for each node.
    constants: Vec<Option<Vec<Vec<f32>>>>,
    /// It leaves out the panels, which have a claim of their own.
    footprint: Footprint,
    buffers: Vec<Region<f32>>,
    /// One pool for each of the graph's states.
    pages: Vec<Pages>,
    /// What the latest finished step with sampling drew, and what the running one has.
    drawn: Vec<Sampled>,
    drawing: Vec<Sampled>,
    capacity: Capacity,
    vocabulary: Option<usize>,
    slotted: Option<Slotted>,
    results: VecDeque<Vec<Vec<u8>>>,
    claim: Claim,
}

impl CpuProgram {
    pub fn new(
        graph: &Graph,
        executor: Executor,
        panels: Arc<(Panels, Claim)>,
        footprint: Footprint,
        claim: Claim,
    ) -> Result<Self> {
        for node in graph.nodes() {
            let mut tensors = node.op.inputs().into_iter().chain(node.output);
            ensure!(
                !tensors.any(|tensor| matches!(graph.info(tensor).origin, Origin::External(_))),
                "{} has an external tensor, which a compiled program cannot bind; run the node directly",
                node.op.name()
            );
        }
        let mut program = Self {
            graph: graph.clone(),
            executor,
            constants: graph.nodes().iter().map(|node| constants(graph, node)).collect::<Result<_>>()?,
            buffers: footprint.plan.buffer_bytes(Capacity::default()).map(|_| Region::default()).collect(),
            footprint: footprint.less_weights(panels.1.bytes()),
            panels,
            pages: graph.states().iter().map(|state| Pages::new(state.unit_bytes())).collect(),
            drawn: Vec::new(),
            drawing: Vec::new(),
            capacity: Capacity::default(),
            vocabulary: graph.vocabulary(),
            slotted: graph.slotted(),
            results: VecDeque::new(),
            claim,
        };
        program.grow(Capacity::default()).map(|()| program)
    }

    fn grow(&mut self, capacity: Capacity) -> Result<()> {
        // Past this, sizes in bytes could overflow.
        let limit = u32::MAX as usize;
        if capacity.tokens.max(capacity.outputs).max(capacity.pages).max(capacity.slots) > limit {
            return Err(Error::OutOfMemory(format!(
                "cannot reserve {capacity:?}; use a smaller context or batch"
            )));
        }
        self.claim.set(self.footprint.bytes(capacity))?;
        for (buffer, bytes) in self.buffers.iter_mut().zip(self.footprint.plan.buffer_bytes(capacity)) {
            buffer.leading(bytes.div_ceil(size_of::<f32>()))?;
        }
        for (id, state) in self.graph.used_states() {
            self.pages[id.index()].reserve(state.units(capacity))?;
        }
        self.capacity = capacity;
        Ok(())
    }

    fn run(&mut self, step: &Step, mut times: Option<&mut Vec<(String, Duration)>>) -> Result<()> {
        step.validate(self.capacity, self.vocabulary, self.drawn.len())?;
        step.validate_slots(self.slotted)?;
        for copy in &step.copies {
            for (id, state) in self.graph.used_states() {
                self.pages[id.index()].copy(state.units_of(copy.from).zip(state.units_of(copy.to)));
            }
        }
        if let Some(vocabulary) = self.vocabulary {
            ensure!(
                step.tokens.iter().all(|&token| token_id(token, &self.drawn) < vocabulary),
                "a sampled token is outside the embedding table of {vocabulary} rows"
            );
        }
        if let Executor::Fast(ops) = &mut self.executor {
            ops.start_step();
        }
        self.drawing.clear();
        let (graph, plan) = (&self.graph, &self.footprint.plan);
        for (index, node) in graph.nodes().iter().enumerate().filter(|&(index, _)| step.runs(index)) {
            // The result's buffer is taken out for writing, while the others stay readable.
            let number = node.output.map(|output| buffer_of(plan, graph.root(output)));
            let mut out = number.map(|number| std::mem::take(&mut self.buffers[number])).unwrap_or_default();
            let memory = Memory::Planned(plan, &self.buffers);
            let (panels, constants) = (&self.panels.0, self.constants[index].as_deref());
            let call = Call { graph, node, step, memory, panels, constants, drawn: &self.drawn };
            let (mut stateless, start) = (Pages::default(), times.is_some().then(Instant::now));
            let pages = node.op.state().map_or(&mut stateless, |state| &mut self.pages[state.index()]);
            let outcome = self.executor.run(call, pages, bytemuck::cast_slice_mut(&mut out));
            if let Some((times, start)) = times.as_mut().zip(start).filter(|_| !call.is_idle()) {
                times.push((kernel_name(graph, &node.op), start.elapsed()));
            }
            if matches!(node.op, Op::Sample { .. }) {
                self.drawing.clear();
                self.drawing.extend_from_slice(bytemuck::cast_slice(&out[..2 * step.sampling.len()]));
            }
            if let Some(number) = number {
                self.buffers[number] = out;
            }
            outcome?;
        }
        if !self.drawing.is_empty() {
            std::mem::swap(&mut self.drawn, &mut self.drawing);
        }
        Ok(())
    }
}

fn kernel_name(graph: &Graph, op: &Op) -> String {
    match op.matrices().first() {
        Some(&weight) => format!("{} {}", op.name(), graph.info(weight).dtype),
        None => op.name().into(),
    }
}

impl Program for CpuProgram {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        let capacity = self.capacity.union(capacity);
        if capacity == self.capacity { Ok(()) } else { self.grow(capacity) }
    }

    fn guarantee(&mut self, capacity: Capacity) -> Result<()> {
        self.claim.guarantee(self.footprint.bytes(capacity))
    }

    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> Result<()> {
        let capacity = self.capacity.intersection(capacity);
        self.buffers.fill_with(Region::default);
        for (id, state) in self.graph.used_states() {
            self.pages[id.index()].copy(moves.units(state));
            self.pages[id.index()].truncate(state.units(capacity))?;
        }
        self.grow(capacity)
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()> {
        ensure!(self.graph.inputs().contains(&input), "{input:?} is not an input of this graph");
        let info = self.graph.info(input);
        let (rows, row_bytes) = (self.capacity.rows(info.shape.rows), info.row_bytes());
        ensure!(
            bytes.len().is_multiple_of(row_bytes) && bytes.len() <= rows * row_bytes,
            "cannot write {} bytes to an input with room for {rows} rows of {row_bytes} bytes",
            bytes.len()
        );
        let number = buffer_of(&self.footprint.plan, input);
        bytemuck::cast_slice_mut(&mut self.buffers[number])[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        for read in reads {
            ensure!(self.graph.outputs().contains(read), "{read:?} is not an output of this graph");
        }
        self.run(step, None)?;
        let bytes = |&read: &Tensor| {
            let (info, number) = (self.graph.info(read), buffer_of(&self.footprint.plan, read));
            bytemuck::cast_slice(&self.buffers[number])[..step.rows(info.shape.rows) * info.row_bytes()]
                .to_vec()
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
        self.buffers.iter_mut().for_each(|buffer| buffer.fill(f32::from_bits(u32::MAX)));
        self.pages.iter_mut().for_each(Pages::poison);
        Ok(())
    }
}
