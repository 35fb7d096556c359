//! Matroska and WebM: which tracks are the default ones, and whether the file is whole.

use super::Layout;
use super::view::{View, big_endian};

const SEGMENT: u64 = 0x1853_8067;
const CLUSTER: u64 = 0x1f43_b675;
const TRACKS: u64 = 0x1654_ae6b;
const TRACK_ENTRY: u64 = 0xae;
const TRACK_NUMBER: u64 = 0xd7;
const FLAG_DEFAULT: u64 = 0x88;
const BLOCKS: [u64; 2] = [0xa0, 0xa3];

pub(super) fn inspect(file: &mut View) -> Layout {
    // A track is a default one unless it says otherwise, which Symphonia has the other way round.
    let (mut layout, mut at, mut tracks) = (Layout::default(), 0, Vec::<(u64, bool)>::new());
    let mut has_length = false;
    while let Some((id, start, size)) = element(file, at) {
        let end = size.map(|size| start + size);
        let is_cut = end.is_some_and(|end| end > file.len);
        layout.is_cut |= is_cut && (matches!(id, SEGMENT | CLUSTER) || BLOCKS.contains(&id));
        let mut value = || big_endian(&file.bytes(start..start + size.unwrap_or(0).min(8)));
        match (id, tracks.last_mut()) {
            (SEGMENT, _) => has_length = size.is_some(),
            (CLUSTER, Some(_)) if has_length => break,
            (TRACK_ENTRY, _) => tracks.push((0, true)),
            (TRACK_NUMBER, Some(track)) => track.0 = value(),
            (FLAG_DEFAULT, Some(track)) => track.1 = size == Some(0) || value() != 0,
            _ => {}
        }
        // A live recording states no sizes but its blocks', so only a walk over all of those finds a cut.
        at = end.filter(|_| !matches!(id, SEGMENT | TRACKS | TRACK_ENTRY)).unwrap_or(start);
    }
    layout.default_tracks = tracks.iter().filter(|track| track.1).map(|track| track.0 as u32).collect();
    // Symphonia would seek the index, which is past the cut.
    file.is_seekable = !layout.is_cut;
    layout
}

/// Its id, where its contents start, and their size if that is stated.
fn element(file: &mut View, at: u64) -> Option<(u64, u64, Option<u64>)> {
    let mut number = |at: u64| {
        let width = u64::from(file.array::<1>(at)?[0].checked_ilog2().map(|bit| 8 - bit)?);
        let bytes = file.bytes(at..at + width);
        (bytes.len() as u64 == width).then(|| (big_endian(&bytes), width))
    };
    let (id, id_width) = number(at)?;
    let (size, width) = number(at + id_width)?;
    let unknown = (1 << (7 * width)) - 1;
    Some((id, at + id_width + width, Some(size & unknown).filter(|&size| size != unknown)))
}
