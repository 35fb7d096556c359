use std::num::NonZeroUsize;
use std::ops::Range;

use crate::scheduler::{Goal, Output, RowKind, STEP_TOKENS};
use crate::{Engine, MediaEmbeddings, Result};

/// Logits that a step may hold when the caller has not fixed its size. With a large vocabulary they
/// would otherwise take more memory than a small model.
const STEP_LOGIT_BYTES: usize = 32 << 20;

impl Engine {
    /// A step has room for the logits of each row that it gives out, so rows are given out a few at a time.
    pub(crate) fn rows_per_step(&self) -> usize {
        (STEP_LOGIT_BYTES / size_of::<f32>() / self.vocabulary()).max(1)
    }

    /// The logits after each of `tokens`, as `[tokens, vocabulary]`, fed `step` tokens at a time.
    pub fn logits(&self, tokens: &[u32], step: Option<NonZeroUsize>) -> Result<Vec<f32>> {
        self.logits_with(tokens, step, Vec::new())
    }

    /// The same, with rows from towers in the place of some embeddings.
    pub fn logits_with(
        &self,
        tokens: &[u32],
        step: Option<NonZeroUsize>,
        media_embeddings: Vec<MediaEmbeddings>,
    ) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for rows in self.logit_rows_with(tokens, 0..tokens.len(), step, media_embeddings)? {
            logits.extend(rows?);
        }
        Ok(logits)
    }

    /// The logits at `positions`, a few whole rows at a time.
    pub fn logit_rows(
        &self,
        tokens: &[u32],
        positions: Range<usize>,
        step: Option<NonZeroUsize>,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>> + use<>> {
        self.logit_rows_with(tokens, positions, step, Vec::new())
    }

    pub fn logit_rows_with(
        &self,
        tokens: &[u32],
        positions: Range<usize>,
        step: Option<NonZeroUsize>,
        media_embeddings: Vec<MediaEmbeddings>,
    ) -> Result<impl Iterator<Item = Result<Vec<f32>>> + use<>> {
        self.check_tokens(tokens, 0)?;
        self.check_inserts(&media_embeddings, tokens.len())?;
        let (step_tokens, rows_per_step) = match step {
            Some(step) => (step.get().min(tokens.len()), step.get().min(tokens.len())),
            None => (STEP_TOKENS, self.rows_per_step()),
        };
        let batch = self.batch(1, step_tokens);
        batch.feed_with(
            0,
            tokens,
            Goal::Rows { kind: RowKind::Logits, positions, rows_per_step },
            media_embeddings,
        );
        Ok(std::iter::from_fn(move || match batch.next(0) {
            Ok(Some(Output::Rows(rows))) => Some(Ok(rows)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        }))
    }
}
