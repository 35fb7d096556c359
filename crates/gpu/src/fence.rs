//! Proof that submitted work ran.
//!
//! On Metal, wgpu gives each compute pass, and each run of copies between passes, a command buffer of its own, and
//! reports one that the system aborted as finished. So each of them ends by writing something that the host checks.

use std::collections::BTreeMap;

use minijinja::{Value, context};
use pewter_graph::{PAGE_TOKENS, Result};
use wgpu::BufferUsages;

use crate::Event;
use crate::compiler::Pipeline;
use crate::device::Device;
use crate::dispatch::{Binding, Dispatch, Resource, Work};
use crate::shader::Kernel;

pub const FENCE_BYTES: usize = 4;

/// A word on the device, to which the last dispatch of each pass adds one more than the step's serial number. The
/// sum falls short for good if a pass is dropped, or the upload that brought its serial number.
pub struct Fence {
    sum: wgpu::Buffer,
    pipeline: Pipeline,
    group: wgpu::BindGroup,
    expected: u32,
}

impl Fence {
    /// Every program and queue runs this beside its graph's own dispatches.
    pub fn dispatch() -> Dispatch {
        let bindings = [("step_data", Resource::StepData, false), ("fence", Resource::External(0), true)];
        let slots =
            (bindings.iter().zip(0..)).map(|(&(name, _, written), slot)| (name, context! { slot, written }));
        let constants =
            context! { bindings => Value::from(BTreeMap::from_iter(slots)), page_tokens => PAGE_TOKENS };
        Dispatch {
            name: "fence".into(),
            label: "fence".into(),
            nodes: 0..0,
            kernel: Kernel { template: "fence", constants },
            bindings: bindings
                .map(|(name, resource, written)| Binding { name: name.into(), resource, written })
                .into(),
            params: Vec::new(),
            grid: Box::new(|_| [1; 3]),
            work: Work::Slight,
            least_groups: 1,
        }
    }

    pub fn new(device: &Device, step_data: &wgpu::Buffer) -> Result<Self> {
        let pipeline = device.compiler.pipelines([&Self::dispatch()])?.remove(0);
        let sum = device.storage("a fence", FENCE_BYTES)?;
        let bind = || Ok(device.bind_group(&pipeline, [step_data, &sum]));
        Ok(Self { group: device.reporter.guarded("making a fence", bind)?, sum, pipeline, expected: 0 })
    }

    /// Takes its serial numbers from another buffer.
    pub fn rebind(&mut self, device: &Device, step_data: &wgpu::Buffer) {
        self.group = device.bind_group(&self.pipeline, [step_data, &self.sum]);
    }

    /// Encodes a compute pass of what `record` adds, and then the fence's dispatch. Metal runs them in that order.
    /// Vulkan need not, but it reports an aborted pass itself.
    pub fn pass(
        &self,
        device: &Device,
        encoder: &mut wgpu::CommandEncoder,
        record: impl FnOnce(&mut wgpu::ComputePass),
    ) {
        if device.faults.strike(Event::Pass) {
            return;
        }
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
        record(&mut pass);
        pass.set_pipeline(&self.pipeline.raw);
        pass.set_bind_group(0, &self.group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// Counts passes of the step with this serial number, and gives the sum that they must leave.
    pub fn advance(&mut self, serial: u32, passes: usize) -> u32 {
        self.expected = self.expected.wrapping_add(serial.wrapping_add(1).wrapping_mul(passes as u32));
        self.expected
    }

    pub fn copy_to(&self, encoder: &mut wgpu::CommandEncoder, buffer: &wgpu::Buffer, offset: usize) {
        encoder.copy_buffer_to_buffer(&self.sum, 0, buffer, offset as u64, FENCE_BYTES as u64);
    }
}

/// The host's view of work that brings back no results of its own. Each run of copies ends by writing the next
/// entry, with a word that is not there yet.
pub struct FenceLog {
    marks: wgpu::Buffer,
    entries: wgpu::Buffer,
    /// What the entries held when they were last read.
    known: Vec<u32>,
    /// What the leading entries will hold, and the submission that writes the last of them.
    expected: Vec<u32>,
    last: Option<wgpu::SubmissionIndex>,
}

impl FenceLog {
    /// It also bounds the work under way. Metal's queue holds 4096 command buffers, and an entry stands for a few.
    pub const ENTRIES: usize = 512;
    /// Far from the sums of a young fence.
    const MARKS: [u32; 2] = [u32::MAX, u32::MAX - 1];

    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        let buffer = |words: usize, usage: BufferUsages| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: Some("the fence log"),
                size: (FENCE_BYTES * words) as u64,
                usage: usage | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            })
        };
        let marks = buffer(Self::MARKS.len(), BufferUsages::COPY_SRC);
        queue.write_buffer(&marks, 0, bytemuck::cast_slice(&Self::MARKS));
        let entries = buffer(Self::ENTRIES, BufferUsages::MAP_READ);
        Self { marks, entries, known: vec![0; Self::ENTRIES], expected: Vec::new(), last: None }
    }

    /// Submits what `record` encodes, which may write up to `entries` entries.
    pub fn submit(
        &mut self,
        device: &Device,
        entries: usize,
        record: impl FnOnce(&mut Self, &mut wgpu::CommandEncoder),
    ) -> Result<wgpu::SubmissionIndex> {
        if self.expected.len() + entries > Self::ENTRIES {
            self.verify(device)?;
        }
        let (before, mut encoder) = (self.expected.len(), device.encoder());
        record(self, &mut encoder);
        let submission =
            device.submit_finished(encoder.finish()).inspect_err(|_| self.expected.truncate(before))?;
        Ok(self.last.insert(submission).clone())
    }

    /// Encodes a run of copies and its entry. With a `fence` that has advanced since its last entry, the entry is
    /// its sum, and so vouches for its passes too.
    pub fn copies(
        &mut self,
        device: &Device,
        encoder: &mut wgpu::CommandEncoder,
        fence: Option<&Fence>,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) {
        let entry = self.expected.len();
        let mark = usize::from(self.known[entry] == Self::MARKS[0]);
        self.expected.push(fence.map_or(Self::MARKS[mark], |fence| fence.expected));
        if device.faults.strike(Event::Copies) {
            return;
        }
        record(encoder);
        let [from, to, len] = [mark, entry, 1].map(|words| (FENCE_BYTES * words) as u64);
        match fence {
            Some(fence) => fence.copy_to(encoder, &self.entries, to as usize),
            None => encoder.copy_buffer_to_buffer(&self.marks, from, &self.entries, to, len),
        }
    }

    /// Waits for the entries that have been submitted, and fails unless all were written.
    pub fn verify(&mut self, device: &Device) -> Result<()> {
        let Some(last) = self.last.take() else { return Ok(()) };
        let expected = std::mem::take(&mut self.expected);
        // A failure shows when the range is asked for.
        self.entries.map_async(wgpu::MapMode::Read, .., drop);
        device.wait_for(last)?;
        let view = self.entries.get_mapped_range(..);
        self.known = bytemuck::pod_collect_to_vec(
            &view.map_err(|error| device.reporter.failed("checking its work", error))?,
        );
        self.entries.unmap();
        if self.known.starts_with(&expected) { Ok(()) } else { Err(device.reporter.dropped_work()) }
    }
}
