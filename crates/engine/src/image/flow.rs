//! The arithmetic of flow matching, which is done on the host and so is the same for every device.

use std::f64::consts::TAU;

use pewter_graph::blocks::Random;
use pewter_models::image::{DynamicShift, Family, Schedule};

/// The share of noise before each step, and then 0. Larger pictures spend more of their steps at high noise.
pub fn sigmas(family: &Family, schedule: &Schedule, steps: usize, tokens: usize) -> Vec<f32> {
    let shift = match (&schedule.dynamic, family.log_shift) {
        (None, _) => schedule.shift,
        (Some(_), Some(log_shift)) => log_shift(steps, tokens as f64).exp(),
        (Some(DynamicShift { base_tokens, most_tokens, base_shift, most_shift }), None) => {
            let along = (tokens as f64 - *base_tokens as f64) / (*most_tokens as f64 - *base_tokens as f64);
            (base_shift + along * (most_shift - base_shift)).exp()
        }
    };
    let even = (0..=steps).map(|step| 1.0 - step as f64 / steps as f64);
    even.map(|sigma| (shift * sigma / (1.0 + (shift - 1.0) * sigma)) as f32).collect()
}

/// The steps that a strength leaves out. At least one is left to run.
pub fn skipped_steps(steps: usize, strength: f32) -> usize {
    // As the decimal that was meant: 0.6 of 5 steps is 3, which the nearest f32 would pass.
    let strength = strength.to_string().parse().unwrap_or(f64::from(strength));
    ((steps as f64 - steps as f64 * strength) as usize).min(steps - 1)
}

/// Standard normal values. Changing them would change the picture of every seed that users have kept.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut random = Random(Random(seed).bits());
    let mut uniform = || ((random.bits() >> 11) + 1) as f64 / (1u64 << 53) as f64;
    let pairs = std::iter::repeat_with(|| {
        let (radius, (sin, cos)) = ((-2.0 * uniform().ln()).sqrt(), (TAU * uniform()).sin_cos());
        [(radius * cos) as f32, (radius * sin) as f32]
    });
    pairs.flatten().take(len).collect()
}

pub fn noised(clean: &[f32], noise: &[f32], sigma: f32) -> impl Iterator<Item = f32> {
    clean.iter().zip(noise).map(move |(clean, noise)| sigma * noise + (1.0 - sigma) * clean)
}

#[cfg(test)]
mod tests {
    use pewter_models::image::{flux2, z_image};

    use super::*;

    #[test]
    fn a_strength_counts_steps_as_diffusers_does() {
        let skipped = [(5, 0.6), (4, 0.6), (10, 0.3), (4, 1.0), (8, 0.75), (4, 1e-30)]
            .map(|(n, s)| skipped_steps(n, s));
        assert_eq!(skipped, [2, 1, 7, 0, 2, 3]);
    }

    #[test]
    fn noise_is_standard_normal_and_stays_as_it_is() {
        let values = noise(7, 200_000);
        let moment = |power: i32| values.iter().map(|&x| f64::from(x).powi(power)).sum::<f64>() / 200_000.0;
        assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.01 && (moment(4) - 3.0).abs() < 0.1);
        // SplitMix64 and Box-Muller, worked out in Python.
        assert_eq!(values[..3], [-0.4761291, -0.6527819, -0.86804724]);
    }

    #[test]
    fn large_pictures_get_the_schedules_of_diffusers() {
        let dynamic = DynamicShift { base_tokens: 256, most_tokens: 4096, base_shift: 0.5, most_shift: 1.15 };
        let schedule = Schedule { shift: 3.0, dynamic: Some(dynamic) };
        for (family, tokens, expected) in [
            (&flux2::FAMILY, 4096, [0.967384, 0.908144, 0.767200]),
            (&flux2::FAMILY, 6400, [0.933305, 0.823464, 0.608588]),
            (&z_image::FAMILY, 1024, [0.849235, 0.652489, 0.384945]),
        ] {
            let found = sigmas(family, &schedule, 4, tokens);
            assert!(
                found[1..4].iter().zip(expected).all(|(a, b): (&f32, f32)| (a - b).abs() < 1e-5),
                "{found:?}"
            );
        }
    }
}
