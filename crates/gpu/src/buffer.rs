//! Device memory that the host can write and read at any byte, in pieces of bounded size.

use std::sync::Arc;

use pewter_graph::{Result, ensure};
use wgpu::BufferUsages;

use crate::Gpu;
use crate::device::Device;
use crate::upload::{COPY_ALIGNMENT, STAGING_BYTES, upload};

/// It starts as zeros.
pub struct Buffer {
    device: Arc<Device>,
    raw: wgpu::Buffer,
    len: usize,
}

impl Buffer {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        Ok(Self { raw: gpu.device.storage("a buffer", len)?, device: gpu.device.clone(), len })
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check(offset, bytes.len())?;
        // A GPU copies whole words, so a word that is only partly written is read first.
        let (head, rest) = bytes.split_at(bytes.len().min(offset.next_multiple_of(COPY_ALIGNMENT) - offset));
        let (body, tail) = rest.split_at(rest.len() - rest.len() % COPY_ALIGNMENT);
        let mut edges = Vec::new();
        for (at, part) in [(offset, head), (offset + head.len() + body.len(), tail)] {
            if !part.is_empty() {
                let (start, mut word) = (at - at % COPY_ALIGNMENT, [0; COPY_ALIGNMENT]);
                self.download(start, &mut word)?;
                word[at - start..][..part.len()].copy_from_slice(part);
                edges.push((start, word));
            }
        }
        upload(&self.device, bytes.len(), |ring| {
            edges.iter().try_for_each(|(start, word)| ring.write(&self.raw, *start, word))?;
            ring.write(&self.raw, offset + head.len(), body)
        })
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.check(offset, out.len())?;
        self.download(offset, out)
    }

    fn check(&self, offset: usize, len: usize) -> Result<()> {
        ensure!(
            offset.saturating_add(len) <= self.len,
            "{len} bytes from byte {offset} pass the end of a buffer of {}",
            self.len
        );
        Ok(())
    }

    fn download(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let Self { device, .. } = self;
        let skipped = offset % COPY_ALIGNMENT;
        let size = out.len().min(STAGING_BYTES) + 2 * COPY_ALIGNMENT;
        let staging = device.buffer("staging", size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        device.count(|counters| counters.downloaded_bytes += out.len() as u64);
        let starts = (offset - skipped..).step_by(STAGING_BYTES);
        device.reporter.guarded("reading a buffer", || {
            for (piece, start) in out.chunks_mut(STAGING_BYTES).zip(starts) {
                let len = (skipped + piece.len()).next_multiple_of(COPY_ALIGNMENT) as u64;
                let mut encoder = device.encoder();
                encoder.copy_buffer_to_buffer(&self.raw, start as u64, &staging, 0, len);
                let submission = device.submit(encoder)?;
                // A failure shows when the range is asked for.
                staging.map_async(wgpu::MapMode::Read, ..len, drop);
                device.wait_for(submission)?;
                let view = staging
                    .get_mapped_range(..len)
                    .map_err(|error| device.reporter.failed("reading a buffer", error))?;
                piece.copy_from_slice(&view[skipped..][..piece.len()]);
                drop(view);
                staging.unmap();
            }
            Ok(())
        })
    }
}
