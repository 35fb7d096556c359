//! Fetches one file: resumed, checked, and visible only when whole.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::ops::Range;
use std::path::Path;

use percent_encoding::utf8_percent_encode;
use sha2::Digest;

use crate::cache::{Snapshot, has_size, is_present};
use crate::client::{Attempt, Client, header};
use crate::error::at;
use crate::ledger::Ledger;
use crate::listing::{RESERVED, RemoteFile};
use crate::{Error, RepoId, Result};

const CHUNK: usize = 256 << 10;
/// The largest config or index that is read into memory.
const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Gets the number of a file's bytes that are on disk. An error ends the download.
type Report<'a> = dyn FnMut(u64) -> Result<()> + 'a;

/// Fetches the files of one commit.
pub(crate) struct Downloader<'a> {
    pub client: &'a Client<'a>,
    pub repo: &'a RepoId,
    pub snapshot: &'a Snapshot<'a>,
    pub symlinks: bool,
}

impl Downloader<'_> {
    /// A small file, from the cache if it is there. Nothing is written.
    pub fn text(&self, name: &str, file: &RemoteFile) -> Result<String> {
        if file.size > MAX_TEXT_BYTES {
            return Err(Error::Corrupt(format!(
                "{name} of {} is too large, at {} bytes; use another upload",
                self.repo, file.size
            )));
        }
        let path = self.snapshot.path(name);
        let mut bytes = Vec::new();
        if is_present(&path, file.size) {
            bytes = fs::read(&path).map_err(at(&path))?;
        } else {
            self.extend(name, file.size, &mut bytes)?;
            if Some(checksum(file, &bytes[..]).map_err(at(&path))?.finish().as_str()) != file.checksum() {
                return Err(self.damaged(name));
            }
        }
        Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
    }

    /// Grows `bytes`, the start of a file, to at least `len`.
    pub fn extend(&self, name: &str, len: u64, bytes: &mut Vec<u8>) -> Result<()> {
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
            return Err(Error::Corrupt(format!(
                "the hub gives no checksum for {name} of {}; check HF_ENDPOINT",
                self.repo
            )));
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
                    return Err(self.damaged(name));
                }
                fs::rename(&partial, &blob).map_err(at(&blob))?;
            }
            let linked = self.snapshot.link(name, expected, is_new, self.symlinks);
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
        let mut partial = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)
            .map_err(at(path))?;
        if partial.metadata().map_err(at(path))?.len() > file.size {
            partial.set_len(0).map_err(at(path))?;
        }
        let mut hasher = checksum(file, &partial).map_err(at(path))?;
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
        let is_right = Some(hasher.finish().as_str()) == file.checksum();
        if !is_right {
            fs::remove_file(path).map_err(at(path))?;
        }
        Ok(is_right)
    }

    /// Hands each byte of `range` to `sink` once, in order, over as many connections as it takes.
    fn stream(
        &self,
        name: &str,
        mut range: Range<u64>,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let url =
            self.client.url(&format!("{}/resolve/{}/{}", self.repo, self.snapshot.commit, escape(name)));
        self.client.retry(|advanced| {
            let start = range.start;
            let outcome = self.stream_once(&url, &mut range, sink);
            *advanced = range.start > start;
            outcome
        })
    }

    fn stream_once(
        &self,
        url: &str,
        range: &mut Range<u64>,
        sink: &mut dyn FnMut(&[u8]) -> Result<()>,
    ) -> Attempt<()> {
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
                return Err(self
                    .client
                    .broken(url, &format!("a file ended after {position} of {} bytes", range.end)));
            }
            let known = range.start.saturating_sub(position).min(count as u64) as usize;
            sink(&buffer[known..count])?;
            position += count as u64;
            range.start = range.start.max(position);
        }
        Ok(())
    }

    fn damaged(&self, name: &str) -> Error {
        Error::Corrupt(format!(
            "{name} of {} arrived with the wrong checksum and was discarded; try again, and check any proxy or \
             mirror on the way",
            self.repo
        ))
    }
}

enum Hasher {
    Lfs(sha2::Sha256),
    Git(sha1::Sha1),
}

/// The hasher for `file`, after all of `start`.
fn checksum(file: &RemoteFile, mut start: impl Read) -> std::io::Result<Hasher> {
    let mut hasher = match file.lfs_sha256 {
        Some(_) => Hasher::Lfs(sha2::Sha256::new()),
        None => Hasher::Git(sha1::Sha1::new_with_prefix(format!("blob {}\0", file.size))),
    };
    let mut buffer = vec![0; CHUNK];
    loop {
        match start.read(&mut buffer)? {
            0 => return Ok(hasher),
            count => hasher.update(&buffer[..count]),
        }
    }
}

impl Hasher {
    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Lfs(hasher) => hasher.update(bytes),
            Self::Git(hasher) => hasher.update(bytes),
        }
    }

    fn finish(self) -> String {
        let digest = match self {
            Self::Lfs(hasher) => hasher.finalize().to_vec(),
            Self::Git(hasher) => hasher.finalize().to_vec(),
        };
        digest.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

fn escape(path: &str) -> String {
    Vec::from_iter(path.split('/').map(|part| utf8_percent_encode(part, RESERVED).to_string())).join("/")
}
