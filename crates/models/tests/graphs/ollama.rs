//! Models in Ollama's store. The fixture is Ollama's own work: see `tools/reference/oracle_ollama.py`.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use pewter_formats::{Checkpoint, GenerationDefaults, Result};
use pewter_models::LanguageModel;
use pewter_models::text::qwen3_5::Qwen3_5;
use pewter_models::tower::{Modality, TowerSource};
use pewter_testing::fixture;
use serde_json::json;
use tempfile::TempDir;

use crate::assert_refused;
use crate::writer::Writer;

fn created(name: &str) -> Checkpoint {
    Checkpoint::open(&fixture("ollama/manifests/registry.ollama.ai/library").join(name).join("latest"))
        .unwrap()
}

struct Store(TempDir);

impl Store {
    fn with(layers: &[(&str, &[u8])]) -> Self {
        let store = Self(TempDir::new().unwrap());
        ["blobs", "manifests"].iter().for_each(|name| fs::create_dir(store.0.path().join(name)).unwrap());
        let layers = layers.iter().enumerate().map(|(index, (kind, bytes))| {
            fs::write(store.blob(index), bytes).unwrap();
            let kind = format!("application/vnd.ollama.image.{kind}");
            json!({ "mediaType": kind, "digest": format!("sha256:{index:064}"), "size": bytes.len() })
        });
        let manifest = json!({ "layers": Vec::from_iter(layers) });
        fs::write(store.0.path().join("manifests/latest"), manifest.to_string()).unwrap();
        store
    }

    fn blob(&self, index: usize) -> PathBuf {
        self.0.path().join(format!("blobs/sha256-{index:064}"))
    }

    fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(&self.0.path().join("manifests/latest"))
    }
}

fn gguf(name: &str) -> Vec<u8> {
    fs::read(fixture("gguf").join(name)).unwrap()
}

#[test]
fn ollamas_files_have_the_settings_of_llama_cpps() {
    for family in ["qwen3_5", "gemma4"] {
        let usual = Checkpoint::open(&fixture(&format!("gguf/{family}/{family}-q8_0.gguf"))).unwrap();
        let read = |checkpoint: &Checkpoint| format!("{:?}", LanguageModel::read(checkpoint).unwrap());
        assert_eq!(read(&created(family)), read(&usual), "{family}");
    }
    let key = "qwen35.ssm.v_head_reordered\x07\0\0\0".as_bytes();
    let mut bytes = fs::read(&created("qwen3_5").summary().files[0].0).unwrap();
    let flag = bytes.windows(key.len()).position(|text| text == key).unwrap() + key.len();
    bytes[flag] = 0;
    let model = LanguageModel::read(&Store::with(&[("model", &bytes)]).open().unwrap()).unwrap();
    assert!(!model.settings::<Qwen3_5>().unwrap().tiled_heads);
}

#[test]
fn a_modelfiles_settings_are_the_defaults() {
    let tuned = created("tuned");
    let expected = GenerationDefaults {
        temperature: Some(0.25),
        repeat_penalty: Some(1.5),
        repeat_window: Some(64),
        seed: Some(7),
        max_tokens: Some(5),
        stop: vec!["<|im_start|>".into(), "User:".into()],
        system: Some("You are a ferry's\npurser.".into()),
        messages: vec![("user".into(), "Is it late?".into()), ("assistant".into(), "Never.".into())],
        // These two are its base model's.
        top_k: Some(20),
        presence_penalty: Some(1.5),
        // The first stop string is the control token 1.
        end_tokens: vec![0, 1, 2],
        ..GenerationDefaults::default()
    };
    assert_eq!(tuned.generation_defaults().unwrap(), expected);
    assert_eq!(tuned.preferred_context().unwrap(), Some(512));
    assert_eq!(created("qwen3_5").preferred_context().unwrap(), None);
}

#[test]
fn parameters_prevail_over_the_files_own_and_may_switch_things_off() {
    let model =
        Writer::model("llama").f32("general.sampling.temp", 0.5).f32("general.sampling.top_p", 0.5).bytes();
    let defaults = |parameters: serde_json::Value| {
        Store::with(&[("model", &model), ("params", parameters.to_string().as_bytes())])
            .open()?
            .generation_defaults()
    };
    let off = json!({
        "temperature": 0, "seed": -1, "num_predict": -1, "repeat_penalty": 2, "repeat_last_n": -1,
        "typical_p": 1, "mirostat": 0, "num_gpu": 99,
    });
    let expected = GenerationDefaults {
        temperature: Some(0.0),
        top_p: Some(0.5),
        repeat_penalty: Some(2.0),
        ..Default::default()
    };
    assert_eq!(defaults(off).unwrap(), expected);
    assert_eq!(
        defaults(json!({ "repeat_penalty": 2, "repeat_last_n": 0 })).unwrap().repeat_penalty,
        Some(1.0)
    );
    for (key, value) in [("typical_p", json!(0.5)), ("mirostat", json!(2)), ("top_k", json!("many"))] {
        assert_refused(defaults(json!({ key: value })), &["latest", key]);
    }
}

#[test]
fn a_layer_that_cannot_be_applied_is_refused_by_name() {
    let model = Writer::model("llama").bytes();
    let config =
        |kind: &str| LanguageModel::read(&Store::with(&[("model", &model), (kind, b"GGUF")]).open().unwrap());
    assert_refused(config("adapter"), &["LoRA adapter", "merge"]);
    assert_refused(config("steering"), &["\"steering\""]);
    assert!(config("license").is_ok() && config("draft").is_ok());
    assert_refused(Store::with(&[("tensor", b"x")]).open(), &["MLX", "GGUF tag"]);
    let pictured = br#"[{"role": "user", "content": "Look", "images": ["AAAA"]}]"#;
    assert_refused(Store::with(&[("model", &model), ("messages", pictured)]).open(), &["images"]);

    let store = Store::with(&[("model", &model), ("system", b"Be brief")]);
    fs::write(store.blob(1), "Be").unwrap();
    assert_refused(store.open(), &["the system layer", "cut short"]);
    fs::remove_file(store.blob(1)).unwrap();
    assert_refused(store.open(), &["the system layer", "missing"]);
}

#[test]
fn a_projector_layer_gives_the_towers_and_a_split_model_is_joined() {
    let [model, projector] =
        ["idefics3-q8_0", "mmproj-idefics3-f16"].map(|name| gguf(&format!("idefics3/{name}.gguf")));
    let sees = |layers: &[(&str, &[u8])]| {
        let store = Store::with(layers);
        let towers = TowerSource::find(&Arc::new(store.open().unwrap()), 96).unwrap();
        towers.is_some_and(|towers| towers.open(Modality::Vision).unwrap().is_some())
    };
    assert!(sees(&[("model", &model), ("projector", &projector)]) && !sees(&[("model", &model)]));

    let parts = [1, 2, 3].map(|number| gguf(&format!("qwen2-0000{number}-of-00003.gguf")));
    let layers = parts.each_ref().map(|part| ("model", &part[..]));
    assert_eq!(Store::with(&layers).open().unwrap().summary().tensors, 26);
    assert_refused(Store::with(&layers[..2]).open(), &["not file 1 of 2"]);
}
