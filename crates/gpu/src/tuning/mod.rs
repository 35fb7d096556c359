//! Choices that change speed but not meaning.

mod matvec;
mod measure;
mod portable_tiles;
mod stopwatch;
mod tiles;

use std::collections::BTreeMap;
use std::ops::Range;

use pewter_graph::{Graph, Op, Rows};
use serde::Serialize;

pub(crate) use self::matvec::{Matvec, MatvecShape};
pub use self::measure::Measured;
pub(crate) use self::tiles::Tile;
use crate::caps::LARGEST_PAGE;
use crate::{Caps, Family, Kind, Matrices};

/// Up to this many rows, sharing a tile among them is never worth it.
pub(crate) const FEW_ROWS: usize = 4;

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
    /// Prefers a matrix-vector product's input in registers to one in workgroup memory.
    pub input_in_registers: bool,
    /// Prefers short sums in f16 for quantised weights, where there are no cooperative matrices.
    pub half_sums: bool,
    /// Keeps a workgroup's memory within 16 KiB, so that a core of an Apple GPU has room for several.
    pub small_groups: bool,
    /// Keeps loops rolled. A software driver takes minutes to compile what a GPU wants unrolled.
    pub compact: bool,
    /// About how many matrix-vector workgroups keep the device busy.
    pub busy_groups: usize,
    /// The same for matrix tiles, each of which fills a whole core.
    pub busy_tiles: usize,
    /// The option that [`crate::Gpu::measure`] found best for each tunable. One that is no longer on offer
    /// is passed over.
    pub choices: BTreeMap<String, String>,
    /// Which option the other tunables get, counting round. The first is the rule of thumb.
    pub unmeasured: usize,
    /// Replaces the tile that [`Tuning::gemm_tile`] works out.
    pub gemm: Option<GemmTile>,
}

/// The kind of step that a choice is made for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Workload {
    OneRow,
    FewRows(usize),
    /// Whether this many rows are still few.
    Crossover(usize),
    Tiles(usize),
    LongContext,
}

/// `rows` sequences, each with one token at `position`.
#[derive(Debug, Clone, Copy)]
pub struct TrialStep {
    rows: usize,
    position: usize,
}

/// A choice that lowering made, and that a measurement could make better.
pub struct Tunable {
    key: String,
    options: Vec<String>,
    nodes: Range<usize>,
    step: TrialStep,
    /// Tunables are measured in this order, as far as there is time.
    rank: usize,
}

impl Tunable {
    pub(crate) fn new(subject: &str, workload: Workload, options: Vec<String>, nodes: Range<usize>) -> Self {
        debug_assert!(options.len() <= Tuning::MAX_OPTIONS, "{options:?}");
        let (what, rows, position, rank) = match workload {
            Workload::OneRow => ("one row".into(), 1, 0, 0),
            Workload::LongContext => ("splits".into(), 1, 8191, 2),
            Workload::FewRows(rows) => (format!("{rows} rows"), rows, 0, 4),
            Workload::Crossover(rows) => ("most rows without tiles".into(), rows, 0, 7),
            Workload::Tiles(rows) => {
                let rank = match rows {
                    ..=16 => 5,
                    17..=32 => 3,
                    33..=128 => 6,
                    _ => 1,
                };
                (format!("tiles for {rows}"), rows, 0, rank)
            }
        };
        Self { key: format!("{subject}, {what}"), options, nodes, step: TrialStep { rows, position }, rank }
    }

    /// The nodes to time, if they can run alone and steps like the trial's are usual for them.
    fn piece(&self, graph: &Graph) -> Option<Graph> {
        const USUAL_OUTPUTS: usize = 32;
        let piece = graph.piece(self.nodes.clone()).ok()?;
        let over_tokens = piece.inputs().iter().any(|&input| piece.info(input).shape.rows == Rows::Tokens);
        // A trial's logits are all equal, which would send every row to the same experts.
        let is_lopsided =
            self.step.rows > 1 && piece.nodes().iter().any(|node| matches!(node.op, Op::Experts(_)));
        ((over_tokens || self.step.rows <= USUAL_OUTPUTS) && !is_lopsided).then_some(piece)
    }
}

/// About how many cores an Apple GPU has. Metal tells only its name, such as "Apple M3 Max".
fn apple_cores(name: &str) -> usize {
    match name.split(' ').nth(2) {
        Some("Pro") => 16,
        Some("Max") => 32,
        Some("Ultra") => 64,
        _ => 8,
    }
}

/// Without repeats, in their order.
pub(crate) fn distinct<T: PartialEq>(options: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for option in options {
        if !kept.contains(&option) {
            kept.push(option);
        }
    }
    kept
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
    /// No tunable has more options, since each takes a compilation to try.
    pub const MAX_OPTIONS: usize = 8;

    pub fn for_device(caps: &Caps) -> Self {
        let apple = caps.family == Some(Family::Apple7);
        let (busy_groups, busy_tiles) = match caps.kind {
            Kind::Integrated if apple => (8 * apple_cores(&caps.name), 4 * apple_cores(&caps.name)),
            Kind::Discrete => (256, 80),
            Kind::Integrated | Kind::Virtual => (64, 32),
            Kind::Software => (4, 4),
        };
        Self {
            // A profile reads the file's layout as its Mac would, even where the memory has to be copied.
            repack: if caps.family.is_some() { !caps.unified_memory } else { caps.wraps().is_none() },
            // A wrapped piece is rounded out to pages at both ends.
            largest_piece: (caps.max_binding_bytes as usize).saturating_sub(2 * LARGEST_PAGE),
            int8_activations: caps.packed_dot,
            packed_halves: caps.family.is_none(),
            input_in_registers: caps.family.is_some(),
            // The oldest Macs' GPUs convert f16 for each operation.
            half_sums: caps.family != Some(Family::Mac2),
            small_groups: apple,
            compact: caps.kind == Kind::Software,
            busy_groups,
            busy_tiles,
            choices: BTreeMap::new(),
            unmeasured: 0,
            gemm: None,
        }
    }

    /// The index of the option to take.
    pub(crate) fn answer(&self, Tunable { key, options, .. }: &Tunable) -> usize {
        let measured =
            self.choices.get(key).and_then(|chosen| options.iter().position(|option| option == chosen));
        measured.unwrap_or(self.unmeasured % options.len())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Api, Profile};

    #[test]
    fn a_profile_reads_its_macs_layout_on_a_gpu_that_cannot_wrap_a_file() {
        let [_, _, radeon, _] = Profile::ALL.map(Profile::caps);
        let card = Caps { api: Api::Vulkan, family: None, wrap_alignment: None, ..radeon };
        let repacks = Profile::ALL.map(|profile| Tuning::for_device(&profile.confine(&card)).repack);
        assert_eq!(repacks, [true, false, true, false]);
    }

    #[test]
    fn a_larger_apple_gpu_is_given_more_workgroups() {
        let [.., apple] = Profile::ALL.map(Profile::caps);
        let busy = |name: &str| Tuning::for_device(&Caps { name: name.into(), ..apple.clone() }).busy_tiles;
        let names = ["Apple M1", "Apple M2 Pro", "Apple M4 Max", "Apple M3 Ultra"];
        assert!(names.map(busy).is_sorted_by(|smaller, larger| smaller < larger));
    }
}
