//! Fills device buffers through a small ring of staging buffers, so that a model is never in host
//! memory as a whole.

use std::collections::VecDeque;
use std::ops::Range;

use pewter_graph::Result;
use rayon::prelude::*;

use crate::device::Device;

pub const STAGING_BYTES: usize = 16 << 20;
const STAGING_BUFFERS: usize = 3;
pub const COPY_ALIGNMENT: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

/// A smaller upload makes a staging buffer of its own size, which is quick.
const MIN_POOLED_BYTES: usize = 4 << 20;

/// Staging buffers of the full size, kept between uploads, since making one takes longer than filling it.
#[derive(Default)]
pub struct StagingPool(VecDeque<(wgpu::Buffer, wgpu::SubmissionIndex)>);

impl StagingPool {
    pub fn held_bytes(&self) -> u64 {
        (self.0.len() * STAGING_BYTES) as u64
    }
}

/// Submits what `fill` writes, which is about `bytes` in all.
pub fn upload(
    device: &Device,
    bytes: usize,
    staging: &mut StagingPool,
    fill: impl FnOnce(&mut Ring) -> Result<()>,
) -> Result<()> {
    let (size, in_flight) = match bytes {
        MIN_POOLED_BYTES.. => (STAGING_BYTES, &mut staging.0),
        _ => ((bytes + 4096).next_multiple_of(16), &mut VecDeque::new()),
    };
    device.reporter.guarded("uploading", || {
        let mut ring = Ring { device, size, filling: None, in_flight };
        fill(&mut ring)?;
        ring.flush()
    })
}

/// Where in a buffer the two runs of a piece go. Each starts on a word, and the second may be empty.
pub type Places = [Range<usize>; 2];

fn staged_len(place: &Range<usize>) -> usize {
    place.len().next_multiple_of(wgpu::MAP_ALIGNMENT as usize)
}

pub struct Ring<'a> {
    device: &'a Device,
    size: usize,
    filling: Option<Filling>,
    in_flight: &'a mut VecDeque<(wgpu::Buffer, wgpu::SubmissionIndex)>,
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
            let mut filling = self.take_filling()?;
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

    /// Writes what `make` gives for each of `pieces`, on as many threads as a staging buffer has pieces.
    pub fn write_pieces(
        &mut self,
        buffer: &wgpu::Buffer,
        mut pieces: &[Places],
        make: impl Fn(&Places) -> Result<[Vec<u8>; 2]> + Sync,
    ) -> Result<()> {
        while let Some(first) = pieces.first() {
            let mut end = self.filling.as_ref().map_or(0, |filling| filling.used);
            let fits = |places: &&Places| {
                end += places.iter().map(staged_len).sum::<usize>();
                end <= self.size
            };
            let count = pieces.iter().take_while(fits).count();
            if count > 0 {
                self.stage(buffer, &pieces[..count], &make)?;
                pieces = &pieces[count..];
            } else if self.filling.is_some() {
                self.flush()?;
            } else {
                for (place, bytes) in first.iter().zip(make(first)?) {
                    self.write(buffer, place.start, &bytes)?;
                }
                pieces = &pieces[1..];
            }
        }
        Ok(())
    }

    /// The pieces fit in the rest of the staging buffer.
    fn stage(
        &mut self,
        buffer: &wgpu::Buffer,
        pieces: &[Places],
        make: &(impl Fn(&Places) -> Result<[Vec<u8>; 2]> + Sync),
    ) -> Result<()> {
        let mut filling = self.take_filling()?;
        let view = filling.staging.get_mapped_range_mut(filling.used as u64..);
        let mut view = view.map_err(|error| self.device.reporter.failed("uploading", error))?;
        let (mut rest, mut shares) = (view.slice(..), Vec::new());
        for places in pieces {
            shares.push(places.each_ref().map(|place| {
                let share;
                (share, rest) = std::mem::take(&mut rest).split_at(staged_len(place));
                share
            }));
        }
        pieces.par_iter().zip(shares).try_for_each(|(places, shares)| -> Result<()> {
            for (bytes, share) in make(places)?.iter().zip(shares) {
                share.into_slice(..bytes.len()).copy_from_slice(bytes);
            }
            Ok(())
        })?;
        drop(view);
        for place in pieces.iter().flatten().filter(|place| !place.is_empty()) {
            let (from, len) = (filling.used as u64, place.len().next_multiple_of(COPY_ALIGNMENT) as u64);
            filling.encoder.copy_buffer_to_buffer(&filling.staging, from, buffer, place.start as u64, len);
            filling.used += staged_len(place);
            self.device.count(|counters| counters.uploaded_bytes += place.len() as u64);
        }
        let full = filling.used == self.size;
        self.filling = Some(filling);
        if full { self.flush() } else { Ok(()) }
    }

    fn take_filling(&mut self) -> Result<Filling> {
        match self.filling.take() {
            Some(filling) => Ok(filling),
            None => Ok(Filling { staging: self.free_staging()?, encoder: self.device.encoder(), used: 0 }),
        }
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
            let submission = self.device.submit_copies(encoder)?;
            // A failure shows when the range is asked for.
            staging.map_async(wgpu::MapMode::Write, .., drop);
            self.in_flight.push_back((staging, submission));
        }
        Ok(())
    }
}
