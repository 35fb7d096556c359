//! Choices that change speed but not meaning.

use serde::Serialize;

use crate::caps::LARGEST_PAGE;
use crate::{Caps, Kind, Matrices};

#[derive(Debug, Clone)]
pub struct Tuning {
    /// Splits weights into aligned planes while uploading. Otherwise kernels read the file's layout.
    pub repack: bool,
    /// A matrix of more bytes is split by rows.
    pub largest_piece: usize,
    /// Multiplies quantised weights by 8-bit activations when there are few rows, above the portable tier.
    pub int8_activations: bool,
    /// Keeps matrix tiles as vectors of four and decodes weights in f16. Not for Metal: its matrix
    /// loads take only scalars, and its fast math may reorder the f16 steps and lose their exactness.
    pub packed_halves: bool,
    /// Keeps loops rolled. A software driver takes minutes to compile what a GPU wants unrolled.
    pub compact: bool,
    /// About how many matrix-vector workgroups keep the device busy.
    pub busy_groups: usize,
    /// The same for matrix tiles, each of which fills a whole core.
    pub busy_tiles: usize,
    /// Up to this many input rows, a product is a matrix-vector product for each.
    pub matvec_rows: usize,
    /// Replaces the shape that [`Tuning::matvec_shape`] works out.
    pub matvec: Option<MatvecShape>,
    /// Replaces the tile that [`Tuning::tile`] works out.
    pub tile: Option<Tile>,
    /// Replaces the tile that [`Tuning::gemm_tile`] works out.
    pub gemm: Option<GemmTile>,
}

/// How a workgroup shares out a matrix-vector product.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct MatvecShape {
    pub threads: usize,
    /// Threads that share a matrix row: a power of two.
    pub lanes: usize,
    /// Result columns of such a team.
    pub team_rows: usize,
    /// Units of each matrix row that a thread has in flight.
    pub depth: usize,
}

/// A workgroup's share of a product on cooperative matrices.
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
}

impl Tile {
    pub const fn new(rows: usize, columns: usize, round_units: usize, subgroups: [usize; 2]) -> Self {
        Self { rows, columns, round_units, subgroups_down: subgroups[0], subgroups_across: subgroups[1] }
    }

    pub fn workgroup_bytes(self, matrices: Matrices) -> usize {
        let operands = (self.rows + self.columns) * (32 * self.round_units + 8) * 2;
        operands + self.subgroups_down * self.subgroups_across * matrices.side * matrices.side * 4
    }
}

/// A workgroup's share of a product of arrays. The portable kernel takes squares of 64 or 128, whose side
/// times their depth is 2048.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct GemmTile {
    pub rows: usize,
    pub columns: usize,
    /// How much of k is staged at a time.
    pub depth: usize,
    pub subgroups_down: usize,
    pub subgroups_across: usize,
}

impl GemmTile {
    pub const fn new([rows, columns, depth]: [usize; 3], subgroups: [usize; 2]) -> Self {
        Self { rows, columns, depth, subgroups_down: subgroups[0], subgroups_across: subgroups[1] }
    }
}

impl Tuning {
    pub fn for_device(caps: &Caps) -> Self {
        let (busy_groups, busy_tiles) = match caps.kind {
            Kind::Discrete => (256, 80),
            Kind::Integrated | Kind::Virtual => (64, 32),
            Kind::Software => (4, 4),
        };
        Self {
            repack: caps.wraps().is_none(),
            // A wrapped piece is rounded out to pages at both ends.
            largest_piece: (caps.max_binding_bytes as usize).saturating_sub(2 * LARGEST_PAGE),
            int8_activations: caps.packed_dot,
            packed_halves: caps.family.is_none(),
            compact: caps.kind == Kind::Software,
            busy_groups,
            busy_tiles,
            matvec_rows: 4,
            matvec: None,
            tile: None,
            gemm: None,
        }
    }

    /// For `columns` results of `units` units each, where a result takes `matrices` matrix rows.
    pub(crate) fn matvec_shape(
        &self,
        columns: usize,
        units: usize,
        matrices: usize,
        dense: bool,
    ) -> MatvecShape {
        self.matvec.unwrap_or_else(|| {
            let threads = 256;
            let lanes = (units.next_power_of_two() / 2).clamp(4, 32);
            // A dense unit takes four or eight times the registers of a quantised one.
            let most_in_flight = if dense || self.compact { 2 } else { 4 };
            let groups = columns.div_ceil(threads / lanes);
            let team_rows = 1 << (groups / self.busy_groups).clamp(1, most_in_flight / matrices).ilog2();
            let depth =
                (most_in_flight / (team_rows * matrices)).min(units.div_ceil(lanes).next_power_of_two());
            MatvecShape { threads, lanes, team_rows, depth }
        })
    }

    /// For about `rows` input rows and a matrix of `columns` rows.
    pub(crate) fn tile(&self, caps: &Caps, matrices: Matrices, rows: usize, columns: usize) -> Tile {
        const SMALLEST: Tile = Tile::new(16, 32, 1, [2, 2]);
        let largest_first: &[Tile] = match (matrices.side, matrices.width) {
            (16, _) => &[
                Tile::new(128, 128, 2, [2, 4]),
                Tile::new(128, 64, 2, [4, 2]),
                Tile::new(64, 64, 2, [2, 2]),
                Tile::new(32, 64, 2, [2, 2]),
                // With too few tiles to hide the wait for memory, it is better to wait less often.
                Tile::new(32, 32, 8, [2, 1]),
            ],
            (_, 32..) => &[Tile::new(64, 64, 2, [2, 2]), Tile::new(32, 64, 2, [2, 2])],
            _ => &[SMALLEST],
        };
        let fitting =
            largest_first.iter().filter(|tile| tile.workgroup_bytes(matrices) <= caps.workgroup_memory_bytes);
        let busy = |tile: &&Tile| {
            tile.rows <= rows && (rows / tile.rows) * columns.div_ceil(tile.columns) >= self.busy_tiles
        };
        self.tile.or(fitting.clone().find(busy).or(fitting.clone().next_back()).copied()).unwrap_or(SMALLEST)
    }

    /// For `count` results of `m` by `n`, on `matrices` if there are any.
    /// A convolution `gathers` its second operand, which taller tiles do less often.
    pub(crate) fn gemm_tile(
        &self,
        caps: &Caps,
        matrices: Option<Matrices>,
        gathers: bool,
        [m, n, count]: [usize; 3],
    ) -> GemmTile {
        const PORTABLE: [GemmTile; 2] =
            [GemmTile::new([128, 128, 16], [1, 1]), GemmTile::new([64, 64, 32], [1, 1])];
        const WIDE: [GemmTile; 3] = [
            GemmTile::new([256, 128, 32], [4, 2]),
            GemmTile::new([128, 128, 32], [2, 2]),
            GemmTile::new([64, 64, 32], [2, 2]),
        ];
        const APPLE: [GemmTile; 2] =
            [GemmTile::new([64, 64, 32], [2, 2]), GemmTile::new([32, 32, 32], [2, 2])];
        const NARROW: [GemmTile; 1] = [GemmTile::new([32, 16, 32], [2, 2])];
        let largest_first: &[GemmTile] = match matrices.map(|matrices| (matrices.side, matrices.width)) {
            None if self.compact => &PORTABLE[1..],
            None => &PORTABLE,
            // The others fit in 32 KiB.
            Some((16, 32)) if gathers && caps.workgroup_memory_bytes >= 40 << 10 => &WIDE,
            Some((16, _)) => &WIDE[1..],
            Some((_, 32..)) => &APPLE,
            Some(_) => &NARROW,
        };
        let suits = |tile: &&GemmTile| {
            let busy = count * m.div_ceil(tile.rows) * n.div_ceil(tile.columns) >= self.busy_tiles;
            busy && 2 * m > tile.rows && 2 * n > tile.columns
        };
        self.gemm
            .unwrap_or(*largest_first.iter().find(suits).unwrap_or(&largest_first[largest_first.len() - 1]))
    }
}
