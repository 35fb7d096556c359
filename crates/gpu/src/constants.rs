//! Makes a program's constants resident: in place in their mapped file where the device shares the
//! host's memory, and otherwise as copies.

use std::sync::Arc;

use pewter_graph::{Result, Storage, Weight};
use rayon::prelude::*;

use crate::device::Device;
use crate::dispatch::Constant;
use crate::layout::Layout;
use crate::upload::{COPY_ALIGNMENT, Ring, upload};
use crate::{Event, native};

/// About how much of a matrix one thread reads and repacks at a time.
const PIECE_BYTES: usize = 1 << 20;
const PIECES_AT_ONCE: usize = 16;

pub struct Constants {
    pub buffers: Vec<wgpu::Buffer>,
    /// The files under wrapped buffers. They are dropped after the buffers.
    _mappings: Vec<Arc<dyn Storage>>,
}

impl Constants {
    pub fn new(device: &Device, constants: &[Constant]) -> Result<Self> {
        let (mut buffers, mut mappings, mut refused) = (Vec::new(), Vec::new(), false);
        let mut origins: Vec<usize> = Vec::new();
        let staged = constants.iter().map(Constant::bytes).sum();
        upload(device, staged, |ring| {
            for constant in constants {
                let (buffer, origin) = match constant {
                    Constant::Matrix { weight, layout } => {
                        let wrappable = device
                            .caps
                            .wraps()
                            .filter(|_| !refused && !layout.repacked && weight.location().0.is_mapped());
                        match wrappable.and_then(|alignment| wrap(device, weight, alignment)) {
                            Some(wrapped) => {
                                mappings.push(weight.location().0.clone());
                                wrapped
                            }
                            None => {
                                refused |= wrappable.is_some();
                                copy_matrix(device, ring, weight, layout)?
                            }
                        }
                    }
                    Constant::Origin { matrix } => (copy_words(device, ring, &[origins[*matrix] as u32])?, 0),
                    Constant::Words(words) => (copy_words(device, ring, words)?, 0),
                };
                buffers.push(buffer);
                origins.push(origin);
            }
            Ok(())
        })?;
        if refused {
            device.warn_of_copies();
        }
        Ok(Self { buffers, _mappings: mappings })
    }
}

/// A buffer over the pages that hold `weight`, and where in it the weight starts.
fn wrap(device: &Device, weight: &Weight, alignment: usize) -> Option<(wgpu::Buffer, usize)> {
    if device.faults.strike(Event::Wrap) {
        return None;
    }
    let bytes = weight.bytes();
    let origin = bytes.as_ptr().addr() % alignment;
    // SAFETY: a mapping starts on a page and covers its last one whole, and `Caps::wraps` allows no
    // coarser alignment. `Constants` holds the mapping, and a program waits for its work before it is dropped.
    let buffer = unsafe {
        native::wrap(
            &device.raw,
            bytes.as_ptr().wrapping_sub(origin),
            (origin + bytes.len()).next_multiple_of(alignment),
        )
    }?;
    device.count(|counters| counters.wrapped_bytes += bytes.len() as u64);
    Some((buffer, origin))
}

fn copy_words(device: &Device, ring: &mut Ring, words: &[u32]) -> Result<wgpu::Buffer> {
    let buffer = device.storage("weights", 4 * words.len())?;
    ring.write(&buffer, 0, bytemuck::cast_slice(words))?;
    Ok(buffer)
}

fn copy_matrix(
    device: &Device,
    ring: &mut Ring,
    weight: &Weight,
    layout: &Layout,
) -> Result<(wgpu::Buffer, usize)> {
    // A copy in the file's layout keeps the file's misalignment, so kernels run as they would in place.
    let origin = if layout.repacked { 0 } else { weight.location().1.start % COPY_ALIGNMENT };
    let buffer = device.storage("weights", origin + weight.byte_len())?;
    let row_bytes = weight.row_bytes();
    // An even number of rows is a whole number of words in each plane.
    let piece_rows = PIECE_BYTES.div_ceil(row_bytes).next_multiple_of(2);
    let starts: Vec<usize> = (0..weight.rows()).step_by(piece_rows).collect();
    // The bytes of the last word begun.
    let mut carried = vec![0; origin];
    for batch in starts.chunks(PIECES_AT_ONCE) {
        let read = |&first: &usize| {
            let mut bytes = vec![0; piece_rows.min(weight.rows() - first) * row_bytes];
            weight.read_rows(first, &mut bytes)?;
            Ok(if layout.reorders() { layout.split(&bytes) } else { [bytes, Vec::new()] })
        };
        let pieces: Vec<[Vec<u8>; 2]> = batch.par_iter().map(read).collect::<Result<_>>()?;
        for (&first, [mut main, narrow]) in batch.iter().zip(pieces) {
            if layout.reorders() {
                let [wide_at, narrow_at] = layout.row_offsets(first);
                ring.write(&buffer, wide_at, &main)?;
                ring.write(&buffer, narrow_at, &narrow)?;
            } else {
                let at = origin + first * row_bytes - carried.len();
                main.splice(0..0, carried.drain(..));
                ring.write(&buffer, at, &main)?;
                carried = main.split_off(main.len() - main.len() % COPY_ALIGNMENT);
            }
        }
    }
    Ok((buffer, origin))
}
