//! From a track's packets to one channel at the models' rate, with each sample at the time that a player gives it.

use std::collections::VecDeque;
use std::io;
use std::ops::RangeInclusive;

use symphonia::core::errors::Error as Fault;
use symphonia::core::packet::Packet;

use super::codec::Codec;
use super::container::{Container, Edit};
use super::mix::Mixer;
use super::resample::Resampler;
use super::{RATE, Sound};
use crate::{Error, Result};

const RATES: RangeInclusive<u32> = 1000..=768_000;
/// Each costs a new filter, which for an odd rate takes long to make. One more is allowed for each second.
const RATE_CHANGES: f64 = 8.0;
/// Encoders pad what they are given, so lengths within this many seconds count as equal.
const PADDING_SECONDS: f64 = 0.25;
/// Less damage than this loses no more than a word, and files that were joined or edited often have some.
const TOLERATED_DAMAGE_SECONDS: f64 = 0.5;
/// For a damaged packet that states no length.
const PACKET_SECONDS: f64 = 0.02;
/// Full scale is 1, though some programs write floats on the scale of 16-bit integers.
const LOUDEST: f32 = 1e6;

pub(super) struct Decoder {
    pub container: Container,
    codec: Codec,
    mixer: Mixer,
    /// It is made for the first packet, whose rate is surer than the header's.
    resampler: Option<Resampler>,
    interleaved: Vec<f32>,
    /// Those that are not yet played to their end.
    edits: VecDeque<Edit>,
    /// How far the track has been decoded, with its padding and its gaps.
    frames: u64,
    /// What is yet to be resampled. Silence may be long, so it is made a little at a time.
    pieces: VecDeque<Piece>,
    keeps_late_start: bool,
    pub most_seconds: f64,
    /// Played so far, and how much of that was not given out or came from files before this one.
    seconds: f64,
    skipped_seconds: f64,
    earlier_seconds: f64,
    has_sound: bool,
    damaged_seconds: f64,
    /// What kept the demuxer from reaching the end.
    fault: Option<Fault>,
    rate_changes: u32,
}

struct Piece {
    rate: u32,
    /// The frames of it that come before the samples.
    silence: u64,
    samples: Vec<f32>,
}

impl Decoder {
    /// A track may start after the picture does. With `keeps_late_start`, silence fills that time.
    pub fn open(sound: &Sound, most_seconds: f64, keeps_late_start: bool) -> Result<Self> {
        let container = Container::open(sound, 0)?;
        let codec = container.codec()?;
        codec.rate().map(|rate| check_rate(sound, rate)).transpose()?;
        if let Some(seconds) = container.stated_seconds().filter(|&all| all > most_seconds + PADDING_SECONDS)
        {
            return Err(too_long(sound, &span(seconds), most_seconds));
        }
        Ok(Self {
            edits: container.edits().iter().cloned().collect(),
            container,
            codec,
            mixer: Mixer::default(),
            resampler: None,
            interleaved: Vec::new(),
            frames: 0,
            pieces: VecDeque::new(),
            keeps_late_start,
            most_seconds,
            seconds: 0.0,
            skipped_seconds: 0.0,
            earlier_seconds: 0.0,
            has_sound: false,
            damaged_seconds: 0.0,
            fault: None,
            rate_changes: 0,
        })
    }

    /// Appends the next samples, which may be none. False if they were the last.
    pub fn read(&mut self, out: &mut Vec<f32>) -> Result<bool> {
        if let Some(piece) = self.pieces.pop_front() {
            return self.resample(piece, out).map(|()| true);
        }
        match self.container.next_packet() {
            Ok(Some(packet)) => return self.decode(&packet).map(|()| true),
            Err(Fault::ResetRequired) => {
                self.container.next_stream()?;
                return self.restart().map(|()| true);
            }
            Ok(None) => {}
            Err(Fault::IoError(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(fault) => self.fault = Some(fault),
        }
        if let Some(next) = self.container.next_file()? {
            (self.container, self.earlier_seconds) = (next, self.seconds);
            return self.restart().map(|()| true);
        }
        self.finish(out).map(|()| false)
    }

    /// For a decoder that has been read to its end: what is missing from the recording, if anything.
    pub fn loss(&self) -> Option<Error> {
        let (Self { seconds, damaged_seconds, .. }, name) = (self, &self.container.sound.name);
        let (stated, is_cut) = self.container.ending();
        let missing = stated.map(|stated| self.earlier_seconds + stated - seconds);
        let loss = match (missing, &self.fault) {
            (Some(missing), _) if missing > PADDING_SECONDS => {
                let whole = seconds + missing;
                format!("is cut short: it should last {whole:.1} s, but has only {seconds:.1} s")
            }
            // Where the stated length is there, only an index or the picture was lost.
            _ if is_cut && missing.is_none_or(|missing| missing < -PADDING_SECONDS) => {
                format!("is cut short: it breaks off after {seconds:.1} s")
            }
            (_, Some(fault)) if !is_cut => {
                format!("is damaged: only its first {seconds:.1} s can be read ({fault})")
            }
            _ if *damaged_seconds > TOLERATED_DAMAGE_SECONDS => {
                format!("is damaged: {damaged_seconds:.1} s of its {seconds:.1} s cannot be decoded")
            }
            _ => {
                if *damaged_seconds > 0.0 {
                    tracing::warn!("{name} is damaged: {damaged_seconds:.2} s of it are taken as silence");
                }
                return None;
            }
        };
        let remedy = "download or copy it again, or save what is there with `ffmpeg -i IN OUT.flac`";
        Some(Error(format!("{name} {loss}; {remedy}")))
    }

    fn restart(&mut self) -> Result<()> {
        (self.codec, self.frames) = (self.container.codec()?, 0);
        Ok(())
    }

    fn decode(&mut self, packet: &Packet) -> Result<()> {
        let mut outcome = self.codec.decode(packet, &mut self.interleaved);
        if outcome.is_err() && self.container.has_bare_frames() {
            // Only a new decoder takes another rate or number of channels, as files that were joined have.
            self.codec = self.container.codec()?;
            outcome = self.codec.decode(packet, &mut self.interleaved);
        }
        let sound = &self.container.sound;
        let (rate, mono) = match outcome {
            Ok((rate, channels)) => {
                if !self.interleaved.iter().all(|sample| sample.abs() <= LOUDEST) {
                    return Err(sound.damaged("it has samples that are no numbers, or far beyond full scale"));
                }
                (check_rate(sound, rate)?, self.mixer.mix(&self.interleaved, channels.max(1), rate))
            }
            // Silence keeps what follows at its time.
            Err(Fault::DecodeError(_) | Fault::IoError(_) | Fault::Unsupported(_)) => {
                let stated = self.container.seconds(packet.dur.get() as i64).min(1.0);
                let seconds = if stated > 0.0 { stated } else { PACKET_SECONDS };
                self.damaged_seconds += seconds;
                let Some(rate) = self.resampler.as_ref().map(|resampler| resampler.from) else {
                    return Ok(());
                };
                (rate, vec![0.0; frames_in(seconds, rate) as usize])
            }
            Err(fault) => return Err(sound.damaged(fault)),
        };
        let gap = self.container.time_of(packet).map(|time| time - self.frames as f64 / f64::from(rate));
        if let Some(gap) = gap.filter(|&gap| gap > PADDING_SECONDS) {
            self.damaged_seconds += if self.container.is_gapless() { gap } else { 0.0 };
            self.play(rate, frames_in(gap, rate), None)?;
        }
        self.play(rate, mono.len() as u64, Some(&mono))
    }

    /// Queues those of the track's next frames that its edits play. Without `samples`, they are silence.
    fn play(&mut self, rate: u32, frames: u64, samples: Option<&[f32]>) -> Result<()> {
        let (first, end) = (self.frames, self.frames.saturating_add(frames));
        self.frames = end;
        while let Some(edit) = self.edits.front_mut() {
            let [from, to] = [edit.played.start, edit.played.end].map(|time| frames_in(time, rate));
            if from >= end {
                break;
            }
            let [from, until] = [from, to].map(|frame| frame.clamp(first, end) - first);
            let mut silence = frames_in(std::mem::take(&mut edit.pause), rate);
            silence = silence.saturating_add(if samples.is_none() { until - from } else { 0 });
            let samples = samples.map_or(Vec::new(), |samples| samples[from as usize..until as usize].into());
            self.seconds += (silence as f64 + samples.len() as f64) / f64::from(rate);
            if !self.has_sound && !self.keeps_late_start {
                self.skipped_seconds += std::mem::take(&mut silence) as f64 / f64::from(rate);
            }
            if self.seconds - self.skipped_seconds > self.most_seconds + PADDING_SECONDS {
                return Err(too_long(&self.container.sound, "too long", self.most_seconds));
            }
            self.has_sound |= !samples.is_empty();
            self.pieces.push_back(Piece { rate, silence, samples });
            if to > end {
                break;
            }
            self.edits.pop_front();
        }
        Ok(())
    }

    fn resample(&mut self, Piece { rate, silence, samples }: Piece, out: &mut Vec<f32>) -> Result<()> {
        if let Some(earlier) = self.resampler.take_if(|resampler| resampler.from != rate) {
            self.rate_changes += 1;
            if f64::from(self.rate_changes) > RATE_CHANGES + self.seconds {
                return Err(self.container.sound.damaged("its rate changes more than once a second"));
            }
            earlier.finish(out);
        }
        let resampler = self.resampler.get_or_insert_with(|| Resampler::new(rate, RATE));
        match silence.min(rate.into()) {
            0 => resampler.push(&samples, out),
            frames => {
                resampler.push(&vec![0.0; frames as usize], out);
                self.pieces.push_front(Piece { rate, silence: silence - frames, samples });
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<f32>) -> Result<()> {
        let sound = &self.container.sound;
        match (self.resampler.take().filter(|_| self.has_sound), &self.fault) {
            (Some(resampler), _) => resampler.finish(out),
            _ if self.container.ending().1 => return Err(sound.cut_to_nothing()),
            (None, Some(fault)) => return Err(sound.damaged(fault)),
            _ if self.damaged_seconds > 0.0 => return Err(sound.damaged("none of it can be decoded")),
            _ => return Err(sound.error("holds no sound; record or download it again")),
        }
        Ok(())
    }
}

fn frames_in(seconds: f64, rate: u32) -> u64 {
    (seconds * f64::from(rate)).round() as u64
}

fn check_rate(sound: &Sound, rate: u32) -> Result<u32> {
    if RATES.contains(&rate) {
        return Ok(rate);
    }
    let (least, most) = RATES.into_inner();
    Err(sound.error(format!("has {rate} samples a second; resample it to between {least} and {most}")))
}

fn span(seconds: f64) -> String {
    let (count, unit) = match seconds {
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "minutes"),
        _ => (seconds / 3600.0, "hours"),
    };
    format!("{} {unit}", (10.0 * count).round() / 10.0)
}

fn too_long(sound: &Sound, length: &str, most_seconds: f64) -> Error {
    sound.error(format!("lasts {length}: this model takes at most {}; cut it into parts", span(most_seconds)))
}
