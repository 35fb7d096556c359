//! Editable copies of the fixture checkpoints. The tests of the crates above this one include it too.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use pewter_testing::fixture;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::Value;
use tempfile::TempDir;

#[derive(Clone)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub struct Draft {
    pub config: Value,
    pub tensors: BTreeMap<String, Stored>,
}

impl Draft {
    /// A checkpoint in `tests/fixtures`, or one of its `variants`.
    pub fn of(name: &str) -> Self {
        let folder =
            [fixture(name), fixture("variants").join(name)].into_iter().find(|f| f.exists()).unwrap();
        // A variant without a config has its base's.
        let config = [folder.clone(), fixture(name.split('-').next().unwrap())]
            .map(|folder| folder.join("config.json"));
        let config: Value =
            serde_json::from_slice(&config.iter().find_map(|path| fs::read(path).ok()).unwrap()).unwrap();
        // A family without a checkpoint of its own has Llama's weights.
        let base = config["model_type"].as_str().filter(|name| fixture(name).exists()).unwrap_or("llama");
        let [single, shard] = ["model.safetensors", "model.safetensors-00001-of-00001.safetensors"]
            .map(|name| fixture(base).join(name));
        let files = [single, shard, folder.join("changes.safetensors")];
        let tensors = files.iter().filter(|file| file.exists()).flat_map(|file| read_tensors(file)).collect();
        Self { config, tensors }
    }

    /// A folder with one file of tensors.
    #[allow(dead_code, reason = "not all that include this file use it")]
    pub fn at(folder: &Path) -> Self {
        let config = pewter_formats::read_json(&folder.join("config.json")).unwrap();
        Self { config, tensors: read_tensors(&folder.join("model.safetensors")) }
    }

    /// Writes a model's folder, with a space and an accent in its name.
    pub fn write(&self) -> TempDir {
        let folder = TempDir::with_prefix("modèle d'essai ").unwrap();
        fs::write(folder.path().join("config.json"), format!("{:#}", self.config)).unwrap();
        write_tensors(&folder.path().join("model.safetensors"), &self.tensors);
        for name in ["tokenizer.json", "tokenizer_config.json"] {
            fs::write(folder.path().join(name), fs::read(fixture("llama").join(name)).unwrap()).unwrap();
        }
        folder
    }
}

pub fn read_tensors(path: &Path) -> BTreeMap<String, Stored> {
    let bytes = fs::read(path).unwrap();
    let own = |view: TensorView| Stored {
        dtype: view.dtype(),
        shape: view.shape().into(),
        bytes: view.data().into(),
    };
    let file = SafeTensors::deserialize(&bytes).unwrap();
    file.iter().map(|(name, view)| (name.to_owned(), own(view))).collect()
}

pub fn write_tensors<'a>(path: &Path, tensors: impl IntoIterator<Item = (&'a String, &'a Stored)>) {
    let view =
        |tensor: &'a Stored| TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap();
    let views = tensors.into_iter().map(|(name, tensor)| (name, view(tensor)));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}
