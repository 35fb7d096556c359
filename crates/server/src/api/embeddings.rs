//! `/v1/embeddings`

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use futures_util::{StreamExt, TryStreamExt as _, stream};
use pewter_engine::{EmbedInput, Embedding, Prompt, TextModel};
use serde_json::json;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::openai;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::{Slot, Ticket};
use crate::spliced::Json;
use crate::{App, body, respond};

/// OpenAI's limit.
const MAX_INPUTS: usize = 2048;

struct Ask {
    model: Option<String>,
    inputs: Vec<EmbedInput>,
    is_base64: bool,
    dimensions: Option<usize>,
}

/// An input's index, its count of tokens, and its entry in the answer.
type Entry = (usize, usize, Json);

/// What a request's inputs share.
struct Work {
    slot: Arc<Slot>,
    model: Arc<TextModel>,
    ask: Ask,
    /// Its receiver is dropped with the connection.
    client: oneshot::Sender<()>,
    /// They go along, so that work that cannot be cancelled still counts against the queue.
    _tickets: Vec<Ticket>,
}

fn translate(fields: &mut Fields) -> Result<Ask> {
    let input = |input| match input {
        Prompt::Raw(text) if !text.is_empty() => Some(EmbedInput::Text(text)),
        Prompt::Tokens(tokens) if !tokens.is_empty() => Some(EmbedInput::Tokens(tokens)),
        _ => None,
    };
    let (inputs, has_own_ids) =
        (openai::inputs(fields, "input", MAX_INPUTS)?, fields.flag("model_token_ids")?);
    // Clients tokenise for OpenAI's models. To any other model those ids are another text.
    if !has_own_ids && inputs.iter().any(|input| matches!(input, Prompt::Tokens(_))) {
        let fault = "has token ids, which may be another tokenizer's; send text, as LangChain's OpenAIEmbeddings does \
                     with check_embedding_ctx_length=False, or add \"model_token_ids\": true if they are this model's own";
        return Err(fields.invalid("input", fault));
    }
    let inputs: Option<_> = inputs.into_iter().map(input).collect();
    Ok(Ask {
        inputs: inputs.ok_or_else(|| fields.invalid("input", "has an empty item; leave that out"))?,
        model: fields.take("model")?,
        is_base64: fields.one_of("encoding_format", &[("float", false), ("base64", true)])? == Some(true),
        dimensions: fields.take("dimensions")?,
    })
}

pub(super) async fn embed(app: Arc<App>, request: Request) -> Result<Response> {
    let ask = body::read(request, translate).await?;
    let slot = app.models.find(ask.model.as_deref())?;
    // Each lane is one place in the queue, and goes to the back of it after every input.
    let (count, lanes) = (ask.inputs.len(), ask.inputs.len().min(slot.parallel()));
    let (tickets, (client, _connected)) = (slot.admit(lanes)?, oneshot::channel());
    let mut work = Work { slot: slot.clone(), model: slot.model().await?, ask, client, _tickets: tickets };
    let work = spawn_blocking(move || check(&work.model, &mut work.ask).map(|()| Arc::new(work))).await??;
    let entries = stream::iter(0..count).map(|index| embed_one(work.clone(), index));
    let mut entries: Vec<Entry> = entries.buffer_unordered(lanes).try_collect().await?;
    entries.sort_by_key(|&(index, ..)| index);
    let tokens: usize = entries.iter().map(|(_, tokens, _)| tokens).sum();
    // Millions of numbers would hold up the streams if this thread wrote them, so the lanes have.
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
    let answer = Json::from(json!({ "object": "list", "model": slot.name(), "usage": usage }));
    Ok(respond::json(answer.with("data", Json::list(entries.into_iter().map(|(.., json)| json)))))
}

/// Finds whatever is wrong before any input is embedded, and leaves the inputs as tokens.
fn check(model: &TextModel, ask: &mut Ask) -> Result<()> {
    model.check_embeds()?;
    let width = model.embedding_width();
    if let Some(dimensions) = ask.dimensions.filter(|dimensions| !(1..=width).contains(dimensions)) {
        let message = format!("`dimensions` is {dimensions}; make it from 1 to {width}");
        return Err(ApiError::invalid("dimensions", message));
    }
    // So that one that is too long is found soonest.
    let mut inputs = Vec::from_iter(&mut ask.inputs);
    inputs.sort_by_key(|input| match input {
        EmbedInput::Text(text) => Reverse(text.len()),
        EmbedInput::Tokens(_) => Reverse(usize::MAX),
    });
    for input in inputs {
        *input = EmbedInput::Tokens(model.tokens_to_embed(input)?);
    }
    Ok(())
}

async fn embed_one(work: Arc<Work>, index: usize) -> Result<Entry> {
    let turn = work.slot.turn().await?;
    spawn_blocking(move || {
        let (Work { slot, model, ask, client, .. }, _turn) = (&*work, turn);
        let mut cancelled = || client.is_closed() || slot.is_closed();
        let Embedding { mut vector, tokens } = slot.vouch(model.embed(&ask.inputs[index], &mut cancelled))?;
        if let Some(dimensions) = ask.dimensions {
            shorten(&mut vector, dimensions);
        }
        let embedding = if ask.is_base64 {
            format!("\"{}\"", STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|x| x.to_le_bytes()))))
        } else {
            serde_json::to_string(&vector).expect("numbers can always be written")
        };
        let entry = Json::from(json!({ "object": "embedding", "index": index }));
        Ok((index, tokens, entry.with("embedding", Json::raw(embedding))))
    })
    .await?
}

/// Keeps the first dimensions, at unit length.
fn shorten(vector: &mut Vec<f32>, dimensions: usize) {
    vector.truncate(dimensions);
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.iter_mut().for_each(|x| *x /= length);
}
