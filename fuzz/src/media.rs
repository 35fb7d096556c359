//! Pictures and recordings.

use std::fs;
use std::path::PathBuf;

use pewter_media::picture::{self, Filter, Picture};
use pewter_media::sound::{RATE, Sound};
use pewter_testing::fixture;

use crate::{Case, Cases, files_in};

/// Larger pictures are allowed, but would slow the search.
const MOST_PIXELS: usize = 1 << 20;
const MOST_SECONDS: f64 = 2.0;

pub fn pictures() -> Cases {
    case(files_in(fixture("pictures/formats")), usize::MAX, |bytes| {
        let Some(size) = picture::size("it", bytes).ok().filter(|size| size[0] * size[1] <= MOST_PIXELS)
        else {
            return;
        };
        if let Ok(picture) = Picture::decode("it", bytes) {
            assert_eq!(picture.size(), size);
            picture.resized([3, 5], Filter::Bilinear);
        }
    })
}

pub fn sounds() -> Cases {
    case(files_in(fixture("sound/formats")), 20_000, hear)
}

/// In WebM, since Ogg's checksums keep damage from the codec.
pub fn opus() -> Cases {
    case(vec![fixture("sound/formats/browser.webm")], 1200, hear)
}

fn hear(bytes: &[u8]) {
    if let Ok(samples) = Sound::from_bytes("it", bytes).samples(MOST_SECONDS) {
        assert!(samples.len() as f64 <= (MOST_SECONDS + 1.0) * f64::from(RATE));
        assert!(samples.iter().all(|sample| sample.is_finite()));
    }
}

/// Short seeds run faster, and most recordings can be decoded from their start alone.
fn case(files: Vec<PathBuf>, seed_bytes: usize, run: fn(&[u8])) -> Cases {
    let seeds = files.iter().map(|file| fs::read(file).unwrap().into_iter().take(seed_bytes).collect());
    [("file".into(), Case { seeds: seeds.collect(), run: Box::new(run) })].into()
}
