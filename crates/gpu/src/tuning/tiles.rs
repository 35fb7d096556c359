//! The tiles worth trying for a product on cooperative matrices. The first of each list is the rule of thumb.

use std::fmt;

use serde::Serialize;

use super::{Tuning, distinct};
use crate::{Caps, Matrices};

/// A workgroup's share of the product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Tile {
    /// Input rows.
    pub rows: usize,
    /// Matrix rows.
    pub columns: usize,
    /// Units of 32 that are staged at a time.
    pub round_units: usize,
    pub subgroups_down: usize,
    pub subgroups_across: usize,
    pub subgroups_deep: usize,
    /// Rounds that are being loaded while one is multiplied.
    pub ahead: usize,
    /// Rounds that workgroup memory holds. Two need one barrier less.
    pub buffers: usize,
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, round_units, ahead, buffers, .. } = self;
        let (down, across, deep) = (self.subgroups_down, self.subgroups_across, self.subgroups_deep);
        write!(f, "{rows}x{columns}x{round_units} by {down}x{across}x{deep}, {ahead} ahead, {buffers} held")
    }
}

const fn tile(size: [usize; 3], subgroups: [usize; 3], ahead: usize, buffers: usize) -> Tile {
    let ([rows, columns, round_units], [subgroups_down, subgroups_across, subgroups_deep]) =
        (size, subgroups);
    Tile { rows, columns, round_units, subgroups_down, subgroups_across, subgroups_deep, ahead, buffers }
}

// The rule of thumb is the first that keeps the device busy. Here those that do most with a loaded byte come first.
const FOR_16: &[Tile] = &[
    tile([128, 128, 2], [2, 2, 2], 1, 1),
    tile([128, 128, 1], [2, 2, 1], 1, 1),
    tile([128, 64, 2], [2, 2, 2], 2, 1),
    tile([64, 64, 2], [2, 2, 1], 1, 1),
    tile([32, 64, 4], [1, 2, 4], 2, 1),
    tile([32, 64, 2], [1, 2, 2], 1, 1),
    tile([32, 32, 4], [1, 1, 4], 2, 1),
    tile([32, 32, 8], [1, 1, 8], 1, 1),
    tile([16, 64, 4], [1, 2, 4], 2, 1),
    tile([16, 32, 8], [1, 1, 8], 1, 1),
];
// Experts are many and have few rows each, so a wide tile still keeps the device busy, and reads its input less often.
// Each comes with the usual rows of an expert from which it serves. One tile should take most experts whole.
const FOR_EXPERTS_16: [(usize, Tile); 3] = [
    (128, tile([128, 128, 1], [2, 2, 1], 1, 1)),
    (32, tile([64, 128, 1], [1, 4, 1], 1, 1)),
    (0, tile([16, 64, 2], [1, 2, 2], 2, 1)),
];
// Apple's start from the tile that llama.cpp uses there, of which a core holds several.
const FOR_8: &[Tile] = &[
    tile([32, 64, 1], [2, 2, 1], 0, 1),
    tile([32, 64, 1], [2, 2, 1], 1, 1),
    tile([64, 64, 1], [2, 2, 1], 0, 1),
    tile([64, 64, 1], [2, 2, 1], 1, 1),
    tile([64, 64, 2], [2, 2, 1], 1, 1),
    tile([32, 64, 2], [2, 2, 1], 1, 1),
    tile([32, 32, 1], [2, 2, 1], 1, 1),
    tile([16, 64, 2], [1, 4, 1], 1, 1),
    tile([16, 32, 4], [1, 2, 2], 2, 1),
];
const FOR_NARROW_SUBGROUPS: &[Tile] = &[
    tile([16, 32, 1], [2, 2, 1], 0, 1),
    tile([16, 32, 2], [2, 2, 1], 1, 2),
    tile([16, 16, 4], [2, 1, 2], 2, 1),
];

impl Tile {
    fn fits(self, caps: &Caps, Matrices { side, width }: Matrices) -> bool {
        let subgroups = self.subgroups_down * self.subgroups_across * self.subgroups_deep;
        let operands = self.buffers * (self.rows + self.columns) * (32 * self.round_units + 8) * 2;
        operands + subgroups * side * side * 4 <= caps.workgroup_memory_bytes
            && subgroups * width <= 256
            // For the gate and for `up`.
            && self.columns >= 2 * side * self.subgroups_across
            && (4 * self.rows * self.round_units).is_multiple_of(subgroups * width)
            && (side * side / width).is_multiple_of(self.subgroups_deep)
    }
}

impl Tuning {
    /// For about `rows` input rows of each expert.
    pub(crate) fn expert_tiles(&self, caps: &Caps, matrices: Matrices, rows: usize) -> Vec<Tile> {
        let suits = |(least, tile): &(usize, Tile)| {
            matrices.side == 16 && rows >= *least && tile.fits(caps, matrices)
        };
        let wide = FOR_EXPERTS_16.into_iter().find(suits).map(|(_, tile)| tile).into_iter();
        let mut tiles = distinct(wide.chain(self.tiles(caps, matrices, rows, usize::MAX / rows)));
        tiles.truncate(Self::MAX_OPTIONS);
        tiles
    }

    /// For about `rows` input rows and a matrix of `columns` rows. It is empty if no tile fits the device.
    pub(crate) fn tiles(&self, caps: &Caps, matrices: Matrices, rows: usize, columns: usize) -> Vec<Tile> {
        let all = match (matrices.side, matrices.width) {
            (16, _) => FOR_16,
            (_, 32..) => FOR_8,
            _ => FOR_NARROW_SUBGROUPS,
        };
        let mut tiles = Vec::from_iter(all.iter().copied().filter(|tile| tile.fits(caps, matrices)));
        let nearest = tiles.iter().map(|tile| tile.rows).filter(|&height| height <= rows).max();
        let tallest = nearest.or(tiles.iter().map(|tile| tile.rows).min()).unwrap_or(0);
        let least = if rows > 32 { tallest.min(rows / 2) / 2 } else { tallest };
        tiles.retain(|tile| (least..=tallest).contains(&tile.rows));
        let busy =
            |tile: &&Tile| rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns) >= self.busy_tiles;
        let usual = if self.compact { tiles.first() } else { tiles.iter().find(busy).or(tiles.last()) };
        distinct(usual.into_iter().chain(&tiles).copied())
    }
}
