//! The weight store. A weight is a handle, and is resident in place in its mapped file where the device shares the
//! host's memory, and otherwise as a copy. It stays while its handle lives, unless its memory is needed and it is not
//! pinned; then it comes back from its file at its next use.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use pewter_graph::{Claim, DType, Reclaim, Result, Weight};

use super::staging::THREAD_BYTES;
use super::{Buffer, Queue};
use crate::device::lock;
use crate::dispatch::Constant;
use crate::layout::Layout;
use crate::{Event, Gpu, native};

/// The most bytes of other tensors that one wrapped buffer spans, since all of its pages get pinned.
const LARGEST_GAP: usize = 1 << 20;

#[derive(Default)]
pub struct Store {
    handles: Mutex<HashMap<Key, Weak<Handle>>>,
    clock: AtomicU64,
}

/// A handle keeps its weight's storage, so no other can come to have that address.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Matrix { storage: usize, bytes: Range<usize>, dtype: DType, columns: usize, form: [bool; 3] },
    Words(Vec<u32>),
}

struct Handle {
    constant: Constant,
    /// Whether a [`Constant::Origin`] goes with it.
    has_origin: bool,
    resident: Mutex<Option<Arc<Resident>>>,
    last_use: AtomicU64,
}

struct Resident {
    /// Its own, and that of its origin.
    buffers: Vec<Buffer>,
    /// The byte of the first at which it starts.
    origin: usize,
    /// One that only passes through lies in memory that its program has claimed.
    claim: Option<Claim>,
}

/// A plan's constants, each as a handle and one of that handle's buffers.
#[derive(Clone)]
pub struct Weights(Arc<[(Arc<Handle>, usize)]>);

/// Some of a plan's constants, by their index. They stay resident while this lives, with or without their handles.
#[derive(Default)]
pub struct Pinned(HashMap<usize, (Arc<Resident>, usize)>);

impl Store {
    fn handle(&self, constant: Constant, has_origin: bool) -> Arc<Handle> {
        let key = match &constant {
            Constant::Matrix { weight, layout } => {
                let ((storage, bytes), form) =
                    (weight.location(), [layout.repacked, layout.in_place, has_origin]);
                let storage = Arc::as_ptr(storage).addr();
                Key::Matrix { storage, bytes, dtype: weight.dtype(), columns: weight.columns(), form }
            }
            Constant::Words(words) => Key::Words(words.clone()),
            Constant::Origin { .. } => unreachable!("an origin goes with its matrix"),
        };
        let mut handles = lock(&self.handles);
        if handles.len() == handles.capacity() {
            handles.retain(|_, handle| handle.strong_count() > 0);
        }
        let known = handles.entry(key).or_default();
        known.upgrade().unwrap_or_else(|| {
            let handle =
                Arc::new(Handle { constant, has_origin, resident: Mutex::default(), last_use: 0.into() });
            *known = Arc::downgrade(&handle);
            handle
        })
    }
}

impl Reclaim for Store {
    /// The longest unused go first.
    fn reclaim(&self, bytes: u64) -> bool {
        let mut handles = Vec::from_iter(lock(&self.handles).values().filter_map(Weak::upgrade));
        handles.sort_by_cached_key(|handle| handle.last_use.load(Ordering::Relaxed));
        let (mut freed, mut device) = (0, None);
        for handle in handles {
            let unpinned = lock(&handle.resident).take_if(|resident| Arc::strong_count(resident) == 1);
            if let Some(resident) = unpinned {
                freed += resident.claim.as_ref().map_or(0, Claim::bytes);
                device = Some(resident.buffers[0].device().clone());
            }
            if freed >= bytes {
                break;
            }
        }
        // The memory is free only when the work that reads it has run.
        device.map(|device| drop(device.wait_for(None))).is_some()
    }
}

impl Weights {
    pub(super) fn new(gpu: &Gpu, constants: Vec<Constant>) -> Self {
        let (mut constants, mut handles) = (constants.into_iter().peekable(), Vec::new());
        while let Some(constant) = constants.next() {
            let has_origin = constants.next_if(|next| matches!(next, Constant::Origin { .. })).is_some();
            let handle = gpu.device.store.handle(constant, has_origin);
            handles.extend((0..=usize::from(has_origin)).map(|buffer| (handle.clone(), buffer)));
        }
        Self(handles.into())
    }

    /// The constants of any plan whose one weight has this type and shape.
    pub fn of_matrix(gpu: &Gpu, weight: &Weight) -> Result<Self> {
        let mut constants = Vec::new();
        for rows in gpu.target.pieces(weight)? {
            let piece = weight.slice_rows(rows)?;
            let layout = Layout::new(&piece, gpu.target.tuning.repack);
            Constant::push_matrix(&mut constants, piece, layout);
        }
        Ok(Self::new(gpu, constants))
    }

    /// Makes all of them resident.
    pub fn pin(&self, queue: &mut Queue) -> Result<Pinned> {
        self.pin_some(queue, 0..self.0.len())
    }

    pub(super) fn pin_some(&self, queue: &mut Queue, indices: impl Iterator<Item = usize>) -> Result<Pinned> {
        let ledger = queue.device.ledger.clone();
        self.load(queue, indices, |bytes| ledger.claim(bytes).map(Some))
    }

    /// Makes some resident. Those for which there is no room only pass through: they go with the result.
    ///
    /// Layers run in a cycle, so a program gains nothing by giving up its own weights for others of them.
    pub(super) fn stream(&self, queue: &mut Queue, indices: impl Iterator<Item = usize>) -> Result<Pinned> {
        let (ledger, mut own, mut has_room) = (queue.device.ledger.clone(), None, true);
        self.load(queue, indices, |bytes| {
            own.get_or_insert_with(|| {
                Vec::from_iter(self.0.iter().filter_map(|(one, _)| lock(&one.resident).clone()))
            });
            let claim = has_room.then(|| ledger.claim_spare(bytes)).flatten();
            has_room = claim.is_some();
            Ok(claim)
        })
    }

    fn load(
        &self,
        queue: &mut Queue,
        indices: impl Iterator<Item = usize>,
        mut claim: impl FnMut(u64) -> Result<Option<Claim>>,
    ) -> Result<Pinned> {
        let (indices, now) =
            (Vec::from_iter(indices), queue.device.store.clock.fetch_add(1, Ordering::Relaxed));
        let (mut seen, mut found, mut missing) = (HashSet::new(), HashMap::new(), Vec::new());
        for handle in
            indices.iter().map(|&index| &self.0[index].0).filter(|one| seen.insert(Arc::as_ptr(one)))
        {
            handle.last_use.store(now, Ordering::Relaxed);
            match lock(&handle.resident).clone() {
                Some(resident) => drop(found.insert(Arc::as_ptr(handle), resident)),
                None => missing.push(&**handle),
            }
        }
        if !missing.is_empty() {
            let bytes =
                |handle: &&Handle| (handle.constant.bytes() + 4 * usize::from(handle.has_origin)) as u64;
            let claims: Vec<_> = missing.iter().map(bytes).map(&mut claim).collect::<Result<_>>()?;
            if claims.iter().any(Option::is_some) || !holds_all(&queue.spare_weights, &missing) {
                queue.spare_weights.clear();
            }
            let placed = place(queue, &missing);
            // Other queues may use them from now on.
            queue.submit()?;
            for ((handle, claim), (buffers, origin)) in missing.into_iter().zip(claims).zip(placed?) {
                let resident = Arc::new(Resident { buffers, origin, claim });
                *lock(&handle.resident) = resident.claim.is_some().then(|| resident.clone());
                found.insert(std::ptr::from_ref(handle), resident);
            }
        }
        queue.spare_weights.clear();
        let pin = |index: usize| (index, (found[&Arc::as_ptr(&self.0[index].0)].clone(), self.0[index].1));
        Ok(Pinned(indices.into_iter().map(pin).collect()))
    }
}

impl Pinned {
    pub(super) fn buffer(&self, index: usize) -> Option<&Buffer> {
        self.0.get(&index).map(|(resident, buffer)| &resident.buffers[*buffer])
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = Buffer> {
        self.0.values().map(|(resident, buffer)| resident.buffers[*buffer].clone())
    }

    /// Whether any of them only passes through.
    pub(super) fn has_passing(&self) -> bool {
        self.0.values().any(|(resident, _)| resident.claim.is_none())
    }

    /// The device's own buffers of those that only passed through, from the smallest.
    pub(super) fn into_passing(self) -> Vec<Buffer> {
        let passing = self
            .0
            .into_values()
            .filter_map(|(resident, _)| Arc::into_inner(resident).filter(|it| it.claim.is_none()));
        let mut buffers = Vec::from_iter(
            passing.flat_map(|resident| resident.buffers).filter(|buffer| !buffer.is_wrapped()),
        );
        buffers.sort_by_key(Buffer::bytes);
        buffers
    }

    /// The buffer of a dense matrix and the byte of its first element, unless it had to be split.
    pub fn in_one_buffer(&self) -> Option<(&Buffer, usize)> {
        let (first, _) = self.0.get(&0)?;
        (self.0.len() == first.buffers.len()).then(|| (&first.buffers[0], first.origin))
    }
}

/// Whether each matrix finds room in one of `spares`, which are in order of size. Then none is allocated beside them.
fn holds_all(spares: &[Buffer], handles: &[&Handle]) -> bool {
    let mut needs = Vec::from_iter(handles.iter().filter_map(|handle| match &handle.constant {
        Constant::Matrix { weight, layout } => Some(layout.origin_of_copy(weight) + weight.byte_len()),
        _ => None,
    }));
    needs.sort_unstable();
    needs.len() <= spares.len()
        && needs.iter().rev().zip(spares.iter().rev()).all(|(&need, spare)| need <= spare.bytes())
}

/// Each handle's buffers, and the byte of the first at which it starts.
fn place(queue: &mut Queue, handles: &[&Handle]) -> Result<Vec<(Vec<Buffer>, usize)>> {
    let mut wrapped = wrap_matrices(queue, handles);
    let copied = handles.iter().enumerate().filter(|(index, _)| !wrapped.contains_key(index));
    let expected: usize = copied.map(|(_, handle)| handle.constant.bytes()).sum();
    queue.device.count(|counters| counters.copied_bytes += expected as u64);
    let mut placed = Vec::new();
    for (index, handle) in handles.iter().enumerate() {
        let (buffer, origin) = match (wrapped.remove(&index), &handle.constant) {
            (Some(in_place), _) => in_place,
            (None, Constant::Matrix { weight, layout }) => copy_matrix(queue, weight, layout, expected)?,
            (None, Constant::Words(words)) => (copy_words(queue, words)?, 0),
            (None, Constant::Origin { .. }) => unreachable!("an origin goes with its matrix"),
        };
        let word = handle.has_origin.then(|| copy_words(queue, &[origin as u32])).transpose()?;
        placed.push(([buffer].into_iter().chain(word).collect(), origin));
    }
    Ok(placed)
}

/// Places what it can of `handles`, by their index. Neighbours in a file share a buffer, so that no page is wrapped twice.
fn wrap_matrices(queue: &Queue, handles: &[&Handle]) -> HashMap<usize, (Buffer, usize)> {
    let (device, mut placed) = (&queue.device, HashMap::new());
    let Some(alignment) = device.caps.wraps() else { return placed };
    let mapped = handles.iter().enumerate().filter_map(|(index, handle)| match &handle.constant {
        Constant::Matrix { weight, layout } if layout.in_place && weight.location().0.is_mapped() => {
            Some((index, weight))
        }
        _ => None,
    });
    let mut mapped: Vec<(usize, &Weight)> = mapped.collect();
    mapped.sort_by_key(|(_, weight)| weight.bytes().as_ptr());
    let mut rest = &mapped[..];
    while let Some((_, first)) = rest.first() {
        let (storage, range) = first.location();
        let (start, mut end) = (range.start - range.start % alignment, range.end.next_multiple_of(alignment));
        let joins = |(_, next): &&(usize, &Weight)| {
            let (other, range) = next.location();
            let extended = end.max(range.end.next_multiple_of(alignment));
            let fits = (extended - start) as u64 <= device.caps.max_binding_bytes;
            let joins = Arc::ptr_eq(storage, other) && range.start <= end + LARGEST_GAP && fits;
            end = if joins { extended } else { end };
            joins
        };
        let neighbours;
        (neighbours, rest) = rest.split_at(1 + rest[1..].iter().take_while(joins).count());
        // SAFETY: a mapping starts on a page and covers its last one whole, and `Caps::wraps` allows no
        // coarser alignment. The `Buffer` holds the mapping, and waits for the device before it lets go.
        let wrap = || unsafe { native::wrap(&device.raw, storage.bytes()[start..].as_ptr(), end - start) };
        let Some(raw) = (!device.faults.strike(Event::Wrap)).then(wrap).flatten() else {
            device.warn_of_copies();
            break;
        };
        let buffer = Buffer::of_weights(device, raw, Some(storage.clone()));
        for (index, weight) in neighbours {
            placed.insert(*index, (buffer.clone(), weight.location().1.start - start));
            device.count(|counters| counters.wrapped_bytes += weight.byte_len() as u64);
        }
    }
    placed
}

fn allocate(queue: &Queue, bytes: usize) -> Result<Buffer> {
    Ok(Buffer::of_weights(&queue.device, queue.device.storage("weights", bytes)?, None))
}

fn copy_words(queue: &mut Queue, words: &[u32]) -> Result<Buffer> {
    let buffer = allocate(queue, 4 * words.len())?;
    queue.write(&buffer, 0, bytemuck::cast_slice(words)).map(|()| buffer)
}

fn copy_matrix(
    queue: &mut Queue,
    weight: &Weight,
    layout: &Layout,
    expected: usize,
) -> Result<(Buffer, usize)> {
    let origin = layout.origin_of_copy(weight);
    let len = origin + weight.byte_len();
    let buffer = match queue.spare_weights.iter().position(|spare| spare.bytes() >= len) {
        Some(spare) => queue.spare_weights.remove(spare),
        None => allocate(queue, len)?,
    };
    let written = if layout.reorders() {
        // A multiple of four rows is a whole number of words in each plane.
        let piece_rows = (THREAD_BYTES / weight.row_bytes() / 4 * 4).max(4);
        let places = |first: usize| {
            let [start, end] =
                [first, weight.rows().min(first + piece_rows)].map(|row| layout.row_offsets(row));
            [start[0]..end[0], start[1]..end[1]]
        };
        let pieces = Vec::from_iter((0..weight.rows()).step_by(piece_rows).map(places));
        let wide_row_bytes = layout.row_offsets(1)[0];
        queue.write_pieces(buffer.wgpu_buffer(), &pieces, expected, |[wide, narrow], mut out| {
            let start = wide.start / wide_row_bytes * weight.row_bytes();
            read_in_runs(weight, start..start + wide.len() + narrow.len(), layout.block_bytes, |blocks| {
                for (bytes, out) in layout.split(blocks).iter().zip(&mut out) {
                    write(out, bytes);
                }
            })
        })
    } else {
        let pieces = (0..len).step_by(THREAD_BYTES).map(|start| [start..len.min(start + THREAD_BYTES), 0..0]);
        queue.write_pieces(
            buffer.wgpu_buffer(),
            &Vec::from_iter(pieces),
            expected,
            |[place, _], [mut out, _]| {
                let lead = origin.saturating_sub(place.start);
                write(&mut out, &vec![0; lead]);
                read_in_runs(weight, place.start + lead - origin..place.end - origin, 1, |bytes| {
                    write(&mut out, bytes)
                })
            },
        )
    };
    queue.held.push(buffer.clone());
    written.map(|()| (buffer, origin))
}

/// Fills the start of `out`, and leaves the rest.
fn write(out: &mut wgpu::WriteOnly<'_, [u8]>, bytes: &[u8]) {
    out.split_off(..bytes.len()).expect("a piece has room for its bytes").copy_from_slice(bytes);
}

/// Gives `take` some `bytes` of a weight, in runs of whole units that are short enough to stay in the cache.
fn read_in_runs(weight: &Weight, bytes: Range<usize>, unit: usize, take: impl FnMut(&[u8])) -> Result<()> {
    let run = (64 << 10) / unit * unit;
    thread_local!(static SPARE: Cell<Vec<u8>> = Cell::default());
    // It is taken, not borrowed: while a conversion waits for the pool, this thread may be given another piece.
    let mut read = SPARE.take();
    read.resize(bytes.len(), 0);
    weight.read_bytes(bytes.start, &mut read)?;
    read.chunks(run).for_each(take);
    SPARE.set(read);
    Ok(())
}
