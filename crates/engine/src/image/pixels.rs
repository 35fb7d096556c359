//! Between pictures and the planes that networks take. Sizes are a height and a width.

use pewter_media::picture::Filter;
use pewter_models::image::GRAIN;

use super::Picture;
use crate::Result;

/// A given picture is shrunk to this, unless a size is asked for.
const MAX_GIVEN_PIXELS: usize = 1 << 20;

/// A picture as networks take it: its reds, then its greens and then its blues.
pub struct Planes {
    pub size: [usize; 2],
    pub values: Vec<f32>,
}

/// The values that black and white have.
#[derive(Clone, Copy)]
pub struct Range(f32, f32);

pub const SIGNED: Range = Range(-1.0, 1.0);
pub const UNIT: Range = Range(0.0, 1.0);

fn shrunk_size(picture: &Picture) -> [usize; 2] {
    let [height, width] = picture.size();
    let scale = (MAX_GIVEN_PIXELS as f64 / (height * width) as f64).sqrt().min(1.0);
    [height, width].map(|side| (side as f64 * scale) as usize)
}

/// The size that a model takes a picture at.
pub fn natural_size(picture: &Picture) -> [usize; 2] {
    shrunk_size(picture).map(|side| side / GRAIN * GRAIN)
}

/// The middle of the shrunk picture.
pub fn reference(picture: &Picture) -> Planes {
    let (shrunk, size) = (shrunk_size(picture), natural_size(picture));
    let corner = [0, 1].map(|axis| (shrunk[axis] - size[axis]) / 2);
    planes(&stretched(picture, shrunk).cropped(corner, size), SIGNED)
}

pub fn stretched(picture: &Picture, size: [usize; 2]) -> Picture {
    picture.clone().resized(size, Filter::Lanczos)
}

/// How much of each square of `side` pixels is repainted, going by those of its pixels at `offsets` along each axis.
pub fn mask(picture: &Picture, size: [usize; 2], side: usize, offsets: &[usize]) -> Vec<f32> {
    let [height, width] = size;
    let grey = stretched(picture, size).grey();
    let share = |top: usize, left: usize| {
        let places = offsets
            .iter()
            .flat_map(|down| offsets.iter().map(move |across| (top + down) * width + left + across));
        places.filter(|&at| grey[at] >= 128).count() as f32 / offsets.len().pow(2) as f32
    };
    (0..height)
        .step_by(side)
        .flat_map(|top| (0..width).step_by(side).map(move |left| share(top, left)))
        .collect()
}

pub fn planes(picture: &Picture, Range(black, white): Range) -> Planes {
    let pixels = picture.levels().as_chunks::<3>().0;
    let value = move |level: u8| f32::from(level) / 255.0 * (white - black) + black;
    let values = (0..3).flat_map(|colour| pixels.iter().map(move |pixel| value(pixel[colour]))).collect();
    Planes { size: picture.size(), values }
}

/// Pixel by pixel, from 0 to 1.
pub fn interleaved(planes: &Planes, Range(black, white): Range) -> impl Iterator<Item = [f32; 3]> {
    let len = planes.values.len() / 3;
    let [red, green, blue] = [0, 1, 2].map(|colour| &planes.values[colour * len..][..len]);
    let pixels = red.iter().zip(green).zip(blue);
    pixels.map(move |((red, green), blue)| {
        [red, green, blue].map(|value| ((value - black) / (white - black)).clamp(0.0, 1.0))
    })
}

pub fn picture(planes: &Planes, range: Range) -> Result<Picture> {
    let levels = interleaved(planes, range).map(|pixel| pixel.map(|value| (value * 255.0 + 0.5) as u8));
    Ok(Picture::from_levels(planes.size, Vec::from_iter(levels).into_flattened())?)
}
