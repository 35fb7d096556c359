//! Against Pillow, torchvision and the models' own processors, through `tools/reference/oracle_pictures.py`.

use std::io::Cursor;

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

/// The shape and the levels of each tensor that Pillow made under a name that starts with `prefix`.
fn pillows(prefix: &str) -> Vec<(Vec<usize>, Vec<u8>)> {
    let bytes = read("pillow.bin");
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let wanted = tensors.filter(|(name, _)| name.starts_with(prefix));
    wanted.map(|(_, levels)| (levels.shape().to_vec(), levels.data().to_vec())).collect()
}

fn raster(name: &str) -> Raster {
    Raster::decode(name, &read(name)).unwrap()
}

fn refusal(bytes: &[u8]) -> String {
    Picture::decode("it", bytes).unwrap_err().0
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

/// Through `tools/reference/oracle_picture_files.py`.
#[test]
fn tiff_bmp_and_heic_give_the_pictures_of_pillow_and_libheif() {
    let files = fixture("pictures/files").read_dir().unwrap().map(|file| file.unwrap().file_name());
    let names = Vec::from_iter(
        files.filter_map(|name| Some(format!("files/{}", name.to_str()?.strip_suffix(".png")?))),
    );
    assert_eq!(names.len(), 12);
    for name in names {
        let (picture, expected, bytes) = (decode(&name), decode(&format!("{name}.png")), read(&name));
        assert_eq!([picture.size, size(&name, &bytes).unwrap()], [expected.size; 2], "{name}");
        let largest = picture.levels.iter().zip(&expected.levels).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        // Colours are rounded on their way from YCbCr.
        assert!(largest <= if name.ends_with(".heic") { 2 } else { 0 }, "{name}: {largest}");
        assert!(refusal(&bytes[..bytes.len() / 2]).contains("damaged"), "{name}");
    }
}

#[test]
fn a_jpeg_may_lack_its_end_marker_but_nothing_more() {
    for name in
        ["plain.jpg", "progressive.jpg", "grey.jpg", "turned-6.jpg"].map(|name| format!("formats/{name}"))
    {
        let bytes = read(&name);
        for missing in [1, 2] {
            assert_eq!(
                Picture::decode("it", &bytes[..bytes.len() - missing]).unwrap(),
                decode(&name),
                "{name}"
            );
        }
        let last_scan = bytes.windows(2).rposition(|marker| marker == [0xff, 0xda]).unwrap();
        for len in [bytes.len() - 10, last_scan, last_scan - 5] {
            assert!(refusal(&bytes[..len]).contains("damaged"), "{name} of {len}");
        }
    }
}

#[test]
fn each_filter_gives_torchvisions_levels() {
    let pictures = expected(|name| name.contains(' '));
    assert_eq!(pictures.len(), 15);
    for (name, expected) in pictures {
        let filter = match name.split(' ').next().unwrap() {
            "bilinear" => Filter::Bilinear,
            "bicubic" => Filter::Bicubic,
            _ => Filter::TorchvisionLanczos,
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
        (b"<html>Not found</html>", "not a picture of a known format; give a PNG, JPEG, WebP, GIF,"),
        (b"\0\0\0\x14ftypmif1\0\0\0\0avif", "AVIF picture, which cannot be decoded; convert it with `magick"),
        (b"\0\0\0\x18ftypheic\0\0\0\0", "damaged"),
        (&read("pages.tiff"), "has several pages"),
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

#[test]
fn lanczos_gives_pillows_levels() {
    let pictures = pillows("lanczos");
    assert_eq!(pictures.len(), 8);
    for (shape, levels) in pictures {
        assert_eq!(
            decode("noise.png").resized([shape[0], shape[1]], Filter::Lanczos).levels(),
            levels,
            "{shape:?}"
        );
    }
}

#[test]
fn grey_and_a_crop_are_pillows() {
    let (noise, grey) = (decode("noise.png"), pillows("grey").remove(0).1);
    assert_eq!(noise.grey(), grey);
    assert_eq!(Picture::from_grey(noise.size(), &grey).unwrap().grey(), grey);
    assert_eq!(
        noise.cropped([20, 5], [9, 12]),
        Picture::from_levels([9, 12], pillows("cropped").remove(0).1).unwrap()
    );
}

#[test]
fn a_raster_keeps_transparency_and_the_colours_under_it() {
    let (clear, levels) = (raster("formats/clear.png"), pillows("clear").remove(0).1);
    assert_eq!(clear.interleaved(), levels);
    assert_eq!(Raster::from_interleaved([21, 35], 4, &levels).unwrap(), clear);
    assert_eq!(raster("formats/turned-6.png"), decode("formats/turned-6.png").into());
    assert_eq!(format!("{clear:?} {:?}", clear.colours), "Raster(35x21) Picture(35x21)");
}

#[test]
fn levels_that_make_no_picture_are_refused() {
    for (size, channels, length, message) in [
        ([2, 3], 1, 5, "5 levels do not make a picture of 3x2"),
        ([2, 3], 3, 24, "give 3 for each pixel"),
        ([2, 3], 4, 18, "give 4 for each pixel"),
        ([2, 3], 2, 12, "cannot have 2 channels"),
        ([0, 3], 3, 0, "no pixels"),
        ([usize::MAX / 2 + 1, 2], 3, 0, "do not make"),
    ] {
        let error = Raster::from_interleaved(size, channels, &vec![0; length]).unwrap_err().0;
        assert!(error.contains(message), "{error}");
    }
    let short = Raster { colours: decode("noise.png"), alpha: Some(vec![0]) };
    assert!(short.to_png(&[]).is_err() && short.to_jpeg(90).is_err());
}

#[test]
fn a_png_keeps_every_level_and_any_text() {
    for raster in ["noise.png", "formats/clear.png"].map(raster) {
        let bytes = raster.to_png(&[("seed", "7".into()), ("prompt", "灯台\n🌊\0".into())]).unwrap();
        assert_eq!(Raster::decode("it", &bytes).unwrap(), raster);
        let reader = png::Decoder::new(Cursor::new(bytes)).read_info().unwrap();
        let (seed, prompt) = (&reader.info().uncompressed_latin1_text[0], &reader.info().utf8_text[0]);
        assert_eq!([&seed.keyword, &seed.text], ["seed", "7"]);
        assert_eq!([&prompt.keyword, &prompt.get_text().unwrap()], ["prompt", "灯台\n🌊\u{fffd}"]);
    }
}

#[test]
fn a_jpeg_is_the_picture_over_white() {
    let written = Picture::decode("it", &raster("formats/clear.png").to_jpeg(100).unwrap()).unwrap();
    let expected = expected(|name| name == "formats/clear.png").remove(0).1;
    assert_eq!(written.size, expected.size);
    let errors = written.levels.iter().zip(&expected.levels).map(|(&a, &b)| f64::from(a.abs_diff(b)));
    let mean = errors.sum::<f64>() / written.levels.len() as f64;
    assert!(mean < 2.0, "{mean}");
}

#[test]
fn a_mask_is_its_transparency_if_it_has_any() {
    let mask = |levels: [u8; 8]| Raster::from_interleaved([1, 2], 4, &levels).unwrap().into_mask().grey();
    assert_eq!(mask([255, 255, 255, 255, 0, 0, 0, 55]), [0, 200]);
    assert_eq!(mask([255, 255, 255, 255, 0, 0, 0, 255]), [255, 0]);
}
