//! Reading towers from their files, and the graphs that they record.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use pewter_graph::{Capacity, Graph, MemoryPlan, Op};
use pewter_models::Result;
use pewter_models::tower::{Modality, Tower, TowerSource};
use pewter_testing::fixture;
use tempfile::NamedTempFile;

use crate::assert_refused;

const WIDTH: usize = 96;

fn vision_tower(model: &Path) -> Box<dyn Tower> {
    let model = Arc::new(pewter_models::open(model).unwrap());
    TowerSource::find(&model, WIDTH).unwrap().unwrap().open(Modality::Vision).unwrap().unwrap()
}

fn graph(tower: &dyn Tower, rows: usize, chunk_patches: usize) -> Graph {
    tower.recording(tower.size_for(rows), chunk_patches).unwrap().graph
}

fn activation_bytes(graph: &Graph) -> usize {
    MemoryPlan::for_graph(graph).buffer_bytes(Capacity::default()).sum()
}

/// The graph of one of Gemma 4's towers, with the first `old` in their file replaced.
fn edited(modality: Modality, old: &[u8], new: &[u8]) -> Result<Graph> {
    let mut bytes = fs::read(fixture("gguf/gemma4/mmproj-gemma4-q8_0.gguf")).unwrap();
    let start = bytes.windows(old.len()).position(|text| text == old).unwrap();
    bytes[start..start + new.len()].copy_from_slice(new);
    let (file, model) = (NamedTempFile::new().unwrap(), pewter_models::open(&fixture("gemma4"))?);
    fs::write(&file, bytes).unwrap();
    let tower = TowerSource::in_mmproj(file.path(), &model, WIDTH)?.open(modality)?.unwrap();
    Ok(graph(&*tower, 4, 1024))
}

#[test]
fn the_epsilon_that_a_converter_once_gave_gemmas_audio_is_corrected() {
    let entry =
        |eps: f32| [&b"clip.audio.attention.layer_norm_epsilon\x06\0\0\0"[..], &eps.to_le_bytes()].concat();
    let in_first_norm = |stated: f32| {
        let graph = edited(Modality::Audio, &entry(1e-6), &entry(stated)).unwrap();
        graph
            .nodes()
            .iter()
            .find_map(|node| if let Op::Norm { norm, .. } = node.op { Some(norm.eps) } else { None })
    };
    assert_eq!([in_first_norm(1e-5), in_first_norm(1e-4)], [Some(1e-6), Some(1e-4)]);
}

#[test]
fn a_tensor_that_a_tower_would_not_read_is_refused() {
    let refusal = |modality, old, new| edited(modality, old, new).map(drop);
    assert_refused(refusal(Modality::Vision, b"v.blk.1.ln1.", b"v.blk.1.ls1."), &["v.blk.1.ls1.weight"]);
    assert_refused(refusal(Modality::Audio, b"a.blk.1.ln2.", b"a.blk.2.ln2."), &["a.blk.2.ln2.weight"]);
}

#[test]
fn a_tower_of_another_family_is_refused() {
    let model = pewter_models::open(&fixture("gemma4")).unwrap();
    let source =
        TowerSource::in_mmproj(&fixture("gguf/idefics3/mmproj-idefics3-f16.gguf"), &model, WIDTH).unwrap();
    assert_refused(
        source.open(Modality::Vision).map(drop),
        &["\"idefics3\"", "not supported for this model"],
    );
}

#[test]
fn tiles_share_their_nodes_as_far_as_a_chunk_holds_them() {
    let tower = vision_tower(&fixture("idefics3"));
    // Nine tiles and the whole picture, of 64 patches each.
    let batches = |chunk_patches: usize| {
        let graph = graph(&*tower, usize::MAX, chunk_patches);
        let layer = &graph.nodes()[graph.layer_nodes(1..2)];
        let queries =
            layer.iter().filter_map(|node| if let Op::Attention(op) = node.op { Some(op.q) } else { None });
        Vec::from_iter(
            queries.map(|q| graph.info(q).shape.fixed_dims().unwrap()).map(|dims| [dims[0], dims[2]]),
        )
    };
    assert_eq!(batches(1024), [[10, 64]]);
    assert_eq!(batches(256), [[4, 64], [4, 64], [2, 64]]);
    assert_eq!(batches(40), [[1, 32]; 20]);
}

#[test]
fn only_the_pixels_the_residual_the_keys_and_the_values_grow_with_a_picture() {
    let tower = vision_tower(&fixture("gguf/qwen3_5/qwen3_5-q8_0.gguf"));
    let config = pewter_formats::read_json(&fixture("qwen3_5/config.json")).unwrap();
    let size = |key: &str| config["vision_config"][key].as_u64().unwrap() as usize;
    let bytes = |rows: usize| activation_bytes(&graph(&*tower, rows, 1024));
    let (width, head) = (size("hidden_size"), size("hidden_size") / size("num_heads"));
    // Besides those, a patch has its RoPE angles, four ids with their shares, and a quarter of a row.
    let each = 3 * size("patch_size").pow(2) + 2 * width + head + 8 + WIDTH / 4;
    let grown = (bytes(128 * 128) - bytes(64 * 64)) / (4 * (128 * 128 - 64 * 64)) / size_of::<f32>();
    assert!(grown <= each, "{grown} values for each patch, not {each}");
}

#[test]
fn two_layers_of_real_smolvlm_take_about_the_activations_of_all_twelve() {
    let Some(path) = pewter_testing::data("smolvlm") else { return };
    let source = TowerSource::find(&Arc::new(pewter_models::open(&path).unwrap()), 576).unwrap().unwrap();
    let tower = source.open(Modality::Vision).unwrap().unwrap();
    for chunk_patches in [512, 1024, 4096] {
        let abridged = tower.abridged(tower.size_for(2048), chunk_patches).unwrap();
        let whole = graph(&*tower, 2048, chunk_patches);
        assert_eq!([abridged.layer_count(), whole.layer_count()], [2 + 2, 12 + 2]);
        let [planned, needed] = [&abridged, &whole].map(activation_bytes);
        assert!(
            planned.abs_diff(needed) <= planned / 16,
            "{planned} for {needed}, in chunks of {chunk_patches}"
        );
    }
}
