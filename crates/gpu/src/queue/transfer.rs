//! Writes, copies and reads buffers, in their turn among the ops.

use pewter_graph::{Result, ensure};

use super::staging::Downloads;
use super::{Buffer, Command, Queue};
use crate::upload::COPY_ALIGNMENT;

impl Queue {
    /// `offset` is a multiple of 4, and the rest of the last word is overwritten too.
    pub fn write(&mut self, buffer: &Buffer, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        self.check_range(buffer, offset, bytes.len())?;
        ensure!(
            offset.is_multiple_of(COPY_ALIGNMENT),
            "a write cannot start at byte {offset}, within a word"
        );
        while !bytes.is_empty() {
            if self.uploads.is_full() {
                self.submit()?;
            }
            let device = &self.gpu.device;
            let staged = device.reporter.guarded("uploading", || self.uploads.stage(device, bytes))?;
            let (to, len) = (
                (buffer.wgpu_buffer().clone(), offset as u64),
                staged.len.next_multiple_of(COPY_ALIGNMENT) as u64,
            );
            self.push(Command::Copy { from: (staged.buffer, staged.offset), to, len }, [buffer]);
            (offset, bytes) = (offset + staged.len, &bytes[staged.len..]);
        }
        Ok(())
    }

    pub fn zero(&mut self, buffer: &Buffer) -> Result<()> {
        self.ensure_alive()?;
        self.push(Command::Zero(buffer.wgpu_buffer().clone()), [buffer]);
        Ok(())
    }

    /// All of `from`, to the start of `to`.
    pub fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        self.check_range(to, 0, from.bytes())?;
        let start = |buffer: &Buffer| (buffer.wgpu_buffer().clone(), 0);
        self.push(Command::Copy { from: start(from), to: start(to), len: from.bytes() as u64 }, [from, to]);
        Ok(())
    }

    /// Waits for all work before it.
    pub fn read(&mut self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        self.check_range(buffer, offset, out.len())?;
        let (skipped, piece_bytes) = (offset % COPY_ALIGNMENT, Downloads::MAX_BYTES - COPY_ALIGNMENT);
        for (piece, start) in out.chunks_mut(piece_bytes).zip((offset - skipped..).step_by(piece_bytes)) {
            let len = (skipped + piece.len()).next_multiple_of(COPY_ALIGNMENT) as u64;
            let staging = self.downloads.with_room(&self.gpu.device, len as usize)?;
            let from = (buffer.wgpu_buffer().clone(), start as u64);
            self.push(Command::Copy { from, to: (staging.clone(), 0), len }, [buffer]);
            self.submit()?;
            self.attempt("reading a tensor", |queue| {
                // A failure shows when the range is asked for.
                staging.map_async(wgpu::MapMode::Read, ..len, drop);
                queue.finish()?;
                let device = &queue.gpu.device;
                let view = staging.get_mapped_range(..len);
                piece.copy_from_slice(
                    &view.map_err(|error| device.reporter.failed("reading a tensor", error))?[skipped..]
                        [..piece.len()],
                );
                staging.unmap();
                device.count(|counters| counters.downloaded_bytes += piece.len() as u64);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn check_range(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<()> {
        let size = buffer.bytes();
        ensure!(
            offset.saturating_add(len) <= size,
            "{len} bytes from byte {offset} pass the end of a buffer of {size}"
        );
        self.ensure_alive()
    }
}
