//! Telling what a model's files hold.

use std::collections::BTreeSet;
use std::fs;

use pewter_models::registry::{LANGUAGE_MODELS, architecture_of};
use pewter_models::{ModelKind, identify, open};
use pewter_testing::{fixture, image_model};

#[test]
fn every_kind_is_identified_in_each_of_its_forms() {
    let folder = tempfile::TempDir::new().unwrap();
    let ggml = folder.path().join("ggml-base.bin");
    fs::write(&ggml, b"lmgg and its sizes").unwrap();
    for (path, kind) in [
        (fixture("llama"), ModelKind::Text),
        (fixture("gguf/llama.gguf"), ModelKind::Text),
        (fixture("ollama/manifests/registry.ollama.ai/library/gemma4/latest"), ModelKind::Text),
        (fixture("whisper"), ModelKind::Speech),
        (ggml, ModelKind::Speech),
        (image_model("flux2-klein"), ModelKind::Generator),
        (image_model("flux2-klein-single"), ModelKind::Generator),
        (fixture("images/pickles"), ModelKind::Upscaler),
    ] {
        assert_eq!(identify(&path).unwrap(), kind, "{}", path.display());
    }
}

#[test]
fn no_name_belongs_to_two_architectures() {
    let mut seen = BTreeSet::new();
    for architecture in LANGUAGE_MODELS {
        let mark = architecture.exceptions.gguf_mark.map(|_| architecture.name());
        let in_json = architecture.model_types.iter().map(|name| ("JSON", name, None));
        for name in in_json.chain(architecture.gguf_names.iter().map(|name| ("GGUF", name, mark))) {
            assert!(seen.insert(name), "{name:?}");
        }
    }
}

#[test]
fn the_ggufs_that_call_themselves_llama_are_told_apart() {
    for (file, name) in [
        ("gguf/llama.gguf", "llama"),
        ("gguf/idefics3/idefics3-q8_0.gguf", "idefics3"),
        ("families/mixtral.gguf", "mixtral"),
    ] {
        assert_eq!(architecture_of(&open(&fixture(file)).unwrap()).unwrap().name(), name);
    }
}

#[test]
fn a_refusal_names_the_nearest_architecture_that_runs() {
    for (name, nearest) in
        [("gemma3n", Some("gemma3")), ("qwen3_omni_moe", Some("qwen3_moe")), ("gptj", None)]
    {
        let mut draft = crate::draft::Draft::of("llama");
        draft.config["model_type"] = name.into();
        let message = architecture_of(&open(draft.write().path()).unwrap()).err().unwrap().to_string();
        let named =
            message.split_once("the nearest that runs is ").and_then(|(_, rest)| rest.split(';').next());
        assert_eq!(named, nearest, "{message}");
    }
}
