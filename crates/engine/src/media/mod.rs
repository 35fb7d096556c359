//! From a prompt's tokens and attachments to its expanded tokens and the rows that stand in some of them.

mod encoder;
mod towers;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use pewter_models::tower::{Layout, Span};
use pewter_runtime::Options;
use pewter_text::{EncodeOptions, Tokenizer};
use sha2::{Digest, Sha256};

pub(crate) use self::encoder::leave_free;
use self::encoder::{Encoder, Turn};
pub(crate) use self::towers::Towers;
use crate::bounds::Bounds;
use crate::cache::Cache;
use crate::{Attachment, Cancel, Engine, Error, MediaEmbeddings, MediaKind, Result, lock};

const AS_WRITTEN: EncodeOptions = EncodeOptions { add_bos: false, parse_special: true };
const MAX_ATTACHMENTS: usize = 1000;
/// The cache holds the rows of one context, up to this.
const MAX_CACHE_BYTES: usize = 256 << 20;

pub(crate) struct Media {
    towers: Towers,
    tokenizer: Tokenizer,
    encoder: Encoder,
    /// The attachments that were encoded last, since each turn of a chat brings the earlier ones again.
    cache: Mutex<Cache<Key, Encoding>>,
}

/// An attachment's kind, and the digest of its bytes.
type Key = (MediaKind, [u8; 32]);

/// What a tower made of an attachment.
struct Encoding {
    layout: Layout,
    /// For each of the layout's runs of rows.
    rows: Vec<Arc<[f32]>>,
}

/// Where each attachment's rows lie among a prompt's tokens. Finding that runs no tower.
#[derive(Default)]
pub(crate) struct Expansion<'a> {
    /// Each with how often it repeats, so that a prompt far too long for the context takes little memory.
    tokens: Vec<(u32, usize)>,
    pub len: usize,
    attachments: Vec<Placed<'a>>,
}

struct Placed<'a> {
    attachment: &'a Attachment,
    key: Key,
    layout: Layout,
    /// The positions and the grid of each of the layout's runs of rows.
    runs: Vec<(Range<usize>, Option<[usize; 2]>)>,
}

impl Expansion<'_> {
    /// For tokens that are to stay as they are.
    pub fn unchanged(tokens: &[u32]) -> Self {
        Self {
            tokens: tokens.iter().map(|&token| (token, 1)).collect(),
            len: tokens.len(),
            ..Self::default()
        }
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.tokens.iter().flat_map(|&(token, count)| std::iter::repeat_n(token, count)).collect()
    }

    fn push(&mut self, token: u32, count: usize) {
        self.tokens.push((token, count));
        self.len += count;
    }
}

impl Media {
    /// `options` are those that `engine` was placed with.
    pub fn new(towers: Towers, tokenizer: &Tokenizer, engine: &Engine, options: &Options) -> Self {
        let limit = (engine.context() * towers.width * size_of::<f32>()).min(MAX_CACHE_BYTES);
        let cache = Cache::new(limit, |it: &Encoding| it.rows.iter().map(|rows| size_of_val(&**rows)).sum());
        let encoder = Encoder::new(options, !engine.gpus().is_empty());
        Self { towers, tokenizer: tokenizer.clone(), encoder, cache: cache.into() }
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

    /// The token that stands for each of an attachment's rows. A GGUF may lack one that has no embedding.
    fn row_token(&self, kind: MediaKind) -> Result<u32> {
        self.tokenizer
            .added_token(self.towers.get(kind)?.row_token())
            .map_or_else(|| self.placeholder(kind), Ok)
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
    pub fn media_embeddings(&self, expansion: &Expansion, cancelled: Cancel) -> Result<Vec<MediaEmbeddings>> {
        let (mut media_embeddings, mut turn) = (Vec::new(), None);
        for placed in &expansion.attachments {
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
                let mut media = MediaEmbeddings::new(positions.clone(), rows.clone(), *grid);
                media.two_way = self.towers.two_way && placed.attachment.kind == MediaKind::Picture;
                media
            }));
        }
        media_embeddings.sort_by_key(|media| media.positions.start);
        Ok(media_embeddings)
    }

    fn encode(&self, turn: &Turn, placed: &Placed, cancelled: Cancel) -> Result<Arc<Encoding>> {
        let Placed { attachment, key, layout, .. } = placed;
        let values = turn.encode(self.towers.get(attachment.kind)?, placed, cancelled)?;
        let mut rest = &values[..];
        let rows = runs(layout).filter_map(|(count, _)| rest.split_off(..count * self.towers.width));
        let encoding = Encoding { layout: layout.clone(), rows: rows.map(Arc::from).collect() };
        Ok(lock(&self.cache).put(key, encoding))
    }

    /// Replaces each placeholder as the model's processor does, for the next attachment of its kind.
    pub fn expand<'a>(
        &self,
        tokens: &[u32],
        attachments: &'a [Attachment],
        bounds: Option<Bounds>,
    ) -> Result<Expansion<'a>> {
        let mut waiting = Vec::new();
        for (kind, placeholder, attached) in self.by_kind(attachments)? {
            let places = tokens.iter().filter(|&&token| token == placeholder).count();
            require!(
                places == attached.len(),
                "the {} attached number {}, but the prompt's places for them ({}) number {places}; give one for \
                     each place, and check that the chat template shows them",
                kind.plural(),
                attached.len(),
                self.towers.get(kind)?.placeholder()
            );
            waiting.push((placeholder, attached.into_iter()));
        }
        let (mut expansion, mut follows_attachment) = (Expansion::default(), false);
        for &token in tokens {
            let attached = waiting.iter_mut().find(|(placeholder, _)| *placeholder == token);
            let Some(attachment) = attached.and_then(|(_, attached)| attached.next()) else {
                match std::mem::take(&mut follows_attachment) {
                    true => self.push_at_seam(&mut expansion, token)?,
                    false => expansion.push(token, 1),
                }
                continue;
            };
            follows_attachment = true;
            // A picture is measured by its header, but a recording only by decoding it.
            if let (MediaKind::Sound, Some(bounds)) = (attachment.kind, bounds) {
                bounds.check_tokens_so_far(expansion.len)?;
            }
            let mut placed = self.laid_out(attachment)?;
            for span in &placed.layout.spans {
                match *span {
                    Span::Text(ref text) => {
                        for token in self.tokenizer.encode(text, AS_WRITTEN)? {
                            self.push_at_seam(&mut expansion, token)?;
                        }
                    }
                    Span::Rows { count, grid } => {
                        placed.runs.push((expansion.len..expansion.len + count, grid));
                        expansion.push(self.row_token(attachment.kind)?, count);
                    }
                }
            }
            expansion.attachments.push(placed);
        }
        Ok(expansion)
    }

    /// A processor expands the text before it is tokenised, so line breaks on both sides of a seam are one run.
    fn push_at_seam(&self, expansion: &mut Expansion, token: u32) -> Result<()> {
        let breaks = |token: u32| {
            Some(self.tokenizer.token_bytes(token))
                .filter(|bytes| bytes.iter().all(|&byte| byte == b'\n'))
                .map_or(0, <[u8]>::len)
        };
        let Some((last, _)) = expansion.tokens.pop_if(|&mut (last, _)| breaks(last).min(breaks(token)) > 0)
        else {
            expansion.push(token, 1);
            return Ok(());
        };
        expansion.len -= 1;
        for token in self.tokenizer.encode(&"\n".repeat(breaks(last) + breaks(token)), AS_WRITTEN)? {
            expansion.push(token, 1);
        }
        Ok(())
    }

    /// For tokens that a processor has expanded already, and so have a placeholder for each row.
    pub fn locate<'a>(&self, tokens: &[u32], attachments: &'a [Attachment]) -> Result<Expansion<'a>> {
        let mut expansion = Expansion::unchanged(tokens);
        for (kind, _, attached) in self.by_kind(attachments)? {
            let placeholder = self.row_token(kind)?;
            let mut all = attached.into_iter().map(|one| self.laid_out(one)).collect::<Result<Vec<_>>>()?;
            let counts =
                Vec::from_iter(all.iter().flat_map(|placed| runs(&placed.layout)).map(|(count, _)| count));
            let places = Vec::from_iter((0..tokens.len()).filter(|&at| tokens[at] == placeholder));
            let misfit = || {
                Error::Invalid(format!(
                    "the {} need runs of {counts:?} placeholders (token {placeholder}), but the tokens hold {} in \
                     all; use the tokens that the model's processor gives for these files",
                    kind.plural(),
                    places.len()
                ))
            };
            let mut rest = &places[..];
            for placed in &mut all {
                for (count, grid) in runs(&placed.layout) {
                    match rest.split_off(..count).and_then(|run| run.first().zip(run.last())) {
                        Some((&first, &last)) if last - first + 1 == count => {
                            placed.runs.push((first..last + 1, grid))
                        }
                        _ => return Err(misfit()),
                    }
                }
            }
            if !rest.is_empty() {
                return Err(misfit());
            }
            expansion.attachments.extend(all);
        }
        Ok(expansion)
    }

    /// Each kind that the model takes, with its placeholder and its attachments.
    fn by_kind<'a>(
        &self,
        attachments: &'a [Attachment],
    ) -> Result<Vec<(MediaKind, u32, Vec<&'a Attachment>)>> {
        require!(
            attachments.len() <= MAX_ATTACHMENTS,
            "there are {} attachments, but a prompt may have {MAX_ATTACHMENTS}; leave some out",
            attachments.len()
        );
        let mut kinds = Vec::new();
        for kind in MediaKind::ALL {
            let attached = Vec::from_iter(attachments.iter().filter(|attachment| attachment.kind == kind));
            match self.placeholder(kind) {
                Ok(placeholder) => kinds.push((kind, placeholder, attached)),
                Err(_) if attached.is_empty() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(kinds)
    }

    fn laid_out<'a>(&self, attachment: &'a Attachment) -> Result<Placed<'a>> {
        let Attachment { kind, name, bytes } = attachment;
        let key = (*kind, Sha256::digest(bytes).into());
        let cached = lock(&self.cache).get(&key).map(|encoding| Ok(encoding.layout.clone()));
        let layout =
            cached.unwrap_or_else(|| Ok::<_, Error>(self.towers.get(*kind)?.layout(name, bytes)?))?;
        Ok(Placed { attachment, key, layout, runs: Vec::new() })
    }
}

/// The count and the grid of each run of rows.
fn runs(layout: &Layout) -> impl Iterator<Item = (usize, Option<[usize; 2]>)> {
    layout.spans.iter().filter_map(|span| match *span {
        Span::Rows { count, grid } => Some((count, grid)),
        Span::Text(_) => None,
    })
}
