//! 64-bit Arm with the dot product extension, and the same with the 8-bit matrix product of i8mm. A vector is
//! two of its 32 registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{LANES, Narrow, Simd, gather, read, write};

#[derive(Clone, Copy)]
pub struct Arm<const I8MM: bool>(());

pub type Neon = Arm<false>;
pub type NeonI8mm = Arm<true>;

impl<const I8MM: bool> Arm<I8MM> {
    pub fn detect() -> Option<Self> {
        let present =
            is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }
}

type Floats = [float32x4_t; 2];
type Words = [uint32x4_t; 2];

/// Adds to each lane of `sums` the products of its four signed bytes in `codes` with those of word
/// `WORD` of `x`. The intrinsic for this is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn add_dots<const WORD: usize>(mut sums: Words, codes: Words, x: int8x16_t) -> Words {
    for half in 0..2 {
        // SAFETY: it changes only its result's register.
        unsafe {
            asm!(
                "sdot {sum:v}.4s, {codes:v}.16b, {x:v}.4b[{word}]",
                sum = inout(vreg) sums[half],
                codes = in(vreg) codes[half],
                x = in(vreg) x,
                word = const WORD,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
    sums
}

/// `x` and `codes` are each two rows of eight signed bytes. Adds to lane `2 * i + j` of `sums` the dot product of
/// row `i` of `x` and row `j` of `codes`. The intrinsic for this is not stable.
#[inline]
#[target_feature(enable = "i8mm")]
fn add_square(mut sums: uint32x4_t, x: uint64x2_t, codes: uint32x4_t) -> uint32x4_t {
    // SAFETY: it changes only its result's register.
    unsafe {
        asm!(
            "smmla {sums:v}.4s, {x:v}.16b, {codes:v}.16b",
            sums = inout(vreg) sums,
            x = in(vreg) x,
            codes = in(vreg) codes,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// A vector, from an expression for each of its registers.
macro_rules! both {
    (|$half:ident| $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

impl<const I8MM: bool> Simd for Arm<I8MM> {
    const DENSE_TOKENS: usize = 2;
    const PAIRS: bool = I8MM;
    type Floats = Floats;
    type Words = Words;
    type Narrow = Neon;

    fn narrow(self) -> Neon {
        Arm(())
    }

    #[inline(always)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        // Apple's baseline has the feature, so only this keeps a kernel's registers from its caller's.
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn with_i8mm<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        // SAFETY: `self` exists only if `detect` found the instructions.
        unsafe { if I8MM { with_i8mm(kernel) } else { enabled(kernel) } }
    }

    methods! {
        fn prefetch(address: *const u8) -> () {
            asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        }
        fn settle(floats: Floats) -> Floats {
            let [mut low, mut high] = floats;
            asm!("/* {:v} {:v} */", inout(vreg) low, inout(vreg) high, options(nomem, nostack, preserves_flags));
            [low, high]
        }
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn load(values: &[f32]) -> Floats { both!(|i| vld1q_f32(values[..LANES][4 * i..].as_ptr())) }
        fn load_f16(bytes: &[u8]) -> Floats {
            let halves = vreinterpretq_u16_u8(vld1q_u8(bytes[..2 * LANES].as_ptr()));
            let halves = [vget_low_u16(halves), vget_high_u16(halves)];
            both!(|i| vcvt_f32_f16(transmute::<uint16x4_t, float16x4_t>(halves[i])))
        }
        fn load_i8(bytes: &[u8]) -> Floats {
            let halves = vmovl_s8(vcreate_s8(read(bytes)));
            [vcvtq_f32_s32(vmovl_s16(vget_low_s16(halves))), vcvtq_f32_s32(vmovl_high_s16(halves))]
        }
        fn store(floats: Floats, out: &mut [f32]) -> () { write(transmute::<Floats, [f32; LANES]>(floats), out) }
        fn add(a: Floats, b: Floats) -> Floats { both!(|i| vaddq_f32(a[i], b[i])) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(|i| vmulq_f32(a[i], b[i])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(|i| vfmaq_f32(c[i], a[i], b[i])) }
        fn max(a: Floats, b: Floats) -> Floats { both!(|i| vmaxq_f32(a[i], b[i])) }
        fn largest(floats: Floats) -> f32 { vmaxvq_f32(vmaxq_f32(floats[0], floats[1])) }
        fn bits(floats: Floats) -> Words { both!(|i| vreinterpretq_u32_f32(floats[i])) }
        fn sum(floats: Floats) -> f32 { vaddvq_f32(vaddq_f32(floats[0], floats[1])) }

        fn load_words(bytes: &[u8]) -> Words {
            both!(|i| vreinterpretq_u32_u8(vld1q_u8(bytes[..4 * LANES][16 * i..].as_ptr())))
        }
        fn load_u16(bytes: &[u8]) -> Words {
            let halves = vreinterpretq_u16_u8(vld1q_u8(bytes[..2 * LANES].as_ptr()));
            [vmovl_u16(vget_low_u16(halves)), vmovl_high_u16(halves)]
        }
        fn mask(words: Words, mask: u32) -> Words { both!(|i| vandq_u32(words[i], vdupq_n_u32(mask))) }
        fn or(a: Words, b: Words) -> Words { both!(|i| vorrq_u32(a[i], b[i])) }
        fn xor(a: Words, b: Words) -> Words { both!(|i| veorq_u32(a[i], b[i])) }
        fn shift_left(words: Words, bits: usize) -> Words {
            both!(|i| vshlq_u32(words[i], vdupq_n_s32(bits as i32)))
        }
        fn shift_right(words: Words, bits: usize) -> Words {
            both!(|i| vshlq_u32(words[i], vdupq_n_s32(-(bits as i32))))
        }
        fn shift_right_signed(words: Words, bits: usize) -> Words {
            let by = vdupq_n_s32(-(bits as i32));
            both!(|i| vreinterpretq_u32_s32(vshlq_s32(vreinterpretq_s32_u32(words[i]), by)))
        }
        fn top_bits(bytes: Words, bits: usize) -> Words {
            let by = vdupq_n_s8(bits as i8 - 8);
            both!(|i| vreinterpretq_u32_u8(vshlq_u8(vreinterpretq_u8_u32(bytes[i]), by)))
        }
        fn look_up(bytes: Words, table: &[i8; 16]) -> Words {
            let table = vld1q_s8(table.as_ptr());
            both!(|i| vreinterpretq_u32_s8(vqtbl1q_s8(table, vreinterpretq_u8_u32(bytes[i]))))
        }
        fn gather(table: &[u32], indices: Words) -> Words {
            transmute::<[u32; LANES], Words>(gather(table, transmute::<Words, [u32; LANES]>(indices)))
        }
        fn convert(words: Words) -> Floats { both!(|i| vcvtq_f32_s32(vreinterpretq_s32_u32(words[i]))) }
        fn reinterpret(words: Words) -> Floats { both!(|i| vreinterpretq_f32_u32(words[i])) }

        // Narrow codes are the same whether read as signed or not.
        fn dot(sums: Words, codes: &[Words], x: &[[i8; 4]], _bits: usize) -> Words {
            let (codes, x) = (codes.as_chunks::<4>().0, x.as_chunks::<4>().0);
            let mut sums = sums;
            for i in 0..codes.len() {
                let x = vld1q_s8(x[i].as_flattened().as_ptr());
                sums = add_dots::<0>(sums, codes[i][0], x);
                sums = add_dots::<1>(sums, codes[i][1], x);
                sums = add_dots::<2>(sums, codes[i][2], x);
                sums = add_dots::<3>(sums, codes[i][3], x);
            }
            sums
        }

        // Each register gets eight codes of each of two rows: the first two of its half, and then the last two.
        fn interleave(codes: [Words; 2]) -> [Words; 2] {
            if !I8MM {
                return codes;
            }
            [both!(|i| vzip1q_u32(codes[0][i], codes[1][i])), both!(|i| vzip2q_u32(codes[0][i], codes[1][i]))]
        }
    }

    #[inline(always)]
    fn dot_pair(self, starts: [f32; 2], codes: &[Words], x: [&[[i8; 4]]; 2], bits: usize) -> [Words; 2] {
        if !I8MM {
            return both!(|token| self.dot(self.bits(self.splat(starts[token])), codes, x[token], bits));
        }
        // SAFETY: `self` exists only if `detect` found the instructions, and each load is of a whole array.
        unsafe {
            let start = vreinterpretq_u32_f32(vcombine_f32(vdup_n_f32(starts[0]), vdup_n_f32(starts[1])));
            let mut squares = [[start; 2]; 2];
            for (quad, codes) in codes.as_chunks::<4>().0.iter().enumerate() {
                let x = both!(|token| {
                    vreinterpretq_u64_s8(vld1q_s8(x[token].as_chunks::<4>().0[quad].as_flattened().as_ptr()))
                });
                let x = [vzip1q_u64(x[0], x[1]), vzip2q_u64(x[0], x[1])];
                for word in 0..4 {
                    let squares = &mut squares[word % 2];
                    *squares = both!(|i| add_square(squares[i], x[word / 2], codes[word][i]));
                }
            }
            // A square's first two lanes are of the first token.
            let [low, high] = both!(|rows| both!(|i| vreinterpretq_u64_u32(squares[rows][i])));
            [
                both!(|i| vreinterpretq_u32_u64(vzip1q_u64(low[i], high[i]))),
                both!(|i| vreinterpretq_u32_u64(vzip2q_u64(low[i], high[i]))),
            ]
        }
    }
}

impl Narrow for Neon {
    methods! {
        fn to_f16(floats: Floats) -> [u8; 2 * LANES] {
            transmute::<[float16x4_t; 2], [u8; 2 * LANES]>(both!(|i| vcvt_f16_f32(floats[i])))
        }
    }
}
