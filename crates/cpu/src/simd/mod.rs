//! The vector operations that kernels are written in. An instruction set is one file that implements
//! them.
//!
//! A kernel is generic over [`Simd`], marked `#[inline(always)]` and called inside [`Simd::enter`], so
//! that it is compiled with that instruction set. Plain loops there are vectorised with it too.

/// Runs a block inside [`Simd::enter`].
macro_rules! enter {
    ($simd:expr, $body:block) => {
        $simd.enter(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use enter;

/// Defines methods whose bodies use the file's instruction set and stay within their arguments.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only if `detect` found the instructions.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::{Avx2, AvxVnni};
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
#[cfg(target_arch = "aarch64")]
pub use neon::{Neon, NeonI8mm};
pub use portable::Portable;

use crate::math::ROUNDER;

/// Of a [`Narrow`] vector.
pub const LANES: usize = 8;
/// Of any vector.
pub const MAX_LANES: usize = 16;
pub const CACHE_LINE: usize = 64;

/// An instruction set. A value proves that the processor has it.
///
/// Loads and stores take the start of their slice, and panic if it is too short.
pub trait Simd: Copy + Send + Sync + 'static {
    const LANES: usize = LANES;
    /// Tokens, at most 6, that a dense product takes at once without running out of registers.
    const DENSE_TOKENS: usize = 3;
    /// Queries, 6 or 8, that attention takes at once.
    const QUERIES: usize = 6;
    /// Tokens, at most 64, that share each unpacking of a weight. They should fit the second-level cache.
    const TILE_TOKENS: usize = 16;
    /// Panels, at most 2, and tokens, at most 4, whose int8 sums are computed side by side.
    const DOT_TILE: [usize; 2] = [1, 1];
    /// Words that each of those sums takes in its turn.
    const DOT_WORDS: usize = 8;
    /// Whether a product of several tokens has code for each part of a block: quicker, but slow to compile.
    const UNROLLS: bool = true;
    /// Whether [`Simd::dot_pair`] is quicker than two of [`Simd::dot`].
    const PAIRS: bool = false;
    /// What [`Simd::dot`] adds to each signed code.
    const SIGNED_BIAS: i32 = 0;
    /// [`Simd::LANES`] f32.
    type Floats: Copy;
    /// As many 32-bit words, each an integer or four bytes.
    type Words: Copy;
    /// The instruction set for what does not fill these vectors, or gains nothing from this one.
    type Narrow: Narrow;

    fn narrow(self) -> Self::Narrow;

    /// Runs `kernel`, a closure marked `#[inline(always)]`, with the instruction set enabled.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// Hints that the memory at `address`, which need not be valid, will be read soon.
    fn prefetch(self, address: *const u8);

    /// Returns `floats`, which the compiler must finish computing before any later prefetch. Left alone,
    /// it gathers the prefetches of a long block into one burst, and the memory then idles.
    fn settle(self, floats: Self::Floats) -> Self::Floats;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    /// The values of signed bytes.
    fn load_i8(self, bytes: &[u8]) -> Self::Floats;
    fn store(self, floats: Self::Floats, out: &mut [f32]);
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The larger, and NaN if `a` is. A NaN in `b` may be lost.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sum(self, floats: Self::Floats) -> f32;
    /// A NaN may be lost.
    fn largest(self, floats: Self::Floats) -> f32;
    fn bits(self, floats: Self::Floats) -> Self::Words;

    fn load_words(self, bytes: &[u8]) -> Self::Words;
    fn load_u16(self, bytes: &[u8]) -> Self::Words;
    fn mask(self, words: Self::Words, mask: u32) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: usize) -> Self::Words;
    fn shift_right(self, words: Self::Words, bits: usize) -> Self::Words;
    fn shift_right_signed(self, words: Self::Words, bits: usize) -> Self::Words;
    /// The highest `bits` bits of each byte, moved to its lowest.
    #[inline(always)]
    fn top_bits(self, bytes: Self::Words, bits: usize) -> Self::Words {
        self.mask(self.shift_right(bytes, 8 - bits), ((1 << bits) - 1) * 0x0101_0101)
    }
    /// Replaces each byte, which is below 16, by its entry in `table`.
    fn look_up(self, bytes: Self::Words, table: &[i8; 16]) -> Self::Words;
    /// The entry of `table` for each index, which is taken modulo the table's length: a power of two.
    fn gather(self, table: &[u32], indices: Self::Words) -> Self::Words;
    /// The values of signed integers.
    fn convert(self, words: Self::Words) -> Self::Floats;
    /// The floats with these bits.
    fn reinterpret(self, words: Self::Words) -> Self::Floats;

    /// Adds to each lane of `sums` the sum over `i` and `b` of byte `b` of `codes[i]` times `x[i][b]`.
    ///
    /// Codes of 8 `bits` are signed. Narrower ones are not, and have at most 7. `x` holds no -128. Both
    /// have the same length, which is [`Simd::DOT_WORDS`] or 4.
    fn dot(self, sums: Self::Words, codes: &[Self::Words], x: &[[i8; 4]], bits: usize) -> Self::Words;

    /// Two consecutive words of codes, in the order that [`Simd::dot_pair`] takes them.
    #[inline(always)]
    fn interleave(self, codes: [Self::Words; 2]) -> [Self::Words; 2] {
        codes
    }

    /// [`Simd::dot`] for two tokens, with interleaved `codes` and sums that start at the bits of `starts`.
    #[inline(always)]
    fn dot_pair(
        self,
        starts: [f32; 2],
        codes: &[Self::Words],
        x: [&[[i8; 4]]; 2],
        bits: usize,
    ) -> [Self::Words; 2] {
        [0, 1].map(|token| self.dot(self.bits(self.splat(starts[token])), codes, x[token], bits))
    }

    /// `scale` times the integers that were added to the bits of [`ROUNDER`] to make `sums`.
    ///
    /// As a float, a sum is `ROUNDER` plus its integer, so it needs no conversion. A scale has so few bits
    /// that its product with `ROUNDER` is exact, and a fused multiply-add then rounds only the result.
    #[inline(always)]
    fn scale_sums(self, sums: Self::Words, scale: Self::Floats) -> Self::Floats {
        self.mul_add(self.reinterpret(sums), scale, self.mul(scale, self.splat(-ROUNDER)))
    }
}

/// An instruction set whose vectors have [`LANES`] lanes.
pub trait Narrow: Simd {
    /// Vectors, at most 2, in each of the six rows of a packed product's tile.
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn to_array(self, floats: Self::Floats) -> [f32; LANES] {
        let mut array = [0.0; LANES];
        self.store(floats, &mut array);
        array
    }
    /// Rounds to the nearest, and to even on a tie. What is too large becomes infinite.
    fn to_f16(self, floats: Self::Floats) -> [u8; 2 * LANES];
    /// Lane `i` of vector `j` becomes lane `j` of vector `i`.
    #[inline(always)]
    fn transpose(self, mut square: [Self::Floats; LANES]) -> [Self::Floats; LANES] {
        let rows = square.map(|row| self.to_array(row));
        for column in 0..LANES {
            square[column] = self.load(&rows.map(|row| row[column]));
        }
        square
    }
}

/// A mask that keeps any index within `table`.
#[inline(always)]
fn last(table: &[u32]) -> i32 {
    i32::from(u16::try_from(table.len().wrapping_sub(1)).expect("a table is short, and not empty"))
}

/// [`Simd::gather`] without an instruction for it.
#[inline(always)]
fn gather(table: &[u32], mut indices: [u32; LANES]) -> [u32; LANES] {
    for index in &mut indices {
        *index = table[*index as usize & last(table) as usize];
    }
    indices
}

/// The value whose bytes are at the start of `slice`.
#[inline(always)]
fn read<T: bytemuck::Pod, E: bytemuck::Pod>(slice: &[E]) -> T {
    assert!(size_of::<T>() <= size_of_val(slice));
    // SAFETY: the slice is long enough, and any bytes make a `T`.
    unsafe { slice.as_ptr().cast::<T>().read_unaligned() }
}

#[inline(always)]
fn write<T: bytemuck::Pod>(vector: T, out: &mut [f32]) {
    assert!(size_of::<T>() <= size_of_val(out));
    // SAFETY: the slice is long enough, and any bytes make floats.
    unsafe { out.as_mut_ptr().cast::<T>().write_unaligned(vector) }
}
