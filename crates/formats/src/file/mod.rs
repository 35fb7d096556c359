//! Opening files, and telling what a failed download left in their place.

mod changes;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use pewter_graph::Storage;

pub use self::changes::{MappedFile, ModelFiles};
use crate::{Error, Result};

const BOM: &[u8] = b"\xef\xbb\xbf";
/// Enough for a whole Git LFS pointer.
const HEAD_BYTES: u64 = 1024;
/// The largest tokenizers have about 35 MB.
const MAX_TEXT_BYTES: u64 = 128 << 20;

/// A UTF-8 file without its byte-order mark and with `\n` for every line ending, as Python reads it.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io(path))?;
    let name = path.display().to_string();
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(Error::Invalid(format!(
            "{name} has over {} MiB, which no config, tokenizer or template has; check that it is the right file",
            MAX_TEXT_BYTES >> 20
        )));
    }
    // Without a byte-order mark it would pass for UTF-8.
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, 1..=0xff, ..] | [1..=0xff, 0, ..]) {
        return Err(Error::Invalid(format!("{name} is UTF-16, not UTF-8 text; save it as UTF-8")));
    }
    refuse_lfs_pointer(&name, &bytes, bytes.len() as u64)?;
    if bytes.starts_with(BOM) {
        bytes.drain(..BOM.len());
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let at = error.utf8_error().valid_up_to();
        Error::Invalid(format!("{name} is not UTF-8 text (see byte {at}); save it as UTF-8"))
    })?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Refuses an empty file, a Git LFS pointer and an HTML page, from the first bytes of `len`.
pub(crate) fn refuse_stand_in(name: &str, head: &[u8], len: u64) -> Result<()> {
    if len == 0 {
        return Err(Error::Invalid(format!("{name} is empty (0 bytes); download it again")));
    }
    refuse_lfs_pointer(name, head, len)?;
    let start = head.strip_prefix(BOM).unwrap_or(head).trim_ascii_start();
    let opens_with =
        |tag: &str| start.get(..tag.len()).is_some_and(|s| s.eq_ignore_ascii_case(tag.as_bytes()));
    if ["<!doctype", "<html", "<head", "<body", "<?xml", "<!--"].into_iter().any(opens_with) {
        return Err(Error::Invalid(format!(
            "{name} is an HTML page of {len} bytes, not a model's file; download it again from its direct link, \
             signed in if the model is gated"
        )));
    }
    Ok(())
}

fn refuse_lfs_pointer(name: &str, head: &[u8], len: u64) -> Result<()> {
    if len > HEAD_BYTES || !head.starts_with(b"version https://git-lfs") {
        return Ok(());
    }
    let text = String::from_utf8_lossy(head);
    let size = text.lines().find_map(|line| line.strip_prefix("size ")?.trim().parse::<u64>().ok());
    let expected = size.map_or("the file itself".to_owned(), |size| format!("the file of {size} bytes"));
    Err(Error::Invalid(format!(
        "{name} is a Git LFS pointer of {len} bytes, not {expected}; run `git lfs pull` in its folder"
    )))
}

fn open(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(Error::Invalid(format!("{} is a folder; name a file", path.display())));
    }
    File::open(path).inspect(|file| changes::note_opened(path, file)).map_err(Error::io(path))
}

/// For a file of a model, which may be a link to anything. Opening a pipe would wait for ever.
pub fn refuse_irregular(path: &Path) -> Result<()> {
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::Invalid(format!("{} is not a regular file; name a model's file", path.display())));
    }
    Ok(())
}

/// Whether a file's name ends with `suffix`, in any case.
pub fn has_suffix(name: &str, suffix: &str) -> bool {
    name.to_ascii_lowercase().ends_with(suffix)
}

/// Whether a word of a file's name, in lower case, is such as `bf16` or the `q4` of `Q4_K_M`.
pub fn names_type(word: &str) -> bool {
    let mut bits = ["q", "iq", "f", "fp", "bf"].iter().filter_map(|start| word.strip_prefix(start));
    bits.any(|bits| bits.parse::<u8>().is_ok())
}

/// Opens a file that can be mapped, and returns it with its first bytes.
pub fn open_with_head(path: &Path) -> Result<(File, Vec<u8>)> {
    refuse_irregular(path)?;
    let file = open(path)?;
    let mut head = Vec::new();
    (&file).take(HEAD_BYTES).read_to_end(&mut head).map_err(Error::io(path))?;
    Ok((file, head))
}

impl MappedFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let (file, head) = open_with_head(path)?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        refuse_stand_in(&path.display().to_string(), &head, len)?;
        Self::new(path, file).map_err(Error::io(path))
    }

    pub fn name(&self) -> String {
        self.path.display().to_string()
    }

    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }
}

impl Storage for MappedFile {
    fn bytes(&self) -> &[u8] {
        &self.map
    }

    fn is_mapped(&self) -> bool {
        true
    }

    fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let read = read_exact_at(&self.file, out, offset as u64);
        // Otherwise a copy of the weights could mix two versions of the file.
        self.check().map_err(io::Error::other).and(read)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut done = 0;
    while done < out.len() {
        match file.seek_read(&mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}
