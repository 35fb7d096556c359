//! Finding a GGUF model's mmproj file.

use std::fs;
use std::path::Path;

use pewter_formats::gguf::Gguf;
use pewter_formats::{Result, mmproj};
use tempfile::TempDir;

use crate::assert_refused;
use crate::writer::Writer;

/// Writes these files, each with its `general.name` or none, and gives the one that the first is paired with.
fn paired(files: &[(&str, &str)]) -> Result<Option<String>> {
    let folder = TempDir::new().unwrap();
    let towers = (Writer::new().text("general.architecture", "clip").text("clip.projector_type", "gemma4v"))
        .value("clip.has_vision_encoder", 7, &[1])
        .u32("clip.vision.projection_dim", 64);
    for (index, &(name, title)) in files.iter().enumerate() {
        let file = if index == 0 { Writer::model("gemma4") } else { towers.clone() };
        let file = if title.is_empty() { file } else { file.text("general.name", title) };
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), file.bytes()).unwrap();
    }
    let model = folder.path().join(files[0].0);
    let found = mmproj::find(&model, &Gguf::open(&model)?, &["gemma4v"], 64)?;
    Ok(found.map(|path| path.file_name().unwrap().to_string_lossy().into()))
}

#[test]
fn an_mmproj_file_is_used_only_if_it_is_the_models_own() {
    // The first three are laid out as by Unsloth, ggml-org and Google.
    for (model, own) in [
        (("m/BF16/a-BF16.gguf", "Gemma-4-E4B-It"), ("m/mmproj-F16.gguf", "Gemma 4 E4B it")),
        (("m/gemma-4-E4B-it-UD-Q4_K_XL.gguf", ""), ("m/mmproj-gemma-4-E4B-it-bf16.gguf", "")),
        (("m/gemma-4-E4B_q4_0-it.gguf", "Hf"), ("m/gemma-4-E4B-it-mmproj.gguf", "")),
        (
            ("models--a--b/snapshots/1/x/y/tuned.gguf", "Tuned"),
            ("models--a--b/snapshots/1/mmproj.gguf", "Base"),
        ),
    ] {
        let name = Path::new(own.0).file_name().unwrap().to_str();
        assert_eq!(paired(&[model, own, ("m/mmproj-z.gguf", "Other")]).unwrap().as_deref(), name);
    }
    for (model, other) in [
        (("a-Q8_0.gguf", "Tuned"), ("mmproj-a-F16.gguf", "Base")),
        (("tuned-Q8_0.gguf", ""), ("mmproj-base-F16.gguf", "")),
        (("tuned-Q8_0.gguf", ""), ("mmproj-F16.gguf", "")),
    ] {
        assert_refused(paired(&[model, other]), &[other.0, "another model", "--mmproj"]);
    }
    assert_eq!(paired(&[("m/a.gguf", "Tuned"), ("mmproj-F16.gguf", "Base")]).unwrap(), None);
}
