//! What `torch.save` writes: a pickle that describes tensors, and the storages that they are views of. Since PyTorch 1.6
//! those are the entries of a ZIP archive, and before that they followed one another. Upscalers come in both.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use pewter_graph::{DType, Storage, Weight};
use rawzip::{CompressionMethod, ZipArchive};

use super::pickle::{Fault, Id, Pickle, Value};
use crate::file::MappedFile;
use crate::tensors::Tensors;
use crate::{ElementType, Error, Result, TensorEntry};

const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// After the pickle's protocol, and from protocol 4 on the length of a frame.
const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
/// The magic number, a version and the writer's system.
const LEGACY_PREAMBLE: usize = 3;
/// Under which trainers keep the weights, the better first.
const STATE_KEYS: [&str; 6] = ["params_ema", "params", "state_dict", "model_state_dict", "model", "net"];
const MAX_TENSORS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 256;
const MAX_RANK: usize = 8;

/// Each class of storage with its element's size, and its type if a back end reads it.
const STORAGES: [(&str, usize, Option<DType>); 10] = [
    ("Float", 4, Some(DType::F32)),
    ("Half", 2, Some(DType::F16)),
    ("BFloat16", 2, Some(DType::BF16)),
    ("Double", 8, None),
    ("Long", 8, None),
    ("Int", 4, None),
    ("Short", 2, None),
    ("Char", 1, None),
    ("Byte", 1, None),
    ("Bool", 1, None),
];

/// Where each storage lies in the file, by its key.
type Places<'a> = BTreeMap<&'a [u8], Range<usize>>;

struct Stored<'a> {
    key: &'a [u8],
    element: ElementType,
    element_bytes: usize,
}

/// A tensor within its storage. The offset and strides count elements.
struct View<'a> {
    name: String,
    storage: Stored<'a>,
    offset: usize,
    dims: Vec<usize>,
    strides: Vec<usize>,
}

/// Whether a file that starts so was written by `torch.save`.
pub(super) fn is_torch(head: &[u8]) -> bool {
    let has_magic = |at: usize| head.get(at..).is_some_and(|rest| rest.starts_with(LEGACY_MAGIC));
    head.starts_with(ZIP_MAGIC) || head.starts_with(&[0x80]) && (has_magic(2) || has_magic(11))
}

/// The tensors of the file's state dict.
pub(super) fn open(path: &Path) -> Result<Tensors> {
    let file = MappedFile::open(path)?;
    let (name, bytes) = (file.name(), file.bytes());
    let (pickle, places) =
        if bytes.starts_with(ZIP_MAGIC) { archive(&name, bytes)? } else { legacy(&name, bytes)? };
    let (mut entries, mut rearranged, mut room) = (Vec::new(), Vec::new(), bytes.len() as u64);
    for view in views(&name, &pickle)? {
        let place = places.get(view.storage.key).and_then(|storage| view.within(storage));
        let outside = || Error::damaged(&name, format!("tensor {} lies outside its data", view.name));
        let place = place.ok_or_else(outside)?;
        let entry = view.entry(place.start);
        if let (ElementType::Supported(dtype), false) = (&entry.element, view.is_contiguous()) {
            // Strides of 0 could make any amount of a few bytes.
            room = room.checked_sub(entry.bytes).ok_or_else(outside)?;
            let ordered = Arc::new(view.gather(&bytes[place]));
            rearranged.push(Weight::new(&view.name, *dtype, &view.dims, ordered, 0)?);
        }
        entries.push(entry);
    }
    let mut tensors = Tensors::of_file(file, entries)?;
    rearranged.iter().try_for_each(|weight| tensors.put(weight.name(), weight))?;
    Ok(tensors)
}

/// The same without their places, from the file's first bytes. In an archive, the pickle is the first entry.
pub fn parse_head(name: &str, mut head: &[u8]) -> Result<Vec<TensorEntry>> {
    let pickle = match head.strip_prefix(ZIP_MAGIC).and_then(|rest| rest.get(22..)) {
        Some(&[a, b, c, d, ref rest @ ..]) => {
            let names = usize::from(u16::from_le_bytes([a, b])) + usize::from(u16::from_le_bytes([c, d]));
            read(name, &mut rest.get(names..).unwrap_or_default())?
        }
        _ => legacy_pickle(name, &mut head)?,
    };
    Ok(views(name, &pickle)?.iter().map(|view| view.entry(0)).collect())
}

fn archive<'a>(name: &str, bytes: &'a [u8]) -> Result<(Pickle<'a>, Places<'a>)> {
    let damaged =
        |error| Error::damaged(name, format!("it is cut short, or is no whole ZIP archive ({error})"));
    let archive = ZipArchive::from_slice(bytes).map_err(damaged)?;
    let mut records = BTreeMap::new();
    for record in archive.entries().take(2 * MAX_TENSORS) {
        let record = record.map_err(damaged)?;
        let (start, end) = archive.get_entry(record.wayfinder()).map_err(damaged)?.compressed_data_range();
        // All lie in one folder, which is named after the file.
        let path = record.file_path();
        let inner = path.as_ref().splitn(2, |&byte| byte == b'/').last().unwrap_or_default();
        records.insert(inner.to_vec(), (start as usize..end as usize, record.compression_method()));
    }
    let place = |path: &[u8]| match records.get(path) {
        Some((_, method)) if *method != CompressionMethod::STORE => {
            Err(unsupported(name, "compressed entries"))
        }
        found => Ok(found.map(|(range, _)| range.clone())),
    };
    if place(b"byteorder")?.is_some_and(|range| bytes[range] == *b"big") {
        return Err(unsupported(name, "big-endian numbers"));
    }
    let index = place(b"data.pkl")?.ok_or_else(|| {
        Error::Invalid(format!(
            "{name} is a ZIP archive, but not one of PyTorch; unpack it and name the model's file"
        ))
    })?;
    let pickle = read(name, &mut &bytes[index])?;
    let mut places = Places::new();
    for Stored { key, .. } in storages(&pickle) {
        places.extend(place(&[b"data/", key].concat())?.map(|range| (key, range)));
    }
    Ok((pickle, places))
}

/// A list of keys follows the pickle, and then each of those storages after its count of elements.
fn legacy<'a>(name: &str, bytes: &'a [u8]) -> Result<(Pickle<'a>, Places<'a>)> {
    let mut rest = bytes;
    let (pickle, keys) = (legacy_pickle(name, &mut rest)?, read(name, &mut rest)?);
    let sizes = BTreeMap::from_iter(storages(&pickle).map(|storage| (storage.key, storage.element_bytes)));
    let mut places = Places::new();
    for &key in keys.items(keys.root).unwrap_or_default() {
        let mut next = || {
            let key = keys.text(key).filter(|key| key.len() <= MAX_NAME_BYTES)?;
            let count = u64::from_le_bytes(*rest.split_off(..8)?.first_chunk()?);
            let (start, len) =
                (bytes.len() - rest.len(), usize::try_from(count).ok()?.checked_mul(*sizes.get(key)?)?);
            rest.split_off(..len).map(|_| (key, start..start + len))
        };
        let (key, range) = next().ok_or_else(|| Error::damaged(name, "its data is cut short"))?;
        places.insert(key, range);
    }
    Ok((pickle, places))
}

fn legacy_pickle<'a>(name: &str, bytes: &mut &'a [u8]) -> Result<Pickle<'a>> {
    if !is_torch(bytes) {
        return Err(Error::Invalid(format!("{name} is not a file of PyTorch; download it again")));
    }
    (0..LEGACY_PREAMBLE).try_for_each(|_| read(name, bytes).map(drop))?;
    read(name, bytes)
}

fn read<'a>(name: &str, bytes: &mut &'a [u8]) -> Result<Pickle<'a>> {
    Pickle::read(bytes).map_err(|fault| match fault {
        Fault::Ended => Error::damaged(name, "its pickle is cut short"),
        Fault::Malformed => Error::damaged(name, "its pickle is malformed"),
        Fault::Foreign(what) => unsupported(name, &what),
    })
}

fn unsupported(name: &str, what: &str) -> Error {
    Error::Unsupported(format!(
        "{name} holds {what}, but only a plain dictionary of tensors is read from a pickle; use a safetensors \
         version of the model"
    ))
}

fn storages<'a>(pickle: &Pickle<'a>) -> impl Iterator<Item = Stored<'a>> {
    pickle.ids().filter_map(|id| storage(pickle, id))
}

/// From `("storage", class, key, device, length)`. Before PyTorch 0.4, a sixth item could make it part of another.
fn storage<'a>(pickle: &Pickle<'a>, id: Id) -> Option<Stored<'a>> {
    let &Value::Persistent(description) = pickle.get(id) else { return None };
    let &[_, class, key, _, _, ref part @ ..] = pickle.items(description)? else { return None };
    let Value::Global(b"torch", class) = pickle.get(class) else { return None };
    let &(title, element_bytes, dtype) =
        STORAGES.iter().find(|(title, ..)| class.strip_suffix(b"Storage") == Some(title.as_bytes()))?;
    let element = dtype.map_or_else(|| ElementType::Other(title.to_lowercase()), ElementType::Supported);
    let key = pickle.text(key).filter(|key| key.len() <= MAX_NAME_BYTES)?;
    let is_whole = part.first().is_none_or(|&id| matches!(pickle.get(id), Value::None));
    is_whole.then_some(Stored { key, element, element_bytes })
}

fn views<'a>(file: &str, pickle: &Pickle<'a>) -> Result<Vec<View<'a>>> {
    let nested = STATE_KEYS.iter().find_map(|wanted| {
        let (_, state) = pickle.entries(pickle.root)?.find(|(key, _)| *key == wanted.as_bytes())?;
        pickle.entries(state)
    });
    let state =
        nested.or_else(|| pickle.entries(pickle.root)).ok_or_else(|| unsupported(file, "no dictionary"))?;
    let mut views = Vec::new();
    for (name, value) in state {
        let &Value::Tensor(arguments) = pickle.get(value) else { continue };
        if views.len() == MAX_TENSORS {
            return Err(Error::damaged(file, format!("it has over {MAX_TENSORS} tensors")));
        }
        let view = View::new(pickle, name, arguments);
        views.push(view.ok_or_else(|| Error::damaged(file, "its pickle describes a tensor wrongly"))?);
    }
    Ok(views)
}

impl<'a> View<'a> {
    fn new(pickle: &Pickle<'a>, name: &[u8], arguments: Id) -> Option<Self> {
        let &[stored, offset, dims, strides, ..] = pickle.items(arguments)? else { return None };
        let sizes = |id| -> Option<Vec<usize>> {
            let items = pickle.items(id).filter(|items| items.len() <= MAX_RANK)?;
            items.iter().map(|&item| pickle.size(item)).collect()
        };
        let name = str::from_utf8(Some(name).filter(|name| name.len() <= MAX_NAME_BYTES)?).ok()?;
        let view = Self {
            // A model that was trained on several GPUs is wrapped in one more module.
            name: name.strip_prefix("module.").unwrap_or(name).to_owned(),
            storage: storage(pickle, stored)?,
            offset: pickle.size(offset)?,
            dims: sizes(dims)?,
            strides: sizes(strides)?,
        };
        view.dims.iter().try_fold(view.storage.element_bytes, |bytes, &dim| bytes.checked_mul(dim))?;
        (view.dims.len() == view.strides.len() && !view.dims.contains(&0)).then_some(view)
    }

    fn entry(&self, offset: usize) -> TensorEntry {
        TensorEntry {
            name: self.name.clone(),
            element: self.storage.element.clone(),
            dims: self.dims.clone(),
            offset: offset as u64,
            bytes: (self.dims.iter().product::<usize>() * self.storage.element_bytes) as u64,
        }
    }

    /// The bytes from its first element to its last, if `storage` has them.
    fn within(&self, storage: &Range<usize>) -> Option<Range<usize>> {
        let mut axes = self.dims.iter().zip(&self.strides);
        let last =
            axes.try_fold(self.offset, |at, (dim, &stride)| at.checked_add(stride.checked_mul(dim - 1)?))?;
        let size = self.storage.element_bytes;
        let end = last.checked_add(1)?.checked_mul(size).filter(|&end| end <= storage.len())?;
        Some(storage.start + self.offset * size..storage.start + end)
    }

    fn is_contiguous(&self) -> bool {
        let mut axes = self.dims.iter().zip(&self.strides).rev().filter(|(dim, _)| **dim > 1);
        axes.try_fold(1, |expected, (dim, &stride)| (stride == expected).then_some(expected * dim)).is_some()
    }

    /// In row-major order. Trainers often keep convolutions with their channels last.
    fn gather(&self, bytes: &[u8]) -> Vec<u8> {
        let size = self.storage.element_bytes;
        let element = |index: usize| {
            let axes = self.dims.iter().zip(&self.strides).rev();
            let (_, at) =
                axes.fold((index, 0), |(rest, at), (dim, stride)| (rest / dim, at + rest % dim * stride));
            &bytes[at * size..][..size]
        };
        (0..self.dims.iter().product()).flat_map(element).copied().collect()
    }
}
