//! The settings that every language model has, whichever format they were read from.

use pewter_formats::settings::{MAX_HEAD_DIM, MAX_SIZE, check_above, check_size, unsupported};

use crate::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TextConfig {
    pub layers: usize,
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Rows of the embedding table, which may be more than the tokenizer has tokens.
    pub vocabulary: usize,
    /// The longest sequence that the model is meant for.
    pub context: usize,
    pub norm_eps: f32,
    /// Whether the embedding table is also the output head.
    pub tied_embeddings: bool,
}

/// Which projections add a bias.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

impl Biases {
    pub const NONE: Self = Self { qkv: false, attention_output: false, mlp: false };
}

impl TextConfig {
    pub(crate) fn check(&self, file: &str) -> Result<()> {
        let Self { heads, kv_heads, .. } = *self;
        check_size(file, "vocabulary", self.vocabulary, MAX_SIZE)?;
        check_size(file, "width", self.width, MAX_SIZE)?;
        check_size(file, "feed-forward width", self.ffn_width, MAX_SIZE)?;
        check_size(file, "number of heads", heads, MAX_SIZE)?;
        check_size(file, "number of KV heads", kv_heads, heads)?;
        check_size(file, "head size", self.head_dim, MAX_HEAD_DIM)?;
        check_size(file, "context length", self.context, u32::MAX as usize)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::damaged(file, format!("{heads} heads cannot share {kv_heads} KV heads")));
        }
        check_above(file, ("norm epsilon", self.norm_eps.into(), 0.0))
    }
}

pub fn check_windows(file: &str, windows: &[Option<usize>]) -> Result<()> {
    let check = |&window| check_size(file, "sliding window", window, u32::MAX as usize).map(drop);
    windows.iter().flatten().try_for_each(check)
}

/// A flag for each of `count` layers, which is set in all but every `interval`th.
pub fn all_but_every(interval: usize, count: usize) -> Vec<bool> {
    (1..=count).map(|number| !number.is_multiple_of(interval)).collect()
}

pub(super) fn expect_activation(file: &str, stated: Option<&str>, names: &[&str]) -> Result<()> {
    match stated.filter(|name| !names.contains(name)) {
        Some(other) => {
            Err(unsupported(file, format!("the activation {other:?}"), &format!("with {}", names[0])))
        }
        None => Ok(()),
    }
}
