//! Gathers dispatches and transfers, cuts them into submissions, and brings results back with proof that all of it ran.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use pewter_graph::{Error, Result, ensure};
use rayon::prelude::*;
use wgpu::{BufferUsages, WriteOnly};

use super::Buffer;
use super::eager::Eager;
use super::fence::{FENCE_BYTES, Fence, MAX_PASSES};
use super::staging::{self, Staged, StagingPool, THREAD_BYTES};
use crate::Event;
use crate::device::Device;
use crate::dispatch::Slice;

const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;
/// A dispatch takes at least as long as this many multiplications on a slow GPU.
const DISPATCH_WORK: f64 = 1e5;
const MIN_READBACK_BYTES: usize = 4096;
/// A piece of a long read, which fills a buffer of 8 MiB with the fence's word and its own ragged ends.
const READ_BYTES: usize = (8 << 20) - 4 * WORD;

/// Work gathers until [`Queue::submit`], a read, or until it would make a submission too long.
pub struct Queue {
    pending: Vec<Command>,
    pending_work: f64,
    pending_passes: usize,
    /// What pending commands use. Once they are submitted, wgpu keeps it.
    pub(super) held: Vec<Buffer>,
    /// Submissions wait here while it is present.
    deferred: Option<Vec<Encoded>>,
    /// The tokens of the step that is being queued, and what one of its submissions may do.
    tokens: usize,
    pub(super) most_work: f64,
    /// When work was first submitted since the last ticket, and how much by now.
    busy: Option<(Instant, f64)>,
    staging: StagingPool,
    spare_readbacks: Vec<wgpu::Buffer>,
    /// Those that a layer has passed through, for the next. To allocate them takes half as long as to fill them.
    pub(super) spare_weights: Vec<Buffer>,
    /// Whether its program spills. Its steps are then short, and the host can do nothing until each has ended.
    pub(super) spills: bool,
    /// After work has failed, no buffer's contents can be trusted.
    failure: Option<Error>,
    submissions: u64,
    pub(super) eager: Eager,
    pub(super) fence: Arc<Fence>,
    pub(super) device: Arc<Device>,
}

pub(super) enum Command {
    Dispatch(wgpu::ComputePipeline, wgpu::BindGroup, Slice),
    Timestamp(wgpu::QuerySet, u32),
    Copy {
        from: (wgpu::Buffer, u64),
        to: (wgpu::Buffer, u64),
        len: u64,
    },
    Zero(wgpu::Buffer),
    /// Writes this many timestamps to a buffer.
    Resolve(wgpu::QuerySet, u32, wgpu::Buffer),
}

struct Encoded {
    commands: wgpu::CommandBuffer,
    /// As [`Fence::submit`] takes them.
    passes: Vec<Option<u32>>,
    work: f64,
}

/// The last submission before some results, which has been encoded.
pub(crate) struct Request {
    encoded: Encoded,
    readback: wgpu::Buffer,
    places: Vec<Range<usize>>,
}

/// Results that are on their way.
pub(crate) struct Ticket {
    readback: wgpu::Buffer,
    places: Vec<Range<usize>>,
    submission: wgpu::SubmissionIndex,
    hash: u32,
    tokens: usize,
    busy: Option<(Instant, f64)>,
}

/// Where in a buffer the two runs of a piece go. Each starts on a word, and the second may be empty.
pub(super) type Places = [Range<usize>; 2];

impl Queue {
    pub fn new(gpu: &crate::Gpu) -> Result<Self> {
        let device = gpu.device.clone();
        let most_work = device.budget().most_work(0);
        Ok(Self {
            pending: Vec::new(),
            pending_work: 0.0,
            pending_passes: 0,
            held: Vec::new(),
            deferred: None,
            tokens: 0,
            most_work,
            busy: None,
            staging: StagingPool::default(),
            spare_readbacks: Vec::new(),
            spare_weights: Vec::new(),
            spills: false,
            failure: None,
            submissions: 0,
            eager: Eager::default(),
            fence: device.fence()?,
            device,
        })
    }

    pub fn submissions(&self) -> u64 {
        self.submissions
    }

    /// The size of its scratch and staging buffers.
    pub fn held_bytes(&self) -> u64 {
        let readbacks: u64 = self.spare_readbacks.iter().map(wgpu::Buffer::size).sum();
        self.eager.scratch_bytes() + self.staging.held_bytes() + readbacks
    }

    pub fn ensure_alive(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn busy_since(&self) -> Option<Instant> {
        self.busy.map(|(since, _)| since)
    }

    /// Sizes the submissions that follow for a step of this many tokens.
    pub(super) fn begin_step(&mut self, tokens: usize) {
        (self.tokens, self.most_work) = (tokens, self.device.budget().most_work(tokens));
    }

    /// From now until [`Queue::send`], submissions are only encoded, and what is staged can still be written.
    pub(crate) fn defer(&mut self) {
        self.deferred.get_or_insert_default();
    }

    pub(crate) fn dispatch_slice(
        &mut self,
        pipeline: &wgpu::ComputePipeline,
        group: &wgpu::BindGroup,
        slice: Slice,
    ) -> Result<()> {
        let work = slice.work + DISPATCH_WORK;
        let is_long = self.pending_work > 0.0 && self.pending_work + work > self.most_work;
        if is_long || self.pending_passes >= MAX_PASSES {
            self.submit()?;
        }
        self.pending_work += work;
        self.push(Command::Dispatch(pipeline.clone(), group.clone(), slice));
        Ok(())
    }

    pub(super) fn push(&mut self, command: Command) {
        let begins_pass = command.is_in_pass() && !self.pending.last().is_some_and(Command::is_in_pass);
        self.pending_passes += usize::from(begins_pass);
        self.pending.push(command);
    }

    /// Queues a copy to `buffer` of `len` bytes, which the caller writes before they are submitted. `offset` is a
    /// multiple of 4, and the rest of the last word is overwritten too.
    pub(crate) fn stage(&mut self, buffer: &wgpu::Buffer, offset: usize, len: usize) -> Result<Staged> {
        let staged = self.staging_for(len, len)?;
        self.copy_staged(&staged.buffer, staged.range.start, buffer, offset..offset + len);
        Ok(staged)
    }

    fn staging_for(&mut self, len: usize, expected: usize) -> Result<Staged> {
        self.ensure_alive()?;
        if staging::aligned(len) > self.staging.room() {
            self.submit()?;
        }
        self.staging.stage(&self.device, len, expected)
    }

    fn copy_staged(&mut self, staging: &wgpu::Buffer, from: u64, buffer: &wgpu::Buffer, to: Range<usize>) {
        self.device.count(|counters| counters.uploaded_bytes += to.len() as u64);
        let len = to.len().next_multiple_of(WORD) as u64;
        self.push(Command::Copy {
            from: (staging.clone(), from),
            to: (buffer.clone(), to.start as u64),
            len,
        });
    }

    pub(super) fn write_raw(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        for (piece, start) in bytes.chunks(staging::MAX_BYTES).zip((offset..).step_by(staging::MAX_BYTES)) {
            self.stage(buffer, start, piece.len())?.write(&self.device, piece)?;
        }
        Ok(())
    }

    /// Has `make` write each of `pieces`, on as many threads as a staging buffer has pieces. About
    /// `expected` bytes are being uploaded in all.
    pub(super) fn write_pieces(
        &mut self,
        buffer: &wgpu::Buffer,
        mut pieces: &[Places],
        expected: usize,
        make: impl Fn(&Places, [WriteOnly<'_, [u8]>; 2]) -> Result<()> + Sync,
    ) -> Result<()> {
        let size = |places: &Places| places.iter().map(|place| staging::aligned(place.len())).sum::<usize>();
        self.staging.streams = self.spills;
        while !pieces.is_empty() {
            let ends = pieces.iter().scan(0, |end, places| {
                *end += size(places);
                Some(*end)
            });
            let batch;
            (batch, pieces) =
                pieces.split_at(ends.take_while(|&end| end <= self.staging.room()).count().max(1));
            let staged = self.staging_for(batch.iter().map(size).sum(), expected)?;
            let mut view = staged.view(&self.device)?;
            let (mut rest, mut shares) = (view.slice(..), Vec::new());
            for places in batch {
                shares.push(places.each_ref().map(|place| {
                    let share;
                    (share, rest) = std::mem::take(&mut rest).split_at(staging::aligned(place.len()));
                    share.into_slice(..place.len())
                }));
            }
            batch.par_iter().zip(shares).try_for_each(|(places, shares)| make(places, shares))?;
            let mut from = staged.range.start;
            for place in batch.iter().flatten().filter(|place| !place.is_empty()) {
                self.copy_staged(&staged.buffer, from, buffer, place.clone());
                from += staging::aligned(place.len()) as u64;
            }
        }
        Ok(())
    }

    /// `offset` is a multiple of 4, and the rest of the last word is overwritten too.
    pub fn write(&mut self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_range(buffer, offset, bytes.len())?;
        ensure!(offset.is_multiple_of(WORD), "a write cannot start at byte {offset}, within a word");
        let written = self.write_raw(buffer.wgpu_buffer(), offset, bytes);
        self.held.push(buffer.clone());
        written
    }

    pub fn zero(&mut self, buffer: &Buffer) -> Result<()> {
        self.ensure_alive()?;
        self.push(Command::Zero(buffer.wgpu_buffer().clone()));
        self.held.push(buffer.clone());
        Ok(())
    }

    /// All of `from`, to the start of `to`.
    pub fn copy(&mut self, from: &Buffer, to: &Buffer) -> Result<()> {
        self.check_range(to, 0, from.bytes())?;
        let start = |buffer: &Buffer| (buffer.wgpu_buffer().clone(), 0);
        self.push(Command::Copy { from: start(from), to: start(to), len: from.bytes() as u64 });
        self.held.extend([from.clone(), to.clone()]);
        Ok(())
    }

    /// Waits for all work before it.
    pub fn read(&mut self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        self.check_range(buffer, offset, out.len())?;
        self.read_raw(buffer.wgpu_buffer(), offset, out)
    }

    pub(super) fn read_raw(&mut self, buffer: &wgpu::Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        let copy_out = |queue: &mut Self, (ticket, piece): (Ticket, &mut [u8])| {
            let copy = |bytes: &[u8]| {
                let shares = piece.par_chunks_mut(THREAD_BYTES).zip(bytes.par_chunks(THREAD_BYTES));
                shares.for_each(|(to, from)| to.copy_from_slice(from))
            };
            queue.finish(ticket, copy).map(drop)
        };
        // Each piece is on its way while the one before it is copied out.
        let mut latest = None;
        for (piece, start) in out.chunks_mut(READ_BYTES).zip((offset..).step_by(READ_BYTES)) {
            let ticket = self.fetch(&[(buffer, start..start + piece.len())])?;
            latest.replace((ticket, piece)).map_or(Ok(()), |earlier| copy_out(self, earlier))?;
        }
        latest.map_or(Ok(()), |last| copy_out(self, last))
    }

    fn check_range(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<()> {
        let size = buffer.bytes();
        ensure!(
            offset.saturating_add(len) <= size,
            "{len} bytes from byte {offset} pass the end of a buffer of {size}"
        );
        self.ensure_alive()
    }

    /// Hands the device what has gathered, without waiting for it.
    pub fn submit(&mut self) -> Result<()> {
        if self.pending.is_empty() {
            return self.ensure_alive();
        }
        self.attempt("starting its work", |queue| {
            let encoded = queue.encode(|_| {});
            match &mut queue.deferred {
                Some(deferred) => deferred.push(encoded),
                None => _ = queue.hand_over(encoded)?,
            }
            Ok(())
        })
    }

    /// Encodes what has gathered, and then the way back for these bytes of buffers.
    pub(crate) fn request(&mut self, reads: &[(&wgpu::Buffer, Range<usize>)]) -> Result<Request> {
        let (mut copies, mut places, mut end) = (Vec::new(), Vec::new(), FENCE_BYTES);
        for (buffer, bytes) in reads {
            let skipped = bytes.start % WORD;
            let len = (skipped + bytes.len()).next_multiple_of(WORD);
            copies
                .extend((len > 0).then_some((buffer, [bytes.start - skipped, end, len].map(|at| at as u64))));
            places.push(end + skipped..end + skipped + bytes.len());
            end += len;
        }
        // The smallest that will do, since a large one takes milliseconds to make. If none will, it replaces one.
        self.spare_readbacks.sort_by_key(|spare| (spare.size() >= end as u64, Reverse(spare.size())));
        let readback = match self.spare_readbacks.pop().filter(|spare| spare.size() >= end as u64) {
            Some(spare) => spare,
            None => {
                let size = end.next_power_of_two().clamp(MIN_READBACK_BYTES, staging::MAX_BYTES).max(end);
                self.device.buffer("results", size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?
            }
        };
        let (device, fence) = (self.device.clone(), self.fence.clone());
        let copy = |encoder: &mut wgpu::CommandEncoder| {
            for &(buffer, [from, to, len]) in &copies {
                encoder.copy_buffer_to_buffer(buffer, from, &readback, to, len);
            }
        };
        let encode =
            |queue: &mut Self| Ok(queue.encode(|encoder| fence.results(&device, encoder, &readback, copy)));
        Ok(Request { encoded: self.attempt("starting its work", encode)?, readback, places })
    }

    pub(crate) fn fetch(&mut self, reads: &[(&wgpu::Buffer, Range<usize>)]) -> Result<Ticket> {
        self.request(reads).and_then(|request| self.send(request))
    }

    /// Submits a request, after all that was deferred.
    pub(crate) fn send(&mut self, Request { encoded, readback, places }: Request) -> Result<Ticket> {
        self.attempt("starting its work", |queue| {
            let mut deferred = queue.deferred.take().into_iter().flatten();
            deferred.try_for_each(|encoded| queue.hand_over(encoded).map(drop))?;
            let (submission, hash) = queue.hand_over(encoded)?;
            // A failure shows when the range is asked for.
            readback.map_async(wgpu::MapMode::Read, .., drop);
            Ok(Ticket { readback, places, submission, hash, tokens: queue.tokens, busy: queue.busy.take() })
        })
    }

    /// Waits for a ticket, and gives what `take` makes of each of its reads.
    pub(crate) fn finish<T>(&mut self, ticket: Ticket, mut take: impl FnMut(&[u8]) -> T) -> Result<Vec<T>> {
        let Ticket { readback, places, submission, hash, tokens, busy } = ticket;
        self.attempt("running its work", |queue| {
            let (device, asked) = (&queue.device, Instant::now());
            if queue.spills {
                device.spin_for(&submission);
            }
            device.wait_for(submission)?;
            if let Some((since, work)) = busy {
                device.budget().record(tokens, work, since.elapsed(), asked.elapsed());
            }
            let view = readback.get_mapped_range(..);
            let view = view.map_err(|error| device.reporter.failed("reading results", error))?;
            if view[..FENCE_BYTES] != hash.to_ne_bytes() {
                return Err(device.reporter.dropped_work());
            }
            let bytes = FENCE_BYTES + places.iter().map(Range::len).sum::<usize>();
            device.count(|counters| counters.downloaded_bytes += bytes as u64);
            let results = places.into_iter().map(|place| take(&view[place])).collect();
            drop(view);
            readback.unmap();
            queue.spare_readbacks.push(readback);
            queue.begin_step(queue.tokens);
            Ok(results)
        })
    }

    /// Waits for all that it was given, and fails unless all of it ran.
    pub fn wait(&mut self) -> Result<()> {
        if self.pending.is_empty() && self.busy.is_none() {
            return self.ensure_alive();
        }
        let ticket = self.fetch(&[])?;
        self.finish(ticket, |_| ()).map(drop)
    }

    /// Waits, and drops its references to the caller's buffers.
    pub fn let_go(&mut self) -> Result<()> {
        let waited = self.wait();
        self.eager.forget_bindings();
        // Even failed work must have stopped before a buffer is freed.
        drop(self.device.wait_for(None));
        waited
    }

    /// The same, and frees its own buffers until they are needed again.
    pub fn release(&mut self) -> Result<()> {
        self.let_go()?;
        self.eager.free_scratch();
        self.free_staging();
        self.let_go()
    }

    /// Nothing that is staged may be waiting to be submitted.
    pub(super) fn free_staging(&mut self) {
        (self.staging, self.spare_readbacks) = Default::default();
    }

    /// For work whose failure leaves buffers in an unknown state.
    fn attempt<T>(&mut self, what: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.ensure_alive()?;
        let done = self.device.clone().reporter.guarded(what, || work(self));
        done.inspect_err(|error| {
            (self.pending, self.deferred) = (Vec::new(), None);
            self.failure = Some(Error::DeviceLost(error.to_string()));
        })
    }

    /// Runs of copies and passes take turns, and a pass comes last, so that the fence has seen all before it.
    fn encode(&mut self, then: impl FnOnce(&mut wgpu::CommandEncoder)) -> Encoded {
        let (device, fence, mut encoder) = (&*self.device, &self.fence, self.device.encoder());
        let (mut rest, mut passes) = (&self.pending[..], Vec::new());
        while passes.is_empty() || !rest.is_empty() {
            let [copies, dispatches] = [false, true].map(|in_pass| {
                let run;
                (run, rest) =
                    rest.split_at(rest.iter().take_while(|one| one.is_in_pass() == in_pass).count());
                run
            });
            let copy = |encoder: &mut wgpu::CommandEncoder| copies.iter().for_each(|one| one.copy(encoder));
            passes.push((!copies.is_empty()).then(|| fence.copies(device, &mut encoder, copy)));
            fence.pass(device, &mut encoder, |pass| dispatches.iter().for_each(|one| one.dispatch(pass)));
        }
        then(&mut encoder);
        self.pending.clear();
        self.pending_passes = 0;
        Encoded { commands: encoder.finish(), passes, work: std::mem::take(&mut self.pending_work) }
    }

    fn hand_over(
        &mut self,
        Encoded { commands, passes, work }: Encoded,
    ) -> Result<(wgpu::SubmissionIndex, u32)> {
        if self.device.faults.strike(Event::DeviceLoss) {
            self.device.raw.destroy();
        }
        self.submissions += 1;
        self.busy.get_or_insert_with(|| (Instant::now(), 0.0)).1 += work;
        let submitted = self.staging.hand_over(|| self.fence.submit(&self.device, commands, &passes));
        self.held.clear();
        submitted
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // What is still pending may write a buffer that the caller keeps.
        drop(self.submit());
        self.eager.forget_bindings();
        // This also makes wgpu free what its owner has dropped.
        drop(self.device.wait_for(None));
    }
}

impl Command {
    fn is_in_pass(&self) -> bool {
        matches!(self, Self::Dispatch(..) | Self::Timestamp(..))
    }

    fn dispatch(&self, pass: &mut wgpu::ComputePass) {
        match self {
            Self::Dispatch(pipeline, group, slice) => {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[]);
                slice.start(pass);
            }
            Self::Timestamp(queries, index) => pass.write_timestamp(queries, *index),
            _ => {}
        }
    }

    fn copy(&self, encoder: &mut wgpu::CommandEncoder) {
        match self {
            Self::Copy { from, to, len } => encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *len),
            Self::Zero(buffer) => encoder.clear_buffer(buffer, 0, None),
            Self::Resolve(queries, count, to) => encoder.resolve_query_set(queries, 0..*count, to, 0),
            _ => {}
        }
    }
}
