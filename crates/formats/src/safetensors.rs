//! The safetensors files of a model's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use pewter_graph::{DType, Storage};
use safetensors::tensor::{Dtype, Metadata};

use crate::file::{MappedFile, has_suffix};
use crate::gguf::SplitName;
use crate::json::{MAX_VALUES, check_json_size};
use crate::tensors::Tensors;
use crate::{ElementType, Error, JsonFile, Result, TensorEntry};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Opens the weights among `names`, the files of `folder`. `None` if there are no safetensors.
pub fn open_folder(folder: &Path, names: &[String]) -> Result<Option<Tensors>> {
    let ending = |suffix: &str| -> Vec<&str> {
        names.iter().map(String::as_str).filter(|name| has_suffix(name, suffix)).collect()
    };
    let (indexes, files) = (ending(".safetensors.index.json"), ending(".safetensors"));
    match (indexes.as_slice(), files.as_slice()) {
        _ if indexes.contains(&INDEX) => open_indexed(folder, INDEX, &files).map(Some),
        _ if files.contains(&SINGLE) => open_series(folder, &[SINGLE]).map(Some),
        ([index], _) => open_indexed(folder, index, &files).map(Some),
        (_, []) => Ok(None),
        _ => open_series(folder, &files).map(Some),
    }
}

/// Opens a file, or the whole of a numbered series from any of its files.
pub fn open_file(path: &Path) -> Result<Tensors> {
    match path.file_name().and_then(|name| name.to_str()).filter(|name| SplitName::parse(name).is_some()) {
        Some(name) => open_series(path.parent().unwrap_or(path), &[name]),
        None => map(path).and_then(|(file, entries)| Tensors::of_file(file, entries)),
    }
}

fn open_indexed(folder: &Path, index: &str, files: &[&str]) -> Result<Tensors> {
    let json = JsonFile::read(&folder.join(index))?;
    let (index, shard_of) = (&json.name, json.fields()?.require::<BTreeMap<String, String>>("weight_map")?);
    let shards: BTreeSet<&String> = shard_of.values().collect();
    if let Some(shard) = shards.iter().find(|shard| !stays_inside(shard)) {
        return Err(Error::damaged(index, format!("the shard {shard:?} lies outside the model's folder")));
    }
    // Or one file would be read again for each spelling.
    let mut paths = BTreeSet::new();
    if let Some(shard) = shards.iter().find(|shard| !paths.insert(folder.join(shard))) {
        return Err(Error::damaged(index, format!("the shard {shard:?} is listed under two names")));
    }
    // MLX reads every `model*.safetensors`, and its converters leave the index of the original behind.
    let own = files.iter().copied().filter(|&file| file == SINGLE || file.starts_with("model-0"));
    let own = Vec::from_iter(own);
    if !own.is_empty()
        && let Ok(tensors) = open_series(folder, &own)
    {
        if is_mlx(&tensors) {
            return Ok(tensors);
        } else if !shards.iter().any(|shard| folder.join(shard).exists()) {
            return Err(Error::Invalid(format!(
                "{index} does not list {}, and none of the shards that it lists is there; download them, or \
                 delete the index if it is left from an earlier model",
                own.join(", ")
            )));
        }
    }
    let mut tensors = Tensors::default();
    for shard in shards {
        let (file, mut entries) = open_shard(folder, shard)?;
        let is_unlisted =
            |name: &str| !shard_of.contains_key(name) && !name.ends_with(".rotary_emb.inv_freq");
        if let Some(name) = entries.iter().map(|entry| &entry.name).filter(|name| is_unlisted(name)).min() {
            return Err(Error::Invalid(format!(
                "{} holds the tensor {name}, which {index} does not list, so they are of different models; \
                 download the model again, or delete the index if it is left from an earlier model",
                file.name()
            )));
        }
        entries.retain(|entry| shard_of.get(&entry.name) == Some(shard));
        tensors.add_file(file, entries)?;
    }
    match shard_of.iter().find(|(name, _)| !tensors.contains(name)) {
        Some((name, shard)) => Err(Error::Invalid(format!(
            "{} lacks the tensor {name} that {index} places there; download the model again",
            folder.join(shard).display()
        ))),
        None => Ok(tensors),
    }
}

/// Whether MLX saved the files, by the mark that it leaves in their headers.
fn is_mlx(tensors: &Tensors) -> bool {
    #[derive(serde::Deserialize)]
    struct Header {
        #[serde(rename = "__metadata__")]
        notes: BTreeMap<String, String>,
    }
    tensors.files.iter().all(|file| {
        let len = header_len("", file.bytes(), file.size()).unwrap_or(0);
        let header = serde_json::from_slice::<Header>(file.bytes().get(8..len).unwrap_or_default());
        header.is_ok_and(|header| header.notes.get("format").is_some_and(|format| format == "mlx"))
    })
}

/// Without an index, the files must be one file or one numbered series.
fn open_series(folder: &Path, files: &[&str]) -> Result<Tensors> {
    let series: Vec<String> = match SplitName::parse(files[0]) {
        Some(name) => (1..=name.count).map(|number| name.sibling(number)).collect(),
        None => vec![files[0].to_owned()],
    };
    if !files.iter().all(|file| series.iter().any(|member| member == file)) {
        return Err(Error::Invalid(format!(
            "{} has no {INDEX} to say which of {} hold the model; download it, or remove the stray files",
            folder.display(),
            files.join(", ")
        )));
    }
    let mut tensors = Tensors::default();
    for name in series {
        let (file, entries) = open_shard(folder, &name)?;
        tensors.add_file(file, entries)?;
    }
    Ok(tensors)
}

/// Judged by the name alone, since the files of a Hugging Face cache are links that lead out.
pub fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && !name.contains(['\\', ':'])
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn open_shard(folder: &Path, name: &str) -> Result<(Arc<MappedFile>, Vec<TensorEntry>)> {
    let path = folder.join(name);
    if !path.exists() {
        return Err(Error::missing(&path, "it holds part of the model"));
    }
    map(&path)
}

fn map(path: &Path) -> Result<(Arc<MappedFile>, Vec<TensorEntry>)> {
    let file = MappedFile::open(path)?;
    parse_header(&file.name(), file.bytes(), file.size()).map(|entries| (file, entries))
}

/// How many bytes lie before the tensors, from the first 8 of a file of `size`.
pub fn header_len(name: &str, bytes: &[u8], size: u64) -> Result<usize> {
    let len = bytes.first_chunk().ok_or_else(|| Error::truncated(name, "at least 8", size))?;
    match u64::from_le_bytes(*len) {
        len @ ..=MAX_HEADER_BYTES => Ok(8 + len as usize),
        _ => Err(Error::Invalid(format!(
            "{name} is not a safetensors file; name the model's own file, or download it again"
        ))),
    }
}

/// `bytes` are the start of a file of `size`.
pub fn parse_header(name: &str, bytes: &[u8], size: u64) -> Result<Vec<TensorEntry>> {
    let len = header_len(name, bytes, size)?;
    let header = bytes.get(8..len).ok_or_else(|| Error::truncated(name, format!("over {len}"), size))?;
    check_json_size(name, header, MAX_VALUES)?;
    let data_start = len as u64;
    // Deserialising checks that each tensor's size fits its shape and that they lie back to back.
    let metadata: Metadata = serde_json::from_slice(header).map_err(|error| Error::damaged(name, error))?;
    let expected = data_start.saturating_add(metadata.data_len() as u64);
    if size < expected {
        return Err(Error::truncated(name, expected, size));
    }
    if size > expected {
        return Err(Error::damaged(name, format!("it should have {expected} bytes but has {size}")));
    }
    let entries = metadata.tensors().into_iter().map(|(name, info)| TensorEntry {
        name,
        element: match info.dtype {
            Dtype::F32 => ElementType::Supported(DType::F32),
            Dtype::F16 => ElementType::Supported(DType::F16),
            Dtype::BF16 => ElementType::Supported(DType::BF16),
            other => ElementType::Other(other.to_string()),
        },
        dims: info.shape.clone(),
        offset: data_start + info.data_offsets.0 as u64,
        bytes: (info.data_offsets.1 - info.data_offsets.0) as u64,
    });
    Ok(entries.collect())
}
