//! Pictures, from a file's bytes to the pixels that a model's own processor would make of them.

mod decode;
mod encode;
mod heic;
mod raster;
mod resize;
#[cfg(test)]
mod tests;

use std::fmt;

pub use decode::{MAX_PIXELS, MAX_SIDE, size};
pub use raster::Raster;
pub use resize::Filter;

use crate::{Error, Result};

/// Upright and opaque, with 8 bits for each of red, green and blue.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture {
    /// The height and the width.
    size: [usize; 2],
    levels: Vec<u8>,
}

impl Picture {
    /// From red, green and blue for each pixel, row by row. `size` is the height and the width.
    pub fn from_levels(size: [usize; 2], levels: Vec<u8>) -> Result<Self> {
        check_length(size, 3, levels.len())?;
        Ok(Self { size, levels })
    }

    /// From one level for each pixel.
    pub fn from_grey(size: [usize; 2], levels: &[u8]) -> Result<Self> {
        check_length(size, 1, levels.len())?;
        Ok(Self { size, levels: levels.iter().flat_map(|&level| [level; 3]).collect() })
    }

    /// The height and the width.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Red, green and blue for each pixel, row by row.
    pub fn levels(&self) -> &[u8] {
        &self.levels
    }

    /// One level for each pixel, as in Pillow's mode `L`.
    pub fn grey(&self) -> Vec<u8> {
        let luma = |pixel: &[u8; 3]| {
            let [red, green, blue] = pixel.map(u32::from);
            ((19_595 * red + 38_470 * green + 7_471 * blue + (1 << 15)) >> 16) as u8
        };
        self.levels.as_chunks().0.iter().map(luma).collect()
    }

    /// The part with this top left corner, height and width, which must lie within the picture.
    pub fn cropped(&self, [top, left]: [usize; 2], size: [usize; 2]) -> Self {
        let row = |row: usize| &self.levels[(row * self.size[1] + left) * 3..][..size[1] * 3];
        let levels = Vec::from_iter((top..top + size[0]).map(row)).concat();
        Self { size, levels }
    }

    /// The squares of `side` pixels with these top left corners, each row by row. A channel's levels are
    /// multiplied by its first number, and its second is added.
    pub fn squares(&self, corners: &[[usize; 2]], side: usize, channels: [[f32; 2]; 3]) -> Vec<f32> {
        let pixels = self.levels.as_chunks::<3>().0;
        let mut values = Vec::with_capacity(corners.len() * side * side * 3);
        for &[top, left] in corners {
            for pixel in (top..top + side).flat_map(|row| &pixels[row * self.size[1] + left..][..side]) {
                let scaled = |(&level, [by, plus]): (&u8, [f32; 2])| f32::from(level) * by + plus;
                values.extend(pixel.iter().zip(channels).map(scaled));
            }
        }
        values
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Picture({}x{})", self.size[1], self.size[0])
    }
}

fn check_length([height, width]: [usize; 2], channels: usize, length: usize) -> Result<()> {
    if height == 0 || width == 0 {
        return Err(Error(format!("a picture of {width}x{height} has no pixels; give sides of at least 1")));
    }
    if height.checked_mul(width).and_then(|pixels| pixels.checked_mul(channels)) != Some(length) {
        return Err(Error(format!(
            "{length} levels do not make a picture of {width}x{height}; give {channels} for each pixel"
        )));
    }
    Ok(())
}
