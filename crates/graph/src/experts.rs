//! The two ops of a mixture of experts. Both take F32 rows that vary with the step.

use crate::{Activation, Tensor};

/// Chooses the experts with the highest scores for each row of `logits`, `[rows, experts]`.
///
/// The result is F32 `[rows, choices, 2]`: an expert's number and its weight, the best first. Of two that are equal,
/// the lower number is better. Whatever the logits are, the numbers are those of different experts.
#[derive(Debug, Clone, Copy)]
pub struct Route {
    pub logits: Tensor,
    pub choices: usize,
    pub scoring: Scoring,
    /// A weight of `[experts]`, which is added to sigmoid scores for the choice alone.
    pub bias: Option<Tensor>,
    /// Whether the chosen scores are divided by their sum, plus [`Route::LEAST_SUM`]. After a softmax, that gives the
    /// softmax of the chosen logits.
    pub renormalize: bool,
    /// A weight of `[experts]`. An expert's weight is its score times this.
    pub scales: Tensor,
    pub groups: Option<Groups>,
}

/// The experts form `count` equal runs, and only those of the best `kept` can be chosen. A run is as good as its best
/// score after a softmax, and as the sum of its best two, with their bias, after a sigmoid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Groups {
    pub count: usize,
    pub kept: usize,
}

impl Groups {
    /// Whether so many `choices` can be made among so many `experts`.
    pub fn suit(self, experts: usize, choices: usize) -> bool {
        let each = experts / self.count.max(1);
        each >= 2 && each * self.count == experts && self.kept <= self.count && choices <= self.kept * each
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

impl Route {
    /// A GPU ranks them in a workgroup's memory.
    pub const MAX_EXPERTS: usize = 1024;
    pub const MAX_CHOICES: usize = 64;
    pub const LEAST_SUM: f32 = 1e-20;
}

/// For each row of `x`, the sum over its `routes` of that weight times `down(gating(gate(x), up(x)))`, by that
/// expert's matrices.
#[derive(Debug, Clone, Copy)]
pub struct Experts {
    pub x: Tensor,
    /// The result of a [`Route`].
    pub routes: Tensor,
    pub gate: Stack,
    /// Without it, the gating is plain and is only the activation.
    pub up: Option<Stack>,
    pub down: Stack,
    pub gating: Gating,
}

/// A matrix for each expert.
#[derive(Debug, Clone, Copy)]
pub struct Stack {
    /// `[experts, rows, columns]`.
    pub weight: Tensor,
    /// Where the matrix starts within those rows. Many files keep `gate` and `up` in one tensor.
    pub first_row: usize,
    /// A weight of `[experts, the matrix's rows]`.
    pub bias: Option<Tensor>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gating {
    /// `activation(gate) * up`.
    Plain(Activation),
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, once `gate` is at most `limit` and `up` is within it of zero.
    Clamped { alpha: f32, limit: f32 },
}

impl Experts {
    /// The widths of `x` and of an expert are multiples of this, so that kernels can go from one expert's matrix
    /// straight on to another's.
    pub const GRAIN: usize = 32;

    /// `gate`, `down`, and any `up`.
    pub fn stacks(&self) -> Vec<Stack> {
        [self.gate, self.down].into_iter().chain(self.up).collect()
    }
}
