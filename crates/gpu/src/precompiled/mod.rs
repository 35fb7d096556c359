//! Kernels that were compiled earlier: the driver's cache, and libraries that the user exports.
//! Neither is ever required. `docs/shaders.md` describes their formats.

mod cache;
mod export;
mod library;
mod manifest;
pub mod translate;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

pub use cache::Cache;
pub use export::{Exported, export};
pub use library::Library;
use sha2::{Digest, Sha256};

fn checksum(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The contents of a regular file that is neither empty nor longer than `most` bytes.
fn read(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    // Opening a pipe would block.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut bytes = Vec::new();
    match File::open(path)?.take(most as u64 + 1).read_to_end(&mut bytes)? {
        0 => Err(io::Error::other("it is empty")),
        count if count > most => Err(io::Error::other("it is too large")),
        _ => Ok(bytes),
    }
}
