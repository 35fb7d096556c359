//! Runs one op at a time over buffers that the caller owns.

use std::collections::HashMap;

use pewter_graph::{Capacity, Error, Result, ensure};

use super::{Argument, Buffer, CustomKernel, Pinned, Plan, Queue};
use crate::compiler::Pipeline;
use crate::dispatch::{Resource, Slice};
use crate::step_data::StepSizes;

/// Those of freed buffers are never asked for again, so the cache starts afresh at this size.
const MAX_BIND_GROUPS: usize = 16 << 10;

#[derive(Default)]
pub(super) struct Eager {
    /// By pipeline, and then by each buffer and its bound size.
    bind_groups: HashMap<Vec<u64>, wgpu::BindGroup>,
    /// By the index in a plan's memory. Ops run in order, so they can all share these.
    scratch: Vec<Buffer>,
    dispatches: u64,
}

/// A binding's number, its buffer, and its size unless it is the whole. The step data has no buffer.
type Entry<'a> = (u32, Option<&'a Buffer>, Option<u64>);

impl Eager {
    pub fn scratch_bytes(&self) -> u64 {
        self.scratch.iter().map(|buffer| buffer.bytes() as u64).sum()
    }

    pub fn forget_bindings(&mut self) {
        self.bind_groups.clear();
    }

    pub fn free_scratch(&mut self) {
        self.scratch.clear();
    }
}

impl Queue {
    /// The kernels that [`Queue::run`] and [`Queue::dispatch`] have started.
    pub fn dispatches(&self) -> u64 {
        self.eager.dispatches
    }

    /// Each of the plan's external tensors lies within the buffer of its slot, and `weights` are of the types and
    /// shapes of its own. If this fails for lack of memory, nothing was queued.
    pub fn run(&mut self, plan: &Plan, slots: &[&Buffer], weights: Option<&Pinned>) -> Result<()> {
        // wgpu would refuse the whole submission.
        let is_repeated = |(at, slot): (usize, &&Buffer)| {
            slots[..at].iter().any(|other| other.wgpu_buffer() == slot.wgpu_buffer())
        };
        ensure!(
            !slots.iter().enumerate().any(is_repeated),
            "two of the op's tensors lie in one buffer without being views of each other; wrap it once, and take views"
        );
        let (pipelines, scratch) = (plan.pipelines(&self.device.compiler)?, self.scratch_for(plan)?);
        let (step, mut commands) = (StepSizes::default(), Vec::new());
        for (dispatch, pipeline) in plan.dispatches.iter().zip(pipelines) {
            let entries = dispatch.bindings.iter().zip(0..).map(|(binding, number)| {
                let buffer = match binding.resource {
                    Resource::StepData => return Ok((number, None, None)),
                    Resource::External(slot) => slots.get(slot).copied(),
                    Resource::Constant(index) => weights.and_then(|weights| weights.buffer(index)),
                    Resource::Value(value) => plan.footprint.plan.buffer_of(value).map(|at| &scratch[at]),
                    _ => None,
                };
                let unbound = || Error::Invalid(format!("nothing is bound for {:?}", binding.resource));
                Ok((number, Some(buffer.ok_or_else(unbound)?), None))
            });
            let entries: Vec<Entry> = entries.collect::<Result<_>>()?;
            let group = self.bind(pipeline, &entries)?;
            commands.push((pipeline, group, entries, dispatch.slices(&step, self.most_work)?));
        }
        commands
            .into_iter()
            .try_for_each(|(pipeline, group, entries, slices)| self.start(pipeline, &group, &entries, slices))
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
        self.start(&kernel.pipeline, &group, &entries, [Slice::new(groups, 0.0, params.iter().copied())])
    }

    fn scratch_for(&mut self, plan: &Plan) -> Result<Vec<Buffer>> {
        let (scratch, mut buffers) = (&mut self.eager.scratch, Vec::new());
        for (index, bytes) in plan.footprint.plan.buffer_bytes(Capacity::default()).enumerate() {
            if scratch.get(index).is_none_or(|buffer| buffer.bytes() < bytes) {
                // With room to spare, for an input that grows a little at a time.
                let bytes = bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(16));
                scratch.splice(index..scratch.len().min(index + 1), [Buffer::on(&self.device, bytes)?]);
            }
            buffers.push(scratch[index].clone());
        }
        Ok(buffers)
    }

    fn bind(&mut self, pipeline: &Pipeline, entries: &[Entry]) -> Result<wgpu::BindGroup> {
        self.ensure_alive()?;
        let buffers =
            entries.iter().flat_map(|&(_, buffer, bytes)| buffer.map(Buffer::id).into_iter().chain(bytes));
        let (key, known) =
            (Vec::from_iter([pipeline.id].into_iter().chain(buffers)), &mut self.eager.bind_groups);
        if let Some(group) = known.get(&key) {
            return Ok(group.clone());
        }
        let entries = Vec::from_iter(entries.iter().map(|&(binding, buffer, bytes)| {
            let buffer = buffer.map_or(&self.fence.mark, Buffer::wgpu_buffer);
            let size = bytes.and_then(wgpu::BufferSize::new);
            wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: 0, size }),
            }
        }));
        let (device, layout) = (&self.device, &pipeline.layout);
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout, entries: &entries };
        let group =
            device.reporter.guarded("binding tensors", || Ok(device.raw.create_bind_group(&descriptor)))?;
        if known.len() == MAX_BIND_GROUPS {
            known.clear();
        }
        Ok(known.entry(key).or_insert(group).clone())
    }

    fn start(
        &mut self,
        pipeline: &Pipeline,
        group: &wgpu::BindGroup,
        entries: &[Entry],
        slices: impl IntoIterator<Item = Slice>,
    ) -> Result<()> {
        self.eager.dispatches += 1;
        for slice in slices {
            self.dispatch_slice(&pipeline.raw, group, slice)?;
            self.held.extend(entries.iter().filter_map(|entry| entry.1).cloned());
        }
        Ok(())
    }
}
