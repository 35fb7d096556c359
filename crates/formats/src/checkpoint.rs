//! One view of a model, whichever format it has.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use pewter_graph::DType;
use serde_json::Value;

use crate::file::has_suffix;
use crate::generation::positive;
use crate::gguf::{Gguf, SplitName, is_gguf};
use crate::json::MAX_VALUES;
use crate::tensors::Tensors;
use crate::{
    Error, Fields, GenerationDefaults, JsonFile, MlxLayout, Naming, Pooling, Result, Summary, Weights,
    check_json_size, mlx, read_text, refuse_irregular, safetensors,
};

pub const CONFIG: &str = "config.json";
/// The weights of a LoRA adapter, as PEFT and MLX save them.
pub const ADAPTER_FILES: [&str; 3] =
    ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"];

/// A model's files, mapped and checked for damage. One that cannot run still opens, so that it can be
/// described.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    source: Source,
    /// What errors call its `config.json`.
    config_name: String,
    quantize: Option<DType>,
    appends_token: OnceLock<bool>,
}

#[derive(Debug)]
enum Source {
    Gguf(Gguf),
    Folder { config: Value, tensors: Tensors },
}

impl Checkpoint {
    /// Tensors under the names of transformers, with the `config.json` that they would have.
    pub fn from_tensors(path: &Path, config: Value, tensors: Tensors) -> Self {
        Self::new(path, Source::Folder { config, tensors })
    }

    pub fn from_gguf(path: &Path, gguf: Gguf) -> Self {
        Self::new(path, Source::Gguf(gguf))
    }

    /// Opens a GGUF file, an Ollama manifest, a folder with `config.json` and safetensors, or a folder with one
    /// GGUF model.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Ok(Self::from_gguf(path, Gguf::open(path)?));
        }
        let names = file_names(path)?;
        let has_config = names.iter().any(|name| name == CONFIG);
        // A repository of GGUFs often keeps the config and the index of the model that they came from.
        let has_safetensors = has_config && names.iter().any(|name| has_suffix(name, ".safetensors"));
        if !has_safetensors && let Some(file) = only_gguf(path, &names)? {
            return Ok(Self::from_gguf(&file, Gguf::open(&file)?));
        }
        if let Some(adapter) = names.iter().find(|name| ADAPTER_FILES.contains(&name.as_str())) {
            return Err(Error::Unsupported(format!(
                "{} holds a LoRA adapter ({adapter}), which is not supported; merge it into its model, as PEFT's \
                 merge_and_unload does, or move it away if the model's weights have it already",
                path.display()
            )));
        }
        if has_config {
            let config = JsonFile::read(&path.join(CONFIG))?;
            // With this key, transformers reads no other file or index.
            let named = config.value["transformers_weights"].as_str();
            let named =
                named.filter(|name| safetensors::stays_inside(name)).map(|name| vec![name.to_owned()]);
            if let Some(mut tensors) = safetensors::open_folder(path, named.as_ref().unwrap_or(&names))? {
                if let Ok(config) = config.fields() {
                    tensors.join_scales(&path.display().to_string())?;
                    mlx::restore(&path.display().to_string(), config, &mut tensors)?;
                }
                return Ok(Self::from_tensors(path, config.value, tensors));
            }
        }
        Err(no_model(path, &names))
    }

    /// Has [`Checkpoint::weights`] convert dense matrices to Q8_0 or Q4_0. Matrices that are quantised
    /// already, or whose rows are not whole blocks, keep their type, with one warning for all.
    pub fn quantize_at_load(&mut self, dtype: DType) -> Result<()> {
        if !matches!(dtype, DType::Q8_0 | DType::Q4_0) {
            return Err(Error::Unsupported(format!(
                "cannot quantise to {dtype} while loading; use Q8_0 or Q4_0"
            )));
        }
        self.quantize = Some(dtype);
        Ok(())
    }

    /// The folder of safetensors, the GGUF file or the Ollama manifest.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The GGUF, which also holds the tokenizer and the chat template. `None` for safetensors.
    pub fn gguf(&self) -> Option<&Gguf> {
        if let Source::Gguf(gguf) = &self.source { Some(gguf) } else { None }
    }

    /// A folder's `config.json`.
    pub fn json(&self) -> Option<&Value> {
        if let Source::Folder { config, .. } = &self.source { Some(config) } else { None }
    }

    /// The same, for a checkpoint that is known to be a folder.
    pub fn config(&self) -> Result<Fields<'_>> {
        Fields::new(&self.config_name, self.json().unwrap_or(&Value::Null))
    }

    /// The architecture as the files name it, supported or not.
    pub fn architecture(&self) -> Result<String> {
        let Some(gguf) = self.gguf() else { return self.config()?.require("model_type") };
        gguf.metadata().require("general.architecture").map(str::to_owned)
    }

    /// Gives back their names and values to the tensors of a folder that MLX wrote with this layout.
    pub fn undo_mlx_layout(&mut self, layout: &MlxLayout) -> Result<()> {
        let Source::Folder { tensors, .. } = &mut self.source else { return Ok(()) };
        layout.undo(&self.path.display().to_string(), tensors)
    }

    /// Lets `change` rearrange a folder's tensors. It gets the model's name for its errors.
    pub fn rearrange(&mut self, change: fn(&str, &mut Tensors) -> Result<()>) -> Result<()> {
        let Source::Folder { tensors, .. } = &mut self.source else { return Ok(()) };
        change(&self.path.display().to_string(), tensors)
    }

    /// The pooling that the files ask for, or why it cannot be done.
    pub fn pooling(&self) -> Result<Option<Pooling>> {
        self.gguf()
            .map_or_else(|| Pooling::from_folder(&self.path), |gguf| Pooling::from_gguf(gguf.metadata()))
    }

    /// Whether a folder's tokenizer ends each text with a token, as only a model needs that sums the text up in it.
    pub fn appends_token(&self) -> bool {
        #[derive(serde::Deserialize)]
        struct Tokenizer {
            post_processor: Value,
        }
        let appends = |step: &Value| {
            let last = step["single"].as_array().and_then(|all| all.last());
            last.is_some_and(|last| last["SpecialToken"].is_object())
        };
        *self.appends_token.get_or_init(|| {
            let path = self.path.join("tokenizer.json");
            let text = refuse_irregular(&path).and_then(|()| read_text(&path)).unwrap_or_default();
            let is_small = check_json_size("", text.as_bytes(), MAX_VALUES).is_ok();
            let tokenizer = is_small.then(|| serde_json::from_str(&text).ok()).flatten();
            tokenizer.is_some_and(|Tokenizer { post_processor: steps }| {
                appends(&steps) || steps["processors"].as_array().is_some_and(|all| all.iter().any(appends))
            })
        })
    }

    /// The context that the files ask for, as a Modelfile's `num_ctx` does.
    pub fn preferred_context(&self) -> Result<Option<usize>> {
        let Some(modelfile) = self.gguf().and_then(Gguf::modelfile) else { return Ok(None) };
        let Some(parameters) = modelfile.parameters()? else { return Ok(None) };
        Ok(parameters.get("num_ctx")?.and_then(positive))
    }

    pub fn generation_defaults(&self) -> Result<GenerationDefaults> {
        if let Some(gguf) = self.gguf() {
            return GenerationDefaults::from_gguf(gguf.metadata(), gguf.modelfile());
        }
        let generation = JsonFile::find(&self.path.join("generation_config.json"))?;
        GenerationDefaults::from_json(self.config()?, generation.as_ref().map(JsonFile::fields).transpose()?)
    }

    /// The root scope. Call [`Weights::finish`] on it once the model has what it needs.
    pub fn weights(&self, naming: impl Naming + 'static) -> Weights<'_> {
        Weights::new(self.path.display().to_string(), self.tensors(), naming, self.quantize)
    }

    /// The tensors by the names and in the types that the files have.
    pub fn weights_as_named(&self) -> Weights<'_> {
        Weights::new(self.path.display().to_string(), self.tensors(), str::to_owned, None)
    }

    /// What the files hold, before any quantising at load.
    pub fn summary(&self) -> Summary {
        self.tensors().summary()
    }

    fn new(path: &Path, source: Source) -> Self {
        let config_name = path.join(CONFIG).display().to_string();
        Self { path: path.to_owned(), source, config_name, quantize: None, appends_token: OnceLock::new() }
    }

    pub fn tensors(&self) -> &Tensors {
        match &self.source {
            Source::Gguf(gguf) => &gguf.tensors,
            Source::Folder { tensors, .. } => tensors,
        }
    }
}

/// In order, without hidden files such as the `._*` that macOS leaves on other file systems.
pub fn file_names(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in folder.read_dir().map_err(Error::io(folder))? {
        let name = entry.map_err(Error::io(folder))?.file_name().into_string();
        names.extend(name.ok().filter(|name| !name.starts_with('.')));
    }
    names.sort();
    Ok(names)
}

fn only_gguf(folder: &Path, names: &[String]) -> Result<Option<PathBuf>> {
    let is_model = |name: &&String| {
        let lower = name.to_lowercase();
        let is_companion =
            lower.starts_with("mtp-") || ["mmproj", "imatrix"].iter().any(|kind| lower.contains(kind));
        !is_companion && (has_suffix(name, ".gguf") || is_gguf(&folder.join(name)))
    };
    let mut models: Vec<&str> = names.iter().filter(is_model).map(String::as_str).collect();
    models.dedup_by_key(|name| SplitName::parse(name).map_or(name.to_owned(), |split| split.sibling(1)));
    match models[..] {
        [] => Ok(None),
        [name] => Ok(Some(folder.join(name))),
        _ => Err(Error::Invalid(format!(
            "{} holds several GGUF models; name one of them: {}",
            folder.display(),
            models.join(", ")
        ))),
    }
}

fn no_model(folder: &Path, names: &[String]) -> Error {
    let folder = folder.display();
    let is_pickle = |name: &&String| {
        (name.starts_with("pytorch_model") && has_suffix(name, ".bin")) || has_suffix(name, ".pth")
    };
    if names.iter().any(|name| has_suffix(name, ".safetensors")) {
        Error::Invalid(format!("{folder} holds safetensors but no {CONFIG}; download it too"))
    } else if let Some(name) = names.iter().find(is_pickle) {
        Error::Unsupported(format!(
            "{folder} has its weights only as a PyTorch pickle ({name}), which is not supported; \
             convert them to safetensors, or use a GGUF file of the model"
        ))
    } else {
        Error::Invalid(format!(
            "{folder} holds no weights; name a GGUF file, or a folder with {CONFIG} and safetensors"
        ))
    }
}
