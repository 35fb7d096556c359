//! Folders that mlx-lm and mlx-vlm wrote (see `tools/reference/oracle_mlx.py`).

use pewter_formats::settings::refuse_quantization;
use pewter_formats::{Checkpoint, Fields, read_json};
use pewter_graph::{DType, Weight};
use pewter_testing::fixture;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::assert_refused;
use crate::draft::{Draft, read_tensors};

const UP: &str = "model.layers.1.mlp.up_proj";

fn mlx(name: &str) -> Draft {
    let folder = fixture("mlx").join(name);
    let config = read_json(&folder.join("config.json")).unwrap();
    Draft { config, tensors: read_tensors(&folder.join("model.safetensors")) }
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

/// The matrix of `module`, which is named as in the file.
fn matrix(draft: &Draft, module: &str, dims: [usize; 2]) -> pewter_formats::Result<(Weight, Vec<f32>)> {
    let folder = draft.write();
    let name = format!("{}.weight", module.strip_prefix("model.").unwrap());
    let weight = crate::weights(&Checkpoint::open(folder.path())?).get(&name, &dims)?;
    let values = weight.to_f32()?;
    Ok((weight, values))
}

fn up_with(change: impl FnOnce(&mut Draft)) -> pewter_formats::Result<Vec<f32>> {
    let mut draft = mlx("qwen2");
    change(&mut draft);
    matrix(&draft, UP, [160, 128]).map(|(_, values)| values)
}

#[test]
fn every_width_and_group_has_the_values_that_mlx_gives() {
    let (draft, expected) = (mlx("blocks"), read_tensors(&fixture("mlx/blocks/expected.bin")));
    assert_eq!(expected.len(), 21);
    for (module, expected) in expected {
        let setting = |key: &str| draft.config["quantization"][&module][key].as_u64().unwrap() as usize;
        let (bits, group) = (setting("bits"), setting("group_size"));
        let (weight, values) = matrix(&draft, &module, [3, 256]).unwrap();
        let block_bits = weight.byte_len() * 8 / values.len();
        assert!(
            block_bits <= if group == 32 { bits.max(4) } else { bits } + 1,
            "{module} is {}",
            weight.dtype()
        );
        // In steps between codes. Scales from f32 are rounded, and tiny ones are replaced.
        let limit = match &module {
            name if name.contains("tiny") => 0.6,
            name if name.contains("float32") => (1 << bits) as f32 / 1024.0,
            _ => 0.0,
        };
        for (found, expected) in values.chunks(group).zip(floats(&expected.bytes).chunks(group)) {
            let (low, high) = expected.iter().fold((f32::MAX, f32::MIN), |(a, b), &x| (a.min(x), b.max(x)));
            let step = (high - low) / ((1 << bits) - 1) as f32;
            for (found, expected) in found.iter().zip(expected) {
                assert!((found - expected).abs() <= limit * step, "{module}: {found} for {expected}");
            }
        }
    }
}

#[test]
fn a_tall_matrix_reads_alike_whole_and_by_rows() {
    let (module, copies) = ("model.usual_bfloat16_6_32", 1500);
    let mut draft = mlx("blocks");
    for tensor in draft.tensors.iter_mut().filter(|(name, _)| name.starts_with(module)).map(|(_, t)| t) {
        tensor.shape[0] *= copies;
        tensor.bytes = tensor.bytes.repeat(copies);
    }
    let expected = floats(&read_tensors(&fixture("mlx/blocks/expected.bin"))[module].bytes);
    let (weight, values) = matrix(&draft, module, [3 * copies, 256]).unwrap();
    assert!(values == expected.repeat(copies));
    assert_eq!(weight.slice_rows(4000..4002).unwrap().to_f32().unwrap(), expected[256..]);
}

#[test]
fn the_usual_four_bits_take_as_much_memory_as_in_the_file() {
    let draft = mlx("qwen2");
    let (weight, _) = matrix(&draft, UP, [160, 128]).unwrap();
    let parts = draft.tensors.iter().filter(|(name, _)| name.starts_with(UP));
    let stored: usize = parts.map(|(_, tensor)| tensor.bytes.len()).sum();
    assert_eq!((weight.dtype(), weight.byte_len()), (DType::Q4_G64, stored));
}

#[test]
fn a_summary_counts_parameters_and_not_words() {
    let [dense, summary] =
        ["llama", "mlx/llama"].map(|name| Checkpoint::open(&fixture(name)).unwrap().summary());
    assert_eq!((summary.parameters, summary.tensors), (dense.parameters, dense.tensors));
    let stored: usize = mlx("llama").tensors.values().map(|tensor| tensor.bytes.len()).sum();
    assert_eq!(summary.bytes_by_type.iter().map(|(_, bytes)| bytes).sum::<u64>(), stored as u64);
    // The head, with an f16 scale and bias for each 32 codes.
    assert!(summary.bytes_by_type.contains(&("MLX 8-bit g32".into(), 323 * 96 / 32 * 36)), "{summary:?}");
}

#[test]
fn settings_may_be_under_either_key_and_need_not_name_every_width() {
    let expected = up_with(|_| ()).unwrap();
    for key in ["quantization", "quantization_config"] {
        assert_eq!(up_with(|draft| draft.config[key] = Value::Null).unwrap(), expected);
    }
    assert_eq!(up_with(|draft| draft.config["quantization"]["bits"] = json!(8)).unwrap(), expected);
    assert_eq!(up_with(|draft| draft.config["quantization"]["lm_head"] = json!(false)).unwrap(), expected);
}

#[test]
fn other_kinds_are_refused_by_name_and_can_still_be_described() {
    for (settings, expected) in [
        (json!({ "bits": 4, "group_size": 16, "mode": "nf4" }), "\"nf4\""),
        (json!({ "bits": 1, "group_size": 128 }), "1-bit"),
        (json!({ "bits": 4, "group_size": 0 }), "groups of 0"),
        (
            json!({ "bits": 4, "lm_head": { "bits": 8, "mode": "mxfp6" } }),
            "\"mxfp6\" quantisation for lm_head",
        ),
    ] {
        let mut draft = mlx("qwen2");
        draft.config["quantization"] = settings;
        let expected = ["config.json", "MLX", expected, "mlx_lm.convert"];
        assert_refused(refuse_quantization(Fields::new("config.json", &draft.config).unwrap()), &expected);
        Checkpoint::open(draft.write().path()).unwrap();
    }
}

#[test]
fn damage_is_named() {
    for part in ["weight", "scales", "biases"] {
        let name = format!("{UP}.{part}");
        assert_refused(up_with(|draft| drop(draft.tensors.remove(&name))), &["lacks", &name, "again"]);
        let shorten = |draft: &mut Draft| {
            let tensor = draft.tensors.get_mut(&name).unwrap();
            tensor.shape[0] /= 2;
            tensor.bytes.truncate(tensor.bytes.len() / 2);
        };
        assert_refused(up_with(shorten), &[&name, "[80, ", "[160, ", "belong together"]);
    }
    let (scales, weight) = (format!("{UP}.scales"), format!("{UP}.weight"));
    let retype = |name: &str, dtype| up_with(|draft| draft.tensors.get_mut(name).unwrap().dtype = dtype);
    assert_refused(retype(&scales, Dtype::I16), &[&scales, "I16"]);
    assert_refused(retype(&weight, Dtype::F32), &[&weight, "F32", "not codes"]);
    // NaN and a million, as bf16.
    for bytes in [[0xc0, 0x7f], [0x74, 0x49]] {
        let spoil =
            |draft: &mut Draft| draft.tensors.get_mut(&scales).unwrap().bytes[..2].copy_from_slice(&bytes);
        assert_refused(up_with(spoil), &[&weight, "65504", "again"]);
    }
}

#[test]
fn a_config_that_belongs_to_other_weights_is_named() {
    let with = |key: &str, value: Value| up_with(|draft| draft.config["quantization"][key] = value);
    assert_refused(with(UP, json!({ "bits": 6, "group_size": 64 })), &[UP, "6 bits in groups of 64"]);
    // The shapes also fit 8 bits in groups of 32, but then not the model.
    assert_refused(with("group_size", json!(32)), &[UP, "[160, 64]", "belong together"]);
    let dense = Draft::of("qwen2").config;
    assert_refused(up_with(|draft| draft.config = dense), &["config.json", "no \"quantization\"", "MLX"]);
}
