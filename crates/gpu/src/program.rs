//! Replays a lowered graph for each step.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pewter_graph::{
    Capacity, Error, Graph, KernelTime, Program, Result, Rows, Slotted, Step, Tensor, Token, ensure,
};

use crate::budget::{self, SubmissionBudget};
use crate::compiler::Pipeline;
use crate::device::Device;
use crate::dispatch::{Dispatch, Lowered, Resource, Slice};
use crate::fence::Fence;
use crate::frame::{Frame, InFlight};
use crate::host_table::HostTable;
use crate::memory::Memory;
use crate::step_data::{self, StepSizes};
use crate::upload::upload;
use crate::{Event, Footprint};

pub struct GpuProgram {
    /// Rows and bytes in a row. The graph is not kept, since it holds the weights' host memory.
    inputs: HashMap<Tensor, (Rows, usize)>,
    outputs: HashMap<Tensor, (Rows, usize)>,
    vocabulary: Option<usize>,
    slotted: Option<Slotted>,
    host_table: Option<HostTable>,
    dispatches: Vec<Dispatch>,
    pipelines: Vec<Pipeline>,
    /// Made on first use, and kept until a buffer is replaced.
    bind_groups: Vec<Option<wgpu::BindGroup>>,
    bound_generation: u64,
    fence: Fence,
    memory: Memory,
    capacity: Capacity,
    sampled_rows: usize,
    serial: u32,
    words: Vec<u32>,
    sizes: StepSizes,
    budget: SubmissionBudget,
    in_flight: VecDeque<Running>,
    /// What came of steps before those, which a later step had to wait for.
    finished: VecDeque<Result<Vec<Vec<u8>>>>,
    last_finished: Instant,
    spare_frames: Vec<Frame>,
    device: Arc<Device>,
}

/// A slice of the dispatch with this index.
type Launch = (usize, Slice);

struct Running {
    frame: InFlight,
    /// What the fence must show after it.
    fence: u32,
    started: Instant,
    tokens: usize,
    work: f64,
    /// Which read holds draws that the host table needs.
    draws: Option<usize>,
}

impl GpuProgram {
    pub fn new(device: Arc<Device>, graph: &Graph, lowered: Lowered) -> Result<Self> {
        let footprint = Footprint::new(graph, &lowered);
        let Lowered { dispatches, constants, .. } = lowered;
        let (pipelines, memory) = std::thread::scope(|scope| {
            let pipelines =
                scope.spawn(|| device.compiler.pipelines(dispatches.iter().chain([&Fence::dispatch()])));
            let memory = Memory::new(&device, footprint, &constants);
            (pipelines.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), memory)
        });
        let describe =
            |&tensor: &Tensor| (tensor, (graph.info(tensor).shape.rows, graph.info(tensor).row_bytes()));
        let (memory, pipelines) = (memory?, pipelines?);
        Ok(Self {
            fence: Fence::new(&device, memory.buffer(Resource::StepData)?)?,
            memory,
            pipelines,
            bind_groups: vec![None; dispatches.len()],
            bound_generation: 0,
            dispatches,
            device,
            inputs: graph.inputs().iter().map(describe).collect(),
            outputs: graph.outputs().iter().map(describe).collect(),
            sizes: StepSizes::default(),
            budget: SubmissionBudget::default(),
            last_finished: Instant::now(),
            vocabulary: graph.vocabulary(),
            slotted: graph.slotted(),
            host_table: HostTable::of(graph),
            capacity: Capacity::default(),
            sampled_rows: 0,
            serial: 0,
            words: Vec::new(),
            in_flight: VecDeque::new(),
            finished: VecDeque::new(),
            spare_frames: Vec::new(),
        })
    }

    fn resize(&mut self, capacity: Capacity) -> Result<()> {
        if capacity != self.capacity {
            // They would keep the old buffers alive beside the new ones.
            self.bind_groups.fill(None);
            self.capacity = self.capacity.intersection(capacity);
            self.memory.resize(&self.device, capacity)?;
            self.capacity = capacity;
        }
        Ok(())
    }

    /// Packs a step and binds the dispatches that it runs.
    fn prepare(&mut self, step: &Step) -> Result<Vec<Launch>> {
        step.validate(self.capacity, self.vocabulary, self.sampled_rows)?;
        step.validate_slots(self.slotted)?;
        self.serial = self.serial.wrapping_add(1);
        self.sizes = step_data::pack(step, self.serial, &mut self.words);
        if let Some(table) = &self.host_table {
            table.make_room(step, &mut self.words);
        }
        self.memory.reserve_step_data(&self.device, 4 * self.words.len())?;
        if self.bound_generation != self.memory.generation() {
            self.bind_groups.fill(None);
            self.fence.rebind(&self.device, self.memory.buffer(Resource::StepData)?);
            self.bound_generation = self.memory.generation();
        }
        let launches = self.launches(step, &self.sizes)?;
        for &(index, _) in &launches {
            if self.bind_groups[index].is_none() {
                self.bind_groups[index] = Some(self.bind(index)?);
            }
        }
        if self.sizes.samples > 0 {
            self.sampled_rows = self.sizes.samples;
        }
        Ok(launches)
    }

    fn launches(&self, step: &Step, sizes: &StepSizes) -> Result<Vec<Launch>> {
        let (mut launches, most_work) =
            (Vec::with_capacity(self.dispatches.len()), self.budget.most_work(sizes.tokens));
        for (index, dispatch) in
            self.dispatches.iter().enumerate().filter(|(_, one)| step.runs(one.nodes.start))
        {
            launches.extend(dispatch.slices(sizes, most_work)?.map(|slice| (index, slice)));
        }
        Ok(launches)
    }

    fn bind(&self, index: usize) -> Result<wgpu::BindGroup> {
        let buffers =
            self.dispatches[index].bindings.iter().map(|binding| self.memory.buffer(binding.resource));
        Ok(self.device.bind_group(&self.pipelines[index], buffers.collect::<Result<Vec<_>>>()?))
    }

    /// Submits launches of the prepared step. With `timestamps`, one is written around each.
    fn launch(
        &mut self,
        step: &Step,
        launches: &[Launch],
        reads: &[(Tensor, usize)],
        timestamps: Option<&Timestamps>,
    ) -> Result<Running> {
        let sampled =
            self.host_table.as_ref().and_then(|table| table.sampled).filter(|_| self.sizes.samples > 0);
        let draws = reads.iter().position(|&(tensor, _)| Some(tensor) == sampled);
        let buffer = |&(tensor, bytes): &(Tensor, usize)| {
            Ok((self.memory.buffer(Resource::Value(tensor.index()))?.clone(), bytes))
        };
        let buffers: Vec<_> = reads.iter().map(buffer).collect::<Result<_>>()?;
        let mut reads = Vec::from_iter(buffers.iter().map(|(buffer, bytes)| (buffer, *bytes)));
        reads.extend(timestamps.map(|timestamps| (&timestamps.resolved, 8 * (launches.len() + 1))));
        let work: Vec<f64> = launches.iter().map(|(_, slice)| slice.work).collect();
        let mut cuts = self.budget.submissions(self.sizes.tokens, &work);
        let awaits_draws =
            self.host_table.is_some() && step.tokens.iter().any(|token| matches!(token, Token::Sampled(_)));
        if self.in_flight.is_empty() || awaits_draws {
            budget::start_early(&mut cuts);
        }
        let frame = Frame::fitting(&self.device, self.spare_frames.pop(), self.words.len(), &reads)?;
        let step_data = self.memory.buffer(Resource::StepData)?.clone();
        let encode = |program: &Self, frame: &Frame, cut: usize| {
            let resolve_queries = |encoder: &mut wgpu::CommandEncoder| {
                if let Some(Timestamps { queries, resolved }) = timestamps {
                    encoder.resolve_query_set(queries, 0..launches.len() as u32 + 1, resolved, 0);
                }
            };
            frame.commands(
                (&program.device, &program.fence),
                (&step_data, program.words.len()),
                (cut, cuts.len()),
                &reads,
                |pass| program.record(pass, launches, cuts[cut].clone(), timestamps),
                resolve_queries,
            )
        };
        // Encoding takes far longer than submitting, and needs no token. So it overlaps the step that draws one.
        let mut encoded = VecDeque::new();
        if awaits_draws {
            encoded.extend((0..cuts.len()).map(|cut| encode(self, &frame, cut)));
            while let Some(earlier) = self.in_flight.pop_front() {
                let outcome = self.device.clone().reporter.guarded("running a step", || self.finish(earlier));
                self.finished.push_back(outcome);
            }
        }
        if let Some(table) = &self.host_table {
            table.fill(step, &mut self.words)?;
        }
        let (started, lengths) = (Instant::now(), reads.iter().map(|read| read.1).collect());
        let commands = |frame: &Frame, cut| encoded.pop_front().unwrap_or_else(|| encode(self, frame, cut));
        let frame = frame.submit(&self.device, &self.words, cuts.len(), lengths, commands)?;
        let fence = self.fence.advance(self.serial, cuts.len());
        Ok(Running { frame, fence, started, tokens: self.sizes.tokens, work: work.iter().sum(), draws })
    }

    fn record(
        &self,
        pass: &mut wgpu::ComputePass,
        launches: &[Launch],
        cut: Range<usize>,
        timestamps: Option<&Timestamps>,
    ) {
        timestamps
            .filter(|_| cut.start == 0)
            .inspect(|timestamps| pass.write_timestamp(&timestamps.queries, 0));
        for at in cut {
            let &(index, ref slice) = &launches[at];
            pass.set_pipeline(&self.pipelines[index].raw);
            pass.set_bind_group(0, self.bind_groups[index].as_ref(), &[]);
            slice.start(pass);
            timestamps.inspect(|timestamps| pass.write_timestamp(&timestamps.queries, at as u32 + 1));
        }
    }

    fn finish(&mut self, step: Running) -> Result<Vec<Vec<u8>>> {
        let (reads, frame) = step.frame.finish(&self.device, step.fence)?;
        if let Some((table, read)) = self.host_table.as_mut().zip(step.draws) {
            table.note_draws(&reads[read]);
        }
        self.spare_frames.push(frame);
        let elapsed = step.started.max(self.last_finished).elapsed();
        self.budget.record(step.tokens, step.work, elapsed, step.started.elapsed());
        self.last_finished = Instant::now();
        Ok(reads)
    }

    fn time_on_device(&mut self, step: &Step, launches: &[Launch]) -> Result<Vec<Duration>> {
        let count = launches.len() + 1;
        let descriptor =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: count as u32 };
        let timestamps = Timestamps {
            queries: self.device.raw.create_query_set(&descriptor),
            resolved: self.device.buffer(
                "timestamps",
                8 * count,
                wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC,
            )?,
        };
        let step = self.launch(step, launches, &[], Some(&timestamps))?;
        let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(&self.finish(step)?.concat());
        let nanoseconds = f64::from(self.device.queue.get_timestamp_period());
        let elapsed = |pair: &[u64]| {
            Duration::from_nanos((pair[1].saturating_sub(pair[0]) as f64 * nanoseconds) as u64)
        };
        Ok(ticks.windows(2).map(elapsed).collect())
    }

    /// A submission and a wait take far longer than most kernels. So all launches of a kernel are timed together, out
    /// of the step's order, and the time of an empty pass is taken off.
    fn time_on_host(&mut self, step: &Step, launches: &[Launch]) -> Result<Vec<Duration>> {
        let mut kernels: Vec<Vec<usize>> = Vec::new();
        let label = |at: usize| &self.dispatches[launches[at].0].label;
        for at in 0..launches.len() {
            match kernels.iter_mut().find(|places| label(places[0]) == label(at)) {
                Some(places) => places.push(at),
                None => kernels.push(vec![at]),
            }
        }
        let mut time = |places: &[usize]| {
            // These are no whole steps, so they teach the pace nothing.
            let (budget, some) = (self.budget.clone(), Vec::from_iter(places.iter().map(|&at| launches[at])));
            let running = self.launch(step, &some, &[], None)?;
            let started = running.started;
            self.finish(running)?;
            self.budget = budget;
            Ok(started.elapsed())
        };
        let overhead =
            (0..3).try_fold(Duration::MAX, |least, _| time(&[]).map(|empty: Duration| least.min(empty)))?;
        let mut times = vec![Duration::ZERO; launches.len()];
        for places in kernels {
            let each = time(&places)?.saturating_sub(overhead) / places.len() as u32;
            places.into_iter().for_each(|at| times[at] = each);
        }
        Ok(times)
    }
}

impl Drop for GpuProgram {
    fn drop(&mut self) {
        // Running work may still read a mapped file that goes with this program.
        drop(self.device.wait_for(None));
    }
}

struct Timestamps {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
}

impl Program for GpuProgram {
    fn reserve(&mut self, capacity: Capacity) -> Result<()> {
        self.resize(self.capacity.union(capacity))
    }

    fn shrink(&mut self, capacity: Capacity) -> Result<()> {
        self.resize(self.capacity.intersection(capacity))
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
        let buffer = self.memory.buffer(Resource::Value(input.index()))?;
        upload(&self.device, bytes.len(), &mut Default::default(), |ring| ring.write(buffer, 0, bytes))
    }

    fn submit(&mut self, step: &Step, reads: &[Tensor]) -> Result<()> {
        let length = |&tensor: &Tensor| {
            let unknown = || Error::Invalid(format!("{tensor:?} is not an output of this graph"));
            let &(rows, row_bytes) = self.outputs.get(&tensor).ok_or_else(unknown)?;
            Ok((tensor, step.rows(rows) * row_bytes))
        };
        let reads: Vec<_> = reads.iter().map(length).collect::<Result<_>>()?;
        if self.device.faults.strike(Event::DeviceLoss) {
            self.device.raw.destroy();
        }
        let step = self.device.clone().reporter.guarded("starting a step", || {
            let launches = self.prepare(step)?;
            self.launch(step, &launches, &reads, None)
        })?;
        self.in_flight.push_back(step);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<Vec<u8>>> {
        if let Some(outcome) = self.finished.pop_front() {
            return outcome;
        }
        let step =
            self.in_flight.pop_front().ok_or_else(|| Error::Invalid("no step was submitted".into()))?;
        self.device.clone().reporter.guarded("running a step", || self.finish(step))
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn profile(&mut self, step: &Step) -> Result<Vec<KernelTime>> {
        ensure!(self.in_flight.is_empty(), "cannot profile while a step is in flight");
        self.device.clone().reporter.guarded("profiling a step", || {
            let launches = self.prepare(step)?;
            let fits = launches.len() < wgpu::QUERY_SET_MAX_QUERIES as usize;
            let times = if fits && self.device.has_timestamps() {
                self.time_on_device(step, &launches)?
            } else {
                self.time_on_host(step, &launches)?
            };
            let labels = launches.iter().map(|&(index, _)| self.dispatches[index].label.clone());
            Ok(KernelTime::summarize(labels.zip(times)))
        })
    }

    fn poison(&mut self) -> Result<()> {
        self.memory.poison(&self.device)
    }
}
