//! Against ffmpeg, soxr and transformers, through `tools/oracle_sound.py`. `--nocapture` shows the errors.

use std::collections::BTreeMap;
use std::fs;

use half::f16;
use pewter_testing::fixture;
use safetensors::{Dtype, SafeTensors};

use super::*;

const ANY_LENGTH: f64 = f64::INFINITY;
/// One in so many of Whisper's frames is kept.
const FRAME_STEP: usize = 37;

fn bytes(name: &str) -> Vec<u8> {
    fs::read(fixture("sound").join(name)).unwrap()
}

fn file(name: &str) -> Sound {
    Sound::from_file(&fixture("sound").join(name)).unwrap()
}

fn decode(bytes: &[u8]) -> Result<Vec<f32>> {
    Sound::from_bytes("it", bytes).samples(ANY_LENGTH)
}

fn references(name: &str) -> BTreeMap<String, Vec<f32>> {
    let bytes = bytes(name);
    let values = |dtype: Dtype, data: &[u8]| match dtype {
        Dtype::F16 => data.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).into()).collect(),
        _ => data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    };
    let file = SafeTensors::deserialize(&bytes).unwrap();
    file.iter().map(|(name, tensor)| (name.into(), values(tensor.dtype(), tensor.data()))).collect()
}

#[track_caller]
fn assert_near(name: &str, actual: &[f32], expected: &[f32], limit: f32) {
    assert_eq!(actual.len(), expected.len(), "{name}");
    let squared_error: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    let error = (squared_error / expected.iter().map(|e| e * e).sum::<f32>()).sqrt();
    println!("{name:24} relative L2 {error:.5}");
    assert!(error <= limit, "{name}: {error}");
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, part: &str) {
    let message = result.err().expect("it should be refused").0;
    assert!(message.contains(part), "{message:?} should mention {part:?}");
}

/// Of one channel of floats, with a header that states `stated_bytes` of them.
fn wav(rate: u32, samples: &[f32], stated_bytes: u32) -> Vec<u8> {
    let format = [16, 3 | 1 << 16, rate, 4 * rate, 4 | 32 << 16].map(u32::to_le_bytes).concat();
    let (whole, data) = (stated_bytes.saturating_add(36).to_le_bytes(), stated_bytes.to_le_bytes());
    let header = [b"RIFF", &whole[..], b"WAVEfmt ", &format, b"data", &data].concat();
    header.into_iter().chain(samples.iter().flat_map(|sample| sample.to_le_bytes())).collect()
}

fn whole_wav(rate: u32, samples: &[f32]) -> Vec<u8> {
    wav(rate, samples, 4 * samples.len() as u32)
}

/// A shift of one sample, or a filter that lets the sweep fold back, costs over 0.3.
#[test]
fn every_format_gives_the_samples_of_ffmpeg_and_soxr() {
    let references = references("samples.bin");
    assert_eq!(references.len(), fixture("sound/formats").read_dir().unwrap().count());
    for (name, expected) in references {
        assert_near(&name, &decode(&bytes(&format!("formats/{name}"))).unwrap(), &expected, 0.003);
    }
}

#[test]
fn a_tone_keeps_its_level_and_phase_at_any_rate_unless_it_is_too_high() {
    for rate in [1000, 7999, 16_001, 44_100, 192_000, 768_000] {
        let tone = |hertz: f64, rate: u32| {
            let sample =
                move |at: u32| (std::f64::consts::TAU * hertz * f64::from(at) / f64::from(rate)).sin();
            Vec::from_iter((0..3 * rate).map(|at| sample(at) as f32))
        };
        // Away from the ends, where the tone starts and stops at once.
        let middle = 2000..46_000;
        let heard =
            |hertz: f64| decode(&whole_wav(rate, &tone(hertz, rate))).unwrap()[middle.clone()].to_vec();
        assert_near(&format!("{rate} Hz"), &heard(440.0), &tone(440.0, RATE)[middle.clone()], 1e-4);
        assert!(rate < 44_100 || heard(8100.0).iter().all(|sample| sample.abs() < 1e-5), "{rate}");
    }
}

#[test]
fn whispers_features_are_those_of_transformers() {
    let references = references("features.bin");
    for (name, bins) in [("short.mp3", 80), ("german.ogg", 128), ("long.mp3", 80)] {
        let mut features = WhisperFeatures::survey(&file(name), bins, ANY_LENGTH, || Result::Ok(())).unwrap();
        let frames = features.frames().max(WHISPER_FRAMES);
        // The second window starts within the first.
        let second =
            frames.min(WHISPER_FRAMES + 2000) - WHISPER_FRAMES + usize::from(frames > WHISPER_FRAMES);
        let windows = [0, second].map(|first| features.window(first).unwrap().unwrap());
        let frame = |frame: usize| {
            let (window, at) =
                if frame < second { (&windows[0], frame) } else { (&windows[1], frame - second) };
            window[at..].iter().step_by(WHISPER_FRAMES).copied()
        };
        let kept = Vec::from_iter((0..frames).step_by(FRAME_STEP).chain([frames - 1]).flat_map(frame));
        assert_near(name, &kept, &references[&format!("whisper {name}")], 0.003);
        assert!(second == 0 || frame(frames).all(|value| value == 0.0));
    }
}

#[test]
fn gemmas_features_are_those_of_transformers() {
    let references = references("features.bin");
    for name in ["formats/s16.wav", "formats/f64.wav"] {
        let features = gemma4_features(&file(name).samples(ANY_LENGTH).unwrap());
        assert_near(name, &features, &references[&format!("gemma4 {name}")], 0.003);
    }
    assert_eq!([160, 161, 320, 321, 480_000].map(gemma4_frames), [0, 1, 1, 2, 2999]);
}

#[test]
fn a_window_of_silence_is_known() {
    let mut samples = vec![0.0; 31 * RATE as usize];
    samples.extend([0.5; 4000]);
    let sound = Sound::from_bytes("it", whole_wav(RATE, &samples));
    let mut features = WhisperFeatures::survey(&sound, 80, ANY_LENGTH, || Result::Ok(())).unwrap();
    assert_eq!([0, 3000].map(|first| features.window(first).unwrap().is_some()), [false, true]);
}

#[test]
fn length_is_limited_by_the_header_and_again_while_decoding() {
    for name in ["short.mp3", "german.ogg", "hello.flac"] {
        assert_refused(file(name).check(1.0), " s: this model takes at most 1 s");
    }
    assert_refused(file("formats/aac.m4a").check(0.1), "lasts 0.4 s");
    assert_refused(
        Sound::from_bytes("it", wav(1000, &[0.0], 400_000_000)).check(86_400.0),
        "lasts 27.8 hours",
    );
    // As written to a pipe, by espeak-ng and by ffmpeg.
    for stated in [0x7fff_f000, u32::MAX] {
        let piped = Sound::from_bytes("it", wav(RATE, &[0.1; 32_000], stated));
        piped.check(1.0).unwrap();
        assert_refused(piped.samples(1.0), "lasts too long");
        assert_eq!(piped.samples(2.0).unwrap(), [0.1; 32_000]);
    }
}

#[test]
fn files_that_were_joined_are_heard_to_the_end() {
    for (first, second) in
        [("formats/stereo.mp3", "short.mp3"), ("short.mp3", "long.mp3"), ("formats/vorbis.ogg", "german.ogg")]
    {
        let apart = [first, second].map(|name| decode(&bytes(name)).unwrap().len());
        let joined = decode(&[bytes(first), bytes(second)].concat()).unwrap().len();
        // The second MP3 keeps its padding.
        assert!(joined.abs_diff(apart[0] + apart[1]) < 2400, "{first} and {second}: {joined} for {apart:?}");
    }
}

#[test]
fn a_large_picture_in_a_tag_is_passed_over() {
    let (plain, picture) = (bytes("formats/stereo.mp3"), bytes("long.mp3").repeat(13));
    let size = [21, 14, 7, 0].map(|shift| (picture.len() >> shift) as u8 & 0x7f);
    let tagged = [b"ID3\x04\0\0", &size[..], &picture, &plain].concat();
    assert_eq!(decode(&tagged).unwrap(), decode(&plain).unwrap());
}

#[test]
fn what_cannot_be_heard_is_refused_with_its_cause() {
    assert_refused(
        decode(&bytes("dolby.m4a")),
        "it holds Dolby Digital, which cannot be decoded; convert it",
    );
    for other in [&b""[..], b"Hello", b"<!DOCTYPE html><html></html>", &bytes("transcripts.json")] {
        assert_refused(decode(other), "it is not a recording");
    }
    assert_refused(decode(&whole_wav(RATE, &[])), "it holds no sound");
    assert_refused(decode(&whole_wav(RATE, &[0.0, f32::NAN])), "no numbers");
    assert_refused(decode(&whole_wav(1, &[0.0])), "it has 1 samples a second");
    assert_refused(decode(&bytes("formats/aac.m4a")[..2000]), "cannot decode it");
    assert_refused(Sound::from_file(&fixture("sound/missing.wav")), "cannot read");
    assert_refused(Sound::from_file(&fixture("sound")), "cannot read");
}

#[test]
fn damage_gives_sound_or_an_error() {
    for entry in fixture("sound/formats").read_dir().unwrap() {
        let whole = fs::read(entry.unwrap().path()).unwrap();
        let len = whole.len();
        // Headers lie at either end.
        for at in (0..60).chain((0..40).map(|step| len - 1 - 19 * step)).chain([len / 2]) {
            let mut damaged = whole.clone();
            damaged[at] = if damaged[at] == 0 { 0xff } else { 0 };
            for bytes in [&damaged[..], &whole[..at]] {
                let samples = Sound::from_bytes("it", bytes).samples(2.0).unwrap_or_default();
                assert!(samples.len() < 40_000 && samples.iter().all(|sample| sample.is_finite()));
            }
        }
    }
}

#[test]
fn a_rate_that_keeps_changing_is_refused() {
    let joined = [bytes("formats/vorbis.ogg"), bytes("formats/voice.opus")].concat();
    assert!(decode(&joined.repeat(2)).is_ok());
    assert_refused(decode(&joined.repeat(20)), "its rate changes more than once a second");
}
