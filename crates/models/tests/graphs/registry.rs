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
        let token = architecture.exceptions.gguf_token;
        let in_json = architecture.model_types.iter().map(|name| ("JSON", name, None));
        for name in in_json.chain(architecture.gguf_names.iter().map(|name| ("GGUF", name, token))) {
            assert!(seen.insert(name), "{name:?}");
        }
    }
}

#[test]
fn a_token_tells_the_gguf_of_smolvlm_from_a_llamas() {
    for (file, name) in [("llama.gguf", "llama"), ("idefics3/idefics3-q8_0.gguf", "idefics3")] {
        assert_eq!(architecture_of(&open(&fixture("gguf").join(file)).unwrap()).unwrap().name(), name);
    }
}
