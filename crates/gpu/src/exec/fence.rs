//! Proof that submitted work ran.
//!
//! On Metal, wgpu gives each compute pass, and each run of copies between passes, a command buffer of its own, and
//! reports one that the system aborted as finished. So a run of copies ends by writing a new mark, a pass ends by
//! hashing the latest mark into a word on the device, and results come back with that word. Once any work is dropped,
//! it differs for good from what the host has worked out.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use pewter_graph::Result;

use crate::Event;
use crate::compiler::Pipeline;
use crate::device::{Device, lock};
use crate::dispatch::{Binding, Dispatch, Resource, Work};
use crate::lower::Interface;
use crate::shader::Kernel;

pub const FENCE_BYTES: usize = 4;
const MARKS: u32 = 1024;
/// Metal's queue holds 4096 command buffers, and a pass stands for a few. At most twice this many are under way.
pub const MAX_PASSES: usize = 256;

/// A device has one, so that weights which one queue uploads are vouched for in the results of every other.
pub struct Fence {
    hash: wgpu::Buffer,
    /// It also stands in for the step of kernels that have none.
    pub mark: wgpu::Buffer,
    marks: wgpu::Buffer,
    next_mark: AtomicU32,
    pipeline: Pipeline,
    group: wgpu::BindGroup,
    submitted: Mutex<Submitted>,
}

/// The host's own account of the fence.
#[derive(Default)]
struct Submitted {
    hash: u32,
    mark: u32,
    checkpoint: Option<wgpu::SubmissionIndex>,
    passes_since: usize,
}

impl Fence {
    /// Every pass ends with this.
    pub fn dispatch() -> Dispatch {
        let bindings = [("step_data", Resource::StepData, false), ("fence", Resource::External(0), true)];
        let bindings =
            bindings.map(|(name, resource, written)| Binding { name: name.into(), resource, written });
        Dispatch {
            name: "fence".into(),
            label: "fence".into(),
            nodes: 0..0,
            kernel: Kernel::new("fence", &Interface::new(&bindings, "")),
            bindings: bindings.into(),
            params: Vec::new(),
            grid: Box::new(|_| [1; 3]),
            work: Work::Slight,
            least_groups: 1,
        }
    }

    pub fn new(device: &Device) -> Result<Self> {
        let pipeline = device.compiler.pipelines([&Self::dispatch()])?.remove(0);
        let buffer = |bytes| device.storage("a fence", bytes);
        let (hash, mark, marks) = (buffer(FENCE_BYTES)?, buffer(64)?, buffer(4 * MARKS as usize)?);
        let group = device.reporter.guarded("making a fence", || {
            device.queue.write_buffer(&marks, 0, bytemuck::cast_slice(&Vec::from_iter(1..=MARKS)));
            Ok(device.bind_group(&pipeline, [&mark, &hash]))
        })?;
        Ok(Self { hash, mark, marks, next_mark: 0.into(), pipeline, group, submitted: Mutex::default() })
    }

    /// Encodes a run of copies, and gives the mark that it leaves. A pass must follow.
    pub fn copies(
        &self,
        device: &Device,
        encoder: &mut wgpu::CommandEncoder,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> u32 {
        let index = self.next_mark.fetch_add(1, Ordering::Relaxed) % MARKS;
        if !device.faults.strike(Event::Copies) {
            record(encoder);
            encoder.copy_buffer_to_buffer(&self.marks, 4 * u64::from(index), &self.mark, 0, 4);
        }
        index + 1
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

    /// Encodes the copies of results to `readback`, whose first word then gets the hash and so vouches for them too.
    pub fn results(
        &self,
        device: &Device,
        encoder: &mut wgpu::CommandEncoder,
        readback: &wgpu::Buffer,
        record: impl FnOnce(&mut wgpu::CommandEncoder),
    ) {
        if !device.faults.strike(Event::Copies) {
            record(encoder);
            encoder.copy_buffer_to_buffer(&self.hash, 0, readback, 0, FENCE_BYTES as u64);
        }
    }

    /// `passes` has, for each pass of `commands`, the mark of any copies before it. Gives the hash that they must leave.
    pub fn submit(
        &self,
        device: &Device,
        commands: wgpu::CommandBuffer,
        passes: &[Option<u32>],
    ) -> Result<(wgpu::SubmissionIndex, u32)> {
        let mut state = lock(&self.submitted);
        let submission = device.submit(commands)?;
        for mark in passes {
            state.mark = mark.unwrap_or(state.mark);
            state.hash = state.hash.wrapping_mul(1_000_003).wrapping_add(state.mark + 1);
        }
        state.passes_since += passes.len();
        if state.passes_since >= MAX_PASSES {
            state.passes_since = 0;
            state
                .checkpoint
                .replace(submission.clone())
                .map_or(Ok(()), |earlier| device.wait_for(earlier))?;
        }
        Ok((submission, state.hash))
    }
}
