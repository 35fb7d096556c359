//! The host-visible buffers that a queue's transfers pass through. They are made once and reused.

use pewter_graph::Result;
use wgpu::BufferUsages;

use crate::device::Device;
use crate::upload::{COPY_ALIGNMENT, STAGING_BYTES};

const CHUNKS: usize = 4;
const CHUNK_BYTES: usize = 4 << 20;

/// A ring of chunks. A submission takes those that were written since the one before.
#[derive(Default)]
pub struct Uploads {
    /// Each with the submission that last took it.
    chunks: Vec<(wgpu::Buffer, Option<wgpu::SubmissionIndex>)>,
    first: usize,
    /// Bytes written, from the start of chunk `first`.
    used: usize,
}

/// Bytes that are ready to be copied.
pub struct Staged {
    pub buffer: wgpu::Buffer,
    pub offset: u64,
    pub len: usize,
}

impl Uploads {
    pub fn is_full(&self) -> bool {
        self.used == CHUNKS * CHUNK_BYTES
    }

    pub fn held_bytes(&self) -> u64 {
        (self.chunks.len() * CHUNK_BYTES) as u64
    }

    /// Takes as many of `bytes` as fit in one chunk. It must not be full.
    pub fn stage(&mut self, device: &Device, bytes: &[u8]) -> Result<Staged> {
        while self.chunks.len() < CHUNKS {
            let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            self.chunks.push((device.buffer("staging", CHUNK_BYTES, usage)?, None));
        }
        let (buffer, taken) = &mut self.chunks[(self.first + self.used / CHUNK_BYTES) % CHUNKS];
        if let Some(submission) = taken.take() {
            device.wait_for(submission)?;
        }
        let offset = self.used % CHUNK_BYTES;
        let len = bytes.len().min(CHUNK_BYTES - offset);
        let view = buffer
            .get_mapped_range_mut(offset as u64..(offset + len).next_multiple_of(COPY_ALIGNMENT) as u64);
        view.map_err(|error| device.reporter.failed("uploading", error))?
            .slice(..len)
            .copy_from_slice(&bytes[..len]);
        self.used += len.next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
        device.count(|counters| counters.uploaded_bytes += len as u64);
        Ok(Staged { buffer: buffer.clone(), offset: offset as u64, len })
    }

    /// Makes the submission that copies from the written chunks.
    pub fn hand_over(&mut self, submit: impl FnOnce() -> Result<wgpu::SubmissionIndex>) -> Result<()> {
        let written = (self.first..self.first + self.used.div_ceil(CHUNK_BYTES)).map(|index| index % CHUNKS);
        written.clone().for_each(|index| self.chunks[index].0.unmap());
        let submission = submit()?;
        for index in written {
            // A failure shows when the range is asked for.
            self.chunks[index].0.map_async(wgpu::MapMode::Write, .., drop);
            self.chunks[index].1 = Some(submission.clone());
            self.first = (index + 1) % CHUNKS;
        }
        self.used = 0;
        Ok(())
    }
}

/// Grows to the largest read, up to a bound.
#[derive(Default)]
pub struct Downloads(Option<wgpu::Buffer>);

impl Downloads {
    pub const MAX_BYTES: usize = STAGING_BYTES;

    pub fn held_bytes(&self) -> u64 {
        self.0.as_ref().map_or(0, wgpu::Buffer::size)
    }

    pub fn with_room(&mut self, device: &Device, bytes: usize) -> Result<wgpu::Buffer> {
        match &self.0 {
            Some(buffer) if buffer.size() >= bytes as u64 => Ok(buffer.clone()),
            _ => {
                let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
                let buffer = device.buffer("staging", bytes.next_power_of_two().max(64 << 10), usage)?;
                Ok(self.0.insert(buffer).clone())
            }
        }
    }
}
