//! Opens a file of any format, and gives the packets of one track with what the file says of their times.
//!
//! Symphonia demuxes. The modules here read the headers first, for what it passes over or gets wrong.

mod chunks;
mod matroska;
mod mp4;
mod transport;
mod view;

use std::io::{self, Seek};
use std::ops::Range;

use symphonia::core::codecs::CodecParameters;
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::*;
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::well_known::*;
use symphonia::core::formats::{FormatReader, Track};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::packet::Packet;
use symphonia::core::units::{Duration, TimeBase};

use self::chunks::Form;
use self::view::View;
use super::codec::Codec;
use super::{CONVERT, Sound, unreadable};
use crate::{Error, Result};

/// PCM in MP4 has a packet for each frame. They are joined up to this size.
const PCM_PACKET_BYTES: usize = 8 << 10;
/// Holds two of Ogg's largest pages.
const TAIL_BYTES: u64 = 128 << 10;

/// A stretch of the track that is played, and the silence before it, in seconds.
#[derive(Clone)]
pub(super) struct Edit {
    pub pause: f64,
    pub played: Range<f64>,
}

impl Edit {
    const ALL: Self = Self { pause: 0.0, played: 0.0..f64::INFINITY };
}

/// What the headers say that Symphonia does not tell.
#[derive(Default)]
struct Layout {
    /// The id of the chosen track, and the number of sound tracks.
    track: Option<(u32, usize)>,
    default_tracks: Vec<u32>,
    pcm: Option<AudioCodecParameters>,
    edits: Vec<Edit>,
    /// The file ends within one of its parts.
    is_cut: bool,
    /// The share of the stated bytes of sound that is there.
    share_present: Option<f64>,
    /// Where another file was appended.
    next_file: Option<u64>,
}

pub(super) struct Container {
    pub sound: Sound,
    reader: Box<dyn FormatReader>,
    layout: Layout,
    track: Track,
    tracks: usize,
    /// When the first packet of any track is played.
    origin: Option<f64>,
    /// Shows where in the file the last whole frame ends.
    last_packet: Box<[u8]>,
}

impl Container {
    /// `start` is where in the file to begin.
    pub fn open(sound: &Sound, start: u64) -> Result<Self> {
        let (source, mut layout) = inspect(sound, view(sound, start)?)?;
        let stream = MediaSourceStream::new(source, Default::default());
        let probe = symphonia::default::get_probe();
        let reader = probe.probe(&Hint::new(), stream, Default::default(), Default::default());
        let mut reader = reader.map_err(|fault| match fault {
            Fault::Unsupported(what) if what.contains("probe") => {
                sound.error(format!("is not a recording in a known format; if it has sound, {CONVERT}"))
            }
            Fault::IoError(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => sound.cut_to_nothing(),
            Fault::Unsupported(what) if !what.contains("missing") => {
                sound.error(format!("cannot be read ({what}); {CONVERT}"))
            }
            _ if layout.is_cut || layout.share_present.is_some() => sound.cut_to_nothing(),
            fault => sound.damaged(fault),
        })?;
        let (track, tracks) = choose_track(sound, &*reader, &layout)?;
        if layout.edits.is_empty() {
            let rate = parameters(&track).and_then(|parameters| parameters.sample_rate);
            let rate = rate.filter(|&rate| rate > 0 && reader.format_info().format == FORMAT_ID_ISOMP4);
            let tagged = rate.and_then(|rate| mp4::tagged_edit(&mut *reader, rate));
            layout.edits.push(tagged.unwrap_or(Edit::ALL));
        }
        Ok(Self { sound: sound.clone(), reader, layout, track, tracks, origin: None, last_packet: [].into() })
    }

    /// The file that was appended to this one.
    pub fn next_file(&self) -> Result<Option<Self>> {
        self.layout.next_file.map(|start| Self::open(&self.sound, start)).transpose()
    }

    /// Ogg streams can follow one another in a file.
    pub fn next_stream(&mut self) -> Result<()> {
        (self.track, self.tracks) = choose_track(&self.sound, &*self.reader, &self.layout)?;
        self.origin = None;
        Ok(())
    }

    pub fn codec(&self) -> Result<Codec> {
        let refuse = |codec: &str| undecodable(&self.sound, codec, self.tracks);
        let parameters = parameters(&self.track).ok_or_else(|| refuse("a rare codec"))?;
        Codec::new(parameters).map_err(|fault| match (fault, parameters.codec) {
            (_, CODEC_ID_OPUS) if self.is(&[FORMAT_ID_CAF]) => refuse("Opus in CAF"),
            (Fault::Unsupported(_), CODEC_ID_OPUS) => refuse("Opus with a rare layout of channels"),
            (Fault::Unsupported(_), CODEC_ID_AAC) => {
                refuse("AAC that is high-efficiency or has over two channels")
            }
            (Fault::Unsupported(_), CODEC_ID_AC3 | CODEC_ID_EAC3) => refuse("Dolby Digital"),
            (Fault::Unsupported(_), _) => refuse("a rare codec"),
            (fault, _) => self.sound.damaged(fault),
        })
    }

    /// In the order of the track.
    pub fn edits(&self) -> &[Edit] {
        &self.layout.edits
    }

    pub fn next_packet(&mut self) -> std::result::Result<Option<Packet>, Fault> {
        let Some(mut packet) = self.next_of_track()? else { return Ok(None) };
        if self.layout.pcm.is_some() {
            let mut data = packet.data.into_vec();
            while data.len() < PCM_PACKET_BYTES
                && let Some(next) = self.next_of_track()?.filter(|next| !next.data.is_empty())
            {
                data.extend_from_slice(&next.data);
            }
            packet.data = data.into();
        }
        // Symphonia trims all that comes after an MP3's length, which may be a guess, or that of the first of
        // several files that were joined.
        let end =
            self.track.num_frames.zip(self.track.padding).map(|(frames, more)| frames + u64::from(more));
        if self.has_bare_frames() && end.is_none_or(|end| packet.pts.get() >= end as i64) {
            packet.trim_end = Duration::ZERO;
        }
        self.last_packet.clone_from(&packet.data);
        Ok(Some(packet))
    }

    fn next_of_track(&mut self) -> std::result::Result<Option<Packet>, Fault> {
        while let Some(packet) = self.reader.next_packet()? {
            let is_own = packet.track_id == self.track.id;
            // Only Matroska gives all tracks one clock. An MP4's edit list says when its track starts.
            if self.origin.is_none() && (is_own || self.is(&[FORMAT_ID_MKV])) {
                self.origin = Some(self.seconds(packet.pts.get()));
            }
            if is_own {
                return Ok(Some(packet));
            }
        }
        Ok(None)
    }

    /// When in the track it is played, in the formats where a packet need not follow the one before.
    pub fn time_of(&self, packet: &Packet) -> Option<f64> {
        let has_times = self.is(&[FORMAT_ID_MKV, FORMAT_ID_ISOMP4, FORMAT_ID_OGG, FORMAT_ID_FLAC]);
        Some(self.seconds(packet.pts.get()) - self.origin.filter(|_| has_times)?)
    }

    pub fn seconds(&self, ticks: i64) -> f64 {
        seconds(self.track.time_base, ticks as f64).unwrap_or(0.0)
    }

    /// Whether time between two packets means that some were lost. Elsewhere a recorder may have paused.
    pub fn is_gapless(&self) -> bool {
        let is_opus = parameters(&self.track).is_some_and(|parameters| parameters.codec == CODEC_ID_OPUS);
        self.is(&[FORMAT_ID_FLAC, FORMAT_ID_OGG]) && !is_opus
    }

    /// Whether it is only a row of frames, as MP3 is, which may change their rate and channels.
    pub fn has_bare_frames(&self) -> bool {
        self.is(&[FORMAT_ID_MP1, FORMAT_ID_MP2, FORMAT_ID_MP3, FORMAT_ID_ADTS])
    }

    /// How long the header says that the track is, without the silence before it, unless that is a guess.
    pub fn stated_seconds(&self) -> Option<f64> {
        if self.has_bare_frames() && self.track.padding.is_none() {
            return None;
        }
        let stored = match (self.track.num_frames, parameters(&self.track)?.sample_rate) {
            (Some(frames), Some(rate)) => frames as f64 / f64::from(rate),
            _ => seconds(self.track.time_base, self.track.duration?.get() as f64)?,
        };
        let stored = stored / self.layout.share_present.unwrap_or(1.0);
        let length = |edit: &Edit| edit.pause + (edit.played.end.min(stored) - edit.played.start).max(0.0);
        Some(self.edits().iter().map(length).sum::<f64>() - self.edits()[0].pause)
    }

    /// For a track that has been read to its end: how long it should have been, if the file can be held to that,
    /// and whether the file ends within one of its parts.
    pub fn ending(&self) -> (Option<f64>, bool) {
        let stated = self.stated_seconds().map(|seconds| seconds + self.edits()[0].pause);
        let tail = || view(&self.sound, 0).map_or(Vec::new(), |mut file| file.tail(TAIL_BYTES));
        match self.reader.format_info().format {
            // Whole files of these may state more than their sound lasts.
            FORMAT_ID_ISOMP4 => (stated.filter(|_| self.layout.is_cut), self.layout.is_cut),
            FORMAT_ID_MKV => {
                let media = self.reader.media_info();
                let stated = media.duration.and_then(|ticks| seconds(media.time_base, ticks.get() as f64));
                (stated.filter(|_| self.layout.is_cut), self.layout.is_cut)
            }
            FORMAT_ID_OGG => (None, ends_within_a_page(&tail())),
            format if format == FORMAT_ID_FLAC || self.has_bare_frames() => {
                (stated, self.layout.is_cut || ends_within_a_frame(&tail(), &self.last_packet))
            }
            _ => (stated, self.layout.share_present.is_some()),
        }
    }

    fn is(&self, formats: &[symphonia::core::formats::FormatId]) -> bool {
        formats.contains(&self.reader.format_info().format)
    }
}

/// A picture in an ID3 tag can be longer than the search for a format goes, or pass for sound.
fn view(sound: &Sound, start: u64) -> Result<View> {
    let file = sound.open().and_then(|file| View::new(file, start));
    let mut file = file.map_err(|cause| unreadable(&sound.name, &cause))?;
    while let Some([b'I', b'D', b'3', _, _, _, size @ ..]) = file.array::<10>(0) {
        file.skip(10 + size.iter().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f)));
    }
    Ok(file)
}

fn inspect(sound: &Sound, mut file: View) -> Result<(Box<dyn MediaSource>, Layout)> {
    let head = file.bytes(0..2048);
    let has = |at: usize, marks: &[&[u8]]| {
        marks.iter().any(|mark| head.get(at..).is_some_and(|rest| rest.starts_with(mark)))
    };
    // Symphonia would find pieces of MP3 or AAC within these, and play them with holes.
    let foreign = [
        ("AVI", has(8, &[b"AVI "])),
        ("Flash video", has(0, &[b"FLV\x01"])),
        ("Windows Media", has(0, &[b"\x30\x26\xb2\x75"])),
        ("MPEG program stream", has(0, &[b"\0\0\x01\xba"])),
        ("early QuickTime", has(4, &[b"moov", b"mdat", b"wide"])),
        ("Wave64 or big-endian WAV", has(0, &[b"riff", b"RIFX"])),
        ("Sun audio", has(0, &[b".snd"])),
        ("AMR", has(0, &[b"#!AMR"])),
    ];
    if let Some((format, _)) = foreign.iter().find(|(_, is_it)| *is_it) {
        return Err(sound.error(format!("is in the {format} format, which cannot be read; {CONVERT}")));
    }
    let layout = if has(0, &[b"RIFF", b"RF64", b"BW64"]) && has(8, &[b"WAVE"]) {
        chunks::inspect(&mut file, Form::Wav)
    } else if has(0, &[b"FORM"]) {
        chunks::inspect(&mut file, Form::Aiff)
    } else if has(0, &[b"caff"]) {
        chunks::inspect(&mut file, Form::Caf)
    } else if has(4, &[b"ftyp"]) {
        Some(mp4::inspect(sound, &mut file)?)
    } else if has(0, &[b"\x1a\x45\xdf\xa3"]) {
        Some(matroska::inspect(&mut file))
    } else if let Some(packets) =
        transport::Packets::find(&head).filter(|_| !has(0, &[b"OggS", b"fLaC", b"\xff"]))
    {
        return transport::open(sound, file, packets);
    } else {
        None
    };
    file.rewind().map_err(|cause| unreadable(&sound.name, &cause))?;
    Ok((Box::new(file), layout.unwrap_or_default()))
}

/// With the number of sound tracks.
fn choose_track(sound: &Sound, reader: &dyn FormatReader, layout: &Layout) -> Result<(Track, usize)> {
    let Some((id, count)) = layout.track else {
        let tracks = Vec::from_iter(reader.tracks().iter().filter(|track| parameters(track).is_some()));
        let track = choose(sound, &tracks, |track| layout.default_tracks.contains(&track.id))?;
        return Ok(((*track).clone(), tracks.len()));
    };
    let track = reader.tracks().iter().find(|track| track.id == id);
    let mut track = track.ok_or_else(|| sound.damaged("its sound track is missing"))?.clone();
    track.codec_params = layout.pcm.clone().map(CodecParameters::Audio).or(track.codec_params);
    Ok((track, count))
}

/// The sound track that was asked for, or else the one that a player would play.
fn choose<'a, T>(sound: &Sound, tracks: &'a [T], mut is_default: impl FnMut(&T) -> bool) -> Result<&'a T> {
    let Some(first) = tracks.first() else {
        return Err(sound.error(format!("has no sound track that can be read; if it has sound, {CONVERT}")));
    };
    match sound.track {
        None => Ok(tracks.iter().find(|track| is_default(track)).unwrap_or(first)),
        Some(number) => number.checked_sub(1).and_then(|index| tracks.get(index)).ok_or_else(|| {
            sound.error(format!("has no sound track {number}; choose one from 1 to {}", tracks.len()))
        }),
    }
}

fn parameters(track: &Track) -> Option<&AudioCodecParameters> {
    track.codec_params.as_ref()?.audio()
}

fn seconds(base: Option<TimeBase>, ticks: f64) -> Option<f64> {
    base.map(|base| ticks * f64::from(base.numer.get()) / f64::from(base.denom.get()))
}

/// Many recorders never mark a stream's last page, so only a page that is not whole shows a cut.
fn ends_within_a_page(tail: &[u8]) -> bool {
    let Some(start) = tail.windows(5).rposition(|mark| mark == b"OggS\0") else { return false };
    let sizes = tail.get(start + 26).and_then(|&count| tail[start + 27..].get(..count.into()));
    sizes.is_none_or(|sizes| {
        start + 27 + sizes.iter().map(|&size| 1 + usize::from(size)).sum::<usize>() > tail.len()
    })
}

fn ends_within_a_frame(tail: &[u8], last_whole: &[u8]) -> bool {
    let start = tail.windows(last_whole.len().max(1)).rposition(|bytes| bytes == last_whole);
    start.is_some_and(|start| matches!(tail[start + last_whole.len()..], [0xff] | [0xff, 0xe0..=0xfe, ..]))
}

fn undecodable(sound: &Sound, codec: &str, tracks: usize) -> Error {
    let others =
        if tracks > 1 { format!("choose another of its {tracks} sound tracks, or ") } else { String::new() };
    sound.error(format!("holds {codec}, which cannot be decoded; {others}{CONVERT}"))
}
