//! What diffusion transformers share: their sizes, and attention over all tokens in pieces that a device has room for.

use std::fmt::Debug;
use std::ops::Range;

use pewter_formats::settings::{MAX_SIZE, check_above, check_size};
use pewter_graph::{Activation, DType, Norm, Origin, RopePairs, Tensor};

use super::runs;
use crate::nn::{Recorder, check_head_dim, try_array};
use crate::{Error, Result};

/// A diffusion transformer, which predicts the flow from a picture to noise.
pub trait Denoiser: Debug + Send + Sync {
    fn sizes(&self) -> Sizes;

    /// The values of [`StepInputs::time`] for `sigma`, the latents' share of noise.
    fn time(&self, sigma: f32) -> Vec<f32>;

    /// The dimensions of [`StepInputs::text`] for a prompt of `tokens`.
    fn text_dims(&self, tokens: usize) -> [usize; 2];

    /// What is made of a prompt's embeddings once for all steps. `None` if a step takes them as they are.
    fn record_text(&self, _: &mut Recorder, _embeddings: Tensor) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// How the latents change with their share of noise, laid out as they are.
    fn record_step(&self, g: &mut Recorder, inputs: &StepInputs) -> Result<Tensor>;
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sizes {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    /// The latents in a token.
    pub token_len: usize,
    /// The text encoder's chosen hidden states, side by side.
    pub text_width: usize,
}

impl Sizes {
    /// Checks them with the elements of a head that each of `count` coordinates rotates, and RoPE's base.
    pub(super) fn check(&self, file: &str, axes: &[usize], count: usize, theta: f32) -> Result<()> {
        let Self { width, heads, .. } = *self;
        check_size(file, "number of channels in a token", self.token_len, MAX_SIZE)?;
        check_size(file, "feed-forward width", self.ffn_width, MAX_SIZE)?;
        check_size(file, "text width", self.text_width, MAX_SIZE)?;
        if !check_size(file, "width", width, MAX_SIZE)?.is_multiple_of(heads) {
            return Err(Error::damaged(file, format!("{heads} heads cannot share a width of {width}")));
        }
        let size = width / heads;
        check_head_dim(file, size)?;
        let are_pairs = axes.iter().all(|axis| (2..=size).contains(axis) && axis.is_multiple_of(2));
        if axes.len() != count || !are_pairs || axes.iter().sum::<usize>() != size {
            let cause =
                format!("its RoPE axes are not {count} even numbers that add up to its head size, {size}");
            return Err(Error::damaged(file, cause));
        }
        check_above(file, "RoPE base", theta, 1.0)
    }
}

pub struct StepInputs<'a> {
    /// `[channels, height, width]`, as is each reference.
    pub(super) latents: Tensor,
    pub(super) references: &'a [Tensor],
    /// One row.
    pub(super) time: Tensor,
    pub(super) text: Tensor,
}

/// Some tokens, the weights that make their queries, keys and values, and the norms of the first two.
pub struct Heads {
    pub x: Tensor,
    pub projections: [Tensor; 3],
    pub norms: [Tensor; 2],
    pub eps: f32,
}

/// The cosines and then the sines that stand for a time, `width` in all.
pub fn sinusoids(time: f32, width: usize) -> Vec<f32> {
    const LONGEST_PERIOD: f32 = 10_000.0;
    let half = width / 2;
    let angles = (0..half).map(|index| time * (-LONGEST_PERIOD.ln() * index as f32 / half as f32).exp());
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
}

impl Recorder<'_> {
    /// The weights of several modules of one shape.
    pub fn weights_of<const N: usize>(&mut self, names: [&str; N], dims: &[usize]) -> Result<[Tensor; N]> {
        try_array(|index| self.weight_of(names[index], dims))
    }

    pub fn swiglu(&mut self, x: Tensor, [gate, up]: [Tensor; 2]) -> Result<Tensor> {
        let (gate, up) = (self.linear(x, gate, None)?, self.linear(x, up, None)?);
        Ok(self.gated(gate, up, Activation::Silu)?)
    }

    /// A layer norm without weights, times `1 + scale`, plus `shift`.
    pub fn ada_norm(&mut self, x: Tensor, scale: Tensor, shift: Option<Tensor>, eps: f32) -> Result<Tensor> {
        Ok(self.norm(x, Norm { centred: true, eps, scale: Some(scale), scale_offset: 1.0, shift })?)
    }

    /// A row in equal parts.
    pub fn split<const N: usize>(&mut self, row: Tensor) -> Result<[Tensor; N]> {
        let len = self.shape(row).last() / N;
        try_array(|index| Ok(self.slice(row, 1, index * len..(index + 1) * len)?))
    }

    /// The queries, keys and values of the rows of all `streams`, one after another, each `[tokens, heads, size]`.
    pub fn project_heads(&mut self, streams: &[Heads], table: [Tensor; 2]) -> Result<[Tensor; 3]> {
        let (mut tokens, mut bounded) = (0, true);
        for Heads { x, norms, .. } in streams {
            tokens += self.dims::<2>(*x)?[0];
            bounded &= self.bounds(norms[0])? && self.bounds(norms[1])?;
        }
        let (width, size) = (self.shape(streams[0].x).last(), 2 * self.shape(table[0]).last());
        // Values have no norm to bound them.
        let (narrow, dims) = (if bounded { DType::F16 } else { DType::F32 }, [tokens, width / size, size]);
        let all = [self.empty(narrow, &dims)?, self.empty(narrow, &dims)?, self.empty(DType::F32, &dims)?];
        let mut start = 0;
        for &Heads { x, projections, norms, eps } in streams {
            let [count, _] = self.dims(x)?;
            for rows in runs(0..count, self.piece_rows(width)) {
                let (x, among_all) = (self.slice(x, 0, rows.clone())?, start + rows.start..start + rows.end);
                let cos = self.slice(table[0], 0, among_all.clone())?;
                let sin = self.slice(table[1], 0, among_all.clone())?;
                for (index, whole) in all.into_iter().enumerate() {
                    let mut place = self.slice(whole, 0, among_all.clone())?;
                    let mut result = self.linear(x, projections[index], None)?;
                    if let Some(&norm) = norms.get(index) {
                        let heads = self.reshape_all(result, &[rows.len(), dims[1], size])?;
                        let normed = self.norm(heads, Norm::rms(Some(norm), eps))?;
                        result = self.rotate(normed, cos, sin, RopePairs::Adjacent)?;
                    } else {
                        place = self.reshape_all(place, &[rows.len(), width])?;
                    }
                    self.store(result, place)?;
                }
            }
            start += count;
        }
        Ok(all)
    }

    /// Whether a norm with this weight keeps a head well within the range of F16.
    fn bounds(&self, norm: Tensor) -> Result<bool> {
        let Origin::Weight(weight) = &self.info(norm).origin else { return Ok(false) };
        let peak = weight.to_f32()?.into_iter().map(f32::abs).fold(0.0, f32::max);
        Ok((0.01..30_000.0 / (weight.columns() as f32).sqrt()).contains(&peak))
    }

    /// What the queries of `rows` find among all tokens, as the first columns of a matrix that has `spare` more.
    pub fn attend_all(&mut self, [q, k, v]: [Tensor; 3], rows: Range<usize>, spare: usize) -> Result<Tensor> {
        let q = self.slice(q, 0, rows)?;
        let dims @ [count, heads, size] = self.dims(q)?;
        let result = self.empty(DType::F32, &[count, heads * size + spare])?;
        let place = self.slice(result, 1, 0..heads * size)?;
        let place = self.reshape_all(place, &dims)?;
        self.attend_rows_into(place, [q, k, v], None, (size as f32).sqrt().recip(), false)?;
        Ok(result)
    }
}
