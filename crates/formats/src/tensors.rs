//! The table of tensors that every format comes down to.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use pewter_graph::{DType, Weight};

use crate::file::MappedFile;
use crate::{Error, Result};

/// How a file stores a tensor's elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ElementType {
    Supported(DType),
    /// A type that no back end reads, by name.
    Other(String),
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Supported(dtype) => dtype.fmt(f),
            Self::Other(name) => f.write_str(name),
        }
    }
}

/// A tensor as its file's header describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TensorEntry {
    pub name: String,
    pub element: ElementType,
    /// Outermost first.
    pub dims: Vec<usize>,
    /// From the start of the file.
    pub offset: u64,
    /// 0 for a type whose size is unknown.
    pub bytes: u64,
}

impl TensorEntry {
    pub fn elements(&self) -> u64 {
        self.dims.iter().fold(1, |count: u64, &dim| count.saturating_mul(dim as u64))
    }

    /// The type, or an error that names it and the supported ones.
    pub fn dtype(&self, file: &str) -> Result<DType> {
        match &self.element {
            ElementType::Supported(dtype) => Ok(*dtype),
            ElementType::Other(other) => Err(Error::Unsupported(format!(
                "{file} stores {} as {other}, which is not supported; use a version of the model in one of {}",
                self.name,
                Vec::from_iter(DType::in_gguf().map(|dtype| dtype.to_string())).join(", ")
            ))),
        }
    }
}

/// What a model's weight files hold.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Summary {
    pub parameters: u64,
    pub tensors: usize,
    /// By the type's name, most bytes first.
    pub bytes_by_type: Vec<(String, u64)>,
    /// Each file of weights with its size.
    pub files: Vec<(PathBuf, u64)>,
}

/// The tensors of a model's files, by the names that they have there, or had before MLX converted them.
#[derive(Debug, Default)]
pub struct Tensors {
    pub(crate) files: Vec<Arc<MappedFile>>,
    entries: BTreeMap<String, (TensorEntry, Origin)>,
    /// See [`Tensors::derived`]. It is emptied when `entries` change.
    derived: Mutex<BTreeMap<String, Weight>>,
}

#[derive(Debug)]
pub(crate) enum Origin {
    /// By its place in [`Tensors::files`].
    File(usize),
    /// Cut or rearranged from what a file has.
    Derived(Weight),
    /// The same, but made from this weight only if a model asks for it.
    Deferred(Weight, fn(&Weight) -> Result<Weight>),
    /// Only the file's header is at hand.
    Absent,
}

impl Tensors {
    pub(crate) fn of_file(file: Arc<MappedFile>, entries: Vec<TensorEntry>) -> Result<Self> {
        let mut tensors = Self::default();
        tensors.add_file(file, entries).map(|()| tensors)
    }

    /// What a file's header alone tells, before the file is downloaded. The tensors have shapes but no values.
    pub fn of_header(entries: Vec<TensorEntry>) -> Self {
        let entries = entries.into_iter().map(|entry| (entry.name.clone(), (entry, Origin::Absent)));
        let mut tensors = Self { entries: entries.collect(), ..Self::default() };
        // It reads no values, and so cannot fail.
        _ = tensors.join_gguf_scales("");
        tensors
    }

    pub(crate) fn add_file(&mut self, file: Arc<MappedFile>, entries: Vec<TensorEntry>) -> Result<()> {
        for entry in entries {
            let origin = Origin::File(self.files.len());
            if let Some((twin, _)) = self.entries.insert(entry.name.clone(), (entry, origin)) {
                return Err(Error::damaged(&file.name(), format!("tensor {} occurs twice", twin.name)));
            }
        }
        self.files.push(file);
        Ok(())
    }

    pub fn entries(&self) -> impl Iterator<Item = &TensorEntry> {
        self.entries.values().map(|(entry, _)| entry)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Whether any tensor's name starts with `prefix`.
    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.names().any(|name| name.starts_with(prefix))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    pub fn entry(&self, name: &str) -> Option<&TensorEntry> {
        self.entries.get(name).map(|(entry, _)| entry)
    }

    /// Refuses a tensor of a type that cannot be used. `file` is for errors.
    pub fn check_types(&self, file: &str) -> Result<()> {
        let mut stored = self.entries.values().filter(|(_, origin)| !matches!(origin, Origin::Derived(_)));
        stored.try_for_each(|(entry, _)| entry.dtype(file).map(drop))
    }

    pub fn weight(&self, name: &str) -> Result<Option<Weight>> {
        self.weight_as(name, None)
    }

    /// With a `dtype`, that is the tensor's type, although no model can use it.
    pub fn weight_as(&self, name: &str, dtype: Option<DType>) -> Result<Option<Weight>> {
        let (entry, file) = match self.entries.get(name) {
            None | Some((_, Origin::Absent)) => return Ok(None),
            Some((_, Origin::Derived(weight))) => return Ok(Some(weight.clone())),
            Some((_, Origin::Deferred(stored, make))) => {
                return self.derived(name, || make(stored)).map(Some);
            }
            Some((entry, Origin::File(file))) => (entry, &self.files[*file]),
        };
        let dtype = dtype.map_or_else(|| entry.dtype(&file.name()), Ok)?;
        let weight = Weight::new(name, dtype, &entry.dims, file.clone(), entry.offset as usize);
        weight.map(Some).map_err(|error| Error::damaged(&file.name(), error))
    }

    /// A tensor of any type that is still as its file has it, with that file.
    pub(crate) fn in_file(&self, name: &str) -> Option<(&TensorEntry, Arc<MappedFile>)> {
        let (entry, Origin::File(file)) = self.entries.get(name)? else { return None };
        Some((entry, self.files[*file].clone()))
    }

    /// The weight that `make` gave when `key` was first asked for. A device knows a weight by the address of its
    /// storage, so one that was converted or rearranged anew would be uploaded anew.
    pub fn derived(&self, key: &str, make: impl FnOnce() -> Result<Weight>) -> Result<Weight> {
        let all = || self.derived.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(weight) = all().get(key) {
            return Ok(weight.clone());
        }
        // Made outside the lock, since it may be derived from another derived weight.
        let weight = make()?;
        Ok(all().entry(key.to_owned()).or_insert(weight).clone())
    }

    fn entries_mut(&mut self) -> &mut BTreeMap<String, (TensorEntry, Origin)> {
        self.derived = Mutex::default();
        &mut self.entries
    }

    pub fn remove(&mut self, name: &str) {
        self.entries_mut().remove(name);
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.entries_mut().retain(|name, _| keeps(name));
    }

    /// Adds `weight` as `name`, in the place of any tensor of that name.
    pub fn put(&mut self, name: &str, weight: &Weight) -> Result<()> {
        let (storage, range) = weight.location();
        let weight = Weight::new(name, weight.dtype(), weight.dims(), storage.clone(), range.start)?;
        let (element, dims) = (ElementType::Supported(weight.dtype()), weight.dims().to_vec());
        let (offset, bytes) = (range.start as u64, range.len() as u64);
        self.insert(TensorEntry { name: name.into(), element, dims, offset, bytes }, Origin::Derived(weight));
        Ok(())
    }

    /// The same with an entry of the caller's, such as one that counts the bytes in the file.
    pub(crate) fn insert(&mut self, entry: TensorEntry, origin: Origin) {
        self.entries_mut().insert(entry.name.clone(), (entry, origin));
    }

    /// `model` is for errors.
    pub fn rename(&mut self, model: &str, renamed: impl Fn(&str) -> String) -> Result<()> {
        for (mut entry, origin) in std::mem::take(self.entries_mut()).into_values() {
            entry.name = renamed(&entry.name);
            if let Some((twin, _)) = self.entries.insert(entry.name.clone(), (entry, origin)) {
                return Err(Error::damaged(model, format!("tensor {} occurs under two names", twin.name)));
            }
        }
        Ok(())
    }

    /// The tensors, as their files have them, for which `renamed` gives a name.
    pub fn renamed_view(&self, renamed: impl Fn(&str) -> Option<String>) -> Self {
        let entries = self.entries.values().filter_map(|(entry, origin)| {
            let (name, &Origin::File(file)) = (renamed(&entry.name)?, origin) else { return None };
            Some((name.clone(), (TensorEntry { name, ..entry.clone() }, Origin::File(file))))
        });
        Self { files: self.files.clone(), entries: entries.collect(), derived: Mutex::default() }
    }

    pub fn summary(&self) -> Summary {
        Summary {
            parameters: self.entries().map(TensorEntry::elements).fold(0, u64::saturating_add),
            tensors: self.entries.len(),
            bytes_by_type: by_type(self.entries().map(|entry| (entry.element.to_string(), entry.bytes))),
            files: self.files.iter().map(|file| (file.path.clone(), file.size())).collect(),
        }
    }
}

impl Summary {
    pub fn joined(self, other: Self) -> Self {
        Self {
            parameters: self.parameters.saturating_add(other.parameters),
            tensors: self.tensors + other.tensors,
            bytes_by_type: by_type(self.bytes_by_type.into_iter().chain(other.bytes_by_type)),
            files: [self.files, other.files].concat(),
        }
    }
}

fn by_type(sizes: impl Iterator<Item = (String, u64)>) -> Vec<(String, u64)> {
    let mut totals = BTreeMap::<String, u64>::new();
    for (name, bytes) in sizes {
        *totals.entry(name).or_default() += bytes;
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    totals
}
