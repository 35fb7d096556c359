//! The angles of rotary position embeddings.

use std::ops::RangeBounds;

use pewter_graph::{View, ensure};

use super::storage::Class;
use super::{DType, Device, Tensor};
use crate::Result;

/// For each token, the cosine and sine that [`Ops::rope`](super::Ops::rope) turns each pair of a head by.
///
/// Like a [`Weight`](super::Weight), it goes to the device once, at its first use.
#[derive(Debug, Clone)]
pub struct RopeTable(
    /// `[2, tokens, pairs]`: the cosines and then the sines.
    pub(super) Tensor,
);

impl Device {
    /// A table for tokens that have a position on each of one or more axes.
    ///
    /// `axes` gives the elements of a head that each axis turns, and `positions` is `[tokens, axes]`. Pair
    /// `i` of an axis of `n` elements turns by `position * theta^(-2i / n)`, and the axes' pairs follow one
    /// another. For text, `axes` is `[head size]` and `positions` is 0, 1, 2 and so on.
    pub fn rope_table(&self, theta: f32, axes: &[usize], positions: &[f32]) -> Result<RopeTable> {
        ensure!(theta > 0.0 && theta.is_finite(), "theta is {theta}; use a positive one, such as 10000");
        ensure!(
            !axes.is_empty() && axes.iter().all(|size| size.is_multiple_of(2)),
            "the axes turn {axes:?} elements; give at least one axis, and an even number for each"
        );
        ensure!(
            positions.len().is_multiple_of(axes.len()),
            "there are {} positions, but each token needs one for each of {} axes",
            positions.len(),
            axes.len()
        );
        let pairs = axes.iter().fold(0usize, |sum, size| sum.saturating_add(size / 2));
        let tokens = View::dense(&[2, positions.len() / axes.len(), pairs])?.dims[1];
        let frequency = |size: usize, pair: usize| f64::from(theta).powf(-2.0 * pair as f64 / size as f64);
        let of_axis =
            |(axis, &size): (usize, &usize)| (0..size / 2).map(move |pair| (axis, frequency(size, pair)));
        let frequencies: Vec<(usize, f64)> = axes.iter().enumerate().flat_map(of_axis).collect();
        let angles = positions.chunks(axes.len()).flat_map(|token| {
            frequencies.iter().map(|&(axis, frequency)| f64::from(token[axis]) * frequency)
        });
        let (cos, sin): (Vec<f32>, Vec<f32>) =
            angles.map(|angle| (angle.cos() as f32, angle.sin() as f32)).unzip();
        self.rope_table_from(&cos, &sin, tokens)
    }

    /// A table of the caller's own cosines and sines, each `[tokens, pairs]`.
    pub fn rope_table_from(&self, cos: &[f32], sin: &[f32], tokens: usize) -> Result<RopeTable> {
        ensure!(
            cos.len() == sin.len() && tokens > 0 && cos.len().is_multiple_of(tokens),
            "there are {} cosines and {} sines, but both must be whole rows for {tokens} tokens",
            cos.len(),
            sin.len()
        );
        let (values, dims) = ([cos, sin].concat(), [2, tokens, cos.len() / tokens]);
        self.constant_from_bytes(bytemuck::cast_slice(&values), DType::F32, &dims, Class::Table)
            .map(RopeTable)
    }
}

impl RopeTable {
    /// The tokens that it has angles for.
    pub fn tokens(&self) -> usize {
        self.0.dims()[1]
    }

    /// The pairs that it turns in each head.
    pub fn pairs(&self) -> usize {
        self.0.dims()[2]
    }

    /// Some of its tokens, without a copy: the newest one, say, while decoding.
    pub fn slice(&self, tokens: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(1, tokens).map(Self)
    }

    /// A table for its tokens and then those of `next`, as for text followed by an image.
    pub fn join(&self, next: &Self) -> Result<Self> {
        next.0.check_device("the second table", &self.0.shared)?;
        ensure!(
            self.pairs() == next.pairs(),
            "cannot join tables of {} and {} pairs",
            self.pairs(),
            next.pairs()
        );
        let both = |part: usize| -> Result<Vec<f32>> {
            Ok([self.0.slice(0, part..=part)?.to_vec()?, next.0.slice(0, part..=part)?.to_vec()?].concat())
        };
        self.0.device().rope_table_from(&both(0)?, &both(1)?, self.tokens() + next.tokens())
    }
}
