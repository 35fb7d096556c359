//! Pictures, from a file's bytes to the pixels that a model's own processor would make of them.

mod decode;
mod resize;
#[cfg(test)]
mod tests;

pub use decode::{MOST_PIXELS, MOST_SIDE, size};
pub use resize::Filter;

/// Upright and opaque, with 8 bits for each of red, green and blue.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    /// The height and the width.
    size: [usize; 2],
    levels: Vec<u8>,
}

impl Picture {
    /// The height and the width.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// The squares of `side` pixels with these top left corners, each row by row. A channel's levels are
    /// multiplied by its first number, and its second is added.
    pub fn squares(&self, corners: &[[usize; 2]], side: usize, channels: [[f32; 2]; 3]) -> Vec<f32> {
        let pixels = self.levels.as_chunks::<3>().0;
        let mut values = Vec::with_capacity(corners.len() * side * side * 3);
        for &[top, left] in corners {
            for pixel in (top..top + side).flat_map(|row| &pixels[row * self.size[1] + left..][..side]) {
                values.extend(
                    pixel.iter().zip(channels).map(|(&level, [by, plus])| f32::from(level) * by + plus),
                );
            }
        }
        values
    }
}
