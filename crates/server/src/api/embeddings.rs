//! `/v1/embeddings`

use std::cmp::Reverse;
use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use pewter_engine::{EmbedInput, Embedding, Error, TextModel};
use serde_json::json;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::spawn_blocking;

use super::openai::{self, Input};
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::Slot;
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

fn translate(fields: &mut Fields) -> Result<Ask> {
    let input = |input| match input {
        Input::Text(text) if !text.is_empty() => Some(EmbedInput::Text(text)),
        Input::Tokens(tokens) if !tokens.is_empty() => Some(EmbedInput::Tokens(tokens)),
        _ => None,
    };
    let (inputs, has_own_ids) =
        (openai::inputs(fields, "input", MAX_INPUTS)?, fields.flag("model_token_ids")?);
    // Clients tokenise for OpenAI's models. To any other model those ids are another text.
    if !has_own_ids && inputs.iter().any(|input| matches!(input, Input::Tokens(_))) {
        let fault = "has token ids, which may be another tokenizer's; send text, as LangChain's OpenAIEmbeddings does \
                     with check_embedding_ctx_length=False, or add \"model_token_ids\": true if they are this model's own";
        return Err(fields.invalid("input", fault));
    }
    let inputs: Option<_> = inputs.into_iter().map(input).collect();
    Ok(Ask {
        inputs: inputs.ok_or_else(|| fields.invalid("input", "has an empty item; leave that out"))?,
        model: fields.take("model")?,
        is_base64: match fields.take::<String>("encoding_format")?.as_deref() {
            None | Some("float") => false,
            Some("base64") => true,
            Some(other) => return Err(fields.unsupported("encoding_format", other, "float or base64")),
        },
        dimensions: fields.take("dimensions")?,
    })
}

pub(super) async fn embed(app: Arc<App>, request: Request) -> Result<Response> {
    let ask = body::read(request, translate).await?;
    let slot = app.models.find(ask.model.as_deref())?;
    // Each lane is one place in the queue, and goes to the back of it after every input.
    let lanes = ask.inputs.len().min(slot.parallel());
    let (tickets, model) = (slot.admit(lanes)?, slot.model().await?);
    // The tickets go along, so that work that cannot be cancelled still counts against the queue.
    let work = move || check(&model, ask).map(|ask| (Arc::new(ask), tickets, model));
    let (ask, tickets, model) = spawn_blocking(work).await??;
    let (sender, mut results) = unbounded_channel();
    for (lane, ticket) in tickets.into_iter().enumerate() {
        let (slot, model, ask, sender) = (slot.clone(), model.clone(), ask.clone(), sender.clone());
        tokio::spawn(async move {
            for index in (lane..ask.inputs.len()).step_by(lanes) {
                if sender.send(embed_one(&slot, &model, &ask, index, &sender).await).is_err() {
                    break;
                }
            }
            drop(ticket);
        });
    }
    drop((sender, model));
    let (mut entries, mut tokens) = (vec![None; ask.inputs.len()], 0);
    while let Some((index, count, entry)) = results.recv().await.transpose()? {
        entries[index] = Some(entry);
        tokens += count;
    }
    // Millions of numbers would hold up the streams if this thread wrote them, so the lanes have.
    let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
    let answer = Json::from(json!({ "object": "list", "model": slot.name(), "usage": usage }));
    Ok(respond::spliced(answer.with("data", Json::list(entries.into_iter().flatten()))))
}

/// Finds whatever is wrong before any input is embedded, and leaves the inputs as tokens.
fn check(model: &TextModel, mut ask: Ask) -> Result<Ask> {
    model.check_embeds()?;
    let width = model.embedding_width();
    if let Some(dimensions) = ask.dimensions.filter(|dimensions| !(1..=width).contains(dimensions)) {
        let message = format!("`dimensions` is {dimensions}; make it from 1 to {width}");
        return Err(ApiError::bad_request("invalid_value", message).about("dimensions"));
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
    Ok(ask)
}

async fn embed_one(
    slot: &Arc<Slot>,
    model: &Arc<TextModel>,
    ask: &Arc<Ask>,
    index: usize,
    client: &UnboundedSender<Result<Entry>>,
) -> Result<Entry> {
    let _turn = tokio::select! {
        biased;
        () = client.closed() => return Err(Error::Cancelled.into()),
        turn = slot.turn() => turn?,
    };
    let (model, slot, ask, client) = (model.clone(), slot.clone(), ask.clone(), client.clone());
    spawn_blocking(move || {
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
        Ok((
            index,
            tokens,
            Json::from(json!({ "object": "embedding", "index": index }))
                .with("embedding", Json::raw(embedding)),
        ))
    })
    .await?
}

/// Keeps the first dimensions, at unit length.
fn shorten(vector: &mut Vec<f32>, dimensions: usize) {
    vector.truncate(dimensions);
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.iter_mut().for_each(|x| *x /= length);
}
