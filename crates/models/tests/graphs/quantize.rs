//! Quantising while loading.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use pewter_formats::Checkpoint;
use pewter_graph::DType;
use pewter_testing::fixture;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::draft::Draft;

/// How many weights of each type the graph has, and the lines that were logged.
fn load(path: &Path, dtype: DType) -> (Vec<(DType, usize)>, Vec<String>) {
    let log = NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let mut checkpoint = Checkpoint::open(path).unwrap();
    checkpoint.quantize_at_load(dtype).unwrap();
    let model = tracing::subscriber::with_default(subscriber, || pewter_models::build(&checkpoint).unwrap());
    let mut counts = BTreeMap::new();
    for (_, weight) in model.graph.weights() {
        *counts.entry(weight.dtype()).or_default() += 1;
    }
    (counts.into_iter().collect(), fs::read_to_string(log).unwrap().lines().map(str::to_owned).collect())
}

#[test]
fn matrices_are_converted_and_vectors_are_not() {
    for (name, dtype) in [("llama", DType::Q4_0), ("gguf/llama.gguf", DType::Q8_0)] {
        assert_eq!(load(&fixture(name), dtype), (vec![(DType::F32, 5), (dtype, 16)], vec![]));
    }
}

#[test]
fn a_quantised_file_is_left_alone_with_one_warning() {
    let (types, log) = load(&fixture("gguf/llama-biases-q8_0.gguf"), DType::Q4_0);
    assert_eq!(types, [(DType::F32, 19), (DType::Q8_0, 16)]);
    let expected = "quantised 0 of 16 matrices to Q4_0; 16 that are quantised already keep their type";
    assert!(matches!(&log[..], [line] if line.contains("WARN") && line.contains(expected)), "{log:?}");
}

#[test]
fn rows_that_are_not_whole_blocks_stay_dense_with_one_warning() {
    let mut draft = Draft::of("llama");
    draft.config["intermediate_size"] = json!(80);
    for (_, tensor) in draft.tensors.iter_mut().filter(|(name, _)| name.contains(".mlp.")) {
        tensor.shape.iter_mut().filter(|dim| **dim == 160).for_each(|dim| *dim = 80);
        tensor.bytes.truncate(tensor.bytes.len() / 2);
    }
    let (types, log) = load(draft.write().path(), DType::Q8_0);
    assert_eq!(types, [(DType::F32, 5), (DType::BF16, 2), (DType::Q8_0, 14)]);
    assert!(matches!(&log[..], [line] if line.contains("2 whose rows are no multiple of 32")), "{log:?}");
}

#[test]
fn other_target_types_are_refused() {
    let error = Checkpoint::open(&fixture("llama")).unwrap().quantize_at_load(DType::Q4_K).unwrap_err();
    assert!(error.to_string().contains("Q4_K while loading; use Q8_0 or Q4_0"), "{error}");
}

#[test]
fn a_converted_weight_keeps_its_storage() {
    let mlx = pewter_models::open(&fixture("mlx/qwen3_5")).unwrap();
    let mut dense = pewter_models::open(&fixture("llama")).unwrap();
    dense.quantize_at_load(DType::Q8_0).unwrap();
    for (files, name) in [
        (&dense, "lm_head.weight"),
        (&mlx, "layers.0.input_layernorm.weight"),
        (&mlx, "layers.0.linear_attn.conv1d.weight"),
    ] {
        let model = pewter_models::LanguageModel::read(files).unwrap();
        let dims = &files.tensors().entries().find(|entry| entry.name.ends_with(name)).unwrap().dims;
        let [first, second] = [(); 2].map(|()| model.weights(files).get(name, dims).unwrap());
        assert!(std::sync::Arc::ptr_eq(first.location().0, second.location().0), "{name}");
    }
}
