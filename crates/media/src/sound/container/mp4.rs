//! What Symphonia does not read in MP4 and MOV: the default track, its edit list, and how its PCM is laid out.

use std::ops::Range;

use symphonia::core::audio::Channels;
use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::*;
use symphonia::core::formats::FormatReader;
use symphonia::core::meta::RawValue;

use super::view::{View, big_endian};
use super::{Edit, Layout, choose};
use crate::Result;
use crate::sound::Sound;

/// Bounds the search among a box's children.
const MAX_BOXES: usize = 4096;
/// No more of a box is read, since that holds every field that matters.
const HEAD_BYTES: u64 = 64 << 10;

#[derive(Clone)]
struct Atom {
    kind: [u8; 4],
    /// Where its header starts.
    at: u64,
    contents: Range<u64>,
}

pub(super) fn inspect(sound: &Sound, file: &mut View) -> Result<Layout> {
    let (mut movie, mut last, mut at) = (None, None, 0);
    while let Some(atom) = Atom::read(file, at..file.len) {
        at = atom.contents.end;
        movie = movie.or(Some(atom.clone()).filter(|atom| &atom.kind == b"moov" && at <= file.len));
        last = Some(atom.kind);
    }
    let Some(movie) = movie else {
        let fault = "is cut short, or was not finished: it lacks its index, so none of it can be read";
        return Err(sound.error(format!("{fault}; download or copy it again")));
    };
    let is_cut = at > file.len && matches!(last.as_ref(), Some(b"mdat" | b"moof"));
    let all = Vec::from_iter(movie.children(file).into_iter().filter(|atom| &atom.kind == b"trak"));
    let mut tracks = all.clone();
    tracks.retain(|track| track.head(file, &[b"mdia", b"hdlr"]).get(8..12) == Some(b"soun"));
    let is_enabled = |track: &Atom| track.head(file, &[b"tkhd"]).get(3).is_some_and(|flags| flags & 1 == 1);
    let track = choose(sound, &tracks, is_enabled)?;
    let layout = Layout {
        track: after_dates(&track.head(file, &[b"tkhd"])).map(|id| (id as u32, tracks.len())),
        edits: edits(file, &movie, track).unwrap_or_default(),
        pcm: pcm(file, track),
        is_cut,
        ..Layout::default()
    };
    // Symphonia reads every track's data, and fails on any track that it does not know. Fragments need them all.
    if movie.find(file, &[b"mvex"]).is_none() {
        all.iter().filter(|other| other.at != track.at).for_each(|other| file.patch(other.at + 4, b"free"));
    }
    if is_cut {
        file.len = at;
    }
    Ok(layout)
}

/// `None` if there is no list, or if it goes back in the track, which is then heard as it is stored.
fn edits(file: &mut View, movie: &Atom, track: &Atom) -> Option<Vec<Edit>> {
    let movie_scale = after_dates(&movie.head(file, &[b"mvhd"])).filter(|&scale| scale > 0)? as f64;
    let track_scale = after_dates(&track.head(file, &[b"mdia", b"mdhd"])).filter(|&scale| scale > 0)? as f64;
    let list = track.head(file, &[b"edts", b"elst"]);
    let width = if *list.first()? == 1 { 8 } else { 4 };
    let (mut edits, mut pause) = (Vec::<Edit>::new(), 0.0);
    for entry in list.get(8..)?.chunks_exact(2 * width + 4) {
        let seconds = big_endian(&entry[..width]) as f64 / movie_scale;
        // An entry that starts at -1 is a pause.
        if entry[width] >= 0x80 {
            pause += seconds;
            continue;
        }
        let start = big_endian(&entry[width..2 * width]) as f64 / track_scale;
        let end = if seconds == 0.0 { f64::INFINITY } else { start + seconds };
        // The two scales round differently.
        if edits.last().is_some_and(|last| start < last.played.end - 2.0 / movie_scale) {
            return None;
        }
        edits.push(Edit { pause: std::mem::take(&mut pause), played: start..end });
    }
    Some(edits).filter(|_| (list.len() as u64) < HEAD_BYTES)
}

/// By the tag that Apple's encoders write instead: hexadecimal numbers for 0, delay, padding and length.
pub(super) fn tagged_edit(reader: &mut dyn FormatReader, rate: u32) -> Option<Edit> {
    let metadata = reader.metadata();
    let tag = metadata.current()?.media.tags.iter().find(|tag| tag.raw.key.ends_with("iTunSMPB"))?;
    let RawValue::String(text) = &tag.raw.value else { return None };
    let field = |index: usize| u64::from_str_radix(text.split_whitespace().nth(index)?, 16).ok();
    let [start, length] = [field(1)?, field(3)?].map(|frames| frames as f64 / f64::from(rate));
    Some(Edit { pause: 0.0, played: start..if length == 0.0 { f64::INFINITY } else { start + length } })
}

/// If the track holds PCM, hides its description from Symphonia, which takes most layouts wrongly or not at all.
fn pcm(file: &mut View, track: &Atom) -> Option<AudioCodecParameters> {
    let table = track.find(file, &[b"mdia", b"minf", b"stbl"])?;
    let entry = table.find(file, &[b"stsd"])?.after(8).children(file).into_iter().next()?;
    let head = entry.head(file, &[]);
    let field = |range: Range<usize>| head.get(range).map(big_endian);
    let (mut channels, mut bits, mut rate) = (field(16..18)?, field(18..20)?, field(24..26)?);
    let is_iso = matches!(&entry.kind, b"ipcm" | b"fpcm");
    let version = if is_iso { 0 } else { field(8..10)? };
    if version == 2 {
        (rate, channels, bits) = (f64::from_bits(field(32..40)?) as u64, field(40..44)?, field(48..52)?);
    }
    let extensions = entry.after(*[28, 44, 64].get(version as usize)?);
    let is_swapped = extensions.head(file, &[b"wave", b"enda"]).get(1) == Some(&1);
    let (kind, bits, is_little) = match &entry.kind {
        b"twos" | b"NONE" => ('s', bits, is_swapped),
        b"sowt" => ('s', bits, true),
        b"raw " => (if bits == 8 { 'u' } else { 's' }, bits, false),
        b"in24" => ('s', 24, is_swapped),
        b"in32" => ('s', 32, is_swapped),
        b"fl32" => ('f', 32, is_swapped),
        b"fl64" => ('f', 64, is_swapped),
        b"alaw" => ('a', 8, false),
        b"ulaw" => ('µ', 8, false),
        b"lpcm" if version == 2 => {
            let flags = field(52..56)?;
            // Samples may lie in wider slots. Those that are aligned high read as samples of the slot's width.
            let slot =
                (8 * field(56..60)?).checked_div(channels).filter(|&slot| slot == bits || flags & 16 != 0)?;
            let integer = if flags & 4 != 0 { 's' } else { 'u' };
            (if flags & 1 != 0 { 'f' } else { integer }, slot, flags & 2 == 0)
        }
        b"ipcm" | b"fpcm" => {
            let &[flags, bits] = extensions.head(file, &[b"pcmC"]).get(4..6)? else { return None };
            rate = extensions.head(file, &[b"srat"]).get(4..8).map_or(rate, big_endian);
            (if &entry.kind == b"fpcm" { 'f' } else { 's' }, bits.into(), flags & 1 == 1)
        }
        _ => return None,
    };
    let codecs = match (kind, bits) {
        ('s', 8) => [CODEC_ID_PCM_S8; 2],
        ('u', 8) => [CODEC_ID_PCM_U8; 2],
        ('a', _) => [CODEC_ID_PCM_ALAW; 2],
        ('µ', _) => [CODEC_ID_PCM_MULAW; 2],
        ('s', 16) => [CODEC_ID_PCM_S16BE, CODEC_ID_PCM_S16LE],
        ('s', 24) => [CODEC_ID_PCM_S24BE, CODEC_ID_PCM_S24LE],
        ('s', 32) => [CODEC_ID_PCM_S32BE, CODEC_ID_PCM_S32LE],
        ('f', 32) => [CODEC_ID_PCM_F32BE, CODEC_ID_PCM_F32LE],
        ('f', 64) => [CODEC_ID_PCM_F64BE, CODEC_ID_PCM_F64LE],
        _ => return None,
    };
    // The description has 16 bits for a rate, so a higher one is only in the track's time scale.
    let rate = if rate == 0 { after_dates(&track.head(file, &[b"mdia", b"mdhd"]))? } else { rate };
    let (channels, sizes) = (u8::try_from(channels).ok()?, table.find(file, &[b"stsz"])?.contents.start + 4);
    // QuickTime states a size of 1 for each frame, whatever it has.
    if file.array(sizes) == Some(1u32.to_be_bytes()) {
        file.patch(sizes, &(u32::from(channels) * bits as u32 / 8).to_be_bytes());
    }
    file.patch(entry.at + 4, b"pcm ");
    let mut parameters = AudioCodecParameters::new();
    parameters.for_codec(codecs[usize::from(is_little)]).with_sample_rate(rate.try_into().ok()?);
    parameters.with_channels(Channels::Discrete(channels.into()));
    Some(parameters)
}

impl Atom {
    /// The box at the start of `room`. It may state that it reaches further.
    fn read(file: &mut View, room: Range<u64>) -> Option<Self> {
        let header = file.array::<8>(room.start).filter(|_| room.start + 8 <= room.end)?;
        let (header_len, size) = match big_endian(&header[..4]) {
            0 => (8, room.end - room.start),
            1 => (16, big_endian(&file.array::<8>(room.start + 8)?)),
            size => (8, size),
        };
        let contents = room.start + header_len..room.start.checked_add(size.max(header_len))?;
        Some(Self { kind: *header.last_chunk()?, at: room.start, contents })
    }

    /// Without the fields that come before its children.
    fn after(&self, fields: u64) -> Self {
        Self { contents: self.contents.start + fields..self.contents.end, ..self.clone() }
    }

    fn children(&self, file: &mut View) -> Vec<Self> {
        let first = Self::read(file, self.contents.clone());
        let next = |before: &Self| Self::read(file, before.contents.end..self.contents.end);
        std::iter::successors(first, next).take(MAX_BOXES).collect()
    }

    fn find(&self, file: &mut View, path: &[&[u8; 4]]) -> Option<Self> {
        path.iter().try_fold(self.clone(), |parent, &kind| {
            parent.children(file).into_iter().find(|child| &child.kind == kind)
        })
    }

    /// The first bytes of the box at `path`, or none if there is no such box.
    fn head(&self, file: &mut View, path: &[&[u8; 4]]) -> Vec<u8> {
        let Range { start, end } = self.find(file, path).map_or(0..0, |atom| atom.contents);
        file.bytes(start..end.min(start + HEAD_BYTES))
    }
}

/// The field that follows a header's version and its two dates: a time scale, or a track's id.
fn after_dates(header: &[u8]) -> Option<u64> {
    let start = if *header.first()? == 1 { 20 } else { 12 };
    header.get(start..start + 4).map(big_endian)
}
