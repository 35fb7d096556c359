//! Prompt lookup: guesses that a sequence goes on as it did after an earlier run of its latest tokens.

use std::collections::HashMap;

use crate::Result;
use crate::sampling::Sampler;
use crate::scheduler::Drafter;

/// Shorter runs recur by chance, and what follows them seldom does.
const MIN_MATCH: usize = 3;
/// These two bound the search for each token.
const LONGEST_MATCH: usize = 32;
const MAX_CANDIDATES: usize = 32;

#[derive(Default)]
pub(crate) struct Lookup {
    tokens: Vec<u32>,
    /// Where each run of [`MIN_MATCH`] tokens last ended.
    latest: HashMap<[u32; MIN_MATCH], usize>,
    /// For each token, where the run that ends with it ended the time before.
    earlier: Vec<Option<usize>>,
}

impl Lookup {
    /// The length and the last position of the longest earlier match, and of those the latest.
    fn best_match(&self) -> Option<(usize, usize)> {
        let length = |last: usize| {
            let pairs = self.tokens[..=last].iter().rev().zip(self.tokens.iter().rev());
            pairs.take(LONGEST_MATCH).take_while(|(then, now)| then == now).count()
        };
        let candidates = std::iter::successors(*self.earlier.last()?, |&last| self.earlier[last]);
        candidates.take(MAX_CANDIDATES).map(|last| (length(last), last)).max()
    }
}

impl Drafter for Lookup {
    fn follow(&mut self, tokens: &[u32]) -> bool {
        if !tokens.starts_with(&self.tokens) {
            *self = Self::default();
        }
        for (position, &token) in tokens.iter().enumerate().skip(self.tokens.len()) {
            self.tokens.push(token);
            self.earlier.push(self.tokens.last_chunk().and_then(|run| self.latest.insert(*run, position)));
        }
        matches!(self.earlier.last(), Some(Some(_)))
    }

    fn draft(&mut self, most: usize, _: &Sampler) -> Result<Vec<u32>> {
        let Some((length, last)) = self.best_match() else { return Ok(Vec::new()) };
        // A longer match earns a longer guess. One that reaches the present goes round again.
        Ok(self.tokens[last + 1..].iter().cycle().take(most.min(length - 1)).copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_continues_the_longest_match_of_each_sequence() {
        let mut lookup = Lookup::default();
        let mut guess = |text: &str| {
            let has_guess = lookup.follow(&Vec::from_iter(text.bytes().map(u32::from)));
            let draft = lookup.draft(4, &Sampler::greedy()).unwrap();
            assert_eq!(has_guess, !draft.is_empty());
            String::from_iter(draft.into_iter().filter_map(char::from_u32))
        };
        assert_eq!(guess("abcdefgh ab"), "");
        assert_eq!(guess("abcdefgh abc"), "de");
        assert_eq!(guess("abc12 abc34-abc"), "34", "the latest of equals");
        assert_eq!(guess("xyabc12345 abc67 xyabc"), "1234");
        assert_eq!(guess("abababab"), "abab");
        assert_eq!(guess("bab"), "", "nothing is left of the sequence before");
    }
}
