//! Pictures and recordings.

use std::fs;
use std::path::PathBuf;

use pewter_media::picture::{self, Filter, Picture};
use pewter_media::sound::{RATE, Sound};
use pewter_testing::fixture;

use crate::{Case, Cases, files_in};

/// Larger pictures are allowed, but would slow the search.
const MAX_PIXELS: usize = 1 << 20;
const MAX_SECONDS: f64 = 2.0;

pub fn pictures() -> Cases {
    let files = ["pictures/formats", "pictures/files"].map(|folder| files_in(fixture(folder)));
    case(files.concat(), usize::MAX, |bytes| {
        let Some(size) = picture::size("it", bytes).ok().filter(|size| size[0] * size[1] <= MAX_PIXELS)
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
    let files = ["sound/formats", "sound/containers"].map(|folder| files_in(fixture(folder)));
    case(files.concat(), 20_000, hear)
}

/// In WebM, since Ogg's checksums keep damage from the codec.
pub fn opus() -> Cases {
    let mut cases = case(vec![fixture("sound/formats/browser.webm")], 1200, hear);
    for seed in cases.values_mut().flat_map(|case| &mut case.seeds) {
        // What is left of the segment and its cluster must not claim more, so their sizes become "unknown".
        for id in [b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"] {
            let size = seed.windows(4).rposition(|bytes| bytes == id).unwrap() + 4;
            let more = seed[size].leading_zeros() as usize;
            seed[size] = 0xff >> more;
            seed[size + 1..][..more].fill(0xff);
        }
        // The list of places, which points past the cut, becomes an element that is passed over.
        let places = seed.windows(4).position(|bytes| bytes == b"\x11\x4d\x9b\x74").unwrap();
        seed[places..][..4].copy_from_slice(b"\xec\x10\0\0");
        seed[places + 4] &= 0x7f;
        let loss = Sound::from_bytes("the seed", &seed[..]).samples(MAX_SECONDS).err();
        assert!(loss.is_none_or(|loss| loss.0.contains("breaks off after")));
    }
    cases
}

fn hear(bytes: &[u8]) {
    if let Ok(samples) = Sound::from_bytes("it", bytes).samples(MAX_SECONDS) {
        assert!(samples.len() as f64 <= (MAX_SECONDS + 1.0) * f64::from(RATE));
        assert!(samples.iter().all(|sample| sample.is_finite()));
    }
}

/// Short seeds run faster, and most recordings can be decoded from their start alone.
fn case(files: Vec<PathBuf>, seed_bytes: usize, run: fn(&[u8])) -> Cases {
    let seeds = files.iter().map(|file| fs::read(file).unwrap().into_iter().take(seed_bytes).collect());
    [("file".into(), Case { seeds: seeds.collect(), run: Box::new(run) })].into()
}
