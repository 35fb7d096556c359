//! Scalar functions without branches or library calls, so that loops over them vectorise.

/// Adding this rounds a small f32 to an integer, which is then in the low bits of the sum.
pub const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts. The first has so few bits that its small multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// Taylor's series of `exp`, highest power first.
const EXP_SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
/// At this input the power of two in [`exp`] has the bits of zero.
const EXP_FLOOR: f32 = -88.0;

/// `e^x` for `x <= 0`, to about 3e-7 of its value. It is exactly 0 from -88 down, and NaN for NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = if x < EXP_FLOOR { EXP_FLOOR } else { x };
    let shifted = x * std::f32::consts::LOG2_E + (ROUNDER + 127.0);
    let power = shifted - (ROUNDER + 127.0);
    let rest = x - power * LN_2[0] - power * LN_2[1];
    let series = EXP_SERIES[1..].iter().fold(EXP_SERIES[0], |sum, term| sum * rest + term);
    series * f32::from_bits(shifted.to_bits() << 23)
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
