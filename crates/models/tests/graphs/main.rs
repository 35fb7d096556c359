//! What gets recorded. The logits that it gives are tested with the engine.

mod config;
#[path = "../../../formats/tests/files/draft.rs"]
mod draft;
mod families;
mod mutation;
mod ollama;
mod pipelines;
mod quantize;
mod registry;
mod rope;
mod structure;
mod towers;
mod upscalers;
#[allow(dead_code)]
#[path = "../../../formats/tests/files/writer.rs"]
mod writer;

use std::fmt::Debug;
use std::path::Path;

use pewter_models::{LanguageModel, Model, Result, TextGraph};

fn settings<T: Model + Clone>(model: LanguageModel) -> T {
    model.settings::<T>().unwrap().clone()
}

fn build(path: &Path) -> Result<TextGraph> {
    pewter_models::build(&pewter_models::open(path)?)
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, expected: &[&str]) {
    let message = result.expect_err(&format!("expected an error with {expected:?}")).to_string();
    assert!(expected.iter().all(|part| message.contains(part)), "expected {expected:?} in: {message}");
}
