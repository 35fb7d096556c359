//! Against Pillow, torchvision and the models' own processors, through `tools/oracle_pictures.py`.

use pewter_testing::fixture;
use safetensors::SafeTensors;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::*;

fn read(name: &str) -> Vec<u8> {
    std::fs::read(fixture("pictures").join(name)).unwrap()
}

fn decode(name: &str) -> Picture {
    Picture::decode(name, &read(name)).unwrap()
}

/// The pictures whose names pass `wanted`.
fn expected(wanted: fn(&str) -> bool) -> Vec<(String, Picture)> {
    let bytes = read("levels.bin");
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let pictures = tensors.filter(|(name, _)| wanted(name)).map(|(name, levels)| {
        (name, Picture { size: [levels.shape()[0], levels.shape()[1]], levels: levels.data().to_vec() })
    });
    pictures.collect()
}

fn refusal(bytes: &[u8]) -> String {
    Picture::decode("it", bytes).err().expect("it should be refused").0
}

#[test]
fn every_form_of_file_gives_pillows_picture() {
    let pictures = expected(|name| name.starts_with("formats/"));
    assert_eq!(pictures.len(), fixture("pictures/formats").read_dir().unwrap().count());
    let mut failures = Vec::new();
    for (name, expected) in pictures {
        let picture = decode(&name);
        assert_eq!([picture.size, size(&name, &read(&name)).unwrap()], [expected.size; 2], "{name}");
        let errors = picture.levels.iter().zip(&expected.levels).map(|(&a, &b)| f64::from(a.abs_diff(b)));
        let (mean, largest) =
            (errors.clone().sum::<f64>() / picture.levels.len() as f64, errors.fold(0.0, f64::max));
        println!("{name:28} mean {mean:.3}  largest {largest}");
        // JPEG leaves a decoder free in its rounding, and in how it stretches the colour planes.
        if mean > if name.ends_with(".jpg") { 1.0 } else { 0.0 } {
            failures.push(name);
        }
    }
    assert_eq!(failures, [""; 0]);
}

#[test]
fn each_filter_gives_torchvisions_levels() {
    let pictures = expected(|name| name.contains(' '));
    assert_eq!(pictures.len(), 15);
    for (name, expected) in pictures {
        let filter = match name.split(' ').next().unwrap() {
            "bilinear" => Filter::Bilinear,
            "bicubic" => Filter::Bicubic,
            _ => Filter::Lanczos,
        };
        assert_eq!(decode("noise.png").resized(expected.size, filter).levels, expected.levels, "{name}");
    }
}

#[test]
fn each_processors_resizing_is_matched_to_the_bit() {
    let recorded: Value = serde_json::from_slice(&read("processors.json")).unwrap();
    let cases = recorded["pixels"].as_array().unwrap();
    assert_eq!(cases.len(), 10);
    for case in cases {
        let filter = Filter::from_pillow(case["resample"].as_u64().unwrap() as u8).unwrap();
        let mut picture = decode(case["file"].as_str().unwrap());
        for step in case["steps"].as_array().unwrap() {
            picture = picture.resized(serde_json::from_value(step["size"].clone()).unwrap(), filter);
            let digest = Sha256::digest(&picture.levels);
            assert_eq!(
                String::from_iter(digest.iter().map(|byte| format!("{byte:02x}"))),
                step["sha256"],
                "{case}"
            );
        }
    }
}

#[test]
fn the_limits_are_checked_on_the_header() {
    let mut gif = read("formats/plain.gif");
    let mut claim = |width: u16, height: u16| {
        gif[6..10].copy_from_slice([width.to_le_bytes(), height.to_le_bytes()].as_flattened());
        gif.clone()
    };
    assert_eq!(size("it", &claim(12_000, 10_000)).unwrap(), [10_000, 12_000]);
    assert!(
        refusal(&claim(12_000, 10_001)).contains("12000x10001 pixels, but a picture may have 120 million")
    );
    assert!(refusal(&claim(0, 10)).contains("damaged"));
}

#[test]
fn other_files_are_refused_by_name() {
    for (bytes, message) in [
        (&b""[..], "it is empty"),
        (b"<html>Not found</html>", "not a picture of a known format; give a PNG, JPEG, WebP or GIF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"),
        (b"II*\0\x08\0\0\0", "TIFF"),
    ] {
        assert!(refusal(bytes).contains(message), "{}", refusal(bytes));
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused_and_no_damage_panics() {
    for name in ["plain.png", "plain.jpg", "progressive.jpg", "plain.gif", "lossy.webp", "clear.webp"] {
        let bytes = read(&format!("formats/{name}"));
        for len in [13, bytes.len() / 2, bytes.len() * 9 / 10] {
            assert!(
                refusal(&bytes[..len]).contains("damaged"),
                "{name} of {len}: {}",
                refusal(&bytes[..len])
            );
        }
        for at in (0..bytes.len()).step_by(5) {
            let mut changed = bytes.clone();
            changed[at] ^= 0x11;
            if let Ok(picture) = Picture::decode(name, &changed) {
                assert_eq!(picture.size, size(name, &changed).unwrap(), "{name} at {at}");
            }
        }
    }
}
