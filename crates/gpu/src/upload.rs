//! Fills device buffers through a small ring of staging buffers, so that a model is never in host
//! memory as a whole.

use std::collections::VecDeque;

use pewter_graph::Result;

use crate::device::Device;

pub const STAGING_BYTES: usize = 16 << 20;
const STAGING_BUFFERS: usize = 3;
pub const COPY_ALIGNMENT: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

/// Submits what `fill` writes, which is about `bytes` in all.
pub fn upload(device: &Device, bytes: usize, fill: impl FnOnce(&mut Ring) -> Result<()>) -> Result<()> {
    let size = bytes.clamp(4096, STAGING_BYTES).next_multiple_of(16);
    device.reporter.guarded("uploading", || {
        let mut ring = Ring { device, size, filling: None, in_flight: VecDeque::new() };
        fill(&mut ring)?;
        ring.flush()
    })
}

pub struct Ring<'a> {
    device: &'a Device,
    size: usize,
    filling: Option<Filling>,
    in_flight: VecDeque<(wgpu::Buffer, wgpu::SubmissionIndex)>,
}

struct Filling {
    staging: wgpu::Buffer,
    encoder: wgpu::CommandEncoder,
    used: usize,
}

impl Ring<'_> {
    /// `offset` is a multiple of 4. The rest of the last word is overwritten too.
    pub fn write(&mut self, buffer: &wgpu::Buffer, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        self.device.count(|counters| counters.uploaded_bytes += bytes.len() as u64);
        while !bytes.is_empty() {
            let mut filling = match self.filling.take() {
                Some(filling) => filling,
                None => Filling { staging: self.free_staging()?, encoder: self.device.encoder(), used: 0 },
            };
            let (now, later) = bytes.split_at(bytes.len().min(self.size - filling.used));
            let (start, len) = (filling.used as u64, now.len().next_multiple_of(COPY_ALIGNMENT) as u64);
            let view = filling.staging.get_mapped_range_mut(start..start + len);
            view.map_err(|error| self.device.reporter.failed("uploading", error))?
                .slice(..now.len())
                .copy_from_slice(now);
            filling.encoder.copy_buffer_to_buffer(&filling.staging, start, buffer, offset as u64, len);
            filling.used = (filling.used + now.len()).next_multiple_of(wgpu::MAP_ALIGNMENT as usize);
            let full = filling.used == self.size;
            self.filling = Some(filling);
            if full {
                self.flush()?;
            }
            (offset, bytes) = (offset + now.len(), later);
        }
        Ok(())
    }

    fn free_staging(&mut self) -> Result<wgpu::Buffer> {
        let full = self.in_flight.len() == STAGING_BUFFERS;
        match self.in_flight.pop_front_if(|_| full) {
            Some((staging, submission)) => self.device.wait_for(submission).map(|()| staging),
            None => self.device.buffer(
                "staging",
                self.size,
                wgpu::BufferUsages::MAP_WRITE | wgpu::BufferUsages::COPY_SRC,
            ),
        }
    }

    fn flush(&mut self) -> Result<()> {
        if let Some(Filling { staging, encoder, .. }) = self.filling.take() {
            staging.unmap();
            let submission = self.device.submit(encoder)?;
            // A failure shows when the range is asked for.
            staging.map_async(wgpu::MapMode::Write, .., drop);
            self.in_flight.push_back((staging, submission));
        }
        Ok(())
    }
}
