//! Fetches one file: resumed, checked, and visible only when whole. The caller vets and watches that.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::ops::{ControlFlow, Range};
use std::path::Path;

use percent_encoding::utf8_percent_encode;
use sha2::digest::DynDigest;

use crate::cache::{Snapshot, has_size, is_present};
use crate::client::{Attempt, Client, header};
use crate::error::at;
use crate::ledger::Ledger;
use crate::listing::{RESERVED, RemoteFile};
use crate::{Error, Result};

const CHUNK: usize = 256 << 10;
/// The largest config or index that is read into memory.
const MAX_TEXT_BYTES: u64 = 64 << 20;
const DAMAGED: &str =
    "arrived with the wrong checksum and was discarded; try again, and check any proxy or mirror on the way";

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

/// Gets the number of a file's bytes that are on disk. An error ends the download.
type Report<'a> = dyn FnMut(u64) -> Result<()> + 'a;
type Sink<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// Fetches the files of one commit.
pub(crate) struct Downloader<'a> {
    pub client: &'a Client<'a>,
    pub snapshot: &'a Snapshot<'a>,
}

impl Downloader<'_> {
    /// A small file, from the cache if it is there. Nothing is written.
    pub fn text(&self, name: &str, file: &RemoteFile) -> Result<String> {
        if file.size > MAX_TEXT_BYTES {
            return Err(
                self.corrupt(name, &format!("is too large, at {} bytes; use another upload", file.size))
            );
        }
        let path = self.snapshot.path(name);
        let mut bytes = Vec::new();
        if is_present(&path, file.size) {
            bytes = fs::read(&path).map_err(at(&path))?;
        } else {
            self.extend(name, file.size, &mut bytes)?;
            if !is_sound(file, hasher(file, &bytes[..]).map_err(at(&path))?) {
                return Err(self.corrupt(name, DAMAGED));
            }
        }
        Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    }

    /// Grows `bytes`, the start of a file, to at least `len`.
    fn extend(&self, name: &str, len: u64, bytes: &mut Vec<u8>) -> Result<()> {
        self.stream(name, bytes.len() as u64..len, &mut |chunk| {
            bytes.extend_from_slice(chunk);
            Ok(())
        })
    }

    /// Puts a file into the snapshot.
    pub fn store(&self, name: &str, file: &RemoteFile, report: &mut Report) -> Result<()> {
        let Some(expected) = file.checksum() else {
            // A request brings out the reason, if it is a lack of access.
            self.extend(name, 1, &mut Vec::new())?;
            return Err(self.corrupt(name, "has no checksum on the hub; check HF_ENDPOINT"));
        };
        let repo = self.snapshot.repo;
        let _lock = repo.lock(expected)?;
        if !has_size(&self.snapshot.path(name), file.size) {
            let (blob, partial) = (repo.blob(expected), repo.partial_blob(expected));
            let is_new = !has_size(&blob, file.size);
            if is_new {
                Ledger::edit(repo, |ledger| ledger.claim(repo, &partial, true))?;
                // What an earlier run left may be what is wrong, so one mismatch earns a fresh start.
                let resumed = fs::metadata(&partial).is_ok_and(|found| found.len() > 0);
                let mut fill = || self.fill(name, file, &partial, report);
                if !(fill()? || resumed && fill()?) {
                    return Err(self.corrupt(name, DAMAGED));
                }
                fs::rename(&partial, &blob).map_err(at(&blob))?;
            }
            let linked = self.snapshot.link(name, expected, is_new, self.client.config.symlinks);
            Ledger::edit(repo, |ledger| {
                let written = [&partial, &blob].into_iter().filter(|_| is_new);
                written.chain([&self.snapshot.path(name)]).for_each(|path| ledger.claim(repo, path, false));
            })?;
            linked?;
        }
        report(file.size)
    }

    /// Completes the partial file. If its checksum is then wrong, deletes it and returns false.
    fn fill(&self, name: &str, file: &RemoteFile, path: &Path, report: &mut Report) -> Result<bool> {
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let mut partial = opened.map_err(at(path))?;
        if partial.metadata().map_err(at(path))?.len() > file.size {
            partial.set_len(0).map_err(at(path))?;
        }
        let mut hasher = hasher(file, &partial).map_err(at(path))?;
        let mut done = partial.stream_position().map_err(at(path))?;
        report(done)?;
        self.stream(name, done..file.size, &mut |chunk| {
            std::io::Write::write_all(&mut partial, chunk).map_err(at(path))?;
            hasher.update(chunk);
            done += chunk.len() as u64;
            report(done)
        })?;
        // Without this, a power cut could leave a blob of the right size and the wrong bytes.
        partial.sync_all().map_err(at(path))?;
        drop(partial);
        let is_right = is_sound(file, hasher);
        if !is_right {
            fs::remove_file(path).map_err(at(path))?;
        }
        Ok(is_right)
    }

    /// Hands each byte of `range` to `sink` once, in order, over as many connections as it takes.
    fn stream(&self, name: &str, mut range: Range<u64>, sink: &mut Sink) -> Result<()> {
        let name =
            Vec::from_iter(name.split('/').map(|part| utf8_percent_encode(part, RESERVED).to_string()));
        let path = format!("{}/resolve/{}/{}", self.client.repo, self.snapshot.commit, name.join("/"));
        self.client.retry(|advanced| {
            let start = range.start;
            let outcome = self.stream_once(&self.client.url(&path), &mut range, sink);
            *advanced = range.start > start;
            outcome
        })
    }

    fn stream_once(&self, url: &str, range: &mut Range<u64>, sink: &mut Sink) -> Attempt<()> {
        if range.is_empty() {
            return Ok(());
        }
        let response = self.client.get(url, Some(&format!("bytes={}-{}", range.start, range.end - 1)))?;
        // A server that ignores the range starts at 0.
        let mut position = match response.status().as_u16() {
            206 => header(&response, "content-range")
                .and_then(|value| value.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
                .filter(|&first| first <= range.start)
                .ok_or_else(|| self.client.broken(url, &"it sent the wrong part of a file"))?,
            _ => 0,
        };
        let mut body = response.into_body().into_reader().take(range.end - position);
        let mut buffer = vec![0; CHUNK];
        while !range.is_empty() {
            let count = body.read(&mut buffer).map_err(|cause| self.client.broken(url, &cause))?;
            if count == 0 {
                let cause = format!("a file ended after {position} of {} bytes", range.end);
                return Err(self.client.broken(url, &cause));
            }
            let known = range.start.saturating_sub(position).min(count as u64) as usize;
            sink(&buffer[known..count])?;
            position += count as u64;
            range.start = range.start.max(position);
        }
        Ok(())
    }

    fn corrupt(&self, name: &str, fault: &str) -> Error {
        Error::Corrupt(format!("{name} of {} {fault}", self.client.repo))
    }
}

/// The hasher for `file`, after all of `start`.
fn hasher(file: &RemoteFile, mut start: impl Read) -> std::io::Result<Box<dyn DynDigest>> {
    let mut hasher: Box<dyn DynDigest> = match file.lfs_sha256 {
        Some(_) => Box::new(sha2::Sha256::default()),
        None => Box::new(<sha1::Sha1 as sha1::Digest>::new_with_prefix(format!("blob {}\0", file.size))),
    };
    let mut buffer = vec![0; CHUNK];
    loop {
        match start.read(&mut buffer)? {
            0 => return Ok(hasher),
            count => hasher.update(&buffer[..count]),
        }
    }
}

fn is_sound(file: &RemoteFile, hasher: Box<dyn DynDigest>) -> bool {
    file.checksum() == Some(&String::from_iter(hasher.finalize().iter().map(|byte| format!("{byte:02x}"))))
}
