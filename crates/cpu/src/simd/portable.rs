//! What every processor of the target has: SSE2 on x86-64, NEON on Arm, else scalar code.

use bytemuck::cast;
use wide::{f32x8, i16x8, i16x16, i32x8, u32x8};

use super::{LANES, Narrow, Simd, gather, read, write};
use crate::math::{ROUNDER, larger};

#[derive(Clone, Copy)]
pub struct Portable;

macro_rules! inlined {
    ($($method:item)*) => {$(
        #[inline(always)]
        $method
    )*};
}

impl Simd for Portable {
    const UNROLLS: bool = false;
    type Floats = f32x8;
    type Words = u32x8;
    type Narrow = Self;

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    inlined! {
        fn narrow(self) -> Self { self }
        fn prefetch(self, _: *const u8) {}
        fn settle(self, floats: f32x8) -> f32x8 { floats }
        fn splat(self, value: f32) -> f32x8 { f32x8::splat(value) }
        fn load(self, values: &[f32]) -> f32x8 { read(values) }
        fn load_f16(self, bytes: &[u8]) -> f32x8 {
            let halves = self.load_u16(bytes);
            let magnitude: i32x8 = cast(self.mask(halves, 0x7fff));
            let is_subnormal = (magnitude - i32x8::splat(0x0400)) >> 31u32;
            let is_not_finite = (i32x8::splat(0x7bff) - magnitude) >> 31u32;
            let normal = ((magnitude << 13u32) + i32x8::splat((127 - 15) << 23))
                | (is_not_finite & i32x8::splat(0xff << 23));
            let subnormal: i32x8 = cast(f32x8::from_i32x8(magnitude) * f32x8::splat(1.0 / 16_777_216.0));
            let unsigned: u32x8 = cast((is_subnormal & subnormal) | (!is_subnormal & normal));
            cast(unsigned | self.mask(halves, 0x8000) << 16u32)
        }
        fn load_i8(self, bytes: &[u8]) -> f32x8 {
            f32x8::from_i32x8(i32x8::from_i16x8(i16x8::from_array(read::<[i8; LANES], _>(bytes).map(i16::from))))
        }
        fn store(self, floats: f32x8, out: &mut [f32]) { write(floats, out) }
        fn add(self, a: f32x8, b: f32x8) -> f32x8 { a + b }
        fn mul(self, a: f32x8, b: f32x8) -> f32x8 { a * b }
        fn mul_add(self, a: f32x8, b: f32x8, c: f32x8) -> f32x8 { a.mul_add(b, c) }
        fn max(self, a: f32x8, b: f32x8) -> f32x8 {
            let is_larger = b.simd_gt(a);
            (is_larger & b) | (!is_larger & a)
        }
        fn largest(self, floats: f32x8) -> f32 { floats.to_array().into_iter().fold(f32::NEG_INFINITY, larger) }
        fn bits(self, floats: f32x8) -> u32x8 { cast(floats) }
        fn sum(self, floats: f32x8) -> f32 { floats.reduce_add() }

        fn load_words(self, bytes: &[u8]) -> u32x8 { read(bytes) }
        fn load_u16(self, bytes: &[u8]) -> u32x8 {
            cast(i32x8::from_u16x8(read(bytes)))
        }
        fn mask(self, words: u32x8, mask: u32) -> u32x8 { words & u32x8::splat(mask) }
        fn or(self, a: u32x8, b: u32x8) -> u32x8 { a | b }
        fn xor(self, a: u32x8, b: u32x8) -> u32x8 { a ^ b }
        fn shift_left(self, words: u32x8, bits: usize) -> u32x8 { words << bits as u32 }
        fn shift_right(self, words: u32x8, bits: usize) -> u32x8 { words >> bits as u32 }
        fn shift_right_signed(self, words: u32x8, bits: usize) -> u32x8 {
            cast(cast::<_, i32x8>(words) >> bits as u32)
        }
        fn gather(self, table: &[u32], indices: u32x8) -> u32x8 { cast(gather(table, cast(indices))) }
        fn convert(self, words: u32x8) -> f32x8 { f32x8::from_i32x8(cast(words)) }
        fn reinterpret(self, words: u32x8) -> f32x8 { cast(words) }

        fn dot(self, sums: u32x8, codes: &[u32x8], x: &[[i8; 4]], _: usize) -> u32x8 {
            let mut total: i32x8 = cast(sums);
            for i in 0..codes.len() {
                let codes: i16x16 = cast(codes[i]);
                let x: i16x16 = cast(i32x8::splat(cast(x[i])));
                // The even bytes and then the odd ones, each widened in place.
                total += ((codes << 8u32) >> 8u32).dot((x << 8u32) >> 8u32) + (codes >> 8u32).dot(x >> 8u32);
            }
            cast(total)
        }
        // Here a multiply-add may round twice.
        fn scale_sums(self, sums: u32x8, scale: f32x8) -> f32x8 {
            (self.reinterpret(sums) - f32x8::splat(ROUNDER)) * scale
        }
    }

    fn look_up(self, bytes: u32x8, table: &[i8; 16]) -> u32x8 {
        cast(cast::<_, [u8; 4 * LANES]>(bytes).map(|byte| table[usize::from(byte & 15)]))
    }
}

impl Narrow for Portable {
    const TILE_VECTORS: usize = if cfg!(target_arch = "aarch64") { 2 } else { 1 };

    fn to_f16(self, floats: f32x8) -> [u8; 2 * LANES] {
        cast(floats.to_array().map(half::f16::from_f32_const))
    }
}
