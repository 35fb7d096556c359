//! What gets recorded. The logits that it gives are tested with the engine.

#[path = "../../../formats/tests/files/draft.rs"]
mod draft;
mod mutation;
mod pipelines;
mod quantize;
mod rope;
mod structure;
mod upscalers;
#[allow(dead_code)]
#[path = "../../../formats/tests/files/writer.rs"]
mod writer;

use std::fmt::Debug;
use std::path::Path;

use pewter_formats::Checkpoint;
use pewter_models::{Result, TextGraph};

fn build(path: &Path) -> Result<TextGraph> {
    pewter_models::build(&Checkpoint::open(path)?)
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, expected: &[&str]) {
    let message = result.expect_err(&format!("expected an error with {expected:?}")).to_string();
    assert!(expected.iter().all(|part| message.contains(part)), "expected {expected:?} in: {message}");
}
