//! The host-visible buffers that uploads pass through. They are few and reused, so that a model is never in host memory
//! as a whole and a step allocates nothing.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pewter_graph::Result;
use rayon::prelude::*;
use wgpu::BufferUsages;

use crate::device::Device;

/// A transfer is cut into pieces of this size.
pub const MAX_BYTES: usize = 16 << 20;
/// For weights that pass through in each step. Between pieces all threads but one are idle, so long ones are a half faster.
const STREAMED_BYTES: usize = 64 << 20;
/// About how much of that one thread takes at a time.
pub const THREAD_BYTES: usize = 1 << 20;
const MIN_BYTES: usize = 64 << 10;
const MAX_IN_FLIGHT: usize = 3;

#[derive(Default)]
pub struct StagingPool {
    /// What the next submission copies from. The last one may have room left.
    filling: Vec<wgpu::Buffer>,
    used: usize,
    in_flight: VecDeque<InFlight>,
    /// No buffer is smaller, and it only grows.
    size: usize,
    pub streams: bool,
}

struct InFlight {
    buffer: wgpu::Buffer,
    submission: wgpu::SubmissionIndex,
    is_mapped: Arc<AtomicBool>,
}

/// Bytes of a staging buffer, which can be written until they are submitted.
pub struct Staged {
    pub buffer: wgpu::Buffer,
    pub range: Range<u64>,
}

pub fn aligned(len: usize) -> usize {
    len.next_multiple_of(wgpu::MAP_ALIGNMENT as usize)
}

impl Staged {
    pub fn view(&self, device: &Device) -> Result<wgpu::BufferViewMut> {
        let view = self.buffer.get_mapped_range_mut(self.range.clone());
        view.map_err(|error| device.reporter.failed("uploading", error))
    }

    pub fn write(&self, device: &Device, bytes: &[u8]) -> Result<()> {
        let mut view = self.view(device)?;
        let mut rest = view.slice(..);
        let shares =
            bytes.chunks(THREAD_BYTES).filter_map(|from| Some((rest.split_off(..from.len())?, from)));
        Vec::from_iter(shares).into_par_iter().for_each(|(mut to, from)| to.copy_from_slice(from));
        Ok(())
    }
}

impl StagingPool {
    pub fn held_bytes(&self) -> u64 {
        self.filling.iter().chain(self.in_flight.iter().map(|one| &one.buffer)).map(wgpu::Buffer::size).sum()
    }

    /// What can be staged before a submission is due.
    pub fn room(&self) -> usize {
        self.most().saturating_sub(self.used)
    }

    fn most(&self) -> usize {
        if self.streams { STREAMED_BYTES } else { MAX_BYTES }
    }

    /// `expected` is about how much will follow, so that buffers need not grow by degrees.
    pub fn stage(&mut self, device: &Device, len: usize, expected: usize) -> Result<Staged> {
        let len = aligned(len);
        if self.filling.is_empty() || self.used + len > self.size {
            let wanted = (self.used + expected.max(len)).next_power_of_two().clamp(MIN_BYTES, self.most());
            let size = self.size.max(wanted).max(len);
            self.in_flight.retain(|one| one.buffer.size() >= size as u64);
            let buffer = self.free_buffer(device, size)?;
            self.filling.push(buffer);
            (self.size, self.used) = (size, 0);
        }
        self.used += len;
        let buffer = self.filling[self.filling.len() - 1].clone();
        Ok(Staged { buffer, range: (self.used - len) as u64..self.used as u64 })
    }

    fn free_buffer(&mut self, device: &Device, size: usize) -> Result<wgpu::Buffer> {
        let is_full = self.in_flight.len() >= MAX_IN_FLIGHT;
        let is_mapped = |one: &InFlight| one.is_mapped.load(Ordering::Acquire);
        match self.in_flight.pop_front_if(|oldest| is_full || is_mapped(oldest)) {
            Some(oldest) if is_mapped(&oldest) => Ok(oldest.buffer),
            Some(oldest) => device.wait_for(oldest.submission).map(|()| oldest.buffer),
            None => device.buffer("staging", size, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC),
        }
    }

    /// Makes the submission that copies from what has been staged.
    pub fn hand_over<T>(
        &mut self,
        submit: impl FnOnce() -> Result<(wgpu::SubmissionIndex, T)>,
    ) -> Result<(wgpu::SubmissionIndex, T)> {
        let mut filled = std::mem::take(&mut self.filling);
        self.used = 0;
        filled.iter().for_each(wgpu::Buffer::unmap);
        let submitted = submit()?;
        if let Some(buffer) = filled.pop() {
            let is_mapped = Arc::new(AtomicBool::new(false));
            let flag = is_mapped.clone();
            // A failure shows when the range is asked for.
            buffer.map_async(wgpu::MapMode::Write, .., move |_| flag.store(true, Ordering::Release));
            self.in_flight.push_back(InFlight { buffer, submission: submitted.0.clone(), is_mapped });
        }
        Ok(submitted)
    }
}
