use pewter_graph::{Op, Rows, Shape};
use pewter_models::TextGraph;
use pewter_testing::fixture;
use serde_json::json;

use crate::build;
use crate::draft::Draft;

const TABLE: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn refusal(draft: &Draft) -> String {
    build(draft.write().path()).unwrap_err().to_string()
}

/// The name of the weight that gives the logits, and how many weights have a row for each token.
fn head(model: &TextGraph) -> (&str, usize) {
    let node = model.graph.nodes().iter().find(|node| node.output == Some(model.logits)).unwrap();
    let Op::Linear { weight, .. } = node.op else { panic!("{node:?}") };
    let tables = model.graph.weights().filter(|(_, weight)| weight.rows() == model.config.vocabulary);
    (model.graph.weight(weight).unwrap().name(), tables.count())
}

#[test]
fn ops_come_in_the_order_that_the_gpu_fuses() {
    let model = build(&fixture("qwen3")).unwrap();
    let layer = |index: usize| {
        let nodes = model.graph.nodes().iter().filter(|node| node.layer == index);
        nodes.map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
    };
    let attention = "rms_norm linear linear linear rms_norm rms_norm rope rope cache_write attention";
    let rest = "linear add rms_norm linear linear gate linear add";
    assert_eq!(model.graph.layer_count(), 3);
    assert_eq!(layer(0), format!("embed {attention} {rest}"));
    assert_eq!(layer(1), format!("{attention} select_outputs select_outputs {rest}"));
    assert_eq!(layer(2), "rms_norm linear sample");
    assert_eq!(model.graph.outputs(), [model.logits, model.sampled, model.hidden]);
    assert_eq!(model.graph.info(model.logits).shape, Shape::new(Rows::Outputs, &[323]));
}

#[test]
fn a_tied_table_is_held_once_whether_the_head_is_absent_or_a_copy() {
    let mut draft = Draft::of("qwen3");
    assert_eq!(head(&build(draft.write().path()).unwrap()), (TABLE, 1));
    draft.tensors.insert(HEAD.into(), draft.tensors[TABLE].clone());
    assert_eq!(head(&build(draft.write().path()).unwrap()), (TABLE, 1));
    assert_eq!(head(&build(&fixture("gguf/qwen3-yarn-tuned.gguf")).unwrap()), ("token_embd.weight", 1));
}

#[test]
fn a_head_that_differs_is_used_even_if_the_config_ties_it() {
    let mut draft = Draft::of("qwen3");
    let mut trained = draft.tensors[TABLE].clone();
    *trained.bytes.last_mut().unwrap() ^= 0x80;
    draft.tensors.insert(HEAD.into(), trained);
    assert_eq!(head(&build(draft.write().path()).unwrap()), (HEAD, 2));
}

#[test]
fn every_tensor_is_required() {
    for fixture in ["llama-biases", "qwen3"] {
        let mut draft = Draft::of(fixture);
        for (name, tensor) in draft.tensors.clone().into_iter().filter(|(name, _)| !name.contains("layers.0"))
        {
            draft.tensors.remove(&name);
            let message = refusal(&draft);
            assert!(message.contains(&format!("lacks the tensor {name};")), "{message}");
            draft.tensors.insert(name, tensor);
        }
    }
}

#[test]
fn a_tensor_that_would_go_unread_is_refused() {
    for (fixture, changes, unread) in [
        ("llama-biases", json!({ "mlp_bias": false }), "model.layers.0.mlp.down_proj.bias and 5 more"),
        ("llama", json!({ "num_hidden_layers": 1 }), "model.layers.1.input_layernorm.weight"),
        ("qwen3", json!({ "model_type": "llama" }), "model.layers.0.self_attn.k_norm.weight"),
    ] {
        let mut draft = Draft::of(fixture);
        draft.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let message = refusal(&draft);
        assert!(message.contains(unread), "{message}");
    }
}

#[test]
fn the_rope_tables_of_old_checkpoints_are_not_weights() {
    let mut draft = Draft::of("llama");
    let table = draft.tensors["model.norm.weight"].clone();
    draft.tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), table);
    assert_eq!(build(draft.write().path()).unwrap().graph.weights().count(), 21);
}

#[test]
fn a_wrong_shape_names_the_tensor_and_both_shapes() {
    let mut draft = Draft::of("llama");
    draft.config["intermediate_size"] = json!(128);
    let message = refusal(&draft);
    for part in ["model.layers.0.mlp.gate_proj.weight", "[160, 96]", "[128, 96]"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_checkpoint_saved_without_its_head_has_no_prefix() {
    let mut draft = Draft::of("qwen3");
    draft.tensors =
        draft.tensors.into_iter().map(|(name, tensor)| (name.replace("model.", ""), tensor)).collect();
    assert_eq!(head(&build(draft.write().path()).unwrap()), ("embed_tokens.weight", 1));
}
