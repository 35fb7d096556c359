mod damage;
mod draft;
mod folders;
mod generation;
mod gguf;
mod mlx;
mod mmproj;
mod writer;

use std::fmt::Debug;
use std::fs;

use pewter_formats::{Checkpoint, Weights};
use pewter_testing::fixture;
use tempfile::TempDir;

#[track_caller]
fn assert_refused<T: Debug>(result: pewter_formats::Result<T>, expected: &[&str]) {
    let message = result.expect_err(&format!("expected an error with {expected:?}")).to_string();
    assert!(expected.iter().all(|part| message.contains(part)), "expected {expected:?} in: {message}");
}

/// The tensors of a folder, without the leading `model.`.
fn weights(checkpoint: &Checkpoint) -> Weights<'_> {
    checkpoint.weights(
        |name: &str| if name.starts_with("lm_head.") { name.into() } else { format!("model.{name}") },
    )
}

/// A new folder with copies of these fixtures.
fn folder_with(fixtures: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for source in fixtures.iter().map(|name| fixture(name)) {
        fs::write(folder.path().join(source.file_name().unwrap()), fs::read(&source).unwrap()).unwrap();
    }
    folder
}
