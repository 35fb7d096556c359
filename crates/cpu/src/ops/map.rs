//! A function of each element.

use pewter_graph::{Function, Result};

use super::strided::Walk;
use super::{GRAIN, Ops, piece};
use crate::array::{Array, Target};
use crate::memory::carve;

/// A block of a map's result. Its rows share the cache lines of an operand that is transposed.
const BLOCK: [usize; 2] = [16, 512];
/// A shorter run than this costs more to start than to compute.
const SHORTEST_RUN: usize = 16;

impl Ops {
    pub(super) fn map(
        &mut self,
        function: Function,
        operands: [Option<Array>; 3],
        out: &Target,
    ) -> Result<()> {
        let copied = operands[0].filter(|from| function == Function::Copy && from.dtype() == out.dtype());
        let mut walk = Walk::new(out, operands, 0);
        let (across, down) = (walk.take(SHORTEST_RUN), walk.take(2));
        let (high, wide) = (down.len.div_ceil(BLOCK[0]), across.len.div_ceil(BLOCK[1]));
        let grain = GRAIN.div_ceil(down.len.min(BLOCK[0]) * across.len.min(BLOCK[1]));
        let parts = [BLOCK[1]; 3];
        self.share(walk.count() * high * wide, grain, &parts, &|v, blocks, room| {
            let mut values = carve(room, parts);
            for block in blocks {
                let columns = piece(block % wide, BLOCK[1], across.len);
                let (corner, len) =
                    (across.advance(walk.at(block / wide / high), columns.start), columns.len());
                for row in piece(block / wide % high, BLOCK[0], down.len) {
                    let (at, strides) = (down.advance(corner, row), across.strides);
                    if let Some(from) = &copied {
                        // SAFETY: an element is in one block, and the pool's ranges are disjoint.
                        unsafe { out.copy_from(from, [at[0], at[1]], [strides[0], strides[1]], len) };
                        continue;
                    }
                    for (number, operand) in operands.iter().flatten().enumerate() {
                        operand.load(v, at[1 + number], strides[1 + number], &mut values[number][..len]);
                    }
                    let [a, b, c] = &mut values;
                    v.apply(function, &mut a[..len], b, c);
                    // SAFETY: as above.
                    unsafe { out.store(v, at[0], strides[0], &a[..len]) };
                }
            }
        })
    }
}
