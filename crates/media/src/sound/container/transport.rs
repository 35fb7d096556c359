//! MPEG transport streams. Symphonia cannot read one, but can read the track's own stream within it.

use std::io::{self, Read};

use symphonia::core::io::{MediaSource, ReadOnlySource};

use super::view::{View, big_endian};
use super::{Edit, Layout, choose, undecodable};
use crate::Result;
use crate::sound::Sound;

const PACKET: usize = 188;
const SYNC: u8 = 0x47;
const TICKS_PER_SECOND: f64 = 90_000.0;
const PROGRAM_MAP: u8 = 2;
/// The stream types of MPEG audio and of AAC in ADTS frames.
const DECODABLE: [u8; 3] = [0x03, 0x04, 0x0f];

/// The file's packets, from one that starts at `at`.
#[derive(Clone, Copy)]
pub(super) struct Packets {
    at: u64,
    /// Cameras and discs put four more bytes before each.
    stride: u64,
}

struct Packet {
    stream: u64,
    /// Whether a table, or a unit of a track, starts here.
    starts_unit: bool,
    payload: Vec<u8>,
}

impl Packets {
    pub fn find(head: &[u8]) -> Option<Self> {
        let mut guesses =
            [PACKET, PACKET + 4].into_iter().flat_map(|step| (0..step).map(move |at| (at, step)));
        let (at, stride) =
            guesses.find(|(at, stride)| (0..5).all(|index| head.get(at + index * stride) == Some(&SYNC)))?;
        // A steady tone in some other format may have that byte at those places, but has it between them too.
        let syncs = head.iter().filter(|&&byte| byte == SYNC).count();
        (syncs < head.len() / 32).then_some(Self { at: at as u64, stride: stride as u64 })
    }

    fn next(&mut self, file: &mut View) -> Option<Packet> {
        let bytes = loop {
            let bytes = file.array::<PACKET>(self.at)?;
            if bytes[0] == SYNC {
                break bytes;
            }
            self.at += 1;
        };
        self.at += self.stride;
        let start = match bytes[3] >> 4 & 3 {
            1 => 4,
            3 => PACKET.min(5 + usize::from(bytes[4])),
            _ => PACKET,
        };
        let (stream, starts_unit) = (big_endian(&bytes[1..3]) & 0x1fff, bytes[1] & 0x40 != 0);
        Some(Packet { stream, starts_unit, payload: bytes[start..].into() })
    }

    fn all(mut self, file: &mut View) -> impl Iterator<Item = Packet> {
        std::iter::from_fn(move || self.next(file))
    }
}

impl Packet {
    /// If it is a program's map: the stream and the type of each sound track.
    fn sound_tracks(&self) -> Option<Vec<(u64, u8)>> {
        let table = self.payload.get(1 + usize::from(*self.payload.first()?)..)?;
        let length = |bytes: &[u8], at: usize| Some(big_endian(bytes.get(at..at + 2)?) as usize & 0xfff);
        if !self.starts_unit || table.first() != Some(&PROGRAM_MAP) {
            return None;
        }
        let end = table.len().min(length(table, 1)?.saturating_sub(1));
        let (mut rest, mut tracks) = (table.get(12 + length(table, 10)?..end)?, Vec::new());
        while let Some(descriptors) = length(rest, 3).and_then(|length| rest.get(5..5 + length)) {
            // A private stream is sound if it is described as Dolby Digital or Opus.
            let is_described = descriptors.windows(4).any(|word| matches!(word, b"AC-3" | b"EAC3" | b"Opus"))
                || matches!(descriptors, [0x6a | 0x7a, ..] | [0x0a, 4, _, _, _, _, 0x6a | 0x7a, ..]);
            if DECODABLE.contains(&rest[0]) || matches!(rest[0], 0x11 | 0x80..=0x85 | 0x87) || is_described {
                tracks.push((big_endian(&rest[1..3]) & 0x1fff, rest[0]));
            }
            rest = &rest[5 + descriptors.len()..];
        }
        Some(tracks).filter(|tracks| !tracks.is_empty())
    }

    /// When the unit that starts here is to be played.
    fn ticks(&self) -> Option<u64> {
        let [0, 0, 1, _, _, _, _, 0x80..=0xff, _, time @ ..] = self.payload.first_chunk::<14>()? else {
            return None;
        };
        let bits = big_endian(time);
        self.starts_unit.then_some((bits >> 33 & 7) << 30 | (bits >> 17 & 0x7fff) << 15 | bits >> 1 & 0x7fff)
    }
}

pub(super) fn open(
    sound: &Sound,
    mut file: View,
    packets: Packets,
) -> Result<(Box<dyn MediaSource>, Layout)> {
    let tracks = packets.all(&mut file).find_map(|packet| packet.sound_tracks()).unwrap_or_default();
    let &(stream, kind) = choose(sound, &tracks, |_| true)?;
    if !DECODABLE.contains(&kind) {
        return Err(undecodable(sound, "Dolby Digital or a rare codec", tracks.len()));
    }
    let mut time = |is_wanted: &dyn Fn(&Packet) -> bool| {
        packets.all(&mut file).filter(is_wanted).find_map(|packet| packet.ticks())
    };
    // The clock has 33 bits, and may start again between the two.
    let times = time(&|packet| packet.stream == stream).zip(time(&|_| true));
    let late = times.map(|(own, first)| own.wrapping_sub(first) % (1 << 33)).filter(|&ticks| ticks < 1 << 32);
    let pause = late.unwrap_or(0) as f64 / TICKS_PER_SECOND;
    let last = file.tail(PACKET as u64).first().copied();
    let layout = Layout {
        track: Some((0, tracks.len())),
        edits: vec![Edit { pause, ..Edit::ALL }],
        is_cut: last != Some(SYNC),
        ..Layout::default()
    };
    let track = Track { file, packets, stream, pending: io::Cursor::default() };
    Ok((Box::new(ReadOnlySource::new(track)), layout))
}

/// The bytes of one track.
struct Track {
    file: View,
    packets: Packets,
    stream: u64,
    pending: io::Cursor<Vec<u8>>,
}

impl Read for Track {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pending.position() >= self.pending.get_ref().len() as u64 {
            let Some(packet) = self.packets.next(&mut self.file) else { break };
            if packet.stream == self.stream {
                let header = packet.payload.get(8).filter(|_| packet.starts_unit);
                let header = header.map_or(0, |&length| 9 + u64::from(length));
                self.pending = io::Cursor::new(packet.payload);
                self.pending.set_position(header);
            }
        }
        self.pending.read(buffer)
    }
}
