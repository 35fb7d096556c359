//! Replays a plan for each step, over buffers of its own.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use pewter_graph::{
    Capacity, Claim, Error, Graph, KernelTime, Moves, Program, Result, Rows, Slotted, Step, Tensor, Token,
    ensure,
};

use super::host_table::HostTable;
use super::memory::Memory;
use super::queue::{Command, Ticket};
use super::{Pinned, Plan, Queue, Weights};
use crate::Gpu;
use crate::dispatch::{Resource, Slice};
use crate::step_data;

/// An idle GPU gets the start of a step of this many dispatches while the rest is encoded.
const MIN_DISPATCHES_TO_START_EARLY: usize = 96;

pub struct GpuProgram {
    /// Rows and bytes in a row. The graph is not kept, since it holds the weights' host memory.
    inputs: HashMap<Tensor, (Rows, usize)>,
    outputs: HashMap<Tensor, (Rows, usize)>,
    vocabulary: Option<usize>,
    slotted: Option<Slotted>,
    host_table: Option<HostTable>,
    pub(super) plan: Arc<Plan>,
    /// Made on first use, and kept until a buffer is replaced.
    bind_groups: Vec<Option<wgpu::BindGroup>>,
    /// The weights that are not streamed.
    pinned: Pinned,
    stream: Option<Stream>,
    memory: Memory,
    capacity: Capacity,
    sampled_rows: usize,
    words: Vec<u32>,
    /// Each with which of its reads holds draws that the host table needs.
    in_flight: VecDeque<(Ticket, Option<usize>)>,
    /// What came of steps before those, which a later step had to wait for.
    finished: VecDeque<Result<Vec<Vec<u8>>>>,
    pub(super) queue: Queue,
}

struct Stream {
    weights: Weights,
    /// For each dispatch.
    is_streamed: Vec<bool>,
    /// Those of the latest layer.
    brought: Pinned,
    /// The buffer of each constant in the bind groups.
    bound: HashMap<usize, u64>,
    /// Room for one layer to pass through, so that a step can always go on.
    _room: Claim,
}

/// Nodes whose weights are brought as a step reaches them, and the most that they have in one layer.
pub struct Streamed {
    pub nodes: Range<usize>,
    pub bytes: u64,
}

/// A slice of the dispatch with this index.
pub(super) type Launch = (usize, Slice);

impl GpuProgram {
    /// The weights that are not `streamed` are pinned for as long as it lives.
    pub fn new(
        gpu: &Gpu,
        graph: &Graph,
        plan: Arc<Plan>,
        weights: Weights,
        streamed: Vec<Streamed>,
    ) -> Result<Self> {
        let mut is_streamed = vec![false; plan.dispatches.len()];
        streamed.iter().for_each(|part| is_streamed[plan.dispatches_of(part.nodes.clone())].fill(true));
        let (device, mut queue) = (&gpu.device, Queue::new(gpu)?);
        let memory = Memory::new(device, &plan.footprint)?;
        let pinned = std::thread::scope(|scope| {
            scope.spawn(|| plan.compile_ahead(gpu));
            let staying = plan.dispatches.iter().zip(&is_streamed).filter(|(_, is_streamed)| !**is_streamed);
            weights.pin_some(&mut queue, staying.flat_map(|(dispatch, _)| dispatch.constants()))
        })?;
        plan.pipelines(&device.compiler)?;
        queue.free_staging();
        queue.spills = !streamed.is_empty();
        let room = streamed.iter().map(|part| part.bytes).max().map(|bytes| device.ledger.claim(bytes));
        let stream =
            |_room| Stream { weights, is_streamed, brought: Pinned::default(), bound: HashMap::new(), _room };
        Ok(Self {
            stream: room.transpose()?.map(stream),
            inputs: rows_of(graph, graph.inputs()).collect(),
            outputs: rows_of(graph, graph.outputs()).collect(),
            vocabulary: graph.vocabulary(),
            slotted: graph.slotted(),
            host_table: HostTable::of(graph),
            bind_groups: vec![None; plan.dispatches.len()],
            plan,
            pinned,
            memory,
            capacity: Capacity::default(),
            sampled_rows: 0,
            words: Vec::new(),
            in_flight: VecDeque::new(),
            finished: VecDeque::new(),
            queue,
        })
    }

    /// Lets the caller stand in for a `stage` of its graph.
    pub fn expose(&mut self, stage: &Graph) {
        self.outputs.extend(rows_of(stage, stage.inputs()));
        self.inputs.extend(rows_of(stage, stage.outputs()));
    }

    fn resize(&mut self, capacity: Capacity, moves: &Moves) -> Result<()> {
        if capacity != self.capacity {
            // They would keep the old buffers alive beside the new ones.
            self.bind_groups.fill(None);
            self.capacity = self.capacity.intersection(capacity);
            let mut resize = |to, moves| self.memory.resize(&mut self.queue, &self.plan.footprint, to, moves);
            // What has grown in vain is given back.
            let none = Moves::default();
            resize(capacity, moves).inspect_err(|_| drop(resize(self.capacity, &none)))?;
            self.capacity = capacity;
        }
        Ok(())
    }

    /// Packs a step, and gives what it starts.
    pub(super) fn prepare(&mut self, step: &Step) -> Result<Vec<Launch>> {
        step.validate(self.capacity, self.vocabulary, self.sampled_rows)?;
        step.validate_slots(self.slotted)?;
        let sizes = step_data::pack(step, &mut self.words);
        if let Some(table) = &self.host_table {
            table.make_room(step, &mut self.words);
        }
        if self.memory.grow_step_data(&mut self.queue, 4 * self.words.len())? {
            self.bind_groups.fill(None);
        }
        self.queue.begin_step(sizes.tokens);
        let mut launches = Vec::with_capacity(self.plan.dispatches.len());
        for index in self.plan.dispatches_of(step.nodes.clone().unwrap_or(0..usize::MAX)) {
            let slices = self.plan.dispatches[index].slices(&sizes, self.queue.most_work)?;
            launches.extend(slices.map(|slice| (index, slice)));
        }
        if sizes.samples > 0 {
            self.sampled_rows = sizes.samples;
        }
        Ok(launches)
    }

    /// Queues launches of the prepared step. With `queries`, a timestamp is written around each.
    pub(super) fn launch(&mut self, launches: &[Launch], queries: Option<&wgpu::QuerySet>) -> Result<()> {
        let plan = self.plan.clone();
        let pipelines = plan.pipelines(&self.queue.device.compiler)?;
        let is_early = self.in_flight.is_empty() && launches.len() >= MIN_DISPATCHES_TO_START_EARLY;
        let stamp = |at: usize| queries.map(|queries| Command::Timestamp(queries.clone(), at as u32));
        let mut at = 0;
        let mut rest = launches;
        while let Some(first) = rest.first() {
            let streamed_layer = self.streamed_layer(first);
            let layer;
            (layer, rest) = rest
                .split_at(rest.iter().take_while(|next| self.streamed_layer(next) == streamed_layer).count());
            if streamed_layer.is_some() {
                self.bring_weights(layer)?;
            }
            self.bind(layer)?;
            stamp(0).filter(|_| at == 0).into_iter().for_each(|first| self.queue.push(first));
            for &(index, slice) in layer {
                if is_early && at == launches.len() / 4 {
                    self.queue.submit()?;
                }
                let group = self.bind_groups[index].as_ref().expect("it has just been bound");
                self.queue.dispatch_slice(&pipelines[index].raw, group, slice)?;
                at += 1;
                stamp(at).into_iter().for_each(|after| self.queue.push(after));
            }
        }
        Ok(())
    }

    fn streamed_layer(&self, &(index, _): &Launch) -> Option<usize> {
        self.stream.as_ref().filter(|stream| stream.is_streamed[index]).map(|_| self.plan.layers[index])
    }

    fn bring_weights(&mut self, layer: &[Launch]) -> Result<()> {
        let Some(Stream { weights, brought, bound, .. }) = &mut self.stream else { return Ok(()) };
        // What passed through for the layer before must be gone before its room is used again.
        if brought.has_passing() {
            self.queue.wait()?;
        } else {
            self.queue.held.extend(brought.buffers());
        }
        self.queue.spare_weights = std::mem::take(brought).into_passing();
        let constants = || layer.iter().flat_map(|launch| self.plan.dispatches[launch.0].constants());
        *brought = weights.stream(&mut self.queue, constants())?;
        let mut has_moved = false;
        for (index, buffer) in constants().filter_map(|index| Some((index, brought.buffer(index)?.id()))) {
            has_moved |= bound.insert(index, buffer).is_some_and(|before| before != buffer);
        }
        if has_moved {
            self.bind_groups.fill(None);
        }
        Ok(())
    }

    fn bind(&mut self, launches: &[Launch]) -> Result<()> {
        if launches.iter().all(|launch| self.bind_groups[launch.0].is_some()) {
            return Ok(());
        }
        let (device, plan) = (&self.queue.device, &self.plan);
        let pipelines = plan.pipelines(&device.compiler)?;
        let buffer = |resource: Resource| match resource {
            Resource::Constant(index) => {
                let brought = || self.stream.as_ref()?.brought.buffer(index);
                Ok(self.pinned.buffer(index).or_else(brought).expect("it is pinned").wgpu_buffer())
            }
            _ => self.memory.buffer(&plan.footprint, resource),
        };
        device.reporter.guarded("starting a step", || {
            for &(index, _) in launches {
                if self.bind_groups[index].is_none() {
                    let buffers =
                        plan.dispatches[index].bindings.iter().map(|binding| buffer(binding.resource));
                    let buffers: Vec<_> = buffers.collect::<Result<_>>()?;
                    self.bind_groups[index] = Some(device.bind_group(&pipelines[index], buffers));
                }
            }
            Ok(())
        })
    }

    /// Uploads the prepared step.
    pub(super) fn write_step(&mut self, step: &Step) -> Result<()> {
        self.host_table.iter().try_for_each(|table| table.fill(step, &mut self.words))?;
        let step_data = self.memory.buffer(&self.plan.footprint, Resource::StepData)?;
        self.queue.write_raw(step_data, 0, bytemuck::cast_slice(&self.words))
    }

    fn start(&mut self, step: &Step, reads: &[(&wgpu::Buffer, Range<usize>)]) -> Result<Ticket> {
        let launches = self.prepare(step)?;
        let awaits_draws =
            self.host_table.is_some() && step.tokens.iter().any(|token| matches!(token, Token::Sampled(_)));
        if !awaits_draws || self.stream.is_some() {
            if awaits_draws {
                self.finish_all();
            }
            self.write_step(step)?;
            self.launch(&launches, None)?;
            return self.queue.fetch(reads);
        }
        // Encoding takes far longer than submitting, and needs no token. So it overlaps the step that draws one.
        let step_data = self.memory.buffer(&self.plan.footprint, Resource::StepData)?;
        let staged = self.queue.stage(step_data, 0, 4 * self.words.len())?;
        self.queue.defer();
        let request = self.launch(&launches, None).and_then(|()| self.queue.request(reads));
        self.finish_all();
        let filled = self.host_table.iter().try_for_each(|table| table.fill(step, &mut self.words));
        // What has been encoded must run on a valid step, even if its rows could not be read.
        staged.write(&self.queue.device, bytemuck::cast_slice(&self.words))?;
        let request = request.or_else(|error| self.queue.wait().and(Err(error)))?;
        self.queue.send(request).and_then(|ticket| filled.map(|()| ticket))
    }

    fn finish_all(&mut self) {
        while let Some(step) = self.in_flight.pop_front() {
            let outcome = self.finish(step);
            self.finished.push_back(outcome);
        }
    }

    fn finish(&mut self, (ticket, draws): (Ticket, Option<usize>)) -> Result<Vec<Vec<u8>>> {
        let reads = self.queue.finish(ticket, <[u8]>::to_vec)?;
        if let Some((table, read)) = self.host_table.as_mut().zip(draws) {
            table.note_draws(&reads[read]);
        }
        if let Some(stream) = self.stream.as_mut().filter(|_| self.in_flight.is_empty()) {
            stream.brought = Pinned::default();
        }
        Ok(reads)
    }

    fn buffer_of(&self, tensor: Tensor) -> Result<wgpu::Buffer> {
        self.memory.buffer(&self.plan.footprint, Resource::Value(tensor.index())).cloned()
    }
}

/// Each with its rows, and the bytes in one.
fn rows_of(graph: &Graph, tensors: &[Tensor]) -> impl Iterator<Item = (Tensor, (Rows, usize))> {
    tensors.iter().map(|&tensor| (tensor, (graph.info(tensor).shape.rows, graph.info(tensor).row_bytes())))
}

impl Program for GpuProgram {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.resize(self.capacity.union(capacity), &Moves::default())
    }

    fn guarantee(&mut self, capacity: Capacity) -> Result<()> {
        self.memory.guarantee(&self.plan.footprint, capacity)
    }

    fn compact(&mut self, capacity: Capacity, moves: &Moves) -> Result<()> {
        self.queue.submit()?;
        self.queue.free_staging();
        self.resize(self.capacity.intersection(capacity), moves)
    }

    fn write(&mut self, input: Tensor, bytes: &[u8]) -> Result<()> {
        let unknown = || Error::Invalid(format!("{input:?} is not an input of this graph"));
        let &(rows, row) = self.inputs.get(&input).ok_or_else(unknown)?;
        let rows = self.capacity.rows(rows);
        ensure!(
            bytes.len().is_multiple_of(row) && bytes.len() <= rows * row,
            "cannot write {} bytes to an input with room for {rows} rows of {row}",
            bytes.len()
        );
        self.queue.write_raw(&self.buffer_of(input)?, 0, bytes)
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        let locate = |&tensor: &Tensor| {
            let unknown = || Error::Invalid(format!("{tensor:?} is not an output of this graph"));
            let &(rows, row_bytes) = self.outputs.get(&tensor).ok_or_else(unknown)?;
            Ok((self.buffer_of(tensor)?, step.rows(rows) * row_bytes))
        };
        let buffers: Vec<_> = reads.iter().map(locate).collect::<Result<_>>()?;
        let ticket =
            self.start(step, &Vec::from_iter(buffers.iter().map(|(buffer, len)| (buffer, 0..*len))))?;
        let sampled = self.host_table.as_ref().and_then(|table| table.sampled);
        let draws = reads.iter().position(|&read| Some(read) == sampled && !step.sampling.is_empty());
        self.in_flight.push_back((ticket, draws));
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Vec<u8>>> {
        if let Some(outcome) = self.finished.pop_front() {
            return outcome;
        }
        let step =
            self.in_flight.pop_front().ok_or_else(|| Error::Invalid("no step was submitted".into()))?;
        self.finish(step)
    }

    fn read(&mut self, output: Tensor, bytes: &mut [u8]) -> Result<()> {
        let len = self.outputs.get(&output).map(|&(rows, row_bytes)| self.capacity.rows(rows) * row_bytes);
        ensure!(len == Some(bytes.len()), "{output:?} is not an output of {} bytes", bytes.len());
        self.queue.read_raw(&self.buffer_of(output)?, 0, bytes)
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        ensure!(self.in_flight.is_empty(), "cannot profile while a step is in flight");
        self.time_kernels(step)
    }

    fn poison(&mut self) -> Result<()> {
        self.memory.poison(&mut self.queue)
    }
}

impl Drop for GpuProgram {
    fn drop(&mut self) {
        // What is still queued may use weights that go with this program.
        drop(self.queue.submit());
    }
}
