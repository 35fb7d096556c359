//! The models under test.

use std::fs;
use std::path::PathBuf;

use half::{bf16, f16};
use pewter_graph::DType;
use pewter_testing::fixture;
use safetensors::Dtype;
use serde_json::{Map, json};
use tempfile::TempDir;

use crate::draft::{Draft, write_tensors};
use crate::reference::Reference;

/// Those of `tools/reference/oracle_families.py`.
pub const EXPERTS: [&str; 15] = [
    "mixtral",
    "granitemoe",
    "qwen3_moe",
    "qwen3_5_moe",
    "qwen3_next",
    "gemma4_moe",
    "gpt_oss",
    "qwen3_vl_moe",
    "deepseek_v2",
    "deepseek_v3",
    "glm4_moe_lite",
    "glm4_moe",
    "lfm2_moe",
    "granite4_moe",
    "nemotron_h_moe",
];
pub const DENSE: [&str; 8] =
    ["gemma3", "gemma4_unified", "ministral3", "phi3", "qwen3_vl", "lfm2", "granite4", "nemotron_h"];
/// A software rasteriser runs only these, and has the ops of the others in the op harness.
pub const ON_SOFTWARE: [&str; 3] = ["qwen3_moe", "gpt_oss", "ministral3"];

pub struct Case {
    pub name: String,
    pub path: PathBuf,
    pub quantize: Option<DType>,
    /// If so, the reference was computed from the dequantised weights.
    pub is_quantized: bool,
    pub reference: Reference,
    _folder: Option<TempDir>,
}

impl Case {
    fn at(name: &str, path: PathBuf, reference: &str) -> Self {
        let reference = Reference::read(reference);
        Self { name: name.into(), path, quantize: None, is_quantized: false, reference, _folder: None }
    }

    fn written(name: &str, folder: TempDir, reference: &str) -> Self {
        let path = folder.path().to_owned();
        Self { _folder: Some(folder), ..Self::at(name, path, reference) }
    }
}

pub fn safetensors() -> Vec<Case> {
    let variants = fixture("variants").read_dir().unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<String> = variants.map(|name| name.into_string().unwrap()).collect();
    names.extend(["llama", "qwen2", "qwen3", "qwen3_5", "gemma4"].map(String::from));
    names.sort();
    let mut cases =
        Vec::from_iter(names.iter().map(|name| Case::written(name, Draft::of(name).write(), name)));
    cases.extend([
        Case::written("llama-large as f16", converted("llama-large", Dtype::F16).write(), "llama-large"),
        Case::written("qwen2 as f32 in shards", sharded(&converted("qwen2", Dtype::F32)), "qwen2"),
        Case::written("qwen3-yarn saved anew", saved_anew("qwen3-yarn").write(), "qwen3-yarn"),
        // Q8_0 leaves no choice in rounding, so these are the weights of the converter's file.
        Case {
            quantize: Some(DType::Q8_0),
            is_quantized: true,
            ..Case::written(
                "llama-biases, Q8_0 at load",
                Draft::of("llama-biases").write(),
                "llama-biases-q8_0",
            )
        },
    ]);
    cases
}

pub fn unaligned_shards() -> Case {
    Case::written("qwen2 as bf16 in unaligned shards", sharded(&Draft::of("qwen2")), "qwen2")
}

pub fn gguf() -> Vec<Case> {
    let case = |(file, reference, is_quantized): (&str, &str, bool)| Case {
        is_quantized,
        ..Case::at(file, fixture("gguf").join(file), reference)
    };
    let files = [
        ("llama.gguf", "llama", false),
        ("qwen2-00002-of-00003.gguf", "qwen2", false),
        ("qwen3-yarn-tuned.gguf", "qwen3-yarn-tuned", false),
        ("llama-biases-q8_0.gguf", "llama-biases-q8_0", true),
        ("llama-mixed.gguf", "llama-mixed", true),
        ("granite-narrow.gguf", "granite-narrow", false),
        ("smollm3-narrow.gguf", "smollm3-narrow", false),
        ("qwen3_5/qwen3_5-q8_0.gguf", "qwen3_5", true),
        ("qwen3_5-apart.gguf", "qwen3_5", true),
        ("gemma4/gemma4-q8_0.gguf", "gemma4", true),
    ];
    files.map(case).into_iter().chain([smollm3_as_published()]).collect()
}

/// Its published files are older than the key that lists the layers with RoPE.
fn smollm3_as_published() -> Case {
    let (key, folder) = (b"attention.rope_pattern", TempDir::new().unwrap());
    let mut bytes = fs::read(fixture("gguf/smollm3-narrow.gguf")).unwrap();
    let start = bytes.windows(key.len()).position(|text| text == key).unwrap();
    bytes[start] = b'_';
    fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    Case::written("smollm3-narrow.gguf, unlisted", folder, "smollm3-narrow")
}

pub fn ollama() -> Vec<Case> {
    let case = |name: &str| Case {
        is_quantized: true,
        ..Case::at(&format!("{name} by Ollama"), crate::ollama::manifest(name), name)
    };
    ["qwen3_5", "gemma4"].map(case).into()
}

pub fn mlx() -> Vec<Case> {
    let case = |name: &str| Case {
        is_quantized: true,
        ..Case::at(&format!("{name} by MLX"), fixture("mlx").join(name), &format!("mlx-{name}"))
    };
    ["llama", "qwen2", "qwen3", "qwen3_5", "gemma4"].map(case).into()
}

/// As published, as GGUF and as mlx-lm converts them.
pub fn families(is_software: bool) -> Vec<Case> {
    let case = |name: &str, end: &str| {
        let file = format!("{name}{end}");
        Case { is_quantized: end == ".gguf", ..Case::at(&file, fixture("families").join(&file), name) }
    };
    if is_software {
        return ON_SOFTWARE.map(|name| case(name, ".gguf")).into();
    }
    EXPERTS
        .into_iter()
        .chain(DENSE)
        .flat_map(|name| ["", ".gguf", "-mlx"].map(|end| case(name, end)))
        .collect()
}

/// Those of `tools/reference/oracle_scaled.py`. A software rasteriser has their block types in the op harness.
pub fn scaled() -> Vec<Case> {
    let case = |file: &str| Case {
        is_quantized: true,
        ..Case::at(file, fixture("scaled").join(file), file.trim_end_matches(".gguf"))
    };
    let converted = ["fp8-whole", "fp8-blocks", "fp8-rows", "nvfp4"]
        .into_iter()
        .flat_map(|name| [case(name), case(&format!("{name}.gguf"))]);
    let by_mlx = ["mlx-2bit", "mlx-3bit", "mlx-mxfp8", "mlx-nvfp4"].map(case);
    converted.chain(by_mlx).chain([nvfp4_by_model_optimizer()]).collect()
}

/// It has other names than compressed-tensors, and a factor for each matrix in place of a divisor.
fn nvfp4_by_model_optimizer() -> Case {
    let mut draft = Draft::at(&fixture("scaled/nvfp4"));
    draft.config["quantization_config"] = json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" });
    for (name, mut tensor) in std::mem::take(&mut draft.tensors) {
        if name.ends_with("weight_global_scale") {
            tensor.bytes = f32::from_le_bytes(tensor.bytes.try_into().unwrap()).recip().to_le_bytes().into();
            tensor.shape.clear();
        }
        let name = name.replace("_packed", "").replace("weight_global_scale", "weight_scale_2");
        draft.tensors.insert(name.replace("input_global_scale", "input_scale"), tensor);
    }
    Case { is_quantized: true, ..Case::written("nvfp4 by Model Optimizer", draft.write(), "nvfp4") }
}

pub fn smollm2() -> Option<Case> {
    Some(Case::at("SmolLM2-135M-Instruct", pewter_testing::data("smollm2")?, "smollm2"))
}

/// The fixture's bf16 weights as f32 or f16.
fn converted(name: &str, dtype: Dtype) -> Draft {
    let mut draft = Draft::of(name);
    for tensor in draft.tensors.values_mut() {
        let values = tensor.bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
        tensor.bytes = match dtype {
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        };
        tensor.dtype = dtype;
    }
    draft
}

/// Two shards, the second with its data at an odd offset.
fn sharded(draft: &Draft) -> TempDir {
    let folder = draft.write();
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let mut shard_of = Map::new();
    for (number, shard) in ["first.safetensors", "second.safetensors"].into_iter().enumerate() {
        let (path, tensors) = (folder.path().join(shard), draft.tensors.iter().skip(number).step_by(2));
        shard_of.extend(tensors.clone().map(|(name, _)| (name.clone(), json!(shard))));
        write_tensors(&path, tensors);
        let mut bytes = fs::read(&path).unwrap();
        let header_len = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        bytes.splice(8 + header_len..8 + header_len, vec![b' '; number]);
        bytes[..8].copy_from_slice(&((header_len + number) as u64).to_le_bytes());
        fs::write(path, bytes).unwrap();
    }
    let index = json!({ "weight_map": shard_of });
    fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    folder
}

/// With RoPE under the keys that transformers saves today, and the tied head stored.
fn saved_anew(name: &str) -> Draft {
    let mut draft = Draft::of(name);
    let mut rope = draft.config["rope_scaling"].take();
    rope["rope_theta"] = draft.config["rope_theta"].take();
    draft.config["rope_parameters"] = rope;
    draft.tensors.insert("lm_head.weight".into(), draft.tensors["model.embed_tokens.weight"].clone());
    draft
}
