//! A weight that is made from others each time it is read, so that neither it nor they stay resident.

use std::io;
use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

use crate::{DType, Result, Storage, Weight};

/// The weight whose whole rows `fill` writes, from a first one on. A thread is given about `piece` elements
/// at a time.
pub(super) fn converted(
    name: &str,
    dtype: DType,
    dims: &[usize],
    piece: usize,
    fill: impl Fn(usize, &mut [u8]) -> Result<()> + Send + Sync + 'static,
) -> Result<Weight> {
    let (&columns, outer) = dims.split_last().unwrap_or((&1, &[]));
    let storage = Converted {
        rows: outer.iter().product(),
        row_bytes: dtype.bytes(columns),
        piece_rows: piece.div_ceil(columns),
        fill,
        whole: OnceLock::new(),
    };
    Weight::new(name, dtype, dims, Arc::new(storage), 0)
}

struct Converted<Fill> {
    rows: usize,
    row_bytes: usize,
    piece_rows: usize,
    fill: Fill,
    /// Made only if the bytes are wanted in place.
    whole: OnceLock<Vec<u8>>,
}

impl<Fill: Fn(usize, &mut [u8]) -> Result<()> + Send + Sync> Converted<Fill> {
    /// Fills `out` with whole rows.
    fn convert(&self, first_row: usize, out: &mut [u8]) -> Result<()> {
        let pieces = out.par_chunks_mut(self.piece_rows * self.row_bytes).enumerate();
        pieces.try_for_each(|(piece, out)| (self.fill)(first_row + piece * self.piece_rows, out))
    }
}

impl<Fill: Fn(usize, &mut [u8]) -> Result<()> + Send + Sync> Storage for Converted<Fill> {
    /// This has no way to report a failure, so every element is then NaN.
    fn bytes(&self) -> &[u8] {
        // Converted outside the lock, since a waiting rayon thread may take up another call of this.
        self.whole.get().unwrap_or_else(|| {
            let mut bytes = vec![0; self.len()];
            if self.convert(0, &mut bytes).is_err() {
                bytes.fill(0xff);
            }
            self.whole.get_or_init(|| bytes)
        })
    }

    fn len(&self) -> usize {
        self.rows * self.row_bytes
    }

    fn is_converted(&self) -> bool {
        true
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let row_bytes = self.row_bytes;
        let (first_row, skipped) = (offset / row_bytes, offset % row_bytes);
        if skipped == 0 && out.len().is_multiple_of(row_bytes) {
            return self.convert(first_row, out).map_err(io::Error::other);
        }
        let mut rows = vec![0; (skipped + out.len()).next_multiple_of(row_bytes)];
        self.convert(first_row, &mut rows).map_err(io::Error::other)?;
        out.copy_from_slice(&rows[skipped..][..out.len()]);
        Ok(())
    }
}
