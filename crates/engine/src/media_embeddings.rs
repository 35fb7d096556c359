//! Rows from a tower, in the place of some of a sequence's embeddings.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::{Engine, Error, Result};

/// The tokens at its positions are placeholders.
#[derive(Debug, Clone)]
pub struct MediaEmbeddings {
    pub(crate) positions: Range<usize>,
    pub(crate) values: Arc<[f32]>,
    /// Its rows and columns, for a model whose positions have a height and a width.
    grid: Option<[usize; 2]>,
    /// Whether its rows see one another, and so must be in one step.
    pub(crate) two_way: bool,
    /// Tells it from any other in the prefix cache.
    digest: [u8; 32],
}

impl MediaEmbeddings {
    /// `values` has a row of the model's width for each of `positions`.
    pub fn new(positions: Range<usize>, values: Arc<[f32]>, grid: Option<[usize; 2]>) -> Self {
        let shape = format!("{positions:?} {grid:?}");
        let digest = Sha256::new().chain_update(shape).chain_update(bytemuck::cast_slice(&values)).finalize();
        Self { positions, values, grid, two_way: false, digest: digest.into() }
    }
}

impl Engine {
    /// Checks that they lie in order among a sequence's `tokens`, and have the model's width.
    pub(crate) fn check_media(&self, media_embeddings: &[MediaEmbeddings], tokens: usize) -> Result<()> {
        let mut end = 0;
        for MediaEmbeddings { positions, values, grid, two_way, .. } in media_embeddings {
            let most = self.scheduler.lock().limits.slots.map_or(usize::MAX, |slots| slots.longest_segment);
            require!(
                !two_way || positions.len() <= most,
                "a picture of {} tokens is more than the {most} that this model can read at once; lower max_soft_tokens \
                 in its processor's settings",
                positions.len()
            );
            let Some(width) = self.media_width else {
                return Err(Error::Invalid(
                    "this model takes only text; use one that was trained with pictures or sound".into(),
                ));
            };
            let fills = values.len() == positions.len() * width
                && grid.is_none_or(|[rows, columns]| rows * columns == positions.len());
            require!(
                end <= positions.start && !positions.is_empty() && positions.end <= tokens && fills,
                "{} values do not make rows of {width} for the positions {positions:?} of {tokens} tokens; use the \
                     towers that came with the model",
                values.len()
            );
            end = positions.end;
        }
        Ok(())
    }
}

/// A sequence's, in their order.
#[derive(Debug, Clone, Default)]
pub(crate) struct SequenceMedia(pub Vec<MediaEmbeddings>);

impl SequenceMedia {
    /// What tells these positions from others that have the same tokens and follow the same prefix.
    pub fn digests(&self, positions: Range<usize>) -> Vec<[u8; 32]> {
        let starting = self.0.iter().filter(|media| positions.contains(&media.positions.start));
        starting.map(|media| media.digest).collect()
    }

    /// Each that has some of `positions`, with those.
    pub fn within(&self, positions: Range<usize>) -> impl Iterator<Item = (&MediaEmbeddings, Range<usize>)> {
        self.0.iter().filter_map(move |media| {
            let Range { start, end } = media.positions;
            let shared = start.max(positions.start)..end.min(positions.end);
            (!shared.is_empty()).then_some((media, shared))
        })
    }

    /// As [`pewter_graph::Segment::two_way`].
    pub fn two_way(&self, positions: Range<usize>) -> Vec<Range<usize>> {
        self.within(positions)
            .filter(|(media, _)| media.two_way)
            .map(|(media, _)| media.positions.clone())
            .collect()
    }

    /// As [`pewter_graph::Segment::mrope_positions`]. A grid takes as many places as its longer side.
    pub fn mrope_positions(&self, positions: Range<usize>) -> Vec<[u32; 3]> {
        let grids = Vec::from_iter(self.0.iter().filter_map(|media| Some((&media.positions, media.grid?))));
        let place = |position: usize| {
            let mut spared = 0;
            for &(held, [rows, columns]) in grids.iter().take_while(|(held, _)| held.start <= position) {
                if position < held.end {
                    let (corner, at) = (held.start - spared, position - held.start);
                    return [corner, corner + at / columns, corner + at % columns];
                }
                spared += held.len() - rows.max(columns);
            }
            [position - spared; 3]
        };
        positions.filter(|_| !grids.is_empty()).map(|position| place(position).map(|at| at as u32)).collect()
    }
}
