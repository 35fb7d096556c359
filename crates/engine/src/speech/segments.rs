//! Cuts what the model wrote for a window at its timestamps.

use std::ops::Range;

use pewter_media::sound::WHISPER_FRAMES;

const FRAMES_PER_TIMESTAMP: usize = 2;

/// A segment's frames within the window, and its tokens.
type Stretch<'a> = (Range<usize>, &'a [u32]);

/// The whole segments, and how many frames they settle. One that the window's end cut off is left to the next.
pub(super) fn split(tokens: &[u32], first_timestamp: u32) -> (Vec<Stretch<'_>>, usize) {
    let frame = |token: &u32| {
        token
            .checked_sub(first_timestamp)
            .map(|time| (time as usize * FRAMES_PER_TIMESTAMP).min(WHISPER_FRAMES))
    };
    let mut parts = Vec::from_iter(tokens.chunk_by(|a, b| frame(a).and(frame(b)).is_none()));
    if parts.len() < 2 {
        let end = tokens.iter().rev().find_map(frame).filter(|&end| end > 0);
        return (vec![(0..end.unwrap_or(WHISPER_FRAMES), tokens)], WHISPER_FRAMES);
    }
    // A lone timestamp at the end says that no more is spoken in this window.
    let is_settled = matches!(tokens, [.., before, last] if frame(before).is_none() && frame(last).is_some());
    if !is_settled {
        parts.pop();
    }
    let stretches = Vec::from_iter(parts.into_iter().map(|part| {
        let [start, end] = [part.first(), part.last()].map(|token| token.and_then(frame).unwrap_or(0));
        (start..end.max(start), part)
    }));
    let reached = stretches.last().map(|(frames, _)| frames.end).filter(|&end| end > 0 && !is_settled);
    (stretches, reached.unwrap_or(WHISPER_FRAMES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_settled_up_to_its_last_whole_segment() {
        let check = |tokens: &[u32], expected: &[(usize, usize)], done: usize| {
            let (stretches, settled) = split(tokens, 1000);
            let frames = Vec::from_iter(stretches.iter().map(|(frames, _)| (frames.start, frames.end)));
            assert_eq!((&frames[..], settled), (expected, done), "{tokens:?}");
        };
        check(&[], &[(0, 3000)], 3000);
        check(&[1, 2], &[(0, 3000)], 3000);
        check(&[1000, 1, 1100], &[(0, 200)], 3000);
        check(&[1000, 1, 1100, 1110, 2, 1200], &[(0, 200), (220, 400)], 3000);
        check(&[1000, 1, 1100, 1110, 2, 1200, 1200], &[(0, 200), (220, 400)], 400);
        check(&[1000, 1, 1100, 1110, 2], &[(0, 200)], 200);
        // The next window must start later than this one.
        check(&[1, 1000, 1000], &[(0, 0)], 3000);
    }
}
