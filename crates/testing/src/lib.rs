//! Finds what tests need from outside the repository. `scripts/test` sets all of it up.

pub mod hub;
mod recipes;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

/// Says that the running test is skipped for want of `what`. Under CI that is a failure.
pub fn skip(what: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(std::env::var_os("CI").is_none(), "{test} needs {what}; scripts/test sets it up");
    // Written to the handle, since the test harness swallows `eprintln!` of a test that passes.
    let notice = format!("skipped {test}: it needs {what}; scripts/test sets it up\n");
    let _ = std::io::stderr().write_all(notice.as_bytes());
}

/// A file or folder under `PEWTER_TEST_DATA`, or `None` after [`skip`].
pub fn data(relative: &str) -> Option<PathBuf> {
    find("PEWTER_TEST_DATA", relative)
}

/// One of llama.cpp's programs in `PEWTER_TEST_LLAMA`, or `None` after [`skip`].
pub fn llama_program(name: &str) -> Option<PathBuf> {
    find("PEWTER_TEST_LLAMA", name)
}

/// `tests/fixtures`, with its recipes expanded. A test that changes anything must work on a copy.
pub fn fixtures() -> &'static Path {
    static EXPANDED: LazyLock<PathBuf> = LazyLock::new(|| {
        // A test binary may run on another machine than the one that built it.
        let starts = [env!("CARGO_MANIFEST_DIR").into(), std::env::current_dir().unwrap_or_default()];
        let is_root = |dir: &&Path| dir.join("Cargo.lock").is_file() && dir.join("tests/fixtures").is_dir();
        let root = starts.iter().flat_map(|start| start.ancestors()).find(is_root);
        recipes::expanded(
            &root.expect("tests/fixtures was not found; run from the repository").join("tests/fixtures"),
        )
    });
    &EXPANDED
}

/// A file or folder of the [`fixtures`].
pub fn fixture(relative: &str) -> PathBuf {
    fixtures().join(relative)
}

/// The folder of a small image model, or the file of a model that has only one.
pub fn image_model(name: &str) -> PathBuf {
    let folder = fixture("images/models").join(name);
    let file = folder.join(format!("{name}.safetensors"));
    if file.exists() { file } else { folder }
}

fn find(variable: &str, relative: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).map(|root| Path::new(&root).join(relative));
    let found = path.filter(|path| path.exists());
    if found.is_none() {
        skip(&format!("{relative} in ${variable}"));
    }
    found
}

fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
