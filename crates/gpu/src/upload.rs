//! Fills device buffers through a small ring of staging buffers, so that a model is never in host
//! memory as a whole.

use std::collections::VecDeque;

use pewter_graph::{Result, Weight};
use rayon::prelude::*;

use crate::device::Device;
use crate::dispatch::Constant;
use crate::layout::Layout;

const STAGING_BYTES: usize = 16 << 20;
const STAGING_BUFFERS: usize = 3;
/// About how much of a matrix one thread reads and repacks at a time.
const PIECE_BYTES: usize = 1 << 20;
const COPY_ALIGNMENT: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

pub fn upload_constants(device: &Device, constants: &[Constant]) -> Result<Vec<wgpu::Buffer>> {
    let bytes = |constant: &Constant| match constant {
        Constant::Matrix { weight, origin, .. } => origin + weight.bytes().len(),
        Constant::Words(words) => 4 * words.len(),
    };
    let buffers: Vec<_> =
        constants.iter().map(|constant| device.storage("weights", bytes(constant))).collect::<Result<_>>()?;
    upload(device, constants.iter().map(bytes).sum(), |ring| {
        for (constant, buffer) in constants.iter().zip(&buffers) {
            match constant {
                Constant::Matrix { weight, layout, origin, .. } => {
                    upload_matrix(ring, buffer, weight, layout, *origin)?
                }
                Constant::Words(words) => ring.write(buffer, 0, bytemuck::cast_slice(words))?,
            }
        }
        Ok(())
    })?;
    Ok(buffers)
}

/// Submits what `fill` writes, which is about `bytes` in all.
pub fn upload(device: &Device, bytes: usize, fill: impl FnOnce(&mut Ring) -> Result<()>) -> Result<()> {
    let size = bytes.clamp(4096, STAGING_BYTES).next_multiple_of(16);
    device.guarded("uploading", || {
        let mut ring = Ring { device, size, filling: None, in_flight: VecDeque::new() };
        fill(&mut ring)?;
        ring.flush()
    })
}

fn upload_matrix(
    ring: &mut Ring,
    buffer: &wgpu::Buffer,
    weight: &Weight,
    layout: &Layout,
    origin: usize,
) -> Result<()> {
    let row_bytes = weight.row_bytes();
    // An even number of rows is a whole number of words in each plane.
    let piece_rows = PIECE_BYTES.div_ceil(row_bytes).next_multiple_of(2);
    let starts: Vec<usize> = (0..weight.rows()).step_by(piece_rows).collect();
    // The bytes of the last word begun, when the matrix does not start on a word.
    let mut carried = vec![0; origin % COPY_ALIGNMENT];
    for batch in starts.chunks(STAGING_BYTES / PIECE_BYTES) {
        let read = |&first: &usize| {
            let mut bytes = vec![0; piece_rows.min(weight.rows() - first) * row_bytes];
            weight.read_rows(first, &mut bytes)?;
            Ok(if layout.reorders() { layout.split(&bytes) } else { [bytes, Vec::new()] })
        };
        let pieces: Vec<[Vec<u8>; 2]> = batch.par_iter().map(read).collect::<Result<_>>()?;
        for (&first, [mut main, narrow]) in batch.iter().zip(pieces) {
            if layout.reorders() {
                let [wide_at, narrow_at] = layout.row_offsets(first);
                ring.write(buffer, wide_at, &main)?;
                ring.write(buffer, narrow_at, &narrow)?;
            } else {
                let at = origin + first * row_bytes - carried.len();
                main.splice(0..0, carried.drain(..));
                ring.write(buffer, at, &main)?;
                carried = main.split_off(main.len() - main.len() % COPY_ALIGNMENT);
            }
        }
    }
    Ok(())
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
        while !bytes.is_empty() {
            let mut filling = match self.filling.take() {
                Some(filling) => filling,
                None => Filling { staging: self.free_staging()?, encoder: self.device.encoder(), used: 0 },
            };
            let (now, later) = bytes.split_at(bytes.len().min(self.size - filling.used));
            let (start, len) = (filling.used as u64, now.len().next_multiple_of(COPY_ALIGNMENT) as u64);
            let view = filling.staging.get_mapped_range_mut(start..start + len);
            view.map_err(|error| self.device.failed("uploading", error))?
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
