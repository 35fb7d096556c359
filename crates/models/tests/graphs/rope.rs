//! Frequencies against those of transformers.

use pewter_formats::read_json;
use pewter_graph::{Op, Rope, RopePairs};
use pewter_models::TextGraph;
use pewter_testing::fixture;

use crate::build;
use crate::draft::Draft;

fn rope(model: &TextGraph) -> Rope {
    let found = model.graph.nodes().iter().find_map(|node| match &node.op {
        Op::Rope { rope, .. } => Some(rope.clone()),
        _ => None,
    });
    found.unwrap()
}

/// The reference is computed in f32, which costs it a few units in the last place.
fn assert_close(name: &str, actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len(), "{name}");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a / e - 1.0).abs() < 2e-6, "{name}, element {index}: {a} should be {e}");
    }
}

#[test]
fn each_scaling_matches_at_the_settings_of_full_size_models() {
    for (name, case) in read_json(&fixture("rope.json")).unwrap().as_object().unwrap() {
        let mut draft = Draft::of("llama");
        draft.config.as_object_mut().unwrap().extend(case["settings"].as_object().unwrap().clone());
        let rope = rope(&build(draft.write().path()).unwrap());
        let expected: Vec<f32> = serde_json::from_value(case["frequencies"].clone()).unwrap();
        assert_close(name, &rope.frequencies, &expected);
        assert_close(name, &[rope.scale], &[case["scale"].as_f64().unwrap() as f32]);
    }
}

#[test]
fn the_converters_table_equals_llama3_scaling() {
    let [original, converted] =
        ["llama", "gguf/llama.gguf"].map(|name| rope(&build(&fixture(name)).unwrap()));
    assert_close("llama3", &converted.frequencies, &original.frequencies);
    assert_eq!((original.pairs, converted.pairs), (RopePairs::Halves, RopePairs::Adjacent));
}
