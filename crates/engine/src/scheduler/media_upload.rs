//! Hands a program the rows that take the place of some tokens' embeddings.

use std::ops::Range;

use pewter_graph::{Program, Result, Step, Token};
use pewter_models::MediaInputs;

use crate::MediaEmbeddings;

/// Some of an attachment's positions, and the row of a step at which they start.
pub(super) struct Placed {
    pub media: MediaEmbeddings,
    pub positions: Range<usize>,
    pub first_row: usize,
}

pub(super) struct MediaUpload {
    inputs: MediaInputs,
    /// How many leading rows of the inputs leave embeddings as they are. Such steps write nothing.
    plain_rows: usize,
}

impl MediaUpload {
    pub fn new(inputs: MediaInputs) -> Self {
        Self { inputs, plain_rows: 0 }
    }

    /// For when the inputs' buffers have been replaced.
    pub fn forget(&mut self) {
        self.plain_rows = 0;
    }

    pub fn fill(&mut self, program: &mut dyn Program, step: &mut Step, placed: &[Placed]) -> Result<()> {
        let (MediaInputs { rows, factors, width, factor, stand_in }, tokens) =
            (self.inputs, step.tokens.len());
        if placed.is_empty() && tokens <= self.plain_rows {
            return Ok(());
        }
        let (mut values, mut each_factor) = (vec![0.0f32; tokens * width], vec![factor; tokens]);
        for Placed { media, positions, first_row } in placed {
            let (skipped, to) =
                (positions.start - media.positions.start, *first_row..first_row + positions.len());
            values[to.start * width..to.end * width]
                .copy_from_slice(&media.values[skipped * width..][..to.len() * width]);
            each_factor[to.clone()].fill(0.0);
            stand_in.inspect(|&id| step.tokens[to].fill(Token::Id(id)));
        }
        self.plain_rows = 0;
        program.write(rows, bytemuck::cast_slice(&values))?;
        program.write(factors, bytemuck::cast_slice(&each_factor))?;
        self.plain_rows = if placed.is_empty() { tokens } else { 0 };
        Ok(())
    }
}
