//! A model in Ollama's store: a manifest under `manifests`, which names its layers in `blobs`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use crate::file::open_with_head;
use crate::{Error, Fields, JsonFile, Result, parse_json, read_json, refuse_irregular};

/// Where a store keeps its manifests. Ollama prefers the first, which it has written since version 0.40.
pub const MANIFEST_FOLDERS: [&str; 2] = ["manifests-v2", "manifests"];
const LAYER: &str = "application/vnd.ollama.image.";
/// Licences, a model that only speeds another up, and documents that Ollama itself no longer reads.
const INERT_LAYERS: [&str; 3] = ["license", "draft", "embed"];
const MAX_TEXT_BYTES: u64 = 16 << 20;

/// The layers of a model. None of them has been read yet.
#[derive(Debug)]
pub struct Manifest {
    file: String,
    blobs: PathBuf,
    config: Option<Layer>,
    layers: Vec<Layer>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
    size: u64,
    format: Option<String>,
}

/// What a model's layers add to its weights.
#[derive(Debug, Default)]
pub struct Modelfile {
    /// The manifest, for errors.
    pub file: String,
    /// In Go's template language.
    pub template: Option<String>,
    /// The name of a chat format that is built into Ollama. It takes the place of the template.
    pub renderer: Option<String>,
    pub system: Option<String>,
    pub(crate) messages: Vec<(String, String)>,
    parameters: Value,
    pub projectors: Vec<PathBuf>,
    /// The kind of a layer that cannot be applied.
    unsupported: Option<String>,
}

impl Manifest {
    /// `None` if `path` is not a manifest in a store. Of a list of a model's builds, the GGUF one is taken.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let path = std::path::absolute(path).map_err(Error::io(path))?;
        let folders =
            path.ancestors().filter(|folder| MANIFEST_FOLDERS.iter().any(|name| folder.ends_with(name)));
        let blobs = folders.map(|folder| folder.with_file_name("blobs")).next();
        let is_json = |_: &PathBuf| open_with_head(&path).is_ok_and(|(_, head)| head.starts_with(b"{"));
        let Some(blobs) = blobs.filter(is_json) else { return Ok(None) };

        let file = path.display().to_string();
        let mut manifest = Self { file, blobs, config: None, layers: Vec::new() };
        let mut json = read_json(&path)?;
        if let Some(builds) = Fields::new(&manifest.file, &json)?.get::<Vec<Layer>>("manifests")? {
            // Only the builds that were pulled are on disk.
            let pulled = |build: &&Layer| manifest.path(build).is_ok_and(|path| path.exists());
            let is_gguf = |build: &&Layer| build.format.as_deref() == Some("gguf");
            if let Some(build) = builds.iter().filter(pulled).min_by_key(|build| !is_gguf(build)) {
                json = read_json(&manifest.path(build)?)?;
            }
        }
        let fields = Fields::new(&manifest.file, &json)?;
        (manifest.config, manifest.layers) = (fields.get("config")?, fields.get_or("layers", Vec::new())?);
        Ok(Some(manifest))
    }

    /// Each file of weights, with the size that it should have. A model in Ollama's cloud has none.
    pub fn weight_files(&self) -> Result<Vec<(PathBuf, u64)>> {
        let layers = ["model", "projector", "adapter", "tensor"].into_iter().flat_map(|kind| self.of(kind));
        layers.map(|layer| Ok((self.path(layer)?, layer.size))).collect()
    }

    /// The GGUF file, or the parts of a split one.
    pub fn model_files(&self) -> Result<Vec<PathBuf>> {
        let files: Vec<_> = self.of("model").map(|layer| self.whole(layer)).collect::<Result<_>>()?;
        if files.is_empty() {
            let for_mlx = "has its weights as tensor layers for Ollama's MLX runner, which are not supported";
            let weights = self.of("tensor").next().map_or("has no weights on this machine", |_| for_mlx);
            return Err(Error::Unsupported(format!(
                "the Ollama model {} {weights}; pull a GGUF tag of it, such as one that ends in q4_K_M",
                self.file
            )));
        }
        Ok(files)
    }

    pub(crate) fn modelfile(&self) -> Result<Modelfile> {
        let mut modelfile = Modelfile { file: self.file.clone(), ..Modelfile::default() };
        for layer in &self.layers {
            let json = || parse_json(&self.path(layer)?.display().to_string(), &self.text(layer)?);
            match layer.kind() {
                Some("template" | "prompt") => modelfile.template = Some(self.text(layer)?),
                Some("system") => modelfile.system = Some(self.text(layer)?).filter(|text| !text.is_empty()),
                Some("params") => modelfile.parameters = json()?,
                Some("messages") => modelfile.messages = self.messages(json()?)?,
                Some("projector") => modelfile.projectors.push(self.whole(layer)?),
                Some(kind) if kind != "model" && !INERT_LAYERS.contains(&kind) => {
                    modelfile.unsupported = Some(kind.into());
                }
                _ => {}
            }
        }
        // Tools that copy a model into a store often leave out its config, which Ollama derives from the GGUF.
        if let Some(path) = self.config.as_ref().and_then(|config| self.path(config).ok())
            && let Some(config) = JsonFile::find(&path)?
        {
            modelfile.renderer = config.fields()?.get("renderer")?.filter(|name: &String| !name.is_empty());
        }
        Ok(modelfile)
    }

    fn of(&self, kind: &'static str) -> impl Iterator<Item = &Layer> {
        self.layers.iter().filter(move |layer| layer.kind() == Some(kind))
    }

    fn path(&self, layer: &Layer) -> Result<PathBuf> {
        match layer.digest.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && hex.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                Ok(self.blobs.join(format!("sha256-{hex}")))
            }
            _ => Err(Error::damaged(&self.file, format!("{:?} is not a digest", layer.digest))),
        }
    }

    /// The layer's file, if all of it is there.
    fn whole(&self, layer: &Layer) -> Result<PathBuf> {
        let path = self.path(layer)?;
        if !path.metadata().is_ok_and(|found| found.len() >= layer.size) {
            return Err(Error::Invalid(format!(
                "{}, the {} layer of {}, is missing or cut short; pull or create the model again with Ollama",
                path.display(),
                layer.kind().unwrap_or_default(),
                self.file
            )));
        }
        refuse_irregular(&path)?;
        Ok(path)
    }

    /// Byte for byte, as Ollama puts it into a prompt.
    fn text(&self, layer: &Layer) -> Result<String> {
        let path = self.whole(layer)?;
        if path.metadata().map_err(Error::io(&path))?.len() > MAX_TEXT_BYTES {
            let size = format!("{} has over {} MiB", path.display(), MAX_TEXT_BYTES >> 20);
            return Err(Error::damaged(&self.file, size));
        }
        std::fs::read_to_string(&path).map_err(Error::io(&path))
    }

    fn messages(&self, json: Value) -> Result<Vec<(String, String)>> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Message {
            role: String,
            #[serde(default)]
            content: String,
        }
        let messages: Option<Vec<Message>> = serde_json::from_value(json).map_err(|cause| {
            Error::Unsupported(format!(
                "the messages of the Ollama model {} hold more than roles and texts ({cause}); create it from a \
                 Modelfile with plain MESSAGE lines",
                self.file
            ))
        })?;
        Ok(messages.into_iter().flatten().map(|Message { role, content }| (role, content)).collect())
    }
}

impl Layer {
    /// `None` for the store's own records, such as a copy of the manifest.
    fn kind(&self) -> Option<&str> {
        self.media_type.strip_prefix(LAYER)
    }
}

impl Modelfile {
    /// An error if the model would answer otherwise than in Ollama.
    pub fn check(&self) -> Result<()> {
        let (what, remedy) = match self.unsupported.as_deref() {
            None => return Ok(()),
            Some("adapter") => (
                "a LoRA adapter (ADAPTER in its Modelfile)".into(),
                "merge the adapter into the weights, as `llama-export-lora` does, or name the base model",
            ),
            Some(kind) => (format!("a layer of the kind {kind:?}"), "use another version of the model"),
        };
        Err(Error::Unsupported(format!(
            "the Ollama model {} has {what}, which is not supported; {remedy}",
            self.file
        )))
    }

    pub(crate) fn parameters(&self) -> Result<Option<Fields<'_>>> {
        (!self.parameters.is_null()).then(|| Fields::new(&self.file, &self.parameters)).transpose()
    }
}
