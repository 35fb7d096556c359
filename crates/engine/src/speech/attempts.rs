//! Writes down one window, and does so again at higher temperatures while the text looks wrong.

use std::collections::HashSet;
use std::sync::Arc;

use miniz_oxide::deflate::core::{
    CompressionStrategy, CompressorOxide, TDEFLFlush, compress_to_output, create_comp_flags_from_zip_params,
};
use pewter_graph::Sampled;

use super::Window;
use super::passages::{Evidence, SECOND};
use super::rules::{draw, logprob, restrict};
use super::vocabulary::Vocabulary;
use crate::{Cancel, Result};

/// These four are Whisper's own.
const MAX_COMPRESSION_RATIO: f32 = 2.4;
const MIN_LOGPROB: f32 = -1.0;
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const TEMPERATURE_STEP: f32 = 0.2;
/// Text that repeats, and has more tokens than this for each second, is a loop and need not be finished.
const MAX_TOKENS_PER_SECOND: usize = 12;
const LOOP_CHECK_TOKENS: usize = 16;
/// Above this, a loop is more often ended by chance words than by the right ones, so its window is divided instead.
const MAX_TEMPERATURE_IF_DIVISIBLE: f32 = 0.5;
/// Whisper is less sure of lyrics than of speech.
const MIN_SUNG_LOGPROB: f32 = -1.6;
/// What Whisper invents for music is a short stock phrase or a loop, with fewer different tokens than a line has.
const TOKENS_IN_A_PHRASE: usize = 5;
const TOKENS_IN_A_LINE: usize = 8;

/// What is asked of the model for a window.
pub(super) struct Task<'a> {
    pub vocabulary: &'a Arc<Vocabulary>,
    /// The most tokens for one window.
    pub context: usize,
    pub window: Window,
    pub cancelled: Cancel<'a>,
    /// The tokens before the start, and those after it.
    pub earlier: &'a [u32],
    pub instructions: Vec<u32>,
    pub temperature: f32,
    pub frames: usize,
    pub evidence: Evidence,
    pub is_divisible: bool,
    pub is_whole_recording: bool,
}

/// What the model wrote for a window.
pub(super) struct Attempt {
    pub tokens: Vec<u32>,
    pub text: String,
    /// False if it was stopped before it wrote the end.
    pub is_finished: bool,
    pub scores: Scores,
}

/// How a window's text came about, and how far to trust it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Scores {
    pub temperature: f32,
    pub mean_logprob: f32,
    /// The text's bytes over those that zlib makes of them. It is high if the text repeats.
    pub compression_ratio: f32,
    pub no_speech_probability: f32,
}

impl Attempt {
    pub fn repeats(&self) -> bool {
        self.scores.compression_ratio > MAX_COMPRESSION_RATIO
    }

    pub fn is_empty(&self) -> bool {
        !self.text.chars().any(char::is_alphanumeric)
    }

    pub fn is_sound(&self) -> bool {
        !self.repeats() && !self.is_empty() && self.scores.mean_logprob >= MIN_LOGPROB
    }

    /// Cuts a loop off where it begins to show.
    pub fn end_loop(&mut self, vocabulary: &Vocabulary) {
        while self.repeats() {
            self.tokens.pop();
            self.text = vocabulary.text(&self.tokens);
            self.scores.compression_ratio = compression_ratio(&self.text);
        }
    }

    /// Whisper's own test.
    fn is_silence(&self) -> bool {
        self.scores.no_speech_probability > NO_SPEECH_PROBABILITY && self.scores.mean_logprob < MIN_LOGPROB
    }
}

impl Task<'_> {
    /// The first attempt that is sound, or else the best. `None` if nobody seems to have said it.
    pub(super) fn write(mut self) -> Result<Option<Attempt>> {
        let mut best = self.attempt(self.temperature, true)?;
        for step in 1.. {
            let temperature = self.temperature + step as f32 * TEMPERATURE_STEP;
            let hottest =
                if best.repeats() && self.is_divisible { MAX_TEMPERATURE_IF_DIVISIBLE } else { 1.01 };
            let is_worth_another = match self.evidence {
                Evidence::Speech => !best.is_sound(),
                Evidence::Word => {
                    best.repeats() && best.scores.no_speech_probability <= NO_SPEECH_PROBABILITY
                }
                // More attempts would only be more chances to invent something.
                _ => false,
            };
            if !is_worth_another || temperature > hottest {
                break;
            }
            let next = self.attempt(temperature, true)?;
            let rank = |attempt: &Attempt| {
                let is_usable = !attempt.is_empty() && (attempt.is_finished || !attempt.repeats());
                (attempt.is_sound(), is_usable, attempt.scores.mean_logprob)
            };
            if rank(&next) > rank(&best) {
                best = next;
            }
        }
        if !self.was_said(&best) {
            return Ok(None);
        }
        self.reword(&mut best)?;
        Ok(Some(best))
    }

    /// Whisper errs a little less without timestamps. A recording that is one segment needs them only at its ends,
    /// so the words between those are written once more.
    fn reword(&mut self, timed: &mut Attempt) -> Result<()> {
        let words = timed.tokens.iter().filter(|&&token| token < self.vocabulary.end).count();
        let is_one_segment =
            timed.tokens.iter().skip(1).take(words).all(|&token| token < self.vocabulary.end);
        if !(self.is_whole_recording && is_one_segment && words > 0 && timed.tokens.len() <= words + 2) {
            return Ok(());
        }
        let mut plain = self.attempt(self.temperature, false)?;
        // It may also stop early without them.
        if plain.is_sound() && plain.is_finished && 3 * plain.tokens.len() >= 2 * words {
            plain.tokens = [&timed.tokens[..1], &plain.tokens, &timed.tokens[1 + words..]].concat();
            *timed = plain;
        }
        Ok(())
    }

    /// The less the detector found, the more Whisper's text must look like something that it heard.
    fn was_said(&self, attempt: &Attempt) -> bool {
        let Scores { mean_logprob, no_speech_probability, .. } = attempt.scores;
        let different = attempt.tokens.iter().filter(|&&token| token < self.vocabulary.end);
        let different = HashSet::<_>::from_iter(different).len();
        // A chorus repeats too, but ends, and has more to it than a loop.
        let is_text = no_speech_probability <= NO_SPEECH_PROBABILITY
            && !attempt.is_empty()
            && (!attempt.repeats() || attempt.is_finished && different >= 3 * TOKENS_IN_A_LINE);
        let fills_window = different >= TOKENS_IN_A_PHRASE && 2 * different * SECOND >= 3 * self.frames;
        match self.evidence {
            Evidence::Speech => true,
            // A lone token, mostly "you", is what Whisper writes when it has heard nothing.
            Evidence::Word if different == 1 => is_text,
            Evidence::Word => !attempt.is_silence() && !attempt.repeats() && !attempt.is_empty(),
            Evidence::Syllable => is_text && mean_logprob >= MIN_LOGPROB,
            Evidence::Traces | Evidence::Sound => {
                let lines = if self.evidence == Evidence::Traces { 1 } else { 2 };
                let is_phrase = fills_window && mean_logprob >= MIN_LOGPROB;
                is_text
                    && (is_phrase
                        || different >= lines * TOKENS_IN_A_LINE && mean_logprob >= MIN_SUNG_LOGPROB)
            }
        }
    }

    fn attempt(&mut self, temperature: f32, timestamps: bool) -> Result<Attempt> {
        let vocabulary = self.vocabulary.clone();
        let mut prompt = [self.earlier, &[vocabulary.start]].concat();
        let no_speech_probability = logprob(&self.window.logits_after(&prompt)?, vocabulary.no_speech).exp();
        prompt.extend(&self.instructions);
        prompt.extend((!timestamps).then_some(vocabulary.no_timestamps));
        let (room, frames) = (self.context - prompt.len(), self.frames);
        // A passage starts with its speech. Anywhere else that may come late.
        let may_be_late = matches!(self.evidence, Evidence::Traces | Evidence::Sound);
        let latest_start = if may_be_late { usize::MAX } else { vocabulary.latest_start };
        let mut written = Vec::new();
        let choose = move |logits: &mut [f32]| {
            restrict(logits, &vocabulary, &written, timestamps.then_some(latest_start));
            // The same recording always gives the same text.
            let seed = u64::from(temperature.to_bits()) << 32 | written.len() as u64;
            let token = draw(logits, temperature, seed);
            written.push(token);
            let loops = written.len() * SECOND > MAX_TOKENS_PER_SECOND * frames
                && written.len().is_multiple_of(LOOP_CHECK_TOKENS)
                && compression_ratio(&vocabulary.text(&written)) > MAX_COMPRESSION_RATIO;
            let goes_on = token != vocabulary.end && written.len() < room && !loops;
            (Sampled { token, logprob: logprob(logits, token) }, goes_on)
        };
        let chosen = self.window.write(&prompt, Box::new(choose), self.cancelled)?;
        let mean_logprob = chosen.iter().map(|one| one.logprob).sum::<f32>() / chosen.len() as f32;
        let mut tokens = Vec::from_iter(chosen.iter().map(|one| one.token));
        let is_finished = tokens.pop_if(|last| *last == self.vocabulary.end).is_some();
        let text = self.vocabulary.text(&tokens);
        let compression_ratio = compression_ratio(&text);
        let scores = Scores { temperature, mean_logprob, compression_ratio, no_speech_probability };
        Ok(Attempt { tokens, text, is_finished, scores })
    }
}

/// zlib takes the shorter of its fixed code and one made for the text, where miniz takes only the second.
fn compression_ratio(text: &str) -> f32 {
    let text = text.trim().as_bytes();
    let size = |strategy: CompressionStrategy| {
        let mut compressor = CompressorOxide::new(create_comp_flags_from_zip_params(6, 15, strategy as i32));
        let mut size = 0;
        compress_to_output(&mut compressor, text, TDEFLFlush::Finish, |bytes| {
            size += bytes.len();
            true
        });
        size
    };
    text.len() as f32 / size(CompressionStrategy::Default).min(size(CompressionStrategy::Fixed)) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes are those of Python's `zlib.compress`.
    #[test]
    fn the_compression_ratio_is_zlibs() {
        for (text, size) in [
            ("Ha ".repeat(5) + "ha", 15.0),
            ("the next day, ".repeat(6) + "the end.", 29.0),
            ("ha ".repeat(443) + "ha", 22.0),
            (
                "The ferry leaves the harbour at seven in the morning, and it comes back before dark.".into(),
                79.0,
            ),
            ("Да, да, да, да, да, да, да, да.".into(), 19.0),
        ] {
            assert_eq!(compression_ratio(&text), text.len() as f32 / size, "{text}");
        }
    }
}
