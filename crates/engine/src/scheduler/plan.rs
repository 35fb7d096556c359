//! Decides what the next step holds: who is admitted, how many tokens each feeds, and who must give way.

use pewter_graph::{Capacity, EXACT_TOKENS, PAGE_TOKENS, Step};

use super::goal::{Goal, Kind};
use super::media_upload::Placed;
use super::runner::Runner;
use super::sequence::{Sequence, Share};
use super::speculate::Draft;
use super::{SequenceId, Table};
use crate::Error;

/// A step, and whose tokens it holds.
pub(super) struct Plan {
    pub step: Step,
    pub kind: Kind,
    pub with_logits: bool,
    pub shares: Vec<(SequenceId, Share)>,
    pub media_embeddings: Vec<Placed>,
}

/// A sequence that is to be in the step.
struct Seat {
    id: SequenceId,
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
            let active = self.sequences.values().filter(|sequence| sequence.is_active());
            let kinds = active.filter_map(|sequence| sequence.goal.as_ref().map(Goal::kind));
            let kind = kinds.min_by_key(|kind| self.served.get(kind))?;
            let mut seats = self.admit(kind, runner);
            self.share_out(&mut seats, runner.prompt_chunk());
            seats.retain(|seat| seat.count > 0);
            if seats.is_empty() {
                return None;
            }
            if let ([seat], Some(draft)) = (&mut seats[..], draft) {
                self.add_draft(seat, draft);
            }
            let slots = self.allot_slots(&mut seats);
            let (more, needs) = self.needs(&seats);
            if let Some(slots) = slots.filter(|_| more <= self.pages.available()) {
                let needs = Capacity { slots, ..needs };
                match runner.reserve(needs, self.coming_pages(&seats), self.most_pages()) {
                    Ok(()) => match self.commit(kind, seats) {
                        Some(plan) => return Some(plan),
                        None => continue,
                    },
                    Err(cause) => self.learn_limit(&seats, needs, runner.capacity(), cause),
                }
            } else if runner.is_busy() {
                // Preempting waits until every result is in.
                return None;
            } else {
                self.give_way(&seats);
            }
        }
    }

    fn sequence(&self, seat: &Seat) -> &Sequence {
        &self.sequences[&seat.id]
    }

    /// The oldest active sequences of a kind, as far as there are pages for the tokens that they have.
    fn admit(&mut self, kind: Kind, runner: &Runner) -> Vec<Seat> {
        let (mut seats, mut promised, mut open) = (Vec::<Seat>::new(), 0, true);
        let is_wanted = |sequence: &Sequence| {
            sequence.is_active() && sequence.goal.as_ref().map(Goal::kind) == Some(kind)
        };
        let ids = Vec::from_iter(
            self.sequences.iter().filter(|(_, sequence)| is_wanted(sequence)).map(|(id, _)| *id),
        );
        for id in ids {
            let sequence = &self.sequences[&id];
            if seats.len() >= self.limits.parallel.max(sequence.company).min(self.most_outputs) {
                break;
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
                open &= seats.is_empty()
                    || promised + sequence.missing_pages(whole) - shared <= self.pages.available()
                        && self.has_slot_after(seats.iter().map(|seat| seat.id), found.last());
                if !open {
                    continue;
                }
                let earlier = Vec::from_iter(seats.iter().map(|seat| seat.id));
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
            let waits =
                self.slots.is_none() && seats.iter().any(|earlier| sequence.follows(self.sequence(earlier)));
            seats.push(Seat {
                id,
                drawing,
                ready: if waits { 0 } else { sequence.ready(drawing.is_some()) },
                count: 0,
                draft: Vec::new(),
                saves: false,
            });
        }
        seats
    }

    /// Replies get their token first. Prompts share the rest, of which there is only a `chunk` while replies
    /// wait on the step: half for the oldest, so that it ends, and then the shortest first.
    fn share_out(&self, seats: &mut [Seat], chunk: usize) {
        let mut room = seats.first().map_or(0, |seat| self.sequence(seat).step_tokens);
        let (mut replying, mut prompts) = (false, Vec::new());
        for seat in seats.iter_mut() {
            let sequence = self.sequence(seat);
            replying |= seat.drawing.is_some() || sequence.tokens.len() > sequence.given && seat.ready <= 1;
            if seat.ready == 1 && sequence.draw().is_some() {
                seat.count = room.min(1);
                room -= seat.count;
            } else if seat.ready > 0 {
                prompts.push(seat);
            }
        }
        room = if replying { room.min(chunk) } else { room };
        let most = |seat: &Seat| seat.ready.min(self.longest_segment(self.sequence(seat)));
        if let [oldest, _, ..] = &mut prompts[..] {
            oldest.count = most(oldest).min(room.div_ceil(2));
            room -= oldest.count;
        }
        prompts.sort_by_key(|seat| seat.ready);
        let mut rows = 0;
        for seat in prompts {
            let (sequence, more) = (self.sequence(seat), room.min(most(seat) - seat.count));
            (seat.count, room) = (seat.count + more, room - more);
            if let Some(Goal::Rows { positions, rows_per_step, .. }) = &sequence.goal {
                let most = rows_per_step.min(&self.most_outputs).saturating_sub(rows);
                seat.count = seat.count.min(positions.start.saturating_sub(sequence.fed) + most);
                rows += sequence.wanted(seat.count, seat.ready).len();
            }
        }
    }

    /// As much of it as there is memory for: nobody gives way to a guess.
    fn add_draft(&self, seat: &mut Seat, draft: &Draft) {
        if seat.id == draft.id && seat.ready == 1 && seat.drawing.is_none() {
            let sequence = self.sequence(seat);
            let positions = (sequence.pages.len() + self.pages.available()).saturating_mul(PAGE_TOKENS);
            let room = (positions - sequence.fed).min(self.most_outputs).saturating_sub(1);
            seat.draft.extend(draft.tokens.iter().take(room));
            seat.count += seat.draft.len();
        }
    }

    /// How many slots there are after the step, or `None` if too few. Snapshots get only those that are left.
    fn allot_slots(&self, seats: &mut [Seat]) -> Option<usize> {
        let Some(slots) = &self.slots else { return Some(0) };
        let mut more = seats.iter().filter(|seat| self.sequence(seat).lacks_slot()).count();
        for seat in seats {
            seat.saves = more < slots.available() && self.sequence(seat).is_at_mark();
            more += usize::from(seat.saves);
        }
        (more <= slots.available()).then(|| slots.count_after(more))
    }

    /// The pages that a step takes, and the capacity that it then needs.
    fn needs(&self, seats: &[Seat]) -> (usize, Capacity) {
        let (mut more, mut needs) = (0, Capacity::default());
        for seat in seats {
            let sequence = self.sequence(seat);
            more += sequence.missing_pages(sequence.fed + seat.count);
            needs.tokens += seat.count;
            needs.outputs += sequence.wanted(seat.count, seat.ready).len();
            if !seat.draft.is_empty() {
                // Buffers grow once, not for each longer draft.
                needs.outputs = EXACT_TOKENS.min(self.most_outputs);
                needs.tokens = needs.outputs;
            }
        }
        (more, Capacity { pages: self.pages.count_after(more), ..needs })
    }

    /// How many pages there will be once these prompts are read. Growing stalls the device, so a long prompt
    /// does it once.
    fn coming_pages(&self, seats: &[Seat]) -> usize {
        let sequences = seats.iter().map(|seat| self.sequence(seat));
        self.pages.count_after(sequences.map(|sequence| sequence.missing_pages(sequence.tokens.len())).sum())
    }

    fn most_pages(&self) -> usize {
        (self.sequences.len() * self.limits.context.div_ceil(PAGE_TOKENS)).min(self.pages.limit)
    }

    /// Stays within what the device has given, or fails the step's sequences if that is no help.
    fn learn_limit(&mut self, seats: &[Seat], needs: Capacity, has: Capacity, cause: pewter_graph::Error) {
        let is_short = matches!(cause, pewter_graph::Error::OutOfMemory(_));
        // A narrower step costs only speed, so that is tried first.
        if is_short && needs.outputs > has.outputs.max(1) {
            self.most_outputs = has.outputs.max(1);
        } else if let Some(slots) = self.slots.as_mut().filter(|_| is_short && needs.slots > has.slots.max(2))
        {
            slots.limits.most = has.slots.max(2);
        } else if is_short && needs.pages > has.pages && has.pages > 0 {
            self.pages.limit = has.pages;
        } else {
            for seat in seats {
                let fed = self.sequence(seat).fed;
                self.fail(seat.id, fed..fed + seat.count, &cause);
            }
        }
    }

    /// Preempts the newest sequence that holds pages, and one that is not in the step before any that is.
    /// Its tokens are fed again once there is room, but for those whose pages are still cached.
    fn give_way(&mut self, seats: &[Seat]) {
        let oldest = seats[0].id;
        let holders =
            self.sequences.iter_mut().filter(|(id, sequence)| **id != oldest && !sequence.pages.is_empty());
        let victim = holders.max_by_key(|(id, sequence)| (!sequence.is_active(), **id));
        if let Some((_, sequence)) = victim {
            sequence.unfeed(0, &mut self.pages, self.slots.as_mut());
            sequence.preempted = true;
            self.stats.preemptions += u64::from(sequence.goal.is_some());
        } else if let Some(sequence) = self.sequences.get_mut(&oldest) {
            sequence.fail(Error::Device(pewter_graph::Error::OutOfMemory(format!(
                "{} has room for the keys and values of {} tokens, and one sequence needs more; use a shorter \
                 prompt or reply, or allow more memory",
                self.device,
                self.pages.limit * PAGE_TOKENS
            ))));
        }
    }

    /// `None` if every sequence failed to join.
    fn commit(&mut self, kind: Kind, seats: Vec<Seat>) -> Option<Plan> {
        let mut plan = Plan {
            step: Step::default(),
            kind,
            with_logits: false,
            shares: Vec::new(),
            media_embeddings: Vec::new(),
        };
        let mut copied = Vec::new();
        self.stats.steps += 1;
        self.served.insert(kind, self.stats.steps);
        for Seat { id, drawing, count, draft, saves, .. } in seats {
            let (sequence, first_row) = (self.sequences.get_mut(&id)?, plan.step.tokens.len());
            match sequence.join(&mut plan.step, count, drawing, draft, &mut self.pages) {
                Ok(mut share) => {
                    if let Some(slots) = &mut self.slots {
                        copied.push(sequence.join_slots(&mut plan.step, &mut share, saves, slots));
                    }
                    plan.media_embeddings.extend(
                        sequence.media_embeddings.within(share.positions.clone()).map(
                            |(insert, positions)| {
                                let first_row = first_row + positions.start - share.positions.start;
                                Placed { insert: insert.clone(), positions, first_row }
                            },
                        ),
                    );
                    let of_prompt = share.positions.start..share.positions.end.min(sequence.given);
                    self.stats.prompt_tokens += of_prompt.len() as u64;
                    plan.with_logits |=
                        !share.rows.is_empty() && sequence.draw().is_some_and(|draw| draw.with_logits);
                    plan.shares.push((id, share));
                }
                Err(error) => sequence.fail(error),
            }
        }
        // Only now, or the step might also write a snapshot that it reads.
        if let Some(slots) = &mut self.slots {
            copied.into_iter().for_each(|holding| slots.give_back(holding));
        }
        (!plan.shares.is_empty()).then_some(plan)
    }
}
