//! A picture that keeps its transparency.

use std::fmt;

use super::{Picture, check_length};
use crate::{Error, Result};

#[derive(Clone, PartialEq, Eq)]
pub struct Raster {
    /// Not multiplied by `alpha`.
    pub colours: Picture,
    /// For each pixel, from 0 (transparent) to 255 (opaque).
    pub alpha: Option<Vec<u8>>,
}

impl Raster {
    /// From grey (1 channel), RGB (3) or RGBA (4), row by row. `size` is the height and the width.
    pub fn from_interleaved(size: [usize; 2], channels: usize, levels: &[u8]) -> Result<Self> {
        match channels {
            1 => Picture::from_grey(size, levels).map(Self::from),
            3 => Picture::from_levels(size, levels.to_vec()).map(Self::from),
            4 => {
                check_length(size, channels, levels.len())?;
                Ok(Self::from_rgba(size, levels.to_vec()))
            }
            _ => Err(Error(format!(
                "a picture cannot have {channels} channels; give 1 (grey), 3 (RGB) or 4 (RGBA)"
            ))),
        }
    }

    /// The colours close up in place, since a large photograph has hundreds of megabytes.
    pub(super) fn from_rgba(size: [usize; 2], mut levels: Vec<u8>) -> Self {
        let alpha = Vec::from_iter(levels.as_chunks::<4>().0.iter().map(|&[.., alpha]| alpha));
        for pixel in 0..alpha.len() {
            levels.copy_within(4 * pixel..4 * pixel + 3, 3 * pixel);
        }
        levels.truncate(3 * alpha.len());
        levels.shrink_to_fit();
        Self { colours: Picture { size, levels }, alpha: Some(alpha) }
    }

    /// RGB, or RGBA if there is an `alpha`.
    pub fn interleaved(&self) -> Vec<u8> {
        let Some(alpha) = &self.alpha else { return self.colours.levels.clone() };
        let pixels = self.colours.levels.as_chunks().0.iter().zip(alpha);
        pixels.flat_map(|(&[red, green, blue], &alpha)| [red, green, blue, alpha]).collect()
    }

    pub fn over_white(&self) -> Picture {
        self.clone().into_opaque()
    }

    pub(super) fn into_opaque(self) -> Picture {
        let mut picture = self.colours;
        let pixels = picture.levels.as_chunks_mut::<3>().0;
        for (pixel, &alpha) in pixels.iter_mut().zip(self.alpha.iter().flatten()) {
            *pixel = pixel.map(|level| 255 - ((u32::from(255 - level) * u32::from(alpha) + 127) / 255) as u8);
        }
        picture
    }

    /// White where a picture is to be repainted: where this is transparent, or else, if it is wholly opaque,
    /// where it is white.
    pub fn into_mask(self) -> Picture {
        let Some(alpha) = self.alpha.filter(|all| all.iter().any(|&alpha| alpha < u8::MAX)) else {
            return self.colours;
        };
        Picture { levels: alpha.iter().flat_map(|alpha| [u8::MAX - alpha; 3]).collect(), ..self.colours }
    }
}

impl From<Picture> for Raster {
    fn from(colours: Picture) -> Self {
        Self { colours, alpha: None }
    }
}

impl fmt::Debug for Raster {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "Raster({}x{})", self.colours.size[1], self.colours.size[0])
    }
}
