//! The host's side of one step in flight: a buffer for its description and one for its results.
//! Frames are reused, so an ordinary step allocates neither.

use pewter_graph::Result;
use wgpu::BufferUsages;

use crate::Event;
use crate::device::Device;
use crate::fence::{FENCE_BYTES, Fence};

const MIN_BYTES: usize = 4096;

pub struct Frame {
    upload: wgpu::Buffer,
    readback: wgpu::Buffer,
}

pub struct InFlight {
    frame: Frame,
    submission: wgpu::SubmissionIndex,
    lengths: Vec<usize>,
}

impl Frame {
    /// `spare` if it has room for `words` of step data, a fence and `reads`, or else a new frame.
    pub fn fitting(
        device: &Device,
        spare: Option<Self>,
        words: usize,
        reads: &[(&wgpu::Buffer, usize)],
    ) -> Result<Self> {
        let (up, down) = (4 * words, FENCE_BYTES + reads.iter().map(|read| read.1).sum::<usize>());
        if let Some(frame) =
            spare.filter(|frame| frame.upload.size() >= up as u64 && frame.readback.size() >= down as u64)
        {
            return Ok(frame);
        }
        let up = up.next_power_of_two().max(MIN_BYTES);
        Ok(Self {
            upload: device.buffer("a step", up, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?,
            readback: device.buffer(
                "results",
                down.max(MIN_BYTES),
                BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            )?,
        })
    }

    /// Submission `index` of `count`, around the pass that `record` fills. The first copies `words` words to
    /// `step_data`, and the last brings back the leading bytes of `reads`, and the fence.
    pub fn commands(
        &self,
        (device, fence): (&Device, &Fence),
        (step_data, words): (&wgpu::Buffer, usize),
        (index, count): (usize, usize),
        reads: &[(&wgpu::Buffer, usize)],
        record: impl FnOnce(&mut wgpu::ComputePass),
        resolve_queries: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> wgpu::CommandBuffer {
        let mut encoder = device.encoder();
        if index == 0 && !device.faults.strike(Event::Copies) {
            encoder.copy_buffer_to_buffer(&self.upload, 0, step_data, 0, 4 * words as u64);
        }
        fence.pass(device, &mut encoder, record);
        if index + 1 == count && !device.faults.strike(Event::Copies) {
            resolve_queries(&mut encoder);
            let mut end = FENCE_BYTES as u64;
            for &(buffer, len) in reads.iter().filter(|read| read.1 > 0) {
                encoder.copy_buffer_to_buffer(buffer, 0, &self.readback, end, len as u64);
                end += len as u64;
            }
            // It is last, so that it vouches for the copies before it.
            fence.copy_to(&mut encoder, &self.readback, 0);
        }
        encoder.finish()
    }

    /// Submits what `commands` gives for each index, each before the next is asked for.
    pub fn submit(
        self,
        device: &Device,
        words: &[u32],
        submissions: usize,
        lengths: Vec<usize>,
        mut commands: impl FnMut(&Self, usize) -> wgpu::CommandBuffer,
    ) -> Result<InFlight> {
        let bytes: &[u8] = bytemuck::cast_slice(words);
        let view = self.upload.get_mapped_range_mut(..bytes.len() as u64);
        view.map_err(|error| device.reporter.failed("starting a step", error))?.copy_from_slice(bytes);
        self.upload.unmap();
        let mut submit = |index: usize| device.submit_finished(commands(&self, index));
        (0..submissions - 1).try_for_each(|index| submit(index).map(drop))?;
        let submission = submit(submissions - 1)?;
        let end = (FENCE_BYTES + lengths.iter().sum::<usize>()) as u64;
        device.count(|counters| {
            counters.uploaded_bytes += bytes.len() as u64;
            counters.downloaded_bytes += end;
        });
        // A failure shows when the range is asked for.
        self.upload.map_async(wgpu::MapMode::Write, .., drop);
        self.readback.map_async(wgpu::MapMode::Read, ..end, drop);
        Ok(InFlight { frame: self, submission, lengths })
    }
}

impl InFlight {
    /// Waits for the step, which must leave its fence at `expected`, and returns its reads and the frame for reuse.
    pub fn finish(self, device: &Device, expected: u32) -> Result<(Vec<Vec<u8>>, Frame)> {
        device.wait_for(self.submission)?;
        // Weights, inputs and a grown cache come by submissions of their own.
        device.fence_log().verify(device)?;
        let view =
            self.frame.readback.get_mapped_range(..(FENCE_BYTES + self.lengths.iter().sum::<usize>()) as u64);
        let view = view.map_err(|error| device.reporter.failed("reading results", error))?;
        let (fence, mut rest) = view.split_at(FENCE_BYTES);
        if fence != expected.to_ne_bytes() {
            return Err(device.reporter.dropped_work());
        }
        let reads =
            self.lengths.iter().filter_map(|&len| rest.split_off(..len)).map(<[u8]>::to_vec).collect();
        drop(view);
        self.frame.readback.unmap();
        Ok((reads, self.frame))
    }
}
