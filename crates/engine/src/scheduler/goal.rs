//! What a sequence is asked for, and what it gives.

use std::ops::Range;
use std::sync::Arc;

use pewter_graph::Sampled;

use super::Drafts;
use crate::Result;
use crate::sampling::Sampler;

/// What is wanted of a sequence once its tokens are in.
pub(crate) enum Goal {
    Draw(Draw),
    /// A row for each of these positions, at most `rows_per_step` at a time.
    Rows {
        kind: RowKind,
        positions: Range<usize>,
        rows_per_step: usize,
    },
    /// Like a draw, but the host picks each token.
    Choose(Chooser),
    /// Only fill the cache.
    Cache,
}

/// Draws tokens until one of `end_tokens` comes or the sequence is `until` tokens long.
pub(crate) struct Draw {
    pub sampler: Sampler,
    pub until: usize,
    pub end_tokens: Vec<u32>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Each token comes with the logits that it was drawn from.
    pub with_logits: bool,
    /// It uses the pages that others have filled, and leaves them its own.
    pub shares_prefix: bool,
    /// Its prompt ends with the result of a tool, so that the next will soon take its place.
    pub follows_tool: bool,
}

impl Draw {
    pub fn new(sampler: Sampler, until: usize, end_tokens: Vec<u32>) -> Self {
        Self {
            sampler,
            until,
            end_tokens,
            constraint: None,
            with_logits: false,
            shares_prefix: false,
            follows_tool: false,
        }
    }

    pub fn free_draws(&self) -> usize {
        self.constraint.as_ref().map_or(usize::MAX, |constraint| constraint.free_draws())
    }
}

/// Picks a token from its logits, and gives its log-probability and whether another is to follow. Whichever thread
/// runs a step calls it, so that all who shared that step are ready for the next.
pub(crate) type Chooser = Box<dyn FnMut(&mut [f32]) -> (Sampled, bool) + Send>;

/// Limits what may be drawn. Whichever thread runs a step calls it: `mask` and `accept`, in turn.
pub(crate) trait Constraint: Send {
    /// As [`pewter_graph::Sampling::mask`].
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>>;
    fn accept(&mut self, token: u32) -> Result<()>;

    /// How many of the next draws are sure to have no mask, whatever is drawn. Steps and drafts may run so far ahead.
    fn free_draws(&self) -> usize {
        0
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RowKind {
    Logits,
    /// The residual stream before the final norm.
    Hidden,
}

#[derive(Debug)]
pub(crate) enum Output {
    Token(Drawn),
    /// The next whole rows.
    Rows(Vec<f32>),
}

#[derive(Debug)]
pub(crate) struct Drawn {
    pub token: u32,
    /// As [`pewter_graph::Sampled::logprob`].
    pub logprob: f32,
    /// Before any penalty, bias or mask.
    pub logits: Option<Vec<f32>>,
    /// Its part in a draft. Those that were rejected count with the token drawn in their place.
    pub drafts: Drafts,
}

/// A step reads one kind of result for all of its outputs, so only goals of one kind share it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Draw,
    Logits,
    Hidden,
    Cache,
}

impl Kind {
    pub const COUNT: usize = Self::Cache as usize + 1;
}

impl Goal {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Draw(_) => Kind::Draw,
            Self::Rows { kind: RowKind::Hidden, .. } => Kind::Hidden,
            Self::Rows { kind: RowKind::Logits, .. } | Self::Choose(_) => Kind::Logits,
            Self::Cache => Kind::Cache,
        }
    }
}
