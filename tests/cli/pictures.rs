//! What the tests of `image` and `upscale` share.

use std::path::Path;
use std::process::Command;

use pewter_media::picture::Raster;
use pewter_testing::{fixture, image_model};

use crate::support::Home;

/// The mean error in levels of 255.
const LIMIT: f64 = 0.4;

impl Home {
    /// `pewter` on the CPU with one of the small image models.
    pub fn with_image_model(&self, model: &str, arguments: &str) -> Command {
        let mut command = self.pewter(&format!("{arguments} --device cpu"));
        command.env("PEWTER_MODEL", image_model(model));
        command
    }

    /// `pewter image`, with settings that take next to no time.
    pub fn sketch(&self, arguments: &str) -> Command {
        self.with_image_model("z-image", &format!("image --size 32x32 --steps 2 {arguments}"))
    }

    pub fn copy_pictures(&self, names: &[&str]) {
        for name in names {
            self.write(name, std::fs::read(fixture("images").join(name)).unwrap());
        }
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn picture(&self, name: &str) -> Raster {
        decode(&self.path(name))
    }

    pub fn sorted_names(&self) -> Vec<String> {
        let mut names = self.names();
        names.sort();
        names
    }

    /// The text of a PNG's `tEXt` or `iTXt` chunk, read as the standard lays it out.
    pub fn png_text(&self, name: &str, keyword: &str) -> String {
        let bytes = self.read(name);
        let mut rest = &bytes[8..];
        while let Some((length, chunk)) = rest.split_first_chunk() {
            let (chunk, after) = chunk.split_at(4 + u32::from_be_bytes(*length) as usize);
            for head in [format!("tEXt{keyword}\0"), format!("iTXt{keyword}\0\0\0\0\0")] {
                if let Some(text) = chunk.strip_prefix(head.as_bytes()) {
                    return String::from_utf8(text.into()).unwrap();
                }
            }
            rest = &after[4..];
        }
        panic!("{name} has no text {keyword}");
    }
}

fn decode(path: &Path) -> Raster {
    Raster::decode("it", &std::fs::read(path).unwrap()).unwrap()
}

pub fn reference(case: &str) -> Raster {
    decode(&fixture("images").join(format!("{case}.png")))
}

#[track_caller]
pub fn assert_matches(found: &Raster, case: &str) {
    let expected = reference(case);
    assert_eq!(found.colours.size(), expected.colours.size(), "{case}");
    assert!(found.alpha == expected.alpha, "{case} has another alpha");
    let levels = found.colours.levels().iter().zip(expected.colours.levels());
    let error =
        levels.map(|(&a, &b)| f64::from(a.abs_diff(b))).sum::<f64>() / found.colours.levels().len() as f64;
    assert!(error < LIMIT, "{case} is {error} levels off");
}
