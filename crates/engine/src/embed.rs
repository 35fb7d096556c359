//! One vector for a text: the model's last hidden states, pooled and scaled to unit length.

use pewter_formats::{Checkpoint, Pooling};
use pewter_text::EncodeOptions;

use crate::bounds::Bounds;
use crate::scheduler::{Goal, Kind, Output, STEP_TOKENS};
use crate::{Cancel, Error, Result, TextModel};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EmbedInput {
    /// It gets the tokens that the tokenizer puts around a text. The spelling of a control token stays text.
    Text(String),
    /// Taken as they are.
    Tokens(Vec<u32>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Embedding {
    /// As long as the model is wide, and of unit length.
    pub vector: Vec<f32>,
    /// How many tokens the model read.
    pub tokens: usize,
}

/// What the host needs to turn hidden states into an embedding.
pub(crate) struct Embedder {
    /// A pooling that cannot be done matters only once there is something to embed.
    pooling: Result<Option<Pooling>, String>,
    only_embeds: bool,
    norm_weight: Vec<f32>,
    norm_eps: f32,
}

impl Embedder {
    pub fn new(checkpoint: &Checkpoint, given: Option<Pooling>) -> Result<Self> {
        let (norm_weight, norm_eps) = pewter_models::final_norm(checkpoint)?;
        let pooling = pewter_models::pooling(checkpoint)
            .map(|stated| stated.or(given))
            .map_err(|error| error.to_string());
        match pooling {
            Ok(used) if given.is_some() && used != given => {
                tracing::warn!("this model's files state its pooling, so --pooling does not apply to it");
            }
            Ok(Some(Pooling::FirstToken)) => tracing::warn!(
                "this model's first token sees none after it, so with cls pooling all texts that start alike \
                 get one vector; use --pooling mean or last"
            ),
            _ => {}
        }
        let only_embeds = pewter_models::only_embeds(checkpoint);
        Ok(Self { pooling, only_embeds, norm_weight: norm_weight.to_f32()?, norm_eps })
    }

    /// Adds rows of the residual stream to `sum`, each after the model's final norm.
    fn accumulate(&self, rows: &[f32], sum: &mut [f64]) {
        for row in rows.chunks_exact(sum.len()) {
            let mean_square = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / row.len() as f64;
            let scale = (mean_square + f64::from(self.norm_eps)).sqrt().recip();
            for ((sum, &x), &weight) in sum.iter_mut().zip(row).zip(&self.norm_weight) {
                *sum += f64::from(x) * scale * f64::from(weight);
            }
        }
    }
}

pub(crate) fn headless() -> Error {
    Error::Invalid(
        "this model makes embeddings and has no output head, so it cannot write; \
         use it to embed (pewter embed), or name another model"
            .into(),
    )
}

impl TextModel {
    /// Whether it is an embedding model that cannot write.
    pub fn only_embeds(&self) -> bool {
        self.embedder.only_embeds
    }

    /// Refuses such a model, whose replies would be noise.
    pub fn check_generates(&self) -> Result<()> {
        if self.only_embeds() { Err(headless()) } else { Ok(()) }
    }

    /// Refuses a model that has no pooling, or one that cannot be done.
    pub fn check_embeds(&self) -> Result<()> {
        self.pooling().map(drop)
    }

    fn pooling(&self) -> Result<Pooling> {
        self.embedder.pooling.clone().map_err(Error::Invalid)?.ok_or_else(|| {
            Error::Invalid(
                "this model's files state no pooling, so it was probably not made for embeddings, and its vectors \
                 would not find related texts; use a model that was, such as Qwen/Qwen3-Embedding-0.6B, \
                 or load this one with --pooling mean, last or cls"
                    .into(),
            )
        })
    }

    /// Calls on several threads share the model's steps. `cancelled` is asked between them.
    pub fn embed(&self, input: &EmbedInput, cancelled: Cancel) -> Result<Embedding> {
        let pooling = self.pooling()?;
        self.pool(&self.tokens_to_embed(input)?, pooling, cancelled)
    }

    /// The length of a vector.
    pub fn embedding_width(&self) -> usize {
        self.embedder.norm_weight.len()
    }

    /// What the model would read of `input`, or why it cannot.
    pub fn tokens_to_embed(&self, input: &EmbedInput) -> Result<Vec<u32>> {
        let tokens = match input {
            EmbedInput::Text(text) => self.encode_to_embed(text)?,
            EmbedInput::Tokens(tokens) => tokens.clone(),
        };
        self.engine().check_tokens(&tokens, 0)?;
        Ok(tokens)
    }

    pub(crate) fn pool(&self, tokens: &[u32], pooling: Pooling, cancelled: Cancel) -> Result<Embedding> {
        let (engine, embedder) = (self.engine(), &self.embedder);
        engine.check_tokens(tokens, 0)?;
        let positions = match pooling {
            Pooling::LastToken => tokens.len() - 1..tokens.len(),
            Pooling::Mean => 0..tokens.len(),
            Pooling::FirstToken => 0..1,
        };
        let (batch, rows_per_step) = (engine.batch(1, STEP_TOKENS), engine.rows_per_step());
        let read = &tokens[..positions.end];
        batch.feed(0, read, Goal::Rows { kind: Kind::Hidden, positions, rows_per_step });

        let mut sum = vec![0.0; self.embedding_width()];
        while let Some(Output::Rows(rows)) = batch.next_unless(0, cancelled)? {
            embedder.accumulate(&rows, &mut sum);
        }
        let length = sum.iter().map(|x| x * x).sum::<f64>().sqrt();
        require!(
            length.is_normal(),
            "the embedding has the length {length}, so the model's weights are damaged; download it again"
        );
        Ok(Embedding { vector: sum.iter().map(|x| (x / length) as f32).collect(), tokens: tokens.len() })
    }

    fn encode_to_embed(&self, text: &str) -> Result<Vec<u32>> {
        Bounds::to_run(self.engine(), 0).check_text(text)?;
        let tokenizer = &self.text.tokenizer;
        let mut tokens = tokenizer.encode(text, EncodeOptions { add_bos: true, parse_special: false })?;
        tokens.extend(tokenizer.appended_token());
        // An empty text has a vector too, so that a blank line keeps its place in a list.
        if tokens.is_empty() {
            tokens.extend(tokenizer.eos());
        }
        Ok(tokens)
    }
}
