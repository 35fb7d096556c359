//! The tensor library's examples, which `cargo test` builds beside the command.

use std::path::Path;
use std::process::Command;

use crate::support::{Run, has_gpu};

fn run(name: &str, arguments: &[&str]) -> Option<String> {
    let examples = Path::new(env!("CARGO_BIN_EXE_pewter")).with_file_name("examples");
    let program = examples.join(name).with_extension(std::env::consts::EXE_EXTENSION);
    if !program.is_file() {
        pewter_testing::skip("the examples to be built");
        return None;
    }
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache");
    Some(Command::new(program).args(arguments).env("PEWTER_CACHE_DIR", cache).ok().stdout)
}

#[test]
fn vector_add_adds() {
    for device in ["cpu", "gpu"].into_iter().filter(|&device| device == "cpu" || has_gpu()) {
        let Some(printed) = run("vector_add", &[device]) else { return };
        assert_eq!(printed.trim_end(), "[11.0, 22.0, 33.0, 44.0]");
    }
}

#[test]
fn the_transformer_gives_pytorchs_logits() {
    let bytes = std::fs::read(pewter_testing::fixture("tensor.safetensors")).unwrap();
    let logits = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensor("transformer").unwrap();
    let expected = Vec::from_iter(logits.data().as_chunks().0.iter().copied().map(f64::from_le_bytes));
    // Logits of about 1 come after some 25 ops. In f32, each may be off by a few times 2⁻²³. In BF16, each
    // rounds by up to 2⁻⁸, and 25 independent roundings come to 5 times that, which is doubled for the
    // largest logits.
    for (device, dtype, limit) in [("cpu", "f32", 2e-5), ("cpu", "bf16", 4e-2), ("gpu", "f32", 2e-5)] {
        if device == "gpu" && !has_gpu() {
            return;
        }
        let Some(printed) = run("transformer", &[device, dtype]) else { return };
        let found = Vec::from_iter(printed.split_whitespace().map(|logit| logit.parse::<f64>().unwrap()));
        assert_eq!(found.len(), expected.len());
        let is_close = found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= limit);
        assert!(is_close, "on {device} in {dtype}, {found:?} is not {expected:?}");
    }
}
