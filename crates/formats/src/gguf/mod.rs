//! GGUF files, versions 2 and 3.

mod header;
mod metadata;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use header::{Header, Prefix};
pub use metadata::{FromValue, Metadata, Strings, Value};
use pewter_graph::Storage;

use crate::file::{MappedFile, open_with_head};
use crate::ollama::{Manifest, Modelfile};
use crate::tensors::Tensors;
use crate::{Error, Result};

const MAGIC: [u8; 4] = *b"GGUF";

/// Whether `path` is a readable file that starts as a GGUF does, whatever its name.
pub fn is_gguf(path: &Path) -> bool {
    open_with_head(path).is_ok_and(|(_, head)| head.starts_with(&MAGIC))
}

/// A mapped GGUF file, with its siblings if it is split. It need not hold a model that can run.
#[derive(Debug)]
pub struct Gguf {
    pub(crate) metadata: Metadata,
    /// Those of all its files.
    pub tensors: Tensors,
    modelfile: Option<Box<Modelfile>>,
}

impl Gguf {
    /// Opens a file, the whole of a split model from any of its files, or the model of an Ollama manifest.
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(manifest) = Manifest::find(path)? {
            let modelfile = Some(manifest.modelfile()?.into());
            return Ok(Self { modelfile, ..Self::open_parts(&manifest.model_files()?)? });
        }
        let (file, header) = open_one(path)?;
        let count = header.metadata.get::<usize>("split.count")?.unwrap_or(1);
        if count > 1 {
            return Self::open_parts(&siblings(path, count)?);
        }
        Self::of_files(header.metadata, Tensors::of_file(file, header.tensors)?)
    }

    /// What Ollama's layers add to the file, if it was opened by its manifest.
    pub fn modelfile(&self) -> Option<&Modelfile> {
        self.modelfile.as_deref()
    }

    /// Whether it is from Ollama's store, or has a key that only Ollama's converter writes.
    pub fn is_ollamas(&self) -> bool {
        self.modelfile.is_some() || self.metadata.value("tokenizer.ggml.add_padding_token").is_some()
    }

    /// The metadata of the first file, which is the one that describes the model.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn from_parts(metadata: Metadata, tensors: Tensors) -> Self {
        Self { metadata, tensors, modelfile: None }
    }

    fn of_files(metadata: Metadata, mut tensors: Tensors) -> Result<Self> {
        tensors.join_gguf_scales(metadata.file()).map(|()| Self::from_parts(metadata, tensors))
    }

    /// `paths` are all the files of a model, in their order.
    fn open_parts(paths: &[PathBuf]) -> Result<Self> {
        let (mut tensors, count) = (Tensors::default(), paths.len());
        let mut add = |number: usize| {
            let path = &paths[number - 1];
            if !path.exists() {
                let role = format!("it is file {number} of the {count} of a split model");
                return Err(Error::missing(path, role));
            }
            let (file, Header { metadata, tensors: entries }) = open_one(path)?;
            // Joining a split model leaves a count of 0.
            let stated = metadata.get::<usize>("split.count")?.unwrap_or(1).max(1);
            if metadata.get("split.no")?.unwrap_or(0) != number - 1 || stated != count {
                return Err(Error::damaged(&file.name(), format!("it is not file {number} of {count}")));
            }
            tensors.add_file(file, entries)?;
            Ok(metadata)
        };
        let metadata = add(1)?;
        (2..=count).try_for_each(|number| add(number).map(drop))?;
        let found = tensors.entries().count();
        match metadata.get::<usize>("split.tensors.count")? {
            Some(expected) if expected != found && count > 1 => {
                Err(Error::damaged(metadata.file(), format!("its files hold {found} tensors of {expected}")))
            }
            _ => Self::of_files(metadata, tensors),
        }
    }
}

/// All the files of the split model that `path` is one of.
fn siblings(path: &Path, count: usize) -> Result<Vec<PathBuf>> {
    let name = path.file_name().and_then(|name| name.to_str()).and_then(SplitName::parse);
    let Some(name) = name.filter(|name| name.count == count) else {
        return Err(Error::Invalid(format!(
            "{} is one of {count} files of a split model, but its name does not lead to the others; \
             name them NAME-00001-of-{count:05}.gguf and so on",
            path.display()
        )));
    };
    Ok((1..=count).map(|number| path.with_file_name(name.sibling(number))).collect())
}

fn open_one(path: &Path) -> Result<(Arc<MappedFile>, Header)> {
    let file = MappedFile::open(path)?;
    match Header::parse_prefix(&file.name(), file.bytes(), file.size())? {
        Prefix::Complete(header) => Ok((file, header)),
        Prefix::NeedMore { at_least } => Err(Error::truncated(&file.name(), at_least, file.size())),
    }
}

/// The parts of a file name such as `model-00001-of-00003.gguf`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SplitName<'a> {
    pub stem: &'a str,
    /// From 1.
    pub number: usize,
    pub count: usize,
    extension: &'a str,
}

impl<'a> SplitName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let digits = |text: &str| {
            (text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit())).then(|| text.parse().ok())?
        };
        let (before, after) = name.rsplit_once("-of-")?;
        let (stem, number) = before.rsplit_once('-')?;
        let (count, extension) = after.split_at_checked(5)?;
        Some(Self { stem, number: digits(number)?, count: digits(count)?, extension })
    }

    /// The name of the file with this number.
    pub fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}{}", self.stem, self.count, self.extension)
    }
}
