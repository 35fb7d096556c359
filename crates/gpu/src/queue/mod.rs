//! Runs small graphs, one after another, over buffers that the caller owns.

mod buffer;
mod custom;
mod plan;
mod staging;
mod transfer;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use pewter_graph::{Capacity, Error, Result, Weight, ensure};

pub use self::buffer::{Buffer, Matrix};
pub use self::custom::{Argument, CustomKernel};
pub use self::plan::Plan;
use self::staging::{Downloads, Uploads};
use crate::budget::QueueBudget;
use crate::compiler::Pipeline;
use crate::device::Device;
use crate::dispatch::{Resource, Slice};
use crate::fence::{Fence, FenceLog};
use crate::step_data::StepSizes;
use crate::upload::StagingPool;
use crate::{Event, Gpu};

/// Those of freed buffers are never asked for again, so the cache starts afresh at this size.
const MAX_BIND_GROUPS: usize = 16 << 10;
/// Runs of dispatches or of copies in one submission. Each may take an entry of the fence log.
const MAX_RUNS: usize = FenceLog::ENTRIES / 2;
/// A dispatch takes at least as long as this many multiplications on a slow GPU.
const DISPATCH_WORK: f64 = 1e5;

/// Work gathers until [`Queue::submit`], a read, or until it would make a submission too long.
pub struct Queue {
    pending: Vec<Command>,
    /// What pending commands use. Once they are submitted, wgpu keeps it.
    held: Vec<Buffer>,
    pending_work: f64,
    /// By pipeline, and then by each buffer and its bound size.
    bind_groups: HashMap<Vec<u64>, wgpu::BindGroup>,
    /// By the index in a plan's scratch. Ops run in order, so they can all share these.
    scratch: Vec<Buffer>,
    uploads: Uploads,
    downloads: Downloads,
    /// For weights.
    staging: StagingPool,
    /// Zeros, for kernels that have no step.
    step_data: wgpu::Buffer,
    fence: Fence,
    budget: QueueBudget,
    /// After work has failed, no buffer's contents can be trusted.
    failure: Option<Error>,
    dispatches: u64,
    submissions: u64,
    /// While this is present, each dispatch of a plan is waited for, and noted here by its label.
    pub times: Option<Vec<(String, Duration)>>,
    gpu: Gpu,
}

enum Command {
    Dispatch(wgpu::ComputePipeline, wgpu::BindGroup, Slice),
    Copy { from: (wgpu::Buffer, u64), to: (wgpu::Buffer, u64), len: u64 },
    Zero(wgpu::Buffer),
}

/// A binding's number, its buffer, and its size unless it is the whole. The step data has no buffer.
type Entry<'a> = (u32, Option<&'a Buffer>, Option<u64>);

impl Queue {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let step_data = gpu.device.storage("a step", 64)?;
        Ok(Self {
            fence: Fence::new(&gpu.device, &step_data)?,
            step_data,
            gpu: gpu.clone(),
            pending: Vec::new(),
            held: Vec::new(),
            pending_work: 0.0,
            bind_groups: HashMap::new(),
            scratch: Vec::new(),
            uploads: Uploads::default(),
            downloads: Downloads::default(),
            staging: StagingPool::default(),
            budget: QueueBudget::default(),
            failure: None,
            dispatches: 0,
            submissions: 0,
            times: None,
        })
    }

    pub fn dispatches(&self) -> u64 {
        self.dispatches
    }

    pub fn submissions(&self) -> u64 {
        self.submissions
    }

    /// Of its scratch and staging buffers.
    pub fn held_bytes(&self) -> u64 {
        let scratch: usize = self.scratch.iter().map(Buffer::bytes).sum();
        scratch as u64 + self.uploads.held_bytes() + self.downloads.held_bytes() + self.staging.held_bytes()
    }

    pub fn ensure_alive(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub fn upload(&mut self, weight: &Weight) -> Result<Matrix> {
        Matrix::new(&self.gpu, weight, &mut self.staging)
    }

    /// Each of the plan's external tensors lies within the buffer of its slot, and `matrix` is for its
    /// weight. If this fails for lack of memory, nothing was queued.
    pub fn run(&mut self, plan: &Plan, slots: &[&Buffer], matrix: Option<&Matrix>) -> Result<()> {
        // wgpu would refuse the whole submission.
        let is_repeated = |(at, slot): (usize, &&Buffer)| {
            slots[..at].iter().any(|other| other.wgpu_buffer() == slot.wgpu_buffer())
        };
        ensure!(
            !slots.iter().enumerate().any(is_repeated),
            "two of the op's tensors lie in one buffer without being views of each other; wrap it once, and take views"
        );
        let pipelines = plan.pipelines(&self.gpu.device.compiler)?;
        self.grow_scratch(plan)?;
        let scratch = if plan.scratch.buffer_bytes(Capacity::default()).next().is_some() {
            self.scratch.clone()
        } else {
            Vec::new()
        };
        let (step, mut commands) = (StepSizes::default(), Vec::new());
        for (dispatch, pipeline) in plan.dispatches.iter().zip(pipelines) {
            let entries = dispatch.bindings.iter().zip(0..).map(|(binding, number)| {
                let buffer = match binding.resource {
                    Resource::StepData => return Ok((number, None, None)),
                    Resource::External(slot) => slots.get(slot).copied(),
                    Resource::Constant(index) => matrix.and_then(|matrix| matrix.buffers.get(index)),
                    Resource::Value(value) => plan.scratch.buffer_of(value).map(|index| &scratch[index]),
                    _ => None,
                };
                let unbound = || Error::Invalid(format!("nothing is bound for {:?}", binding.resource));
                Ok((number, Some(buffer.ok_or_else(unbound)?), None))
            });
            let entries: Vec<Entry> = entries.collect::<Result<_>>()?;
            let group = self.bind(pipeline, &entries)?;
            commands.push((pipeline, group, entries, dispatch.slices(&step, self.budget.most_work())?));
        }
        for (dispatch, (pipeline, group, entries, slices)) in plan.dispatches.iter().zip(commands) {
            let started = self.times.is_some().then(|| self.wait().map(|()| Instant::now())).transpose()?;
            for slice in slices {
                self.start(pipeline, &group, &entries, slice)?;
            }
            if let Some(started) = started.filter(|_| !self.pending.is_empty()) {
                self.wait()?;
                self.times.get_or_insert_default().push((dispatch.label.clone(), started.elapsed()));
            }
            self.dispatches += 1;
        }
        Ok(())
    }

    pub fn dispatch(
        &mut self,
        kernel: &CustomKernel,
        arguments: &[Argument],
        params: &[u32],
        groups: [u32; 3],
    ) -> Result<()> {
        kernel.check(arguments, params, groups)?;
        let entry = |binding: u32| {
            let argument = &arguments[binding as usize];
            (binding, Some(&argument.buffer), Some(argument.bound_bytes()))
        };
        let entries = Vec::from_iter(kernel.interface.slots.iter().map(|slot| entry(slot.binding)));
        let group = self.bind(&kernel.pipeline, &entries)?;
        self.dispatches += 1;
        self.start(&kernel.pipeline, &group, &entries, Slice::new(groups, 0.0, params.iter().copied()))
    }

    /// Hands the device what has gathered, without waiting for it.
    pub fn submit(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return self.ensure_alive();
        }
        if self.gpu.device.faults.strike(Event::DeviceLoss) {
            self.gpu.device.raw.destroy();
        }
        let submitted = self.attempt("starting ops", |queue| {
            let is_dispatch = |command: &Command| matches!(command, Command::Dispatch(..));
            let runs = Vec::from_iter(queue.pending.chunk_by(|a, b| is_dispatch(a) == is_dispatch(b)));
            let (device, fence) = (&queue.gpu.device, &mut queue.fence);
            queue.budget.submitted(queue.pending_work);
            queue.uploads.hand_over(|| {
                let mut submit = |runs: &[&[Command]]| {
                    queue.submissions += 1;
                    let record = |log: &mut _, encoder: &mut _| encode(device, (fence, log), runs, encoder);
                    device.fence_log().submit(device, runs.len(), record)
                };
                let (earlier, last) = runs.split_at((runs.len() - 1) / MAX_RUNS * MAX_RUNS);
                earlier.chunks(MAX_RUNS).try_for_each(|runs| submit(runs).map(drop))?;
                submit(last)
            })
        });
        self.pending.clear();
        self.held.clear();
        self.pending_work = 0.0;
        submitted
    }

    pub fn wait(&mut self) -> Result<()> {
        self.submit()?;
        self.attempt("running ops", Self::finish)
    }

    /// Waits, and drops its references to the caller's buffers.
    pub fn let_go(&mut self) -> Result<()> {
        let waited = self.wait();
        self.bind_groups.clear();
        // Even failed work must have stopped before a buffer is freed.
        drop(self.gpu.device.wait_for(None));
        waited
    }

    /// The same, and frees its own buffers until they are needed again.
    pub fn release(&mut self) -> Result<()> {
        self.let_go()?;
        (self.scratch, self.uploads, self.downloads, self.staging) = Default::default();
        self.let_go()
    }

    fn finish(&mut self) -> Result<()> {
        let start = Instant::now();
        let device = &self.gpu.device;
        device.fence_log().verify(device)?;
        device.wait_for(None)?;
        self.budget.finished(start.elapsed());
        Ok(())
    }

    /// For work whose failure leaves buffers in an unknown state.
    fn attempt(&mut self, what: &str, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.ensure_alive()?;
        let done = self.gpu.device.clone().reporter.guarded(what, || work(self));
        done.map_err(|error| self.failure.insert(Error::DeviceLost(error.to_string())).clone())
    }

    fn grow_scratch(&mut self, plan: &Plan) -> Result<()> {
        for (index, bytes) in plan.scratch.buffer_bytes(Capacity::default()).enumerate() {
            if self.scratch.get(index).is_none_or(|buffer| buffer.bytes() < bytes) {
                // With room to spare, for an input that grows a little at a time.
                let larger =
                    Buffer::new(&self.gpu, bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16)))?;
                self.scratch.splice(index..self.scratch.len().min(index + 1), [larger]);
            }
        }
        Ok(())
    }

    fn bind(&mut self, pipeline: &Pipeline, entries: &[Entry]) -> Result<wgpu::BindGroup> {
        self.ensure_alive()?;
        let buffers =
            entries.iter().flat_map(|&(_, buffer, bytes)| buffer.map(Buffer::id).into_iter().chain(bytes));
        let key = Vec::from_iter([pipeline.id].into_iter().chain(buffers));
        if let Some(group) = self.bind_groups.get(&key) {
            return Ok(group.clone());
        }
        let entries = Vec::from_iter(entries.iter().map(|&(binding, buffer, bytes)| {
            let buffer = buffer.map_or(&self.step_data, Buffer::wgpu_buffer);
            let size = bytes.and_then(wgpu::BufferSize::new);
            wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: 0, size }),
            }
        }));
        let (device, layout) = (&self.gpu.device, &pipeline.layout);
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        let group =
            device.reporter.guarded("binding tensors", || Ok(device.raw.create_bind_group(&descriptor)))?;
        if self.bind_groups.len() == MAX_BIND_GROUPS {
            self.bind_groups.clear();
        }
        Ok(self.bind_groups.entry(key).or_insert(group).clone())
    }

    fn start(
        &mut self,
        pipeline: &Pipeline,
        group: &wgpu::BindGroup,
        entries: &[Entry],
        slice: Slice,
    ) -> Result<()> {
        let work = slice.work + DISPATCH_WORK;
        if self.pending_work > 0.0 && self.pending_work + work > self.budget.most_work() {
            self.submit()?;
        }
        self.pending_work += work;
        self.push(
            Command::Dispatch(pipeline.raw.clone(), group.clone(), slice),
            entries.iter().filter_map(|entry| entry.1),
        );
        Ok(())
    }

    fn push<'a>(&mut self, command: Command, uses: impl IntoIterator<Item = &'a Buffer>) {
        self.pending.push(command);
        self.held.extend(uses.into_iter().cloned());
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // What is still pending may write a buffer that the caller keeps.
        drop(self.let_go());
    }
}

/// Runs of dispatches and of copies alternate. Each of the first is a pass, whose fence the copies after it bring back.
fn encode(
    device: &Device,
    (fence, log): (&mut Fence, &mut FenceLog),
    mut runs: &[&[Command]],
    encoder: &mut wgpu::CommandEncoder,
) {
    while let Some(&first) = runs.first() {
        let has_pass = matches!(first[0], Command::Dispatch(..));
        if has_pass {
            fence.pass(device, encoder, |pass| first.iter().for_each(|command| command.dispatch(pass)));
            fence.advance(0, 1);
            runs = &runs[1..];
        }
        let copies = runs.split_off_first().copied().unwrap_or_default();
        let record =
            |encoder: &mut wgpu::CommandEncoder| copies.iter().for_each(|command| command.copy(encoder));
        log.copies(device, encoder, has_pass.then_some(fence), record);
    }
}

impl Command {
    fn dispatch(&self, pass: &mut wgpu::ComputePass) {
        if let Self::Dispatch(pipeline, group, slice) = self {
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, group, &[]);
            slice.start(pass);
        }
    }

    fn copy(&self, encoder: &mut wgpu::CommandEncoder) {
        match self {
            Self::Copy { from, to, len } => encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *len),
            Self::Zero(buffer) => encoder.clear_buffer(buffer, 0, None),
            Self::Dispatch(..) => {}
        }
    }
}
