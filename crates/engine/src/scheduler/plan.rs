//! Decides what the next step holds: who is admitted, how many tokens each feeds, and who must give way.

use std::ops::Range;
use std::sync::Arc;

use pewter_graph::{Capacity, EXACT_TOKENS, PAGE_TOKENS, Step};

use super::runner::Runner;
use super::sequence::{Goal, Kind, Sequence, Share};
use super::speculate::Draft;
use super::{SequenceId, Table};
use crate::MediaEmbeddings;

/// A step, and whose tokens it holds.
#[derive(Default)]
pub(super) struct Plan {
    pub step: Step,
    pub kind: Kind,
    pub with_logits: bool,
    pub shares: Vec<(SequenceId, Share)>,
    /// Some of each attachment's positions, and the row of the step at which they start.
    pub media_embeddings: Vec<(MediaEmbeddings, Range<usize>, usize)>,
    /// The rows for [`Step::source`].
    pub source: Option<Arc<[f32]>>,
}

/// A sequence that is to be in the step.
#[derive(Default)]
struct Member {
    id: SequenceId,
    kind: Kind,
    /// Its row in a step that is still drawing its next token.
    drawing: Option<usize>,
    ready: usize,
    count: usize,
    /// Guessed tokens, which are the last of its `count`.
    draft: Vec<u32>,
    /// It leaves a snapshot before its tokens.
    saves: bool,
}

impl Table {
    /// `None` if nothing can be added to the steps in flight. With none in flight, that means that no
    /// sequence is active.
    pub(super) fn plan(&mut self, runner: &mut Runner, draft: Option<&Draft>) -> Option<Plan> {
        loop {
            let mut members = self.admit(runner);
            let oldest = members.first()?.id;
            let is_replying = members.iter().any(|member| self.is_replying(member));
            // The kinds of work take turns.
            let kinds = members.iter().filter(|member| member.ready > 0).map(|member| member.kind);
            let kind = kinds.min_by_key(|kind| self.served.get(kind))?;
            members.retain(|member| member.kind == kind);
            self.share_out(&mut members, if is_replying { runner.prompt_chunk } else { usize::MAX });
            self.keep_pictures_whole(&mut members);
            members.retain(|member| member.count > 0);
            if members.is_empty() {
                return None;
            }
            if let ([member], Some(draft)) = (&mut members[..], draft) {
                self.add_draft(member, draft);
            }
            let (slots, (pages, coming, needs)) = (self.allot_slots(&mut members), self.needs(&members));
            if pages > self.pages.available() || slots > self.slots.available() {
                // Preempting waits until every result is in.
                if runner.is_busy() {
                    return None;
                }
                self.give_way(runner, oldest);
                continue;
            }
            let needs = Capacity { slots: self.slots.count_after(slots), ..needs };
            let had = self.reserved;
            let Err(cause) = self.reserve(runner, needs, coming) else {
                let Some(plan) = self.commit(kind, members) else { continue };
                if self.reserved != had {
                    self.size_caches();
                }
                return Some(plan);
            };
            let is_short = matches!(cause, pewter_graph::Error::OutOfMemory(_));
            if !is_short || !self.make_do(runner, needs, [pages, slots], coming)? {
                for member in &members {
                    let fed = self.sequence(member).fed;
                    self.fail(member.id, fed..fed + member.count, &cause);
                }
            }
        }
    }

    fn is_replying(&self, member: &Member) -> bool {
        let sequence = self.sequence(member);
        member.drawing.is_some() || sequence.tokens.len() > sequence.given && member.ready <= 1
    }

    fn sequence(&self, member: &Member) -> &Sequence {
        &self.sequences[&member.id]
    }

    /// The oldest active sequences of all kinds, as far as there are pages for the tokens that they have.
    fn admit(&mut self, runner: &Runner) -> Vec<Member> {
        let (mut members, mut promised, mut open) = (Vec::<Member>::new(), 0, true);
        let active = self.sequences.iter().filter(|(_, sequence)| sequence.is_active());
        let ids =
            Vec::from_iter(active.filter_map(|(id, sequence)| Some((*id, sequence.goal.as_ref()?.kind()))));
        let mut counts = [0; Kind::Cache as usize + 1];
        for (id, kind) in ids {
            let sequence = &self.sequences[&id];
            if counts[kind as usize] >= self.limits.parallel.max(sequence.group).min(self.most_outputs) {
                continue;
            }
            // With a page to spare, so that it is not preempted at once.
            let whole = sequence.tokens.len() + PAGE_TOKENS;
            let is_new = sequence.pages.is_empty();
            let mut found = if open || !is_new { sequence.find_cached(&self.pages) } else { Vec::new() };
            let known = found.len();
            found.truncate(self.usable_pages(sequence, &found));
            if is_new {
                let shared = found.iter().filter(|(number, _)| self.pages.is_held(*number)).count();
                // Once one has to wait, so do all that came later.
                open &= members.is_empty()
                    || promised + sequence.missing_pages(whole) - shared <= self.pages.available()
                        && self.has_slot_after(members.iter().map(|member| member.id), found.last());
                if !open {
                    continue;
                }
                let earlier = Vec::from_iter(members.iter().map(|member| member.id));
                if self.awaits_snapshot(id, &earlier, found.len()) {
                    continue;
                }
                self.start_from_snapshot(id, &found, known);
            }
            let Some(sequence) = self.sequences.get_mut(&id) else { continue };
            self.stats.cached_tokens += sequence.adopt(found, &mut self.pages) as u64;
            promised += sequence.missing_pages(whole);
            let (sequence, drawing) =
                (&self.sequences[&id], runner.drawing_row(id, self.sequences[&id].epoch));
            let waits = self.limits.slots.is_none()
                && members.iter().any(|earlier| sequence.follows(self.sequence(earlier)));
            // A step has room for one source.
            let waits = waits
                || sequence.unsent_source().is_some()
                    && members.iter().any(|earlier| self.sequence(earlier).unsent_source().is_some());
            counts[kind as usize] += 1;
            let ready = if waits { 0 } else { sequence.ready(drawing.is_some()) };
            members.push(Member { id, kind, drawing, ready, ..Member::default() });
        }
        members
    }

    /// Replies get their token first. Prompts share the rest, up to a `chunk`:
    /// half for the oldest, so that it ends, and then the shortest first.
    fn share_out(&self, members: &mut [Member], chunk: usize) {
        let mut room =
            members.first().map_or(0, |member| self.sequence(member).step_tokens).min(self.most_tokens);
        let mut prompts = Vec::new();
        for member in members.iter_mut() {
            let sequence = self.sequence(member);
            if member.ready == 1 && sequence.writes() {
                member.count = room.min(1);
                room -= member.count;
            } else if member.ready > 0 {
                prompts.push(member);
            }
        }
        room = room.min(chunk);
        let most = |member: &Member| member.ready.min(self.longest_segment(self.sequence(member)));
        if let [oldest, _, ..] = &mut prompts[..] {
            oldest.count = most(oldest).min(room.div_ceil(2));
            room -= oldest.count;
        }
        prompts.sort_by_key(|member| member.ready);
        let mut rows = 0;
        for member in prompts {
            let (sequence, more) = (self.sequence(member), room.min(most(member) - member.count));
            (member.count, room) = (member.count + more, room - more);
            if let Some(Goal::Rows { positions, rows_per_step, .. }) = &sequence.goal {
                let most = rows_per_step.min(&self.most_outputs).saturating_sub(rows);
                member.count = member.count.min(positions.start.saturating_sub(sequence.fed) + most);
                rows += sequence.wanted(member.count, member.ready).len();
            }
        }
    }

    /// A share that would end among tokens that see one another ends before them. If it starts with them it takes them
    /// all, though the step is then wider than it should be; so only the oldest does.
    fn keep_pictures_whole(&self, members: &mut [Member]) {
        let mut may_widen = true;
        for member in members.iter_mut().filter(|member| member.count > 0) {
            let Sequence { fed, ref media_embeddings, .. } = *self.sequence(member);
            let last = fed + member.count - 1;
            let Some(run) = media_embeddings.two_way(last..last + 1).pop().filter(|run| run.end > last + 1)
            else {
                continue;
            };
            member.count =
                if run.start <= fed && std::mem::take(&mut may_widen) { run.end } else { run.start.max(fed) }
                    - fed;
        }
    }

    /// As much of it as there is memory for: nobody gives way to a guess.
    fn add_draft(&self, member: &mut Member, draft: &Draft) {
        if member.id == draft.id && member.ready == 1 && member.drawing.is_none() {
            let sequence = self.sequence(member);
            let positions = (sequence.pages.len() + self.pages.available()).saturating_mul(PAGE_TOKENS);
            let room = (positions - sequence.fed).min(self.most_outputs).saturating_sub(1);
            member.draft.extend(draft.tokens.iter().take(room));
            member.count += member.draft.len();
        }
    }

    /// How many slots the step takes. Snapshots get only those that are left.
    fn allot_slots(&self, members: &mut [Member]) -> usize {
        if self.limits.slots.is_none() {
            return 0;
        }
        let mut more = members.iter().filter(|member| self.sequence(member).lacks_slot()).count();
        for member in members {
            member.saves = more < self.slots.available() && self.sequence(member).is_at_mark();
            more += usize::from(member.saves);
        }
        more
    }

    /// The pages that a step takes, those that all of its prompts will, and the capacity that it needs.
    fn needs(&self, members: &[Member]) -> (usize, usize, Capacity) {
        let (mut more, mut coming, mut needs) = (0, 0, Capacity::default());
        for member in members {
            let sequence = self.sequence(member);
            more += sequence.missing_pages(sequence.fed + member.count);
            coming += sequence.missing_pages(sequence.tokens.len().max(sequence.fed + member.count));
            needs.tokens += member.count;
            needs.outputs += sequence.wanted(member.count, member.ready).len();
            if !member.draft.is_empty() {
                // Buffers grow once, not for each longer draft.
                needs.outputs = EXACT_TOKENS.min(self.most_outputs);
                needs.tokens = needs.outputs;
            }
        }
        (more, coming, Capacity { pages: self.pages.count_after(more), ..needs })
    }

    /// `None` if every sequence failed to join.
    fn commit(&mut self, kind: Kind, members: Vec<Member>) -> Option<Plan> {
        let (mut plan, mut copied) = (Plan { kind, ..Plan::default() }, Vec::new());
        self.stats.steps += 1;
        self.served.insert(kind, self.stats.steps);
        for Member { id, drawing, count, draft, saves, .. } in members {
            let (sequence, first_row) = (self.sequences.get_mut(&id)?, plan.step.tokens.len());
            let joined = sequence.join(&mut plan.step, count, drawing, draft, &mut self.pages);
            let Ok(mut share) = joined.map_err(|error| sequence.fail(error)) else { continue };
            let source = sequence.unsent_source().cloned();
            if self.limits.slots.is_some() {
                copied.extend(sequence.join_slots(&mut plan.step, &mut share, saves, &mut self.slots));
            }
            if source.is_some() {
                (plan.step.source, plan.source) = (sequence.holding.slot(), source);
            }
            for (media, positions) in sequence.media_embeddings.within(share.positions.clone()) {
                let first_row = first_row + positions.start - share.positions.start;
                plan.media_embeddings.push((media.clone(), positions, first_row));
            }
            let of_prompt = share.positions.start..share.positions.end.min(sequence.given);
            self.stats.prompt_tokens += of_prompt.len() as u64;
            plan.with_logits |=
                !share.rows.is_empty() && sequence.draw().is_some_and(|draw| draw.with_logits);
            plan.shares.push((id, share));
        }
        // Only now, or the step might also write a snapshot that it reads.
        self.slots.give_back(copied);
        (!plan.shares.is_empty()).then_some(plan)
    }
}
