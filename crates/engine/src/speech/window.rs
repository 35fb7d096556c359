//! A window that has been encoded, as a sequence of the decoder's scheduler.

use std::sync::PoisonError;

use pewter_graph::Sampled;

use super::Transcriber;
use crate::batch::Batch;
use crate::scheduler::{Chooser, Goal, Output, RowKind, STEP_TOKENS};
use crate::{Error, Result};

pub struct Window {
    batch: Batch,
    /// What its text starts with. A later prompt that starts alike is not computed again.
    prompt: Vec<u32>,
}

impl Transcriber {
    /// Encodes a window of `[bins, WHISPER_FRAMES]`. `cancelled` is asked between layers.
    pub fn listen(&self, features: &[f32], cancelled: &mut dyn FnMut() -> bool) -> Result<Window> {
        let network = self.network.lock().unwrap_or_else(PoisonError::into_inner);
        let mut encoder = network.compile(&self.encoder.graph)?;
        encoder.write(self.encoder.features, features)?;
        let mut rows = encoder.run(&mut |_| if cancelled() { Err(Error::Cancelled) } else { Ok(()) })?;
        drop((encoder, network));
        let batch = Batch::open(&self.decoder, 1, self.context());
        batch.set_source(0, rows.swap_remove(0).into());
        Ok(Window { batch, prompt: Vec::new() })
    }
}

impl Window {
    /// The logits of the token that follows `prompt`, which is not empty.
    pub fn logits_after(&mut self, prompt: &[u32]) -> Result<Vec<f32>> {
        let positions = prompt.len() - 1..prompt.len();
        self.start(prompt, Goal::Rows { kind: RowKind::Logits, positions, rows_per_step: STEP_TOKENS });
        let Some(Output::Rows(logits)) = self.batch.next(0)? else { unreachable!("a row was asked for") };
        Ok(logits)
    }

    /// All that `choose` picks after `prompt`.
    pub(super) fn write(
        &mut self,
        prompt: &[u32],
        choose: Chooser,
        cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Sampled>> {
        self.start(prompt, Goal::Choose(choose));
        let mut chosen = Vec::new();
        while let Some(Output::Token(drawn)) = self.batch.next_unless(0, cancelled)? {
            chosen.push(Sampled { token: drawn.token, logprob: drawn.logprob });
        }
        Ok(chosen)
    }

    fn start(&mut self, prompt: &[u32], goal: Goal) {
        // The last token is always computed, for its logits.
        let known =
            self.prompt.iter().zip(&prompt[..prompt.len() - 1]).take_while(|(old, new)| old == new).count();
        self.batch.truncate(0, known);
        self.batch.feed(0, &prompt[known..], goal);
        self.prompt = prompt.to_vec();
    }
}
