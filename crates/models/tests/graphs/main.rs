//! What gets recorded. The logits that it gives are tested with the engine.

#[path = "../../../formats/tests/files/draft.rs"]
mod draft;
mod mutation;
mod quantize;
mod rope;
mod structure;

use std::path::Path;

use pewter_formats::Checkpoint;
use pewter_models::{Result, TextGraph};

fn build(path: &Path) -> Result<TextGraph> {
    pewter_models::build(&Checkpoint::open(path)?)
}
