//! A sequence: what it is asked for, how it joins a step, and what it gives.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use pewter_graph::{PAGE_TOKENS, Sampled, Sampling, Segment, Step, Token};

use super::pool::{Contents, Pages, Prefix};
use super::snapshots::{Holding, Landmark, Slots};
use super::speculate::{Drafts, Throttle};
use crate::media_embeddings::SequenceMedia;
use crate::sampling::Sampler;
use crate::{Error, Result};

/// What is wanted of a sequence once its tokens are in.
pub(crate) enum Goal {
    Draw(Draw),
    /// A row of logits or hidden states for each of these positions, at most `rows_per_step` at a time.
    Rows {
        kind: Kind,
        positions: Range<usize>,
        rows_per_step: usize,
    },
    /// Like a draw, but the host picks each token.
    Choose(Chooser),
    /// Only fill the cache.
    Cache,
}

/// Draws tokens until one of `end_tokens` comes or the sequence is `until` tokens long.
#[derive(Default)]
pub(crate) struct Draw {
    pub sampler: Sampler,
    pub until: usize,
    pub end_tokens: Vec<u32>,
    pub constraint: Option<Box<dyn Constraint>>,
    /// Each token comes with the logits that it was drawn from.
    pub with_logits: bool,
    /// It uses the pages that others have filled, and leaves them its own.
    pub shares_prefix: bool,
    /// Its prompt ends with the result of a tool, so that the next will soon take its place.
    pub follows_tool: bool,
}

impl Draw {
    pub fn free_draws(&self) -> usize {
        self.constraint.as_ref().map_or(usize::MAX, |constraint| constraint.free_draws())
    }
}

/// Picks a token from its logits, and gives its log-probability and whether another is to follow. Whichever thread
/// runs a step calls it, so that all who shared that step are ready for the next.
pub(crate) type Chooser = Box<dyn FnMut(&mut [f32]) -> (Sampled, bool) + Send>;

/// Limits what may be drawn. Whichever thread runs a step calls it: `mask` and `accept`, in turn.
pub(crate) trait Constraint: Send {
    /// As [`pewter_graph::Sampling::mask`].
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>>;
    fn accept(&mut self, token: u32) -> Result<()>;

    /// How many of the next draws are sure to have no mask, whatever is drawn. Steps and drafts may run so far ahead.
    fn free_draws(&self) -> usize {
        0
    }
}

#[derive(Debug)]
pub(crate) enum Output {
    Token(Drawn),
    /// The next whole rows.
    Rows(Vec<f32>),
}

#[derive(Debug)]
pub(crate) struct Drawn {
    pub token: u32,
    /// As [`pewter_graph::Sampled::logprob`].
    pub logprob: f32,
    /// Before any penalty, bias or mask.
    pub logits: Option<Vec<f32>>,
    /// Its part in a draft. Those that were rejected count with the token drawn in their place.
    pub drafts: Drafts,
}

/// A step reads one kind of result for all of its outputs, so only goals of one kind share it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    #[default]
    Draw,
    Logits,
    /// The residual stream before the final norm.
    Hidden,
    Cache,
}

impl Goal {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Draw(_) => Kind::Draw,
            Self::Rows { kind, .. } => *kind,
            Self::Choose(_) => Kind::Logits,
            Self::Cache => Kind::Cache,
        }
    }
}

/// A sequence pauses when its reader lags by this many tokens. Only the reader sees a stop string, so
/// more would be wasted.
const MAX_UNREAD_TOKENS: usize = 16;
const MAX_UNREAD_ROWS: usize = 2;

/// A sequence's share of a step.
#[derive(Debug, Clone)]
pub(super) struct Share {
    /// The positions that it feeds.
    pub positions: Range<usize>,
    /// Its rows among the step's outputs.
    pub rows: Range<usize>,
    /// The guessed tokens at the last of its positions.
    pub draft: Vec<u32>,
    /// The slot that gets a snapshot from before its first position.
    pub snapshot: Option<u32>,
    pub epoch: u64,
}

#[derive(Default)]
pub(super) struct Sequence {
    /// The tokens that the host knows: those it was given and those drawn so far.
    pub tokens: Vec<u32>,
    /// How many positions have been submitted. A step that runs ahead makes it one more than are known,
    /// and a draft in flight counts too.
    pub fed: usize,
    pub media_embeddings: SequenceMedia,
    /// An encoder's rows, for cross-attention. They go to its slot whenever it gets one.
    pub source: Option<Arc<[f32]>>,
    pub pages: Vec<u32>,
    pub holding: Holding,
    /// The most positions that its slot has held.
    pub reach: usize,
    /// The positions at which it is to leave a snapshot, until that is done.
    pub marks: BTreeMap<usize, Landmark>,
    /// How many of its leading pages are known to the cache, and the prefix that they make.
    pub published: (usize, Prefix),
    /// None once it is reached, or has failed.
    pub goal: Option<Goal>,
    pub outputs: VecDeque<Result<Output>>,
    /// The most tokens in a step that it leads.
    pub step_tokens: usize,
    /// How many sequences its reader has, all of which must advance together.
    pub group: usize,
    /// Changes when it is rewound, so that steps from before are ignored.
    pub epoch: u64,
    /// How many tokens it was given, and how many of those it found in the cache.
    pub given: usize,
    pub cached: usize,
    pub preempted: bool,
    pub throttle: Throttle,
    /// Those that the model's totals do not have yet.
    pub drafts: Drafts,
}

impl Sequence {
    pub fn draw(&self) -> Option<&Draw> {
        if let Some(Goal::Draw(draw)) = &self.goal { Some(draw) } else { None }
    }

    /// Whether its goal is to add tokens.
    pub fn writes(&self) -> bool {
        matches!(self.goal, Some(Goal::Draw(_) | Goal::Choose(_)))
    }

    /// What its next step must bring besides its tokens.
    pub fn unsent_source(&self) -> Option<&Arc<[f32]>> {
        self.source.as_ref().filter(|_| self.lacks_slot())
    }

    pub fn shares_prefix(&self) -> bool {
        self.draw().is_some_and(|draw| draw.shares_prefix)
    }

    /// Whether it has a goal, and a reader who keeps up.
    pub fn is_active(&self) -> bool {
        let most = if self.writes() { MAX_UNREAD_TOKENS } else { MAX_UNREAD_ROWS };
        self.goal.is_some() && (self.group > 1 || self.outputs.len() < most)
    }

    /// How many tokens it could feed now. `drawing` says that a step in flight is drawing its next one.
    pub fn ready(&self, drawing: bool) -> usize {
        let available = self.tokens.len() + usize::from(drawing);
        match self.draw() {
            // A mask follows from the token before.
            Some(draw) if available >= draw.until || drawing && draw.free_draws() < 2 => 0,
            _ => available.saturating_sub(self.fed),
        }
    }

    /// The positions whose results a step needs, if it feeds `count` of the `ready` tokens. Any more are a draft.
    pub fn wanted(&self, count: usize, ready: usize) -> Range<usize> {
        let end = self.fed + count;
        match &self.goal {
            _ if self.writes() && count >= ready => self.fed + ready - 1..end,
            Some(Goal::Rows { positions, .. }) => self.fed.max(positions.start)..end.min(positions.end),
            _ => 0..0,
        }
    }

    /// The pages that it lacks for its first `len` positions.
    pub fn missing_pages(&self, len: usize) -> usize {
        len.div_ceil(PAGE_TOKENS).saturating_sub(self.pages.len())
    }

    /// The published pages that continue what it has. Its last token is always computed, for the logits.
    pub fn find_cached(&self, pages: &Pages) -> Vec<(u32, Prefix)> {
        let (count, prefix) = self.published;
        let could_adopt = self.shares_prefix() && self.fed == count * PAGE_TOKENS;
        let end = if could_adopt { self.cacheable_pages() } else { 0 };
        pages.find(prefix, (count..end).map(|page| self.contents(page)))
    }

    /// The whole pages before its last token.
    pub fn cacheable_pages(&self) -> usize {
        self.tokens.len().saturating_sub(1) / PAGE_TOKENS
    }

    fn contents(&self, page: usize) -> Contents {
        let digests = self.media_embeddings.digests(page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS);
        (self.tokens.as_chunks().0[page], digests)
    }

    /// How many of its first `most` pages `other` has too.
    pub fn common_pages(&self, other: &Self, most: usize) -> usize {
        let both = most.min(self.tokens.len().min(other.tokens.len()) / PAGE_TOKENS);
        (0..both).take_while(|&page| self.contents(page) == other.contents(page)).count()
    }

    /// Takes what [`Sequence::find_cached`] gave, and returns how many tokens that spares.
    pub fn adopt(&mut self, found: Vec<(u32, Prefix)>, pages: &mut Pages) -> usize {
        // After a preemption it finds its own pages again, which is no saving.
        let spared = if self.preempted { 0 } else { found.len() * PAGE_TOKENS };
        for (number, prefix) in found {
            pages.share(number);
            self.pages.push(number);
            self.published = (self.pages.len(), prefix);
            self.fed += PAGE_TOKENS;
        }
        self.cached += spared;
        spared
    }

    /// Whether `other` is about to publish the page that this one needs next.
    pub fn follows(&self, other: &Self) -> bool {
        let end = self.fed + PAGE_TOKENS;
        let could_adopt = self.fed == self.published.0 * PAGE_TOKENS && end < self.tokens.len();
        let will_publish = other.published.0 * PAGE_TOKENS < end;
        let both_share = self.shares_prefix() && other.shares_prefix();
        both_share
            && could_adopt
            && will_publish
            && self.common_pages(other, end / PAGE_TOKENS) * PAGE_TOKENS == end
    }

    /// Adds `count` tokens to `step`: its next ones, and then `draft`. `drawing` is its row in a step that is
    /// still drawing its next token.
    pub fn join(
        &mut self,
        step: &mut Step,
        count: usize,
        drawing: Option<usize>,
        draft: Vec<u32>,
        pages: &mut Pages,
    ) -> Result<Share> {
        let (start, end) = (self.fed, self.fed + count);
        let wanted = self.wanted(count, self.ready(drawing.is_some()));
        let token_at = |position: usize| {
            let known = self.tokens.get(position).or_else(|| draft.get(position - self.tokens.len()));
            known.map(|&id| Token::Id(id)).or(drawing.map(|row| Token::Sampled(row as u32)))
        };
        if let Some(Goal::Draw(draw)) = &mut self.goal {
            for position in wanted.clone() {
                let mask =
                    draw.constraint.as_mut().map(|constraint| constraint.mask()).transpose()?.flatten();
                step.sampling
                    .push(Sampling { mask, ..draw.sampler.draw(self.given..position + 1, token_at) });
            }
        }
        let (first_token, first_row) = (step.tokens.len(), step.outputs.len());
        step.tokens.extend((start..end).filter_map(token_at));
        step.outputs.extend(wanted.map(|position| (first_token + position - start) as u32));
        for _ in 0..self.missing_pages(end) {
            self.pages.push(pages.take());
        }
        let (pages, mrope_positions) =
            (self.pages.clone(), self.media_embeddings.mrope_positions(start..end));
        let two_way = self.media_embeddings.two_way(start..end);
        step.segments.push(Segment {
            len: count,
            position: start,
            pages,
            slot: None,
            mrope_positions,
            two_way,
        });
        // No snapshot can be taken within a picture that is read whole.
        self.marks.retain(|mark, _| !(start + 1..end).contains(mark));
        (self.fed, self.reach) = (end, self.reach.max(end));
        let rows = first_row..step.outputs.len();
        Ok(Share { positions: start..end, rows, draft, snapshot: None, epoch: self.epoch })
    }

    /// Takes in its `rows` of a finished step's result, and its `logits` if they were read as well. Says
    /// whether they were finite.
    pub fn deliver(&mut self, share: &Share, [rows, logits]: [&[u8]; 2], pages: &mut Pages) -> bool {
        let shares_prefix = self.shares_prefix();
        let is_finite = match &self.goal {
            // A step that ran ahead of an end token or a failure.
            None => true,
            Some(Goal::Draw(_)) => self.take_draws(share, rows, logits),
            Some(_) => self.take_rows(share, rows),
        };
        let mut end = share.positions.end;
        if !share.draft.is_empty() {
            // A rejected token's keys and values are overwritten before their page is full enough to publish.
            end = self.tokens.len() - 1;
            self.fed = end;
            pages.give_back(self.pages.split_off(end.div_ceil(PAGE_TOKENS)));
        }
        if shares_prefix {
            for page in self.published.0..end / PAGE_TOKENS {
                self.published =
                    (page + 1, pages.publish_after(self.published.1, self.contents(page), self.pages[page]));
            }
        }
        is_finite
    }

    /// Takes a token from each row, up to the first that is not the draft's.
    fn take_draws(&mut self, share: &Share, rows: &[u8], logits: &[u8]) -> bool {
        let (drafted, mut accepted) = (share.draft.len(), 0);
        for (index, row) in rows.chunks_exact(size_of::<Sampled>()).enumerate() {
            let Some(Goal::Draw(draw)) = &mut self.goal else { break };
            let Sampled { token, logprob } = bytemuck::pod_read_unaligned(row);
            if token == Sampled::NOT_FINITE {
                return false;
            }
            let refusal = draw.constraint.as_mut().and_then(|constraint| constraint.accept(token).err());
            let row_bytes = logits.len() / share.rows.len();
            let logits = draw
                .with_logits
                .then(|| bytemuck::pod_collect_to_vec(&logits[index * row_bytes..][..row_bytes]));
            self.tokens.push(token);
            if refusal.is_some() || self.tokens.len() == draw.until || draw.end_tokens.contains(&token) {
                self.goal = None;
            }
            let is_guessed = share.draft.get(index) == Some(&token);
            let settled = if is_guessed { 1 } else { drafted - index };
            let drafts = Drafts { drafted: settled as u64, accepted: is_guessed.into() };
            self.drafts += drafts;
            let drawn = Drawn { token, logprob, logits, drafts };
            self.outputs.push_back(refusal.map_or(Ok(Output::Token(drawn)), Err));
            if !is_guessed {
                break;
            }
            accepted += 1;
        }
        if drafted > 0 {
            self.throttle.record(drafted, accepted, self.tokens.len());
        }
        true
    }

    fn take_rows(&mut self, share: &Share, rows: &[u8]) -> bool {
        let mut values: Vec<f32> = bytemuck::pod_collect_to_vec(rows);
        if !values.iter().all(|value| value.is_finite()) {
            return false;
        }
        match &mut self.goal {
            _ if values.is_empty() => {}
            Some(Goal::Rows { positions, .. }) => {
                // So that a preemption repeats none.
                positions.start = share.positions.end;
                self.outputs.push_back(Ok(Output::Rows(values)));
            }
            Some(Goal::Choose(choose)) => {
                let (Sampled { token, logprob }, goes_on) = choose(&mut values);
                self.tokens.extend(goes_on.then_some(token));
                let drawn = Drawn { token, logprob, logits: None, drafts: Drafts::default() };
                self.outputs.push_back(Ok(Output::Token(drawn)));
            }
            _ => {}
        }
        if share.positions.end == self.tokens.len() {
            self.goal = None;
        }
        true
    }

    /// Gives up its keys and values from position `len` on. If it has published any, that is all of them.
    pub fn unfeed(&mut self, len: usize, pages: &mut Pages, slots: &mut Slots) {
        self.fed = if self.published.0 > 0 { 0 } else { self.fed.min(len) };
        if self.fed == 0 {
            slots.give_back(std::mem::take(&mut self.holding).slot());
            self.reach = 0;
        }
        self.marks.clear();
        self.published = Default::default();
        self.epoch += 1;
        pages.give_back(self.pages.split_off(self.fed.div_ceil(PAGE_TOKENS)));
    }

    pub fn fail(&mut self, error: Error) {
        if self.goal.take().is_some() {
            self.outputs.push_back(Err(error));
        }
    }
}
