//! The matrix product behind matmul, dense linears and convolutions.
//!
//! A task owns a block of the result and sums it in f32. For each slice of the terms it packs both
//! factors as f32 rows. Those of the right one lie an odd number of cache lines apart, so that a column of
//! tiles stays in the first-level cache while the rows of the left one pass.

use std::ops::Range;

use pewter_graph::{Function, Result};

use super::strided::{Plane, Walk};
use super::vectors::{Rows, TILE_COLUMNS, TILE_ROWS, Vectors};
use super::{Ops, dense, piece, pieces};
use crate::array::{Array, Strided, Target};
use crate::memory::{LINE, carve};

/// For this many rows or fewer, reading the right factor is most of the work.
pub const FEW_ROWS: usize = 12;
/// The rows, terms and columns of a block. It and its factors stay in the second-level cache.
const BLOCK: [usize; 3] = [192, 192, 256];
/// The same for few rows, which read the right factor in long runs: down its columns, or along its rows.
const DOT_BLOCK: [usize; 3] = [FEW_ROWS, 2048, 64];
const FLAT_BLOCK: [usize; 3] = [FEW_ROWS, 16, 1024];
/// Fewer multiplications than this are not worth handing to another thread.
pub const GRAIN_PRODUCTS: usize = 1 << 16;
/// Blocks are cut smaller until each thread has this many.
pub const BLOCKS_PER_THREAD: usize = 2;

/// The stride of packed rows of `width`.
pub fn padded(width: usize) -> usize {
    width.next_multiple_of(TILE_COLUMNS) | LINE
}

/// The right factor of a product.
pub trait Factor {
    fn pack(&self, v: &dyn Vectors, terms: Range<usize>, columns: Range<usize>, out: Rows<'_>);

    /// `columns` from `term` on, if dot products can read them where they lie.
    fn in_place(&self, _term: usize, _columns: Range<usize>) -> Option<dense::Vectors<'_>> {
        None
    }
}

impl Factor for Plane<'_> {
    fn pack(&self, v: &dyn Vectors, terms: Range<usize>, columns: Range<usize>, out: Rows<'_>) {
        self.load(v, terms, columns, out);
    }

    fn in_place(&self, term: usize, columns: Range<usize>) -> Option<dense::Vectors<'_>> {
        let (dtype, [down, across]) = (self.array.dtype(), self.strides);
        let bytes = self.array.bytes_from(self.at(term, columns.start)).filter(|_| down == 1)?;
        Some(dense::Vectors { dtype, bytes, stride: dtype.bytes(across), count: columns.len() })
    }
}

/// Adds to `out` the product of `rows` rows of `a` with `columns` of `b` from `term` on. `is_few` describes
/// the whole op, so that the order of a sum does not depend on how the op is cut into blocks.
pub fn add_block(
    v: &dyn Vectors,
    (rows, a): (usize, Strided<'_>),
    (b, term, columns): (&dyn Factor, usize, Range<usize>),
    is_few: bool,
    room: &mut [f32],
    out: Rows<'_>,
) {
    if let Some(b) = b.in_place(term, columns.clone()).filter(|_| is_few) {
        return v.add_dots(rows, a, b, out);
    }
    let (width, stride) = (columns.len(), padded(columns.len()));
    let (room, whole) = (&mut room[..a.width * stride], width.next_multiple_of(TILE_COLUMNS));
    b.pack(v, term..term + a.width, columns, Rows { values: room, stride });
    if width < whole {
        // What is left there could be subnormal, and slow.
        room.chunks_exact_mut(stride).for_each(|row| row[width..whole].fill(0.0));
    }
    v.add_product(rows, a, Strided::new(room, stride, whole), out);
}

/// One of a batch of products, `alpha * a · b + beta * addend`.
pub struct Product<'a, B> {
    pub a: Plane<'a>,
    pub b: B,
    pub addend: Option<Plane<'a>>,
    /// Where it lies in the result.
    pub out: Plane<'a>,
}

impl<'a> Product<'a, Plane<'a>> {
    fn transposed(self) -> Self {
        let [a, b, out] = [self.b, self.a, self.out].map(Plane::transposed);
        Self { a, b, addend: self.addend.map(Plane::transposed), out }
    }
}

/// What the products of a batch share.
pub struct Batch<'a> {
    pub count: usize,
    /// Rows, terms and columns.
    pub dims: [usize; 3],
    pub alpha: f32,
    pub beta: f32,
    pub out: &'a Target<'a>,
}

impl Ops {
    pub(super) fn matmul(
        &mut self,
        [a, b]: [Array; 2],
        addend: Option<Array>,
        [alpha, beta]: [f32; 2],
        out: &Target,
    ) -> Result<()> {
        let (walk, [m, n]) = (Walk::new(out, [Some(a), Some(b), addend], 2), out.dims());
        let batch = Batch { count: walk.count(), dims: [m, a.axis(0).0, n], alpha, beta, out };
        self.multiply_planes(batch, &|item| {
            let at = walk.at(item);
            let [a, b, out] = [Plane::new(a, at[1]), Plane::new(b, at[2]), Plane::new(**out, at[0])];
            Product { a, b, addend: addend.map(|addend| Plane::new(addend, at[3])), out }
        })
    }

    pub(super) fn multiply_planes<'a>(
        &mut self,
        batch: Batch<'_>,
        product: &(dyn Fn(usize) -> Product<'a, Plane<'a>> + Sync),
    ) -> Result<()> {
        // Few columns would leave most of each vector empty, so they become few rows.
        let [m, k, n] = batch.dims;
        let is_turned = n <= FEW_ROWS && n < m;
        let batch = Batch { dims: if is_turned { [n, k, m] } else { batch.dims }, ..batch };
        self.multiply(&batch, &|item| if is_turned { product(item).transposed() } else { product(item) })
    }

    pub(super) fn multiply<'a, B: Factor>(
        &mut self,
        batch: &Batch<'_>,
        product: &(dyn Fn(usize) -> Product<'a, B> + Sync),
    ) -> Result<()> {
        let [m, k, n] = batch.dims;
        let [rows, terms, columns] =
            batch.block(product(0).b.in_place(0, 0..1).is_some(), self.pool.threads());
        let (high, wide, stride) = (m.div_ceil(rows), n.div_ceil(columns), padded(columns));
        let parts = [rows * terms, terms * stride, rows * stride, columns];
        let grain = GRAIN_PRODUCTS.div_ceil(rows.max(FEW_ROWS) * k * columns);
        self.share(batch.count * high * wide, grain, &parts, &|v, blocks, room| {
            let [left, right, sums, added] = carve(room, parts);
            for block in blocks {
                let Product { a, b, addend, out } = product(block / high / wide);
                let (rows, columns) = (piece(block % high, rows, m), piece(block / high % wide, columns, n));
                let sums = &mut sums[..rows.len() * stride];
                sums.fill(0.0);
                for terms in pieces(0..k, terms) {
                    a.load(v, rows.clone(), terms.clone(), Rows { values: left, stride: terms.len() });
                    let a = (rows.len(), Strided::new(left, terms.len(), terms.len()));
                    let to = Rows { values: sums, stride };
                    add_block(v, a, (&b, terms.start, columns.clone()), m <= FEW_ROWS, right, to);
                }
                for (row, sums) in rows.zip(sums.chunks_exact_mut(stride)) {
                    let (sums, added) = (&mut sums[..columns.len()], &mut added[..columns.len()]);
                    if batch.alpha != 1.0 {
                        v.scale(sums, batch.alpha);
                    }
                    if let Some(addend) = &addend {
                        addend.array.load(v, addend.at(row, columns.start), addend.strides[1], added);
                        v.apply(Function::AddScaled(batch.beta), sums, added, &[]);
                    }
                    // SAFETY: an element is in one block, and the pool's ranges are disjoint.
                    unsafe { batch.out.store(v, out.at(row, columns.start), out.strides[1], sums) };
                }
            }
        })
    }
}

impl Batch<'_> {
    /// The rows, terms and columns of a block. The terms, and so the sums, do not depend on `threads`.
    fn block(&self, is_in_place: bool, threads: usize) -> [usize; 3] {
        let [m, k, n] = self.dims;
        let [rows, terms, columns] = match (m <= FEW_ROWS, is_in_place) {
            (true, true) => DOT_BLOCK,
            (true, false) => FLAT_BLOCK,
            (false, _) => BLOCK,
        };
        let (mut high, mut wide) = (m.div_ceil(rows), n.div_ceil(columns));
        while threads > 1 && self.count * high * wide < BLOCKS_PER_THREAD * threads {
            match (m / high, n / wide) {
                (rows, columns) if rows > columns && rows >= 8 * TILE_ROWS => high += 1,
                (_, columns) if columns >= 4 * TILE_COLUMNS => wide += 1,
                _ => break,
            }
        }
        let rows = m.div_ceil(high).next_multiple_of(TILE_ROWS);
        [rows.min(m), terms.min(k), n.div_ceil(wide).next_multiple_of(TILE_COLUMNS)]
    }
}
