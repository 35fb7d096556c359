//! From a file in any format to one channel at the models' rate, a packet at a time.

use std::fmt::Display;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::{Range, RangeInclusive};

use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::*;
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::{FORMAT_ID_ISOMP4, FORMAT_ID_MP3, FORMAT_ID_WAVE};
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use super::codec::Codec;
use super::resample::Resampler;
use super::{RATE, Sound, mp4, unreadable};
use crate::{Error, Result};

const FORMATS: &str = "WAV, MP3, FLAC, Ogg or M4A";
const RATES: RangeInclusive<u32> = 1000..=768_000;
/// Each costs a new filter, which for an odd rate takes long to make. One more is allowed for each second.
const RATE_CHANGES: f64 = 8.0;
/// Encoders pad what they are given, so lengths within this many seconds count as equal.
const PADDING_SECONDS: f64 = 0.25;
/// Full scale is 1, though some programs write floats on the scale of 16-bit integers.
const LOUDEST: f32 = 1e6;
/// A program that writes a WAV to a pipe cannot know its size, and states at least this.
const UNKNOWN_WAV_BYTES: u64 = 0x7f00_0000;

pub(super) struct Decoder {
    name: String,
    reader: Box<dyn FormatReader>,
    track: Track,
    codec: Codec,
    /// The frames that are not the encoder's padding, where the codec does not know them itself.
    kept: Range<u64>,
    /// Decoded so far, with the padding.
    frames: u64,
    /// It is made for the first packet, whose rate is surer than the header's.
    resampler: Option<Resampler>,
    interleaved: Vec<f32>,
    stated_seconds: Option<f64>,
    most_seconds: f64,
    seconds: f64,
    damaged_packets: usize,
    rate_changes: u32,
}

impl Decoder {
    pub fn open(sound: &Sound, most_seconds: f64) -> Result<Self> {
        let name = &sound.name;
        let source = sound.open().map_err(|cause| unreadable(name, &cause))?;
        let bytes = source.byte_len().unwrap_or(u64::MAX);
        let mut reader = probe(name, source)?;
        let (track, codec) = choose_track(name, &*reader)?;
        let rate = codec.rate().map(|rate| check_rate(name, rate)).transpose()?;
        let mut kept = None;
        if let (FORMAT_ID_ISOMP4, Some(rate)) = (reader.format_info().format, rate) {
            let mut file = sound.open().map_err(|cause| unreadable(name, &cause))?;
            kept = mp4::edited_frames(&mut file, &track, rate).or_else(|| mp4::tagged_frames(&mut *reader));
        }
        let stated_seconds = match (&kept, rate) {
            (Some(kept), Some(rate)) if kept.end < u64::MAX => {
                Some((kept.end - kept.start) as f64 / f64::from(rate))
            }
            _ => stated_seconds(&*reader, &track, bytes),
        };
        if let Some(seconds) = stated_seconds.filter(|&seconds| seconds > most_seconds + PADDING_SECONDS) {
            return Err(too_long(name, &span(seconds), most_seconds));
        }
        Ok(Self {
            name: name.clone(),
            reader,
            track,
            codec,
            kept: kept.unwrap_or(0..u64::MAX),
            frames: 0,
            resampler: None,
            interleaved: Vec::new(),
            stated_seconds,
            most_seconds,
            seconds: 0.0,
            damaged_packets: 0,
            rate_changes: 0,
        })
    }

    /// Appends the next samples, which may be none. False if they were the last.
    pub fn read(&mut self, out: &mut Vec<f32>) -> Result<bool> {
        match self.reader.next_packet() {
            Ok(Some(packet)) if packet.track_id == self.track.id => self.decode(packet, out)?,
            Ok(Some(_)) => {}
            // Ogg streams can follow one another in a file.
            Err(Fault::ResetRequired) => (self.track, self.codec) = choose_track(&self.name, &*self.reader)?,
            Ok(None) => return self.finish(out).map(|()| false),
            Err(Fault::IoError(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                return self.finish(out).map(|()| false);
            }
            Err(fault) => return Err(damaged(&self.name, fault)),
        }
        Ok(true)
    }

    /// For a decoder that has been read to its end.
    pub fn warn_of_damage(&self) {
        let Self { name, seconds, damaged_packets, .. } = self;
        if *damaged_packets > 0 {
            tracing::warn!("{name} is damaged: {damaged_packets} of its packets are taken as silence");
        }
        if let Some(stated) = self.stated_seconds.filter(|&stated| stated > seconds + PADDING_SECONDS) {
            tracing::warn!("{name} should last {}, but has only {}", span(stated), span(*seconds));
        }
    }

    fn decode(&mut self, mut packet: Packet, out: &mut Vec<f32>) -> Result<()> {
        if self.reader.format_info().format == FORMAT_ID_MP3 && !self.ends_mp3(&packet) {
            packet.trim_end = Duration::ZERO;
        }
        let mut outcome = self.codec.decode(&packet, &mut self.interleaved);
        if outcome.is_err() && self.reader.format_info().format == FORMAT_ID_MP3 {
            // Only a new decoder takes another rate or number of channels, as files that were joined have.
            self.codec = choose_track(&self.name, &*self.reader)?.1;
            outcome = self.codec.decode(&packet, &mut self.interleaved);
        }
        let (rate, channels) = match (outcome, &self.resampler) {
            (Ok((rate, channels)), _) => (check_rate(&self.name, rate)?, channels.max(1)),
            // Silence keeps what follows at its time.
            (Err(Fault::DecodeError(_) | Fault::IoError(_)), resampler) => {
                self.damaged_packets += 1;
                let Some(rate) = resampler.as_ref().map(Resampler::input_rate) else { return Ok(()) };
                let seconds = seconds_of(&self.track, packet.dur).unwrap_or(0.0).min(1.0);
                self.interleaved = vec![0.0; (seconds * f64::from(rate)).round() as usize];
                (rate, 1)
            }
            (Err(fault), _) => return Err(damaged(&self.name, fault)),
        };
        let mean = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
        let frames = self.interleaved.chunks_exact(channels).zip(self.frames..);
        let mono: Vec<f32> =
            frames.filter(|(_, index)| self.kept.contains(index)).map(|(frame, _)| mean(frame)).collect();
        self.frames += (self.interleaved.len() / channels) as u64;
        if !mono.iter().all(|sample| sample.abs() <= LOUDEST) {
            return Err(damaged(&self.name, "it has samples that are no numbers, or far beyond full scale"));
        }
        self.seconds += mono.len() as f64 / f64::from(rate);
        if self.seconds > self.most_seconds + PADDING_SECONDS {
            return Err(too_long(&self.name, "too long", self.most_seconds));
        }
        if let Some(earlier) = self.resampler.take_if(|resampler| resampler.input_rate() != rate) {
            self.rate_changes += 1;
            if f64::from(self.rate_changes) > RATE_CHANGES + self.seconds {
                return Err(damaged(&self.name, "its rate changes more than once a second"));
            }
            earlier.finish(out);
        }
        self.resampler.get_or_insert_with(|| Resampler::new(rate, RATE)).push(&mono, out);
        Ok(())
    }

    /// Symphonia trims all that comes after an MP3's length, which may be a guess, or that of the first of
    /// several files that were joined.
    fn ends_mp3(&self, packet: &Packet) -> bool {
        let end = self.track.num_frames.zip(self.track.padding);
        end.is_some_and(|(frames, padding)| packet.pts.get() < (frames + u64::from(padding)) as i64)
    }

    fn finish(&mut self, out: &mut Vec<f32>) -> Result<()> {
        match self.resampler.take().filter(|_| self.seconds > 0.0) {
            Some(resampler) => resampler.finish(out),
            None if self.damaged_packets > 0 => return Err(damaged(&self.name, "none of it can be decoded")),
            None => return Err(Error(format!("{} holds no sound; record or download it again", self.name))),
        }
        Ok(())
    }
}

fn probe(name: &str, source: Box<dyn MediaSource>) -> Result<Box<dyn FormatReader>> {
    let mut stream = MediaSourceStream::new(source, Default::default());
    skip_tags(&mut stream).map_err(|cause| unreadable(name, &cause))?;
    let probed =
        symphonia::default::get_probe().probe(&Hint::new(), stream, Default::default(), Default::default());
    probed.map_err(|fault| match fault {
        Fault::Unsupported(what) if what.contains("probe") => {
            Error(format!("{name} is not a recording in a known format; use {FORMATS}"))
        }
        fault => damaged(name, fault),
    })
}

/// A picture in an ID3 tag can be longer than the search for a format goes, or pass for sound.
fn skip_tags(stream: &mut MediaSourceStream) -> io::Result<()> {
    let (mut start, mut head) = (0, [0; 10]);
    while stream.read_exact(&mut head).is_ok() && head.starts_with(b"ID3") {
        let size = head[6..].iter().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f));
        start = stream.seek(SeekFrom::Start(start + head.len() as u64 + size))?;
    }
    stream.seek(SeekFrom::Start(start)).map(drop)
}

fn choose_track(name: &str, reader: &dyn FormatReader) -> Result<(Track, Codec)> {
    let track = reader.default_track(TrackType::Audio).or(reader.first_track(TrackType::Audio));
    let Some((track, parameters)) = track.zip(track.and_then(parameters)) else {
        return Err(Error(format!("{name} has no sound track that can be read; use {FORMATS}")));
    };
    match Codec::new(parameters) {
        Ok(codec) => Ok((track.clone(), codec)),
        Err(Fault::Unsupported(_)) => {
            let codec = match parameters.codec {
                CODEC_ID_OPUS => "Opus with a rare layout of channels",
                CODEC_ID_AAC => "AAC that is high-efficiency or has over two channels",
                CODEC_ID_AC3 | CODEC_ID_EAC3 => "Dolby Digital",
                CODEC_ID_MP1 | CODEC_ID_MP2 => "MPEG layer 1 or 2",
                _ => "a rare codec",
            };
            Err(Error(format!(
                "{name} holds {codec}, which cannot be decoded; convert it to {FORMATS}, \
                 as with `ffmpeg -i IN OUT.flac`"
            )))
        }
        Err(fault) => Err(damaged(name, fault)),
    }
}

fn parameters(track: &Track) -> Option<&AudioCodecParameters> {
    track.codec_params.as_ref()?.audio()
}

/// How long the header says that it is, unless that is a guess.
fn stated_seconds(reader: &dyn FormatReader, track: &Track, file_bytes: u64) -> Option<f64> {
    let parameters = parameters(track)?;
    match reader.format_info().format {
        FORMAT_ID_MP3 if track.padding.is_none() => return None,
        FORMAT_ID_WAVE => {
            let bits =
                parameters.bits_per_sample.unwrap_or(32) as usize * parameters.channels.as_ref()?.count();
            let bytes = track.num_frames?.saturating_mul(bits as u64) / 8;
            if bytes > file_bytes.max(UNKNOWN_WAV_BYTES) {
                return None;
            }
        }
        _ => {}
    }
    match (track.num_frames, parameters.sample_rate) {
        (Some(frames), Some(rate)) => Some(frames as f64 / f64::from(rate)),
        _ => seconds_of(track, track.duration?),
    }
}

fn seconds_of(track: &Track, ticks: Duration) -> Option<f64> {
    Some(track.time_base?.calc_duration_saturating(ticks).as_secs_f64())
}

fn check_rate(name: &str, rate: u32) -> Result<u32> {
    if RATES.contains(&rate) {
        return Ok(rate);
    }
    let (least, most) = RATES.into_inner();
    Err(Error(format!("{name} has {rate} samples a second; resample it to between {least} and {most}")))
}

fn span(seconds: f64) -> String {
    let (count, unit) = match seconds {
        ..120.0 => (seconds, "s"),
        ..7200.0 => (seconds / 60.0, "minutes"),
        _ => (seconds / 3600.0, "hours"),
    };
    format!("{} {unit}", (10.0 * count).round() / 10.0)
}

fn too_long(name: &str, length: &str, most_seconds: f64) -> Error {
    Error(format!(
        "{name} lasts {length}: this model takes at most {}; cut it into parts",
        span(most_seconds)
    ))
}

fn damaged(name: &str, cause: impl Display) -> Error {
    Error(format!("cannot decode {name}: {cause}; download it again, or convert it to {FORMATS}"))
}
