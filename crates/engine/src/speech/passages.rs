//! Which stretches of a recording are listened to, and where a voice starts and stops within them. All is in frames.

use std::ops::Range;

use pewter_media::sound::{Activity, HOP, RATE};

pub(super) const SECOND: usize = RATE as usize / HOP;
/// The detector's probabilities for a trace of a voice, and for a clear one.
const TRACE: f32 = 0.2;
const CLEAR: f32 = 0.5;
/// A trace that is shorter than this, and never clear, is passed over.
const MIN_TRACE: usize = SECOND / 10;
/// How long a voice is clear for each kind of [`Evidence`].
const SYLLABLE: usize = SECOND / 8;
const WORD: usize = SECOND / 4;
const SPEECH: usize = SECOND;
/// Music seldom leaves traces for this long in one window.
const TRACES: usize = 2 * SECOND / 5;
/// A pause this long ends a passage. Whisper would put the words that follow it at its start.
const PAUSE: usize = 3 * SECOND;
/// Heard on either side of a passage, for soft sounds that the detector misses.
const MARGIN: usize = 4 * SECOND / 5;
/// Whisper's times are no finer than this, so they are corrected only where they are further off.
const SLACK: usize = SECOND / 2;
/// A cue starts this long before its voice was detected, or ends this long after.
const CUE_MARGIN: usize = SECOND / 10;

/// What the detector makes of a window.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Evidence {
    Speech,
    /// A voice so brief that it may as well be a cough or a note.
    Word,
    /// One that is briefer still.
    Syllable,
    /// Traces of a voice within other sound, as song leaves them.
    Traces,
    /// Sound without a voice. The detector misses some song and whispers, so Whisper is asked too.
    Sound,
}

pub(super) struct Passages {
    frames: usize,
    /// In order: where there is at least a trace of a voice, where it is clear, and where the sound changes.
    voiced: Vec<Range<usize>>,
    clear: Vec<Range<usize>>,
    changing: Vec<Range<usize>>,
}

impl Passages {
    pub fn find(activity: &Activity, frames: usize) -> Self {
        Self::new(frames, |frame| activity.voice(frame), |frame| activity.changes(frame))
    }

    fn new(frames: usize, voice: impl Fn(usize) -> f32, changes: impl Fn(usize) -> bool) -> Self {
        let runs = |test: &dyn Fn(usize) -> bool| {
            join((0..frames).filter(|&frame| test(frame)).map(|frame| frame..frame + 1), 1)
        };
        let (mut voiced, clear) = (runs(&|frame| voice(frame) > TRACE), runs(&|frame| voice(frame) > CLEAR));
        voiced.retain(|run| run.len() >= MIN_TRACE || total(&clear, run) > 0);
        let changing = runs(&|frame| changes(frame) || voice(frame) > TRACE);
        Self { frames, voiced, clear, changing }
    }

    /// All that is worth hearing, in order, and whether each is a passage with a voice.
    pub fn plan(&self) -> Vec<(Range<usize>, bool)> {
        let mut speech = self.words(&(0..self.frames), &(0..self.frames));
        speech.retain(|passage| self.speech_in(passage) >= SPEECH);
        let (mut plan, mut done) = (Vec::new(), 0);
        for passage in speech.into_iter().map(Some).chain([None]) {
            let between = done..passage.as_ref().map_or(self.frames, |passage| passage.start);
            for sound in join(within(&self.changing, &between), PAUSE) {
                let (words, heard) = (self.words(&between, &sound), self.with_margins(&sound, &between));
                match &words[..] {
                    [word] if word.len() + SECOND >= heard.len() => plan.push((heard, true)),
                    [] if total(&self.changing, &sound) < SPEECH => {}
                    _ => plan.push((heard, false)),
                }
            }
            done = passage.as_ref().map_or(done, |passage| passage.end);
            plan.extend(passage.map(|passage| (passage, true)));
        }
        plan
    }

    /// The passages in `frames` that may hold a word, with as much of their margins as lies in `room`.
    pub fn words(&self, room: &Range<usize>, frames: &Range<usize>) -> Vec<Range<usize>> {
        let passages = join(within(&self.voiced, frames), PAUSE).into_iter();
        let passages = passages.filter(|passage| self.speech_in(passage) >= SYLLABLE);
        passages.map(|passage| self.with_margins(&passage, room)).collect()
    }

    /// What would be left at either end of the `room` is taken along, if it is too short to be heard alone.
    fn with_margins(&self, frames: &Range<usize>, room: &Range<usize>) -> Range<usize> {
        let start = if frames.start < room.start + 2 * MARGIN { room.start } else { frames.start - MARGIN };
        start..if frames.end + 2 * MARGIN > room.end { room.end } else { frames.end + MARGIN }
    }

    /// For how many of the frames a voice is clear.
    pub fn speech_in(&self, frames: &Range<usize>) -> usize {
        total(&self.clear, frames)
    }

    /// `None` for the end of a passage, where its voice has stopped.
    pub fn evidence(&self, window: &Range<usize>, is_passage: bool) -> Option<Evidence> {
        Some(match (is_passage, self.speech_in(window), total(&self.voiced, window)) {
            (true, SPEECH.., _) => Evidence::Speech,
            (true, WORD.., _) => Evidence::Word,
            (true, _, 0) => return None,
            (true, ..) => Evidence::Syllable,
            (false, _, TRACES..) => Evidence::Traces,
            (false, ..) => Evidence::Sound,
        })
    }

    /// What to listen to again, if these frames, for which Whisper wrote nothing, hold speech.
    pub fn missed(&self, frames: Range<usize>) -> Option<Range<usize>> {
        // The words on either side may reach a little past the times that Whisper gave them.
        let runs = Vec::from_iter(within(&self.voiced, &frames));
        let before = runs.first().filter(|run| run.start < frames.start + SLACK && run.len() < 3 * SLACK);
        let after = runs.last().filter(|run| run.end == frames.end && run.len() < SLACK);
        let missed = before.map_or(frames.start, |run| run.end)..after.map_or(frames.end, |run| run.start);
        (self.speech_in(&missed) >= SLACK).then_some(missed)
    }

    /// Where best to cut a window in two: in its longest pause, or else in its middle. `None` if it is too short.
    pub fn divide(&self, window: &Range<usize>) -> Option<usize> {
        let runs = Vec::from_iter(within(&self.clear, window));
        let inner = runs.first()?.start + SECOND / 2..runs.last()?.end.saturating_sub(SECOND / 2);
        let pauses = runs.windows(2).map(|pair| pair[0].end..pair[1].start);
        let pauses = pauses.filter(|pause| inner.contains(&pause.start) && inner.contains(&pause.end));
        let pause = pauses.max_by_key(Range::len).or((inner.len() > PAUSE).then_some(inner))?;
        Some(pause.start.midpoint(pause.end))
    }

    /// Moves a cue's ends to its voice, if they are well before or after it.
    pub fn fit(&self, cue: Range<usize>) -> Range<usize> {
        let mut runs = Vec::from_iter(within(&self.voiced, &cue));
        // The end of the cue before may reach into it.
        if let [first, next, ..] = &runs[..]
            && self.speech_in(&(cue.start.saturating_sub(SYLLABLE)..cue.start)) == SYLLABLE
            && first.end < cue.start + SLACK
            && next.start > first.end + SECOND
        {
            runs.remove(0);
        }
        let Some((first, last)) = runs.first().zip(runs.last()) else { return cue };
        let start = if first.start > cue.start + SLACK { first.start - CUE_MARGIN } else { cue.start };
        start..if last.end + 2 * SLACK < cue.end { last.end + SLACK } else { cue.end }
    }
}

/// Joins those that are less than `gap` apart.
fn join(runs: impl Iterator<Item = Range<usize>>, gap: usize) -> Vec<Range<usize>> {
    let mut joined = Vec::<Range<usize>>::new();
    for run in runs {
        match joined.last_mut().filter(|last| run.start < last.end + gap) {
            Some(last) => last.end = run.end,
            None => joined.push(run),
        }
    }
    joined
}

/// The parts of the runs that lie in `frames`.
fn within(runs: &[Range<usize>], frames: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let runs = runs[runs.partition_point(|run| run.end <= frames.start)..].iter();
    runs.map(|run| run.start.max(frames.start)..run.end.min(frames.end)).take_while(|run| !run.is_empty())
}

fn total(runs: &[Range<usize>], frames: &Range<usize>) -> usize {
    within(runs, frames).map(|run| run.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A character for each half second: speech, a trace of it, other sound, or silence.
    fn passages(chart: &str) -> Passages {
        let at = |frame: usize| chart.as_bytes()[frame / 50];
        let voice = |frame: usize| match at(frame) {
            b'S' => 0.9,
            b't' => 0.3,
            _ => 0.0,
        };
        Passages::new(50 * chart.len(), voice, |frame| at(frame) != b'.')
    }

    #[test]
    fn only_long_pauses_part_passages_and_other_sound_is_heard_apart() {
        assert_eq!(passages("..SSS....SS..").plan(), [(0..650, true)]);
        assert_eq!(passages("....SS......SS....").plan(), [(120..380, true), (520..780, true)]);
        assert_eq!(passages("~~~~~~~~SSt").plan(), [(0..320, false), (320..550, true)]);
        assert_eq!(passages("......S......").plan(), [(220..430, true)]);
        assert_eq!(passages("......~......").plan(), []);
        let word_in_music = passages("~~~~~~S~~~~~~");
        assert_eq!(word_in_music.plan(), [(0..650, false)]);
        assert_eq!(word_in_music.words(&(0..650), &(0..650)).first(), Some(&(220..430)));
    }

    #[test]
    fn speech_without_text_is_missed_unless_it_ends_the_last_words() {
        let passages = passages("SSSS..SSS..SS");
        assert_eq!(passages.missed(150..560), Some(200..550));
        assert_eq!(passages.missed(0..250), Some(0..250));
        assert_eq!(passages.missed(380..560), None);
    }

    #[test]
    fn a_cue_moves_to_its_voice_only_if_it_is_far_off() {
        let passages = passages(".SS....SS....");
        assert_eq!(passages.fit(0..200), 0..200);
        assert_eq!(passages.fit(140..650), 340..500);
        assert_eq!(passages.fit(200..300), 200..300);
    }

    #[test]
    fn a_window_is_divided_in_its_longest_pause() {
        assert_eq!(passages("SS.SS..SS").divide(&(0..450)), Some(300));
        assert_eq!(passages("SSSSSSSSSS").divide(&(0..500)), Some(250));
        assert_eq!(passages("SSSS").divide(&(0..200)), None);
    }
}
