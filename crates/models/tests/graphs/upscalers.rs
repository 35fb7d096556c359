//! The files of models that enlarge images.

use std::fs;

use pewter_models::image::{Kind, Rrdb, UpscalerFile, kind_of, preflight};
use pewter_testing::{fixture, image_model};
use tempfile::TempDir;

use crate::assert_refused;
use crate::draft::{read_tensors, write_tensors};
use crate::pipelines::{Table, assert_holds, zeros};

fn folder_of(tensors: &Table) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_tensors(&folder.path().join("4x.safetensors"), tensors);
    folder
}

#[test]
fn the_scale_follows_from_the_first_convolution() {
    for (name, scale) in [("esrgan-x4", 4), ("esrgan-x2", 2)] {
        let file = UpscalerFile::open(&image_model(name)).unwrap();
        assert_eq!(file.config, Rrdb { blocks: 2, features: 16, growth: 32, scale });
        assert_holds(file.weights(), &read_tensors(&image_model(name)));
    }
}

#[test]
fn averaged_weights_are_preferred() {
    let tensors = read_tensors(&image_model("esrgan-x4"));
    let mut saved =
        Table::from_iter(tensors.iter().map(|(name, stored)| (format!("params.{name}"), stored.clone())));
    assert_holds(UpscalerFile::open(folder_of(&saved).path()).unwrap().weights(), &tensors);
    for (name, stored) in &tensors {
        saved.insert(format!("params.{name}"), zeros(&stored.shape));
        saved.insert(format!("params_ema.{name}"), stored.clone());
    }
    assert_holds(UpscalerFile::open(folder_of(&saved).path()).unwrap().weights(), &tensors);
}

#[test]
fn the_names_of_the_older_releases_are_read() {
    // As spandrel maps them.
    let modules = [
        ["conv_first", "conv_first", "model.0"],
        ["conv_body", "trunk_conv", "model.1.sub.2"],
        ["conv_up1", "upconv1", "model.3"],
        ["conv_up2", "upconv2", "model.6"],
        ["conv_hr", "HRconv", "model.8"],
        ["conv_last", "conv_last", "model.10"],
    ];
    let tensors = read_tensors(&image_model("esrgan-x4"));
    for (release, list, wrapper) in [(1, "RRDB_trunk", ""), (2, "model.1.sub", ".0")] {
        let rename = |name: &str| {
            let (module, tensor) = name.rsplit_once('.').unwrap();
            match modules.iter().find(|names| names[0] == module) {
                Some(names) => format!("{}.{tensor}", names[release]),
                None => format!("{}{wrapper}.{tensor}", module.replace("body", list).replace("rdb", "RDB")),
            }
        };
        let folder =
            folder_of(&tensors.iter().map(|(name, stored)| (rename(name), stored.clone())).collect());
        let file = UpscalerFile::open(folder.path()).unwrap();
        assert_eq!(file.config.blocks, 2);
        assert_holds(file.weights(), &tensors);
    }
}

#[test]
fn other_upscalers_are_refused_by_name() {
    let open = |tensors: &Table| UpscalerFile::open(folder_of(tensors).path()).map(|file| file.config);
    let compact = (0..3).map(|index| (format!("params.body.{index}.weight"), zeros(&[1]))).collect();
    assert_refused(open(&compact), &["SRVGGNetCompact"]);
    let mut tensors = read_tensors(&image_model("esrgan-x4"));
    tensors.insert("conv_first.weight".into(), zeros(&[16, 1, 3, 3]));
    assert_refused(open(&tensors), &["1 channels in", "RGB"]);
    tensors.remove("conv_up2.weight");
    assert_refused(open(&tensors), &["two upsampling stages"]);
    assert_refused(UpscalerFile::open(&image_model("z-image")), &["`pewter image`"]);
}

const PICKLES: [&str; 3] = ["zip.pth", "legacy.pth", "views.pth"];

fn pickle(name: &str) -> Vec<u8> {
    fs::read(fixture("images/pickles").join(name)).unwrap()
}

#[test]
fn what_torch_saved_is_read_from_either_container() {
    let tensors = read_tensors(&fixture("images/pickles/weights.safetensors"));
    for name in PICKLES {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join(name), pickle(name)).unwrap();
        for path in [folder.path(), &folder.path().join(name)] {
            assert_eq!(kind_of(path).unwrap(), Some(Kind::Upscaler));
            assert_holds(UpscalerFile::open(path).unwrap().weights(), &tensors);
        }
        preflight::pickle(name, &pickle(name)).unwrap();
    }
    // A folder that also has the converted file is not ambiguous.
    assert_holds(UpscalerFile::open(&fixture("images/pickles")).unwrap().weights(), &tensors);
}

#[test]
fn a_pickle_that_is_more_than_tensors_is_refused_and_never_run() {
    let folder = TempDir::new().unwrap();
    let (file, trace, legacy) =
        (folder.path().join("m.pth"), folder.path().join("ran"), pickle("legacy.pth"));
    let start = legacy.windows(13).position(|bytes| bytes == b"ccollections\n").unwrap();
    let path = trace.to_str().unwrap().as_bytes();
    for (body, message) in [
        (
            [b"cos\nmkdir\nX", &(path.len() as u32).to_le_bytes()[..], path, b"\x85R."].concat(),
            "object os.mkdir",
        ),
        (b"]q\0h\0a.".to_vec(), "no dictionary"),
        ([vec![b']'], vec![0x85; 100_000], vec![b'.']].concat(), "no dictionary"),
        (vec![b'('; preflight::PICKLE_BYTES + 1], "over 4 MiB"),
    ] {
        fs::write(&file, [&legacy[..start], &body, b"]."].concat()).unwrap();
        assert_refused(UpscalerFile::open(&file), &[message]);
    }
    assert!(!trace.exists());
}

#[test]
fn a_cut_pickle_is_refused_and_no_wrong_byte_causes_a_panic() {
    let folder = TempDir::new().unwrap();
    let open = |bytes: &[u8]| {
        fs::write(folder.path().join("m.pth"), bytes).unwrap();
        UpscalerFile::open(&folder.path().join("m.pth")).map(|file| file.config)
    };
    for mut bytes in PICKLES.map(pickle) {
        for len in [3, 500, bytes.len() / 2, bytes.len() - 1] {
            assert_refused(open(&bytes[..len]), &["m.pth", "again"]);
        }
        let mut outcomes = [0, 0];
        for at in (0..700).chain((700..bytes.len()).step_by(97)) {
            let change = 1 << (at % 8);
            bytes[at] ^= change;
            outcomes[usize::from(open(&bytes).is_ok())] += 1;
            bytes[at] ^= change;
        }
        assert!(!outcomes.contains(&0), "{outcomes:?}");
    }
}
