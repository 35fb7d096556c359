//! A language model as the encoder of a prompt: its hidden states, over a sequence that is padded to one length.

use pewter_formats::Checkpoint;
use pewter_graph::{Builder, Shape, Weight};
use pewter_runtime::tensor::internal::Recorded;
use pewter_runtime::tensor::{Device, Tensor};

use super::Tick;
use crate::LanguageModel;
use crate::eager::Result;
use crate::nn::{AttentionMode, Decoder};

pub const MAX_TOKENS: usize = 512;

pub struct Embeddings {
    /// For each of [`MAX_TOKENS`], its chosen hidden states side by side.
    pub values: Vec<f32>,
    /// Those before the padding.
    pub tokens: usize,
}

impl Embeddings {
    pub fn rows(&self, count: usize) -> &[f32] {
        &self.values[..self.values.len() / MAX_TOKENS * count]
    }

    pub(super) fn upload(&self, device: &Device, rows: usize) -> Result<Tensor> {
        Ok(device.tensor(self.rows(rows), &[rows, self.values.len() / MAX_TOKENS])?)
    }
}

pub struct TextEncoder {
    /// It stays in its file, from which a prompt's few rows are read.
    table: Weight,
    layers: Vec<Recorded>,
    states: Vec<usize>,
    /// `[tokens, 1, pairs]`.
    cos_and_sin: [Vec<f32>; 2],
    device: Device,
}

impl TextEncoder {
    /// `states` are rising counts of layers, after each of which the hidden state is wanted.
    pub fn load(device: &Device, checkpoint: &Checkpoint, states: &[usize]) -> Result<Self> {
        let model = LanguageModel::read(checkpoint)?;
        let (config, weights) = (model.config, model.weights(checkpoint));
        let depth = states.last().copied().unwrap_or(0);
        let sees_all =
            |decoder: &&Decoder| decoder.windows.iter().flatten().all(|&window| window >= MAX_TOKENS);
        let Some(decoder) = model.settings().filter(sees_all).filter(|_| (1..config.layers).contains(&depth))
        else {
            return Err(pewter_formats::Error::Unsupported(format!(
                "{} is not this model's text encoder, which has over {depth} layers of full attention; name \
                 that with --text-encoder",
                checkpoint.path().display()
            ))
            .into());
        };
        let rope = decoder.rope.load(&weights)?;
        let layer = |index: usize| -> Result<Recorded> {
            let mut g = Builder::new();
            let turns: &[usize] = &[MAX_TOKENS, 1, rope.frequencies.len()];
            let [x, cos, sin, mask] = [&[MAX_TOKENS, config.width], turns, turns, &[MAX_TOKENS]]
                .map(|dims| g.input(Shape::fixed(dims)));
            let (weights, mode) =
                (weights.scope("layers").scope(index), AttentionMode::Masked { cos, sin, mask });
            let x = decoder.layer(&mut g, &weights, mode, index, x)?;
            g.output(x)?;
            Ok(Recorded::new(device, g.finish())?)
        };
        let angles = (0..MAX_TOKENS).flat_map(|at| rope.frequencies.iter().map(move |rate| at as f32 * rate));
        Ok(Self {
            table: weights.get("embed_tokens.weight", &[config.vocabulary, config.width])?,
            layers: (0..depth).map(layer).collect::<Result<_>>()?,
            states: states.to_vec(),
            cos_and_sin: [f32::cos, f32::sin]
                .map(|wave| angles.clone().map(|at| wave(at) * rope.scale).collect()),
            device: device.clone(),
        })
    }

    /// `tokens` are at most [`MAX_TOKENS`].
    pub fn encode(&self, tokens: &[u32], padding: u32, tick: Tick) -> Result<Embeddings> {
        let (device, width) = (&self.device, self.table.columns());
        let mut rows = Vec::with_capacity(MAX_TOKENS * width);
        for id in (0..MAX_TOKENS).map(|at| tokens.get(at).copied().unwrap_or(padding) as usize) {
            rows.extend(self.table.slice_rows(id..id + 1)?.to_f32()?);
        }
        let mask = Vec::from_iter((0..MAX_TOKENS).map(|at| f32::from(at < tokens.len())));
        let mask = device.tensor(&mask, &[MAX_TOKENS])?;
        let turns = |values: &Vec<f32>| device.tensor(values, &[MAX_TOKENS, 1, values.len() / MAX_TOKENS]);
        let (cos, sin) = (turns(&self.cos_and_sin[0])?, turns(&self.cos_and_sin[1])?);

        let (mut x, mut states) = (device.tensor(&rows, &[MAX_TOKENS, width])?, Vec::new());
        for (layer, done) in self.layers.iter().zip(1..) {
            x = layer.run(&[&x, &cos, &sin, &mask])?;
            if self.states.contains(&done) {
                states.push(x.clone());
            }
            tick(done as f64 / self.layers.len() as f64)?;
        }
        let values = device.concat(&Vec::from_iter(&states), 1)?.to_vec()?;
        Ok(Embeddings { values, tokens: tokens.len() })
    }
}
