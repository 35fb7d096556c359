//! Writes PNG and JPEG.

use std::fmt::Display;

use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;

use super::Raster;
use crate::{Error, Result};

impl Raster {
    /// With a text chunk for each keyword and text.
    pub fn to_png(&self, texts: &[(&str, String)]) -> Result<Vec<u8>> {
        let [height, width] = self.sides()?;
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, width, height);
        encoder.set_color(if self.alpha.is_some() { png::ColorType::Rgba } else { png::ColorType::Rgb });
        encoder.set_compression(png::Compression::Fast);
        for (keyword, text) in texts {
            // PNG allows no NUL in a text.
            let (keyword, text) = (String::from(*keyword), text.replace('\0', "\u{fffd}"));
            // More programs read tEXt, but only iTXt holds UTF-8.
            let added = if text.is_ascii() {
                encoder.add_text_chunk(keyword, text)
            } else {
                encoder.add_itxt_chunk(keyword, text)
            };
            added.map_err(unwritable)?;
        }
        let mut writer = encoder.write_header().map_err(unwritable)?;
        writer.write_image_data(&self.interleaved()).map_err(unwritable)?;
        writer.finish().map_err(unwritable)?;
        Ok(bytes)
    }

    /// Over white where it is transparent. `quality` goes from 1 to 100.
    pub fn to_jpeg(&self, quality: u8) -> Result<Vec<u8>> {
        let [height, width] = self.sides()?;
        let mut bytes = Vec::new();
        JpegEncoder::new_with_quality(&mut bytes, quality)
            .encode(&self.over_white().levels, width, height, ExtendedColorType::Rgb8)
            .map_err(|cause| Error(format!("cannot write the picture as JPEG: {cause}; use PNG")))?;
        Ok(bytes)
    }

    fn sides(&self) -> Result<[u32; 2]> {
        let [height, width] = self.colours.size;
        super::check_length(self.colours.size, 1, self.alpha.as_ref().map_or(height * width, Vec::len))?;
        Ok([height.try_into().map_err(unwritable)?, width.try_into().map_err(unwritable)?])
    }
}

fn unwritable(cause: impl Display) -> Error {
    Error(format!("cannot encode the picture: {cause}"))
}
