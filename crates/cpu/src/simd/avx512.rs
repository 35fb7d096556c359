//! x86-64 with AVX-512 and its 8-bit dot product, VNNI.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;

use super::{Avx2, Simd, last, read, write};

#[derive(Clone, Copy)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle(mut floats: __m512) -> __m512 {
    // SAFETY: it holds no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) floats, options(nomem, nostack, preserves_flags)) };
    floats
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const DENSE_TOKENS: usize = 6;
    const QUERIES: usize = 8;
    const TILE_TOKENS: usize = 64;
    const DOT_TILE: [usize; 2] = [2, 4];
    const DOT_WORDS: usize = 1;
    const SIGNED_BIAS: i32 = 128;
    type Floats = __m512;
    type Words = __m512i;
    type Narrow = Avx2;

    fn narrow(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only if `detect` found the instructions.
        unsafe { enabled(kernel) }
    }

    methods! {
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn settle(floats: __m512) -> __m512 { settle(floats) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(values: &[f32]) -> __m512 { transmute::<[f32; 16], __m512>(read(values)) }
        fn load_f16(bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(read(bytes)) }
        fn load_i8(bytes: &[u8]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read(bytes))) }
        fn store(floats: __m512, out: &mut [f32]) -> () { write(transmute::<__m512, [f32; 16]>(floats), out) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(b, a) }
        fn largest(floats: __m512) -> f32 { _mm512_reduce_max_ps(floats) }
        fn bits(floats: __m512) -> __m512i { _mm512_castps_si512(floats) }
        fn sum(floats: __m512) -> f32 { _mm512_reduce_add_ps(floats) }

        fn load_words(bytes: &[u8]) -> __m512i { transmute::<[u32; 16], __m512i>(read(bytes)) }
        fn load_u16(bytes: &[u8]) -> __m512i { _mm512_cvtepu16_epi32(read(bytes)) }
        fn mask(words: __m512i, mask: u32) -> __m512i {
            _mm512_and_si512(words, _mm512_set1_epi32(mask as i32))
        }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(words: __m512i, bits: usize) -> __m512i {
            _mm512_sll_epi32(words, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(words: __m512i, bits: usize) -> __m512i {
            _mm512_srl_epi32(words, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right_signed(words: __m512i, bits: usize) -> __m512i {
            _mm512_sra_epi32(words, _mm_cvtsi32_si128(bits as i32))
        }
        fn look_up(bytes: __m512i, table: &[i8; 16]) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), bytes)
        }
        fn gather(table: &[u32], indices: __m512i) -> __m512i {
            _mm512_i32gather_epi32::<4>(_mm512_and_si512(indices, _mm512_set1_epi32(last(table))), table.as_ptr().cast())
        }
        fn convert(words: __m512i) -> __m512 { _mm512_cvtepi32_ps(words) }
        fn reinterpret(words: __m512i) -> __m512 { _mm512_castsi512_ps(words) }

        fn dot(sums: __m512i, codes: &[__m512i], x: &[[i8; 4]], bits: usize) -> __m512i {
            let unsigned = _mm512_xor_si512(codes[0], _mm512_set1_epi8(if bits == 8 { i8::MIN } else { 0 }));
            let sums = _mm512_dpbusd_epi32(sums, unsigned, _mm512_set1_epi32(cast(x[0])));
            // Left alone, the compiler reorders the sums' turns and runs out of registers.
            _mm512_castps_si512(settle(_mm512_castsi512_ps(sums)))
        }
    }
}
