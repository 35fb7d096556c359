//! Folders of safetensors.

use std::fs;
use std::path::Path;

use pewter_formats::{Checkpoint, read_json, read_text};
use pewter_testing::fixture;
use safetensors::Dtype;
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::draft::{Draft, write_tensors};
use crate::{assert_refused, folder_with};

const INDEX: &str = "model.safetensors.index.json";
const NUMBERED: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn sharded(draft: &Draft, shards: &[&str]) -> TempDir {
    let folder = folder_with(&["llama/config.json"]);
    let mut map = Map::new();
    for (number, shard) in shards.iter().enumerate() {
        let tensors = draft.tensors.iter().skip(number).step_by(shards.len());
        map.extend(tensors.clone().map(|(name, _)| (name.clone(), json!(shard))));
        write_tensors(&folder.path().join(shard), tensors);
    }
    fs::write(folder.path().join(INDEX), json!({ "metadata": null, "weight_map": map }).to_string()).unwrap();
    folder
}

/// Checks each tensor, both in the mapping and as read from the file.
#[track_caller]
fn assert_holds(folder: &Path, draft: &Draft) {
    let checkpoint = Checkpoint::open(folder).unwrap();
    let weights = crate::weights(&checkpoint);
    for (name, stored) in &draft.tensors {
        let weight = weights.get(name.trim_start_matches("model."), &stored.shape).unwrap();
        let mut tail = vec![0; stored.bytes.len() - weight.rows() / 2 * weight.row_bytes()];
        weight.read_rows(weight.rows() / 2, &mut tail).unwrap();
        assert!(weight.bytes() == stored.bytes && stored.bytes.ends_with(&tail), "{name}");
    }
    weights.finish().unwrap();
}

#[test]
fn the_index_is_followed_whatever_the_names_and_strays_are_ignored() {
    let draft = Draft::of("llama");
    for shards in
        [&NUMBERED[..], &["model.safetensors-00001-of-00001.safetensors"], &["é a.safetensors", "b.dat"]]
    {
        let folder = sharded(&draft, shards);
        fs::write(folder.path().join("consolidated.safetensors"), "not read").unwrap();
        write_tensors(&folder.path().join("model.safetensors"), &Draft::of("qwen2").tensors);
        assert_holds(folder.path(), &draft);
    }
}

#[test]
fn without_an_index_one_file_or_one_series_is_found() {
    let draft = Draft::of("llama");
    for shards in [&NUMBERED[..], &["weights.safetensors"], &["model.safetensors"]] {
        let folder = sharded(&draft, shards);
        fs::remove_file(folder.path().join(INDEX)).unwrap();
        assert_holds(folder.path(), &draft);
        fs::write(folder.path().join("stray.safetensors"), "not read").unwrap();
        match shards {
            ["model.safetensors"] => assert_holds(folder.path(), &draft),
            _ => assert_refused(Checkpoint::open(folder.path()), &[INDEX, "stray.safetensors"]),
        }
    }
}

#[test]
fn a_config_may_name_its_weights() {
    let mut draft = Draft::of("llama");
    draft.config["transformers_weights"] = "tuned.safetensors".into();
    let folder = draft.write();
    write_tensors(&folder.path().join("tuned.safetensors"), &draft.tensors);
    write_tensors(&folder.path().join("model.safetensors"), &Draft::of("qwen2").tensors);
    assert_holds(folder.path(), &draft);
}

#[test]
fn a_missing_shard_is_named() {
    let folder = sharded(&Draft::of("llama"), &NUMBERED);
    for removed in [NUMBERED[1], INDEX] {
        fs::remove_file(folder.path().join(removed)).unwrap();
        assert_refused(Checkpoint::open(folder.path()), &["model-00002-of-00002.safetensors is missing"]);
    }
}

#[test]
fn weights_that_the_index_does_not_list_are_refused() {
    let draft = Draft::of("llama");
    let merged = draft.write();
    fs::copy(sharded(&draft, &NUMBERED).path().join(INDEX), merged.path().join(INDEX)).unwrap();
    assert_refused(Checkpoint::open(merged.path()), &["does not list model.safetensors", "delete the index"]);

    let folder = sharded(&draft, &NUMBERED);
    let mut index = read_json(&folder.path().join(INDEX)).unwrap();
    index["weight_map"].as_object_mut().unwrap().remove("lm_head.weight");
    for (index, expected) in [
        (index, "lm_head.weight, which"),
        (json!({ "weight_map": { "old": NUMBERED[0] } }), "does not list"),
        (
            json!({ "weight_map": { "old": "model-00001-of-00004.safetensors" } }),
            "does not list model-00001-of-00002",
        ),
    ] {
        fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
        assert_refused(Checkpoint::open(folder.path()), &[INDEX, expected]);
    }
}

#[test]
fn the_index_that_mlx_leaves_behind_is_passed_over() {
    let folder = folder_with(&["mlx/qwen2/config.json", "mlx/qwen2/model.safetensors"]);
    let expected = Checkpoint::open(folder.path()).unwrap().summary();
    for shard in [NUMBERED[0], "model.safetensors"] {
        fs::write(folder.path().join(INDEX), json!({ "weight_map": { "old": shard } }).to_string()).unwrap();
        assert_eq!(Checkpoint::open(folder.path()).unwrap().summary(), expected);
    }
}

#[test]
fn an_adapter_in_a_models_folder_is_refused() {
    let folder = Draft::of("llama").write();
    // A merged model often keeps this file.
    fs::write(folder.path().join("adapter_config.json"), "{}").unwrap();
    Checkpoint::open(folder.path()).unwrap();
    fs::write(folder.path().join("adapter_model.safetensors"), "not read").unwrap();
    for removed in ["adapter_config.json", "model.safetensors", "config.json"] {
        fs::remove_file(folder.path().join(removed)).unwrap();
        assert_refused(
            Checkpoint::open(folder.path()),
            &["LoRA adapter (adapter_model.safetensors)", "merge"],
        );
    }
}

#[test]
fn every_tensor_of_the_index_is_required() {
    let draft = Draft::of("llama");
    let folder = sharded(&draft, &["all.safetensors"]);
    let others = draft.tensors.iter().filter(|(name, _)| *name != "model.norm.weight");
    write_tensors(&folder.path().join("all.safetensors"), others);
    assert_refused(Checkpoint::open(folder.path()), &["all.safetensors lacks the tensor model.norm.weight"]);
}

#[test]
fn a_shard_cannot_leave_its_folder() {
    let outer = Draft::of("llama").write();
    let inner = outer.path().join("inner");
    fs::create_dir(&inner).unwrap();
    fs::copy(outer.path().join("config.json"), inner.join("config.json")).unwrap();
    let absolute = outer.path().join("model.safetensors").display().to_string();
    for shard in ["../model.safetensors", "a/../../model.safetensors", "..\\model.safetensors", &absolute, ""]
    {
        fs::write(inner.join(INDEX), json!({ "weight_map": { "lm_head.weight": shard } }).to_string())
            .unwrap();
        assert_refused(Checkpoint::open(&inner), &["outside the model's folder"]);
    }
}

#[cfg(unix)]
#[test]
fn files_may_be_links_as_in_the_hugging_face_cache() {
    let folder = TempDir::new().unwrap();
    for name in ["config.json", "model.safetensors"] {
        std::os::unix::fs::symlink(fixture("llama").join(name), folder.path().join(name)).unwrap();
    }
    assert_holds(folder.path(), &Draft::of("llama"));
}

#[test]
fn data_may_start_at_an_odd_offset() {
    let draft = Draft::of("llama");
    let folder = draft.write();
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let len = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    assert!(len.is_multiple_of(8));
    bytes.insert(8 + len as usize, b' ');
    bytes[..8].copy_from_slice(&(len + 1).to_le_bytes());
    fs::write(&path, bytes).unwrap();
    assert_holds(folder.path(), &draft);
}

#[test]
fn an_unsupported_element_type_is_refused_by_name() {
    let mut draft = Draft::of("llama");
    draft.tensors.get_mut("model.norm.weight").unwrap().dtype = Dtype::I16;
    let folder = draft.write();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_refused(
        crate::weights(&checkpoint).get("norm.weight", &[96]),
        &["model.norm.weight as I16", "BF16"],
    );
}

#[test]
fn a_folder_without_a_model_says_what_it_lacks() {
    let folder = folder_with(&["llama/config.json"]);
    assert_refused(Checkpoint::open(folder.path()), &["holds no weights"]);
    fs::write(folder.path().join("pytorch_model.bin"), "PK").unwrap();
    assert_refused(Checkpoint::open(folder.path()), &["pytorch_model.bin", "convert them to safetensors"]);
    assert_refused(Checkpoint::open(folder_with(&["llama/model.safetensors"]).path()), &["no config.json"]);
    assert_refused(Checkpoint::open(&folder.path().join("absent")), &["cannot read", "absent"]);
}

#[test]
fn the_summary_counts_parameters_and_bytes() {
    let summary = Checkpoint::open(&fixture("llama")).unwrap().summary();
    let layer = 2 * 256 * 96 + 2 * 128 * 96 + 3 * 160 * 96 + 2 * 96;
    let parameters = 2 * 323 * 96 + 2 * layer + 96;
    assert_eq!((summary.parameters, summary.tensors), (parameters, 21));
    assert_eq!(summary.bytes_by_type, [("BF16".to_owned(), 2 * parameters)]);
    let file = fixture("llama").join("model.safetensors");
    assert_eq!(summary.files, [(file.clone(), file.metadata().unwrap().len())]);
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let draft = Draft::of("llama");
    let folder = sharded(&draft, &NUMBERED);
    for name in ["config.json", INDEX] {
        let path = folder.path().join(name);
        let (text, json) = (fs::read_to_string(&path).unwrap(), read_json(&path).unwrap());
        fs::write(&path, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
        assert_eq!((read_text(&path).unwrap(), read_json(&path).unwrap()), (text, json));
    }
    assert_holds(folder.path(), &draft);
    let config = |path: &Path| Checkpoint::open(path).unwrap().json().cloned();
    assert_eq!(config(folder.path()), config(&fixture("llama")));
}

#[test]
fn extensions_may_be_in_upper_case() {
    let draft = Draft::of("llama");
    let folder = draft.write();
    fs::rename(folder.path().join("model.safetensors"), folder.path().join("weights.SAFETENSORS")).unwrap();
    assert_holds(folder.path(), &draft);
}

#[test]
fn a_shard_has_one_name() {
    let folder = sharded(&Draft::of("llama"), &["a.safetensors", "./a.safetensors"]);
    assert_refused(Checkpoint::open(folder.path()), &["listed under two names"]);
}
