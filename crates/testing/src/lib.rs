//! Finds what tests need from outside the repository. `scripts/test` sets all of it up.

use std::io::Write;
use std::path::{Path, PathBuf};

/// Says that the running test is skipped for want of `what`. Under CI that is a failure.
pub fn skip(what: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    assert!(std::env::var_os("CI").is_none(), "{test} needs {what}; scripts/test sets it up");
    // Written to the handle, since the test harness swallows `eprintln!` of a test that passes.
    let _ = writeln!(std::io::stderr(), "skipped {test}: it needs {what}; scripts/test sets it up");
}

/// A file or folder under `PEWTER_TEST_DATA`, or `None` after [`skip`].
pub fn data(relative: &str) -> Option<PathBuf> {
    find("PEWTER_TEST_DATA", relative)
}

/// One of llama.cpp's programs in `PEWTER_TEST_LLAMA`, or `None` after [`skip`].
pub fn llama_program(name: &str) -> Option<PathBuf> {
    find("PEWTER_TEST_LLAMA", name)
}

/// A file or folder committed under `tests/fixtures`.
pub fn fixture(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(relative)
}

fn find(variable: &str, relative: &str) -> Option<PathBuf> {
    let path = std::env::var_os(variable).map(|root| Path::new(&root).join(relative));
    let found = path.filter(|path| path.exists());
    if found.is_none() {
        skip(&format!("{relative} in ${variable}"));
    }
    found
}
