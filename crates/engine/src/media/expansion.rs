//! Where each attachment's rows lie among a prompt's tokens. Finding that runs no tower.

use std::ops::Range;

use pewter_models::tower::{Layout, Span};
use pewter_text::EncodeOptions;

use super::cache::Key;
use super::{MAX_ATTACHMENTS, Media, runs};
use crate::bounds::Bounds;
use crate::{Attachment, Error, MediaKind, Result};

#[derive(Default)]
pub(crate) struct Expansion<'a> {
    /// Each with how often it repeats, so that a prompt far too long for the context takes little memory.
    tokens: Vec<(u32, usize)>,
    len: usize,
    attachments: Vec<Placed<'a>>,
}

pub(super) struct Placed<'a> {
    pub attachment: &'a Attachment,
    pub key: Key,
    pub layout: Layout,
    /// The positions and the grid of each of the layout's runs of rows.
    pub runs: Vec<(Range<usize>, Option<[usize; 2]>)>,
}

impl<'a> Expansion<'a> {
    /// For tokens that are to stay as they are.
    pub fn unchanged(tokens: &[u32]) -> Self {
        let mut expansion = Self::default();
        tokens.iter().for_each(|&token| expansion.push(token, 1));
        expansion
    }

    pub fn token_count(&self) -> usize {
        self.len
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.tokens.iter().flat_map(|&(token, count)| std::iter::repeat_n(token, count)).collect()
    }

    pub(super) fn attachments(&self) -> &[Placed<'a>] {
        &self.attachments
    }

    fn push(&mut self, token: u32, count: usize) {
        self.tokens.push((token, count));
        self.len += count;
    }
}

impl Media {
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
            if places != attached.len() {
                return Err(Error::Invalid(format!(
                    "the {} attached number {}, but the prompt's places for them ({}) number {places}; give one for \
                     each place, and check that the chat template shows them",
                    kind.plural(),
                    attached.len(),
                    self.towers.get(kind)?.placeholder()
                )));
            }
            waiting.push((placeholder, attached.into_iter()));
        }
        let mut expansion = Expansion::default();
        for &token in tokens {
            let attached = waiting.iter_mut().find(|(placeholder, _)| *placeholder == token);
            let Some(attachment) = attached.and_then(|(_, attached)| attached.next()) else {
                expansion.push(token, 1);
                continue;
            };
            // A picture is measured by its header, but a recording only by decoding it.
            if let (MediaKind::Sound, Some(bounds)) = (attachment.kind, bounds) {
                bounds.check_tokens_so_far(expansion.len)?;
            }
            let mut placed = self.laid_out(attachment)?;
            for span in &placed.layout.spans {
                match *span {
                    Span::Text(ref text) => {
                        let options = EncodeOptions { add_bos: false, parse_special: true };
                        self.tokenizer
                            .encode(text, options)?
                            .into_iter()
                            .for_each(|token| expansion.push(token, 1));
                    }
                    Span::Rows { count, grid } => {
                        placed.runs.push((expansion.len..expansion.len + count, grid));
                        expansion.push(token, count);
                    }
                }
            }
            expansion.attachments.push(placed);
        }
        Ok(expansion)
    }

    /// For tokens that a processor has expanded already, and so have a placeholder for each row.
    pub fn locate<'a>(&self, tokens: &[u32], attachments: &'a [Attachment]) -> Result<Expansion<'a>> {
        let mut expansion = Expansion::unchanged(tokens);
        for (kind, placeholder, attached) in self.by_kind(attachments)? {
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
        if attachments.len() > MAX_ATTACHMENTS {
            return Err(Error::Invalid(format!(
                "there are {} attachments, but a prompt may have {MAX_ATTACHMENTS}; leave some out",
                attachments.len()
            )));
        }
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
        let key = Key::of(attachment);
        Ok(Placed { attachment, key, layout: self.layout(attachment, &key)?, runs: Vec::new() })
    }
}
