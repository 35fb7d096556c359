//! Scalar functions without branches or library calls, so that loops over them vectorise.

use crate::simd::Simd;

/// Adding this rounds a small f32 to an integer, which is then in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;
/// A softmax gives no weight to this or less.
pub const HIDDEN: f32 = -1e38;
/// ln 2 in two parts. The first has so few bits that its small multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Taylor's series of `exp`, highest power first.
const EXP_SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
/// Taylor's series of `tanh(x) / x` in `x²`.
const TANH_SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
/// A Chebyshev fit of `ln(erfc(z) / t) + z²` in `t = 1 / (1 + z / 2)`, within 1.2e-7 for all `z >= 0`.
const ERFC_FIT: [f32; 10] = [
    0.170_872_77,
    -0.822_152_23,
    1.488_515_9,
    -1.135_204,
    0.278_868_07,
    -0.186_288_06,
    0.096_784_18,
    0.374_091_96,
    1.000_023_7,
    -1.265_512_2,
];
/// At this input the power of two in [`exp`] has the bits of zero.
const EXP_FLOOR: f32 = -88.0;

/// `e^x` for `x <= 0`, to about 3e-7 of its value. It is exactly 0 from -88 down, and NaN for NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = if x < EXP_FLOOR { EXP_FLOOR } else { x };
    let shifted = x * std::f32::consts::LOG2_E + (ROUNDER + 127.0);
    let power = shifted - (ROUNDER + 127.0);
    let rest = x - power * LN_2[0] - power * LN_2[1];
    polynomial(EXP_SERIES, rest) * f32::from_bits(shifted.to_bits() << 23)
}

/// [`exp`] of each lane, with fused multiply-adds where there are any.
#[inline(always)]
pub fn exp_lanes<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    let x = s.max(x, s.splat(EXP_FLOOR));
    let shifted = s.mul_add(x, s.splat(std::f32::consts::LOG2_E), s.splat(ROUNDER + 127.0));
    let power = s.add(shifted, s.splat(-ROUNDER - 127.0));
    let rest = s.mul_add(power, s.splat(-LN_2[1]), s.mul_add(power, s.splat(-LN_2[0]), x));
    let mut series = s.splat(EXP_SERIES[0]);
    for term in 1..EXP_SERIES.len() {
        series = s.mul_add(series, rest, s.splat(EXP_SERIES[term]));
    }
    s.mul(series, s.reinterpret(s.shift_left(s.bits(shifted), 23)))
}

/// The larger one, or `a` if either is NaN. Unlike `f32::max` it is one instruction.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Combines `map` of each value, in independent lanes that all begin at `start`.
#[inline(always)]
pub fn fold(values: &[f32], start: f32, map: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; 16];
    let (whole, rest) = values.as_chunks::<16>();
    for chunk in whole {
        for lane in 0..16 {
            lanes[lane] = combine(lanes[lane], map(chunk[lane]));
        }
    }
    // Without this the compiler shapes the loop above after the narrow sums below.
    lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    rest.iter().fold(lanes[0], |total, &value| combine(total, map(value)))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let small = exp(-2.0 * x.abs());
    // Near 0 the difference would cancel.
    if x.abs() < 0.3 {
        x * polynomial(TANH_SERIES, x * x)
    } else {
        ((1.0 - small) / (1.0 + small)).copysign(x)
    }
}

/// The share of a standard normal distribution that lies below `x`.
#[inline(always)]
pub fn normal_below(x: f32) -> f32 {
    let t = 1.0 / (1.0 + x.abs() * (0.5 * std::f32::consts::FRAC_1_SQRT_2));
    let tail = 0.5 * t * exp(polynomial(ERFC_FIT, t) - 0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// The same, by the approximation of [`pewter_graph::Activation::GeluTanh`].
#[inline(always)]
pub fn rough_normal_below(x: f32) -> f32 {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u, and the factor is 2 sqrt(2 / π).
    sigmoid(1.595_769_2 * (x + 0.044_715 * x * x * x))
}

/// `terms` have the highest power first.
#[inline(always)]
fn polynomial<const N: usize>(terms: [f32; N], x: f32) -> f32 {
    terms[1..].iter().fold(terms[0], |sum, term| sum * x + term)
}
