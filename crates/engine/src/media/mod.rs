//! From a prompt's tokens and attachments to its expanded tokens and the rows that stand in some of them.

mod cache;
mod encoder;
mod expansion;
mod towers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cache::{Cache, Key};
pub(crate) use encoder::leave_free;
use encoder::{Encoder, Turn};
pub(crate) use expansion::Expansion;
use expansion::Placed;
use pewter_models::tower::{Layout, Span};
use pewter_text::Tokenizer;
pub(crate) use towers::Towers;

use crate::{Attachment, Engine, Error, MediaEmbeddings, MediaKind, Result};

const MAX_ATTACHMENTS: usize = 1000;
/// The cache holds the rows of one context, up to this.
const MAX_CACHE_BYTES: usize = 256 << 20;

pub(crate) struct Media {
    towers: Towers,
    tokenizer: Tokenizer,
    width: usize,
    encoder: Encoder,
    cache: Mutex<Cache>,
}

/// What a tower made of an attachment.
struct Encoding {
    layout: Layout,
    /// For each of the layout's runs of rows.
    rows: Vec<Arc<[f32]>>,
}

impl Media {
    /// `options` are those that `engine` was placed with.
    pub fn new(
        towers: Towers,
        tokenizer: &Tokenizer,
        engine: &Engine,
        options: &pewter_runtime::Options,
    ) -> Self {
        let width = towers.width();
        let cached_bytes = (engine.context() * width * size_of::<f32>()).min(MAX_CACHE_BYTES);
        Self {
            towers,
            tokenizer: tokenizer.clone(),
            width,
            encoder: Encoder::new(options, !engine.gpus().is_empty()),
            cache: Cache::new(cached_bytes).into(),
        }
    }

    /// The token that stands for an attachment of `kind`, or why the model takes none.
    pub fn placeholder(&self, kind: MediaKind) -> Result<u32> {
        let spelling = self.towers.get(kind)?.placeholder();
        self.tokenizer.added_token(spelling).ok_or_else(|| {
            Error::Invalid(format!(
                "this model's tokenizer lacks the token {spelling}, so it takes no {}; use the tokenizer and the \
                 mmproj file that came with it",
                kind.plural()
            ))
        })
    }

    /// Whether the model takes this attachment and can read it. No network runs.
    pub fn check(&self, attachment: &Attachment) -> Result<()> {
        self.placeholder(attachment.kind)?;
        self.towers.get(attachment.kind)?.layout(&attachment.name, &attachment.bytes)?;
        Ok(())
    }

    /// For [`pewter_text::Chat::markers`]. It fails for attachments that the model does not take.
    pub fn markers(&self, attachments: &[Attachment]) -> Result<BTreeMap<&'static str, &'static str>> {
        let marker = |&Attachment { kind, .. }: &Attachment| {
            self.placeholder(kind)?;
            Ok((kind.part_type(), self.towers.get(kind)?.marker()))
        };
        attachments.iter().map(marker).collect()
    }

    /// Runs the towers, for the attachments that they have not seen lately. `cancelled` is asked while the request
    /// waits for them, and between their layers.
    pub fn media_embeddings(
        &self,
        expansion: &Expansion,
        cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<MediaEmbeddings>> {
        let (mut media_embeddings, mut turn) = (Vec::new(), None);
        for placed in expansion.attachments() {
            let cached = || lock(&self.cache).get(&placed.key);
            let encoding = match cached() {
                Some(encoding) => encoding,
                None => {
                    let own = turn.take().map_or_else(|| self.encoder.wait(cancelled), Ok)?;
                    let turn = turn.insert(own);
                    // An earlier request may have had the same attachment.
                    cached().map_or_else(|| self.encode(turn, placed, cancelled), Ok)?
                }
            };
            let runs = placed.runs.iter().zip(&encoding.rows);
            media_embeddings.extend(runs.map(|((positions, grid), rows)| {
                MediaEmbeddings::new(positions.clone(), rows.clone(), *grid)
            }));
        }
        media_embeddings.sort_by_key(|insert| insert.positions.start);
        Ok(media_embeddings)
    }

    fn layout(&self, attachment: &Attachment, key: &Key) -> Result<Layout> {
        let cached = lock(&self.cache).get(key);
        match cached {
            Some(encoding) => Ok(encoding.layout.clone()),
            None => Ok(self.towers.get(attachment.kind)?.layout(&attachment.name, &attachment.bytes)?),
        }
    }

    fn encode(
        &self,
        turn: &Turn,
        placed: &Placed,
        cancelled: &mut dyn FnMut() -> bool,
    ) -> Result<Arc<Encoding>> {
        let Placed { attachment, key, layout, .. } = placed;
        let values = turn.encode(self.towers.get(attachment.kind)?, attachment, layout.size, cancelled)?;
        let mut rest = &values[..];
        let rows = runs(layout)
            .filter_map(|(count, _)| rest.split_off(..count * self.width))
            .map(Arc::from)
            .collect();
        let encoding = Arc::new(Encoding { layout: layout.clone(), rows });
        lock(&self.cache).put(*key, encoding.clone());
        Ok(encoding)
    }
}

/// The count and the grid of each run of rows.
fn runs(layout: &Layout) -> impl Iterator<Item = (usize, Option<[usize; 2]>)> {
    layout.spans.iter().filter_map(|span| match *span {
        Span::Rows { count, grid } => Some((count, grid)),
        Span::Text(_) => None,
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl MediaKind {
    pub(crate) const ALL: [Self; 2] = [Self::Picture, Self::Sound];

    fn plural(self) -> &'static str {
        match self {
            Self::Picture => "pictures",
            Self::Sound => "recordings",
        }
    }
}
