//! Which frames of an MP4's track are not its encoder's padding. Symphonia decodes them all.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use symphonia::core::formats::{FormatReader, Track};
use symphonia::core::meta::RawValue;

/// The contents of a box, as offsets in the file.
type Contents = Range<u64>;

/// Bounds the search among a box's children.
const MOST_BOXES: usize = 4096;
/// Of a box that is read, which holds every field that matters.
const HEAD_BYTES: u64 = 256;

/// By the track's edit list, if that plays one stretch. The end is `u64::MAX` if it is not stated.
pub(super) fn edited_frames(file: &mut (impl Read + Seek), track: &Track, rate: u32) -> Option<Range<u64>> {
    let movie = children(file, &(0..u64::MAX), b"moov").pop()?;
    let movie_scale = after_dates(&head(file, &movie, b"mvhd")?)?;
    let trak = children(file, &movie, b"trak").into_iter().find(|trak| {
        head(file, trak, b"tkhd").and_then(|head| after_dates(&head)) == Some(track.id.into())
    })?;
    let edits = children(file, &trak, b"edts").pop()?;
    let list = head(file, &edits, b"elst")?;
    let width = if *list.first()? == 1 { 8 } else { 4 };
    let entries = list.get(8..)?.chunks_exact(2 * width + 4);
    // An entry that starts at -1 is a pause.
    let mut played = entries.filter(|entry| entry[width] < 0x80);
    let entry = played.next().filter(|_| played.next().is_none())?;
    let frames = |ticks: &[u8], scale: u64| number(ticks).checked_mul(rate.into())?.checked_div(scale);
    let start = frames(&entry[width..2 * width], track.time_base?.denom.get().into())?;
    Some(stretch(start, frames(&entry[..width], movie_scale)?))
}

/// By the tag that Apple's encoders write instead: hexadecimal numbers for 0, delay, padding and length.
pub(super) fn tagged_frames(reader: &mut dyn FormatReader) -> Option<Range<u64>> {
    let metadata = reader.metadata();
    let tag = metadata.current()?.media.tags.iter().find(|tag| tag.raw.key.ends_with("iTunSMPB"))?;
    let RawValue::String(text) = &tag.raw.value else { return None };
    let field = |index: usize| u64::from_str_radix(text.split_whitespace().nth(index)?, 16).ok();
    Some(stretch(field(1)?, field(3)?))
}

fn stretch(start: u64, length: u64) -> Range<u64> {
    start..if length == 0 { u64::MAX } else { start.saturating_add(length) }
}

fn children(file: &mut (impl Read + Seek), parent: &Contents, kind: &[u8; 4]) -> Vec<Contents> {
    let mut start = parent.start;
    let boxes = std::iter::from_fn(|| {
        let header = read(file, start..parent.end.min(start.checked_add(16)?))?;
        let (header_len, size) = match number(header.get(..4)?) {
            0 => (8, parent.end - start),
            1 => (16, number(header.get(8..16)?)),
            size => (8, size),
        };
        let contents = start + header_len..start.checked_add(size.max(header_len))?;
        start = contents.end;
        Some((header.get(4..8)? == kind).then_some(contents))
    });
    boxes.take(MOST_BOXES).flatten().collect()
}

fn head(file: &mut (impl Read + Seek), parent: &Contents, kind: &[u8; 4]) -> Option<Vec<u8>> {
    let Range { start, end } = children(file, parent, kind).pop()?;
    read(file, start..end.min(start.saturating_add(HEAD_BYTES)))
}

fn read(file: &mut (impl Read + Seek), range: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(range.start)).ok()?;
    file.take(range.end.checked_sub(range.start)?).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// The field that follows a header's version and its two dates: a movie's time scale, or a track's id.
fn after_dates(header: &[u8]) -> Option<u64> {
    let start = if *header.first()? == 1 { 20 } else { 12 };
    header.get(start..start + 4).map(number)
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
