//! Goes through a recording's passages in windows of up to 30 s, so that all of their speech is written once.

use std::ops::Range;

use pewter_media::sound::{WHISPER_FRAMES, WhisperFeatures};

use super::attempts::{Attempt, Task};
use super::passages::{Evidence, Passages, SECOND};
use super::{Progress, Segment, TranscribeOptions, Transcriber, Watch};
use crate::{Error, Result};

/// Less speech than this, such as a greeting, is a poor guide to the language.
const LANGUAGE_SAMPLE: usize = 6 * SECOND;
/// Whisper seldom hears a language in music or noise with more than this probability, or in a word with less.
const LANGUAGE_IN_SOUND: f32 = 0.7;
const LANGUAGE_IN_A_WORD: f32 = 0.3;
const FRAMES_PER_TIMESTAMP: usize = 2;

pub(super) struct Listener<'a> {
    pub model: &'a Transcriber,
    pub options: &'a TranscribeOptions,
    /// The prompt's tokens.
    pub earlier: Vec<u32>,
    pub features: WhisperFeatures,
    pub passages: Passages,
    pub language: Option<usize>,
    pub segments: Vec<Segment>,
    pub watch: Watch<'a>,
}

/// Where the next window lies.
struct Next {
    start: usize,
    /// Where it must end, if Whisper skipped some speech and then went on.
    cut: Option<usize>,
    /// Whether Whisper has heard this once, and wrote nothing for it.
    was_skipped: bool,
}

impl Listener<'_> {
    pub fn run(&mut self) -> Result<()> {
        let plan = self.passages.plan();
        if self.language.is_none() {
            self.sample_language(&plan)?;
        }
        for (frames, is_passage) in plan {
            self.hear(frames, is_passage, false)?;
        }
        let seconds = self.features.seconds();
        let progress = Progress { seconds_done: seconds, seconds: Some(seconds), segments: &self.segments };
        (self.watch)(progress).continue_value().ok_or(Error::Cancelled)
    }

    /// Takes it from the first window with enough speech, or else from that with the most.
    fn sample_language(&mut self, plan: &[(Range<usize>, bool)]) -> Result<()> {
        let windows = plan.iter().filter(|(_, is_passage)| *is_passage).map(|(frames, _)| window_at(frames));
        let windows = windows.filter(|window| self.passages.evidence(window, true) == Some(Evidence::Speech));
        let best = windows.rev().max_by_key(|window| self.passages.speech_in(window).min(LANGUAGE_SAMPLE));
        // The very first window tells it as it is heard.
        if let Some(best) = best.filter(|best| best.start != plan[0].0.start) {
            self.language = Some(self.listen(&best, None, false)?.1);
        }
        Ok(())
    }

    fn hear(&mut self, mut frames: Range<usize>, is_passage: bool, mut was_skipped: bool) -> Result<()> {
        // Where windows must end, since a longer one was not written down whole. The nearest is the last.
        let mut cuts = Vec::new();
        while !frames.is_empty() {
            cuts.retain(|&cut| cut > frames.start);
            let window = window_at(&(frames.start..cuts.last().copied().unwrap_or(frames.end)));
            let Some(evidence) = self.passages.evidence(&window, is_passage) else {
                frames.start = window.end;
                continue;
            };
            let (Some(mut attempt), _) = self.listen(&window, Some(evidence), was_skipped)? else {
                if evidence == Evidence::Word {
                    self.warn(&window, "may be a word, but none can be made out");
                }
                // A word that is lost among 30 s of music can be made out alone.
                for word in self.passages.words(&window, &window).into_iter().filter(|_| !is_passage) {
                    if self.passages.evidence(&word, true) != Some(Evidence::Syllable) {
                        self.hear(word, true, true)?;
                    }
                }
                frames.start = window.end;
                continue;
            };
            if evidence == Evidence::Speech && (attempt.repeats() || attempt.is_empty()) {
                // What was truly said many times is written so in each part, and a loop spoils only its own.
                if let Some(cut) = self.passages.divide(&window) {
                    cuts.push(cut);
                    continue;
                }
                if attempt.is_empty() {
                    self.warn(&window, "is speech, but no words can be made out");
                } else if !attempt.is_finished {
                    self.warn(&window, "makes the model loop, so its text is cut off");
                    attempt.end_loop(&self.model.vocabulary);
                }
            }
            let next = self.keep(&attempt, &window, is_passage);
            (frames.start, was_skipped) = (next.start, next.was_skipped);
            cuts.extend(next.cut);
        }
        Ok(())
    }

    /// The window's text if it is speech, and its language. Without `evidence`, only the language is sought.
    fn listen(
        &mut self,
        frames: &Range<usize>,
        evidence: Option<Evidence>,
        was_skipped: bool,
    ) -> Result<(Option<Attempt>, usize)> {
        let (model, seconds) = (self.model, Some(self.features.seconds()));
        let seconds_done = if evidence.is_some() { self.time(frames.start) } else { 0.0 };
        let progress = Progress { seconds_done, seconds, segments: &self.segments };
        let mut cancelled = || (self.watch)(progress).is_break();
        let heard = self
            .features
            .window(frames.clone(), || if cancelled() { Err(Error::Cancelled) } else { Ok(()) })?;
        let mut window = model.listen(&heard, &mut cancelled)?;
        let (language, probability) = window.language(&model.vocabulary, self.language)?;
        let is_worth_writing = |evidence: &Evidence| match evidence {
            Evidence::Sound => probability >= LANGUAGE_IN_SOUND,
            Evidence::Traces => probability >= LANGUAGE_IN_A_WORD,
            Evidence::Word | Evidence::Syllable if was_skipped => probability >= LANGUAGE_IN_A_WORD,
            _ => true,
        };
        let Some(evidence) = evidence.filter(is_worth_writing) else { return Ok((None, language)) };
        let task = Task {
            vocabulary: &model.vocabulary,
            context: model.context(),
            window,
            cancelled: &mut cancelled,
            earlier: &self.earlier,
            instructions: model.vocabulary.task(language, self.options.translate),
            temperature: self.options.temperature,
            frames: frames.len(),
            evidence,
            is_whole_recording: frames.len() == self.features.frames(),
            is_divisible: self.passages.divide(frames).is_some(),
        };
        let attempt = task.write()?;
        self.language = attempt.as_ref().map(|_| language).or(self.language);
        Ok((attempt, language))
    }

    /// Keeps the attempt's whole segments.
    fn keep(&mut self, attempt: &Attempt, window: &Range<usize>, is_passage: bool) -> Next {
        let vocabulary = &self.model.vocabulary;
        let (stretches, settled) = split(&attempt.tokens, vocabulary.first_timestamp());
        let frame = |offset: usize| window.end.min(window.start + offset);
        let mut written_to = window.start;
        for (frames, tokens) in stretches {
            let (cue, text) = (frame(frames.start)..frame(frames.end), vocabulary.text(tokens));
            // What starts after the sound has ended is invented.
            if text.trim().is_empty() || cue.start == window.end {
                continue;
            }
            if attempt.is_sound()
                && written_to > window.start
                && let Some(missed) = self.passages.missed(written_to..cue.start)
            {
                return Next { start: missed.start, cut: Some(missed.end), was_skipped: true };
            }
            written_to = cue.end;
            let cue = if is_passage { self.passages.fit(cue) } else { cue };
            self.segments.push(Segment {
                start: self.time(cue.start),
                end: self.time(cue.end),
                text,
                tokens: tokens.to_vec(),
                first_frame: window.start,
                scores: attempt.scores,
            });
        }
        // Whisper may say that the window holds no more, and be wrong.
        let missed = self.passages.missed(written_to..window.end).filter(|_| written_to > window.start);
        let missed = missed.filter(|_| settled == WHISPER_FRAMES).map(|missed| missed.start);
        Next { start: missed.unwrap_or(frame(settled)), cut: None, was_skipped: missed.is_some() }
    }

    fn warn(&self, window: &Range<usize>, fault: &str) {
        let [from, to] = [window.start, window.end].map(|frame| self.time(frame));
        tracing::warn!("the sound from {from:.1} to {to:.1} s {fault}; a larger model may do better");
    }

    fn time(&self, frame: usize) -> f64 {
        if frame == self.features.frames() { self.features.seconds() } else { frame as f64 / SECOND as f64 }
    }
}

fn window_at(frames: &Range<usize>) -> Range<usize> {
    frames.start..frames.end.min(frames.start + WHISPER_FRAMES)
}

/// A segment's frames within the window, and its tokens.
type Stretch<'a> = (Range<usize>, &'a [u32]);

/// Cuts a window's tokens at their timestamps into whole segments, and says how many frames those settle.
/// One that the window's end cut off is left to the next.
fn split(tokens: &[u32], first_timestamp: u32) -> (Vec<Stretch<'_>>, usize) {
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
