//! Antialiased resizing in the fixed-point arithmetic that torchvision and Pillow use for 8-bit pictures, so
//! that each level is the one that a model's own processor gets.

use std::f64::consts::PI;

use super::Picture;

/// The most bits that a weight has after the point.
const MAX_BITS: u32 = 22;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    /// As Pillow computes it, which is what diffusers calls. The other filters are torchvision's.
    Lanczos,
    /// With weights of 16 bits, so a level may be one off Pillow's.
    TorchvisionLanczos,
}

impl Filter {
    /// From a processor's `resample`, which has Pillow's numbers for torchvision's filters.
    pub fn from_pillow(number: u8) -> Option<Self> {
        match number {
            1 => Some(Self::TorchvisionLanczos),
            2 => Some(Self::Bilinear),
            3 => Some(Self::Bicubic),
            _ => None,
        }
    }

    fn reach(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos | Self::TorchvisionLanczos => 3.0,
        }
    }

    fn weight(self, x: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if x >= self.reach() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos | Self::TorchvisionLanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// How one axis is resampled.
struct Taps {
    /// For each new pixel, the first old one that it draws on, and the weights from there on.
    pixels: Vec<(usize, Vec<i32>)>,
    bits: u32,
}

impl Taps {
    fn new(filter: Filter, old: usize, new: usize) -> Self {
        let scale = old as f64 / new as f64;
        let (reach, narrowing) = (filter.reach() * scale.max(1.0), scale.max(1.0).recip());
        let exact = Vec::from_iter((0..new).map(|pixel| {
            let centre = scale * (pixel as f64 + 0.5);
            let near = (centre - reach + 0.5) as usize..old.min((centre + reach + 0.5) as usize);
            let weight = |at: usize| filter.weight(((at as f64 - centre + 0.5) * narrowing).abs());
            let (first, weights) = (near.start, Vec::from_iter(near.map(weight)));
            let total: f64 = weights.iter().sum();
            (first, Vec::from_iter(weights.iter().map(|weight| weight / total)))
        }));
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let fills_a_weight =
            |bits: &u32| filter != Filter::Lanczos && fixed(largest, bits + 1) > i16::MAX.into();
        let bits = (1..MAX_BITS).find(fills_a_weight).unwrap_or(MAX_BITS);
        let rounded =
            |weights: Vec<f64>| weights.into_iter().map(|weight| fixed(weight, bits) as i32).collect();
        Self { pixels: exact.into_iter().map(|(first, weights)| (first, rounded(weights))).collect(), bits }
    }

    fn level(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.bits - 1))) >> self.bits).clamp(0, 255) as u8
    }
}

impl Picture {
    /// With this height and width, neither of them 0.
    pub fn resized(mut self, [height, width]: [usize; 2], filter: Filter) -> Self {
        // Each pass rounds, so their order shows. Pillow starts with the rows when far more of them go.
        let sheds_rows = height < self.size[0] && self.size[0] + 2 * width > height + 2 * self.size[1];
        if filter == Filter::Lanczos && sheds_rows {
            self = self.with_rows(&Taps::new(filter, self.size[0], height));
        }
        if width != self.size[1] {
            self = self.with_columns(&Taps::new(filter, self.size[1], width));
        }
        if height != self.size[0] {
            self = self.with_rows(&Taps::new(filter, self.size[0], height));
        }
        self
    }

    fn with_columns(&self, taps: &Taps) -> Self {
        let size = [self.size[0], taps.pixels.len()];
        let mut levels = Vec::with_capacity(size[0] * size[1] * 3);
        for row in self.levels.as_chunks::<3>().0.chunks(self.size[1]) {
            for (first, weights) in &taps.pixels {
                let mut sums = [0; 3];
                for (pixel, &weight) in row[*first..].iter().zip(weights) {
                    add_weighted(&mut sums, pixel, weight);
                }
                levels.extend(sums.map(|sum| taps.level(sum)));
            }
        }
        Self { size, levels }
    }

    fn with_rows(&self, taps: &Taps) -> Self {
        let (size, row_len) = ([taps.pixels.len(), self.size[1]], self.size[1] * 3);
        let (mut levels, mut sums) = (Vec::with_capacity(size[0] * row_len), vec![0; row_len]);
        for (first, weights) in &taps.pixels {
            sums.fill(0);
            for (row, &weight) in self.levels[first * row_len..].chunks(row_len).zip(weights) {
                add_weighted(&mut sums, row, weight);
            }
            levels.extend(sums.iter().map(|&sum| taps.level(sum)));
        }
        Self { size, levels }
    }
}

fn add_weighted(sums: &mut [i32], levels: &[u8], weight: i32) {
    for (sum, &level) in sums.iter_mut().zip(levels) {
        *sum += i32::from(level) * weight;
    }
}
