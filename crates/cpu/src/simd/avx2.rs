//! x86-64 with AVX2, FMA and F16C, and the same with the 8-bit dot product of AVX-VNNI.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{LANES, Narrow, Simd, last, read, write};

#[derive(Clone, Copy)]
pub struct Avx<const VNNI: bool>(());

pub type Avx2 = Avx<false>;
pub type AvxVnni = Avx<true>;

impl<const VNNI: bool> Avx<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn settle(mut floats: __m256) -> __m256 {
    // SAFETY: it holds no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) floats, options(nomem, nostack, preserves_flags)) };
    floats
}

impl<const VNNI: bool> Simd for Avx<VNNI> {
    const DOT_WORDS: usize = if VNNI { 1 } else { 8 };
    const SIGNED_BIAS: i32 = if VNNI { 128 } else { 0 };
    type Floats = __m256;
    type Words = __m256i;
    type Narrow = Avx2;

    fn narrow(self) -> Avx2 {
        Avx(())
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only if `detect` found the instructions.
        unsafe { if VNNI { with_vnni(kernel) } else { enabled(kernel) } }
    }

    methods! {
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        fn settle(floats: __m256) -> __m256 { settle(floats) }
        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn load(values: &[f32]) -> __m256 { read(values) }
        fn store(floats: __m256, out: &mut [f32]) -> () { write(floats, out) }
        fn load_f16(bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(read(bytes)) }
        fn load_i8(bytes: &[u8]) -> __m256 {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read(bytes))))
        }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(b, a) }
        fn largest(floats: __m256) -> f32 {
            let four = _mm_max_ps(_mm256_castps256_ps128(floats), _mm256_extractf128_ps::<1>(floats));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn bits(floats: __m256) -> __m256i { _mm256_castps_si256(floats) }
        fn sum(floats: __m256) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(floats), _mm256_extractf128_ps::<1>(floats));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn load_words(bytes: &[u8]) -> __m256i { read(bytes) }
        fn load_u16(bytes: &[u8]) -> __m256i { _mm256_cvtepu16_epi32(read(bytes)) }
        fn mask(words: __m256i, mask: u32) -> __m256i {
            _mm256_and_si256(words, _mm256_set1_epi32(mask as i32))
        }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(words: __m256i, bits: usize) -> __m256i {
            _mm256_sll_epi32(words, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right(words: __m256i, bits: usize) -> __m256i {
            _mm256_srl_epi32(words, _mm_cvtsi32_si128(bits as i32))
        }
        fn shift_right_signed(words: __m256i, bits: usize) -> __m256i {
            _mm256_sra_epi32(words, _mm_cvtsi32_si128(bits as i32))
        }
        fn look_up(bytes: __m256i, table: &[i8; 16]) -> __m256i {
            _mm256_shuffle_epi8(cast([*table; 2]), bytes)
        }
        fn gather(table: &[u32], indices: __m256i) -> __m256i {
            _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), _mm256_and_si256(indices, _mm256_set1_epi32(last(table))))
        }
        fn convert(words: __m256i) -> __m256 { _mm256_cvtepi32_ps(words) }
        fn reinterpret(words: __m256i) -> __m256 { _mm256_castsi256_ps(words) }

        fn dot(sums: __m256i, codes: &[__m256i], x: &[[i8; 4]], bits: usize) -> __m256i {
            if VNNI {
                let unsigned = _mm256_xor_si256(codes[0], _mm256_set1_epi8(if bits == 8 { i8::MIN } else { 0 }));
                return _mm256_dpbusd_avx_epi32(sums, unsigned, _mm256_set1_epi32(cast(x[0])));
            }
            // So many sums of two products fit in an i16.
            let run = 1 << 7usize.saturating_sub(bits);
            let (mut total, mut pairs) = (sums, _mm256_setzero_si256());
            for i in 0..codes.len() {
                let (mut unsigned, mut signed) = (codes[i], _mm256_set1_epi32(cast(x[i])));
                if bits == 8 {
                    (unsigned, signed) = (_mm256_abs_epi8(unsigned), _mm256_sign_epi8(signed, unsigned));
                }
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(unsigned, signed));
                if (i + 1) % run == 0 || i + 1 == codes.len() {
                    total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                    pairs = _mm256_setzero_si256();
                }
            }
            total
        }
    }
}

impl Narrow for Avx2 {
    methods! {
        fn to_f16(floats: __m256) -> [u8; 2 * LANES] { cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats)) }
        fn transpose(square: [__m256; LANES]) -> [__m256; LANES] {
            let (mut twos, mut fours, mut eights) = (square, square, square);
            for i in [0, 2, 4, 6] {
                twos[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
                twos[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
            }
            for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                fours[to] = _mm256_shuffle_ps::<0x44>(twos[from], twos[from + 2]);
                fours[to + 1] = _mm256_shuffle_ps::<0xee>(twos[from], twos[from + 2]);
            }
            for i in 0..4 {
                eights[i] = _mm256_permute2f128_ps::<0x20>(fours[i], fours[i + 4]);
                eights[i + 4] = _mm256_permute2f128_ps::<0x31>(fours[i], fours[i + 4]);
            }
            eights
        }
    }
}
