//! The caller's part in a download.

use std::ops::ControlFlow;

use crate::Result;
use crate::download::Downloader;
use crate::listing::RemoteFile;

/// The caller's reason not to download a model. It comes back as [`Error::Refused`](crate::Error::Refused).
pub type Refusal = Box<dyn std::error::Error + Send + Sync>;

/// Vets and watches a download. `()` allows everything and shows nothing.
pub trait Observer {
    /// Called once, before anything is written, when weights have to be downloaded.
    fn check(&mut self, _preview: Preview<'_>) -> std::result::Result<(), Refusal> {
        Ok(())
    }

    /// Called as bytes arrive, last with `done == total`. Never called if nothing is missing.
    /// A break ends the download with [`Error::Cancelled`](crate::Error::Cancelled).
    fn progress(&mut self, _progress: Progress<'_>) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl Observer for () {}

/// What can be known of a model before its weights are fetched.
pub enum Preview<'a> {
    /// A safetensors model: the text of `config.json`, the small files that its folder will hold, and its
    /// first file of weights.
    Folder { config: &'a str, files: &'a [&'a str], weights: FileHead<'a> },
    /// A GGUF file, or the first shard of one.
    Gguf(FileHead<'a>),
    /// A safetensors file without a config.
    Safetensors(FileHead<'a>),
    /// A `.pth` file of PyTorch.
    Pickle(FileHead<'a>),
    /// A diffusers model: the name and text of its index and of each wanted part's config.
    Diffusers { configs: &'a [(&'a str, String)] },
}

/// The start of a file that is still on the hub.
pub struct FileHead<'a> {
    pub(crate) downloader: &'a Downloader<'a>,
    pub(crate) name: &'a str,
    pub(crate) file: &'a RemoteFile,
    pub(crate) bytes: Vec<u8>,
}

impl FileHead<'_> {
    /// The file's name in its repository.
    pub fn name(&self) -> &str {
        self.name
    }

    /// The size of the whole file.
    pub fn size(&self) -> u64 {
        self.file.size
    }

    /// The first `len` bytes, or the whole file if it is shorter. Fetches only what earlier calls did not.
    pub fn leading(&mut self, len: usize) -> Result<&[u8]> {
        let len = self.file.size.min(len as u64);
        self.downloader.extend(self.name, len, &mut self.bytes)?;
        Ok(&self.bytes[..len as usize])
    }
}

/// How far a download has come, over all of its files.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file being fetched.
    pub file: &'a str,
    /// Bytes on disk, with those of an earlier, interrupted run.
    pub done: u64,
    pub total: u64,
}
