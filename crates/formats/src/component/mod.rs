//! The tensors of one part of a model, such as a VAE: a folder as diffusers saves it, or a file of any format.

mod pickle;
mod torch;

use std::path::{Path, PathBuf};

use pewter_graph::{DType, Weight};

pub use self::pickle::PICKLE_BYTES;
pub use self::torch::parse_head as parse_pickle_head;
use crate::checkpoint::{CONFIG, file_names};
use crate::file::{has_suffix, open_with_head};
use crate::gguf::{Gguf, Metadata, SplitName, is_gguf};
use crate::ollama::Manifest;
use crate::settings::{MAX_LAYERS, MAX_SIZE, check_size};
use crate::tensors::{Origin, Tensors};
use crate::{Error, JsonFile, Result, Summary, TensorEntry, Weights, safetensors};

/// What diffusers and transformers call the weights that go with a `config.json`.
const STEMS: [&str; 2] = ["diffusion_pytorch_model", "model"];
/// The elements of a tensor that is decoded as the file is opened. Only small projections need that.
const MAX_DECODED: u64 = 1 << 24;

#[derive(Debug)]
pub struct Component {
    pub path: PathBuf,
    pub tensors: Tensors,
    /// It counts the tensors as the files have them.
    pub summary: Summary,
    pub config: Option<JsonFile>,
    /// Only a GGUF has it.
    pub metadata: Option<Metadata>,
}

impl Component {
    /// Opens a file, or a folder for which [`Component::is_folder`] holds.
    pub fn open(path: &Path) -> Result<Self> {
        let (mut metadata, mut config) = (None, None);
        let tensors = if path.is_dir() {
            config = Some(JsonFile::read(&path.join(CONFIG))?);
            open_folder(path)?
        } else if is_gguf(path) || has_extension(path, &["gguf"]) || Manifest::find(path)?.is_some() {
            let gguf = Gguf::open(path)?;
            metadata = Some(gguf.metadata);
            gguf.tensors
        } else if is_pickle(path) {
            torch::open(path)?
        } else {
            if path.file_name().and_then(|name| name.to_str()).is_some_and(is_standard) {
                config = JsonFile::find(&path.with_file_name(CONFIG))?;
            }
            safetensors::open_file(path)?
        };
        Ok(Self { path: path.to_owned(), summary: tensors.summary(), tensors, config, metadata })
    }

    /// See [`Tensors::of_header`].
    pub fn from_header(file: &str, entries: Vec<TensorEntry>, metadata: Option<Metadata>) -> Self {
        let tensors = Tensors::of_header(entries);
        Self { path: file.into(), tensors, summary: Summary::default(), config: None, metadata }
    }

    /// Whether `path` is a folder that is one part, as diffusers and transformers save it.
    pub fn is_folder(path: &Path) -> bool {
        let has_weights = |names: Vec<String>| names.iter().any(|name| is_standard(name));
        path.join(CONFIG).exists() && file_names(path).is_ok_and(has_weights)
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn weights(&self, quantize: Option<DType>) -> Weights<'_> {
        Weights::new(self.name(), &self.tensors, str::to_owned, quantize)
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains(name)
    }

    /// The size of a tensor along `axis`, outermost first.
    pub fn size(&self, name: &str, axis: usize) -> Result<usize> {
        self.parts(name, axis, 1)
    }

    /// How many parts of `size` lie along `axis` of a tensor.
    pub fn parts(&self, name: &str, axis: usize, size: usize) -> Result<usize> {
        let dims = &self.tensors.entry(name).ok_or_else(|| Error::lacks_tensor(&self.name(), name))?.dims;
        let fault = match dims.get(axis).filter(|whole| (1..=MAX_SIZE).contains(whole)) {
            Some(whole) if whole.is_multiple_of(size) => return Ok(whole / size),
            Some(whole) => format!("a side of {whole}, which is no multiple of {size}"),
            None => format!("the shape {dims:?}"),
        };
        Err(Error::damaged(&self.name(), format!("tensor {name} has {fault}")))
    }

    /// The length of the list of modules `list`, which has at least one.
    pub fn count(&self, list: &str) -> Result<usize> {
        let index = |name: &str| name.strip_prefix(list)?.strip_prefix('.')?.split('.').next()?.parse().ok();
        let count =
            self.tensors.names().filter_map(index).max().map_or(0, |last: usize| last.saturating_add(1));
        check_size(&self.name(), &format!("number of {list}"), count, MAX_LAYERS)
    }

    /// Removes a matrix, if it is there, and returns its rows in `count` equal parts.
    pub fn take_in_parts(&mut self, name: &str, count: usize) -> Result<Vec<Weight>> {
        let Some(whole) = self.tensors.weight(name)? else { return Ok(Vec::new()) };
        if whole.dims().len() != 2 || !whole.rows().is_multiple_of(count) {
            let cause = format!("tensor {name} has the shape {:?}", whole.dims());
            return Err(Error::damaged(&self.name(), cause));
        }
        self.tensors.remove(name);
        let rows = whole.rows() / count;
        (0..count).map(|part| Ok(whole.slice_rows(part * rows..(part + 1) * rows)?)).collect()
    }

    /// Cuts the weight of every module that is called `fused` into those of `modules` beside it.
    pub fn unfuse(&mut self, fused: &str, modules: &[&str]) -> Result<()> {
        let ending = format!(".{fused}.weight");
        for name in Vec::from_iter(self.tensors.names().map(String::from)) {
            let Some(parent) = name.strip_suffix(&ending) else { continue };
            for (module, part) in modules.iter().zip(self.take_in_parts(&name, modules.len())?) {
                self.tensors.put(&format!("{parent}.{module}.weight"), &part)?;
            }
        }
        Ok(())
    }

    /// Checks the types of the tensors, and gives them the shapes that they had before they were converted.
    pub fn restore(&mut self) -> Result<()> {
        let file = self.name();
        // Such a file also has scales and settings in other types, which would not name the cause.
        let is_fp8 = |element: &String| element.starts_with("F8_");
        if let Some(element) = self.tensors.entries().map(|entry| entry.element.to_string()).find(is_fp8) {
            return Err(Error::Unsupported(format!(
                "{file} has its weights in fp8 ({element}), which is not supported; use a version in BF16, or a \
                 GGUF file in Q8_0, which is as small"
            )));
        }
        self.tensors.entries().try_for_each(|entry| entry.dtype(&file).map(drop))?;
        let Some(metadata) = &self.metadata else { return Ok(()) };
        for entry in Vec::from_iter(self.tensors.entries().cloned()) {
            let Some(dims) = original_dims(metadata, &entry)? else { continue };
            let Some(stored) = self.tensors.weight(&entry.name)? else {
                self.tensors.insert(TensorEntry { dims, ..entry }, Origin::Absent);
                continue;
            };
            let restored = if dims.last().is_some_and(|row| row.is_multiple_of(stored.dtype().block_len())) {
                stored.reshaped(&dims)?
            } else if entry.elements() <= MAX_DECODED {
                Weight::from_f32(&entry.name, &dims, &stored.to_f32()?)?
            } else {
                return Err(Error::Unsupported(format!(
                    "{file} quantises {} in blocks that span its rows; use a version of the model in Q8_0",
                    entry.name
                )));
            };
            self.tensors.put(&entry.name, &restored)?;
        }
        Ok(())
    }
}

/// The shape that a tensor had before ComfyUI-GGUF's converter changed it to fit whole blocks.
fn original_dims(metadata: &Metadata, entry: &TensorEntry) -> Result<Option<Vec<usize>>> {
    let key = format!("comfy.gguf.orig_shape.{}", entry.name);
    let Some(stated) = metadata.get::<&[i64]>(&key)? else { return Ok(None) };
    let dims = Vec::from_iter(stated.iter().map(|&dim| usize::try_from(dim).unwrap_or(0)));
    if dims.iter().try_fold(1, |count: u64, &dim| count.checked_mul(dim as u64)) != Some(entry.elements()) {
        let cause = format!("{key} does not fit a tensor of the shape {:?}", entry.dims);
        return Err(Error::damaged(metadata.file(), cause));
    }
    Ok(Some(dims))
}

/// The shape and values of the noise that an image starts from, as another program saved it in safetensors.
pub fn read_noise(path: &Path) -> Result<(Vec<usize>, Vec<f32>)> {
    let invalid = |fault: &str| {
        let file = path.display();
        Error::Invalid(format!("{file} {fault}; save the noise as one tensor named latents, in F32"))
    };
    let tensors = safetensors::open_file(path)?;
    let latents = tensors.weight("latents")?.ok_or_else(|| invalid("lacks the noise"))?;
    let values = latents.to_f32()?;
    if !values.iter().all(|value| value.is_finite()) {
        return Err(invalid("holds values that are not finite"));
    }
    Ok((latents.dims().to_vec(), values))
}

/// The files of `folder` that may hold weights. Of a numbered series, only the first.
pub fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = file_names(folder)?.into_iter();
    let firsts = names.filter(|name| SplitName::parse(name).is_none_or(|split| split.number == 1));
    let paths = Vec::from_iter(firsts.map(|name| folder.join(name)));
    let with =
        |known: &[&str]| Vec::from_iter(paths.iter().filter(|path| has_extension(path, known)).cloned());
    // Beside other weights, a pickle is what they were converted from.
    let converted = with(&["safetensors", "sft", "gguf"]);
    Ok(if converted.is_empty() { with(&["pth"]) } else { converted })
}

/// Whether a file is a GGUF, safetensors or a `.pth`, by its name or its first bytes.
pub fn holds_tensors(path: &Path) -> bool {
    has_extension(path, &["safetensors", "sft", "pth"])
        || is_gguf(path)
        || Manifest::find(path).is_ok_and(|found| found.is_some())
        || open_with_head(path).is_ok_and(|(_, head)| starts_as_safetensors(&head))
}

/// A safetensors file starts with a length, which may look like anything.
fn is_pickle(path: &Path) -> bool {
    let is_pickle = |head: &[u8]| torch::is_torch(head) || has_extension(path, &["pth", "pt"]);
    open_with_head(path).is_ok_and(|(_, head)| is_pickle(&head) && !starts_as_safetensors(&head))
}

fn starts_as_safetensors(head: &[u8]) -> bool {
    head.get(4..9) == Some(b"\0\0\0\0{")
}

fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|extension| known.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

/// Whether it is safetensors under one of [`STEMS`]: whole, a shard, or a variant such as `.fp16`.
fn is_standard(name: &str) -> bool {
    let mut rests = STEMS.iter().filter_map(|stem| name.strip_prefix(stem));
    has_suffix(name, ".safetensors") && rests.any(|rest| rest.starts_with('.') || rest.starts_with("-0"))
}

fn open_folder(folder: &Path) -> Result<Tensors> {
    let mut names = file_names(folder)?;
    // Variants such as `.fp16.safetensors` count only where the plain files are absent.
    let is_plain = |name: &String| is_standard(name) && name.matches('.').count() == 1;
    if names.iter().any(is_plain) {
        names.retain(|name| is_plain(name) || has_suffix(name, ".safetensors.index.json"));
    }
    safetensors::open_folder(folder, &names)?.ok_or_else(|| {
        Error::Invalid(format!("{} holds no safetensors; download the model again", folder.display()))
    })
}
