//! Whisper, and prompts with sound, against transformers through `tools/reference/oracle_sound.py`.

use std::ops::ControlFlow;
use std::path::Path;

use pewter_engine::speech::{TranscribeOptions, Transcriber};
use pewter_engine::{Attachment, LoadOptions, MediaKind, Prompt, Request};
use pewter_graph::blocks::Random;
use pewter_media::sound::{Sound, WhisperFeatures};
use pewter_runtime::Tier;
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
        let options = LoadOptions { runtime: self.options.clone(), ..LoadOptions::default() };
        let whisper = Transcriber::load(&fixture("whisper"), &options, None).unwrap();
        let sound = Sound::from_file(&fixture("sound/short.mp3")).unwrap();
        let go_on = || pewter_media::Result::Ok(());
        let (mut features, ..) = WhisperFeatures::survey(&sound, 128, 30.0, go_on).unwrap();
        let heard = features.window(0..features.frames(), go_on).unwrap();
        let mut window = whisper.listen(&heard, &mut || false).unwrap();
        let expected = Reference::read("whisper");
        let tokens = &expected.tokens;
        let one_by_one =
            Vec::from_iter((1..=tokens.len()).flat_map(|len| window.logits_after(&tokens[..len]).unwrap()));
        let at_once = Vec::from_iter((1..=tokens.len()).flat_map(|len| {
            // So that nothing of the last prompt can be kept.
            window.logits_after(&[tokens[0] + 1]).unwrap();
            window.logits_after(&tokens[..len]).unwrap()
        }));
        for (manner, logits) in [("token by token", one_by_one), ("all at once", at_once)] {
            let errors = expected.compare(&logits, logits.len() / tokens.len());
            let line = format!("{:8} {:34} {manner:14} {errors}", self.label, "whisper");
            println!("{line}");
            failures.extend((!errors.are_within_limits(false)).then_some(line));
        }
    }

    fn check_all_sound(&self) {
        let mut failures = Vec::new();
        if self.runs_in(Tier::Subgroup) {
            self.check_whisper(&mut failures);
        }
        if self.runs("gemma4") {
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

/// With two slots, the third window takes that of the second, whose source is then stored again.
#[test]
fn windows_that_give_way_to_one_another_keep_their_logits() {
    let options =
        LoadOptions { runtime: Device::cpu().options, most_slots: Some(2), ..LoadOptions::default() };
    let whisper = Transcriber::load(&fixture("whisper"), &options, None).unwrap();
    let listen = |seed: u64| whisper.listen(&Random(seed).numbers(128 * 3000, 1.0), &mut || false).unwrap();
    let prompts: [&[u32]; 3] = [&[257], &[257, 5, 6], &[9, 5]];
    let alone = [0, 1, 2].map(|seed| {
        let mut window = listen(seed);
        prompts.map(|prompt| window.logits_after(prompt).unwrap())
    });
    assert_ne!(alone[0], alone[1]);
    let mut windows = [0, 1, 2].map(listen);
    for (turn, prompt) in prompts.into_iter().enumerate() {
        for (window, alone) in windows.iter_mut().zip(&alone) {
            assert!(window.logits_after(prompt).unwrap() == alone[turn], "turn {turn}");
        }
    }
    assert_eq!(whisper.stats().slots_in_use, 2);
}

#[test]
fn transcriptions_at_once_are_what_each_is_alone() {
    let options =
        LoadOptions { runtime: Device::cpu().options, most_slots: Some(2), ..LoadOptions::default() };
    let whisper = Transcriber::load(&fixture("whisper"), &options, None).unwrap();
    let transcribe = |name: &str| {
        let sound = Sound::from_file(&fixture("sound").join(name)).unwrap();
        let transcript =
            whisper.transcribe(&sound, &TranscribeOptions::default(), &mut |_| ControlFlow::Continue(()));
        Vec::from_iter(transcript.unwrap().segments.into_iter().map(|segment| segment.tokens))
    };
    let names = ["short.mp3", "hello.flac", "long.mp3"];
    let alone = names.map(transcribe);
    assert!(alone.iter().any(|segments| !segments.is_empty()));
    let at_once = std::thread::scope(|scope| {
        names.map(|name| scope.spawn(move || transcribe(name))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(at_once, alone);
    assert_eq!(whisper.stats().slots_in_use, 0);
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
        let setting = format!("{file} asks for \"{}\": 1", pointer.rsplit('/').next().unwrap());
        assert!(message.contains(&setting) && message.contains("in which it is 0"), "{message}");
    }
}
