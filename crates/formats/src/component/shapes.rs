//! The shapes of a file's tensors, from which a model's settings are inferred.

use std::collections::BTreeMap;

use crate::gguf::Metadata;
use crate::settings::{MAX_LAYERS, MAX_SIZE, check_size};
use crate::{Error, Result, TensorEntry};

pub struct Shapes {
    pub file: String,
    dims: BTreeMap<String, Vec<usize>>,
}

impl Shapes {
    pub fn of<'a>(file: &str, entries: impl Iterator<Item = &'a TensorEntry>) -> Self {
        Self::new(file, entries.map(|entry| (entry.name.clone(), entry.dims.clone())))
    }

    pub fn new(file: &str, dims: impl IntoIterator<Item = (String, Vec<usize>)>) -> Self {
        Self { file: file.to_owned(), dims: dims.into_iter().collect() }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.dims.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.dims.contains_key(name)
    }

    /// The size of a tensor along `axis`, outermost first.
    pub fn size(&self, name: &str, axis: usize) -> Result<usize> {
        let dims = self.dims.get(name).ok_or_else(|| {
            Error::Invalid(format!("{} lacks the tensor {name}; download or convert it again", self.file))
        })?;
        let size = dims.get(axis).copied().filter(|size| (1..=MAX_SIZE).contains(size));
        size.ok_or_else(|| Error::damaged(&self.file, format!("tensor {name} has the shape {dims:?}")))
    }

    /// How many parts of `size` lie along `axis` of a tensor.
    pub fn parts(&self, name: &str, axis: usize, size: usize) -> Result<usize> {
        match self.size(name, axis)? {
            whole if whole.is_multiple_of(size) => Ok(whole / size),
            whole => Err(Error::damaged(
                &self.file,
                format!("tensor {name} has a side of {whole}, which is no multiple of {size}"),
            )),
        }
    }

    /// The length of the list of modules `list`, which has at least one.
    pub fn count(&self, list: &str) -> Result<usize> {
        let index = |name: &String| {
            name.strip_prefix(list)?.strip_prefix('.')?.split('.').next()?.parse::<usize>().ok()
        };
        let count = self.dims.keys().filter_map(index).max().map_or(0, |last| last.saturating_add(1));
        check_size(&self.file, &format!("number of {list}"), count, MAX_LAYERS)
    }
}

/// The shape that a tensor had before ComfyUI-GGUF's converter changed it to fit whole blocks.
pub fn original_dims(metadata: &Metadata, entry: &TensorEntry) -> Result<Option<Vec<usize>>> {
    let key = format!("comfy.gguf.orig_shape.{}", entry.name);
    let Some(stated) = metadata.get::<&[i64]>(&key)? else { return Ok(None) };
    let dims = Vec::from_iter(stated.iter().map(|&dim| usize::try_from(dim).unwrap_or(0)));
    if dims.iter().try_fold(1, |count: u64, &dim| count.checked_mul(dim as u64)) != Some(entry.elements()) {
        let cause = format!("{key} does not fit a tensor of the shape {:?}", entry.dims);
        return Err(Error::damaged(metadata.file(), cause));
    }
    Ok(Some(dims))
}
