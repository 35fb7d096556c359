//! The ops that carry a state of a fixed size from token to token.

use crate::{Graph, Result, StateId, Tensor};

/// Convolves each channel of `x`, `[tokens, channels]`, over its sequence, which is zeros before position 0. Then it
/// adds `bias`, and applies SiLU if asked.
#[derive(Debug, Clone, Copy)]
pub struct CausalConv {
    pub x: Tensor,
    /// A weight of `[channels, kernel_size]`, whose last column is for the token itself.
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub silu: bool,
    /// It has room for `kernel_size` rows of `x`.
    pub state: StateId,
}

impl CausalConv {
    /// The weight as `[kernel_size, channels]`, which suits a pass over channels, and the bias or zeros.
    pub fn planes(&self, graph: &Graph) -> Result<(Vec<f32>, Vec<f32>)> {
        let weight = |tensor| graph.weight(tensor).expect("the builder takes only weights here");
        let (by_channel, size) = (weight(self.weight).to_f32()?, weight(self.weight).columns());
        let planes = (0..size).flat_map(|column| by_channel[column..].iter().step_by(size).copied());
        let bias =
            self.bias.map_or_else(|| Ok(vec![0.0; by_channel.len() / size]), |bias| weight(bias).to_f32());
        Ok((planes.collect(), bias?))
    }
}

/// The gated delta rule, for `heads` square matrices of `size`, which are zero before position 0.
///
/// A token's `qkv` is parted into queries and keys of `key_heads`, and values. Each query and key is divided by
/// `sqrt(its sum of squares + 1e-6)`, and a query also by `sqrt(size)`. Then, for each head and its matrix `S`:
///
/// ```text
/// S *= exp(rate * softplus(a + a_bias))
/// S += k ⊗ (v - k · S) * sigmoid(b)
/// result = rms_norm(q · S) * norm * silu(z)
/// ```
///
/// A step of one token may round otherwise than a longer one, whatever [`crate::EXACT_TOKENS`] says.
#[derive(Debug, Clone, Copy)]
pub struct Delta {
    pub qkv: Tensor,
    pub z: Tensor,
    /// `[tokens, heads]`, as is `b`.
    pub a: Tensor,
    pub b: Tensor,
    /// Weights: two of `[heads]`, and `[size]`.
    pub rate: Tensor,
    pub a_bias: Tensor,
    pub norm: Tensor,
    pub eps: f32,
    pub heads: usize,
    pub size: usize,
    pub key_heads: usize,
    /// Head `h` has key head `h % key_heads`, and otherwise `h / (heads / key_heads)`.
    pub tiled: bool,
    /// A slot of [`Delta::state_bytes`].
    pub state: StateId,
}

impl Delta {
    /// Added to a query's or a key's sum of squares.
    pub const LENGTH_EPS: f32 = 1e-6;

    pub fn state_bytes(heads: usize, size: usize) -> usize {
        heads * size * size * size_of::<f32>()
    }

    /// The length of a row of `qkv`.
    pub fn channels(&self) -> usize {
        (2 * self.key_heads + self.heads) * self.size
    }

    pub fn key_head_of(&self, head: usize) -> usize {
        if self.tiled { head % self.key_heads } else { head / (self.heads / self.key_heads) }
    }
}

/// Mamba-2's selective scan, for `heads` matrices of `[head_dim, state_size]`, which are zero before position 0.
///
/// A token's `xbc` is parted into an `x` for each head, a `b` for each of `groups` runs of heads, and a `c` for each of
/// those. Then, for each head and its matrix `S`:
///
/// ```text
/// step = softplus(dt + dt_bias)
/// S = S * exp(rate * step) + step * x ⊗ b
/// result = (S · c + skip * x) * silu(z)
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Scan {
    pub xbc: Tensor,
    pub z: Tensor,
    /// `[tokens, heads]`.
    pub dt: Tensor,
    /// Weights of `[heads]`.
    pub rate: Tensor,
    pub dt_bias: Tensor,
    pub skip: Tensor,
    pub sizes: ScanSizes,
    /// A slot of [`ScanSizes::state_bytes`].
    pub state: StateId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ScanSizes {
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_size: usize,
}

impl ScanSizes {
    /// What [`ScanSizes::are_supported`] asks.
    pub const RULE: &str = "heads of a multiple of 16 in equal groups, and a state of 32, 64, 96 or 128";

    pub fn are_supported(self) -> bool {
        let Self { heads, head_dim, groups, state_size } = self;
        self.width() > 0
            && heads.is_multiple_of(groups)
            && head_dim.is_multiple_of(16)
            && [32, 64, 96, 128].contains(&state_size)
    }

    /// The length of a row of `z`, and of the result.
    pub fn width(self) -> usize {
        self.heads * self.head_dim
    }

    /// The length of a row of `xbc`.
    pub fn channels(self) -> usize {
        self.width() + 2 * self.groups * self.state_size
    }

    pub fn state_bytes(self) -> usize {
        self.width() * self.state_size * size_of::<f32>()
    }

    /// Where in a row of `xbc` a head has its `x`, its `b` and its `c`.
    pub fn starts(self, head: usize) -> [usize; 3] {
        let b = self.width() + head / (self.heads / self.groups) * self.state_size;
        [head * self.head_dim, b, b + self.groups * self.state_size]
    }
}
