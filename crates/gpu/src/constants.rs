//! Makes a program's constants resident: in place in their mapped file where the device shares the
//! host's memory, and otherwise as copies.

use std::collections::HashMap;
use std::sync::Arc;

use pewter_graph::{Result, Storage, Weight};

use crate::device::Device;
use crate::dispatch::Constant;
use crate::layout::Layout;
use crate::upload::{Ring, StagingPool, upload};
use crate::{Event, native};

/// About how much of a matrix one thread reads and repacks at a time.
const PIECE_BYTES: usize = 1 << 20;
/// The most bytes of other tensors that one wrapped buffer spans, since all of its pages get pinned.
const LARGEST_GAP: usize = 1 << 20;

pub struct Constants {
    pub buffers: Vec<wgpu::Buffer>,
    /// The byte of the first buffer at which its constant starts.
    pub first_origin: usize,
    /// The files under wrapped buffers. They are dropped after the buffers.
    pub mappings: Vec<Arc<dyn Storage>>,
}

/// A matrix's buffer, and the byte at which it starts there.
type Placed = (wgpu::Buffer, usize);

impl Constants {
    pub fn new(device: &Device, constants: &[Constant], staging: &mut StagingPool) -> Result<Self> {
        let (mut wrapped, mappings) = wrap_matrices(device, constants);
        let mut placed: Vec<Placed> = Vec::new();
        let copied = constants.iter().enumerate().filter(|(index, _)| !wrapped.contains_key(index));
        upload(device, copied.map(|(_, constant)| constant.bytes()).sum(), staging, |ring| {
            for (index, constant) in constants.iter().enumerate() {
                placed.push(match (wrapped.remove(&index), constant) {
                    (Some(in_place), _) => in_place,
                    (None, Constant::Matrix { weight, layout }) => copy_matrix(device, ring, weight, layout)?,
                    (None, Constant::Origin { matrix }) => {
                        (copy_words(device, ring, &[placed[*matrix].1 as u32])?, 0)
                    }
                    (None, Constant::Words(words)) => (copy_words(device, ring, words)?, 0),
                });
            }
            Ok(())
        })?;
        let first_origin = placed.first().map_or(0, |(_, origin)| *origin);
        Ok(Self { buffers: placed.into_iter().map(|(buffer, _)| buffer).collect(), first_origin, mappings })
    }
}

/// Places what it can of `constants`, by their index, and returns the mappings that this needs.
/// Neighbours in a file share a buffer, so that no page is wrapped twice.
fn wrap_matrices(device: &Device, constants: &[Constant]) -> (HashMap<usize, Placed>, Vec<Arc<dyn Storage>>) {
    let (mut placed, mut mappings) = (HashMap::new(), Vec::new());
    let Some(alignment) = device.caps.wraps() else { return (placed, mappings) };
    let mapped = constants.iter().enumerate().filter_map(|(index, constant)| match constant {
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
        // coarser alignment. `Constants` holds the mapping, and its owner waits for the device before it lets go.
        let wrap = || unsafe { native::wrap(&device.raw, storage.bytes()[start..].as_ptr(), end - start) };
        let Some(buffer) = (!device.faults.strike(Event::Wrap)).then(wrap).flatten() else {
            device.warn_of_copies();
            break;
        };
        mappings.push(storage.clone());
        for (index, weight) in neighbours {
            placed.insert(*index, (buffer.clone(), weight.location().1.start - start));
            device.count(|counters| counters.wrapped_bytes += weight.byte_len() as u64);
        }
    }
    (placed, mappings)
}

fn copy_words(device: &Device, ring: &mut Ring, words: &[u32]) -> Result<wgpu::Buffer> {
    let buffer = device.storage("weights", 4 * words.len())?;
    ring.write(&buffer, 0, bytemuck::cast_slice(words))?;
    Ok(buffer)
}

fn copy_matrix(device: &Device, ring: &mut Ring, weight: &Weight, layout: &Layout) -> Result<Placed> {
    let origin = layout.origin_of_copy(weight);
    let buffer = device.storage("weights", origin + weight.byte_len())?;
    if layout.reorders() {
        write_planes(ring, &buffer, weight, layout)?;
        return Ok((buffer, origin));
    }
    let len = origin + weight.byte_len();
    let starts = (0..len).step_by(PIECE_BYTES);
    let pieces = Vec::from_iter(starts.map(|start| [start..len.min(start + PIECE_BYTES), 0..0]));
    ring.write_pieces(&buffer, &pieces, |[place, _]| {
        let (mut bytes, lead) = (vec![0; place.len()], origin.saturating_sub(place.start));
        weight.read_bytes(place.start + lead - origin, &mut bytes[lead..])?;
        Ok([bytes, Vec::new()])
    })?;
    Ok((buffer, origin))
}

fn write_planes(ring: &mut Ring, buffer: &wgpu::Buffer, weight: &Weight, layout: &Layout) -> Result<()> {
    // An even number of rows is a whole number of words in each plane.
    let piece_rows = (PIECE_BYTES / weight.row_bytes() / 2 * 2).max(2);
    let places = |first: usize| {
        let [start, end] = [first, weight.rows().min(first + piece_rows)].map(|row| layout.row_offsets(row));
        [start[0]..end[0], start[1]..end[1]]
    };
    let pieces = Vec::from_iter((0..weight.rows()).step_by(piece_rows).map(places));
    let wide_row_bytes = layout.row_offsets(1)[0];
    ring.write_pieces(buffer, &pieces, |[wide, narrow]| {
        let mut bytes = vec![0; wide.len() + narrow.len()];
        weight.read_rows(wide.start / wide_row_bytes, &mut bytes)?;
        Ok(layout.split(&bytes))
    })
}
