//! WAV, RF64, AIFF and CAF, whose sound is one chunk. Its stated size is wrong if the file was written to a pipe,
//! if its recorder died, or if it was cut short, so the demuxer is shown the size of what is there.

use std::ops::Range;

use super::Layout;
use super::view::{View, big_endian};

const MAX_CHUNKS: usize = 4096;
/// A program that writes to a pipe cannot know the size, and states one near the most that 31 or 32 bits hold.
const UNKNOWN_SIZES: [Range<u64>; 2] = [0x7f00_0000..0x8001_0000, 0xffff_0000..1 << 32];
/// Fewer bytes than this after the stated end are a trailer of some kind, and not more sound.
const MIN_UNSTATED: u64 = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Wav,
    Aiff,
    Caf,
}

impl Form {
    /// The bytes before the first chunk, the bytes of a chunk's size, and the name of the chunk of sound.
    fn shape(self) -> (u64, u64, &'static [u8; 4]) {
        match self {
            Self::Wav => (12, 4, b"data"),
            Self::Aiff => (12, 4, b"SSND"),
            Self::Caf => (8, 8, b"data"),
        }
    }

    /// The name and the stated contents of the chunk at `at`.
    fn chunk(self, file: &mut View, at: u64) -> Option<([u8; 4], Range<u64>)> {
        let name = file.array(at)?;
        let size = match self {
            Self::Wav => u32::from_le_bytes(file.array(at + 4)?).into(),
            Self::Aiff => big_endian(&file.array::<4>(at + 4)?),
            Self::Caf => big_endian(&file.array::<8>(at + 4)?),
        };
        let start = at + 4 + self.shape().1;
        Some((name, start..start.saturating_add(size)))
    }

    fn after(self, contents: &Range<u64>) -> u64 {
        contents.end.saturating_add(if self == Self::Caf { 0 } else { (contents.end - contents.start) % 2 })
    }

    fn write_size(self, file: &mut View, at: u64, size: u64) {
        let narrow = u32::try_from(size).unwrap_or(u32::MAX);
        match self {
            Self::Wav => file.patch(at, &narrow.to_le_bytes()),
            Self::Aiff => file.patch(at, &narrow.to_be_bytes()),
            Self::Caf => file.patch(at, &size.to_be_bytes()),
        }
    }
}

pub(super) fn inspect(file: &mut View, form: Form) -> Option<Layout> {
    let ((mut at, size_bytes, wanted), mut wide_size) = (form.shape(), None);
    let mut sound = (0..MAX_CHUNKS).find_map(|_| {
        let Some((name, contents)) = form.chunk(file, at) else { return Some(None) };
        match &name {
            b"ds64" => wide_size = file.array(contents.start + 8).map(u64::from_le_bytes),
            // Its count of frames is as stale as the size.
            b"fact" => file.patch(at, b"JUNK"),
            _ => {}
        }
        at = form.after(&contents);
        (name == *wanted).then_some(Some(contents))
    })??;
    let size = sound.end - sound.start;
    let is_unknown = match wide_size {
        Some(_) => false,
        None => sound.end == u64::MAX || UNKNOWN_SIZES.iter().any(|sizes| sizes.contains(&size)),
    };
    sound.end = wide_size.map_or(sound.end, |size| sound.start.saturating_add(size));

    let mut layout = Layout::default();
    if sound.end > file.len {
        let share = (file.len - sound.start) as f64 / (sound.end - sound.start) as f64;
        layout.share_present = (!is_unknown).then_some(share);
        sound.end = file.len;
    } else if let Some(next) = joined_file(file, form, &sound) {
        layout.next_file = Some(file.start + next);
    } else if sound_follows(file, form, &sound) {
        sound.end = file.len;
    }
    form.write_size(file, sound.start - size_bytes, sound.end - sound.start);
    match form {
        Form::Wav => {
            file.patch(0, b"RIFF\xff\xff\xff\xff");
            file.len = sound.end;
        }
        Form::Aiff if sound.end == file.len => form.write_size(file, 4, file.len - 8),
        _ => {}
    }
    Some(layout)
}

/// Where another WAV starts, if one was appended.
fn joined_file(file: &mut View, form: Form, sound: &Range<u64>) -> Option<u64> {
    let end = form.after(&form.chunk(file, 0)?.1).max(sound.end);
    (form == Form::Wav && file.array(end) == Some(*b"RIFF")).then_some(end)
}

/// Whether what lies after the stated end is more sound, and not other chunks or tags.
fn sound_follows(file: &mut View, form: Form, sound: &Range<u64>) -> bool {
    let is_chunk = |file: &mut View, at: u64| {
        form.chunk(file, at).is_some_and(|(name, contents)| {
            let is_tag = [b"ID3", b"TAG", b"APE"].iter().any(|tag| name.starts_with(*tag));
            is_tag || contents.end <= file.len && name.iter().all(|byte| (b' '..=b'~').contains(byte))
        })
    };
    // AIFF and CAF keep a few fields before their samples.
    let is_empty = sound.end - sound.start <= 8;
    let is_finished = form.chunk(file, 0).is_some_and(|(_, whole)| whole.end == file.len);
    (is_empty || !is_finished && file.len - sound.end >= MIN_UNSTATED)
        && ![sound.end, form.after(sound)].into_iter().any(|at| is_chunk(file, at))
}
