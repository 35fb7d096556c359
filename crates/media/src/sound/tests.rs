//! Against ffmpeg, soxr and transformers, through `tools/reference/oracle_sound.py`. `--nocapture` shows the errors.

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

fn go_on() -> Result<()> {
    Ok(())
}

/// As Whisper gets them: with the silence before a late track, and with what is missing.
fn timeline(sound: &Sound) -> (Vec<f32>, Option<Error>) {
    let (mut decoder, mut samples) = (decode::Decoder::open(sound, ANY_LENGTH, true).unwrap(), Vec::new());
    while decoder.read(&mut samples).unwrap() {}
    (samples, decoder.loss())
}

/// A character for each half second: whether its middle is loud.
fn chart(samples: &[f32]) -> String {
    let is_loud = |half: &[f32]| half[3500..4500].iter().any(|sample| sample.abs() > 0.05);
    samples.chunks_exact(8000).map(|half| if is_loud(half) { '#' } else { '.' }).collect()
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
        let (mut features, ..) = WhisperFeatures::survey(&file(name), bins, ANY_LENGTH, go_on).unwrap();
        let frames = features.frames().max(WHISPER_FRAMES);
        // The second window starts within the first.
        let second =
            frames.min(WHISPER_FRAMES + 2000) - WHISPER_FRAMES + usize::from(frames > WHISPER_FRAMES);
        let windows = [0, second].map(|first| features.window(first..first + WHISPER_FRAMES, go_on).unwrap());
        let frame = |frame: usize| {
            let (window, at) =
                if frame < second { (&windows[0], frame) } else { (&windows[1], frame - second) };
            window[at..].iter().step_by(WHISPER_FRAMES).copied()
        };
        let kept = Vec::from_iter((0..frames).step_by(FRAME_STEP).chain([frames - 1]).flat_map(frame));
        assert_near(name, &kept, &references[&format!("whisper {name}")], 0.003);
        assert!(second == 0 || frame(frames).all(|value| value == 0.0));
        assert!(features.window(0..WHISPER_FRAMES, go_on).unwrap() == windows[0]);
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
fn a_voice_is_found_at_any_level_and_not_in_music_or_noise() {
    let shares = |samples: &[f32]| {
        let sound = Sound::from_bytes("it", whole_wav(RATE, samples));
        let (features, activity, _) = WhisperFeatures::survey(&sound, 80, ANY_LENGTH, go_on).unwrap();
        let frames = features.frames();
        let share =
            |test: &dyn Fn(usize) -> bool| (0..frames).filter(|&at| test(at)).count() as f32 / frames as f32;
        (share(&|at| activity.voice(at) > 0.5), share(&|at| activity.changes(at)))
    };
    let speech = file("german.ogg").samples(ANY_LENGTH).unwrap();
    for level in [1.0, 0.001, 32_768.0] {
        let (voice, _) = shares(&Vec::from_iter(speech.iter().map(|sample| level * sample)));
        assert!(voice > 0.7, "{voice} at {level}");
    }
    let mut music = file("music.mp3").samples(ANY_LENGTH).unwrap()[..320_000].to_vec();
    let (voice, changes) = shares(&music);
    assert!(voice == 0.0 && changes > 0.2, "{voice} and {changes}");
    // "Guten Morgen", no louder than the music, when that has played for long.
    music[250_000..].iter_mut().zip(&speech[..14_000]).for_each(|(sum, sample)| *sum += sample);
    assert!(shares(&music).0 > 0.0125, "{:?}", shares(&music));
    let random =
        std::iter::successors(Some(1u32), |state| Some(state.wrapping_mul(1_664_525).wrapping_add(12_345)));
    let hiss = Vec::from_iter(random.take(80_000).map(|state| (state >> 16) as f32 / 65_536.0 - 0.5));
    assert_eq!([shares(&hiss), shares(&[0.0; 80_000])], [(0.0, 0.0); 2]);
}

#[test]
fn sound_is_at_the_time_that_a_player_gives_it() {
    for name in ["late.mp4", "late.mkv", "late.ts"].map(|name| format!("containers/{name}")) {
        assert_eq!(chart(&timeline(&file(&name)).0), "......########", "{name}");
        // A language model is given no times.
        assert_eq!(chart(&file(&name).samples(4.5).unwrap()), "########", "{name}");
    }
    assert_eq!(chart(&file("containers/paused.mkv").samples(ANY_LENGTH).unwrap()), "####......####");

    // Its two edits become 1 s from the start, and 1 s from 2 s on.
    let mut edited = bytes("containers/late.mp4");
    let list = edited.windows(4).rposition(|kind| kind == b"elst").unwrap() + 12;
    let entries = [1000, 0, 1 << 16, 1000, 16_000, 1 << 16].map(u32::to_be_bytes);
    edited[list..][..24].copy_from_slice(entries.as_flattened());
    assert_eq!(decode(&edited).unwrap().len(), 32_000);
}

#[test]
fn the_default_track_is_heard_unless_another_is_chosen() {
    for name in ["containers/tracks.mp4", "containers/tracks.mkv"] {
        let samples = |track: Option<usize>| file(name).with_track(track).samples(ANY_LENGTH);
        assert_eq!(
            [None, Some(1), Some(2)].map(|track| samples(track).unwrap().len() / 16_000),
            [4, 2, 4],
            "{name}"
        );
        assert_refused(samples(Some(3)), "has no sound track 3; choose one from 1 to 2");
        assert_refused(samples(Some(0)), "has no sound track 0");
    }
}

#[test]
fn channels_in_opposite_phase_do_not_cancel() {
    let tone = Vec::from_iter((0..48_000).map(|at| (at as f32 / 7.0).sin() / 2.0));
    let mixed = |right: &dyn Fn(usize) -> f32| {
        let frames = Vec::from_iter(tone.iter().zip(0..).flat_map(|(&left, at)| [left, right(at) * left]));
        let mut mixer = mix::Mixer::default();
        Vec::from_iter(frames.chunks(2048).flat_map(|packet| mixer.mix(packet, 2, RATE)))
    };
    assert_near("opposite", &mixed(&|_| -1.0), &tone, 1e-6);
    assert_near(
        "opposite from 1 s on",
        &mixed(&|at| if at < 16_000 { 1.0 } else { -1.0 })[40_000..],
        &tone[40_000..],
        0.3,
    );
    assert_eq!(mixed(&|_| 0.0), Vec::from_iter(tone.iter().map(|sample| sample / 2.0)));
}

#[test]
fn a_recording_that_is_cut_short_says_how_much_is_there() {
    let names = fixture("sound/containers").read_dir().unwrap().map(|file| file.unwrap().file_name());
    let names = Vec::from_iter(
        names.filter_map(|name| name.into_string().ok().filter(|name| name.starts_with("whole"))),
    );
    assert_eq!(names.len(), 14);
    for name in names {
        let whole = bytes(&format!("containers/{name}"));
        assert_eq!(chart(&decode(&whole).unwrap()), "########", "{name}");
        let cut = Sound::from_bytes(&name, &whole[..whole.len() * 2 / 3 + 7]);
        let (samples, loss) = timeline(&cut);
        let (seconds, loss) = (samples.len() as f64 / f64::from(RATE), loss.expect(&name).0);
        assert!((1.5..3.0).contains(&seconds), "{name}: {seconds}");
        assert!(loss.contains("is cut short") && loss.contains(&format!("{seconds:.1} s;")), "{loss}");
        assert_refused(cut.samples(ANY_LENGTH), &loss);
    }
    let mut damaged = bytes("containers/whole.flac");
    let len = damaged.len();
    damaged[len / 3..len / 2].fill(0);
    assert_refused(decode(&damaged), "s of its 4.0 s cannot be decoded");
}

#[test]
fn a_wav_is_heard_to_its_end_whatever_size_it_states() {
    let samples = [0.25; 16_000];
    for stated in [0, 4000, 0x7fff_f000, 0x8000_0000, u32::MAX] {
        assert_eq!(decode(&wav(RATE, &samples, stated)).unwrap(), samples, "{stated}");
    }
    let whole = whole_wav(RATE, &samples);
    let tags = [&b"LIST"[..], &20_000u32.to_le_bytes(), &[1; 20_000]].concat();
    assert_eq!(decode(&[&whole[..], &tags].concat()).unwrap(), samples);
    assert_refused(decode(&[whole_wav(RATE, &[]), tags].concat()), "holds no sound");
    assert_eq!(decode(&whole.repeat(3)).unwrap(), samples.repeat(3));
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
    // It states no length.
    let bare = file("containers/whole.aac");
    bare.check(1.0).unwrap();
    assert_refused(bare.samples(1.0), "lasts too long");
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
    assert_refused(decode(&bytes("formats/aac.m4a")[..2000]), "it is cut short, or was not finished");
    assert_refused(
        decode(b"RIFF\0\0\0\0AVI LIST"),
        "AVI format, which cannot be read; convert it with `ffmpeg",
    );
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
