//! Models on disk, of which an input replaces one file, or the header of one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pewter_formats::gguf::{Header, Prefix};
use pewter_models::image::{Outline, Parts, Pipeline, UpscalerFile, preflight};
use pewter_formats::{Checkpoint, Summary};
use pewter_models::tower::{Modality, TowerSource};
use pewter_models::{LanguageModel, TextConfig};
use pewter_testing::{fixture, image_model};
use pewter_text::{ChatTemplate, Tokenizer};

use crate::{Case, Cases, files_in, text};

const FOLDERS: [&str; 10] = [
    "embedding",
    "gemma4",
    "idefics3",
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "mlx/gemma4",
    "mlx/llama",
    "mlx/qwen3_5",
];
const IMAGE_MODELS: [&str; 6] =
    ["flux2-klein", "flux2-klein-files", "flux2-klein-single", "z-image", "z-image-files", "esrgan-x2"];

pub fn gguf() -> Cases {
    let mut all = cases([("gguf", fixture("gguf"))], |_| true, |_, file| language_model(file));
    let in_store = |store: &Path, _: &Path| {
        files_in(store.join("manifests")).iter().for_each(|manifest| language_model(manifest));
    };
    all.extend(cases(
        [("ollama", fixture("ollama"))],
        |name| name.starts_with("sha256-") || name == "latest",
        in_store,
    ));
    all
}

pub fn safetensors() -> Cases {
    cases(folders(), |name| name.contains("safetensors"), |folder, _| language_model(folder))
}

pub fn configs() -> Cases {
    let is_config = |name: &str| {
        name == "modules.json" || name.ends_with("config.json") && !name.starts_with("tokenizer")
    };
    cases(folders(), is_config, |folder, _| language_model(folder))
}

pub fn tokenizers() -> Cases {
    let run = |folder: &Path, _: &Path| {
        let _ = ChatTemplate::from_folder(folder);
        let _ = Tokenizer::from_folder(folder).map(text::use_tokenizer);
    };
    cases(folders(), |name| name.starts_with("tokenizer"), run)
}

pub fn pipelines() -> Cases {
    let models = IMAGE_MODELS.map(|name| (name, image_model(name)));
    cases(models, |name| !name.starts_with("tokenizer"), image_model_in)
}

fn folders() -> [(&'static str, PathBuf); 10] {
    FOLDERS.map(|name| (name, fixture(name)))
}

/// A case for each `wanted` file of copies of the `models`. `run` gets the copy's folder and the file.
fn cases(
    models: impl IntoIterator<Item = (&'static str, PathBuf)>,
    wanted: fn(&str) -> bool,
    run: fn(&Path, &Path),
) -> Cases {
    let mut cases = Cases::new();
    for (model, source) in models {
        let folder = std::env::temp_dir().join("models").join(model);
        let root = if source.is_dir() { &source } else { source.parent().unwrap() };
        for original in files_in(source.clone()) {
            let name = original.strip_prefix(root).unwrap();
            let (file, folder) = (folder.join(name), folder.clone());
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, fs::read(&original).unwrap()).unwrap();
            if wanted(file.file_name().unwrap().to_str().unwrap()) {
                let (seed, write) = head_of(file.clone());
                let seeds = vec![seed.clone()];
                let run = Box::new(move |head: &[u8]| {
                    write(head);
                    run(&folder, &file);
                    write(&seed);
                });
                cases.insert(format!("{model}/{}", name.display()), Case { seeds, run });
            }
        }
    }
    cases
}

/// What a parser reads of a file, and a function that writes the file with other bytes for that. Its tensors
/// become a hole, which costs nothing to write.
fn head_of(path: PathBuf) -> (Vec<u8>, impl Fn(&[u8])) {
    let bytes = fs::read(&path).unwrap();
    let has_length = path.extension().is_some_and(|extension| extension == "safetensors");
    let head = match Header::parse_prefix("", &bytes, bytes.len() as u64) {
        Ok(Prefix::Complete(header)) => 0..header.tensors[0].offset as usize,
        _ if has_length => 8..8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize,
        _ => 0..bytes.len(),
    };
    let tail = bytes.len() - head.end;
    let write = move |head: &[u8]| {
        let length = (head.len() as u64).to_le_bytes();
        let bytes = [if has_length { &length[..] } else { &[] }, head].concat();
        let mut file = File::create(&path).unwrap();
        file.write_all(&bytes).unwrap();
        file.set_len((bytes.len() + tail) as u64).unwrap();
    };
    (bytes[head].to_vec(), write)
}

fn language_model(path: &Path) {
    let Ok(checkpoint) = pewter_models::open(path).map(Arc::new) else { return };
    assert_fits(checkpoint.summary());
    let _ = (checkpoint.generation_defaults(), pewter_models::pooling(&checkpoint));
    let Some(gguf) = checkpoint.gguf() else { return read_decoder(&checkpoint) };
    for tensor in gguf.tensors.entries() {
        if let Ok(Some(weight)) = gguf.tensors.weight(&tensor.name) {
            assert_eq!(weight.bytes().len() as u64, tensor.bytes);
        }
    }
    let _ = Tokenizer::from_gguf(gguf.metadata()).map(text::use_tokenizer);
    if let Ok(Some(width)) = gguf.metadata().get("clip.vision.projection_dim") {
        for family in ["qwen3_5", "gemma4", "idefics3"] {
            let model = Checkpoint::from_tensors(path, serde_json::json!({ "model_type": family }), Default::default());
            let _ = TowerSource::in_mmproj(path, &model, width).map(read_towers);
        }
    }
    read_decoder(&checkpoint);
}

fn read_decoder(checkpoint: &Arc<Checkpoint>) {
    let Ok(model) = LanguageModel::read(checkpoint) else { return };
    let (TextConfig { vocabulary, width, .. }, weights) = (model.config, model.weights(checkpoint));
    let _ = (weights.get("embed_tokens.weight", &[vocabulary, width]), weights.get("norm.weight", &[width]));
    let _ = weights.finish();
    let _ = TowerSource::find(checkpoint, width).map(|towers| towers.map(read_towers));
}

fn read_towers(source: TowerSource) {
    for modality in [Modality::Vision, Modality::Audio] {
        if let Ok(Some(tower)) = source.open(modality) {
            let _ = tower.abridged(tower.size_for(1), 1024);
        }
    }
}

fn image_model_in(folder: &Path, file: &Path) {
    // As before a download.
    let size = file.metadata().unwrap().len();
    let mut head = Vec::new();
    File::open(file).unwrap().take(1 << 17).read_to_end(&mut head).unwrap();
    let _ = preflight::safetensors("it", &head, size);
    if let Ok(Prefix::Complete(header)) = Header::parse_prefix("it", &head, size) {
        let _ = preflight::gguf(&header);
    }
    match Pipeline::open(folder, &Parts::default()) {
        Ok(pipeline) => assert_fits(pipeline.summary()),
        Err(_) => drop((Outline::of(folder), UpscalerFile::open(file))),
    }
}

fn assert_fits(summary: Summary) {
    let stored: u64 = summary.bytes_by_type.iter().map(|(_, bytes)| bytes).sum();
    assert!(stored <= summary.files.iter().map(|(_, size)| size).sum());
}
