//! Whisper, and prompts with sound, against transformers through `tools/oracle_sound.py`.

use std::path::Path;

use pewter_engine::{Attachment, MediaKind, Prompt, Request};
use pewter_formats::{Checkpoint, Fields};
use pewter_media::sound::{Sound, WhisperFeatures};
use pewter_models::eager::Loader;
use pewter_models::whisper::{Config, Whisper};
use pewter_runtime::{Tier, tensor};
use pewter_testing::fixture;
use serde_json::json;

use crate::Device;
use crate::pictures::{attach, copy_of, edit_json, gguf};
use crate::reference::Reference;

const QUESTION: &str = "What is said in these two recordings?";

fn recording(name: &str) -> Attachment {
    Attachment { kind: MediaKind::Sound, ..attach(&fixture("sound").join(name)) }
}

fn ask(recordings: &[Attachment]) -> Request {
    let mut request = crate::pictures::ask(recordings, QUESTION);
    if let Prompt::Chat(chat) = &mut request.prompt {
        (0..recordings.len()).for_each(|index| chat.messages[0]["content"][index] = json!({"type": "audio"}));
    }
    request
}

impl Device {
    fn check_gemma(&self, path: &Path, reference: &str, failures: &mut Vec<String>) {
        let recordings = [recording("hello.flac"), recording("formats/s16.wav")];
        let others = [ask(&recordings[1..]), ask(&[])];
        self.check_attached(path, &format!("{reference}-sound"), &ask(&recordings), (others, 40), failures);
    }

    fn check_whisper(&self, failures: &mut Vec<String>) {
        let checkpoint = Checkpoint::open(&fixture("whisper")).unwrap();
        let config = Config::new(Fields::new("config.json", checkpoint.json().unwrap()).unwrap()).unwrap();
        let device = tensor::open_with(&self.options, None).unwrap();
        let whisper =
            Whisper::load(config, &Loader { device: &device, weights: checkpoint.weights_as_named() })
                .unwrap();
        let sound = Sound::from_file(&fixture("sound/short.mp3")).unwrap();
        let go_on = || pewter_media::Result::Ok(());
        let (mut features, ..) = WhisperFeatures::survey(&sound, config.bins, 30.0, go_on).unwrap();
        let heard = features.window(0..features.frames(), go_on).unwrap();
        let mut window = whisper.listen(&heard, &mut || false).unwrap().unwrap();
        let expected = Reference::read("whisper");
        let tokens = &expected.tokens;
        let one_by_one = Vec::from_iter(tokens.iter().flat_map(|&token| window.feed(&[token]).unwrap()));
        let at_once = Vec::from_iter((1..=tokens.len()).flat_map(|len| {
            window.rewind();
            window.feed(&tokens[..len]).unwrap()
        }));
        for (manner, logits) in [("token by token", one_by_one), ("all at once", at_once)] {
            let errors = expected.compare(&logits, config.vocabulary);
            let line = format!("{:8} {:34} {manner:14} {errors}", self.label, "whisper");
            println!("{line}");
            failures.extend((!errors.are_within_limits(false)).then_some(line));
        }
    }

    fn check_all_sound(&self) {
        let mut failures = Vec::new();
        if self.runs(Tier::Subgroup) {
            self.check_whisper(&mut failures);
        }
        // The tier in which other tests have compiled Gemma's language model.
        if self.runs(Tier::Matrix) {
            self.check_gemma(&fixture("gemma4"), "gemma4", &mut failures);
            self.check_gemma(&gguf("gemma4"), "gemma4", &mut failures);
        }
        if !self.is_software {
            self.check_gemma(&fixture("mlx/gemma4"), "mlx-gemma4", &mut failures);
        }
        assert!(failures.is_empty(), "outside the limits:\n{}", failures.join("\n"));
    }
}

#[test]
fn cpu() {
    Device::cpu().check_all_sound();
}

#[test]
fn gpu_portable() {
    Device::gpu(Tier::Portable).inspect(Device::check_all_sound);
}

#[test]
fn gpu_subgroup() {
    Device::gpu(Tier::Subgroup).inspect(Device::check_all_sound);
}

#[test]
fn gpu_matrix() {
    Device::gpu(Tier::Matrix).inspect(Device::check_all_sound);
}

#[test]
fn gemma_refuses_what_it_would_hear_wrongly() {
    let refusal = |path: &Path, name: &str| {
        Device::cpu()
            .load(path)
            .generate(&ask(&[recording(name)]))
            .err()
            .expect("it should be refused")
            .to_string()
    };
    let too_long = refusal(&fixture("gemma4"), "long.mp3");
    assert!(too_long.contains("long.mp3 lasts 42.4 s: this model takes at most 30 s"), "{too_long}");
    for (file, pointer) in [
        ("config.json", "/audio_config/attention_context_right"),
        ("processor_config.json", "/feature_extractor/preemphasis"),
    ] {
        let folder = copy_of(&fixture("gemma4"));
        edit_json(&folder.path().join(file), |json| *json.pointer_mut(pointer).unwrap() = 1.into());
        let message = refusal(folder.path(), "hello.flac");
        assert!(
            message.contains(&format!("{} is 1 and not 0", pointer.rsplit('/').next().unwrap())),
            "{message}"
        );
    }
}
