//! The files of models that enlarge images.

use std::fs;

use pewter_formats::pipeline::{RrdbConfig, UpscalerFile};
use pewter_testing::image_model;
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
        assert_eq!(file.config, RrdbConfig { blocks: 2, features: 16, growth: 32, scale });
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
fn other_upscalers_and_pickles_are_refused_by_name() {
    let open = |tensors: &Table| UpscalerFile::open(folder_of(tensors).path()).map(|file| file.config);
    let compact = (0..3).map(|index| (format!("params.body.{index}.weight"), zeros(&[1]))).collect();
    assert_refused(open(&compact), &["SRVGGNetCompact"]);
    let mut tensors = read_tensors(&image_model("esrgan-x4"));
    tensors.insert("conv_first.weight".into(), zeros(&[16, 1, 3, 3]));
    assert_refused(open(&tensors), &["1 channels in", "RGB"]);
    tensors.remove("conv_up2.weight");
    assert_refused(open(&tensors), &["two upsampling stages"]);

    let folder = TempDir::new().unwrap();
    let pickle = folder.path().join("RealESRGAN_x4plus.pth");
    fs::write(&pickle, b"PK\x03\x04").unwrap();
    for path in [&pickle, folder.path()] {
        assert_refused(UpscalerFile::open(path), &["pickle", "safetensors.torch.save_file"]);
    }
    assert_refused(UpscalerFile::open(&image_model("z-image")), &["`pewter image`"]);
}
