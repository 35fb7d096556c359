//! The vector operations that kernels are written in. An instruction set is one file that implements
//! them.
//!
//! A kernel is generic over [`Simd`], marked `#[inline(always)]` and called inside [`Simd::enter`], so
//! that it is compiled with that instruction set. Plain loops there are vectorised with it too.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

pub const LANES: usize = 8;
pub const CACHE_LINE: usize = 64;

/// An instruction set. A value proves that the processor has it.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &str;
    /// Tokens, at most 3, that a dense product takes at once without running out of registers.
    const DENSE_TOKENS: usize = 3;
    /// Vectors, at most 2, in each of the six rows of a packed product's tile.
    const TILE_VECTORS: usize = 2;
    /// [`LANES`] f32.
    type Floats: Copy;
    /// [`LANES`] 32-bit words, each an integer or four bytes.
    type Words: Copy;

    /// Runs `kernel`, a closure marked `#[inline(always)]`, with the instruction set enabled.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    /// Hints that the memory at `address`, which need not be valid, will be read soon.
    fn prefetch(self, address: *const u8);

    /// Returns `floats`, which the compiler must finish computing before any later prefetch. Left alone,
    /// it gathers the prefetches of a long block into one burst, and the memory then idles.
    fn settle(self, floats: Self::Floats) -> Self::Floats;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    /// The values of signed bytes.
    fn load_i8(self, bytes: &[u8; LANES]) -> Self::Floats;
    fn to_array(self, floats: Self::Floats) -> [f32; LANES];
    /// Rounds to the nearest, and to even on a tie. What is too large becomes infinite.
    fn to_f16(self, floats: Self::Floats) -> [u8; 2 * LANES];
    /// Lane `i` of vector `j` becomes lane `j` of vector `i`.
    #[inline(always)]
    fn transpose(self, mut square: [Self::Floats; LANES]) -> [Self::Floats; LANES] {
        let rows = square.map(|row| self.to_array(row));
        for column in 0..LANES {
            square[column] = self.load(&std::array::from_fn(|row| rows[row][column]));
        }
        square
    }
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    fn sum(self, floats: Self::Floats) -> f32;

    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::Words;
    fn load_u16(self, bytes: &[u8; 2 * LANES]) -> Self::Words;
    fn mask(self, words: Self::Words, mask: u32) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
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
    /// The values of signed integers.
    fn convert(self, words: Self::Words) -> Self::Floats;
    /// The floats with these bits.
    fn reinterpret(self, words: Self::Words) -> Self::Floats;

    /// For each lane, the sum over `i` and `b` of byte `b` of `codes[i]` times `x[i][b]`.
    ///
    /// Codes of 8 `bits` are signed. Narrower ones are not, and have at most 6. `x` holds no -128. Both
    /// have the same length, a multiple of 4.
    fn dot(self, codes: &[Self::Words], x: &[[i8; 4]], bits: usize) -> Self::Words;
}
