//! The files that Ollama's converter wrote (see `tools/reference/oracle_ollama.py`), with their towers.

use std::path::PathBuf;

use pewter_engine::{LoadOptions, TextModel, TextOptions};
use pewter_testing::fixture;

use crate::Device;
use crate::pictures::{ask, blank};

pub fn manifest(name: &str) -> PathBuf {
    fixture("ollama/manifests/registry.ollama.ai/library").join(name).join("latest")
}

fn load(name: &str, options: LoadOptions) -> TextModel {
    let options = LoadOptions { runtime: Device::cpu().options, ..options };
    TextModel::load(&manifest(name), &options, &TextOptions::default()).unwrap()
}

#[test]
fn a_modelfiles_context_is_the_default() {
    let context = |name: &str, given: usize| {
        load(name, LoadOptions { context: given.try_into().ok(), ..Default::default() }).engine().context()
    };
    assert_eq!([context("tuned", 0), context("tuned", 1024), context("qwen3_5", 0)], [512, 1024, 4096]);
}

#[test]
fn without_a_template_the_families_chat_reason_and_call_tools() {
    for family in ["qwen3_5", "gemma4"] {
        let model = load(family, LoadOptions::default());
        let able = model.capabilities();
        assert!(able.chat && able.native_tools && able.reasoning && able.pictures, "{family}: {able:?}");
        assert_eq!(able.sound, family == "gemma4");
        assert!(model.generate(&ask(&[blank(64, 64)], "Hi")).unwrap().all(|piece| piece.is_ok()));
    }
}
