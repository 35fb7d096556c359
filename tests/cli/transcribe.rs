//! Against transformers, through `tools/reference/oracle_sound.py`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;

use pewter::{ErrorKind, LoadOptions, Recording};
use pewter_testing::fixture;
use pewter_testing::hub::MockHub;
use serde_json::{Value, json};

use crate::downloads::online;
use crate::support::{Home, Run, all_cores, has_gpu};

fn sound(name: &str) -> PathBuf {
    fixture("sound").join(name)
}

fn cases(model: &str) -> Vec<Value> {
    let all: Vec<Value> = serde_json::from_slice(&std::fs::read(sound("transcripts.json")).unwrap()).unwrap();
    all.into_iter().filter(|case| case["model"] == model).collect()
}

/// The small model, with random weights, on the CPU.
fn small(home: &Home, arguments: &str) -> Command {
    let mut command = home.pewter(&format!("transcribe --device cpu -t 1 {arguments}"));
    command.env("PEWTER_MODEL", fixture("whisper"));
    command
}

fn check(model: &Path, device: &str, case: &Value) {
    let (home, options) = (Home::new(), &case["options"]);
    let mut command = home.pewter(&format!("transcribe --device {device}"));
    command.arg(sound(case["file"].as_str().unwrap())).arg("-m").arg(model);
    for name in ["language", "prompt"] {
        command.args(options[name].as_str().map(|value| format!("--{name}={value}")));
    }
    command.args(options.get("translate").map(|_| "--translate"));
    let mut actual = command.arg("--json").json();
    assert_eq!(actual["device"].as_str().unwrap().starts_with("cpu ("), device == "cpu");
    for segment in actual["segments"].as_array_mut().unwrap() {
        let time = |edge: &str| (segment[edge].as_f64().unwrap() * 1e4).round() / 1e4;
        *segment = json!({ "start": time("start"), "end": time("end"), "text": segment["text"] });
    }
    for key in ["text", "language", "duration", "segments"] {
        assert_eq!(actual[key], case[key], "{key} of {}", case["file"]);
    }
}

#[test]
fn whisper_tiny_writes_what_it_does_in_transformers() {
    let Some(model) = pewter_testing::data("whisper") else { return };
    let _cores = all_cores();
    cases("real").iter().for_each(|case| check(&model, "cpu", case));
}

/// The real model's JSON for a file, if that model is here.
fn heard(file: &Path, options: &str) -> Option<Value> {
    let model = pewter_testing::data("whisper")?;
    Some(
        Home::new()
            .pewter(&format!("transcribe --device cpu -t 1 --json {options} -m"))
            .arg(model)
            .arg(file)
            .json(),
    )
}

fn starts(transcript: &Value) -> Vec<f64> {
    transcript["segments"]
        .as_array()
        .unwrap()
        .iter()
        .map(|segment| segment["start"].as_f64().unwrap())
        .collect()
}

#[test]
fn a_loop_is_written_again_the_same_way_in_each_run() {
    let Some(transcript) = heard(&sound("laughter.flac"), "") else { return };
    let text = transcript["text"].as_str().unwrap().to_lowercase();
    assert!(text.len() < 150 && text.contains("joke") && text.contains("work"), "{text}");
    assert_eq!(heard(&sound("laughter.flac"), "").unwrap(), transcript);
}

#[test]
fn speech_that_whisper_takes_for_silence_is_written_in_every_format() {
    let Some(model) = pewter_testing::data("whisper") else { return };
    let (home, _cores) = (Home::new(), all_cores());
    for format in ["text", "srt"] {
        let mut command = home.pewter(&format!("transcribe --device cpu --format {format} -m"));
        let written = command.arg(&model).arg(sound("faint.flac")).ok().stdout;
        assert!(written.contains("on the table and close the window.\n"), "{written}");
    }
}

#[test]
fn music_gives_no_text_and_no_language() {
    let Some(music) = heard(&sound("music.mp3"), "") else { return };
    assert_eq!([&music["text"], &music["language"]], [&json!(""), &Value::Null]);
    // German follows 33 s of it.
    let intro = heard(&sound("intro.mp3"), "-l auto").unwrap();
    assert!(intro["language"] == "de" && (32.8..33.8).contains(&starts(&intro)[0]), "{intro}");
}

#[test]
fn cues_start_with_their_speech_however_faint_or_short() {
    let home = Home::new();
    let samples =
        |name: &str| pewter_media::sound::Sound::from_file(&sound(name)).unwrap().samples(9.0).unwrap();
    let mut all = vec![0.0; 40 * 16_000];
    for (name, second, level) in [("short.mp3", 14, 1.0), ("hello.flac", 34, 0.01)] {
        all[second * 16_000..].iter_mut().zip(samples(name)).for_each(|(sum, sample)| *sum = level * sample);
    }
    let format = [16, 3 | 1 << 16, 16_000, 64_000, 4 | 32 << 16].map(u32::to_le_bytes).concat();
    let data = Vec::from_iter(all.iter().flat_map(|sample| sample.to_le_bytes()));
    home.write("pauses.wav", [&b"RIFF\0\0\0\0WAVEfmt "[..], &format, b"data\0\0\0\0", &data].concat());
    let Some(transcript) = heard(&home.path("pauses.wav"), "") else { return };
    let is_on_time = matches!(starts(&transcript)[..], [13.7..14.2, 33.7..34.2]);
    assert!(is_on_time && transcript["text"].as_str().unwrap().ends_with("how are you?"), "{transcript}");
}

#[test]
#[ignore = "takes minutes on a software rasteriser"]
fn whisper_tiny_writes_the_same_on_a_gpu() {
    let Some(model) = pewter_testing::data("whisper").filter(|_| has_gpu()) else { return };
    cases("real").iter().for_each(|case| check(&model, "gpu", case));
}

#[test]
fn a_model_for_english_alone_writes_what_it_does_in_transformers() {
    cases("small").iter().for_each(|case| check(&fixture("whisper"), "cpu", case));
    let home = Home::new();
    small(&home, "--language English").arg(sound("hello.flac")).ok().says("language: english");
    for option in ["--language de", "--translate"] {
        small(&home, option).arg(sound("hello.flac")).fails(1, "knows only English");
    }
}

#[test]
fn subtitles_go_to_standard_output_or_a_file_of_their_extension() {
    let home = Home::new();
    home.write("talk.txt", std::fs::read(sound("long.mp3")).unwrap());
    let run = |options: &str| small(&home, &format!("talk.txt --prompt Bread {options}")).ok().stdout;
    let (srt, vtt) = (run("--format srt"), run("--format VTT"));
    assert!(srt.starts_with("1\n00:00:00,580 --> 00:00:12,780\n$\n\n2\n00:00:13,940 --> "), "{srt}");
    assert!(vtt.starts_with("WEBVTT\n\n00:00:00.580 --> 00:00:12.780\n$\n\n00:00:13.940 --> "), "{vtt}");
    assert_eq!(run("").lines().count(), cases("small")[1]["segments"].as_array().unwrap().len());
    for (name, expected) in [("out.SRT", srt), ("out.vtt", vtt), ("out.json", run("--json"))] {
        assert_eq!(run(&format!("-o {name}")), "");
        assert_eq!(std::fs::read_to_string(home.path(name)).unwrap(), expected);
    }
}

#[test]
fn a_recording_may_be_piped_cut_short_or_silent() {
    let (home, wav) = (Home::new(), std::fs::read(sound("formats/s32.wav")).unwrap());
    let from_file = small(&home, "--json").arg(sound("formats/s32.wav")).json();
    assert_eq!(small(&home, "- --json").run_with_input(&wav).json(), from_file);
    home.write("cut.mp3", &std::fs::read(sound("long.mp3")).unwrap()[..40_000]);
    small(&home, "cut.mp3 -o part.srt")
        .fails(1, "cut.mp3 is cut short: it should last 42.4 s, but has only 9.9 s");
    assert!(std::fs::read_to_string(home.path("part.srt")).unwrap().starts_with("1\n00:00:0"));
    let samples = wav.windows(4).position(|word| word == b"data").unwrap() + 8;
    let silence = [&wav[..samples], &vec![0; wav.len() - samples]].concat();
    let ran = small(&home, "- --format vtt").run_with_input(&silence).ok().says("no speech was found");
    assert_eq!(ran.stdout, "WEBVTT\n\n");
}

#[test]
fn wrong_input_is_refused_before_a_model_is_sought_and_leaves_the_output_alone() {
    let home = Home::new();
    home.write("talk.flac", std::fs::read(sound("hello.flac")).unwrap());
    home.write("out", "earlier");
    for (arguments, status, message) in [
        ("missing.wav -o out", 1, "cannot read missing.wav"),
        ("out", 1, "out is not a recording"),
        ("talk.flac -o missing/out", 1, "cannot write missing/out"),
        ("talk.flac -o ./talk.flac", 2, "the recording itself"),
        ("talk.flac --temp -1", 2, "the temperature is -1"),
        ("talk.flac --track 2", 1, "talk.flac has no sound track 2"),
        ("talk.flac --format doc", 2, "--format"),
        ("talk.flac -o out", 1, "HF_HUB_OFFLINE"),
    ] {
        home.pewter(&format!("transcribe -m some/model {arguments}")).fails(status, message);
    }
    assert_eq!((home.names().len(), std::fs::read(home.path("out")).unwrap()), (2, b"earlier".into()));
    if let Some(model) = pewter_testing::data("whisper") {
        let mut command = home.pewter("transcribe talk.flac --device cpu --language elvish -m");
        command.arg(model).fails(1, "no language \"elvish\"; use one of af, am,");
    }
}

#[test]
fn each_kind_of_model_names_the_command_for_it() {
    let home = Home::new();
    home.pewter("transcribe").arg(sound("hello.flac")).fails(1, "is not a Whisper model");
    for command in ["generate hi", "embed", "bench", "logits --tokens 1 -o out"] {
        home.pewter(command).env("PEWTER_MODEL", fixture("whisper")).fails(1, "use `pewter transcribe`");
    }
}

#[test]
fn a_file_of_whisper_cpp_is_refused_with_the_name_of_its_model() {
    let home = Home::new();
    for (sizes, name) in [
        ([51_864, 1500, 512, 8, 6, 448, 512, 8, 6, 80], "`-m openai/whisper-base.en`"),
        ([51_866, 1500, 1280, 20, 32, 448, 1280, 20, 4, 128], "`-m openai/whisper-large-v3-turbo`"),
    ] {
        home.write("ggml.bin", [&b"lmgg"[..], sizes.map(u32::to_le_bytes).as_flattened()].concat());
        home.pewter("transcribe -m ggml.bin").arg(sound("hello.flac")).fails(1, name);
    }
}

#[test]
fn it_is_pulled_listed_and_described() {
    let (home, hub) = (Home::new(), MockHub::start());
    hub.publish_folder("org/whisper", &fixture("whisper"));
    online(&home, &hub, "pull org/whisper").ok();
    assert_eq!(home.pewter("list --json").json()[0]["runs"], true);
    let info = home.pewter("info org/whisper --json").json();
    assert_eq!(
        [&info["architecture"], &info["runs"], &info["takes"]],
        [&json!("whisper"), &json!(true), &json!(["sound"])]
    );
    // Keys and values of two layers in f16: whole pages for the text, and for the sound in each of two slots.
    assert_eq!(info["memory"]["kv_cache_bytes"], 2 * 2 * (64 + 2 * 1536) * 64 * 2);
    assert!(home.pewter("info org/whisper").ok().stdout.contains("pewter transcribe"));
    let pulled = small(&home, "-m org/whisper").arg(sound("short.mp3")).ok();
    assert_eq!(pulled.stdout.trim(), cases("small")[0]["text"]);
}

#[test]
fn the_library_writes_the_same_and_can_be_cancelled() {
    let (case, options) = (&cases("small")[1], LoadOptions::new().device("cpu").threads(1));
    let whisper = options.load_transcriber(fixture("whisper")).unwrap();
    let (recording, mut shares) = (Recording::from_file(sound("long.mp3")).prompt("Bread"), Vec::new());
    let watch = |share: f64| {
        shares.push(share);
        ControlFlow::Continue(())
    };
    let transcript = whisper.transcribe_with(&recording, watch).unwrap();
    assert_eq!((json!(transcript.text), transcript.language.as_deref()), (case["text"].clone(), Some("en")));
    assert_eq!(json!(transcript.segments[1].start), case["segments"][1]["start"]);
    assert!(
        shares.is_sorted()
            && shares.ends_with(&[1.0])
            && shares.iter().any(|share| (0.1..0.9).contains(share))
    );

    let halfway = |share: f64| if share > 0.0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert_eq!(whisper.transcribe_with(&recording, halfway).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(
        whisper.transcribe(&Recording::from_bytes(*b"text")).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert_eq!(options.load_transcriber(fixture("llama")).unwrap_err().kind(), ErrorKind::Model);
}

#[cfg(unix)]
#[test]
fn memory_does_not_grow_with_the_recording() {
    let (home, wav) = (Home::new(), std::fs::read(sound("formats/u8.wav")).unwrap());
    let samples = wav.windows(4).position(|word| word == b"data").unwrap() + 8;
    // Silence follows, so that the model has little to do. The header leaves the length open.
    let peak = |minutes: usize| {
        let mut long = [&wav[..], &vec![128; minutes * 60 * 11_025]].concat();
        long[4..8].fill(0xff);
        long[samples - 4..samples].fill(0xff);
        home.write("long.wav", long);
        crate::process::peak_memory(&mut small(&home, "long.wav"))
    };
    // The samples of the 10 minutes would take 38 MB, and their features 31 MB.
    let (short, long) = (peak(1), peak(11));
    assert!(long < short + 10_000_000, "{short} and {long}");
}
